//! A source of many files, one after another.

use std::collections::VecDeque;
use std::fmt;
use std::marker::PhantomData;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::aside::Aside;
use super::csv::CsvOptions;
use super::finished::{Finished, History, Proofs, Rules, TAIL_BYTES};
use super::lines::{Checked, FilePosition, Text};
use super::listing::{Listed, Listing};
#[cfg(feature = "parquet")]
use super::parquet::ParquetReader;
use super::text::{open_csv, open_json_lines};
use super::{FileFormat, blocking};
use crate::base::data::{Data, Part};
use crate::base::failure::Failure;
use crate::dataflow::endpoint::{Batch, Guarantee, Source};

/// Reads a file, all files in and below a folder, or those that a glob such as `logs/**/*.csv`
/// matches, in order of name. With the feature `s3`, the place may be an `s3://` URL.
///
/// Text is read as [`CsvSource`](crate::CsvSource) and [`JsonLinesSource`](crate::JsonLinesSource) read it, and may be compressed as `.gz` or
/// `.zst`. In a folder, names that start with `.` or `_` are passed over. Each file is read once,
/// and must not change. A folder named like `shop=north` gives the files in it the column `shop`.
///
/// ```
/// # use standfast::{Config, FileSource, Job, block_on};
/// #[derive(Clone, serde::Serialize, serde::Deserialize)]
/// struct Flight {
///     delay: Option<i32>,
/// }
///
/// # let (job, folder) = (Job::new("example"), tempfile::tempdir()?);
/// std::fs::write(folder.path().join("02.csv"), "delay\nNA\n")?;
/// std::fs::write(folder.path().join("01.csv"), "delay\n5\n")?;
/// let months = FileSource::<Flight>::csv(folder.path().join("*.csv")).nulls(["NA"]);
/// let delays = job.source("flights", months).map(|flight| flight.delay).output("delays");
/// # let _running = block_on(job.start(Config::new()))?;
/// assert_eq!(block_on(delays.into_vec())?, [Some(5), None]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct FileSource<T> {
    place: PathBuf,
    format: FileFormat,
    csv: CsvOptions,
    watch: Option<Duration>,
    checked: Checked,
    record: PhantomData<fn() -> T>,
}

/// The files that have been read, and how much of the next.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FilesPosition {
    finished: Finished,
    #[serde(default)]
    proofs: Proofs,
    /// Its id, and its name for people.
    current: Option<(u64, String, FilePosition)>,
}

impl FilesPosition {
    fn history(&mut self) -> History<'_> {
        History(&mut self.finished, &mut self.proofs)
    }
}

enum OpenFile<T> {
    Text(Aside<T>),
    #[cfg(feature = "parquet")]
    Parquet(ParquetReader<T>),
}

/// The files that are left. The first may be open.
pub struct FilesReader<T> {
    listing: Listing,
    rules: Rules,
    position: FilesPosition,
    rest: VecDeque<Listed>,
    open: Option<OpenFile<T>>,
    /// Of all that were listed, and of those that are finished.
    total_bytes: u64,
    done_bytes: u64,
}

impl<T: Data> FileSource<T> {
    fn new(place: PathBuf, format: FileFormat) -> Self {
        let (csv, checked) = Default::default();
        Self { place, format, csv, watch: None, checked, record: PhantomData }
    }

    /// Files of one JSON value a line.
    pub fn json_lines(place: impl Into<PathBuf>) -> Self {
        Self::new(place.into(), FileFormat::JsonLines)
    }

    /// CSV files, each with a header of its own.
    pub fn csv(place: impl Into<PathBuf>) -> Self {
        Self::new(place.into(), FileFormat::Csv)
    }

    /// Parquet files. Only the columns that `T` names are read, whatever their case and spacing. A
    /// timestamp or a date is read as a [`Timestamp`](crate::Timestamp), as text, or as milliseconds.
    #[cfg(feature = "parquet")]
    pub fn parquet(place: impl Into<PathBuf>) -> Self {
        Self::new(place.into(), FileFormat::Parquet)
    }

    /// In CSV, reads these values as missing. See [`CsvSource::nulls`](crate::CsvSource::nulls).
    pub fn nulls(mut self, values: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.csv.nulls = values.into_iter().map(Into::into).collect();
        self
    }

    /// In CSV, lets a backslash within quotes escape the next character, as Spark writes by default.
    /// Without this, a row that needs it is a poison record.
    pub fn backslash_escapes(mut self) -> Self {
        self.csv.has_escapes = true;
        self
    }

    /// Never ends, but looks for new files after each `period`. They may have any name, and must
    /// appear whole, as by a rename.
    pub fn watch(self, period: Duration) -> Self {
        Self { watch: Some(period.max(Duration::from_millis(1))), ..self }
    }

    async fn open_file(
        &self,
        listing: &Listing,
        file: &Listed,
        at: FilePosition,
    ) -> Result<OpenFile<T>, Failure> {
        let (folder, name) = (listing.folder.clone(), file.name.clone());
        let text = Text::within(folder.clone(), name.clone(), self.checked.clone());
        Ok(match self.format {
            FileFormat::JsonLines => OpenFile::Text(open_json_lines(&text, at).await?),
            FileFormat::Csv => OpenFile::Text(open_csv(&text, self.csv.clone(), at).await?),
            #[cfg(feature = "parquet")]
            FileFormat::Parquet => {
                OpenFile::Parquet(blocking(move || ParquetReader::open(&*folder, &name, at)).await?)
            }
        })
    }
}

impl<T> FilesReader<T> {
    async fn list(&mut self) -> Result<(), Failure> {
        let (listing, rules, mut position) =
            (self.listing.clone(), self.rules, self.position.clone());
        let listed = blocking(move || {
            let all = listing.list()?;
            Ok((position.history().rest(&all, &*listing.folder, rules)?, all, position))
        });
        let (rest, all, position) = listed.await?;
        let bytes = |files: &[Listed]| files.iter().map(|file| file.bytes).sum::<u64>();
        (self.total_bytes, self.done_bytes) = (bytes(&all), bytes(&all) - bytes(&rest));
        (self.rest, self.position) = (rest.into(), position);
        Ok(())
    }
}

impl<T: Data> Source for FileSource<T> {
    type Record = T;
    type Position = FilesPosition;
    type Reader = FilesReader<T>;

    async fn open(&self, position: FilesPosition, _: Part) -> Result<FilesReader<T>, Failure> {
        let place = self.place.clone();
        let (listing, rest) = (blocking(move || Listing::new(&place)).await?, VecDeque::new());

        let is_text = matches!(self.format, FileFormat::JsonLines | FileFormat::Csv);
        let rules = Rules {
            tail_bytes: (!is_text).then_some(TAIL_BYTES),
            is_watched: self.watch.is_some(),
        };
        let mut reader = FilesReader {
            listing,
            rules,
            position,
            rest,
            open: None,
            total_bytes: 0,
            done_bytes: 0,
        };
        reader.list().await?;
        let refuse = |reason: String| Failure::fatal(reason).context(self.place.display());
        if let Some((id, name, at)) = &reader.position.current {
            let gone = || refuse(format!("the job was reading {name}, which is gone; put it back"));
            let index = reader.rest.iter().position(|file| file.id() == *id).ok_or_else(gone)?;
            reader.rest.make_contiguous()[..=index].rotate_right(1);
            reader.open = Some(self.open_file(&reader.listing, &reader.rest[0], *at).await?);
        } else if reader.rest.is_empty()
            && reader.position.finished.is_empty()
            && self.watch.is_none()
        {
            return Err(refuse("there is no file to read".to_owned()));
        }
        Ok(reader)
    }

    async fn read(
        &self,
        reader: &mut FilesReader<T>,
        batch: &mut Batch<T>,
    ) -> Result<FilesPosition, Failure> {
        while let Some(period) = self.watch.filter(|_| reader.rest.is_empty()) {
            tokio::time::sleep(period).await;
            reader.list().await?;
        }
        if let Some(file) = reader.rest.front() {
            let open = match &mut reader.open {
                Some(open) => open,
                closed => closed
                    .insert(self.open_file(&reader.listing, file, FilePosition::default()).await?),
            };
            let at = match open {
                OpenFile::Text(rows) => rows.read(batch).await?,
                #[cfg(feature = "parquet")]
                OpenFile::Parquet(rows) => rows.read(batch).await?,
            };
            let read_bytes = (batch.progress.take().unwrap_or(0.0) * file.bytes as f64) as u64;
            if self.watch.is_none() {
                batch.report_progress(reader.done_bytes + read_bytes, reader.total_bytes);
            }
            reader.position.current = Some((file.id(), file.name.display().to_string(), at));
            if batch.ended {
                let content = match open {
                    OpenFile::Text(_) => (at.offset, at.checksum),
                    #[cfg(feature = "parquet")]
                    OpenFile::Parquet(rows) => rows.content,
                };
                reader.position.history().add(file, content);
                reader.done_bytes += file.bytes;
                (reader.position.current, reader.open) = (None, None);
                reader.rest.pop_front();
            }
        }
        batch.ended = reader.rest.is_empty() && self.watch.is_none();
        Ok(reader.position.clone())
    }

    fn is_bounded(&self) -> bool {
        self.watch.is_none()
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnce
    }
}

impl<T> fmt::Debug for FilesReader<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FilesReader").field("rest", &self.rest.len()).finish_non_exhaustive()
    }
}
