//! Deleting what no checkpoint needs.
//!
//! It works from what was true when it was ordered, and touches nothing made since. Later
//! checkpoints build only on the retained ones. So it is safe however late it runs.

use std::collections::{BTreeMap, BTreeSet};

use standfast_replication::{CheckpointId, Completed, Generation};

use super::{Journal, Manifest, Savepoint, Store, TaskPart, delete, list, numbers};
use crate::base::error::Result;

type Manifests = BTreeMap<CheckpointId, Manifest>;

/// A savepoint that cannot be read keeps every checkpoint. That is reported once the journals,
/// which no savepoint needs, have been swept.
pub(crate) async fn clean_up(
    store: &dyn Store,
    retained: &[Completed],
    ended: CheckpointId,
    generation: Generation,
) -> Result<()> {
    let mut manifests = BTreeMap::new();
    for checkpoint in retained {
        manifests.insert(checkpoint.id, Manifest::read(store, checkpoint.id).await?);
    }
    let pinned = add_savepoints(store, &mut manifests).await;
    if pinned.is_ok() {
        sweep_checkpoints(store, &manifests, ended).await?;
    }
    let latest = retained.last().filter(|latest| latest.generation == generation);
    let tasks = latest.map_or(&[][..], |latest| &manifests[&latest.id].tasks);
    sweep_journals(store, tasks, generation).await?;
    pinned.map_err(|error| {
        error.within("every checkpoint is kept until a savepoint is mended, or its file deleted")
    })
}

async fn add_savepoints(store: &dyn Store, manifests: &mut Manifests) -> Result<()> {
    let savepoints = Savepoint::all(store).await?;
    for warning in &savepoints.strays {
        tracing::warn!("{warning}");
    }
    if let Some((_, error)) = savepoints.damaged.into_iter().next() {
        return Err(error);
    }
    for (name, Completed { id, .. }) in savepoints.whole {
        let manifest = Manifest::read(store, id).await;
        manifests.insert(id, manifest.map_err(|it| it.within(format_args!("savepoint `{name}`")))?);
    }
    Ok(())
}

async fn sweep_checkpoints(store: &dyn Store, kept: &Manifests, ended: CheckpointId) -> Result<()> {
    let parts = kept.values().flat_map(|manifest| &manifest.tasks);
    let needed: BTreeSet<_> =
        parts.flat_map(|part| part.rows.iter().chain(&part.in_flight)).collect();
    let unneeded =
        |_: &String, [id]: [u64; 1]| id <= ended.0 && !kept.contains_key(&CheckpointId(id));
    sweep(store, Manifest::FOLDER, unneeded).await?;
    sweep(store, TaskPart::FOLDER, |name, [id]| id <= ended.0 && !needed.contains(name)).await
}

/// `tasks` are those of the generation's latest checkpoint, if it has one.
async fn sweep_journals(
    store: &dyn Store,
    tasks: &[TaskPart],
    generation: Generation,
) -> Result<()> {
    let is_covered = |task: u64, segment| {
        tasks.get(task as usize).is_some_and(|part| segment < part.journal_from)
    };
    sweep(store, Journal::SEGMENTS, |_, [of, task, segment]| {
        of < generation.0 || (of == generation.0 && is_covered(task, segment))
    })
    .await?;

    let seals = list(store, Journal::SEALS).await?;
    let newest = seals.iter().filter_map(|name| numbers(name));
    let newest: BTreeMap<_, _> = newest.map(|[of, task, epoch]| ((of, task), epoch)).collect();
    sweep(store, Journal::SEALS, |_, [of, task, epoch]| {
        of < generation.0 || newest.get(&(of, task)).is_some_and(|&newest| epoch < newest)
    })
    .await
}

async fn sweep<const N: usize>(
    store: &dyn Store,
    folder: &str,
    is_garbage: impl Fn(&String, [u64; N]) -> bool,
) -> Result<()> {
    let mut names = list(store, folder).await?;
    names.retain(|name| numbers(name).is_some_and(|numbers| is_garbage(name, numbers)));
    delete(store, &names).await
}
