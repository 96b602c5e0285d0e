//! Tasks die, hang and hand over, and the output is that of a clean run.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use standfast::{Cause, Commit, Config, ErrorKind, Event, Job, Mode, State};

use crate::support::*;

#[tokio::test]
async fn every_task_fails_over_again_and_again_in_every_mode() {
    for &mode in Mode::ALL {
        let (tap, vault) = (Tap::default(), Vault::new());
        let config = config(mode).parallelism(2).threads(2);
        let running = chain_job(&tap, &vault).start(config).await.unwrap();
        // With two threads, each task goes from one to the other and back.
        for round in 1..=3 {
            tap.open_to(round * 2000);
            kill_each_task(&running).await;
        }
        tap.end();
        let report = within(running.wait()).await.unwrap();
        assert_eq!(sorted(vault.visible()), expected_chain(0..6000), "{mode}");
        let expected = if mode == Mode::None { (0, 15) } else { (15, 0) };
        assert_eq!((report.failovers, report.rollbacks), expected, "{mode}");
        assert_eq!((report.records_in, report.records_out), (6000, 6000), "{mode}");
    }
}

#[tokio::test]
async fn a_panic_halfway_through_an_update_leaves_no_trace() {
    for &mode in Mode::ALL {
        let (tap, vault, panicked) = (Tap::default(), Vault::new(), Flag::default());
        let job = Job::new("test");
        let flag = panicked.clone();
        job.source("numbers", tap.open_to(5000).clone())
            .key_by(|number| number % KEYS)
            .stateful_map("chain", move |number, mut hash: State<u64>| {
                let before = std::mem::replace(&mut *hash, 666);
                assert!(number != 2500 || !flag.first(), "halfway");
                *hash = fold(before, number);
                (number, *hash)
            })
            .sink("vault", vault.sink());
        let running = job.start(config(mode).channel_bytes(8192)).await.unwrap();
        vault.holds(5000).await;
        let handle = running.handle();
        let report = within(running.stop()).await.unwrap();
        assert_eq!(vault.visible(), expected_chain(0..5000), "{mode}");
        assert!(
            panicked.is_set() && report.failovers + report.rollbacks == 1,
            "{mode}: {report:?}"
        );
        assert_eq!(handle.protected().await.unwrap_err().kind(), ErrorKind::Stopped);
    }
}

#[tokio::test]
async fn a_hung_primary_is_replaced_and_harmless_when_it_comes_back() {
    for &mode in Mode::ALL {
        let (tap, vault) = (Tap::default(), Vault::new());
        let (gate, hung, resumed) = (Flag::default(), Flag::default(), Flag::default());
        gate.set(true);
        let (job, flags) = (Job::new("test"), (gate.clone(), hung, resumed.clone()));
        job.source("numbers", tap.clone())
            .key_by(|number| number % KEYS)
            .stateful_map("chain", move |number, mut hash: State<u64>| {
                *hash = fold(*hash, number);
                if number == 500 && flags.1.first() {
                    flags.0.block_while_set();
                    flags.2.set(true);
                    *hash = 666;
                }
                (number, *hash)
            })
            .sink("vault", vault.sink());
        let running = job.start(config(mode).hang_timeout(ms(500))).await.unwrap();
        let mut events = running.events();
        tap.open_to(1000);
        let stuck = next_event(&mut events, |event| match event {
            Event::ThreadAbandoned { task, .. } => task,
            _ => None,
        });
        assert_eq!(stuck.await.operator(), "chain");
        vault.holds(1000).await;
        gate.set(false);
        until(|| resumed.is_set()).await;
        tap.open_to(2000).end();
        within(running.wait()).await.unwrap();
        assert_eq!(vault.visible(), expected_chain(0..2000), "{mode}");
    }
}

#[tokio::test]
async fn a_standby_runs_the_operator_never_when_passive_and_always_when_active() {
    for (mode, standbys, runs) in
        [(Mode::Passive, 1, 1), (Mode::Active, 1, 2), (Mode::Active, 2, 3)]
    {
        let (tap, vault, calls) = (Tap::default(), Vault::new(), Counter::default());
        let threads = Arc::new(Mutex::new(HashSet::new()));
        let (job, seen) = (Job::new("test"), (calls.clone(), threads.clone()));
        job.source("numbers", tap.open_to(1000).clone())
            .key_by(|number| number % KEYS)
            .stateful_map("count", move |_, mut count: State<u64>| {
                seen.1.lock().insert(std::thread::current().id());
                seen.0.add(1);
                *count += 1;
            })
            .sink("vault", vault.sink());
        let running = job.start(config(mode).standbys(standbys)).await.unwrap();
        vault.holds(1000).await;
        // A standby holds this checkpoint's entry only after it has applied all before it.
        running.checkpoint().await.unwrap();
        assert_eq!((calls.get(), threads.lock().len() as u64), (runs * 1000, runs), "{mode}");
    }
}

#[tokio::test]
async fn an_active_standby_that_differs_is_reported_by_name_and_rebuilt() {
    let (tap, calls) = (Tap::default(), Counter::default());
    let job = Job::new("test");
    let mut output = job
        .source("numbers", tap.clone())
        .key_by(|number| number % KEYS)
        .stateful_map("moody", move |n, _: State<()>| if n == 3 { 100 + calls.add(1) } else { n })
        .output("out");
    let running = job.start(Config::new().mode(Mode::Active)).await.unwrap();
    let mut events = running.events();
    tap.open_to(5);
    let diverged = next_event(&mut events, |event| match event {
        Event::Diverged { task, .. } => Some(task),
        _ => None,
    });
    assert_eq!(diverged.await.operator(), "moody");
    next_event(&mut events, |event| matches!(event, Event::Protected { .. }).then_some(())).await;
    running.faults().kill_primary("moody").await.unwrap();
    tap.open_to(6);
    for expected in [0, 1, 2, 101, 4, 5] {
        assert_eq!(within(output.next()).await.unwrap().unwrap(), expected);
    }
}

#[tokio::test]
async fn a_switchover_is_seen_as_failover_then_unprotected_then_protected() {
    let (tap, vault) = (Tap::default(), Vault::new());
    let running = chain_job(tap.open_to(500), &vault).start(Config::new()).await.unwrap();
    let mut events = running.events();
    running.switch_over("chain").await.unwrap();
    let mut story = Vec::new();
    while story.len() < 3 {
        story.push(
            next_event(&mut events, |event| match event {
                Event::Failover { task, cause: Cause::Planned, epoch: 2, .. } => {
                    Some(format!("{task} new"))
                }
                Event::Unprotected { .. } | Event::Protected { .. } => Some(event.to_string()),
                _ => None,
            })
            .await,
        );
    }
    assert_eq!(story, ["chain[0] new", "chain[0] is unprotected", "chain[0] is protected again"]);
    assert_says(running.switch_over("chian").await.unwrap_err(), &["did you mean `chain`"]);
    assert_says(running.switch_over(("chain", 1)).await.unwrap_err(), &["no task chain[1]"]);
    running.faults().kill_standby("chain").await.unwrap();
    running.protected().await.unwrap();
    running.faults().panic_primary("chain").await.unwrap();
    tap.open_to(1000).end();
    assert_eq!(within(running.wait()).await.unwrap().failovers, 2);
    assert_eq!(vault.visible(), expected_chain(0..1000));
}

#[tokio::test]
async fn losing_every_replica_stops_a_job_that_has_published_early() {
    let (tap, vault) = (Tap::default(), Vault::new());
    let config = Config::new().commit(Commit::Replicated);
    let running = chain_job(tap.open_to(100), &vault).start(config).await.unwrap();
    vault.holds(100).await;
    // The second kill may meet a new standby that has already joined, so it takes a few.
    let kill = || running.faults().kill_primary("chain");
    while futures::future::try_join(kill(), kill()).await.is_ok() {}
    let error = within(running.wait()).await.unwrap_err();
    assert_says(error, &["`chain`", "repeat or contradict", "accept_rollback"]);
    assert_eq!(vault.visible(), expected_chain(0..100));
}

#[tokio::test]
async fn restarts_are_bounded() {
    let job = Job::new("test");
    job.source("numbers", Tap::default().open_to(5).clone())
        .for_each("fragile", |_| panic!("always"));
    let error = failure(job, config(Mode::Passive).max_restarts(3)).await;
    assert_says(error, &["`fragile`", "more than 3 times", "always"]);
}
