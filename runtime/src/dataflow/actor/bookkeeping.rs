//! Carrying out what handlers do, and clearing up after them. None of this depends on the type of actor.

use std::time::Duration;

use super::cycles::Chase;
use super::effects::Effects;
use super::mail::{Address, Caller, Content, Instance, Letter, Mail, Name, Outcome};
use super::mailboxes::{GO_ON, Mailboxes, Queued};
use super::post::Post;
use super::run::{Held, Intent, Run, Wait};
use super::script::{Deed, Deeds, Detail};
use super::timers::Timers;
use crate::base::codec;
use crate::base::data::Part;
use crate::base::error::{Error, Result, contain, excerpt, fail};
use crate::base::event::DeadLetter;
use crate::base::time::Timestamp;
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
    /// A request whose handler has not ended has none yet.
    pub(super) outcomes: Outcomes<Option<Outcome>>,
    pub(super) post: Post,
    /// For monitoring alone: some instances that have lately been held.
    pub(super) newly_held: Vec<Address>,
}

impl Bookkeeping {
    #[inline]
    pub(super) fn table(&mut self, index: usize) -> Option<&mut dyn AnyTable> {
        match index {
            0..4 => self.outcomes.tables().into_iter().nth(index),
            4..11 => self.mailboxes.tables().into_iter().nth(index - 4),
            11..13 => self.timers.tables().into_iter().nth(index - 11),
            13 => Some(self.effects.table()),
            _ => None,
        }
    }

    pub(super) fn adopt(&mut self, old: Self, part: Part) {
        self.mailboxes.adopt(old.mailboxes, part);
        self.timers.adopt(old.timers, part);
        self.effects.adopt(old.effects, part);
        self.outcomes.adopt(old.outcomes, part);
    }

    pub(super) fn chase<'a, 'b>(&'a mut self, turn: &'a mut Turn<'b>) -> Chase<'a, 'b> {
        Chase { actor: &self.actor, mailboxes: &mut self.mailboxes, post: &mut self.post, turn }
    }

    pub(super) fn enqueue(&mut self, to: &Address, letter: Letter, turn: &mut Turn<'_>) {
        let is_call = letter.call().is_some();
        if !self.mailboxes.is_busy(to) {
            self.wake(to, turn);
        }
        self.mailboxes.push(to, Queued::Letter(letter));
        if is_call {
            self.chase(turn).plan(to);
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
        (of, run): (&Address, &mut Run),
        (deeds, has_ended): (&mut Deeds, bool),
        time: Timestamp,
        turn: &mut Turn<'_>,
    ) -> Result<Vec<Intent>> {
        if deeds.list.iter().any(|deed| matches!(deed.intent, Intent::Emit)) {
            self.emit(deeds, time, turn)?;
        }
        let mut intents = Vec::new();
        if !has_ended {
            intents.extend(deeds.list.iter().map(|deed| deed.intent.clone()));
        }
        for Deed { intent, detail, step } in deeds.list.drain(..) {
            let wait = match (intent, detail) {
                (Intent::Tell(to, message), Detail::Message(place, _)) => {
                    self.post.send_at(place, Mail::told(to.address, message), turn.flow);
                    continue;
                }
                (Intent::Call(to, message), _) => {
                    let (name, here) = (
                        message.name.clone(),
                        Instance { actor: self.actor.clone(), address: of.clone() },
                    );
                    let caller = Some(Box::new(Caller::Handler(here, run.step_id(step))));
                    self.post.send(&to, Content::Letter(Letter { message, caller }), turn.flow);
                    Wait::Call(to, name)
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
    fn emit(&mut self, deeds: &mut Deeds, time: Timestamp, turn: &mut Turn<'_>) -> Result<()> {
        self.post.apply(&mut StepCommand::Remember);
        let emitted = contain(|| {
            for deed in deeds.list.iter_mut().filter(|deed| matches!(deed.intent, Intent::Emit)) {
                if let Detail::Record(record) = std::mem::replace(&mut deed.detail, Detail::None) {
                    self.post.emit(record, time, turn.flow);
                }
            }
        });
        if let Err(panic) = emitted {
            self.post.apply(&mut StepCommand::Undo);
            turn.flow.pause = true;
            fail!(Operator, "a step of its stream panicked: {}", excerpt(&panic.to_string(), 1000));
        }
        Ok(())
    }

    pub(super) fn end_wait(&mut self, of: &Address, run: &mut Run, step: u32) {
        let Ok(place) = run.waits.binary_search_by_key(&step, |wait| wait.0) else { return };
        match run.waits.remove(place).1 {
            Wait::Call(..) => {}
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
        match &outcome {
            Err(error) => self.set_aside(of, &run.letter, error.to_string(), turn),
            Ok(answer) if run.letter.caller.is_none() && answer.is_err() => {
                let cause = format!(
                    "nobody waits for its answer, which is {}",
                    excerpt(&answer.preview(), 1000)
                );
                self.set_aside(of, &run.letter, cause, turn);
            }
            Ok(_) => {}
        }
        if let Some(caller) = run.letter.caller {
            self.answer(*caller, outcome, turn);
        }
        if self.mailboxes.extent(of).len() > 0 {
            self.wake(of, turn);
        }
    }

    #[cold]
    fn set_aside(&self, of: &Address, letter: &Letter, cause: String, turn: &mut Turn<'_>) {
        let (operator, record) = (self.actor.to_string(), letter.message.body.preview());
        let position = format!("the message `{}` to {of}", letter.message.name);
        turn.rejected.push(DeadLetter { operator, position, record, cause });
        turn.flow.pause = true;
    }

    pub(super) fn answer(&mut self, caller: Caller, outcome: Outcome, turn: &mut Turn<'_>) {
        let outcome = outcome.map_err(|error| Box::new(error.in_operator(&self.actor.to_string())));
        match caller {
            Caller::Handler(to, step) => {
                self.post.send(&to, Content::Outcome(step, outcome), turn.flow)
            }
            Caller::Request(origin) => {
                turn.parked.answer(origin.ticket(), || to_response(&outcome));
                self.outcomes.finish(origin, Some(outcome));
            }
        }
    }
}

pub(super) fn to_response(outcome: &Outcome) -> Result<codec::Packet> {
    outcome.as_ref().map(codec::Encoded::to_packet).map_err(|error| Error::clone(error))
}

/// What a watcher of the instance waits for.
pub(super) fn change_of(address: &Address) -> Ticket {
    Ticket::Change(codec::digest(address))
}

/// What a request waits for while the instance's mailbox is full.
pub(super) fn room_in(address: &Address) -> Ticket {
    Ticket::Room(codec::digest(address))
}
