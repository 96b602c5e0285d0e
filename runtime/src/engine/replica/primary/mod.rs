//! A replica while it is the primary.
//!
//! It first applies what it inherited. From then on it takes input while there is room
//! downstream, seals its work into entries, and lets nothing out before its entry commits.

mod channels;
mod inputs;
mod vitals;

use std::collections::VecDeque;
use std::time::Duration;

use standfast_replication::{
    Bug, CheckpointId, Entries, EntryIndex, Log, Mode, Position, Probe, Status, Throttle, Time,
};

use self::vitals::Marks;
pub(crate) use self::vitals::{Blocker, Vitals};
use super::checkpointing::{Aligning, Capturing, waits_for_token};
use super::joining::Joining;
use super::journaling::{JOURNAL, Journaling};
use super::standby::diverged;
use super::{Message, Notification, ReplicaContext, Returned, Stop, Worked};
use crate::base::codec::Packet;
use crate::base::error::Result;
use crate::dataflow::logic::{Counters, IoRequests, LogicStatus, PrimaryView};
use crate::engine::store::Recovered;
use crate::engine::task::{CutMark, Entry, EntryForm, Pace, Replayed, Task};

/// A busy task seals at least this often, as long as its followers keep up.
const ENTRY_SPAN: Duration = Duration::from_millis(1);
/// With this many entries uncommitted, the open one grows instead of being sealed.
const PIPELINE: u64 = 2;
/// With this many deleted rows remembered, a task asks for the checkpoint that frees them.
const MANY_TOMBSTONES: usize = 1 << 20;

/// The supervisor hears of no more dead letters than this, so that they cannot swamp it.
const LETTER_EVENTS_PER_SECOND: u64 = 100;

/// What may leave once an entry commits.
struct Release {
    entry: EntryIndex,
    inputs: Vec<Position>,
    outputs: Vec<Position>,
    counters: Counters,
}

pub(super) struct Primary {
    log: Log<Entry>,
    journal: Option<Journaling>,
    joining: Joining,
    /// Whether the inherited entries have been applied.
    replayed: bool,
    unreleased: VecDeque<Release>,
    /// `None` until the inherited entries have committed.
    released: Option<Release>,
    /// The cut of the latest completed checkpoint of this generation.
    covered: CutMark,
    aligning: Option<Aligning>,
    snapshot: Option<Capturing>,
    /// Whether a poison record was met since the last cut.
    poisoned: bool,
    /// How many dead letters there have been since this time.
    letters_told: (Time, u64),
    /// Answers to queries, each waiting for the entry that holds what it saw.
    answers: Vec<(EntryIndex, Notification)>,
    unanswered: Vec<(u64, Packet)>,
    told: Option<Status>,
    sealed_at: Time,
    next_channel: usize,
    random: fastrand::Rng,
    throttles: Vec<Throttle>,
    marks: Marks,
}

impl Primary {
    pub(super) fn promoted(
        log: Log<Entry>,
        task: &Task,
        cx: &mut ReplicaContext,
        seed: u64,
    ) -> Self {
        tracing::debug!(task = %cx.deployment.plan.name(cx.task), fence = %cx.fence(), "taking over as primary");
        let mut primary = Self {
            log,
            journal: None,
            joining: Joining::default(),
            replayed: false,
            unreleased: VecDeque::new(),
            released: None,
            covered: task.cut.clone(),
            aligning: None,
            snapshot: None,
            poisoned: false,
            letters_told: (cx.now, 0),
            answers: Vec::new(),
            unanswered: Vec::new(),
            told: None,
            sealed_at: cx.now,
            next_channel: 0,
            random: fastrand::Rng::with_seed(seed),
            throttles: Self::throttles(cx),
            marks: Marks::default(),
        };
        primary.joining.take_record(cx);
        primary
    }

    pub(super) fn from_journal(
        recovered: Recovered,
        task: &Task,
        cx: &mut ReplicaContext,
        seed: u64,
    ) -> Self {
        let mut entries = Entries::above(task.entry);
        recovered.entries.into_iter().for_each(|entry| entries.push(entry));
        let last = entries.last();
        let mut log = Log::new(entries, last, [JOURNAL]);
        log.hold(JOURNAL, last);
        let journal = Some(Journaling::new(recovered.journal, last));
        Self { journal, ..Self::promoted(log, task, cx, seed) }
    }

    pub(super) fn counters(&self) -> Option<Counters> {
        self.released.as_ref().map(|release| release.counters)
    }

    pub(super) fn work(
        &mut self,
        task: &mut Task,
        cx: &mut ReplicaContext,
        pace: Pace<'_>,
    ) -> Result<Worked, Stop> {
        if !self.replayed {
            let worked = self.replay(task, cx, pace)?;
            self.ship(cx);
            return Ok(worked);
        }
        self.release(task, cx);
        let intake = self.intake(task, cx);
        let units = self.advance(task, cx, pace)?;
        let (logic, changed) = self.drive(task, cx)?;
        let mut worked = Worked { units, busy: units > 0 || changed, deadline: logic.deadline };
        if !task.is_mid_record() {
            self.end_entry(task, cx, pace, &mut worked)?;
        }
        self.ship(cx);
        worked.busy |= self.release(task, cx);
        if let (Some(snapshot), Some(released)) = (&mut self.snapshot, &self.released) {
            worked.busy |= snapshot.work(task, released.entry, pace.piece_rows, cx);
        }
        self.pump(task, cx);
        worked.busy |= self.intake(task, cx) != intake;
        self.answer_queries(task, cx);
        self.report(task, logic, cx);
        let retry = self.journal.as_ref().and_then(|journal| journal.deadline(cx.now));
        worked.deadline = worked.deadline.into_iter().chain(retry).filter(|&at| at > cx.now).min();
        Ok(worked)
    }

    fn replay(
        &mut self,
        task: &mut Task,
        cx: &mut ReplicaContext,
        pace: Pace<'_>,
    ) -> Result<Worked, Stop> {
        let mut worked = Worked { busy: true, ..Worked::default() };
        let cuts_early = Bug::CheckpointDuringReplay.is_planted() && cx.record.pending.is_some();
        let Some(entry) = self.log.entries().get(task.entry.next()).filter(|_| !cuts_early) else {
            self.replayed = true;
            task.begin_entry(self.form(cx));
            self.queue_release(task);
            self.cover(task, cx);
            return Ok(worked);
        };
        match task.replay(entry, cx.me, pace)? {
            Replayed::Done if cx.mode() == Mode::UpstreamBackup => Probe::DecisionsReplayed.hit(),
            Replayed::Done if cx.mode() == Mode::Changelog => Probe::JournalReplayed.hit(),
            Replayed::Done => {}
            Replayed::Partly(units) => worked.units = units,
            Replayed::Starved if cx.mode() == Mode::UpstreamBackup => worked.busy = false,
            Replayed::Starved | Replayed::Diverged => return Err(diverged()),
        }
        // Only a keeper's successor needs input to replay. Any other would name a position that
        // upstream may have forgotten.
        if cx.mode() == Mode::UpstreamBackup {
            channels::send_receipts(task, cx);
        }
        Ok(worked)
    }

    /// Whether state must stay as it is, because the job's last checkpoint holds it.
    fn is_frozen(task: &Task, cx: &ReplicaContext) -> bool {
        cx.record.stopped
            || cx.record.pending.is_some_and(|last| last.last && last.id == task.cut.id)
    }

    fn is_cutting(&self) -> bool {
        self.aligning.as_ref().is_some_and(Aligning::has_arrived)
    }

    /// Whether the task may work at all, and whether its logic wants input.
    fn intake(&self, task: &Task, cx: &ReplicaContext) -> (bool, bool) {
        let paused = Self::is_frozen(task, cx) || self.is_cutting() || !self.has_room(task, cx);
        (!paused, task.logic.accepts_input())
    }

    fn advance(&mut self, task: &mut Task, cx: &mut ReplicaContext, pace: Pace<'_>) -> Result<u64> {
        let paused = !self.intake(task, cx).0;
        // A channel that is picked has had its turn, even if nothing is taken from it.
        if pace.stride == 0 || (paused && !task.is_mid_record()) {
            return Ok(0);
        }
        let past = task.cut.id.max(cx.record.ended());
        let aligned = self.aligning.as_ref().is_some_and(|aligning| aligning.aligned);
        let channel = self.pick_channel(task, past).filter(|_| !aligned && !paused);
        let dice = (cx.now, self.random.u64(..));
        task.work(channel, past, dice, cx.own().guarded, pace)
    }

    /// Lets the logic make calls. Returns its status, and whether it has made more work.
    fn drive(&mut self, task: &mut Task, cx: &mut ReplicaContext) -> Result<(LogicStatus, bool)> {
        let Some(released) = &self.released else {
            return Ok((
                LogicStatus { opening: true, holds_records: true, ..LogicStatus::default() },
                false,
            ));
        };
        let mut requests = IoRequests::default();
        let logic = task.drive(PrimaryView {
            now: cx.now,
            record: &cx.record,
            committed: released.entry,
            frozen: Self::is_frozen(task, cx),
            cutting: self.is_cutting()
                && cx.record.pending.is_some_and(|it| waits_for_token(it, cx)),
            requests: &mut requests,
        })?;
        for call in requests.calls {
            cx.call(false, async { Returned::Logic(call.await) });
        }
        requests.retries.into_iter().for_each(|error| cx.notify(Notification::Retrying(error)));
        for letter in task.set_aside.drain(..) {
            self.poisoned |= cx.own().guarded;
            if cx.now - self.letters_told.0 >= Duration::from_secs(1) {
                self.letters_told = (cx.now, 0);
            }
            self.letters_told.1 += 1;
            if self.letters_told.1 <= LETTER_EVENTS_PER_SECOND {
                cx.notify(Notification::SetAside(letter));
            }
        }
        Ok((logic, requests.changed || requests.again))
    }

    /// Seals the open entry if it is time to: for a cut, for a join, or for its own sake.
    fn end_entry(
        &mut self,
        task: &mut Task,
        cx: &mut ReplicaContext,
        pace: Pace<'_>,
        worked: &mut Worked,
    ) -> Result<()> {
        let cut = self.due_cut(task, cx, worked);
        let has_pipeline = task.entry.0.saturating_sub(self.log.commit().0) < PIPELINE;
        let is_ripe = !worked.busy || cx.now - self.sealed_at >= ENTRY_SPAN;
        let own_sake = task.has_changed()
            && ((has_pipeline && is_ripe) || self.joining.is_due() || task.entry_is_large());
        if cut.is_some() || own_sake || (has_pipeline && self.joining.is_copying()) {
            let piece = self.joining.next_piece(task, pace.piece_rows);
            self.log.append(task.seal(cut, piece, self.form(cx))?);
            self.sealed_at = cx.now;
            self.queue_release(task);
            worked.busy |= self.joining.is_copying();
        }
        if cut.is_some() {
            let journal_from = self.journal.as_ref().map_or(0, Journaling::next_segment);
            let poisoned = std::mem::take(&mut self.poisoned);
            self.snapshot = Some(Capturing::new(task, journal_from, poisoned, cx)?);
            self.aligning = None;
            worked.busy = true;
        }
        if self.joining.is_due() && !task.has_changed() {
            self.joining.begin(task, &mut self.log, cx)?;
            task.begin_entry(self.form(cx));
            worked.busy = true;
        }
        Ok(())
    }

    fn due_cut(
        &mut self,
        task: &Task,
        cx: &ReplicaContext,
        worked: &mut Worked,
    ) -> Option<CheckpointId> {
        let pending = cx.record.pending.filter(|pending| pending.id > task.cut.id)?;
        let aligning = self.aligning.get_or_insert_with(|| Aligning::new(pending.id, cx.now));
        let had_arrived = aligning.has_arrived();
        let Err(again) = aligning.check(pending, task, cx) else { return Some(pending.id) };
        worked.busy |= aligning.has_arrived() != had_arrived;
        worked.deadline = worked.deadline.into_iter().chain(again).filter(|&at| at > cx.now).min();
        None
    }

    fn form(&self, cx: &ReplicaContext) -> EntryForm {
        match cx.mode() {
            Mode::Passive | Mode::Changelog => EntryForm::Delta,
            Mode::Active if self.joining.is_copying() => EntryForm::Delta,
            Mode::Active => EntryForm::Mirrored,
            Mode::UpstreamBackup => EntryForm::Decisions,
            Mode::None => EntryForm::Nothing,
        }
    }

    fn queue_release(&mut self, task: &Task) {
        self.unreleased.push_back(Release {
            entry: task.entry,
            inputs: task.input_positions(),
            outputs: task.output_positions(),
            counters: task.counters,
        });
    }

    fn ship(&mut self, cx: &mut ReplicaContext) {
        self.log.ship(|follower, append| match &mut self.journal {
            Some(journal) => journal.enqueue(append),
            None => {
                let image = self.joining.image_for(follower).filter(|_| append.whole);
                cx.send(follower, Message::Append { append, image });
            }
        });
        self.journal.iter_mut().for_each(|journal| journal.write(cx));
    }

    /// The commit rule: lets out what committed entries hold. Returns whether there was any.
    fn release(&mut self, task: &mut Task, cx: &ReplicaContext) -> bool {
        let keeps_log = cx.mode() == Mode::UpstreamBackup;
        self.log.trim(if keeps_log { self.covered.entry } else { task.entry });
        let early = Bug::ReleaseBeforeCommit.is_planted();
        let commit = if early { task.entry } else { self.log.commit() };
        let mut any = false;
        while self.is_quorate(cx)
            && self.log.is_fenced()
            && let Some(release) = self.unreleased.pop_front_if(|release| release.entry <= commit)
        {
            task.outboxes.iter_mut().zip(&release.outputs).for_each(|(out, &to)| out.release(to));
            self.released = Some(release);
            any = true;
        }
        any
    }

    /// Notes that the task's last cut is in a completed checkpoint, if it is.
    fn cover(&mut self, task: &Task, cx: &ReplicaContext) {
        if cx.record.latest_own() == Some(task.cut.id) && self.covered.id != task.cut.id {
            self.covered = task.cut.clone();
            self.journal.iter_mut().for_each(Journaling::cover);
        }
    }

    fn answer_queries(&mut self, task: &mut Task, cx: &mut ReplicaContext) {
        let entry = if task.has_changed() { task.entry.next() } else { task.entry };
        for (number, key) in self.unanswered.drain(..) {
            self.answers.push((entry, Notification::Answer(number, task.logic.query(&key))));
        }
        let Some(released) = &self.released else { return };
        let safe = self.answers.extract_if(.., |(entry, _)| *entry <= released.entry);
        safe.for_each(|(_, answer)| cx.notify(answer));
    }

    fn report(&mut self, task: &mut Task, logic: LogicStatus, cx: &mut ReplicaContext) {
        let ready = self.released.is_some() && !logic.opening;
        let committed = self.unreleased.is_empty() && !task.has_changed();
        let (pinned_bytes, budget) = (self.pinned_bytes(task, cx), cx.config().outbox_bytes);
        let mut tombstones = 0;
        task.logic.each_table(|table| tombstones += table.tombstones());
        let wants = logic.wants_checkpoint
            || pinned_bytes >= budget / 2
            || tombstones >= MANY_TOMBSTONES
            || self.journal.as_ref().is_some_and(Journaling::is_long);
        if pinned_bytes >= budget / 2 {
            Probe::CheckpointAskedFor.hit();
        }
        let was = self.told.clone().unwrap_or_default();
        let status = Status {
            ready,
            settled: ready && !logic.holds_old_tokens,
            finished: was.finished
                || (committed && task.clock.has_ended() && !task.is_due() && !logic.holds_records),
            flushed: ready && cx.record.stopped && committed && !logic.holds_tokens,
            wants_checkpoint: wants.then(|| cx.record.latest().map(|it| it.id).unwrap_or_default()),
            starved: logic.starved || (pinned_bytes > 0 && self.kept_bytes(task) >= budget),
            joined: self.joining.joined(&self.log).into_iter().collect(),
        };
        if self.told.as_ref() != Some(&status) {
            cx.notify(Notification::Status(status.clone()));
            self.told = Some(status);
        }
    }
}
