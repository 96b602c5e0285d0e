//! The head of an operator's task: its tables, and the calls into user code.

use std::marker::PhantomData;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::context::Tables;
use super::timers::{Owner, Timers};
use super::{Context, Expiry, Operator, Timer, expiring, reading};
use crate::base::codec;
use crate::base::data::{Data, Key, Part, key_group};
use crate::base::error::{Result, contain, excerpt, fail};
use crate::base::time::Timestamp;
use crate::dataflow::flow::{Chunk, Mark, Next, Outlet, Routed, StepCommand};
use crate::dataflow::logic::{
    CallResult, Consumed, EventClock, IoContext, Logic, LogicStatus, Readable, Restore, Scheduled,
    Served, Setup, Turn, predecessors,
};
use crate::dataflow::request::Read;
use crate::dataflow::signature::Signature;
use crate::dataflow::state::{self, AnyTable, Declare, Lookahead, SharedTable, Slot, Table};

/// The table that holds [`Operator::State`].
pub(crate) const STATE_TABLE: &str = "#state";

/// An operator's input as it travels.
pub(crate) trait Wired<K, T>: Routed<Key = K> {
    /// The key and the record, unless it was something for the broadcast state.
    fn unpack(&self, shared: &mut Option<Box<dyn AnyTable>>) -> Option<(&K, &T)>;
}

impl<K: Key, T: Data> Wired<K, T> for (K, T) {
    #[inline]
    fn unpack(&self, _: &mut Option<Box<dyn AnyTable>>) -> Option<(&K, &T)> {
        Some((&self.0, &self.1))
    }
}

/// The input of an operator with broadcast state.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Broadcast<K, T, I, V> {
    Record(K, T),
    Put(I, V),
    Remove(I),
}

impl<K: Key, T: Data, I: Key, V: Data> Routed for Broadcast<K, T, I, V> {
    type Key = K;

    fn key(&self) -> Option<&K> {
        if let Self::Record(key, _) = self { Some(key) } else { None }
    }
}

impl<K: Key, T: Data, I: Key, V: Data> Wired<K, T> for Broadcast<K, T, I, V> {
    fn unpack(&self, shared: &mut Option<Box<dyn AnyTable>>) -> Option<(&K, &T)> {
        let table = shared.as_deref_mut()?;
        let name = table.name();
        let items = || state::find::<SharedTable<I, V>>(std::iter::once(table), name);
        match self {
            Self::Record(key, record) => return Some((key, record)),
            Self::Put(item, value) => items().insert(item, value.clone()),
            Self::Remove(item) => items().remove(item),
        };
        None
    }
}

pub(crate) struct OperatorLogic<O: Operator, W> {
    operator: Arc<O>,
    expiry: Option<Expiry>,
    tables: Tables<O>,
    next: Next<O::Out>,
    /// Whether a call is waiting for the operator to become available.
    waiting: bool,
    /// The library's own operators flush at the end of input, so their timers leave nothing undone.
    is_built_in: bool,
    wired: PhantomData<fn(W)>,
}

impl<O: Operator, W: Wired<O::Key, O::In>> OperatorLogic<O, W> {
    pub(crate) fn new(
        operator: Arc<O>,
        expiry: Option<Expiry>,
        shared: Option<Box<dyn AnyTable>>,
        setup: &Setup<'_>,
        next: Next<O::Out>,
    ) -> Self {
        let mut declared = Declare { collections: Vec::new() };
        operator.declare(&mut declared);
        let tables = Tables {
            part: setup.part,
            keyed: setup.keyed,
            default: O::State::default(),
            values: Table::by_key(STATE_TABLE, key_group),
            timers: Timers::new(),
            expiries: Table::by_key("#expiries", key_group),
            shared,
            makes_shared: false,
            collections: declared.collections,
        };
        Self {
            operator,
            expiry,
            tables,
            next,
            waiting: false,
            is_built_in: setup.is_built_in,
            wired: PhantomData,
        }
    }

    /// Handles one element of input, whose row may be in the slot `guess`.
    #[inline(always)]
    pub(super) fn take(&mut self, wired: &W, guess: Slot, time: Timestamp, turn: &mut Turn<'_>) {
        let Self { operator, expiry, tables, next, .. } = self;
        let Some((key, record)) = wired.unpack(&mut tables.shared) else { return };
        Context::run((key, guess, time), tables, next, turn, |cx| {
            if let Some(expiry) = *expiry {
                expiring::extend_life(expiry, cx);
            }
            operator.process_borrowed(record, cx);
        });
        turn.flow.pause |= operator.availability().is_some_and(|it| !it.is_available());
    }

    /// Runs `body` for `key` as if for a record. If it panics, all that it did is taken back.
    pub(super) fn attempt<R>(
        &mut self,
        key: &O::Key,
        turn: &mut Turn<'_>,
        body: impl FnOnce(&O, &mut Context<'_, O>) -> Result<R>,
    ) -> Result<R> {
        let counters = *turn.counters;
        (self as &mut dyn Logic).each_table(|table| table.remember(true));
        self.next.apply(&mut StepCommand::Remember);
        let Self { operator, expiry, tables, next, .. } = self;
        let time = turn.clock.watermark_of(|| key_group(key));
        let outcome = contain(|| {
            Context::run((key, Slot::default(), time), tables, next, turn, |cx| {
                for &expiry in expiry.iter() {
                    expiring::extend_life(expiry, cx);
                }
                body(operator, cx)
            })
        });
        let outcome = outcome.unwrap_or_else(|caught| {
            fail!(Operator, "the handler panicked: {}", excerpt(&caught.users()?, 1000))
        });
        if outcome.is_err() {
            (self as &mut dyn Logic).each_table(|table| table.undo());
            self.next.apply(&mut StepCommand::Undo);
            (*turn.counters, turn.flow.pause) = (counters, true);
        }
        (self as &mut dyn Logic).each_table(|table| table.remember(false));
        outcome
    }

    fn adopt_by_key(&mut self, old: Tables<O>, part: Part, is_first: bool) -> Result<()> {
        let tables = &mut self.tables;
        let me = tables.part;
        // No two old tasks had the same key, unless its type has changed.
        let mut merged = None;
        if !is_first {
            old.each_key(|key| {
                if me.owns_key(key)
                    && (tables.values.peek(key).is_some()
                        || tables.collections.iter_mut().any(|it| it.has(key)))
                {
                    merged.get_or_insert_with(|| state::merged(key));
                }
            });
        }
        merged.map_or(Ok(()), Err)?;
        for (key, value) in old.values.into_rows().filter(|(key, _)| me.owns_key(key)) {
            tables.values.put(&key, value);
        }
        for (key, time) in old.expiries.into_rows().filter(|(key, _)| me.owns_key(key)) {
            tables.expiries.put(&key, time);
        }
        tables.timers.adopt(old.timers, |_, key| me.owns_key(key));
        for (ours, theirs) in tables.collections.iter_mut().zip(old.collections) {
            ours.adopt(theirs, me);
        }
        // The broadcasts that were on their way to this old task come here too.
        if part.owns(me.index()) {
            tables.shared = old.shared;
        }
        Ok(())
    }

    fn adopt_whole(&mut self, old: Vec<Tables<O>>) -> Result<()> {
        let (mut key, mut states) = (None, Vec::new());
        for tables in old {
            let mut held = None;
            for it in &tables.collections {
                it.each_owner(&mut |_| held = Some(it.name()));
            }
            if let Some(held) = held {
                fail!(Incompatible, "without keys, its state `{held}` cannot be rescaled");
            }
            self.tables.timers.adopt(tables.timers, |_, _| true);
            let row = tables.values.into_rows().next();
            let (its_key, state) = row.map_or((None, O::State::default()), |(k, v)| (Some(k), v));
            key = key.or(its_key);
            states.push(state);
        }
        let (Some(key), count) = (key, states.len()) else { return Ok(()) };
        let Some(state) = self.operator.rescale(states, self.tables.part) else {
            fail!(
                Incompatible,
                "it had {count} tasks, and needs `Operator::rescale` to change that"
            );
        };
        self.tables.values.insert(&key, state);
        Ok(())
    }
}

impl<O: Operator, W: Wired<O::Key, O::In>> Logic for OperatorLogic<O, W> {
    fn table(&mut self, index: usize) -> Option<&mut dyn AnyTable> {
        let Tables { values, timers, expiries, shared, collections, .. } = &mut self.tables;
        timers.searched = None;
        let fixed: [&mut dyn AnyTable; 4] =
            [values, &mut timers.event, &mut timers.processing, expiries];
        let collections = collections.iter_mut().map(|table| &mut **table as &mut dyn AnyTable);
        fixed.into_iter().chain(shared.as_deref_mut()).chain(collections).nth(index)
    }

    fn outlet(&mut self) -> &mut dyn Outlet {
        &mut *self.next
    }

    fn accepts_input(&self) -> bool {
        self.operator.availability().is_none_or(|switch| switch.is_available())
    }

    fn consume(&mut self, chunk: &Chunk, limit: usize, turn: &mut Turn<'_>) -> Result<Consumed> {
        self.tables.timers.searched = None;
        let records = chunk.stretch::<W>()?.front().0;
        let mut ahead =
            Lookahead::new(&records[..records.len().min(limit)], W::key, &self.tables.values);
        turn.each(chunk, limit, |wired: &W, time, turn| {
            let guess = ahead.guess(&self.tables.values);
            self.take(wired, guess, time, turn);
        })
    }

    fn forward(&mut self, mark: Mark, turn: &mut Turn<'_>) {
        if mark == Mark::End && !self.is_built_in {
            turn.counters.unfired_timers = self.tables.timers.count_on_wall_clock();
        }
        turn.forward(&mut *self.next, mark);
    }

    fn drive(&mut self, io: &mut IoContext<'_>) -> Result<LogicStatus> {
        let paused = self.operator.availability().filter(|switch| !switch.is_available());
        if let Some(switch) = paused.filter(|_| !self.waiting).cloned() {
            self.waiting = true;
            io.requests.call(std::future::poll_fn(move |cx| switch.poll_available(cx)));
        }
        let deadline = self.tables.timers.next_on_wall_clock().map(|at| io.wall.when(at));
        Ok(LogicStatus { deadline, ..LogicStatus::default() })
    }

    fn take_result(&mut self, _: CallResult) {
        self.waiting = false;
    }

    fn scheduled(&mut self) -> Option<&mut dyn Scheduled> {
        Some(self)
    }

    fn readable(&mut self) -> Option<&mut dyn Readable> {
        Some(self)
    }
}

impl<O: Operator, W: Wired<O::Key, O::In>> Scheduled for OperatorLogic<O, W> {
    fn reach(&mut self, furthest: Timestamp) {
        self.tables.timers.reach(furthest);
    }

    fn is_due(&self, clock: &EventClock, now: Timestamp) -> bool {
        self.tables.timers.due(clock, now).is_some()
    }

    fn fire(&mut self, turn: &mut Turn<'_>) {
        let watermark = turn.clock.watermark();
        let Some((timer, owner, key)) = self.tables.timers.pop_due(turn.clock, turn.now) else {
            return;
        };
        let time = if timer.is_event_time() { timer.time() } else { watermark };
        Context::run((&key, Slot::default(), time), &mut self.tables, &mut self.next, turn, |cx| {
            match owner {
                Owner::Operator => self.operator.on_timer(timer, cx),
                Owner::Expiry => expiring::expire(&*self.operator, timer, self.expiry, cx),
            }
        });
    }

    fn skip_due(&mut self, clock: &EventClock) -> String {
        let due = self.tables.timers.pop_due(clock, Timestamp::MAX);
        let describe = |(timer, _, key): (Timer, _, _)| {
            format!("the timer of key {} for {}", codec::preview(&key), timer.time())
        };
        due.map(describe).unwrap_or_default()
    }
}

impl<O: Operator, W: Wired<O::Key, O::In>> Readable for OperatorLogic<O, W> {
    fn read(&mut self, read: &Read) -> Result<Served> {
        reading::read(&mut self.tables, read)
    }

    fn open_broadcast(&mut self) -> Option<&mut Option<Box<dyn AnyTable>>> {
        self.tables.makes_shared = true;
        Some(&mut self.tables.shared)
    }
}

impl<O: Operator, W: Wired<O::Key, O::In>> Restore for OperatorLogic<O, W> {
    fn adopt(&mut self, old: Vec<(Part, Box<dyn Logic>)>) -> Result<()> {
        let old = predecessors::<Self>(old).into_iter().map(|(part, old)| (part, old.tables));
        if !self.tables.keyed {
            return self.adopt_whole(old.map(|(_, tables)| tables).collect());
        }
        old.enumerate()
            .try_for_each(|(index, (part, tables))| self.adopt_by_key(tables, part, index == 0))
    }

    fn restart(&mut self, _: bool, stored: Option<&Signature>) {
        if let Some(expiry) = self.expiry {
            let before = match stored.map(|stored| stored.expiry) {
                Some(same) if same == Some((expiry.after, expiry.event)) => return,
                Some(other) => other.filter(|&(_, event)| event == expiry.event).map(|it| it.0),
                None => {
                    (!self.tables.timers.has_expiry_on_other_clock(expiry)).then_some(expiry.after)
                }
            };
            expiring::start_counting(expiry, before, &mut self.tables);
        }
    }

    fn has_only_keys_of(&self, part: Part) -> bool {
        let mut has_others = false;
        if self.tables.keyed {
            self.tables.each_key(|key| has_others |= !part.owns_key(key));
            self.tables.timers.each_key(|key| has_others |= !part.owns_key(key));
        }
        !has_others
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<Broadcast<u8, u16, u32, u64>>("broadcast-1");
    }
}
