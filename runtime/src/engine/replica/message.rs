//! What replicas say to each other and to the supervisor, and what they ask of their driver.

use std::fmt;
use std::sync::Arc;

use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use standfast_replication::{
    Append, Barrier, Captured, Cause, CheckpointId, EntryIndex, Fence, HostId, Position, Receipt,
    ReplicaId, Status, TaskId,
};

use crate::base::error::Error;
use crate::base::event::DeadLetter;
use crate::dataflow::flow::Chunk;
use crate::dataflow::request::Response;
use crate::engine::store::TaskPart;
use crate::engine::task::{Entry, Image, Pressure};

/// A message, with who sent it and under which primary.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Envelope<T> {
    /// The sender.
    pub from: ReplicaId,
    /// The sender's task.
    pub task: TaskId,
    /// The fence of the primary that the sender is, or follows.
    pub fence: Fence,
    /// The message.
    pub body: T,
}

/// From one replica to another.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each variant's text describes its fields")]
pub enum Message {
    /// Elements for the receiver's input `channel`. Without any, it asks for a receipt.
    Data { channel: usize, barrier: Option<Barrier>, run: Option<(Position, Chunk)> },
    /// The answer, for the sender's output `channel`.
    Receipt {
        channel: usize,
        receipt: Receipt,
        #[serde(default, skip_serializing_if = "standfast_replication::is_default")]
        pressure: Pressure,
    },
    /// Entries for a follower, and for a joining standby the image that they start from.
    Append { append: Append<Entry>, image: Option<Arc<Image>> },
    /// A follower holds the log up to here.
    Held(EntryIndex),
    /// A primary asks whether a joiner is ready.
    Hail,
    /// A follower is ready for entries, and may have missed some.
    Follow,
}

impl Message {
    /// Whether it should cut short the receiver's work. Plain data and credit can wait a turn.
    pub fn is_urgent(&self) -> bool {
        matches!(self, Self::Data { run: None, .. })
    }

    /// Whether it is between the two ends of a channel. Those of an actor may be the same task.
    pub(super) fn is_of_channel(&self) -> bool {
        matches!(self, Self::Data { .. } | Self::Receipt { .. })
    }

    /// Whether it carries records or state. Other messages may overtake those that do.
    pub fn is_bulk(&self) -> bool {
        matches!(self, Self::Data { run: Some(_), .. } | Self::Append { .. })
    }
}

/// From a replica to the supervisor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Notification {
    /// A primary's status.
    Status(Status),
    /// A primary's share of a checkpoint is synced.
    Snapshot(Captured, Box<TaskPart>),
    /// It cannot be, for this reason.
    Declined(CheckpointId, String),
    /// The replica is dead.
    Crashed(Cause),
    /// The job cannot go on.
    Failed(Error),
    /// A call to the outside world failed, and will be repeated.
    Retrying(String),
    /// A record was set aside.
    SetAside(DeadLetter),
}

/// I/O for the driver to run. Its outcome goes back to whoever asked.
pub struct Call<R> {
    /// Whether it may block, or take long, so that it must not run on a worker thread.
    pub blocking: bool,
    /// Whether answers or failovers wait for it, so that it must not queue behind the store's calls.
    pub is_urgent: bool,
    /// The work.
    pub future: BoxFuture<'static, R>,
}

impl<R> fmt::Debug for Call<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("blocking", &self.blocking).finish()
    }
}

/// What a replica wants done.
#[derive(Debug, Default)]
pub struct ReplicaEffects {
    /// Messages for other replicas. Those to one replica must arrive in order, but see
    /// [`Message::is_bulk`].
    pub messages: Vec<(ReplicaId, Envelope<Message>)>,
    /// Messages for the supervisor.
    pub notifications: Vec<Envelope<Notification>>,
    /// Answers for the application, in a cluster each with its node.
    pub responses: Vec<(Option<HostId>, Response)>,
    /// Calls to run.
    pub calls: Vec<Call<super::ReplicaReply>>,
}
