//! The links to other nodes, and which of them each replica is behind.
//!
//! A link is two connections. Records and state go on one, served by a thread of its own, and all
//! else on the other. If either fails the link is gone, and the protocol repeats what was lost.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use dashmap::DashMap;
use futures::channel::oneshot;
use parking_lot::Mutex;
use standfast_replication::{HostId, JobRecord, ReplicaId};
use tokio::io::{AsyncWriteExt, BufReader, BufWriter};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use super::carried::Carried;
use super::handshake::Connected;
use crate::base::codec::{FrameKind, Packet, PacketId};
use crate::base::error::Result;
use crate::dataflow::request::{Request, Response, unreadable};
use crate::driver::Shared;
use crate::driver::frames::{self, Stream};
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
    /// Held while a message that concerns it is queued.
    carried: Mutex<Carried<PacketId>>,
}

#[derive(Default)]
pub(in crate::driver) struct Mesh {
    routes: DashMap<ReplicaId, HostId>,
    links: DashMap<HostId, Arc<Link>>,
    me: OnceLock<HostId>,
}

impl Mesh {
    /// Sends a message to a replica on another node. Without a link it is lost, as on any network.
    pub(in crate::driver) fn send(&self, to: ReplicaId, envelope: Envelope<Message>) -> Result<()> {
        let Some(link) = self.host_of(to).and_then(|host| self.link(host)) else { return Ok(()) };
        if !envelope.body.is_bulk() {
            return NodeMessage::Message(to, envelope)
                .frame()
                .map(|frame| link.control.send(frame));
        }
        if let carried = link.carried.lock()
            && let Some(short) = carried.shorten(to, &envelope)
        {
            return short.frame().map(|frame| link.bulk.send(frame));
        }
        let frame = NodeMessage::Message(to, envelope.clone()).frame()?;
        let mut carried = link.carried.lock();
        carried.note(&envelope.body, PacketId::of);
        link.bulk.send(frame);
        Ok(())
    }

    /// As [`Self::send`]. A request that cannot be encoded is answered here.
    pub(in crate::driver) fn ask(&self, to: ReplicaId, request: Request) -> Result<(), Response> {
        let (caller, number) = (request.caller.id, request.number);
        let sent = self.tell(self.host_of(to), &NodeMessage::TaskRequest(to, request));
        sent.map_err(|error| Response { caller, number, outcome: Err(error), bytes: 0 })
    }

    pub(in crate::driver) fn respond(&self, host: HostId, mut responses: Vec<Response>) {
        let Err(error) = self.tell([host], &NodeMessage::Responses(responses.clone())) else {
            return;
        };
        // Together they may be too large, or one of them may be at fault.
        match &mut responses[..] {
            [only] if only.outcome.is_ok() => {
                only.outcome = Err(unreadable(error));
                self.respond(host, responses);
            }
            [_] => {}
            _ => responses.into_iter().for_each(|one| self.respond(host, vec![one])),
        }
    }

    pub(super) fn tell(
        &self,
        hosts: impl IntoIterator<Item = HostId>,
        message: &NodeMessage,
    ) -> Result<()> {
        let mut links = hosts.into_iter().filter_map(|host| self.link(host));
        let Some(first) = links.next() else { return Ok(()) };
        let (frame, is_bulk) = (message.frame()?, message.is_bulk());
        let send =
            |link: Arc<Link>, frame| if is_bulk { &link.bulk } else { &link.control }.send(frame);
        for link in links {
            send(link, frame.clone());
        }
        send(first, frame);
        Ok(())
    }

    pub(super) fn introduce(&self, me: HostId) {
        let _ = self.me.set(me);
    }

    pub(in crate::driver) fn is_me(&self, host: HostId) -> bool {
        self.me.get() == Some(&host)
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
        let (control, open_control) =
            self.clone().connection(connected.control, &Handle::current());
        let (bulk, open_bulk) = self.clone().connection(connected.bulk, bulk_thread);
        let link = Link { control, bulk, carried: Mutex::default() };
        self.shared.mesh.links.insert(self.host, Arc::new(link));
        drop((open_control, open_bulk));
    }

    /// It reads nothing until the sender is dropped, so that an answer finds the link in place.
    fn connection(self, stream: Stream, thread: &Handle) -> (Connection, oneshot::Sender<()>) {
        let (open, opened) = oneshot::channel();
        let ((frames, queue), queued_bytes) =
            (mpsc::unbounded_channel(), Arc::<AtomicUsize>::default());
        let queued = queued_bytes.clone();
        let task = thread.spawn(async move {
            let _ = opened.await;
            let (reader, writer) = tokio::io::split(stream);
            let outcome = tokio::select! {
                biased;
                outcome = self.read(BufReader::with_capacity(BUFFER_BYTES, reader)) => outcome,
                outcome = self.write(BufWriter::with_capacity(BUFFER_BYTES, writer), queue, &queued) => outcome,
            };
            tracing::debug!(host = self.host.0, ?outcome, "a link has ended");
            let _ = self.inputs.send(NodeInput::Broken(self.host, self.link));
        });
        (Connection { frames, queued_bytes, task: task.abort_handle() }, open)
    }

    async fn read(&self, mut reader: BufReader<tokio::io::ReadHalf<Stream>>) -> io::Result<()> {
        let mut carried = Carried::default();
        loop {
            let limit = (FrameKind::Message, LARGEST_MESSAGE_BYTES);
            match frames::read(&mut reader, limit, self.failure_timeout * 10).await? {
                NodeMessage::Nothing => {}
                NodeMessage::TaskRequest(to, request) => {
                    self.shared.deliver(to, ReplicaInput::Request(request))
                }
                NodeMessage::Responses(responses) => self.shared.router.hear(responses),
                NodeMessage::Message(to, envelope) => {
                    carried.note(&envelope.body, Packet::clone);
                    self.deliver(to, envelope);
                }
                NodeMessage::Again(to, envelope, ago) => {
                    let unknown =
                        || io::Error::other("a message refers to a batch that never came");
                    self.deliver(to, carried.restore(envelope, ago).ok_or_else(unknown)?);
                }
                message => drop(self.inputs.send(NodeInput::Heard(
                    self.host,
                    self.link,
                    Box::new(message),
                ))),
            }
        }
    }

    fn deliver(&self, to: ReplicaId, envelope: Envelope<Message>) {
        // Our record may not name the sender yet, and it still needs its answer.
        self.shared.mesh.routes.entry(envelope.from).or_insert(self.host);
        self.shared.deliver(to, ReplicaInput::Message(envelope));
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
