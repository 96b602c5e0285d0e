//! The instances that are busy: the run that each has under way or its loan, and the messages that wait behind that.

use serde::{Deserialize, Serialize};

use super::mail::{Address, Borrow, Letter, Serial, StepId};
use super::run::{Moment, Run};
use crate::base::codec::{self, Encoded};
use crate::base::data::Part;
use crate::base::time::Timestamp;
use crate::dataflow::logic::Turn;
use crate::dataflow::state::{AnyTable, ByKey, Queue, Table};

/// In an alarm, in place of the number of a sleep: the instance should see whether it can go on.
pub(super) const GO_ON: u32 = u32::MAX;
/// The same: it should look for a cycle of calls.
pub(super) const PROBE: u32 = u32::MAX - 1;

/// The same, in the sequencer: a transaction has waited long enough.
pub(super) const DEADLINE: u32 = u32::MAX - 2;

pub(crate) const LOANS_TABLE: &str = "#loans";

pub(super) type Alarm = (Timestamp, Address, u32);
type Place = (Address, u64);

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Queued {
    Letter(Letter),
    /// The place of the instance's first timer, if that is still due when its turn comes.
    Timer,
    Borrow(Borrow),
    /// One that a transaction emitted after the end of input.
    Record(Encoded),
}

impl Queued {
    /// The step that waits for it, if one does.
    pub(super) fn call(&self) -> Option<StepId> {
        match self {
            Self::Letter(letter) => letter.call(),
            Self::Borrow(borrow) => borrow.call,
            Self::Timer | Self::Record(_) => None,
        }
    }

    fn bytes(&self) -> u64 {
        (size_of::<(Place, Self)>() + codec::heap_bytes(self)) as u64
    }
}

/// The places that a mailbox has in use, and what they weigh.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Extent {
    first: u64,
    end: u64,
    /// Unless this is 0, the borrowers from the place before it on have not heard that a handler waits.
    unwarned: u64,
    pub(super) bytes: u64,
}

impl Extent {
    pub(super) fn len(&self) -> u64 {
        self.end - self.first
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Totals {
    pub(super) runs: u64,
    pub(super) run_bytes: u64,
    pub(super) messages: u64,
    pub(super) bytes: u64,
    /// One for each transaction and each instance that it has.
    pub(super) loans: u64,
}

impl Totals {
    fn add_run(&mut self, run: &Run) {
        self.runs += 1;
        self.run_bytes += run.bytes();
    }
}

pub(super) struct Mailboxes {
    pub(super) runs: Table<Address, Run, ByKey>,
    pub(super) moments: Table<Place, Moment, ByKey>,
    extents: Table<Address, Extent, ByKey>,
    queued: Table<Place, Queued, ByKey>,
    /// Where each call lies in its mailbox.
    calls: Table<(Address, StepId), u64, ByKey>,
    pub(super) alarms: Table<Alarm, (), Queue<Alarm>>,
    /// How many transactions have each instance that is lent.
    loans: Table<Address, u64, ByKey>,
    totals: Table<(), Totals>,
}

impl Mailboxes {
    #[inline]
    pub(super) fn new() -> Self {
        Self {
            runs: Table::by_key("#handlers", Address::group),
            moments: Table::by_key("#moments", |place| place.0.group()),
            extents: Table::by_key("#mailboxes", Address::group),
            queued: Table::by_key("#mail", |place| place.0.group()),
            calls: Table::by_key("#calls", |place| place.0.group()),
            alarms: Table::by_key("#alarms", |alarm| alarm.1.group()),
            loans: Table::by_key(LOANS_TABLE, Address::group),
            totals: Table::new("#mail-totals"),
        }
    }

    #[inline]
    pub(super) fn tables(&mut self) -> [&mut dyn AnyTable; 8] {
        let Self { runs, moments, extents, queued, calls, alarms, loans, totals } = self;
        [runs, moments, extents, queued, calls, alarms, loans, totals]
    }

    pub(super) fn totals(&self) -> Totals {
        self.totals.get(&()).copied().unwrap_or_default()
    }

    fn count(&mut self, change: impl FnOnce(&mut Totals)) {
        let mut totals = self.totals();
        change(&mut totals);
        self.totals.insert(&(), totals);
    }

    /// Whether a new message for the instance has to wait.
    #[inline]
    pub(super) fn is_busy(&mut self, of: &Address) -> bool {
        self.has_work(of) || self.is_lent(of)
    }

    #[inline]
    pub(super) fn is_lent(&mut self, of: &Address) -> bool {
        !self.loans.is_empty() && self.loans.load(of).is_some()
    }

    pub(super) fn add_loan(&mut self, of: &Address) {
        let before = self.loans.load(of).copied().unwrap_or_default();
        self.loans.insert(of, before + 1);
        self.count(|totals| totals.loans += 1);
    }

    /// Returns how many transactions still have the instance, if it was lent.
    pub(super) fn end_loan(&mut self, of: &Address) -> Option<u64> {
        let left = self.loans.remove(of)? - 1;
        if left > 0 {
            self.loans.insert(of, left);
        }
        self.count(|totals| totals.loans -= 1);
        Some(left)
    }

    /// Whether the instance has a run, or anything in its mailbox.
    #[inline]
    pub(super) fn has_work(&mut self, of: &Address) -> bool {
        (!self.runs.is_empty() && self.runs.load(of).is_some()) || self.extent(of).len() > 0
    }

    #[inline]
    pub(super) fn extent(&mut self, of: &Address) -> Extent {
        if self.extents.is_empty() {
            Extent::default()
        } else {
            self.extents.load(of).copied().unwrap_or_default()
        }
    }

    pub(super) fn take_run(&mut self, of: &Address) -> Option<Run> {
        self.runs.remove(of).inspect(|run| {
            self.count(|totals| {
                totals.runs -= 1;
                totals.run_bytes = totals.run_bytes.saturating_sub(run.bytes());
            })
        })
    }

    pub(super) fn put_run(&mut self, of: &Address, run: Run) {
        self.count(|totals| totals.add_run(&run));
        self.runs.insert(of, run);
    }

    /// Stores the next moment of `run`.
    pub(super) fn log(&mut self, of: &Address, run: &mut Run, moment: Moment) {
        self.store(of, run.logged, run, moment);
        run.logged += 1;
    }

    pub(super) fn store(&mut self, of: &Address, number: u32, run: &mut Run, moment: Moment) {
        run.moment_bytes += (size_of::<(Place, Moment)>() + codec::heap_bytes(&moment)) as u64;
        self.moments.insert(&(of.clone(), number.into()), moment);
    }

    pub(super) fn set_alarm(&mut self, alarm: &Alarm, turn: &mut Turn<'_>) {
        turn.flow.pause |= alarm.0 <= turn.now;
        if self.alarms.load(alarm).is_none() {
            self.alarms.insert(alarm, ());
        }
    }

    pub(super) fn push(&mut self, to: &Address, queued: Queued) {
        let extent = self.extent(to);
        self.put((to, extent.end), Extent { end: extent.end + 1, ..extent }, queued);
    }

    /// Puts back what was last popped, or adds to an empty mailbox.
    pub(super) fn push_front(&mut self, to: &Address, queued: Queued) {
        let extent = self.extent(to);
        match extent.first.checked_sub(1) {
            Some(first) => self.put((to, first), Extent { first, ..extent }, queued),
            None => self.push(to, queued),
        }
    }

    fn put(&mut self, (to, place): (&Address, u64), mut extent: Extent, queued: Queued) {
        let bytes = queued.bytes();
        if let Some(call) = queued.call() {
            self.calls.insert(&(to.clone(), call), place);
        }
        if matches!(queued, Queued::Borrow(_)) && !(1..=place).contains(&extent.unwarned) {
            extent.unwarned = place + 1;
        }
        self.queued.insert(&(to.clone(), place), queued);
        extent.bytes += bytes;
        self.extents.insert(to, extent);
        self.count(|totals| {
            (totals.messages, totals.bytes) = (totals.messages + 1, totals.bytes + bytes)
        });
    }

    /// The transactions in the mailbox that this has not given before.
    #[inline]
    pub(super) fn take_unwarned(&mut self, of: &Address) -> Vec<Serial> {
        let extent = self.extent(of);
        let Some(from) = extent.unwarned.checked_sub(1) else { return Vec::new() };
        self.extents.insert(of, Extent { unwarned: 0, ..extent });
        let places = from.max(extent.first)..extent.end;
        places.filter_map(|place| Some(self.borrow_at(of, place)?.serial)).collect()
    }

    fn borrow_at(&mut self, of: &Address, place: u64) -> Option<Borrow> {
        if let Queued::Borrow(borrow) = self.queued.load(&(of.clone(), place))? {
            Some(*borrow)
        } else {
            None
        }
    }

    pub(super) fn next_borrow(&mut self, of: &Address) -> Option<Borrow> {
        let first = self.extent(of).first;
        self.borrow_at(of, first)
    }

    pub(super) fn pop(&mut self, of: &Address) -> Option<Queued> {
        let mut extent = self.extents.remove(of)?;
        let queued = self.queued.remove(&(of.clone(), extent.first))?;
        if let Some(call) = queued.call() {
            self.calls.remove(&(of.clone(), call));
        }
        extent.first += 1;
        // The last takes all that is left, which is more than its own weight if a call was withdrawn.
        let bytes = if extent.len() > 0 { queued.bytes().min(extent.bytes) } else { extent.bytes };
        extent.bytes -= bytes;
        if extent.len() > 0 {
            self.extents.insert(of, extent);
        }
        self.count(|totals| {
            (totals.messages, totals.bytes) = (totals.messages - 1, totals.bytes - bytes)
        });
        Some(queued)
    }

    pub(super) fn has_call(&mut self, to: &Address, call: StepId) -> bool {
        self.calls.load(&(to.clone(), call)).is_some()
    }

    /// Takes a call out of the mailbox. Its place becomes one for a timer, which does no harm.
    pub(super) fn withdraw(&mut self, to: &Address, call: StepId) -> Option<Queued> {
        let place = (to.clone(), self.calls.remove(&(to.clone(), call))?);
        self.queued.load(&place)?;
        self.queued.insert(&place, Queued::Timer)
    }

    pub(super) fn adopt(&mut self, old: Self, part: Part) {
        self.runs.adopt(old.runs, part);
        self.moments.adopt(old.moments, part);
        self.extents.adopt(old.extents, part);
        self.queued.adopt(old.queued, part);
        self.calls.adopt(old.calls, part);
        self.alarms.adopt(old.alarms, part);
        self.loans.adopt(old.loans, part);
    }

    /// Works the totals out anew, as the task may have other instances now.
    pub(super) fn recount(&mut self) {
        let mut totals = Totals::default();
        self.runs.each_row(|_, run| totals.add_run(run));
        self.loans.each_row(|_, count| totals.loans += count);
        self.extents.each_row(|_, extent| {
            (totals.messages, totals.bytes) =
                (totals.messages + extent.len(), totals.bytes + extent.bytes);
        });
        self.totals.insert(&(), totals);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_names_are_pinned() {
        codec::assert_pinned::<(Queued, Extent, Totals, Alarm)>("mailbox-1");
    }
}
