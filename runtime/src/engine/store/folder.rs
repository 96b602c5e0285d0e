//! A store in a folder.
//!
//! An object is written under a temporary name and synced, then given its real name, and then its
//! folder is synced. So after a crash a real name holds the whole object, or does not exist.

use std::io::{self, ErrorKind::AlreadyExists, ErrorKind::NotFound};

use std::sync::atomic::{AtomicU64, Ordering};

use super::{Store, StoreFuture, folder_of, matching};

/// The folder of files that are being written.
pub(crate) const TEMPORARY: &str = "incoming";

/// The file system, so that the simulator can supply one that tears and forgets writes.
pub trait Disk: Send + Sync + 'static {
    /// Reads a whole file.
    fn read<'a>(&'a self, path: &'a str) -> StoreFuture<'a, Vec<u8>>;
    /// Writes a new file, without syncing it.
    fn write<'a>(&'a self, path: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, ()>;
    /// Makes a file's contents, or a folder's names, durable.
    fn sync<'a>(&'a self, path: &'a str) -> StoreFuture<'a, ()>;
    /// Moves a file, replacing any at `to`.
    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> StoreFuture<'a, ()>;
    /// Gives a file a second name, unless that is taken.
    fn link<'a>(&'a self, from: &'a str, to: &'a str) -> StoreFuture<'a, ()>;
    /// Removes a name.
    fn remove<'a>(&'a self, path: &'a str) -> StoreFuture<'a, ()>;
    /// The names in a folder.
    fn names<'a>(&'a self, folder: &'a str) -> StoreFuture<'a, Vec<String>>;
    /// Where a person would find a file.
    fn locate(&self, path: &str) -> String;
}

/// Objects as files.
#[derive(Debug)]
pub struct Folder<D> {
    disk: D,
    /// Tells this process's temporary files from those of any other.
    writer: u64,
    written: AtomicU64,
}

impl<D: Disk> Folder<D> {
    /// A store on `disk`. No other user of the disk may have the same `writer`.
    pub fn new(disk: D, writer: u64) -> Self {
        Self { disk, writer, written: AtomicU64::new(0) }
    }

    async fn publish(&self, name: &str, bytes: Vec<u8>, replace: bool) -> io::Result<bool> {
        let number = self.written.fetch_add(1, Ordering::Relaxed);
        let temporary = format!("{TEMPORARY}/{:x}-{number}", self.writer);
        let named = async {
            self.disk.write(&temporary, bytes).await?;
            self.disk.sync(&temporary).await?;
            match replace {
                true => self.disk.rename(&temporary, name).await,
                false => self.disk.link(&temporary, name).await,
            }
        };
        let named = named.await;
        if !replace || named.is_err() {
            // A leftover is removed when the store is next opened.
            let _ = self.disk.remove(&temporary).await;
        }
        let created = tolerate(named, AlreadyExists)?.is_some();
        // Also when the name was taken: it may be ours, from an attempt that failed to sync.
        self.disk.sync(folder_of(name)).await?;
        Ok(created)
    }
}

pub(crate) fn tolerate<T>(result: io::Result<T>, kind: io::ErrorKind) -> io::Result<Option<T>> {
    result.map(Some).or_else(|error| if error.kind() == kind { Ok(None) } else { Err(error) })
}

impl<D: Disk> Store for Folder<D> {
    fn get<'a>(&'a self, name: &'a str) -> StoreFuture<'a, Option<Vec<u8>>> {
        Box::pin(async move { tolerate(self.disk.read(name).await, NotFound) })
    }

    fn put<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, ()> {
        Box::pin(async move { self.publish(name, bytes, true).await.map(drop) })
    }

    fn create<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, bool> {
        Box::pin(self.publish(name, bytes, false))
    }

    fn list<'a>(&'a self, prefix: &'a str) -> StoreFuture<'a, Vec<String>> {
        Box::pin(async move {
            Ok(matching(
                prefix,
                self.disk.names(folder_of(prefix)).await?.iter().map(String::as_str),
            ))
        })
    }

    fn delete<'a>(&'a self, names: &'a [String]) -> StoreFuture<'a, ()> {
        Box::pin(async move {
            for name in names {
                let named = |it: io::Error| io::Error::new(it.kind(), format!("{name}: {it}"));
                tolerate(self.disk.remove(name).await, NotFound).map_err(named)?;
            }
            Ok(())
        })
    }

    fn locate(&self, name: &str) -> String {
        self.disk.locate(name)
    }
}
