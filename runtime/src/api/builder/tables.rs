//! Tables, and the operators that read one.

use std::marker::PhantomData;

use super::operators::add_waiting;
use super::{Keyed, Stream};
use crate::base::data::{Data, Key};
use crate::dataflow::builtin::{AsOf, Lookup, TableJoin, small_table};
use crate::dataflow::operator::{Broadcast, Either, Operator};
use crate::dataflow::state::{AnyTable, BroadcastState, SharedTable};
use crate::dataflow::update::Update;

/// One row for each key, for streams to be joined with. A later row replaces an earlier one.
///
/// Unless it is [`changing`](Self::changing), a stream that is joined with it waits until all of it
/// has loaded, which is when its input ends. Checkpoints and failovers go on meanwhile.
///
/// ```
/// # use standfast::{Config, IterSource, Job, block_on};
/// # let job = Job::new("example");
/// let rows = job.source("prices", IterSource::new([('a', 3), ('b', 5)]));
/// let prices = rows.table_by(|&(item, _)| item);
/// let orders = job.source("orders", IterSource::new(['b', 'c']));
/// let priced = orders.key_by(|&item| item).left_join_table("priced", prices).output("out");
/// # let _running = block_on(job.start(Config::new()))?;
/// assert_eq!(block_on(priced.into_vec())?, [('b', Some(('b', 5))), ('c', None)]);
/// # Ok::<(), standfast::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "a table does nothing until a stream is joined with it"]
pub struct Table<K, V> {
    updates: Stream<(K, Option<V>)>,
    is_changing: bool,
}

impl<V: Data> Stream<V> {
    /// These records as the rows of a table.
    pub fn table_by<K: Key>(self, key_of: impl Fn(&V) -> K + Send + Sync + 'static) -> Table<K, V> {
        Table {
            updates: self.into_records().glue(move |row| Some((key_of(&row), Some(row)))),
            is_changing: false,
        }
    }
}

impl<K: Key, V: Data> Stream<Update<K, V>> {
    /// The table that these updates make.
    pub fn table(self) -> Table<K, V> {
        Table {
            updates: self.into_records().glue(|it| Some((it.key, it.value))),
            is_changing: false,
        }
    }
}

impl<K: Key, V: Data> Table<K, V> {
    /// Says that rows go on changing. Each record is then joined with the row as it was at the
    /// record's event time, once the watermarks of both have passed that.
    ///
    /// So a table that is silent holds the stream back, unless it has
    /// [`Watermarks::idle_after`](crate::Watermarks::idle_after). A record behind the watermark is
    /// late. So is a row, but it still counts for later records.
    ///
    /// ```
    /// # use standfast::{Config, IterSource, Job, block_on};
    /// # use standfast::{Timestamp, Watermarks};
    /// # let job = Job::new("example");
    /// let timed = |name, events: [(u32, i64); 2]| {
    ///     job.source(name, IterSource::new(events))
    ///         .event_time(Watermarks::ordered(), |&(_, millis)| Timestamp::from_millis(millis))
    /// };
    /// let rates = timed("rates", [(2, 0), (3, 100)]).table_by(|_| ()).changing();
    /// let payments = timed("payments", [(10, 99), (10, 100)]).key_by(|_| ());
    /// let converted = payments.join_table("convert", rates).map(|(paid, rate)| paid.0 * rate.0);
    /// let converted = converted.output("converted");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// assert_eq!(block_on(converted.into_vec())?, [20, 30]);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn changing(self) -> Self {
        Self { is_changing: true, ..self }
    }
}

/// `stream` with `table`, which has no say in event time, and how many tails that has.
fn before_table<W: Data>(stream: Stream<W>, table: Stream<W>) -> (Stream<W>, usize) {
    let (timed, awaited) = (stream.timed, table.tails.len());
    (Stream { timed, ..stream.merge(table.timeless()) }, awaited)
}

fn as_broadcast<K: Key, T: Data, I: Key, V: Data>(
    records: Stream<(K, T)>,
    updates: Stream<(I, Option<V>)>,
) -> [Stream<Broadcast<K, T, I, V>>; 2] {
    let updates = updates.into_records().glue(|(item, value)| {
        Some(match value {
            Some(value) => Broadcast::Put(item, value),
            None => Broadcast::Remove(item),
        })
    });
    [records.glue(|(key, record)| Some(Broadcast::Record(key, record))), updates]
}

fn shared<I: Key, V: Data>(name: &'static str) -> impl Fn() -> Option<Box<dyn AnyTable>> {
    move || Some(Box::new(SharedTable::<I, V>::new(name)))
}

fn matched<T, V>((record, row): (T, Option<V>)) -> Option<(T, V)> {
    Some((record, row?))
}

impl<K: Key, T: Data> Keyed<K, T> {
    /// Pairs each record with the row of its key, and drops those that have none. Each task holds
    /// only the rows of its own keys, so the table may be large.
    pub fn join_table<V: Data>(self, name: &str, table: Table<K, V>) -> Stream<(T, V)> {
        self.left_join_table(name, table).glue(matched)
    }

    /// As [`Self::join_table`], but keeps the records that have no row.
    ///
    /// A [changing](Table::changing) table remembers each deleted key, so that a late, older version cannot
    /// bring the row back. After an [`expire`](Self::expire) in event time, it forgets such a key in that time.
    pub fn left_join_table<V: Data>(
        mut self,
        name: &str,
        table: Table<K, V>,
    ) -> Stream<(T, Option<V>)> {
        let keep_deletions = self.expiry.take_if(|it| table.is_changing && it.event);
        if self.expiry.is_some() {
            self.mistake(name, "`expire` would drop rows of its table; delete those with updates");
        }
        let meaning = self.pairs.meaning;
        if table.is_changing {
            let both = self.connect(table.updates.keyed());
            both.check_timed(name);
            let both = both.signed("a join with a changing table".to_owned(), &[]);
            return both
                .process(name, AsOf(keep_deletions.map(|it| it.after), PhantomData))
                .inheriting(meaning);
        }
        let Self { pairs, signature, .. } = self.signed("a join with a table".to_owned(), &[]);
        let records = pairs.glue(|(key, record)| Some((key, Either::Left(record))));
        let rows = table.updates.glue(|(key, row)| Some((key, Either::Right(row))));
        add_waiting(
            before_table(records, rows),
            name,
            TableJoin(PhantomData),
            (None, signature),
            || None,
        )
        .inheriting(meaning)
    }

    /// Pairs each record with the row that `key_of` names, and drops those that have none. Every
    /// task holds the whole table, so records stay with their own key, and in its order.
    ///
    /// A [`changing`](Table::changing) table is not held whole: records go to the task of their row.
    ///
    /// ```
    /// # use standfast::{Config, IterSource, Job, block_on};
    /// # let job = Job::new("example");
    /// let names = job.source("cities", IterSource::new([(75, "Paris".to_owned())]));
    /// let cities = names.table_by(|(code, _)| *code);
    /// let visits = job.source("visits", IterSource::new([('u', 75), ('u', 13)]));
    /// let known = visits.keyed().lookup("city", cities, |code| *code).map(|(_, city)| city.1);
    /// let known = known.output("known");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// assert_eq!(block_on(known.into_vec())?, ["Paris"]);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn lookup<I: Key, V: Data>(
        self,
        name: &str,
        table: Table<I, V>,
        key_of: impl Fn(&T) -> I + Send + Sync + 'static,
    ) -> Stream<(T, V)> {
        self.left_lookup(name, table, key_of).glue(matched)
    }

    /// As [`Self::lookup`], but keeps the records that have no row.
    pub fn left_lookup<I: Key, V: Data>(
        self,
        name: &str,
        table: Table<I, V>,
        key_of: impl Fn(&T) -> I + Send + Sync + 'static,
    ) -> Stream<(T, Option<V>)> {
        self.refuse_expiry(name, "do nothing, as a lookup keeps no state by key");
        let meaning = self.pairs.meaning;
        if table.is_changing {
            return self
                .pairs
                .glue(|(_, record)| Some(record))
                .key_by(key_of)
                .left_join_table(name, table);
        }
        let keyed = self.signed("a lookup in a table".to_owned(), &[]);
        keyed
            .process_after(name, Lookup(key_of, PhantomData), &small_table(), table.updates)
            .inheriting(meaning)
    }

    /// Runs an operator that can also read `state`, a map that every task holds whole.
    ///
    /// Each of `updates` sets an item, or removes it with `None`. Tasks agree on the order of
    /// updates if one task sends them all.
    ///
    /// If the updates come from sources that [end](crate::Source::is_bounded), such as files, all are
    /// applied before the first record. Updates without an end are applied as they arrive. To wait for
    /// an input that the program will close, use [`Self::process_after`].
    ///
    /// ```
    /// # use standfast::{BroadcastState, Context, Job, Operator};
    /// const RATES: BroadcastState<String, u64> = BroadcastState::new("rates");
    ///
    /// struct Convert;
    ///
    /// impl Operator for Convert {
    ///     type Key = String;
    ///     type In = u64;
    ///     type Out = Option<u64>;
    ///     type State = ();
    ///
    ///     fn process(&self, amount: u64, cx: &mut Context<'_, Self>) {
    ///         let currency = cx.key().clone();
    ///         let converted = cx.broadcast_item(&RATES, &currency).map(|rate| rate * amount);
    ///         cx.emit(converted);
    ///     }
    /// }
    ///
    /// # let job = Job::new("example");
    /// let (_set_rate, rates) = job.input::<(String, Option<u64>)>("rates");
    /// let (_pay, payments) = job.input::<(String, u64)>("payments");
    /// let converted = payments.keyed().process_with("convert", Convert, &RATES, rates);
    /// ```
    pub fn process_with<O: Operator<Key = K, In = T>, I: Key, V: Data>(
        self,
        name: &str,
        operator: O,
        state: &BroadcastState<I, V>,
        updates: Stream<(I, Option<V>)>,
    ) -> Stream<O::Out> {
        let [records, updates] = as_broadcast(self.pairs, updates);
        // Updates often have no event time, and must not hold the records' back.
        let timed = records.timed;
        let updates = if timed && !updates.timed { updates.timeless() } else { updates };
        // The same logic runs where nothing is awaited, so that a store outlasts a change of source.
        let is_bounded = updates.draft.0.lock().is_bounded(&updates.tails);
        let awaited = if is_bounded { updates.tails.len() } else { 0 };
        let input = Stream { timed, ..records.merge(updates) };
        let (known, shared) = ((self.expiry, self.signature), shared::<I, V>(state.name));
        add_waiting((input, awaited), name, operator, known, shared)
    }

    /// As [`Self::process_with`], but the operator gets no record until `updates` has ended, whatever
    /// their source.
    ///
    /// ```
    /// # use standfast::{Config, IterSource, Job, block_on};
    /// # use standfast::{BroadcastState, Context, Operator};
    /// # let job = Job::new("example");
    /// const BANNED: BroadcastState<char, bool> = BroadcastState::new("banned");
    ///
    /// struct Admit;
    ///
    /// impl Operator for Admit {
    ///     type Key = char;
    ///     type In = ();
    ///     type Out = char;
    ///     type State = ();
    ///
    ///     fn process(&self, (): (), cx: &mut Context<'_, Self>) {
    ///         if cx.broadcast_item(&BANNED, cx.key()).is_none() {
    ///             cx.emit(*cx.key());
    ///         }
    ///     }
    /// }
    ///
    /// let banned = job.source("banned", IterSource::new([('a', Some(true))]));
    /// let guests = job.source("guests", IterSource::new([('a', ()), ('b', ())]));
    /// let admitted = guests.keyed().process_after("door", Admit, &BANNED, banned).output("admitted");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// assert_eq!(block_on(admitted.into_vec())?, ['b']);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn process_after<O: Operator<Key = K, In = T>, I: Key, V: Data>(
        self,
        name: &str,
        operator: O,
        state: &BroadcastState<I, V>,
        updates: Stream<(I, Option<V>)>,
    ) -> Stream<O::Out> {
        let [records, updates] = as_broadcast(self.pairs, updates);
        let known = (self.expiry, self.signature);
        add_waiting(
            before_table(records, updates),
            name,
            operator,
            known,
            shared::<I, V>(state.name),
        )
    }
}
