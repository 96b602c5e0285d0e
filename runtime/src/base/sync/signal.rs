//! The control signal: "a control message is waiting on this thread".

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::shim::AtomicUsize;

/// Read between records, so that control never waits for more than one of them.
///
/// It is a hint: the message itself, and the wake-up, go through the mailbox.
#[derive(Clone, Debug, Default)]
pub struct Signal(Arc<AtomicUsize>);

/// Keeps the signal raised. It travels with the message, so it is lowered even if that is dropped.
#[derive(Debug)]
pub(crate) struct Raised(Signal);

impl Signal {
    pub(crate) fn raise(&self) -> Raised {
        self.0.fetch_add(1, Relaxed);
        Raised(self.clone())
    }

    #[inline]
    pub(crate) fn is_raised(&self) -> bool {
        self.0.load(Relaxed) != 0
    }
}

impl Drop for Raised {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}
