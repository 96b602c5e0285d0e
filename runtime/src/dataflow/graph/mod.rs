//! A job's graph, as the builder leaves it, and the plan that settings make of it.

mod checks;
mod generations;
mod plan;
mod vertex;
mod waiting;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use self::plan::Plan;
pub(crate) use self::vertex::{Asked, MakeLogic, MakeStep, Vertex, VertexId, VertexKind, Wire};
use crate::base::error::Error;
use crate::base::time::WallClock;
use crate::dataflow::actor::Directory;
use crate::dataflow::endpoint::Port;
use crate::dataflow::migration::Migration;
use crate::dataflow::state::MemoryBudget;

/// Vertices come after their inputs, so there is no cycle.
#[derive(Clone, Default)]
pub struct Graph {
    pub(crate) name: String,
    pub(crate) version: u32,
    pub(crate) vertices: Vec<Vertex>,
    /// The vertex that dead letters from all tasks go to.
    pub(crate) letters: Option<VertexId>,
    /// Whether any record is given an event time.
    pub(crate) timed: bool,
    /// For each operator: how to read each older version of its state.
    pub(crate) migrations: BTreeMap<String, BTreeMap<u32, Migration>>,
    pub(crate) ports: Vec<Arc<dyn Port>>,
    pub(crate) directory: Arc<parking_lot::Mutex<Directory>>,
    /// With the sequencer.
    pub(crate) actor_count: usize,
    pub(crate) budget: Arc<MemoryBudget>,
    pub(crate) wall: Arc<WallClock>,
    pub(crate) effect_meter: Arc<crate::base::meter::RequestMeter>,
    /// Misuse that the builder met, to be reported at the start.
    pub(crate) mistakes: Vec<Error>,
}

impl Graph {
    pub(crate) fn add(&mut self, vertex: Vertex) -> VertexId {
        self.vertices.push(vertex);
        VertexId(self.vertices.len() - 1)
    }

    /// Whether the application pushes into it.
    pub(crate) fn is_pushed(&self) -> bool {
        self.vertices.iter().any(|vertex| vertex.asked == Some(Asked::Pushes))
    }

    pub(crate) fn has_service(&self) -> bool {
        self.vertices.iter().any(|vertex| vertex.asked == Some(Asked::Requests))
    }

    /// Whether the output of `vertices` is certain to end.
    pub(crate) fn is_bounded(&self, vertices: &[VertexId]) -> bool {
        let mut all = self.vertices.iter().zip(self.upstream_of(vertices));
        all.all(|(vertex, is_upstream)| {
            !is_upstream || vertex.bounded || (!vertex.inputs.is_empty() && vertex.asked.is_none())
        })
    }

    /// A name like `payments.map` or `payments.map-2`, after the nearest operator before it.
    pub(crate) fn name_step(&self, mut before: VertexId, kind: &str) -> String {
        while self.vertices[before.0].role().is_none() {
            before = self.vertices[before.0].inputs[0];
        }
        let stem = format!("{}.{kind}", self.vertices[before.0].name);
        let is_sibling = |vertex: &&Vertex| {
            let rest = vertex.name.strip_prefix(&stem).filter(|_| vertex.role().is_none());
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
        };
        match self.vertices.iter().filter(is_sibling).count() {
            0 => stem,
            siblings => format!("{stem}-{}", siblings + 1),
        }
    }

    /// For each vertex, whether it is one of `vertices` or feeds one.
    pub(crate) fn upstream_of(&self, vertices: &[VertexId]) -> Vec<bool> {
        let mut upstream = vec![false; self.vertices.len()];
        for vertex in vertices {
            upstream[vertex.0] = true;
        }
        for (index, vertex) in self.vertices.iter().enumerate().rev() {
            if upstream[index] {
                for input in &vertex.inputs {
                    upstream[input.0] = true;
                }
            }
        }
        upstream
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let vertices: Vec<_> = self.vertices.iter().map(|vertex| &vertex.name).collect();
        f.debug_struct("Graph").field("name", &self.name).field("nodes", &vertices).finish()
    }
}
