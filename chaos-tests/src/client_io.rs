//! What clients have of the world: a way to ask some node, and a way to wait.

use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use standfast::internal::{self, NewRequest, Packet, Transport, Waiter};
use standfast::{Error, ErrorKind};

use crate::conditions::SharedConditions;

/// A request that the simulator has yet to hand to a node.
pub(crate) struct Order {
    pub(crate) operator: Arc<str>,
    pub(crate) request: NewRequest,
    pub(crate) timeout: Option<Duration>,
    pub(crate) call: WaitingCall,
}

pub(crate) struct WaitingCall(pub(crate) oneshot::Sender<Result<Packet, Error>>);

impl Waiter for WaitingCall {
    fn is_gone(&self) -> bool {
        self.0.is_canceled()
    }
}

pub(crate) fn is_unknown(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Stopped)
}

/// Repeats `request` while its outcome is unknown, as a careful client does. So give it a request key.
///
/// A suite's client meets [`Stopped`](ErrorKind::Stopped) whenever the node that it asked is killed.
pub async fn retry<T, F: Future<Output = Result<T, Error>>>(
    mut request: impl FnMut() -> F,
) -> Result<T, Error> {
    loop {
        match request().await {
            Err(error) if is_unknown(&error) => {}
            outcome => return outcome,
        }
    }
}

/// Judges what clients saw, given whether the job finished.
pub(crate) type Judge = Box<dyn FnOnce(bool) -> Result<(), String> + Send>;

/// The clients of one run.
pub(crate) struct Cast {
    /// When these are done, services and inputs are ended.
    pub(crate) work: BoxFuture<'static, ()>,
    /// This goes on for as long as the job does.
    pub(crate) watch: BoxFuture<'static, ()>,
    pub(crate) judge: Judge,
}

#[derive(Clone)]
pub(crate) struct ClientIo {
    orders: Arc<Mutex<Vec<Order>>>,
    pub(crate) conditions: SharedConditions,
}

impl ClientIo {
    pub(crate) fn new(conditions: SharedConditions) -> Self {
        Self { orders: Arc::default(), conditions }
    }

    pub(crate) fn take_orders(&self) -> Vec<Order> {
        std::mem::take(&mut self.orders.lock())
    }

    /// Asks on a node that the seed picks. Without an outcome, it is unknown.
    pub(crate) async fn ask(
        &self,
        operator: &str,
        request: NewRequest,
        timeout: Option<Duration>,
    ) -> Option<Result<Packet, Error>> {
        Some(self.send(operator.into(), request, timeout).await)
            .filter(|it| !it.as_ref().is_err_and(is_unknown))
    }

    async fn send(
        &self,
        operator: Arc<str>,
        request: NewRequest,
        timeout: Option<Duration>,
    ) -> Result<Packet, Error> {
        let (sender, outcome) = oneshot::channel();
        self.orders.lock().push(Order { operator, request, timeout, call: WaitingCall(sender) });
        let outcome = outcome.await.unwrap_or_else(|_| {
            Err(internal::error(ErrorKind::Stopped, "the node that was asked is gone"))
        });
        if outcome.as_ref().is_err_and(is_unknown) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        outcome
    }

    /// What makes a job's own handles ask in this way.
    pub(crate) fn transport(&self) -> Transport {
        let io = self.clone();
        Arc::new(move |operator, request, timeout| {
            let io = io.clone();
            Box::pin(async move { io.send(operator, request, timeout).await })
        })
    }

    /// A number below `end`.
    pub(crate) fn roll(&self, end: usize) -> usize {
        self.conditions.now().random.usize(..end)
    }

    /// Ends the run, as a promise is broken.
    pub(crate) fn complain(&self, message: String) {
        self.conditions.now().violation.get_or_insert(message);
    }
}
