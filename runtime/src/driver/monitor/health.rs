//! Saying why a job makes no progress.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use standfast_replication::{HostId, TaskId};

use super::{Health, State, TaskSnapshot, Wait};
use crate::dataflow::shape::Role;
use crate::engine::replica::{Blocker, Vitals};

/// Retries come at least once a second, so an error that is older than this has passed.
const RECENT: Duration = Duration::from_secs(3);

/// A checkpoint that is later than this may mean that the store is away.
const LATE: Duration = Duration::from_millis(500);

const RETRYING: &str = "is retrying";

/// Writes each problem to the log when it begins.
#[derive(Default)]
pub(super) struct ProblemLog {
    /// The last problems, without their figures, and whether each has been written.
    known: BTreeMap<String, bool>,
}

impl ProblemLog {
    /// One that is in two samples is no longer a start or a failover. Retries log themselves.
    pub(super) fn sample(&mut self, health: &Health) {
        let before = std::mem::take(&mut self.known);
        for problem in health.problems.iter().filter(|it| !it.contains(RETRYING)) {
            let kind = problem.replace(|it: char| it.is_ascii_digit(), "");
            if before.get(&kind) == Some(&false) {
                tracing::warn!("{problem}");
            }
            self.known.insert(kind.clone(), before.contains_key(&kind));
        }
    }
}

impl State {
    pub(super) fn health(
        &self,
        tasks: &[TaskSnapshot],
        vitals: &BTreeMap<TaskId, Vitals>,
    ) -> Health {
        let mut health = Health::default();
        if let Some(ended) = &self.ended {
            health.problems.push(ended.clone());
            return health;
        }
        let (problems, limit) = (&mut health.problems, self.plan.config.monitor_slack);
        if self.nodes.as_ref().is_some_and(|nodes| nodes.supervisor.is_none()) {
            let known = self.nodes.as_ref().map_or(0, |nodes| nodes.names.len());
            let wanted = self.plan.config.clustered().map_or(0, |cluster| cluster.min_nodes);
            problems.push(format!(
                "this node hears no supervisor: too few nodes, or no etcd (nodes known: {known}; \
                 `cluster.min_nodes`: {wanted})"
            ));
        } else if tasks.is_empty() {
            problems.push("the job is starting".to_owned());
        }
        for (task, (_, error)) in self.retries.iter().filter(|(_, (at, _))| self.now - *at < RECENT)
        {
            let who = task.as_ref().map_or("the job".to_owned(), ToString::to_string);
            // An async operator or an actor works on while some of its calls are repeated.
            let id = task.as_ref().and_then(|name| self.plan.find(name).ok());
            let is_routine = id
                .map(|id| self.plan.operator(id))
                .is_some_and(|it| it.role == Role::Async || it.is_actor);
            let list = if is_routine { &mut health.notes } else { &mut *problems };
            list.push(format!("{who} {RETRYING}: {error}"));
        }
        if !tasks.is_empty() && self.checkpoint_overdue() > limit {
            let age = (self.now - self.checkpoint.1).as_secs();
            problems.push(format!("no checkpoint has completed for {age} s"));
        }
        if self.checkpoint_overdue() > LATE
            && self.recovering.is_none()
            && self.record.tasks.iter().any(|it| it.is_on_disks())
        {
            let age = (self.now - self.checkpoint.1).as_secs_f64();
            health.notes.push(format!(
                "no checkpoint has reached the store for {age:.1} s; the job goes on with its journals on disk, \
                 until they fill `journal.limit`"
            ));
        }
        let is_slow = self.recovering.is_some_and(|since| self.now - since > limit);
        for (index, task) in tasks.iter().enumerate() {
            if self.record.tasks[index].awaits_disk() {
                health.notes.push(format!("{} waits for a disk that has its journal", task.name));
                continue;
            }
            if !vitals.contains_key(&TaskId(index)) {
                let list = if is_slow { &mut health.problems } else { &mut health.notes };
                list.push(format!("{} is starting or recovering on {}", task.name, task.primary));
            }
            if let Some(wait @ Wait::Room) = &task.waits_for {
                health.problems.push(format!("{} waits for {wait}", task.name));
            }
            let waiting = task.actors.iter().flat_map(|it| &it.longest_waiting);
            health.problems.extend(waiting.filter_map(|it| {
                let (actor, reason) = (task.name.operator(), it.held.as_ref()?);
                Some(format!(
                    "{actor} {} is held, as the program does not fit its handler of `{}`: {reason}",
                    it.key, it.message
                ))
            }));
            if let Some(actors) = &task.actors
                && (actors.mailbox_bytes >= self.plan.config.mail_budget_bytes() as u64
                    || actors.waiting_bytes >= self.plan.config.waiting_budget_bytes() as u64)
            {
                health.notes.push(format!(
                    "{} has too much mail or too many waiting handlers, so new work for all actors waits",
                    task.name
                ));
            }
            if task.mode.preset().has_followers() && task.standbys.is_empty() {
                health.notes.push(format!("{} has no standby in sync", task.name));
            }
        }
        health.notes.extend(self.memory_warning.iter().chain(&self.change).cloned());
        let (running, own) = (self.plan.shape.program, self.plan.graph.version);
        if running != own {
            health.notes.push(format!("the job runs version {running} of the program, so this node, which has {own}, runs no task"));
        }
        health.problems.extend(self.bottlenecks(tasks, vitals));
        health.notes.extend(self.explain_clocks());
        let graph = &self.plan.graph;
        health.problems.extend(graph.budget.trouble());
        // A service goes on without an input, so only a pipeline is stalled by one.
        let list = if graph.has_service() { &mut health.notes } else { &mut health.problems };
        list.extend(graph.ports.iter().filter_map(|port| port.complaint()));
        self.explain_watermarks(tasks, vitals, &mut health);
        health
    }

    pub(super) fn explain_clocks(&self) -> Vec<String> {
        let explain = |&(host, ahead_ms): &(HostId, i64)| {
            let span =
                humantime::format_duration(Duration::from_secs(ahead_ms.unsigned_abs() / 1000));
            let way = if ahead_ms > 0 { "ahead of" } else { "behind" };
            format!(
                "the clock of node `{}` is {span} {way} the cluster's, and is not used",
                self.host(host)
            )
        };
        self.wrong_clocks.iter().map(explain).collect()
    }

    /// Follows each task whose output has waited too long to where the waiting ends.
    fn bottlenecks(
        &self,
        tasks: &[TaskSnapshot],
        vitals: &BTreeMap<TaskId, Vitals>,
    ) -> BTreeSet<String> {
        let next = |task: &TaskId| match vitals.get(task)?.blocker? {
            Blocker::Task(next) => Some(next),
            _ => None,
        };
        let late = vitals.iter().filter(|(_, it)| it.delay > self.plan.config.monitor_slack);
        let ends = late.filter_map(|(&task, _)| std::iter::successors(Some(task), next).last());
        let explain = |end: TaskId| {
            let TaskSnapshot { name, waits_for, .. } = &tasks[end.0];
            let is_late =
                vitals.get(&end).is_some_and(|it| it.delay > self.plan.config.monitor_slack);
            let is_sink = self.plan.operator(end).role == Role::Sink;
            match waits_for.clone().or((is_late && is_sink).then_some(Wait::Outside)) {
                Some(wait) => format!("{name} holds the job up: it waits for {wait}"),
                None if is_late => format!("the output of {name} is not being taken"),
                None => format!("{name} holds the job up: it cannot keep up with its input"),
            }
        };
        ends.map(explain).collect()
    }

    /// Follows each watermark that stands still back to its source.
    fn explain_watermarks(
        &self,
        tasks: &[TaskSnapshot],
        vitals: &BTreeMap<TaskId, Vitals>,
        health: &mut Health,
    ) {
        let is_still = |task: &TaskId| {
            let trend = self.trends.get(task).filter(|_| self.plan.graph.timed);
            trend.is_some_and(|trend| self.now - trend.advanced > self.plan.config.monitor_slack)
        };
        let slowest = |task: TaskId| vitals.get(&task)?.slowest;
        let mut holders = BTreeMap::<TaskId, (TaskId, bool)>::new();
        for &task in vitals.keys().filter(|it| is_still(it) && self.plan.operator(**it).is_keyed())
        {
            let chain: Vec<_> = std::iter::successors(slowest(task), |it| slowest(it.0)).collect();
            if let Some(&(source, _)) = chain.last() {
                holders.entry(source).or_insert((task, false)).1 |= chain.iter().any(|it| it.1);
            } else if let TaskSnapshot { name, watermark: Some(at), .. } = &tasks[task.0] {
                health.notes.push(format!(
                    "all input of {name} is idle, so its windows and timers wait at the watermark \
                     {at}; `Watermarks::advance_after` lets time go on"
                ));
            }
        }
        for (source, (task, others_are_ahead)) in holders {
            let (source, task) = (&tasks[source.0].name, &tasks[task.0]);
            let at = task.watermark.map_or("its start".to_owned(), |time| time.to_string());
            let held = format!("the source {source} holds the watermark of {} at {at}", task.name);
            match others_are_ahead {
                true => health.problems.push(held + ", while other input is ahead"),
                false => health.notes.push(held),
            }
        }
    }
}
