//! A snapshot as metrics. One table serves the `metrics` facade and Prometheus alike.

use std::collections::BTreeMap;

use metrics::Label;
use parking_lot::Mutex;

use super::{Snapshot, TaskSnapshot};
use crate::base::event::Event;
use crate::base::meter::RequestSnapshot;

/// A name, what it means, and its value. A name that ends in `_total` is a counter.
type Metric<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

macro_rules! table {
    ($($name:literal, $help:literal, |$it:ident| $value:expr;)*) => {
        &[$((concat!("standfast_", $name), $help, |$it| Option::<f64>::from($value)),)*]
    };
}

const OF_JOB: &[Metric<Snapshot>] = table! {
    "healthy", "1 if the job makes progress.", |it| f64::from(it.health.problems.is_empty());
    "records_in_total", "Records that sources gave.", |it| it.report.records_in as f64;
    "records_out_total", "Records that sinks took.", |it| it.report.records_out as f64;
    "failovers_total", "Tasks that got a new primary.", |it| it.report.failovers as f64;
    "rollbacks_total", "Returns to a checkpoint.", |it| it.report.rollbacks as f64;
    "last_failover_gap_seconds", "From the latest failure until work went on.", |it| last_gap(it);
    "checkpoints_total", "Completed checkpoints.", |it| it.report.checkpoints as f64;
    "checkpoint_duration_seconds", "How long the latest checkpoint took.",
        |it| it.checkpoint.as_ref().map(|it| it.took.as_secs_f64());
    "checkpoint_bytes", "What the latest checkpoint wrote.",
        |it| it.checkpoint.as_ref().map(|it| (it.state_bytes + it.in_flight_bytes) as f64);
    "checkpoint_age_seconds", "The age of the latest checkpoint.",
        |it| it.checkpoint_age.as_secs_f64();
    "slack_seconds", "How far output is behind input.", |it| it.slack.as_secs_f64();
    "availability_ratio", "The share of time with the slack in its limit.", |it| it.availability;
};

const OF_TASK: &[Metric<TaskSnapshot>] = table! {
    "task_records_per_second", "Records taken in.", |it| it.records_per_second;
    "task_busy_ratio", "The share of time at work.", |it| it.busy;
    "task_backpressured_ratio", "The share of time without room.", |it| it.backpressured;
    "task_queue_bytes", "Input that is not yet processed.", |it| it.queue_bytes as f64;
    "task_outbox_bytes", "Output that is not yet acknowledged.", |it| it.outbox_bytes as f64;
    "task_watermark_timestamp_seconds", "Event time, since 1970.",
        |it| it.watermark.map(|time| time.as_millis() as f64 / 1000.0);
    "task_late_total", "Records that came too late.", |it| it.late as f64;
    "task_dead_letters_total", "Records that were set aside.", |it| it.dead_letters as f64;
    "task_state_rows", "Keys, items and timers in state.", |it| it.state_rows as f64;
    "task_source_lag_records", "Input that a source has yet to read.", |it| it.source_lag.map(|lag| lag as f64);
    "task_state_bytes", "State in the latest checkpoint.", |it| it.state_bytes as f64;
    "task_state_memory_bytes", "An operator's state in memory.", |it| it.state_memory_bytes.map(|it| it as f64);
    "task_state_disk_bytes", "An operator's state on disk.", |it| it.state_disk_bytes.map(|it| it as f64);
    "task_state_hit_ratio", "The share of lookups that needed no disk.", |it| it.state_hit_rate;
    "task_mailbox_bytes", "For an actor: messages that wait for busy instances.", |it| it.actors.as_ref().map(|it| it.mailbox_bytes as f64);
    "task_waiting_handlers", "For an actor: handlers that wait for a step.", |it| it.actors.as_ref().map(|it| it.waiting as f64);
    "task_standbys", "Followers in sync.", |it| it.standbys.len() as f64;
    "task_standby_lag_entries", "Entries that followers lack.", |it| it.standby_lag as f64;
    "task_epoch", "Rises with each failover.", |it| it.epoch as f64;
};

const ROLE: (&str, &str) = (
    "standfast_task_role",
    "What this process has of the task: 2 the primary, 1 a follower, 0 nothing.",
);

/// What is both counted and timed.
struct Timed {
    /// The name and meaning of each.
    counter: (&'static str, &'static str),
    histogram: (&'static str, &'static str),
    /// The label that says what was done.
    label: &'static str,
    of: fn(&Snapshot) -> &[RequestSnapshot],
}

const TIMED: [Timed; 2] = [
    Timed {
        counter: (
            "standfast_requests_total",
            "Messages and transactions that this process has sent.",
        ),
        histogram: ("standfast_request_duration_seconds", "How long their callers waited."),
        label: "message",
        of: |snapshot| &snapshot.requests,
    },
    Timed {
        counter: ("standfast_effects_total", "Attempts at effects that this process has made."),
        histogram: ("standfast_effect_duration_seconds", "How long each attempt took."),
        label: "effect",
        of: |snapshot| &snapshot.effects,
    },
];

impl Timed {
    fn each<'a>(
        &self,
        snapshot: &'a Snapshot,
    ) -> impl Iterator<Item = (Vec<Label>, &'a RequestSnapshot)> {
        (self.of)(snapshot).iter().map(|it| {
            let all = [
                ("pipeline", &snapshot.job),
                ("operator", &it.operator),
                (self.label, &it.message),
                ("outcome", &it.outcome),
            ];
            (all.map(|(name, value)| Label::new(name, value.clone())).into(), it)
        })
    }

    fn histograms(&self, snapshot: &Snapshot) -> String {
        let ((name, help), mut text) = (self.histogram, String::new());
        for (labels, it) in self.each(snapshot) {
            if text.is_empty() {
                text += &format!("# HELP {name} {help}\n# TYPE {name} histogram\n");
            }
            let within =
                it.within.iter().map(|(time, count)| (time.as_secs_f64().to_string(), *count));
            for (bound, count) in within.chain([("+Inf".to_owned(), it.count)]) {
                let labels = [&labels[..], &[Label::new("le", bound)]].concat();
                text += &sample_line(&format!("{name}_bucket"), &labels, count as f64);
            }
            text += &sample_line(&format!("{name}_sum"), &labels, it.time.as_secs_f64());
            text += &sample_line(&format!("{name}_count"), &labels, it.count as f64);
        }
        text
    }
}

fn sample_line(name: &str, labels: &[Label], value: f64) -> String {
    let quote = |label: &Label| {
        let value = label.value().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        format!("{}=\"{value}\"", label.key())
    };
    format!("{name}{{{}}} {value}\n", Vec::from_iter(labels.iter().map(quote)).join(","))
}

fn last_gap(snapshot: &Snapshot) -> Option<f64> {
    snapshot.timeline.iter().rev().find_map(|(_, event)| match event {
        Event::Recovered { gap, .. } => Some(gap.as_secs_f64()),
        _ => None,
    })
}

fn role(task: &TaskSnapshot, node: Option<&String>) -> f64 {
    match node {
        Some(node) if *node != task.primary => f64::from(task.standbys.contains(node)),
        _ => 2.0,
    }
}

#[derive(Default)]
pub(crate) struct Exporter {
    /// Of each counter. A rollback lowers the job's counts, and Prometheus would take a counter
    /// that falls for one that has started again from 0.
    highest: Mutex<BTreeMap<(&'static str, Vec<Label>), f64>>,
}

impl Exporter {
    /// Hands `take` every sample, those of one metric together.
    fn each(
        &self,
        snapshot: &Snapshot,
        mut take: impl FnMut(&'static str, &'static str, &[Label], f64),
    ) {
        let mut take = |name: &'static str, help, labels: &[Label], mut value: f64| {
            if name.ends_with("_total") {
                let mut highest = self.highest.lock();
                let highest = highest.entry((name, labels.to_vec())).or_default();
                value = highest.max(value);
                *highest = value;
            }
            take(name, help, labels, value);
        };
        // Prometheus keeps the label `job` for itself.
        let job = [Label::new("pipeline", snapshot.job.clone())];
        for (name, help, value) in OF_JOB {
            if let Some(value) = value(snapshot) {
                take(name, help, &job, value);
            }
        }
        let labels = |task: &TaskSnapshot| {
            let operator = Label::new("operator", task.name.operator().to_owned());
            [job[0].clone(), operator, Label::new("task", task.name.index().to_string())]
        };
        let tasks: Vec<_> = snapshot.tasks.iter().map(|task| (task, labels(task))).collect();
        for (name, help, value) in OF_TASK {
            for (task, labels) in &tasks {
                if let Some(value) = value(task) {
                    take(name, help, labels, value);
                }
            }
        }
        for (task, labels) in &tasks {
            take(ROLE.0, ROLE.1, labels, role(task, snapshot.node.as_ref()));
        }
        for timed in &TIMED {
            for (labels, it) in timed.each(snapshot) {
                take(timed.counter.0, timed.counter.1, &labels, it.count as f64);
            }
        }
    }

    pub(super) fn to_facade(&self, snapshot: &Snapshot) {
        let mut described = "";
        self.each(snapshot, |name, help, labels, value| {
            let is_new = std::mem::replace(&mut described, name) != name;
            if name.ends_with("_total") {
                is_new.then(|| metrics::describe_counter!(name, help));
                metrics::counter!(name, labels.iter()).absolute(value as u64);
            } else {
                is_new.then(|| metrics::describe_gauge!(name, help));
                metrics::gauge!(name, labels.iter()).set(value);
            }
        });
    }

    pub(super) fn to_prometheus(&self, snapshot: &Snapshot) -> String {
        let (mut text, mut described) = (String::new(), "");
        self.each(snapshot, |name, help, labels, value| {
            if std::mem::replace(&mut described, name) != name {
                let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
                text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
            }
            text += &sample_line(name, labels, value);
        });
        text.extend(TIMED.iter().map(|timed| timed.histograms(snapshot)));
        text
    }
}
