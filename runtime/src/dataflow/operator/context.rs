//! All that an operator may touch while it handles one record or timer.

use std::fmt;

use super::timers::{Owner, Timers};
use super::{Operator, Timer};
use crate::base::data::{Data, Key, Part, key_group};
use crate::base::time::Timestamp;
use crate::dataflow::flow::Next;
use crate::dataflow::logic::{EventClock, Turn};
use crate::dataflow::state::{
    self, AnyTable, BroadcastState, ByKey, Collection, ListState, ListView, MapState, MapView,
    SetView, SharedTable, Slot, State, Table,
};

/// All the state of one task of an operator.
pub(super) struct Tables<O: Operator> {
    pub(super) part: Part,
    pub(super) keyed: bool,
    pub(super) default: O::State,
    pub(super) values: Table<O::Key, O::State, ByKey>,
    pub(super) timers: Timers<O::Key>,
    /// When each key expires. Its timer is moved there only when it fires.
    pub(super) expiries: Table<O::Key, Timestamp, ByKey>,
    pub(super) shared: Option<Box<dyn AnyTable>>,
    /// Whether that is made when it is first used.
    pub(super) makes_shared: bool,
    pub(super) collections: Vec<Box<dyn Collection<O::Key>>>,
}

impl<O: Operator> Tables<O> {
    /// Shows the keys that have state or items, some of them several times.
    pub(super) fn each_key(&self, mut visit: impl FnMut(&O::Key)) {
        self.values.each_row(|key, _| visit(key));
        for collection in &self.collections {
            collection.each_owner(&mut visit);
        }
    }
}

/// The current key's state and timers, the clocks, and the operator's output.
pub struct Context<'a, O: Operator> {
    key: &'a O::Key,
    time: Timestamp,
    tables: &'a mut Tables<O>,
    next: &'a mut Next<O::Out>,
    flow: &'a mut crate::dataflow::flow::Flow,
    late: &'a mut u64,
    clock: &'a EventClock,
    now: Timestamp,
    random: &'a mut fastrand::Rng,
    /// The key's row, once it has been looked up.
    slot: Option<Slot>,
    guess: Slot,
    written: bool,
}

impl<'a, O: Operator> Context<'a, O> {
    /// Runs `body` for `key`, and notes what it wrote.
    #[inline]
    pub(super) fn run<R>(
        (key, guess, time): (&O::Key, Slot, Timestamp),
        tables: &mut Tables<O>,
        next: &mut Next<O::Out>,
        turn: &mut Turn<'_>,
        body: impl FnOnce(&mut Context<'_, O>) -> R,
    ) -> R {
        let mut cx = Context {
            key,
            time,
            tables,
            next,
            flow: turn.flow,
            late: &mut turn.counters.late,
            clock: turn.clock,
            now: turn.now,
            random: turn.random,
            slot: None,
            guess,
            written: false,
        };
        let outcome = body(&mut cx);
        if let Some(slot) = cx.slot {
            cx.tables.values.close(slot, cx.written);
        }
        outcome
    }

    /// The current key.
    pub fn key(&self) -> &'a O::Key {
        self.key
    }

    /// Which of the operator's tasks this is.
    pub fn part(&self) -> Part {
        self.tables.part
    }

    /// The current key's state.
    #[inline(always)]
    pub fn state(&mut self) -> State<'_, O::State> {
        let Tables { values, default, .. } = &mut *self.tables;
        let slot = *self.slot.get_or_insert_with(|| values.open(self.key, self.guess));
        State::new(values.lend(slot), default, &mut self.written)
    }

    /// The current key's map. Changing an item replicates that item alone.
    ///
    /// # Panics
    /// If [`Operator::declare`] did not list it.
    pub fn map<I: Key, V: Data>(&mut self, map: &MapState<I, V>) -> MapView<'_, O::Key, I, V> {
        MapView::new(&mut self.tables.collections, map.name, self.key)
    }

    pub(crate) fn set<I: Key>(&mut self, set: &MapState<I, ()>) -> SetView<'_, O::Key, I> {
        SetView::new(&mut self.tables.collections, set.name, self.key)
    }

    /// The current key's list. Adding or removing a value replicates that value alone.
    ///
    /// # Panics
    /// If [`Operator::declare`] did not list it.
    pub fn list<V: Data>(&mut self, list: &ListState<V>) -> ListView<'_, O::Key, V> {
        ListView(MapView::new(&mut self.tables.collections, list.name, self.key))
    }

    /// One item of the operator's broadcast state.
    ///
    /// # Panics
    /// If the operator was not added with this state, by
    /// [`Keyed::process_with`](crate::Keyed::process_with).
    pub fn broadcast_item<I: Key, V: Data>(
        &mut self,
        state: &BroadcastState<I, V>,
        item: &I,
    ) -> Option<&V> {
        self.shared(state).get(item)
    }

    /// All items of the operator's broadcast state, in order.
    ///
    /// # Panics
    /// As [`Self::broadcast_item`] does.
    pub fn broadcast<I: Key, V: Data>(
        &mut self,
        state: &BroadcastState<I, V>,
    ) -> impl Iterator<Item = (&I, &V)> {
        let table = self.shared(state);
        table.index().iter().filter_map(|item| Some((item, table.get(item)?)))
    }

    fn shared<I: Key, V: Data>(&mut self, state: &BroadcastState<I, V>) -> &SharedTable<I, V> {
        if self.tables.makes_shared {
            self.tables
                .shared
                .get_or_insert_with(|| Box::new(SharedTable::<I, V>::new(state.name)));
        }
        state::find(self.tables.shared.iter_mut().map(|table| &mut **table), state.name)
    }

    /// Emits a record, with the time of the current record or timer.
    #[inline]
    pub fn emit(&mut self, record: O::Out) {
        self.emit_at(record, self.time);
    }

    /// Emits a record with the given event time.
    #[inline]
    pub fn emit_at(&mut self, record: O::Out, time: Timestamp) {
        self.next.emit(record, time, self.flow);
    }

    /// The event time of the current record or timer. A record that has been given none has
    /// [`Timestamp::MIN`], and a timer on the wall clock has the watermark.
    pub fn time(&self) -> Timestamp {
        self.time
    }

    /// No more records before this time are expected for the current key.
    pub fn watermark(&self) -> Timestamp {
        self.clock.watermark_of(|| if self.tables.keyed { key_group(self.key) } else { 0 })
    }

    /// The wall clock. It reads the same on every replica, and never goes back.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// A random number, the same on every replica. It is not fit for cryptography.
    pub fn random(&mut self) -> u64 {
        self.random.u64(..)
    }

    /// Sets a timer for the current key. One whose time has passed fires next.
    pub fn set_timer(&mut self, timer: Timer) {
        self.set_timer_for(Owner::Operator, timer);
    }

    pub(super) fn set_timer_for(&mut self, owner: Owner, timer: Timer) {
        self.tables.timers.set(timer, owner, self.key);
        let reached = if timer.is_event_time() { self.watermark() } else { self.now };
        self.flow.pause |= timer.time() <= reached;
    }

    /// Cancels a timer of the current key, if it is set.
    pub fn cancel_timer(&mut self, timer: Timer) {
        self.tables.timers.cancel(timer, Owner::Operator, self.key);
    }

    /// Counts the current record as late, in the job's [`Report`](crate::Report).
    pub fn count_late(&mut self) {
        *self.late += 1;
    }

    pub(super) fn tables(&mut self) -> &mut Tables<O> {
        self.tables
    }
}

impl<O: Operator> fmt::Debug for Context<'_, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("time", &self.time).finish_non_exhaustive()
    }
}
