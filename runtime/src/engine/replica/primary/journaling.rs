//! The journal as a follower: it holds what has been written and synced.

use standfast_replication::{Append, Backoff, Cause, EntryIndex, ReplicaId, Time, Weigh};

use crate::base::error::{ErrorKind, Result};
use crate::engine::replica::{Notification, ReplicaContext, Returned, Stop};
use crate::engine::store::Journal;
use crate::engine::task::Entry;

/// The journal's name in the log. No replica has it.
pub(super) const JOURNAL: ReplicaId = ReplicaId(0);

/// Past either of these, the journal asks for a checkpoint, so that recovery stays quick.
const LONG_BYTES: usize = 256 << 20;
const LONG_SEGMENTS: u64 = 20_000;

pub(super) struct Journaling {
    journal: Journal,
    held: EntryIndex,
    queued: Vec<Entry>,
    /// The next segment. Once a write of it has been tried, it must not change.
    segment: Vec<Entry>,
    writing: bool,
    retry: Backoff,
    /// Where the last completed checkpoint left off, and the bytes since.
    covered_segment: u64,
    uncovered_bytes: usize,
}

impl Journaling {
    pub(super) fn new(journal: Journal, held: EntryIndex) -> Self {
        Self {
            journal,
            held,
            queued: Vec::new(),
            segment: Vec::new(),
            writing: false,
            retry: Backoff::default(),
            covered_segment: journal.next,
            uncovered_bytes: 0,
        }
    }

    pub(super) fn next_segment(&self) -> u64 {
        self.journal.next
    }

    pub(super) fn enqueue(&mut self, append: Append<Entry>) {
        self.uncovered_bytes += append.entries.iter().map(Weigh::bytes).sum::<usize>();
        self.queued.extend(append.entries);
    }

    /// Writes all that has queued up as one segment, so that one sync serves many entries.
    pub(super) fn write(&mut self, cx: &mut ReplicaContext) {
        if self.segment.is_empty() {
            self.segment = std::mem::take(&mut self.queued);
        }
        if self.writing || self.segment.is_empty() || !self.retry.is_over(cx.now) {
            return;
        }
        self.writing = true;
        let (journal, after, entries) = (self.journal, self.held, self.segment.clone());
        let (store, checks) = (cx.deployment.store.clone(), cx.config().checks_stored_values());
        let append = async move {
            entries.iter().filter(|_| checks).try_for_each(Entry::check_round_trip)?;
            journal.append(&*store, after, entries).await
        };
        cx.call(true, async { Returned::Journaled(append.await) });
    }

    /// Takes a write's outcome, and returns what the journal now holds.
    pub(super) fn written(
        &mut self,
        outcome: Result<bool>,
        cx: &mut ReplicaContext,
    ) -> Result<EntryIndex, Stop> {
        self.writing = false;
        match outcome {
            Ok(true) => {
                self.held.0 += std::mem::take(&mut self.segment).len() as u64;
                self.journal.next += 1;
                self.retry = Backoff::default();
            }
            Ok(false) => return Err(Stop::Crash(Cause::Killed)),
            Err(error) if error.kind() == ErrorKind::Store => {
                self.retry.fail(cx.now);
                cx.notify(Notification::Retrying(error.to_string()));
            }
            Err(error) => return Err(error.into()),
        }
        Ok(self.held)
    }

    pub(super) fn cover(&mut self) {
        (self.covered_segment, self.uncovered_bytes) = (self.journal.next, 0);
    }

    pub(super) fn is_long(&self) -> bool {
        self.uncovered_bytes > LONG_BYTES
            || self.journal.next - self.covered_segment > LONG_SEGMENTS
    }

    pub(super) fn deadline(&self, now: Time) -> Option<Time> {
        self.retry.deadline(now)
    }
}
