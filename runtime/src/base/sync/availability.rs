//! An operator's way to say "no input for now".

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Context, Poll};

use super::shim::{AtomicBool, Mutex};
use super::waiters::Waiters;

/// A switch that pauses an operator's input without blocking its thread.
///
/// Return one from [`Operator::availability`](crate::Operator::availability), and flip it from
/// anywhere. While it is off, timers, checkpoints, failover and stop go on as usual. It is shared
/// by all tasks of the operator, and is not state: it starts on in each process.
#[derive(Clone, Debug, Default)]
pub struct Availability(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    off: AtomicBool,
    waiters: Mutex<Waiters>,
}

impl Availability {
    /// A switch that is on.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets input flow, or pauses it after the current record.
    pub fn set(&self, available: bool) {
        self.0.off.store(!available, Release);
        if available {
            let waiters = self.0.waiters.lock().take();
            waiters.wake();
        }
    }

    /// Whether input may flow. This is one atomic load.
    #[inline]
    pub fn is_available(&self) -> bool {
        !self.0.off.load(Acquire)
    }

    pub(crate) fn poll_available(&self, cx: &mut Context<'_>) -> Poll<()> {
        // Checking under the lock is what keeps a `set` from slipping in before we are listed.
        let mut waiters = self.0.waiters.lock();
        if self.is_available() {
            return Poll::Ready(());
        }
        waiters.add(cx.waker());
        Poll::Pending
    }

    /// The check-then-wait race, for loom to find.
    #[cfg(test)]
    #[allow(dead_code, reason = "only the tests under loom call it")]
    pub(super) fn poll_with_lost_wake_up(&self, cx: &mut Context<'_>) -> Poll<()> {
        if self.is_available() {
            return Poll::Ready(());
        }
        self.0.waiters.lock().add(cx.waker());
        Poll::Pending
    }
}
