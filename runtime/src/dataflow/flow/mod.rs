//! How records leave an operator: through the stateless steps fused to it, into batches.
//!
//! What is written for each record has cache lines of its own, here and in tasks and tables. The
//! allocator would put it beside the steps of a task on another core, which then stall on every read.

mod chunk;
mod columns;
mod edge;
mod element;
mod event_time;
mod flat_map;
mod route;
mod steps;

use std::any::Any;

use serde::Serialize;
use serde_bytes::ByteBuf;

pub use self::chunk::Chunk;
pub(crate) use self::columns::{Columns, Stretch};
pub(crate) use self::edge::Edge;
pub(crate) use self::element::{Element, Mark};
pub(crate) use self::event_time::EventTimeStep;
#[cfg(feature = "kafka")]
pub(crate) use self::event_time::Seen;
pub use self::event_time::Watermarks;
pub(crate) use self::flat_map::FlatMap;
pub(crate) use self::route::{ByKey, InTurn, Route, Routed};
pub(crate) use self::steps::{Filter, FilterMap, Pick, Postpone, Tee, Timeless};
use crate::base::codec;
use crate::base::data::Data;
use crate::base::error::{Error, Result};
use crate::base::time::Timestamp;

/// What emitting has done since the last flush.
#[derive(Debug, Default)]
pub(crate) struct Flow {
    /// The weight of the elements that wait in batches.
    pub(crate) bytes: usize,
    /// Something has to be done before the next record is taken.
    pub(crate) pause: bool,
    /// Why the job cannot go on. It comes with a pause.
    pub(crate) fault: Option<Box<Error>>,
}

/// The stored state of fused steps, by step name.
pub(crate) type StepStates = Vec<(String, ByteBuf)>;

/// A command to every step of an outlet. A step that it does not concern passes it on.
pub(crate) enum StepCommand<'a> {
    /// Pass on a mark, behind the records so far.
    Mark(Mark, &'a mut Flow),
    /// Hand over the batches. With digests, fold each channel's elements into its own.
    Flush { into: &'a mut dyn FnMut(usize, Chunk), digests: Option<&'a mut [u64]> },
    /// Add your state.
    Save(&'a mut Result<StepStates>),
    /// Take on this state, within one generation.
    Load(&'a StepStates, &'a mut Result<()>),
    /// Take on the state of old tasks, in a new generation. `alike` means that the parallelism
    /// is unchanged, and that the one old task is your own.
    Inherit { old: &'a [&'a StepStates], alike: bool, result: &'a mut Result<()> },
    /// A generation is beginning.
    Begin(&'a mut Flow),
    /// Note where you are, for `Undo`.
    Remember,
    /// Go back to where you were at `Remember`.
    Undo,
    /// Say what work you have put off.
    Survey(&'a mut Suspended),
    /// Do one piece of held work, unless a step further down has done so.
    Resume { flow: &'a mut Flow, done: &'a mut bool, result: &'a mut Result<()> },
    /// The wall clock has come so far.
    Tick(Timestamp, &'a mut Flow),
    /// Drop the record that `Resume` would work on, and describe it.
    Skip(&'a mut Option<String>),
}

/// The work that steps have put off.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Suspended {
    /// When a step wants its next tick.
    pub(crate) tick_at: Option<Timestamp>,
    /// Whether a `flat_map` holds anything.
    pub(crate) any: bool,
    /// The least output so far, in bytes, of a record that is partly expanded.
    pub(crate) youngest_bytes: Option<usize>,
}

/// The side of a step that does not depend on the record type.
pub(crate) trait Outlet: Send {
    fn apply(&mut self, command: &mut StepCommand<'_>);

    /// Itself, if it is an edge.
    fn as_any(&mut self) -> Option<&mut dyn Any> {
        None
    }
}

/// Takes records of one type.
pub(crate) trait Emit<T>: Outlet {
    fn emit(&mut self, record: T, time: Timestamp, flow: &mut Flow);

    /// Takes one that its owner keeps. A step that may have no use for a copy makes none.
    fn emit_borrowed(&mut self, record: &T, time: Timestamp, flow: &mut Flow)
    where
        T: Clone,
    {
        self.emit(record.clone(), time, flow);
    }
}

pub(crate) type Next<T> = Box<dyn Emit<T>>;

/// A [`Next`] whose record type is known only to the graph vertex that made it.
pub(crate) struct AnyNext(Box<dyn Any>);

impl AnyNext {
    pub(crate) fn new<T: 'static>(next: impl Emit<T> + 'static) -> Self {
        Self(Box::new(Box::new(next) as Next<T>))
    }

    pub(crate) fn typed<T: 'static>(self) -> Next<T> {
        *self.0.downcast().expect("the builder's types match a stream to its consumers")
    }

    /// The edge inside, if that is what it is. A step that calls it directly can write its result
    /// straight into the batch; through a `dyn` call the copy stalls the processor.
    pub(crate) fn into_edge<T: Data, R: Route<T>>(self) -> Result<Box<Edge<T, R>>, Next<T>> {
        let mut next = self.typed::<T>();
        let edge =
            next.as_any().and_then(|it| it.downcast_mut::<Edge<T, R>>()).map(Edge::unused_twin);
        edge.map(Box::new).ok_or(next)
    }
}

fn save_step(states: &mut Result<StepStates>, name: &str, state: &impl Serialize) {
    match (states.as_mut(), codec::encode(state)) {
        (Ok(states), Ok(bytes)) => states.push((name.to_owned(), bytes.into())),
        (_, Err(error)) => *states = Err(error),
        (Err(_), _) => {}
    }
}

fn load_step<S: codec::Storable>(
    states: &StepStates,
    name: &str,
    result: &mut Result<()>,
) -> Option<S> {
    let (_, bytes) = states.iter().find(|(step, _)| step == name)?;
    codec::decode_data(bytes).map_err(|error| *result = Err(error.in_operator(name))).ok()
}
