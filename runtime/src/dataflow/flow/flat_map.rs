//! A step that turns one record into many, a slice at a time.
//!
//! An iterator cannot be replicated. What can is the record, and how many of its outputs have
//! left. A successor calls the function again, passes over that many, and checks that they are the
//! same. A task ends no entry inside a short expansion, so only long ones have to be repeatable.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use standfast_replication::Probe;

use super::{Element, Emit, Flow, Mark, Next, Outlet, StepCommand, load_step, save_step};
use crate::base::codec;
use crate::base::data::Data;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::time::Timestamp;

const SLICE_OUTPUTS: u64 = 32;
const SLICE_BYTES: usize = 64 << 10;

/// How far the expansion of one record has come.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Done {
    outputs: u64,
    bytes: usize,
    digest: u64,
}

impl Done {
    #[inline]
    fn add<U: Data>(&mut self, output: &U) {
        self.outputs += 1;
        self.bytes += size_of::<Element<U>>() + codec::weigh(output);
        self.digest = self.digest.rotate_left(1).wrapping_add(codec::digest(output));
    }
}

#[derive(Serialize, Deserialize)]
struct Held<T> {
    elements: VecDeque<Element<T>>,
    /// Of the first element.
    done: Done,
}

impl<T> Default for Held<T> {
    fn default() -> Self {
        Self { elements: VecDeque::new(), done: Done::default() }
    }
}

#[repr(align(128))]
pub(crate) struct FlatMap<F, T, I: IntoIterator> {
    name: String,
    function: Arc<F>,
    held: Held<T>,
    outputs: Option<I::IntoIter>,
    remembered: (usize, Done),
    next: Next<I::Item>,
}

impl<T: Data, F: Fn(T) -> I, I: IntoIterator<Item: Data>> FlatMap<F, T, I> {
    pub(crate) fn new(name: &str, function: Arc<F>, next: Next<I::Item>) -> Self {
        let (held, remembered) = Default::default();
        Self { name: name.to_owned(), function, held, outputs: None, remembered, next }
    }

    /// Emits one slice, and returns whether that was the last.
    fn slice(&mut self, mut outputs: I::IntoIter, time: Timestamp, flow: &mut Flow) -> bool {
        let done = &mut self.held.done;
        let start = *done;
        while let Some(output) = outputs.next() {
            done.add(&output);
            self.next.emit(output, time, flow);
            let full = done.outputs - start.outputs >= SLICE_OUTPUTS
                || done.bytes - start.bytes >= SLICE_BYTES;
            if full {
                self.outputs = Some(outputs);
                flow.pause = true;
                return false;
            }
        }
        *done = Done::default();
        true
    }

    fn resume(&mut self, flow: &mut Flow) -> Result<()> {
        let finished = match self.held.elements.front() {
            None => false,
            Some(&Element::Mark(mark)) => {
                self.next.apply(&mut StepCommand::Mark(mark, flow));
                true
            }
            Some(Element::Record(record, time)) => {
                let outputs = self.outputs.take().map_or_else(|| self.restart(record), Ok)?;
                self.slice(outputs, *time, flow)
            }
        };
        if finished {
            self.held.elements.pop_front();
        }
        Ok(())
    }

    fn restart(&self, record: &T) -> Result<I::IntoIter> {
        let mut outputs = (self.function)(record.clone()).into_iter();
        let mut again = Done::default();
        let before = outputs.by_ref().take(self.held.done.outputs as usize);
        for output in before {
            again.add(&output);
        }
        if again.outputs > 0 {
            Probe::ExpansionResumed.hit();
        }
        if (again.outputs, again.digest) == (self.held.done.outputs, self.held.done.digest) {
            return Ok(outputs);
        }
        let message = "a record with a large expansion gave other outputs when it was taken up \
                       again; such a `flat_map` must be deterministic";
        Err(Error::new(ErrorKind::Operator, message).in_operator(&self.name))
    }
}

impl<T: Data, F, I> Emit<T> for FlatMap<F, T, I>
where
    F: Fn(T) -> I + Send + Sync,
    I: IntoIterator<Item: Data, IntoIter: Send>,
{
    fn emit(&mut self, record: T, time: Timestamp, flow: &mut Flow) {
        let finished = self.held.elements.is_empty()
            && self.slice((self.function)(record.clone()).into_iter(), time, flow);
        if !finished {
            self.held.elements.push_back(Element::Record(record, time));
        }
    }
}

impl<T: Data, F, I> Outlet for FlatMap<F, T, I>
where
    F: Fn(T) -> I + Send + Sync,
    I: IntoIterator<Item: Data, IntoIter: Send>,
{
    fn apply(&mut self, command: &mut StepCommand<'_>) {
        let holds = !self.held.elements.is_empty();
        match command {
            StepCommand::Mark(mark, _) if holds => {
                return self.held.elements.push_back(Element::Mark(*mark));
            }
            StepCommand::Save(states) if holds => save_step(states, &self.name, &self.held),
            StepCommand::Load(states, result) => {
                self.held = load_step(states, &self.name, result).unwrap_or_default();
                self.outputs = None;
            }
            StepCommand::Inherit { old: [own], alike: true, result, .. } => {
                self.held = load_step(own, &self.name, result).unwrap_or_default();
                let lasts = |element: &Element<T>| {
                    matches!(element, Element::Record(..) | Element::Mark(Mark::Watermark(_)))
                };
                self.held.elements.retain(lasts);
            }
            StepCommand::Remember => self.remembered = (self.held.elements.len(), self.held.done),
            StepCommand::Undo => {
                self.held.elements.truncate(self.remembered.0);
                if std::mem::replace(&mut self.held.done, self.remembered.1) != self.remembered.1 {
                    self.outputs = None;
                }
            }
            StepCommand::Survey(suspended) if holds => {
                let begun = Some(self.held.done.bytes).filter(|&bytes| bytes > 0);
                suspended.any = true;
                suspended.youngest_bytes = suspended.youngest_bytes.into_iter().chain(begun).min();
            }
            _ => {}
        }
        self.next.apply(command);
        match command {
            StepCommand::Resume { flow, done: done @ false, result } if holds => {
                **done = true;
                **result = self.resume(flow);
            }
            StepCommand::Skip(skipped @ None) if holds => {
                let element = self.held.elements.pop_front();
                let record = element.as_ref().and_then(Element::record);
                **skipped = Some(record.map(codec::preview).unwrap_or_default());
                (self.held.done, self.outputs) = (Done::default(), None);
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<Held<u8>>("flat-map-1");
    }
}
