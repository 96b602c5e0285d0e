//! The store of a job that has none: it lasts as long as the job does.

use std::collections::BTreeMap;
use std::fmt;
use std::future::ready;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::{Store, StoreFuture};
use crate::base::allowance::{Allowance, Taken};
use crate::dataflow::state::{BlockStore, StateDisk};

/// Smaller objects always stay in memory, so that the job record needs no disk.
const SMALL_BYTES: usize = 64 << 10;

enum Object {
    Held { bytes: Vec<u8>, _share: Option<Taken> },
    Stored { blocks: Arc<dyn BlockStore>, address: u64, bytes: usize },
}

impl Drop for Object {
    fn drop(&mut self) {
        if let Self::Stored { blocks, address, bytes } = self {
            blocks.remove(*address, *bytes);
        }
    }
}

/// Objects in memory.
#[derive(Default)]
pub struct Memory {
    objects: Mutex<BTreeMap<String, Arc<Object>>>,
    room: Arc<Allowance>,
    disk: Option<Arc<dyn StateDisk>>,
    blocks: OnceLock<Arc<dyn BlockStore>>,
}

impl Memory {
    /// One that holds about so many bytes, and has the rest on `disk`.
    pub(crate) fn overflowing_to(disk: Arc<dyn StateDisk>, most_bytes: usize) -> Self {
        let memory = Self { disk: Some(disk), ..Self::default() };
        memory.room.set_limit(most_bytes);
        memory
    }

    fn store(&self, bytes: &[u8]) -> Option<Object> {
        let open = || self.disk.as_ref()?.open().ok().map(Arc::from);
        let blocks = self.blocks.get().cloned().or_else(open)?;
        let blocks = self.blocks.get_or_init(|| blocks).clone();
        Some(Object::Stored { address: blocks.put(bytes).ok()?, blocks, bytes: bytes.len() })
    }

    /// What the disk does not take stays in memory too. The health tells of the disk's trouble.
    fn keep(&self, mut bytes: Vec<u8>) -> Arc<Object> {
        let share = self.room.take(bytes.len(), 0);
        let stored = (share.is_none() && bytes.len() > SMALL_BYTES).then(|| self.store(&bytes));
        Arc::new(stored.flatten().unwrap_or_else(|| {
            bytes.shrink_to_fit();
            Object::Held { bytes, _share: share }
        }))
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").finish_non_exhaustive()
    }
}

impl Store for Memory {
    fn get<'a>(&'a self, name: &'a str) -> StoreFuture<'a, Option<Vec<u8>>> {
        let object = self.objects.lock().get(name).cloned();
        let read = |object: Arc<Object>| match &*object {
            Object::Held { bytes, .. } => Ok(bytes.clone()),
            Object::Stored { blocks, address, bytes } => {
                let mut bytes = vec![0; *bytes];
                blocks.read(*address, 0, &mut bytes).map(|()| bytes)
            }
        };
        Box::pin(ready(object.map(read).transpose()))
    }

    fn put<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, ()> {
        let object = self.keep(bytes);
        let _old = self.objects.lock().insert(name.to_owned(), object);
        Box::pin(ready(Ok(())))
    }

    fn create<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, bool> {
        let (object, mut objects) = (self.keep(bytes), self.objects.lock());
        let absent = !objects.contains_key(name);
        objects.entry(name.to_owned()).or_insert(object);
        Box::pin(ready(Ok(absent)))
    }

    fn list<'a>(&'a self, prefix: &'a str) -> StoreFuture<'a, Vec<String>> {
        let objects = self.objects.lock();
        let names = objects.range(prefix.to_owned()..).map(|(name, _)| name.clone());
        Box::pin(ready(Ok(names.take_while(|name| name.starts_with(prefix)).collect())))
    }

    fn delete<'a>(&'a self, names: &'a [String]) -> StoreFuture<'a, ()> {
        for name in names {
            let _gone = self.objects.lock().remove(name);
        }
        Box::pin(ready(Ok(())))
    }

    fn locate(&self, name: &str) -> String {
        format!("`{name}` in memory")
    }
}
