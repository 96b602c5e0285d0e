//! Bytes that many may take a share of, for what they could also do without.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Debug)]
pub(crate) struct Allowance {
    limit: AtomicUsize,
    taken: AtomicUsize,
}

/// It is given back when it is dropped.
#[derive(Debug)]
pub(crate) struct Taken(Arc<Allowance>, usize);

impl Default for Allowance {
    fn default() -> Self {
        Self { limit: usize::MAX.into(), taken: 0.into() }
    }
}

impl Allowance {
    pub(crate) fn set_limit(&self, bytes: usize) {
        self.limit.store(bytes, Relaxed);
    }

    /// Takes `bytes`, if that leaves at least `spare`.
    pub(crate) fn take(self: &Arc<Self>, bytes: usize, spare: usize) -> Option<Taken> {
        let before = self.taken.fetch_add(bytes, Relaxed);
        let taken = Taken(self.clone(), bytes);
        (before + bytes + spare <= self.limit.load(Relaxed)).then_some(taken)
    }
}

impl Drop for Taken {
    fn drop(&mut self) {
        self.0.taken.fetch_sub(self.1, Relaxed);
    }
}
