//! The journal as a follower: it holds what has been written and synced.
//!
//! It is given an entry only once the other followers hold that. So what it has is always a prefix
//! of a standby's log, and one that is promoted only has to find out how long.

use standfast_replication::{
    Backoff, Bug, Cause, Chain, EntryIndex, JobRecord, Log, Probe, TaskRecord, Time, Weigh,
    invariant,
};

use crate::base::error::{ErrorKind, Result};
use crate::engine::replica::{Notification, ReplicaContext, Returned, Stop};
use crate::engine::store::Journal;
use crate::engine::task::Entry;

/// Past either of these, the journal asks for a checkpoint, so that recovery stays quick.
pub(super) const LONG_BYTES: usize = 256 << 20;
const LONG_SEGMENTS: u64 = 20_000;

#[derive(Default)]
pub(super) struct Journaling {
    /// With the last entry that it holds. `None` until it has been taken over.
    hold: Option<(Journal, EntryIndex)>,
    /// If it is new: the last entry that it need not hold.
    begins_after: Option<EntryIndex>,
    /// The next segment. Once a write of it has been tried, it must not change.
    segment: Vec<Entry>,
    calling: bool,
    /// The store wants no write before this.
    paced_until: Option<Time>,
    retry: Backoff,
    /// The segments and bytes since the last completed checkpoint.
    uncovered: (u64, usize),
}

impl Journaling {
    pub(super) fn holding(journal: Journal, held: EntryIndex) -> Self {
        let uncovered = (0, journal.replayed_bytes);
        Self { hold: Some((journal, held)), uncovered, ..Self::default() }
    }

    pub(super) fn beginning_after(entry: EntryIndex) -> Self {
        Probe::JournalBegun.hit();
        Self { begins_after: Some(entry), ..Self::default() }
    }

    pub(super) fn is_open(&self) -> bool {
        self.hold.is_some()
    }

    pub(super) fn is_calling(&self) -> bool {
        self.calling
    }

    /// No checkpoint that a successor would load is cut before it is open.
    pub(super) fn next_segment(&self) -> u64 {
        self.hold.map_or(0, |(journal, _)| journal.next)
    }

    /// Writes all that is ready as one segment, so that one sync serves many entries.
    pub(super) fn write(&mut self, log: &Log<Entry>, cx: &mut ReplicaContext) {
        if self.calling || !self.retry.is_over(cx.now) || self.paced_until > Some(cx.now) {
            return;
        }
        let store = cx.deployment.store.clone();
        let Some((journal, after)) = self.hold else {
            self.calling = true;
            let (ours, begins_after) = ((cx.task, cx.fence()), self.begins_after);
            return cx.call(true, async move {
                Returned::Journaled(match begins_after {
                    Some(after) => Journal::begin(&*store, ours, after).await,
                    None => Journal::take_over(&*store, ours).await,
                })
            });
        };
        if self.segment.is_empty() {
            let is_hasty = Bug::JournalBeforeStandby.is_planted();
            let ready = if is_hasty { Some(log.entries().last()) } else { log.replicated() };
            let ready = (after.0 + 1..=ready.unwrap_or_default().0).map(EntryIndex);
            self.segment
                .extend(ready.map_while(|it| log.entries().get(it)).map(|it| it.for_journal(None)));
        }
        if self.segment.is_empty() {
            return;
        }
        self.calling = true;
        self.paced_until = Some(cx.now + store.journal_pace());
        let (entries, checks) = (self.segment.clone(), cx.config().checks_stored_values());
        let append = async move {
            entries.iter().filter(|_| checks).try_for_each(Entry::check_round_trip)?;
            let held = EntryIndex(after.0 + entries.len() as u64);
            Ok(journal.append(&*store, after, entries).await?.map(|journal| (journal, held)))
        };
        cx.call(true, async { Returned::Journaled(append.await) });
    }

    /// Takes a call's outcome, which is `None` if a later primary has the journal.
    pub(super) fn written(
        &mut self,
        outcome: Result<Option<(Journal, EntryIndex)>>,
        log: &mut Log<Entry>,
        cx: &mut ReplicaContext,
    ) -> Result<(), Stop> {
        self.calling = false;
        match outcome {
            Ok(Some((journal, held))) => {
                if self.hold.replace((journal, held)).is_none() && self.begins_after.is_none() {
                    Probe::JournalTakenOver.hit();
                    let is_prefix = (log.floor()..=log.entries().last()).contains(&held);
                    invariant!(is_prefix, "a journal ends within a standby's log");
                }
                self.uncovered.0 += 1;
                self.uncovered.1 += self.segment.drain(..).map(|it| it.bytes()).sum::<usize>();
                self.retry = Backoff::default();
                log.hold_in_journal(held);
            }
            Ok(None) => return Err(Stop::Crash(Cause::Killed)),
            Err(error) if error.kind() == ErrorKind::Store => {
                self.retry.fail(cx.now);
                cx.notify(Notification::Retrying(error.to_string()));
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    pub(super) fn cover(&mut self) {
        self.uncovered = (0, 0);
    }

    pub(super) fn is_long(&self) -> bool {
        self.uncovered.0 > LONG_SEGMENTS || self.uncovered.1 > LONG_BYTES
    }

    pub(super) fn is_cramped(&self, record: &JobRecord) -> bool {
        lacks_room(self.hold.and_then(|(journal, _)| journal.free_bytes), self.uncovered.1, record)
    }

    pub(super) fn deadline(&self, now: Time) -> Option<Time> {
        self.retry.deadline(now).or(self.paced_until.filter(|&at| at > now))
    }
}

/// Whether more entries could take the room that the next checkpoint needs, which alone can free
/// the journal's. Other tasks are taken to have as much to store as this one.
pub(super) fn lacks_room(
    free_bytes: Option<u64>,
    uncovered_bytes: usize,
    record: &JobRecord,
) -> bool {
    const SPARE_BYTES: u64 = 256 << 10;
    let needed = |task: &TaskRecord| {
        let Chain { base_bytes, added_bytes, .. } = task.chain;
        let rewritten = if task.chain.is_worn() { base_bytes + added_bytes } else { 0 };
        rewritten + uncovered_bytes as u64 + SPARE_BYTES
    };
    uncovered_bytes > 0
        && free_bytes.is_some_and(|free| free < record.tasks.iter().map(needed).sum())
}
