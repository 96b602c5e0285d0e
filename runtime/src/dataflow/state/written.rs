//! Taking what was written out of a table, for deltas and for checkpoints.

use standfast_replication::Bug;

use super::directory::Slot;
use super::rows::{Changes, Rows, Scan};
use super::table::{Capture, DIRTY, Index, PAGE_SLOTS, Row, Table};
use crate::base::codec;
use crate::base::data::{Data, Key};

impl<K: Key, V: Data, X: Index<K>> Table<K, V, X> {
    pub(super) fn take_dirty(&mut self) -> Changes<K, V> {
        let mut changes = Changes::with_capacity(self.dirty.len());
        for (index, slot) in self.dirty.iter().enumerate() {
            self.dirty.get(index + 16).inspect(|&&ahead| self.prefetch(ahead));
            self.dirty.get(index + codec::AHEAD).inspect(|&&ahead| self.prefetch_heap(ahead));
            self.recycler.free_one();
            let row = &mut self.rows[slot.0 as usize];
            row.stamp &= !DIRTY;
            if row.value.is_some() || !Bug::MissDeletedKey.is_planted() {
                changes.add(&row.key, row.value.as_ref());
            }
        }
        self.dirty.clear();
        let bytes = changes.bytes();
        self.recycler.claim(&mut changes.put, bytes);
        changes
    }

    /// A scan of the rows written in `since..until`.
    pub(super) fn scan(&self, since: u64, until: u64) -> Scan {
        Scan::new(self.rows.len(), since..until)
    }

    /// Adds the next piece of `scan` to `changes`.
    pub(super) fn read(&self, scan: &mut Scan, most_rows: usize, changes: &mut Changes<K, V>) {
        let most_bytes = changes.bytes() + (256 << 10);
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

    pub(super) fn set_capture(&mut self, since: Option<u64>) {
        let scan = since.map(|since| self.scan(since, self.stamp >> 1));
        if let Some(it) = &mut self.cache {
            it.set_capture(since.map(|since| since..self.stamp >> 1));
        }
        self.capture = scan.map(|scan| Capture { scan, rescued: Changes::with_capacity(0) });
    }

    /// The next piece, which may be empty. `None` is the end.
    pub(super) fn read_capture(&mut self, most_rows: usize) -> Option<Option<Rows>> {
        if let Some(cache) = &mut self.cache
            && let Some(block) = cache.next_captured()
        {
            return Some(cache.read(block, self.name));
        }
        let Capture { mut scan, mut rescued } = self.capture.take()?;
        self.read(&mut scan, most_rows, &mut rescued);
        match scan.is_done() {
            true => self.set_capture(None),
            false => self.capture = Some(Capture { scan, rescued: Changes::with_capacity(0) }),
        }
        Some(rescued.into_rows(self.name))
    }

    /// Frees some tombstones from before `last_cut`, and returns whether there are more.
    pub(super) fn free_tombstones(&mut self, last_cut: u64) -> bool {
        let is_old = |(made, _): &mut (u64, Slot)| *made < last_cut;
        if !self.tombstones.front_mut().is_some_and(is_old) {
            return false;
        }
        self.evicting(|table, out| {
            for _ in 0..4096 {
                let Some((_, slot)) = table.tombstones.pop_front_if(is_old) else { return false };
                let row = &table.rows[slot.0 as usize];
                if row.value.is_none() && row.last_cut().is_some_and(|written| written < last_cut) {
                    match table.on_disk() {
                        Some(_) if X::SPILLS && !Bug::DeletedRowReturns.is_planted() => {
                            X::evict_tombstone(table, slot, out)
                        }
                        _ => table.release(slot),
                    }
                }
            }
            true
        })
    }
}
