//! The store of a job that has none: it lasts as long as the job does.

use std::collections::BTreeMap;
use std::future::ready;

use parking_lot::Mutex;

use super::{Store, StoreFuture};

/// Objects in memory.
#[derive(Debug, Default)]
pub struct Memory(Mutex<BTreeMap<String, Vec<u8>>>);

impl Store for Memory {
    fn get<'a>(&'a self, name: &'a str) -> StoreFuture<'a, Option<Vec<u8>>> {
        Box::pin(ready(Ok(self.0.lock().get(name).cloned())))
    }

    fn put<'a>(&'a self, name: &'a str, mut bytes: Vec<u8>) -> StoreFuture<'a, ()> {
        bytes.shrink_to_fit();
        self.0.lock().insert(name.to_owned(), bytes);
        Box::pin(ready(Ok(())))
    }

    fn create<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, bool> {
        let mut objects = self.0.lock();
        let absent = !objects.contains_key(name);
        objects.entry(name.to_owned()).or_insert(bytes);
        Box::pin(ready(Ok(absent)))
    }

    fn list<'a>(&'a self, prefix: &'a str) -> StoreFuture<'a, Vec<String>> {
        let objects = self.0.lock();
        let names = objects.range(prefix.to_owned()..).map(|(name, _)| name.clone());
        Box::pin(ready(Ok(names.take_while(|name| name.starts_with(prefix)).collect())))
    }

    fn delete<'a>(&'a self, names: &'a [String]) -> StoreFuture<'a, ()> {
        for name in names {
            self.0.lock().remove(name);
        }
        Box::pin(ready(Ok(())))
    }

    fn locate(&self, name: &str) -> String {
        format!("`{name}` in memory")
    }
}
