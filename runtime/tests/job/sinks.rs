//! Output commit, and each kind of sink, through failures.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use standfast::{
    BatchId, Commit, ErrorKind, Failure, Idempotent, Job, Mode, Records, Retracting,
    RetractingTarget, Stream, WriteAhead,
};

use crate::support::*;

/// Sends 3,000 links to a sink through kills, a crash of the whole job, and a rescale.
async fn through_failures(mode: Mode, commit: Commit, attach: impl Fn(Stream<Link>)) {
    let (tap, disk) = (Tap::default(), Disk::default());
    for round in 1..=3 {
        let job = Job::new("test");
        attach(chain(job.source("numbers", tap.clone())));
        let config = config(mode).commit(commit).parallelism(round as usize);
        let running = disk.start(job, config).await.unwrap();
        tap.open_to(round * 1000);
        kill_each_task(&running).await;
        assert!(running.report().failovers + running.report().rollbacks >= 3);
        if round == 3 {
            tap.end();
            within(running.wait()).await.unwrap();
        }
    }
}

const SETTINGS: [(Mode, Commit); 3] = [
    (Mode::Passive, Commit::Checkpoint),
    (Mode::None, Commit::Checkpoint),
    (Mode::Changelog, Commit::Replicated),
];

fn distinct(links: Vec<Link>) -> Vec<Link> {
    let mut links = sorted(links);
    links.dedup();
    links
}

#[tokio::test]
async fn a_transactional_sink_is_exactly_once() {
    for (mode, commit) in SETTINGS {
        let vault = Vault::new();
        through_failures(mode, commit, |links| links.sink("out", vault.sink())).await;
        assert_eq!(sorted(vault.visible()), expected_chain(0..3000), "{mode}");
    }
}

#[tokio::test]
async fn a_write_ahead_sink_and_a_closure_lose_nothing_and_contradict_nothing() {
    for (mode, commit) in SETTINGS {
        let (ahead, called) = (Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(Vec::new())));
        through_failures(mode, commit, |links| {
            let (ahead, called) = (ahead.clone(), called.clone());
            links.clone().for_each("closure", move |link| called.lock().push(link));
            links.sink(
                "ahead",
                WriteAhead::new(move |batch: Vec<Link>| {
                    ahead.lock().extend(batch);
                    async { Ok(()) }
                }),
            );
        })
        .await;
        assert_eq!(distinct(ahead.lock().clone()), expected_chain(0..3000), "{mode}");
        assert_eq!(distinct(called.lock().clone()), expected_chain(0..3000), "{mode}");
    }
}

#[tokio::test]
async fn an_idempotent_sink_gives_each_record_one_id_though_deliveries_repeat() {
    for (mode, commit) in SETTINGS {
        let (rows, deliveries) = (Arc::new(Mutex::new(BTreeMap::new())), Counter::default());
        through_failures(mode, commit, |links| {
            let (rows, deliveries) = (rows.clone(), deliveries.clone());
            links.sink(
                "out",
                Idempotent::new(move |batch: Vec<(_, Link)>| {
                    rows.lock().extend(batch);
                    let fails = deliveries.add(1) % 3 == 1;
                    async move {
                        if fails { Err(Failure::transient("the reply was lost")) } else { Ok(()) }
                    }
                }),
            );
        })
        .await;
        assert_eq!(
            sorted(rows.lock().values().copied().collect()),
            expected_chain(0..3000),
            "{mode}"
        );
    }
}

/// Each batch's records, and whether they are confirmed.
type Shown = BTreeMap<BatchId, (Vec<Link>, bool)>;

#[derive(Clone, Default)]
struct Board(Arc<Mutex<Shown>>);

impl RetractingTarget<Link> for Board {
    async fn append(&self, records: Records<Link>) -> Result<(), Failure> {
        self.0.lock().entry(records.batch()).or_default().0.extend(records.iter());
        Ok(())
    }

    async fn confirm(&self, batch: BatchId) -> Result<(), Failure> {
        self.0.lock().get_mut(&batch).map(|shown| shown.1 = true).ok_or(Failure::fatal("withdrawn"))
    }

    async fn unconfirmed(&self) -> Result<Vec<BatchId>, Failure> {
        Ok(self.0.lock().iter().filter(|(_, shown)| !shown.1).map(|(batch, _)| *batch).collect())
    }

    async fn retract(&self, batch: BatchId) -> Result<(), Failure> {
        self.0.lock().retain(|id, shown| *id != batch || shown.1);
        Ok(())
    }
}

impl Board {
    fn shown(&self, confirmed: bool) -> Vec<Link> {
        let board = self.0.lock();
        sorted(board.values().filter(|it| it.1 == confirmed).flat_map(|it| it.0.clone()).collect())
    }
}

#[tokio::test]
async fn a_retracting_sink_shows_records_early_and_withdraws_them_after_a_failure() {
    let (board, tap, job) = (Board::default(), Tap::default(), Job::new("test"));
    chain(job.source("numbers", tap.open_to(10).clone()))
        .sink("out", Retracting::new(board.clone()));
    let running = job.start(config(Mode::None).checkpoint_interval(ms(600_000))).await.unwrap();
    until(|| board.shown(false).len() == 10).await;
    running.faults().kill_primary("out").await.unwrap();
    tap.end();
    within(running.wait()).await.unwrap();
    assert_eq!((board.shown(true), board.shown(false)), (expected_chain(0..10), vec![]));

    for (mode, commit) in SETTINGS {
        let board = Board::default();
        through_failures(mode, commit, |links| links.sink("out", Retracting::new(board.clone())))
            .await;
        assert_eq!(board.shown(true), expected_chain(0..3000), "{mode}");
    }
}

#[tokio::test]
async fn a_commit_that_took_effect_and_then_failed_shows_each_record_once() {
    for (mode, commit) in SETTINGS {
        let (tap, vault, disk) = (Tap::default(), Vault::new(), Disk::default());
        vault.lying.set(true);
        let start = || disk.start(chain_job(&tap, &vault), config(mode).commit(commit));
        let running = start().await.unwrap();
        tap.open_to(100);
        until(|| vault.errors.get() >= 2).await;
        running.faults().kill_primary("vault").await.unwrap();
        until(|| vault.errors.get() >= 4).await;
        drop(running);
        assert!(vault.count() > 0);
        vault.lying.set(false);
        tap.open_to(200).end();
        within(start().await.unwrap().wait()).await.unwrap();
        assert_eq!(vault.visible(), expected_chain(0..200), "{mode}");
    }
}

#[tokio::test]
async fn a_sink_that_retries_through_a_stop_is_named_and_a_restart_loses_nothing() {
    for (mode, commit) in SETTINGS {
        let (tap, vault, disk) = (Tap::default(), Vault::new(), Disk::default());
        vault.refusing.set(true);
        let config = config(mode).commit(commit).alignment_timeout(ms(1));
        let job = chain_job(tap.open_to(100), &vault);
        let running = disk.start(job, config.clone().stop_timeout(ms(500))).await.unwrap();
        until(|| vault.errors.get() >= 2).await;
        let error = within(running.stop()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        assert_says(error, &["`vault`", "the vault is down"]);
        vault.refusing.set(false);
        tap.end();
        within(disk.start(chain_job(&tap, &vault), config).await.unwrap().wait()).await.unwrap();
        assert_eq!(vault.visible(), expected_chain(0..100), "{mode}");
    }
}

#[tokio::test]
async fn a_sink_that_keeps_failing_fails_the_job_in_the_end() {
    let vault = Vault::new();
    vault.refusing.set(true);
    let job = chain_job(Tap::default().open_to(1), &vault);
    assert_says(
        failure(job, config(Mode::Passive).retry_for(ms(50))).await,
        &["`vault`", "tried for"],
    );
}

#[tokio::test]
async fn an_output_repeats_nothing_through_failovers_rollbacks_and_a_finished_run() {
    for &mode in Mode::ALL {
        let (tap, disk) = (Tap::default(), Disk::default());
        for expected in [expected_chain(0..2000), vec![]] {
            let job = Job::new("test");
            let output = chain(job.source("numbers", tap.clone())).output("out");
            let running = disk.start(job, config(mode)).await.unwrap();
            if !expected.is_empty() {
                tap.open_to(2000);
                kill_each_task(&running).await;
                tap.end();
            }
            assert_eq!(within(output.into_vec()).await.unwrap(), expected, "{mode}");
        }
    }
}

/// Even numbers to one sink, and odd ones to another.
fn split_job<S: standfast::Sink<u64>>(tap: &Tap, sink: impl Fn() -> S) -> Job {
    let job = Job::new("test");
    let numbers = job.source("numbers", tap.clone());
    numbers.clone().map(|n| 2 * n).sink("even", sink());
    numbers.map(|n| 2 * n + 1).sink("odd", sink());
    job
}

#[tokio::test]
async fn two_idempotent_sinks_into_one_table_share_no_id() {
    let (tap, rows) = (Tap::default(), Arc::new(Mutex::new(BTreeMap::new())));
    tap.open_to(100).end();
    let sink = || {
        let rows = rows.clone();
        Idempotent::new(move |batch: Vec<(standfast::RecordId, u64)>| {
            rows.lock().extend(batch.into_iter().map(|(id, number)| (id.to_string(), number)));
            async { Ok(()) }
        })
    };
    within(split_job(&tap, sink).start(config(Mode::Passive)).await.unwrap().wait()).await.unwrap();
    assert_eq!(sorted(rows.lock().values().copied().collect()), Vec::from_iter(0..200));
}

#[tokio::test]
async fn a_sink_that_opens_aborts_no_batch_of_another_on_the_same_destination() {
    let (tap, vault) = (Tap::default(), Vault::new());
    vault.refusing.set(true);
    let job = split_job(tap.open_to(100), || vault.sink());
    let config = config(Mode::Passive).checkpoint_interval(ms(600_000));
    let running = job.start(config.alignment(standfast::Alignment::Aligned)).await.unwrap();
    until(|| running.report().records_in == 100).await;
    within(running.checkpoint()).await.unwrap();
    for sink in ["even", "odd"] {
        within(running.protected()).await.unwrap();
        running.faults().kill_primary(sink).await.unwrap();
    }
    vault.refusing.set(false);
    tap.end();
    within(running.wait()).await.unwrap();
    assert_eq!(sorted(vault.visible()), Vec::from_iter(0..200));
}
