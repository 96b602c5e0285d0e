//! Every handoff through shared memory that is ours. loom runs this very code; see `models`.

mod availability;
mod lane;
#[cfg(all(test, standfast_loom))]
mod models;
mod signal;

pub use self::availability::Availability;
pub(crate) use self::lane::{Lane, Offer, Taken};
pub(crate) use self::signal::Raised;
pub use self::signal::Signal;

/// loom sees only its own types, so this swaps them in. The cfg is our own, as `--cfg loom` would
/// also remove parts of tokio that actix needs.
#[cfg(not(standfast_loom))]
mod shim {
    pub(super) use std::sync::atomic::{AtomicBool, AtomicUsize};

    pub(super) use parking_lot::Mutex;
}

#[cfg(standfast_loom)]
mod shim {
    pub(super) use loom::sync::atomic::{AtomicBool, AtomicUsize};

    #[derive(Debug, Default)]
    pub(super) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(super) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(super) fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
        }
    }
}

use std::task::Waker;

/// Tasks that wait for one condition. Each is listed once, however often it polls.
#[derive(Debug, Default)]
struct Waiters(Vec<Waker>);

impl Waiters {
    /// Waiters that were cancelled stay listed. Past this many, all are woken to shed them.
    const MOST: usize = 1 << 16;

    fn add(&mut self, waker: &Waker) {
        if self.0.len() >= Self::MOST {
            self.take().wake();
        }
        if !self.0.iter().rev().take(8).any(|known| known.will_wake(waker)) {
            self.0.push(waker.clone());
        }
    }

    fn take(&mut self) -> Self {
        std::mem::take(self)
    }

    fn wake(self) {
        self.0.into_iter().for_each(Waker::wake);
    }
}
