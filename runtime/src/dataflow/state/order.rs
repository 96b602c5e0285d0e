//! A table's keys in order, for scans. It is made a little at a time, and then kept in step.

use std::collections::{BTreeMap, btree_map};
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::ops::{Range, RangeBounds};

use super::directory::Slot;
use crate::base::data::Key;

/// So many slots are sorted between two turns of work.
const STEP: usize = 512;

pub(super) struct Order<K> {
    slots: BTreeMap<K, Slot>,
    unsorted: Range<usize>,
    /// How many keys have come since it was last used.
    added: usize,
}

impl<K: Key> Order<K> {
    /// The order of a table that has so many slots.
    pub(super) fn new(slots: usize) -> Self {
        Self { slots: BTreeMap::new(), unsorted: 0..slots, added: 0 }
    }

    pub(super) fn add(&mut self, key: &K, slot: Slot) {
        self.added += 1;
        self.slots.insert(key.clone(), slot);
    }

    /// Whether keeping it in step has cost more than making it anew would.
    pub(super) fn is_forgotten(&self) -> bool {
        self.added > 4 * self.slots.len() + 64 * STEP
    }

    pub(super) fn remove(&mut self, key: &K) {
        self.slots.remove(key);
    }

    /// Adds the keys of some more slots, and returns whether it has them all.
    pub(super) fn sort_some<'a>(&mut self, key_in: impl Fn(usize) -> Option<&'a K>) -> bool {
        self.added = 0;
        let held = self.unsorted.by_ref().take(STEP).filter_map(|slot| Some((key_in(slot)?, slot)));
        self.slots.extend(held.map(|(key, slot)| (key.clone(), Slot(slot as u32))));
        self.unsorted.is_empty()
    }

    pub(super) fn slots(&self) -> &BTreeMap<K, Slot> {
        &self.slots
    }
}

/// The part of `map` within `range`. A range that ends before it starts has nothing.
pub(super) fn within<K: Ord, V>(
    map: &BTreeMap<K, V>,
    range: impl RangeBounds<K>,
) -> btree_map::Range<'_, K, V> {
    let is_empty = match (range.start_bound(), range.end_bound()) {
        (Unbounded, _) | (_, Unbounded) => false,
        (Included(start), Included(end)) => start > end,
        (Included(start) | Excluded(start), Included(end) | Excluded(end)) => start >= end,
    };
    if is_empty { btree_map::Range::default() } else { map.range(range) }
}
