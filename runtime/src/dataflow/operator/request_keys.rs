//! The answers that are kept for retries, by request key.
//!
//! A key's age is measured on a clock of the task's own, which only the passing of time moves. It
//! stands still while no primary runs. So no wall clock, however wrong, makes a key expire early.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use standfast_replication::{Bug, Probe, Time};

use crate::base::data::{Data, Part};
use crate::base::error::{Result, fail};
use crate::base::time::Timestamp;
use crate::dataflow::logic::IoContext;
use crate::dataflow::request::RequestKey;
use crate::dataflow::state::{AnyTable, ByKey, Table};

pub(crate) const REQUEST_KEYS_TABLE: &str = "#request-keys";
/// These follow the primary's steady clock. So even a standby that computes is sent their rows.
pub(crate) const CLOCKED_TABLES: [&str; 2] = [REQUEST_KEYS_TABLE, "#request-clock"];
/// Expired keys are dropped so many times while a key is kept.
const SWEEPS: u32 = 16;

/// The time between two looks at the clock, and what its stored reading may lag by while keys come.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The message's digest, when it was answered, and how. It is a tuple because there are many.
#[derive(Clone, Serialize, Deserialize)]
struct Kept<A>(u64, Timestamp, A);

/// A time as a table counts it, for which 0 is never.
fn birth(time: Timestamp) -> u64 {
    if time == Timestamp::MAX { 0 } else { time.as_millis().max(0) as u64 + 1 }
}

pub(super) struct RequestKeys<A> {
    kept: Table<(u64, u64), Kept<A>, ByKey>,
    span: Duration,
    /// A recent reading of the task's clock, from which a successor goes on.
    clock: Table<(), Timestamp>,
    /// On a primary: a reading, and when it was taken on the steady clock.
    anchor: Option<(Timestamp, Time)>,
    now: Timestamp,
    /// When the clock is next looked at, if no request comes.
    next_look: Time,
}

impl<A: Data> RequestKeys<A> {
    pub(super) fn new(span: Duration) -> Self {
        Self {
            kept: Table::by_key(REQUEST_KEYS_TABLE, |name| RequestKey::group_of(*name))
                .aging(|kept| birth(kept.1)),
            span,
            clock: Table::new(CLOCKED_TABLES[1]),
            anchor: None,
            now: Timestamp::default(),
            next_look: Time::default(),
        }
    }

    pub(super) fn tables(&mut self) -> [&mut dyn AnyTable; 2] {
        [&mut self.kept, &mut self.clock]
    }

    /// Reads the clock. Only a primary does.
    pub(super) fn tick(&mut self, steady: Time) {
        let (reading, since) = *self.anchor.get_or_insert_with(|| {
            // Stored format 2 has no clock. Its keys have the times of the wall clock.
            let stored = self.clock.get(&()).copied().or_else(|| {
                let mut newest = None;
                self.kept.each_row(|_, kept| newest = newest.max(Some(kept.1)));
                newest
            });
            (stored.unwrap_or(Timestamp::of(steady)), steady)
        });
        self.now = reading + (steady - since);
    }

    /// Stores the reading, if the stored one is more than `lag` behind. Returns whether it did.
    fn save_clock(&mut self, lag: Duration) -> bool {
        let is_due = self.clock.get(&()).is_none_or(|&stored| stored + lag < self.now);
        if is_due {
            self.clock.insert(&(), self.now);
        }
        is_due
    }

    /// The first answer, if this is a retry.
    pub(super) fn recall(&mut self, key: RequestKey) -> Result<Option<&A>> {
        match self.kept.load(&key.name).filter(|kept| self.now <= kept.1 + self.span) {
            Some(Kept(message, ..)) if *message != key.message => {
                fail!(Conflict, "this request key was used before, with another message")
            }
            Some(Kept(.., answer)) if !Bug::DoubledRetry.is_planted() => {
                Probe::AnswerRepeated.hit();
                Ok(Some(answer))
            }
            _ => Ok(None),
        }
    }

    pub(super) fn peek(&mut self, key: RequestKey) -> Option<&A> {
        self.kept.load(&key.name).map(|kept| &kept.2)
    }

    pub(super) fn keep(&mut self, key: RequestKey, answer: A, ages: bool) {
        if self.anchor.is_none() {
            // A new primary can end a handler before it has read its clock, which will go on from here.
            self.now = self.clock.get(&()).copied().unwrap_or_default();
        }
        self.kept.insert(
            &key.name,
            Kept(key.message, if ages { self.now } else { Timestamp::MAX }, answer),
        );
        self.save_clock((self.span / SWEEPS).min(LONGEST_PAUSE));
    }

    /// On a primary: moves the stored clock on. Returns when to do so again.
    pub(super) fn keep_time(&mut self, io: &mut IoContext<'_>) -> Option<Time> {
        if io.frozen || io.ended || (self.kept.is_empty() && self.clock.is_empty()) {
            return None;
        }
        if io.now >= self.next_look {
            self.tick(io.now);
            // A task without keys keeps its clock too, since a rescale goes on from the slowest.
            let least_lag = Duration::from_secs(if self.kept.is_empty() { 600 } else { 0 });
            let lag = (self.span / SWEEPS).max(least_lag);
            io.requests.changed |= self.save_clock(lag);
            self.next_look = io.now + lag.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        }
        Some(self.next_look)
    }

    /// On every replica: drops the keys that have had their time by the stored clock.
    pub(super) fn expire(&mut self) {
        if let Some(&now) = self.clock.get(&()) {
            let step = (self.span / SWEEPS).as_millis().try_into().unwrap_or(u64::MAX / 2);
            self.kept.expire(birth(now - self.span), step);
        }
    }

    pub(super) fn adopt(&mut self, old: Self, part: Part) {
        let slowest = self.clock.get(&()).into_iter().chain(old.clock.get(&())).min().copied();
        if let Some(slowest) = slowest {
            self.clock.insert(&(), slowest);
        }
        self.kept.adopt(old.kept, part);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<Kept<Result<u8>>>("request-key-3");
    }
}
