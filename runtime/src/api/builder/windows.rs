//! Keyed streams that have been cut into windows of time.

use std::marker::PhantomData;
use std::time::Duration;

use super::meaning::Meaning;
use super::{Keyed, Stream};
use crate::base::data::{Data, Key};
use crate::base::time::Timestamp;
use crate::dataflow::builtin::{
    Aggregate, CountDistinct, Early, Final, Fold, Panes, Results, Revision, Slices, Window,
    Windowed, place_among,
};
use crate::dataflow::operator::Either;
use crate::dataflow::signature::Traits;
use crate::dataflow::update::Update;

impl<K: Key, T: Data> Keyed<K, T> {
    /// Groups each key's records into windows of event time.
    pub fn window(self, window: Window) -> Windows<K, T> {
        Windows { keyed: self, window, rules: Rules::default() }
    }
}

/// When windows or sessions are emitted.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Rules {
    pub(super) lateness: Duration,
    pub(super) early: Early,
    on_wall_clock: bool,
    pub(super) as_updates: bool,
}

impl Rules {
    /// Checks them, and signs the next operator of `keyed` as `kind`.
    pub(super) fn sign<K: Key, T: Data>(
        self,
        keyed: Keyed<K, T>,
        name: &str,
        kind: String,
    ) -> Keyed<K, T> {
        if self.early.every.is_some_and(|it| it.as_millis() == 0) || self.early.after == Some(0) {
            keyed.mistake(name, "early results can come every 1 ms or after 1 record, at the most");
        }
        if !self.on_wall_clock {
            keyed.check_timed(name);
        } else if !self.lateness.is_zero() {
            keyed.mistake(
                name,
                "no record is late on the wall clock, so it needs no `allow_lateness`",
            );
        }
        keyed.refuse_expiry(
            name,
            "drop windows that are still open, and those free their state by themselves",
        );
        let clock = if self.on_wall_clock { ", on the wall clock" } else { "" };
        // Windows that come as updates keep the same panes as those that do not.
        let also_reads = self.as_updates.then(|| format!("{kind}{clock}"));
        let form = if self.as_updates { ", as updates" } else { "" };
        let mut keyed =
            keyed.counting(name, kind + form + clock, &[("allow_lateness", self.lateness)]);
        keyed.signature.traits = Traits { has_panes: true, also_reads };
        keyed
    }

    pub(super) fn panes<R, K, T, A>(self, results: R) -> Panes<R, K, T, A> {
        let Self { lateness, on_wall_clock, .. } = self;
        Panes { lateness, on_wall_clock, results, types: PhantomData }
    }

    /// `windows`, which do not say whether they have come before.
    pub(super) fn unmarked<T>(self, windows: Stream<T>) -> Stream<T> {
        if self.lateness.is_zero() { windows } else { windows.inheriting(Meaning::Repeats) }
    }

    /// For results that cannot say that they are early.
    pub(super) fn refuse_early<K: Key, T: Data>(self, keyed: &Keyed<K, T>, name: &str) {
        if self.early.every.is_some() || self.early.after.is_some() {
            keyed.mistake(name, "early results come only from `updates`, which marks them as such");
        }
    }
}

/// Tumbling, sliding or calendar windows. See [`Keyed::window`].
///
/// A window is emitted when the watermark reaches its end. A record is late if all its windows
/// have closed; late records are counted in the job's [`Report`](crate::Report).
///
/// ```
/// # use std::time::Duration;
/// # use standfast::{Config, IterSource, Job, Timestamp, Watermarks, Window, block_on};
/// # let job = Job::new("example");
/// let counts = job
///     .source("clicks", IterSource::new([(7u32, 100), (7, 900), (7, 1200)]))
///     .event_time(Watermarks::ordered(), |&(_, millis)| Timestamp::from_millis(millis))
///     .key_by(|&(user, _)| user)
///     .window(Window::tumbling(Duration::from_secs(1)))
///     .aggregate("seconds", |clicks: &mut u32, _| *clicks += 1)
///     .map(|second| second.value)
///     .output("counts");
/// # let _running = block_on(job.start(Config::new()))?;
/// assert_eq!(block_on(counts.into_vec())?, [2, 1]);
/// # Ok::<(), standfast::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "windows do nothing until they are aggregated"]
pub struct Windows<K, T> {
    keyed: Keyed<K, T>,
    window: Window,
    rules: Rules,
}

impl<K: Key, T: Data> Windows<K, T> {
    /// Keeps each window for `span` past its end. A record in that time has it emitted again,
    /// so take the results from [`Self::updates`]. Results in any other form are refused by whatever
    /// takes them, unless [`Stream::into_records`] says that repeats do no harm there.
    pub fn allow_lateness(mut self, span: Duration) -> Self {
        self.rules.lateness = span;
        self
    }

    /// Has [`Self::updates`] emit each open window that has changed, once in each `period` of the wall clock.
    pub fn early_every(mut self, period: Duration) -> Self {
        self.rules.early.every = Some(period);
        self
    }

    /// Has [`Self::updates`] emit an open window after each `count` records.
    pub fn early_after(mut self, count: u64) -> Self {
        self.rules.early.after = Some(count);
        self
    }

    /// Puts records into windows by when they arrive, and ends those by the wall clock, or with the
    /// input. It needs no event time. A result has the watermark as its own.
    ///
    /// ```
    /// # use standfast::{Config, IterSource, Job, block_on};
    /// # use std::time::Duration;
    /// # use standfast::{Window};
    /// # let job = Job::new("example");
    /// let clicks = job.source("clicks", IterSource::new(['a', 'a'])).key_by(|user| *user);
    /// let seconds = clicks.window(Window::tumbling(Duration::from_secs(1))).on_wall_clock();
    /// let counts = seconds.aggregate("seconds", |clicks: &mut u32, _| *clicks += 1).output("counts");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// assert_eq!(block_on(counts.into_vec())?.iter().map(|it| it.value).sum::<u32>(), 2);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn on_wall_clock(mut self) -> Self {
        self.rules.on_wall_clock = true;
        self
    }

    /// Adds each record, as it arrives, to an aggregate that starts as `A::default()`. Where windows
    /// overlap, it is added to each; [`Self::combine`] spares that.
    pub fn aggregate<A: Data + Default>(
        self,
        name: &str,
        add: impl Fn(&mut A, &T) + Send + Sync + 'static,
    ) -> Stream<Windowed<K, A>> {
        self.aggregate_or_late(name, add).glue(Either::left)
    }

    /// As [`Self::aggregate`], with the late records on the right. Part them with
    /// [`Stream::split`].
    pub fn aggregate_or_late<A: Data + Default>(
        self,
        name: &str,
        add: impl Fn(&mut A, &T) + Send + Sync + 'static,
    ) -> Stream<Either<Windowed<K, A>, T>> {
        self.finals(name, "", add)
    }

    /// As [`Self::aggregate`], but a record costs the same however many windows it is in. It is added
    /// once, to the slice between two starts or ends. `merge` adds a later slice to an earlier.
    ///
    /// [`Handle::query_windows`](crate::Handle::query_windows) cannot read slices.
    ///
    /// ```
    /// # use standfast::{Config, IterSource, Job, block_on};
    /// # use std::time::Duration;
    /// # use standfast::{Timestamp, Watermarks, Window};
    /// # let job = Job::new("example");
    /// let sums = job
    ///     .source("amounts", IterSource::new([(1, 0), (2, 1500)]))
    ///     .event_time(Watermarks::ordered(), |&(_, millis)| Timestamp::from_millis(millis))
    ///     .key_by(|_| ())
    ///     .window(Window::sliding(Duration::from_secs(2), Duration::from_secs(1)))
    ///     .combine("sums", |sum: &mut u32, (amount, _)| *sum += amount, |sum, more| *sum += more)
    ///     .map(|window| window.value)
    ///     .output("out");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// assert_eq!(block_on(sums.into_vec())?, [1, 3, 2]);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn combine<A: Data + Default>(
        self,
        name: &str,
        add: impl Fn(&mut A, &T) + Send + Sync + 'static,
        merge: impl Fn(&mut A, A) + Send + Sync + 'static,
    ) -> Stream<Windowed<K, A>> {
        let Some(window) = self.window.overlapping().filter(|_| !self.rules.on_wall_clock) else {
            return self.aggregate(name, add);
        };
        self.rules.refuse_early(&self.keyed, name);
        let slices =
            Slices { window, lateness: self.rules.lateness, add, merge, types: PhantomData };
        self.rules
            .unmarked(self.signed(name, ", in slices").process(name, slices).glue(Either::left))
    }

    /// As [`Self::aggregate`], as updates to a row for each key and start. Each says whether it is
    /// early, on time or late.
    ///
    /// ```
    /// # use standfast::{Config, IterSource, Job, block_on};
    /// # use std::time::Duration;
    /// # use standfast::{Timestamp, Watermarks, Window, Timing};
    /// # let job = Job::new("example");
    /// let counts = job
    ///     .source("clicks", IterSource::new([('a', 0), ('a', 1), ('b', 1000), ('a', 2)]))
    ///     .event_time(Watermarks::ordered(), |&(_, millis)| Timestamp::from_millis(millis))
    ///     .keyed()
    ///     .window(Window::tumbling(Duration::from_secs(1)))
    ///     .early_after(2)
    ///     .allow_lateness(Duration::from_secs(1))
    ///     .updates("seconds", |clicks: &mut u32, _| *clicks += 1)
    ///     .filter_map(|update| update.value.map(|it| (update.key.0, it.timing, it.value)))
    ///     .output("counts");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// let of_a = [('a', Timing::Early, 2), ('a', Timing::OnTime, 2), ('a', Timing::Late, 3)];
    /// assert_eq!(block_on(counts.into_vec())?[..3], of_a);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn updates<A: Data + Default>(
        mut self,
        name: &str,
        add: impl Fn(&mut A, &T) + Send + Sync + 'static,
    ) -> Stream<Update<(K, Timestamp), Revision<A>>> {
        let early = self.rules.early;
        self.rules.as_updates = true;
        self.fold(name, "", add, early)
    }

    /// Each window's `count` records with the greatest `score`, best first. Of equals, the first to
    /// arrive is ahead.
    ///
    /// ```
    /// # use standfast::{Config, IterSource, Job, block_on};
    /// # use std::time::Duration;
    /// # use standfast::{Timestamp, Watermarks, Window};
    /// # let job = Job::new("example");
    /// let best = job
    ///     .source("bids", IterSource::new([(5, 0), (9, 1), (7, 2)]))
    ///     .event_time(Watermarks::ordered(), |&(_, millis)| Timestamp::from_millis(millis))
    ///     .key_by(|_| ())
    ///     .window(Window::tumbling(Duration::from_secs(1)))
    ///     .top("best", 2, |&(price, _)| price)
    ///     .flat_map(|window| window.value)
    ///     .output("out");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// assert_eq!(block_on(best.into_vec())?, [(9, 1), (7, 2)]);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn top<R: Ord>(
        self,
        name: &str,
        count: usize,
        score: impl Fn(&T) -> R + Send + Sync + 'static,
    ) -> Stream<Windowed<K, Vec<T>>> {
        self.keyed.check_rows(name, count);
        let offer = move |best: &mut Vec<T>, record: &T| {
            if let Some(place) = place_among(best, count, record, &score) {
                best.truncate(count - 1);
                best.insert(place, record.clone());
            }
        };
        self.finals(name, &format!(", with their top {count}"), offer).glue(Either::left)
    }

    /// How many distinct values each window has. The count is exact.
    ///
    /// ```
    /// # use standfast::{Config, IterSource, Job, block_on};
    /// # use std::time::Duration;
    /// # use standfast::{Timestamp, Watermarks, Window};
    /// # let job = Job::new("example");
    /// let users = job
    ///     .source("visits", IterSource::new([('a', 0), ('b', 1), ('a', 2)]))
    ///     .event_time(Watermarks::ordered(), |&(_, millis)| Timestamp::from_millis(millis))
    ///     .key_by(|_| ())
    ///     .window(Window::tumbling(Duration::from_secs(1)))
    ///     .count_distinct("users", |&(user, _)| user)
    ///     .map(|window| window.value)
    ///     .output("out");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// assert_eq!(block_on(users.into_vec())?, [2]);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn count_distinct<V: Key>(
        self,
        name: &str,
        value_of: impl Fn(&T) -> V + Send + Sync + 'static,
    ) -> Stream<Windowed<K, u64>> {
        self.finals(name, ", with their distinct values", CountDistinct(value_of))
            .glue(Either::left)
    }

    fn finals<A: Data + Default>(
        self,
        name: &str,
        form: &str,
        fold: impl Fold<K, T, A>,
    ) -> Stream<Either<Windowed<K, A>, T>> {
        self.rules.refuse_early(&self.keyed, name);
        self.rules.unmarked(self.fold(name, form, fold, Final))
    }

    fn fold<A: Data + Default, R: Results<K, T, A>>(
        self,
        name: &str,
        form: &str,
        fold: impl Fold<K, T, A>,
        results: R,
    ) -> Stream<R::Out> {
        let operator = Aggregate { window: self.window, fold, panes: self.rules.panes(results) };
        self.signed(name, form).process(name, operator)
    }

    fn signed(self, name: &str, form: &str) -> Keyed<K, T> {
        self.keyed.check_window(name, self.window);
        self.rules.sign(self.keyed, name, self.window.describe() + form)
    }
}
