//! A map that knows what was written to it, and when.
//!
//! - Rows live in slots that never move, so a scan by slot can pause between pieces.
//! - A slot's stamp holds its *era*, the last checkpoint cut before it was written, and whether it
//!   is on the dirty list. Repeated writes to a row cost one comparison.
//! - A deleted row stays as a grave until a checkpoint holds the deletion.
//! - The index is in shards, so that growing it never takes long.

use std::collections::{BTreeSet, VecDeque};
use std::hash::{BuildHasher, Hash};

use hashbrown::HashTable;

use super::rows::{Changes, Scan};
use crate::data::{Data, Key};

const SHARDS: usize = 256;
/// How many keys to guess at a time.
pub(crate) const LOOK_AHEAD: usize = 256;
const DIRTY: u64 = 1;
/// The stamp of a slot that was never written, or is free.
const BLANK: u64 = u64::MAX - DIRTY;

/// Where a row is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Slot(u32);

/// A second way to find rows, derived from the table and kept in step with it.
pub(crate) trait Index<K>: Default + Send + 'static {
    fn add(&mut self, key: &K, slot: Slot);
    fn remove(&mut self, key: &K);
}

impl<K> Index<K> for () {
    fn add(&mut self, _: &K, _: Slot) {}
    fn remove(&mut self, _: &K) {}
}

/// The keys in order.
pub(crate) type Sorted<K> = BTreeSet<K>;

impl<K: Key> Index<K> for Sorted<K> {
    fn add(&mut self, key: &K, _: Slot) {
        self.insert(key.clone());
    }

    fn remove(&mut self, key: &K) {
        Self::remove(self, key);
    }
}

struct Row<K, V> {
    key: K,
    value: Option<V>,
    stamp: u64,
}

impl<K, V> Row<K, V> {
    fn era(&self) -> Option<u64> {
        (self.stamp != BLANK).then_some(self.stamp >> 1)
    }
}

/// A checkpoint's view of the table: the rows as they stood at the cut.
struct Capture<K, V> {
    scan: Scan,
    /// Rows that were about to change before the scan reached them.
    rescued: Changes<K, V>,
}

pub(crate) struct Table<K, V, X = ()> {
    pub(super) name: &'static str,
    rows: Vec<Row<K, V>>,
    expected_rows: usize,
    free: Vec<Slot>,
    shards: Box<[HashTable<Slot>; SHARDS]>,
    hasher: foldhash::fast::RandomState,
    index: X,
    /// What a write stamps its row with.
    stamp: u64,
    last_written_era: u64,
    pub(super) dirty: Vec<Slot>,
    pub(super) graves: VecDeque<(u64, Slot)>,
    capture: Option<Capture<K, V>>,
    undo: Option<Vec<(Slot, Option<V>)>>,
}

impl<K: Key, V: Data, X: Index<K>> Table<K, V, X> {
    pub(crate) fn new(name: &'static str) -> Self {
        Self {
            name,
            rows: Vec::new(),
            expected_rows: 0,
            free: Vec::new(),
            shards: Box::new([const { HashTable::new() }; SHARDS]),
            hasher: foldhash::fast::RandomState::default(),
            index: X::default(),
            stamp: 0,
            last_written_era: 0,
            dirty: Vec::new(),
            graves: VecDeque::new(),
            capture: None,
            undo: None,
        }
    }

    /// How many slots there are, after making room for `slots`.
    pub(super) fn room_for(&mut self, slots: usize) -> usize {
        self.expected_rows = slots;
        // Without the room it still works, but grows in steps.
        let _ = self.rows.try_reserve(slots.saturating_sub(self.rows.len()));
        self.rows.len()
    }

    pub(super) fn slots_in_use(&self) -> usize {
        self.rows.len() - self.free.len()
    }

    pub(crate) fn index(&self) -> &X {
        &self.index
    }

    pub(crate) fn get(&self, key: &K) -> Option<&V> {
        self.at(self.find(self.hasher.hash_one(key), key)?)
    }

    #[inline]
    pub(crate) fn at(&self, slot: Slot) -> Option<&V> {
        self.rows[slot.0 as usize].value.as_ref()
    }

    /// The rows that exist, in no meaningful order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.rows.iter().filter_map(|row| Some((&row.key, row.value.as_ref()?)))
    }

    pub(crate) fn into_rows(mut self) -> impl Iterator<Item = (K, V)> {
        std::mem::take(&mut self.rows).into_iter().filter_map(|row| Some((row.key, row.value?)))
    }

    pub(crate) fn insert(&mut self, key: &K, value: V) -> Option<V> {
        let slot = self.locate(key);
        self.replace(slot, Some(value))
    }

    pub(crate) fn remove(&mut self, key: &K) -> Option<V> {
        let slot = self.find(self.hasher.hash_one(key), key)?;
        self.at(slot)?;
        self.replace(slot, None)
    }

    #[inline]
    pub(super) fn replace(&mut self, slot: Slot, value: Option<V>) -> Option<V> {
        self.preserve(slot);
        let row = &mut self.rows[slot.0 as usize];
        let old = std::mem::replace(&mut row.value, value);
        match (&old, &row.value) {
            (None, Some(_)) => self.index.add(&row.key, slot),
            (Some(_), None) => self.index.remove(&row.key),
            _ => {}
        }
        self.note_write(slot);
        old
    }

    /// The value in `slot`, counted as written.
    pub(super) fn modify(&mut self, slot: Slot) -> Option<&mut V> {
        self.preserve(slot);
        self.note_write(slot);
        self.rows[slot.0 as usize].value.as_mut()
    }

    #[inline]
    fn shard(hash: u64) -> usize {
        // The shard's own table uses the lowest and the highest bits.
        let even = (hash >> 36) & 0xffff;
        // The first shard gets twice the keys of the last. With equal shares they would all grow
        // at the same moment.
        let skewed = (even + ((even * even) >> 17)) * SHARDS as u64 / (3 << 15);
        skewed as usize % SHARDS
    }

    #[inline]
    fn find(&self, hash: u64, key: &K) -> Option<Slot> {
        let shard = &self.shards[Self::shard(hash)];
        shard.find(hash, |slot| self.rows[slot.0 as usize].key == *key).copied()
    }

    /// Guesses the slots of `keys`, and brings those rows into the cache.
    ///
    /// A lookup is a chain of loads. With a tight loop for each link, many chains overlap; between the
    /// steps of real work, each would wait for the one before.
    #[inline]
    pub(crate) fn guess<'k>(
        &self,
        keys: impl Iterator<Item = Option<&'k K>>,
        into: &mut Vec<Slot>,
    ) {
        into.clear();
        if self.rows.is_empty() {
            return;
        }
        let guess = |key: &K| {
            let hash = self.hasher.hash_one(key);
            self.shards[Self::shard(hash)].find(hash, |_| true).copied()
        };
        into.extend(keys.map(|key| key.and_then(guess).unwrap_or_default()));
        let rows = into.iter().filter_map(|slot| self.rows.get(slot.0 as usize));
        std::hint::black_box(
            rows.fold(0, |any, row| any | row.stamp | u64::from(row.value.is_some())),
        );
    }

    /// As [`Self::locate`], which it spares if `guess` is right.
    #[inline]
    pub(super) fn confirm(&mut self, key: &K, guess: Slot) -> Slot {
        match self.rows.get(guess.0 as usize) {
            Some(row) if row.stamp != BLANK && row.key == *key => guess,
            _ => self.locate(key),
        }
    }

    /// The slot of `key`, which is made if there is none.
    pub(super) fn locate(&mut self, key: &K) -> Slot {
        let hash = self.hasher.hash_one(key);
        self.find(hash, key).unwrap_or_else(|| self.allocate(hash, key.clone()))
    }

    #[cold]
    fn allocate(&mut self, hash: u64, key: K) -> Slot {
        let row = Row { key, value: None, stamp: BLANK };
        let slot = match self.free.pop() {
            Some(slot) => {
                self.rows[slot.0 as usize] = row;
                slot
            }
            None => {
                let slot = u32::try_from(self.rows.len()).expect("a task holds under 2^32 keys");
                self.rows.push(row);
                Slot(slot)
            }
        };
        let rehash = |slot: &Slot| hash_of(&self.hasher, &self.rows[slot.0 as usize].key);
        let shard = &mut self.shards[Self::shard(hash)];
        if shard.len() == shard.capacity() && shard.len() > 256 {
            // It has seen enough keys to tell its share of those that are to come.
            let share = shard.len() * self.expected_rows / self.rows.len();
            let _ = shard.try_reserve(share.saturating_sub(shard.len()), rehash);
        }
        shard.insert_unique(hash, slot, rehash);
        slot
    }

    fn release(&mut self, slot: Slot) {
        let row = &mut self.rows[slot.0 as usize];
        let hash = self.hasher.hash_one(&row.key);
        row.stamp = BLANK;
        if let Ok(entry) = self.shards[Self::shard(hash)].find_entry(hash, |&found| found == slot) {
            entry.remove();
            self.free.push(slot);
        }
    }

    #[inline]
    fn note_write(&mut self, slot: Slot) {
        let row = &mut self.rows[slot.0 as usize];
        if row.stamp != self.stamp {
            if self.stamp & DIRTY > row.stamp & DIRTY {
                self.dirty.push(slot);
            }
            row.stamp = self.stamp;
            self.last_written_era = self.stamp >> 1;
        }
        if row.value.is_none() {
            self.graves.push_back((self.stamp >> 1, slot));
        }
    }

    /// Saves the value in `slot` for whoever needs it as it is now.
    #[inline]
    fn preserve(&mut self, slot: Slot) {
        if self.capture.is_some() || self.undo.is_some() {
            self.preserve_slowly(slot);
        }
    }

    #[inline(never)]
    fn preserve_slowly(&mut self, slot: Slot) {
        let (row, era) = (&mut self.rows[slot.0 as usize], self.stamp >> 1);
        if let Some(undo) = &mut self.undo {
            undo.push((slot, row.value.clone()));
        }
        if let Some(Capture { scan, rescued }) = &mut self.capture
            && scan.has_yet_to_reach(slot.0 as usize)
            && row.era().is_some_and(|written| scan.wants(written))
        {
            standfast_replication::Probe::CopiedOnWrite.hit();
            rescued.add(&row.key, row.value.as_ref());
            row.stamp = era << 1;
            self.last_written_era = era;
            if row.value.is_none() {
                self.graves.push_back((era, slot));
            }
        }
    }

    /// Between entries: says whether writes go on the dirty list, and in which era they fall.
    pub(super) fn set_stamp(&mut self, era: u64, tracked: bool) {
        self.stamp = era << 1 | u64::from(tracked);
    }

    pub(super) fn take_dirty(&mut self) -> Changes<K, V> {
        let mut changes = Changes::with_capacity(self.dirty.len());
        for slot in self.dirty.drain(..) {
            let row = &mut self.rows[slot.0 as usize];
            row.stamp &= !DIRTY;
            if row.value.is_some() || !standfast_replication::Bug::MissDeletedKey.is_planted() {
                changes.add(&row.key, row.value.as_ref());
            }
        }
        changes
    }

    /// A scan of the rows written in `since..until`.
    pub(super) fn scan(&self, since: u64, until: u64) -> Scan {
        let slots = if self.last_written_era < since { 0 } else { self.rows.len() };
        Scan::new(slots, since..until)
    }

    /// Adds the next piece of `scan` to `changes`.
    pub(super) fn read(&self, scan: &mut Scan, most_rows: usize, changes: &mut Changes<K, V>) {
        let most_bytes = changes.bytes() + (256 << 10);
        let mut rows_left = most_rows;
        // Passing over a row costs far less than copying one.
        for _ in 0..most_rows * 16 {
            let Some(row) = scan.next().map(|slot| &self.rows[slot]) else { break };
            if row.era().is_some_and(|written| scan.wants(written)) {
                changes.add(&row.key, row.value.as_ref());
                rows_left -= 1;
                if rows_left == 0 || changes.bytes() >= most_bytes {
                    break;
                }
            }
        }
    }

    pub(super) fn set_capture(&mut self, since: Option<u64>) {
        let scan = since.map(|since| self.scan(since, self.stamp >> 1));
        self.capture = scan.map(|scan| Capture { scan, rescued: Changes::with_capacity(0) });
    }

    pub(super) fn read_capture(&mut self, most_rows: usize) -> Option<Changes<K, V>> {
        let Capture { mut scan, mut rescued } = self.capture.take()?;
        self.read(&mut scan, most_rows, &mut rescued);
        if !scan.is_done() {
            self.capture = Some(Capture { scan, rescued: Changes::with_capacity(0) });
        }
        Some(rescued)
    }

    /// Frees some graves from before `era`, and returns whether there are more.
    pub(super) fn free_graves(&mut self, era: u64) -> bool {
        for _ in 0..4096 {
            let Some((_, slot)) = self.graves.pop_front_if(|(dug, _)| *dug < era) else {
                return false;
            };
            let row = &self.rows[slot.0 as usize];
            if row.value.is_none() && row.era().is_some_and(|written| written < era) {
                self.release(slot);
            }
        }
        true
    }

    pub(super) fn set_undo(&mut self, on: bool) {
        self.undo = on.then(Vec::new);
    }

    pub(super) fn undo_writes(&mut self) {
        for (slot, value) in self.undo.take().into_iter().flatten().rev() {
            self.replace(slot, value);
        }
    }
}

impl<K, V, X> Drop for Table<K, V, X> {
    /// While the kernel takes back one large block, no other thread can get memory from it.
    fn drop(&mut self) {
        while size_of_val(&self.rows[..]) > 8 << 20 {
            self.rows.truncate(self.rows.len() - self.rows.len().div_ceil(16));
            self.rows.shrink_to_fit();
        }
    }
}

fn hash_of(hasher: &foldhash::fast::RandomState, key: &impl Hash) -> u64 {
    hasher.hash_one(key)
}

/// Lending a value to user code, which may or may not write it. No index could follow that.
impl<K: Key, V: Data> Table<K, V> {
    #[inline]
    pub(crate) fn open(&mut self, key: &K, guess: Slot) -> Slot {
        let slot = self.confirm(key, guess);
        self.preserve(slot);
        slot
    }

    #[inline]
    pub(crate) fn lend(&mut self, slot: Slot) -> &mut Option<V> {
        &mut self.rows[slot.0 as usize].value
    }

    #[inline]
    pub(crate) fn close(&mut self, slot: Slot, written: bool) {
        let row = &self.rows[slot.0 as usize];
        if row.stamp == BLANK && row.value.is_none() {
            self.release(slot);
        } else if written {
            self.note_write(slot);
        }
    }
}
