//! The calls that are under way. The simulator decides when each is polled.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use futures::future::BoxFuture;
use futures::task::AtomicWaker;
use parking_lot::Mutex;
use standfast::internal::{NodeReply, ReplicaReply, StoreReply};

use super::network::Address;

pub(super) enum Outcome {
    Reply(ReplicaReply),
    /// For the coordinator of this number.
    Stored(u64, StoreReply),
    Node(NodeReply),
    ClientsDone,
}

#[derive(Default)]
struct Woken {
    calls: Mutex<Vec<u64>>,
    simulator: AtomicWaker,
}

struct Alarm(u64, Arc<Woken>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.1.calls.lock().push(self.0);
        self.1.simulator.wake();
    }
}

struct Call {
    owner: Address,
    blocking: bool,
    future: BoxFuture<'static, Outcome>,
    waker: Waker,
}

#[derive(Default)]
pub(super) struct Calls {
    running: BTreeMap<u64, Call>,
    last: u64,
    woken: Arc<Woken>,
}

impl Calls {
    pub(super) fn start(
        &mut self,
        owner: Address,
        blocking: bool,
        future: BoxFuture<'static, Outcome>,
    ) {
        self.last += 1;
        let waker = Waker::from(Arc::new(Alarm(self.last, self.woken.clone())));
        waker.wake_by_ref();
        self.running.insert(self.last, Call { owner, blocking, future, waker });
    }

    pub(super) fn take_woken(&self) -> Vec<u64> {
        std::mem::take(&mut self.woken.calls.lock())
    }

    /// Resolves when a timer of tokio's has woken a call.
    pub(super) fn woken(&self) -> impl Future<Output = ()> + use<> {
        let woken = self.woken.clone();
        std::future::poll_fn(move |cx| {
            woken.simulator.register(cx.waker());
            if woken.calls.lock().is_empty() { Poll::Pending } else { Poll::Ready(()) }
        })
    }

    pub(super) fn owner(&self, call: u64) -> Option<Address> {
        self.running.get(&call).map(|call| call.owner)
    }

    pub(super) fn poll(&mut self, id: u64) -> Option<Outcome> {
        let call = self.running.get_mut(&id)?;
        let Poll::Ready(outcome) = call.future.as_mut().poll(&mut Context::from_waker(&call.waker))
        else {
            return None;
        };
        self.running.remove(&id);
        Some(outcome)
    }

    /// As under actix, a call on the blocking pool outlives whoever made it.
    pub(super) fn orphan(&mut self, owner: Address) {
        self.running.retain(|_, call| call.owner != owner || call.blocking);
    }

    /// Clients outlive the job's processes.
    pub(super) fn clear_job(&mut self) {
        self.running.retain(|_, call| call.owner == Address::Clients);
    }

    pub(super) fn clear(&mut self) {
        self.running.clear();
    }
}
