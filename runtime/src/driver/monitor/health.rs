//! Saying why a job makes no progress.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use standfast_replication::TaskId;

use super::{Health, State, TaskSnapshot, Wait};
use crate::engine::replica::{Blocker, Vitals};

/// Retries come at least once a second, so an error that is older than this has passed.
const RECENT: Duration = Duration::from_secs(3);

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
            problems.push("this node hears no supervisor: too few nodes, or no etcd".to_owned());
        } else if tasks.is_empty() {
            problems.push("the job is starting".to_owned());
        }
        for (task, (_, error)) in self.retries.iter().filter(|(_, (at, _))| self.now - *at < RECENT)
        {
            let who = task.as_ref().map_or("the job".to_owned(), ToString::to_string);
            problems.push(format!("{who} is retrying: {error}"));
        }
        if !tasks.is_empty() && self.checkpoint_overdue() > limit {
            let age = (self.now - self.checkpoint.1).as_secs();
            problems.push(format!("no checkpoint has completed for {age} s"));
        }
        let is_slow = self.recovering.is_some_and(|since| self.now - since > limit);
        for (index, task) in tasks.iter().enumerate() {
            if !vitals.contains_key(&TaskId(index)) {
                let list = if is_slow { &mut health.problems } else { &mut health.notes };
                list.push(format!("{} is starting or recovering on {}", task.name, task.primary));
            }
            if task.mode.protocol().has_followers() && task.standbys.is_empty() {
                health.notes.push(format!("{} has no standby in sync", task.name));
            }
        }
        health.problems.extend(self.bottlenecks(tasks, vitals));
        self.explain_watermarks(tasks, vitals, &mut health);
        health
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
            let is_sink = self.plan.task(end).outputs.is_empty();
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
