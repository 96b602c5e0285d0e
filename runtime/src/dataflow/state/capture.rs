//! A checkpoint's view of a table: the rows that had changed, as they stood at the cut.
//!
//! Those on disk go first, from a snapshot of the runs. Those in memory follow, and override them.

use standfast_replication::Bug;

use super::directory::Slot;
use super::disk_store::seal;
use super::rows::{Changes, EncodedChanges, PIECE_BYTES, Rows};
use super::runs::{Cursor, Seek};
use super::table::{Capture, Index, Table};
use crate::base::data::{Data, Key};

impl<K: Key, V: Data, X: Index<K>> Table<K, V, X> {
    pub(super) fn set_capture(&mut self, since: Option<u64>) {
        if since == Some(0) {
            self.lapsed = 0;
        }
        self.capture = since.map(|since| Capture {
            scan: self.scan(since, self.stamp >> 1),
            rescued: Changes::with_capacity(0),
            shelved: Vec::new(),
            stored: self.on_disk().map(|cache| cache.runs.cursor(&Seek::all(since))),
        });
    }

    /// The next piece, which may be empty. `None` is the end.
    pub(super) fn read_capture(&mut self, most_rows: usize) -> Option<Option<Rows>> {
        let capture = self.capture.as_mut()?;
        if X::SPILLS && capture.stored.is_some() {
            let since = capture.scan.first_cut();
            let piece = read_stored(&mut capture.stored, (since, self.cutoff), most_rows);
            return Some(piece.into_rows(self.name));
        }
        if let Some(block) = capture.shelved.pop() {
            return Some(block.read_sealed(0..block.bytes).map(|it| Rows::encoded(self.name, it)));
        }
        let mut capture = self.capture.take()?;
        let mut piece = std::mem::replace(&mut capture.rescued, Changes::with_capacity(0));
        self.read(&mut capture.scan, most_rows, &mut piece);
        self.capture = Some(capture).filter(|it| !it.scan.is_done());
        Some(piece.into_rows(self.name))
    }

    pub(super) fn rescue_leaving(&mut self, slot: Slot) {
        if let Some(capture) = &mut self.capture
            && !Bug::EvictPastCapture.is_planted()
        {
            capture.rescue(slot, &self.rows[slot.0 as usize]);
        }
    }

    /// Moves the rescued rows to the disk.
    pub(super) fn shelve_rescued(&mut self) -> Option<()> {
        let (capture, disk) = (self.capture.as_mut()?, &self.cache.as_ref()?.disk);
        let rescued = std::mem::replace(&mut capture.rescued, Changes::with_capacity(0));
        let rows = rescued.into_rows(self.name)?;
        if disk.checks_values {
            disk.noting(rows.check_round_trip())?;
        }
        let mut bytes = disk.noting(rows.changes.bytes())?.to_vec();
        seal(&mut bytes, 0);
        capture.shelved.push(disk.put(&bytes)?);
        Some(())
    }
}

/// The next records from the cut `since` on, which need not be decoded. At the end, it drops the cursor.
fn read_stored<K: Key>(
    cursor: &mut Option<Cursor<K>>,
    (since, cutoff): (u64, u64),
    most_rows: usize,
) -> EncodedChanges {
    let mut piece = EncodedChanges::default();
    for _ in 0..4 * most_rows {
        let Some((_, record)) = cursor.as_mut().and_then(Cursor::next) else {
            *cursor = None;
            break;
        };
        let value = record.live(cutoff);
        // A base has nothing to delete.
        if record.cut >= since && (since > 0 || value.is_some()) {
            piece.add(record.key, value);
        }
        if piece.bytes() >= PIECE_BYTES {
            break;
        }
    }
    piece
}
