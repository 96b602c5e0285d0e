//! A map that knows what was written to it, and when.
//!
//! - Rows live in slots that never move, so a scan by slot can pause between pieces.
//! - A slot's stamp holds the last cut before it was written, and whether it
//!   is on the dirty list. Repeated writes to a row cost one comparison.
//! - A scan for what has changed passes over whole pages of slots that have not.
//! - A deleted row stays as a tombstone until a checkpoint holds the deletion, unless no
//!   other replica has seen it. See `written.rs`.
//! - Under a budget it may be only a cache. See `eviction.rs`.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::ops::RangeBounds;

use prefetch_index::prefetch_index;

use super::cache::Cache;
use super::directory::{Directory, KeyHash, Slot};
use super::disk_store::Block;
use super::order::{Order, within};
use super::rows::{Changes, Scan};
use super::runs::Cursor;
use crate::base::codec;
use crate::base::data::{Data, Key};
use crate::base::recycling::Recycler;

pub(super) const PAGE_SLOTS: usize = 256;
pub(super) const DIRTY: u64 = 1;
/// The stamp of a slot that was never written, or is free.
pub(super) const BLANK: u64 = u64::MAX - DIRTY;
/// That of a row as the disk has it. No checkpoint wants it.
pub(super) const CLEAN: u64 = BLANK - 2;

/// A second way to find rows, derived from the table and kept in step with it.
///
/// It has the rows in memory. It also knows what it needs to of those on disk, and picks those that go there.
pub(crate) trait Index<K>: Default + Send + 'static {
    /// What it takes for each row, in bytes.
    const ROW_BYTES: usize = 0;
    /// Whether rows may leave memory, and whether the application can scan them. The code for either
    /// is compiled only for the tables that need it.
    const SPILLS: bool = false;
    const IS_SCANNED: bool = false;

    fn add(&mut self, key: &K, slot: Slot);

    fn remove(&mut self, key: &K);

    /// Adds a row that may never be looked for in this way.
    fn add_lazily(&mut self, key: &K, slot: Slot) {
        self.add(key, slot);
    }

    /// The copy of `key` that a new row gets.
    fn copy_of(&self, key: &K) -> K
    where
        K: Clone,
    {
        key.clone()
    }

    /// For keys that are looked for together: the hash of what they share.
    fn owner_of(_key: &K) -> Option<u64> {
        None
    }

    /// From now on there may be rows on disk.
    fn spill(&mut self) {}

    /// A row has come from the disk.
    fn admit(&mut self, key: &K, slot: Slot) {
        self.add(key, slot);
    }

    /// A row is now only on the disk.
    fn depart(&mut self, key: &K) {
        self.remove(key);
    }

    /// A row is written without a look at the disk: in memory if it `is_held`, and else straight to the disk.
    fn overwrite(&mut self, _key: &K, _is_held: bool) {}

    /// Loads what must be in memory after rows were deleted.
    fn settle<V: Data>(_table: &mut Table<K, V, Self>)
    where
        K: Key,
    {
    }

    /// About so many rows that may leave. By default those are the least used.
    fn victims<V: Data>(table: &mut Table<K, V, Self>, rows: usize) -> Vec<Slot>
    where
        K: Key,
    {
        table.least_used(rows)
    }
}

impl<K> Index<K> for () {
    fn add(&mut self, _: &K, _: Slot) {}
    fn remove(&mut self, _: &K) {}
}

pub(super) struct Row<K, V> {
    pub(super) key: K,
    pub(super) value: Option<V>,
    pub(super) stamp: u64,
}

impl<K, V> Row<K, V> {
    pub(super) fn last_cut(&self) -> Option<u64> {
        (self.stamp != BLANK).then_some(self.stamp >> 1)
    }
}

/// A checkpoint's view of the table. See `capture.rs`.
pub(super) struct Capture<K, V> {
    pub(super) scan: Scan,
    /// Rows that were about to change, or to leave memory, before the scan reached them.
    pub(super) rescued: Changes<K, V>,
    /// Such rows that had to leave memory in their turn.
    pub(super) shelved: Vec<Block>,
    pub(super) stored: Option<Cursor<K>>,
}

impl<K: Key, V: Data> Capture<K, V> {
    /// Copies the row in `slot`, if the scan wants it and has yet to reach it. Returns whether it did.
    pub(super) fn rescue(&mut self, slot: Slot, row: &Row<K, V>) -> bool {
        let is_due = self.scan.has_yet_to_reach(slot.0 as usize)
            && row.last_cut().is_some_and(|written| self.scan.wants(written));
        if is_due {
            self.rescued.add(&row.key, row.value.as_ref());
        }
        is_due
    }
}

#[repr(align(128))]
pub(crate) struct Table<K, V, X = ()> {
    pub(super) name: &'static str,
    pub(super) rows: Vec<Row<K, V>>,
    free: Vec<Slot>,
    directory: Directory,
    hasher: foldhash::fast::RandomState,
    pub(super) index: X,
    /// What a write stamps its row with.
    pub(super) stamp: u64,
    /// For each page of slots, the last cut before any of them was written.
    pub(super) pages: Vec<u64>,
    pub(super) dirty: Vec<Slot>,
    /// The slots that were taken since the last delta, if there is to be another.
    pub(super) fresh: Vec<Slot>,
    /// For the copies of rows that deltas hold.
    pub(super) recycler: Recycler<(K, V)>,
    pub(super) tombstones: VecDeque<(u64, Slot)>,
    pub(super) capture: Option<Capture<K, V>>,
    pub(super) undo: Option<Vec<(Slot, Option<V>)>>,
    /// Made when a reader first asks for keys in order.
    pub(super) order: Option<Order<K>>,

    /// If each row belongs to a key of the operator: that key's group. The owner of such a table asks
    /// for rows only in ways that look on the disk too.
    pub(super) group_of: Option<fn(&K) -> usize>,
    pub(super) cache: Option<Box<Cache<K>>>,
    /// Whether any row has ever had to leave memory.
    pub(super) is_on_disk: bool,
    /// Copies of rows on disk, for a reader that cannot load them.
    pub(super) lent: OnceCell<typed_arena::Arena<(K, V)>>,
    /// What was written before this cut is in a completed checkpoint.
    pub(super) horizon: u64,
    /// Rows that were born before the cutoff have expired.
    pub(super) birth_of: fn(&V) -> u64,
    pub(super) cutoff: u64,
    /// The slot at which the search for those is, and how many it has yet to pass.
    pub(super) unswept: (usize, usize),
    /// How many it has found since the last base.
    pub(super) lapsed: usize,
}

impl<K: Key, V: Data, X: Index<K>> Table<K, V, X> {
    pub(crate) fn new(name: &'static str) -> Self {
        Self {
            name,
            rows: Vec::new(),
            free: Vec::new(),
            directory: Directory::new(),
            hasher: foldhash::fast::RandomState::default(),
            index: X::default(),
            stamp: 0,
            pages: Vec::new(),
            dirty: Vec::new(),
            fresh: Vec::new(),
            recycler: Recycler::default(),
            tombstones: VecDeque::new(),
            capture: None,
            undo: None,
            order: None,
            group_of: None,
            cache: None,
            is_on_disk: false,
            lent: OnceCell::new(),
            horizon: 0,
            birth_of: |_| 0,
            cutoff: 0,
            unswept: (0, 0),
            lapsed: 0,
        }
    }

    /// How many slots there are, after making room for `slots`.
    pub(super) fn room_for(&mut self, slots: usize) -> usize {
        // Without the room it still works, but grows in steps.
        let _ = self.rows.try_reserve(slots.saturating_sub(self.rows.len()));
        self.rows.len()
    }

    pub(crate) fn slots_in_use(&self) -> usize {
        self.rows.len() - self.free.len()
    }

    pub(crate) fn index(&self) -> &X {
        &self.index
    }

    /// The value of `key`, if it is in memory.
    pub(crate) fn get(&self, key: &K) -> Option<&V> {
        self.at(self.slot_of(key)?)
    }

    #[inline]
    pub(crate) fn at(&self, slot: Slot) -> Option<&V> {
        self.rows[slot.0 as usize].value.as_ref()
    }

    /// The rows in memory, in no meaningful order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.rows.iter().filter_map(|row| Some((&row.key, row.value.as_ref()?)))
    }

    /// The rows among so many slots from `next` on. It moves `next` on, round and round.
    pub(crate) fn some_rows(
        &self,
        next: &mut usize,
        slots: usize,
    ) -> impl Iterator<Item = (&K, &V)> {
        let rows = self.rows.iter().skip(*next).take(slots);
        *next = if *next + slots < self.rows.len() { *next + slots } else { 0 };
        rows.filter_map(|row| Some((&row.key, row.value.as_ref()?)))
    }

    /// Puts some more of the rows in memory in order, and returns whether all are.
    pub(super) fn sort_some(&mut self) -> bool {
        let (rows, order) =
            (&self.rows, self.order.get_or_insert_with(|| Order::new(self.rows.len())));
        order.sort_some(|slot| {
            Some(&rows[slot]).filter(|row| row.stamp != BLANK).map(|row| &row.key)
        })
    }

    /// Then: those within `range`.
    pub(super) fn in_order(&self, range: impl RangeBounds<K>) -> impl Iterator<Item = (&K, &V)> {
        let slots = self.order.as_ref().map(|order| within(order.slots(), range));
        slots.unwrap_or_default().filter_map(|(key, &slot)| Some((key, self.at(slot)?)))
    }

    /// Sets the value of `key`, and returns the old one if that was in memory.
    pub(crate) fn insert(&mut self, key: &K, value: V) -> Option<V> {
        let slot = self.locate(key);
        self.replace(slot, Some(value))
    }

    /// The same, for a key that the caller has no more use for.
    pub(super) fn insert_owned(&mut self, key: K, value: V) -> Option<V> {
        let slot = self.locate_owned(key);
        self.replace(slot, Some(value))
    }

    pub(crate) fn remove(&mut self, key: &K) -> Option<V> {
        self.load(key)?;
        let old = self.replace(self.slot_of(key)?, None);
        X::settle(self);
        old
    }

    /// Sets the value of `key` unless it has one in memory, and returns whether it did.
    pub(super) fn insert_new(&mut self, key: K, value: V) -> bool {
        let slot = self.locate_owned(key);
        self.at(slot).is_none() && self.replace_lazily(slot, value).is_none()
    }

    #[inline(always)]
    pub(super) fn replace(&mut self, slot: Slot, value: Option<V>) -> Option<V> {
        self.replace_with(slot, value, X::add)
    }

    /// See [`Index::add_lazily`].
    #[inline(always)]
    pub(super) fn replace_lazily(&mut self, slot: Slot, value: V) -> Option<V> {
        self.replace_with(slot, Some(value), X::add_lazily)
    }

    #[inline(always)]
    fn replace_with(
        &mut self,
        slot: Slot,
        value: Option<V>,
        add: impl FnOnce(&mut X, &K, Slot),
    ) -> Option<V> {
        self.preserve(slot);
        let row = &mut self.rows[slot.0 as usize];
        let old = std::mem::replace(&mut row.value, value);
        match (&old, &row.value) {
            (None, Some(_)) => add(&mut self.index, &row.key, slot),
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
    fn hash(&self, key: &K) -> KeyHash {
        let hash = self.hasher.hash_one(key);
        // Linear probing needs every bit well mixed, which foldhash's fast form does not promise.
        let mixed = (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        KeyHash::new(mixed as u32).unwrap_or(KeyHash::MIN)
    }

    pub(super) fn slot_of(&self, key: &K) -> Option<Slot> {
        self.find(self.hash(key), key)
    }

    #[inline]
    fn find(&self, hash: KeyHash, key: &K) -> Option<Slot> {
        self.directory.find(hash, |slot| self.rows[slot.0 as usize].key == *key)
    }

    #[inline]
    pub(super) fn prefetch_cell(&self, key: &K) -> KeyHash {
        let hash = self.hash(key);
        self.directory.prefetch(hash);
        hash
    }

    /// Starts to load the row that most likely has this hash.
    #[inline(always)]
    pub(super) fn prefetch_row(&self, hash: KeyHash) -> Slot {
        let slot = self.directory.guess(hash);
        self.prefetch(slot);
        slot
    }

    /// Starts to load what the key in `slot` points to, such as a string's text.
    #[inline]
    pub(super) fn prefetch_key(&self, slot: Slot) {
        codec::prefetch(self.rows.get(slot.0 as usize).map(|row| &row.key));
    }

    /// The same for its value too.
    #[inline]
    pub(super) fn prefetch_heap(&self, slot: Slot) {
        self.prefetch_key(slot);
        codec::prefetch(self.rows.get(slot.0 as usize).and_then(|row| row.value.as_ref()));
    }

    #[inline]
    pub(super) fn prefetch(&self, slot: Slot) {
        // A row may run on into the cache line in which the next one begins.
        prefetch_index(&self.rows, slot.0 as usize);
        prefetch_index(&self.rows, slot.0 as usize + 1);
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
        let hash = self.hash(key);
        self.find(hash, key).unwrap_or_else(|| self.allocate(hash, self.index.copy_of(key)))
    }

    fn locate_owned(&mut self, key: K) -> Slot {
        let hash = self.hash(&key);
        self.find(hash, &key).unwrap_or_else(|| self.allocate(hash, key))
    }

    #[cold]
    fn allocate(&mut self, hash: KeyHash, key: K) -> Slot {
        let row = Row { key, value: None, stamp: BLANK };
        let slot = match self.free.pop() {
            Some(slot) => {
                self.rows[slot.0 as usize] = row;
                slot
            }
            None => {
                let slot = u32::try_from(self.rows.len()).expect("a task holds under 2^32 keys");
                self.rows.push(row);
                self.pages.resize(self.rows.len().div_ceil(PAGE_SLOTS), 0);
                Slot(slot)
            }
        };
        self.directory.insert(hash, slot);
        if self.stamp & DIRTY != 0 && !self.is_on_disk {
            self.fresh.push(slot);
        }
        if X::IS_SCANNED
            && let Some(order) = &mut self.order
        {
            order.add(&self.rows[slot.0 as usize].key, slot);
        }
        slot
    }

    #[cold]
    pub(super) fn release(&mut self, slot: Slot) {
        self.rows[slot.0 as usize].stamp = BLANK;
        if self.directory.remove(self.hash(&self.rows[slot.0 as usize].key), slot) {
            self.free.push(slot);
            if X::IS_SCANNED
                && let Some(order) = &mut self.order
            {
                order.remove(&self.rows[slot.0 as usize].key);
            }
        }
    }

    #[inline]
    pub(super) fn note_write(&mut self, slot: Slot) {
        let row = &mut self.rows[slot.0 as usize];
        if row.stamp != self.stamp {
            if self.stamp & DIRTY > row.stamp & DIRTY {
                self.dirty.push(slot);
            }
            row.stamp = self.stamp;
            self.pages[slot.0 as usize / PAGE_SLOTS] = self.stamp >> 1;
        }
        // Those on the dirty list are queued when the delta is taken.
        if row.value.is_none() && self.stamp & DIRTY == 0 {
            self.tombstones.push_back((self.stamp >> 1, slot));
        }
    }

    /// Saves the value in `slot` for whoever needs it as it is now.
    #[inline]
    pub(super) fn preserve(&mut self, slot: Slot) {
        if self.capture.is_some() || self.undo.is_some() {
            self.preserve_slowly(slot);
        }
    }

    #[inline(never)]
    fn preserve_slowly(&mut self, slot: Slot) {
        let (row, last_cut) = (&mut self.rows[slot.0 as usize], self.stamp >> 1);
        if let Some(undo) = &mut self.undo {
            undo.push((slot, row.value.clone()));
        }
        if self.capture.as_mut().is_some_and(|capture| capture.rescue(slot, row)) {
            standfast_replication::Probe::CopiedOnWrite.hit();
            row.stamp = last_cut << 1;
            self.pages[slot.0 as usize / PAGE_SLOTS] = last_cut;
            if row.value.is_none() {
                self.tombstones.push_back((last_cut, slot));
            }
        }
    }

    /// Between entries: says whether writes go on the dirty list, and after which cut they fall.
    pub(super) fn set_stamp(&mut self, last_cut: u64, tracked: bool) {
        self.stamp = last_cut << 1 | u64::from(tracked);
    }

    pub(super) fn set_undo(&mut self, on: bool) {
        for (slot, _) in std::mem::replace(&mut self.undo, on.then(Vec::new)).into_iter().flatten()
        {
            if self.rows[slot.0 as usize].stamp == BLANK {
                self.release(slot);
            }
        }
    }

    pub(super) fn undo_writes(&mut self) {
        for (slot, value) in self.undo.take().into_iter().flatten().rev() {
            self.replace(slot, value);
        }
        X::settle(self);
    }
}

impl<K, V, X> Drop for Table<K, V, X> {
    /// While the kernel takes back a large block, no other thread can get memory from it. A table
    /// is dropped just when its successor needs some, so it goes in small steps, with rests.
    fn drop(&mut self) {
        const STEP_BYTES: usize = 2 << 20;
        while size_of_val(&self.rows[..]) > 4 * STEP_BYTES {
            std::thread::sleep(std::time::Duration::from_micros(500));
            self.rows.truncate(self.rows.len() - STEP_BYTES.div_ceil(size_of::<Row<K, V>>()));
            self.rows.shrink_to_fit();
        }
    }
}
