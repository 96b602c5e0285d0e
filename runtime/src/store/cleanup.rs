//! Deleting what no checkpoint needs.
//!
//! It works from what was true when it was ordered, and touches nothing made since. Later
//! checkpoints build only on the retained ones. So it is safe however late it runs.

use std::collections::{BTreeMap, BTreeSet};

use standfast_replication::{CheckpointId, Completed, Generation};

use super::{Journal, Manifest, Savepoint, Store, TaskPart, delete, list, numbers};
use crate::error::Result;

pub(crate) async fn clean_up(
    store: &dyn Store,
    retained: &[Completed],
    ended: CheckpointId,
    generation: Generation,
) -> Result<()> {
    let savepoints = Savepoint::all(store).await?;
    let kept = savepoints.iter().map(|(_, checkpoint)| checkpoint).chain(retained);
    let mut manifests = BTreeMap::new();
    for checkpoint in kept {
        manifests.insert(checkpoint.id.0, Manifest::read(store, checkpoint.id).await?);
    }
    let parts = manifests.values().flat_map(|manifest| &manifest.tasks);
    let needed: BTreeSet<_> =
        parts.flat_map(|part| part.rows.iter().chain(&part.in_flight)).collect();

    let unneeded = |_: &String, [id]: [u64; 1]| id <= ended.0 && !manifests.contains_key(&id);
    sweep(store, Manifest::FOLDER, unneeded).await?;
    sweep(store, TaskPart::FOLDER, |name, [id]| id <= ended.0 && !needed.contains(name)).await?;

    let latest = retained.last().filter(|latest| latest.generation == generation);
    let tasks = latest.map_or(&[][..], |latest| &manifests[&latest.id.0].tasks);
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
    for name in list(store, folder).await? {
        if numbers(&name).is_some_and(|numbers| is_garbage(&name, numbers)) {
            delete(store, &name).await?;
        }
    }
    Ok(())
}
