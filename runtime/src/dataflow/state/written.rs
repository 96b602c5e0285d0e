//! Taking what was written out of a table, for deltas and for checkpoints.

use standfast_replication::Bug;

use super::directory::Slot;
use super::rows::{Changes, PIECE_BYTES, Scan};
use super::table::{BLANK, DIRTY, Index, PAGE_SLOTS, Row, Table};
use crate::base::codec;
use crate::base::data::{Data, Key};

impl<K: Key, V: Data, X: Index<K>> Table<K, V, X> {
    pub(super) fn take_dirty(&mut self) -> Changes<K, V> {
        self.fresh.clear();
        let mut changes = Changes::with_capacity(self.dirty.len());
        for (index, slot) in self.dirty.iter().enumerate() {
            self.dirty.get(index + 16).inspect(|&&ahead| self.prefetch(ahead));
            self.dirty.get(index + codec::AHEAD).inspect(|&&ahead| self.prefetch_heap(ahead));
            self.recycler.free_one();
            let row = &mut self.rows[slot.0 as usize];
            row.stamp &= !DIRTY;
            if row.value.is_none() {
                self.tombstones.push_back((row.stamp >> 1, *slot));
            }
            if row.value.is_some() || !Bug::MissDeletedKey.is_planted() {
                changes.add(&row.key, row.value.as_ref());
            }
        }
        self.dirty.clear();
        let bytes = changes.bytes();
        self.recycler.claim(&mut changes.put, bytes);
        changes
    }

    /// With rows on disk, a new slot may be an old key's, so then all stay.
    pub(super) fn release_unseen(&mut self) {
        let in_use = self.slots_in_use();
        while let Some(slot) = self.fresh.pop() {
            if !self.is_on_disk && self.at(slot).is_none() {
                self.release(slot);
            }
        }
        if self.slots_in_use() < in_use {
            self.dirty.retain(|slot| self.rows[slot.0 as usize].stamp != BLANK);
        }
    }

    /// A scan of the rows written in `since..until`.
    pub(super) fn scan(&self, since: u64, until: u64) -> Scan {
        Scan::new(self.rows.len(), since..until)
    }

    /// Adds the next piece of `scan` to `changes`.
    pub(super) fn read(&self, scan: &mut Scan, most_rows: usize, changes: &mut Changes<K, V>) {
        let most_bytes = changes.bytes() + PIECE_BYTES;
        let mut rows_left = most_rows;
        // Passing over a row costs far less than copying one.
        for _ in 0..most_rows * 16 {
            let Some(slot) = scan.next() else { break };
            if !scan.wants_any_until(self.pages[slot / PAGE_SLOTS]) {
                scan.skip_to((slot + 1).next_multiple_of(PAGE_SLOTS));
                continue;
            }
            let row = &self.rows[slot];
            let is_wanted = |row: &Row<K, V>| row.last_cut().is_some_and(|cut| scan.wants(cut));
            if is_wanted(row) {
                if self.rows.get(slot + codec::AHEAD).is_some_and(is_wanted) {
                    self.prefetch_heap(Slot((slot + codec::AHEAD) as u32));
                }
                changes.add(&row.key, row.value.as_ref());
                rows_left -= 1;
                if rows_left == 0 || changes.bytes() >= most_bytes {
                    break;
                }
            }
        }
    }
}
