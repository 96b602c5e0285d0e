//! Sharing a table's runs with the tables that take over its key groups, so that no row has to move.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use standfast_replication::Bug;

use super::directory::Slot;
use super::rows::Scan;
use super::runs::Frozen;
use super::table::{CLEAN, Index, Table};
use crate::base::codec;
use crate::base::data::{Data, Key};

const PIECE_BYTES: usize = 1 << 20;

/// A table's runs at one moment, without their type.
pub(crate) type SharedRuns = Arc<dyn Any + Send + Sync>;

impl<K: Key, V: Data, X: Index<K>> Table<K, V, X> {
    /// Writes the next rows of `scan` to the disk, and keeps them in memory too. At its end it gives the runs. Those
    /// have each row as it was at some time since the last cut before the scan began.
    pub(super) fn flush_piece(&mut self, scan: &mut Scan) -> Option<SharedRuns> {
        let most = 16 * self.on_disk().filter(|_| self.undo.is_none())?.disk.sizes.rows;
        let (mut rows, mut bytes) = (Vec::new(), 0);
        for _ in 0..most {
            let Some(slot) = scan.next().map(|slot| Slot(slot as u32)) else { break };
            let row = &self.rows[slot.0 as usize];
            if self.may_leave(slot) && row.stamp != CLEAN && !Bug::ShareUnflushedRuns.is_planted() {
                bytes += codec::heap_bytes(&row.key) + codec::heap_bytes(&row.value);
                rows.push((&row.key, row.value.as_ref(), row.stamp >> 1));
            }
            if bytes >= PIECE_BYTES {
                break;
            }
        }
        rows.sort_unstable_by(|a, b| a.0.cmp(b.0));
        let cache = self.cache.as_mut()?;
        cache.write(&rows, self.birth_of, false);
        scan.is_done().then(|| Arc::new(cache.runs.freeze()) as _)
    }

    /// Takes as its own what `runs` have of the groups `ours`. They are those of a task with the groups
    /// `theirs`, of which it has no row yet. Returns whether it could.
    pub(super) fn take_runs(
        &mut self,
        runs: &SharedRuns,
        (theirs, ours): (&Range<usize>, &Range<usize>),
    ) -> bool {
        let (Some(cache), Some(runs)) = (&mut self.cache, runs.downcast_ref::<Frozen<K>>()) else {
            return false;
        };
        self.is_on_disk = true;
        self.index.spill();
        if let Some(first) = cache.runs.share(runs, (theirs, ours)) {
            self.index.overwrite(&first, false);
        }
        X::settle(self);
        true
    }
}
