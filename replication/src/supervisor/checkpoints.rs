//! One checkpoint at a time: started, reported by every task, written, and named.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Action, Notice, Supervisor};
use crate::{
    Alignment, Backoff, Bug, Chain, CheckpointId, Completed, Epoch, Fence, JobRecord, Pending,
    Probe, TaskId, Time, invariant,
};

/// What the supervisor needs to know of a task's synced snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Captured {
    /// The checkpoint that it is part of.
    pub id: CheckpointId,
    /// Whether it holds all rows, and not only the changed ones.
    pub is_base: bool,
    /// The size of the rows written.
    pub row_bytes: u64,
    /// Whether the task has caught up with its input and met no poison record.
    pub calm: bool,
    /// The chain that it builds on, if it has made older files needless or has inherited an earlier generation's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renewed: Option<Chain>,
}

impl Captured {
    /// What the chain `before` it becomes.
    pub fn extend(&self, before: Chain) -> Chain {
        let mut chain = self.renewed.unwrap_or(before);
        if self.is_base {
            chain = Chain { base_bytes: self.row_bytes, ..Chain::default() };
        } else if self.row_bytes > 0 {
            chain.added_bytes += self.row_bytes;
            chain.increments += 1;
        }
        chain
    }
}

/// A checkpoint whose files are all synced. It can no longer be aborted, as the save that names
/// it may succeed at any moment.
#[derive(Clone, Debug)]
pub(super) struct Naming {
    completed: Completed,
    last: bool,
    retain: usize,
    snapshots: BTreeMap<TaskId, Captured>,
    /// Those of the primaries that took the snapshots.
    epochs: Vec<Epoch>,
}

impl Naming {
    pub(super) fn apply(&self, record: &mut JobRecord) {
        let is_later = record.latest().is_none_or(|latest| latest.id < self.completed.id);
        invariant!(is_later, "the latest checkpoint never goes back");
        record.pending = None;
        record.completed.push(self.completed);
        record.completed.drain(..record.completed.len().saturating_sub(self.retain));
        if record.generation != self.completed.generation {
            return;
        }
        record.stopped = self.last;
        let taken = self.snapshots.values().zip(&self.epochs);
        for (task, (snapshot, &epoch)) in record.tasks.iter_mut().zip(taken) {
            task.guarded &= !(snapshot.calm && task.epoch == epoch);
            task.chain = snapshot.extend(task.chain);
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Checkpoints {
    due: Time,
    started: Time,
    requested: bool,
    hasty: bool,
    failures: Backoff,
    snapshots: BTreeMap<TaskId, Captured>,
    untidy: bool,
    pub(super) naming: Option<Naming>,
    pub(super) stopping: Option<Alignment>,
}

impl Checkpoints {
    pub(super) fn new(due: Time) -> Self {
        Self { due, ..Self::default() }
    }

    pub(super) fn reschedule(&mut self, old: Duration, new: Duration) {
        if old != new {
            self.due = self.started + new;
        }
    }

    pub(super) fn is_naming(&self) -> bool {
        self.naming.is_some()
    }
}

impl Supervisor {
    /// Starts a checkpoint as soon as one can start.
    pub fn request_checkpoint(&mut self) {
        self.checkpoints.requested = true;
    }

    /// The same, and that one overtakes queued records in the end, whatever the policy.
    pub fn hasten_checkpoint(&mut self) {
        (self.checkpoints.requested, self.checkpoints.hasty) = (true, true);
        if self.record.pending.is_some_and(|it| it.alignment == Alignment::Aligned) {
            self.abort("the job is changing");
        }
    }

    /// Lets checkpoints take at least so long, from the one under way on.
    pub fn extend_timeout(&mut self, timeout: Duration) {
        self.policy.timeout = self.policy.timeout.max(timeout);
    }

    /// Takes a last checkpoint, after which tasks only commit their output.
    pub fn stop(&mut self, alignment: Alignment) {
        if self.checkpoints.stopping.replace(alignment) != Some(alignment) {
            self.abort("the job is stopping");
        }
    }

    /// Setting a record aside changes state, which a stopped job cannot. So it runs once more,
    /// without new input, or there could be a new refusal each time.
    pub(super) fn reopen_if_refused(&mut self) {
        if self.record.draining && !self.is_stopping() {
            self.record.draining = false;
            self.change();
        }
        if self.record.stopped && self.is_refused() {
            Probe::Reopened.hit();
            (self.record.stopped, self.record.draining) = (false, true);
            self.repeat_generation();
        }
    }

    /// Whether some output can be committed only in another generation.
    pub fn is_refused(&self) -> bool {
        !self.all(|status| !status.refused)
    }

    /// How to take the last checkpoint, if it is time for that. One that came before the refused
    /// output was dealt with would have to be taken again.
    fn last_alignment(&self) -> Option<Alignment> {
        self.checkpoints.stopping.filter(|_| self.record.settled || !self.record.draining)
    }

    /// Whether [`Self::stop`] has been called in this generation.
    pub fn is_stopping(&self) -> bool {
        self.checkpoints.stopping.is_some()
    }

    /// Takes a task's report that its snapshot is synced. Returns whether it counts.
    pub fn snapshot(&mut self, task: TaskId, fence: Fence, snapshot: Captured) -> bool {
        if !self.is_current(task, fence) || !self.is_open(snapshot.id) {
            return false;
        }
        let snapshots = &mut self.checkpoints.snapshots;
        if snapshots.insert(task, snapshot).is_none() && snapshots.len() == self.record.tasks.len()
        {
            self.actions.push(Action::WriteManifest(snapshot.id));
            if Bug::NameCheckpointBeforeSync.is_planted() {
                self.written(snapshot.id);
            }
        }
        true
    }

    /// The manifest of checkpoint `id` is synced.
    pub fn written(&mut self, id: CheckpointId) {
        if self.is_open(id) {
            self.checkpoints.naming = Some(Naming {
                completed: Completed { id, generation: self.record.generation, published: false },
                last: self.record.pending.is_some_and(|pending| pending.last),
                retain: self.policy.retain,
                epochs: self.record.tasks.iter().map(|task| task.epoch).collect(),
                snapshots: std::mem::take(&mut self.checkpoints.snapshots),
            });
        }
    }

    /// Checkpoint `id` cannot complete.
    pub fn decline(&mut self, id: CheckpointId, reason: &str, now: Time) {
        if self.is_open(id) {
            self.abort(reason);
            self.checkpoints.failures.fail(now);
            // Its files may be what fills the disk.
            self.checkpoints.untidy = true;
        }
    }

    /// The latest checkpoint of this generation, counting one that is being named. Replicas may
    /// hear of that before they hear of any decision made now, and forget what came before it.
    pub(super) fn newest_own(&self) -> Option<CheckpointId> {
        let naming = self.checkpoints.naming.as_ref().map(|naming| naming.completed);
        let own = naming.filter(|it| it.generation == self.record.generation);
        own.map(|it| it.id).or(self.record.latest_own())
    }

    fn is_open(&self, id: CheckpointId) -> bool {
        self.record.pending.is_some_and(|pending| pending.id == id) && !self.checkpoints.is_naming()
    }

    /// Gives up the checkpoint under way, if it still can. Another follows without delay.
    pub(super) fn abort(&mut self, reason: &str) -> bool {
        let open = self.record.pending.filter(|pending| self.is_open(pending.id));
        let Some(Pending { id, .. }) = open else { return false };
        self.record.pending = None;
        self.checkpoints.snapshots.clear();
        self.checkpoints.requested = true;
        self.notify(Notice::CheckpointAborted { id, reason: reason.to_owned() });
        self.change();
        true
    }

    /// The store now names the checkpoint.
    pub(super) fn named(&mut self, now: Time) {
        let Some(naming) = self.checkpoints.naming.take() else { return };
        naming.apply(&mut self.record);
        self.checkpoints.hasty &= self.checkpoints.requested;
        self.checkpoints.failures = Backoff::default();
        self.checkpoints.untidy = true;
        let took = now - self.checkpoints.started;
        self.notify(Notice::CheckpointCompleted { checkpoint: naming.completed, took });
    }

    pub(super) fn drive_checkpoints(&mut self, now: Time) {
        if let Some(pending) = self.record.pending {
            if now >= self.checkpoints.started + self.policy.timeout {
                self.decline(pending.id, "it timed out", now);
            } else if pending.alignment != Alignment::Unaligned
                && self.is_open(pending.id)
                && !self.all(|status| !status.starved)
            {
                // The tasks that feed a starved one cannot reach their barriers either.
                self.record.pending = Some(Pending { alignment: Alignment::Unaligned, ..pending });
                self.change();
            }
            return;
        }
        // A primary that is not ready may still be reading an older checkpoint.
        if self.is_ready() && std::mem::take(&mut self.checkpoints.untidy) {
            let (retained, ended) = (self.record.completed.clone(), self.record.ended());
            self.actions.push(Action::CleanUp { retained, ended });
        }
        if self.record.stopped {
            self.mark_published();
        } else if (self.is_ready() || Bug::CheckpointDuringReplay.is_planted())
            && self.checkpoints.failures.is_over(now)
            && self.is_wanted(now)
        {
            self.start_checkpoint(now);
        }
    }

    fn is_wanted(&self, now: Time) -> bool {
        let latest = self.record.latest().map(|latest| latest.id).unwrap_or_default();
        let asked = !self.all(|status| status.wants_checkpoint.is_none_or(|after| after < latest));
        let Checkpoints { requested, due, .. } = self.checkpoints;
        requested || asked || self.last_alignment().is_some() || now >= due
    }

    fn start_checkpoint(&mut self, now: Time) {
        let id = self.record.issued.next();
        let stopping = self.last_alignment();
        let alignment = match stopping.unwrap_or(self.policy.alignment) {
            Alignment::Aligned if self.checkpoints.hasty => Alignment::Auto,
            alignment => alignment,
        };
        self.record.issued = id;
        self.record.pending = Some(Pending { id, alignment, last: stopping.is_some() });
        self.checkpoints.requested = false;
        self.checkpoints.started = now;
        self.checkpoints.due = now + self.policy.interval;
        self.notify(Notice::CheckpointStarted(id));
        self.change();
    }

    fn mark_published(&mut self) {
        if self.all(|status| status.flushed)
            && let Some(latest) = self.record.completed.last_mut()
            && !latest.published
        {
            latest.published = true;
            self.change_durably();
        }
    }

    pub(super) fn checkpoint_deadline(&self, now: Time) -> Option<Time> {
        let Checkpoints { started, due, failures, .. } = self.checkpoints;
        let deadline = match self.record.pending {
            Some(_) => started + self.policy.timeout,
            None if self.checkpoints.requested => failures.deadline(now)?,
            None => failures.deadline(now).unwrap_or(due),
        };
        (deadline - now > Duration::ZERO).then_some(deadline)
    }
}
