//! Where checkpoints, journals and the job record are kept.

#[cfg(feature = "cli")]
mod backup;
mod bookmark;
mod cleanup;
mod editing;
mod folder;
mod inventory;
mod journal;
mod loans;
mod log;
mod manifest;
mod memory;
mod record;

mod shared;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;

#[cfg(feature = "cli")]
pub use self::backup::Copied;
#[cfg(feature = "cli")]
pub(crate) use self::backup::{Backup, Source};
pub(crate) use self::bookmark::{read_bookmark, write_bookmark};
pub(crate) use self::cleanup::clean_up;
pub(crate) use self::editing::Editor;
pub use self::folder::{Disk, Folder};
pub(crate) use self::folder::{TEMPORARY, tolerate};
pub use self::inventory::verify;
#[cfg(feature = "cli")]
pub(crate) use self::inventory::{Inventory, Verified};
pub(crate) use self::journal::{Journal, Segment};
pub(crate) use self::loans::returning_rows;
#[cfg(feature = "cli")]
pub(crate) use self::log::verify_log;
pub use self::log::{LogDisk, NodeLog, with_log};
pub(crate) use self::log::{Record as LogRecord, read_any as read_any_log};
pub use self::manifest::TaskPart;
pub(crate) use self::manifest::{InFlight, Manifest, Origin, Savepoint};
pub use self::memory::Memory;
pub use self::record::record_in;
pub(crate) use self::record::{Saved, Wanted};
pub use self::shared::SharedStore;
#[cfg(feature = "cluster")]
pub(crate) use self::shared::identity;
use crate::base::codec::{self, FrameKind};

use crate::base::error::{Error, ErrorKind, Result, explain_io, fail};

/// The file by which the nodes of a cluster know their store.
const IDENTITY: &str = "job/identity";
/// The index of a backup, which also marks one that is unfinished.
pub(crate) const BACKUP: &str = "job/backup";

/// The outcome of one store operation.
pub type StoreFuture<'a, T> = BoxFuture<'a, io::Result<T>>;

/// Named objects, each written whole. A write that succeeds is durable. One that fails may or
/// may not have happened. Calls may block their thread.
pub trait Store: Send + Sync + 'static {
    /// An object's bytes, if it exists.
    fn get<'a>(&'a self, name: &'a str) -> StoreFuture<'a, Option<Vec<u8>>>;
    /// Writes an object, replacing any of that name.
    fn put<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, ()>;
    /// Writes an object unless one has that name, and returns whether it did.
    fn create<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, bool>;
    /// As [`Self::create`], but the object may also hold what others create at the same time,
    /// before or after `bytes`, so that one sync serves them all.
    fn create_jointly<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, bool> {
        self.create(name, bytes)
    }
    /// The names that start with `prefix`, in order. A prefix includes a folder and its slash.
    fn list<'a>(&'a self, prefix: &'a str) -> StoreFuture<'a, Vec<String>>;
    /// Deletes those of the objects that exist, in any order. All tasks write at once, so where a
    /// deletion costs as much as a write, deleting one by one would fall ever further behind.
    fn delete<'a>(&'a self, names: &'a [String]) -> StoreFuture<'a, ()>;
    /// Where a person would find the object.
    fn locate(&self, name: &str) -> String;
    /// How many more bytes it has room for, if there is a limit that it knows.
    fn free_bytes(&self) -> Option<u64> {
        None
    }

    /// The least time from one write of a task's journal to the next.
    fn journal_pace(&self) -> Duration {
        Duration::ZERO
    }

    /// The log on this process's own disk, if it has one.
    fn log(&self) -> Option<&Arc<NodeLog>> {
        None
    }

    /// Where the job record is kept, if that is not among the objects.
    fn registry(&self) -> Option<&dyn Registry> {
        None
    }
}

/// One value with a version, changed by compare-and-swap.
pub trait Registry: Send + Sync + 'static {
    /// The value and its version, if there is one.
    fn read(&self) -> StoreFuture<'_, Option<(u64, Vec<u8>)>>;
    /// As [`Self::read`], for someone who will not swap.
    fn peek(&self) -> StoreFuture<'_, Option<(u64, Vec<u8>)>> {
        self.read()
    }
    /// Writes `bytes`, unless the value has this version or a later one, which is then returned.
    fn swap(&self, version: u64, bytes: Vec<u8>) -> StoreFuture<'_, Option<Vec<u8>>>;
    /// Where a person would find the value.
    fn locate(&self) -> String;
}

fn failed(store: &dyn Store, verb: &str, name: &str) -> impl FnOnce(io::Error) -> Error + use<> {
    let context = format!("cannot {verb} {}", store.locate(name));
    |error| Error::new(ErrorKind::Store, explain_io(&error)).within(context)
}

/// Each file holds its own name, so that one in the wrong place is noticed.
fn frame(kind: FrameKind, name: &str, value: &impl Serialize) -> Result<Vec<u8>> {
    codec::frame(kind, &(name, value))
}

/// Writes a file, and returns its size.
async fn write(
    store: &dyn Store,
    kind: FrameKind,
    name: &str,
    value: &impl Serialize,
) -> Result<u64> {
    let bytes = frame(kind, name, value)?;
    let size = bytes.len() as u64;
    store.put(name, bytes).await.map_err(failed(store, "write", name))?;
    Ok(size)
}

async fn create(
    store: &dyn Store,
    kind: FrameKind,
    name: &str,
    value: &impl Serialize,
) -> Result<bool> {
    store.create(name, frame(kind, name, value)?).await.map_err(failed(store, "write", name))
}

async fn try_read<T: DeserializeOwned>(
    store: &dyn Store,
    kind: FrameKind,
    name: &str,
) -> Result<Option<T>> {
    let Some(bytes) = store.get(name).await.map_err(failed(store, "read", name))? else {
        return Ok(None);
    };
    unframe(kind, name, &store.locate(name), own_frame(name, &bytes)).map(Some)
}

/// The part of a file that was written as `name`, if it was created jointly, and else all of it.
fn own_frame<'a>(name: &str, file: &'a [u8]) -> &'a [u8] {
    let is_own = |frame: &&[u8]| {
        let pair = frame.get(codec::HEADER_BYTES + 1..).unwrap_or_default();
        rmp::decode::read_str_from_slice(pair).is_ok_and(|(written_as, _)| written_as == name)
    };
    let is_segment = name.starts_with(Journal::SEGMENTS);
    codec::frames(file).take_while(|_| is_segment).find(is_own).unwrap_or(file)
}

fn unframe<T: DeserializeOwned>(
    kind: FrameKind,
    name: &str,
    place: &str,
    bytes: &[u8],
) -> Result<T> {
    let unframed = codec::unframe::<(String, T)>(kind, bytes);
    match unframed.map_err(|error| error.within(format_args!("cannot use {place}")))? {
        (written_as, value) if written_as == name => Ok(value),
        (written_as, _) => fail!(Corrupt, "{place} was written as `{written_as}`"),
    }
}

async fn read<T: DeserializeOwned>(store: &dyn Store, kind: FrameKind, name: &str) -> Result<T> {
    match try_read(store, kind, name).await? {
        Some(value) => Ok(value),
        None => fail!(Corrupt, "{} is missing", store.locate(name)),
    }
}

async fn list(store: &dyn Store, prefix: &str) -> Result<Vec<String>> {
    store.list(prefix).await.map_err(failed(store, "list", prefix))
}

/// The `names` are all of one folder.
async fn delete(store: &dyn Store, names: &[String]) -> Result<()> {
    let Some(first) = names.first() else { return Ok(()) };
    store.delete(names).await.map_err(failed(store, "delete from", folder_of(first)))
}

/// The numbers in a name like `journal/2-0-000000000017`. A name that is not ours has none.
fn numbers<const N: usize>(name: &str) -> Option<[u64; N]> {
    let (folder, file) = name.split_once('/')?;
    let (numbered, widths) = match folder {
        "job" => (file, &[12][..]),
        "checkpoints" => (file, &[10][..]),
        "state" => {
            let rows =
                || file.trim_end_matches(|it: char| it.is_ascii_digit()).strip_suffix("-rows");
            (file.strip_suffix("-in-flight").or_else(rows)?, &[10, 1, 1, 1][..])
        }
        _ => (file, &[1, 1, 12][..]),
    };
    let parts: Vec<_> = numbered.split('-').collect();
    let number = |(part, &width): (&&str, &usize)| {
        part.parse::<u64>().ok().filter(|number| format!("{number:0width$}") == *part)
    };
    let numbers: Vec<_> = parts.iter().zip(widths).map(number).collect::<Option<_>>()?;
    numbers.get(..N).filter(|_| parts.len() == widths.len())?.try_into().ok()
}

pub(crate) fn folder_of(name: &str) -> &str {
    name.rsplit_once('/').map_or("", |(folder, _)| folder)
}

/// The full names, in order, of those `files` in the folder of `prefix` that start with it.
pub(crate) fn matching<'a>(prefix: &str, files: impl Iterator<Item = &'a str>) -> Vec<String> {
    let names = files.map(|file| format!("{}/{file}", folder_of(prefix)));
    let mut names: Vec<_> = names.filter(|name| name.starts_with(prefix)).collect();
    names.sort();
    names
}
