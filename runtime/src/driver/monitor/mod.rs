//! Seeing what a job is doing.
//!
//! Primaries and the main thread write to a board, and anyone can read a snapshot off it. Reading
//! asks nothing of the job, so it works best when the job is stuck.

mod export;
mod health;
mod probes;
mod snapshot;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use parking_lot::Mutex;
use standfast_replication::{Fence, HostId, JobRecord, TaskId, Time};

use self::export::Exporter;
use self::health::ProblemLog;
use self::probes::Probes;

pub use self::snapshot::{Health, Snapshot, TaskSnapshot, Wait};
use crate::base::config::Commit;
use crate::base::error::Error;
use crate::base::event::{Checkpoint, DeadLetter, Event, Report, TaskName};
use crate::base::meter::RequestMeter;
use crate::base::time::Timestamp;
use crate::dataflow::graph::Plan;
use crate::dataflow::logic::Counters;
use crate::engine::node::Nodes;
use crate::engine::replica::Vitals;

const SAMPLE_PERIOD: Duration = Duration::from_secs(1);
const MOST_SAMPLES: usize = 300;
/// Of checkpoints, and again of other events, so that the one kind does not crowd out the other.
const MOST_EVENTS: usize = 200;
const MOST_LETTERS: usize = 100;

/// How a task changed over the last sample period.
#[derive(Clone, Default)]
struct Trend {
    last: Vitals,
    records_per_second: f64,
    busy: f64,
    blocked: f64,
    hit_rate: Option<f64>,
    /// When its watermark was last seen to move.
    advanced: Time,
}

struct State {
    plan: Arc<Plan>,
    record: Arc<JobRecord>,
    nodes: Option<Nodes>,
    now: Time,
    /// The counts that come from events.
    tally: Report,
    /// The latest checkpoint, and when it completed or else the job began.
    checkpoint: (Option<Checkpoint>, Time),
    checkpoints: VecDeque<(Timestamp, Event)>,
    incidents: VecDeque<(Timestamp, Event)>,
    /// The last dead letters of streams. They hold data, so no snapshot has them.
    letters: VecDeque<(Timestamp, DeadLetter)>,
    /// The last error of each task's connector, and of the job's store, and when it came.
    retries: BTreeMap<Option<TaskName>, (Time, String)>,
    /// Since when some task has had no primary that reports.
    recovering: Option<Time>,
    trends: BTreeMap<TaskId, Trend>,
    slack: VecDeque<(Timestamp, Duration)>,
    sampled: Time,
    /// The time in which the slack was within its limit, and all time, since the job first ran.
    kept_up: (Duration, Duration),
    ended: Option<String>,
    log: ProblemLog,
    probes: Probes,
    /// Without a budget: that the process is near its limit of memory.
    memory_warning: Option<String>,
    /// The nodes whose clocks are wrong, each with how many milliseconds it is ahead.
    wrong_clocks: Vec<(HostId, i64)>,
    /// How far a change of settings or program has come.
    change: Option<String>,
}

pub(crate) struct Board {
    vitals: DashMap<TaskId, Vitals>,
    state: Mutex<State>,
    exporter: Exporter,
    pub(super) requests: Arc<RequestMeter>,
}

fn push_bounded<T>(queue: &mut VecDeque<T>, most: usize, item: T) {
    queue.drain(..(queue.len() + 1).saturating_sub(most));
    queue.push_back(item);
}

impl Board {
    pub(crate) fn new(plan: Arc<Plan>, now: Time) -> Self {
        let state = State {
            plan,
            record: Arc::default(),
            nodes: None,
            now,
            tally: Report::default(),
            checkpoint: (None, now),
            checkpoints: VecDeque::new(),
            incidents: VecDeque::new(),
            letters: VecDeque::new(),
            retries: BTreeMap::new(),
            recovering: Some(now),
            trends: BTreeMap::new(),
            slack: VecDeque::new(),
            sampled: now,
            kept_up: Default::default(),
            ended: None,
            log: ProblemLog::default(),
            probes: Probes::default(),
            memory_warning: None,
            wrong_clocks: Vec::new(),
            change: None,
        };
        let (vitals, exporter, requests) = Default::default();
        Self { vitals, state: Mutex::new(state), exporter, requests }
    }

    /// Changes a task's vitals, unless a later primary has reported.
    pub(crate) fn update(&self, task: TaskId, fence: Fence, change: impl FnOnce(&mut Vitals)) {
        let mut known = self.vitals.entry(task).or_default();
        if known.fence < fence {
            *known = Vitals { fence, watermark: known.watermark, ..Vitals::default() };
        }
        if known.fence == fence {
            change(&mut known);
        }
    }

    /// The latest vitals of the tasks that `wanted` picks.
    pub(crate) fn vitals(&self, wanted: impl Fn(TaskId, &Vitals) -> bool) -> Vec<(TaskId, Vitals)> {
        let all = self.vitals.iter().map(|entry| (*entry.key(), entry.value().clone()));
        all.filter(|(task, vitals)| wanted(*task, vitals)).collect()
    }

    pub(crate) fn show(&self, record: Arc<JobRecord>, plan: Arc<Plan>) {
        let mut state = self.state.lock();
        (state.record, state.plan) = (record, plan);
        state.note_calm();
    }

    #[cfg(feature = "cluster")]
    pub(crate) fn show_nodes(&self, nodes: Nodes) {
        self.state.lock().nodes = Some(nodes);
    }

    #[cfg(feature = "cluster")]
    pub(crate) fn show_clocks(&self, wrong: Vec<(HostId, i64)>) {
        let mut state = self.state.lock();
        let is_news = wrong.len() > state.wrong_clocks.len();
        state.wrong_clocks = wrong;
        let warnings = state.explain_clocks();
        drop(state);
        for warning in warnings.iter().filter(|_| is_news) {
            tracing::warn!("{warning}");
        }
    }

    pub(crate) fn close(&self, error: Option<&Error>) {
        let ended =
            error.map_or("the job has ended".into(), |it| format!("the job has failed: {it}"));
        self.state.lock().ended = Some(ended);
    }

    pub(crate) fn note(&self, event: &Event, now: Time) {
        let state = &mut *self.state.lock();
        state.now = state.now.max(now);
        let mut kept = &mut state.incidents;
        match event {
            Event::Failover { .. } => state.tally.failovers += 1,
            Event::Rollback { .. } => state.tally.rollbacks += 1,
            Event::CheckpointCompleted(checkpoint) => {
                state.tally.checkpoints += 1;
                state.checkpoint = (Some(checkpoint.clone()), now);
                kept = &mut state.checkpoints;
            }
            Event::Retrying { task, error } => {
                return drop(state.retries.insert(task.clone(), (now, error.clone())));
            }
            Event::Reconfiguring { .. } => state.change = Some(event.to_string()),
            // A new supervisor says again what it goes on with.
            Event::Reconfigured { .. }
            | Event::NotReconfigured { .. }
            | Event::Supervising { .. } => state.change = None,
            Event::DeadLetter(letter) if !state.plan.actors().any(|it| it == letter.operator) => {
                let letter = (state.plan.graph.wall.at(now), letter.clone());
                return push_bounded(&mut state.letters, MOST_LETTERS, letter);
            }
            Event::CheckpointStarted { .. } | Event::DeadLetter(_) => return,
            _ => {}
        }
        push_bounded(kept, MOST_EVENTS, (state.plan.graph.wall.at(now), event.clone()));
    }

    /// Moves the board's clock, and once a second takes a sample.
    pub(crate) fn tick(&self, now: Time) {
        let mut state = self.state.lock();
        state.now = now;
        let vitals = self.current(&state);
        let is_whole = !vitals.is_empty() && vitals.len() == state.record.tasks.len();
        state.recovering = (!is_whole).then(|| state.recovering.unwrap_or(now));
        state.note_tick();
        let span = now - state.sampled;
        if span < SAMPLE_PERIOD {
            return;
        }
        state.sampled = now;
        let old = std::mem::take(&mut state.trends);
        let trend =
            |(&task, vitals): (&TaskId, &Vitals)| (task, Trend::after(old.get(&task), vitals, now));
        state.trends = vitals.iter().map(trend).collect();
        if is_whole || !state.slack.is_empty() {
            let slack = state.slack_now(&vitals);
            let within =
                if slack <= state.plan.config.monitor_slack { span } else { Duration::ZERO };
            state.kept_up = (state.kept_up.0 + within, state.kept_up.1 + span);
            let sample = (state.plan.graph.wall.at(now), slack);
            push_bounded(&mut state.slack, MOST_SAMPLES, sample);
        }
        let is_bounded =
            state.plan.config.state_memory.is_some() || state.plan.graph.budget.has_spilled();
        drop(state);
        let warning = if is_bounded { None } else { super::memory::warning() };
        let before = std::mem::replace(&mut self.state.lock().memory_warning, warning.clone());
        warning.filter(|_| before.is_none()).inspect(|warning| tracing::warn!("{warning}"));
        let snapshot = self.snapshot();
        self.exporter.to_facade(&snapshot);
        // A subscriber of the log may ask for a snapshot, so the lock is not held meanwhile.
        let mut log = std::mem::take(&mut self.state.lock().log);
        log.sample(&snapshot.health);
        self.state.lock().log = log;
    }

    /// The vitals of the primaries that the record names.
    fn current(&self, state: &State) -> BTreeMap<TaskId, Vitals> {
        let record = &state.record;
        let is_current = |task: TaskId, vitals: &Vitals| {
            task.0 < record.tasks.len() && record.fence(task) == vitals.fence
        };
        self.vitals(is_current).into_iter().collect()
    }

    pub(crate) fn report(&self) -> Report {
        let tasks = self.vitals(|_, _| true);
        let generation = tasks.iter().map(|(_, vitals)| vitals.fence.generation).max();
        let current = tasks.iter().filter(|(_, it)| Some(it.fence.generation) == generation);
        let all: Counters = current.map(|(_, vitals)| vitals.counters).sum();
        let Counters { records_in, late, dead_letters, unfired_timers, .. } = all;
        let (records_out, tally) = (all.shown_out(), self.state.lock().tally.clone());
        Report { records_in, records_out, late, dead_letters, unfired_timers, ..tally }
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        self.snapshot_of(|_| {})
    }

    /// One for anybody to see. It names no instance, and quotes no message.
    #[cfg(feature = "monitor")]
    pub(crate) fn open_snapshot(&self) -> Snapshot {
        self.snapshot_of(|vitals| {
            for handler in vitals.actors.iter_mut().flat_map(|it| &mut it.longest_waiting) {
                (handler.key, handler.waits_for) = ("(an instance)".to_owned(), Vec::new());
                handler.held =
                    handler.held.take().map(|_| "`standfast handlers` says how".to_owned());
            }
        })
    }

    fn snapshot_of(&self, edit: impl FnMut(&mut Vitals)) -> Snapshot {
        let (report, requests) = (self.report(), self.requests.snapshot());
        let state = self.state.lock();
        let mut vitals = self.current(&state);
        vitals.values_mut().for_each(edit);
        state.snapshot(report, requests, &vitals)
    }

    pub(crate) fn plan(&self) -> Arc<Plan> {
        self.state.lock().plan.clone()
    }

    pub(crate) fn stream_letters(&self) -> Vec<(Timestamp, DeadLetter)> {
        self.state.lock().letters.iter().cloned().collect()
    }

    /// The text that Prometheus scrapes.
    pub(crate) fn to_prometheus(&self) -> String {
        self.exporter.to_prometheus(&self.snapshot())
    }
}

impl Trend {
    fn after(old: Option<&Self>, last: &Vitals, now: Time) -> Self {
        let mut trend = Self { last: last.clone(), advanced: now, ..Self::default() };
        let Some(old) = old else { return trend };
        if old.last.watermark == last.watermark {
            trend.advanced = old.advanced;
        }
        // A task that rests takes no reading, so one after a rest spans all of it.
        let span = (last.at - old.last.at).as_secs_f64();
        if old.last.fence == last.fence && span > 0.0 {
            let share =
                |new: Duration, old| (new.saturating_sub(old).as_secs_f64() / span).min(1.0);
            trend.records_per_second = last.records.saturating_sub(old.last.records) as f64 / span;
            let (new, old_usage) =
                (last.usage.unwrap_or_default(), old.last.usage.unwrap_or_default());
            let [lookups, misses] = [
                new.lookups.saturating_sub(old_usage.lookups),
                new.misses.saturating_sub(old_usage.misses),
            ];
            trend.hit_rate = (lookups > 0).then(|| 1.0 - misses as f64 / lookups as f64);
            trend.busy = share(last.busy, old.last.busy);
            trend.blocked = share(last.blocked, old.last.blocked);
        }
        trend
    }
}

impl State {
    /// By how much the checkpoint that should have come by now is late.
    fn checkpoint_overdue(&self) -> Duration {
        (self.now - self.checkpoint.1).saturating_sub(self.plan.config.checkpoint_interval)
    }

    /// How far output is behind input.
    fn slack_now(&self, vitals: &BTreeMap<TaskId, Vitals>) -> Duration {
        let now = self.plan.graph.wall.at(self.now).as_millis();
        let behind = |watermark: Timestamp| {
            Duration::from_millis(now.saturating_sub(watermark.as_millis()).max(0) as u64)
        };
        let in_event_time = vitals.values().filter_map(|it| it.watermark).map(behind);
        let in_queues = vitals.values().map(|it| it.delay);
        let recovering = self.recovering.map(|since| self.now - since);
        let uncommitted =
            (self.plan.shape.commit == Commit::Checkpoint).then(|| self.checkpoint_overdue());
        in_event_time
            .chain(in_queues)
            .chain(recovering)
            .chain(uncommitted)
            .max()
            .unwrap_or_default()
    }
}
