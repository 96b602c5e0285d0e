//! Where a task stands in its log.

use serde::{Deserialize, Serialize};
use standfast_replication::{CheckpointId, EntryIndex, Position};

/// Where a task cut for a checkpoint.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct CutMark {
    pub(crate) id: CheckpointId,
    pub(crate) entry: EntryIndex,
    pub(crate) inputs: Vec<Position>,
}

#[derive(Default)]
pub(crate) struct EntryCursor {
    last: EntryIndex,
    cut: CutMark,
    /// Whether anything has happened since the last entry.
    changed: bool,
    /// Whether all that has happened is that a read has asked for an entry.
    is_only_demanded: bool,
    /// How far the next entry has been replayed: decisions, and units within one.
    replayed: Option<(usize, u64)>,
}

impl EntryCursor {
    /// The last entry that was sealed or applied.
    pub(crate) fn last(&self) -> EntryIndex {
        self.last
    }

    /// The entry that holds, or will hold, the latest change.
    pub(crate) fn last_change(&self) -> EntryIndex {
        if self.changed { self.last.next() } else { self.last }
    }

    pub(crate) fn has_changed(&self) -> bool {
        self.changed
    }

    /// The task's last cut.
    pub(crate) fn cut(&self) -> &CutMark {
        &self.cut
    }

    pub(crate) fn set_cut(&mut self, cut: CutMark) {
        self.cut = cut;
    }

    pub(super) fn set_changed(&mut self, changed: bool) {
        (self.changed, self.is_only_demanded) = (changed, false);
    }

    pub(super) fn demand(&mut self) {
        self.is_only_demanded |= !std::mem::replace(&mut self.changed, true);
    }

    pub(super) fn is_only_demanded(&self) -> bool {
        self.is_only_demanded
    }

    pub(super) fn move_to(&mut self, entry: EntryIndex) {
        self.last = entry;
    }

    pub(super) fn replayed(&mut self) -> &mut Option<(usize, u64)> {
        &mut self.replayed
    }
}
