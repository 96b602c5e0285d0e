//! Open files. A job may read or write more files than the process may have open.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::connector::file::family::inode;

/// How many files all sources and sinks of this process keep open.
static KEPT: AtomicU64 = AtomicU64::new(0);

/// A quarter of the limit, as the store and the application need some too.
fn most_kept() -> u64 {
    #[cfg(unix)]
    return rlimit::Resource::NOFILE.get_soft().map_or(u64::MAX, |limit| limit / 4);
    #[cfg(not(unix))]
    u64::MAX
}

/// A file that counts against that limit.
#[derive(Debug)]
pub(super) struct KeptFile(pub(super) File);

impl KeptFile {
    /// Gives `file` back if too many are kept.
    pub(super) fn new(file: File) -> Result<Self, File> {
        let most = most_kept();
        match KEPT.fetch_update(Relaxed, Relaxed, |kept| (kept < most).then_some(kept + 1)) {
            Ok(_) => Ok(Self(file)),
            Err(_) => Err(file),
        }
    }
}

impl Drop for KeptFile {
    fn drop(&mut self) {
        KEPT.fetch_sub(1, Relaxed);
    }
}

/// A file that is kept open, or if too many are, one that is opened for each read.
pub(super) struct FileHandle {
    kept: Option<KeptFile>,
    path: PathBuf,
    inode: u64,
    offset: u64,
}

impl FileHandle {
    pub(super) fn new(file: File, path: &Path) -> io::Result<Self> {
        let inode = inode(&file.metadata()?);
        Ok(Self { kept: KeptFile::new(file).ok(), path: path.to_owned(), inode, offset: 0 })
    }

    fn with<R>(&self, work: impl FnOnce(&File) -> io::Result<R>) -> io::Result<R> {
        if let Some(KeptFile(file)) = &self.kept {
            return work(file);
        }
        let mut file = File::open(&self.path)?;
        if inode(&file.metadata()?) != self.inode {
            return Err(io::Error::other("it was replaced while it was being read"));
        }
        file.seek(SeekFrom::Start(self.offset))?;
        work(&file)
    }
}

impl Read for FileHandle {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.with(|mut file| file.read(buffer)).inspect(|&read| self.offset += read as u64)
    }
}

impl Seek for FileHandle {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.with(|mut file| file.seek(to)).inspect(|&offset| self.offset = offset)
    }
}
