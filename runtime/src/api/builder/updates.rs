//! Results that change, and what can be done with their updates.

use std::marker::PhantomData;

use super::{Keyed, Stream};
use crate::base::data::{Data, Key};
use crate::dataflow::builtin::{
    Change, Distinct, Edge, GroupAggregate, GroupTop, Regroup, RunningAggregate, RunningDistinct,
    Top,
};
use crate::dataflow::endpoint::Sink;
use crate::dataflow::graph::{Vertex, Wire};
use crate::dataflow::update::Update;

/// Results over all that a key has had. Their state lasts until [`Self::expire`] drops it. The key's
/// last update then stands, and its next record starts afresh.
impl<K: Key, T: Data> Keyed<K, T> {
    /// Adds each record to its key's aggregate, and emits that.
    ///
    /// ```
    /// # use standfast::{Config, IterSource, Job, block_on};
    /// # use standfast::{Update};
    /// # let job = Job::new("example");
    /// let amounts = job.source("amounts", IterSource::new([('a', 1), ('a', 2)])).keyed();
    /// let totals = amounts.aggregate("totals", |sum: &mut u32, amount| *sum += amount).output("out");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// assert_eq!(block_on(totals.into_vec())?, [Update::put('a', 1), Update::put('a', 3)]);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn aggregate<A: Data + Default>(
        self,
        name: &str,
        add: impl Fn(&mut A, &T) + Send + Sync + 'static,
    ) -> Stream<Update<K, A>> {
        self.counting(name, "a running aggregate".to_owned(), &[])
            .process(name, RunningAggregate(add, PhantomData))
    }

    /// As [`Self::aggregate`], with a set of values for each key, to count distinct ones with. For
    /// several counts, tag each value with the count that it is for.
    ///
    /// ```
    /// # use standfast::{Config, IterSource, Job, block_on};
    /// # let job = Job::new("example");
    /// let visits = job.source("visits", IterSource::new([('p', 7), ('p', 7), ('p', 8)])).keyed();
    /// let counts = visits.aggregate_distinct("users", |(visits, users): &mut (u32, u32), user, seen| {
    ///     *visits += 1;
    ///     *users += u32::from(seen.insert(*user));
    /// });
    /// let counts = counts.filter_map(|update| update.value).output("counts");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// assert_eq!(block_on(counts.into_vec())?, [(1, 1), (2, 1), (3, 2)]);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn aggregate_distinct<A: Data + Default, V: Key>(
        self,
        name: &str,
        add: impl Fn(&mut A, &T, &mut Distinct<'_, V>) + Send + Sync + 'static,
    ) -> Stream<Update<K, A>> {
        self.counting(name, "a running aggregate of distinct values".to_owned(), &[])
            .process(name, RunningDistinct(add, PhantomData))
    }

    /// After each record, how many distinct values its key has had. The count is exact.
    ///
    /// ```
    /// # use standfast::{Config, IterSource, Job, block_on};
    /// # let job = Job::new("example");
    /// let visits = job.source("visits", IterSource::new([('p', 7), ('p', 7), ('p', 8)])).keyed();
    /// let users = visits.count_distinct("users", |user| *user).filter_map(|it| it.value).output("out");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// assert_eq!(block_on(users.into_vec())?, [1, 1, 2]);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn count_distinct<V: Key>(
        self,
        name: &str,
        value_of: impl Fn(&T) -> V + Send + Sync + 'static,
    ) -> Stream<Update<K, u64>> {
        self.aggregate_distinct(name, move |count: &mut u64, record, seen| {
            *count += u64::from(seen.insert(value_of(record)));
        })
    }

    /// Each key's earliest record by event time. Of equals, or without event time, it is the first
    /// to arrive.
    ///
    /// ```
    /// # use standfast::{Config, IterSource, Job, block_on};
    /// # use standfast::{Timestamp, Watermarks};
    /// # let job = Job::new("example");
    /// let firsts = job
    ///     .source("letters", IterSource::new([('b', 5), ('a', 3), ('c', 9)]))
    ///     .event_time(Watermarks::ordered(), |&(_, millis)| Timestamp::from_millis(millis))
    ///     .key_by(|_| ())
    ///     .first("first")
    ///     .filter_map(|update| update.value)
    ///     .output("firsts");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// assert_eq!(block_on(firsts.into_vec())?, [('b', 5), ('a', 3)]);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn first(self, name: &str) -> Stream<Update<K, T>> {
        self.signed("the first record".to_owned(), &[])
            .process(name, Edge { is_last: false, types: PhantomData })
    }

    /// Each key's latest record by event time. Of equals, or without event time, it is the last to
    /// arrive.
    ///
    /// ```
    /// # use standfast::{Config, IterSource, Job, block_on};
    /// # use standfast::{Update};
    /// # let job = Job::new("example");
    /// let prices = job.source("prices", IterSource::new([('a', 3), ('a', 4)])).keyed();
    /// let latest = prices.last("latest").output("out");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// assert_eq!(block_on(latest.into_vec())?, [Update::put('a', 3), Update::put('a', 4)]);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn last(self, name: &str) -> Stream<Update<K, T>> {
        self.signed("the last record".to_owned(), &[])
            .process(name, Edge { is_last: true, types: PhantomData })
    }

    /// The `count` records of each key with the greatest `score`, as a row for each rank from 1. Of
    /// equals, the first to arrive is ahead. For the least, use [`Reverse`](std::cmp::Reverse).
    ///
    /// A key that expires has its rows deleted. To rank rows that themselves change, use
    /// [`Stream::regroup`].
    ///
    /// ```
    /// # use standfast::{Config, IterSource, Job, block_on};
    /// # use standfast::{Update};
    /// # let job = Job::new("example");
    /// let bids = job.source("bids", IterSource::new([('a', 5), ('a', 9), ('a', 1)])).keyed();
    /// let best = bids.top("best", 2, |price| *price).output("out");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// let moves = [(1, 5), (1, 9), (2, 5)].map(|(rank, price)| Update::put(('a', rank), price));
    /// assert_eq!(block_on(best.into_vec())?, moves);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn top<R: Ord>(
        self,
        name: &str,
        count: usize,
        score: impl Fn(&T) -> R + Send + Sync + 'static,
    ) -> Stream<Update<(K, u64), T>> {
        self.check_rows(name, count);
        self.counting(name, format!("the top {count}"), &[])
            .process(name, Top { most: count, score, types: PhantomData })
    }
}

impl<K: Key, V: Data> Stream<Update<K, V>> {
    /// Ends the stream in a sink that gets all updates of a key in one task, in order, even across a
    /// rescale. See `PostgresSink::updates` and `Kafka::updates`.
    pub fn apply(self, name: &str, sink: impl Sink<Update<K, V>>) {
        let vertex = Vertex::sink(name, &self.tails, sink);
        self.end(Vertex { wire: Wire::keyed::<Update<K, V>>(), ..vertex });
    }

    /// Groups the rows that these updates keep, for results over the rows as they stand. The
    /// operator `name` holds every row.
    pub fn regroup<G: Key>(
        self,
        name: &str,
        group_of: impl Fn(&K, &V) -> G + Send + Sync + 'static,
    ) -> Regrouped<G, K, V> {
        let rows = self
            .into_records()
            .glue(|it| Some((it.key, it.value)))
            .keyed()
            .signed("a regrouping".to_owned(), &[]);
        Regrouped(rows.process(name, Regroup(group_of, PhantomData)).keyed())
    }
}

/// Rows that change, in groups. See [`Stream::regroup`].
///
/// Rows from different tasks change in no fixed order, so results on the way may differ from run to
/// run. The last ones do not.
///
/// ```
/// # use standfast::{Config, IterSource, Job, block_on};
/// # let job = Job::new("example");
/// let points = job.source("points", IterSource::new([('a', 5), ('b', 3), ('b', 4)])).keyed();
/// let totals = points.aggregate("totals", |sum: &mut u32, points| *sum += points);
/// let all = totals.regroup("players", |_, _| ());
/// let leader = all.clone().top("leader", 1, |total| *total).filter_map(|it| it.value).output("a");
/// let sum = all.aggregate("sum", |sum: &mut u32, new| *sum += new, |sum, old| *sum -= old);
/// let sum = sum.filter_map(|update| update.value).output("b");
/// # let _running = block_on(job.start(Config::new()))?;
/// assert_eq!(block_on(leader.into_vec())?, [('a', 5), ('b', 7)]);
/// assert_eq!(block_on(sum.into_vec())?, [5, 8, 12]);
/// # Ok::<(), standfast::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "groups do nothing until they are aggregated or ranked"]
pub struct Regrouped<G, K, V>(Keyed<G, Change<K, V>>);

impl<G: Key, K: Key, V: Data> Regrouped<G, K, V> {
    /// Each group's aggregate. When a row changes, `subtract` takes its old value out. A group is
    /// deleted with its last row.
    pub fn aggregate<A: Data + Default>(
        self,
        name: &str,
        add: impl Fn(&mut A, &V) + Send + Sync + 'static,
        subtract: impl Fn(&mut A, &V) + Send + Sync + 'static,
    ) -> Stream<Update<G, A>> {
        let groups = self.0.signed("an aggregate of rows that change".to_owned(), &[]);
        groups.process(name, GroupAggregate { add, subtract, types: PhantomData })
    }

    /// The `count` rows of each group with the greatest `score`, with their keys, as a row for each
    /// rank from 1. Of equals, the least key is ahead. Scores are stored, so a later program must
    /// give a row the same one.
    pub fn top<R: Key>(
        self,
        name: &str,
        count: usize,
        score: impl Fn(&V) -> R + Send + Sync + 'static,
    ) -> Stream<Update<(G, u64), (K, V)>> {
        self.0.check_rows(name, count);
        let groups = self.0.signed(format!("the top {count} of rows that change"), &[]);
        groups.process(name, GroupTop { most: count, score, types: PhantomData })
    }
}
