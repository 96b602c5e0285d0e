//! What nodes say to each other, and what the registry says of them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use standfast_replication::{Beat, CheckpointId, HostDisk, HostId, JobRecord, ReplicaId, TaskId};

use crate::base::codec::{self, FrameKind, Packet};
use crate::base::error::{Error, ErrorKind, Result, contain, fail};
use crate::base::event::Event;
use crate::base::time::Timestamp;
use crate::dataflow::request::{Request, Response};
use crate::dataflow::shape::Shape;
use crate::engine::coordinator::{JobRequest, Warmup};
use crate::engine::replica::{Envelope, Message, Notification, Vitals};

pub(crate) const LARGEST_MESSAGE_BYTES: usize = 1 << 30;

/// One life of one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    /// The revision at which it first wrote to etcd. Older nodes have lower. Random bits below that
    /// keep it apart from threads, and from the nodes of an etcd that has lost its data.
    pub host: HostId,
    /// Its name.
    pub node: String,
    /// Where it listens.
    pub address: String,
    /// Whether it speaks TLS.
    pub tls: bool,
}

/// From one node to another. Those on one link arrive in order, until it breaks.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "most variants are plain")]
pub enum NodeMessage {
    /// Shows that a quiet connection is there.
    Nothing,
    Beat(Beat),
    Message(ReplicaId, Envelope<Message>),
    /// The same, without its batch. The link has carried that in an entry, so many batches ago.
    Again(ReplicaId, Envelope<Message>, usize),
    #[serde(rename = "Question")]
    TaskRequest(ReplicaId, Request),
    Responses(Vec<Response>),
    /// These replicas have started. What was sent to them before was dropped.
    Spawned(Vec<ReplicaId>),
    Vitals(Vec<(TaskId, Vitals)>),
    Event(Event),
    /// What the sender's system clock shows.
    Clock(Timestamp),
    /// The sender has this disk for journals. It comes before the first beat.
    Disk(HostDisk),

    // To the supervisor.
    Notification(Envelope<Notification>),
    /// These replicas are dead, through the fault of the one named.
    Dead(Vec<ReplicaId>, Option<ReplicaId>),
    Request(u64, JobRequest),
    Cancel(u64),
    Warmed(CheckpointId, Result<bool>),

    // From the supervisor.
    Record {
        record: Arc<JobRecord>,
        shape: Shape,
        job: u64,
    },
    Started,
    Warm(Box<Warmup>),
    Cool,
    Panic(ReplicaId),
    Kill(ReplicaId),
    Answer(u64, Result<Packet>),
    /// The job is over for the receiver.
    Over(Result<()>),
}

impl NodeMessage {
    /// Whether it may be large. Other messages may overtake those that are.
    pub fn is_bulk(&self) -> bool {
        match self {
            Self::Message(_, envelope) => envelope.body.is_bulk(),
            message => {
                matches!(message, Self::Again(..) | Self::TaskRequest(..) | Self::Responses(_))
            }
        }
    }

    pub(crate) fn frame(&self) -> Result<Vec<u8>> {
        // This runs the user's `Serialize`.
        let framed = contain(|| codec::frame(FrameKind::Message, self));
        let frame = framed.map_err(|panic| Error::new(ErrorKind::Encoding, panic))??;
        if frame.len() > LARGEST_MESSAGE_BYTES {
            fail!(
                Encoding,
                "{} bytes cannot be sent to another node at once; the limit is 1 GiB",
                frame.len()
            );
        }
        Ok(frame)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_names_are_pinned() {
        codec::assert_pinned::<NodeMessage>("message-3");
        codec::assert_pinned::<Member>("member-1");
    }
}
