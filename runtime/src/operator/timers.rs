//! Timers, and the expiry of state, which rests on them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::data::Key;
use crate::state::{Sorted, Table};
use crate::time::Timestamp;

/// A moment at which [`Operator::on_timer`](crate::Operator::on_timer) is called for a key.
/// Setting the same timer twice sets it once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Timer {
    time: Timestamp,
    event: bool,
}

impl Timer {
    /// Fires when the watermark reaches `time`. At the end of input all of these fire.
    pub fn event(time: Timestamp) -> Self {
        Self { time, event: true }
    }

    /// Fires when the wall clock reaches `time`, unless the input has ended.
    pub fn processing(time: Timestamp) -> Self {
        Self { time, event: false }
    }

    /// The time that it was set for.
    pub fn time(self) -> Timestamp {
        self.time
    }

    /// Whether it is in event time.
    pub fn is_event_time(self) -> bool {
        self.event
    }
}

/// When a key that gets no more records loses its state. See
/// [`Keyed::expire`](crate::Keyed::expire).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expiry {
    pub(crate) after: Duration,
    pub(crate) event: bool,
}

impl Expiry {
    /// When the watermark is `span` past the time of the key's latest record.
    pub fn event_time(span: Duration) -> Self {
        Self { after: span, event: true }
    }

    /// When the wall clock is `span` past the arrival of the key's last record.
    pub fn processing_time(span: Duration) -> Self {
        Self { after: span, event: false }
    }

    pub(super) fn timer(self, time: Timestamp) -> Timer {
        Timer { time, event: self.event }
    }
}

/// Whose timer it is. At the same moment, the operator's goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) enum Owner {
    Operator,
    Expiry,
}

/// Timers fire in the order of this key, which is the same on every replica.
type Alarm<K> = (Timestamp, Owner, K);
type Alarms<K> = Table<Alarm<K>, (), Sorted<Alarm<K>>>;

pub(super) struct Timers<K> {
    pub(super) event: Alarms<K>,
    pub(super) processing: Alarms<K>,
}

impl<K: Key> Timers<K> {
    pub(super) fn new() -> Self {
        Self { event: Table::new("#event-timers"), processing: Table::new("#processing-timers") }
    }

    fn table(&mut self, timer: Timer) -> &mut Alarms<K> {
        if timer.event { &mut self.event } else { &mut self.processing }
    }

    pub(super) fn set(&mut self, timer: Timer, owner: Owner, key: &K) {
        let (table, alarm) = (self.table(timer), (timer.time, owner, key.clone()));
        if table.get(&alarm).is_none() {
            table.insert(&alarm, ());
        }
    }

    pub(super) fn cancel(&mut self, timer: Timer, owner: Owner, key: &K) {
        self.table(timer).remove(&(timer.time, owner, key.clone()));
    }

    pub(super) fn due(&self, watermark: Timestamp, now: Timestamp) -> Option<(Timer, Owner, &K)> {
        [(&self.event, watermark, true), (&self.processing, now, false)].into_iter().find_map(
            |(alarms, reached, event)| {
                let (time, owner, key) =
                    alarms.index().first().filter(|first| first.0 <= reached)?;
                Some((Timer { time: *time, event }, *owner, key))
            },
        )
    }

    pub(super) fn pop_due(
        &mut self,
        watermark: Timestamp,
        now: Timestamp,
    ) -> Option<(Timer, Owner, K)> {
        let (timer, owner, key) = self.due(watermark, now)?;
        let key = key.clone();
        self.cancel(timer, owner, &key);
        Some((timer, owner, key))
    }

    pub(super) fn next_on_wall_clock(&self) -> Option<Timestamp> {
        self.processing.index().first().map(|first| first.0)
    }

    pub(super) fn adopt(&mut self, old: Self, keep: impl Fn(&K) -> bool) {
        for (ours, theirs) in [(&mut self.event, old.event), (&mut self.processing, old.processing)]
        {
            for (alarm, ()) in theirs.into_rows().filter(|(alarm, ())| keep(&alarm.2)) {
                ours.insert(&alarm, ());
            }
        }
    }
}
