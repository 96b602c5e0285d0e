//! Keyed streams that have been cut into sessions.

use std::time::Duration;

use super::windows::Rules;
use super::{Keyed, Stream};
use crate::base::data::{Data, Key};
use crate::base::time::Timestamp;
use crate::dataflow::builtin::{Final, Results, Revision, Sessions, Windowed};
use crate::dataflow::operator::Either;

use crate::dataflow::update::Update;

impl<K: Key, T: Data> Keyed<K, T> {
    /// Groups each key's records into sessions. One ends after `gap` of event time with no record.
    pub fn sessions(self, gap: Duration) -> SessionWindows<K, T> {
        SessionWindows { keyed: self, gap, rules: Rules::default() }
    }
}

/// Session windows. See [`Keyed::sessions`].
///
/// A session runs from its first record until a gap after its last, and is emitted when the
/// watermark gets there. A record is late if it is behind the watermark.
///
/// ```
/// # use std::time::Duration;
/// # use standfast::{Config, IterSource, Job, Timestamp, Watermarks, block_on};
/// # let job = Job::new("example");
/// let lengths = job
///     .source("clicks", IterSource::new([(7u32, 0), (7, 400), (7, 9000)]))
///     .event_time(Watermarks::ordered(), |&(_, millis)| Timestamp::from_millis(millis))
///     .key_by(|&(user, _)| user)
///     .sessions(Duration::from_secs(1))
///     .aggregate("sessions", |clicks: &mut u32, _| *clicks += 1, |ours, theirs| *ours += theirs)
///     .map(|session| session.value)
///     .output("lengths");
/// # let _running = block_on(job.start(Config::new()))?;
/// assert_eq!(block_on(lengths.into_vec())?, [2, 1]);
/// # Ok::<(), standfast::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "windows do nothing until they are aggregated"]
pub struct SessionWindows<K, T> {
    keyed: Keyed<K, T>,
    gap: Duration,
    rules: Rules,
}

impl<K: Key, T: Data> SessionWindows<K, T> {
    /// Accepts records up to `span` behind the watermark. A session that one changes is emitted
    /// again, so take the results from [`Self::updates`], as for [windows](crate::Windows::allow_lateness).
    pub fn allow_lateness(mut self, span: Duration) -> Self {
        self.rules.lateness = span;
        self
    }

    /// Has [`Self::updates`] emit each open session that has changed, once in each `period` of the wall clock.
    pub fn early_every(mut self, period: Duration) -> Self {
        self.rules.early.every = Some(period);
        self
    }

    /// Has [`Self::updates`] emit an open session after each `count` records.
    pub fn early_after(mut self, count: u64) -> Self {
        self.rules.early.after = Some(count);
        self
    }

    /// Adds each record to its session's aggregate. When a record bridges two sessions, `merge`
    /// adds the later aggregate to the earlier.
    pub fn aggregate<A: Data + Default>(
        self,
        name: &str,
        add: impl Fn(&mut A, &T) + Send + Sync + 'static,
        merge: impl Fn(&mut A, A) + Send + Sync + 'static,
    ) -> Stream<Windowed<K, A>> {
        self.aggregate_or_late(name, add, merge).glue(Either::left)
    }

    /// As [`Self::aggregate`], with the late records on the right.
    pub fn aggregate_or_late<A: Data + Default>(
        self,
        name: &str,
        add: impl Fn(&mut A, &T) + Send + Sync + 'static,
        merge: impl Fn(&mut A, A) + Send + Sync + 'static,
    ) -> Stream<Either<Windowed<K, A>, T>> {
        self.rules.refuse_early(&self.keyed, name);
        self.rules.unmarked(self.run(name, add, merge, Final))
    }

    /// As [`Windows::updates`](crate::Windows::updates). If a session has come to have another
    /// start, the rows that it had before are deleted.
    pub fn updates<A: Data + Default>(
        mut self,
        name: &str,
        add: impl Fn(&mut A, &T) + Send + Sync + 'static,
        merge: impl Fn(&mut A, A) + Send + Sync + 'static,
    ) -> Stream<Update<(K, Timestamp), Revision<A>>> {
        let early = self.rules.early;
        self.rules.as_updates = true;
        self.run(name, add, merge, early)
    }

    fn run<A: Data + Default, R: Results<K, T, A>>(
        self,
        name: &str,

        add: impl Fn(&mut A, &T) + Send + Sync + 'static,
        merge: impl Fn(&mut A, A) + Send + Sync + 'static,
        results: R,
    ) -> Stream<R::Out> {
        let Self { keyed, gap, rules } = self;
        if gap < Duration::from_millis(1) {
            keyed.mistake(name, "a session's gap must be at least 1 ms");
        }
        let keyed =
            rules.sign(keyed, name, format!("sessions with a gap of {} ms", gap.as_millis()));
        keyed.process(name, Sessions { gap, add, merge, panes: rules.panes(results) })
    }
}
