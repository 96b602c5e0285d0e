//! Floods, outages and stuck changes, none of which ends a job.

use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use futures::future::join_all;
use standfast::{
    AsyncOptions, Config, ErrorKind, Event, Failure, Handle, Job, Mode, Service, State, block_on,
};

use crate::support::*;

/// A text that counts how many copies of it there are.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
#[expect(dead_code, reason = "its copies are counted")]
struct Counted(String, #[serde(skip)] Arc<()>);

#[tokio::test]
async fn answers_to_reads_count_against_a_budget_and_requests_go_on_beside_them() {
    let (job, copies) = (Job::new("test"), Arc::new(()));
    let counted = copies.clone();
    let (texts, _) = job.service("texts", move |bytes: usize, mut text: State<Counted>| {
        *text = Counted("x".repeat(bytes), counted.clone());
    });
    let config = Config::new().outbox_bytes(1 << 20).request_timeout(ms(120_000));
    let running =
        job.start(config.checkpoint_interval(ms(3_600_000)).parallelism(2)).await.unwrap();
    for key in 0..4u8 {
        texts.ask(key, 20_000).await.unwrap();
    }
    let scan =
        || running.scan::<u8, Counted>("texts", .., 4).map(|page| page.unwrap().len()).boxed();
    let get =
        || running.get::<u8, Counted>("texts", 0).map(|it| it.unwrap().iter().count()).boxed();
    let mut reads: Vec<_> = (0..300).flat_map(|_| [scan(), get()]).collect();
    let mut rows: usize = 0;
    // Every read is sent, as far as there is room, and then its caller is busy elsewhere.
    reads.retain_mut(|read| read.now_or_never().map(|count| rows += count).is_none());
    for key in 10..30 {
        within(texts.ask(key, 1)).await.unwrap();
    }
    let held_bytes = Arc::strong_count(&copies).saturating_sub(100) * 20_000;
    assert!(held_bytes < 1 << 20, "{held_bytes} bytes wait for their callers");
    assert_eq!(rows + within(join_all(reads)).await.iter().sum::<usize>(), 300 * 5);
}

#[tokio::test]
async fn a_later_change_replaces_one_that_is_stuck() {
    let (disk, tap, vault) = (Disk::default(), Tap::default(), Vault::new());
    let settings = |parallelism, timeout| {
        config(Mode::Passive).parallelism(parallelism).checkpoint_timeout(ms(timeout))
    };
    let running = disk.start(chain_job(tap.open_to(100), &vault), settings(1, 50)).await.unwrap();
    vault.holds(100).await;
    disk.slow_state.set(true);
    tap.open_to(200);
    let (mut events, handle) = (running.events(), running.handle());
    next_event(&mut events, |it| matches!(it, Event::CheckpointAborted { .. }).then_some(())).await;
    let stuck = tokio::spawn(async move { handle.reconfigure(settings(2, 50)).await });
    next_event(&mut events, |it| matches!(it, Event::Reconfiguring { .. }).then_some(())).await;
    next_event(&mut events, |it| matches!(it, Event::CheckpointAborted { .. }).then_some(())).await;

    within(running.reconfigure(settings(3, 600_000))).await.unwrap();
    assert_says(stuck.await.unwrap().unwrap_err(), &["a later reconfiguration"]);
    assert_eq!(
        running.tasks().await.unwrap().iter().filter(|it| it.operator() == "chain").count(),
        3
    );
    tap.open_to(300).end();
    within(running.wait()).await.unwrap();
    assert_eq!(sorted(vault.visible()), expected_chain(0..300));
}

#[tokio::test]
async fn a_call_waits_out_an_outage_while_the_health_says_so_and_services_answer() {
    let (job, tap, vault) = (Job::new("test"), Tap::default(), Vault::new());
    let (down, attempts) = (Flag::default(), Counter::default());
    down.set(true);
    let (is_down, counter) = (down.clone(), attempts.clone());
    let call = move |number: u64, call: standfast::AsyncCall| {
        counter.raise_to(call.attempt().into());
        std::future::ready(if is_down.is_set() {
            Err(Failure::transient("no route to it"))
        } else {
            Ok(number)
        })
    };
    job.source("in", tap.clone())
        .map_async("call", AsyncOptions::new(), call)
        .sink("out", vault.sink());
    let (echo, _) = job.service("echo", |number: u8, _: State<()>| number);
    let running = job.start(config(Mode::Passive)).await.unwrap();
    tap.open_to(10);
    until(|| attempts.get() > 4 || running.snapshot().health.problems.concat().contains("failed"))
        .await;
    let health = running.snapshot().health;
    assert_says(
        [health.problems, health.notes].concat().concat(),
        &["call[0] is retrying: no route to it"],
    );
    running.faults().kill_primary("call").await.unwrap();
    assert_eq!(echo.ask((), 7).await.unwrap(), 7);
    down.set(false);
    vault.holds(10).await;
    assert_eq!((vault.visible(), running.report().failovers), (Vec::from_iter(0..10), 1));
}

#[tokio::test]
async fn a_handler_that_blocks_on_its_own_job_gets_an_error_at_once() {
    let (job, own) =
        (Job::new("test"), Arc::new(OnceLock::<(Service<u8, u8, String>, Handle)>::new()));
    let inside = own.clone();
    let (service, _) = job.service("asks", move |way: u8, _: State<()>| {
        let (service, job) = inside.get().unwrap();
        let error = match way {
            0 => block_on(service.ask(1, 9)).err(),
            1 => futures::executor::block_on(job.get::<u8, ()>("asks", 1)).err(),
            2 => block_on(job.checkpoint()).err(),
            _ => None,
        };
        error
            .filter(|it| it.kind() == ErrorKind::Request)
            .map(|it| it.to_string())
            .unwrap_or_default()
    });
    let running = job.start(Config::new()).await.unwrap();
    own.set((service.clone(), running.handle())).unwrap();
    for way in 0..3 {
        assert_says(service.ask(0, way).await.unwrap(), &["cannot block on its own job"]);
    }
    assert_eq!(running.report().failovers, 0);
}

/// A file may have holes.
fn taken_bytes(file: &std::fs::Metadata) -> u64 {
    #[cfg(unix)]
    return 512 * std::os::unix::fs::MetadataExt::blocks(file);
    #[cfg(not(unix))]
    file.len()
}

#[tokio::test]
async fn request_keys_that_expire_on_disk_give_their_space_back() {
    let (scratch, job) = (tempfile::tempdir().unwrap(), Job::new("test"));
    let (echo, _) = job.service("echo", |bytes: usize, _: State<()>| "x".repeat(bytes));
    let config = Config::new().state_memory(64 << 10).state_folder(scratch.path());
    let config = config.store(scratch.path().join("store"));
    let running =
        job.start(config.keep_request_keys(ms(4000)).checkpoint_interval(ms(100))).await.unwrap();
    let stored_bytes = || {
        let tables = glob::glob(&format!("{}/*/rows-*", scratch.path().display())).unwrap();
        tables.flatten().filter_map(|it| it.metadata().ok()).map(|it| taken_bytes(&it)).sum::<u64>()
    };
    for round in 0.. {
        let ask = |number: u32| echo.ask((), 20_000).once((round * 100 + number).to_be_bytes());
        assert!(join_all((0..100).map(ask)).await.iter().all(Result::is_ok));
        if stored_bytes() > 2 << 20 {
            break;
        }
    }
    until(|| stored_bytes() < 200_000).await;
    assert_eq!(running.report().failovers, 0);
}
