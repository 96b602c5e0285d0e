//! A second way to find rows, derived from a table and kept in step with it.

use std::collections::BTreeSet;

use super::directory::Slot;
use super::table::Table;
use crate::base::data::{Data, Key};

/// It has the rows in memory. It also knows what it needs to of those on disk, and picks those that go there.
pub(crate) trait Index<K>: Default + Send + 'static {
    /// What it takes for each row, in bytes.
    const ROW_BYTES: usize = 0;
    /// Whether rows may leave memory, and whether the application can scan them. The code for either
    /// is compiled only for the tables that need it.
    const SPILLS: bool = false;
    const IS_SCANNED: bool = false;

    fn add(&mut self, key: &K, slot: Slot);

    fn remove(&mut self, key: &K);

    /// For keys that are looked for together: the hash of what they share.
    fn owner_of(_key: &K) -> Option<u64> {
        None
    }

    /// From now on there may be rows on disk.
    fn spill(&mut self) {}

    /// A row has come from the disk.
    fn admit(&mut self, key: &K, slot: Slot) {
        self.add(key, slot);
    }

    /// A row is now only on the disk.
    fn depart(&mut self, key: &K) {
        self.remove(key);
    }

    /// A row is written without a look at the disk: in memory if it `is_held`, and else straight to the disk.
    fn overwrite(&mut self, _key: &K, _is_held: bool) {}

    /// Loads what must be in memory after rows were deleted.
    fn settle<V: Data>(_table: &mut Table<K, V, Self>)
    where
        K: Key,
    {
    }

    /// About so many rows that may leave. By default those are the least used.
    fn victims<V: Data>(table: &mut Table<K, V, Self>, rows: usize) -> Vec<Slot>
    where
        K: Key,
    {
        table.least_used(rows)
    }
}

impl<K> Index<K> for () {
    fn add(&mut self, _: &K, _: Slot) {}
    fn remove(&mut self, _: &K) {}
}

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
