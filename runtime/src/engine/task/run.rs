//! Doing the work: one unit at a time, in an order that the state alone decides.
//!
//! A unit is the first of these that exists: a slice of a `flat_map`, a tick of event time, a timer
//! or a finished call, a mark to pass on, an element of input.

use standfast_replication::{CheckpointId, Probe, Time};

use super::letters::check_policy;
use super::{Channels, Decision, Task};
use crate::base::error::{ErrorKind, Result, contain};
use crate::base::event::DeadLetter;
use crate::base::sync::Signal;
use crate::base::time::Timestamp;
use crate::dataflow::flow::{Flow, Mark, StepCommand};
use crate::dataflow::logic::{IoContext, Logic, LogicStatus, PrimaryView, Turn};
use crate::dataflow::shape::Role;

/// How much a replica may do before it has to return to its driver.
#[derive(Clone, Copy, Debug)]
pub struct Pace<'a> {
    /// The most units of work. With none, no operator runs.
    pub stride: usize,
    /// The most rows to copy at a time, for a checkpoint or a joining standby.
    pub piece_rows: usize,
    /// Ends the work after the current record.
    pub signal: &'a Signal,
}

/// Which input a stretch of work may take.
#[derive(Clone, Copy)]
pub(super) struct Intake {
    pub(super) channel: Option<usize>,
    /// Barriers of later checkpoints than this stop the input.
    pub(super) past: CheckpointId,
    /// A replay does what the primary did, whatever the logic would like now.
    pub(super) replaying: bool,
}

impl Task {
    /// Whether a record is partly expanded, and so little of it that the entry should wait.
    pub(crate) fn is_mid_record(&self) -> bool {
        self.suspended.youngest_bytes.is_some_and(|bytes| bytes < self.plan.config.channel_bytes)
    }

    pub(super) fn batch_bytes(&self) -> usize {
        self.plan.config.batch_bytes()
    }

    pub(super) fn logic_is_due(&mut self) -> bool {
        let Some(logic) = self.logic.scheduled().filter(|_| !self.is_yielding) else {
            return false;
        };
        if self.disk.is_some()
            && let Some(furthest) = self.clock.furthest_floor()
        {
            logic.reach(furthest);
        }
        // Nothing may follow the end, so timers on the wall clock stay set for a later run.
        let now = if self.clock.has_ended() { Timestamp::MIN } else { self.now };
        logic.is_due(&self.clock, now)
    }

    fn tick_is_due(&self) -> bool {
        self.suspended.tick_at.is_some_and(|at| at <= self.now)
    }

    /// Whether there is work that needs no input.
    pub(crate) fn is_due(&mut self) -> bool {
        self.suspended.any || self.tick_is_due() || self.logic_is_due() || self.clock.has_news()
    }

    /// Works as a primary, and records what it decided. Returns the units done.
    pub(crate) fn work(
        &mut self,
        channel: Option<usize>,
        past: CheckpointId,
        (now, seed): (Time, u64),
        guarded: bool,
        pace: Pace<'_>,
    ) -> Result<u64> {
        let intake = Intake { channel, past, replaying: false };
        let now = self.now.max(self.plan.graph.wall.at(now));
        self.decide(now, seed);
        let (units, panic) = match guarded {
            false => (self.run(intake, pace.stride as u64, pace.signal)?, None),
            true => self.run_guarded(intake, pace)?,
        };
        if units > 0 {
            self.record(Decision::Work {
                channel,
                units,
                now,
                seed,
                is_congested: self.is_congested,
                is_yielding: self.is_yielding,
            });
        }
        let Some(cause) = panic else { return Ok(units) };
        Probe::PoisonUndone.hit();
        let (position, record) = self.skip(intake).unwrap_or_default();
        let operator = self.plan.operator(self.id).name.clone();
        let letter = DeadLetter { operator, position, record, cause: format!("panicked: {cause}") };
        self.reject(letter.clone(), ErrorKind::Operator)?;
        self.record(Decision::Skip { channel, now, letter: Box::new(letter) });
        Ok(units + 1)
    }

    pub(super) fn decide(&mut self, now: Timestamp, seed: u64) {
        self.now = now;
        self.random.seed(seed);
    }

    /// Does up to `limit` units. A raised signal ends it only after the first.
    pub(super) fn run(&mut self, intake: Intake, limit: u64, signal: &Signal) -> Result<u64> {
        // Finishing a record gives the primary its chance to end the entry.
        let finishing = self.is_mid_record();
        let mut units = 0;
        while units < limit {
            match self.unit(intake, (limit - units) as usize, signal)? {
                0 => break,
                done => units += done,
            }
            let full = self.flow.bytes >= self.batch_bytes();
            if full || signal.is_raised() || (finishing && !self.is_mid_record()) {
                break;
            }
        }
        if self.flow.bytes >= self.batch_bytes() {
            self.flush();
        }
        Ok(units)
    }

    /// Runs so that a panic takes back the one unit that raised it. Returns its message.
    fn run_guarded(&mut self, intake: Intake, pace: Pace<'_>) -> Result<(u64, Option<String>)> {
        let finishing = self.is_mid_record();
        let (mut units, mut panic) = (0, None);
        while units < pace.stride as u64 {
            let counters = self.counters;
            self.logic.each_table(|table| table.remember(true));
            self.command(&mut StepCommand::Remember);
            match contain(|| self.unit(intake, 1, pace.signal)) {
                Ok(Ok(0)) => break,
                Ok(done) => units += done?,
                Err(caught) => {
                    panic = Some(caught.users()?);
                    self.logic.each_table(|table| table.undo());
                    self.command(&mut StepCommand::Undo);
                    self.survey();
                    self.counters = counters;

                    break;
                }
            }
            let full = self.flow.bytes >= self.batch_bytes();
            if full || pace.signal.is_raised() || (finishing && !self.is_mid_record()) {
                break;
            }
        }
        self.logic.each_table(|table| table.remember(false));
        if self.flow.bytes >= self.batch_bytes() {
            self.flush();
        }
        Ok((units, panic))
    }

    /// Does the next unit. If that is input, it goes on for up to `limit` elements.
    fn unit(&mut self, intake: Intake, limit: usize, signal: &Signal) -> Result<u64> {
        if self.suspended.any || self.tick_is_due() {
            let (mut taken, mut outcome) = (std::mem::take(&mut self.flow), Ok(()));
            let (flow, done, result) = (&mut taken, &mut false, &mut outcome);
            self.command(&mut match self.suspended.any {
                true => StepCommand::Resume { flow, done, result },
                false => StepCommand::Tick(self.now, flow),
            });
            self.flow = Flow { pause: true, ..taken };
            return outcome.and_then(|()| self.end_pause()).map(|()| 1);
        }
        let due = self.logic_is_due();
        let news = if due { None } else { self.clock.take_news() };
        let (logic, channels, mut turn) = self.lend(signal);
        let mut units = 1;
        if due && let Some(logic) = logic.scheduled() {
            logic.fire(&mut turn);
        } else if let Some(mark) = news {
            logic.forward(mark, &mut turn);
        } else {
            let accepts = intake.replaying || logic.accepts_input();
            let Some(channel) = intake.channel.filter(|_| accepts) else { return Ok(0) };
            let Some(chunk) = channels.inboxes[channel].peek(intake.past) else {
                return Ok(0);
            };
            let consumed = logic.consume(&chunk, limit, &mut turn)?;
            units = consumed.count as u64;
            self.records_taken += units - u64::from(consumed.mark.is_some());
            self.channels.inboxes.get_mut(channel).consume(units);
            if let Some(mark) = consumed.mark {
                self.clock.observe(channel, mark);
            }
        }
        self.settle_rejected()?;
        self.end_pause().map(|()| units)
    }

    /// The logic, its input, and what it may use for one turn.
    pub(super) fn lend<'a>(
        &'a mut self,
        signal: &'a Signal,
    ) -> (&'a mut dyn Logic, &'a Channels, Turn<'a>) {
        let batch_bytes = self.batch_bytes();
        let (letters, rejected) = self.letters.lend();
        let turn = Turn {
            flow: &mut self.flow,
            letters,
            rejected,
            counters: &mut self.counters,
            clock: &self.clock,
            now: self.now,
            parked: &mut self.parked,
            random: &mut self.random,
            signal,
            batch_bytes,
        };
        (&mut *self.logic, &self.channels, turn)
    }

    pub(super) fn end_pause(&mut self) -> Result<()> {
        if std::mem::take(&mut self.flow.pause) {
            self.survey();
        }
        self.flow.fault.take().map_or(Ok(()), |fault| Err(*fault))
    }

    /// Passes over the next unit. Returns where it was from and what it was, if it exists.
    pub(super) fn skip(&mut self, intake: Intake) -> Option<(String, String)> {
        if self.suspended.any {
            let mut record = None;
            self.command(&mut StepCommand::Skip(&mut record));
            self.survey();
            return Some(("a record inside `flat_map`".to_owned(), record?));
        }
        if self.logic_is_due() {
            let work = self.logic.scheduled()?.skip_due(&self.clock);
            return Some(("a timer or a call's result".to_owned(), work));
        }
        let channel = intake.channel?;
        let chunk = self.channels.inboxes[channel].peek(intake.past)?;
        let number = self.channels.inboxes.get_mut(channel).consumed().next();
        self.channels.inboxes.get_mut(channel).consume(1);
        let position = match self.plan.task(self.id).inputs.get(channel) {
            Some(link) => format!("element {number} from {}", self.plan.name(link.task)),
            None => format!("element {number} of this run"),
        };
        Some((position, (self.plan.head(self.id).wire.describe)(&chunk)))
    }

    pub(super) fn settle_rejected(&mut self) -> Result<()> {
        for letter in self.letters.take_rejected() {
            // One bad message must not end all other instances, whatever the policy.
            if self.is_actor() {
                self.set_aside(letter);
                continue;
            }
            let is_connector =
                matches!(self.plan.operator(self.id).role, Role::Source | Role::Sink);
            self.reject(
                letter,
                if is_connector { ErrorKind::Connector } else { ErrorKind::Operator },
            )?;
        }
        Ok(())
    }

    /// Applies the policy for poison records. If that is to fail, the error is of this `kind`.
    pub(super) fn reject(&mut self, letter: DeadLetter, kind: ErrorKind) -> Result<()> {
        check_policy(&letter, kind, &self.plan, self.plan.operator(self.id).role)?;
        self.set_aside(letter);
        Ok(())
    }

    fn set_aside(&mut self, letter: DeadLetter) {
        self.counters.dead_letters += 1;
        self.letters.set_aside(letter, self.clock.watermark(), &mut self.flow);
        self.survey();
    }

    /// Lets the logic of a primary deal with the outside world.
    pub(crate) fn drive(&mut self, view: PrimaryView<'_>) -> Result<LogicStatus> {
        let (backlog, staged) = self.channels.own();
        let status = self.logic.drive(&mut IoContext {
            now: view.now,
            wall: &self.plan.graph.wall,
            record: view.record,
            fence: view.fence,
            open_entry: self.cursor.last().next(),
            last_change: self.cursor.last_change(),
            committed: view.committed,
            last_cut: self.cursor.cut().id,
            frozen: view.frozen,
            cutting: view.cutting,
            ended: self.clock.has_ended(),
            backlog,
            staged,
            counters: &mut self.counters,
            rejected: self.letters.lend().1,
            requests: view.requests,
        })?;
        if view.requests.changed {
            self.cursor.set_changed(true);
        }
        self.settle_rejected()?;
        if view.requests.ends_letters {
            self.letters.apply(&mut StepCommand::Mark(Mark::End, &mut self.flow));
        }
        let tick = self.suspended.tick_at.map(|at| self.plan.graph.wall.when(at));
        Ok(LogicStatus { deadline: status.deadline.into_iter().chain(tick).min(), ..status })
    }
}
