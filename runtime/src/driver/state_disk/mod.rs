//! The disk for state that is over its budget: a folder of the job's own, with a file for each replica.

mod file;
mod folder;
mod trouble;

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use self::file::BlockFile;
use self::folder::Claimed;
use self::trouble::Trouble;
use super::memory;
use crate::base::config::Config;
use crate::base::error::{Result, explain_io, fail};
use crate::dataflow::state::{BlockStore, StateDisk};

pub(super) struct StateFolder {
    path: PathBuf,
    /// There is none if no folder on a disk was found.
    default_budget: Option<usize>,
    /// It lasts for as long as any file does.
    claim: Mutex<Weak<Claimed>>,
    trouble: Arc<Trouble>,
    in_cluster: bool,
}

/// The first of the usual folders that is on a disk, and can be written.
fn default_folder(config: &Config) -> Option<PathBuf> {
    let own_store = config.store.clone().filter(|_| config.clustered().is_none());
    let usual = [std::env::temp_dir(), "/var/tmp".into()].into_iter();
    usual.chain(config.journal_folder.clone()).chain(own_store).find(|it| folder::is_on_disk(it))
}

impl StateFolder {
    /// It clears what dead processes have left. If the settings count on the folder, it checks that that can be used.
    pub(super) fn new(config: &Config) -> Result<Self> {
        let path = config.state_folder.clone().or_else(|| default_folder(config));
        if path.is_none() && config.state_memory.is_some() {
            fail!(
                Config,
                "`state.memory` needs `state.folder`, as no temporary folder is on a disk and can be written"
            );
        }
        let default_budget = path.is_some().then(memory::default_budget);
        let (path, trouble) = (path.unwrap_or_default(), Arc::<Trouble>::default());
        let is_asked_for = config.state_folder.is_some() || config.state_memory.is_some();
        if is_asked_for {
            match folder::clear_leftovers(&path).and_then(|()| Claimed::within(&path)) {
                Ok(_) => {}
                // That may pass, and the state may fit in memory meanwhile.
                Err(error) if trouble::is_lack_of_room(&error) => trouble.note(&error),
                Err(error) => {
                    fail!(
                        Config,
                        "`state.folder` {} cannot be used: {}",
                        path.display(),
                        explain_io(&error)
                    )
                }
            }
        } else if default_budget.is_some()
            && let Err(error) = folder::clear_leftovers(&path)
        {
            tracing::debug!(folder = %path.display(), %error, "the folder for state cannot be listed");
        }
        let in_cluster = config.clustered().is_some();
        Ok(Self { path, default_budget, claim: Mutex::default(), trouble, in_cluster })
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
    fn open(&self) -> io::Result<Box<dyn BlockStore>> {
        self.trouble
            .outwait(|| Ok(Box::new(BlockFile::new(self.claim()?, self.trouble.clone())?) as _))
    }

    fn trouble(&self) -> Option<String> {
        let error = self.trouble.current(self.in_cluster)?;
        let outcome = match self.in_cluster {
            true => "so this node's work goes to others where it can",
            false => "so tasks with state there wait",
        };
        Some(format!("`state.folder` {} cannot be used, {outcome}: {error}", self.locate()))
    }

    fn locate(&self) -> String {
        self.path.display().to_string()
    }

    fn default_budget(&self) -> Option<usize> {
        self.default_budget
    }
}
