//! A store that the nodes of a cluster share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{NodeLog, Registry, Store, StoreFuture};

/// The number by which nodes know that they have the same store. A new store takes `random`.
#[cfg(feature = "cluster")]
pub(crate) async fn identity(store: &dyn Store, random: u64) -> crate::base::error::Result<u64> {
    let kind = crate::base::codec::FrameKind::Identity;
    super::create(store, kind, super::IDENTITY, &random).await?;
    super::read(store, kind, super::IDENTITY).await
}

/// A store whose job record is in a registry.
pub struct SharedStore {
    objects: Arc<dyn Store>,
    registry: Arc<dyn Registry>,
    /// The version of the record that this node last read or wrote.
    seen: AtomicU64,
}

impl SharedStore {
    /// The record in `registry`, and all else among `objects`.
    pub fn new(objects: Arc<dyn Store>, registry: Arc<dyn Registry>) -> Self {
        Self { objects, registry, seen: AtomicU64::new(0) }
    }

    /// Whether it is certain that no rival has changed the record since this node last saw it.
    pub(crate) async fn is_unchanged(&self) -> bool {
        let version = self.registry.read().await.map(|found| found.map_or(0, |it| it.0));
        version.is_ok_and(|version| version == self.seen.load(Relaxed))
    }
}

impl std::fmt::Debug for SharedStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.registry.locate())
    }
}

impl Registry for SharedStore {
    fn read(&self) -> StoreFuture<'_, Option<(u64, Vec<u8>)>> {
        Box::pin(async {
            let found = self.registry.read().await?;
            self.seen.store(found.as_ref().map_or(0, |it| it.0), Relaxed);
            Ok(found)
        })
    }

    fn peek(&self) -> StoreFuture<'_, Option<(u64, Vec<u8>)>> {
        self.registry.read()
    }

    fn swap(&self, version: u64, bytes: Vec<u8>) -> StoreFuture<'_, Option<Vec<u8>>> {
        Box::pin(async move {
            let found = self.registry.swap(version, bytes).await?;
            // If it is a rival's, the coordinator steps down anyway.
            self.seen.store(version, Relaxed);
            Ok(found)
        })
    }

    fn locate(&self) -> String {
        self.registry.locate()
    }
}

impl Store for SharedStore {
    fn get<'a>(&'a self, name: &'a str) -> StoreFuture<'a, Option<Vec<u8>>> {
        self.objects.get(name)
    }

    fn put<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, ()> {
        self.objects.put(name, bytes)
    }

    fn create<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, bool> {
        self.objects.create(name, bytes)
    }

    fn create_jointly<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, bool> {
        self.objects.create_jointly(name, bytes)
    }

    fn list<'a>(&'a self, prefix: &'a str) -> StoreFuture<'a, Vec<String>> {
        self.objects.list(prefix)
    }

    fn delete<'a>(&'a self, names: &'a [String]) -> StoreFuture<'a, ()> {
        self.objects.delete(names)
    }

    fn locate(&self, name: &str) -> String {
        self.objects.locate(name)
    }

    fn free_bytes(&self) -> Option<u64> {
        self.objects.free_bytes()
    }

    fn journal_pace(&self) -> std::time::Duration {
        self.objects.journal_pace()
    }

    fn log(&self) -> Option<&Arc<NodeLog>> {
        self.objects.log()
    }

    fn registry(&self) -> Option<&dyn Registry> {
        Some(self)
    }
}
