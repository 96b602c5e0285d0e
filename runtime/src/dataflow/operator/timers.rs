//! Timers, and the expiry of state, which rests on them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::data::{Key, key_group};
use crate::base::time::Timestamp;
use crate::dataflow::logic::EventClock;
use crate::dataflow::state::{Queue, Table};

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

    /// Fires when the wall clock reaches `time`. If the input ends first, it stays set for a later run,
    /// and counts in [`Report::unfired_timers`](crate::Report::unfired_timers). To act at the end of
    /// input, also set `Timer::event(Timestamp::MAX)`.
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
type Alarms<K> = Table<Alarm<K>, (), Queue<Alarm<K>>>;

pub(super) struct Timers<K> {
    pub(super) event: Alarms<K>,
    pub(super) processing: Alarms<K>,
    /// No event timer before this is due. It spares a search, and is dropped when in doubt.
    pub(super) searched: Option<Alarm<K>>,
}

impl<K: Key> Timers<K> {
    pub(super) fn new() -> Self {
        Self {
            event: Table::by_key("#event-timers", |alarm| key_group(&alarm.2)),
            processing: Table::by_key("#processing-timers", |alarm| key_group(&alarm.2)),
            searched: None,
        }
    }

    fn table(&mut self, timer: Timer) -> &mut Alarms<K> {
        if timer.event { &mut self.event } else { &mut self.processing }
    }

    pub(super) fn set(&mut self, timer: Timer, owner: Owner, key: &K) {
        self.searched.take_if(|searched| timer.time <= searched.0);
        let (table, alarm) = (self.table(timer), (timer.time, owner, key.clone()));
        if table.load(&alarm).is_none() {
            table.insert(&alarm, ());
        }
    }

    pub(super) fn cancel(&mut self, timer: Timer, owner: Owner, key: &K) {
        self.table(timer).remove(&(timer.time, owner, key.clone()));
    }

    /// As [`Self::set`], for one of very many, before the task runs.
    pub(super) fn restore(&mut self, timer: Timer, owner: Owner, key: &K) {
        self.table(timer).put(&(timer.time, owner, key.clone()), ());
    }

    /// Only in a new generation.
    pub(super) fn cancel_expiries(&mut self) {
        let old = Self {
            event: self.event.take_all(),
            processing: self.processing.take_all(),
            searched: None,
        };
        self.adopt(old, |owner, _| owner != Owner::Expiry);
    }

    pub(super) fn has_expiry_on_other_clock(&self, expiry: Expiry) -> bool {
        let (other, mut found) = (if expiry.event { &self.processing } else { &self.event }, false);
        other.each_row(|alarm, ()| found |= alarm.1 == Owner::Expiry);
        found
    }

    pub(super) fn each_key(&self, mut visit: impl FnMut(&K)) {
        for it in &[&self.event, &self.processing] {
            it.each_row(|alarm, ()| visit(&alarm.2));
        }
    }

    /// Loads the timers that key groups ahead of the task's watermark may have due.
    pub(super) fn reach(&mut self, furthest: Timestamp) {
        self.event.reach(furthest);
    }

    pub(super) fn due(&self, clock: &EventClock, now: Timestamp) -> Option<(Timer, Owner, &K)> {
        let event = self.due_in_event_time(clock).map(|alarm| (alarm, true));
        let on_wall_clock = || self.processing.held().first().filter(|first| first.0 <= now);
        let ((time, owner, key), event) = event.or_else(|| Some((on_wall_clock()?, false)))?;
        Some((Timer { time: *time, event }, *owner, key))
    }

    /// After a rescale some key groups are ahead of the task's watermark, and so are their timers.
    fn due_in_event_time(&self, clock: &EventClock) -> Option<&Alarm<K>> {
        let alarms = self.event.held();
        let first = alarms.first()?;
        if first.0 <= clock.watermark() {
            return Some(first);
        }
        let furthest = clock.furthest_floor()?;
        let unsearched = alarms.range(self.searched.as_ref().unwrap_or(first)..);
        let mut near = unsearched.take_while(|alarm| alarm.0 <= furthest);
        near.find(|(time, _, key)| *time <= clock.watermark_of(|| key_group(key)))
    }

    pub(super) fn pop_due(
        &mut self,
        clock: &EventClock,
        now: Timestamp,
    ) -> Option<(Timer, Owner, K)> {
        let (timer, owner, key) = self.due(clock, now)?;
        let key = key.clone();
        self.cancel(timer, owner, &key);
        let is_ahead = timer.event && timer.time > clock.watermark();
        self.searched = is_ahead.then(|| (timer.time, owner, key.clone()));
        Some((timer, owner, key))
    }

    /// How many timers the operator itself has on the wall clock.
    pub(super) fn count_on_wall_clock(&self) -> u64 {
        let mut count = 0;
        self.processing.each_row(|alarm, ()| count += u64::from(alarm.1 == Owner::Operator));
        count
    }

    pub(super) fn next_on_wall_clock(&self) -> Option<Timestamp> {
        self.processing.held().first().map(|first| first.0)
    }

    pub(super) fn adopt(&mut self, old: Self, keep: impl Fn(Owner, &K) -> bool) {
        for (ours, theirs) in [(&mut self.event, old.event), (&mut self.processing, old.processing)]
        {
            for (alarm, ()) in theirs.into_rows().filter(|(alarm, ())| keep(alarm.1, &alarm.2)) {
                ours.put(&alarm, ());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<Alarm<u8>>("timer-1");
    }
}
