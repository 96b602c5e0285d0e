//! Requests to a keyed operator, and their answers.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::BoxFuture;

use crate::api::router_cell::RouterCell;
use crate::base::data::{Data, Key, without_paths};
use crate::base::error::Result;
use crate::base::meter::Ending;
use crate::base::trace::Trace;
use crate::dataflow::request::{NewRequest, unreadable};
use crate::driver::Timeout;

/// A handle for sending a keyed operator messages `M`, and awaiting its answers `A`. See
/// [`Job::service`](crate::Job::service).
///
/// It works on every node of a cluster, in any runtime, and can be cloned. An answer comes once no
/// failover can undo it. A request that meets a failover is sent again, and takes effect once.
///
/// ```
/// use standfast::{Config, ErrorKind, Job, State};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> standfast::Result<()> {
/// let job = Job::new("bank");
/// let (accounts, _) = job.service("accounts", |amount: i64, mut balance: State<i64>| {
///     *balance += amount;
///     *balance
/// });
/// let _running = job.start(Config::new()).await?;
///
/// let ada = || "ada".to_owned();
/// assert_eq!(accounts.ask(ada(), 100).await?, 100);
/// assert_eq!(accounts.ask(ada(), -30).once("order-7").await?, 70);
/// assert_eq!(accounts.ask(ada(), -30).once("order-7").await?, 70, "a retry changes nothing");
/// let other = accounts.ask(ada(), -31).once("order-7").await;
/// assert_eq!(other.unwrap_err().kind(), ErrorKind::Conflict);
/// # Ok(())
/// # }
/// ```
pub struct Service<K, M, A> {
    name: Arc<str>,
    router: RouterCell,
    types: PhantomData<fn(K, M) -> A>,
}

impl<K: Key, M: Data, A: Data> Service<K, M, A> {
    pub(crate) fn new(name: &str, router: RouterCell) -> Self {
        Self { name: name.into(), router, types: PhantomData }
    }

    /// Sends `message` to the state of `key`, when the result is awaited. If this process has half
    /// of `limits.outbox_bytes` in unanswered requests, it waits for room.
    pub fn ask(&self, key: K, message: M) -> Ask<K, M, A> {
        self.prepare(key, message, true)
    }

    /// As [`Self::ask`], but without room it fails at once, with [`Busy`](crate::ErrorKind::Busy).
    pub fn try_ask(&self, key: K, message: M) -> Ask<K, M, A> {
        self.prepare(key, message, false)
    }

    fn prepare(&self, key: K, message: M, may_wait: bool) -> Ask<K, M, A> {
        let way = (self.name.clone(), self.router.clone());
        Ask::new(way, |_, request_key| NewRequest::request(key, message, request_key), may_wait)
    }
}

impl<K, M, A> Clone for Service<K, M, A> {
    fn clone(&self) -> Self {
        Self { name: self.name.clone(), router: self.router.clone(), types: PhantomData }
    }
}

impl<K, M, A> fmt::Debug for Service<K, M, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Service").field(&self.name).finish()
    }
}

/// Makes a request with a request key, and may choose another operator for it.
type Make = Box<dyn FnOnce(&mut Arc<str>, Option<&[u8]>) -> Result<NewRequest> + Send>;

struct Unsent {
    way: (Arc<str>, RouterCell),
    make: Make,
    request_key: Option<Vec<u8>>,
    timeout: Timeout,
    may_wait: bool,
}

/// Counts a request when it is dropped, so that one whose caller stops waiting counts too.
struct Timing {
    way: (Arc<str>, RouterCell),
    message: &'static str,
    since: Instant,
    ending: Ending,
}

impl Drop for Timing {
    fn drop(&mut self) {
        let (operator, router) = &self.way;
        if let Some(router) = router.started().filter(|_| !operator.is_empty()) {
            router.meter.note(
                operator.clone(),
                self.message.into(),
                self.ending,
                self.since.elapsed(),
            );
        }
    }
}

impl Unsent {
    async fn send<A: Data>(self, message: &'static str) -> Result<A> {
        let mut timing =
            Timing { way: self.way, message, since: Instant::now(), ending: Ending::Dropped };
        let (name, router) = &mut timing.way;
        let answer = async {
            let request = (self.make)(name, self.request_key.as_deref());
            let mut request = request
                .map_err(|error| if name.is_empty() { error } else { error.in_operator(name) })?;
            let (caller, title) =
                (Trace::current(), fmt::from_fn(|f| f.write_str(&without_paths(message))));
            let span = caller.span("request", name, &title);
            request.trace = caller.through(&span);
            let answer = router.ask(name.clone(), request, self.timeout, self.may_wait).await?;
            answer.get().cloned().map_err(|error| unreadable(error).in_operator(name))
        };
        let answer: Result<A> = answer.await;
        timing.ending =
            answer.as_ref().map_or_else(|error| Ending::Error(error.kind()), |_| Ending::Ok);
        answer
    }
}

/// A request, as a future of its answer. It waits for the job to start, and fails with the
/// start's error if that is refused.
///
/// Dropping it after it was first polled does not withdraw the request. Requests that are under
/// way together may take effect in any order.
///
/// | [`Error::kind`](crate::Error::kind) | cause | effect on state |
/// |---|---|---|
/// | `Operator` | the handler or transaction panicked | none, but for what an actor's handler sent before it last waited |
/// | `Cancelled` | an actor's handler was [cancelled](crate::Actors::cancel) outright | the same |
/// | `Conflict` | the request key was used with another message | none |
/// | `Request`, `Encoding` | a key, message or answer is over its limit, or cannot be encoded | none |
/// | `Busy` | there was no room in time | none |
/// | `Incompatible` | the answer cannot be decoded on this node | it was handled |
/// | `Incompatible`, in an upgrade | the job's version of the program cannot read this node's request | none |
/// | `Timeout` | no answer came in time | **unknown** |
/// | `Stopped` | the job is over for this process; if it failed, the message says why | **unknown** |
///
/// After an unknown outcome, retry with the same [request key](Self::once), on any node.
#[must_use = "a request is sent only when it is awaited"]
pub struct Ask<K, M, A> {
    unsent: Option<Unsent>,
    answer: Option<BoxFuture<'static, Result<A>>>,
    types: PhantomData<fn(K, M)>,
}

impl<K, M, A> Ask<K, M, A> {
    pub(super) fn new(
        way: (Arc<str>, RouterCell),
        make: impl FnOnce(&mut Arc<str>, Option<&[u8]>) -> Result<NewRequest> + Send + 'static,
        may_wait: bool,
    ) -> Self {
        let (make, request_key, timeout) = (Box::new(make), None, Timeout::Default);
        let unsent = Some(Unsent { way, make, request_key, timeout, may_wait });
        Self { unsent, answer: None, types: PhantomData }
    }

    /// Gives it a request key, of 1 to 256 bytes. A later request to the same key of the operator,
    /// with this request key, gets the first one's outcome and changes nothing. That holds for
    /// [`Config::keep_request_keys`](crate::Config::keep_request_keys), from the first answer.
    pub fn once(mut self, request_key: impl AsRef<[u8]>) -> Self {
        if let Some(it) = &mut self.unsent {
            it.request_key = Some(request_key.as_ref().to_vec());
        }
        self
    }

    /// Waits so long, in place of [`Config::request_timeout`](crate::Config::request_timeout).
    pub fn timeout(mut self, span: Duration) -> Self {
        if let Some(it) = &mut self.unsent {
            it.timeout = Timeout::After(span);
        }
        self
    }
}

// No part of it is ever pinned.
impl<K, M, A> Unpin for Ask<K, M, A> {}

impl<K: Key, M: Data, A: Data> Future for Ask<K, M, A> {
    type Output = Result<A>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<A>> {
        if let Some(unsent) = self.unsent.take() {
            self.answer = Some(unsent.send(type_name::<M>()).boxed());
        }
        self.answer.as_mut().map_or(Poll::Pending, |answer| answer.poll_unpin(cx))
    }
}

impl<K, M, A> fmt::Debug for Ask<K, M, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ask").field("sent", &self.unsent.is_none()).finish_non_exhaustive()
    }
}
