//! The memory and the disk that all tables of a process share.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock};

use parking_lot::Mutex;

use crate::base::allowance::Allowance;
use crate::base::config::Config;

/// Where rows go that do not fit in memory. Nothing there has to outlive the process.
pub trait StateDisk: Send + Sync {
    /// A new store, which is deleted when it is dropped.
    fn open(&self) -> io::Result<Box<dyn BlockStore>>;

    /// Where it is, for messages.
    fn locate(&self) -> String;

    /// Why it cannot be used now, if it cannot.
    fn trouble(&self) -> Option<String> {
        None
    }

    /// The budget of a job that sets none. Without it, all state of such a job stays in memory.
    fn default_budget(&self) -> Option<usize> {
        None
    }

    /// How much is handled at once.
    fn sizes(&self) -> Sizes {
        Sizes { page_bytes: 1 << 10, segment_bytes: 256 << 10, rows: 256 }
    }
}

/// The units of work on a [`StateDisk`]. The simulator's are tiny, so that a few rows meet every boundary.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// What a lookup reads.
    pub page_bytes: usize,
    /// What one write holds.
    pub segment_bytes: usize,
    /// How many timers, or items of one key, are loaded together.
    pub rows: usize,
}

/// One replica's share of the disk: blocks of bytes that never change. Calls wait for the disk.
pub trait BlockStore: Send + Sync {
    /// Adds a block, and returns its address.
    fn put(&self, bytes: &[u8]) -> io::Result<u64>;

    /// Fills `buffer` from a block, beginning so far into it.
    fn read(&self, block: u64, offset: usize, buffer: &mut [u8]) -> io::Result<()>;

    /// Deletes a block of so many bytes.
    fn remove(&self, block: u64, bytes: usize);
}

/// How a budget is divided.
#[derive(Clone, Copy)]
pub(crate) struct Shares {
    pub(super) rows: usize,
    /// The filters and indexes of what is on disk.
    summaries: usize,
    /// Records and rows that wait to be freed.
    spent: usize,
    /// The checkpoints of a job without a store.
    pub(crate) checkpoints: usize,
}

/// What the tables hold together, in bytes.
#[derive(Default)]
struct Ledger {
    tables: u128,
    total: u128,
    squares: u128,
}

#[derive(Default)]
pub(super) struct Account {
    ledger: Mutex<Ledger>,
    pub(super) summaries: Arc<Allowance>,
}

/// The default budget is a share of what the process may have, so all its jobs have that one together.
static OF_PROCESS: LazyLock<Arc<Account>> = LazyLock::new(Arc::default);

/// A job's one disk, and its account of memory.
#[derive(Default)]
pub struct MemoryBudget {
    disk: OnceLock<Arc<dyn StateDisk>>,
    own: Arc<Account>,
    pub(crate) spent: Arc<Allowance>,
    has_spilled: AtomicBool,
}

impl MemoryBudget {
    /// Gives it its disk, unless it has one.
    pub fn mount(&self, disk: Arc<dyn StateDisk>) {
        self.disk.get_or_init(|| disk);
    }

    pub(crate) fn trouble(&self) -> Option<String> {
        self.disk()?.trouble()
    }

    pub(crate) fn disk(&self) -> Option<&Arc<dyn StateDisk>> {
        self.disk.get()
    }

    /// `None` means that there is no budget.
    pub(crate) fn shares(&self, config: &Config) -> Option<Shares> {
        let disk = self.disk()?;
        let part = config.state_memory.or_else(|| disk.default_budget())? / 16;
        Some(Shares { rows: 10 * part, summaries: 4 * part, spent: part, checkpoints: part })
    }

    /// Puts the limits of `config` in force.
    pub(super) fn open_account(&self, config: &Config) -> Option<(Arc<Account>, Shares)> {
        let shares = self.shares(config)?;
        let account = if config.state_memory.is_some() { &self.own } else { &*OF_PROCESS };
        account.summaries.set_limit(shares.summaries);
        self.spent.set_limit(shares.spent);
        Some((account.clone(), shares))
    }

    /// Whether any of the job's rows have gone to the disk.
    pub(crate) fn has_spilled(&self) -> bool {
        self.has_spilled.load(Relaxed)
    }

    pub(super) fn note_spill(&self) {
        self.has_spilled.store(true, Relaxed);
    }
}

impl Account {
    /// Notes that a table that had `before` bytes now has `now`, and says whether it should give some
    /// up. The largest tables do so first. They may be idle, so further over the limit all do that
    /// are not small.
    pub(super) fn enter(&self, before: usize, now: usize, limit: usize) -> bool {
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
