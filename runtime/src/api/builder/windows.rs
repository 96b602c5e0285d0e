//! Keyed streams that have been cut into windows.

use std::marker::PhantomData;
use std::time::Duration;

use super::{Keyed, Stream};
use crate::base::data::{Data, Key};
use crate::dataflow::operator::{Aggregate, Either, Sessions, Window, Windowed};

impl<K: Key, T: Data> Keyed<K, T> {
    /// Groups each key's records into windows of event time.
    pub fn window(self, window: Window) -> Windows<K, T> {
        Windows { keyed: self, window, lateness: Duration::ZERO }
    }

    /// Groups each key's records into sessions. One ends after `gap` of event time with no record.
    pub fn sessions(self, gap: Duration) -> SessionWindows<K, T> {
        SessionWindows { keyed: self, gap, lateness: Duration::ZERO }
    }
}

/// Tumbling or sliding windows. See [`Keyed::window`].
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
    lateness: Duration,
}

impl<K: Key, T: Data> Windows<K, T> {
    /// Keeps each window for `span` past its end. A record in that time has it emitted again.
    pub fn allow_lateness(self, span: Duration) -> Self {
        Self { lateness: span, ..self }
    }

    /// Adds each record, as it arrives, to an aggregate that starts as `A::default()`.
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
        let Self { keyed, window, lateness } = self;
        keyed.check_window(name, window);
        keyed
            .signed(window.describe(), &[("allow_lateness", lateness)])
            .process(name, Aggregate { window, lateness, add, types: PhantomData })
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
    lateness: Duration,
}

impl<K: Key, T: Data> SessionWindows<K, T> {
    /// Accepts records up to `span` behind the watermark. A session that one changes is emitted
    /// again.
    pub fn allow_lateness(self, span: Duration) -> Self {
        Self { lateness: span, ..self }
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
        let Self { keyed, gap, lateness } = self;
        keyed.check_timed(name);
        if gap < Duration::from_millis(1) {
            keyed.mistake(name, "a session's gap must be at least 1 ms");
        }
        let kind = format!("sessions with a gap of {} ms", gap.as_millis());
        keyed
            .signed(kind, &[("allow_lateness", lateness)])
            .process(name, Sessions { gap, lateness, add, merge, types: PhantomData })
    }
}
