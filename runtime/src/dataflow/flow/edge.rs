//! The end of a chain of steps: records are routed to channels and gathered into batches.

use std::ops::Range;

use super::columns::Extent;
use super::{Chunk, Columns, Element, Emit, Flow, Outlet, StepCommand, load_step, save_step};
use crate::base::data::{Data, Key, Part, key_group};
use crate::base::time::Timestamp;

/// A record that may belong to a key.
pub(crate) trait Routed: Data {
    fn group(&self) -> Option<usize>;
}

impl<K: Key, T: Data> Routed for (K, T) {
    #[inline]
    fn group(&self) -> Option<usize> {
        Some(key_group(&self.0))
    }
}

/// Picks among two or more channels. `None` is all of them.
pub(crate) trait Route<T>: Send + 'static {
    fn pick(record: &T, channels: usize, turn: &mut usize) -> Option<usize>;
}

pub(crate) struct ByKey;
pub(crate) struct InTurn;

impl<T: Routed> Route<T> for ByKey {
    #[inline]
    fn pick(record: &T, channels: usize, _: &mut usize) -> Option<usize> {
        record.group().map(|group| Part::owner_of(group, channels))
    }
}

impl<T> Route<T> for InTurn {
    #[inline]
    fn pick(_: &T, channels: usize, turn: &mut usize) -> Option<usize> {
        let next = if *turn + 1 >= channels { 0 } else { *turn + 1 };
        Some(std::mem::replace(turn, next))
    }
}

struct OpenChunk<T> {
    columns: Columns<T>,
    remembered: Extent,
}

impl<T: Data> OpenChunk<T> {
    fn take(&mut self) -> Chunk {
        // The next batch is likely to be as long.
        let next = Columns::with_capacity(self.columns.records().len());
        Chunk::new(std::mem::replace(&mut self.columns, next))
    }
}

/// Feeds the task's output channels `first..`, one batch each.
pub(crate) struct Edge<T, R> {
    first: usize,
    batches: Vec<OpenChunk<T>>,
    turn: usize,
    remembered_turn: usize,
    route: std::marker::PhantomData<R>,
}

impl<T, R> Edge<T, R> {
    pub(crate) fn new(channels: Range<usize>) -> Self {
        let batch = |_| OpenChunk { columns: Columns::default(), remembered: Extent::default() };
        Self {
            first: channels.start,
            batches: channels.map(batch).collect(),
            turn: 0,
            remembered_turn: 0,
            route: std::marker::PhantomData,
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
        let channel = R::pick(&record, self.batches.len(), &mut self.turn).unwrap_or_else(|| {
            for batch in &mut self.batches[1..] {
                flow.bytes += batch.columns.push(record.clone(), time);
            }
            0
        });
        flow.bytes += self.batches[channel].columns.push(record, time);
    }
}

impl<T: Data, R: Route<T>> Emit<T> for Edge<T, R> {
    #[inline(always)]
    fn emit(&mut self, record: T, time: Timestamp, flow: &mut Flow) {
        match &mut self.batches[..] {
            [only] => flow.bytes += only.columns.push(record, time),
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
                self.batches
                    .iter_mut()
                    .for_each(|batch| flow.bytes += batch.columns.push_mark(*mark));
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
                    into(channel, batch.take());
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
