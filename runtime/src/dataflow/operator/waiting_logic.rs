//! The head of a task that takes no record before its table has loaded.
//!
//! Mostly it just leaves the stream's channels alone. But a restore may have put records in its
//! backlog, and the table may come from where the stream does. Such records wait here, in state.
//! Each is kept with the watermark that it met, and the task's own is held back to that, so that
//! having waited changes no result.

use std::ops::Range;

use super::logic::{Broadcast, OperatorLogic, Wired};
use super::{Either, Operator};
use crate::base::codec;
use crate::base::data::{Part, key_group};
use crate::base::error::Result;
use crate::base::time::Timestamp;
use crate::dataflow::flow::{Chunk, Mark, Outlet};
use crate::dataflow::logic::{
    Awaited, CallResult, Consumed, EventClock, IoContext, Logic, LogicStatus, Readable, Restore,
    Scheduled, Setup, Turn, Waiting, predecessors,
};

use crate::dataflow::signature::Signature;
use crate::dataflow::state::{AnyTable, Slot, Sorted, Table};

/// Input that is either of a stream or of a table.
pub(crate) trait Waits {
    fn is_of_stream(&self) -> bool;
}

impl<K, T, V> Waits for (K, Either<T, V>) {
    fn is_of_stream(&self) -> bool {
        matches!(self.1, Either::Left(_))
    }
}

impl<K, T, I, V> Waits for Broadcast<K, T, I, V> {
    fn is_of_stream(&self) -> bool {
        matches!(self, Self::Record(..))
    }
}

/// The watermark that a record met, and its number among those that met the same.
type Place = (Timestamp, u64);

pub(crate) struct WaitingLogic<O: Operator, W> {
    operator: OperatorLogic<O, W>,
    part: Part,
    awaited: Awaited,
    /// Each with its time.
    waiting: Table<Place, (W, Timestamp), Sorted<Place>>,
    /// It has its one row once the table has loaded, in any generation.
    loaded: Table<(), ()>,
}

impl<O: Operator, W: Wired<O::Key, O::In> + Waits> WaitingLogic<O, W> {
    pub(crate) fn new(operator: OperatorLogic<O, W>, setup: &Setup<'_>) -> Self {
        let (waiting, loaded) = (Table::new("#waiting"), Table::new("#loaded"));
        Self { operator, part: setup.part, awaited: setup.awaited.clone(), waiting, loaded }
    }

    fn has_loaded(&self) -> bool {
        self.loaded.get(&()).is_some()
    }

    fn keep(&mut self, watermark: Timestamp, record: (W, Timestamp)) {
        let last = self.waiting.index().range((watermark, 0)..=(watermark, u64::MAX)).next_back();
        self.waiting.insert(&(watermark, last.map_or(0, |last| last.1 + 1)), record);
    }

    /// Whether the next unit is this logic's own. Timers and watermarks before a record go first.
    fn has_work(&self, clock: &EventClock) -> bool {
        match self.has_loaded() {
            false => clock.have_ended(self.awaited.channels.clone()),
            true if self.waiting.index().is_empty() => false,
            true => !clock.has_news() && !self.operator.is_due(clock, Timestamp::MIN),
        }
    }

    fn pop(&mut self) -> Option<(W, Timestamp)> {
        let first = *self.waiting.index().first()?;
        self.waiting.remove(&first)
    }
}

impl<O: Operator, W: Wired<O::Key, O::In> + Waits> Logic for WaitingLogic<O, W> {
    fn table(&mut self, index: usize) -> Option<&mut dyn AnyTable> {
        match index {
            0 => Some(&mut self.waiting),
            1 => Some(&mut self.loaded),
            _ => self.operator.table(index - 2),
        }
    }

    fn outlet(&mut self) -> &mut dyn Outlet {
        self.operator.outlet()
    }

    fn accepts_input(&self) -> bool {
        self.operator.accepts_input()
    }

    fn consume(&mut self, chunk: &Chunk, limit: usize, turn: &mut Turn<'_>) -> Result<Consumed> {
        if self.has_loaded() {
            return self.operator.consume(chunk, limit, turn);
        }
        turn.each(chunk, limit, |wired: &W, time, turn| match wired.is_of_stream() {
            true => {
                let met = turn.clock.reached_by(|| wired.key().map_or(0, key_group));
                self.keep(met, (wired.clone(), time));
            }
            false => self.operator.take(wired, Slot::default(), time, turn),
        })
    }

    fn forward(&mut self, mark: Mark, turn: &mut Turn<'_>) {
        self.operator.forward(mark, turn);
    }

    fn drive(&mut self, io: &mut IoContext<'_>) -> Result<LogicStatus> {
        // The barriers on the stream's channels are out of its reach.
        let starved = self.awaited.may_block && !self.has_loaded();
        Ok(LogicStatus { starved, ..self.operator.drive(io)? })
    }

    fn take_result(&mut self, result: CallResult) {
        self.operator.take_result(result);
    }

    fn scheduled(&mut self) -> Option<&mut dyn Scheduled> {
        Some(self)
    }

    fn readable(&mut self) -> Option<&mut dyn Readable> {
        Some(&mut self.operator)
    }

    fn waiting(&self) -> Option<&dyn Waiting> {
        Some(self)
    }
}

impl<O: Operator, W: Wired<O::Key, O::In> + Waits> Scheduled for WaitingLogic<O, W> {
    fn reach(&mut self, furthest: Timestamp) {
        self.operator.reach(furthest);
    }

    fn is_due(&self, clock: &EventClock, now: Timestamp) -> bool {
        self.has_work(clock) || self.operator.is_due(clock, now)
    }

    fn fire(&mut self, turn: &mut Turn<'_>) {
        if !self.has_work(turn.clock) {
            return self.operator.fire(turn);
        }
        if !self.has_loaded() {
            self.loaded.insert(&(), ());
        } else if let Some((wired, time)) = self.pop() {
            self.operator.take(&wired, Slot::default(), time, turn);
        }
        // The ceiling may have risen.
        turn.flow.pause = true;
    }

    fn skip_due(&mut self, clock: &EventClock) -> String {
        match self.has_work(clock) {
            true => self.pop().map(|(wired, _)| codec::preview(&wired)).unwrap_or_default(),
            false => self.operator.skip_due(clock),
        }
    }
}

impl<O: Operator, W: Wired<O::Key, O::In> + Waits> Waiting for WaitingLogic<O, W> {
    fn loading(&self) -> Option<Range<usize>> {
        let Awaited { channels, may_block } = &self.awaited;
        (!self.has_loaded()).then(|| if *may_block { channels.clone() } else { 0..channels.end })
    }

    fn ceiling(&self) -> Option<Timestamp> {
        let first = || self.waiting.index().first().map(|(watermark, _)| *watermark);
        if self.has_loaded() { first() } else { Some(Timestamp::MIN) }
    }
}

impl<O: Operator, W: Wired<O::Key, O::In> + Waits> Restore for WaitingLogic<O, W> {
    fn adopt(&mut self, old: Vec<(Part, Box<dyn Logic>)>) -> Result<()> {
        let (old, me, mut operators) = (predecessors::<Self>(old), self.part, Vec::new());
        if old.iter().all(|(_, old)| old.has_loaded()) {
            self.loaded.insert(&(), ());
        }
        for (part, old) in old {
            let ours =
                |(_, (wired, _)): &(Place, (W, _))| wired.key().is_some_and(|it| me.owns_key(it));
            let mut records: Vec<_> = old.waiting.into_rows().filter(ours).collect();
            records.sort_by_key(|(place, _)| *place);
            for ((met, _), record) in records {
                self.keep(met, record);
            }
            operators.push((part, Box::new(old.operator) as Box<dyn Logic>));
        }
        self.operator.adopt(operators)
    }

    fn restart(&mut self, published: bool, stored: Option<&Signature>) {
        self.operator.restart(published, stored);
    }

    fn has_only_keys_of(&self, part: Part) -> bool {
        let mut keys = self.waiting.iter().filter_map(|(_, (wired, _))| wired.key());
        keys.all(|key| part.owns_key(key)) && self.operator.has_only_keys_of(part)
    }
}
