//! The job record: the one account of who may do what.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    Bug, CheckpointId, Epoch, Fence, Generation, HostId, JournalPlace, Protection, ReplicaId,
    TaskId, TaskSpec, Term,
};

/// When a task cuts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Alignment {
    /// Once it has consumed every channel up to its barrier.
    Aligned,
    /// As soon as it hears of the checkpoint.
    Unaligned,
    /// Aligned until a timeout, then unaligned.
    Auto,
    /// Aligned, and with no record half done.
    Drained,
}

/// A replica, and where it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    /// Who.
    pub replica: ReplicaId,
    /// Where.
    pub host: HostId,
}

/// A follower that cannot be promoted yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Joiner {
    /// The follower.
    pub seat: Seat,
    /// The checkpoint that it loads, so as to be sent only what changed since.
    pub from: Option<CheckpointId>,
}

/// The files that make up a task's state in the latest checkpoint: one base, and increments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chain {
    /// The size of the base.
    pub base_bytes: u64,
    /// The size of the increments.
    pub added_bytes: u64,
    /// How many increments there are.
    pub increments: u32,
}

impl Chain {
    const LONGEST: u32 = 64;

    /// Whether the next checkpoint should write a new base.
    pub fn is_worn(&self) -> bool {
        self.added_bytes > self.base_bytes || self.increments >= Self::LONGEST
    }
}

/// A task's move to another protection, which is built up beside the one that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shift {
    /// What it will have.
    pub to: TaskSpec,
    /// The revision of the record at which it began, which tells it from any other.
    pub since: u64,
}

/// One copy of a task's journal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JournalCopy {
    /// Its name on the disk: the replica that began it. No two have the same, so a disk that is new, or
    /// that is another node's, cannot be taken for this one.
    pub stream: ReplicaId,
    /// The replica that writes it, or last did.
    pub writer: Seat,
    /// The node that had it then, for people.
    pub node: String,
}

/// One task's part of the record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskRecord {
    /// What it asks for.
    pub spec: TaskSpec,
    /// The epoch of its primary.
    pub epoch: Epoch,
    /// Its primary.
    pub primary: Seat,
    /// Followers that hold every committed entry.
    pub in_sync: Vec<Seat>,
    /// Followers on their way to being in sync.
    pub joining: Vec<Joiner>,
    /// Whether it runs one undoable record at a time, because it panicked.
    pub guarded: bool,
    /// Its files in the latest checkpoint.
    pub chain: Chain,
    /// The protection that it is moving to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shift: Option<Shift>,
    /// The copies of its journal, if that is on disks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub copies: Vec<JournalCopy>,
}

impl TaskRecord {
    /// How it is protected now.
    pub fn protection(&self) -> Protection {
        self.spec.protection()
    }

    /// Whether its journal is on disks.
    pub fn is_on_disks(&self) -> bool {
        !self.copies.is_empty()
    }

    /// Whether it has a journal in the store.
    pub fn has_store_journal(&self) -> bool {
        self.protection().journal && !self.is_on_disks()
    }

    /// Whether it has no replica, as no copy of its journal is at hand.
    pub fn awaits_disk(&self) -> bool {
        self.primary.host == HostId::NOWHERE
    }

    /// Whether one of its replicas writes `copy`.
    pub fn writes(&self, copy: &JournalCopy) -> bool {
        copy.writer == self.primary || self.in_sync.contains(&copy.writer)
    }

    /// The protection that it is moving to, or else the one that it has.
    pub fn next_spec(&self) -> TaskSpec {
        self.shift.map_or(self.spec, |shift| shift.to)
    }

    /// Whether those that join are to take the place of all its followers. Until they do, none is listed.
    pub fn swaps_followers(&self) -> bool {
        self.next_spec().has_other_followers_than(self.spec)
    }

    /// What those that join are for.
    pub fn joiners_spec(&self) -> TaskSpec {
        if self.swaps_followers() { self.next_spec() } else { self.spec }
    }

    /// Whether it keeps its log, and has upstream keep its input, back to the last checkpoint.
    pub fn holds_input(&self) -> bool {
        let is_early = !Bug::AcknowledgeWhileShifting.is_planted();
        self.protection().needs_input_resent()
            || (is_early && self.next_spec().protection().needs_input_resent())
    }

    /// Every replica of the task, the primary first.
    pub fn seats(&self) -> impl Iterator<Item = Seat> {
        let joining = self.joining.iter().map(|joiner| joiner.seat);
        [self.primary].into_iter().chain(self.in_sync.iter().copied()).chain(joining)
    }

    /// Whether `replica` belongs to the task.
    pub fn names(&self, replica: ReplicaId) -> bool {
        self.seats().any(|seat| seat.replica == replica)
    }

    /// The entry of `replica`, while it joins.
    pub fn joiner(&self, replica: ReplicaId) -> Option<Joiner> {
        self.joining.iter().copied().find(|joiner| joiner.seat.replica == replica)
    }
}

/// The checkpoint under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pending {
    /// Its number.
    pub id: CheckpointId,
    /// When tasks cut.
    pub alignment: Alignment,
    /// Whether tasks do nothing more after their cut.
    pub last: bool,
}

/// A checkpoint that exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Completed {
    /// Its number.
    pub id: CheckpointId,
    /// The generation that took it. Its positions mean something in that one alone.
    pub generation: Generation,
    /// Whether every sink token in it is known to be committed.
    pub published: bool,
}

/// Only the supervisor changes it, and no number in it is used twice.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobRecord {
    /// The supervisor that wrote it.
    pub term: Term,
    /// Orders the records of one term.
    pub revision: u64,
    /// The current generation.
    pub generation: Generation,
    /// Whether the latest checkpoint holds all that the job has done, and it does no more.
    pub stopped: bool,
    /// Whether sources take nothing in, as the job runs only to get output past a refusal.
    #[serde(default)]
    pub draining: bool,
    /// Whether tasks work on without the followers that they would wait for, and no output or answer
    /// leaves before a checkpoint has it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub holds_output: bool,
    /// Whether every task has started and committed its tokens of earlier generations. Until then
    /// this generation commits no output, so a failed start leaves nothing to take back.
    pub settled: bool,
    /// Where this generation keeps the journals that [suit disks](TaskSpec::suits_disks).
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub journals: JournalPlace,
    /// Whether a task with such a journal waits until it has two copies.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_two_disks: bool,
    /// The tasks.
    pub tasks: Vec<TaskRecord>,
    /// The highest replica id given out.
    pub last_replica: ReplicaId,
    /// The highest checkpoint id given out.
    pub issued: CheckpointId,
    /// The checkpoint under way.
    pub pending: Option<Pending>,
    /// The retained checkpoints, oldest first.
    pub completed: Vec<Completed>,
}

impl JobRecord {
    /// Whether requests and effects may go ahead: nothing can replace this generation unasked.
    pub fn may_act(&self) -> bool {
        self.settled && !self.draining && !self.holds_output
    }

    /// Whether `task` may give up the copies of its journal that nobody writes, and go on with one.
    pub fn may_go_on_alone(&self, task: TaskId) -> bool {
        let task = &self.tasks[task.0];
        let needs_two = self.needs_two_disks && !self.holds_output;
        let written = task.copies.iter().filter(|copy| task.writes(copy)).count();
        written == 1 && task.copies.len() > 1 && (!needs_two || Bug::AnswerFromOneDisk.is_planted())
    }

    /// The fence of `task`'s primary.
    pub fn fence(&self, task: TaskId) -> Fence {
        Fence { generation: self.generation, epoch: self.tasks[task.0].epoch }
    }

    /// The latest checkpoint.
    pub fn latest(&self) -> Option<Completed> {
        self.completed.last().copied()
    }

    /// The latest checkpoint, if this generation took it.
    pub fn latest_own(&self) -> Option<CheckpointId> {
        self.latest().filter(|latest| latest.generation == self.generation).map(|own| own.id)
    }

    /// The highest checkpoint that is known to have completed or been aborted.
    pub fn ended(&self) -> CheckpointId {
        self.pending.map_or(self.issued, |pending| CheckpointId(pending.id.0 - 1))
    }

    /// Whether this record was written after `other`.
    pub fn supersedes(&self, other: &Self) -> bool {
        (self.term, self.revision) > (other.term, other.revision)
    }

    /// Whether journals hold all that every task has done.
    pub fn is_journaled(&self) -> bool {
        !self.tasks.is_empty() && self.tasks.iter().all(|task| task.protection().journal)
    }

    /// Every replica, with its task.
    pub fn seats(&self) -> impl Iterator<Item = (TaskId, Seat)> {
        let tasks = self.tasks.iter().enumerate();
        tasks.flat_map(|(index, task)| task.seats().map(move |seat| (TaskId(index), seat)))
    }
}

impl fmt::Display for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.generation, self.epoch)
    }
}
