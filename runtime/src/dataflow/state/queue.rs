//! Keys in order, of which only the first need be in memory. The last leave first, and come back before their turn.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use standfast_replication::{Bug, Probe};

use super::directory::Slot;
use super::table::{Index, Table};
use crate::base::data::{Data, Key};
use crate::base::time::Timestamp;

/// A key that is ordered by a time first.
pub(crate) trait Timed: Key {
    fn time(&self) -> Timestamp;
}

impl<A: Key, B: Key> Timed for (Timestamp, A, B) {
    fn time(&self) -> Timestamp {
        self.0
    }
}

pub(crate) struct Queue<K> {
    held: BTreeSet<K>,
    /// All keys before this one are in memory. It comes after the first that is.
    stored_from: Option<K>,
    /// The keys up to this time stay in memory.
    reached: Option<Timestamp>,
}

impl<K> Default for Queue<K> {
    fn default() -> Self {
        Self { held: BTreeSet::new(), stored_from: None, reached: None }
    }
}

impl<K: Timed, V: Data> Table<K, V, Queue<K>> {
    /// The keys in memory. The first is the first of all.
    pub(crate) fn held(&self) -> &BTreeSet<K> {
        &self.index.held
    }

    /// Loads the keys up to `time`. They stay, or each stride would move them all out and in again.
    pub(crate) fn reach(&mut self, time: Timestamp) {
        self.index.reached = Some(time);
        self.load_while(|key, _| key.time() <= time);
    }

    /// Loads keys for as long as the next on disk `is_near`.
    fn load_while(&mut self, is_near: impl Fn(&K, &Self) -> bool) {
        while let Some(from) = self.index.stored_from.as_ref().filter(|from| is_near(from, self)) {
            let stored = self.stored(|key| key.cmp(from).min(Ordering::Equal), false, None);
            let (rows, next) = self.first_few(stored, 0);
            self.index.stored_from = next;
            for (key, value) in rows {
                self.admit(&key, value);
            }
            Probe::TimersFetched.hit();
        }
    }
}

impl<K: Timed> Index<K> for Queue<K> {
    const SPILLS: bool = true;
    const ROW_BYTES: usize = 3 * size_of::<K>() / 2;

    fn add(&mut self, key: &K, _: Slot) {
        self.held.insert(key.clone());
    }

    fn remove(&mut self, key: &K) {
        self.held.remove(key);
    }

    fn depart(&mut self, key: &K) {
        self.held.remove(key);
        self.overwrite(key, false);
    }

    fn overwrite(&mut self, key: &K, is_held: bool) {
        if !is_held && self.stored_from.as_ref().is_none_or(|from| key < from) {
            self.stored_from = Some(key.clone());
        }
    }

    fn settle<V: Data>(table: &mut Table<K, V, Self>) {
        if !Bug::LoseSpilledTimers.is_planted() {
            table.load_while(|next, table| {
                table.held().first().is_none_or(|first| next <= first)
                    || Some(next.time()) <= table.index.reached
            });
        }
    }

    fn victims<V: Data>(table: &mut Table<K, V, Self>, rows: usize) -> Vec<Slot> {
        let is_far = |key: &&K| Some(key.time()) > table.index.reached;
        let last = table.held().iter().skip(1).rev().take_while(is_far);
        let slots = last.filter_map(|key| table.slot_of(key));
        slots.filter(|&slot| table.may_leave(slot)).take(rows).collect()
    }
}
