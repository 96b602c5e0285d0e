//! Freeing what nobody needs any more: tombstones that a checkpoint has, and rows that have expired.
//!
//! Each replica lets rows expire by itself, so that takes no delta. Their owner must pass over those that are still there.

use standfast_replication::Bug;

use super::directory::Slot;
use super::index::ByKey;
use super::table::{CLEAN, Index, Table};
use crate::base::data::{Data, Key};

/// So many slots or records are dealt with in one turn.
const STEP: usize = 2048;

impl<K: Key, V: Data> Table<K, V, ByKey> {
    /// Lets its rows expire. `birth_of` gives the time from which a row ages, or 0 if it does not.
    pub(crate) fn aging(mut self, birth_of: fn(&V) -> u64) -> Self {
        self.birth_of = birth_of;
        self
    }

    /// Has the rows that were born before `cutoff` dropped, unless that is less than `step` after the last.
    pub(crate) fn expire(&mut self, cutoff: u64, step: u64) {
        if cutoff > self.cutoff + step {
            (self.cutoff, self.unswept.1) = (cutoff, self.rows.len());
        }
    }
}

impl<K: Key, V: Data, X: Index<K>> Table<K, V, X> {
    /// Does some of the work, now that a checkpoint has all from before the cut `horizon`. Returns whether there is more.
    pub(super) fn reclaim_some(&mut self, horizon: u64) -> bool {
        self.horizon = self.horizon.max(horizon);
        let mut has_more = self.sweep();
        if X::SPILLS
            && let Some(cache) = &mut self.cache
        {
            // Only what is loaded from a checkpoint counts as written before that.
            cache.runs.advance(self.horizon, self.cutoff, self.stamp >> 1 < self.horizon);
            has_more |= cache.runs.merge(STEP / 4);
        }
        self.free_tombstones() || has_more
    }

    /// Makes tombstones of expired rows, as those may hide older ones on the disk or in a checkpoint. Returns whether it looked at any.
    fn sweep(&mut self) -> bool {
        let count = self.unswept.1.min(STEP);
        for _ in 0..count {
            self.unswept.0 = (self.unswept.0 + 1) % self.rows.len();
            let slot = Slot(self.unswept.0 as u32);
            let birth = self.at(slot).map_or(0, self.birth_of);
            if birth > 0 && birth < self.cutoff && self.may_leave(slot) {
                let row = &mut self.rows[slot.0 as usize];
                (row.value, self.lapsed) = (None, self.lapsed + 1);
                match row.stamp {
                    CLEAN => self.release(slot),
                    stamp => self.tombstones.push_back((stamp >> 1, slot)),
                }
            }
        }
        self.unswept.1 -= count;
        count > 0
    }

    fn free_tombstones(&mut self) -> bool {
        let (horizon, mut slots) = (self.horizon, Vec::new());
        let is_old = |(made, _): &mut (u64, Slot)| *made < horizon;
        if !self.tombstones.front_mut().is_some_and(is_old) {
            return false;
        }
        for _ in 0..2 * STEP {
            let Some((_, slot)) = self.tombstones.pop_front_if(is_old) else { break };
            let row = &self.rows[slot.0 as usize];
            if row.value.is_none() && row.last_cut().is_some_and(|written| written < horizon) {
                match self.is_on_disk && !Bug::DeletedRowReturns.is_planted() {
                    true => slots.push(slot),
                    false => self.release(slot),
                }
            }
        }
        if X::SPILLS {
            self.evict(slots);
        }
        true
    }
}
