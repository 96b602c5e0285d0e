//! A handler that has not ended, as it is stored.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::mail::{Instance, Letter, Message, Name, Order, Outcome, StepId};
use crate::base::codec::heap_bytes;
use crate::base::time::Timestamp;

/// One run of a handler, for one message.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Run {
    /// Random. It also seeds the handler's random numbers.
    pub(super) id: u64,
    pub(super) letter: Letter,
    pub(super) since: Timestamp,
    /// How many of its moments are stored, and of how many the deeds have been carried out.
    pub(super) logged: u32,
    pub(super) acted: u32,
    /// The steps that have no outcome yet, in order of their numbers.
    pub(super) waits: Vec<(u32, Wait)>,
    pub(super) held: Option<Held>,
    pub(super) is_cancelled: bool,
    /// The wave of the last probe for a cycle that it passed on.
    pub(super) probed: Option<u64>,
    /// What its moments weigh.
    pub(super) moment_bytes: u64,
}

impl Run {
    #[inline]
    pub(super) fn new(id: u64, letter: Letter, since: Timestamp) -> Self {
        let (waits, held, probed, is_cancelled) = (Vec::new(), None, None, false);
        let (logged, acted, moment_bytes) = (0, 0, 0);
        Self { id, letter, since, logged, acted, waits, held, is_cancelled, probed, moment_bytes }
    }

    /// Roughly what it weighs, with its rows in other tables.
    pub(super) fn bytes(&self) -> u64 {
        (2 * size_of::<Self>() + heap_bytes(&self.letter)) as u64 + self.moment_bytes
    }

    pub(super) fn step_id(&self, step: u32) -> StepId {
        self.id.wrapping_add(step.into())
    }

    /// The number of that step, if this run waits for it.
    pub(super) fn awaited(&self, id: StepId) -> Option<u32> {
        let step = id.wrapping_sub(self.id).try_into().ok()?;
        self.waits.binary_search_by_key(&step, |wait| wait.0).ok().map(|_| step)
    }
}

/// That the program does not fit a run, which therefore waits for one that does.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Held {
    pub(super) reason: String,
    pub(super) retry_at: Timestamp,
    pub(super) pause: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Wait {
    /// With the name of the message.
    Call(Instance, Name),
    Sleep(Timestamp),
    Effect(Name),
    Transaction(Vec<Instance>, Name),
}

impl Wait {
    /// The instances that must come to it, for it to end.
    pub(super) fn instances(&self) -> &[Instance] {
        match self {
            Self::Call(to, _) => std::slice::from_ref(to),
            Self::Transaction(all, _) => all,
            Self::Sleep(_) | Self::Effect(_) => &[],
        }
    }
}

/// A handler's work from its start or an outcome, until it waits again.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Moment {
    pub(super) now: Timestamp,
    pub(super) outcome: Option<(u32, Outcome)>,
    /// What it did, and the steps that it gave up. When it is run again, it must do the same.
    pub(super) intents: Vec<Intent>,
    pub(super) dropped: Vec<u32>,
}

impl Moment {
    #[inline]
    pub(super) fn new(now: Timestamp, outcome: Option<(u32, Outcome)>) -> Self {
        Self { now, outcome, intents: Vec::new(), dropped: Vec::new() }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Intent {
    Tell(Instance, Message),
    Call(Instance, Message),
    Sleep,
    Effect(Name),
    Emit,
    Transact(Order),
    Submit(Order),
}

impl fmt::Display for Intent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let body = |message: &Message| crate::base::error::excerpt(&message.body.preview(), 100);
        match self {
            Self::Tell(to, message) => {
                write!(f, "a tell of `{}` {} to {to}", message.name, body(message))
            }
            Self::Call(to, message) => {
                write!(f, "a call of `{}` {} to {to}", message.name, body(message))
            }
            Self::Transact(order) | Self::Submit(order) => {
                write!(f, "the transaction `{}` {}", order.message.name, body(&order.message))
            }
            Self::Sleep => f.write_str("a sleep"),
            Self::Effect(name) => write!(f, "the effect `{name}`"),
            Self::Emit => f.write_str("an emitted record"),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<(super::Run, super::Moment)>("handler-1");
    }
}
