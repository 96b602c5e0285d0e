//! Tasks that wait.

use std::task::Waker;

/// Tasks that wait for one condition. Each is listed once, however often it polls.
#[derive(Debug, Default)]
pub(super) struct Waiters(Vec<Waker>);

impl Waiters {
    /// Waiters that were cancelled stay listed. Past this many, all are woken to shed them.
    const MOST: usize = 1 << 16;

    pub(super) fn add(&mut self, waker: &Waker) {
        if self.0.len() >= Self::MOST {
            self.take().wake();
        }
        if !self.0.iter().rev().take(8).any(|known| known.will_wake(waker)) {
            self.0.push(waker.clone());
        }
    }

    pub(super) fn take(&mut self) -> Self {
        std::mem::take(self)
    }

    pub(super) fn wake(self) {
        for waker in self.0 {
            waker.wake();
        }
    }
}
