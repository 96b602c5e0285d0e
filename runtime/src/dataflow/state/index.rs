//! The plain indexes, and lending the rows of a table that has none.

use std::collections::BTreeSet;

use super::directory::Slot;
use super::table::{BLANK, Index, Table};
use crate::base::data::{Data, Key};

/// No index, for a table of one row for each key of its operator.
#[derive(Default)]
pub(crate) struct ByKey;

impl<K> Index<K> for ByKey {
    const SPILLS: bool = true;
    const IS_SCANNED: bool = true;

    fn add(&mut self, _: &K, _: Slot) {}

    fn remove(&mut self, _: &K) {}
}

/// The keys in order.
pub(crate) type Sorted<K> = BTreeSet<K>;

impl<K: Key> Index<K> for Sorted<K> {
    fn add(&mut self, key: &K, _: Slot) {
        self.insert(key.clone());
    }

    fn remove(&mut self, key: &K) {
        Self::remove(self, key);
    }
}

/// Lending a value to user code, which may or may not write it. No index could follow that.
impl<K: Key, V: Data> Table<K, V, ByKey> {
    #[inline(always)]
    pub(crate) fn open(&mut self, key: &K, guess: Slot) -> Slot {
        let slot = self.confirm(key, guess);
        if self.is_on_disk {
            self.use_row(slot);
        }
        self.preserve(slot);
        slot
    }

    #[inline]
    pub(crate) fn lend(&mut self, slot: Slot) -> &mut Option<V> {
        &mut self.rows[slot.0 as usize].value
    }

    #[inline(always)]
    pub(crate) fn close(&mut self, slot: Slot, written: bool) {
        let row = &self.rows[slot.0 as usize];
        if row.stamp == BLANK && row.value.is_none() {
            // A slot that may yet be written back must stay its key's until then.
            if self.undo.is_none() {
                self.release(slot);
            }
        } else if written {
            self.note_write(slot);
        }
    }
}
