//! A worker thread, and the watchdog's view of it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use standfast_replication::ReplicaId;
use tokio::sync::{mpsc, oneshot};

use super::Shared;
use super::actor::{Address, Mailbox, ReplicaActor, WorkerState};
use super::threads::{Thread, UnstartedRuntime};
use crate::base::disk_wait::{Awaited, DiskWait};
use crate::base::error::Result;
use crate::base::sync::Raised;
use crate::base::{blocking, recycling};
use crate::engine::replica::Replica;

enum WorkerCommand {
    Start(Box<Replica>, Mailbox),
    Ping(oneshot::Sender<()>),
}

#[derive(Clone, Copy, Default)]
pub(super) struct Silence {
    pub(super) ticks: u32,
    /// Those at which it waited for the disk count apart.
    pub(super) disk_ticks: u32,
}

pub(super) struct Worker {
    commands: mpsc::UnboundedSender<(WorkerCommand, Raised)>,
    state: Arc<WorkerState>,
    thread: Thread,
    disk: DiskWait,
    /// The ping that has not been answered, and for how many of the watchdog's ticks.
    ping: Option<(oneshot::Receiver<()>, Silence)>,
}

impl Worker {
    /// A thread for many replicas. None may hold the others up until a full disk has room, so it fails instead.
    pub(super) fn spawn_shared(shared: &Arc<Shared>) -> Result<Self> {
        Self::spawn(shared).inspect(|worker| worker.disk.give_up())
    }

    pub(super) fn spawn(shared: &Arc<Shared>) -> Result<Self> {
        let (commands, mut queue) = mpsc::unbounded_channel();
        let state = Arc::<WorkerState>::default();
        let runtime = std::cell::Cell::new(Some(UnstartedRuntime::new("standfast-files")?));
        let (shared, its_state) = (shared.clone(), state.clone());
        let disk = DiskWait::default();
        let its_disk = disk.clone();
        let thread = Thread::spawn("standfast-work", move || {
            its_disk.adopt();
            recycling::limit_to(shared.spent.clone());
            blocking::work_for(shared.router.id());
            let runtime = || runtime.take().expect("a system asks for one runtime").unpack();
            actix_rt::System::with_tokio_rt(runtime).block_on(async {
                while let Some((command, _raised)) = queue.recv().await {
                    match command {
                        WorkerCommand::Start(replica, mailbox) => {
                            ReplicaActor::start(
                                replica,
                                mailbox,
                                shared.clone(),
                                its_state.clone(),
                            );
                        }
                        WorkerCommand::Ping(pong) => drop(pong),
                    }
                }
            });
        })?;
        Ok(Self { commands, state, thread, disk, ping: None })
    }

    fn send(&self, command: WorkerCommand) {
        // If the thread has died, the watchdog finds out.
        let _ = self.commands.send((command, self.state.signal.raise()));
    }

    /// Makes the replica reachable, and returns what starts it.
    pub(super) fn admit(&self, replica: Replica, shared: &Shared) -> impl FnOnce(&Self) + use<> {
        let (address, mailbox) = Address::new(self.state.signal.clone(), replica.channels());
        shared.addresses.insert(replica.id(), address);
        |state| state.send(WorkerCommand::Start(Box::new(replica), mailbox))
    }

    /// One tick of the watchdog. Returns for how many the thread has been silent. Counting ticks,
    /// not time, means that a pause of the whole process accuses nobody.
    pub(super) fn silence(&mut self) -> Silence {
        if self.commands.is_closed() {
            return Silence { ticks: u32::MAX, disk_ticks: 0 };
        }
        if let Some((pong, silence)) = &mut self.ping
            && pong.try_recv() == Err(oneshot::error::TryRecvError::Empty)
        {
            match self.disk.waits_for() {
                Awaited::Nothing => silence.ticks += 1,
                Awaited::Disk => silence.disk_ticks += 1,
                // No other thread would do better.
                Awaited::Room => {}
            }
            return *silence;
        }
        let (ping, pong) = oneshot::channel();
        self.send(WorkerCommand::Ping(ping));
        self.ping = Some((pong, Silence::default()));
        Silence::default()
    }

    pub(super) fn occupant(&self) -> Option<ReplicaId> {
        Some(ReplicaId(self.state.occupant.load(Relaxed))).filter(|id| id.0 != 0)
    }

    /// Tells the thread to end. It does so when it is next able to.
    pub(super) fn dismiss(self) -> Thread {
        self.disk.give_up();
        self.thread
    }
}
