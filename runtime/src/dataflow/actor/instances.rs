//! Running the handlers of one task's instances, each one message at a time.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use standfast_replication::{Bug, Probe};
use tracing::Instrument;

use super::Actor;
use super::bookkeeping::{Bookkeeping, change_of, room_in};
use super::dead_letters::Failed;
use super::effects::EffectId;
use super::live::{Ending, Handler, Live, Lives};
use super::mail::{Address, Caller, Content, Letter, Mail, Message, Outcome, Sequenced, StepId};
use super::mailboxes::{DEADLINE, GO_ON, PROBE, Queued};
use super::run::{Intent, Moment, Run, Wait};
use super::script::{Deeds, Halt};
use super::sequencer::{Sequencer, Sequencing};
use crate::base::codec::Encoded;
use crate::base::error::{Error, ErrorKind, Result, contain, fail};
use crate::base::failure::Failure;
use crate::base::time::Timestamp;
use crate::base::trace::Trace;
use crate::dataflow::logic::Turn;
use crate::dataflow::operator::AsyncCall;
use crate::dataflow::state::{ByKey, Table};

pub(super) struct Instances<A: Actor> {
    pub(super) states: Table<A::Key, A, ByKey>,
    pub(super) handlers: Arc<[Handler<A>]>,
    pub(super) lives: Lives<A>,
    pub(super) books: Bookkeeping,
    /// Those of the last moment that was played.
    pub(super) deeds: Deeds,
    /// How often this replica has had an instance back from a transaction.
    pub(super) returns: u64,
    pub(super) sequencer: Option<Box<Sequencer>>,
}

fn find<'a, A: Actor>(handlers: &'a [Handler<A>], message: &Message) -> Result<&'a Handler<A>> {
    match handlers.iter().find(|handler| handler.name == message.name) {
        Some(handler) => Ok(handler),
        None => {
            fail!(Incompatible, "the actor was not added with `.handles::<{}>()`", message.name)
        }
    }
}

/// Runs a user's `Clone` or `Deserialize`.
#[inline]
pub(super) fn guarded<T>(run: impl FnOnce() -> Result<T>) -> Result<T> {
    contain(run).unwrap_or_else(|panic| fail!(Operator, "reading it panicked: {panic}"))
}

impl<A: Actor> Instances<A> {
    /// Fails unless the program can read what a request names.
    pub(super) fn check(&self, to: &Address, message: Option<&Message>) -> Result<()> {
        guarded(|| {
            if to.key::<A::Key>().and_then(|key| Address::of(&key)).ok().as_ref() != Some(to) {
                fail!(Incompatible, "it was asked with another type of key than it has");
            }
            let Some(message) = message else { return Ok(()) };
            let checked = (find(&self.handlers, message)?.check)(
                &message.body,
                self.lives.surroundings.allowed_loss(),
            );
            checked.map_err(|error| {
                Error::new(ErrorKind::Incompatible, error).within("it cannot read the message")
            })
        })
    }

    #[inline]
    pub(super) fn take(
        &mut self,
        Mail { to, content }: &Mail,
        time: Timestamp,
        turn: &mut Turn<'_>,
    ) {
        match content {
            Content::Letter(letter) => self.deliver(to, letter.clone(), time, turn),
            Content::Outcome(step, outcome) => self.complete(to, *step, outcome.clone(), turn),
            Content::Check => self.check_fit(to, turn),
            Content::Probe(probe) => self.books.chase(turn).take(to, (**probe).clone()),
            Content::Withdraw(call, error) => {
                let caller = match self.books.mailboxes.withdraw(to, *call) {
                    Some(Queued::Letter(letter)) => letter.caller.map(|it| *it),
                    Some(Queued::Borrow(borrow)) => Some(Caller::Borrower(borrow.serial)),
                    _ => None,
                };
                if let Some(caller) = caller {
                    self.books.answer(caller, Err(error.clone()), turn);
                }
            }
            Content::Sequenced(mail) => {
                self.sequencing(turn).into_iter().for_each(|it| it.take(mail))
            }
            Content::Borrow(borrow) => self.borrow(to, *borrow, turn),
            Content::Return(changed) => self.take_back(to, changed.as_ref(), turn),
            Content::Emit(record) => self.books.emit_encoded(to, record, turn),
            Content::Settled(origin, outcome) => {
                self.books.answer(Caller::Request(**origin), outcome.clone(), turn)
            }
            Content::Revised(step, order) => {
                let Some(mut run) = self.books.mailboxes.take_run(to) else { return };
                let step = run.awaited(*step);
                for (_, wait) in run.waits.iter_mut().filter(|wait| Some(wait.0) == step) {
                    *wait = Wait::Transaction(order.named(), order.name());
                }
                self.books.mailboxes.put_run(to, run);
                self.books.chase(turn).plan(to);
            }
        }
    }

    fn sequencing<'a, 'b>(&'a mut self, turn: &'a mut Turn<'b>) -> Option<Sequencing<'a, 'b>> {
        let (books, surroundings) = (&mut self.books, &self.lives.surroundings);
        Some(Sequencing { own: self.sequencer.as_mut()?, books, surroundings, turn })
    }

    #[inline]
    pub(super) fn deliver(
        &mut self,
        to: &Address,
        letter: Letter,
        time: Timestamp,
        turn: &mut Turn<'_>,
    ) {
        let mailboxes = &mut self.books.mailboxes;
        let overtakes = Bug::ReorderedMessages.is_planted() && mailboxes.runs.load(to).is_none();
        // Nothing may be emitted after the end of input, so mail then waits for a later run of the job.
        match (mailboxes.is_busy(to) && !overtakes) || turn.clock.has_ended() {
            true => self.books.enqueue(to, Queued::Letter(letter), turn),
            false => self.start(to, letter, time, turn),
        }
    }

    #[inline]
    pub(super) fn start(
        &mut self,
        to: &Address,
        letter: Letter,
        time: Timestamp,
        turn: &mut Turn<'_>,
    ) {
        let run = Run::new(turn.random.u64(..), letter, turn.now);
        self.go_on(to, run, Some(Moment::new(turn.now, None)), time, turn);
    }

    /// Gives a step its outcome, if the instance still waits for that.
    fn complete(&mut self, of: &Address, id: StepId, outcome: Outcome, turn: &mut Turn<'_>) {
        let mailboxes = &mut self.books.mailboxes;
        let Some(step) = mailboxes.runs.load(of).and_then(|run| run.awaited(id)) else { return };
        let Some(mut run) = mailboxes.take_run(of) else { return };
        self.books.end_wait(of, &mut run, step);
        let moment = Moment::new(turn.now, Some((step, outcome)));
        if turn.clock.has_ended() {
            self.books.mailboxes.log(of, &mut run, moment);
            self.books.mailboxes.put_run(of, run);
            return self.books.wake(of, turn);
        }
        self.go_on(of, run, Some(moment), Timestamp::MIN, turn);
    }

    /// Acts on an alarm of `mailboxes`.
    pub(super) fn wake(&mut self, of: &Address, step: u32, turn: &mut Turn<'_>) {
        match step {
            PROBE => return self.books.chase(turn).begin(of),
            DEADLINE => return self.sequencing(turn).into_iter().for_each(|it| it.wake(of)),
            _ => {}
        }
        let mailboxes = &mut self.books.mailboxes;
        match mailboxes
            .runs
            .load(of)
            .map(|run| (run.step_id(step), run.acted < run.logged || run.held.is_some()))
        {
            Some((id, _)) if step != GO_ON => self.complete(of, id, Ok(Encoded::unit()), turn),
            Some((_, true)) => self.check_fit(of, turn),
            Some((_, false)) => {}
            None => self.take_next(of, turn),
        }
    }

    /// Starts on what is first in the mailbox of an instance that has no run.
    fn take_next(&mut self, of: &Address, turn: &mut Turn<'_>) {
        if self.lend_next(of, turn) || self.books.mailboxes.is_lent(of) {
            return;
        }
        let Some(queued) = self.books.mailboxes.pop(of) else { return };
        turn.parked.wake(|| room_in(of));
        match queued {
            Queued::Letter(letter) => self.start(of, letter, Timestamp::MIN, turn),
            Queued::Timer | Queued::Borrow(_) => self.fire(of, turn),
            Queued::Record(record) => {
                self.books.emit_encoded(of, &record, turn);
                self.books.wake(of, turn);
            }
        }
    }

    /// Has the instance's run go on as far as its log does. That holds it, or ends its hold.
    fn check_fit(&mut self, of: &Address, turn: &mut Turn<'_>) {
        if !turn.clock.has_ended()
            && let Some(run) = self.books.mailboxes.take_run(of)
        {
            self.go_on(of, run, None, Timestamp::MIN, turn);
        }
    }

    /// Starts on the instance's first timer, if that is due. The instance has no run.
    pub(super) fn fire(&mut self, of: &Address, turn: &mut Turn<'_>) {
        match self.books.timers.fire(of, turn) {
            Some(message) => self.start(of, Letter { message, caller: None }, Timestamp::MIN, turn),
            None if self.books.mailboxes.is_busy(of) => self.books.wake(of, turn),
            None => {}
        }
    }

    /// Does again what had become a dead letter.
    pub(super) fn retry(&mut self, failed: Failed, turn: &mut Turn<'_>) {
        match failed {
            Failed::Message(to, message) => {
                self.deliver(&to, Letter { message, caller: None }, Timestamp::MIN, turn)
            }
            Failed::Transaction(order) => {
                self.books.post.sequence(Sequenced::Order(order, None), turn.flow)
            }
            Failed::Record(of, record) => self.books.emit_encoded(&of, &record, turn),
        }
    }

    /// Fails the steps that the instance waits for. A run that cannot hear of that, or has before, is ended.
    pub(super) fn cancel(&mut self, of: &Address, turn: &mut Turn<'_>) -> bool {
        let Some(mut run) = self.books.mailboxes.take_run(of) else { return false };
        let cancelled =
            || Err(Box::new(Error::new(ErrorKind::Cancelled, "the handler was cancelled")));
        if std::mem::replace(&mut run.is_cancelled, true) || run.held.is_some() {
            self.lives.take(of, (run.id, run.acted));
            self.books.end(of, run, cancelled(), turn);
            return true;
        }
        let steps: Vec<_> = run.waits.iter().map(|wait| run.step_id(wait.0)).collect();
        self.books.mailboxes.put_run(of, run);
        for step in steps {
            self.complete(of, step, cancelled(), turn);
        }
        true
    }

    /// Plays the moments of `run` that have not been acted on, and then the `fresh` one.
    #[inline]
    fn go_on(
        &mut self,
        of: &Address,
        mut run: Run,
        mut fresh: Option<Moment>,
        time: Timestamp,
        turn: &mut Turn<'_>,
    ) {
        let time =
            if time == Timestamp::MIN { turn.clock.watermark_of(|| of.group()) } else { time };
        match self.advance((of, &mut run), &mut fresh, time, turn) {
            Ok(Some(answer)) => self.books.end(of, run, Ok(answer), turn),
            Ok(None) => self.books.suspend(of, run, None, turn),
            Err(Halt::Misfit(error)) if !run.is_cancelled => {
                if let Some(moment) = fresh {
                    self.books.mailboxes.log(of, &mut run, moment);
                }
                self.books.suspend(of, run, Some(error), turn);
            }
            Err(Halt::Misfit(error)) => {
                let error = Error::new(ErrorKind::Cancelled, error)
                    .within("the handler was cancelled, and cannot go on");
                self.books.end(of, run, Err(Box::new(error)), turn);
            }
            Err(Halt::Failed(error)) => self.books.end(of, run, Err(Box::new(error)), turn),
        }
    }

    /// Returns the answer, if the handler ends.
    #[inline]
    fn advance(
        &mut self,
        (of, run): (&Address, &mut Run),
        fresh: &mut Option<Moment>,
        time: Timestamp,
        turn: &mut Turn<'_>,
    ) -> Result<Option<Encoded>, Halt> {
        let mut live = self
            .revive(of, (run.id, run.acted), &run.letter.message, Some(turn))
            .map_err(Halt::Misfit)?;
        let trace = self.trace(&mut live, &run.letter.message);
        loop {
            let is_logged = run.acted < run.logged;
            let moment = if is_logged {
                Some(self.moment(of, run.acted).map_err(Halt::Misfit)?)
            } else {
                fresh.clone()
            };
            let Some(mut moment) = moment else { break };
            if let Some(ending) = live.play(&moment, &mut self.deeds)? {
                self.lives.end(live, &ending);
                return self
                    .commit((of, run, &trace), ending, time, turn)
                    .map(Some)
                    .map_err(Halt::Failed);
            }
            moment.intents = self
                .books
                .perform((of, run, &trace), (&mut self.deeds, false), time, turn)
                .map_err(Halt::Failed)?;
            moment.dropped.clone_from(&self.deeds.dropped);
            self.books.mailboxes.store(of, run.acted, run, moment);
            run.acted += 1;
            if !is_logged {
                (run.logged, *fresh) = (run.acted, None);
            }
        }
        self.lives.keep(of, live);
        Ok(None)
    }

    /// The trace of what the handler of `message` does. A future that was made on a standby gets its span here.
    #[inline]
    fn trace(&self, live: &mut Live<A>, message: &Message) -> Trace {
        if !message.trace.is_none() && live.span.is_none() {
            live.span = self.lives.surroundings.span("handle", message);
        }
        message.trace.through(&live.span)
    }

    #[inline]
    fn commit(
        &mut self,
        (of, run, trace): (&Address, &mut Run, &Trace),
        Ending { key, state, answer, timers, .. }: Ending<A>,
        time: Timestamp,
        turn: &mut Turn<'_>,
    ) -> Result<Encoded> {
        let timers = match &state {
            None => Some(Vec::new()),
            Some(_) if timers.is_empty() => None,
            Some(_) => Some(self.books.timers.with(of, timers)?),
        };
        self.books.perform((of, run, trace), (&mut self.deeds, true), time, turn)?;
        if let Some(timers) = timers {
            self.books.timers.set(of, timers, turn);
        }
        match state {
            Some(state) => self.states.insert(&key, state),
            None => self.states.remove(&key),
        };
        turn.parked.wake(|| change_of(of));
        Ok(answer)
    }

    fn moment(&mut self, of: &Address, number: u32) -> Result<Moment> {
        match self.books.mailboxes.moments.load(&(of.clone(), number.into())) {
            Some(moment) => Ok(moment.clone()),
            None => fail!(Corrupt, "a part of its log is missing"),
        }
    }

    /// The future of the run `id`, after so many moments. If it was not kept, the handler is run again.
    #[inline]
    fn revive(
        &mut self,
        of: &Address,
        (id, moments): (u64, u32),
        message: &Message,
        mut turn: Option<&mut Turn<'_>>,
    ) -> Result<Live<A>> {
        if moments > 0
            && let Some(live) = self.lives.take(of, (id, moments))
        {
            return Ok(live);
        }
        let mut live = guarded(|| {
            let key = of.key().map_err(|error| error.within("its key cannot be read"))?;
            let (handler, state) =
                (find(&self.handlers, message)?, self.states.load(&key).cloned());
            let live = self.lives.begin(handler, (id, &message.body), (key, state));
            live.map_err(|error| error.within("its message cannot be read"))
        })?;
        for number in 0..moments {
            Probe::HandlerReplayed.hit();
            let moment = self.moment(of, number)?;
            let ending = live
                .play(&moment, &mut self.deeds)
                .map_err(|(Halt::Misfit(it) | Halt::Failed(it))| it)?;
            guarded(|| self.deeds.compare(&moment))?;
            if ending.is_some() {
                fail!(Incompatible, "it now ends where it first went on waiting");
            }
            if let Some(turn) = &mut turn {
                self.repeat_if_planted(moment, turn);
            }
        }
        Ok(live)
    }

    fn repeat_if_planted(&mut self, moment: Moment, turn: &mut Turn<'_>) {
        for intent in moment.intents {
            let (to, message) = match intent {
                Intent::Tell(to, message) if Bug::DoubledMessage.is_planted() => (to, message),
                Intent::Call(to, message) if Bug::RepeatedStep.is_planted() => (to, message),
                _ => continue,
            };
            self.books.post.send(&to, Content::Letter(Letter { message, caller: None }), turn.flow);
        }
    }

    /// An attempt at an effect. Only its handler's future knows how to make one.
    pub(super) fn attempt(
        &mut self,
        (of, id): &EffectId,
        call: AsyncCall,
    ) -> BoxFuture<'static, Result<Encoded, Failure>> {
        let mut attempt = || {
            let run =
                self.books.mailboxes.runs.load(of).and_then(|run| Some((run.awaited(*id)?, run)));
            let Some((step, run)) = run else { fail!(Corrupt, "no handler waits for it") };
            let (place, message) = ((run.id, run.acted), run.letter.message.clone());
            let mut live = self.revive(of, place, &message, None)?;
            let (trace, actor) = (self.trace(&mut live, &message), &self.lives.surroundings.actor);
            let name = self.books.effects.name(&(of.clone(), *id));
            let span = trace.span("effect", actor, &name);
            let attempt = guarded(|| {
                let notes = live.script().notes.lock();
                let attempt = notes.attempt(step).map(|attempt| span.in_scope(|| attempt(call)));
                Ok(attempt.map(|it| if span.is_none() { it } else { it.instrument(span).boxed() }))
            });
            self.lives.keep(of, live);
            attempt?.ok_or_else(|| {
                Error::new(ErrorKind::Incompatible, "it no longer waits for this effect")
            })
        };
        attempt().unwrap_or_else(|error| {
            self.books.effects.misfits.push(of.clone());
            Box::pin(std::future::ready(Err(Failure::transient(
                error.within("its handler cannot go on"),
            ))))
        })
    }
}
