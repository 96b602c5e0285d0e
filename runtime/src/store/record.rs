//! The job record in the store. Each version is a new object, so creating it is the swap.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use standfast_replication::{Completed, JobRecord};

use super::{Manifest, Store, create, delete, list, numbers, try_read};
use crate::codec::Kind;
use crate::error::{Result, fail};
use crate::graph::Shape;

const FOLDER: &str = "job/";

/// The job record, and what it takes to read it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Saved {
    pub(crate) version: u64,
    /// Chosen at random with the first record, to tell this store's output from any other.
    pub(crate) job: u64,
    pub(crate) name: String,
    /// Chosen at random by each supervisor, to tell its own writes from a rival's.
    pub(crate) writer: u64,
    pub(crate) shape: Shape,
    /// The savepoint that was last restored.
    pub(crate) restored: Option<String>,
    /// What that restore displaced, until the job has started from it.
    pub(crate) displaced: Option<(Option<String>, Vec<Completed>)>,
    pub(crate) record: Arc<JobRecord>,
}

fn name(version: u64) -> String {
    format!("{FOLDER}{version:012}")
}

async fn versions(store: &dyn Store) -> Result<Vec<u64>> {
    let names = list(store, FOLDER).await?;
    Ok(names.iter().filter_map(|name| numbers(name)).map(|[version]| version).collect())
}

impl Saved {
    pub(crate) async fn read(store: &dyn Store) -> Result<Option<Self>> {
        // A version can vanish after it is listed, but only because there is a newer one.
        let mut missing = None;
        while let Some(&version) = versions(store).await?.last() {
            if let Some(saved) = try_read(store, Kind::Record, &name(version)).await? {
                return Ok(Some(saved));
            }
            if missing.replace(version) == Some(version) {
                fail!(Corrupt, "{} is listed but cannot be opened", store.locate(&name(version)));
            }
        }
        if !list(store, Manifest::FOLDER).await?.is_empty() {
            let folder = store.locate(FOLDER);
            fail!(Corrupt, "the store has checkpoints, but the job record in {folder} is missing");
        }
        Ok(None)
    }

    /// Swaps this version in. Returns false if a rival got there first. It may be retried.
    pub(crate) async fn swap(&self, store: &dyn Store) -> Result<bool> {
        let file = name(self.version);
        if !create(store, Kind::Record, &file, self).await? {
            let found = try_read::<Self>(store, Kind::Record, &file).await?;
            if found.is_none_or(|found| found.writer != self.writer) {
                return Ok(false);
            }
        }
        // The name may have been free only because a rival has moved on and deleted it.
        let versions = versions(store).await?;
        if versions.last() != Some(&self.version) {
            return Ok(false);
        }
        for &old in versions.iter().filter(|&&old| old < self.version) {
            delete(store, &name(old)).await?;
        }
        Ok(true)
    }
}
