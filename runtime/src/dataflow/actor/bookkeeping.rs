//! Carrying out what handlers do, and clearing up after them. None of this depends on the type of actor.

use std::time::Duration;

use super::cycles::Chase;
use super::dead_letters::{DeadLetters, Failed};
use super::effects::Effects;
use super::kept::Kept;
use super::mail::{
    Address, Caller, Content, Instance, Letter, Mail, Name, Order, Outcome, Sequenced,
};
use super::mailboxes::{GO_ON, Mailboxes, Queued};
use super::post::Post;
use super::run::{Held, Intent, Run, Wait};
use super::script::{Deed, Deeds, Detail};
use super::timers::Timers;
use crate::base::codec::{self, Encoded};
use crate::base::data::Part;
use crate::base::error::{Error, ErrorKind, Result, contain, excerpt, fail};
use crate::base::time::Timestamp;
use crate::base::trace::Trace;
use crate::dataflow::flow::{Outlet, StepCommand};
use crate::dataflow::logic::{Ticket, Turn};
use crate::dataflow::operator::Outcomes;
use crate::dataflow::state::AnyTable;

/// A run that is held is tried again after a pause between these.
const HELD_PAUSES: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(10));

pub(super) struct Bookkeeping {
    pub(super) actor: Name,
    pub(super) mailboxes: Mailboxes,
    pub(super) timers: Timers,
    pub(super) effects: Effects,
    pub(super) outcomes: Outcomes<Kept>,
    pub(super) dead_letters: DeadLetters,
    pub(super) post: Post,
    /// For monitoring alone: some instances that have lately been held.
    pub(super) newly_held: Vec<Address>,
}

impl Bookkeeping {
    pub(super) const TABLES: usize = 17;

    #[inline]
    pub(super) fn table(&mut self, index: usize) -> Option<&mut dyn AnyTable> {
        match index {
            0..4 => self.outcomes.tables().into_iter().nth(index),
            4..12 => self.mailboxes.tables().into_iter().nth(index - 4),
            12..14 => self.timers.tables().into_iter().nth(index - 12),
            14 => Some(self.effects.table()),
            _ => self.dead_letters.tables().into_iter().nth(index - 15),
        }
    }

    pub(super) fn adopt(&mut self, old: Self, part: Part) {
        self.mailboxes.adopt(old.mailboxes, part);
        self.timers.adopt(old.timers, part);
        self.effects.adopt(old.effects, part);
        self.outcomes.adopt(old.outcomes, part);
        self.dead_letters.adopt(old.dead_letters, part);
    }

    pub(super) fn chase<'a, 'b>(&'a mut self, turn: &'a mut Turn<'b>) -> Chase<'a, 'b> {
        Chase { actor: &self.actor, mailboxes: &mut self.mailboxes, post: &mut self.post, turn }
    }

    pub(super) fn instance(&self, address: &Address) -> Instance {
        Instance { actor: self.actor.clone(), address: address.clone() }
    }

    pub(super) fn enqueue(&mut self, to: &Address, queued: Queued, turn: &mut Turn<'_>) {
        let (is_call, is_borrow) = (queued.call().is_some(), matches!(queued, Queued::Borrow(_)));
        if !self.mailboxes.is_busy(to) {
            self.wake(to, turn);
        }
        self.mailboxes.push(to, queued);
        if is_call {
            self.chase(turn).plan(to);
        }
        if is_borrow && self.mailboxes.runs.load(to).is_some() {
            self.warn_borrowers(to, turn);
        }
    }

    /// Tells the sequencer of the transactions that now wait for the instance's handler.
    fn warn_borrowers(&mut self, of: &Address, turn: &mut Turn<'_>) {
        for serial in self.mailboxes.take_unwarned(of) {
            self.post.sequence(Sequenced::Busy(serial), turn.flow);
        }
    }

    /// Has the instance see whether it can go on, as the next thing.
    pub(super) fn wake(&mut self, of: &Address, turn: &mut Turn<'_>) {
        self.mailboxes.set_alarm(&(turn.now, of.clone(), GO_ON), turn);
    }

    /// Carries out the deeds of one moment, or none of them. Unless the handler `has_ended`, it returns what they were.
    #[inline]
    pub(super) fn perform(
        &mut self,
        (of, run, trace): (&Address, &mut Run, &Trace),
        (deeds, has_ended): (&mut Deeds, bool),
        time: Timestamp,
        turn: &mut Turn<'_>,
    ) -> Result<Vec<Intent>> {
        if deeds.list.iter().any(|deed| matches!(deed.intent, Intent::Emit)) {
            self.guard_stream(turn, |post, turn| {
                for deed in deeds.list.iter_mut().filter(|deed| matches!(deed.intent, Intent::Emit))
                {
                    if let Detail::Record(record) =
                        std::mem::replace(&mut deed.detail, Detail::None)
                    {
                        post.emit(record, time, turn.flow);
                    }
                }
                Ok(())
            })?;
        }
        let mut intents = Vec::new();
        if !has_ended {
            intents.extend(deeds.list.iter().map(|deed| deed.intent.clone()));
        }
        for Deed { intent, detail, step } in deeds.list.drain(..) {
            let wait = match (intent, detail) {
                (Intent::Tell(to, message), Detail::Message(place, _)) => {
                    self.post.send_at(
                        place,
                        Mail::told(to.address, message.traced(trace)),
                        turn.flow,
                    );
                    continue;
                }
                (Intent::Call(to, message), _) => {
                    let (name, here) = (message.name.clone(), self.instance(of));
                    let caller = Some(Box::new(Caller::Handler(here, run.step_id(step))));
                    let message = message.traced(trace);
                    self.post.send(&to, Content::Letter(Letter { message, caller }), turn.flow);
                    Wait::Call(to, name)
                }
                (Intent::Submit(order), _) => {
                    self.post.sequence(Sequenced::Order(order.traced(trace), None), turn.flow);
                    continue;
                }
                (Intent::Transact(order), _) => {
                    let wait = Wait::Transaction(order.named(), order.name());
                    let caller = Caller::Handler(self.instance(of), run.step_id(step));
                    self.post
                        .sequence(Sequenced::Order(order.traced(trace), Some(caller)), turn.flow);
                    wait
                }
                (Intent::Sleep, Detail::Until(until)) => {
                    // One that ended at once could keep the task from ever taking input.
                    let until = until.max(turn.now + Duration::from_millis(1));
                    self.mailboxes.set_alarm(&(until, of.clone(), step), turn);
                    Wait::Sleep(until)
                }
                (Intent::Effect(name), _) => {
                    self.effects.add((of.clone(), run.step_id(step)), name.clone());
                    Wait::Effect(name)
                }
                _ => continue,
            };
            run.waits.push((step, wait));
        }
        for &step in &deeds.dropped {
            self.end_wait(of, run, step);
        }
        Ok(intents)
    }

    /// The steps that are fused to the actor are the user's code too.
    fn guard_stream(
        &mut self,
        turn: &mut Turn<'_>,
        emit: impl FnOnce(&mut Post, &mut Turn<'_>) -> Result<()>,
    ) -> Result<()> {
        self.post.apply(&mut StepCommand::Remember);
        contain(|| emit(&mut self.post, turn)).unwrap_or_else(|panic| {
            self.post.apply(&mut StepCommand::Undo);
            turn.flow.pause = true;
            fail!(Operator, "a step of its stream panicked: {}", excerpt(&panic.to_string(), 1000))
        })
    }

    /// Emits a record of a transaction that has committed.
    pub(super) fn emit_encoded(&mut self, of: &Address, record: &Encoded, turn: &mut Turn<'_>) {
        if turn.clock.has_ended() {
            return self.enqueue(of, Queued::Record(record.clone()), turn);
        }
        let time = turn.clock.watermark_of(|| of.group());
        if let Err(error) =
            self.guard_stream(turn, |post, turn| post.emit_encoded(record, time, turn.flow))
        {
            self.set_aside(
                Failed::Record(of.clone(), record.clone()),
                error.to_string(),
                false,
                turn,
            );
        }
    }

    pub(super) fn end_wait(&mut self, of: &Address, run: &mut Run, step: u32) {
        let Ok(place) = run.waits.binary_search_by_key(&step, |wait| wait.0) else { return };
        match run.waits.remove(place).1 {
            Wait::Call(..) | Wait::Transaction(..) => {}
            Wait::Sleep(until) => drop(self.mailboxes.alarms.remove(&(until, of.clone(), step))),
            Wait::Effect(_) => self.effects.remove(&(of.clone(), run.step_id(step))),
        }
    }

    /// Keeps a run that waits. With a `misfit`, it is held.
    pub(super) fn suspend(
        &mut self,
        of: &Address,
        mut run: Run,
        misfit: Option<Error>,
        turn: &mut Turn<'_>,
    ) {
        let before = self.release(of, &mut run);
        if let Some(misfit) = misfit {
            let pause = before.map_or(HELD_PAUSES.0, |held| HELD_PAUSES.1.min(held.pause * 2));
            let (reason, retry_at) = (excerpt(&misfit.to_string(), 1000), turn.now + pause);
            self.mailboxes.set_alarm(&(retry_at, of.clone(), GO_ON), turn);
            run.held = Some(Held { reason, retry_at, pause });
            if self.newly_held.len() < 16 {
                self.newly_held.push(of.clone());
            }
        }
        self.mailboxes.put_run(of, run);
        self.warn_borrowers(of, turn);
    }

    #[inline]
    fn release(&mut self, of: &Address, run: &mut Run) -> Option<Held> {
        run.held
            .take()
            .inspect(|held| _ = self.mailboxes.alarms.remove(&(held.retry_at, of.clone(), GO_ON)))
    }

    /// Ends a run, and lets the instance take its next message.
    #[inline]
    pub(super) fn end(
        &mut self,
        of: &Address,
        mut run: Run,
        outcome: Outcome,
        turn: &mut Turn<'_>,
    ) {
        self.release(of, &mut run);
        while let Some(&(step, _)) = run.waits.last() {
            self.end_wait(of, &mut run, step);
        }
        for number in 0..run.logged {
            self.mailboxes.moments.remove(&(of.clone(), number.into()));
        }
        if let Some(cause) = complaint(&outcome, run.letter.caller.is_some()) {
            let failed = Failed::Message(of.clone(), run.letter.message);
            self.set_aside(failed, cause, run.letter.caller.is_some(), turn);
        }
        if let Some(caller) = run.letter.caller {
            self.answer(*caller, outcome, turn);
        }
        if self.mailboxes.extent(of).len() > 0 {
            self.wake(of, turn);
        }
    }

    pub(super) fn end_transaction(
        &mut self,
        order: &Order,
        caller: Option<Caller>,
        outcome: Outcome,
        turn: &mut Turn<'_>,
    ) {
        let is_refused = outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::Operator);
        if !(is_refused && caller.is_some())
            && let Some(cause) = complaint(&outcome, caller.is_some())
        {
            self.set_aside(Failed::Transaction(order.clone()), cause, caller.is_some(), turn);
        }
        if let Some(caller) = caller {
            self.answer(caller, outcome, turn);
        }
    }

    /// What `has_caller` is not kept: that caller hears of the failure, and may try again itself.
    #[cold]
    fn set_aside(&mut self, failed: Failed, cause: String, has_caller: bool, turn: &mut Turn<'_>) {
        turn.rejected.push(failed.describe(self.actor.to_string(), cause.clone()));
        if !has_caller {
            self.dead_letters.keep(failed, cause, turn.now);
        }
        turn.flow.pause = true;
    }

    pub(super) fn answer(&mut self, caller: Caller, outcome: Outcome, turn: &mut Turn<'_>) {
        let outcome = outcome.map_err(|error| Box::new(error.in_operator(&self.actor.to_string())));
        match caller {
            Caller::Handler(to, step) => {
                self.post.send(&to, Content::Outcome(step, outcome), turn.flow)
            }
            Caller::Request(origin) => {
                let kept = Kept::of(outcome);
                turn.parked.answer(origin.ticket(), || {
                    kept.response().unwrap_or_else(|| Err(Error::stopped()))
                });
                self.outcomes.finish(origin, kept);
            }
            Caller::Home(home, origin) => {
                self.post.send(&home, Content::Settled(Box::new(origin), outcome), turn.flow)
            }
            Caller::Borrower(serial) => {
                if let Err(error) = outcome {
                    self.post.sequence(Sequenced::Refused(serial, error), turn.flow);
                }
            }
        }
    }
}

/// Why a message or a transaction that has ended so becomes a dead letter, if it does.
#[inline]
fn complaint(outcome: &Outcome, has_caller: bool) -> Option<String> {
    match outcome {
        Err(error) => Some(error.to_string()),
        Ok(answer) if !has_caller && answer.is_err() => Some(format!(
            "nobody waits for its answer, which is {}",
            excerpt(&answer.preview(), 1000)
        )),
        Ok(_) => None,
    }
}

/// What a read of the instance waits for while that is lent.
pub(super) fn return_of(address: &Address) -> Ticket {
    Ticket::Return(codec::digest(address))
}

/// What a watcher of the instance waits for.
pub(super) fn change_of(address: &Address) -> Ticket {
    Ticket::Change(codec::digest(address))
}

/// What a request waits for while the instance's mailbox is full.
pub(super) fn room_in(address: &Address) -> Ticket {
    Ticket::Room(codec::digest(address))
}
