//! A stream of records, and what can be done with it without keys.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::Draft;
use super::meaning::{Meaning, REORDERS_UPDATES, TAKES_REPEATS};
use crate::api::handles::{Output, Reader};
use crate::base::data::Data;
use crate::dataflow::signature::Signature;

use crate::base::time::Timestamp;
use crate::connector::Closure;
use crate::dataflow::endpoint::{IsRead, Sink};
use crate::dataflow::flow::{
    AnyNext, EventTimeStep, Filter, FilterMap, FlatMap, Pick, Postpone, Timeless, Watermarks,
};
use crate::dataflow::graph::{MakeStep, Vertex, VertexId, VertexKind, Wire};
use crate::dataflow::operator::Either;
use crate::dataflow::shape::{Role, Routing};

/// Records of the type `T`, on their way through a job.
///
/// Clone it to give every record to several consumers. Records from one task reach the next in
/// order. Functions are `Fn`: state that changes belongs in an operator, where it is protected.
///
/// ```
/// # use standfast::{Config, IterSource, Job, block_on};
/// # let job = Job::new("example");
/// let numbers = job.source("numbers", IterSource::new(1..=4u32));
/// let evens = numbers.clone().filter(|n| n % 2 == 0).output("evens");
/// let twice = numbers.flat_map(|n| [n, n]).output("twice");
/// # let _running = block_on(job.start(Config::new()))?;
/// assert_eq!(block_on(evens.into_vec())?, [2, 4]);
/// assert_eq!(block_on(twice.into_vec())?.len(), 8);
/// # Ok::<(), standfast::Error>(())
/// ```
#[must_use = "a stream must end in `sink`, `output`, `for_each` or `discard`"]
pub struct Stream<T> {
    pub(super) draft: Draft,
    /// The vertices whose outputs, merged, are this stream.
    pub(super) tails: Vec<VertexId>,
    pub(super) timed: bool,
    pub(super) meaning: Meaning,
    pub(super) record: PhantomData<fn() -> T>,
}

impl<T> Stream<T> {
    pub(super) fn new(draft: Draft, tails: Vec<VertexId>, timed: bool) -> Self {
        Self { draft, tails, timed, meaning: Meaning::of::<T>(), record: PhantomData }
    }

    /// This stream, made record by record of one that had `meaning`.
    pub(super) fn inheriting(self, meaning: Meaning) -> Self {
        Self { meaning: self.meaning.max(meaning), ..self }
    }

    /// Refuses windows that may come again as the input of `name`.
    pub(super) fn refuse_repeats(&self, name: &str) {
        if self.meaning == Meaning::Repeats {
            self.draft.mistake(name, TAKES_REPEATS);
        }
    }

    /// Refuses updates as the input of `name`, for this `reason`.
    pub(super) fn refuse_updates(&self, name: &str, reason: &str) {
        if self.meaning == Meaning::Updates {
            self.draft.mistake(name, reason);
        }
    }

    /// Ends the stream in `vertex`.
    pub(super) fn end(self, vertex: Vertex) {
        self.refuse_repeats(&vertex.name);
        self.draft.0.lock().add(self.ordered(vertex));
    }

    /// `vertex`, which takes this stream, such that each key's updates stay in order.
    pub(super) fn ordered(&self, vertex: Vertex) -> Vertex {
        let is_forward = vertex.wire.routing == Routing::Forward;
        Vertex { orders_updates: is_forward && self.meaning == Meaning::Updates, ..vertex }
    }

    /// Says that each record stands for itself, though it is an [`Update`](crate::Update) or made of
    /// one. Operators that count records, such as `aggregate` or a window, refuse updates otherwise.
    ///
    /// ```
    /// # use standfast::{Config, IterSource, Job, block_on};
    /// # let job = Job::new("example");
    /// let amounts = job.source("amounts", IterSource::new([('a', 1), ('a', 2)])).keyed();
    /// let totals = amounts.aggregate("totals", |sum: &mut u32, amount| *sum += amount);
    /// let changes = totals.into_records().key_by(|_| ()).aggregate("changes", |n: &mut u32, _| *n += 1);
    /// let counts = changes.filter_map(|update| update.value).output("counts");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// assert_eq!(block_on(counts.into_vec())?, [1, 2]);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn into_records(self) -> Self {
        Self { meaning: Meaning::Records, ..self }
    }
}

impl<T: Data> Stream<T> {
    /// Adds a step after each tail. One without a `kind` is our own glue, and is always fused.
    pub(super) fn step<U: Data>(self, kind: Option<&str>, step: MakeStep) -> Stream<U> {
        let mut graph = self.draft.0.lock();
        let add = |&tail: &VertexId| {
            let name = graph.name_step(tail, kind.unwrap_or("glue"));
            let kind = VertexKind::Step(step.clone(), kind.map(|_| VertexKind::relay::<T>()));
            graph.add(self.ordered(Vertex::new::<U>(&name, kind, &[tail], Wire::forward::<T>())))
        };
        let next =
            Stream::new(self.draft.clone(), self.tails.iter().map(add).collect(), self.timed);
        // After `into_records`, a step that keeps the type does not make them updates again.
        match self.meaning < Meaning::of::<T>() {
            true => next.into_records(),
            false => next.inheriting(self.meaning),
        }
    }

    fn each<U: Data>(
        self,
        kind: Option<&str>,
        function: impl Fn(T) -> Option<U> + Send + Sync + 'static,
    ) -> Stream<U> {
        let function = Arc::new(function);
        self.step(
            kind,
            Arc::new(move |_, next| {
                AnyNext::new::<T>(FilterMap::new(&function, next.typed::<U>()))
            }),
        )
    }

    fn pick<U: Data>(
        self,
        kind: Option<&str>,
        function: impl Fn(&T) -> Option<U> + Send + Sync + 'static,
    ) -> Stream<U> {
        let function = Arc::new(function);
        self.step(
            kind,
            Arc::new(move |_, next| AnyNext::new::<T>(Pick(function.clone(), next.typed()))),
        )
    }

    pub(super) fn glue<U: Data>(
        self,
        function: impl Fn(T) -> Option<U> + Send + Sync + 'static,
    ) -> Stream<U> {
        self.each(None, function)
    }

    /// This stream, as one that holds no watermark back.
    pub(super) fn timeless(self) -> Self {
        self.step(None, Arc::new(|_, next| AnyNext::new::<T>(Timeless::new(next.typed()))))
    }

    /// Turns each record into another.
    pub fn map<U: Data>(self, function: impl Fn(T) -> U + Send + Sync + 'static) -> Stream<U> {
        self.each(Some("map"), move |record| Some(function(record)))
    }

    /// Keeps the records for which `keep` is true.
    pub fn filter(self, keep: impl Fn(&T) -> bool + Send + Sync + 'static) -> Self {
        let keep = Arc::new(keep);
        let step =
            move |_: &str, next: AnyNext| AnyNext::new::<T>(Filter(keep.clone(), next.typed()));
        self.step(Some("filter"), Arc::new(step))
    }

    /// Turns each record into another, or drops it.
    pub fn filter_map<U: Data>(
        self,
        function: impl Fn(T) -> Option<U> + Send + Sync + 'static,
    ) -> Stream<U> {
        self.each(Some("filter_map"), function)
    }

    /// The same, with a function that copies what it needs. A source keeps its records, and a cloned
    /// stream shares them, so after either this spares a clone of each.
    pub fn filter_map_borrowed<U: Data>(
        self,
        function: impl Fn(&T) -> Option<U> + Send + Sync + 'static,
    ) -> Stream<U> {
        self.pick(Some("filter_map"), function)
    }

    /// Turns each record into any number of others.
    ///
    /// The outputs are drawn lazily, under backpressure, so there may be more than fit in memory.
    /// If those of one record exceed `limits.channel_bytes`, `function` must give the same ones
    /// when it is called again after a failure. The job fails if it does not.
    pub fn flat_map<I>(self, function: impl Fn(T) -> I + Send + Sync + 'static) -> Stream<I::Item>
    where
        I: IntoIterator<Item: Data, IntoIter: Send> + 'static,
    {
        let function = Arc::new(function);
        self.step(
            Some("flat_map"),
            Arc::new(move |name, next| {
                AnyNext::new::<T>(FlatMap::<_, T, I>::new(name, function.clone(), next.typed()))
            }),
        )
    }

    /// Gives each record its event time, and derives watermarks from those times.
    ///
    /// Put it straight after a source. If that is one task, which records are late depends only
    /// on their order, never on timing.
    pub fn event_time(
        self,
        watermarks: Watermarks,
        time_of: impl Fn(&T) -> Timestamp + Send + Sync + 'static,
    ) -> Self {
        let mut graph = self.draft.0.lock();
        graph.timed = true;
        let upstream = graph.upstream_of(&self.tails);
        for (vertex, _) in graph.vertices.iter_mut().zip(upstream).filter(|(_, upstream)| *upstream)
        {
            vertex.idle_after = watermarks.idle_after.or(vertex.idle_after);
        }
        drop(graph);
        let time_of = Arc::new(time_of);
        Self { timed: true, ..self }.step(
            Some("event_time"),
            Arc::new(move |name, next| {
                AnyNext::new::<T>(EventTimeStep::new(
                    name,
                    time_of.clone(),
                    watermarks,
                    next.typed(),
                ))
            }),
        )
    }

    /// Gives each record a later event time, such as that of its deadline. Watermarks stay as they
    /// are, so the next window or sort holds the record until then. An earlier time has no effect.
    ///
    /// ```
    /// # use standfast::{Config, IterSource, Job, Timestamp, Watermarks, block_on};
    /// # let job = Job::new("example");
    /// let due = job
    ///     .source("loans", IterSource::new([(1, 30), (2, 20)]))
    ///     .event_time(Watermarks::ordered(), |&(lent, _)| Timestamp::from_millis(lent))
    ///     .postpone(|&(_, due)| Timestamp::from_millis(due))
    ///     .key_by(|_| ())
    ///     .sort_by_time("due", |_| ())
    ///     .output("reminders");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// assert_eq!(block_on(due.into_vec())?, [(2, 20), (1, 30)]);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn postpone(self, until: impl Fn(&T) -> Timestamp + Send + Sync + 'static) -> Self {
        let until = Arc::new(until);
        let step =
            move |_: &str, next: AnyNext| AnyNext::new::<T>(Postpone(until.clone(), next.typed()));
        self.step(Some("postpone"), Arc::new(step))
    }

    /// The records of both streams, in the order in which they arrive.
    pub fn merge(mut self, other: Self) -> Self {
        if Arc::ptr_eq(&self.draft.0, &other.draft.0) {
            self.tails.extend(other.tails);
        } else {
            self.draft.mistake("merge", "streams of two jobs cannot be merged");
        }
        Self { timed: self.timed && other.timed, ..self }.inheriting(other.meaning)
    }

    /// Deals records in turn to as many tasks as the job's parallelism. The steps that follow run
    /// there. Their order is lost.
    pub fn rebalance(self, name: &str) -> Self {
        self.refuse_repeats(name);
        self.refuse_updates(name, REORDERS_UPDATES);
        let kind = VertexKind::Head(Role::Relay, VertexKind::relay::<T>());
        let vertex = Vertex::new::<T>(name, kind, &self.tails, Wire::rebalance::<T>());
        self.draft
            .add(Vertex { signature: Signature::default().with::<T>(), ..vertex }, self.timed)
            .into_records()
    }

    /// Ends the stream in a sink. If the records are updates, the sink runs as one task, which keeps
    /// them in order; [`Stream::apply`] writes them in parallel.
    pub fn sink(self, name: &str, sink: impl Sink<T>) {
        let vertex = Vertex::sink(name, &self.tails, sink);
        self.end(vertex);
    }

    /// Ends the stream in the application, which reads its records as they are committed.
    pub fn output(self, name: &str) -> Output<T> {
        let (output, delivery) = Output::new(name);
        self.draft.0.lock().ports.push(delivery.clone());
        let reading = delivery.clone();
        let is_read: IsRead = Arc::new(move |batch| reading.is_read(batch));
        let vertex = Vertex::keeping_sink(name, &self.tails, delivery, Some(is_read));
        self.end(vertex);
        output
    }

    /// Ends the stream in the application, which reads its committed records on any node, from an
    /// offset, and acknowledges them. It runs as one task.
    pub fn reader(self, name: &str) -> Reader<T> {
        let (vertex, line) = (Vertex::reader::<T>(name, &self.tails), self.draft.1.clone());
        self.end(vertex);
        Reader::new(name, line)
    }

    /// Ends the stream in a function, which sees each record at least once and without delay.
    pub fn for_each(self, name: &str, function: impl Fn(T) + Send + Sync + 'static) {
        self.sink(name, Closure(function));
    }

    /// Ends the stream by dropping its records, as for an operator that is only queried.
    pub fn discard(self) {
        let mut graph = self.draft.0.lock();
        for tail in &self.tails {
            graph.vertices[tail.0].discarded = true;
        }
    }
}

impl<L: Data, R: Data> Stream<Either<L, R>> {
    /// Parts the two kinds of record. This is how an operator has a side output.
    pub fn split(self) -> (Stream<L>, Stream<R>) {
        let left =
            |it: &Either<L, R>| if let Either::Left(left) = it { Some(left.clone()) } else { None };
        (self.clone().pick(None, left), self.glue(Either::right))
    }
}

impl<T> Clone for Stream<T> {
    fn clone(&self) -> Self {
        Self { draft: self.draft.clone(), tails: self.tails.clone(), ..*self }
    }
}

impl<T> fmt::Debug for Stream<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream<{}>", std::any::type_name::<T>())
    }
}
