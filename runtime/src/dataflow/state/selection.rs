//! The first keys of a range, among more than fit in memory. Records are not in their keys' order,
//! so this takes a pass over all of them.

use std::collections::BTreeSet;
use std::ops::{Bound, RangeBounds};

use super::rows::Scan;
use crate::base::data::{Key, key_group};

/// Its reader has gone, if so many calls for others came without one of its own.
const MOST_IDLE: usize = 10_000;

/// Keys within a range, and of this group or a later.
pub(crate) type Wanted<K> = ((Bound<K>, Bound<K>), usize);

pub(super) struct Selection<K> {
    pub(super) wanted: Wanted<K>,
    /// The least so far. It hears of each new row, so it stays whole. Some may be gone again.
    pub(super) keys: BTreeSet<K>,
    pub(super) most: usize,
    pub(super) scan: Option<Scan>,
    idle: usize,
}

impl<K: Key> Selection<K> {
    pub(super) fn new(wanted: Wanted<K>, most: usize, scan: Scan) -> Self {
        Self { wanted, keys: BTreeSet::new(), most, scan: Some(scan), idle: 0 }
    }

    pub(super) fn offer(&mut self, key: &K) {
        let ((range, group), is_full) = (&self.wanted, self.keys.len() >= self.most);
        let is_beyond = is_full && self.keys.last().is_none_or(|last| last <= key);
        if !is_beyond
            && range.contains(key)
            && (*group == 0 || *group <= key_group(key))
            && self.keys.insert(key.clone())
            && is_full
        {
            self.keys.pop_last();
        }
    }

    /// Notes a call for `wanted`, and returns whether its own reader has gone.
    pub(super) fn is_given_up(&mut self, wanted: &Wanted<K>) -> bool {
        self.idle = if self.wanted == *wanted { 0 } else { self.idle + 1 };
        self.idle > MOST_IDLE
    }
}
