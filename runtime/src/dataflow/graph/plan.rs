//! From a graph and settings to tasks. All that can be refused before a start is refused here.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use standfast_replication::{JobRecord, ReplicaId, Seat, TaskId};

use super::checks::check_graph;
use super::waiting::{may_block, reach};
use super::{Asked, Graph, Vertex, VertexId, VertexKind};
use crate::base::config::{Commit, Config, Mode, Overrides, variable_form};
use crate::base::data::Part;
use crate::base::error::{Result, excerpt, fail, suggest};
use crate::base::event::{DeadLetter, TaskName};
use crate::dataflow::endpoint::{Guarantee, JobGuarantee};
use crate::dataflow::flow::{AnyNext, Next, Tee, Timeless};
use crate::dataflow::logic::{Awaited, Logic, Setup};
use crate::dataflow::migration::Migration;
use crate::dataflow::shape::{ChannelEnd, Layout, OperatorShape, Role, Routing, Shape, TaskLayout};

/// Where a vertex's output goes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Consumer {
    Fused(VertexId),
    Edge { operator: usize, edge: usize },
}

/// A job that can run.
#[derive(Debug)]
pub struct Plan {
    pub(crate) graph: Arc<Graph>,
    pub(crate) config: Config,
    pub(crate) shape: Shape,
    pub(crate) layout: Layout,
    /// The vertex that heads each operator.
    pub(super) heads: Vec<VertexId>,
    pub(super) consumers: Vec<Vec<Consumer>>,
}

impl Plan {
    /// Checks `graph` and `config` against each other.
    pub fn new(graph: Arc<Graph>, config: Config) -> Result<Self> {
        config.check()?;
        check_graph(&graph)?;
        let mut plan = Self::group(graph, config);
        plan.settle_operators()?;
        plan.settle_commit()?;
        plan.layout = Layout::new(&plan.shape);
        Ok(plan)
    }

    /// As [`Self::new`], for settings that are to hold on every node.
    pub(crate) fn retuned(graph: Arc<Graph>, config: Config) -> Result<Self> {
        let mut plan = Self::new(graph, config)?;
        plan.shape.tuning = Some(Box::new(plan.config.tuning()));
        Ok(plan)
    }

    /// The version of the program that this process has.
    pub fn version(&self) -> u32 {
        self.graph.version
    }

    /// The graph in a form that does not depend on any setting.
    #[cfg(feature = "cluster")]
    pub(crate) fn fused_shape(&self) -> Shape {
        Self::group(self.graph.clone(), Config::new()).shape
    }

    /// Groups vertices into operators: each a head, with steps fused to it.
    pub(super) fn group(graph: Arc<Graph>, config: Config) -> Self {
        let answers = |vertex: &Vertex| match vertex.asked {
            Some(Asked::Requests) => true,
            Some(Asked::Pushes) => config.clustered().is_some(),
            Some(Asked::Output) | None => false,
        };
        let answers = graph.vertices.iter().any(answers);
        let mut shape = Shape {
            operators: Vec::new(),
            commit: Commit::Checkpoint,
            fuse: config.fuse,
            journal: config.has_journal(answers),
            answers,
            program: graph.version,
            tuning: None,
        };
        let (mut heads, mut operator_of) = (Vec::new(), Vec::<usize>::new());
        let mut consumers = vec![Vec::new(); graph.vertices.len()];
        for (index, vertex) in graph.vertices.iter().enumerate() {
            let role = match &vertex.kind {
                VertexKind::Head(role, _) => *role,
                VertexKind::Step(_, Some(_)) if !config.fuse => Role::Relay,
                VertexKind::Step(..) => {
                    let before = vertex.inputs[0];
                    consumers[before.0].push(Consumer::Fused(VertexId(index)));
                    shape.operators[operator_of[before.0]].steps.push(vertex.name.clone());
                    operator_of.push(operator_of[before.0]);
                    continue;
                }
            };
            let operator = shape.operators.len();
            for (edge, input) in vertex.inputs.iter().enumerate() {
                consumers[input.0].push(Consumer::Edge { operator, edge });
            }
            let (state_version, input_version) =
                Migration::versions(graph.migrations.get(&vertex.name));
            shape.operators.push(OperatorShape {
                name: vertex.name.clone(),
                role,
                routing: vertex.wire.routing,
                inputs: vertex.inputs.iter().map(|input| operator_of[input.0]).collect(),
                steps: Vec::new(),
                state_version,
                input_version,
                parallelism: 1,
                mode: config.mode,
                standbys: 0,
                signature: Some(vertex.signature.clone()),
                is_actor: vertex.is_actor,
            });
            heads.push(VertexId(index));
            operator_of.push(operator);
        }
        if let Some(letters) = graph.letters {
            wire_letters(&mut shape, operator_of[letters.0]);
        }
        Self { layout: Layout::new(&shape), graph, config, shape, heads, consumers }
    }

    fn overrides(&self) -> Result<Vec<Overrides>> {
        let names = || self.shape.operators.iter().map(|operator| &operator.name);
        let mut all = vec![Overrides::default(); self.heads.len()];
        for (name, overrides) in &self.config.operators {
            let spelled = || names().position(|known| variable_form(known) == *name);
            let Some(operator) = self.shape.find(name).or_else(spelled) else {
                let origin = overrides.origin.as_deref().unwrap_or("settings");
                let (name, nearest) = (excerpt(name, 100), suggest(name, names()));
                fail!(Config, "{origin}: the job has no operator `{name}`{nearest}");
            };
            // Both spellings are there if the builder named the operator after variables did.
            let known = &all[operator];
            let is_later = self.shape.find(name).is_some();
            all[operator] = if is_later { overrides.over(known) } else { known.over(overrides) };
        }
        if let Some(name) =
            self.graph.migrations.keys().find(|name| self.shape.find(name).is_none())
        {
            fail!(Graph, "a migration names no operator: `{name}`{}", suggest(name, names()));
        }
        Ok(all)
    }

    fn settle_operators(&mut self) -> Result<()> {
        for (index, overrides) in self.overrides()?.into_iter().enumerate() {
            let settled = self.settle(index, &overrides);
            let operator = &mut self.shape.operators[index];
            (operator.parallelism, operator.mode, operator.standbys) =
                settled.map_err(|error| error.in_operator(&operator.name))?;
        }
        Ok(())
    }

    fn settle(&self, index: usize, overrides: &Overrides) -> Result<(usize, Mode, usize)> {
        let (config, operator) = (&self.config, &self.shape.operators[index]);
        let vertex = &self.graph.vertices[self.heads[index].0];
        let upstream = vertex.inputs.iter().zip(&operator.inputs);
        let usual = match (operator.role, operator.routing) {
            (Role::Source, _) if vertex.parallel => config.parallelism,
            _ if self.shape.is_sequencer(index) => 1,
            _ if vertex.asked == Some(Asked::Output) || vertex.orders_updates => 1,
            // Staying as narrow as its input keeps each sender's records in order.
            (_, Routing::Forward) => {
                upstream.map(|(_, &from)| self.shape.operators[from].parallelism).min().unwrap_or(1)
            }
            _ => config.parallelism,
        };
        let parallelism = overrides.parallelism.unwrap_or(usual);
        let migrations =
            || self.graph.migrations.get(&operator.name).into_iter().flat_map(|all| all.values());
        if migrations().any(|it| it.keys.is_some())
            && (operator.role != Role::Operator || !operator.is_keyed())
        {
            fail!(Graph, "it keeps no state by key, so `migrate_keys` would do nothing");
        }
        if operator.is_actor && migrations().any(|it| it.keys.is_some() || it.records.is_some()) {
            fail!(
                Graph,
                "other actors hold its keys and messages, so those cannot be migrated; for a message that \
                 changes, add a new type, and keep the handler of the old"
            );
        }
        if migrations().any(|it| it.is_for_windows) && !vertex.signature.traits.has_panes {
            fail!(
                Graph,
                "it keeps no aggregates of windows, so `migrate_windows` would do nothing"
            );
        }
        if operator.role == Role::Source && !vertex.parallel && parallelism > 1 {
            fail!(Config, "this source cannot be split, so its parallelism must be 1");
        }
        if vertex.asked == Some(Asked::Output) && parallelism > 1 {
            fail!(Config, "a reader has one order of records, so its parallelism must be 1");
        }
        if self.shape.is_sequencer(index) && parallelism > 1 {
            fail!(Config, "it gives transactions their one order, so its parallelism must be 1");
        }
        if vertex.orders_updates && parallelism > 1 {
            fail!(
                Config,
                "it takes updates without their key, and only one task keeps those in order; to \
                 write them in parallel, end the stream with `apply`"
            );
        }

        // What touches the outside world cannot be computed again from its input. Nothing could send
        // requests again to a successor that has only decisions, and a journal cannot do with those alone.
        let outside = matches!(operator.role, Role::Source | Role::Async | Role::Sink)
            || vertex.asked.is_some_and(|asked| asked != Asked::Requests);
        let mode = match overrides.mode.unwrap_or(config.mode) {
            mode if outside && mode.preset().entries.has_decisions() => Mode::Passive,
            mode if mode.preset().needs_input_resent()
                && (vertex.asked.is_some() || self.shape.journal) =>
            {
                Mode::Passive
            }
            mode => mode,
        };
        let standbys = overrides.standbys.unwrap_or(config.standbys);
        config.check_mode(mode, standbys)?;
        if mode == Mode::None && self.shape.answers && !config.accept_rollback {
            fail!(
                Config,
                "with mode `none`, its failure would take back answers that the job has given; \
                 use another mode, or `output.accept_rollback`"
            );
        }
        Ok((parallelism, mode, if mode.preset().has_followers() { standbys } else { 0 }))
    }

    fn settle_commit(&mut self) -> Result<()> {
        let exposed = self.shape.operators.iter().find(|it| !it.mode.preset().can_fail_over());
        self.shape.commit = match (self.config.commit, exposed) {
            (Some(Commit::Replicated), Some(operator)) => fail!(
                Config,
                "`commit = \"replicated\"` needs every task to be protected, but `{}` has mode `none`",
                operator.name
            ),
            (Some(commit), _) => commit,
            (None, None) if self.config.store.is_none() => Commit::Replicated,
            (None, _) => Commit::Checkpoint,
        };
        Ok(())
    }

    /// Logs the operators that run in another mode than the one that is set for them.
    pub(crate) fn log_modes(&self) {
        let overrides = if self.heads.is_empty() { Ok(Vec::new()) } else { self.overrides() };
        for (operator, overrides) in self.shape.operators.iter().zip(overrides.unwrap_or_default())
        {
            let (set, name) = (overrides.mode.unwrap_or(self.config.mode), &operator.name);
            if set.preset().entries.has_decisions() && operator.mode == Mode::Passive {
                let message =
                    format!("`{name}` cannot run in the mode `{set}`, and runs as `passive`");
                match operator.is_keyed() || overrides.mode.is_some() {
                    true => tracing::warn!("{message}"),
                    false => tracing::info!("{message}"),
                }
            }
        }
    }

    /// Whether the records of `task` may come from an actor.
    pub(crate) fn follows_actor(&self, task: TaskId) -> bool {
        let operators = &self.shape.operators;
        let upstream = reach(vec![self.task(task).operator], |it| operators[it].inputs.clone());
        upstream.into_iter().any(|it| operators[it].is_actor)
    }

    /// Whether the records that `task` takes may end at an actor.
    pub(crate) fn leads_to_actor(&self, task: TaskId) -> bool {
        let operators = &self.shape.operators;
        let actors = Vec::from_iter((0..operators.len()).filter(|&it| operators[it].is_actor));
        reach(actors, |it| operators[it].inputs.clone()).contains(&self.task(task).operator)
    }

    /// Whether going back to a checkpoint could take back output or answers.
    pub fn dreads_rollback(&self) -> bool {
        self.shape.at_stake().is_some()
    }

    /// Whether the job answers requests, or acknowledges pushes.
    pub fn answers(&self) -> bool {
        self.shape.answers
    }

    /// How long a failing source or sink is retried. An outage must not end a service beside it.
    pub(crate) fn retry_limit(&self) -> Duration {
        match self.config.retry_for {
            None if self.graph.has_service() => Duration::MAX,
            _ => self.config.retry_limit(),
        }
    }

    /// The operators whose parallelism may be set freely.
    pub fn scalable(&self) -> Vec<String> {
        let is_scalable = |&(index, it): &(usize, &OperatorShape)| {
            it.routing != Routing::Forward && !self.shape.is_sequencer(index)
        };
        let scalable = self.shape.operators.iter().enumerate().filter(is_scalable);
        scalable.map(|(_, operator)| operator.name.clone()).collect()
    }

    /// How many hosts it takes to keep a task's replicas apart.
    pub fn hosts_needed(&self) -> usize {
        1 + self.shape.operators.iter().map(|operator| operator.standbys).max().unwrap_or(0)
    }

    pub(crate) fn task(&self, task: TaskId) -> &TaskLayout {
        &self.layout.tasks[task.0]
    }

    pub(crate) fn operator(&self, task: TaskId) -> &OperatorShape {
        &self.shape.operators[self.task(task).operator]
    }

    /// What today's program has at the head of `task`. The shape may be that of an earlier one.
    pub(crate) fn head(&self, task: TaskId) -> &Vertex {
        &self.graph.vertices[self.heads[self.task(task).operator].0]
    }

    pub(crate) fn awaited(&self, task: TaskId) -> Awaited {
        let (TaskLayout { inputs, operator, .. }, head) = (self.task(task), self.head(task));
        if head.awaited == 0 {
            return Awaited::default();
        }
        let first = inputs.partition_point(|it| it.edge < head.inputs.len() - head.awaited);
        let awaited: Vec<_> =
            self.heads.iter().map(|it| self.graph.vertices[it.0].awaited).collect();
        Awaited {
            channels: first..inputs.len(),
            may_block: may_block(&self.shape, &awaited, *operator),
        }
    }

    /// Whether `task` has rows that could go to the disk.
    pub(crate) fn may_spill(&self, task: TaskId) -> bool {
        self.operator(task).role == Role::Operator
    }

    /// Whether it is likely to. The default budget is seldom reached.
    pub(crate) fn will_spill(&self, task: TaskId) -> bool {
        self.may_spill(task)
            && (self.config.state_memory.is_some() || self.graph.budget.has_spilled())
    }

    /// The operator that dead letters go to.
    pub(super) fn collector(&self) -> Option<usize> {
        self.heads.iter().position(|&head| Some(head) == self.graph.letters)
    }

    /// The replicas that exchange messages with the one in `seat`.
    pub fn peers_of(&self, record: &JobRecord, task: TaskId, seat: Seat) -> BTreeSet<ReplicaId> {
        let (own, layout) = (&record.tasks[task.0], self.task(task));
        if seat != own.primary {
            return BTreeSet::from([own.primary.replica]);
        }
        let links = layout.inputs.iter().chain(&layout.outputs);
        let neighbours = links.map(|link| record.tasks[link.task.0].primary);
        neighbours.chain(own.seats().skip(1)).map(|seat| seat.replica).collect()
    }

    /// The name of a task.
    pub fn name(&self, task: TaskId) -> TaskName {
        TaskName::from((self.operator(task).name.as_str(), self.task(task).part.index()))
    }

    /// The names of all tasks.
    pub fn names(&self) -> Vec<TaskName> {
        (0..self.layout.tasks.len()).map(|task| self.name(TaskId(task))).collect()
    }

    /// The names of the actors, with the sequencer.
    pub(crate) fn actors(&self) -> impl Iterator<Item = &str> {
        self.shape.actors().map(|index| &*self.shape.operators[index].name)
    }

    pub(crate) fn tasks_of(&self, operator: &str) -> Result<std::ops::Range<usize>> {
        match self.shape.find(operator) {
            Some(index) => Ok(self.layout.ranges[index].clone()),
            None => {
                let nearest = suggest(operator, self.shape.operators.iter().map(|op| &op.name));
                fail!(Request, "the job has no operator `{}`{nearest}", excerpt(operator, 100))
            }
        }
    }

    /// The task of `operator` that has this key group.
    pub(crate) fn owner_of(&self, operator: &str, group: usize) -> Result<TaskId> {
        let tasks = self.tasks_of(operator)?;
        Ok(TaskId(tasks.start + Part::owner_of(group, tasks.len())))
    }

    /// The task of this name.
    pub fn find(&self, name: &TaskName) -> Result<TaskId> {
        let mut tasks = self.tasks_of(name.operator())?;
        let count = tasks.len();
        match tasks.nth(name.index()) {
            Some(task) => Ok(TaskId(task)),
            None => fail!(Request, "there is no task {name}; the operator has {count}"),
        }
    }

    /// The weakest guarantee of any part of the job, and what that part is.
    pub(crate) fn guarantee(&self) -> JobGuarantee {
        let is_exposed = self.shape.at_stake().is_some() && !self.shape.is_journaled();
        let cure = if self.shape.answers { "replication.journal" } else { "output.commit" };
        let settings = [
            is_exposed.then_some((Guarantee::ExactlyOnceUntilRollback, cure)),
            self.config
                .store
                .is_none()
                .then_some((Guarantee::ExactlyOnceInProcess, "checkpoint.store")),
        ];
        // Its memory of what it delivered does not move with its task.
        let across_nodes = |guarantee| match (guarantee, self.config.clustered()) {
            (Guarantee::ExactlyOnceInProcess, Some(_)) => Guarantee::AtLeastOnce,
            _ => guarantee,
        };
        let vertices = self.graph.vertices.iter();
        let vertices =
            vertices.map(|vertex| (across_nodes(vertex.guarantee), vertex.name.as_str()));
        let weakest = settings.into_iter().flatten().chain(vertices).min_by_key(|part| part.0);
        let weakest = weakest.filter(|(level, _)| *level < Guarantee::ExactlyOnce);
        let level = weakest.map_or(Guarantee::ExactlyOnce, |(level, _)| level);
        JobGuarantee { level, limited_by: weakest.map(|(_, part)| part.to_owned()) }
    }

    /// A task's logic with empty state, and the outlet for its dead letters.
    pub(crate) fn build(&self, task: TaskId, job: u64) -> (Box<dyn Logic>, Next<DeadLetter>) {
        let layout = self.task(task);
        let head = self.heads[layout.operator];
        let vertex = &self.graph.vertices[head.0];
        let setup = Setup {
            name: &vertex.name,
            config: &self.config,
            commit: self.shape.commit,
            keyed: vertex.wire.routing == Routing::Keyed,
            timed: self.graph.timed,
            idle_after: vertex.idle_after,
            part: layout.part,
            outputs: layout.outputs.len(),
            mail: self
                .shape
                .actors()
                .map(|to| self.channels(layout, |end| end.is_mail, to))
                .collect(),
            loses_letters: self.graph.letters.is_some() && self.operator(task).signature.is_none(),
            job,
            job_name: &self.graph.name,
            effect_meter: &self.graph.effect_meter,
            awaited: self.awaited(task),
            retry_for: self.retry_limit(),
            is_built_in: vertex.signature.is_built_in(),
        };
        let next = self.consumers_of(head, layout);
        let logic = match &vertex.kind {
            VertexKind::Head(_, logic) => logic(&setup, next),
            VertexKind::Step(step, relay) => {
                let relay = relay.as_ref().expect("only a step with a relay heads a task");
                relay(&setup, step(&vertex.name, next))
            }
        };
        let collector = self.collector().and_then(|operator| {
            let inputs = &self.shape.operators[operator].inputs;
            let edge = inputs.iter().position(|&from| from == layout.operator)?;
            let edge = self.edge(layout, operator, edge).typed();
            // A sink keeps no event time.
            Some(if vertex.role() == Some(Role::Sink) {
                Box::new(Timeless::new(edge))
            } else {
                edge
            })
        });
        (logic, collector.unwrap_or_else(|| Box::new(Tee(Vec::new()))))
    }

    fn consumers_of(&self, vertex: VertexId, task: &TaskLayout) -> AnyNext {
        let consumer = |&consumer: &Consumer| match consumer {
            Consumer::Edge { operator, edge } => self.edge(task, operator, edge),
            Consumer::Fused(id) => match &self.graph.vertices[id.0] {
                Vertex { name, kind: VertexKind::Step(step, _), .. } => {
                    step(name, self.consumers_of(id, task))
                }
                _ => unreachable!("only steps are fused"),
            },
        };
        (self.graph.vertices[vertex.0].tee)(self.consumers[vertex.0].iter().map(consumer).collect())
    }

    fn edge(&self, task: &TaskLayout, operator: usize, edge: usize) -> AnyNext {
        let channels = self.channels(task, |end| end.edge == edge, operator);
        (self.graph.vertices[self.heads[operator].0].wire.edge)(channels)
    }

    /// The output channels of `task` that lead to `operator`, and that `pick` picks. They are consecutive.
    fn channels(
        &self,
        task: &TaskLayout,
        pick: impl Fn(&ChannelEnd) -> bool,
        operator: usize,
    ) -> std::ops::Range<usize> {
        let is_one = |end: &ChannelEnd| self.task(end.task).operator == operator && pick(end);
        let first = task.outputs.iter().position(is_one).unwrap_or_default();
        first..first + task.outputs[first..].iter().take_while(|end| is_one(end)).count()
    }
}

/// Feeds `collector` from every operator that it does not feed.
fn wire_letters(shape: &mut Shape, collector: usize) {
    let mut downstream = BTreeSet::from([collector]);
    let mut senders = Vec::new();
    for (index, operator) in shape.operators.iter().enumerate() {
        if operator.inputs.iter().any(|input| downstream.contains(input)) {
            downstream.insert(index);
        } else if index != collector {
            senders.push(index);
        }
    }
    shape.operators[collector].inputs = senders;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{IterSource, Job};

    #[test]
    fn the_builder_overrides_an_operators_variables_key_by_key() {
        let job = Job::new("test");
        let numbers = job.source("numbers", IterSource::new(0..1));
        numbers.key_by(|&n: &u8| n).deduplicate("first-seen").for_each("end", drop);
        // So `STANDFAST_OPERATORS_FIRST_SEEN_…` is kept while no setting has the real name.
        let config = Config::new()
            .operator_parallelism("FIRST_SEEN", 3)
            .operator_mode("FIRST_SEEN", Mode::None)
            .operator_mode("first-seen", Mode::Active);
        let plan = Plan::new(Arc::new(job.take_graph()), config).unwrap();
        let operator = &plan.shape.operators[1];
        assert_eq!((operator.parallelism, operator.mode), (3, Mode::Active));
    }
}
