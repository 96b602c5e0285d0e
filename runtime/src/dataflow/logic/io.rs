//! How the logic of a primary deals with the outside world.

use std::any::Any;

use futures::future::BoxFuture;
use standfast_replication::{CheckpointId, EntryIndex, Fence, Inbox, JobRecord, Outbox, Time};

use super::Counters;
use crate::base::event::DeadLetter;
use crate::base::time::WallClock;
use crate::dataflow::flow::Chunk;

/// What comes back from a call to the outside world.
pub(crate) type CallResult = Box<dyn Any + Send>;

/// A primary's logic's view of the outside world.
pub(crate) struct IoContext<'a> {
    pub(crate) now: Time,
    pub(crate) wall: &'a WallClock,
    pub(crate) record: &'a JobRecord,
    pub(crate) fence: Fence,
    /// The entry that a change to state will be in.
    pub(crate) open_entry: EntryIndex,
    /// The entry that holds the latest change to state.
    pub(crate) last_change: EntryIndex,
    /// What is in this entry or an earlier one may be acted on.
    pub(crate) committed: EntryIndex,
    /// The last checkpoint that the task cut.
    pub(crate) last_cut: CheckpointId,
    /// The job is stopping, and state must stay as it was at the last cut.
    pub(crate) frozen: bool,
    /// The task waits to cut.
    pub(crate) cutting: bool,
    /// The end of input has been passed on.
    pub(crate) ended: bool,
    /// The task's own queue, which it consumes before any channel.
    pub(crate) backlog: &'a mut Inbox<Chunk>,
    /// A sink's records that no token covers yet.
    pub(crate) staged: Option<&'a mut Outbox<Chunk>>,
    pub(crate) counters: &'a mut Counters,
    pub(crate) rejected: &'a mut Vec<DeadLetter>,
    pub(crate) requests: &'a mut IoRequests,
}

/// The part of [`IoContext`] that only the primary knows.
pub(crate) struct PrimaryView<'a> {
    pub(crate) fence: Fence,
    pub(crate) now: Time,
    pub(crate) record: &'a JobRecord,
    pub(crate) committed: EntryIndex,
    pub(crate) frozen: bool,
    pub(crate) cutting: bool,
    pub(crate) requests: &'a mut IoRequests,
}

/// What logic asks of its primary.
#[derive(Default)]
pub(crate) struct IoRequests {
    pub(crate) calls: Vec<BoxFuture<'static, CallResult>>,
    /// Errors that are being retried.
    pub(crate) retries: Vec<String>,
    /// State changed, so an entry is due.
    pub(crate) changed: bool,
    /// There is work to do now that there was not before.
    pub(crate) again: bool,
    /// A sink will have no more dead letters.
    pub(crate) ends_letters: bool,
}

impl IoRequests {
    pub(crate) fn call<T: Send + 'static>(
        &mut self,
        call: impl Future<Output = T> + Send + 'static,
    ) {
        self.calls.push(Box::pin(async move { Box::new(call.await) as CallResult }));
    }
}

/// What logic is waiting for. The default is nothing.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LogicStatus {
    /// Its first attempt to reach the outside world has not returned.
    pub(crate) opening: bool,
    /// It holds records that it has yet to pass on.
    pub(crate) holds_records: bool,
    pub(crate) holds_tokens: bool,
    pub(crate) holds_old_tokens: bool,
    pub(crate) wants_checkpoint: bool,
    /// It takes no input until a checkpoint completes.
    pub(crate) starved: bool,
    /// It is frozen, and cannot commit its output without changing its state.
    pub(crate) refused: bool,
    pub(crate) deadline: Option<Time>,
    /// How many records a source has yet to read, if it has said so.
    pub(crate) lag: Option<u64>,
    /// How much of its input a source has read, from 0 to 1, if it has said so.
    pub(crate) progress: Option<f64>,
}
