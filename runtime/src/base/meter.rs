//! Counting and timing the requests and the effects that this process makes.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use serde::Serialize;

use crate::base::data::without_paths;
use crate::base::error::ErrorKind;

/// The upper ends of a histogram's buckets.
const BOUNDS_MICROS: [u64; 15] = [
    250, 500, 1000, 2500, 5000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000,
    2_500_000, 5_000_000, 10_000_000,
];

/// An effect's name may be made up as the job runs. Past so many histograms, the new ones share one.
const MOST_HISTOGRAMS: usize = 1000;

/// The requests of one kind that this process has made, or its attempts at one kind of effect, since the job started here.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RequestSnapshot {
    /// The actor or service. For a transaction it is the actor of its first instance.
    pub operator: String,
    /// The name of the message's or the transaction's type, or of the effect.
    pub message: String,
    /// `ok`; the [kind](crate::ErrorKind) of the error, in lower case; or `dropped`, if the caller stopped waiting.
    /// An attempt at an effect is `ok`, `retried` or `failed`.
    pub outcome: String,
    /// How many there were.
    pub count: u64,
    /// How long they took together.
    pub time: Duration,
    /// For each of some times, how many took no longer.
    pub within: Vec<(Duration, u64)>,
}

/// How a request, or an attempt at an effect, ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Ending {
    Ok,
    Error(ErrorKind),
    /// The caller stopped waiting.
    Dropped,
    Retried,
    Failed,
}

#[derive(Clone, Copy, Default)]
struct Histogram {
    /// The last is for those beyond all bounds.
    counts: [u64; BOUNDS_MICROS.len() + 1],
    time: Duration,
}

/// By operator, type of message and ending.
#[derive(Default)]
pub(crate) struct RequestMeter(
    DashMap<(Arc<str>, Cow<'static, str>, Ending), Histogram, foldhash::fast::RandomState>,
);

impl RequestMeter {
    pub(crate) fn note_effect(
        &self,
        actor: Arc<str>,
        name: String,
        ending: Ending,
        took: Duration,
    ) {
        let key = (actor, Cow::Owned(name), ending);
        let fits = self.0.contains_key(&key) || self.0.len() < MOST_HISTOGRAMS;
        self.note(key.0, if fits { key.1 } else { "(other)".into() }, ending, took);
    }

    pub(crate) fn note(
        &self,
        operator: Arc<str>,
        message: Cow<'static, str>,
        ending: Ending,
        took: Duration,
    ) {
        let bucket = BOUNDS_MICROS.partition_point(|&bound| Duration::from_micros(bound) < took);
        let mut histogram = self.0.entry((operator, message, ending)).or_default();
        histogram.counts[bucket] += 1;
        histogram.time += took;
    }

    pub(crate) fn snapshot(&self) -> Vec<RequestSnapshot> {
        // Two types may have one short name.
        let mut all = BTreeMap::<_, Histogram>::new();
        for entry in &self.0 {
            let ((operator, message, ending), more) = entry.pair();
            let outcome = match ending {
                Ending::Error(kind) => format!("{kind:?}").to_lowercase(),
                ending => format!("{ending:?}").to_lowercase(),
            };
            let sum =
                all.entry((operator.to_string(), without_paths(message), outcome)).or_default();
            sum.counts.iter_mut().zip(more.counts).for_each(|(sum, more)| *sum += more);
            sum.time += more.time;
        }
        let show = |((operator, message, outcome), Histogram { counts, time })| {
            let so_far =
                |(bucket, &bound)| (Duration::from_micros(bound), counts[..=bucket].iter().sum());
            let within = BOUNDS_MICROS.iter().enumerate().map(so_far).collect();
            RequestSnapshot { operator, message, outcome, count: counts.iter().sum(), time, within }
        };
        all.into_iter().map(show).collect()
    }
}
