//! A source of the lines of a file that grows, and is rotated.

use std::fmt;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::lines::too_long;
use super::rotation::{LogPosition, LogReader};
use crate::base::data::{Data, Part};
use crate::base::failure::Failure;
use crate::connector::format::{Format, Json, Raw};
use crate::connector::{blocking, messages};
use crate::dataflow::endpoint::{Batch, Guarantee, Source};

const POLL_PERIOD: Duration = Duration::from_millis(50);

/// Follows a log file from its first line on, without end.
///
/// When the file is rotated, by renaming or by copying and truncating, the rest of the old one is
/// read first, and then any that came between. After a restart those must still be in the same
/// folder, uncompressed, under names like `app.log.1` or `app-2030-01-31.log`; otherwise the job
/// fails. After `-` or `_` only a year, month and day count, so `app-2.log` is another log. A file
/// that is truncated without a copy is read again from its start.
///
/// If the path is a link that is pointed at a new file, the old one is read to its end first. If
/// that happens while the job is down, or it seems that a file came between, the job fails.
///
/// A line counts once it has its line break. One over 16 MiB is a poison record.
///
/// ```
/// # use standfast::{Config, FollowedFile, Job, block_on};
/// # let (job, folder) = (Job::new("example"), tempfile::tempdir()?);
/// # let path = folder.path().join("app.log");
/// std::fs::write(&path, "INFO started\nERROR disk full\n")?;
/// let log = job.source("log", FollowedFile::lines(path));
/// let mut errors = log.filter(|line| line.starts_with("ERROR")).output("errors");
/// # let _running = block_on(job.start(Config::new()))?;
/// assert_eq!(block_on(errors.next()).transpose()?.as_deref(), Some("ERROR disk full"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct FollowedFile<T> {
    path: Arc<Path>,
    format: Box<dyn Format<T>>,
    skips_gaps: bool,
}

impl FollowedFile<String> {
    /// Gives each line that is not blank. One that is not UTF-8 is a poison record.
    pub fn lines(path: impl Into<PathBuf>) -> Self {
        Self::with_format(path, Raw)
    }
}

impl<T: Data> FollowedFile<T> {
    /// Gives the JSON value on each line. A line that is not a `T` is a poison record.
    pub fn json(path: impl Into<PathBuf>) -> Self {
        Self::with_format(path, Json)
    }

    /// Gives what `format` makes of each line that is not blank.
    pub fn with_format(path: impl Into<PathBuf>, format: impl Format<T>) -> Self {
        Self { path: path.into().into(), format: Box::new(format), skips_gaps: false }
    }

    /// If the file that was being read is gone after a restart, goes on with the present one,
    /// with a warning in the log, instead of failing.
    pub fn skip_gaps(self) -> Self {
        Self { skips_gaps: true, ..self }
    }
}

impl<T: Data> Source for FollowedFile<T> {
    type Record = T;
    type Position = LogPosition;
    type Reader = Option<LogReader>;

    async fn open(&self, mark: LogPosition, _: Part) -> Result<Option<LogReader>, Failure> {
        let (path, skips_gaps) = (self.path.clone(), self.skips_gaps);
        blocking(move || LogReader::find(path, mark, skips_gaps).map(Some)).await
    }

    async fn read(
        &self,
        reader: &mut Option<LogReader>,
        batch: &mut Batch<T>,
    ) -> Result<LogPosition, Failure> {
        let mut log = reader.take().ok_or_else(|| Failure::transient("an earlier read failed"))?;
        let (most_lines, most_bytes) = batch.room();
        let lines = loop {
            let before = log.mark();
            let lines;
            (log, lines) =
                blocking(move || log.read(most_lines.max(1), most_bytes).map(|it| (log, it)))
                    .await?;
            if log.mark() != before {
                break lines;
            }
            tokio::time::sleep(POLL_PERIOD).await;
        };
        for (number, line) in lines {
            let (line, cause) = match line {
                None => (Vec::new(), too_long()),
                Some(line) if line.trim_ascii().is_empty() => continue,
                Some(line) => match messages::decode(&*self.format, &line).await? {
                    Ok(record) => {
                        batch.push(record);
                        continue;
                    }
                    Err(cause) => (line, cause),
                },
            };
            messages::reject(
                batch,
                format_args!("{}:{number}", log.name().display()),
                &line,
                cause,
            );
        }
        Ok(reader.insert(log).mark())
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnce
    }
}

impl<T> fmt::Debug for FollowedFile<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FollowedFile").field("path", &self.path).finish_non_exhaustive()
    }
}
