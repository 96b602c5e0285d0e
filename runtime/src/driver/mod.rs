//! The one module that has threads, clocks and actors. It drives the pure core, and does its I/O.
//!
//! A job has one main thread, some worker threads that each run an actix `System`, and a
//! pool for blocking calls. None of them is the application's.

mod actor;
#[cfg(feature = "cli")]
mod backups;
mod budget;
mod clocks;
#[cfg(feature = "cluster")]
mod cluster;
#[cfg(feature = "cli")]
mod console;
pub(crate) mod control;
mod events;
mod frames;
mod launch;
mod main_thread;
mod memory;
mod meter;
pub(crate) mod monitor;
mod pool;
mod router;
#[cfg(feature = "monitor")]
mod server;
mod solo;

mod state_disk;
mod store;
mod threads;
mod worker;

use std::sync::Arc;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use dashmap::DashMap;
use futures::future::BoxFuture;
use standfast_replication::{HostId, Intent, ReplicaId, Time};
use tokio::sync::mpsc;

use self::actor::Address;
#[cfg(feature = "cli")]
pub use self::backups::{back_up, restore};
#[cfg(feature = "cli")]
pub use self::console::Console;
pub(crate) use self::events::{Hook, next as next_event};
pub(crate) use self::launch::{Launched, launch};
pub(crate) use self::router::{Router, Timeout};
#[cfg(feature = "cli")]
pub use self::store::{Archive, Listed};
pub(crate) use self::store::{LatestRows, StoreLock, open_alone, open_to_read};
pub(crate) use self::threads::Thread;
use crate::dataflow::request::{Request, Response};
use crate::driver::monitor::Board;
use crate::engine::coordinator::CoordinatorInput;
use crate::engine::replica::{Call, Envelope, Message, ReplicaInput};

/// What the main thread waits for.
pub(crate) enum Command {
    Coordinator(CoordinatorInput),
    Stop(
        #[cfg_attr(not(feature = "cluster"), expect(dead_code, reason = "one process is all"))]
        Intent,
    ),
    /// End at once, as if the process had died.
    Abandon,
}

/// What all threads of a job share.
struct Shared {
    clock: Clock,
    /// The live replicas.
    addresses: DashMap<ReplicaId, Address>,
    #[cfg(feature = "cluster")]
    mesh: cluster::Mesh,
    control: control::Queue,
    board: Arc<Board>,
    router: Arc<Router>,
    /// For records and rows that wait to be freed.
    spent: Arc<crate::base::allowance::Allowance>,
    /// Unbounded in form only: a replica speaks when its status changes, and a caller then waits.
    supervisor: mpsc::UnboundedSender<Command>,
    blocking: tokio::runtime::Handle,
    /// The pool for [urgent](Call::is_urgent) calls.
    urgent: tokio::runtime::Handle,
}

impl Shared {
    fn deliver(&self, to: ReplicaId, input: ReplicaInput) {
        if let Some(address) = self.addresses.get(&to) {
            address.deliver(input);
        }
    }

    fn send(&self, to: ReplicaId, envelope: Envelope<Message>, hurried: bool) {
        if let Some(address) = self.addresses.get(&to) {
            address.deliver_hurried(ReplicaInput::Message(envelope), hurried);
        } else {
            #[cfg(feature = "cluster")]
            self.send_afar(to, envelope);
        }
    }

    #[cfg(feature = "cluster")]
    fn send_afar(&self, to: ReplicaId, envelope: Envelope<Message>) {
        let Envelope { from, task, fence, .. } = envelope;
        if let Err(error) = self.mesh.send(to, envelope) {
            let body = crate::engine::replica::Notification::Failed(error);
            self.tell_coordinator(CoordinatorInput::Notification(Envelope {
                from,
                task,
                fence,
                body,
            }));
        }
    }

    fn ask(&self, to: ReplicaId, request: Request) {
        if let Some(address) = self.addresses.get(&to) {
            address.deliver(ReplicaInput::Request(request));
        } else {
            #[cfg(feature = "cluster")]
            if let Err(refusal) = self.mesh.ask(to, request) {
                self.router.hear([refusal]);
            }
        }
    }

    /// Sends each node its answers together.
    fn respond(&self, responses: &mut Vec<(Option<HostId>, Response)>) {
        while let Some(&(host, _)) = responses.first() {
            let theirs = responses.extract_if(.., |(to, _)| *to == host).map(|(_, it)| it);
            match host {
                #[cfg(feature = "cluster")]
                Some(host) if !self.mesh.is_me(host) => self.mesh.respond(host, theirs.collect()),
                _ => self.router.hear(theirs),
            }
        }
    }

    fn kill(&self, replica: ReplicaId) {
        if let Some((_, address)) = self.addresses.remove(&replica) {
            address.kill();
        }
    }

    fn tell_coordinator(&self, input: CoordinatorInput) {
        // It fails only when the job is over.
        let _ = self.supervisor.send(Command::Coordinator(input));
    }

    /// The call as a future that any thread may poll. A blocking one is started on the pool.
    fn start<R: Send + 'static>(&self, call: Call<R>) -> BoxFuture<'static, R> {
        if !call.blocking {
            return call.future;
        }
        let runtime = self.blocking.clone();
        let pool = if call.is_urgent { &self.urgent } else { &self.blocking };
        let running = pool.spawn_blocking(move || runtime.block_on(call.future));
        Box::pin(async {
            match running.await {
                Ok(outcome) => outcome,
                // Calls contain their own panics, so the pool is shutting down.
                Err(_) => std::future::pending().await,
            }
        })
    }
}

/// The wall clock as it was at the start, moved on by the monotonic clock.
#[derive(Clone, Copy)]
struct Clock {
    wall: Time,
    start: Instant,
}

impl Clock {
    fn new() -> Self {
        let since_1970 = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self { wall: Time(0) + since_1970, start: Instant::now() }
    }

    fn now(self) -> Time {
        self.wall + self.start.elapsed()
    }

    fn instant(self, time: Time) -> tokio::time::Instant {
        (self.start + (time - self.wall)).into()
    }
}
