//! Getting a replica its task, off the worker's thread.

use std::sync::Arc;

use standfast_replication::{
    Backoff, Cause, CheckpointId, Completed, Fence, Probe, ReplicaId, TaskId, Time,
};

use super::deployment::Deployment;
use super::{Notification, ReplicaContext, Returned, Stop};
use crate::base::error::{ErrorKind, Result};
use crate::base::sync::Signal;
use crate::engine::store::{Journal, Manifest, Store};
use crate::engine::task::{Pace, Task};

pub(super) struct Loaded {
    pub(super) task: Box<Task>,
    /// Its journal, of which it has applied every entry.
    pub(super) journal: Option<Journal>,
}

#[derive(Clone, Copy)]
enum Origin {
    /// The task as this checkpoint has it, or a fresh one.
    Whole(Option<Completed>),
    /// Only rows, to join from.
    Rows(Option<CheckpointId>),
}

/// That a replica begins from a journal.
#[derive(Clone, Copy)]
struct JournalUse {
    /// Whether an earlier primary is known to have written to it.
    has_begun: bool,
}

pub(super) struct Loader {
    /// Fixed by the first record, as the log that a standby is sent begins there.
    origin: Origin,
    /// Whether it begins as the primary, from a journal. A standby has its log for that.
    journaled: bool,
    under_way: bool,
    retry: Backoff,
}

impl Loader {
    pub(super) fn new(cx: &ReplicaContext) -> Self {
        let origin = match cx.own().joiner(cx.me) {
            Some(joiner) => Origin::Rows(joiner.from),
            None => Origin::Whole(cx.record.latest()),
        };
        let journaled = cx.protection().journal && cx.is_primary();
        Self { origin, journaled, under_way: false, retry: Backoff::default() }
    }

    pub(super) fn start(&mut self, cx: &mut ReplicaContext) {
        let is_keeper = cx.is_keeper;
        if self.under_way || !self.retry.is_over(cx.now) || (is_keeper && !cx.is_primary()) {
            return;
        }
        self.under_way = true;
        let origin = if is_keeper { Origin::Whole(cx.record.latest()) } else { self.origin };
        let journaled = self.journaled;
        let reads = journaled || !matches!(origin, Origin::Whole(None) | Origin::Rows(None));
        let journal = journaled.then_some(JournalUse { has_begun: cx.record.settled });
        let load = load(cx.deployment.clone(), cx.task, cx.fence(), origin, journal);
        cx.call(reads, async { Returned::Loaded(load.await) });
    }

    /// The task, unless loading has to be tried again.
    pub(super) fn finish(
        &mut self,
        loaded: Result<Option<Box<Loaded>>>,
        cx: &mut ReplicaContext,
    ) -> Result<Option<Box<Loaded>>, Stop> {
        self.under_way = false;
        match loaded {
            Ok(Some(loaded)) => Ok(Some(loaded)),
            Ok(None) => Err(Stop::Crash(Cause::Killed)),
            Err(error) => {
                let failing_for = self.retry.fail(cx.now);
                let plan = &cx.deployment.plan;
                // A start that cannot load says so in the end, even of a service.
                let limit =
                    if cx.record.settled { plan.retry_limit() } else { plan.config.retry_limit() };
                if error.kind() != ErrorKind::Store || failing_for > limit {
                    return Err(error.into());
                }
                cx.notify(Notification::Retrying(error.to_string()));
                Ok(None)
            }
        }
    }

    pub(super) fn deadline(&self, now: Time) -> Option<Time> {
        self.retry.deadline(now)
    }
}

/// `None` means that a later primary has the journal.
async fn load(
    deployment: Arc<Deployment>,
    id: TaskId,
    fence: Fence,
    origin: Origin,
    journal: Option<JournalUse>,
) -> Result<Option<Box<Loaded>>> {
    let (store, plan) = (&*deployment.store, &deployment.plan);
    let mut task = match origin {
        Origin::Whole(Some(earlier)) if earlier.generation != fence.generation => {
            deployment.inheritance(id).restore(store, plan, earlier).await?
        }
        _ => Box::new(Task::new(plan.clone(), id, deployment.job)),
    };
    let filled = fill(&mut task, store, fence, origin, journal).await;
    if let Some(fault) = task.fault() {
        return Err(fault.clone());
    }
    let held = filled?;
    Ok((held.is_some() == journal.is_some()).then(|| Box::new(Loaded { task, journal: held })))
}

/// Loads what this generation has stored. Returns its journal, if it is to have one and no later primary has.
async fn fill(
    task: &mut Task,
    store: &dyn Store,
    fence: Fence,
    origin: Origin,
    journal: Option<JournalUse>,
) -> Result<Option<Journal>> {
    let mut segment = 0;
    match origin {
        Origin::Whole(Some(own)) if own.generation == fence.generation => {
            segment = task.resume(store, &Manifest::read(store, own.id).await?).await?;
        }
        Origin::Whole(None) => task.begin(),
        Origin::Rows(Some(checkpoint)) => task.load_for_join(store, checkpoint).await?,
        Origin::Whole(Some(_)) | Origin::Rows(None) => {}
    }
    let Some(JournalUse { has_begun }) = journal else { return Ok(None) };
    if has_begun {
        Journal::check_present(store, (task.id, fence), segment).await?;
    }
    // A journal holds deltas, which take no work of the operator.
    let pace = Pace { stride: 0, piece_rows: 0, signal: &Signal::default() };
    let (id, last) = (task.id, task.cursor.last());
    let apply = |entry| {
        Probe::JournalReplayed.hit();
        task.replay(&entry, ReplicaId(0), pace).map(drop)
    };
    let journal = Journal::recover(store, (id, fence), segment, last, apply).await?;
    journal.map(|journal| task.check_resumed().map(|()| journal)).transpose()
}
