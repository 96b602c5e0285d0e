//! One task's way to the disk.
//!
//! Rows are read in the middle of users' code, which cannot be told of an error. So a call that
//! fails only notes a fault, and goes on as if it had found nothing. From then on the task's state is
//! wrong. Its replica looks for the fault before anything that it did leaves it.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use serde::{Deserialize, Serialize};

use super::budget::{Account, BlockStore, MemoryBudget, Sizes};
use crate::base::codec;
use crate::base::config::Config;
use crate::base::data::Data;
use crate::base::disk_wait::{Awaited, DiskWait};
use crate::base::error::{Error, ErrorKind, Result, explain_io};

pub(super) const CHECKSUM_BYTES: usize = size_of::<u32>();

/// A task's state under a budget.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Usage {
    pub(crate) memory_bytes: u64,
    pub(crate) disk_bytes: u64,
    /// Once a table has rows on disk: how often a key was looked for, and how often it was not in memory.
    pub(crate) lookups: u64,
    pub(crate) misses: u64,
}

pub(crate) struct DiskStore {
    budget: Arc<MemoryBudget>,
    pub(super) account: Arc<Account>,
    /// For the rows of all tables of the process.
    pub(super) limit_bytes: usize,
    pub(super) sizes: Sizes,
    pub(super) checks_values: bool,
    /// Opened when the first row has to go.
    store: OnceLock<Option<Box<dyn BlockStore>>>,
    fault: OnceLock<Error>,
    /// Those of later tasks that read its blocks. Its fault is theirs too.
    heirs: Mutex<Vec<Weak<Self>>>,
    is_heir: AtomicBool,
    bytes: AtomicU64,
}

/// Bytes on the disk, which are deleted when it is dropped.
pub(super) struct Block {
    pub(super) disk: Arc<DiskStore>,
    address: u64,
    pub(super) bytes: usize,
}

/// Ends the part of `bytes` that begins at `start` with its checksum.
pub(super) fn seal(bytes: &mut Vec<u8>, start: usize) {
    let checksum = crc32fast::hash(&bytes[start..]);
    bytes.extend(checksum.to_le_bytes());
}

impl DiskStore {
    /// There is none without a budget.
    pub(crate) fn new(budget: &Arc<MemoryBudget>, config: &Config) -> Option<Arc<Self>> {
        let (account, shares) = budget.open_account(config)?;
        Some(Arc::new(Self {
            budget: budget.clone(),
            account,
            limit_bytes: shares.rows,
            sizes: budget.disk()?.sizes(),
            checks_values: config.check_values,
            store: OnceLock::new(),
            fault: OnceLock::new(),
            heirs: Mutex::default(),
            is_heir: false.into(),
            bytes: AtomicU64::new(0),
        }))
    }

    /// What has made the state wrong. It is the disk's fault if it is of the kind `Store`.
    pub(crate) fn fault(&self) -> Option<&Error> {
        self.fault.get()
    }

    pub(crate) fn has_spilled(&self) -> bool {
        self.store.get().is_some() || self.is_heir.load(Relaxed)
    }

    pub(super) fn share_with(&self, heir: &Arc<Self>) {
        heir.is_heir.store(true, Relaxed);
        let (mut heirs, heir) = (self.heirs.lock(), Arc::downgrade(heir));
        if !heirs.iter().any(|it| it.ptr_eq(&heir)) {
            heirs.retain(|it| it.strong_count() > 0);
            heirs.push(heir);
        }
    }

    /// Notes a fault, unless it has one. Whoever meets it passes it on, so no heir goes on without knowing.
    #[cold]
    fn note_fault(&self, error: Error) {
        let fault = self.fault.get_or_init(|| error);
        let heirs = Vec::from_iter(self.heirs.lock().iter().filter_map(Weak::upgrade));
        heirs.iter().for_each(|heir| _ = heir.fault.get_or_init(|| fault.clone()));
    }

    /// What it has on the disk.
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// The value, unless there is an error, which becomes the fault.
    pub(super) fn noting<T>(&self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.note_fault(error.within("state that goes to disk"))).ok()
    }

    pub(super) fn decode<T: Data>(&self, bytes: &[u8]) -> Option<T> {
        self.noting(codec::decode_data(bytes))
    }

    /// Appends `value`. It must come back as it is, which is checked unless that `is_known`.
    pub(super) fn encode<T: Data>(&self, bytes: &mut Vec<u8>, value: &T, is_known: bool) {
        let start = bytes.len();
        self.noting(codec::encode_into(bytes, value));
        if self.checks_values && !is_known {
            self.noting(codec::check_round_trip(value, &bytes[start..]));
        }
    }

    fn fail(&self, error: io::Error) {
        let place = self.budget.disk().map(|disk| disk.locate()).unwrap_or_default();
        let message = format!("`state.folder` {place} has failed: {}", explain_io(&error));
        self.note_fault(Error::new(ErrorKind::Store, message));
    }

    fn call<T>(&self, call: impl FnOnce(&dyn BlockStore) -> io::Result<T>) -> Option<T> {
        if let Some(fault) = self.fault.get() {
            self.note_fault(fault.clone());
            return None;
        }
        let disk = self.budget.disk()?;
        DiskWait::during(Awaited::Disk, || {
            let store = self.store.get_or_init(|| {
                self.budget.note_spill();
                disk.open().map_err(|error| self.fail(error)).ok()
            });
            call(store.as_deref()?).map_err(|error| self.fail(error)).ok()
        })
    }

    pub(super) fn put(self: &Arc<Self>, bytes: &[u8]) -> Option<Block> {
        let address = self.call(|store| store.put(bytes))?;
        self.bytes.fetch_add(bytes.len() as u64, Relaxed);
        Some(Block { disk: self.clone(), address, bytes: bytes.len() })
    }

    /// What was [sealed](seal), if it is as it was written.
    pub(super) fn unseal<'a>(&self, sealed: &'a [u8]) -> Option<&'a [u8]> {
        match sealed.split_last_chunk() {
            Some((bytes, checksum)) if *checksum == crc32fast::hash(bytes).to_le_bytes() => {
                Some(bytes)
            }
            _ => {
                let message = "a file is not as it was written";
                self.fail(io::Error::new(io::ErrorKind::InvalidData, message));
                None
            }
        }
    }
}

impl Block {
    pub(super) fn read(&self, range: Range<usize>) -> Option<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        self.disk.call(|store| store.read(self.address, range.start, &mut bytes)).map(|()| bytes)
    }

    /// Reads one part that was [sealed](seal), without its checksum.
    pub(super) fn read_sealed(&self, range: Range<usize>) -> Option<Vec<u8>> {
        let mut bytes = self.read(range)?;
        bytes.truncate(self.disk.unseal(&bytes)?.len());
        Some(bytes)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.disk.bytes.fetch_sub(self.bytes as u64, Relaxed);
        if let Some(Some(store)) = self.disk.store.get() {
            DiskWait::during(Awaited::Disk, || store.remove(self.address, self.bytes));
        }
    }
}
