//! What simulated clients have of the world: a way to ask some node, and a way to wait.

use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use standfast::internal::{NewRequest, Packet, Waiter};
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
        let (sender, outcome) = oneshot::channel();
        let order =
            Order { operator: operator.into(), request, timeout, call: WaitingCall(sender) };
        self.orders.lock().push(order);
        let is_unknown =
            |error: &Error| matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Stopped);
        let outcome = outcome.await.ok().filter(|it| !it.as_ref().is_err_and(is_unknown));
        if outcome.is_none() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        outcome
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
