//! The head of an actor's task.

use std::any::TypeId;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Actor;
use super::bookkeeping::{Bookkeeping, change_of, room_in};
use super::dead_letters::DeadLetters;
use super::directory::Directory;
use super::effects::Effects;
use super::inspecting::{Inspector, LONG, MOST_SHOWN};
use super::instances::{Instances, guarded};
use super::kept::Kept;
use super::live::{Handler, Lives};
use super::mail::{Address, Caller, Command, Letter, Mail, Message, Name};
use super::mailboxes::{Mailboxes, Queued};
use super::post::Post;
use super::run::Wait;
use super::script::{Deeds, Surroundings};
use super::sequencer::{Sequencer, SequencerActor};
use super::timers::Timers;
use super::transaction::check_order;
use crate::base::codec::{self, Encoded};
use crate::base::data::{Data, Part, key_group};
use crate::base::error::{Error, Result, fail};
use crate::base::time::Timestamp;
use crate::dataflow::flow::{Chunk, Next, Outlet};
use crate::dataflow::logic::{
    Acting, ActorSnapshot, CallResult, Consumed, EventClock, IoContext, Logic, LogicStatus,
    Readable, Restore, Scheduled, Screening, Served, Serving, Setup, Ticket, Turn, predecessors,
};
use crate::dataflow::operator::{Origin, Outcomes, STATE_TABLE, own_key, scan};
use crate::dataflow::request::{Operation, Read, Request};
use crate::dataflow::signature::Signature;
use crate::dataflow::state::{AnyTable, Table};

/// A request waits while its instance has this share of what all mailboxes of a task may hold.
const MAILBOX_SHARE: usize = 16;

pub(crate) struct ActorLogic<A: Actor> {
    instances: Instances<A>,
    part: Part,
    most_mailbox_bytes: u64,
    holds_timers: bool,
    inspector: Inspector,
}

impl<A: Actor> ActorLogic<A> {
    pub(crate) fn new<T: Data>(
        handlers: Arc<[Handler<A>]>,
        directory: Directory,
        setup: &Setup<'_>,
        stream: Next<T>,
    ) -> Self {
        let books = Bookkeeping {
            actor: Name::new(setup.name.as_bytes()),
            mailboxes: Mailboxes::new(),
            timers: Timers::new(),
            effects: Effects::new(setup),
            dead_letters: DeadLetters::new(),
            outcomes: Outcomes::new(setup.config.keep_request_keys),
            post: Post::new(&directory, &setup.mail, stream),
            newly_held: Vec::new(),
        };
        let lives = Lives::new(Arc::new(Surroundings {
            place: directory.place::<A>().unwrap_or_default(),
            directory,
            actor: setup.name.to_owned(),
            dropped: setup.config.drop_state.clone(),
            most_mail_bytes: setup.config.most_mail_bytes(),
            is_primary: false.into(),
        }));
        let states = Table::by_key(STATE_TABLE, key_group);
        let is_sequencer = TypeId::of::<A>() == TypeId::of::<SequencerActor>();
        let (deeds, sequencer) =
            (Deeds::default(), is_sequencer.then(|| Box::new(Sequencer::new())));
        Self {
            instances: Instances { states, handlers, lives, books, deeds, returns: 0, sequencer },
            part: setup.part,
            most_mailbox_bytes: (setup.config.mail_budget_bytes() / MAILBOX_SHARE).max(1) as u64,
            holds_timers: false,
            inspector: Inspector::default(),
        }
    }

    fn next_alarm(&self) -> Option<Timestamp> {
        self.instances.books.mailboxes.alarms.held().first().map(|alarm| alarm.0)
    }

    fn next_timer(&self) -> Option<Timestamp> {
        self.instances.books.timers.next().filter(|_| !self.holds_timers)
    }

    /// What is known of `request`, if it has been taken in.
    fn recall(&mut self, request: &Request, command: &Command) -> Result<Option<Served>> {
        let (outcomes, origin) = (&mut self.instances.books.outcomes, Origin::of(request));
        let served =
            |kept: &Kept| kept.response().map_or(Served::Later(origin.ticket()), Served::Done);
        outcomes.recall(request, origin).map(|kept| kept.map(served)).or_else(|error| {
            let is_of_service = matches!(command, Command::Ask(_))
                && outcomes.peek(origin).is_some_and(Kept::is_of_service);
            match is_of_service {
                true => Ok(outcomes.recall(request, origin.salted(command.salt()))?.map(served)),
                false => Err(error),
            }
        })
    }

    fn admit(&mut self, request: &Request, screening: Screening) -> Result<Option<Served>> {
        let (to, command) = unpack(request)?;
        if let known @ Some(_) = self.recall(request, command)? {
            return Ok(known);
        }
        match command {
            Command::Cancel => return self.instances.check(to, None).map(|()| None),
            Command::TakeDeadLetter { .. } => return Ok(None),
            Command::Ask(message) | Command::Tell(message) => {
                self.instances.check(to, Some(message))?
            }
            Command::Transact(order) if request.is_foreign => {
                self.instances.check(to, None)?;
                guarded(|| check_order(order, &self.instances.lives.surroundings))?;
            }
            Command::Transact(_) => {}
        }
        let is_full = self.instances.books.mailboxes.extent(to).bytes >= self.most_mailbox_bytes;
        Ok(screening
            .is_congested
            .then_some(Ticket::Relief)
            .or_else(|| is_full.then(|| room_in(to)))
            .map(Served::Later))
    }

    fn carry_out(&mut self, request: &Request, turn: &mut Turn<'_>) -> Result<Served> {
        if turn.clock.has_ended() {
            return Err(Error::stopped());
        }
        let ((to, command), instances) = (unpack(request)?, &mut self.instances);
        turn.counters.records_in += 1;
        let (origin, group) = (Origin::of(request), to.group());
        let letter = |message: &Message, caller| Letter {
            message: message.clone().traced(&request.trace),
            caller,
        };
        if matches!(command, Command::Ask(_) | Command::Transact(_)) {
            instances.books.outcomes.keep(request, group, (Kept::Waiting, false), turn.now);
        }
        let answer = match command {
            Command::Ask(message) => {
                let caller = Some(Box::new(Caller::Request(origin)));
                instances.deliver(to, letter(message, caller), Timestamp::MIN, turn);
                None
            }
            Command::Transact(order) => {
                let traced =
                    (!request.trace.is_none()).then(|| order.clone().traced(&request.trace));
                instances.transact((to, self.part), traced.as_ref().unwrap_or(order), origin, turn);
                None
            }
            Command::Tell(message) => {
                instances.deliver(to, letter(message, None), Timestamp::MIN, turn);
                Some(Encoded::unit())
            }
            Command::Cancel => Some(Encoded::of(&instances.cancel(to, turn))?),
            &Command::TakeDeadLetter { id, retries } => {
                let failed = instances.books.dead_letters.take(id);
                let answer = Encoded::of(&failed.is_some())?;
                if let Some(failed) = failed.filter(|_| retries) {
                    instances.retry(failed, turn);
                }
                Some(answer)
            }
        };
        let outcomes = &mut instances.books.outcomes;
        let response = match answer {
            Some(answer) => {
                outcomes.keep(request, group, (Kept::Answer(answer.clone()), true), turn.now);
                Some(Ok(answer.to_packet()))
            }
            None => outcomes.peek(origin).and_then(Kept::response),
        };
        Ok(response.map_or(Served::Later(origin.ticket()), Served::Done))
    }

    /// How many transactions wait here, and what they weigh.
    fn transactions(&self) -> (u64, u64) {
        self.instances.sequencer.as_ref().map_or((0, 0), |it| it.totals())
    }
}

fn unpack(request: &Request) -> Result<&(Address, Command)> {
    let Operation::Handle(packet, _) = &request.operation else {
        fail!(Request, "it takes messages, and nothing else")
    };
    packet.get()
}

impl<A: Actor> Logic for ActorLogic<A> {
    fn table(&mut self, index: usize) -> Option<&mut dyn AnyTable> {
        match index.checked_sub(1) {
            None => Some(&mut self.instances.states),
            Some(index @ ..Bookkeeping::TABLES) => self.instances.books.table(index),
            Some(index) => self
                .instances
                .sequencer
                .as_mut()?
                .tables()
                .into_iter()
                .nth(index - Bookkeeping::TABLES),
        }
    }

    fn expire(&mut self) {
        self.instances.books.outcomes.expire();
    }

    fn outlet(&mut self) -> &mut dyn Outlet {
        &mut self.instances.books.post
    }

    fn consume(&mut self, chunk: &Chunk, limit: usize, turn: &mut Turn<'_>) -> Result<Consumed> {
        turn.each(chunk, limit, |mail: &Mail, time, turn| self.instances.take(mail, time, turn))
    }

    fn drive(&mut self, io: &mut IoContext<'_>) -> Result<LogicStatus> {
        self.instances.lives.surroundings.is_primary.store(true, Relaxed);
        self.instances.books.outcomes.tick(io.now);
        let mut deadline = self.instances.books.outcomes.keep_time(io);
        if io.record.may_act() && !io.frozen && !io.ended {
            for (id, call) in self.instances.books.effects.drive(io) {
                let attempt = self.instances.attempt(&id, call);
                self.instances.books.effects.launch(id, attempt, io);
            }
            deadline = deadline.into_iter().chain(self.instances.books.effects.deadline()).min();
        }
        let due = self.next_alarm().into_iter().chain(self.next_timer()).map(|at| io.wall.when(at));
        Ok(LogicStatus {
            deadline: due.filter(|&at| at > io.now).chain(deadline).min(),
            ..LogicStatus::default()
        })
    }

    fn take_result(&mut self, result: CallResult) {
        self.instances.books.effects.take_result(result);
    }

    fn scheduled(&mut self) -> Option<&mut dyn Scheduled> {
        Some(self)
    }

    fn serving(&mut self) -> Option<&mut dyn Serving> {
        Some(self)
    }

    fn readable(&mut self) -> Option<&mut dyn Readable> {
        Some(self)
    }

    fn acting(&mut self) -> Option<&mut dyn Acting> {
        Some(self)
    }
}

impl<A: Actor> Scheduled for ActorLogic<A> {
    fn is_due(&self, _: &EventClock, now: Timestamp) -> bool {
        self.next_alarm().is_some_and(|at| at <= now)
            || self.next_timer().is_some_and(|at| at <= now)
    }

    fn fire(&mut self, turn: &mut Turn<'_>) {
        let books = &mut self.instances.books;
        if let Some(alarm) =
            books.mailboxes.alarms.held().first().filter(|it| it.0 <= turn.now).cloned()
        {
            books.mailboxes.alarms.remove(&alarm);
            self.instances.wake(&alarm.1, alarm.2, turn);
        } else if let Some(of) = books.timers.take_next() {
            match books.mailboxes.is_busy(&of) {
                true => books.mailboxes.push(&of, Queued::Timer),
                false => self.instances.fire(&of, turn),
            }
        }
    }

    /// A panic of the user's ends its handler, and never gets this far.
    fn skip_due(&mut self, _: &EventClock) -> String {
        String::new()
    }
}

impl<A: Actor> Serving for ActorLogic<A> {
    fn screen(&mut self, request: &Request, screening: Screening) -> Option<Served> {
        self.instances.books.outcomes.tick(screening.now);

        self.admit(request, screening).unwrap_or_else(|error| Some(Served::Done(Err(error))))
    }

    fn serve(&mut self, request: &Request, _: bool, turn: &mut Turn<'_>) -> Served {
        self.carry_out(request, turn).unwrap_or_else(|error| Served::Done(Err(error)))
    }
}

impl<A: Actor> Readable for ActorLogic<A> {
    fn read(&mut self, read: &Read) -> Result<Served> {
        let states = &mut self.instances.states;
        match read {
            Read::State(key) => {
                Ok(Served::with(Vec::from_iter(states.peek(own_key(key, self.part)?))))
            }
            Read::Watch { key, seen } => {
                let key = own_key(key, self.part)?;
                let state = Vec::from_iter(states.peek(key));
                let digest = codec::digest(&state);
                Ok(match Some(digest) == *seen {
                    true => Served::Later(change_of(&Address::of(key)?)),
                    false => Served::with((digest, state)),
                })
            }
            Read::Scan { range, group, limit } => {
                Ok(match scan(states, self.part, (range, *group, *limit))? {
                    Some((rows, _)) => Served::with((rows, self.part.groups().end)),
                    None => Served::Partly,
                })
            }
            Read::Address(key) => Ok(Served::with(Address::of(key.get::<A::Key>()?)?)),
            &Read::DeadLetters(group) => {
                let (actor, groups) =
                    (&self.instances.lives.surroundings.actor, group..self.part.groups().end);
                Ok(Served::with(self.instances.books.dead_letters.list(actor, groups)))
            }
            _ => fail!(Request, "an actor has no maps, lists or output to read"),
        }
    }
}

impl<A: Actor> Acting for ActorLogic<A> {
    fn mailbox_bytes(&self) -> usize {
        self.instances.books.mailboxes.totals().bytes as usize
    }

    fn waiting_bytes(&self) -> usize {
        (self.instances.books.mailboxes.totals().run_bytes + self.transactions().1) as usize
    }

    fn is_idle(&self) -> bool {
        let totals = self.instances.books.mailboxes.totals();
        totals.runs + totals.messages + totals.loans + self.transactions().0 == 0
    }

    fn hold_read(&mut self, read: &Read, awaited: &mut Option<u64>) -> Option<Ticket> {
        let of = match read {
            _ if self.instances.books.mailboxes.totals().loans == 0 => return None,
            Read::State(key) | Read::Watch { key, .. } => {
                Some(Address::of(key.get::<A::Key>().ok()?).ok()?)
            }
            _ => None,
        };
        self.instances.hold_read(of.as_ref(), awaited)
    }

    fn hold_timers(&mut self, holds: bool) {
        self.holds_timers = holds;
    }

    fn next_due(&self) -> Option<Timestamp> {
        let retry = self
            .instances
            .books
            .effects
            .deadline()
            .map(|at| Timestamp::of(at) + std::time::Duration::from_millis(1));
        [self.next_alarm(), self.next_timer(), retry].into_iter().flatten().min()
    }

    fn snapshot(&mut self, now: Timestamp) -> ActorSnapshot {
        let Some(sequencer) = &self.instances.sequencer else {
            return self.inspector.snapshot(&mut self.instances.books, now);
        };
        let ((waiting, waiting_bytes), longest_waiting) =
            (sequencer.totals(), sequencer.oldest(now - LONG, MOST_SHOWN));
        ActorSnapshot { waiting, waiting_bytes, longest_waiting, ..ActorSnapshot::default() }
    }
}

impl<A: Actor> Restore for ActorLogic<A> {
    fn adopt(&mut self, old: Vec<(Part, Box<dyn Logic>)>) -> Result<()> {
        for (_, old) in predecessors::<Self>(old) {
            self.instances.states.adopt(old.instances.states, self.part);
            self.instances.books.adopt(old.instances.books, self.part);
            if let Some((ours, theirs)) =
                self.instances.sequencer.as_mut().zip(old.instances.sequencer)
            {
                ours.adopt(*theirs, self.part);
            }
        }
        Ok(())
    }

    fn restart(&mut self, _: bool, _: Option<&Signature>) {
        if let Some(sequencer) = &mut self.instances.sequencer {
            sequencer.restart(&mut self.instances.books);
        }
        let Bookkeeping { mailboxes, post, effects, .. } = &mut self.instances.books;
        mailboxes.recount();
        // An actor that has been dropped from the job never answers, so nothing else would wake its callers.
        let is_lost =
            |wait: &(u32, Wait)| matches!(&wait.1, Wait::Call(to, _) if !post.reaches(to));
        mailboxes.runs.each_row(|of, run| {
            if run.waits.iter().any(is_lost) {
                effects.misfits.push(of.clone());
            }
        });
    }

    fn has_only_keys_of(&self, part: Part) -> bool {
        let mut has_others = false;
        self.instances.states.each_row(|key, _| has_others |= !part.owns_key(key));
        !has_others
    }
}
