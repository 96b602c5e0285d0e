//! What a table under a budget keeps beside its rows.

use std::sync::Arc;

use super::disk_store::{DiskStore, Usage};
use super::runs::{Keys, Runs};
use crate::base::data::Key;

pub(super) struct Cache<K> {
    pub(super) disk: Arc<DiskStore>,
    pub(super) runs: Runs<K>,
    /// Whether each slot was used since the hand passed it.
    pub(super) used: Vec<bool>,
    pub(super) hand: usize,
    /// The mean of what a row has on the heap, by samples, and the slot of the last.
    pub(super) heap_bytes: f64,
    pub(super) sampled: usize,
    /// How many rows there were at that sample, and for how many turns it stands unless they grow.
    pub(super) sample_stands: (usize, usize),
    /// What the rows take is all that is in the budget's account.
    pub(super) usage: Usage,
}

impl<K: Key> Cache<K> {
    pub(super) fn new(disk: Arc<DiskStore>, keys: Keys<K>) -> Self {
        Self {
            runs: Runs::new(disk.clone(), keys),
            disk,
            used: Vec::new(),
            hand: 0,
            heap_bytes: 0.0,
            sampled: 0,
            sample_stands: (0, 0),
            usage: Usage::default(),
        }
    }
}

impl<K> Cache<K> {
    /// Notes that the table has so many bytes in memory, and returns whether that is too many.
    pub(super) fn account(&mut self, bytes: usize) -> bool {
        let before = std::mem::replace(&mut self.usage.memory_bytes, bytes as u64) as usize;
        (before > 0 || bytes > 0) && self.disk.account.enter(before, bytes, self.disk.limit_bytes)
    }

    #[inline]
    pub(super) fn note_use(&mut self, slot: usize) {
        if slot >= self.used.len() {
            self.used.resize(slot + 1024, false);
        }
        self.used[slot] = true;
    }
}

impl<K> Drop for Cache<K> {
    fn drop(&mut self) {
        self.account(0);
    }
}
