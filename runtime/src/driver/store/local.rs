//! A folder of the real file system, as a store.

use std::fs::{self, File, TryLockError};
use std::future::ready;
use std::io::{self, ErrorKind::NotFound, Write};
use std::path::{Path, PathBuf};

use crate::base::error::{Error, ErrorKind, Result, explain_io, fail};
use crate::base::folders::{create_closed, create_private, options_within, sync_upwards};
use crate::engine::store::{BACKUP, Disk, Folder, StoreFuture, TEMPORARY, tolerate};

const FOLDERS: [&str; 7] =
    ["job", "checkpoints", "state", "savepoints", "journal", "seals", TEMPORARY];
/// The real file system below `root`.
#[derive(Debug)]
pub(crate) struct LocalDisk {
    root: PathBuf,
}

/// Owns a folder.
#[derive(Debug)]
pub(crate) struct StoreLock(pub(super) File);

impl Drop for StoreLock {
    /// Closing would not do: a process that the application is just starting has a copy of the file.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// The room on the disk that has `folder`, if it can tell.
pub(super) fn free_bytes(folder: &Path) -> Option<u64> {
    #[cfg(target_os = "linux")]
    return rustix::fs::statvfs(folder)
        .ok()
        .filter(|it| it.f_blocks > 0)
        .map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize));
    #[cfg(not(target_os = "linux"))]
    folder.exists().then_some(u64::MAX)
}

/// A copy that was made by way of git or a bucket has lost its empty folders, and is known by its job record.
fn is_store(root: &Path) -> bool {
    let is_record = |name: &[u8]| name.len() == 12 && name.iter().all(u8::is_ascii_digit);
    fs::read_dir(root.join("job")).is_ok_and(|files| {
        root.join("seals").is_dir()
            || root.join(BACKUP).is_file()
            || files.flatten().any(|it| is_record(it.file_name().as_encoded_bytes()))
    })
}

impl Folder<LocalDisk> {
    /// A folder that may have an owner, and is left as it is.
    pub(crate) fn open_to_read(root: &Path) -> Result<Self> {
        if !is_store(root) {
            fail!(Request, "{} is not a store", root.display());
        }
        Ok(Self::new(LocalDisk { root: root.to_owned() }, 0))
    }

    /// Creates the folder if need be, and owns it while the returned lock is open. The operating
    /// system lets go of that when the process dies. The nodes of a cluster own it as `shared`.
    pub(crate) fn open(root: &Path, shared: bool) -> Result<(Self, StoreLock)> {
        let cannot = |error| {
            let context = format!("cannot use {} as a store", root.display());
            Error::new(ErrorKind::Store, explain_io(&error)).within(context)
        };
        // Clean-up deletes files in here, so they must all be ours.
        let is_used =
            |name: &&&str| fs::read_dir(root.join(name)).is_ok_and(|mut it| it.next().is_some());
        if let Some(name) = FOLDERS.iter().find(is_used).filter(|_| !is_store(root)) {
            let root = root.display();
            fail!(
                Incompatible,
                "{root} is not a store, and has files in `{name}`; give the store a folder of its own"
            );
        }
        create_private(root).map_err(cannot)?;
        for folder in FOLDERS.map(|name| root.join(name)) {
            create_closed(&folder, root).map_err(cannot)?;
        }
        let is_new = !is_used(&&"job");
        // On NFS a shared lock needs a file that is open for reading, and any other one for writing.
        let lock = options_within(&root.join(TEMPORARY))
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(root.join("lock"));
        let lock = lock.map_err(cannot)?;
        match if shared { lock.try_lock_shared() } else { lock.try_lock() } {
            Ok(()) => {}
            Err(TryLockError::Error(error)) => return Err(cannot(error)),
            Err(TryLockError::WouldBlock) => {
                fail!(Incompatible, "the store {} is in use by another job", root.display())
            }
        }
        let lock = StoreLock(lock);
        let tidy = || {
            for leftover in fs::read_dir(root.join(TEMPORARY))? {
                let path = leftover?.path();
                let age = || path.metadata().ok()?.modified().ok()?.elapsed().ok();
                // Another node may be writing a young one.
                if !shared || age().is_some_and(|age| age.as_secs() > 3600) {
                    tolerate(fs::remove_file(&path), NotFound)?;
                }
            }
            if is_new {
                sync_upwards(root)?;
            }
            root.canonicalize()
        };
        let root = tidy().map_err(cannot)?;
        Ok((Self::new(LocalDisk { root }, fastrand::u64(..)), lock))
    }
}

impl Disk for LocalDisk {
    fn read<'a>(&'a self, path: &'a str) -> StoreFuture<'a, Vec<u8>> {
        Box::pin(ready(fs::read(self.root.join(path))))
    }

    fn write<'a>(&'a self, path: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, ()> {
        // Over NFS a failed write shows only in a sync of the handle that wrote.
        let write = || {
            let mut options = options_within(&self.root.join(TEMPORARY));
            let mut file = options.write(true).create_new(true).open(self.root.join(path))?;
            file.write_all(&bytes)?;
            file.sync_all()
        };
        Box::pin(ready(write()))
    }

    fn sync<'a>(&'a self, path: &'a str) -> StoreFuture<'a, ()> {
        Box::pin(ready(File::open(self.root.join(path)).and_then(|file| file.sync_all())))
    }

    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> StoreFuture<'a, ()> {
        Box::pin(ready(fs::rename(self.root.join(from), self.root.join(to))))
    }

    fn link<'a>(&'a self, from: &'a str, to: &'a str) -> StoreFuture<'a, ()> {
        Box::pin(ready(fs::hard_link(self.root.join(from), self.root.join(to))))
    }

    fn remove<'a>(&'a self, path: &'a str) -> StoreFuture<'a, ()> {
        Box::pin(ready(fs::remove_file(self.root.join(path))))
    }

    fn names<'a>(&'a self, folder: &'a str) -> StoreFuture<'a, Vec<String>> {
        let name =
            |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into());
        Box::pin(ready(
            fs::read_dir(self.root.join(folder)).and_then(|all| all.map(name).collect()),
        ))
    }

    fn free_bytes(&self) -> Option<u64> {
        free_bytes(&self.root)
    }

    fn locate(&self, path: &str) -> String {
        self.root.join(path).display().to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_free_once_it_is_let_go_though_a_child_has_a_copy_of_the_lock() {
        let root = tempfile::tempdir().unwrap();
        let (_, lock) = Folder::open(root.path(), false).unwrap();
        let _inherited = lock.0.try_clone().unwrap();
        assert!(Folder::open(root.path(), false).is_err());
        drop(lock);
        assert!(Folder::open(root.path(), false).is_ok());
    }
}
