//! The plan of a generation whose shape is given, as it was stored or as a supervisor has sent it.

use standfast_replication::TaskId;

use super::plan::Plan;
use crate::base::config::Config;
use crate::dataflow::shape::{Layout, Role, Shape};

impl Plan {
    fn config_for(&self, shape: &Shape) -> Config {
        shape
            .tuning
            .iter()
            .fold(self.config.clone().fuse(shape.fuse), |config, it| config.tuned(it))
    }

    /// The plan of a generation that has `shape`. If another version of the program runs that, no
    /// task can be built from it.
    pub(crate) fn of_generation(&self, shape: &Shape) -> Option<Self> {
        if shape.program == self.graph.version {
            return self.in_shape(shape);
        }
        let (graph, config, layout) =
            (self.graph.clone(), self.config_for(shape), Layout::new(shape));
        Some(Self {
            graph,
            config,
            shape: shape.clone(),
            layout,
            heads: Vec::new(),
            consumers: Vec::new(),
        })
    }

    /// This program with the settings of `shape`, if that is a shape of the same graph.
    pub(crate) fn in_shape(&self, shape: &Shape) -> Option<Self> {
        let mut plan = Self::group(self.graph.clone(), self.config_for(shape));
        // In stored format 1, sinks had no dead letters.
        if let Some(collector) =
            plan.collector().filter(|_| shape.operators.iter().any(|it| it.signature.is_none()))
        {
            let operators = &mut plan.shape.operators;
            let senders = operators[collector].inputs.iter().copied();
            operators[collector].inputs =
                senders.filter(|&it| operators[it].role != Role::Sink).collect();
        }
        plan.restore_services(shape);
        plan.shape.has_graph_of(shape).then(|| {
            plan.shape = Shape { program: self.graph.version, ..shape.clone() };
            plan.layout = Layout::new(shape);
            plan
        })
    }

    /// Gives the actors that are services in `old` the channels that they have there, so that their journals
    /// can be replayed.
    fn restore_services(&mut self, old: &Shape) {
        for (ours, theirs) in self.shape.operators.iter_mut().zip(&old.operators) {
            ours.is_actor &= !theirs.may_become_actor();
        }
        let last = self.shape.operators.len().saturating_sub(1);
        if self.shape.actors().eq([last]) {
            self.shape.operators.pop();
            self.heads.pop();
            for operator in &mut self.shape.operators {
                operator.inputs.retain(|&input| input != last);
            }
        }
    }

    /// Whether `task` is an actor's, and some actor has the shape of a service. It then only waits for the next generation.
    pub(crate) fn is_stopgap_for(&self, task: TaskId) -> bool {
        self.head(task).is_actor && self.shape.actors().count() < self.graph.actor_count
    }
}
