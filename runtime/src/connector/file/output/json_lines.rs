//! The sink that has exactly one file for each batch, and so needs nothing in its token.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::publishing::published;
use super::sink::{FileSink, FileWriter, GATHER};
use crate::base::data::Data;
use crate::base::failure::Failure;
use crate::dataflow::endpoint::{BatchId, Guarantee, Records, Recovery, Sink};

/// Writes records to `*.jsonl` files in a folder, exactly once. It is [`FileSink::json_lines`]
/// without any option.
///
/// A record that has no JSON form, or holds NaN or an infinity, is a poison record.
#[derive(Clone, Debug)]
pub struct JsonLinesSink {
    folder: Arc<Path>,
}

impl JsonLinesSink {
    /// A sink into `folder`, which is created if need be.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into().into() }
    }

    fn files<T: Data>(&self) -> FileSink<T> {
        FileSink::json_lines(&*self.folder)
    }
}

impl<T: Data> Sink<T> for JsonLinesSink {
    type Writer = FileWriter;
    type Token = ();

    async fn open(&self, recovery: &Recovery) -> Result<FileWriter, Failure> {
        self.files::<T>().open(recovery).await
    }

    async fn write(&self, writer: &mut FileWriter, records: Records<T>) -> Result<(), Failure> {
        self.files().write(writer, records).await
    }

    /// A batch whose records are all refused has a file too, or it would be taken for lost.
    async fn prepare(&self, writer: &mut FileWriter, batch: BatchId) -> Result<(), Failure> {
        writer.prepare(batch, true).await.map(drop)
    }

    async fn commit(
        &self,
        writer: &mut FileWriter,
        batch: BatchId,
        (): &(),
    ) -> Result<(), Failure> {
        self.files::<T>().commit(writer, batch, &vec![published(batch, 0, "jsonl")]).await
    }

    fn gather(&self) -> Duration {
        GATHER
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnce
    }
}
