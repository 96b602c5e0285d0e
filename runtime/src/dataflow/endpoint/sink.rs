//! The trait for sinks.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use standfast_replication::{Fence, Position};

use super::Guarantee;
use crate::base::codec;
use crate::base::data::{Data, Part};
use crate::base::error::{Error, excerpt, fail};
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

    /// With [`Commit::Replicated`](crate::Commit::Replicated): how long to gather records before
    /// preparing. The default is not at all.
    fn gather(&self) -> Duration {
        Duration::ZERO
    }

    /// The best that a job with this sink can promise.
    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnce
    }
}

/// Names a batch, among those of all sinks and jobs. A task's later batches compare as greater.
///
/// Its text has only digits, `a` to `f` and `-`, sorts like the id itself, and parses back.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BatchId {
    pub(crate) job: u64,
    pub(crate) task: usize,
    pub(crate) fence: Fence,
    pub(crate) first: Position,
}

impl BatchId {
    /// The [`Recovery::job`] of the sink that made it.
    pub fn job(&self) -> u64 {
        self.job
    }

    /// The sink task that made it.
    pub fn task(&self) -> usize {
        self.task
    }
}

/// What the ids of `sink` begin with, in the job whose store has the number `store`.
pub(super) fn job_of_sink(store: u64, sink: &str) -> u64 {
    codec::digest(&(store, sink))
}

impl fmt::Display for BatchId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { job, task, fence: Fence { generation, epoch }, first } = self;
        write!(f, "{job:016x}-{task:03}-{:08}-{:08}-{:016}", generation.0, epoch.0, first.0)
    }
}

impl fmt::Debug for BatchId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for BatchId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let [job, task, generation, epoch, first] = text.splitn(5, '-').collect::<Vec<_>>()[..]
            else {
                return None;
            };
            let mut fence = Fence::default();
            (fence.generation.0, fence.epoch.0) = (generation.parse().ok()?, epoch.parse().ok()?);
            let (job, first) = (u64::from_str_radix(job, 16).ok()?, Position(first.parse().ok()?));
            Some(Self { job, task: task.parse().ok()?, fence, first })
        };
        match parse() {
            Some(id) => Ok(id),
            None => fail!(Encoding, "{:?} is not a batch id", excerpt(text, 100)),
        }
    }
}

/// Names a record, among those of all sinks and jobs. The same id always comes with the same record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RecordId {
    job: u64,
    task: usize,
    generation: u64,
    position: u64,
}

impl fmt::Display for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-{}-{}-{}", self.job, self.task, self.generation, self.position)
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
        self.stretches().flat_map(|(_, stretch)| stretch.records)
    }

    /// The records, each with its id.
    pub fn with_ids(&self) -> impl Iterator<Item = (RecordId, &T)> + Send {
        let BatchId { job, task, fence, .. } = self.batch;
        let id = move |position| RecordId { job, task, generation: fence.generation.0, position };
        let numbered = self.stretches().flat_map(|(at, stretch)| (at.0..).zip(stretch.elements()));
        numbered.filter_map(move |(position, element)| Some((id(position), *element.record()?)))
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

/// What a sink's task knows of earlier batches when it opens.
#[derive(Clone, Debug)]
pub struct Recovery {
    pub(crate) name: String,
    /// The store's number, which all sinks of the job share.
    pub(crate) store: u64,
    pub(crate) job: u64,
    pub(crate) part: Part,
    pub(crate) fence: Fence,
    pub(crate) pending: Vec<BatchId>,
    /// The last batch of each task that this one answers for.
    pub(crate) latest: Vec<BatchId>,
    pub(crate) accepts_rollback: bool,
    /// Whether this primary has had the sink open before.
    pub(crate) reopens: bool,
}

impl Recovery {
    /// The sink's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Tells this sink of this job from any other sink, of the same job or another. It is the same
    /// in every run from one store, while the sink keeps its name.
    pub fn job(&self) -> u64 {
        self.job
    }

    /// Which of the sink's tasks this is. It also answers for each former task that it
    /// [owns](Part::owns).
    pub fn part(&self) -> Part {
        self.part
    }

    /// Whether a batch that is not committed never will be, and is this task's to abort.
    pub fn is_abandoned(&self, batch: &BatchId) -> bool {
        self.answers_for(batch) && batch.fence <= self.fence && !self.pending.contains(batch)
    }

    /// Whether a committed batch is one that the task's state does not know of. The job would then
    /// repeat it, so the sink should refuse to open.
    ///
    /// It is false if the settings accept that, unless the store is a copy so old that new batches
    /// would not compare as greater than this one, and so would pass for committed.
    pub fn is_ahead(&self, batch: &BatchId) -> bool {
        self.hides_new_batches(batch) || (self.is_unknown(batch) && !self.accepts_rollback)
    }

    /// Whether the destination must hold earlier output of this job. If it holds none, it is the
    /// wrong one, and the sink should refuse to open. It is false if the settings accept that.
    pub fn expects_output(&self) -> bool {
        !self.latest.is_empty() && !self.accepts_rollback
    }

    /// Refuses a destination that has committed `batch`, if that [is ahead](Self::is_ahead).
    pub(crate) fn check_not_ahead(&self, batch: &BatchId) -> Result<(), Failure> {
        if self.hides_new_batches(batch) {
            return Err(Failure::fatal(
                "it holds later output than the store knows of, from a run that began after this \
                 copy of the store was made, so new output could be taken for that and be lost; \
                 use the latest store, or a new destination and `output.accept_rollback`",
            ));
        }
        if self.is_ahead(batch) {
            return Err(Failure::fatal(
                "it holds later output than the store knows of, and this run would repeat that; \
                 use the latest store, or set `output.accept_rollback`",
            ));
        }
        Ok(())
    }

    /// Whether a committed batch shows that another run has used this primary's fence, or a higher.
    ///
    /// A higher fence that appears between two openings is a successor's. A primary that is deposed
    /// before its first cannot tell, and may refuse: the supervisor no longer listens to it.
    fn hides_new_batches(&self, batch: &BatchId) -> bool {
        let is_successors = self.reopens && batch.fence > self.fence;
        self.is_unknown(batch) && batch.fence >= self.fence && !is_successors
    }

    fn is_unknown(&self, batch: &BatchId) -> bool {
        let known = self.latest.iter().any(|latest| latest.task == batch.task && batch <= latest);
        self.answers_for(batch) && !known
    }

    fn answers_for(&self, batch: &BatchId) -> bool {
        batch.job == self.job && self.part.owns(batch.task)
    }
}

#[cfg(test)]
mod tests {
    use standfast_replication::{Epoch, Generation};

    use super::*;
    use crate::internal::{batch_id, recovery};

    #[test]
    fn a_rollback_is_accepted_only_over_lower_fences_or_by_a_primary_that_sees_its_successor() {
        let fence =
            |generation, epoch| Fence { generation: Generation(generation), epoch: Epoch(epoch) };
        let known = batch_id(7, 0, fence(3, 2), 10);
        let strict = recovery(7, Part::new(0, 1), fence(3, 2), Vec::new(), vec![known]);
        let first = Recovery { accepts_rollback: true, ..strict.clone() };
        let again = Recovery { reopens: true, ..first.clone() };
        for (batch, expected) in [
            (known, [false, false, false]),
            (batch_id(8, 0, fence(9, 9), 0), [false, false, false]),
            (batch_id(7, 1, fence(2, 9), 0), [true, false, false]),
            (batch_id(7, 0, fence(3, 2), 11), [true, true, true]),
            (batch_id(7, 0, fence(3, 3), 0), [true, true, false]),
            (batch_id(7, 1, fence(4, 1), 0), [true, true, false]),
        ] {
            assert_eq!(
                [&strict, &first, &again].map(|it| it.is_ahead(&batch)),
                expected,
                "{batch}"
            );
        }
    }

    #[test]
    fn the_number_of_a_sink_is_fixed_by_the_format() {
        assert_eq!(job_of_sink(7, "out"), 11_192_683_168_951_279_084);
    }
}
