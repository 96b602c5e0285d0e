//! The trait for sources.

use std::fmt;

use super::Guarantee;
use crate::base::data::{Data, Part};
use crate::base::error::excerpt;
use crate::base::event::DeadLetter;
use crate::base::failure::Failure;
use crate::base::recycling::Recycler;
use crate::base::time::Timestamp;
use crate::dataflow::flow::Columns;

/// Somewhere that records can be read from, and read again from a saved position.
///
/// The runtime pulls. It keeps the position with the task's state, and opens the source there after
/// a failure. Calls run on a worker thread inside a tokio runtime, and must not block it. A call
/// is dropped if its replica dies.
///
/// The `Position` and `Reader` of the built-in sources are not part of the API, and may change in
/// any release. To wrap one, name them as `<S as Source>::Position`.
///
/// ```
/// use standfast::{Batch, Failure, Part, Source};
///
/// struct Countdown(u64);
///
/// impl Source for Countdown {
///     type Record = u64;
///     type Position = u64;
///     type Reader = u64;
///
///     async fn open(&self, done: u64, _: Part) -> Result<u64, Failure> {
///         Ok(done)
///     }
///
///     async fn read(&self, done: &mut u64, batch: &mut Batch<u64>) -> Result<u64, Failure> {
///         while *done < self.0 && !batch.is_full() {
///             batch.push(self.0 - *done);
///             *done += 1;
///         }
///         if *done == self.0 {
///             batch.end();
///         }
///         Ok(*done)
///     }
/// }
/// ```
pub trait Source: Send + Sync + 'static {
    /// What it gives.
    type Record: Data;
    /// Where a task stands in it. The default is the beginning.
    type Position: Data + Default;
    /// What it takes to read, such as a connection. It is dropped after any failure.
    type Reader: Send + 'static;

    /// Prepares to read `part`'s share from `position` on. If that position can no longer be
    /// read, or belongs to another input, fail: never skip.
    fn open(
        &self,
        position: Self::Position,
        part: Part,
    ) -> impl Future<Output = Result<Self::Reader, Failure>> + Send;

    /// Waits for records, adds some to `batch`, and returns the position after them. If it fails,
    /// the batch is dropped.
    fn read(
        &self,
        reader: &mut Self::Reader,
        batch: &mut Batch<Self::Record>,
    ) -> impl Future<Output = Result<Self::Position, Failure>> + Send;

    /// Whether several tasks can each read a share. If so, it gets the job's parallelism.
    fn is_parallel(&self) -> bool {
        false
    }

    /// Whether it gives records their time and has watermarks of its own, through
    /// [`Batch::push_at`] and [`Batch::advance_watermark`].
    fn has_event_time(&self) -> bool {
        false
    }

    /// The position for `part`, given those of all tasks under another parallelism. `None`, the
    /// default, refuses the change.
    fn rescale(&self, old: &[Self::Position], part: Part) -> Option<Self::Position> {
        let _ = (old, part);
        None
    }

    /// `part` will never again be opened before `position`, so earlier records can be let go.
    fn on_durable(&self, position: &Self::Position, part: Part) {
        let _ = (position, part);
    }

    /// Whether its input ends. [`Keyed::process_with`](crate::Keyed::process_with) loads updates that
    /// end before it takes a record.
    fn is_bounded(&self) -> bool {
        false
    }

    /// The best that a job with this source can promise. Say [`Guarantee::ExactlyOnce`] if every position
    /// can be read again, and gives the same records. The default claims nothing.
    fn guarantee(&self) -> Guarantee {
        Guarantee::BestEffort
    }
}

/// The records of one [`Source::read`].
pub struct Batch<T> {
    pub(crate) columns: Columns<T>,
    pub(super) recycler: Recycler<T>,
    /// The weight of the records, and of what was rejected.
    bytes: usize,
    pub(crate) rejected: Vec<DeadLetter>,
    pub(crate) watermark: Option<Timestamp>,
    pub(crate) idle: bool,
    pub(crate) ended: bool,
    pub(crate) wants_checkpoint: bool,
    pub(crate) lag: Option<u64>,
    pub(crate) progress: Option<f64>,
    most_bytes: usize,
    most_records: usize,
}

impl<T: Data> Batch<T> {
    /// An empty batch that is full at about `most_bytes`. The runtime makes these; make your own
    /// to read a source's records in a test, or in a source that wraps it.
    pub fn new(most_bytes: usize) -> Self {
        Self {
            columns: Columns::default(),
            recycler: Recycler::default(),
            bytes: 0,
            rejected: Vec::new(),
            watermark: None,
            idle: false,
            ended: false,
            wants_checkpoint: false,
            lag: None,
            progress: None,
            most_bytes,
            most_records: usize::MAX,
        }
    }

    /// Adds a record.
    #[inline]
    pub fn push(&mut self, record: T) {
        self.push_at(record, Timestamp::MIN);
    }

    /// Adds a record with its event time. See [`Source::has_event_time`].
    #[inline]
    pub fn push_at(&mut self, record: T, time: Timestamp) {
        self.recycler.free_one();
        self.bytes += self.columns.push(record, time);
    }

    /// Says that after this batch no record before `time` is expected. Say it again after each
    /// `open`, as the position does not hold it.
    pub fn advance_watermark(&mut self, time: Timestamp) {
        self.watermark = self.watermark.max(Some(time));
    }

    /// Says that this task should hold no window back, until it gives a record again.
    pub fn idle(&mut self) {
        self.idle = true;
    }

    /// Reports something that cannot be decoded. The poison policy decides what becomes of it.
    pub fn reject(&mut self, position: impl fmt::Display, text: &str, cause: impl fmt::Display) {
        let letter = DeadLetter {
            operator: String::new(),
            position: position.to_string(),
            record: excerpt(text, 4096),
            cause: excerpt(&cause.to_string(), 1000),
        };
        self.bytes += size_of::<DeadLetter>() + letter.record.len() + letter.cause.len();
        self.rejected.push(letter);
    }

    /// Says that the input ends with this batch.
    pub fn end(&mut self) {
        self.ended = true;
    }

    /// Says that the source cannot go on until [`Source::on_durable`] lets it free something.
    pub fn request_checkpoint(&mut self) {
        self.wants_checkpoint = true;
    }

    /// Says how many records this task has yet to read, for monitoring.
    pub fn report_lag(&mut self, records: u64) {
        self.lag = Some(records);
    }

    /// Says that this task has read `done` of `total`, in any unit. It is for
    /// [`Snapshot::progress`](crate::Snapshot::progress).
    pub fn report_progress(&mut self, done: u64, total: u64) {
        self.progress = Some(if done < total { done as f64 / total as f64 } else { 1.0 });
    }

    /// Whether it is time to return. Adding more is allowed, but weakens the byte budget.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.bytes >= self.most_bytes || self.len() >= self.most_records
    }

    /// Makes the batch full at `records`, for a source that paces another.
    pub fn limit(&mut self, records: usize) {
        self.most_records = self.most_records.min(records);
    }

    /// How many records were added or rejected.
    #[inline]
    pub fn len(&self) -> usize {
        self.columns.records().len() + self.rejected.len()
    }

    /// Whether none was.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether [`Self::end`] was called.
    pub fn has_ended(&self) -> bool {
        self.ended
    }

    /// The records that were added.
    pub fn records(&self) -> impl Iterator<Item = &T> {
        self.columns.records().iter()
    }

    /// An empty batch with the room that this one has left, for another thread to fill.
    pub(crate) fn rest(&mut self) -> Self {
        let (most_records, most_bytes) = self.room();
        let recycler = std::mem::take(&mut self.recycler);
        let mut rest = Self { most_records, recycler, ..Self::new(most_bytes) };
        if self.is_empty() {
            std::mem::swap(&mut self.columns, &mut rest.columns);
        }
        rest
    }

    /// Takes that back, with its records, its end and its progress.
    pub(crate) fn append(&mut self, rest: Self) {
        if self.is_empty() {
            self.columns = rest.columns;
        } else {
            for record in rest.records() {
                self.columns.push(record.clone(), Timestamp::MIN);
            }
        }
        self.rejected.extend(rest.rejected);
        (self.bytes, self.recycler) = (self.bytes + rest.bytes, rest.recycler);
        (self.ended, self.progress) = (self.ended || rest.ended, rest.progress.or(self.progress));
    }

    /// How many more records may be added, and roughly how many bytes.
    pub(crate) fn room(&self) -> (usize, usize) {
        (self.most_records.saturating_sub(self.len()), self.most_bytes.saturating_sub(self.bytes))
    }
}

impl<T> fmt::Debug for Batch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("records", &self.columns.records().len())
            .finish_non_exhaustive()
    }
}
