//! An owner's part in transactions: running those that need only its own instances, and lending instances to the
//! sequencer for the others.
//!
//! The owner keeps the state of an instance that it has lent, and is sent each new one. Meanwhile the instance
//! takes no message. A request to borrow waits in the mailbox like one, so a message ends a loan that
//! transactions would otherwise share for ever.

use standfast_replication::{Bug, Probe, invariant};

use super::Actor;
use super::bookkeeping::{change_of, return_of, room_in};
use super::instances::{Instances, guarded};
use super::mail::{
    Address, Borrow, Caller, Content, Instance, Letter, Message, Order, Row, Sequenced, encode,
};
use super::mailboxes::Queued;
use super::transaction::{Verdict, check_share, execute, share_of};
use crate::base::data::Part;
use crate::base::error::{Result, contain};
use crate::base::time::Timestamp;
use crate::dataflow::logic::{Ticket, Turn};
use crate::dataflow::operator::Origin;

impl<A: Actor> Instances<A> {
    fn row(&mut self, of: &Address) -> Result<Row> {
        let version = self.lives.surroundings.own().version;
        guarded(|| {
            let state = self.states.load(&of.key()?).map(|state| encode("its state", state));
            Ok(Row { version, state: state.transpose()? })
        })
    }

    fn exists(&mut self, of: &Address) -> bool {
        guarded(|| of.key()).is_ok_and(|key| self.states.load(&key).is_some())
    }

    fn read_row(&self, of: &Address, row: &Row) -> Result<(A::Key, Option<A>)> {
        let surroundings = &self.lives.surroundings;
        guarded(|| Ok((of.key()?, surroundings.own().read(row, &surroundings.dropped)?)))
    }

    fn store(&mut self, of: &Address, (key, state): (A::Key, Option<A>), turn: &mut Turn<'_>) {
        let old = match state {
            Some(state) => self.states.insert(&key, state),
            None => {
                self.books.timers.set(of, Vec::new(), turn);
                self.states.remove(&key)
            }
        };
        let _ = contain(|| drop(old));
        turn.parked.wake(|| change_of(of));
    }

    /// Carries out a transaction of the application's, whose request key belongs to the instance `home`.
    pub(super) fn transact(
        &mut self,
        (home, part): (&Address, Part),
        order: &Order,
        origin: Origin,
        turn: &mut Turn<'_>,
    ) {
        let dice = (turn.now, turn.random.u64(..));
        let rows = self.free_rows(order, part);
        let outcome = match rows.map(|rows| execute(order, &rows, &self.lives.surroundings, dice)) {
            Some(Verdict::Dropped(outcome)) => outcome,
            Some(Verdict::Committed(answer, changes, mail)) => {
                let committed = self.commit_here(order, changes, turn).map_err(Box::new);
                for (place, mail) in mail.into_iter().filter(|_| committed.is_ok()) {
                    let is_own = place == self.lives.surroundings.place
                        && part.groups().contains(&mail.to.group());
                    match &mail.content {
                        Content::Emit(record) if is_own => {
                            self.books.emit_encoded(&mail.to, record, turn)
                        }
                        _ => self.books.post.send_at(place, mail, turn.flow),
                    }
                }
                committed.map(|()| answer)
            }
            unfinished => {
                let order = match unfinished {
                    Some(Verdict::Revised(revised)) => revised,
                    _ => order.clone(),
                };
                let caller = Caller::Home(self.books.instance(home), origin);
                return self.books.post.sequence(Sequenced::Order(order, Some(caller)), turn.flow);
            }
        };
        self.books.end_transaction(order, Some(Caller::Request(origin)), outcome, turn);
    }

    /// The rows of a transaction's instances, if all are in this task, and can be had at once.
    fn free_rows(&mut self, order: &Order, part: Part) -> Option<Vec<Row>> {
        let is_here = |(of, _): &(Instance, bool)| {
            of.actor == self.books.actor && part.groups().contains(&of.address.group())
        };
        order.instances.iter().all(is_here).then_some(())?;
        let row = |(Instance { address, .. }, starts): &(Instance, bool)| {
            (!self.books.mailboxes.is_busy(address)).then_some(())?;
            self.row(address).ok().filter(|row| row.state.is_some() || !starts)
        };
        order.instances.iter().map(row).collect()
    }

    fn commit_here(
        &mut self,
        order: &Order,
        changes: Vec<Option<Row>>,
        turn: &mut Turn<'_>,
    ) -> Result<()> {
        let changed = order.instances.iter().zip(changes).filter_map(|((of, _), row)| {
            Some(self.read_row(&of.address, &row?).map(|row| (&of.address, row)))
        });
        for (of, row) in changed.collect::<Result<Vec<_>>>()? {
            self.store(of, row, turn);
        }
        Ok(())
    }

    /// Lends the instance now, or when its turn comes.
    pub(super) fn borrow(&mut self, of: &Address, borrow: Borrow, turn: &mut Turn<'_>) {
        match self.books.mailboxes.has_work(of)
            || turn.clock.has_ended()
            || self.must_wait(of, borrow)
        {
            true => self.books.enqueue(of, Queued::Borrow(borrow), turn),
            false => self.lend(of, borrow, turn),
        }
    }

    /// An instance cannot start while it is lent.
    fn must_wait(&mut self, of: &Address, borrow: Borrow) -> bool {
        borrow.starts && self.books.mailboxes.is_lent(of) && !self.exists(of)
    }

    /// Grants the request at the front of the mailbox of an instance that has no run. Returns whether there is one.
    pub(super) fn lend_next(&mut self, of: &Address, turn: &mut Turn<'_>) -> bool {
        let Some(borrow) = self.books.mailboxes.next_borrow(of) else { return false };
        if !self.must_wait(of, borrow) {
            self.books.mailboxes.pop(of);
            turn.parked.wake(|| room_in(of));
            self.lend(of, borrow, turn);
            if self.books.mailboxes.extent(of).len() > 0 {
                self.books.wake(of, turn);
            }
        }
        true
    }

    fn lend(&mut self, of: &Address, borrow: Borrow, turn: &mut Turn<'_>) {
        let Borrow { serial, place, starts, among, .. } = borrow;
        let share = share_of(among as usize, &self.lives.surroundings);
        if starts && !self.exists(of) {
            self.books.mailboxes.push_front(of, Queued::Borrow(Borrow { starts: false, ..borrow }));
            let caller = Some(Box::new(Caller::Borrower(serial)));
            return self.start(
                of,
                Letter { message: Message::start(), caller },
                Timestamp::MIN,
                turn,
            );
        }
        let row = match self.books.mailboxes.is_lent(of) {
            true => Ok(None),
            false => self.row(of).and_then(|row| check_share(&row, share).map(|()| Some(row))),
        };
        let here = self.books.instance(of);
        let reply = match row {
            Ok(row) => {
                if row.is_none() {
                    Probe::LoanShared.hit();
                }
                self.books.mailboxes.add_loan(of);
                Sequenced::Granted { serial, place, of: here, row }
            }
            Err(error) => Sequenced::Refused(serial, Box::new(error.within(here))),
        };
        self.books.post.sequence(reply, turn.flow);
    }

    /// One transaction is done with the instance, and may have `changed` it.
    pub(super) fn take_back(&mut self, of: &Address, changed: Option<&Row>, turn: &mut Turn<'_>) {
        match changed.map(|row| self.read_row(of, row)).transpose() {
            Ok(row) => row.into_iter().for_each(|row| self.store(of, row, turn)),
            // The transaction has committed, so the job cannot go on without this.
            Err(error) => {
                let error = error.within(format_args!(
                    "a transaction has given {of} a state that cannot be read"
                ));
                turn.flow.fault.get_or_insert(Box::new(error));
                turn.flow.pause = true;
            }
        }
        let Some(left) = self.books.mailboxes.end_loan(of) else {
            return invariant!(
                Bug::RowReturnedTwice.is_planted(),
                "{of} came back, but was not lent"
            );
        };
        self.returns += 1;
        turn.parked.wake(|| return_of(of));
        turn.parked.wake(|| Ticket::AnyReturn);
        if left == 0 {
            self.books.post.sequence(Sequenced::Ended(self.books.instance(of)), turn.flow);
            if self.books.mailboxes.extent(of).len() > 0 {
                self.books.wake(of, turn);
            }
        }
    }

    /// What a read of the instance, or of all, has to wait for. It notes in `until` how many returns it needs.
    ///
    /// Rows come back in the order in which their transactions ran. So once as many have come back as were out when
    /// the read came, it sees every transaction that had run by then. It need not wait for the loan to end.
    pub(super) fn hold_read(
        &mut self,
        of: Option<&Address>,
        until: &mut Option<u64>,
    ) -> Option<Ticket> {
        let until = *until.get_or_insert(self.returns + self.books.mailboxes.totals().loans);
        if self.returns >= until || Bug::ReadOfLentRow.is_planted() {
            return None;
        }
        let ticket = match of {
            Some(of) => self.books.mailboxes.is_lent(of).then(|| return_of(of)),
            None => Some(Ticket::AnyReturn),
        };
        ticket.inspect(|_| Probe::ReadAwaitedReturn.hit())
    }
}
