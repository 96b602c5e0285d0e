//! The supervisor's decisions: every change to the job record, and all clean-up.
//!
//! Tell it what happened, then call [`Supervisor::poll`] for what to do. It never acts on a
//! timeout alone where safety is at stake: a primary that is wrongly thought dead is fenced.

mod checkpoints;
mod disks;
mod failover;
mod placement;
mod publishing;
mod shifting;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::checkpoints::Captured;
use self::checkpoints::Checkpoints;
use self::disks::DiskWait;
pub use self::failover::Cause;
pub use self::placement::Placement;
use self::publishing::Publishing;
use crate::{
    Alignment, Backoff, CheckpointId, Completed, Fence, Generation, HostDisk, HostId, JobRecord,
    JournalPlace, Probe, ReplicaId, Seat, TaskId, TaskRecord, TaskSpec, Time,
};

/// The settings that decisions depend on.
#[derive(Clone, Debug)]
pub struct Policy {
    /// From the start of one checkpoint to the start of the next.
    pub interval: Duration,
    /// How long a checkpoint may take.
    pub timeout: Duration,
    /// When tasks cut.
    pub alignment: Alignment,
    /// How many checkpoints are kept.
    pub retain: usize,
    /// Whether standbys join from the latest checkpoint.
    pub join_from_checkpoint: bool,
    /// How many panics and hangs are survived within `restart_window`.
    pub max_restarts: usize,
    /// See `max_restarts`.
    pub restart_window: Duration,
    /// Whether going back to a checkpoint is acceptable.
    pub may_roll_back: bool,
    /// Whether another supervisor could take over, so that every change must be saved first.
    pub shared: bool,
    /// Where replicas are moved to when hosts come and go. With `None` they stay where they are.
    pub placement: Option<Placement>,
    /// The version of the program. Only hosts that have it are given replicas.
    pub program: u32,
    /// Whether all hosts share one disk for journals, as the threads of a process do.
    pub has_one_disk: bool,
}

/// All that a primary has to tell the supervisor. It repeats it to each new one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// It has fenced its predecessor and finished replay.
    pub ready: bool,
    /// It holds no token of an earlier generation.
    pub settled: bool,
    /// Its input has ended, and its work is done.
    pub finished: bool,
    /// The job has stopped, and it holds no token.
    pub flushed: bool,
    /// It needs a checkpoint later than this one.
    pub wants_checkpoint: Option<CheckpointId>,
    /// It can take no input until a checkpoint completes.
    pub starved: bool,
    /// The job has stopped, and it cannot commit its output before it has set some of that aside.
    pub refused: bool,
    /// Joiners that now hold every committed entry.
    pub joined: Vec<ReplicaId>,
    /// It has done all that the shift which began at this revision asks of it, but for joins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shifted: Option<u64>,
    /// It has fewer followers in sync than it waits for.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacks_followers: bool,
    /// It has loaded its copy of the journal, and has heard that it
    /// [may go on alone](JobRecord::may_go_on_alone).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_alone: bool,
}

/// Something for the supervisor's owner to do.
#[derive(Debug)]
pub enum Action {
    /// Swap this record into the store, then call [`Supervisor::saved`].
    Save(Arc<JobRecord>),
    /// Make the replicas match this record, and send it to all of them.
    Publish(Arc<JobRecord>),
    /// Write and sync this checkpoint's manifest, then call [`Supervisor::written`].
    WriteManifest(CheckpointId),
    /// Delete what is no longer needed. This stays safe however long it is delayed.
    CleanUp {
        /// The checkpoints whose files must stay.
        retained: Vec<Completed>,
        /// Files of later checkpoints must not be touched.
        ended: CheckpointId,
    },
    /// Tell the application.
    Notify(Notice),
    /// The job cannot go on.
    Halt(Halt),
}

/// What the application may want to know.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are plain")]
pub enum Notice {
    /// A task has a new primary.
    Failover { task: TaskId, fence: Fence, cause: Cause },
    /// The job went back to its latest checkpoint.
    Rollback { task: TaskId, cause: Cause },
    /// A task whose primary was lost so long ago is ready again.
    Recovered(TaskId, Duration),
    /// A task has no follower in sync.
    Unprotected(TaskId),
    /// A task has a follower in sync again.
    Protected(TaskId),
    /// A task waits for one of these nodes to come back with its disk.
    AwaitsDisks { task: TaskId, nodes: Vec<String> },
    /// A checkpoint began.
    CheckpointStarted(CheckpointId),
    /// A checkpoint exists.
    CheckpointCompleted { checkpoint: Completed, took: Duration },
    /// A checkpoint was given up.
    CheckpointAborted { id: CheckpointId, reason: String },
}

/// Why a job cannot go on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Halt {
    /// The task failed once too often.
    OutOfRestarts(TaskId, Cause),
    /// The task has no successor, and the policy forbids a rollback.
    RollbackRefused(TaskId, Cause),
}

#[derive(Clone, Debug, Default)]
struct Watch {
    status: Status,
    down_since: Option<Time>,
    joins: Backoff,
    last_follower_loss: Option<Time>,
    disk_wait: Option<DiskWait>,
}

impl Watch {
    /// One that waits for a follower is never ready without a join, so it counts too.
    fn is_up(&self) -> bool {
        self.status.ready || self.status.lacks_followers
    }
}

/// Decides who is primary, when to checkpoint, and when to roll back.
#[derive(Debug)]
pub struct Supervisor {
    policy: Policy,
    record: JobRecord,
    /// What each task is to have.
    wanted: Vec<TaskSpec>,
    /// Each with the version of its program.
    hosts: BTreeMap<HostId, u32>,
    /// The hosts that have a disk for journals.
    disks: BTreeMap<HostId, HostDisk>,
    leaving: BTreeSet<HostId>,
    /// Their disks are failing.
    ailing: BTreeSet<HostId>,
    /// Whether no replica is worth moving, until something changes.
    arranged: bool,
    has_halted: bool,
    watches: Vec<Watch>,
    /// When each was, and the task that it put on guard.
    restarts: VecDeque<(Time, Option<TaskId>)>,
    checkpoints: Checkpoints,
    publishing: Publishing,
    actions: Vec<Action>,
}

impl Supervisor {
    /// Takes charge of a stored record, under the next term. Follow with [`Self::begin`],
    /// [`Self::resume`] or [`Self::take_over`].
    pub fn new(
        policy: Policy,
        mut record: JobRecord,
        hosts: BTreeMap<HostId, u32>,
        now: Time,
    ) -> Self {
        record.term = record.term.next();
        record.pending = None;
        let mut supervisor = Self {
            watches: vec![Watch::default(); record.tasks.len()],
            checkpoints: Checkpoints::new(now + policy.interval),
            wanted: record.tasks.iter().map(TaskRecord::next_spec).collect(),
            policy,
            record,
            hosts,
            disks: BTreeMap::new(),
            leaving: BTreeSet::new(),
            ailing: BTreeSet::new(),
            arranged: false,
            has_halted: false,
            restarts: VecDeque::new(),
            publishing: Publishing::default(),
            actions: Vec::new(),
        };
        supervisor.change_durably();
        supervisor
    }

    /// Starts a new generation with these tasks, from the latest checkpoint.
    pub fn begin(&mut self, policy: Policy, tasks: &[TaskSpec]) {
        self.want(policy, tasks);
        // A job that was stopped, and is started on one node, is meant to have only that.
        self.record.needs_two_disks &= !(self.record.stopped && self.hosts.len() == 1);
        (self.record.stopped, self.record.draining) = (false, false);
        self.next_generation();
    }

    /// Carries on the generation of a dead process: each task takes up its journal.
    pub fn resume(&mut self, now: Time) {
        for task in 0..self.record.tasks.len() {
            if self.record.journals == JournalPlace::HostDisks
                && self.record.tasks[task].is_on_disks()
            {
                self.await_disk(TaskId(task), None, now);
                continue;
            }
            self.record.tasks[task].in_sync.clear();
            let seat = self.seat(&[], true);
            self.install(TaskId(task), seat);
        }
    }

    /// Carries on with a running job, of which the replicas that are `alive` remain.
    pub fn take_over(&mut self, alive: impl Fn(Seat) -> bool, now: Time) {
        Probe::SupervisorTookOver.hit();
        self.lose_all(|seat| !alive(seat), None, now);
    }

    /// Has the record saved again, for the sake of what its owner keeps with it.
    pub fn save(&mut self) {
        self.change_durably();
    }

    /// The record as decided, which may not be published yet.
    pub fn record(&self) -> &JobRecord {
        &self.record
    }

    /// What `task`'s primary last said.
    pub fn status(&self, task: TaskId) -> &Status {
        &self.watches[task.0].status
    }

    /// Whether `fence` is that of `task`'s current primary.
    pub fn is_current(&self, task: TaskId, fence: Fence) -> bool {
        fence.generation == self.record.generation && self.record.fence(task) == fence
    }

    /// Takes a primary's status. That of a deposed one is ignored.
    pub fn report(&mut self, task: TaskId, fence: Fence, status: Status, now: Time) {
        if self.is_current(task, fence) {
            for &follower in &status.joined {
                self.list(task, follower);
            }
            if let Some(since) = self.watches[task.0].down_since.take_if(|_| status.ready) {
                self.notify(Notice::Recovered(task, now - since));
            }
            self.watches[task.0].status = status;
        }
    }

    /// Whether every primary has fenced and finished replay.
    pub fn is_ready(&self) -> bool {
        self.all(|status| status.ready)
    }

    /// Whether every primary is ready and has all the followers that it asks for.
    pub fn is_protected(&self) -> bool {
        let followed = |task: &TaskRecord| {
            let spare = self.followers_for(task.spec).min(self.most_followers());
            task.in_sync.len() >= task.spec.followers.max(spare)
        };
        self.is_ready() && self.record.tasks.iter().all(followed)
    }

    /// Whether the input of every task has ended.
    pub fn is_finished(&self) -> bool {
        self.all(|status| status.finished)
    }

    /// Whether the job has stopped, with all output committed, and the store says so.
    pub fn is_done(&self) -> bool {
        let published = self.record.latest().is_some_and(|latest| latest.published);
        self.record.stopped && published && self.publishing.is_idle() && self.is_ready()
    }

    /// Makes the decisions that are due, and returns what to do.
    pub fn poll(&mut self, now: Time) -> Vec<Action> {
        self.reopen_if_refused();
        self.drive_shifts();
        self.evacuate(now);
        self.tend_disks(now);
        self.replenish(now);
        self.rearrange(now);
        if !self.record.settled && self.all(|status| status.settled) {
            self.record.settled = true;
            self.change_durably();
        }
        self.drive_checkpoints(now);
        self.publish();
        self.take_actions()
    }

    /// What is to be done so far, without any new decision.
    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// When to poll again if nothing happens.
    pub fn deadline(&self, now: Time) -> Option<Time> {
        let joins = self.watches.iter().filter_map(|watch| watch.joins.deadline(now));
        let reminders =
            self.watches.iter().filter_map(|watch| Some(watch.disk_wait.as_ref()?.remind_at));
        joins.chain(reminders).chain(self.checkpoint_deadline(now)).min()
    }

    /// The generation that the record is in.
    pub fn generation(&self) -> Generation {
        self.record.generation
    }

    fn all(&self, holds: impl Fn(&Status) -> bool) -> bool {
        self.watches.iter().all(|watch| holds(&watch.status))
    }

    fn notify(&mut self, notice: Notice) {
        self.actions.push(Action::Notify(notice));
    }
}
