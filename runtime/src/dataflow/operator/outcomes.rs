//! What has become of requests, so that services and actors take each only once.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use standfast_replication::Time;

use super::request_keys::RequestKeys;
use crate::base::data::{Data, Part};
use crate::base::error::{Result, fail};
use crate::base::time::Timestamp;
use crate::dataflow::logic::{Callers, IoContext, Ticket};
use crate::dataflow::request::{Operation, Request, RequestKey};
use crate::dataflow::state::AnyTable;

/// The names under which a request may come again.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Origin {
    /// Its caller, and that caller's number for it.
    number: (u64, u64),
    key: Option<RequestKey>,
}

impl Origin {
    pub(crate) fn of(request: &Request) -> Self {
        let key = if let Operation::Handle(_, key) = request.operation { key } else { None };
        Self { number: (request.caller.id, request.number), key }
    }

    pub(crate) fn salted(self, salt: u64) -> Self {
        Self { key: self.key.map(|key| key.salted(salt)), ..self }
    }

    pub(crate) fn ticket(self) -> Ticket {
        self.key.map_or(Ticket::Number(self.number), |key| Ticket::Key(key.name))
    }
}

pub(crate) struct Outcomes<A> {
    keys: RequestKeys<A>,
    callers: Callers<A>,
}

impl<A: Data> Outcomes<A> {
    pub(crate) fn new(keep_keys: Duration) -> Self {
        Self { keys: RequestKeys::new(keep_keys), callers: Callers::new() }
    }

    pub(crate) fn tables(&mut self) -> [&mut dyn AnyTable; 4] {
        let ([kept, clock], [floors, outcomes]) = (self.keys.tables(), self.callers.tables());
        [kept, clock, floors, outcomes]
    }

    /// Reads the clock by which request keys age. Only a primary does.
    pub(crate) fn tick(&mut self, steady: Time) {
        self.keys.tick(steady);
    }

    /// Moves that clock on. Returns when to do so again.
    pub(crate) fn keep_time(&mut self, io: &mut IoContext<'_>) -> Option<Time> {
        self.keys.keep_time(io)
    }

    /// Drops the request keys that have had their time. Every replica does.
    pub(crate) fn expire(&mut self) {
        self.keys.expire();
    }

    /// What was kept of `request`, if it has come before under these names.
    pub(crate) fn recall(&mut self, request: &Request, origin: Origin) -> Result<Option<&A>> {
        if self.callers.is_stale(request) {
            fail!(Timeout, "nobody waits for this");
        }
        match (self.callers.recall(request), origin.key) {
            (None, Some(key)) => self.keys.recall(key),
            (known, _) => Ok(known),
        }
    }

    /// What has just been kept of a request.
    pub(crate) fn peek(&mut self, origin: Origin) -> Option<&A> {
        match origin.key {
            Some(key) => self.keys.peek(key),
            None => self.callers.outcome(origin.number),
        }
    }

    /// Keeps an outcome. Unless that `is_final`, its request key does not age until [`Self::finish`].
    pub(crate) fn keep(
        &mut self,
        request: &Request,
        group: usize,
        (outcome, is_final): (A, bool),
        now: Timestamp,
    ) {
        if request.floor.is_some() {
            self.callers.keep(request, group, outcome.clone(), now);
        }
        if let Some(key) = Origin::of(request).key {
            self.keys.keep(key, outcome, is_final);
        }
    }

    pub(crate) fn finish(&mut self, origin: Origin, outcome: A) {
        self.callers.replace(origin.number, || outcome.clone());
        if let Some(key) = origin.key {
            self.keys.keep(key, outcome, true);
        }
    }

    pub(crate) fn adopt(&mut self, old: Self, part: Part) {
        self.keys.adopt(old.keys, part);
        self.callers.adopt(old.callers, part);
    }
}
