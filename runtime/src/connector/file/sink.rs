//! A sink of JSON Lines files, published by rename.
//!
//! A batch is written to `.BATCH.pending`, synced when it is prepared, and renamed to
//! `BATCH.jsonl` when it is committed. A hidden marker says which job the folder belongs to.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::{blocking, io_failure};
use crate::connector::{BatchId, Failure, Records, Recovery, Sink, json};
use crate::data::Data;

/// Writes records to `*.jsonl` files in a folder, exactly once.
///
/// A file appears whole, and never changes. A task's files sort by name in the order in which
/// they were written. There is one for each checkpoint, or with `commit = "replicated"` about one
/// every 100 ms. Each sink needs a folder of its own, and refuses one that holds another job's
/// files, or later files than its store knows of.
#[derive(Clone, Debug)]
pub struct JsonLinesSink {
    folder: Arc<Path>,
}

impl JsonLinesSink {
    /// A sink into `folder`, which is created if need be.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into().into() }
    }

    fn pending(&self, batch: BatchId) -> PathBuf {
        self.folder.join(format!(".{batch}.pending"))
    }

    fn published(&self, batch: BatchId) -> PathBuf {
        self.folder.join(format!("{batch}.jsonl"))
    }

    fn sync_folder(&self) -> io::Result<()> {
        File::open(&self.folder)?.sync_all()
    }

    fn recover(&self, recovery: &Recovery) -> Result<(), Failure> {
        let failure = io_failure(&self.folder);
        let refuse = |reason: &str| Err(Failure::fatal(reason).context(self.folder.display()));
        let marker = self.folder.join(format!(".standfast-{:016x}", recovery.job()));
        if recovery.expects_output() && !marker.try_exists().map_err(&failure)? {
            return refuse(
                "the store says that earlier output was written, but not to this folder; name the \
                 same folder, or use a new store, or set `output.accept_rollback`",
            );
        }
        fs::create_dir_all(&self.folder).map_err(&failure)?;
        let mut abandoned = Vec::new();
        for entry in fs::read_dir(&self.folder).map_err(&failure)? {
            let name = entry.map_err(&failure)?.file_name();
            let batch = |prefix, suffix| -> Option<BatchId> {
                name.to_str()?.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok()
            };
            abandoned.extend(batch(".", ".pending").filter(|batch| recovery.is_abandoned(batch)));
            match batch("", ".jsonl") {
                Some(batch) if batch.job() != recovery.job() => {
                    return refuse(
                        "it holds the output of a run with another store, or with none, and this \
                         run would repeat that; use that run's store, or an empty folder",
                    );
                }
                Some(batch) if recovery.is_ahead(&batch) => {
                    return refuse(
                        "it holds later output than the store knows of, and this run would repeat \
                         that; use the latest store, or set `output.accept_rollback`",
                    );
                }
                _ => {}
            }
        }
        if !self.claim(&marker, recovery.name()).map_err(&failure)? {
            return refuse("another sink of this job writes to it; give each a folder of its own");
        }
        for batch in abandoned {
            match fs::remove_file(self.pending(batch)) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    return Err(failure(error));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Marks the folder as this sink's, and returns whether it is no other's.
    fn claim(&self, marker: &Path, sink: &str) -> io::Result<bool> {
        if !marker.try_exists()? {
            // Tasks open at the same moment, so the marker appears whole. A lock would not do: a
            // frozen node could hold it for ever.
            let draft = marker.with_extension(format!("{:x}", fastrand::u64(..)));
            let mut file = File::create(&draft)?;
            file.write_all(sink.as_bytes()).and_then(|()| file.sync_all())?;
            let linked = fs::hard_link(&draft, marker);
            fs::remove_file(&draft)?;
            match linked {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                _ => self.sync_folder()?,
            }
        }
        Ok(fs::read_to_string(marker)? == sink)
    }

    fn publish(&self, batch: BatchId) -> Result<(), Failure> {
        let (pending, published) = (self.pending(batch), self.published(batch));
        match fs::rename(&pending, &published) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(io_failure(&pending)(error))
            }
            Err(_) if !published.exists() => {
                let message = "this file should have been published, but is gone; a file may be \
                               moved away only after the next checkpoint";
                Err(Failure::fatal(message).context(published.display()))
            }
            _ => self.sync_folder().map_err(io_failure(&self.folder)),
        }
    }
}

impl<T: Data> Sink<T> for JsonLinesSink {
    type Writer = Option<File>;
    type Token = ();

    async fn open(&self, recovery: &Recovery) -> Result<Option<File>, Failure> {
        let (sink, recovery) = (self.clone(), recovery.clone());
        blocking(move || sink.recover(&recovery).map(|()| None)).await
    }

    async fn write(&self, writer: &mut Option<File>, records: Records<T>) -> Result<(), Failure> {
        let (open, path) = (writer.take(), self.pending(records.batch()));
        let written = blocking(move || {
            let mut lines = Vec::new();
            for record in records.iter() {
                lines.extend(json::encode(record)?.bytes());
                lines.push(b'\n');
            }
            let mut file =
                open.map_or_else(|| File::create(&path), Ok).map_err(io_failure(&path))?;
            file.write_all(&lines).map_err(io_failure(&path))?;
            Ok(file)
        });
        *writer = Some(written.await?);
        Ok(())
    }

    async fn prepare(&self, writer: &mut Option<File>, batch: BatchId) -> Result<(), Failure> {
        let (sink, file) = (self.clone(), writer.take());
        blocking(move || {
            let synced = file.iter().try_for_each(File::sync_all).and_then(|()| sink.sync_folder());
            synced.map_err(io_failure(&sink.pending(batch)))
        })
        .await
    }

    async fn commit(&self, _: &mut Option<File>, batch: BatchId, (): &()) -> Result<(), Failure> {
        let sink = self.clone();
        blocking(move || sink.publish(batch)).await
    }

    fn gather(&self) -> Duration {
        Duration::from_millis(100)
    }
}
