//! A folder of the real file system, for a node's log.

use std::fs::{self, File, TryLockError};
use std::future::ready;
use std::io::{self, ErrorKind::NotFound, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::local::free_bytes;
use crate::base::error::{Error, ErrorKind, Result, explain_io, fail};
use crate::base::folders::{create_closed, create_private, options_within, sync_upwards};
use crate::engine::store::{LogDisk, StoreFuture, tolerate};

const SEGMENT_BYTES: usize = 1 << 20;

pub(super) struct LogFolder {
    path: PathBuf,
    /// The segment that was last written.
    open: Mutex<Option<(String, File)>>,
}

impl LogFolder {
    /// The log inside a store, whose lock covers it. The folder is made when it is first written.
    pub(super) fn in_store(store: &Path) -> io::Result<Self> {
        Ok(Self { path: store.canonicalize()?.join("log"), open: Mutex::default() })
    }

    /// The log in `journal.folder`, and the lock on that.
    pub(super) fn claim(path: &Path) -> Result<(Self, File)> {
        let cannot = |error| {
            let context = format!("`journal.folder` {} cannot be used", path.display());
            Error::new(ErrorKind::Store, explain_io(&error)).within(context)
        };
        create_private(path).and_then(|()| sync_upwards(path)).map_err(cannot)?;
        let mut options = options_within(path);
        let lock = options.write(true).create(true).truncate(false).open(path.join("journal.lock"));
        let lock = lock.map_err(cannot)?;
        match lock.try_lock() {
            Ok(()) => Ok((
                Self { path: path.canonicalize().map_err(cannot)?, open: Mutex::default() },
                lock,
            )),
            Err(TryLockError::Error(error)) => Err(cannot(error)),
            Err(TryLockError::WouldBlock) => {
                fail!(
                    Config,
                    "`journal.folder` {} is in use by another process; each node needs its own",
                    path.display()
                )
            }
        }
    }

    fn sync_names(&self) -> io::Result<()> {
        File::open(&self.path)?.sync_all()
    }

    /// Real zeros are written, so that later syncs have no blocks to allocate. A larger segment than usual is
    /// for one write, so its room is only reserved, if the file system can do that.
    fn create_zeroed(&self, name: &str, bytes: usize) -> io::Result<()> {
        if let Some(store) = self.path.parent().filter(|_| !self.path.exists()) {
            create_closed(&self.path, store).and_then(|()| sync_upwards(&self.path))?;
        }
        let path = self.path.join(name);
        let mut file = options_within(&self.path).write(true).create_new(true).open(&path)?;
        let is_reserved = bytes > SEGMENT_BYTES && reserve(&file, bytes);
        let zeros = vec![0; if is_reserved { 0 } else { bytes }];
        let filled = file.write_all(&zeros).and_then(|()| file.sync_all());
        filled.and_then(|()| self.sync_names()).inspect_err(|_| _ = fs::remove_file(&path))
    }

    fn write_synced(&self, name: &str, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let mut open = self.open.lock();
        let file = match &mut *open {
            Some((known, file)) if known == name => file,
            other => {
                &mut other
                    .insert((
                        name.to_owned(),
                        File::options().write(true).open(self.path.join(name))?,
                    ))
                    .1
            }
        };
        file.seek(SeekFrom::Start(offset as u64))?;
        file.write_all(bytes)?;
        file.sync_data()?;
        // A file that was deleted takes writes without a word.
        #[cfg(unix)]
        if std::os::unix::fs::MetadataExt::nlink(&file.metadata()?) == 0 {
            return Err(NotFound.into());
        }
        Ok(())
    }
}

#[cfg(target_os = "linux")]
fn reserve(file: &File, bytes: usize) -> bool {
    rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, bytes as u64).is_ok()
}

#[cfg(not(target_os = "linux"))]
fn reserve(_: &File, _: usize) -> bool {
    false
}

impl LogDisk for LogFolder {
    fn names(&self) -> StoreFuture<'_, Vec<String>> {
        let name =
            |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into());
        let names = fs::read_dir(&self.path).and_then(|all| all.map(name).collect());
        Box::pin(ready(tolerate(names, NotFound).map(Option::unwrap_or_default)))
    }

    fn read<'a>(&'a self, name: &'a str) -> StoreFuture<'a, Vec<u8>> {
        Box::pin(ready(fs::read(self.path.join(name))))
    }

    fn create<'a>(&'a self, name: &'a str, bytes: usize) -> StoreFuture<'a, ()> {
        Box::pin(ready(self.create_zeroed(name, bytes)))
    }

    fn write<'a>(&'a self, name: &'a str, offset: usize, bytes: Vec<u8>) -> StoreFuture<'a, ()> {
        Box::pin(ready(self.write_synced(name, offset, &bytes)))
    }

    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> StoreFuture<'a, ()> {
        let renamed = fs::rename(self.path.join(from), self.path.join(to));
        Box::pin(ready(renamed.and_then(|()| self.sync_names())))
    }

    fn remove<'a>(&'a self, name: &'a str) -> StoreFuture<'a, ()> {
        Box::pin(ready(fs::remove_file(self.path.join(name))))
    }

    fn segment_bytes(&self) -> usize {
        SEGMENT_BYTES
    }

    fn free_bytes(&self) -> Option<u64> {
        free_bytes(&self.path)
    }

    fn locate(&self, name: &str) -> String {
        self.path.join(name).display().to_string()
    }
}
