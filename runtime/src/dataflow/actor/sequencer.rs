//! The one task that runs all transactions whose instances are not free in a single task.
//!
//! It asks each owner to lend its instance, and runs the transaction when all have. Owners grant these
//! requests in the order in which they were made, so no two transactions can wait for each other. Any number
//! can share a loan, so a row that many want stays here, and none of them waits for another's round trip.
//!
//! An instance whose handler waits may take any time, and may wait for one that is lent. So a transaction that
//! meets one *steps aside*: it gives back what it has, and asks again when that instance's turn has come.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use standfast_replication::{Bug, Probe, invariant};

use super::Actor;
use super::bookkeeping::Bookkeeping;
use super::mail::{
    Address, Borrow, Caller, Content, Instance, Order, Outcome, Row, Sequenced, Serial,
};
use super::mailboxes::DEADLINE;
use super::script::Surroundings;
use super::transaction::{Verdict, execute};
use crate::base::codec;
use crate::base::data::Part;
use crate::base::error::{Error, ErrorKind};
use crate::base::time::Timestamp;
use crate::dataflow::logic::{Turn, WaitingHandler};
use crate::dataflow::state::{AnyTable, ByKey, Table};

/// How long a transaction that has stepped aside holds on to its instances the next time. That doubles with each try.
const PATIENCE: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(10));

/// The sequencer is an actor without instances, so that it has the same channels, state and failover.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct SequencerActor;

impl Actor for SequencerActor {
    type Key = Serial;
}

/// A transaction that has not run, as it was ordered.
#[derive(Clone, Serialize, Deserialize)]
struct Pending {
    order: Order,
    caller: Option<Caller>,
    since: Timestamp,
}

impl Pending {
    fn bytes(&self) -> u64 {
        (2 * size_of::<Self>() + codec::heap_bytes(self)) as u64
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Claim {
    Asked,
    Granted,
    GivenBack,
}

/// How far it has come.
#[derive(Clone, Serialize, Deserialize)]
struct Progress {
    /// One for each instance.
    claims: Vec<Claim>,
    /// How many of them are [`Claim::Asked`].
    awaited: u32,
    tries: u32,
    is_aside: bool,
    /// When it steps aside. It has one from its second try on, as it then holds an instance out of order.
    deadline: Option<Timestamp>,
    failure: Option<Box<Error>>,
}

pub(super) struct Sequencer {
    pending: Table<Serial, Pending, ByKey>,
    progress: Table<Serial, Progress, ByKey>,
    /// The latest row of each instance that is lent.
    rows: Table<Instance, Row, ByKey>,
    /// How many transactions are pending, and what those and the rows weigh.
    totals: Table<(), (u64, u64)>,
}

/// The sequencer, with all that it needs for one turn.
pub(super) struct Sequencing<'a, 'b> {
    pub(super) own: &'a mut Sequencer,
    pub(super) books: &'a mut Bookkeeping,
    pub(super) surroundings: &'a Arc<Surroundings>,
    pub(super) turn: &'a mut Turn<'b>,
}

fn row_bytes(row: &Row) -> u64 {
    (2 * size_of::<(Instance, Row)>() + row.state.as_ref().map_or(0, |it| it.len())) as u64
}

impl Sequencer {
    pub(super) fn new() -> Self {
        Self {
            pending: Table::by_key("#transactions", |_| 0),
            progress: Table::by_key("#claims", |_| 0),
            rows: Table::by_key("#borrowed", |_| 0),
            totals: Table::new("#transaction-totals"),
        }
    }

    pub(super) fn tables(&mut self) -> [&mut dyn AnyTable; 4] {
        [&mut self.pending, &mut self.progress, &mut self.rows, &mut self.totals]
    }

    /// How many transactions wait, and what it holds for them.
    pub(super) fn totals(&self) -> (u64, u64) {
        self.totals.get(&()).copied().unwrap_or_default()
    }

    fn count(&mut self, transactions: i64, (more, fewer): (u64, u64)) {
        let (count, bytes) = self.totals();
        let count = count.saturating_add_signed(transactions);
        self.totals.insert(&(), (count, (bytes + more).saturating_sub(fewer)));
    }

    fn set_row(&mut self, of: &Instance, row: Option<Row>) {
        let old = self.rows.load(of).map_or(0, row_bytes);
        self.count(0, (row.as_ref().map_or(0, row_bytes), old));
        match row {
            Some(row) => self.rows.insert(of, row),
            None => self.rows.remove(of),
        };
    }

    pub(super) fn adopt(&mut self, old: Self, part: Part) {
        self.pending.adopt(old.pending, part);
        self.progress.adopt(old.progress, part);
        self.rows.adopt(old.rows, part);
    }

    /// Works the totals out anew, and lets go of the actors that have been dropped from the job.
    pub(super) fn restart(&mut self, books: &mut Bookkeeping) {
        let (mut count, mut bytes, mut lost) = (0, 0, Vec::new());
        self.pending.each_row(|&serial, pending| {
            (count, bytes) = (count + 1, bytes + pending.bytes());
            if pending.order.instances.iter().any(|it| !books.post.reaches(&it.0)) {
                let alarm = (Timestamp::default(), Address::of_number(serial), DEADLINE);
                books.mailboxes.alarms.put(&alarm, ());
            }
        });
        self.rows.each_row(|of, row| match books.post.reaches(of) {
            true => bytes += row_bytes(row),
            false => lost.push(of.clone()),
        });
        for of in lost {
            self.rows.remove(&of);
        }
        self.totals.insert(&(), (count, bytes));
    }

    /// Some of the transactions that were ordered before `since`, the oldest first.
    pub(super) fn oldest(&self, since: Timestamp, most: usize) -> Vec<WaitingHandler> {
        let mut first_slot = 0;
        let some = self.pending.some_rows(&mut first_slot, 4096);
        let mut old = Vec::from_iter(some.filter(|(_, pending)| pending.since <= since));
        old.sort_by_key(|(serial, pending)| (pending.since, **serial));
        let describe = |(serial, Pending { order, since, .. }): (&Serial, &Pending)| {
            let claims = self.progress.peek(serial)?.claims;
            let asked = order.instances.iter().zip(claims).filter(|it| it.1 == Claim::Asked);
            Some(WaitingHandler {
                key: format!("{serial:x}"),
                message: order.message.name.to_string(),
                since: *since,
                waits_for: asked
                    .take(most)
                    .map(|(it, _)| format!("the instance {}", it.0))
                    .collect(),
                held: None,
                mailbox_messages: 0,
            })
        };
        old.into_iter().take(most).filter_map(describe).collect()
    }
}

impl Sequencing<'_, '_> {
    pub(super) fn take(mut self, mail: &Sequenced) {
        match mail {
            Sequenced::Order(order, caller) => self.begin(order.clone(), caller.clone()),
            Sequenced::Granted { serial, place, of, row } if self.books.post.reaches(of) => {
                if row.is_some() {
                    self.own.set_row(of, row.clone());
                }
                self.grant(*serial, *place as usize, of);
            }
            Sequenced::Granted { .. } => {}
            Sequenced::Busy(serial) => {
                if let Some(mut progress) = self.own.progress.remove(serial) {
                    progress.deadline.get_or_insert(self.turn.now);
                    self.go_on(*serial, progress);
                }
            }
            Sequenced::Refused(serial, error) => {
                if let Some(mut progress) = self.own.progress.remove(serial) {
                    progress.failure.get_or_insert_with(|| error.clone());
                    self.go_on(*serial, progress);
                }
            }
            Sequenced::Ended(of) => {
                if Bug::RowReturnedTwice.is_planted() {
                    let row = self.own.rows.load(of).cloned();
                    self.give_back(of, row);
                }
                self.own.set_row(of, None);
            }
        }
    }

    /// Acts on the alarm of a transaction.
    pub(super) fn wake(mut self, of: &Address) {
        let Ok(serial) = of.key() else { return };
        let Some(mut progress) = self.own.progress.remove(&serial) else { return };
        let instances = self.own.pending.load(&serial).map(|it| &it.order.instances);
        if let Some(lost) =
            instances.into_iter().flatten().find(|it| !self.books.post.reaches(&it.0))
        {
            let message = format!("the job no longer has the actor `{}`", lost.0.actor);
            progress.failure.get_or_insert(Box::new(Error::new(ErrorKind::Incompatible, message)));
        }
        self.go_on(serial, progress);
    }

    fn set_alarm(&mut self, serial: Serial, at: Timestamp) {
        self.books.mailboxes.set_alarm(&(at, Address::of_number(serial), DEADLINE), self.turn);
    }

    fn begin(&mut self, order: Order, caller: Option<Caller>) {
        let (serial, count) = (self.turn.random.u64(..), order.instances.len());
        if count == 0 || order.instances.iter().any(|it| !self.books.post.reaches(&it.0)) {
            self.set_alarm(serial, self.turn.now);
        }
        let pending = Pending { order, caller, since: self.turn.now };
        self.own.count(1, (pending.bytes(), 0));
        self.own.pending.insert(&serial, pending);
        let (claims, deadline, failure) = (vec![Claim::GivenBack; count], None, None);
        let mut progress =
            Progress { claims, awaited: 0, tries: 0, is_aside: false, deadline, failure };
        self.ask(serial, &mut progress);
        self.own.progress.insert(&serial, progress);
    }

    /// Asks for each instance that the transaction does not have.
    fn ask(&mut self, serial: Serial, progress: &mut Progress) {
        let Some(Pending { order, caller, .. }) = self.own.pending.load(&serial) else { return };
        let call = if let Some(Caller::Handler(_, step)) = caller { Some(*step) } else { None };
        let among = order.instances.len() as u32;
        for (place, (claim, (of, starts))) in
            (0..).zip(progress.claims.iter_mut().zip(&order.instances))
        {
            if *claim == Claim::GivenBack {
                (*claim, progress.awaited) = (Claim::Asked, progress.awaited + 1);
                let borrow = Borrow { serial, place, starts: *starts, call, among };
                self.books.post.send(of, Content::Borrow(borrow), self.turn.flow);
            }
        }
    }

    fn ask_again(&mut self, serial: Serial, progress: &mut Progress) {
        let patience = PATIENCE.1.min(PATIENCE.0 * (1 << progress.tries.min(16)));
        (progress.tries, progress.is_aside) = (progress.tries + 1, false);
        progress.deadline = Some(self.turn.now + patience);
        self.set_alarm(serial, self.turn.now + patience);
        self.ask(serial, progress);
    }

    fn give_back(&mut self, of: &Instance, changed: Option<Row>) {
        self.books.post.send(of, Content::Return(changed), self.turn.flow);
    }

    fn give_back_all(&mut self, serial: Serial, progress: &mut Progress) {
        let Some(pending) = self.own.pending.load(&serial) else { return };
        for (claim, (of, _)) in progress.claims.iter_mut().zip(&pending.order.instances) {
            if *claim == Claim::Granted {
                *claim = Claim::GivenBack;
                self.books.post.send(of, Content::Return(None), self.turn.flow);
            }
        }
    }

    fn grant(&mut self, serial: Serial, place: usize, of: &Instance) {
        let Some(mut progress) = self.own.progress.remove(&serial) else {
            return self.give_back(of, None);
        };
        invariant!(progress.claims[place] == Claim::Asked, "{of} was lent unasked");
        (progress.claims[place], progress.awaited) = (Claim::Granted, progress.awaited - 1);
        match (progress.is_aside, progress.awaited) {
            (true, 0) => self.ask_again(serial, &mut progress),
            (true, _) => {
                progress.claims[place] = Claim::GivenBack;
                self.give_back(of, None);
            }
            (false, _) => {}
        }
        self.go_on(serial, progress);
    }

    /// Does what is next for a transaction, and stores its progress if it still has to wait.
    fn go_on(&mut self, serial: Serial, mut progress: Progress) {
        let is_over = progress.failure.is_some() || progress.awaited == 0;
        if is_over && self.turn.clock.has_ended() {
            // No dead letter may follow the end of input, so it waits for a later run of the job.
            self.set_alarm(serial, self.turn.now);
        } else if let Some(error) = progress.failure.take() {
            return self.end(serial, progress, Verdict::Dropped(Err(error)));
        } else if is_over {
            match self.run(serial) {
                Some(verdict) => return self.end(serial, progress, verdict),
                None => {
                    self.give_back_all(serial, &mut progress);
                    self.ask_again(serial, &mut progress);
                }
            }
        } else if !progress.is_aside && progress.deadline.is_some_and(|at| at <= self.turn.now) {
            Probe::SteppedAside.hit();
            progress.is_aside = true;
            self.give_back_all(serial, &mut progress);
        }
        self.own.progress.insert(&serial, progress);
    }

    /// It does not run if another transaction has deleted an instance that its owner must now start again.
    fn run(&mut self, serial: Serial) -> Option<Verdict> {
        let Sequencer { pending, rows, .. } = self.own;
        let order = &pending.load(&serial)?.order;
        let row = |(of, starts): &(Instance, bool)| {
            rows.load(of).filter(|row| row.state.is_some() || !starts).cloned()
        };
        let rows = order.instances.iter().map(row).collect::<Option<Vec<_>>>()?;
        Some(execute(order, &rows, self.surroundings, (self.turn.now, self.turn.random.u64(..))))
    }

    fn end(&mut self, serial: Serial, mut progress: Progress, verdict: Verdict) {
        if !matches!(verdict, Verdict::Committed(..)) {
            self.give_back_all(serial, &mut progress);
        }
        let Some(pending) = self.own.pending.remove(&serial) else { return };
        self.own.count(-1, (0, pending.bytes()));
        let Pending { order, caller, .. } = pending;
        let outcome: Outcome = match verdict {
            Verdict::Revised(order) => {
                if let Some(Caller::Handler(at, step)) = &caller {
                    let revised = Content::Revised(*step, Box::new(order.clone()));
                    self.books.post.send(at, revised, self.turn.flow);
                }
                return self.begin(order, caller);
            }
            Verdict::Dropped(outcome) => outcome,
            Verdict::Committed(answer, mut changes, mail) => {
                Probe::Sequenced.hit();
                if Bug::HalfCommit.is_planted() && progress.tries > 0 {
                    changes[0] = None;
                }
                // A record must be in its stream before the instance can emit the next.
                for (place, mail) in mail {
                    self.books.post.send_at(place, mail, self.turn.flow);
                }
                for ((of, _), changed) in order.instances.iter().zip(changes) {
                    if changed.is_some() {
                        self.own.set_row(of, changed.clone());
                    }
                    self.give_back(of, changed);
                }
                Ok(answer)
            }
        };
        self.books.end_transaction(&order, caller, outcome, self.turn);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<(super::Pending, super::Progress)>("transaction-1");
    }
}
