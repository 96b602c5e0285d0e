//! Writing and reading files through a job.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use standfast::{Config, Data, DeadLetter, FileSource, IterSource, Job, Poison, Sink};

use crate::support::*;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Row {
    pub number: u64,
    pub text: Option<String>,
}

pub async fn read<T: Data>(source: FileSource<T>) -> standfast::Result<Vec<T>> {
    let job = Job::new("test");
    let records = job.source("files", source).output("records");
    let _running = job.start(Config::new()).await?;
    within(records.into_vec()).await
}

pub async fn write<T: Data>(
    records: impl IntoIterator<Item = T>,
    sink: impl Sink<T>,
) -> standfast::Result<Vec<DeadLetter>> {
    let job = Job::new("test");
    job.source("records", IterSource::new(records)).sink("files", sink);
    let letters = job.dead_letters().output("letters");
    let config = Config::new().poison(Poison::DeadLetter).commit(standfast::Commit::Checkpoint);
    let running = job.start(config.checkpoint_interval(ms(3_600_000))).await?;
    Ok(within(async { tokio::try_join!(letters.into_vec(), running.wait()) }).await?.0)
}

/// The files that are not hidden, in order.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = glob::glob(&format!("{}/**/[!.]*", folder.display())).unwrap();
    sorted(paths.map(Result::unwrap).filter(|path| path.is_file()).collect())
}
