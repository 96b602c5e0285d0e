//! The answers that are kept for retries, by request key.
//!
//! A key's age is measured on a clock of the task's own, which only the passing of time moves. It
//! stands still while no primary runs. So no wall clock, however wrong, makes a key expire early.

use std::cell::Cell;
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
/// The table is swept so many times while a key is kept, so many slots at a time.
const SWEEPS: u32 = 16;
const STEP: usize = 1024;

/// The pause in a sweep. The table may grow much while a long one lasts.
const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The message's digest, when it was answered, and how. It is a tuple because there are many.
#[derive(Clone, Serialize, Deserialize)]
struct Kept<A>(u64, Timestamp, A);

pub(super) struct RequestKeys<A> {
    kept: Table<(u64, u64), Kept<A>, ByKey>,
    span: Duration,
    /// A recent reading of the task's clock, from which a successor goes on.
    clock: Table<(), Timestamp>,
    /// On a primary: a reading, and when it was taken on the steady clock.
    anchor: Option<(Timestamp, Time)>,
    now: Timestamp,
    /// Where the sweep goes on, and when.
    sweep: (usize, Time),
    /// How many steps of the sweep in a row have met no key.
    empty_steps: usize,
}

impl<A: Data> RequestKeys<A> {
    pub(super) fn new(span: Duration) -> Self {
        Self {
            kept: Table::by_key(REQUEST_KEYS_TABLE, |name| RequestKey::group_of(*name)),
            span,
            clock: Table::new(CLOCKED_TABLES[1]),
            anchor: None,
            now: Timestamp::default(),
            sweep: Default::default(),
            empty_steps: 0,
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
        self.empty_steps = 0;
    }

    /// Drops some keys that have had their time. Returns when to go on.
    pub(super) fn sweep(&mut self, io: &mut IoContext<'_>) -> Option<Time> {
        if io.frozen || io.ended || (self.kept.is_empty() && self.clock.is_empty()) {
            return None;
        }
        if io.now >= self.sweep.1 {
            self.tick(io.now);
            let met = Cell::new(false);
            io.requests.changed |= self.kept.sweep(&mut self.sweep.0, STEP, |kept| {
                met.set(true);
                kept.1 + self.span < self.now
            });
            self.empty_steps = if met.get() { 0 } else { self.empty_steps + 1 };
            let is_empty = self.empty_steps > self.kept.slots_in_memory().div_ceil(STEP);
            let steps = self.kept.slots().div_ceil(STEP).max(1) as u32;
            let pause = if is_empty { LONGEST_PAUSE } else { self.span / SWEEPS / steps };
            self.sweep.1 = io.now + pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            // A task without keys keeps its clock too, since a rescale goes on from the slowest.
            let least_lag = if is_empty { Duration::from_secs(600) } else { Duration::ZERO };
            io.requests.changed |= self.save_clock((self.span / SWEEPS).max(least_lag));
        }
        Some(self.sweep.1)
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
