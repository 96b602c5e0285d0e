//! What the engine asks of the logic of an actor.

use serde::{Deserialize, Serialize};

use super::parked::Ticket;
use crate::base::time::Timestamp;
use crate::dataflow::request::Read;

pub(crate) trait Acting {
    fn mailbox_bytes(&self) -> usize;

    /// What the handlers that wait weigh.
    fn waiting_bytes(&self) -> usize;

    /// Whether no handler is under way, and no mailbox holds anything.
    fn is_idle(&self) -> bool;

    /// What `read` has to wait for, if a transaction may have changed what it asks for. The read keeps `awaited`
    /// between calls.
    fn hold_read(&mut self, read: &Read, awaited: &mut Option<u64>) -> Option<Ticket>;

    /// Timers bring new work, so they wait while the job has too much.
    fn hold_timers(&mut self, holds: bool);

    /// For the test harness: when it next has something to do.
    fn next_due(&self) -> Option<Timestamp>;

    fn snapshot(&mut self, now: Timestamp) -> ActorSnapshot;
}

/// The instances of one task of an actor, in a [`TaskSnapshot`](crate::TaskSnapshot).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ActorSnapshot {
    /// The messages that wait for instances which are busy.
    pub mailbox_messages: u64,
    /// Roughly what those weigh.
    pub mailbox_bytes: u64,
    /// How many handlers wait for a step. In the sequencer, it is the transactions that wait for their instances.
    pub waiting: u64,
    /// Roughly what those weigh, with their messages and the results of their steps.
    pub waiting_bytes: u64,
    /// Up to ten that have waited for a second or more. Those that are held come first, then those with a
    /// failing effect, and then the oldest. The task looks at 20,000 a second, among those in memory.
    pub longest_waiting: Vec<WaitingHandler>,
}

/// A handler that has not ended, or a transaction that has not run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WaitingHandler {
    /// The key of its instance, as JSON. A transaction has a random number.
    pub key: String,
    /// The name of its message.
    pub message: String,
    /// When it began.
    pub since: Timestamp,
    /// The first ten of the steps that it waits for, in words.
    pub waits_for: Vec<String>,
    /// If the program no longer fits what it has done so far: how.
    pub held: Option<String>,
    /// The messages that wait behind it.
    pub mailbox_messages: u64,
}
