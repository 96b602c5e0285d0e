//! The trait for sinks.

use std::fmt;
use std::time::Duration;

use standfast_replication::{Position, Run, Weigh};

use super::{BatchId, Guarantee, RecordId, Recovery};
use crate::base::codec;
use crate::base::data::Data;
use crate::base::failure::Failure;
use crate::base::time::Timestamp;
use crate::dataflow::flow::{Chunk, Element, Stretch};

/// A destination that takes part in output commit.
///
/// Records are *written* into a batch, which is *prepared* into a token. The token becomes part
/// of the task's state. Once no failure can take it back, it is *committed*, and only then may
/// its records be seen. Most destinations fit one of [`Transactional`](crate::Transactional),
/// [`WriteAhead`](crate::WriteAhead), [`Idempotent`](crate::Idempotent) and
/// [`Retracting`](crate::Retracting), which ask for less.
///
/// Calls run one at a time, on a worker thread inside a tokio runtime, and must not block it.
/// After a failure the writer is dropped, the sink is opened again, and what was not prepared is
/// written again.
///
/// The `Writer` and `Token` of the built-in sinks and adapters are not part of the API, and may
/// change in any release. To wrap one, name them as `<S as Sink<T>>::Writer`.
///
/// ```
/// use std::sync::{Arc, Mutex};
///
/// use standfast::{BatchId, Config, Failure, IterSource, Job, Records, Recovery, Sink, block_on};
///
/// /// A total, kept together with the last batch that is in it. It is for one task.
/// #[derive(Clone, Default)]
/// struct Total(Arc<Mutex<(Option<BatchId>, u64)>>);
///
/// impl Sink<u64> for Total {
///     type Writer = u64;
///     type Token = u64;
///
///     async fn open(&self, _: &Recovery) -> Result<u64, Failure> {
///         Ok(0)
///     }
///
///     async fn write(&self, sum: &mut u64, records: Records<u64>) -> Result<(), Failure> {
///         *sum += records.iter().sum::<u64>();
///         Ok(())
///     }
///
///     async fn prepare(&self, sum: &mut u64, _: BatchId) -> Result<u64, Failure> {
///         Ok(std::mem::take(sum))
///     }
///
///     async fn commit(&self, _: &mut u64, batch: BatchId, sum: &u64) -> Result<(), Failure> {
///         let (last, total) = &mut *self.0.lock().map_err(Failure::fatal)?;
///         if *last < Some(batch) {
///             (*last, *total) = (Some(batch), *total + sum);
///         }
///         Ok(())
///     }
/// }
///
/// let (job, total) = (Job::new("sum"), Total::default());
/// job.source("numbers", IterSource::new(1..=100)).sink("total", total.clone());
/// block_on(block_on(job.start(Config::new()))?.wait())?;
/// assert_eq!(total.0.lock().unwrap().1, 5050);
/// # Ok::<(), standfast::Error>(())
/// ```
pub trait Sink<T>: Send + Sync + 'static {
    /// What it takes to write, such as a connection.
    type Writer: Send + 'static;
    /// All that a commit needs besides the batch's id, even in another process.
    type Token: Data;

    /// Prepares to write, and aborts every batch that [`Recovery::is_abandoned`].
    fn open(
        &self,
        recovery: &Recovery,
    ) -> impl Future<Output = Result<Self::Writer, Failure>> + Send;

    /// Adds records to the batch [`Records::batch`].
    ///
    /// If the destination will never take some of them, add none, and return
    /// [`Failure::refused`]. The writer is kept, and gets the others. A batch that this leaves
    /// empty is still prepared and committed.
    fn write(
        &self,
        writer: &mut Self::Writer,
        records: Records<T>,
    ) -> impl Future<Output = Result<(), Failure>> + Send;

    /// Ends the batch. From now on it must be possible to commit it, whatever fails.
    fn prepare(
        &self,
        writer: &mut Self::Writer,
        batch: BatchId,
    ) -> impl Future<Output = Result<Self::Token, Failure>> + Send;

    /// Makes a batch visible. A task's batches are committed in order, some of them more than
    /// once, and perhaps while a later one is being written. Committing an aborted batch must
    /// fail.
    fn commit(
        &self,
        writer: &mut Self::Writer,
        batch: BatchId,
        token: &Self::Token,
    ) -> impl Future<Output = Result<(), Failure>> + Send;

    /// For a sink whose `commit` may return [`Failure::refused`]: `token` without the records at
    /// these indices, which are in rising order, and those records as text. The batch is then
    /// committed with the new token. `None`, the default, fails the job.
    fn withdraw(
        &self,
        token: &Self::Token,
        refused: &[usize],
    ) -> Option<(Self::Token, Vec<String>)> {
        let _ = (token, refused);
        None
    }

    /// With [`Commit::Replicated`](crate::Commit::Replicated): how long to gather records before
    /// preparing. The default is not at all.
    fn gather(&self) -> Duration {
        Duration::ZERO
    }

    /// How long a batch is to stay open, through any checkpoints, which then store its records. It
    /// ends sooner if the job does, or if its records reach a quarter of `limits.outbox_bytes`. With
    /// `None`, the default, every checkpoint ends one.
    fn batch_time(&self) -> Option<Duration> {
        None
    }

    /// The best that a job with this sink can promise. Say [`Guarantee::ExactlyOnce`] if no record shows
    /// before its commit, and a repeated commit changes nothing. The default claims neither.
    fn guarantee(&self) -> Guarantee {
        Guarantee::AtLeastOnce
    }
}

/// The records of one [`Sink::write`]. There is at least one.
pub struct Records<T> {
    pub(crate) batch: BatchId,
    pub(crate) runs: Vec<(Position, Chunk)>,
    pub(crate) record: std::marker::PhantomData<fn() -> T>,
}

impl<T: Data> Records<T> {
    pub(crate) fn from_vec(batch: BatchId, at: Position, records: Vec<T>) -> Self {
        let elements = records.into_iter().map(|record| Element::Record(record, Timestamp::MIN));
        Self { batch, runs: vec![(at, Chunk::of(elements))], record: Default::default() }
    }

    /// The batch that they belong to.
    pub fn batch(&self) -> BatchId {
        self.batch
    }

    /// The records, in order.
    pub fn iter(&self) -> impl Iterator<Item = &T> + Send {
        self.stretches().flat_map(|(_, Stretch { records, .. })| {
            records.iter().enumerate().map(|(index, record)| {
                codec::prefetch(records.get(index + codec::AHEAD));
                record
            })
        })
    }

    /// The records, each with its id.
    pub fn with_ids(&self) -> impl Iterator<Item = (RecordId, &T)> + Send {
        let BatchId { job, task, fence, .. } = self.batch;
        let id = move |position| RecordId { job, task, generation: fence.generation.0, position };
        let numbered = self.stretches().flat_map(|(at, stretch)| (at.0..).zip(stretch.elements()));
        numbered.filter_map(move |(position, element)| Some((id(position), *element.record()?)))
    }

    pub(super) fn count(&self) -> u64 {
        self.stretches().map(|(_, stretch)| stretch.records.len() as u64).sum()
    }

    /// Them in order, in up to `most` shares that are each worth a thread.
    pub(crate) fn shares(&self, most: usize) -> impl Iterator<Item = Self> {
        const FEWEST_BYTES: usize = 64 << 10;
        let bytes: usize = self.runs.iter().map(|(_, chunk)| chunk.bytes()).sum();
        let runs = self.runs.len().div_ceil((bytes / FEWEST_BYTES).clamp(1, most)).max(1);
        self.runs.chunks(runs).map(|runs| Self { runs: runs.to_vec(), ..*self })
    }

    pub(super) fn again(&self) -> Self {
        Self { runs: self.runs.clone(), ..*self }
    }

    /// Leaves out the records with these ids, which are in rising order.
    pub(super) fn leave_out(&mut self, ids: impl Iterator<Item = RecordId>) {
        let mut gaps = ids.map(|id| id.position).peekable();
        for (at, chunk) in std::mem::take(&mut self.runs) {
            let mut from = 0;
            while from < chunk.count() {
                let gap = gaps.next_if(|&gap| gap < at.0 + chunk.count());
                let to = gap.map_or(chunk.count(), |gap| gap - at.0);
                self.runs.push((at + from, chunk.slice(from, to)));
                from = to + 1;
            }
        }
    }

    fn stretches(&self) -> impl Iterator<Item = (Position, Stretch<'_, T>)> + Send {
        // They were decoded when they were counted, so this cannot fail.
        self.runs.iter().filter_map(|(at, chunk)| Some((*at, chunk.stretch().ok()?)))
    }
}

impl<T> fmt::Debug for Records<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Records").field("batch", &self.batch).finish_non_exhaustive()
    }
}
