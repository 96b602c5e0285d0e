//! Moving rows to the disk, so that a table is only a cache.
//!
//! - A row in memory, or its tombstone, overrides its record.
//! - Rows leave only between strides of work, and only once they are in an entry.
//! - What is in memory changes no result, so each replica may have other rows there.

use std::sync::Arc;

use super::cache::Cache;
use super::directory::Slot;
use super::disk_store::DiskStore;
use super::runs::{Keys, Record};
use super::table::{BLANK, CLEAN, DIRTY, Index, Row, Table};
use crate::base::codec;
use crate::base::data::{Data, Key, Part};

/// So many rows go to the disk at once, at the most. More would be a longer pause, and fewer would need more merges.
const BATCH_ROWS: usize = 16 << 10;
const BATCH_BYTES: usize = 2 << 20;
/// What a row takes in the directory, and what the allocator adds to what it has on the heap.
const DIRECTORY_BYTES: usize = 16;
const ALLOCATOR_BYTES: usize = 24;
/// A table that fits is weighed again after so many turns, and one more for each of so many bytes that it sampled.
const SAMPLE_TURNS: usize = 16;
const SAMPLE_BYTES: usize = 8 << 10;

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
        let keys = Keys { owner_of: X::owner_of, group_of: self.group_of.unwrap_or(|_| 0) };
        self.cache = Some(Box::new(Cache::new(disk, keys)));
    }

    /// Sets a row, as one of so many that some may have to make room.
    pub(crate) fn put(&mut self, key: &K, value: V) {
        self.index.overwrite(key, true);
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

    /// Weighs a few more rows, unless the last sample still stands. Returns whether it did.
    fn sample(&mut self) -> bool {
        let in_use = self.slots_in_use();
        let Some(cache) = &mut self.cache else { return false };
        let (rows, turns) = &mut cache.sample_stands;
        if *turns > 0 && in_use <= *rows + *rows / 16 {
            *turns -= 1;
            return false;
        }
        (*rows, *turns) = (in_use, if self.is_on_disk { 0 } else { SAMPLE_TURNS });
        let weight = 1.0 / in_use.clamp(1, 64) as f64;
        for _ in 0..in_use.min(4) {
            cache.sampled = (cache.sampled + 7919) % self.rows.len();
            if let Row { key, value: Some(value), .. } = &self.rows[cache.sampled] {
                let heap = [codec::heap_bytes(key), codec::heap_bytes(value)];
                let heap: usize =
                    heap.iter().filter(|&&it| it > 0).map(|it| it + ALLOCATOR_BYTES).sum();
                let weight = if cache.heap_bytes == 0.0 { 1.0 } else { weight };
                cache.heap_bytes += (heap as f64 - cache.heap_bytes) * weight;
                *turns += heap / SAMPLE_BYTES;
            }
        }
        true
    }

    /// Its bytes in memory.
    fn estimate(&self) -> usize {
        let heap_bytes = self.cache.as_ref().map_or(0, |cache| cache.heap_bytes as usize);
        let order_bytes = self.order.as_ref().map_or(0, |_| 2 * size_of::<(K, Slot)>());
        let row_bytes = size_of::<Row<K, V>>() + DIRECTORY_BYTES + X::ROW_BYTES;
        let rescued = self.capture.as_ref().map_or(0, |capture| capture.rescued.bytes());
        self.slots_in_use() * (row_bytes + heap_bytes + order_bytes)
            + size_of::<(u64, Slot)>() * self.tombstones.len()
            + rescued
    }

    /// Moves rows out until the process is within its budget, or this table can do no more.
    pub(super) fn make_room(&mut self) {
        if !self.sample() && !self.is_on_disk {
            return;
        }
        loop {
            let (bytes, in_use) = (self.estimate(), self.slots_in_use());
            let is_over = self.cache.as_mut().is_some_and(|cache| cache.account(bytes));
            // Rows that are not in an entry yet must stay, and a search among only those finds too little.
            let is_mostly_dirty = self.dirty.len() > in_use - in_use / 8;
            if !X::SPILLS
                || !is_over
                || self.group_of.is_none()
                || self.undo.is_some()
                || is_mostly_dirty
            {
                return;
            }
            self.is_on_disk = true;
            self.index.spill();
            self.order.take_if(|order| order.is_forgotten());
            let rows = (in_use / 8).min(BATCH_BYTES * in_use / bytes.max(1)).clamp(1, BATCH_ROWS);
            let mut slots = self.leaving_tombstones(rows);
            slots.append(&mut X::victims(self, rows - slots.len()));
            self.evict(slots);
            self.shelve_rescued();
            if self.slots_in_use() == in_use {
                return;
            }
        }
    }

    fn leaving_tombstones(&mut self, most: usize) -> Vec<Slot> {
        let mut slots = Vec::new();
        while let Some(&(_, slot)) = self.tombstones.front().filter(|_| slots.len() < most) {
            let row = &self.rows[slot.0 as usize];
            if row.value.is_none() && row.stamp != BLANK {
                if !self.may_leave(slot) {
                    break;
                }
                slots.push(slot);
            }
            self.tombstones.pop_front();
        }
        slots
    }

    pub(super) fn may_leave(&self, slot: Slot) -> bool {
        let stamp = self.rows[slot.0 as usize].stamp;
        stamp != BLANK && stamp & DIRTY == 0
    }

    /// Up to so many rows that have not been used since the hand last passed them.
    pub(super) fn least_used(&mut self, most: usize) -> Vec<Slot> {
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

    /// Frees these slots, and writes those of their rows that have changed. A slot may come twice.
    pub(super) fn evict(&mut self, mut slots: Vec<Slot>) {
        slots.sort_unstable_by_key(|slot| std::cmp::Reverse(slot.0));
        slots.dedup();
        let (Some(cache), rows) = (&mut self.cache, &self.rows) else { return };
        let all = slots.iter().map(|slot| &rows[slot.0 as usize]);
        let changed = all.filter(|row| row.stamp != CLEAN);
        let mut changed =
            Vec::from_iter(changed.map(|it| (&it.key, it.value.as_ref(), it.stamp >> 1)));
        changed.sort_unstable_by(|a, b| a.0.cmp(b.0));
        cache.write(&changed, self.birth_of, false);
        for (number, &slot) in slots.iter().enumerate() {
            if let Some(ahead) = slots.get(number + codec::AHEAD) {
                self.prefetch_cell(&self.rows[ahead.0 as usize].key);
            }
            self.rescue_leaving(slot);
            let row = &mut self.rows[slot.0 as usize];
            if row.value.take().is_some() {
                self.index.depart(&row.key);
            }
            self.release(slot);
        }
    }

    /// Writes rows that are in order, and not in memory, straight to the disk. They must be known to come back.
    pub(super) fn write_through(&mut self, rows: &[&(K, V)]) {
        let cut = self.stamp >> 1;
        let rows = Vec::from_iter(rows.iter().map(|(key, value)| (key, Some(value), cut)));

        if let Some(cache) = &mut self.cache {
            cache.write(&rows, self.birth_of, true);
        }
    }
}

impl<K: Key> Cache<K> {
    /// Writes rows that are in order, each with the last cut before it was written.
    pub(super) fn write<V: Data>(
        &mut self,
        rows: &[(&K, Option<&V>, u64)],
        birth_of: fn(&V) -> u64,
        are_checked: bool,
    ) {
        let Some((first, ..)) = rows.first() else { return };
        let is_known = [codec::is_plain::<K>(), codec::is_plain::<V>()].map(|it| it || are_checked);
        let (disk, mut bytes) = (&self.disk, Vec::new());
        self.runs.write(first, &mut |batch| {
            for &(key, value, cut) in rows {
                bytes.clear();
                disk.encode(&mut bytes, key, is_known[0]);
                let key_bytes = bytes.len();
                value.inspect(|value| disk.encode(&mut bytes, *value, is_known[1]));
                let ((encoded, rest), birth) =
                    (bytes.split_at(key_bytes), value.map_or(0, birth_of));
                batch.add(key, Record { key: encoded, value: value.map(|_| rest), cut, birth });
            }
        });
    }
}
