//! Joins of two keyed streams.

use std::marker::PhantomData;
use std::time::Duration;

use super::{Keyed, Stream};
use crate::base::data::{Data, Key};
use crate::dataflow::builtin::{
    Inline, IntervalJoin, Keeping, Pairing, Shared, Window, WindowJoin,
};

impl<K: Key, T: Data> Keyed<K, T> {
    /// Begins a join with the records of `other` that have the same key.
    pub fn join<U: Data>(self, other: Keyed<K, U>) -> Join<K, T, U> {
        Join { left: self, right: other, bound: Bound::Interval(None) }
    }

    /// Pairs each record with those of `other` that have its key and are in its window.
    pub fn window_join<U: Data>(
        self,
        name: &str,
        other: Keyed<K, U>,
        window: Window,
    ) -> Stream<(T, U)> {
        self.join(other).window(window).inner(name)
    }

    /// Pairs each record with those of `other` that have its key, and a time from `before` earlier
    /// to `after` later, both included. A record behind the watermark is late.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use standfast::{Config, IterSource, Job, Timestamp, Watermarks, block_on};
    /// # let job = Job::new("example");
    /// let by_order = |name, events: [(u32, i64); 2]| {
    ///     job.source(name, IterSource::new(events))
    ///         .event_time(Watermarks::ordered(), |&(_, millis)| Timestamp::from_millis(millis))
    ///         .keyed()
    /// };
    /// let placed = by_order("placed", [(1, 0), (2, 0)]);
    /// let paid = by_order("paid", [(1, 800), (2, 5000)]);
    /// let prompt = placed.interval_join("prompt", paid, Duration::ZERO, Duration::from_secs(1));
    /// let pairs = prompt.output("pairs");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// assert_eq!(block_on(pairs.into_vec())?, [(0, 800)]);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn interval_join<U: Data>(
        self,
        name: &str,
        other: Keyed<K, U>,
        before: Duration,
        after: Duration,
    ) -> Stream<(T, U)> {
        self.join(other).interval(before, after).inner(name)
    }
}

/// A join of two streams. See [`Keyed::join`].
///
/// A pair is emitted as soon as its second record arrives. An outer join also emits each record
/// that found no partner, once the watermark says that none can come.
///
/// Without an [`interval`](Self::interval) or a [`window`](Self::window) it needs no event time, and
/// keeps every record, until [`Keyed::expire`] drops its key. It can then only be inner.
///
/// ```
/// # use standfast::{Config, IterSource, Job, block_on};
/// # use std::time::Duration;
/// # use standfast::{Timestamp, Watermarks};
/// # let job = Job::new("example");
/// let by_order = |name, events: Vec<(u32, i64)>| {
///     job.source(name, IterSource::new(events))
///         .event_time(Watermarks::ordered(), |&(_, millis)| Timestamp::from_millis(millis))
///         .key_by(|&(order, _)| order)
/// };
/// let placed = by_order("placed", vec![(1, 0), (2, 0)]);
/// let paid = by_order("paid", vec![(1, 800)]);
/// let orders = placed.join(paid).interval(Duration::ZERO, Duration::from_secs(1)).left("orders");
/// let unpaid = orders.filter_map(|(order, paid)| paid.is_none().then_some(order.0)).output("unpaid");
/// # let _running = block_on(job.start(Config::new()))?;
/// assert_eq!(block_on(unpaid.into_vec())?, [2]);
/// # Ok::<(), standfast::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "a join does nothing until it is made inner, left, right or full"]
pub struct Join<K, L, R> {
    left: Keyed<K, L>,
    right: Keyed<K, R>,
    bound: Bound,
}

const DROPS_PARTNERS: &str =
    "drop records that may yet find a partner, and the join frees them by itself";

#[derive(Clone, Copy, Debug)]
enum Bound {
    Interval(Option<(Duration, Duration)>),
    Window(Window),
}

impl<K: Key, L: Data, R: Data> Join<K, L, R> {
    /// Pairs a left record only with right ones from `before` earlier to `after` later, both
    /// included. A record behind the watermark is late.
    pub fn interval(self, before: Duration, after: Duration) -> Self {
        Self { bound: Bound::Interval(Some((before, after))), ..self }
    }

    /// Pairs records only within a window, and once for each that they share.
    pub fn window(self, window: Window) -> Self {
        Self { bound: Bound::Window(window), ..self }
    }

    /// The pairs.
    pub fn inner(self, name: &str) -> Stream<(L, R)> {
        self.run(name, Pairing { both: |l, r| (l, r), left: None, right: None })
    }

    /// The pairs, and the left records that have no partner.
    pub fn left(self, name: &str) -> Stream<(L, Option<R>)> {
        self.run(
            name,
            Pairing { both: |l, r| (l, Some(r)), left: Some(|l| (l, None)), right: None },
        )
    }

    /// The pairs, and the right records that have no partner.
    pub fn right(self, name: &str) -> Stream<(Option<L>, R)> {
        self.run(
            name,
            Pairing { both: |l, r| (Some(l), r), left: None, right: Some(|r| (None, r)) },
        )
    }

    /// The pairs, and all records that have no partner.
    pub fn full(self, name: &str) -> Stream<(Option<L>, Option<R>)> {
        let both = |l, r| (Some(l), Some(r));
        self.run(
            name,
            Pairing { both, left: Some(|l| (Some(l), None)), right: Some(|r| (None, Some(r))) },
        )
    }

    fn run<U: Data>(self, name: &str, pairing: Pairing<L, R, U>) -> Stream<U> {
        if const { std::mem::needs_drop::<(L, R)>() } {
            self.run_keeping::<U, Shared>(name, pairing)
        } else {
            self.run_keeping::<U, Inline>(name, pairing)
        }
    }

    fn run_keeping<U: Data, H: Keeping>(self, name: &str, pairing: Pairing<L, R, U>) -> Stream<U> {
        let both = self.left.connect_as::<R, H::Of<L>, H::Of<R>>(self.right);
        let types = PhantomData::<fn((K, H)) -> (K, H)>;
        let outer = match (pairing.left, pairing.right) {
            (None, None) => "",
            (Some(_), None) => ", left outer",
            (None, Some(_)) => ", right outer",
            (Some(_), Some(_)) => ", full outer",
        };
        match self.bound {
            Bound::Window(window) => {
                both.check_timed(name);
                both.check_window(name, window);
                both.refuse_expiry(name, DROPS_PARTNERS);
                both.counting(name, format!("a join of {}{outer}", window.describe()), &[])
                    .process(name, WindowJoin { window, pairing, types })
            }
            Bound::Interval(reach @ Some((before, after))) => {
                both.check_timed(name);
                both.refuse_expiry(name, DROPS_PARTNERS);
                both.counting(
                    name,
                    format!("an interval join{outer}"),
                    &[("before", before), ("after", after)],
                )
                .process(name, IntervalJoin { reach, pairing, types })
            }
            Bound::Interval(reach @ None) => {
                if !outer.is_empty() {
                    both.mistake(name, "an outer join needs an `interval` or a `window`, to know that no partner will come");
                }
                both.counting(name, "a join without a bound".to_owned(), &[])
                    .process(name, IntervalJoin { reach, pairing, types })
            }
        }
    }
}
