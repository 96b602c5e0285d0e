//! A sink of JSON Lines files, published by rename.
//!
//! A batch is written to `.BATCH.pending`, synced when it is prepared, and renamed to
//! `BATCH.jsonl` when it is committed. A hidden marker says which job the folder belongs to.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use standfast_replication::Generation;

use super::{blocking, io_failure};
use crate::base::data::Data;
use crate::base::failure::Failure;
use crate::base::folders::sync_upwards;
use crate::connector::json;
use crate::dataflow::endpoint::{BatchId, Records, Recovery, Sink};

/// Writes records to `*.jsonl` files in a folder, exactly once.
///
/// A file appears whole, and never changes. A task's files sort by name in the order in which
/// they were written. There is one for each checkpoint, or with `commit = "replicated"` about one
/// every 100 ms. Each sink needs a folder of its own, and refuses one that holds another job's
/// files, or later files than its store knows of. A record that has no JSON form, or holds NaN or
/// an infinity, is a poison record.
#[derive(Clone, Debug)]
pub struct JsonLinesSink {
    folder: Arc<Path>,
}

/// The file that a task is writing.
#[derive(Debug)]
pub struct FileWriter {
    file: Option<File>,
    /// The files of generations before this one may be gone.
    needed_from: Generation,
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
        let marker = self.folder.join(format!(".standfast-{:016x}", recovery.store));
        let is_marked = marker.try_exists().map_err(&failure)?;
        if recovery.expects_output() && !is_marked {
            return refuse(
                "the store says that earlier output was written, but not to this folder; name the \
                 same folder, or use a new store, or set `output.accept_rollback`",
            );
        }
        fs::create_dir_all(&self.folder).map_err(&failure)?;
        let claim = || match self.claim(&marker, recovery.name()).map_err(&failure)? {
            true => Ok(()),
            false => refuse("another sink of this job writes to it; give each a folder of its own"),
        };
        // Otherwise that sink's files would be taken for another run's.
        if is_marked {
            claim()?;
        }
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
                Some(batch) => {
                    recovery
                        .check_not_ahead(&batch)
                        .map_err(|it| it.context(self.folder.display()))?;
                }
                None => {}
            }
        }
        if !is_marked {
            claim()?;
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
            sync_upwards(&self.folder)?;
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

    fn publish(&self, batch: BatchId, may_be_gone: bool) -> Result<(), Failure> {
        let (pending, published) = (self.pending(batch), self.published(batch));
        match fs::rename(&pending, &published) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(io_failure(&pending)(error))
            }
            Err(_) if !published.try_exists().map_err(io_failure(&published))? => {
                if may_be_gone {
                    tracing::warn!(file = %published.display(), "an earlier file is not here, and is taken as published");
                    return Ok(());
                }
                let message = "this file should have been published, but is gone; put it back, or \
                               if it was published and then moved, set `output.accept_rollback`";
                Err(Failure::fatal(message).context(published.display()))
            }
            _ => self.sync_folder().map_err(io_failure(&self.folder)),
        }
    }
}

impl<T: Data> Sink<T> for JsonLinesSink {
    type Writer = FileWriter;
    type Token = ();

    async fn open(&self, recovery: &Recovery) -> Result<FileWriter, Failure> {
        // A savepoint names its last files for ever, wherever they have gone since.
        let needed_from =
            if recovery.accepts_rollback { recovery.fence.generation } else { Generation(0) };
        let (sink, recovery) = (self.clone(), recovery.clone());
        blocking(move || sink.recover(&recovery)).await?;
        Ok(FileWriter { file: None, needed_from })
    }

    async fn write(&self, draft: &mut FileWriter, records: Records<T>) -> Result<(), Failure> {
        let (open, path) = (draft.file.take(), self.pending(records.batch()));
        let written = blocking(move || {
            // A batch whose records are all refused has a file too, or it would be taken for lost.
            let mut file =
                open.map_or_else(|| File::create(&path), Ok).map_err(io_failure(&path))?;
            let lines = json::encode_all(&records, |record| Ok(json::encode(record)? + "\n"));
            let written = lines
                .and_then(|it| file.write_all(it.concat().as_bytes()).map_err(io_failure(&path)));
            Ok((file, written))
        });
        let (file, written) = written.await?;
        draft.file = Some(file);
        written
    }

    async fn prepare(&self, draft: &mut FileWriter, batch: BatchId) -> Result<(), Failure> {
        let (sink, file) = (self.clone(), draft.file.take());
        blocking(move || {
            let synced = file.iter().try_for_each(File::sync_all).and_then(|()| sink.sync_folder());
            synced.map_err(io_failure(&sink.pending(batch)))
        })
        .await
    }

    async fn commit(&self, draft: &mut FileWriter, batch: BatchId, (): &()) -> Result<(), Failure> {
        let (sink, may_be_gone) = (self.clone(), batch.fence.generation < draft.needed_from);
        blocking(move || sink.publish(batch, may_be_gone)).await
    }

    fn gather(&self) -> Duration {
        Duration::from_millis(100)
    }
}
