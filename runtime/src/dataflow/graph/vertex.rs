//! One source, step, operator or sink, with its types erased.

use std::any::{Any, TypeId, type_name};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::base::codec::AllowedLoss;
use crate::base::data::{Data, Part};
use crate::base::error::Result;
use crate::dataflow::endpoint::{
    Guarantee, IsRead, PushedLogic, ReaderLogic, Sink, SinkLogic, Source, SourceLogic,
};
use crate::dataflow::flow::{AnyNext, ByKey, Chunk, Edge, InTurn, Mark, Route, Routed, Tee};
use crate::dataflow::logic::{Logic, Relay, Setup};
use crate::dataflow::shape::{Role, Routing};
use crate::dataflow::signature::Signature;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct VertexId(pub(crate) usize);

/// Takes a test of each record's key group, if it has one, and a rewrite of each mark.
type Sift =
    fn(&Chunk, &dyn Fn(Option<usize>) -> bool, &mut dyn FnMut(Mark) -> Vec<Mark>) -> Result<Chunk>;

/// How records of one type get to a vertex that heads a task.
#[derive(Clone, Copy)]
pub(crate) struct Wire {
    pub(crate) routing: Routing,
    pub(super) edge: fn(Range<usize>) -> AnyNext,
    /// Checks that stored records fit the type. Returns whether they still go to this task.
    pub(crate) check: fn(&Chunk, AllowedLoss<'_>, Part) -> Result<bool>,
    /// Filters restored input. See [`Chunk::sift`].
    pub(crate) sift: Sift,
    /// The first record of a chunk, for people.
    pub(crate) describe: fn(&Chunk) -> String,
    /// For a source, this is the type that it gives.
    pub(crate) record: (TypeId, &'static str),
}

impl Wire {
    pub(crate) fn forward<T: Data>() -> Self {
        Self::new::<T, InTurn>(Routing::Forward)
    }

    pub(crate) fn rebalance<T: Data>() -> Self {
        Self::new::<T, InTurn>(Routing::Rebalance)
    }

    pub(crate) fn keyed<T: Routed>() -> Self {
        Self::new::<T, ByKey<T::Key>>(Routing::Keyed)
    }

    pub(crate) fn new<T: Data, R: Route<T>>(routing: Routing) -> Self {
        let edge = |channels| AnyNext::new(Edge::<T, R>::new(channels));
        let check = |chunk: &Chunk, allowed_loss: AllowedLoss<'_>, part: Part| {
            let mut groups = chunk.stretch::<T>()?.records.iter().filter_map(R::group);
            chunk.check_fit::<T>(allowed_loss)?;
            Ok(groups.all(|group| part.groups().contains(&group)))
        };
        let sift: Sift = |chunk, keep, mark| chunk.sift::<T>(|record| keep(R::group(record)), mark);
        let record = (TypeId::of::<T>(), type_name::<T>());
        Self { routing, edge, check, sift, describe: Chunk::describe::<T>, record }
    }
}

pub(crate) type MakeLogic = Arc<dyn Fn(&Setup<'_>, AnyNext) -> Box<dyn Logic> + Send + Sync>;
pub(crate) type MakeStep = Arc<dyn Fn(&str, AnyNext) -> AnyNext + Send + Sync>;

#[derive(Clone)]
pub(crate) enum VertexKind {
    /// Heads tasks of its own.
    Head(Role, MakeLogic),
    /// Runs inside the task before it, unless it has a relay to head it and fusing is off.
    Step(MakeStep, Option<MakeLogic>),
}

impl VertexKind {
    pub(crate) fn relay<T: Data>() -> MakeLogic {
        Arc::new(|_, next| Box::new(Relay::<T>::new(next.typed())))
    }
}

/// What the application asks of a vertex, besides reads of its state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Asked {
    Requests,
    Pushes,
    /// It keeps its input for a reader.
    Output,
}

#[derive(Clone)]
pub(crate) struct Vertex {
    pub(crate) name: String,
    pub(crate) kind: VertexKind,
    pub(crate) inputs: Vec<VertexId>,
    pub(crate) wire: Wire,
    /// Joins the consumers of this vertex's output.
    pub(crate) tee: fn(Vec<AnyNext>) -> AnyNext,
    /// Whether its output may go unused.
    pub(crate) discarded: bool,
    /// For a source: whether it can run as several tasks.
    pub(crate) parallel: bool,
    /// For a source: whether its input ends.
    pub(crate) bounded: bool,
    /// Whether it takes updates that are not routed by their key. After a rescale, two tasks of it
    /// could each hold some of one key's.
    pub(crate) orders_updates: bool,
    pub(crate) idle_after: Option<Duration>,
    /// How many of its inputs, the last ones, bring a table that it waits for.
    pub(crate) awaited: usize,
    /// For a sink: whether a checkpoint leaves its batch open.
    pub(crate) spans_checkpoints: bool,
    pub(crate) asked: Option<Asked>,
    pub(crate) is_actor: bool,
    pub(crate) guarantee: Guarantee,
    pub(crate) signature: Signature,
    /// For an async operator: its function, which a test may replace.
    pub(crate) function: Option<Arc<dyn Any + Send + Sync>>,
}

impl Vertex {
    pub(crate) fn new<Out: Data>(
        name: &str,
        kind: VertexKind,
        inputs: &[VertexId],
        wire: Wire,
    ) -> Self {
        Self {
            name: name.to_owned(),
            kind,
            inputs: inputs.to_vec(),
            wire,
            tee: |mut nexts| match nexts.len() {
                1 => nexts.remove(0),
                _ => AnyNext::new(Tee::<Out>(nexts.into_iter().map(AnyNext::typed).collect())),
            },
            discarded: false,
            parallel: false,
            bounded: false,
            orders_updates: false,
            idle_after: None,
            awaited: 0,
            spans_checkpoints: false,
            asked: None,
            is_actor: false,
            guarantee: Guarantee::ExactlyOnce,
            signature: Signature::opaque(),
            function: None,
        }
    }

    pub(crate) fn source<S: Source>(name: &str, source: S) -> Self {
        let (parallel, bounded) = (source.is_parallel(), source.is_bounded());
        let (guarantee, source) = (source.guarantee(), Arc::new(source));
        let logic: MakeLogic = Arc::new(move |setup, next| {
            Box::new(SourceLogic::new(source.clone(), setup, next.typed()))
        });
        let (kind, wire) = (VertexKind::Head(Role::Source, logic), Wire::forward::<S::Record>());
        let signature = Signature::default().with::<S::Record>().with::<S::Position>();
        Self {
            parallel,
            bounded,
            guarantee,
            signature,
            ..Self::new::<S::Record>(name, kind, &[], wire)
        }
    }

    /// A source that also takes the records which any node pushes.
    pub(crate) fn pushed<S: Source<Position = u64> + Clone>(name: &str, source: S) -> Self {
        let own = Arc::new(source.clone());
        let logic: MakeLogic = Arc::new(move |setup, next| {
            Box::new(PushedLogic::new(SourceLogic::new(own.clone(), setup, next.typed())))
        });
        let kind = VertexKind::Head(Role::Source, logic);
        Self { kind, asked: Some(Asked::Pushes), ..Self::source(name, source) }
    }

    pub(crate) fn reader<T: Data>(name: &str, inputs: &[VertexId]) -> Self {
        let logic: MakeLogic = Arc::new(|setup, _| Box::new(ReaderLogic::<T>::new(setup)));
        let kind = VertexKind::Head(Role::Operator, logic);
        let vertex = Self::new::<()>(name, kind, inputs, Wire::forward::<T>());
        let signature = Signature::built_in("a reader".to_owned(), &[]).with::<T>();
        Self { signature, asked: Some(Asked::Output), discarded: true, ..vertex }
    }

    pub(crate) fn sink<T: Data, S: Sink<T>>(name: &str, inputs: &[VertexId], sink: S) -> Self {
        Self::keeping_sink(name, inputs, sink, None)
    }

    /// A sink that keeps each committed batch as state until it `is_read`.
    pub(crate) fn keeping_sink<T: Data, S: Sink<T>>(
        name: &str,
        inputs: &[VertexId],
        sink: S,
        is_read: Option<IsRead>,
    ) -> Self {
        let (guarantee, spans_checkpoints) = (sink.guarantee(), sink.batch_time().is_some());
        let sink = Arc::new(sink);
        let logic: MakeLogic = Arc::new(move |setup, _| {
            Box::new(SinkLogic::new(sink.clone(), is_read.clone(), setup))
        });
        let (kind, wire) = (VertexKind::Head(Role::Sink, logic), Wire::forward::<T>());
        let signature = Signature::default().with::<T>().with::<S::Token>();
        let vertex = Self::new::<()>(name, kind, inputs, wire);
        Self { guarantee, spans_checkpoints, signature, discarded: true, ..vertex }
    }

    pub(crate) fn role(&self) -> Option<Role> {
        if let VertexKind::Head(role, _) = self.kind { Some(role) } else { None }
    }
}
