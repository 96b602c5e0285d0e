//! The disk for state that is over its budget: a folder of the job's own, with a key-value store for each replica.

mod folder;
mod store;
mod tree;
mod trouble;

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use lsm_tree::{Cache, DescriptorTable};
use parking_lot::Mutex;

use self::folder::Claimed;
use self::store::LsmStore;
use self::tree::Commons;
use crate::base::config::Config;
use crate::base::error::{Result, explain_io, fail};
use crate::dataflow::state::{KeyValueStore, StateDisk};

pub(super) struct StateFolder {
    path: PathBuf,
    memory_bytes: u64,
    /// It lasts for as long as any key-value store does.
    claim: Mutex<Weak<Claimed>>,
    commons: Commons,
    in_cluster: bool,
}

impl StateFolder {
    /// Under a budget, it checks that the folder can be used, and clears what dead processes have left.
    pub(super) fn new(config: &Config) -> Result<Self> {
        let path = config.state_folder.clone().unwrap_or_else(std::env::temp_dir);
        let memory_bytes = config.state_memory.unwrap_or(64 << 20) as u64;
        let commons = Commons {
            cache: Arc::new(Cache::with_capacity_bytes((memory_bytes / 8).max(1 << 20))),
            files: Arc::new(DescriptorTable::new(128)),
            trouble: Arc::default(),
        };
        if config.state_memory.is_some() {
            match folder::clear_leftovers(&path).and_then(|()| Claimed::within(&path)) {
                Ok(_) => {}
                // That may pass, and the state may fit in memory meanwhile.
                Err(error) if trouble::is_lack_of_room(&error) => commons.trouble.note(&error),
                Err(error) => {
                    fail!(
                        Config,
                        "`state.folder` {} cannot be used: {}",
                        path.display(),
                        explain_io(&error)
                    )
                }
            }
            if config.store.is_none() {
                tracing::warn!(
                    "without `checkpoint.store`, checkpoints hold all state in memory, whatever `state.memory` says"
                );
            }
        }
        let in_cluster = config.clustered().is_some();
        Ok(Self { path, memory_bytes, claim: Mutex::default(), commons, in_cluster })
    }

    fn claim(&self) -> io::Result<Arc<Claimed>> {
        let mut known = self.claim.lock();
        let claim = match known.upgrade() {
            Some(claim) => claim,
            None => Arc::new(Claimed::within(&self.path)?),
        };
        *known = Arc::downgrade(&claim);
        Ok(claim)
    }
}

impl StateDisk for StateFolder {
    fn open(&self) -> io::Result<Box<dyn KeyValueStore>> {
        self.commons.trouble.outwait(|| {
            let claim = self.claim()?;
            let others = Arc::strong_count(&claim) as u64 - 1;
            let buffer_bytes = (self.memory_bytes / 16 / others.max(2)).clamp(1 << 20, 64 << 20);
            Ok(Box::new(LsmStore::new(claim, buffer_bytes, &self.commons)?) as _)
        })
    }

    fn trouble(&self) -> Option<String> {
        let error = self.commons.trouble.current(self.in_cluster)?;
        let outcome = match self.in_cluster {
            true => "so this node's work goes to others where it can",
            false => "so tasks with state there wait",
        };
        Some(format!("`state.folder` {} cannot be used, {outcome}: {error}", self.locate()))
    }

    fn locate(&self) -> String {
        self.path.display().to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::time::Timestamp;
    use crate::dataflow::state::{AnyTable, DiskStore, MemoryBudget, Queue, Table};

    #[test]
    fn timers_that_a_key_group_has_reached_stay_in_memory_over_the_budget() {
        let budget = Arc::new(MemoryBudget::default());
        budget.mount(Arc::new(StateFolder::new(&Config::new()).unwrap()));
        let mut timers = Table::<(Timestamp, (), ()), (), Queue<_>>::by_key("timers", |_| 0);
        timers.attach(Arc::new(DiskStore::new(budget, 1, true)));
        for time in 0..100 {
            timers.put(&(Timestamp::from_millis(time), (), ()), ());
        }
        timers.relieve();
        assert_eq!(timers.held().len(), 1);
        timers.reach(Timestamp::from_millis(49));
        timers.relieve();
        assert!(timers.held().iter().map(|timer| timer.0.as_millis()).eq(0..50));
    }
}
