//! A store in a folder.
//!
//! An object is written under a temporary name and synced, then given its real name, and then its
//! folder is synced. So after a crash a real name holds the whole object, or does not exist.
//!
//! Objects that are created jointly are one file with several names. Each name is still taken
//! alone, and the file system frees the file with the last of them.

use std::io::{self, ErrorKind::AlreadyExists, ErrorKind::NotFound};

use std::sync::atomic::{AtomicU64, Ordering};

use futures::channel::oneshot;
use futures::future::{Either, select};
use parking_lot::Mutex;
use standfast_replication::Probe;

use super::{Store, StoreFuture, folder_of, matching};

/// The folder of files that are being written.
pub(crate) const TEMPORARY: &str = "incoming";

/// Reading one object of a joint file reads them all, so only this many are in one, each this small.
const MOST_JOINT: usize = 32;
const LARGEST_JOINT_BYTES: usize = 64 << 10;

/// The file system, so that the simulator can supply one that tears and forgets writes.
pub trait Disk: Send + Sync + 'static {
    /// Reads a whole file.
    fn read<'a>(&'a self, path: &'a str) -> StoreFuture<'a, Vec<u8>>;
    /// Writes a new file, and makes its contents durable.
    fn write<'a>(&'a self, path: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, ()>;
    /// Makes a folder's names durable.
    fn sync<'a>(&'a self, path: &'a str) -> StoreFuture<'a, ()>;
    /// Moves a file, replacing any at `to`.
    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> StoreFuture<'a, ()>;
    /// Gives a file a second name, unless that is taken.
    fn link<'a>(&'a self, from: &'a str, to: &'a str) -> StoreFuture<'a, ()>;
    /// Removes a name.
    fn remove<'a>(&'a self, path: &'a str) -> StoreFuture<'a, ()>;
    /// The names in a folder.
    fn names<'a>(&'a self, folder: &'a str) -> StoreFuture<'a, Vec<String>>;
    /// How many more bytes it has room for, if it can tell.
    fn free_bytes(&self) -> Option<u64> {
        None
    }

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
    /// What is to be created jointly, by whoever next has the turn.
    queued: Mutex<Vec<Queued>>,
    turn: futures::lock::Mutex<()>,
}

#[derive(Debug)]
struct Queued {
    name: String,
    bytes: Vec<u8>,
    created: oneshot::Sender<io::Result<bool>>,
}

impl<D: Disk> Folder<D> {
    /// A store on `disk`. No other user of the disk may have the same `writer`.
    pub fn new(disk: D, writer: u64) -> Self {
        let (written, queued, turn) = Default::default();
        Self { disk, writer, written, queued, turn }
    }

    /// Gives one new file all of `names`, which are in one folder. Returns which of them were free.
    async fn publish(
        &self,
        names: &[&str],
        bytes: Vec<u8>,
        replace: bool,
    ) -> io::Result<Vec<bool>> {
        let number = self.written.fetch_add(1, Ordering::Relaxed);
        let temporary = format!("{TEMPORARY}/{:x}-{number}", self.writer);
        let named = async {
            self.disk.write(&temporary, bytes).await?;

            let mut created = Vec::new();
            for name in names {
                let named = match replace {
                    true => self.disk.rename(&temporary, name).await,
                    false => self.disk.link(&temporary, name).await,
                };
                created.push(tolerate(named, AlreadyExists)?.is_some());
            }
            io::Result::Ok(created)
        };
        let created = named.await;
        if !replace || created.is_err() {
            // A leftover is removed when the store is next opened.
            let _ = self.disk.remove(&temporary).await;
        }
        let created = created?;
        // Also when a name was taken: it may be ours, from an attempt that failed to sync.
        self.disk.sync(folder_of(names[0])).await?;
        Ok(created)
    }

    async fn publish_queued(&self) {
        let all: Vec<_> = {
            let mut queued = self.queued.lock();
            let Some(folder) = queued.first().map(|it| folder_of(&it.name).to_owned()) else {
                return;
            };
            queued.extract_if(.., |it| folder_of(&it.name) == folder).take(MOST_JOINT).collect()
        };
        if all.len() > 1 {
            Probe::SyncShared.hit();
        }
        let (names, parts): (Vec<_>, Vec<_>) = all.iter().map(|it| (&*it.name, &*it.bytes)).unzip();
        let outcome = self.publish(&names, parts.concat(), false).await;
        let copy = |error: &io::Error| match error.raw_os_error() {
            Some(code) => io::Error::from_raw_os_error(code),
            None => io::Error::new(error.kind(), error.to_string()),
        };
        for (index, Queued { created, .. }) in all.into_iter().enumerate() {
            let _ = created.send(outcome.as_ref().map(|all| all[index]).map_err(copy));
        }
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
        Box::pin(async move { self.publish(&[name], bytes, true).await.map(drop) })
    }

    fn create<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, bool> {
        Box::pin(async move { Ok(self.publish(&[name], bytes, false).await?[0]) })
    }

    fn create_jointly<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, bool> {
        if bytes.len() > LARGEST_JOINT_BYTES {
            return self.create(name, bytes);
        }
        Box::pin(async move {
            let (created, mut outcome) = oneshot::channel();
            self.queued.lock().push(Queued { name: name.to_owned(), bytes, created });
            loop {
                match select(&mut outcome, self.turn.lock()).await {
                    Either::Left((outcome, _)) => return outcome.map_err(io::Error::other)?,
                    Either::Right((_turn, _)) => self.publish_queued().await,
                }
            }
        })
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

    fn free_bytes(&self) -> Option<u64> {
        self.disk.free_bytes()
    }

    fn locate(&self, name: &str) -> String {
        self.disk.locate(name)
    }
}
