//! The stores that do real I/O.

#[cfg(feature = "cli")]
mod archive;
mod bookmarks;
mod latest;
mod local;
mod log;
#[cfg(feature = "s3")]
mod s3;

use std::sync::Arc;

#[cfg(feature = "cli")]
pub use self::archive::{Archive, Listed};
pub(super) use self::bookmarks::StoredBookmarks;
pub(crate) use self::latest::LatestRows;
pub(crate) use self::local::StoreLock;
use self::log::LogFolder;
use crate::base::config::Config;
use crate::base::error::{Error, ErrorKind, explain_io};
use crate::base::error::{Result, fail};
use crate::dataflow::graph::Plan;
use crate::engine::store::{Folder, Memory, NodeLog, Store, with_log};

/// The store that the settings name, and the lock by which this job owns it.
pub(crate) fn open(config: &Config) -> Result<(Arc<dyn Store>, Option<StoreLock>)> {
    let Some(path) = &config.store else {
        return Ok((Arc::new(Memory::default()), None));
    };
    if let Some(remote) = remote(path)? {
        return Ok((remote, None));
    }
    let (folder, lock) = Folder::open(path, config.clustered().is_some())?;
    Ok((Arc::new(folder), Some(lock)))
}

/// The store at `location`, which may have an owner, and is left as it is.
pub(crate) fn open_to_read(location: &std::path::Path) -> Result<Arc<dyn Store>> {
    remote(location)?.map_or_else(|| Ok(Arc::new(Folder::open_to_read(location)?) as _), Ok)
}

/// The store at `location`, and if it is a folder the lock that keeps every job out.
pub(crate) fn open_alone(
    location: &std::path::Path,
) -> Result<(Arc<dyn Store>, Option<StoreLock>)> {
    open(&Config::new().store(location))
}

/// The store at `location`, if that is a URL.
fn remote(location: &std::path::Path) -> Result<Option<Arc<dyn Store>>> {
    match location.to_str().and_then(|location| location.split_once("://")) {
        None => Ok(None),
        #[cfg(feature = "s3")]
        Some(("s3", rest)) => Ok(Some(Arc::new(s3::Bucket::open(rest)?))),
        #[cfg(not(feature = "s3"))]
        Some(("s3", _)) => fail!(Config, "a store at an s3:// URL needs the cargo feature `s3`"),
        Some((scheme, _)) => {
            fail!(Config, "`checkpoint.store` must be a folder or an s3:// URL, not `{scheme}://`")
        }
    }
}

/// The store of a job that is to run, with the log of this process if it has one, and their locks.
pub(crate) fn open_to_run(plan: &Plan) -> Result<(Arc<dyn Store>, Vec<StoreLock>)> {
    let (config, budget) = (&plan.config, &plan.graph.budget);
    let (store, lock) = match budget.disk().zip(budget.shares(config)) {
        Some((disk, shares)) if config.store.is_none() => {
            (Arc::new(Memory::overflowing_to(disk.clone(), shares.checkpoints)) as _, None)
        }
        _ => open(config)?,
    };
    let mut locks = Vec::from_iter(lock);
    let folder = match (&config.journal_folder, &config.store) {
        (Some(path), _) => {
            let (folder, lock) = LogFolder::claim(path)?;
            locks.push(StoreLock(lock));
            folder
        }
        // Only a store in a folder has a lock.
        (None, Some(path)) if !locks.is_empty() && config.clustered().is_none() => {
            let cannot =
                |error| Error::new(ErrorKind::Store, explain_io(&error)).within(path.display());
            LogFolder::in_store(path).map_err(cannot)?
        }
        _ => return Ok((store, locks)),
    };
    let log = futures::executor::block_on(NodeLog::open(folder, fastrand::u64(..)))?;
    Ok((with_log(store, Arc::new(log)), locks))
}
