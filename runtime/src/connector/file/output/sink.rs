//! A sink of files in any format.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use standfast_replication::Generation;

use super::csv::CsvStyle;
use super::drafts::Drafts;
use super::encoder::{Encoder, Partition, partition_name};
use super::encoding::Encoding;
use super::publishing;
use crate::base::data::Data;
use crate::base::failure::Failure;
use crate::connector::blocking;
use crate::connector::file::{FileFormat, folder, io_failure};
use crate::dataflow::endpoint::{BatchId, Guarantee, Records, Recovery, Sink};

pub(super) const GATHER: Duration = Duration::from_millis(100);

/// Writes records to files in a folder, exactly once. With the feature `s3`, that may be an `s3://`
/// URL.
///
/// A file appears whole, and never changes. A task's files sort by name in the order in which they
/// were written. Unless it [rolls](Self::roll_every) otherwise, there is one for each checkpoint, or
/// with `commit = "replicated"` about one every 100 ms. Each sink needs a folder of its own, and
/// refuses one that holds another job's files, or later files than its store knows of. A record
/// that the format cannot hold is a poison record.
///
/// ```
/// # use standfast::{Config, FileSink, IterSource, Job, block_on};
/// #[derive(Clone, serde::Serialize, serde::Deserialize)]
/// struct Sale {
///     shop: String,
///     cents: u32,
/// }
///
/// # let (job, folder) = (Job::new("example"), tempfile::tempdir()?);
/// let sales = job.source("sales", IterSource::new([Sale { shop: "a/b".into(), cents: 5 }]));
/// let files = FileSink::csv(folder.path()).partition_by("shop", |sale: &Sale| sale.shop.clone());
/// sales.sink("files", files);
/// block_on(block_on(job.start(Config::new()))?.wait())?;
///
/// let file = std::fs::read_dir(folder.path().join("shop=a%2Fb"))?.next().unwrap()?;
/// assert_eq!(std::fs::read_to_string(file.path())?, "shop,cents\na/b,5\n");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct FileSink<T> {
    place: PathBuf,
    format: FileFormat,
    style: CsvStyle,
    most_bytes: u64,
    period: Option<Duration>,
    partitions: Vec<Partition<T>>,
}

/// The files that a task is writing.
#[derive(Debug)]
pub struct FileWriter {
    /// Lent to the thread that writes.
    drafts: Option<Drafts>,
    encoding: Arc<Encoding>,
    /// The files of generations before this one may be gone.
    needed_from: Generation,
}

impl<T: Data> FileSink<T> {
    fn new(place: PathBuf, format: FileFormat) -> Self {
        let (style, partitions) = Default::default();
        Self { place, format, style, most_bytes: u64::MAX, period: None, partitions }
    }

    /// `*.jsonl` files in `folder`, which is created if need be.
    pub fn json_lines(folder: impl Into<PathBuf>) -> Self {
        Self::new(folder.into(), FileFormat::JsonLines)
    }

    /// `*.csv` files, each with a header. A record must be a struct or a map, and a value that is
    /// nested is written as JSON. One with a field that the header lacks begins a new file.
    pub fn csv(folder: impl Into<PathBuf>) -> Self {
        Self::new(folder.into(), FileFormat::Csv)
    }

    /// `*.parquet` files, compressed with Snappy. A record must be a struct, whose fields become the
    /// columns.
    #[cfg(feature = "parquet")]
    pub fn parquet(folder: impl Into<PathBuf>) -> Self {
        Self::new(folder.into(), FileFormat::Parquet)
    }

    /// In CSV, writes `None` as `text`, and not as nothing.
    pub fn null(mut self, text: &str) -> Self {
        text.clone_into(&mut self.style.null);
        self
    }

    /// In CSV, puts `'` before text that a spreadsheet would run as a formula, such as `=1+1` or `@name`.
    /// Numbers stay as they are. This is the default.
    pub fn guard_formulas(mut self) -> Self {
        self.style.is_raw = false;
        self
    }

    /// In CSV, writes all text as it is, for files that only programs read.
    pub fn raw_cells(mut self) -> Self {
        self.style.is_raw = true;
        self
    }

    /// Goes on in a new file once one has `bytes`. For Parquet, that is an estimate.
    pub fn roll_at(self, bytes: u64) -> Self {
        Self { most_bytes: bytes, ..self }
    }

    /// Keeps files open for `period`, whatever checkpoints pass. Their records are held meanwhile, so
    /// files also end when those reach a quarter of `limits.outbox_bytes`, and when the job does.
    pub fn roll_every(self, period: Duration) -> Self {
        Self { period: Some(period), ..self }
    }

    /// Puts each record into the folder `name=value`, as Hive, Spark and DuckDB read them. All but
    /// ASCII letters, digits and `-_.` is escaped as in a URL. A second call adds a level below.
    pub fn partition_by(
        mut self,
        name: &str,
        value_of: impl Fn(&T) -> String + Send + Sync + 'static,
    ) -> Self {
        self.partitions.push((partition_name(name), Arc::new(value_of)));
        self
    }
}

impl FileWriter {
    async fn with<R: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Drafts) -> Result<R, Failure> + Send + 'static,
    ) -> Result<R, Failure> {
        let mut drafts =
            self.drafts.take().ok_or_else(|| Failure::transient("an earlier write failed"))?;
        let (outcome, drafts) = blocking(move || Ok((work(&mut drafts), drafts))).await?;
        self.drafts = Some(drafts);
        outcome
    }

    /// See [`Drafts::prepare`].
    pub(super) async fn prepare(
        &mut self,
        batch: BatchId,
        at_least_one: bool,
    ) -> Result<Vec<String>, Failure> {
        self.with(move |drafts| {
            drafts.prepare(batch, at_least_one).map_err(|it| failure_in(drafts, it))
        })
        .await
    }
}

fn failure_in(drafts: &Drafts, error: std::io::Error) -> Failure {
    io_failure(&drafts.folder.locate(Path::new("")))(error)
}

impl<T: Data> Sink<T> for FileSink<T> {
    type Writer = FileWriter;
    type Token = Vec<String>;

    async fn open(&self, recovery: &Recovery) -> Result<FileWriter, Failure> {
        // A savepoint names its last files for ever, wherever they have gone since.
        let needed_from =
            if recovery.accepts_rollback { recovery.fence.generation } else { Generation(0) };
        let encoding =
            Arc::new(Encoding::new::<T>(self.format, &self.style).map_err(Failure::fatal)?);
        let (place, levels, recovery) =
            (self.place.clone(), 1 + self.partitions.len(), recovery.clone());
        let folder = blocking(move || {
            let folder = folder::open(&place)?;
            publishing::recover(&*folder, levels, &recovery).map(|()| folder)
        });
        Ok(FileWriter {
            drafts: Some(Drafts::new(folder.await?, encoding.clone(), self.most_bytes)),
            encoding,
            needed_from,
        })
    }

    async fn write(&self, writer: &mut FileWriter, records: Records<T>) -> Result<(), Failure> {
        let encoder = Encoder {
            encoding: writer.encoding.clone(),
            partitions: self.partitions.clone(),
            rolls: self.most_bytes < u64::MAX,
        };
        let (batch, encoded) = (records.batch(), encoder.encode_all(records).await?);
        let writing = writer.with(move |drafts| {
            let added =
                encoded.iter().try_for_each(|(folder, pieces)| drafts.add(batch, folder, pieces));
            added.map_err(|error| failure_in(drafts, error))
        });
        writing.await
    }

    async fn prepare(
        &self,
        writer: &mut FileWriter,
        batch: BatchId,
    ) -> Result<Vec<String>, Failure> {
        writer.prepare(batch, false).await
    }

    async fn commit(
        &self,
        writer: &mut FileWriter,
        batch: BatchId,
        names: &Vec<String>,
    ) -> Result<(), Failure> {
        let (names, may_be_gone) = (names.clone(), batch.fence.generation < writer.needed_from);
        writer
            .with(move |drafts| publishing::publish(&*drafts.folder, batch, &names, may_be_gone))
            .await
    }

    fn gather(&self) -> Duration {
        GATHER
    }

    fn batch_time(&self) -> Option<Duration> {
        self.period
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnce
    }
}

impl<T> fmt::Debug for FileSink<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileSink")
            .field("place", &self.place)
            .field("format", &self.format)
            .finish_non_exhaustive()
    }
}
