//! One task's way to the disk.
//!
//! Rows are read in the middle of users' code, which cannot be told of an error. So a call that
//! fails only notes a fault, and goes on as if it had found nothing. From then on the task's state is
//! wrong. Its replica looks for the fault before anything that it did leaves it.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::budget::{KeyValueStore, MemoryBudget, Record};
use crate::base::codec;
use crate::base::data::Data;
use crate::base::disk_wait::{Awaited, DiskWait};
use crate::base::error::{Error, ErrorKind, Result, explain_io};

/// A longer key is named by its hash, as stores have a limit.
const LONGEST_KEY_BYTES: usize = 512;
/// No MessagePack value begins with this byte.
const HASHED: u8 = 0xc1;
const TABLE_BYTES: usize = size_of::<u16>();

/// A task's state under a budget.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Usage {
    pub(crate) memory_bytes: u64,
    pub(crate) disk_bytes: u64,
    /// How often a key was looked for, and how often that had to ask the disk.
    pub(crate) lookups: u64,
    pub(crate) misses: u64,
}

pub(crate) struct DiskStore {
    pub(super) budget: Arc<MemoryBudget>,
    /// For the rows of all tables of the process.
    pub(super) limit_bytes: usize,
    pub(super) checks_values: bool,
    /// Opened when the first row has to go.
    store: OnceLock<Option<Box<dyn KeyValueStore>>>,
    fault: Arc<OnceLock<Error>>,
    tables: AtomicU64,
    blocks: AtomicU64,
}

impl DiskStore {
    pub(crate) fn new(budget: Arc<MemoryBudget>, limit_bytes: usize, checks_values: bool) -> Self {
        let (store, fault, tables, blocks) = Default::default();
        Self { budget, limit_bytes, checks_values, store, fault, tables, blocks }
    }

    /// One with a key-value store of its own, whose faults are this one's too.
    pub(crate) fn sibling(&self) -> Self {
        Self {
            fault: self.fault.clone(),
            ..Self::new(self.budget.clone(), self.limit_bytes, self.checks_values)
        }
    }

    /// What has made the state wrong. It is the disk's fault if it is of the kind `Store`.
    pub(crate) fn fault(&self) -> Option<&Error> {
        self.fault.get()
    }

    pub(crate) fn has_spilled(&self) -> bool {
        self.store.get().is_some()
    }

    /// Roughly how many records are on disk, and how many bytes.
    pub(crate) fn size(&self) -> (u64, u64) {
        self.store.get().and_then(Option::as_ref).map_or((0, 0), |store| store.size())
    }

    /// The value, unless there is an error, which becomes the fault.
    pub(super) fn noting<T>(&self, outcome: Result<T>) -> Option<T> {
        outcome
            .map_err(|error| self.fault.get_or_init(|| error.within("state that goes to disk")))
            .ok()
    }

    fn call<T>(&self, call: impl FnOnce(&dyn KeyValueStore) -> io::Result<T>) -> Option<T> {
        let disk = self.budget.disk().filter(|_| self.fault.get().is_none())?;
        let note = |error: io::Error| {
            let message =
                format!("`state.folder` {} has failed: {}", disk.locate(), explain_io(&error));
            self.fault.get_or_init(|| Error::new(ErrorKind::Store, message));
        };
        DiskWait::during(Awaited::Disk, || {
            let store = self.store.get_or_init(|| disk.open().map_err(note).ok());
            call(store.as_deref()?).map_err(note).ok()
        })
    }

    /// A number for one more table.
    pub(super) fn enrol(&self) -> u16 {
        self.tables.fetch_add(1, Relaxed) as u16
    }

    /// The name of the record for `key`, and the start of its value, which has the key if the name
    /// does not.
    fn name(&self, table: u16, key: &impl Serialize) -> Option<Record> {
        let mut name = Vec::with_capacity(32);
        name.extend(table.to_be_bytes());
        self.noting(codec::encode_into(&mut name, key))?;
        if name.len() <= LONGEST_KEY_BYTES {
            return Some((name, Vec::new()));
        }
        let key = name.split_off(TABLE_BYTES);
        name.extend([HASHED].into_iter().chain(Sha256::digest(&key)));
        Some((name, [&(key.len() as u32).to_be_bytes()[..], &key].concat()))
    }

    pub(super) fn get<V: Data>(&self, table: u16, key: &impl Serialize) -> Option<V> {
        let (name, start) = self.name(table, key)?;
        let value = self.call(|store| store.get(&name))??;
        self.noting(codec::decode_data(value.get(start.len()..).unwrap_or_default()))
    }

    /// What [`Self::write`] takes, to set the record of `key` or delete it.
    pub(super) fn change(
        &self,
        table: u16,
        key: &impl Serialize,
        value: Option<&impl Serialize>,
    ) -> Option<(Vec<u8>, Option<Vec<u8>>)> {
        let (name, mut bytes) = self.name(table, key)?;
        let Some(value) = value else { return Some((name, None)) };
        self.noting(codec::encode_into(&mut bytes, value))?;
        Some((name, Some(bytes)))
    }

    pub(super) fn write(&self, mut changes: Vec<(Vec<u8>, Option<Vec<u8>>)>) {
        changes.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        self.call(|store| store.write(changes));
    }

    /// The next records of `table`, from `from` on, which starts empty and moves on. There are none
    /// only at the end.
    pub(super) fn scan<K: Data, V: Data>(
        &self,
        table: u16,
        from: &mut Vec<u8>,
        most: usize,
    ) -> Vec<(K, V)> {
        let prefix = table.to_be_bytes();
        let mut records =
            self.call(|it| it.scan((&from[..]).max(&prefix), most, 256 << 10)).unwrap_or_default();
        records.retain(|(name, _)| name.starts_with(&prefix));
        if let Some((last, _)) = records.last() {
            *from = [last, &[0][..]].concat();
        }
        let decode = |(name, value): &Record| {
            let length =
                value.first_chunk().map_or(0, |length| u32::from_be_bytes(*length) as usize);
            let (key, value) = match &name[TABLE_BYTES..] {
                [HASHED, ..] => {
                    value.get(4..).and_then(|it| it.split_at_checked(length)).unwrap_or_default()
                }
                key => (key, &value[..]),
            };
            Ok((codec::decode_data(key)?, codec::decode_data(value)?))
        };
        self.noting(records.iter().map(decode).collect()).unwrap_or_default()
    }

    /// Returns its number. Later blocks have greater ones.
    pub(super) fn put_block(&self, bytes: &[u8]) -> u64 {
        let number = self.blocks.fetch_add(1, Relaxed);
        self.call(|store| store.put_block(number, bytes));
        number
    }

    pub(super) fn next_block(&self) -> u64 {
        self.blocks.load(Relaxed)
    }

    pub(super) fn get_block(&self, number: u64) -> Option<Vec<u8>> {
        self.call(|store| store.get_block(number))
    }

    pub(super) fn remove_block(&self, number: u64) {
        self.call(|store| store.remove_block(number));
    }
}
