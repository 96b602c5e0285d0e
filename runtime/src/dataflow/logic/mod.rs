//! What heads a task: a source, an operator, an async call, a sink, or nothing at all.

mod callers;
mod clock;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use standfast_replication::{CheckpointId, EntryIndex, Fence, Inbox, JobRecord, Outbox, Time};

pub(crate) use self::callers::Callers;
pub(crate) use self::clock::EventClock;
use crate::base::codec::{self, Packet};
use crate::base::config::{Commit, Config};
use crate::base::data::{Data, Part};
use crate::base::error::{Error, ErrorKind, Result, fail};
use crate::base::event::DeadLetter;
use crate::base::sync::Signal;
use crate::base::time::{Timestamp, WallClock};
use crate::dataflow::flow::{Chunk, Flow, Mark, Next, Outlet, StepCommand};
use crate::dataflow::question::{Question, Read};
use crate::dataflow::signature::Signature;
use crate::dataflow::state::{AnyTable, Shelf};

/// What logic is told when it is made.
pub(crate) struct Setup<'a> {
    pub(crate) name: &'a str,
    pub(crate) config: &'a Config,
    pub(crate) commit: Commit,
    /// Whether its input is routed by key.
    pub(crate) keyed: bool,
    /// Whether any record of the job is given an event time.
    pub(crate) timed: bool,
    pub(crate) idle_after: Option<Duration>,
    pub(crate) part: Part,
    /// How many output channels the task has.
    pub(crate) outputs: usize,
    /// Whether it runs in a shape of stored format 1, where a sink has no way to `dead_letters`.
    pub(crate) loses_letters: bool,
    pub(crate) job: u64,
    pub(crate) job_name: &'a str,
    pub(crate) awaited: Awaited,
    /// How long a failing connector is retried.
    pub(crate) retry_for: Duration,
    /// Whether the operator is one of the library's own.
    pub(crate) is_built_in: bool,
    pub(crate) sift: Sift,
}

/// The table that a task waits for, if any.
#[derive(Clone, Debug, Default)]
pub(crate) struct Awaited {
    /// The input channels that bring it. They are the last.
    pub(crate) channels: Range<usize>,
    /// Whether leaving the other channels alone until then can hold up no table that it waits for.
    pub(crate) may_block: bool,
}

/// A task's share of the job's record counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub(crate) records_in: u64,
    /// It may wrap below zero: after a rescale, a task withdraws records that another has counted.
    pub(crate) records_out: u64,
    pub(crate) late: u64,
    pub(crate) dead_letters: u64,
    #[serde(default, skip_serializing_if = "standfast_replication::is_default")]
    pub(crate) unfired_timers: u64,
}

impl Counters {
    /// The records out, as far as these counts alone can say.
    pub(crate) fn shown_out(&self) -> u64 {
        self.records_out.cast_signed().max(0).cast_unsigned()
    }
}

impl std::iter::Sum for Counters {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, more| Self {
            records_in: sum.records_in + more.records_in,
            records_out: sum.records_out.wrapping_add(more.records_out),
            late: sum.late + more.late,
            dead_letters: sum.dead_letters + more.dead_letters,
            unfired_timers: sum.unfired_timers + more.unfired_timers,
        })
    }
}

/// What logic works with while it processes elements. On every replica it is the same.
pub(crate) struct Turn<'a> {
    pub(crate) flow: &'a mut Flow,
    pub(crate) letters: &'a mut Next<DeadLetter>,
    /// Records that the logic gave up on. The policy decides what becomes of them.
    pub(crate) rejected: &'a mut Vec<DeadLetter>,
    pub(crate) counters: &'a mut Counters,
    pub(crate) clock: &'a EventClock,
    pub(crate) now: Timestamp,
    /// Only while questions are served: the primary's steady clock.
    pub(crate) steady: Time,
    pub(crate) random: &'a mut fastrand::Rng,
    pub(crate) signal: &'a Signal,
    pub(crate) batch_bytes: usize,
}

impl Turn<'_> {
    /// Whether to stop before the next record. Where a replica stops has no effect on its results.
    #[inline]
    pub(crate) fn is_over(&self) -> bool {
        self.flow.pause || self.flow.bytes >= self.batch_bytes || self.signal.is_raised()
    }

    pub(crate) fn forward(&mut self, outlet: &mut dyn Outlet, mark: Mark) {
        outlet.apply(&mut StepCommand::Mark(mark, self.flow));
        self.letters.apply(&mut StepCommand::Mark(mark, self.flow));
    }

    /// Passes the records at the front of `chunk` on as they are.
    pub(crate) fn relay<T: Data>(
        &mut self,
        chunk: &Chunk,
        limit: usize,
        next: &mut Next<T>,
    ) -> Result<Consumed> {
        self.each(chunk, limit, |record: &T, time, turn| {
            next.emit_borrowed(record, time, turn.flow)
        })
    }

    /// Hands `process` the records at the front of `chunk`, until a mark or the end of the turn.
    #[inline]
    pub(crate) fn each<T: Data>(
        &mut self,
        chunk: &Chunk,
        limit: usize,
        mut process: impl FnMut(&T, Timestamp, &mut Self),
    ) -> Result<Consumed> {
        let stretch = chunk.stretch::<T>()?;
        let (records, mark) = stretch.front();
        let records = &records[..records.len().min(limit)];
        for (index, record) in records.iter().enumerate() {
            codec::prefetch(records.get(index + codec::AHEAD));
            process(record, stretch.time(index), self);
            if self.is_over() {
                return Ok(Consumed { count: index + 1, mark: None });
            }
        }
        let mark = mark.filter(|_| records.len() < limit);
        Ok(Consumed { count: records.len() + usize::from(mark.is_some()), mark })
    }
}

/// How many elements were taken, and the last of them if it was a mark.
pub(crate) struct Consumed {
    pub(crate) count: usize,
    pub(crate) mark: Option<Mark>,
}

/// How far logic came with a question.
pub(crate) enum Served {
    /// The outcome, which may leave once all that the task has done so far is committed.
    Done(Result<Packet>),
    /// Ask again at once.
    Partly,
    /// Ask again when something has happened.
    NotYet,
}

impl Served {
    pub(crate) fn with<T: Data>(value: T) -> Self {
        Self::Done(Ok(Packet::new(value)))
    }
}

/// What comes back from a call to the outside world.
pub(crate) type Answer = Box<dyn Any + Send>;

/// A primary's logic's view of the outside world.
pub(crate) struct IoContext<'a> {
    pub(crate) now: Time,
    pub(crate) wall: &'a WallClock,
    pub(crate) record: &'a JobRecord,
    pub(crate) fence: Fence,
    /// The entry that a change to state will be in.
    pub(crate) open_entry: EntryIndex,
    /// The entry that holds the latest change to state.
    pub(crate) last_change: EntryIndex,
    /// What is in this entry or an earlier one may be acted on.
    pub(crate) committed: EntryIndex,
    /// The last checkpoint that the task cut.
    pub(crate) last_cut: CheckpointId,
    /// The job is stopping, and state must stay as it was at the last cut.
    pub(crate) frozen: bool,
    /// The task waits to cut.
    pub(crate) cutting: bool,
    /// The end of input has been passed on.
    pub(crate) ended: bool,
    /// The task's own queue, which it consumes before any channel.
    pub(crate) backlog: &'a mut Inbox<Chunk>,
    /// A sink's records that no token covers yet.
    pub(crate) staged: Option<&'a mut Outbox<Chunk>>,
    pub(crate) counters: &'a mut Counters,
    pub(crate) rejected: &'a mut Vec<DeadLetter>,
    pub(crate) requests: &'a mut IoRequests,
}

/// The part of [`IoContext`] that only the primary knows.
pub(crate) struct PrimaryView<'a> {
    pub(crate) now: Time,
    pub(crate) record: &'a JobRecord,
    pub(crate) committed: EntryIndex,
    pub(crate) frozen: bool,
    pub(crate) cutting: bool,
    pub(crate) requests: &'a mut IoRequests,
}

/// What logic asks of its primary.
#[derive(Default)]
pub(crate) struct IoRequests {
    pub(crate) calls: Vec<BoxFuture<'static, Answer>>,
    /// Errors that are being retried.
    pub(crate) retries: Vec<String>,
    /// State changed, so an entry is due.
    pub(crate) changed: bool,
    /// There is work to do now that there was not before.
    pub(crate) again: bool,
    /// A sink will have no more dead letters.
    pub(crate) ends_letters: bool,
}

impl IoRequests {
    pub(crate) fn call<T: Send + 'static>(
        &mut self,
        call: impl Future<Output = T> + Send + 'static,
    ) {
        self.calls.push(Box::pin(async move { Box::new(call.await) as Answer }));
    }
}

/// What logic is waiting for. The default is nothing.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LogicStatus {
    /// Its first attempt to reach the outside world has not returned.
    pub(crate) opening: bool,
    /// It holds records that it has yet to pass on.
    pub(crate) holds_records: bool,
    pub(crate) holds_tokens: bool,
    pub(crate) holds_old_tokens: bool,
    pub(crate) wants_checkpoint: bool,
    /// It takes no input until a checkpoint completes.
    pub(crate) starved: bool,
    /// It is frozen, and cannot commit its output without changing its state.
    pub(crate) refused: bool,
    pub(crate) deadline: Option<Time>,
}

/// Decides which restored records a task keeps, by their key group if they have one.
pub(crate) type KeepRecord<'a> = &'a dyn Fn(Option<usize>) -> bool;
pub(crate) type RewriteMark<'a> = &'a mut dyn FnMut(Mark) -> Vec<Mark>;

/// [`Logic::sift`], as the routing of a task's input has it.
pub(crate) type Sift = fn(&Chunk, KeepRecord<'_>, RewriteMark<'_>) -> Result<Chunk>;

/// All of a logic's replicated state is in its tables.
pub(crate) trait Logic: Any + Send {
    fn table(&mut self, _index: usize) -> Option<&mut dyn AnyTable> {
        None
    }

    fn outlet(&mut self) -> &mut dyn Outlet;

    fn accepts_input(&self) -> bool {
        true
    }

    /// While its table is loading: the channels that it takes input from.
    fn loading(&self) -> Option<Range<usize>> {
        None
    }

    /// The watermark that the task may not pass for now. Logic that changes it asks for a pause.
    fn ceiling(&self) -> Option<Timestamp> {
        None
    }

    /// Takes at least one element from the front of `chunk`.
    fn consume(&mut self, chunk: &Chunk, limit: usize, turn: &mut Turn<'_>) -> Result<Consumed>;

    /// Passes on a mark, which all inputs have now reached.
    fn forward(&mut self, mark: Mark, turn: &mut Turn<'_>) {
        turn.forward(self.outlet(), mark);
    }

    /// Before [`Self::is_due`]: some key groups have come this far in event time.
    fn reach(&mut self, _furthest: Timestamp) {}

    /// Whether there is work to do before any more input, such as a timer to fire.
    fn is_due(&self, _clock: &EventClock, _now: Timestamp) -> bool {
        false
    }

    /// Does one piece of the work that is due.
    fn fire(&mut self, _turn: &mut Turn<'_>) {}

    /// Drops the piece of work that [`Self::fire`] would do, and describes it.
    fn skip_due(&mut self, _clock: &EventClock) -> String {
        String::new()
    }

    /// The first record of `chunk`, for people.
    fn describe(&self, chunk: &Chunk) -> String;

    /// Only on a primary: starts calls, and takes in their results.
    fn drive(&mut self, _outside: &mut IoContext<'_>) -> Result<LogicStatus> {
        Ok(LogicStatus::default())
    }

    /// How many records a source has yet to read, if it has said so.
    fn lag(&self) -> Option<u64> {
        None
    }

    /// How much of its input a source has read, from 0 to 1, if it has said so.
    fn progress(&self) -> Option<f64> {
        None
    }

    /// A call has returned.
    fn answer(&mut self, _answer: Answer) {}

    /// Only on a primary, between records: grants a wish that may change state. With
    /// `has_backlog`, older input is waiting.
    fn serve(&mut self, _question: &Question, _has_backlog: bool, _turn: &mut Turn<'_>) -> Served {
        Served::Done(Err(Error::new(ErrorKind::Request, "it takes no requests")))
    }

    /// The state of `key`, as a list of at most one.
    fn state(&self, _key: &Packet) -> Result<Packet> {
        fail!(Request, "it has no keyed state to query")
    }

    /// Only on a primary: looks at state.
    fn read(&mut self, _read: &Read) -> Result<Served> {
        fail!(Request, "it has no keyed state to query")
    }

    /// Only in a rig: the place of the broadcast state, which from now on is made when it is used.
    fn open_broadcast(&mut self) -> Option<&mut Option<Box<dyn AnyTable>>> {
        None
    }

    /// Takes over its share of the state of the operator's old tasks, after a rescale.
    fn adopt(&mut self, _old: Vec<(Part, Box<dyn Logic>)>) -> Result<()> {
        Ok(())
    }

    /// The state has been restored for a new generation. `published` is whether the tokens in it
    /// are known to be committed, and `stored` is what it was stored under.
    fn restart(&mut self, _published: bool, _stored: Option<&Signature>) {}

    /// Whether every key that it holds is one that `part` owns.
    fn has_only_keys_of(&self, _part: Part) -> bool {
        true
    }

    /// Filters restored input. See [`Chunk::sift`].
    fn sift(&self, chunk: &Chunk, keep: KeepRecord<'_>, mark: RewriteMark<'_>) -> Result<Chunk>;
}

impl dyn Logic {
    /// Puts its tables under a budget.
    pub(crate) fn attach(&mut self, shelf: Shelf) -> Arc<Shelf> {
        let shelf = Arc::new(shelf);
        self.each_table(|table| table.attach(shelf.clone()));
        shelf
    }

    pub(crate) fn named_table(&mut self, name: &str) -> Result<&mut dyn AnyTable> {
        let is_it = |index| self.table(index).map(|table| table.name() == name);
        let index = (0..).map_while(is_it).position(|is_it| is_it);
        match index.and_then(|index| self.table(index)) {
            Some(table) => Ok(table),
            None => fail!(Incompatible, "it no longer declares the state `{name}`"),
        }
    }

    pub(crate) fn each_table(&mut self, mut visit: impl FnMut(&mut dyn AnyTable)) {
        let mut index = 0;
        while let Some(table) = self.table(index) {
            visit(table);
            index += 1;
        }
    }
}

/// The old tasks that [`Logic::adopt`] is given, as the type that they are.
pub(crate) fn predecessors<L: Logic>(old: Vec<(Part, Box<dyn Logic>)>) -> Vec<(Part, Box<L>)> {
    let typed = |(part, logic)| Some((part, (logic as Box<dyn Any>).downcast().ok()?));
    old.into_iter().filter_map(typed).collect()
}

/// Gives stateless steps a task of their own.
pub(crate) struct Relay<T> {
    next: Next<T>,
}

impl<T> Relay<T> {
    pub(crate) fn new(next: Next<T>) -> Self {
        Self { next }
    }
}

impl<T: Data> Logic for Relay<T> {
    fn outlet(&mut self) -> &mut dyn Outlet {
        &mut *self.next
    }

    fn consume(&mut self, chunk: &Chunk, limit: usize, turn: &mut Turn<'_>) -> Result<Consumed> {
        turn.relay(chunk, limit, &mut self.next)
    }

    fn describe(&self, chunk: &Chunk) -> String {
        chunk.describe::<T>()
    }

    fn sift(&self, chunk: &Chunk, keep: KeepRecord<'_>, mark: RewriteMark<'_>) -> Result<Chunk> {
        chunk.sift::<T>(|_| keep(None), mark)
    }
}
