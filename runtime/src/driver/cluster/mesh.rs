//! The links to other nodes, and which of them each replica is behind.
//!
//! A link is two connections. Records and state go on one, served by a thread of its own, and all
//! else on the other. If either fails the link is gone, and the protocol repeats what was lost.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use dashmap::DashMap;
use standfast_replication::{HostId, JobRecord, ReplicaId};
use tokio::io::{AsyncWriteExt, BufReader, BufWriter};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use super::handshake::Connected;
use super::tls::Stream;
use super::wire;
use crate::base::codec::FrameKind;
use crate::base::error::Result;
use crate::driver::Shared;
use crate::engine::node::{LARGEST_MESSAGE_BYTES, NodeInput, NodeMessage};
use crate::engine::replica::{Envelope, Message, ReplicaInput};

const BUFFER_BYTES: usize = 64 << 10;
/// Credit keeps a queue far below this. One that gets here all the same breaks its link.
const MOST_QUEUED_BYTES: usize = 1 << 30;

struct Connection {
    /// An empty frame breaks the link.
    frames: mpsc::UnboundedSender<Vec<u8>>,
    queued_bytes: Arc<AtomicUsize>,
    task: AbortHandle,
}

impl Connection {
    fn send(&self, frame: Vec<u8>) {
        let has_room = self.queued_bytes.fetch_add(frame.len(), Relaxed) < MOST_QUEUED_BYTES;
        // If the connection has failed, the node hears of that.
        let _ = self.frames.send(if has_room { frame } else { Vec::new() });
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Link {
    control: Connection,
    bulk: Connection,
}

#[derive(Default)]
pub(in crate::driver) struct Mesh {
    routes: DashMap<ReplicaId, HostId>,
    links: DashMap<HostId, Arc<Link>>,
}

impl Mesh {
    /// Sends a message to a replica on another node. Without a link it is lost, as on any network.
    pub(in crate::driver) fn send(&self, to: ReplicaId, envelope: Envelope<Message>) -> Result<()> {
        let Some(link) = self.host_of(to).and_then(|host| self.link(host)) else { return Ok(()) };
        let connection = if envelope.body.is_bulk() { &link.bulk } else { &link.control };
        NodeMessage::Message(to, envelope).frame().map(|frame| connection.send(frame))
    }

    pub(super) fn tell(
        &self,
        hosts: impl IntoIterator<Item = HostId>,
        message: &NodeMessage,
    ) -> Result<()> {
        let links: Vec<_> = hosts.into_iter().filter_map(|host| self.link(host)).collect();
        let frame = if links.is_empty() { Vec::new() } else { message.frame()? };
        links.iter().for_each(|link| link.control.send(frame.clone()));
        Ok(())
    }

    fn link(&self, host: HostId) -> Option<Arc<Link>> {
        self.links.get(&host).map(|link| link.clone())
    }

    fn host_of(&self, replica: ReplicaId) -> Option<HostId> {
        self.routes.get(&replica).map(|host| *host)
    }

    pub(super) fn route(&self, record: &JobRecord) {
        let named: HashMap<_, _> = record.seats().map(|(_, it)| (it.replica, it.host)).collect();
        self.routes
            .retain(|replica, _| *replica > record.last_replica || named.contains_key(replica));
        for (replica, host) in named {
            self.routes.insert(replica, host);
        }
    }

    pub(super) fn cut(&self, host: HostId) {
        self.links.remove(&host);
    }

    pub(super) fn cut_all(&self) {
        self.links.clear();
    }
}

/// What serves one link.
#[derive(Clone)]
pub(super) struct Pump {
    pub(super) shared: Arc<Shared>,
    pub(super) inputs: mpsc::UnboundedSender<NodeInput>,
    pub(super) host: HostId,
    /// Tells this link from earlier ones to the same node.
    pub(super) link: u64,
    pub(super) failure_timeout: Duration,
}

impl Pump {
    pub(super) fn start(self, connected: Connected, bulk_thread: &Handle) {
        let control = self.clone().connection(connected.control, &Handle::current());
        let bulk = self.clone().connection(connected.bulk, bulk_thread);
        self.shared.mesh.links.insert(self.host, Arc::new(Link { control, bulk }));
    }

    fn connection(self, stream: Stream, thread: &Handle) -> Connection {
        let ((frames, queue), queued_bytes) =
            (mpsc::unbounded_channel(), Arc::<AtomicUsize>::default());
        let queued = queued_bytes.clone();
        let task = thread.spawn(async move {
            let (reader, writer) = tokio::io::split(stream);
            let outcome = tokio::select! {
                biased;
                outcome = self.read(BufReader::with_capacity(BUFFER_BYTES, reader)) => outcome,
                outcome = self.write(BufWriter::with_capacity(BUFFER_BYTES, writer), queue, &queued) => outcome,
            };
            tracing::debug!(host = self.host.0, ?outcome, "a link has ended");
            let _ = self.inputs.send(NodeInput::Broken(self.host, self.link));
        });
        Connection { frames, queued_bytes, task: task.abort_handle() }
    }

    async fn read(&self, mut reader: BufReader<tokio::io::ReadHalf<Stream>>) -> io::Result<()> {
        loop {
            let limit = (FrameKind::Message, LARGEST_MESSAGE_BYTES);
            match wire::read(&mut reader, limit, self.failure_timeout * 10).await? {
                NodeMessage::Nothing => {}
                NodeMessage::Message(to, envelope) => {
                    // Our record may not name the sender yet, and it still needs its answer.
                    self.shared.mesh.routes.entry(envelope.from).or_insert(self.host);
                    self.shared.deliver(to, ReplicaInput::Message(envelope));
                }
                message => drop(self.inputs.send(NodeInput::Heard(
                    self.host,
                    self.link,
                    Box::new(message),
                ))),
            }
        }
    }

    async fn write(
        &self,
        mut writer: BufWriter<tokio::io::WriteHalf<Stream>>,
        mut queue: mpsc::UnboundedReceiver<Vec<u8>>,
        queued_bytes: &AtomicUsize,
    ) -> io::Result<()> {
        let nothing = NodeMessage::Nothing.frame().map_err(io::Error::other)?;
        loop {
            match tokio::time::timeout(self.failure_timeout, queue.recv()).await {
                Err(_quiet) => writer.write_all(&nothing).await?,
                Ok(Some(frame)) if !frame.is_empty() => {
                    writer.write_all(&frame).await?;
                    queued_bytes.fetch_sub(frame.len(), Relaxed);
                }
                Ok(_) => return Err(io::Error::other("too much is waiting to be sent")),
            }
            if queue.is_empty() {
                writer.flush().await?;
            }
        }
    }
}
