//! One operator's task, worked by hand. The test harness in `standfast-chaos` is made of this.

use std::any::Any;
use std::sync::Arc;

use standfast_replication::{CheckpointId, TaskId};

use super::{EntryForm, Image, Pace, Task, apply_rows};
use crate::base::codec::{self, Packet};
use crate::base::data::{Data, Key};
use crate::base::error::{Result, fail};
use crate::base::sync::Signal;
use crate::base::time::Timestamp;
use crate::dataflow::flow::{Chunk, Element, Mark};
use crate::dataflow::graph::Plan;
use crate::dataflow::logic::Served;
use crate::dataflow::request::Read;
use crate::dataflow::state::{
    AnyTable, BroadcastState, ListState, MapState, Rows, SharedTable, items_of,
};

/// A task with one input channel and one output channel, and nothing at their other ends.
pub struct Rig {
    task: Task,
    turns: u64,
}

impl std::fmt::Debug for Rig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Rig").finish_non_exhaustive()
    }
}

impl Task {
    fn open_broadcast(&mut self) -> Option<&mut Option<Box<dyn AnyTable>>> {
        self.logic.readable()?.open_broadcast()
    }
}

impl Rig {
    /// The first task of `operator`.
    pub fn new(plan: Plan, operator: &str) -> Result<Self> {
        let id = TaskId(plan.tasks_of(operator)?.start);
        let mut task = Task::new(Arc::new(plan), id, 0);
        task.open_broadcast();
        Ok(Self { task, turns: 0 })
    }

    /// Queues a record, or without one a watermark.
    pub fn offer<T: Data>(&mut self, record: Option<T>, time: Timestamp) {
        let watermark = Element::Mark(Mark::Watermark(time));
        let element = record.map_or(watermark, |record| Element::Record(record, time));
        let inbox = self.task.channels.inboxes.get_mut(0);
        inbox.receive(inbox.queue().end(), Chunk::of([element]));
    }

    /// Does all the work there is at `now`, and returns the records emitted.
    pub fn work<U: Data>(&mut self, now: Timestamp) -> Result<Vec<(U, Timestamp)>> {
        let pace = Pace { stride: 1024, piece_rows: 1024, signal: &Signal::default() };
        let now = now.to_time();
        self.turns += 1;
        while self.task.work(Some(0), CheckpointId(0), (now, self.turns), false, pace)? > 0 {
            self.turns += 1;
        }
        self.task.seal(None, None, EntryForm::Nothing)?;
        let (outbox, mut emitted) = (self.task.channels.outboxes.get_mut(0), Vec::new());
        for chunk in outbox.queue().runs() {
            for element in chunk.stretch::<U>()?.elements() {
                if let Element::Record(record, time) = element {
                    emitted.push((record.clone(), time));
                }
            }
        }
        outbox.acknowledge(outbox.queue().end());
        Ok(emitted)
    }

    /// The state of `key`.
    pub fn state<K: Key, S: Data>(&mut self, key: K) -> Result<Option<S>> {
        match self.task.read(&Read::State(Packet::new(key)), &mut None) {
            Served::Done(found) => found?.first(),
            _ => Ok(None),
        }
    }

    /// The items that `key` has in `map`.
    pub fn map<K: Key, I: Key, V: Data>(
        &mut self,
        map: &MapState<I, V>,
        key: &K,
    ) -> Result<Vec<(I, V)>> {
        let mut items = None;
        self.task.logic.each_table(|table| {
            if table.name() == map.name {
                items = items_of(table, key);
            }
        });
        let Some(items) = items else {
            fail!(Request, "the operator declares no state `{}` of these types", map.name);
        };
        Ok(items)
    }

    /// The values that `key` has in `list`.
    pub fn list<K: Key, V: Data>(&mut self, list: &ListState<V>, key: &K) -> Result<Vec<V>> {
        let items = self.map(&MapState::<u64, V>::new(list.name), key)?;
        Ok(items.into_iter().map(|(_, value)| value).collect())
    }

    /// Sets an item of the broadcast state, or removes it.
    pub fn broadcast<I: Key, V: Data>(
        &mut self,
        state: &BroadcastState<I, V>,
        item: I,
        value: Option<V>,
    ) -> Result<()> {
        let new = || Box::new(SharedTable::<I, V>::new(state.name)) as _;
        let table = self.task.open_broadcast().map(|place| &mut **place.get_or_insert_with(new));
        let table = table.filter(|table| table.name() == state.name).map(|it| it as &mut dyn Any);
        let Some(table) = table.and_then(|it| it.downcast_mut::<SharedTable<I, V>>()) else {
            fail!(
                Request,
                "the operator has another broadcast state than `{}` of these types",
                state.name
            );
        };
        match value {
            Some(value) => table.insert(&item, value),
            None => table.remove(&item),
        };
        Ok(())
    }

    /// How many records were counted as late.
    pub fn late(&self) -> u64 {
        self.task.counters.late
    }

    /// Replaces the task with one that is built from its encoded state.
    pub fn restore(&mut self) -> Result<()> {
        self.task.reload()
    }
}

impl Task {
    /// Replaces it with one that is built from its encoded state.
    pub(super) fn reload(&mut self) -> Result<()> {
        let mut rows = Vec::new();
        self.logic.each_table(|table| {
            let mut scan = table.begin_copy(CheckpointId(0));
            while !scan.is_done() {
                rows.extend(table.copy(&mut scan, 1024));
            }
        });
        let stored = codec::encode(&(self.image()?, rows))?;
        let (image, rows): (Image, Vec<Rows>) = codec::decode(&stored)?;
        let mut task = Task::new(self.plan.clone(), self.id, 0);
        if let Some(old) = self.open_broadcast().and_then(|it| it.as_ref()).map(|it| it.empty()) {
            task.open_broadcast().map(|new| new.insert(old));
        } else {
            task.open_broadcast();
        }
        rows.iter().try_for_each(|rows| apply_rows(&mut *task.logic, rows, None))?;
        task.set_image(&image, self.cursor.last())?;
        *self = task;
        Ok(())
    }
}
