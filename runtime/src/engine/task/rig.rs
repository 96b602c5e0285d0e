//! One operator's task, worked by hand. The test harness in `standfast-chaos` is made of this.

use std::sync::Arc;

use standfast_replication::{CheckpointId, TaskId};

use super::{EntryForm, Image, Pace, Task, apply_rows};
use crate::base::codec::{self, Packet};
use crate::base::data::{Data, Key};
use crate::base::error::Result;
use crate::base::sync::Signal;
use crate::base::time::Timestamp;
use crate::dataflow::flow::{Chunk, Element, Mark};
use crate::dataflow::graph::Plan;
use crate::dataflow::state::Rows;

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

impl Rig {
    /// The first task of `operator`.
    pub fn new(plan: Plan, operator: &str) -> Result<Self> {
        let id = TaskId(plan.tasks_of(operator)?.start);
        Ok(Self { task: Task::new(Arc::new(plan), id, 0), turns: 0 })
    }

    /// Queues a record, or without one a watermark.
    pub fn offer<T: Data>(&mut self, record: Option<T>, time: Timestamp) {
        let watermark = Element::Mark(Mark::Watermark(time));
        let element = record.map_or(watermark, |record| Element::Record(record, time));
        let inbox = &mut self.task.channels.inboxes_mut()[0];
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
        let (outbox, mut emitted) = (&mut self.task.channels.outboxes_mut()[0], Vec::new());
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
    pub fn state<K: Key, S: Data>(&self, key: K) -> Result<Option<S>> {
        Ok(self.task.logic.query(&Packet::new(key))?.get::<Vec<S>>()?.first().cloned())
    }

    /// How many records were counted as late.
    pub fn late(&self) -> u64 {
        self.task.counters.late
    }

    /// Replaces the task with one that is built from its encoded state.
    pub fn restore(&mut self) -> Result<()> {
        let mut rows = Vec::new();
        self.task.logic.each_table(|table| {
            let mut scan = table.begin_copy(CheckpointId(0));
            while !scan.is_done() {
                rows.extend(table.copy(&mut scan, 1024));
            }
        });
        let stored = codec::encode(&(self.task.image()?, rows))?;
        let (image, rows): (Image, Vec<Rows>) = codec::decode(&stored)?;
        let mut task = Task::new(self.task.plan.clone(), self.task.id, 0);
        rows.iter().try_for_each(|rows| apply_rows(&mut *task.logic, rows))?;
        task.set_image(&image, self.task.cursor.last())?;
        self.task = task;
        Ok(())
    }
}
