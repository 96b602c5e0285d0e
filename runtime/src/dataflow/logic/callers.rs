//! Telling a request that comes again, after a failover or on a new link, from a new one.
//!
//! A caller numbers its requests, and says below which number it waits for none. The outcomes
//! from there on are kept as state.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use standfast_replication::{Bug, Probe};

use crate::base::data::{Data, Part};
use crate::base::time::Timestamp;
use crate::dataflow::request::Request;
use crate::dataflow::state::{AnyTable, Sorted, Table};

/// No request is under way for so long, so a caller that is silent for it can be forgotten.
const MEMORY: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Floor {
    number: u64,
    at: Timestamp,
}

/// A caller, and a number of its.
type Number = (u64, u64);

pub(crate) struct Callers<A> {
    floors: Table<u64, Floor>,
    /// Each with the key group that it was about.
    outcomes: Table<Number, (usize, A), Sorted<Number>>,
}

impl<A: Data> Callers<A> {
    pub(crate) fn new() -> Self {
        Self { floors: Table::new("#callers"), outcomes: Table::new("#outcomes") }
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn AnyTable; 2] {
        [&mut self.floors, &mut self.outcomes]
    }

    /// Whether its caller has stopped waiting for `request`, which may have been served before.
    pub(crate) fn is_stale(&self, request: &Request) -> bool {
        let floor = self.floors.get(&request.caller.id).filter(|_| request.floor.is_some());
        floor.is_some_and(|floor| request.number < floor.number)
    }

    /// What came of `request`, if it was served before.
    pub(crate) fn recall(&self, request: &Request) -> Option<&A> {
        request.floor?;
        let (_, outcome) = self.outcomes.get(&(request.caller.id, request.number))?;
        Probe::AnswerRepeated.hit();
        Some(outcome).filter(|_| !Bug::DoubledResend.is_planted())
    }

    pub(crate) fn keep(&mut self, request: &Request, group: usize, outcome: A, now: Timestamp) {
        let (caller, known) = (request.caller.id, self.floors.get(&request.caller.id).copied());
        if known.is_none() {
            let silent = self.floors.iter().filter(|(_, floor)| floor.at + MEMORY < now);
            for caller in silent.map(|(&caller, _)| caller).collect::<Vec<_>>() {
                self.floors.remove(&caller);
                self.forget(caller, u64::MAX);
            }
        }
        let number = known.map_or(0, |floor| floor.number).max(request.floor.unwrap_or(0));
        self.floors.insert(&caller, Floor { number, at: now });
        self.forget(caller, number);
        self.outcomes.insert(&(caller, request.number), (group, outcome));
    }

    pub(crate) fn outcome(&self, number: Number) -> Option<&A> {
        self.outcomes.get(&number).map(|(_, outcome)| outcome)
    }

    /// Replaces an outcome, if that is still kept.
    pub(crate) fn replace(&mut self, number: Number, outcome: impl FnOnce() -> A) {
        if let Some(&(group, _)) = self.outcomes.get(&number) {
            self.outcomes.insert(&number, (group, outcome()));
        }
    }

    fn forget(&mut self, caller: u64, below: u64) {
        while let Some(&oldest) = self.outcomes.index().range((caller, 0)..(caller, below)).next() {
            self.outcomes.remove(&oldest);
        }
    }

    /// Takes over what `part` needs of an old task's.
    pub(crate) fn adopt(&mut self, old: Self, part: Part) {
        for (caller, floor) in old.floors.into_rows() {
            let highest = self.floors.get(&caller).map_or(floor, |&known| known.max(floor));
            self.floors.insert(&caller, highest);
        }
        for (number, outcome) in old.outcomes.into_rows() {
            if part.groups().contains(&outcome.0) {
                self.outcomes.insert(&number, outcome);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<Floor>("caller-1");
    }
}
