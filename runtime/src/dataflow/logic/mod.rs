//! What heads a task: a source, an operator, an async call, a sink, or nothing at all.

mod acting;
mod callers;
mod clock;
mod counters;
mod io;
mod parked;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use standfast_replication::Time;

pub(crate) use self::acting::Acting;
pub use self::acting::{ActorSnapshot, WaitingHandler};
pub(crate) use self::callers::Callers;
pub(crate) use self::clock::EventClock;
pub use self::counters::Counters;
pub(crate) use self::io::{CallResult, IoContext, IoRequests, LogicStatus, PrimaryView};
pub(crate) use self::parked::{Parked, Ticket};
use crate::base::codec::{self, Packet};
use crate::base::config::{Commit, Config};
use crate::base::data::{Data, Part};
use crate::base::error::{Result, fail};
use crate::base::event::DeadLetter;
use crate::base::sync::Signal;
use crate::base::time::Timestamp;
use crate::dataflow::flow::{Chunk, Flow, Mark, Next, Outlet, StepCommand};
use crate::dataflow::request::{Read, Request};
use crate::dataflow::signature::Signature;
use crate::dataflow::state::{AnyTable, DiskStore};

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
    /// For an actor: those that lead to each actor of the job.
    pub(crate) mail: Vec<Range<usize>>,
    /// Whether it runs in a shape of stored format 1, where a sink has no way to `dead_letters`.
    pub(crate) loses_letters: bool,
    pub(crate) job: u64,
    pub(crate) job_name: &'a str,
    pub(crate) effect_meter: &'a std::sync::Arc<crate::base::meter::RequestMeter>,
    pub(crate) awaited: Awaited,
    /// How long a failing connector is retried.
    pub(crate) retry_for: Duration,
    /// Whether the operator is one of the library's own.
    pub(crate) is_built_in: bool,
}

/// The table that a task waits for, if any.
#[derive(Clone, Debug, Default)]
pub(crate) struct Awaited {
    /// The input channels that bring it. They are the last.
    pub(crate) channels: Range<usize>,
    /// Whether leaving the other channels alone until then can hold up no table that it waits for.
    pub(crate) may_block: bool,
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
    /// Only a primary has any.
    pub(crate) parked: &'a mut Parked,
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

/// How far logic came with a request.
pub(crate) enum Served {
    /// The outcome, which may leave once all that the task has done so far is committed.
    Done(Result<Packet>),
    /// Ask again at once.
    Partly,
    /// Ask again when something has happened.
    NotYet,
    /// Keep it aside until this has happened.
    Later(Ticket),
}

impl Served {
    pub(crate) fn with<T: Data>(value: T) -> Self {
        Self::Done(Ok(Packet::new(value)))
    }
}

/// The head of a task. All of its replicated state is in its tables.
///
/// What only some kinds of task can do is in traits of their own, which the last methods give.
pub(crate) trait Logic: Restore + Any + Send {
    fn table(&mut self, _index: usize) -> Option<&mut dyn AnyTable> {
        None
    }

    /// Between strides, on every replica: tells its tables which rows have expired.
    fn expire(&mut self) {}

    fn outlet(&mut self) -> &mut dyn Outlet;

    fn accepts_input(&self) -> bool {
        true
    }

    /// Takes at least one element from the front of `chunk`.
    fn consume(&mut self, chunk: &Chunk, limit: usize, turn: &mut Turn<'_>) -> Result<Consumed>;

    /// Passes on a mark, which all inputs have now reached.
    fn forward(&mut self, mark: Mark, turn: &mut Turn<'_>) {
        turn.forward(self.outlet(), mark);
    }

    /// Only on a primary: starts calls, and takes in their results.
    fn drive(&mut self, _outside: &mut IoContext<'_>) -> Result<LogicStatus> {
        Ok(LogicStatus::default())
    }

    /// A call that [`Self::drive`] started has returned.
    fn take_result(&mut self, _result: CallResult) {}

    fn scheduled(&mut self) -> Option<&mut dyn Scheduled> {
        None
    }

    fn serving(&mut self) -> Option<&mut dyn Serving> {
        None
    }

    fn readable(&mut self) -> Option<&mut dyn Readable> {
        None
    }

    fn acting(&mut self) -> Option<&mut dyn Acting> {
        None
    }

    fn waiting(&self) -> Option<&dyn Waiting> {
        None
    }
}

/// Taking over stored state in a new generation.
pub(crate) trait Restore {
    /// Takes over its share of the state of the operator's old tasks, after a rescale.
    fn adopt(&mut self, _old: Vec<(Part, Box<dyn Logic>)>) -> Result<()> {
        Ok(())
    }

    /// The state has been restored. `published` is whether the tokens in it are known to be
    /// committed, and `stored` is the signature that it was stored under.
    fn restart(&mut self, _published: bool, _stored: Option<&Signature>) {}

    /// Whether every key that the logic holds is one that `part` owns.
    fn has_only_keys_of(&self, _part: Part) -> bool {
        true
    }
}

/// Logic with work that needs no input, such as a timer to fire.
pub(crate) trait Scheduled {
    /// Before [`Self::is_due`]: some key groups have come this far in event time.
    fn reach(&mut self, _furthest: Timestamp) {}

    /// Whether there is work to do before any more input.
    fn is_due(&self, clock: &EventClock, now: Timestamp) -> bool;

    /// Does one piece of the work that is due.
    fn fire(&mut self, turn: &mut Turn<'_>);

    /// Drops the piece of work that [`Self::fire`] would do, and describes it.
    fn skip_due(&mut self, clock: &EventClock) -> String;
}

/// What only a primary knows when a request comes.
#[derive(Clone, Copy)]
pub(crate) struct Screening {
    /// Whether older input is waiting.
    pub(crate) has_backlog: bool,
    /// Whether the job's actors have more mail than their budget.
    pub(crate) is_congested: bool,
    /// On the steady clock.
    pub(crate) now: Time,
}

/// Logic whose state the application may change, between records.
pub(crate) trait Serving {
    /// Only on a primary: deals with a request that is not to be served now, such as a retry. A standby
    /// that computes is sent the others, and serves them too.
    fn screen(&mut self, _request: &Request, _screening: Screening) -> Option<Served> {
        None
    }

    /// With `has_backlog`, older input is waiting.
    fn serve(&mut self, request: &Request, has_backlog: bool, turn: &mut Turn<'_>) -> Served;
}

/// Logic whose state the application may read, on a primary.
pub(crate) trait Readable {
    fn read(&mut self, read: &Read) -> Result<Served>;

    /// For the test harness: the place of the broadcast state, which is then made when it is used.
    fn open_broadcast(&mut self) -> Option<&mut Option<Box<dyn AnyTable>>> {
        None
    }
}

/// Logic that takes no record before a table has loaded.
pub(crate) trait Waiting {
    /// While the table loads: the channels to take input from.
    fn loading(&self) -> Option<Range<usize>>;

    /// The watermark that the task may not pass for now. Logic that changes it asks for a pause.
    fn ceiling(&self) -> Option<Timestamp>;
}

impl dyn Logic {
    /// See [`Waiting::loading`].
    pub(crate) fn loading(&self) -> Option<Range<usize>> {
        self.waiting()?.loading()
    }

    /// Puts its tables under a budget.
    pub(crate) fn attach(&mut self, disk: &Arc<DiskStore>) {
        self.each_table(|table| table.attach(disk.clone()));
    }

    /// The sum of what `count` gives for each table.
    pub(crate) fn total(&mut self, count: impl Fn(&dyn AnyTable) -> u64) -> u64 {
        let mut total = 0;
        self.each_table(|table| total += count(table));
        total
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

/// The old tasks that [`Restore::adopt`] is given, as the type that they are.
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
}

impl<T> Restore for Relay<T> {}
