//! What a table under a budget keeps beside its rows.
//!
//! A row that leaves memory goes to two places. Its *record* is found by key, and has its latest
//! value. The *change index* has it in a block of changes, under the cut after which it was written. So a
//! checkpoint of what changed reads the change index in order, and then the rows in memory.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use standfast_replication::Bug;

use super::disk_store::{DiskStore, Usage};
use super::rows::{Changes, Rows};
use crate::base::codec::Packet;
use crate::base::data::{Data, Key};

/// A block of the change index: the last cut before its rows were written, and its number.
pub(super) type Place = (u64, u64);

pub(super) struct Cache {
    pub(super) disk: Arc<DiskStore>,
    /// The table's number in the disk store.
    pub(super) table: u16,
    /// Whether any row has ever left.
    pub(super) is_on_disk: bool,
    /// Each with the weight that its rows have in memory.
    change_index: BTreeMap<Place, usize>,
    /// What was written before this cut is in a completed checkpoint.
    horizon: u64,
    /// The cuts whose rows are being captured, and the blocks that are left of those.
    capture: Option<(std::ops::Range<u64>, VecDeque<Place>)>,
    /// Whether each slot was used since the hand passed it.
    pub(super) used: Vec<bool>,
    pub(super) hand: usize,
    /// The mean of what a row has on the heap, by samples, and the slot of the last.
    pub(super) heap_bytes: f64,
    pub(super) sampled: usize,
    /// Where the search for old records goes on.
    pub(super) swept: Vec<u8>,
    pub(super) usage: Usage,
}

impl Cache {
    pub(super) fn new(disk: Arc<DiskStore>) -> Self {
        Self {
            table: disk.enrol(),
            disk,
            is_on_disk: false,
            change_index: BTreeMap::new(),
            horizon: 0,
            capture: None,
            used: Vec::new(),
            hand: 0,
            heap_bytes: 0.0,
            sampled: 0,
            swept: Vec::new(),
            usage: Usage::default(),
        }
    }

    /// Notes that the table has so many bytes in memory, and returns whether that is too many.
    pub(super) fn account(&mut self, bytes: usize) -> bool {
        let before = std::mem::replace(&mut self.usage.memory_bytes, bytes as u64) as usize;
        (before > 0 || bytes > 0) && self.disk.budget.account(before, bytes, self.disk.limit_bytes)
    }

    #[inline]
    pub(super) fn note_use(&mut self, slot: usize) {
        if slot >= self.used.len() {
            self.used.resize(slot + 1024, false);
        }
        self.used[slot] = true;
    }

    /// The first cut whose rows a checkpoint or a joiner may yet want.
    fn needed_from(&self) -> u64 {
        self.capture.as_ref().map_or(self.horizon, |(cuts, _)| cuts.start.min(self.horizon))
    }

    /// Adds rows that were written after `cut` to the change index. Returns their size there.
    pub(super) fn leave<K: Key, V: Data>(&mut self, cut: u64, changes: Changes<K, V>) -> usize {
        changes.into_rows("").map_or(0, |rows| self.append(cut, &rows))
    }

    fn append(&mut self, cut: u64, rows: &Rows) -> usize {
        if cut < self.needed_from() {
            return 0;
        }
        if self.disk.checks_values {
            self.disk.noting(rows.check_round_trip());
        }
        let bytes = self.disk.noting(rows.changes.bytes()).unwrap_or_default();
        let place = (cut, self.disk.put_block(bytes));
        self.change_index.insert(place, rows.bytes);
        if let Some((cuts, blocks)) = &mut self.capture
            && cuts.contains(&cut)
            && !Bug::EvictPastCapture.is_planted()
        {
            blocks.push_back(place);
        }
        bytes.len()
    }

    pub(super) fn read(&self, place: Place, table: &'static str) -> Option<Rows> {
        let changes = Packet::encoded(self.disk.get_block(place.1)?);
        Some(Rows {
            table: table.into(),
            is_plain: false,
            bytes: *self.change_index.get(&place)?,
            changes,
        })
    }

    /// The first block from `from` on, of those with a number `below` this.
    pub(super) fn next_block(&self, from: Place, below: u64) -> Option<Place> {
        self.change_index.range(from..).map(|(place, _)| *place).find(|place| place.1 < below)
    }

    pub(super) fn set_capture(&mut self, cuts: Option<std::ops::Range<u64>>) {
        let blocks = |cuts: &std::ops::Range<u64>| {
            self.change_index.keys().copied().filter(|it| cuts.contains(&it.0)).collect()
        };
        self.capture = cuts.map(|cuts| (cuts.clone(), blocks(&cuts)));
    }

    /// The next block that the capture has yet to read.
    pub(super) fn next_captured(&mut self) -> Option<Place> {
        self.capture.as_mut()?.1.pop_front()
    }

    /// Drops some of the change index from before `horizon`, and returns whether there is more.
    pub(super) fn trim(&mut self, horizon: u64) -> bool {
        self.horizon = horizon;
        let needed_from = self.needed_from();
        for _ in 0..16 {
            let Some(first) = self.change_index.first_entry().filter(|it| it.key().0 < needed_from)
            else {
                return false;
            };
            self.disk.remove_block(first.remove_entry().0.1);
        }
        true
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        self.account(0);
    }
}
