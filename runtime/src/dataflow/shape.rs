//! A job's operators and how they are wired, without their code.
//!
//! Checkpoints hold the shape, and number tasks and channels by its [`Layout`]. So the order in
//! which a layout lists them is part of the stored format.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use standfast_replication::{TaskId, TaskSpec, is_default};

use super::signature::Signature;
use crate::base::config::{Commit, Mode, Tuning};
use crate::base::data::{KEY_GROUPS, Part};

/// What heads a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Role {
    Source,
    /// Passes records on, and holds no state.
    Relay,
    Operator,
    Async,
    Sink,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Routing {
    /// Each sender has the fewest receivers that leave none idle.
    Forward,
    /// Each sender deals to all receivers in turn.
    Rebalance,
    Keyed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct OperatorShape {
    pub(crate) name: String,
    pub(crate) role: Role,
    pub(crate) routing: Routing,
    /// The operator at the other end of each input edge.
    pub(crate) inputs: Vec<usize>,
    /// The names of the steps fused to it.
    pub(crate) steps: Vec<String>,
    pub(crate) state_version: u32,
    /// The first of those versions that had its present keys and records.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) input_version: u32,
    pub(crate) parallelism: usize,
    pub(crate) mode: Mode,
    pub(crate) standbys: usize,
    /// Stored format 1 has none.
    pub(crate) signature: Option<Signature>,
    /// Whether it sends mail to all other actors and to itself, beside its edges.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) is_actor: bool,
}

impl OperatorShape {
    /// Whether it is a service that no stream leads to. An actor of its name goes on from its state and request keys.
    pub(crate) fn may_become_actor(&self) -> bool {
        !self.is_actor && self.role == Role::Operator && self.is_keyed() && self.inputs.is_empty()
    }

    pub(crate) fn is_keyed(&self) -> bool {
        self.routing == Routing::Keyed
    }

    /// The key groups whose event time a task keeps. Without keys, that is all of them.
    pub(crate) fn groups(&self, part: Part) -> Range<usize> {
        if self.is_keyed() { part.groups() } else { 0..KEY_GROUPS }
    }
}

/// All about a running job that its stored files depend on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub(crate) operators: Vec<OperatorShape>,
    pub(crate) commit: Commit,
    pub(crate) fuse: bool,
    /// Whether tasks have a journal beside their standbys.
    #[serde(default)]
    pub(crate) journal: bool,
    /// Whether the job answers requests or acknowledges pushes, which no source could repeat.
    #[serde(default)]
    pub(crate) answers: bool,
    /// The version of the program that runs it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) program: u32,
    /// Once the job has been reconfigured: the settings that hold in place of each node's own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) tuning: Option<Box<Tuning>>,
}

impl Shape {
    /// Whether the two differ at most in how tasks are protected, and in settings.
    pub(crate) fn has_tasks_of(&self, other: &Self) -> bool {
        let bare = |shape: &Self| {
            let mut shape = Self { journal: false, tuning: None, ..shape.clone() };
            for it in &mut shape.operators {
                (it.mode, it.standbys) = (Mode::None, 0);
            }
            shape
        };
        bare(self) == bare(other)
    }

    /// Whether journals hold all that every task does, so that the job never rolls back.
    pub(crate) fn is_journaled(&self) -> bool {
        self.journal || self.operators.iter().all(|it| it.mode.preset().journal)
    }

    /// What going back to a checkpoint could take back, for a message.
    pub(crate) fn at_stake(&self) -> Option<&'static str> {
        match (self.answers, self.commit) {
            (true, _) => Some("take back answers that were given"),
            (_, Commit::Replicated) => Some("repeat or contradict published output"),
            _ => None,
        }
    }

    pub(crate) fn find(&self, name: &str) -> Option<usize> {
        self.operators.iter().position(|operator| operator.name == name)
    }

    /// Whether the operator at `index` is the sequencer.
    pub(crate) fn is_sequencer(&self, index: usize) -> bool {
        index + 1 == self.operators.len() && self.operators[index].is_actor
    }

    /// The operators that are actors.
    pub(crate) fn actors(&self) -> impl Iterator<Item = usize> {
        (0..self.operators.len()).filter(|&index| self.operators[index].is_actor)
    }

    /// Whether the two differ in nothing but parallelism, modes, standbys and signatures.
    pub(crate) fn has_graph_of(&self, other: &Self) -> bool {
        self.first_difference(other).is_none()
    }

    /// The first operator at which they differ in more than that.
    pub(crate) fn first_difference<'a>(&'a self, other: &'a Self) -> Option<&'a str> {
        let bare = |operator: &OperatorShape| OperatorShape {
            parallelism: 1,
            mode: Mode::None,
            standbys: 0,
            signature: None,
            ..operator.clone()
        };
        let mut pairs = self.operators.iter().zip(&other.operators);
        let same = pairs.position(|(ours, theirs)| bare(ours) != bare(theirs));
        let same = same.unwrap_or(self.operators.len().min(other.operators.len()));
        self.operators.get(same).or(other.operators.get(same)).map(|operator| &*operator.name)
    }

    /// The first operator of the same graph whose types or parameters differ.
    #[cfg(feature = "cluster")]
    pub(crate) fn first_other_signature(&self, other: &Self) -> Option<&str> {
        let mut pairs = self.operators.iter().zip(&other.operators);
        pairs.find(|(ours, theirs)| ours.signature != theirs.signature).map(|(it, _)| &*it.name)
    }

    /// Whether this shape has the edge that is input `edge` of `other`'s operator `to`.
    pub(crate) fn has_edge(&self, other: &Self, to: usize, edge: usize) -> bool {
        let theirs = &other.operators[to];
        let Some(ours) = self.find(&theirs.name).map(|to| &self.operators[to]) else {
            return false;
        };
        let Some(from) = theirs.inputs.get(edge).map(|&from| &other.operators[from].name) else {
            return ours.is_actor;
        };
        let twins = theirs.inputs[..edge].iter().filter(|&&input| input == theirs.inputs[edge]);
        let mut edges = ours.inputs.iter().filter(|&&input| self.operators[input].name == *from);
        edges.nth(twins.count()).is_some()
    }
}

/// The operator that every job with actors has for its transactions. It is the last.
pub(crate) const SEQUENCER: &str = "sequencer";

/// The other end of a channel.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ChannelEnd {
    pub(crate) task: TaskId,
    /// The channel's number at that end.
    pub(crate) channel: usize,
    /// Which of the receiving operator's inputs this is. Those for mail come after the others.
    pub(crate) edge: usize,
    pub(crate) is_mail: bool,
}

#[derive(Debug)]
pub(crate) struct TaskLayout {
    pub(crate) operator: usize,
    pub(crate) part: Part,
    pub(crate) inputs: Vec<ChannelEnd>,
    pub(crate) outputs: Vec<ChannelEnd>,
}

/// The tasks and channels of a shape.
#[derive(Debug)]
pub(crate) struct Layout {
    pub(crate) tasks: Vec<TaskLayout>,
    /// The tasks of each operator.
    pub(crate) ranges: Vec<Range<usize>>,
}

impl Layout {
    pub(crate) fn new(shape: &Shape) -> Self {
        let mut layout = Self { tasks: Vec::new(), ranges: Vec::new() };
        for (index, operator) in shape.operators.iter().enumerate() {
            let first = layout.tasks.len();
            layout.tasks.extend((0..operator.parallelism).map(|part| TaskLayout {
                operator: index,
                part: Part::new(part, operator.parallelism),
                inputs: Vec::new(),
                outputs: Vec::new(),
            }));
            layout.ranges.push(first..layout.tasks.len());
        }
        for (index, operator) in shape.operators.iter().enumerate() {
            for (edge, &from) in operator.inputs.iter().enumerate() {
                layout.wire(from, index, (edge, false), operator.routing);
            }
            for (edge, from) in
                (operator.inputs.len()..).zip(shape.actors()).filter(|_| operator.is_actor)
            {
                layout.wire(from, index, (edge, true), Routing::Keyed);
            }
        }
        layout
    }

    fn wire(&mut self, from: usize, to: usize, (edge, is_mail): (usize, bool), routing: Routing) {
        let (senders, receivers) = (self.ranges[from].clone(), self.ranges[to].clone());
        let fewer = senders.len().min(receivers.len());
        for (i, sender) in senders.enumerate() {
            for (j, receiver) in receivers.clone().enumerate() {
                if routing != Routing::Forward || i % fewer == j % fewer {
                    let output = self.tasks[sender].outputs.len();
                    let input = self.tasks[receiver].inputs.len();
                    let link =
                        |task, channel| ChannelEnd { task: TaskId(task), channel, edge, is_mail };
                    self.tasks[sender].outputs.push(link(receiver, input));
                    self.tasks[receiver].inputs.push(link(sender, output));
                }
            }
        }
    }

    pub(crate) fn specs(&self, shape: &Shape) -> Vec<TaskSpec> {
        let spec = |task: &TaskLayout| {
            let operator = &shape.operators[task.operator];
            TaskSpec {
                mode: operator.mode.protocol(),
                followers: operator.standbys,
                journal: shape.journal,
            }
        };
        self.tasks.iter().map(spec).collect()
    }
}
