//! Where files are: on a disk, or in a bucket. Every call blocks.

#[cfg(feature = "s3")]
mod bucket;
mod disk;
mod handle;

use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

pub(super) use self::disk::Disk;
use self::handle::KeptFile;
use crate::base::failure::Failure;

pub(super) trait Bytes: Read + Seek + Send {}

impl<T: Read + Seek + Send> Bytes for T {}

/// A file's length, and when it was last written.
pub(super) type Stamp = (u64, SystemTime);

/// The end of a file that is being written.
#[derive(Debug, Default)]
pub(super) struct Tail {
    pub(super) written: u64,
    kept: Option<KeptFile>,
}

/// Files are named by their path within it.
pub(super) trait Folder: std::fmt::Debug + Send + Sync {
    /// Where `file` is, for people.
    fn locate(&self, file: &Path) -> PathBuf;

    /// The files at most so many levels down, with their stamps. Hidden folders are left out.
    fn list(&self, levels: usize) -> io::Result<Vec<(PathBuf, Stamp)>>;

    fn has_file(&self, file: &Path) -> io::Result<bool>;

    fn open(&self, file: &Path) -> io::Result<(Box<dyn Bytes>, Stamp)>;

    /// As [`Self::open`], for a reader that jumps about. Nothing is read ahead.
    #[cfg(feature = "parquet")]
    fn open_unbuffered(&self, file: &Path) -> io::Result<(Box<dyn Bytes>, Stamp)> {
        self.open(file)
    }

    /// Makes the folder, and durably a file in it, unless that is there.
    fn create_once(&self, file: &Path, bytes: &[u8]) -> io::Result<()>;

    /// Adds `bytes` to a file, and takes them if it does so now. The last
    /// are always taken, and with them the file's content is durable.
    fn append(
        &self,
        file: &Path,
        tail: &mut Tail,
        bytes: &mut Vec<u8>,
        is_last: bool,
    ) -> io::Result<()>;

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    fn remove(&self, file: &Path) -> io::Result<()>;

    /// Makes the names in a folder within this one durable.
    fn sync(&self, folder: &Path) -> io::Result<()>;
}

/// The folder at a path, or at an `s3://` URL.
pub(super) fn open(place: &Path) -> Result<Arc<dyn Folder>, Failure> {
    let refuse = |reason: &str| Err(Failure::fatal(reason).context(place.display()));
    match place.to_str().and_then(|place| place.split_once("://")) {
        None => Ok(Arc::new(Disk(place.to_owned()))),
        #[cfg(feature = "s3")]
        Some(("s3", location)) => Ok(Arc::new(bucket::Bucket::open(location)?)),
        #[cfg(not(feature = "s3"))]
        Some(("s3", _)) => refuse("an s3:// URL needs the cargo feature `s3`"),
        Some(_) => refuse("files must be at a path or at an s3:// URL"),
    }
}

/// Whether other tools too would pass over a file or folder of this name.
pub(super) fn is_hidden(name: &std::ffi::OsStr) -> bool {
    match name.as_encoded_bytes() {
        [b'_', rest @ ..] => !rest.contains(&b'='),
        name => name.starts_with(b"."),
    }
}
