//! A primary's log, and getting it to its followers.

use std::time::Duration;

use standfast_replication::{
    Bug, CheckpointId, Entries, EntryForm, EntryIndex, JournalPlace, Log, Probe, ReplicaId, Shift,
    Time, invariant,
};

use super::joining::Joining;
use super::journaling::{Journaling, LONG_BYTES, lacks_room};
use crate::base::error::Result;
use crate::engine::replica::loading::Resumed;
use crate::engine::replica::{Envelope, Message, ReplicaContext, Stop, Worked};
use crate::engine::store::Journal;
use crate::engine::task::{Entry, Pace, Replayed, Task};

/// A busy task seals at least this often, as long as its followers keep up.
const ENTRY_SPAN: Duration = Duration::from_millis(1);
/// With this many entries uncommitted, the open one grows instead of being sealed.
const PIPELINE: u64 = 2;

/// A checkpoint has entries of its own, so a node's disk must not fill up before one has freed it.
/// With less room than the reserve, a task writes only the least.
const RESERVE_BYTES: u64 = 16 << 20;
const LEAST_BYTES: usize = 256 << 10;

/// Each task has an equal share of `journal.limit`, so no disk gets more, wherever replicas are.
fn most_disk_bytes(cx: &ReplicaContext) -> usize {
    // The entry of a cut must fit, or no checkpoint would make room.
    let least = 2048 + 128 * (cx.layout().inputs.len() + cx.layout().outputs.len());
    least.max(cx.config().journal_limit / cx.record.tasks.len())
}

/// A primary's part in a shift to another protection.
struct Shifting {
    since: u64,
    /// All that the new protection needs is kept for the entries after this one.
    from: Option<EntryIndex>,
}

pub(super) struct Replication {
    log: Log<Entry>,
    journal: Option<Journaling>,
    /// The last segment of a journal that it has given up.
    last_segment: u64,
    joining: Joining,
    shifting: Option<Shifting>,
    /// Whether the inherited entries have been applied.
    replayed: bool,
    sealed_at: Time,
}

impl Replication {
    pub(super) fn new(log: Log<Entry>, cx: &mut ReplicaContext) -> Self {
        let mut joining = Joining::default();
        joining.take_record(cx);
        let journal = cx.own().has_store_journal().then(Journaling::default);
        Self {
            log,
            journal,
            last_segment: 0,
            joining,
            shifting: None,
            replayed: false,
            sealed_at: cx.now,
        }
    }

    pub(super) fn resumed(resumed: Resumed, task: &Task, cx: &mut ReplicaContext) -> Self {
        let last = task.cursor.last();
        let in_sync = cx.own().in_sync.iter().map(|seat| seat.replica);
        let mut log = Log::new(Entries::above(last), last, in_sync, true);
        let journal = match resumed {
            Resumed::Store(journal) => {
                log.hold_in_journal(last);
                Some(Journaling::holding(journal, last))
            }
            Resumed::Disk(bytes) => {
                if let Some(writer) = &mut cx.writer {
                    writer.resume(task, bytes);
                }
                None
            }
        };
        Self { journal, ..Self::new(log, cx) }
    }

    /// Counts what the node's own disk has.
    pub(super) fn note_synced(&mut self, cx: &ReplicaContext) {
        if let Some(held) = cx.writer.as_ref().and_then(|writer| writer.held(cx.fence())) {
            self.log.hold_in_journal(held);
        }
    }

    /// Whether the journal is so long that a checkpoint should come early.
    pub(super) fn is_long(&self, cx: &ReplicaContext) -> bool {
        let is_long = |bytes| bytes > LONG_BYTES.min(most_disk_bytes(cx) / 4);
        cx.writer.as_ref().is_some_and(|writer| is_long(writer.uncovered_bytes))
            || self.journal.as_ref().is_some_and(Journaling::is_long)
    }

    pub(super) fn log(&self) -> &Log<Entry> {
        &self.log
    }

    pub(super) fn journal(&mut self) -> Option<&mut Journaling> {
        self.journal.as_mut()
    }

    /// Whether the task must wait for a checkpoint, as its journal has no more room.
    pub(super) fn is_cramped(&self, cx: &ReplicaContext) -> bool {
        let Some(writer) = &cx.writer else {
            return self.journal.as_ref().is_some_and(|journal| journal.is_cramped(&cx.record));
        };
        let (free_bytes, bytes) = (writer.free_bytes, writer.uncovered_bytes);
        bytes >= most_disk_bytes(cx)
            || match cx.record.journals {
                // The one disk of a process may have the store too.
                JournalPlace::OneDisk => lacks_room(free_bytes, bytes, &cx.record),
                _ => bytes > LEAST_BYTES && free_bytes.is_some_and(|free| free < RESERVE_BYTES),
            }
    }

    /// The first segment that a cut made now does not cover. One always stays, so that a later
    /// journal of this generation never uses a number again.
    pub(super) fn journal_from(&self) -> u64 {
        self.journal.as_ref().map_or(self.last_segment, Journaling::next_segment)
    }

    pub(super) fn has_replayed(&self) -> bool {
        self.replayed
    }

    /// Applies some of the inherited entries.
    pub(super) fn replay(
        &mut self,
        task: &mut Task,
        cx: &ReplicaContext,
        pace: Pace<'_>,
    ) -> Result<Worked, Stop> {
        let cuts_early = Bug::CheckpointDuringReplay.is_planted() && cx.record.pending.is_some();
        let Some(entry) = self.log.entries().get(task.cursor.last().next()).filter(|_| !cuts_early)
        else {
            self.replayed = true;
            task.begin_entry(self.form(cx));
            return Ok(Worked::busy(true));
        };
        let mut worked = Worked::busy(true);
        match task.replay(entry, cx.me, pace)? {
            Replayed::Done if cx.protection().has_keepers() => Probe::DecisionsReplayed.hit(),

            Replayed::Done => {}
            Replayed::Partly(units) => worked.units = units,
            Replayed::Starved if cx.protection().needs_input_resent() => worked.busy = false,
            Replayed::Starved | Replayed::Diverged => return Err(Stop::diverged()),
        }
        Ok(worked)
    }

    fn form(&self, cx: &ReplicaContext) -> EntryForm {
        // Every kind of follower can use deltas.
        let needs_deltas = cx.own().shift.is_some() || self.joining.is_copying();
        if needs_deltas { EntryForm::Delta } else { cx.protection().entries }
    }

    /// Whether a shift or a join could begin, if the open entry were sealed.
    pub(super) fn awaits_entry(&self, cx: &ReplicaContext) -> bool {
        self.joining.is_due() || self.new_shift(cx).is_some()
    }

    fn new_shift(&self, cx: &ReplicaContext) -> Option<Shift> {
        cx.own()
            .shift
            .filter(|shift| self.shifting.as_ref().is_none_or(|it| it.since != shift.since))
    }

    /// Whether to seal the open entry, for what awaits that or for its own sake.
    pub(super) fn is_due(&self, task: &mut Task, busy: bool, cx: &ReplicaContext) -> bool {
        // Entries that standbys hold gather for the journal's next sync, without holding others up.
        let taken = self.log.replicated().filter(|_| self.log.has_followers());
        let taken = self.log.commit().max(taken.unwrap_or_default());
        // A node's log makes one sync at a time, so a second entry would only halve each sync's share of requests.
        let depth = if cx.record.journals == JournalPlace::HostDisks && cx.writer.is_some() {
            1
        } else {
            PIPELINE
        };
        let has_pipeline = task.cursor.last().0.saturating_sub(taken.0) < depth;
        let is_ripe = !busy || cx.now - self.sealed_at >= ENTRY_SPAN;
        let own_sake = task.cursor.has_changed()
            && ((has_pipeline && is_ripe) || self.awaits_entry(cx) || task.entry_is_large());
        own_sake || (has_pipeline && self.joining.is_copying())
    }

    pub(super) fn seal(
        &mut self,
        cut: Option<CheckpointId>,
        task: &mut Task,
        cx: &ReplicaContext,
        pace: Pace<'_>,
    ) -> Result<Worked> {
        let piece = self.joining.next_piece(task, pace.piece_rows);
        let index = self.log.append(task.seal(cut, piece, self.form(cx))?);
        let is_level = index == task.cursor.last() || Bug::CheckpointDuringReplay.is_planted();
        invariant!(is_level, "a task and its log number entries alike");
        self.sealed_at = cx.now;
        Ok(Worked::busy(self.joining.is_copying()))
    }

    /// Begins a shift or the next join, if one waits and the task is between entries.
    pub(super) fn admit(&mut self, task: &mut Task, cx: &ReplicaContext) -> Result<Worked> {
        if !self.awaits_entry(cx) || task.cursor.has_changed() {
            return Ok(Worked::default());
        }
        if let Some(Shift { to, since }) = self.new_shift(cx) {
            self.shifting = Some(Shifting { since, from: None });
            if to.protection().journal && self.journal.is_none() {
                self.journal = Some(Journaling::beginning_after(task.cursor.last()));
                self.log.set_journal(true);
            }
        }
        if self.joining.is_due() {
            self.joining.begin(task, &mut self.log, cx)?;
        }
        task.begin_entry(self.form(cx));
        Ok(Worked::busy(true))
    }

    /// The shift that it has done its part of, given the cut of the latest checkpoint. `Err` means
    /// that only a later checkpoint is missing.
    pub(super) fn shifted(
        &self,
        covered: EntryIndex,
        cx: &ReplicaContext,
    ) -> Result<Option<u64>, ()> {
        let Some(Shifting { since, from: Some(from) }) = self.shifting else { return Ok(None) };
        let needs_checkpoint = cx.own().next_spec().needs_checkpoint_after(cx.own().spec);
        match needs_checkpoint && covered <= from && !Bug::ShiftBeforeCheckpoint.is_planted() {
            true => Err(()),
            false => Ok(Some(since)),
        }
    }

    /// Notes when a new journal is open, and gives up one that is no longer wanted.
    fn tend_journal(&mut self, cx: &ReplicaContext) -> bool {
        let is_wanted = cx.protection().journal || cx.own().next_spec().protection().journal;
        let dropped = self.journal.take_if(|journal| !is_wanted && !journal.is_calling());
        if let Some(journal) = &dropped {
            self.last_segment = journal.next_segment().saturating_sub(1);
            self.log.set_journal(false);
        }
        if let Some(shifting) = &mut self.shifting
            && self.journal.as_ref().is_none_or(Journaling::is_open)
        {
            shifting.from.get_or_insert(self.log.entries().last());
        }
        dropped.is_some()
    }

    /// Sends each follower what is news to it.
    pub(super) fn ship(&mut self, cx: &mut ReplicaContext) -> Worked {
        self.log.ship(|follower, append| {
            let image = self.joining.image_for(follower).filter(|_| append.whole);
            cx.send(follower, Message::Append { append, image });
        });
        let logged = cx.log(cx.fence(), (self.log.entries(), self.log.commit()));
        let has_changed = self.tend_journal(cx);
        let Some(journal) = &mut self.journal else {
            return logged.merge(Worked::busy(has_changed));
        };
        journal.write(&self.log, cx);
        Worked::until(journal.deadline(cx.now), cx.now)
    }

    pub(super) fn trim(&mut self, floor: EntryIndex) {
        self.log.trim(floor);
    }

    /// The joiners that may now be listed.
    pub(super) fn joined(&mut self) -> Vec<ReplicaId> {
        self.joining.joined(&self.log)
    }

    pub(super) fn take_record(&mut self, cx: &mut ReplicaContext) {
        self.log.retain(|follower| cx.own().names(follower));
        self.joining.take_record(cx);
        self.shifting.take_if(|it| cx.own().shift.is_none_or(|shift| shift.since != it.since));
    }

    pub(super) fn take_written(
        &mut self,
        outcome: Result<Option<(Journal, EntryIndex)>>,
        cx: &mut ReplicaContext,
    ) -> Result<(), Stop> {
        self.journal.as_mut().map_or(Ok(()), |journal| journal.written(outcome, &mut self.log, cx))
    }

    pub(super) fn reconnect(&mut self, follower: ReplicaId, cx: &mut ReplicaContext) {
        self.log.reconnect(follower);
        if cx.own().joiner(follower).is_some() && !self.log.waits_for(follower) {
            cx.send(follower, Message::Hail);
        }
    }

    pub(super) fn hear(&mut self, envelope: Envelope<Message>, cx: &mut ReplicaContext) {
        let Envelope { from, fence, body, .. } = envelope;
        match body {
            Message::Held(index) if fence == cx.fence() => self.log.hold(from, index),
            Message::Follow if self.log.waits_for(from) => self.log.reconnect(from),
            Message::Follow => self.joining.note_ready(from),
            Message::Append { append, .. } if Bug::AcceptOldEpoch.is_planted() => {
                let held = Message::Held(EntryIndex(append.after.0 + append.entries.len() as u64));
                cx.effects.messages.push((from, Envelope { fence, ..cx.envelope(held) }));
            }
            Message::Append { .. } => Probe::OldEpochRejected.hit(),
            _ => {}
        }
    }
}
