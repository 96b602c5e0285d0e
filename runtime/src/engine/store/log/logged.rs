//! A store, together with the log of the process that uses it.

use std::sync::Arc;
use std::time::Duration;

use super::super::{Registry, Store, StoreFuture};
use super::NodeLog;

/// `store`, for a process that has `log`.
pub fn with_log(store: Arc<dyn Store>, log: Arc<NodeLog>) -> Arc<dyn Store> {
    Arc::new(Logged(store, log))
}

struct Logged(Arc<dyn Store>, Arc<NodeLog>);

impl Store for Logged {
    fn get<'a>(&'a self, name: &'a str) -> StoreFuture<'a, Option<Vec<u8>>> {
        self.0.get(name)
    }

    fn put<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, ()> {
        self.0.put(name, bytes)
    }

    fn create<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, bool> {
        self.0.create(name, bytes)
    }

    fn create_jointly<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, bool> {
        self.0.create_jointly(name, bytes)
    }

    fn list<'a>(&'a self, prefix: &'a str) -> StoreFuture<'a, Vec<String>> {
        self.0.list(prefix)
    }

    fn delete<'a>(&'a self, names: &'a [String]) -> StoreFuture<'a, ()> {
        self.0.delete(names)
    }

    fn locate(&self, name: &str) -> String {
        self.0.locate(name)
    }

    fn free_bytes(&self) -> Option<u64> {
        self.0.free_bytes()
    }

    fn journal_pace(&self) -> Duration {
        self.0.journal_pace()
    }

    fn registry(&self) -> Option<&dyn Registry> {
        self.0.registry()
    }

    fn log(&self) -> Option<&Arc<NodeLog>> {
        Some(&self.1)
    }
}
