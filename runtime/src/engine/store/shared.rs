//! A store that the nodes of a cluster share.

use std::sync::Arc;

use super::{IDENTITY, Registry, Store, StoreFuture, create, read};
use crate::base::codec::FrameKind;
use crate::base::error::Result;

/// The number by which nodes know that they have the same store. A new store takes `random`.
pub(crate) async fn identity(store: &dyn Store, random: u64) -> Result<u64> {
    create(store, FrameKind::Identity, IDENTITY, &random).await?;
    read(store, FrameKind::Identity, IDENTITY).await
}

/// A store whose job record is in a registry.
pub(crate) struct WithRegistry(pub(crate) Arc<dyn Store>, pub(crate) Arc<dyn Registry>);

impl Store for WithRegistry {
    fn get<'a>(&'a self, name: &'a str) -> StoreFuture<'a, Option<Vec<u8>>> {
        self.0.get(name)
    }

    fn put<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, ()> {
        self.0.put(name, bytes)
    }

    fn create<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, bool> {
        self.0.create(name, bytes)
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

    fn registry(&self) -> Option<&dyn Registry> {
        Some(&*self.1)
    }
}
