//! A worker thread, and the watchdog's view of it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use standfast_replication::ReplicaId;
use tokio::sync::{mpsc, oneshot};

use super::Shared;
use super::actor::{Address, Desk, Mailbox, ReplicaActor};
use super::threads::{Parcel, Thread};
use crate::base::error::Result;
use crate::base::sync::Raised;
use crate::engine::replica::Replica;

enum Errand {
    Start(Box<Replica>, Mailbox),
    Ping(oneshot::Sender<()>),
}

pub(super) struct Worker {
    errands: mpsc::UnboundedSender<(Errand, Raised)>,
    desk: Arc<Desk>,
    thread: Thread,
    /// The ping that has not been answered, and for how many of the watchdog's ticks.
    ping: Option<(oneshot::Receiver<()>, u32)>,
}

impl Worker {
    pub(super) fn spawn(shared: &Arc<Shared>) -> Result<Self> {
        let (errands, mut queue) = mpsc::unbounded_channel();
        let desk = Arc::<Desk>::default();
        let runtime = std::cell::Cell::new(Some(Parcel::new("standfast-files")?));
        let (shared, its_desk) = (shared.clone(), desk.clone());
        let thread = Thread::spawn("standfast-work", move || {
            let runtime = || runtime.take().expect("a system asks for one runtime").unpack();
            actix_rt::System::with_tokio_rt(runtime).block_on(async {
                while let Some((errand, _raised)) = queue.recv().await {
                    match errand {
                        Errand::Start(replica, mailbox) => {
                            ReplicaActor::start(replica, mailbox, shared.clone(), its_desk.clone());
                        }
                        Errand::Ping(pong) => drop(pong),
                    }
                }
            });
        })?;
        Ok(Self { errands, desk, thread, ping: None })
    }

    fn send(&self, errand: Errand) {
        // If the thread has died, the watchdog finds out.
        let _ = self.errands.send((errand, self.desk.signal.raise()));
    }

    /// Makes the replica reachable, and returns what starts it.
    pub(super) fn admit(&self, replica: Replica, shared: &Shared) -> impl FnOnce(&Self) + use<> {
        let (address, mailbox) = Address::new(self.desk.signal.clone());
        shared.addresses.insert(replica.id(), address);
        |worker| worker.send(Errand::Start(Box::new(replica), mailbox))
    }

    /// One tick of the watchdog. Returns for how many the thread has been silent. Counting ticks,
    /// not time, means that a pause of the whole process accuses nobody.
    pub(super) fn silence(&mut self) -> u32 {
        if self.errands.is_closed() {
            return u32::MAX;
        }
        if let Some((pong, ticks)) = &mut self.ping
            && pong.try_recv() == Err(oneshot::error::TryRecvError::Empty)
        {
            *ticks += 1;
            return *ticks;
        }
        let (ping, pong) = oneshot::channel();
        self.send(Errand::Ping(ping));
        self.ping = Some((pong, 0));
        0
    }

    pub(super) fn occupant(&self) -> Option<ReplicaId> {
        Some(ReplicaId(self.desk.occupant.load(Relaxed))).filter(|id| id.0 != 0)
    }

    /// Tells the thread to end. It does so when it is next able to.
    pub(super) fn dismiss(self) -> Thread {
        self.thread
    }
}
