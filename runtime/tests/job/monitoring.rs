//! Snapshots, health, and the `metrics` facade.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use standfast::{Event, Job, Mode, Wait};

use crate::support::*;

#[tokio::test]
async fn a_snapshot_follows_tasks_through_a_failover_and_a_restore() {
    let (tap, vault, disk) = (Tap::default(), Vault::new(), Disk::default());
    for life in 1..=2 {
        let running = disk.start(chain_job(&tap, &vault), config(Mode::Active)).await.unwrap();
        let before = running.snapshot().tasks.remove(1);
        running.faults().kill_primary("chain").await.unwrap();
        within(running.protected()).await.unwrap();
        let mut count = vault.count() as u64;
        until(|| {
            count += 5;
            tap.open_to(count);
            running
                .snapshot()
                .tasks
                .iter()
                .all(|task| task.records_per_second > 0.0 && task.busy > 0.0)
        })
        .await;
        vault.holds(count as usize).await;
        within(running.checkpoint()).await.unwrap();

        let snapshot = running.snapshot();
        let task = &snapshot.tasks[1];
        assert_eq!(
            (task.name.operator(), task.mode, &task.inputs[..]),
            ("chain", Mode::Active, &["numbers".to_owned()][..])
        );
        assert_eq!(
            (task.epoch, &task.primary, task.standbys.len()),
            (2, &before.standbys[0], 1),
            "{life}"
        );
        assert!(task.state_rows == KEYS && task.state_bytes > 0);
        assert!(snapshot.report.records_in == count && snapshot.checkpoint.is_some());
        assert!(
            !snapshot.slack_history.is_empty() && snapshot.health == Default::default(),
            "{snapshot:?}"
        );
        let is_recovery = |event: &Event| matches!(event, Event::Recovered { task, .. } if task.operator() == "chain");
        assert_eq!(snapshot.timeline.iter().filter(|(_, event)| is_recovery(event)).count(), 1);
        let handle = running.handle();
        running.stop().await.unwrap();
        assert_eq!(handle.snapshot().health.problems, ["the job has ended"]);
    }
}

#[tokio::test]
async fn health_names_the_task_that_holds_the_job_up_and_availability_counts_the_time() {
    let (tap, vault, disk) = (Tap::default(), Vault::new(), Disk::default());
    let settings = config(Mode::Passive).channel_bytes(4096).monitor_slack(ms(500));
    let running = disk.start(chain_job(&tap, &vault), settings).await.unwrap();
    let has_problem =
        |what: &str| running.snapshot().health.problems.iter().any(|it| it.contains(what));
    vault.stalled.set(true);
    tap.open_to(20_000);
    until(|| has_problem("vault[0] holds the job up: it waits for the world outside")).await;
    until(|| running.snapshot().tasks.iter().all(|task| task.backpressured > 0.5)).await;
    let snapshot = running.snapshot();
    let waits: Vec<_> = snapshot.tasks.iter().map(|task| task.waits_for.clone().unwrap()).collect();
    assert_eq!(waits, [Wait::Task("chain".into()), Wait::Task("vault".into()), Wait::Outside]);
    // To a slow receiver, a channel is full from a 32nd of its bytes.
    let chain = &snapshot.tasks[1];
    assert!(chain.queue_bytes > 0 && chain.outbox_bytes >= 4096 / 32, "{chain:?}");
    assert!(snapshot.slack > ms(500) && snapshot.availability < 1.0, "{snapshot:?}");

    vault.stalled.set(false);
    vault.holds(20_000).await;
    until(|| !has_problem("") && running.snapshot().availability > snapshot.availability).await;
    disk.full.set(true);
    until(|| has_problem("no checkpoint has completed")).await;
    disk.full.set(false);
    until(|| !has_problem("")).await;
}

/// Keeps the one counter that the test looks at.
struct Watcher(Arc<AtomicU64>);

impl Recorder for Watcher {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        let is_ours =
            key.labels().any(|label| (label.key(), label.value()) == ("pipeline", "watched"));
        match is_ours && key.name() == "standfast_records_out_total" {
            true => Counter::from_arc(self.0.clone()),
            false => Counter::noop(),
        }
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::noop()
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

#[tokio::test]
async fn the_applications_recorder_gets_the_metrics() {
    let (tap, count) = (Tap::default(), Arc::<AtomicU64>::default());
    metrics::set_global_recorder(Watcher(count.clone())).unwrap();
    let job = Job::new("watched");
    job.source("numbers", tap.open_to(77).clone()).for_each("end", drop);
    let _running = job.start(config(Mode::Passive)).await.unwrap();
    until(|| count.load(SeqCst) == 77).await;
}
