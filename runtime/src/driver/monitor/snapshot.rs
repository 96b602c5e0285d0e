//! A job at one moment, as the application sees it.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::Serialize;
use standfast_replication::{HostId, TaskId};

use super::State;
use crate::base::config::Mode;
use crate::base::event::{Checkpoint, Event, Report, TaskName};
use crate::base::meter::RequestSnapshot;
use crate::base::time::Timestamp;
use crate::dataflow::logic::ActorSnapshot;
use crate::dataflow::shape::Role;
use crate::engine::replica::{Blocker, Vitals};

/// What a job is doing. See [`Handle::snapshot`](crate::Handle::snapshot).
///
/// Figures of tasks are up to half a second old, and rates are those of the last second.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// The job's name.
    pub job: String,
    /// The [version](crate::Job::version) of the program that runs its tasks.
    pub version: u32,
    /// When the snapshot was taken.
    pub time: Timestamp,
    /// In a cluster: this node.
    pub node: Option<String>,
    /// In a cluster: the node that supervises, if this one hears any.
    pub supervisor: Option<String>,
    /// Whether the job makes progress, and why not.
    pub health: Health,
    /// The job's counts.
    pub report: Report,
    /// If every source knows how much of its input it has read: the least such share, from 0 to 1.
    pub progress: Option<f64>,
    /// Every task, sources first.
    pub tasks: Vec<TaskSnapshot>,
    /// The messages and transactions that the application has sent from this process.
    pub requests: Vec<RequestSnapshot>,
    /// The attempts at effects that this process has made.
    pub effects: Vec<RequestSnapshot>,
    /// The latest checkpoint since this start.
    pub checkpoint: Option<Checkpoint>,
    /// The time since that completed, or else since this start.
    pub checkpoint_age: Duration,
    /// How far output is behind input: the clock less the lowest watermark, or the longest time
    /// that a record has waited for a task or for an overdue checkpoint, whichever is greater.
    pub slack: Duration,
    /// The slack once a second, for the last five minutes.
    pub slack_history: Vec<(Timestamp, Duration)>,
    /// The share of time, from 0 to 1, in which the slack was within
    /// [`Config::monitor_slack`](crate::Config::monitor_slack).
    pub availability: f64,
    /// The last 200 checkpoints, and the last 200 failovers and other incidents, oldest first.
    pub timeline: Vec<(Timestamp, Event)>,
}

/// Whether a job makes progress.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Health {
    /// Why the job, or part of it, makes no progress. It is healthy if there is nothing here.
    pub problems: Vec<String>,
    /// What else an operator of the job would want to know.
    pub notes: Vec<String>,
}

/// One task of a [`Snapshot`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TaskSnapshot {
    /// Which task.
    pub name: TaskName,
    /// The operators that feed its operator.
    pub inputs: Vec<String>,
    /// How it is protected. This is the mode in force, which is `passive` if the task cannot run in the one that was set.
    pub mode: Mode,
    /// It rises with each failover.
    pub epoch: u64,
    /// The node that has its primary, or in one process the thread.
    pub primary: String,
    /// Those that have a follower in sync.
    pub standbys: Vec<String>,
    /// Those that have one that is catching up.
    pub joining: Vec<String>,
    /// How many entries its slowest follower, or its journal, has yet to confirm.
    pub standby_lag: u64,
    /// The records that it takes in.
    pub records_per_second: f64,
    /// The share of time, from 0 to 1, in which its primary works.
    pub busy: f64,
    /// The share of time in which it may not take input.
    pub backpressured: f64,
    /// Why it may not now.
    pub waits_for: Option<Wait>,
    /// The input that it has yet to process.
    pub queue_bytes: u64,
    /// The output that it keeps until that is acknowledged.
    pub outbox_bytes: u64,
    /// Its event time. Sources and sinks have none.
    pub watermark: Option<Timestamp>,
    /// Records that came too late.
    pub late: u64,
    /// Records that it set aside.
    pub dead_letters: u64,
    /// Keys, items and timers in its state. Deleted ones count until the next checkpoint. Of those
    /// on disk it is a rough count.
    pub state_rows: u64,
    /// For a source that knows, such as Kafka: how many records it had yet to read at its last read.
    pub source_lag: Option<u64>,
    /// For a source that knows, such as a file: the share of its input that it has read, from 0 to 1.
    pub progress: Option<f64>,
    /// The size of its state in the latest checkpoint.
    pub state_bytes: u64,
    /// For an operator: an estimate of its primary's state in memory.
    pub state_memory_bytes: Option<u64>,
    /// And what that has on disk.
    pub state_disk_bytes: Option<u64>,
    /// And the share of its lookups, from 0 to 1, that did not have to ask the disk, if it made any.
    pub state_hit_rate: Option<f64>,
    /// For an actor: its mailboxes, and the handlers that wait.
    pub actors: Option<ActorSnapshot>,
}

/// Why a task takes no input.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub enum Wait {
    /// This task has yet to process its output.
    Task(TaskName),
    /// Its standbys, or its journal, have yet to confirm its work.
    Standby,
    /// Only a checkpoint can free what it keeps.
    Checkpoint,
    /// Its destination is slow, its calls are all under way, or its operator is unavailable.
    Outside,
    /// Its table has yet to load, which ends when that input does.
    Table,
    /// The store is nearly full, and what is left is kept for the next checkpoint.
    Room,
    /// The job's actors hold more mail than their budget. The task handles mail, and takes no new work.
    Mail,
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Task(task) => task.fmt(f),
            Self::Standby => f.write_str("its standby or journal"),
            Self::Checkpoint => f.write_str("a checkpoint"),
            Self::Outside => f.write_str("the world outside the job"),
            Self::Room => f.write_str("room in the store, which is nearly full"),
            Self::Mail => f.write_str("the job's actors to work off their mail"),
            Self::Table => {
                f.write_str("the end of its table (one without an end must be `changing`)")
            }
        }
    }
}

impl State {
    pub(super) fn snapshot(
        &self,
        report: Report,
        requests: Vec<RequestSnapshot>,
        vitals: &BTreeMap<TaskId, Vitals>,
    ) -> Snapshot {
        let task = |task| self.task(task, vitals.get(&task).cloned().unwrap_or_default());
        let tasks: Vec<_> = (0..self.record.tasks.len()).map(TaskId).map(task).collect();
        let mut timeline: Vec<_> =
            self.checkpoints.iter().chain(&self.incidents).cloned().collect();
        timeline.sort_by_key(|(time, _)| *time);
        let (kept_up, all) = self.kept_up;
        let is_source = |&task: &usize| self.plan.operator(TaskId(task)).role == Role::Source;
        let shares: Option<Vec<_>> =
            (0..tasks.len()).filter(is_source).map(|it| tasks[it].progress).collect();
        Snapshot {
            job: self.plan.graph.name.clone(),
            version: self.plan.shape.program,
            time: self.plan.graph.wall.at(self.now),
            node: self.nodes.as_ref().map(|nodes| self.host(nodes.me)),
            supervisor: self.nodes.as_ref().and_then(|it| it.supervisor).map(|it| self.host(it)),
            health: self.health(&tasks, vitals),
            report,
            progress: shares.and_then(|shares| shares.into_iter().reduce(f64::min)),
            tasks,
            requests,
            effects: self.plan.graph.effect_meter.snapshot(),
            checkpoint: self.checkpoint.0.clone(),
            checkpoint_age: self.now - self.checkpoint.1,
            slack: self.slack_now(vitals),
            slack_history: self.slack.iter().copied().collect(),
            availability: if all.is_zero() { 1.0 } else { kept_up.div_duration_f64(all) },
            timeline,
        }
    }

    pub(super) fn host(&self, host: HostId) -> String {
        match &self.nodes {
            _ if host == HostId::NOWHERE => "no node".to_owned(),
            Some(nodes) => {
                nodes.names.get(&host).cloned().unwrap_or_else(|| format!("node {host}"))
            }
            None => format!("thread {host}"),
        }
    }

    fn task(&self, task: TaskId, vitals: Vitals) -> TaskSnapshot {
        let (plan, record) = (&self.plan, &self.record.tasks[task.0]);
        let (operator, trend) =
            (plan.operator(task), self.trends.get(&task).cloned().unwrap_or_default());
        let wait = |blocker| match blocker {
            Blocker::Task(task) => Wait::Task(plan.name(task)),
            Blocker::Followers => Wait::Standby,
            Blocker::Checkpoint => Wait::Checkpoint,
            Blocker::Outside => Wait::Outside,
            Blocker::Table => Wait::Table,
            Blocker::Room => Wait::Room,
            Blocker::Mail => Wait::Mail,
        };
        TaskSnapshot {
            name: plan.name(task),
            inputs: operator
                .inputs
                .iter()
                .map(|&it| plan.shape.operators[it].name.clone())
                .collect(),
            mode: Mode::of(record.spec.mode),
            epoch: record.epoch.0,
            primary: self.host(record.primary.host),
            standbys: record.in_sync.iter().map(|seat| self.host(seat.host)).collect(),
            joining: record.joining.iter().map(|joiner| self.host(joiner.seat.host)).collect(),
            standby_lag: vitals.uncommitted_entries,
            records_per_second: trend.records_per_second,
            busy: trend.busy,
            backpressured: trend.blocked,
            waits_for: vitals.blocker.map(wait),
            queue_bytes: vitals.queue_bytes,
            outbox_bytes: vitals.outbox_bytes,
            watermark: vitals.watermark,
            late: vitals.counters.late,
            dead_letters: vitals.counters.dead_letters,
            state_rows: vitals.state_rows,
            state_memory_bytes: vitals.usage.map(|it| it.memory_bytes),
            state_disk_bytes: vitals.usage.map(|it| it.disk_bytes),
            state_hit_rate: trend.hit_rate,
            source_lag: vitals.source_lag,
            progress: vitals.progress,
            state_bytes: record.chain.base_bytes + record.chain.added_bytes,
            actors: vitals.actors,
        }
    }
}
