//! Copying a table piece by piece while it changes, for a standby that joins, or to store its rows anew.

use std::cmp::Ordering;

use standfast_replication::Bug;

use super::rows::{Changes, PIECE_BYTES, Scan};
use super::runs::Seek;
use super::table::{DIRTY, Index, PAGE_SLOTS, Table};
use crate::base::codec;
use crate::base::data::{Data, Key};

impl<K: Key, V: Data, X: Index<K>> Table<K, V, X> {
    /// Starts a copy of the rows written in `since..until`.
    pub(super) fn start_copy(&self, since: u64, until: u64) -> Scan {
        let mut scan = self.scan(since, until);
        scan.rest = (self.group_of.is_some() && self.cache.is_some()).then(Vec::new);
        scan
    }

    /// The next piece of a copy, with each row as it is now.
    ///
    /// Memory goes first. A row that has left it before the scan came is then found on disk, and
    /// any other that is missed has been written since the copy began.
    pub(super) fn copy_piece(&self, scan: &mut Scan, most_rows: usize) -> Changes<K, V> {
        let mut changes = Changes::with_capacity(0);
        if scan.has_slots() {
            self.read(scan, most_rows, &mut changes);
        } else if X::SPILLS
            && let Some(from) = scan.rest.take()
        {
            scan.rest = self.copy_stored((&from, scan), most_rows, &mut changes);
        }
        // A table that never left memory has no more.
        scan.rest = scan.rest.take().filter(|_| scan.has_slots() || self.is_on_disk);
        changes
    }

    /// Adds the next rows that have a record on disk. Returns the key to go on from.
    fn copy_stored(
        &self,
        (from, scan): (&[u8], &Scan),
        most_rows: usize,
        changes: &mut Changes<K, V>,
    ) -> Option<Vec<u8>> {
        let cache = self.on_disk()?;
        let from: Option<K> = if from.is_empty() { None } else { Some(cache.disk.decode(from)?) };
        let place = |key: &K| Some(key).cmp(&from.as_ref()).min(Ordering::Equal);
        let mut cursor = cache.runs.cursor(&Seek { place: &place, ..Seek::all(scan.first_cut()) });
        // Passing over a record costs far less than copying one.
        let mut effort = 0;
        loop {
            let (key, record) = cursor.next()?;
            if effort >= 4 * most_rows || changes.bytes() >= PIECE_BYTES {
                return Some(record.key.to_vec());
            }
            effort += if scan.wants(record.cut) { 4 } else { 1 };
            let slot = || self.slot_of(&key).filter(|_| !Bug::CopyStaleRecord.is_planted());
            match scan.wants(record.cut).then(|| (slot(), record.live(self.cutoff))) {
                Some((Some(slot), _)) => changes.add(&key, self.at(slot)),
                Some((None, Some(value))) => changes.put(key, cache.disk.decode(value)?),
                // A copy that takes over must put this deletion into its next checkpoint.
                Some((None, None)) if record.cut >= self.horizon => changes.add(&key, None),
                _ => {}
            }
        }
    }

    /// Counts the next piece of a copy as just written, though no delta has it. Returns its size.
    pub(super) fn restamp_piece(&mut self, scan: &mut Scan, most_rows: usize) -> usize {
        let (changes, mut stored) = (self.copy_piece(scan, most_rows), Vec::new());
        for row in changes.put.iter() {
            let Some(slot) = self.slot_of(&row.0) else {
                stored.push(row);
                continue;
            };
            self.preserve(slot);
            let stamp = &mut self.rows[slot.0 as usize].stamp;
            *stamp = self.stamp & !DIRTY | *stamp & DIRTY;
            self.pages[slot.0 as usize / PAGE_SLOTS] = self.stamp >> 1;
        }
        if X::SPILLS {
            self.write_through(&stored);
        }
        changes.put.iter().filter_map(|row| codec::encode(row).ok()).map(|bytes| bytes.len()).sum()
    }
}
