//! A job's graph, as the builder leaves it, and the plan that settings make of it.

mod node;
mod plan;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) use self::node::{Kind, MakeLogic, MakeStep, Node, NodeId, Wire};
pub use self::plan::Plan;
use crate::base::error::Error;
use crate::dataflow::endpoint::Port;
use crate::dataflow::state::Migration;

/// Nodes come after their inputs, so there is no cycle.
#[derive(Clone, Default)]
pub struct Graph {
    pub(crate) name: String,
    pub(crate) nodes: Vec<Node>,
    /// The node that dead letters from all tasks go to.
    pub(crate) letters: Option<NodeId>,
    /// Whether any record is given an event time.
    pub(crate) timed: bool,
    /// Whether the application pushes into it.
    pub(crate) pushed: bool,
    /// For each operator: how to read each older version of its state.
    pub(crate) migrations: BTreeMap<String, BTreeMap<u32, Migration>>,
    pub(crate) ports: Vec<Arc<dyn Port>>,
    /// Misuse that the builder met, to be reported at the start.
    pub(crate) mistakes: Vec<Error>,
}

impl Graph {
    pub(crate) fn add(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        NodeId(self.nodes.len() - 1)
    }

    /// A name like `payments.map` or `payments.map-2`, after the nearest operator before it.
    pub(crate) fn name_step(&self, mut before: NodeId, kind: &str) -> String {
        while self.nodes[before.0].role().is_none() {
            before = self.nodes[before.0].inputs[0];
        }
        let stem = format!("{}.{kind}", self.nodes[before.0].name);
        let is_sibling = |node: &&Node| {
            let rest = node.name.strip_prefix(&stem).filter(|_| node.role().is_none());
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
        };
        match self.nodes.iter().filter(is_sibling).count() {
            0 => stem,
            siblings => format!("{stem}-{}", siblings + 1),
        }
    }

    /// For each node, whether it is one of `nodes` or feeds one.
    pub(crate) fn upstream_of(&self, nodes: &[NodeId]) -> Vec<bool> {
        let mut upstream = vec![false; self.nodes.len()];
        nodes.iter().for_each(|node| upstream[node.0] = true);
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if upstream[index] {
                node.inputs.iter().for_each(|input| upstream[input.0] = true);
            }
        }
        upstream
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let nodes: Vec<_> = self.nodes.iter().map(|node| &node.name).collect();
        f.debug_struct("Graph").field("name", &self.name).field("nodes", &nodes).finish()
    }
}
