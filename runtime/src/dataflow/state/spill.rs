//! What a table under a budget keeps beside its rows.
//!
//! A row that leaves memory goes to two places. Its *record* is found by key, and has its latest
//! value. The *trail* has it in a block of changes, under the cut after which it was written. So a
//! checkpoint of what changed reads the trail in order, and then the rows in memory.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use standfast_replication::Bug;

use super::rows::{Changes, Rows};
use super::shelf::{Shelf, Usage};
use crate::base::codec::Packet;
use crate::base::data::{Data, Key};

/// A block of the trail: the last cut before its rows were written, and its number.
pub(super) type Place = (u64, u64);

pub(super) struct Spill {
    pub(super) shelf: Arc<Shelf>,
    /// Its number on the shelf.
    pub(super) table: u16,
    /// Whether any row has ever left.
    pub(super) is_on_disk: bool,
    /// Each with the weight that its rows have in memory.
    trail: BTreeMap<Place, usize>,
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

impl Spill {
    pub(super) fn new(shelf: Arc<Shelf>) -> Self {
        Self {
            table: shelf.enrol(),
            shelf,
            is_on_disk: false,
            trail: BTreeMap::new(),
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
        (before > 0 || bytes > 0)
            && self.shelf.scratch.account(before, bytes, self.shelf.limit_bytes)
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

    /// Adds rows that were written after `cut` to the trail. Returns their size there.
    pub(super) fn leave<K: Key, V: Data>(&mut self, cut: u64, changes: Changes<K, V>) -> usize {
        let Some(rows) = changes.into_rows("").filter(|_| cut >= self.needed_from()) else {
            return 0;
        };
        if self.shelf.checks_values {
            self.shelf.noting(rows.check_round_trip());
        }
        let bytes = self.shelf.noting(rows.changes.bytes()).unwrap_or_default();
        let place = (cut, self.shelf.put_block(bytes));
        self.trail.insert(place, rows.bytes);
        if let Some((cuts, blocks)) = &mut self.capture
            && cuts.contains(&cut)
            && !Bug::EvictPastCapture.is_planted()
        {
            blocks.push_back(place);
        }
        bytes.len()
    }

    pub(super) fn read(&self, place: Place, table: &'static str) -> Option<Rows> {
        let changes = Packet::encoded(self.shelf.get_block(place.1)?);
        Some(Rows { table: table.into(), bytes: *self.trail.get(&place)?, changes })
    }

    /// The first block from `from` on, of those with a number `below` this.
    pub(super) fn next_block(&self, from: Place, below: u64) -> Option<Place> {
        self.trail.range(from..).map(|(place, _)| *place).find(|place| place.1 < below)
    }

    pub(super) fn set_capture(&mut self, cuts: Option<std::ops::Range<u64>>) {
        let blocks = |cuts: &std::ops::Range<u64>| {
            self.trail.keys().copied().filter(|it| cuts.contains(&it.0)).collect()
        };
        self.capture = cuts.map(|cuts| (cuts.clone(), blocks(&cuts)));
    }

    /// The next block that the capture has yet to read.
    pub(super) fn next_captured(&mut self) -> Option<Place> {
        self.capture.as_mut()?.1.pop_front()
    }

    /// Drops some of the trail from before `horizon`, and returns whether there is more.
    pub(super) fn trim(&mut self, horizon: u64) -> bool {
        self.horizon = horizon;
        let needed_from = self.needed_from();
        for _ in 0..16 {
            let Some(first) = self.trail.first_entry().filter(|it| it.key().0 < needed_from) else {
                return false;
            };
            self.shelf.remove_block(first.remove_entry().0.1);
        }
        true
    }
}

impl Drop for Spill {
    fn drop(&mut self) {
        self.account(0);
    }
}
