//! The memory and the disk that all tables of a process share.

use std::io;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

/// A name in a [`KeyValueStore`], and what is kept under it.
pub type Record = (Vec<u8>, Vec<u8>);

/// Where rows go that do not fit in memory. Nothing there has to outlive the process.
pub trait StateDisk: Send + Sync {
    /// A new key-value store, which is deleted when it is dropped.
    fn open(&self) -> io::Result<Box<dyn KeyValueStore>>;

    /// Where it is, for messages.
    fn locate(&self) -> String;

    /// Why it cannot be used now, if it cannot.
    fn trouble(&self) -> Option<String> {
        None
    }
}

/// One replica's share of the disk: records in order of name, and blocks by number. Calls block.
pub trait KeyValueStore: Send + Sync {
    /// The record of this name.
    fn get(&self, name: &[u8]) -> io::Result<Option<Vec<u8>>>;

    /// Sets or deletes records. No name comes twice.
    fn write(&self, records: Vec<(Vec<u8>, Option<Vec<u8>>)>) -> io::Result<()>;

    /// The first records from the name `from` on, at most so many, and not far over so many bytes.
    fn scan(&self, from: &[u8], most: usize, most_bytes: usize) -> io::Result<Vec<Record>>;

    /// Adds a block.
    fn put_block(&self, number: u64, bytes: &[u8]) -> io::Result<()>;

    /// A block that was added.
    fn get_block(&self, number: u64) -> io::Result<Vec<u8>>;

    /// Deletes a block.
    fn remove_block(&self, number: u64) -> io::Result<()>;

    /// Roughly how many records it has, and how many bytes in all.
    fn size(&self) -> (u64, u64);
}

/// What the tables hold together, in bytes.
#[derive(Default)]
struct Ledger {
    tables: u128,
    total: u128,
    squares: u128,
}

/// A job's one disk, and its account of memory.
#[derive(Default)]
pub struct MemoryBudget {
    disk: OnceLock<Arc<dyn StateDisk>>,
    ledger: Mutex<Ledger>,
}

impl MemoryBudget {
    /// Gives it its disk, unless it has one.
    pub fn mount(&self, disk: Arc<dyn StateDisk>) {
        self.disk.get_or_init(|| disk);
    }

    pub(crate) fn trouble(&self) -> Option<String> {
        self.disk()?.trouble()
    }

    pub(super) fn disk(&self) -> Option<&dyn StateDisk> {
        self.disk.get().map(|disk| &**disk)
    }

    /// Notes that a table that had `before` bytes now has `now`, and says whether it should give some
    /// up. The largest tables do so first. They may be idle, so further over the limit all do that
    /// are not small.
    pub(super) fn account(&self, before: usize, now: usize, limit: usize) -> bool {
        let [before, now, limit] = [before, now, limit].map(|bytes| bytes as u128);
        let Ledger { tables, total, squares } = &mut *self.ledger.lock();
        *tables = *tables + u128::from(now > 0) - u128::from(before > 0);
        (*total, *squares) = (*total + now - before, *squares + now * now - before * before);
        let is_large = 4 * now * *total >= 3 * *squares;
        let is_small = 2 * now * *tables < *total;
        now > 0 && *total > limit && (is_large || (*total > limit + limit / 8 && !is_small))
    }
}

impl std::fmt::Debug for MemoryBudget {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MemoryBudget").finish_non_exhaustive()
    }
}
