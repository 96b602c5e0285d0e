//! The disk for state that is over its budget: one fjall database for the job, in a folder of its own.

mod folder;
mod volume;

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use self::volume::{Database, DiskVolume};
use crate::base::config::Config;
use crate::base::error::{Error, ErrorKind, Result, explain_io};
use crate::dataflow::state::{ScratchDisk, Volume};

pub(super) struct ScratchFolder {
    path: PathBuf,
    memory_bytes: u64,
    /// It lasts for as long as any volume does.
    database: Mutex<Weak<Database>>,
}

impl ScratchFolder {
    /// Under a budget, it checks that the folder can be used, and clears what dead processes have left.
    pub(super) fn new(config: &Config) -> Result<Self> {
        let path = config.state_folder.clone().unwrap_or_else(std::env::temp_dir);
        if config.state_memory.is_some() {
            folder::clear_leftovers(&path).and_then(|()| folder::Claimed::within(&path)).map_err(
                |error| {
                    let message = format!(
                        "`state.folder` {} cannot be used: {}",
                        path.display(),
                        explain_io(&error)
                    );
                    Error::new(ErrorKind::Config, message)
                },
            )?;
            if config.store.is_none() {
                tracing::warn!(
                    "without `checkpoint.store`, checkpoints hold all state in memory, whatever `state.memory` says"
                );
            }
        }
        let memory_bytes = config.state_memory.unwrap_or(64 << 20) as u64;
        Ok(Self { path, memory_bytes, database: Mutex::default() })
    }
}

impl ScratchDisk for ScratchFolder {
    fn open(&self) -> io::Result<Box<dyn Volume>> {
        let mut known = self.database.lock();
        // One that has failed takes no more writes.
        let database = match known.upgrade().filter(|database| database.check().is_ok()) {
            Some(database) => database,
            None => Arc::new(Database::open(&self.path, self.memory_bytes)?),
        };
        *known = Arc::downgrade(&database);
        Ok(Box::new(DiskVolume::new(database)?))
    }

    fn locate(&self) -> String {
        self.path.display().to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::time::Timestamp;
    use crate::dataflow::state::{AnyTable, Queue, Scratch, Shelf, Table};

    #[test]
    fn timers_that_a_key_group_has_reached_stay_in_memory_over_the_budget() {
        let scratch = Arc::new(Scratch::default());
        scratch.mount(Arc::new(ScratchFolder::new(&Config::new()).unwrap()));
        let mut timers = Table::<(Timestamp, (), ()), (), Queue<_>>::by_key("timers", |_| 0);
        timers.attach(Arc::new(Shelf::new(scratch, 1, true)));
        (0..100).for_each(|time| timers.put(&(Timestamp::from_millis(time), (), ()), ()));
        timers.relieve();
        assert_eq!(timers.held().len(), 1);
        timers.reach(Timestamp::from_millis(49));
        timers.relieve();
        assert!(timers.held().iter().map(|timer| timer.0.as_millis()).eq(0..50));
    }
}
