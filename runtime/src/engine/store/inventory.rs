//! What a store holds, and whether all of it is whole.

use std::collections::BTreeMap;
use std::sync::Arc;

use standfast_replication::{CheckpointId, Generation, JobRecord, TaskId};

use super::manifest::Savepoints;
use super::{IDENTITY, Journal, Manifest, Saved, Savepoint, Store, list, numbers};
use crate::base::error::Result;

pub(crate) struct Inventory {
    /// There is none before a job's first start, or while a cluster has it in etcd.
    record: Option<Arc<JobRecord>>,
    /// The retained checkpoints and those of savepoints, each with its names.
    pub(crate) checkpoints: BTreeMap<CheckpointId, Vec<String>>,
    pub(crate) savepoints: Savepoints,
}

/// How much was read, and found whole.
#[derive(Clone, Copy, Debug)]
pub struct Verified {
    /// Checkpoints, each with all its files.
    pub checkpoints: usize,
    /// Segments of the current generation's journals.
    pub segments: usize,
}

/// Reads every file of every retained checkpoint and savepoint, and the current journals.
pub async fn verify(store: &dyn Store) -> Result<Verified> {
    match Inventory::take(store).await? {
        Some(inventory) => inventory.verify(store).await,
        None => Ok(Verified { checkpoints: 0, segments: 0 }),
    }
}

impl Inventory {
    /// `None` means that no job has used the store.
    pub(crate) async fn take(store: &dyn Store) -> Result<Option<Self>> {
        let is_shared = list(store, IDENTITY).await?.iter().any(|name| name == IDENTITY);
        let saved = match is_shared {
            true => Saved::read_object(store).await?,
            false => Saved::read(store).await?,
        };
        let record = saved.map(|saved| saved.record);
        let ids: Vec<_> = match &record {
            Some(record) => record.completed.iter().map(|it| it.id).collect(),
            // A running cluster has its record in etcd. A manifest is written only when all its
            // files are, so each is whole, even one that never came to be named.
            None if is_shared => {
                let names = list(store, Manifest::FOLDER).await?;
                names.iter().filter_map(|name| numbers(name)).map(|[id]| CheckpointId(id)).collect()
            }
            None => return Ok(None),
        };
        let mut checkpoints: BTreeMap<_, Vec<_>> =
            ids.into_iter().map(|id| (id, Vec::new())).collect();
        let savepoints = Savepoint::all(store).await?;
        for (name, checkpoint) in &savepoints.whole {
            checkpoints.entry(checkpoint.id).or_default().push(name.clone());
        }
        Ok(Some(Self { record, checkpoints, savepoints }))
    }

    /// What a backup holds.
    #[cfg(feature = "cli")]
    pub(crate) fn of_backup(backup: &super::Backup) -> Self {
        let checkpoints = [(backup.checkpoint.id, Vec::new())].into();
        Self { record: None, checkpoints, savepoints: Savepoints::default() }
    }

    pub(crate) async fn verify(&self, store: &dyn Store) -> Result<Verified> {
        if let Some((_, error)) = self.savepoints.damaged.first() {
            return Err(error.clone());
        }
        for &id in self.checkpoints.keys() {
            Manifest::verify(store, id).await?;
        }
        let segments = self.verify_journals(store).await?;
        Ok(Verified { checkpoints: self.checkpoints.len(), segments })
    }

    async fn verify_journals(&self, store: &dyn Store) -> Result<usize> {
        let Some(record) = &self.record else {
            // Only the record says where the journals begin, so no gap can be told.
            let names = list(store, Journal::SEGMENTS).await?;
            let newest = names.iter().filter_map(|name| numbers(name)).map(|[of]| of).max();
            return Journal::verify(store, Generation(newest.unwrap_or_default()), |_| None).await;
        };
        let parts = match record.latest_own() {
            Some(id) => Manifest::read(store, id).await?.tasks,
            None => Vec::new(),
        };
        let from = |task: TaskId| {
            record.tasks.get(task.0).filter(|it| it.has_store_journal())?;
            Some(parts.get(task.0).map_or(0, |part| part.journal_from))
        };
        Journal::verify(store, record.generation, from).await
    }
}
