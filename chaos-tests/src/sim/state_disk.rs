//! The disk for state that is over its budget. It is slow or fails when the store's disk does.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use standfast::internal::{BlockStore, Sizes, StateDisk};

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
    fn open(&self) -> io::Result<Box<dyn BlockStore>> {
        self.call()?;
        Ok(Box::new(SimVolume { disk: self.clone(), blocks: Mutex::default() }))
    }

    fn sizes(&self) -> Sizes {
        Sizes { page_bytes: 32, segment_bytes: 128, rows: 2 }
    }

    fn locate(&self) -> String {
        "(simulated)".to_owned()
    }
}

struct SimVolume {
    disk: SimStateDisk,
    /// The last address that was given out, and the blocks.
    blocks: Mutex<(u64, BTreeMap<u64, Vec<u8>>)>,
}

impl BlockStore for SimVolume {
    fn put(&self, bytes: &[u8]) -> io::Result<u64> {
        self.disk.call()?;
        let (last, blocks) = &mut *self.blocks.lock();
        *last += 1;
        blocks.insert(*last, bytes.to_vec());
        Ok(*last)
    }

    fn read(&self, block: u64, offset: usize, buffer: &mut [u8]) -> io::Result<()> {
        self.disk.call()?;
        buffer.copy_from_slice(&self.blocks.lock().1[&block][offset..][..buffer.len()]);
        Ok(())
    }

    fn remove(&self, block: u64, _: usize) {
        self.blocks.lock().1.remove(&block);
    }
}
