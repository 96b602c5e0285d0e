//! Where checkpoints, journals and the job record are kept.

mod cleanup;
mod folder;
mod journal;
mod manifest;
mod memory;
mod record;

use std::io;
use std::sync::Arc;

use futures::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::cleanup::clean_up;
pub use self::folder::{Disk, Folder};
pub(crate) use self::journal::{Journal, Recovered};
pub use self::manifest::TaskPart;
pub(crate) use self::manifest::{InFlight, Manifest, Savepoint};
pub use self::memory::Memory;
pub(crate) use self::record::Saved;
use crate::codec::{self, Kind};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result, fail};

/// The outcome of one store operation.
pub type Pending<'a, T> = BoxFuture<'a, io::Result<T>>;

/// Named objects, each written whole. A write that succeeds is durable. One that fails may or
/// may not have happened. Calls may block their thread.
pub trait Store: Send + Sync + 'static {
    /// An object's bytes, if it exists.
    fn get<'a>(&'a self, name: &'a str) -> Pending<'a, Option<Vec<u8>>>;
    /// Writes an object, replacing any of that name.
    fn put<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> Pending<'a, ()>;
    /// Writes an object unless one has that name, and returns whether it did.
    fn create<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> Pending<'a, bool>;
    /// The names that start with `prefix`, in order. A prefix includes a folder and its slash.
    fn list<'a>(&'a self, prefix: &'a str) -> Pending<'a, Vec<String>>;
    /// Deletes an object, if it exists.
    fn delete<'a>(&'a self, name: &'a str) -> Pending<'a, ()>;
    /// Where a person would find the object.
    fn locate(&self, name: &str) -> String;
}

/// The store that the settings name, and the lock by which this job owns it.
pub(crate) fn open(config: &Config) -> Result<(Arc<dyn Store>, Option<std::fs::File>)> {
    let Some(path) = &config.store else { return Ok((Arc::new(Memory::default()), None)) };
    if let Some((scheme, _)) = path.to_str().and_then(|path| path.split_once("://")) {
        fail!(Config, "`checkpoint.store` must be a folder; `{scheme}://` is not supported");
    }
    let (folder, lock) = Folder::open(path)?;
    Ok((Arc::new(folder), Some(lock)))
}

/// Reads every file of every retained checkpoint and savepoint. Returns how many checkpoints.
pub async fn verify(store: &dyn Store) -> Result<usize> {
    let mut all = Saved::read(store).await?.map_or(Vec::new(), |it| it.record.completed.clone());
    all.extend(Savepoint::all(store).await?.into_iter().map(|(_, checkpoint)| checkpoint));
    for checkpoint in &all {
        for part in Manifest::read(store, checkpoint.id).await?.tasks {
            part.read_in_flight(store).await?;
            for file in &part.rows {
                TaskPart::read_rows(store, file).await?;
            }
        }
    }
    Ok(all.len())
}

fn failed(store: &dyn Store, verb: &str, name: &str) -> impl FnOnce(io::Error) -> Error + use<> {
    let context = format!("cannot {verb} {}", store.locate(name));
    |error| Error::new(ErrorKind::Store, error).within(context)
}

/// Each file holds its own name, so that one in the wrong place is noticed.
fn seal(kind: Kind, name: &str, value: &impl Serialize) -> Result<Vec<u8>> {
    codec::seal(kind, &(name, value))
}

/// Writes a file, and returns its size.
async fn write(store: &dyn Store, kind: Kind, name: &str, value: &impl Serialize) -> Result<u64> {
    let bytes = seal(kind, name, value)?;
    let size = bytes.len() as u64;
    store.put(name, bytes).await.map_err(failed(store, "write", name))?;
    Ok(size)
}

async fn create(store: &dyn Store, kind: Kind, name: &str, value: &impl Serialize) -> Result<bool> {
    store.create(name, seal(kind, name, value)?).await.map_err(failed(store, "write", name))
}

async fn try_read<T: DeserializeOwned>(
    store: &dyn Store,
    kind: Kind,
    name: &str,
) -> Result<Option<T>> {
    let Some(bytes) = store.get(name).await.map_err(failed(store, "read", name))? else {
        return Ok(None);
    };
    let place = store.locate(name);
    let unsealed = codec::unseal::<(String, T)>(kind, &bytes);
    match unsealed.map_err(|error| error.within(format_args!("cannot use {place}")))? {
        (written_as, value) if written_as == name => Ok(Some(value)),
        (written_as, _) => fail!(Corrupt, "{place} was written as `{written_as}`"),
    }
}

async fn read<T: DeserializeOwned>(store: &dyn Store, kind: Kind, name: &str) -> Result<T> {
    match try_read(store, kind, name).await? {
        Some(value) => Ok(value),
        None => fail!(Corrupt, "{} is missing", store.locate(name)),
    }
}

async fn list(store: &dyn Store, prefix: &str) -> Result<Vec<String>> {
    store.list(prefix).await.map_err(failed(store, "list", prefix))
}

async fn delete(store: &dyn Store, name: &str) -> Result<()> {
    store.delete(name).await.map_err(failed(store, "delete", name))
}

/// The numbers in a name like `journal/2-0-17`. A name that is not ours has none.
fn numbers<const N: usize>(name: &str) -> Option<[u64; N]> {
    let numbers = name.rsplit('/').next()?.split('-').take(N).map(|number| number.parse().ok());
    numbers.collect::<Option<Vec<_>>>()?.try_into().ok()
}
