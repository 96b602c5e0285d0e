//! The end of a chain of steps: records are routed to channels and gathered into batches.

use std::ops::Range;

use super::columns::Extent;
use super::route::Route;
use super::{Chunk, Columns, Element, Emit, Flow, Outlet, StepCommand, load_step, save_step};
use crate::base::data::Data;
use crate::base::recycling::Recycler;
use crate::base::time::Timestamp;

#[repr(align(128))]
struct OpenChunk<T> {
    columns: Columns<T>,
    remembered: Extent,
}

impl<T: Data> OpenChunk<T> {
    fn take(&mut self, maker: &Recycler<T>) -> Chunk {
        // The next batch is likely to be as long.
        let next = Columns::with_capacity(self.columns.records().len());
        Chunk::new(std::mem::replace(&mut self.columns, next).made_by(maker))
    }
}

/// Feeds the task's output channels `first..`, one batch each.
#[repr(align(128))]
pub(crate) struct Edge<T, R> {
    first: usize,
    batches: Vec<OpenChunk<T>>,
    turn: usize,
    remembered_turn: usize,
    route: R,
    recycler: Recycler<T>,
}

impl<T, R: Default> Edge<T, R> {
    pub(crate) fn new(channels: Range<usize>) -> Self {
        let batch = |_| OpenChunk { columns: Columns::default(), remembered: Extent::default() };
        Self {
            first: channels.start,
            batches: channels.map(batch).collect(),
            turn: 0,
            remembered_turn: 0,
            route: R::default(),
            recycler: Recycler::default(),
        }
    }

    /// Another edge to the same channels.
    pub(super) fn unused_twin(&mut self) -> Self {
        Self::new(self.first..self.first + self.batches.len())
    }

    fn name(&self) -> String {
        format!("#{}", self.first)
    }
}

impl<T: Data, R: Route<T>> Edge<T, R> {
    #[inline(never)]
    fn route(&mut self, record: T, time: Timestamp, flow: &mut Flow) {
        let channel = self
            .route
            .pick(&record, self.batches.len(), &mut self.turn, flow)
            .unwrap_or_else(|| {
                for batch in &mut self.batches[1..] {
                    flow.bytes += batch.columns.push(record.clone(), time);
                }
                0
            });
        flow.bytes +=
            self.batches[channel].columns.push_weighed(R::heap_bytes(&record), record, time);
    }
}

impl<T: Data, R: Route<T>> Emit<T> for Edge<T, R> {
    #[inline(always)]
    fn emit(&mut self, record: T, time: Timestamp, flow: &mut Flow) {
        self.recycler.free_one();
        match &mut self.batches[..] {
            [only] => flow.bytes += only.columns.push_weighed(R::heap_bytes(&record), record, time),
            _ => self.route(record, time, flow),
        }
    }
}

impl<T: Data, R: Route<T>> Outlet for Edge<T, R> {
    fn as_any(&mut self) -> Option<&mut dyn std::any::Any> {
        Some(self)
    }

    fn apply(&mut self, command: &mut StepCommand<'_>) {
        match command {
            StepCommand::Mark(mark, flow) => {
                for batch in &mut self.batches {
                    flow.bytes += batch.columns.push_mark(*mark);
                }
            }
            StepCommand::Flush { into, digests } => {
                let batches = (self.first..).zip(&mut self.batches);
                for (channel, batch) in batches.filter(|(_, batch)| batch.columns.len() > 0) {
                    if let Some(digests) = digests {
                        let fold = |sum: u64, element: Element<&T>| {
                            sum.wrapping_mul(0x100_0000_01b3).wrapping_add(element.digest())
                        };
                        digests[channel] =
                            batch.columns.whole().elements().fold(digests[channel], fold);
                    }
                    into(channel, batch.take(&self.recycler));
                }
            }
            StepCommand::Save(states) if self.turn != 0 => {
                save_step(states, &self.name(), &self.turn)
            }
            StepCommand::Load(states, result) if self.batches.len() > 1 => {
                let turn = load_step(states, &self.name(), result).unwrap_or(0);
                self.turn = turn % self.batches.len();
            }
            StepCommand::Remember => {
                self.remembered_turn = self.turn;
                for batch in &mut self.batches {
                    batch.remembered = batch.columns.extent();
                }
            }
            StepCommand::Undo => {
                self.turn = self.remembered_turn;
                for batch in &mut self.batches {
                    batch.columns.truncate(batch.remembered);
                }
            }
            _ => {}
        }
    }
}
