//! A folder that is one process's for as long as it lives.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use tempfile::TempDir;

use crate::base::folders::create_private;

const PREFIX: &str = "standfast-state-";
/// It shows that a folder is one of ours, and its lock that the owner lives.
const MARKER: &str = "standfast-owner";

/// It is deleted when it is dropped.
pub(super) struct Claimed {
    folder: TempDir,
    _lock: File,
}

impl Claimed {
    pub(super) fn within(parent: &Path) -> io::Result<Self> {
        create_private(parent)?;
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let folder = builder.prefix(PREFIX).tempdir_in(parent)?;
        // The marker is locked before it has its name, or another process could take it for a leftover.
        let draft = folder.path().join("draft");
        let lock = File::create(&draft)?;
        lock.lock()?;
        fs::rename(draft, folder.path().join(MARKER))?;
        Ok(Self { folder, _lock: lock })
    }

    pub(super) fn path(&self) -> &Path {
        self.folder.path()
    }
}

/// Deletes the folders in `parent` whose owners have died.
pub(super) fn clear_leftovers(parent: &Path) -> io::Result<()> {
    create_private(parent)?;
    for entry in fs::read_dir(parent)? {
        let entry = entry?;
        let is_named = entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes());
        let is_ours = is_named && entry.file_type().is_ok_and(|kind| kind.is_dir());
        let marker = is_ours.then(|| File::open(entry.path().join(MARKER)).ok()).flatten();
        if let Some(_held) = marker.filter(|marker| marker.try_lock().is_ok())
            && let Err(error) = fs::remove_dir_all(entry.path())
        {
            tracing::warn!(folder = %entry.path().display(), %error, "a dead process's state cannot be removed");
        }
    }
    Ok(())
}

/// Whether `folder` can be written, and is not itself in memory.
#[cfg(target_os = "linux")]
pub(super) fn is_on_disk(folder: &Path) -> bool {
    use rustix::fs::{Access, access, statfs};
    const TMPFS_AND_RAMFS: [u32; 2] = [0x0102_1994, 0x8584_58f6];
    access(folder, Access::WRITE_OK).is_ok()
        && statfs(folder).is_ok_and(|it| !TMPFS_AND_RAMFS.contains(&(it.f_type as u32)))
}

#[cfg(not(target_os = "linux"))]
pub(super) fn is_on_disk(folder: &Path) -> bool {
    folder.is_dir()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_folder_in_memory_is_not_on_a_disk() {
        assert!(Path::new("/dev/shm").is_dir() && !is_on_disk(Path::new("/dev/shm")));
        assert!(is_on_disk(Path::new("/var/tmp")));
    }
}
