//! A stream whose records are grouped by key.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Stream;
use super::meaning::{COUNTS_UPDATES, REORDERS_UPDATES};
use super::operators::{NO_EVENT_TIME, add_operator, add_service};
use crate::api::handles::Service;
use crate::base::data::{Data, Key};
use crate::base::failure::Failure;
use crate::dataflow::builtin::{Deduplicate, StatefulMap, Window};
use crate::dataflow::flow::{AnyNext, ByKey, FilterMap};
use crate::dataflow::graph::{MakeLogic, Vertex, VertexKind, Wire};
use crate::dataflow::operator::{
    AsyncCall, AsyncLogic, AsyncOptions, Either, Expiry, Function, Handler, Operator,
};
use crate::dataflow::shape::Role;
use crate::dataflow::signature::Signature;
use crate::dataflow::state::State;

/// Records of the type `T`, grouped by a key `K`. All records of one key go to one task.
///
/// ```
/// # use standfast::{Config, IterSource, Job, block_on};
/// # let job = Job::new("example");
/// let visits = job.source("visits", IterSource::new([(7u32, 'a'), (8, 'b'), (7, 'c')]));
/// let firsts = visits.key_by(|(user, _)| *user).deduplicate("seen").output("firsts");
/// # let _running = block_on(job.start(Config::new()))?;
/// assert_eq!(block_on(firsts.into_vec())?, [(7, 'a'), (8, 'b')]);
/// # Ok::<(), standfast::Error>(())
/// ```
#[must_use = "a keyed stream does nothing until an operator is applied to it"]
pub struct Keyed<K, T> {
    pub(super) pairs: Stream<(K, T)>,
    pub(super) expiry: Option<Expiry>,
    /// What is known of the next operator.
    pub(super) signature: Signature,
}

impl<T: Data> Stream<T> {
    /// Groups records by a key, so that each key has state of its own.
    pub fn key_by<K: Key>(self, key_of: impl Fn(&T) -> K + Send + Sync + 'static) -> Keyed<K, T> {
        let pair = Arc::new(move |record| Some((key_of(&record), record)));
        let step = move |_: &str, next: AnyNext| match next.into_edge::<(K, T), ByKey<K>>() {
            Ok(edge) => AnyNext::new::<T>(FilterMap::new(&pair, edge)),
            Err(next) => AnyNext::new::<T>(FilterMap::new(&pair, next)),
        };
        Keyed::new(self.step(None, Arc::new(step)))
    }

    /// Runs an operator that has one state for each task.
    pub fn process<O: Operator<Key = (), In = T>>(self, name: &str, operator: O) -> Stream<O::Out> {
        let wire = Wire::forward::<((), T)>();
        Keyed::new(self.glue(|record| Some(((), record)))).operate(name, operator, wire)
    }

    /// Turns each record into the result of an async call. Many calls are under way at once.
    ///
    /// Only the primary calls, on a worker thread inside a tokio runtime. After a failure a call
    /// may be repeated; see [`AsyncCall::idempotency_key`]. Its result is emitted exactly once.
    pub fn map_async<U: Data, F>(
        self,
        name: &str,
        options: AsyncOptions<T, U>,
        call: impl Fn(T, AsyncCall) -> F + Send + Sync + 'static,
    ) -> Stream<U>
    where
        F: Future<Output = Result<U, Failure>> + Send + 'static,
    {
        let wire = Wire::forward::<((), T)>();
        Keyed::new(self.glue(|record| Some(((), record)))).call(name, options, call, wire)
    }
}

impl<K: Key, T: Data> Stream<(K, T)> {
    /// Groups pairs by their first half.
    pub fn keyed(self) -> Keyed<K, T> {
        Keyed::new(self)
    }
}

impl<K: Key, T: Data> Keyed<K, T> {
    fn new(pairs: Stream<(K, T)>) -> Self {
        Self { pairs, expiry: None, signature: Signature::default() }
    }

    /// Says that the next operator is a built-in one. See [`Signature`].
    pub(super) fn signed(self, kind: String, spans: &[(&str, Duration)]) -> Self {
        Self { signature: Signature::built_in(kind, spans), ..self }
    }

    /// As [`Self::signed`], for the operator `name`, whose result has every record in it.
    pub(super) fn counting(self, name: &str, kind: String, spans: &[(&str, Duration)]) -> Self {
        self.pairs.refuse_updates(name, COUNTS_UPDATES);
        self.signed(kind, spans)
    }

    /// Refuses `expire` before `name`, where it `would` do this.
    pub(super) fn refuse_expiry(&self, name: &str, would: &str) {
        if self.expiry.is_some() {
            self.mistake(name, format_args!("`expire` would {would}; leave it out"));
        }
    }

    /// Makes the next operator drop the state, maps and lists of keys that have fallen silent.
    ///
    /// It is refused before an operator that frees its state by itself, such as a window, or has none by key.
    pub fn expire(self, expiry: Expiry) -> Self {
        Self { expiry: Some(expiry), ..self }
    }

    /// Turns each record into another, using and changing the state of its key.
    pub fn stateful_map<S: Data + Default, U: Data>(
        self,
        name: &str,
        function: impl Fn(T, State<'_, S>) -> U + Send + Sync + 'static,
    ) -> Stream<U> {
        self.process(name, StatefulMap(function, PhantomData))
    }

    /// Keeps the first record of each key. Use [`Self::expire`] to forget keys in time.
    pub fn deduplicate(self, name: &str) -> Stream<T> {
        let meaning = self.pairs.meaning;
        Stream { meaning, ..self.process(name, Deduplicate(PhantomData)) }
    }

    /// Runs an operator of your own.
    pub fn process<O: Operator<Key = K, In = T>>(self, name: &str, operator: O) -> Stream<O::Out> {
        self.operate(name, operator, Wire::keyed::<(K, T)>())
    }

    /// Runs an operator that takes these records, and also answers requests. See [`Handler`].
    #[expect(clippy::type_complexity, reason = "it is what the caller gets")]
    pub fn serve<H: Handler<Key = K, In = T>>(
        self,
        name: &str,
        handler: H,
    ) -> (Service<K, H::Request, H::Answer>, Stream<H::Out>) {
        add_service(self.pairs, name, handler, self.expiry)
    }

    fn operate<O: Operator<Key = K, In = T>>(
        self,
        name: &str,
        operator: O,
        wire: Wire,
    ) -> Stream<O::Out> {
        add_operator(self.pairs, name, operator, (self.expiry, self.signature), || None, wire)
    }

    /// The records of both streams, for an operator with two inputs that share each key's state.
    pub fn connect<U: Data>(self, other: Keyed<K, U>) -> Keyed<K, Either<T, U>> {
        self.connect_as(other)
    }

    /// The same, with each record in another form.
    pub(super) fn connect_as<U: Data, L: Data + From<T>, R: Data + From<U>>(
        self,
        other: Keyed<K, U>,
    ) -> Keyed<K, Either<L, R>> {
        if self.expiry.zip(other.expiry).is_some_and(|(ours, theirs)| ours != theirs) {
            self.mistake(
                "connect",
                "the two streams share each key's state, so they cannot have different `expire`s",
            );
        }
        let left = self.pairs.glue(|(key, record)| Some((key, Either::Left(record.into()))));
        let right = other.pairs.glue(|(key, record)| Some((key, Either::Right(record.into()))));
        Keyed { expiry: self.expiry.or(other.expiry), ..Keyed::new(left.merge(right)) }
    }

    /// As [`Stream::map_async`], but results keep their order only within each key.
    pub fn map_async<U: Data, F>(
        self,
        name: &str,
        options: AsyncOptions<T, U>,
        call: impl Fn(T, AsyncCall) -> F + Send + Sync + 'static,
    ) -> Stream<U>
    where
        F: Future<Output = Result<U, Failure>> + Send + 'static,
    {
        self.call(name, options, call, Wire::keyed::<(K, T)>())
    }

    fn call<U: Data, F>(
        self,
        name: &str,
        options: AsyncOptions<T, U>,
        call: impl Fn(T, AsyncCall) -> F + Send + Sync + 'static,
        wire: Wire,
    ) -> Stream<U>
    where
        F: Future<Output = Result<U, Failure>> + Send + 'static,
    {
        self.pairs.refuse_repeats(name);
        self.refuse_expiry(name, "do nothing, as `map_async` keeps no state by key");
        if !options.ordered {
            self.pairs.refuse_updates(name, REORDERS_UPDATES);
        }
        if options.capacity == 0 {
            self.mistake(name, "its capacity must be at least 1");
        }
        let function: Function<T, U> = Arc::new(move |record, it| Box::pin(call(record, it)));
        let function = Arc::new(Mutex::new(function));
        let replaceable = function.clone();
        let logic: MakeLogic = Arc::new(move |setup, next| {
            let function = function.lock().clone();
            Box::new(AsyncLogic::<K, T, U>::new(function, options.clone(), setup, next.typed()))
        });
        let mut vertex =
            Vertex::new::<U>(name, VertexKind::Head(Role::Async, logic), &self.pairs.tails, wire);
        vertex.function = Some(replaceable);
        vertex.signature = self.signature.with::<K>().with::<T>();
        self.pairs
            .draft
            .add(self.pairs.ordered(vertex), self.pairs.timed)
            .inheriting(self.pairs.meaning)
    }

    pub(super) fn mistake(&self, name: &str, message: impl fmt::Display) {
        self.pairs.draft.mistake(name, message);
    }

    /// Refuses a number of rows that would make each record slow.
    pub(super) fn check_rows(&self, name: &str, rows: usize) {
        if !(1..=10_000).contains(&rows) {
            self.mistake(name, format_args!("it can keep from 1 to 10,000 rows, not {rows}"));
        }
    }

    pub(super) fn check_timed(&self, name: &str) {
        if !self.pairs.timed {
            self.mistake(name, NO_EVENT_TIME);
        }
    }

    pub(super) fn check_window(&self, name: &str, window: Window) {
        window.check().unwrap_or_else(|error| self.mistake(name, error));
    }
}

impl<K, T> Clone for Keyed<K, T> {
    fn clone(&self) -> Self {
        Self { pairs: self.pairs.clone(), expiry: self.expiry, signature: self.signature.clone() }
    }
}

impl<K, T> fmt::Debug for Keyed<K, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Keyed").field(&self.pairs).finish()
    }
}
