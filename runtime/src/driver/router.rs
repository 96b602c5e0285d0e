//! Where the application's requests go in, from any thread and any runtime.
//!
//! The caller's own thread sends a request, and the thread that gets the answer wakes the caller.
//! The main thread only keeps time.

use std::hash::{BuildHasher, RandomState};
use std::pin::pin;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::{Either, select};
use parking_lot::Mutex;
use standfast_replication::{HostId, JobRecord, ReplicaId, Time};
use tokio::sync::{Notify, OwnedSemaphorePermit, watch};

use super::Shared;
use super::budget::{Budget, Budgets};
use crate::base::blocking;
use crate::base::codec::Packet;
use crate::base::error::{Error, ErrorKind, Result, fail};
use crate::base::meter::RequestMeter;
use crate::dataflow::graph::Plan;
use crate::dataflow::request::{NewRequest, Operation, Response};
use crate::engine::coordinator::{CoordinatorInput, JobRequest};
use crate::engine::open_requests::{OpenRequests, Waiter};

/// How long a caller waits.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Timeout {
    /// As `requests.timeout` says.
    Default,
    After(Duration),
    Never,
}

/// A request keeps its room until its caller has the answer, or if that has gone until it is answered
/// or given up.
struct WaitingCall {
    sender: oneshot::Sender<(Result<Packet>, OwnedSemaphorePermit, usize)>,
    permit: OwnedSemaphorePermit,
    answer_bytes: usize,
}

impl Waiter for WaitingCall {
    fn is_gone(&self) -> bool {
        self.sender.is_canceled()
    }

    fn weigh(&mut self, bytes: usize) {
        self.answer_bytes = bytes;
    }
}

/// Bytes that are set aside for one call of the application, which may ask several tasks in turn.
pub(crate) struct Reservation<'a> {
    router: &'a Router,
    operator: Arc<str>,
    budget: &'a Budget,
    /// When the call began, and how long it may take.
    timeout: Option<(Time, Duration)>,
    may_wait: bool,
    permit: Option<OwnedSemaphorePermit>,
}

impl Reservation<'_> {
    /// Asks one task. `None` means that the answer to a read was too large. The room has then been given
    /// back and made anew, so the caller must drop what it has gathered, and begin again.
    pub(crate) async fn ask(&mut self, mut request: NewRequest) -> Result<Option<Packet>> {
        let (router, budget) = (self.router, self.budget);
        let permit = match self.permit.take() {
            Some(permit) => permit,
            None => self.acquire(budget.estimate(&request.operation, request.bytes)).await?,
        };
        let (held_bytes, sent_bytes) = (permit.num_permits(), request.bytes);
        // With all of the budget, an answer of any size gets through.
        let is_limited = (1..budget.most_bytes).contains(&held_bytes);
        let room = Some(held_bytes.saturating_sub(sent_bytes))
            .filter(|_| is_limited && matches!(request.operation, Operation::Read(_)));
        request.room = room;
        let (sender, outcome) = oneshot::channel();
        router.update(|inner, now| {
            if router.outcome().is_none() {
                let call = WaitingCall { sender, permit, answer_bytes: 0 };
                inner.open_requests.ask(
                    (self.operator.clone(), request),
                    self.timeout,
                    Some(call),
                    now,
                );
            }
        });
        let (outcome, permit, bytes) = outcome.await.map_err(|_| router.reason())?;
        if held_bytes > 0 {
            budget.note_answer(bytes);
        }
        if room.is_some_and(|room| bytes > room) {
            drop(permit);
            self.permit = Some(self.acquire(sent_bytes + bytes + bytes / 4).await?);
            return Ok(None);
        }
        self.permit = Some(permit);
        outcome.map(Some)
    }

    async fn acquire(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let (free, bytes) = (&self.budget.free, bytes.min(self.budget.most_bytes) as u32);
        let permit = match free.clone().try_acquire_many_owned(bytes) {
            Err(_) if self.may_wait => {
                let now = self.router.now()?;
                let left = self.timeout.map(|(since, span)| span.saturating_sub(now - since));
                match select(
                    pin!(free.clone().acquire_many_owned(bytes)),
                    pin!(self.router.sleep(left)),
                )
                .await
                {
                    Either::Left((permit, _)) => permit.ok(),
                    Either::Right(_) => None,
                }
            }
            permit => permit.ok(),
        };
        permit.ok_or_else(|| {
            let full = "too many requests wait for their answer, so this one was not sent";
            match free.is_closed() {
                true => self.router.reason(),
                false => Error::new(ErrorKind::Busy, full).in_operator(&self.operator),
            }
        })
    }
}

struct Inner {
    open_requests: OpenRequests<WaitingCall>,
    timeout: Duration,
    /// When the main thread will next look.
    alarm: Option<Time>,
}

pub(crate) struct Router {
    inner: Mutex<Inner>,
    id: u64,
    budgets: Budgets,
    pub(crate) meter: Arc<RequestMeter>,
    sooner: Notify,
    outcome: OnceLock<Result<()>>,
    ended: watch::Sender<bool>,
    shared: Weak<Shared>,
}

impl std::fmt::Debug for Router {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Router").finish_non_exhaustive()
    }
}

impl Router {
    pub(super) fn new(plan: &Plan, meter: Arc<RequestMeter>, shared: Weak<Shared>) -> Self {
        let id = random_id();
        let open_requests = OpenRequests::new(id, plan);
        Self {
            inner: Mutex::new(Inner {
                open_requests,
                timeout: plan.config.request_timeout,
                alarm: None,
            }),
            id,
            budgets: Budgets::new(plan.config.outbox_bytes),
            meter,
            sooner: Notify::new(),
            outcome: OnceLock::new(),
            ended: watch::Sender::new(false),
            shared,
        }
    }

    /// Asks `operator`. If there is no room, it waits for some only if it `may_wait`.
    pub(crate) async fn ask(
        &self,
        operator: Arc<str>,
        request: NewRequest,
        timeout: Timeout,
        may_wait: bool,
    ) -> Result<Packet> {
        let mut room = self.reserve(operator, &request.operation, timeout, may_wait)?;
        loop {
            if let Some(answer) = room.ask(request.clone()).await? {
                return Ok(answer);
            }
        }
    }

    /// Room for requests like `operation`. It is taken with the first.
    pub(crate) fn reserve(
        &self,
        operator: Arc<str>,
        operation: &Operation,
        timeout: Timeout,
        may_wait: bool,
    ) -> Result<Reservation<'_>> {
        self.check_caller()?;
        let span = match timeout {
            Timeout::Default => Some(self.timeout()),
            Timeout::After(span) => Some(span),
            Timeout::Never => None,
        };
        let (timeout, budget) = (Some(self.now()?).zip(span), self.budgets.of(operation));
        Ok(Reservation { router: self, operator, budget, timeout, may_wait, permit: None })
    }

    fn now(&self) -> Result<Time> {
        Ok(self.shared.upgrade().ok_or_else(|| self.reason())?.clock.now())
    }

    /// It tells this job from any other in the process.
    pub(super) fn id(&self) -> u64 {
        self.id
    }

    /// Fails if the caller is code of this job that blocks its thread.
    pub(crate) fn check_caller(&self) -> Result<()> {
        if blocking::holds_up(self.id) {
            fail!(
                Request,
                "a handler or an operator cannot block on its own job, which would wait for it in \
                 turn; emit a record, and ask from `map_async` or from outside the job"
            );
        }
        Ok(())
    }

    /// Asks the coordinator.
    pub(crate) async fn ask_coordinator(&self, request: JobRequest) -> Result<Packet> {
        self.check_caller()?;
        let (responder, response) = oneshot::channel();
        // If the job is over, the responder is dropped, which says so.
        let input = CoordinatorInput::Request(request, responder);
        self.shared.upgrade().ok_or_else(Error::stopped)?.tell_coordinator(input);
        response.await.unwrap_or_else(|_| Err(Error::stopped()))
    }

    /// Ends after `span`, or with the job. The caller may have no timer of its own.
    pub(crate) fn sleep(&self, span: Option<Duration>) -> impl Future<Output = ()> + use<> {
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
        self.inner.lock().open_requests.record().is_some_and(JobRecord::is_journaled)
    }

    /// How the job ended, once it has.
    pub(crate) fn outcome(&self) -> Option<&Result<()>> {
        self.outcome.get()
    }

    /// Becomes true when the job has ended. The main thread then waits a moment for this to be dropped.
    pub(crate) fn watch_end(&self) -> watch::Receiver<bool> {
        self.ended.subscribe()
    }

    /// Lets those who [watch for the end](Self::watch_end) have their last word.
    pub(super) async fn see_off(&self) {
        self.ended.send_replace(true);
        let _ = tokio::time::timeout(Duration::from_secs(1), self.ended.closed()).await;
    }

    /// Waits until the messages that are under way now have been answered, but no longer than one may take by default.
    pub(crate) async fn settle(&self) {
        const PAUSE: Duration = Duration::from_millis(10);
        let unanswered = || self.inner.lock().open_requests.unanswered();
        let Some((_, last)) = unanswered() else { return };
        for _ in 0..self.timeout().as_millis() / PAUSE.as_millis() {
            if unanswered().is_none_or(|(first, _)| first > last) {
                break;
            }
            self.sleep(Some(PAUSE)).await;
        }
    }

    fn reason(&self) -> Error {
        match self.outcome() {
            Some(Err(failure)) if failure.kind() != ErrorKind::Stopped => {
                Error::new(ErrorKind::Stopped, failure).within("the job has failed")
            }
            _ => Error::stopped(),
        }
    }

    /// Changes the table of open requests, and then does what that wants, outside the lock.
    fn update(&self, change: impl FnOnce(&mut Inner, Time)) {
        let Some(shared) = self.shared.upgrade() else { return };
        let mut inner = self.inner.lock();
        change(&mut inner, shared.clock.now());
        let (effects, deadline) =
            (inner.open_requests.take_effects(), inner.open_requests.deadline());
        if deadline.is_some_and(|at| inner.alarm.is_none_or(|alarm| at < alarm)) {
            inner.alarm = deadline;
            self.sooner.notify_one();
        }
        drop(inner);
        for (to, request) in effects.requests {
            shared.ask(to, request);
        }
        for (WaitingCall { sender, permit, answer_bytes }, outcome) in effects.outcomes {
            _ = sender.send((outcome, permit, answer_bytes));
        }
    }

    pub(super) fn hear(&self, responses: impl IntoIterator<Item = Response>) {
        self.update(|inner, _| responses.into_iter().for_each(|it| inner.open_requests.hear(it)));
    }

    pub(super) fn take_record(
        &self,
        record: Arc<JobRecord>,
        plan: Arc<Plan>,
        node: Option<HostId>,
    ) {
        self.update(|inner, now| {
            inner.timeout = plan.config.request_timeout;
            inner.open_requests.take_record((record, plan), node, now);
        });
    }

    #[cfg_attr(not(feature = "cluster"), expect(dead_code, reason = "only links lose anything"))]
    pub(super) fn ask_again(&self, replicas: &[ReplicaId]) {
        self.update(|inner, now| inner.open_requests.ask_again(|it| replicas.contains(&it), now));
    }

    /// Runs on the main thread.
    pub(super) async fn keep_time(self: Arc<Self>) {
        loop {
            let mut alarm = None;
            self.update(|inner, now| {
                inner.open_requests.poll(now);
                inner.alarm = inner.open_requests.deadline();
                alarm = inner.alarm.map(|at| at - now);
            });
            let _ =
                tokio::time::timeout(alarm.unwrap_or(Duration::MAX), self.sooner.notified()).await;
        }
    }

    pub(super) fn close(&self, failure: Option<&Error>) {
        let _ = self.outcome.set(failure.cloned().map_or(Ok(()), Err));
        self.budgets.close();
        self.update(|inner, _| inner.open_requests.close(&self.reason()));
    }
}

/// Two processes with one id would be given each other's answers, so it comes from the system.
fn random_id() -> u64 {
    RandomState::new().hash_one(std::process::id())
}
