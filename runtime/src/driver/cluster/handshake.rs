//! Making connections. Of two nodes the younger dials, twice: once for control, once for bulk.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use standfast_replication::HostId;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::tls::NodeTls;
use super::wire::{self, Greeting, Hello, LARGEST_GREETING_BYTES};
use crate::base::codec::{FrameKind, Packet};
use crate::base::error::{Error, ErrorKind};
use crate::driver::control::{self, Connection};
use crate::driver::frames::{self, Stream};
use crate::engine::node::{Member, Miss};

/// With more, the oldest is dropped, so that silent strangers cannot keep a node out.
const MOST_HANDSHAKES: usize = 64;

/// The two connections to a node that has proved to belong.
pub(super) struct Connected {
    pub(super) host: HostId,
    pub(super) node: String,
    pub(super) control: Stream,
    pub(super) bulk: Stream,
}

pub(super) struct Handshake {
    pub(super) guard: NodeTls,
    pub(super) host: HostId,
    pub(super) node: String,
    pub(super) hello: Hello,
    pub(super) timeout: Duration,
    pub(super) control: control::Queue,
    /// Control connections that wait for their other half.
    pub(super) halves: Mutex<HashMap<u64, oneshot::Sender<Stream>>>,
}

impl Handshake {
    async fn greet(&self, stream: &mut Stream, link: u64) -> io::Result<()> {
        let hello = Packet::new(Hello { link, ..self.hello.clone() });
        let greeting =
            Greeting { version: wire::VERSION, node: self.node.clone(), host: self.host, hello };
        frames::write(stream, FrameKind::Greeting, &greeting).await
    }

    async fn hear(&self, stream: &mut Stream) -> io::Result<Greeting> {
        frames::read(stream, (FrameKind::Greeting, LARGEST_GREETING_BYTES), self.timeout).await
    }

    pub(super) async fn dial(&self, member: &Member) -> Result<Connected, Miss> {
        let link = fastrand::u64(..);
        let both =
            async { Ok((self.dial_one(member, link).await?, self.dial_one(member, link).await?)) };
        let (control, bulk) =
            tokio::time::timeout(self.timeout, both).await.unwrap_or(Err(Miss::Absent))?;
        Ok(Connected { host: member.host, node: member.node.clone(), control, bulk })
    }

    async fn dial_one(&self, member: &Member, link: u64) -> Result<Stream, Miss> {
        let stream = TcpStream::connect(&member.address).await.map_err(|_| Miss::Absent)?;
        let shake = async {
            let mut stream = self.guard.connect(stream, &member.address).await?;
            self.greet(&mut stream, link).await?;
            io::Result::Ok((self.hear(&mut stream).await?, stream))
        };
        let (greeting, stream) = shake.await.map_err(|error| self.explain(member, &error))?;
        if greeting.host != member.host {
            return Err(Miss::Absent);
        }
        greeting.check(&self.node, &self.hello).map_err(Miss::Mismatch)?;
        Ok(stream)
    }

    fn explain(&self, member: &Member, error: &io::Error) -> Miss {
        let why = match (self.guard.is_on(), member.tls) {
            _ if error.kind() == io::ErrorKind::TimedOut => return Miss::Absent,
            (false, true) => {
                "it asks for a certificate, and `cluster.tls` is not set here".to_owned()
            }
            (true, false) => "`cluster.tls` is set here, and not there".to_owned(),
            _ => error.to_string(),
        };
        let Member { node, address, .. } = member;
        let message = format!("the handshake with node `{node}` at {address} failed: {why}");
        Miss::Refused(Error::new(ErrorKind::Incompatible, message))
    }

    pub(super) async fn listen(
        self: Arc<Self>,
        listener: TcpListener,
        admitted_to: mpsc::UnboundedSender<Connected>,
    ) {
        let (mut handshakes, mut oldest_first) =
            (JoinSet::new(), std::collections::VecDeque::new());
        loop {
            let Ok((stream, from)) = listener.accept().await else {
                // The process may be out of file descriptors for a while.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            while handshakes.try_join_next().is_some() {}
            let (handshake, admitted_to) = (self.clone(), admitted_to.clone());
            oldest_first.push_back(handshakes.spawn(async move {
                let admitted =
                    tokio::time::timeout(handshake.timeout, handshake.admit(stream)).await;
                match admitted.unwrap_or_else(|late| Err(late.into())) {
                    Ok(connected) => drop(connected.map(|it| admitted_to.send(it))),
                    Err(error) => tracing::debug!(%from, %error, "a connection was refused"),
                }
            }));
            oldest_first.retain(|handshake| !handshake.is_finished());
            let excess = oldest_first.len().saturating_sub(MOST_HANDSHAKES);
            for handshake in oldest_first.drain(..excess) {
                handshake.abort();
            }
        }
    }

    async fn admit(&self, stream: TcpStream) -> io::Result<Option<Connected>> {
        let mut stream = self.guard.accept(stream).await?;
        let greeting = self.hear(&mut stream).await?;
        if greeting.host == HostId::NOWHERE {
            let mut command = Connection::new(stream);
            match self.guard.is_on() {
                true => self.control.admit(command).await,
                false => command.refuse("without `cluster.tls` the node cannot tell who calls; run the command on its machine").await,
            }
            return Ok(None);
        }
        let link = match greeting.check(&self.node, &self.hello) {
            Ok(hello) => hello.link,
            Err(error) => {
                // A node that was started again on its address dials its own last life, which etcd still lists.
                if greeting.host != self.host {
                    tracing::warn!(%error, "a node was refused");
                }
                // So that it can tell its own user why.
                return self.greet(&mut stream, 0).await.map(|()| None);
            }
        };
        let (sender, second) = oneshot::channel();
        let first = {
            let mut halves = self.halves.lock();
            halves.retain(|_, waiting| !waiting.is_closed());
            halves.remove(&link).or_else(|| halves.insert(link, sender))
        };
        self.greet(&mut stream, link).await?;
        if let Some(first) = first {
            return Ok(first.send(stream).ok().and(None));
        }
        let bulk = second.await.map_err(io::Error::other)?;
        Ok(Some(Connected { host: greeting.host, node: greeting.node, control: stream, bulk }))
    }
}

/// Connects the `standfast` command to a node. It greets as one that is no host.
#[cfg(feature = "cli")]
pub(in crate::driver) async fn call(
    tls: &crate::base::config::Tls,
    address: &str,
) -> crate::base::error::Result<Connection> {
    let (guard, version) = (NodeTls::new(tls)?, wire::VERSION);
    let greeting = Greeting {
        version,
        node: "the command".into(),
        host: HostId::NOWHERE,
        hello: Packet::new(()),
    };
    let call = async {
        let mut stream = guard.connect(TcpStream::connect(address).await?, address).await?;
        frames::write(&mut stream, FrameKind::Greeting, &greeting).await?;
        Ok(Connection::new(stream))
    };
    let called: io::Result<_> =
        tokio::time::timeout(control::PATIENCE, call).await.unwrap_or_else(|late| Err(late.into()));
    called.map_err(|error| {
        Error::new(ErrorKind::System, error).within(format_args!("cannot reach {address}"))
    })
}
