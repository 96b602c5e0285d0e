//! Getting a replica its task, off the worker's thread.

use std::sync::Arc;

use standfast_replication::{
    Backoff, Bug, Cause, CheckpointId, Completed, EntryIndex, Fence, JournalPlace, Probe,
    ReplicaId, TaskId, Time,
};

use super::deployment::Deployment;
use super::logging::Stretch;
use super::{Notification, ReplicaContext, Returned, Stop};
use crate::base::error::{ErrorKind, Result, fail};
use crate::base::sync::Signal;
use crate::engine::store::{Journal, Manifest, Store};
use crate::engine::task::{Pace, Task};

pub(super) struct Loaded {
    pub(super) task: Box<Task>,
    pub(super) resumed: Option<Resumed>,
}

/// The journal of which a task has applied every entry.
pub(super) enum Resumed {
    Store(Journal),
    /// On its node's disk, with so many bytes.
    Disk(usize),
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
    /// Its name in the node's log, if it is there.
    stream: Option<ReplicaId>,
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
        let journaled =
            cx.is_primary() && (cx.own().has_store_journal() || inherited_stream(cx).is_some());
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
        let journal = journaled
            .then_some(JournalUse { has_begun: cx.record.settled, stream: inherited_stream(cx) });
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
            // Another node may have a better copy.
            Err(error)
                if cx.record.journals == JournalPlace::HostDisks
                    && self.journaled
                    && is_log_broken(cx) =>
            {
                cx.notify(Notification::Retrying(error.to_string()));
                Err(Stop::Crash(Cause::Killed))
            }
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

/// The stream that an earlier replica has written, and that this one goes on with.
fn inherited_stream(cx: &ReplicaContext) -> Option<ReplicaId> {
    let own = cx.own().copies.iter().find(|copy| copy.writer.replica == cx.me)?;
    (own.stream != cx.me).then_some(own.stream)
}

fn is_log_broken(cx: &ReplicaContext) -> bool {
    cx.writer.as_ref().is_some_and(|writer| writer.log().is_broken())
}

/// Reads the stream that a task goes on from. A log that does not reach the checkpoint is of no more use.
async fn read_stream(
    deployment: &Deployment,
    (id, fence): (TaskId, Fence),
    (stream, has_begun): (ReplicaId, bool),
    latest: Option<Completed>,
) -> Result<Option<(Stretch, usize, Origin)>> {
    let Some(log) = deployment.store.log() else {
        fail!(Config, "the job's journal is on a disk, and `journal.folder` names none");
    };
    let own = latest.filter(|latest| latest.generation == fence.generation).map(|own| own.id);
    let cut = match own {
        Some(own) => Manifest::read(&*deployment.store, own).await?.tasks[id.0].progress.cut.entry,
        None => EntryIndex(0),
    };
    let read = async {
        if has_begun
            && !Bug::EmptyDiskVouches.is_planted()
            && let Err(missing) = log.check_has(deployment.job, stream)
        {
            // A replica that has hung may look for a stream which the job has long left behind.
            let is_needed = log.is_wanted((deployment.job, stream), fence);
            return if is_needed { Err(missing) } else { Ok(None) };
        }
        let Some((mut stretch, bytes)) =
            Stretch::recover(log, (deployment.job, stream), fence).await?
        else {
            return Ok(None);
        };
        stretch.body.image.take_if(|_| stretch.after <= cut);
        let origin = match stretch.body.image {
            Some((_, has_checkpoint)) => Origin::Rows(own.filter(|_| has_checkpoint)),
            None if (stretch.after..=stretch.last()).contains(&cut) => Origin::Whole(latest),
            None if Bug::EmptyDiskVouches.is_planted() => Origin::Whole(latest),
            None => fail!(
                Corrupt,
                "the journal in {} does not follow on from the last checkpoint",
                log.locate()
            ),
        };
        Ok(Some((stretch, bytes, origin)))
    };
    read.await.inspect_err(|error| {
        if error.kind() == ErrorKind::Corrupt {
            log.condemn(error)
        }
    })
}

/// Applies the entries of `stream` that `task` lacks.
fn replay_stream(
    task: &mut Task,
    stream: ReplicaId,
    Stretch { after, body }: Stretch,
) -> Result<()> {
    // The pieces of a standby that joined count only if it starts from its image.
    let mut holder = ReplicaId(0);
    if let Some((image, _)) = body.image {
        task.set_image(&image, after)?;
        holder = stream;
    }
    let pace = Pace { stride: 0, piece_rows: 0, signal: &Signal::default() };
    for entry in
        body.entries.into_iter().skip(task.cursor.last().0.saturating_sub(after.0) as usize)
    {
        Probe::JournalReplayed.hit();
        task.replay(&entry, holder, pace)?;
    }
    task.check_resumed()
}

/// `None` means that a later primary has the journal.
async fn load(
    deployment: Arc<Deployment>,
    id: TaskId,
    fence: Fence,
    mut origin: Origin,
    mut journal: Option<JournalUse>,
) -> Result<Option<Box<Loaded>>> {
    let mut logged = None;
    if let (Some(JournalUse { has_begun, stream: Some(stream) }), Origin::Whole(latest)) =
        (journal, origin)
    {
        let read = read_stream(&deployment, (id, fence), (stream, has_begun), latest).await?;
        let Some((stretch, bytes, start)) = read else { return Ok(None) };
        (origin, journal, logged) = (start, None, Some((stream, stretch, bytes)));
    }
    let (store, plan) = (&*deployment.store, &deployment.plan);
    let mut task = match origin {
        Origin::Whole(Some(earlier)) if earlier.generation != fence.generation => {
            deployment.inheritance(id).restore(store, plan, earlier).await?
        }
        _ => Box::new(Task::new(plan.clone(), id, deployment.job)),
    };
    let filled =
        fill(&mut task, store, fence, origin, journal).await.and_then(|held| match logged {
            Some((stream, stretch, bytes)) => {
                replay_stream(&mut task, stream, stretch).map(|()| Some(Resumed::Disk(bytes)))
            }
            None => Ok(held.map(Resumed::Store)),
        });
    if let Some(fault) = task.fault() {
        return Err(fault.clone());
    }
    let resumed = filled?;
    let is_fenced = journal.is_some() && resumed.is_none();
    Ok((!is_fenced).then(|| Box::new(Loaded { task, resumed })))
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
    let Some(JournalUse { has_begun, .. }) = journal else { return Ok(None) };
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
