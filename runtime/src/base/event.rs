//! What a running job tells the application.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use standfast_replication as protocol;

/// One parallel task of an operator. `"accounts"` converts to its first task, and
/// `("accounts", 2)` to its third.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TaskName {
    operator: String,
    index: usize,
}

impl TaskName {
    /// The operator's name.
    pub fn operator(&self) -> &str {
        &self.operator
    }

    /// The task's number within the operator, from 0.
    pub fn index(&self) -> usize {
        self.index
    }
}

impl From<&str> for TaskName {
    fn from(operator: &str) -> Self {
        Self::from((operator, 0))
    }
}

impl From<(&str, usize)> for TaskName {
    fn from((operator, index): (&str, usize)) -> Self {
        Self { operator: operator.to_owned(), index }
    }
}

impl fmt::Display for TaskName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.operator, self.index)
    }
}

/// Why a primary was replaced.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Cause {
    /// A fault was injected, or its thread or node was lost.
    Killed,
    /// The application asked for a switchover, or a cluster moved the task.
    Planned,
    /// It panicked, with this message.
    Panicked(String),
    /// One call took longer than the hang timeout.
    Hung,
    /// It could not take up its predecessor's work, for this reason.
    Failed(String),
}

impl Cause {
    pub(crate) fn of(cause: protocol::Cause) -> Self {
        match cause {
            protocol::Cause::Killed => Self::Killed,
            protocol::Cause::Planned => Self::Planned,
            protocol::Cause::Panicked(message) => Self::Panicked(message),
            protocol::Cause::Hung => Self::Hung,
            protocol::Cause::Diverged(why) | protocol::Cause::Broken(why) => Self::Failed(why),
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Killed => f.write_str("was killed"),
            Self::Planned => f.write_str("was switched over"),
            Self::Panicked(message) => write!(f, "panicked: {message}"),
            Self::Hung => f.write_str("hung"),
            Self::Failed(reason) => write!(f, "failed: {reason}"),
        }
    }
}

/// A record that could not be decoded or processed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The operator or source that gave up on it.
    pub operator: String,
    /// Where it came from: a file and line, or a place in a channel.
    pub position: String,
    /// The record as text, cut off at 4 KiB.
    pub record: String,
    /// What went wrong.
    pub cause: String,
}

/// Something that happened to a running job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text describes its fields")]
pub enum Event {
    /// `task` has a new primary, under `epoch`.
    #[non_exhaustive]
    Failover { task: TaskName, epoch: u64, cause: Cause },
    /// `task` had no successor, so the whole job went back to its last checkpoint.
    #[non_exhaustive]
    Rollback { task: TaskName, cause: Cause },
    /// After a failover or a rollback, `task` works again. The `gap` counts from when its
    /// primary was given up, so it leaves out the timeout that a silent failure takes to notice.
    #[non_exhaustive]
    Recovered { task: TaskName, gap: Duration },
    /// `task` has no standby in sync. Losing its primary now would roll the job back.
    #[non_exhaustive]
    Unprotected { task: TaskName },
    /// `task` has a standby in sync again.
    #[non_exhaustive]
    Protected { task: TaskName },
    /// A replica of `task` computed other output than its primary did, and is being rebuilt. The
    /// operator is not deterministic.
    #[non_exhaustive]
    Diverged { task: TaskName },
    /// A worker thread is stuck, in `task` if that is known. It is abandoned and replaced.
    #[non_exhaustive]
    ThreadAbandoned { task: Option<TaskName> },
    /// A record was set aside. This event may repeat after a failover, and a task gives at most
    /// 100 a second. [`Job::dead_letters`](crate::Job::dead_letters) has each record once.
    DeadLetter(DeadLetter),
    /// A source, a sink or the store failed with `error`, and will be tried again.
    #[non_exhaustive]
    Retrying { task: Option<TaskName>, error: String },
    /// Checkpoint `id` began.
    #[non_exhaustive]
    CheckpointStarted { id: u64 },
    /// A checkpoint exists.
    CheckpointCompleted(Checkpoint),
    /// Checkpoint `id` was given up.
    #[non_exhaustive]
    CheckpointAborted { id: u64, reason: String },
    /// The job is on its way to new settings or a new program, and is now at `step`. The first such
    /// event of a change already says whether it `pauses` the job.
    #[non_exhaustive]
    Reconfiguring { step: String, pauses: bool },
    /// Settings or a program did not come into force, for this `reason`. The job runs on.
    #[non_exhaustive]
    NotReconfigured { reason: String },
    /// New settings, or a new program, are in force. No record was processed during `pause`.
    #[non_exhaustive]
    Reconfigured { pause: Duration },
    /// This node of a cluster is connected to `node`.
    #[non_exhaustive]
    NodeJoined { node: String },
    /// This node of a cluster has lost touch with `node`.
    #[non_exhaustive]
    NodeLost { node: String },
    /// `node`, which may be this one, now supervises the cluster.
    #[non_exhaustive]
    Supervising { node: String },
    /// The reader fell behind, and `count` events were dropped.
    #[non_exhaustive]
    Missed { count: u64 },
}

/// A completed checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Checkpoint {
    /// Its number.
    pub id: u64,
    /// The time from its start until the store named it.
    pub took: Duration,
    /// The bytes of state that it wrote.
    pub state_bytes: u64,
    /// The bytes of queued records that it wrote.
    pub in_flight_bytes: u64,
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failover { task, epoch, cause } => {
                write!(f, "{task} failed over to epoch {epoch}: its primary {cause}")
            }
            Self::Rollback { task, cause } => write!(f, "the job rolled back: {task} {cause}"),
            Self::Recovered { task, gap } => write!(f, "{task} works again, after {gap:.1?}"),
            Self::Unprotected { task } => write!(f, "{task} is unprotected"),
            Self::Protected { task } => write!(f, "{task} is protected again"),
            Self::Diverged { task } => write!(f, "{task} is not deterministic: a replica diverged"),
            Self::ThreadAbandoned { task: Some(task) } => {
                write!(f, "a thread that is stuck in {task} was abandoned")
            }
            Self::ThreadAbandoned { task: None } => f.write_str("a stuck thread was abandoned"),
            Self::DeadLetter(DeadLetter { operator, position, cause, .. }) => {
                write!(f, "{operator} set aside {position}: {cause}")
            }
            Self::Retrying { task: Some(task), error } => write!(f, "{task} will retry: {error}"),
            Self::Retrying { task: None, error } => write!(f, "the job will retry: {error}"),
            Self::CheckpointStarted { id } => write!(f, "checkpoint {id} started"),
            Self::CheckpointCompleted(Checkpoint { id, took, .. }) => {
                write!(f, "checkpoint {id} completed in {took:.1?}")
            }
            Self::CheckpointAborted { id, reason } => {
                write!(f, "checkpoint {id} was aborted: {reason}")
            }
            Self::Reconfiguring { step, .. } => write!(f, "changing: {step}"),
            Self::NotReconfigured { reason } => write!(f, "not changed: {reason}"),
            Self::Reconfigured { pause } if pause.is_zero() => {
                f.write_str("reconfigured, with no pause")
            }
            Self::Reconfigured { pause } => write!(f, "reconfigured, with a pause of {pause:.1?}"),
            Self::NodeJoined { node } => write!(f, "node {node} has joined"),
            Self::NodeLost { node } => write!(f, "node {node} is out of touch"),
            Self::Supervising { node } => write!(f, "node {node} supervises"),
            Self::Missed { count } => write!(f, "{count} events were missed"),
        }
    }
}

/// What a job has done.
///
/// The record counts are part of the job's state: they are exact through failures, and go on from
/// a restored checkpoint. The others count from this start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// Records that sources gave.
    pub records_in: u64,
    /// Records that sinks took and prepared for a commit, less those that it refused.
    pub records_out: u64,
    /// Records that came too late for their window or join.
    pub late: u64,
    /// Records that were set aside.
    pub dead_letters: u64,
    /// Timers on the wall clock that were still set when the input ended. What an operator would have
    /// done then is not done, unless a later run from the same store gets to it.
    #[serde(default)]
    pub unfired_timers: u64,
    /// How often a task got a new primary.
    pub failovers: u64,
    /// How often the job went back to a checkpoint.
    pub rollbacks: u64,
    /// Completed checkpoints.
    pub checkpoints: u64,
}
