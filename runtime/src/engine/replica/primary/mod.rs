//! A replica while it is the primary.
//!
//! It first applies what it inherited. From then on each turn of work has five phases, and each
//! needs what the one before it returns: commit, compute, seal, commit again, emit.

mod aligning;
mod answering;
mod capturing;
mod channels;
mod checkpointing;
mod gate;
mod joining;
mod journaling;
mod renewing;
mod replication;
mod reporting;
mod scheduler;
mod vitals;

use standfast_replication::{JobRecord, Log, TaskId};

use self::answering::Answering;
use self::checkpointing::Checkpointing;
use self::gate::{CommitGate, Committed};
use self::replication::Replication;
use self::reporting::Reporting;
use self::scheduler::Scheduler;
use self::vitals::Delays;
pub(crate) use self::vitals::{Blocker, Vitals};
use super::{Notification, ReplicaContext, ReplicaInput, ReplicaReply, Returned, Stop, Worked};
use crate::base::error::Result;
use crate::dataflow::logic::{Counters, IoRequests, LogicStatus, PrimaryView};
use crate::engine::replica::loading::Resumed;
use crate::engine::task::{Entry, Pace, Task};

/// What a task would take in.
#[derive(Clone, Copy, PartialEq)]
struct Readiness {
    may_work: bool,
    wants_input: bool,
}

/// The task has worked. None of that is in an entry yet.
struct Computed {
    worked: Worked,
    logic: LogicStatus,
    /// As it was before the work.
    readiness: Readiness,
}

/// What was due is sealed, held at the gate, and on its way to the followers.
struct Sealed(Computed);

pub(super) struct Primary {
    replication: Replication,
    gate: CommitGate,
    checkpointing: Checkpointing,
    scheduler: Scheduler,
    answering: Answering,
    reporting: Reporting,
    delays: Delays,
    /// What the logic said of itself in the last turn.
    logic: LogicStatus,
}

impl Primary {
    fn new(replication: Replication, task: &Task, cx: &ReplicaContext, seed: u64) -> Self {
        tracing::debug!(task = %cx.deployment.plan.name(cx.task), fence = %cx.fence(), "taking over as primary");
        Self {
            replication,
            gate: CommitGate::default(),
            checkpointing: Checkpointing::new(task),
            scheduler: Scheduler::new(cx, seed),
            answering: Answering::default(),
            reporting: Reporting::new(cx.now),
            delays: Delays::default(),
            logic: LogicStatus::default(),
        }
    }

    pub(super) fn promoted(
        log: Log<Entry>,
        task: &Task,
        cx: &mut ReplicaContext,
        seed: u64,
    ) -> Self {
        Self::new(Replication::new(log, cx), task, cx, seed)
    }

    pub(super) fn resumed(
        journal: Resumed,
        task: &Task,
        cx: &mut ReplicaContext,
        seed: u64,
    ) -> Self {
        Self::new(Replication::resumed(journal, task, cx), task, cx, seed)
    }

    /// The task's record counts, as far as they are committed.
    pub(super) fn counters(&self) -> Option<Counters> {
        self.gate.counters()
    }

    pub(super) fn work(
        &mut self,
        task: &mut Task,
        cx: &mut ReplicaContext,
        pace: Pace<'_>,
    ) -> Result<Worked, Stop> {
        if !self.replication.has_replayed() {
            return self.replay(task, cx, pace);
        }
        // The first commit frees room. Without followers, the second finds the new entry committed.
        let committed = self.commit(task, cx);
        let computed = self.compute(committed, task, cx, pace)?;
        let sealed = self.seal(computed, task, cx, pace)?;
        let committed = self.commit(task, cx);
        Ok(self.emit(sealed, committed, task, cx, pace))
    }

    fn replay(
        &mut self,
        task: &mut Task,
        cx: &mut ReplicaContext,
        pace: Pace<'_>,
    ) -> Result<Worked, Stop> {
        let worked = self.replication.replay(task, cx, pace)?;
        if self.replication.has_replayed() {
            self.gate.hold(task);
            self.cover(task, cx);
        } else if cx.protection().needs_input_resent() {
            // Any other successor would name a position that upstream may have forgotten.
            channels::send_receipts(&mut task.channels, cx);
        }
        Ok(worked.merge(self.replication.ship(cx)))
    }

    fn commit(&mut self, task: &mut Task, cx: &ReplicaContext) -> Committed {
        self.replication.note_synced(cx);
        let covered = self.checkpointing.covered().entry;
        self.replication.trim(if cx.own().holds_input() { covered } else { task.cursor.last() });
        self.gate.release(self.replication.log(), task, cx)
    }

    fn compute(
        &mut self,
        committed: Committed,
        task: &mut Task,
        cx: &mut ReplicaContext,
        pace: Pace<'_>,
    ) -> Result<Computed> {
        if task.is_actor() {
            self.scheduler
                .gauge_mail(task, cx)
                .map_err(|error| error.in_operator(&task.plan.operator(task.id).name))?;
        }
        let (readiness, mut units) = (self.readiness(task, cx), 0);
        let is_open = committed.entry().is_some();
        task.is_yielding = self.scheduler.should_yield(cx.now);
        if is_open && readiness.may_work {
            units = self.answering.serve(task, || self.scheduler.seed(), cx, pace)?;
        }
        if pace.stride > 0 && (readiness.may_work || task.is_mid_record()) {
            // Requests wait for work that was put off, so input must not always make more.
            let is_owing = units == 0 && !cx.requests.changes.is_empty() && task.is_behind();
            let takes_input = readiness.may_work && !self.checkpointing.is_aligned() && !is_owing;
            units += self.stride(takes_input, task, cx, pace)?;
            let is_behind = task.is_actor() && (is_owing || task.is_behind());
            self.scheduler.note_behind(is_behind && !task.is_yielding, cx.now);
        }
        let has_yielded = std::mem::take(&mut task.is_yielding) && readiness.may_work;
        let (logic, changed) = self.drive(&committed, task, cx)?;
        let mut worked =
            Worked { units, busy: units > 0 || changed || has_yielded, deadline: None };
        if is_open {
            worked = worked.merge(self.answering.unpark(task, cx));
            let seals_none = is_frozen(task, &cx.record) || self.replication.is_cramped(cx);
            let log = (self.replication.log(), seals_none);
            worked = worked.merge(self.answering.read(task, log, cx));
        }
        Ok(Computed {
            worked: worked.merge(Worked::until(logic.deadline, cx.now)),
            logic,
            readiness,
        })
    }

    /// Does one stride of work. If a channel runs dry it goes on with the next, as all else in a turn
    /// takes time for each channel that the task has.
    fn stride(
        &mut self,
        takes_input: bool,
        task: &mut Task,
        cx: &ReplicaContext,
        pace: Pace<'_>,
    ) -> Result<u64> {
        let past = task.cursor.cut().id.max(cx.record.ended());
        // A channel that is picked has had its turn, even if nothing is taken from it.
        let mut channel = self.scheduler.pick_channel(task, past).filter(|_| takes_input);
        let (mut units, sent_bytes, was_suspended) = (0, task.output_bytes(), task.is_suspended());
        loop {
            let (dice, stride) = ((cx.now, self.scheduler.seed()), pace.stride - units as usize);
            units += task.work(channel, past, dice, cx.own().guarded, Pace { stride, ..pace })?;
            let is_dry = channel.is_some_and(|it| task.channels.inboxes[it].peek(past).is_none());
            let is_over = units >= pace.stride as u64
                || pace.signal.is_raised()
                || task.output_bytes() > sent_bytes
                || was_suspended
                || task.is_suspended();
            channel =
                (is_dry && !is_over).then(|| self.scheduler.pick_channel(task, past)).flatten();
            if channel.is_none() {
                return Ok(units);
            }
        }
    }

    /// Lets the logic make calls. Returns its status, and whether it has made more work.
    fn drive(
        &mut self,
        committed: &Committed,
        task: &mut Task,
        cx: &mut ReplicaContext,
    ) -> Result<(LogicStatus, bool)> {
        let Some(committed) = committed.entry() else {
            return Ok((
                LogicStatus { opening: true, holds_records: true, ..LogicStatus::default() },
                false,
            ));
        };
        let mut requests = IoRequests::default();
        let logic = task.drive(PrimaryView {
            fence: cx.fence(),
            now: cx.now,
            record: &cx.record,
            committed,
            frozen: is_frozen(task, &cx.record),
            cutting: self.checkpointing.awaits_token(cx),
            requests: &mut requests,
        })?;
        for call in requests.calls {
            cx.call(false, async { Returned::Logic(call.await) });
        }
        for error in requests.retries {
            cx.notify(Notification::Retrying(error));
        }
        for letter in task.letters.take_untold() {
            if cx.own().guarded {
                self.checkpointing.note_poison();
            }
            self.reporting.tell_of(letter, cx);
        }
        Ok((logic, requests.changed || requests.again))
    }

    /// Seals the open entry if it is time to: for a cut, for a join, or for its own sake.
    fn seal(
        &mut self,
        computed: Computed,
        task: &mut Task,
        cx: &mut ReplicaContext,
        pace: Pace<'_>,
    ) -> Result<Sealed> {
        let mut worked = computed.worked;
        if !task.is_mid_record() {
            let (cut, aligning) = self.checkpointing.due_cut(task, cx);
            worked = worked.merge(aligning);
            if cut.is_some() || self.replication.is_due(task, worked.busy, cx) {
                worked = worked.merge(self.replication.seal(cut, task, cx, pace)?);
                self.gate.hold(task);
            }
            if cut.is_some() {
                let journal_from = self.replication.journal_from();
                worked = worked.merge(self.checkpointing.begin_capture(task, journal_from, cx)?);
            }
            worked = worked.merge(self.replication.admit(task, cx)?);
        }
        Ok(Sealed(Computed { worked: worked.merge(self.replication.ship(cx)), ..computed }))
    }

    fn emit(
        &mut self,
        Sealed(computed): Sealed,
        committed: Committed,
        task: &mut Task,
        cx: &mut ReplicaContext,
        pace: Pace<'_>,
    ) -> Worked {
        let captured = self.checkpointing.capture(&committed, task, pace.piece_rows, cx);
        self.scheduler.observe(&task.channels, cx);
        let announced = self.checkpointing.announce(&committed, task);
        let safe = match cx.own().holds_input() {
            true => &announced.covered().inputs,
            false => self.gate.inputs(&committed),
        };
        channels::pump(&announced, safe, &mut task.channels, cx);
        let released = self.answering.release(&committed, cx);
        self.logic = computed.logic;
        let covered = self.checkpointing.covered().entry;
        self.reporting.report(
            (&committed, covered),
            computed.logic,
            &mut self.replication,
            task,
            cx,
        );
        let has_news = committed.is_new()
            || self.readiness(task, cx) != computed.readiness
            || (self.replication.awaits_entry(cx) && !task.is_mid_record());
        computed.worked.merge(captured).merge(released).merge(Worked::busy(has_news))
    }

    fn readiness(&self, task: &Task, cx: &ReplicaContext) -> Readiness {
        // Reads would show what handlers have done in a generation that may yet be given up.
        let may_work = !is_frozen(task, &cx.record)
            && (!task.is_actor() || (cx.record.settled && !cx.record.draining))
            && !task.plan.is_stopgap_for(task.id)
            && !self.checkpointing.is_cutting()
            && !self.replication.is_cramped(cx)
            && !cx.is_burdened(task)
            && self.scheduler.has_room(self.replication.log(), &task.channels, cx);
        Readiness { may_work, wants_input: task.logic.accepts_input() }
    }

    fn cover(&mut self, task: &Task, cx: &ReplicaContext) {
        if self.checkpointing.cover(task, &cx.record)
            && let Some(journal) = self.replication.journal()
        {
            journal.cover();
        }
    }

    /// Hands an input to the part that it is for. None of this runs an operator.
    pub(super) fn take(
        &mut self,
        input: ReplicaInput,
        task: &mut Task,
        cx: &mut ReplicaContext,
    ) -> Result<(), Stop> {
        match input {
            ReplicaInput::Message(it) if it.task == cx.task && !it.body.is_of_channel() => {
                self.replication.hear(it, cx)
            }
            ReplicaInput::Message(envelope) => channels::hear(envelope, &mut task.channels, cx),
            ReplicaInput::Reply(ReplicaReply(Ok(returned))) => match returned {
                Returned::Logic(result) => task.logic.take_result(result),
                Returned::Journaled(outcome) => self.replication.take_written(outcome, cx)?,
                Returned::Written(id, file, outcome) => {
                    self.checkpointing.take_written(id, file, outcome)?
                }
                Returned::Fenced(holds) => self.answering.take_fence(holds, cx.now),
                Returned::Loaded(_) | Returned::Logged(_) => {}
            },
            ReplicaInput::Reconnected(Some(peer)) => {
                self.replication.reconnect(peer, cx);
                let is_peer = |other: TaskId| cx.record.tasks[other.0].primary.replica == peer;
                channels::reconnect(&mut task.channels, cx, is_peer);
            }
            ReplicaInput::Reconnected(None) => self.repeat_to_supervisor(),

            _ => {}
        }
        Ok(())
    }

    pub(super) fn take_record(
        &mut self,
        old: &JobRecord,
        task: &mut Task,
        cx: &mut ReplicaContext,
    ) {
        self.replication.take_record(cx);
        channels::reconnect(&mut task.channels, cx, |other| {
            old.fence(other) != cx.record.fence(other)
        });
        if old.term != cx.record.term {
            self.repeat_to_supervisor();
        }
        self.checkpointing.take_record(task, &cx.record);
        if self.replication.has_replayed() {
            self.cover(task, cx);
        }
    }

    fn repeat_to_supervisor(&mut self) {
        self.reporting.repeat();
        self.checkpointing.repeat();
    }
}

/// Whether state must stay as it is, because the job's last checkpoint holds it.
fn is_frozen(task: &Task, record: &JobRecord) -> bool {
    record.stopped || record.pending.is_some_and(|it| it.last && it.id == task.cursor.cut().id)
}
