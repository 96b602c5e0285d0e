//! Messages that instances have told themselves for later.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::mail::{Address, Message};
use crate::base::codec;
use crate::base::cron::Cron;
use crate::base::data::Part;
use crate::base::error::{Result, fail};
use crate::base::time::{Timestamp, millis};
use crate::dataflow::logic::Turn;
use crate::dataflow::state::{AnyTable, ByKey, Queue, Table};

/// An instance's timers are one row.
const MOST_TIMERS: usize = 1024;

/// When a [timer](crate::Cx::set_timer) fires. It never fires early, and at the soonest after a millisecond.
///
/// If a timer that repeats has missed several times, as when the job was down, it fires once for all of them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum When {
    /// Once, after this long.
    After(Duration),
    /// Once, at this time.
    At(Timestamp),
    /// Each time that this long has passed.
    Every(Duration),
    /// At each time of the rule.
    Cron(Cron),
}

impl When {
    /// Its first time after `now`, if it repeats and was last due at `last`.
    fn again(&self, last: Timestamp, now: Timestamp) -> Option<Timestamp> {
        match self {
            Self::After(_) | Self::At(_) => None,
            Self::Every(period) => {
                let (period, now) = (millis(*period).max(1), now.as_millis());
                let late = now.saturating_sub(last.as_millis()) % period;
                Some(Timestamp::from_millis((now - late).saturating_add(period)))
            }
            Self::Cron(cron) => cron.after(now),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Timer {
    /// The digest of its name.
    name: u64,
    at: Timestamp,
    repeats: Option<Box<When>>,
    message: Message,
}

/// The name of a timer, and what it is to be.
pub(super) struct TimerChange(u64, Option<Timer>);

impl TimerChange {
    pub(super) fn set(name: &str, when: When, message: Message, now: Timestamp) -> Self {
        let (at, repeats) = match when {
            When::After(span) => (Some(now + span), None),
            When::At(time) => (Some(time), None),
            when => (when.again(now, now), Some(Box::new(when))),
        };
        let (name, soonest) = (codec::digest(name), now + Duration::from_millis(1));
        Self(name, at.map(|at| Timer { name, at: at.max(soonest), repeats, message }))
    }

    pub(super) fn cancel(name: &str) -> Self {
        Self(codec::digest(name), None)
    }
}

type Due = (Timestamp, Address, ());

pub(super) struct Timers {
    /// Each instance's, in order of time.
    rows: Table<Address, Box<[Timer]>, ByKey>,
    /// The time of each instance's first, unless its mailbox holds a place for that.
    due: Table<Due, (), Queue<Due>>,
}

impl Timers {
    #[inline]
    pub(super) fn new() -> Self {
        Self {
            rows: Table::by_key("#timers", Address::group),
            due: Table::by_key("#timers-due", |due| due.1.group()),
        }
    }

    #[inline]
    pub(super) fn tables(&mut self) -> [&mut dyn AnyTable; 2] {
        [&mut self.rows, &mut self.due]
    }

    pub(super) fn next(&self) -> Option<Timestamp> {
        self.due.held().first().map(|due| due.0)
    }

    /// The instance whose timer is next. It is not named again before [`Self::fire`] or a change.
    pub(super) fn take_next(&mut self) -> Option<Address> {
        let due = self.due.held().first()?.clone();
        self.due.remove(&due);
        Some(due.1)
    }

    /// The instance's timers as they would be after `changes`.
    pub(super) fn with(&mut self, of: &Address, changes: Vec<TimerChange>) -> Result<Vec<Timer>> {
        let mut timers = self.rows.load(of).map(|timers| timers.to_vec()).unwrap_or_default();
        for TimerChange(name, timer) in changes {
            timers.retain(|it| it.name != name);
            timers.extend(timer);
            if timers.len() > MOST_TIMERS {
                fail!(
                    Operator,
                    "an instance may have at most {MOST_TIMERS} timers; give each its own instance"
                );
            }
        }
        Ok(timers)
    }

    pub(super) fn set(&mut self, of: &Address, mut timers: Vec<Timer>, turn: &mut Turn<'_>) {
        if let Some(first) = self.rows.load(of).and_then(|old| old.first()) {
            self.due.remove(&(first.at, of.clone(), ()));
        }
        timers.sort_by_key(|timer| timer.at);
        let Some(first) = timers.first() else { return drop(self.rows.remove(of)) };
        turn.flow.pause |= first.at <= turn.now;
        self.due.insert(&(first.at, of.clone(), ()), ());
        // A copy has no spare room, and leaves no small gap behind it as shrinking does.
        self.rows.insert(of, timers[..].into());
    }

    /// The message of the instance's first timer, if that is due.
    pub(super) fn fire(&mut self, of: &Address, turn: &mut Turn<'_>) -> Option<Message> {
        let mut timers = self.rows.load(of)?.to_vec();
        let timer = timers.first().is_some_and(|it| it.at <= turn.now).then(|| timers.remove(0));
        if let Some(timer) = &timer {
            let again = timer.repeats.as_ref().and_then(|when| when.again(timer.at, turn.now));
            timers.extend(again.map(|at| Timer { at, ..timer.clone() }));
        }
        self.set(of, timers, turn);
        timer.map(|timer| timer.message)
    }

    pub(super) fn adopt(&mut self, old: Self, part: Part) {
        self.rows.adopt(old.rows, part);
        self.due.adopt(old.due, part);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<(super::Timer, super::Due)>("actor-timer-1");
    }
}
