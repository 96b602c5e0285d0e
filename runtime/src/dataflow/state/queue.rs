//! Keys in order, of which only the first need be in memory.
//!
//! The last keys leave first, each as a record, and together as a block that lists them. The table
//! keeps only the first key of each block, and loads a block before its turn comes. Records say
//! which of its keys still exist. So the order is that of the keys themselves, with or without a disk.

use std::collections::BTreeSet;

use standfast_replication::{Bug, Probe};

use super::directory::Slot;
use super::table::{Eviction, Index, Table};
use crate::base::codec;
use crate::base::data::{Data, Key};
use crate::base::time::Timestamp;

/// After so many new blocks, the oldest is looked at.
const TIDY_EVERY: u32 = 8;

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
    /// Each with its first key. All of those come after the first that is held.
    blocks: BTreeSet<(K, u64)>,
    new_blocks: u32,
    /// The keys up to this time stay in memory.
    reached: Option<Timestamp>,
}

impl<K> Default for Queue<K> {
    fn default() -> Self {
        Self { held: BTreeSet::new(), blocks: BTreeSet::new(), new_blocks: 0, reached: None }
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

    /// Loads blocks for as long as the first key of the next `is_near`.
    fn load_while(&mut self, is_near: impl Fn(&K, &Self) -> bool) {
        while let Some(block) = self.index.blocks.first().filter(|(first, _)| is_near(first, self))
        {
            self.load_block(&block.clone());
        }
    }

    /// Returns whether most of its keys were still on disk.
    fn load_block(&mut self, block: &(K, u64)) -> bool {
        self.index.blocks.remove(block);
        let Some(disk) = self.cache.as_ref().map(|cache| cache.disk.clone()) else { return true };
        let keys = disk
            .get_block(block.1)
            .and_then(|it| disk.noting(codec::decode_data::<Vec<K>>(&it)))
            .unwrap_or_default();
        let before = self.held().len();
        disk.remove_block(block.1);
        for key in &keys {
            self.fetch_row(key);
        }
        Probe::TimersFetched.hit();
        2 * (self.held().len() - before) > keys.len()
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

    fn settle<V: Data>(table: &mut Table<K, V, Self>) {
        if !Bug::LoseSpilledTimers.is_planted() {
            table.load_while(|next, table| table.held().first().is_none_or(|first| next <= first));
        }
    }

    /// A block of cancelled keys may never have its turn. So the oldest go, for as long as they are mostly those.
    fn tidy<V: Data>(table: &mut Table<K, V, Self>) {
        if table.index.new_blocks >= TIDY_EVERY {
            let oldest = table.index.blocks.iter().min_by_key(|block| block.1).cloned();
            if oldest.is_none_or(|oldest| table.load_block(&oldest)) {
                table.index.new_blocks = 0;
            }
        }
    }

    fn evict<V: Data>(table: &mut Table<K, V, Self>, rows: usize, out: &mut Eviction<K, V>) {
        let is_far = |key: &&K| Some(key.time()) > table.index.reached;
        let last = table.held().iter().skip(1).rev().take_while(is_far);
        let last = last.filter_map(|key| Some((key, table.slot_of(key)?)));
        let leaving = last.filter(|(_, slot)| table.may_leave(*slot)).take(rows);
        let (keys, slots): (Vec<_>, Vec<_>) = leaving.unzip();
        let (Some(&first), Some(cache)) = (keys.last(), &table.cache) else { return };
        let block =
            cache.disk.put_block(&cache.disk.noting(codec::encode(&keys)).unwrap_or_default());
        let first = first.clone();
        table.index.blocks.insert((first, block));
        table.index.new_blocks = table.index.new_blocks.saturating_add(1);
        for slot in slots {
            table.evict_row(slot, out);
        }
    }
}
