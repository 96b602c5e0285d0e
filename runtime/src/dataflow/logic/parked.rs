//! Requests that wait at a primary for one thing to happen. None of this is state: callers ask a successor again.

use std::collections::BTreeMap;
use std::time::Duration;

use standfast_replication::Time;

use crate::base::codec::Packet;
use crate::base::error::Result;
use crate::dataflow::request::Request;

const SWEEP_PERIOD: Duration = Duration::from_secs(1);

/// What a request waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Ticket {
    /// The end of the handler of the request with this key, or with this caller and number.
    Key((u64, u64)),
    Number((u64, u64)),
    /// A change of the instance with this digest, or room in its mailbox.
    Change(u64),
    Room(u64),
    /// That a transaction returns the instance with this digest, or any.
    Return(u64),
    AnyReturn,
    /// That the job's mailboxes are within their budget again.
    Relief,
}

/// A request, and until when its caller waits.
type Waiting = (Request, Time);

#[derive(Default)]
pub(crate) struct Parked {
    waiting: BTreeMap<Ticket, Vec<Waiting>>,
    /// Those that should be served again, and those that have their answer.
    pub(crate) woken: Vec<Waiting>,
    pub(crate) answered: Vec<(Waiting, Result<Packet>)>,
    next_sweep: Time,
}

impl Parked {
    pub(crate) fn add(&mut self, ticket: Ticket, waiting: Waiting, now: Time) {
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_PERIOD;
            self.waiting.retain(|_, all| {
                all.retain(|(_, until)| now <= *until);
                !all.is_empty()
            });
        }
        self.waiting.entry(ticket).or_default().push(waiting);
    }

    #[inline]
    pub(crate) fn wake(&mut self, ticket: impl FnOnce() -> Ticket) {
        if !self.waiting.is_empty() {
            self.woken.extend(self.waiting.remove(&ticket()).into_iter().flatten());
        }
    }

    pub(crate) fn answer(&mut self, ticket: Ticket, outcome: impl Fn() -> Result<Packet>) {
        let all = self.waiting.remove(&ticket).into_iter().flatten();
        self.answered.extend(all.map(|waiting| (waiting, outcome())));
    }
}
