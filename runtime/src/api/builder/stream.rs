//! A stream of records, and what can be done with it without keys.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::Draft;
use crate::api::handles::{Output, Reader};
use crate::base::data::Data;
use crate::dataflow::signature::Signature;

use crate::base::time::Timestamp;
use crate::connector::Closure;
use crate::dataflow::endpoint::Sink;
use crate::dataflow::flow::{
    AnyNext, EventTimeStep, Filter, FilterMap, FlatMap, Pick, Postpone, Timeless, Watermarks,
};
use crate::dataflow::graph::{MakeStep, Vertex, VertexId, VertexKind, Wire};
use crate::dataflow::operator::Either;
use crate::dataflow::shape::Role;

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
    pub(super) record: PhantomData<fn() -> T>,
}

impl<T> Stream<T> {
    pub(super) fn new(draft: Draft, tails: Vec<VertexId>, timed: bool) -> Self {
        Self { draft, tails, timed, record: PhantomData }
    }
}

impl<T: Data> Stream<T> {
    /// Adds a step after each tail. One without a `kind` is our own glue, and is always fused.
    pub(super) fn step<U: Data>(self, kind: Option<&str>, step: MakeStep) -> Stream<U> {
        let mut graph = self.draft.0.lock();
        let add = |&tail: &VertexId| {
            let name = graph.name_step(tail, kind.unwrap_or("glue"));
            let kind = VertexKind::Step(step.clone(), kind.map(|_| VertexKind::relay::<T>()));
            graph.add(Vertex::new::<U>(&name, kind, &[tail], Wire::forward::<T>()))
        };
        Stream::new(self.draft.clone(), self.tails.iter().map(add).collect(), self.timed)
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
        Self { timed: self.timed && other.timed, ..self }
    }

    /// Deals records in turn to as many tasks as the job's parallelism. The steps that follow run
    /// there. Their order is lost.
    pub fn rebalance(self, name: &str) -> Self {
        let kind = VertexKind::Head(Role::Relay, VertexKind::relay::<T>());
        let vertex = Vertex::new::<T>(name, kind, &self.tails, Wire::rebalance::<T>());
        self.draft.add(Vertex { signature: Signature::default().with::<T>(), ..vertex }, self.timed)
    }

    /// Ends the stream in a sink.
    pub fn sink(self, name: &str, sink: impl Sink<T>) {
        self.draft.0.lock().add(Vertex::sink(name, &self.tails, sink));
    }

    /// Ends the stream in the application, which reads its records as they are committed.
    pub fn output(self, name: &str) -> Output<T> {
        let (output, delivery) = Output::new();
        self.draft.0.lock().ports.push(delivery.clone());
        self.sink(name, delivery);
        output
    }

    /// Ends the stream in the application, which reads its committed records on any node, from an
    /// offset, and acknowledges them. It runs as one task.
    pub fn reader(self, name: &str) -> Reader<T> {
        self.draft.0.lock().add(Vertex::reader::<T>(name, &self.tails));
        Reader::new(name, self.draft.1.clone())
    }

    /// Ends the stream in a function, which sees each record at least once and without delay.
    pub fn for_each(self, name: &str, function: impl Fn(T) + Send + Sync + 'static) {
        self.sink(name, Closure(function));
    }

    /// Ends the stream by dropping its records, as for an operator that is only queried.
    pub fn discard(self) {
        let mut graph = self.draft.0.lock();
        self.tails.iter().for_each(|tail| graph.vertices[tail.0].discarded = true);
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
        Self::new(self.draft.clone(), self.tails.clone(), self.timed)
    }
}

impl<T> fmt::Debug for Stream<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream<{}>", std::any::type_name::<T>())
    }
}
