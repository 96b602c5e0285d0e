//! The disk for state that is over its budget. It is slow or fails when the store's disk does.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use standfast::internal::{KeyValueStore, Record, StateDisk};

use crate::conditions::SharedConditions;

#[derive(Clone)]
pub(super) struct SimStateDisk {
    conditions: SharedConditions,
    /// The calls that were slow, and have not been waited for.
    slow_calls: Arc<AtomicU32>,
}

impl SimStateDisk {
    pub(super) fn new(conditions: SharedConditions) -> Self {
        Self { conditions, slow_calls: Arc::default() }
    }

    /// How long the calls since the last time took. They block, so their replica waits afterwards.
    pub(super) fn take_delay(&self) -> Duration {
        Duration::from_micros(500) * self.slow_calls.swap(0, Relaxed).min(40)
    }

    fn call(&self) -> io::Result<()> {
        let mut now = self.conditions.now();
        self.slow_calls.fetch_add(now.slow_disk.min(1), Relaxed);
        match now.full_disk > 0 && now.random.u8(..24) == 0 {
            true => Err(io::Error::other("an injected error")),
            false => Ok(()),
        }
    }
}

impl StateDisk for SimStateDisk {
    fn open(&self) -> io::Result<Box<dyn KeyValueStore>> {
        self.call()?;
        Ok(Box::new(SimVolume {
            disk: self.clone(),
            records: Mutex::default(),
            blocks: Mutex::default(),
        }))
    }

    fn locate(&self) -> String {
        "(simulated)".to_owned()
    }
}

struct SimVolume {
    disk: SimStateDisk,
    records: Mutex<BTreeMap<Vec<u8>, Vec<u8>>>,
    blocks: Mutex<BTreeMap<u64, Vec<u8>>>,
}

impl KeyValueStore for SimVolume {
    fn get(&self, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
        self.disk.call().map(|()| self.records.lock().get(name).cloned())
    }

    fn write(&self, changes: Vec<(Vec<u8>, Option<Vec<u8>>)>) -> io::Result<()> {
        assert!(changes.is_sorted_by(|a, b| a.0 < b.0), "a name comes twice in one write");
        self.disk.call()?;
        let mut records = self.records.lock();
        for (name, value) in changes {
            match value {
                Some(value) => records.insert(name, value),
                None => records.remove(&name),
            };
        }
        Ok(())
    }

    fn scan(&self, from: &[u8], most: usize, _: usize) -> io::Result<Vec<Record>> {
        self.disk.call()?;
        let records = self.records.lock();
        Ok(records
            .range(from.to_vec()..)
            .take(most.min(3))
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect())
    }

    fn put_block(&self, number: u64, bytes: &[u8]) -> io::Result<()> {
        self.disk.call().map(|()| drop(self.blocks.lock().insert(number, bytes.to_vec())))
    }

    fn get_block(&self, number: u64) -> io::Result<Vec<u8>> {
        self.disk.call().map(|()| self.blocks.lock()[&number].clone())
    }

    fn remove_block(&self, number: u64) -> io::Result<()> {
        self.disk.call().map(|()| drop(self.blocks.lock().remove(&number)))
    }

    fn size(&self) -> (u64, u64) {
        (self.records.lock().len() as u64, 0)
    }
}
