//! A table as a cache of what is on disk.
//!
//! - A row in memory, or its tombstone, overrides its record.
//! - Rows leave only between strides of work, and only once they are in an entry.
//! - What is in memory changes no result, so each replica may have other rows there.

use std::sync::Arc;

use standfast_replication::{Bug, Probe};

use super::cache::Cache;
use super::directory::Slot;
use super::disk_store::DiskStore;
use super::rows::{Changes, Rest, Scan};
use super::table::{BLANK, CLEAN, DIRTY, Eviction, Index, Row, Table};
use crate::base::codec;
use crate::base::data::{Data, Key, Part};

/// So many rows go to or from the disk in one call, at the most.
pub(super) const BATCH_ROWS: usize = 2048;
/// What a row takes in the directory, and what the allocator adds to what it has on the heap.
const DIRECTORY_BYTES: usize = 16;
const ALLOCATOR_BYTES: usize = 24;

impl<K: Key, V: Data, X: Index<K>> Table<K, V, X> {
    /// A table whose rows move with key groups, and may leave memory. Its owner must not count on [`Self::get`] or [`Self::iter`].
    pub(crate) fn by_key(name: &'static str, group_of: fn(&K) -> usize) -> Self {
        const { assert!(X::SPILLS) };
        let mut table = Self::new(name);
        table.group_of = Some(group_of);
        table
    }

    /// Takes all rows out, and leaves no tombstone. So the next checkpoint must be a base.
    pub(crate) fn take_all(&mut self) -> Self {
        let mut empty = Self::new(self.name);
        (empty.group_of, empty.stamp) = (self.group_of, self.stamp);
        if let Some(cache) = &self.cache {
            empty.attach_disk(cache.disk.clone());
        }
        std::mem::replace(self, empty)
    }

    pub(super) fn attach_disk(&mut self, disk: Arc<DiskStore>) {
        self.cache = Some(Box::new(Cache::new(disk)));
    }

    #[inline]
    pub(super) fn on_disk(&self) -> Option<&Cache> {
        self.cache.as_deref().filter(|cache| cache.is_on_disk)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.slots_in_use() == 0 && self.on_disk().is_none()
    }

    /// The value of `key`, wherever it is.
    pub(crate) fn load(&mut self, key: &K) -> Option<&V> {
        if X::SPILLS && self.cache.is_some() {
            X::fetch(self, key);
        }
        self.get(key)
    }

    /// The same, without keeping it in memory. Only for a table whose records are rows.
    pub(crate) fn peek(&self, key: &K) -> Option<V> {
        match self.slot_of(key) {
            Some(slot) => self.at(slot).cloned(),
            None => self.on_disk().and_then(|cache| cache.disk.get(cache.table, key)),
        }
    }

    pub(super) fn fetch_row(&mut self, key: &K) {
        let slot = self.slot_of(key);
        let Some(cache) = &mut self.cache else { return };
        cache.usage.lookups += 1;
        if let Some(slot) = slot {
            return cache.note_use(slot.0 as usize);
        }
        if cache.is_on_disk {
            cache.usage.misses += 1;
            if let Some(value) = cache.disk.get(cache.table, key) {
                self.admit(key, value);
            }
        }
    }

    /// As [`Self::fetch_row`], for a slot that may just have been made.
    #[inline]
    pub(super) fn use_row(&mut self, slot: Slot) {
        let (Some(cache), row) = (&mut self.cache, &mut self.rows[slot.0 as usize]) else { return };
        cache.usage.lookups += 1;
        if row.stamp != BLANK {
            cache.note_use(slot.0 as usize);
        } else if cache.is_on_disk {
            cache.usage.misses += 1;
            row.value = cache.disk.get(cache.table, &row.key);
            if row.value.is_some() {
                Probe::RowFetched.hit();
                row.stamp = CLEAN;
            }
        }
    }

    /// Takes in a row from the disk, unless it is in memory.
    pub(super) fn admit(&mut self, key: &K, value: V) {
        let slot = self.locate(key);
        let row = &mut self.rows[slot.0 as usize];
        if row.stamp == BLANK {
            (row.value, row.stamp) = (Some(value), CLEAN);
            self.index.add(key, slot);
        }
    }

    /// Sets a row, as one of so many that some may have to make room.
    pub(crate) fn put(&mut self, key: &K, value: V) {
        X::prepare(self, key);
        self.insert(key, value);
        if self.cache.is_some() && self.slots_in_use().is_multiple_of(256) {
            self.make_room();
        }
    }

    /// Takes over those rows of an old task's table that belong to `part`.
    pub(crate) fn adopt(&mut self, old: Self, part: Part) {
        let (groups, group_of) = (part.groups(), self.group_of.unwrap_or(|_| usize::MAX));
        for (key, value) in old.into_rows().filter(|(key, _)| groups.contains(&group_of(key))) {
            self.put(&key, value);
        }
    }

    /// Its bytes in memory. What rows have on the heap is taken from a few more samples.
    fn estimate(&mut self) -> usize {
        let in_use = self.slots_in_use();
        let Some(cache) = self.cache.as_mut().filter(|_| in_use > 0) else { return 0 };
        let weight = 1.0 / in_use.min(64) as f64;
        for _ in 0..4 {
            cache.sampled = (cache.sampled + 7919) % self.rows.len();
            if let Row { key, value: Some(value), .. } = &self.rows[cache.sampled] {
                let heap = [codec::heap_bytes(key), codec::heap_bytes(value)];
                let heap: usize =
                    heap.iter().filter(|&&it| it > 0).map(|it| it + ALLOCATOR_BYTES).sum();
                let weight = if cache.heap_bytes == 0.0 { 1.0 } else { weight };
                cache.heap_bytes += (heap as f64 - cache.heap_bytes) * weight;
            }
        }
        let row_bytes =
            size_of::<Row<K, V>>() + DIRECTORY_BYTES + X::ROW_BYTES + cache.heap_bytes as usize;
        let rescued = self.capture.as_ref().map_or(0, |capture| capture.rescued.bytes());
        in_use * row_bytes + size_of::<(u64, Slot)>() * self.tombstones.len() + rescued
    }

    /// Moves rows out until the process is within its budget, or this table can do no more.
    pub(super) fn make_room(&mut self) {
        if X::SPILLS {
            self.evict_until_within_budget();
        } else {
            let bytes = self.estimate();
            if let Some(cache) = &mut self.cache {
                cache.account(bytes);
            }
        }
    }

    fn evict_until_within_budget(&mut self) {
        if self.undo.is_none() {
            X::tidy(self);
        }
        loop {
            let (bytes, in_use) = (self.estimate(), self.slots_in_use());
            let Some(cache) = &mut self.cache else { return };
            // Rows that are not in an entry yet must stay, and a search among only those finds too little.
            let is_mostly_dirty = self.dirty.len() > in_use - in_use / 8;
            if !cache.account(bytes)
                || self.group_of.is_none()
                || self.undo.is_some()
                || is_mostly_dirty
            {
                return;
            }
            cache.is_on_disk = true;
            if let Some(capture) = &mut self.capture {
                cache.leave(
                    capture.scan.last_cut(),
                    std::mem::replace(&mut capture.rescued, Changes::with_capacity(0)),
                );
            }
            self.order = None;
            let by_size = (1 << 20) * in_use / bytes.max(1);
            let rows = (in_use / 8).min(by_size).clamp(1, BATCH_ROWS);
            self.evicting(|table, out| {
                table.evict_tombstones(rows, out);
                X::evict(table, rows.saturating_sub(in_use - table.slots_in_use()), out);
            });
            if self.slots_in_use() == in_use {
                return;
            }
        }
    }

    /// Writes what `choose` has moved out.
    pub(super) fn evicting<R>(
        &mut self,
        choose: impl FnOnce(&mut Self, &mut Eviction<K, V>) -> R,
    ) -> R {
        let mut out = Eviction { records: Vec::new(), changed: Vec::new() };
        let outcome = choose(self, &mut out);
        if let Some(cache) = &mut self.cache {
            if !out.records.is_empty() {
                cache.disk.write(out.records);
            }
            for (cut, changes) in out.changed {
                cache.leave(cut, changes);
            }
        }
        outcome
    }

    fn evict_tombstones(&mut self, most: usize, out: &mut Eviction<K, V>) {
        let mut left = most;
        while let Some(&(_, slot)) = self.tombstones.front().filter(|_| left > 0) {
            let row = &self.rows[slot.0 as usize];
            if row.value.is_none() && row.stamp != BLANK {
                if !self.may_leave(slot) {
                    return;
                }
                X::evict_tombstone(self, slot, out);
                left -= 1;
            }
            self.tombstones.pop_front();
        }
    }

    pub(super) fn may_leave(&self, slot: Slot) -> bool {
        let stamp = self.rows[slot.0 as usize].stamp;
        stamp != BLANK && stamp & DIRTY == 0
    }

    /// Up to so many rows that have not been used since the hand last passed them.
    pub(super) fn victims(&mut self, most: usize) -> Vec<Slot> {
        let (mut victims, slots) = (Vec::new(), self.rows.len());
        let Some(mut cache) = self.cache.take() else { return victims };
        cache.used.resize(cache.used.len().max(slots), false);
        for step in 0..2 * slots {
            // A second round is only for when all had been used.
            if victims.len() >= most || (step == slots && !victims.is_empty()) {
                break;
            }
            cache.hand = if cache.hand + 1 < slots { cache.hand + 1 } else { 0 };
            let slot = Slot(cache.hand as u32);
            if !std::mem::take(&mut cache.used[cache.hand])
                && self.at(slot).is_some()
                && self.may_leave(slot)
            {
                victims.push(slot);
            }
        }
        self.cache = Some(cache);
        victims
    }

    /// Moves a row that is a record by itself out.
    pub(super) fn evict_row(&mut self, slot: Slot, out: &mut Eviction<K, V>) {
        let row = &self.rows[slot.0 as usize];
        if let Some(cache) = self.cache.as_ref().filter(|_| row.stamp != CLEAN) {
            out.records.extend(cache.disk.change(cache.table, &row.key, row.value.as_ref()));
        }
        self.unload(slot, out);
    }

    /// Frees a row's slot. If it has changed, it goes into the change index.
    pub(super) fn unload(&mut self, slot: Slot, out: &mut Eviction<K, V>) {
        let row = &mut self.rows[slot.0 as usize];
        if row.stamp != CLEAN {
            let cut = row.stamp >> 1;
            let place = out.changed.partition_point(|(known, _)| *known < cut);
            if out.changed.get(place).is_none_or(|(known, _)| *known != cut) {
                out.changed.insert(place, (cut, Changes::with_capacity(0)));
            }
            out.changed[place].1.add(&row.key, row.value.as_ref());
        }
        if row.value.take().is_some() {
            self.index.remove(&row.key);
        }
        self.release(slot);
    }

    /// See [`Index::scan_disk`].
    pub(super) fn scan_rows(
        &self,
        from: &mut Vec<u8>,
        most: usize,
        held_too: bool,
    ) -> Option<Vec<(K, V)>> {
        let cache = self.on_disk()?;
        let records =
            Some(cache.disk.scan::<K, V>(cache.table, from, most)).filter(|it| !it.is_empty())?;
        let current = |(key, stored)| match self.slot_of(&key) {
            Some(slot) if !Bug::CopyStaleRecord.is_planted() => {
                Some((key, self.at(slot).filter(|_| held_too)?.clone()))
            }
            _ => Some((key, stored)),
        };
        Some(records.into_iter().filter_map(current).collect())
    }

    /// Starts a copy of the rows written since this cut.
    pub(super) fn start_copy(&self, since: u64) -> Scan {
        let rest = match since {
            0 => Rest::Records(Vec::new()),
            _ => Rest::ChangeIndex { from: (since, 0), below: None, only_deleted: false },
        };
        let mut scan = self.scan(since, u64::MAX);
        scan.rest = Some(rest).filter(|_| self.group_of.is_some() && self.cache.is_some());
        scan
    }

    /// The next piece of a copy, with each row as it is now.
    ///
    /// Memory goes first. A row that has left it before the scan came is then found on disk, and
    /// any other that is missed has been written since the copy began.
    pub(super) fn copy_piece(&mut self, scan: &mut Scan, most_rows: usize) -> Changes<K, V> {
        let mut changes = Changes::with_capacity(0);
        if scan.has_slots() {
            self.read(scan, most_rows, &mut changes);
        } else if X::SPILLS
            && let Some(rest) = scan.rest.take()
        {
            scan.rest = self.copy_rest(rest, most_rows, &mut changes);
        }
        changes
    }

    fn copy_rest(
        &mut self,
        rest: Rest,
        most_rows: usize,
        changes: &mut Changes<K, V>,
    ) -> Option<Rest> {
        match rest {
            Rest::Records(mut from) => {
                let Some(rows) = X::scan_disk(self, &mut from, most_rows, true) else {
                    // A copy that takes over must put these deletions into its next checkpoint.
                    return Some(Rest::ChangeIndex {
                        from: (0, 0),
                        below: None,
                        only_deleted: true,
                    });
                };
                for (key, value) in &rows {
                    changes.add(key, Some(value));
                }
                Some(Rest::Records(from))
            }
            Rest::ChangeIndex { from, below, only_deleted } => {
                let cache = self.on_disk()?;
                let below = below.unwrap_or_else(|| cache.disk.next_block());
                let place = cache.next_block(from, below)?;
                let (rows, disk) = (cache.read(place, self.name)?, cache.disk.clone());
                let old = disk.noting(rows.changes.get::<Changes<K, V>>())?;
                let keys = old.keys().skip(if only_deleted { old.put.len() } else { 0 });
                for key in keys {
                    changes.add(key, self.load(key));
                }
                Some(Rest::ChangeIndex {
                    from: (place.0, place.1 + 1),
                    below: Some(below),
                    only_deleted,
                })
            }
        }
    }

    /// Shows every row once, in no meaningful order.
    pub(crate) fn each_row(&self, mut visit: impl FnMut(&K, &V)) {
        for (key, value) in self.iter() {
            visit(key, value);
        }
        let mut from = Vec::new();
        while X::SPILLS
            && let Some(rows) = X::scan_disk(self, &mut from, BATCH_ROWS, false)
        {
            for (key, value) in &rows {
                visit(key, value);
            }
        }
    }

    pub(crate) fn into_rows(mut self) -> impl Iterator<Item = (K, V)> {
        let mut from = Some(Vec::new());
        let pieces = std::iter::from_fn(move || {
            let next = from.as_mut()?;
            let stored =
                if X::SPILLS { X::scan_disk(&self, next, BATCH_ROWS, false) } else { None };
            from.take_if(|_| stored.is_none());
            let held = if stored.is_none() { std::mem::take(&mut self.rows) } else { Vec::new() };
            let held = held.into_iter().filter_map(|row| Some((row.key, row.value?)));
            Some(stored.into_iter().flatten().chain(held))
        });
        pieces.flatten()
    }

    /// As [`Self::sweep`], among the next records on disk.
    pub(super) fn sweep_disk(&mut self, most: usize, is_old: impl Fn(&V) -> bool) -> bool {
        let mut from =
            self.cache.as_mut().map(|it| std::mem::take(&mut it.swept)).unwrap_or_default();
        let Some(mut rows) = X::scan_disk(self, &mut from, most, false) else { return false };
        if let Some(cache) = &mut self.cache {
            cache.swept.clone_from(&from);
        }
        rows.retain(|(_, value)| is_old(value));
        for (key, _) in &rows {
            let slot = self.locate(key);
            self.replace(slot, None);
        }
        !rows.is_empty()
    }
}
