//! The job record in the store. Each version is a new object, so creating it is the swap.
//!
//! A cluster keeps it in a registry instead. The store then holds one only while no cluster is
//! running, so that a job can move between one process and several.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use standfast_replication::{
    CheckpointId, Completed, Fence, Generation, HostId, JobRecord, TaskId,
};

use super::{
    BACKUP, Manifest, Origin, Registry, Store, create, delete, frame, list, numbers, try_read,
    unframe,
};
use crate::base::codec::FrameKind;
use crate::base::config::Tuning;
use crate::base::error::{Error, ErrorKind, Result, fail};
use crate::dataflow::shape::Shape;

const FOLDER: &str = "job/";

/// The job record, and what it takes to read it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Saved {
    pub(crate) version: u64,
    /// Chosen at random with the first record, to tell this store's output from any other.
    pub(crate) job: u64,
    pub(crate) name: String,
    /// Chosen at random by each supervisor, to tell its own writes from a rival's.
    pub(crate) writer: u64,
    pub(crate) shape: Shape,
    /// The savepoint that was last restored.
    pub(crate) restored: Option<String>,
    /// What that restore displaced, until the job has started from it.
    pub(crate) displaced: Option<(Option<String>, Vec<Completed>)>,
    pub(crate) record: Arc<JobRecord>,
    /// The settings of the last `reconfigure`, which may not be in force yet.
    #[serde(default)]
    pub(crate) wanted: Option<Wanted>,
    /// The shape to return to, until every task of a new one has started.
    #[serde(default)]
    pub(crate) fallback: Option<Shape>,
}

/// Settings that a running job was given, and what they replaced.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Wanted {
    pub(crate) tuning: Tuning,
    /// The digests of the latest settings before these.
    pub(crate) replaced: Vec<u64>,
    /// Nodes up to this one had read their settings before these were given.
    pub(crate) youngest_host: HostId,
}

fn name(version: u64) -> String {
    format!("{FOLDER}{version:012}")
}

async fn versions(store: &dyn Store) -> Result<Vec<u64>> {
    let names = list(store, FOLDER).await?;
    if names.iter().any(|name| name == BACKUP) {
        fail!(
            Incompatible,
            "{} marks a backup, or a restore that was cut short; fill a store with `standfast restore`",
            store.locate(BACKUP)
        );
    }
    Ok(names.iter().filter_map(|name| numbers(name)).map(|[version]| version).collect())
}

fn registered(
    registry: &dyn Registry,
    found: std::io::Result<Option<Vec<u8>>>,
) -> Result<Option<Saved>> {
    let place = registry.locate();
    let failed = |error| Error::new(ErrorKind::Store, error).within(&place);
    found
        .map_err(failed)?
        .map(|bytes| unframe(FrameKind::Record, FOLDER, &place, &bytes))
        .transpose()
}

/// The job record among the bytes that a registry holds.
pub fn record_in(registered: &[u8]) -> Result<Arc<JobRecord>> {
    unframe::<Saved>(FrameKind::Record, FOLDER, "the registry", registered)
        .map(|saved| saved.record)
}

async fn latest_manifest(store: &dyn Store) -> Result<Option<u64>> {
    let manifests = list(store, Manifest::FOLDER).await?;
    Ok(manifests.iter().filter_map(|name| numbers(name)).map(|[id]| id).max())
}

async fn peek(registry: &dyn Registry) -> Result<Option<Saved>> {
    registered(registry, registry.peek().await.map(|it| Some(it?.1)))
}

impl Saved {
    /// That of a job that has never run.
    pub(crate) fn new(job: u64, name: String, shape: Shape) -> Self {
        let (restored, displaced, record, wanted, fallback) = Default::default();
        Self {
            version: 0,
            job,
            name,
            writer: 0,
            shape,
            restored,
            displaced,
            record,
            wanted,
            fallback,
        }
    }

    pub(crate) fn check_name(&self, ours: &str) -> Result<()> {
        if self.name != ours {
            fail!(Incompatible, "the store belongs to the job `{}`, not to `{ours}`", self.name);
        }
        Ok(())
    }

    pub(crate) async fn read(store: &dyn Store) -> Result<Option<Self>> {
        Self::read_or_rebuild(store, None).await
    }

    /// Whether the registry, if there is one, still gives `task` this fence.
    pub(crate) async fn has_fence(store: &dyn Store, task: TaskId, fence: Fence) -> Result<bool> {
        let Some(registry) = store.registry() else { return Ok(true) };
        let record = peek(registry).await?.map(|it| it.record);
        Ok(record.is_some_and(|it| it.generation == fence.generation && it.fence(task) == fence))
    }

    /// Whether the registry, if there is one, has a later generation than this.
    pub(super) async fn has_passed(store: &dyn Store, generation: Generation) -> Result<bool> {
        let Some(registry) = store.registry() else { return Ok(false) };
        Ok(peek(registry).await?.is_some_and(|it| it.record.generation > generation))
    }

    /// The registry's record, unless that is of a stopped job. It asks nothing of the store, which may be away.
    pub(crate) async fn read_unless_stopped(store: &dyn Store) -> Result<Option<Self>> {
        let Some(registry) = store.registry() else { return Ok(None) };
        let saved = registered(registry, registry.read().await.map(|it| Some(it?.1)))?;
        Ok(saved.filter(|saved| !saved.record.stopped))
    }

    /// A record that is lost is made anew, if `from` is the latest checkpoint.
    pub(crate) async fn read_or_rebuild(
        store: &dyn Store,
        from: Option<u64>,
    ) -> Result<Option<Self>> {
        // In this order, a record that a rival is moving to the registry is not missed.
        let (stored, mut saved) = (Self::read_object(store).await, None);
        if let Some(registry) = store.registry() {
            saved = registered(registry, registry.read().await.map(|it| Some(it?.1)))?;
        }
        let saved = saved.into_iter().chain(stored?).max_by_key(|saved| saved.version);
        if saved.is_some() {
            return Ok(saved);
        }
        let Some(id) = latest_manifest(store).await? else { return Ok(None) };
        if from != Some(id) {
            let place = store.registry().map_or_else(|| store.locate(FOLDER), Registry::locate);
            fail!(
                Corrupt,
                "the store has checkpoints, but the job record in {place} is missing; if a cluster \
                 was running on it, start with that cluster's etcd and name; if that is lost, and \
                 none of its nodes runs, set `checkpoint.rebuild_from = {id}`"
            );
        }
        Self::rebuild(store, CheckpointId(id)).await.map(Some)
    }

    /// This record, unless the registry has been put back to an earlier one, as from a snapshot. That
    /// is then as good as lost, and is made anew if `from` is the latest checkpoint.
    pub(crate) async fn unless_outdated(
        self,
        store: &dyn Store,
        from: Option<u64>,
    ) -> Result<Self> {
        let Some(registry) = store.registry() else { return Ok(self) };
        // A cluster notes each checkpoint in the record before any of it is written.
        let is_unknown = |id: &u64| *id > self.record.issued.0;
        let Some(id) = latest_manifest(store).await?.filter(is_unknown) else { return Ok(self) };
        let origin = Manifest::read(store, CheckpointId(id)).await?.origin;
        let is_later = origin.is_some_and(|it| it.generation >= self.record.generation);
        // A rival may be at work, and a record that comes from one process has no such notes.
        if !is_later || peek(registry).await?.is_none_or(|it| it.version != self.version) {
            return Ok(self);
        }
        if from != Some(id) {
            fail!(
                Corrupt,
                "the job record in {} is older than the store's checkpoint {id}, as after etcd was \
                 restored from a snapshot; make sure that no node runs, and set \
                 `checkpoint.rebuild_from = {id}`",
                registry.locate()
            );
        }
        Ok(Self { version: self.version, ..Self::rebuild(store, CheckpointId(id)).await? })
    }

    async fn rebuild(store: &dyn Store, id: CheckpointId) -> Result<Self> {
        let Manifest { shape, origin, .. } = Manifest::read(store, id).await?;
        let Some(origin) = origin else {
            fail!(
                Incompatible,
                "checkpoint {id} has stored format 1, which lacks the job's number"
            );
        };
        tracing::warn!("the job record is made anew, from checkpoint {id}");
        let checkpoint = Completed { id, generation: origin.generation, published: false };
        Ok(Self::anew(origin, shape, checkpoint))
    }

    /// The record of a job of which only `checkpoint` is known.
    pub(super) fn anew(origin: Origin, shape: Shape, checkpoint: Completed) -> Self {
        /// Sinks have been fenced with each generation since, and nothing says how many there were.
        const GENERATIONS_SINCE: u64 = 10_000;
        let Origin { job, name, generation, restored } = origin;
        let record = Arc::new(JobRecord {
            generation: Generation(generation.0 + GENERATIONS_SINCE),
            settled: true,
            issued: checkpoint.id,
            completed: vec![checkpoint],
            ..JobRecord::default()
        });
        Self { restored, record, ..Self::new(job, name, shape) }
    }

    pub(super) async fn read_object(store: &dyn Store) -> Result<Option<Self>> {
        // A version can vanish after it is listed, but only because there is a newer one.
        let mut missing = None;
        while let Some(&version) = versions(store).await?.last() {
            if let Some(saved) = try_read(store, FrameKind::Record, &name(version)).await? {
                return Ok(Some(saved));
            }
            if missing.replace(version) == Some(version) {
                fail!(Corrupt, "{} is listed but cannot be opened", store.locate(&name(version)));
            }
        }
        Ok(None)
    }

    /// Swaps this version in. Returns false if a rival got there first. It may be retried.
    /// `first` says that the store may still have the record of a stopped job.
    pub(crate) async fn swap(&self, store: &dyn Store, first: bool) -> Result<bool> {
        let Some(registry) = store.registry() else { return self.swap_object(store).await };
        let found = registry.swap(self.version, frame(FrameKind::Record, FOLDER, self)?).await;
        if registered(registry, found)?.is_some_and(|found| found.writer != self.writer) {
            return Ok(false);
        }
        if first {
            forget_before(store, self.version, &versions(store).await?).await?;
        }
        Ok(true)
    }

    /// Writes it into a store that no job can be using yet.
    #[cfg(feature = "cli")]
    pub(super) async fn write_as_first(&self, store: &dyn Store) -> Result<()> {
        super::write(store, FrameKind::Record, &name(self.version), self).await.map(drop)
    }

    /// Leaves a copy of the registry's record in the store, if it is that of a stopped job.
    pub(crate) async fn deposit(store: &dyn Store) -> Result<()> {
        let Some(saved) = Self::read(store).await?.filter(|it| it.record.stopped) else {
            return Ok(());
        };
        saved.swap_object(store).await?;
        // A node that has started the job again meanwhile has not seen the copy.
        let latest = Self::read(store).await?.map_or(0, |latest| latest.version);
        forget_before(store, latest, &[saved.version]).await
    }

    async fn swap_object(&self, store: &dyn Store) -> Result<bool> {
        let file = name(self.version);
        if !create(store, FrameKind::Record, &file, self).await? {
            let found = try_read::<Self>(store, FrameKind::Record, &file).await?;
            if found.is_none_or(|found| found.writer != self.writer) {
                return Ok(false);
            }
        }
        // The name may have been free only because a rival has moved on and deleted it.
        let versions = versions(store).await?;
        if versions.last() != Some(&self.version) {
            return Ok(false);
        }
        forget_before(store, self.version, &versions).await.map(|()| true)
    }
}

async fn forget_before(store: &dyn Store, version: u64, versions: &[u64]) -> Result<()> {
    let old: Vec<_> = versions.iter().copied().filter(|&old| old < version).map(name).collect();
    delete(store, &old).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<Saved>("record-3");
    }
}
