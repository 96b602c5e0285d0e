//! Where the application's questions go in, from any thread and any runtime.
//!
//! The caller's own thread sends a question, and the thread that gets the answer wakes the caller.
//! The main thread only keeps time.

use std::hash::{BuildHasher, RandomState};
use std::pin::pin;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::{Either, select};
use parking_lot::Mutex;
use standfast_replication::{HostId, JobRecord, ReplicaId, Time};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::Shared;
use crate::base::codec::Packet;
use crate::base::error::{Error, ErrorKind, Result};
use crate::dataflow::graph::Plan;
use crate::dataflow::question::{Errand, Response};
use crate::engine::coordinator::{CoordinatorInput, Request};
use crate::engine::switchboard::{Asker, Switchboard};

/// What a question weighs beside its wish.
const OVERHEAD_BYTES: usize = 512;

/// How long a caller waits.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Patience {
    /// As `requests.timeout` says.
    Usual,
    For(Duration),
    Endless,
}

/// A question keeps its room until it is answered or given up, even if its caller has gone.
struct Ticket(oneshot::Sender<Result<Packet>>, OwnedSemaphorePermit);

impl Asker for Ticket {
    fn is_gone(&self) -> bool {
        self.0.is_canceled()
    }
}

struct Inner {
    switchboard: Switchboard<Ticket>,
    timeout: Duration,
    /// When the main thread will next look.
    alarm: Option<Time>,
}

pub(crate) struct Desk {
    inner: Mutex<Inner>,
    /// A permit is a byte.
    room: Arc<Semaphore>,
    most_bytes: usize,
    sooner: Notify,
    outcome: OnceLock<Result<()>>,
    shared: Weak<Shared>,
}

impl std::fmt::Debug for Desk {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Desk").finish_non_exhaustive()
    }
}

impl Desk {
    pub(super) fn new(plan: &Plan, shared: Weak<Shared>) -> Self {
        let (switchboard, most_bytes) =
            (Switchboard::new(random_id(), plan), plan.config.outbox_bytes / 2);
        Self {
            inner: Mutex::new(Inner {
                switchboard,
                timeout: plan.config.request_timeout,
                alarm: None,
            }),
            room: Arc::new(Semaphore::new(most_bytes)),
            most_bytes,
            sooner: Notify::new(),
            outcome: OnceLock::new(),
            shared,
        }
    }

    /// Asks `operator`. If there is no room, it waits for some only if it `may_wait`.
    pub(crate) async fn ask(
        &self,
        operator: Arc<str>,
        errand: Errand,
        patience: Patience,
        may_wait: bool,
    ) -> Result<Packet> {
        let since = self.shared.upgrade().ok_or_else(|| self.reason())?.clock.now();
        let timeout = match patience {
            Patience::Usual => Some(self.timeout()),
            Patience::For(span) => Some(span),
            Patience::Endless => None,
        };
        let bytes = if errand.wish.makes_room() { 0 } else { errand.bytes + OVERHEAD_BYTES };
        let bytes = bytes.min(self.most_bytes) as u32;
        let room = match self.room.clone().try_acquire_many_owned(bytes) {
            Err(_) if may_wait => self.wait_for_room(bytes, timeout).await,
            room => room.ok(),
        };
        let Some(room) = room else {
            let full = "too many requests wait for their answer, so this one was not sent";
            let full = || Error::new(ErrorKind::Busy, full).in_operator(&operator);
            return Err(if self.room.is_closed() { self.reason() } else { full() });
        };
        let (sender, outcome) = oneshot::channel();
        self.update(|inner, now| {
            if self.outcome().is_none() {
                let (timeout, ticket) = (timeout.map(|span| (since, span)), Ticket(sender, room));
                inner.switchboard.ask((operator, errand), timeout, Some(ticket), now);
            }
        });
        outcome.await.unwrap_or_else(|_| Err(self.reason()))
    }

    /// Asks the coordinator.
    pub(crate) async fn request(&self, request: Request) -> Result<Packet> {
        let (responder, response) = oneshot::channel();
        // If the job is over, the responder is dropped, which says so.
        let input = CoordinatorInput::Request(request, responder);
        self.shared.upgrade().ok_or_else(Error::stopped)?.tell_coordinator(input);
        response.await.unwrap_or_else(|_| Err(Error::stopped()))
    }

    async fn wait_for_room(
        &self,
        bytes: u32,
        timeout: Option<Duration>,
    ) -> Option<OwnedSemaphorePermit> {
        match select(pin!(self.room.clone().acquire_many_owned(bytes)), pin!(self.sleep(timeout)))
            .await
        {
            Either::Left((room, _)) => room.ok(),
            Either::Right(_) => None,
        }
    }

    /// Ends after `span`, or with the job. The caller may have no timer of its own.
    fn sleep(&self, span: Option<Duration>) -> impl Future<Output = ()> + use<> {
        let (mut sender, woken) = oneshot::channel::<()>();
        self.spawn(async move {
            let span = span.unwrap_or(Duration::MAX);
            let _ = tokio::time::timeout(span, sender.cancellation()).await;
        });
        async { _ = woken.await }
    }

    /// Runs `future` on the main thread, for as long as the job lasts.
    pub(crate) fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        self.shared.upgrade().map(|shared| shared.blocking.spawn(future));
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.inner.lock().timeout
    }

    /// Whether all that is committed is also synced.
    pub(crate) fn is_journaled(&self) -> bool {
        self.inner.lock().switchboard.record().is_some_and(JobRecord::is_journaled)
    }

    /// How the job ended, once it has.
    pub(crate) fn outcome(&self) -> Option<&Result<()>> {
        self.outcome.get()
    }

    fn reason(&self) -> Error {
        match self.outcome() {
            Some(Err(failure)) if failure.kind() != ErrorKind::Stopped => {
                Error::new(ErrorKind::Stopped, failure).within("the job has failed")
            }
            _ => Error::stopped(),
        }
    }

    /// Changes the switchboard, and then does what that wants, outside the lock.
    fn update(&self, change: impl FnOnce(&mut Inner, Time)) {
        let Some(shared) = self.shared.upgrade() else { return };
        let mut inner = self.inner.lock();
        change(&mut inner, shared.clock.now());
        let (effects, deadline) = (inner.switchboard.take_effects(), inner.switchboard.deadline());
        if deadline.is_some_and(|at| inner.alarm.is_none_or(|alarm| at < alarm)) {
            inner.alarm = deadline;
            self.sooner.notify_one();
        }
        drop(inner);
        effects.questions.into_iter().for_each(|(to, question)| shared.ask(to, question));
        for (Ticket(sender, room), outcome) in effects.outcomes {
            // First, so that a caller who asks again finds the room that it had.
            drop(room);
            _ = sender.send(outcome);
        }
    }

    pub(super) fn hear(&self, responses: impl IntoIterator<Item = Response>) {
        self.update(|inner, _| responses.into_iter().for_each(|it| inner.switchboard.hear(it)));
    }

    pub(super) fn take_record(
        &self,
        record: Arc<JobRecord>,
        plan: Arc<Plan>,
        node: Option<HostId>,
    ) {
        self.update(|inner, now| {
            inner.timeout = plan.config.request_timeout;
            inner.switchboard.take_record((record, plan), node, now);
        });
    }

    #[cfg_attr(not(feature = "cluster"), expect(dead_code, reason = "only links lose anything"))]
    pub(super) fn ask_again(&self, replicas: &[ReplicaId]) {
        self.update(|inner, now| inner.switchboard.ask_again(|it| replicas.contains(&it), now));
    }

    /// Runs on the main thread.
    pub(super) async fn keep_time(self: Arc<Self>) {
        loop {
            let mut alarm = None;
            self.update(|inner, now| {
                inner.switchboard.poll(now);
                inner.alarm = inner.switchboard.deadline();
                alarm = inner.alarm.map(|at| at - now);
            });
            let _ =
                tokio::time::timeout(alarm.unwrap_or(Duration::MAX), self.sooner.notified()).await;
        }
    }

    pub(super) fn close(&self, failure: Option<&Error>) {
        let _ = self.outcome.set(failure.cloned().map_or(Ok(()), Err));
        self.room.close();
        self.update(|inner, _| inner.switchboard.close(&self.reason()));
    }
}

/// Two processes with one id would be given each other's answers, so it comes from the system.
fn random_id() -> u64 {
    RandomState::new().hash_one(std::process::id())
}
