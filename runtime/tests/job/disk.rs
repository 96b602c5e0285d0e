//! State that is over its budget, on a real disk.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use standfast::internal::{self, BlockStore, StateDisk};
use standfast::{
    CatchUp, Config, Context, Declare, Event, Expiry, IterSource, Job, ListState, MapState, Mode,
    Operator, State, Timer, Timestamp, Watermarks,
};

use crate::support::*;

const BUDGET: usize = 128 << 10;
const MANY: u64 = 1500;
const SEEN: MapState<u64, u64> = MapState::new("seen");
const TRAIL: ListState<u64> = ListState::new("trail");

/// Uses every kind of state. A number's timer fires two rounds of the keys after it.
struct Everything;

impl Operator for Everything {
    type Key = String;
    type In = u64;
    type Out = Link;
    type State = u64;

    fn declare(&self, state: &mut Declare<String>) {
        state.map(&SEEN).list(&TRAIL);
    }

    fn process(&self, number: u64, cx: &mut Context<'_, Self>) {
        let hash = fold(*cx.state(), number);
        *cx.state() = hash;
        cx.map(&SEEN).insert(number, hash);
        cx.list(&TRAIL).push(number);
        cx.set_timer(Timer::event(cx.time() + ms(2 * MANY)));
    }

    fn on_timer(&self, _: Timer, cx: &mut Context<'_, Self>) {
        let number = cx.list(&TRAIL).pop_front().unwrap();
        let hash = cx.map(&SEEN).remove(&number).unwrap();
        cx.emit((number, hash));
    }
}

/// Some are longer than the store allows.
fn key(number: u64) -> String {
    let key = number % MANY;
    format!("{key:04}") + &" ".repeat(if key == 7 { 70_000 } else { 0 })
}

fn expected(count: u64) -> Vec<Link> {
    let mut hashes = vec![0; MANY as usize];
    let link = |number| {
        let hash = &mut hashes[(number % MANY) as usize];
        *hash = fold(*hash, number);
        (number, *hash)
    };
    (0..count).map(link).collect()
}

fn job(tap: &Tap, vault: &Vault<Link>) -> Job {
    let job = Job::new("test");
    job.source("numbers", tap.clone())
        .event_time(Watermarks::ordered(), |&number| Timestamp::from_millis(number as i64))
        .key_by(|&number| key(number))
        .expire(Expiry::event_time(ms(10 * MANY)))
        .process("all", Everything)
        .sink("vault", vault.sink());
    job
}

fn with_budget(config: Config, scratch: &Path) -> Config {
    config.state_memory(BUDGET).state_folder(scratch.join("spill"))
}

fn folders(scratch: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(scratch.join("spill")).unwrap();
    sorted(entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect())
}

/// What the files in `folder` hold.
fn bytes_in(folder: &Path) -> u64 {
    let files = std::fs::read_dir(folder).unwrap().flatten();
    files.filter_map(|file| file.metadata().ok()).map(|it| it.len()).sum()
}

/// The files of rows that are over the budget.
fn row_files(scratch: &Path) -> Vec<std::path::PathBuf> {
    glob::glob(&format!("{}/spill/*/rows-*", scratch.display())).unwrap().flatten().collect()
}

#[tokio::test]
async fn all_state_spills_in_every_mode_and_restores_with_or_without_a_budget() {
    for (index, mode) in Mode::ALL.iter().copied().enumerate() {
        let (scratch, tap, vault) = (tempfile::tempdir().unwrap(), Tap::default(), Vault::new());
        let catch_up = [CatchUp::Primary, CatchUp::Checkpoint][index % 2];
        let plain = config(mode).store(scratch.path().join("store")).catch_up(catch_up);
        let runs = [
            with_budget(plain.clone(), scratch.path()),
            plain.clone().parallelism(2),
            with_budget(plain.parallelism(3), scratch.path()),
        ];
        for (run, config) in (1..).zip(runs) {
            let running = job(&tap, &vault).start(config).await.unwrap();
            tap.open_to((run + 1) * MANY);
            until(|| running.report().records_in == (run + 1) * MANY).await;
            if run != 2 {
                until(|| !folders(scratch.path()).is_empty()).await;
                within(running.protected()).await.unwrap();
                running.faults().kill_primary("all").await.unwrap();
                within(running.protected()).await.unwrap();
                assert_eq!(running.report().failovers + running.report().rollbacks, 1);
            }
            if run == 3 {
                tap.end();
                within(running.wait()).await.unwrap();
            } else {
                within(running.stop()).await.unwrap();
            }
        }
        assert_eq!(sorted(vault.visible()), expected(4 * MANY), "{mode}");
        until(|| folders(scratch.path()).is_empty()).await;
    }
}

#[tokio::test]
async fn reads_and_scans_see_what_is_on_disk_and_memory_stays_within_the_budget() {
    let (scratch, tap, vault) = (tempfile::tempdir().unwrap(), Tap::default(), Vault::new());
    let running = job(&tap, &vault)
        .start(with_budget(config(Mode::Passive), scratch.path()).parallelism(2))
        .await
        .unwrap();
    tap.open_to(2 * MANY + 1);
    vault.holds(1).await;
    let hashes: BTreeMap<_, _> =
        expected(2 * MANY + 1).into_iter().map(|(number, hash)| (key(number), hash)).collect();
    // A checkpoint may overtake records, so only the state shows that both tasks have had their last.
    for last in (2 * MANY - 30..=2 * MANY).map(key) {
        let hash = Some(hashes[&last]);
        within(async { while running.get("all", last.clone()).await.unwrap() != hash {} }).await;
    }
    within(running.checkpoint()).await.unwrap();

    let (first, rest) = tokio::join!(
        running.scan::<String, u64>("all", .., 400),
        running.scan_prefix::<u64>("all", "", Some("0399"), 10_000)
    );
    assert_eq!([first.unwrap(), rest.unwrap()].concat(), Vec::from_iter(hashes.clone()));
    assert_eq!(running.get("all", key(7)).await.unwrap(), Some(hashes[&key(7)]));
    assert_eq!(running.query_list("all", &TRAIL, key(9), 0..10).await.unwrap(), [9, 9 + MANY]);
    let tasks = running.snapshot().tasks;
    assert!(tasks.iter().filter_map(|it| it.state_memory_bytes).sum::<u64>() < 2 * BUDGET as u64);
}

#[tokio::test]
async fn request_keys_are_kept_on_disk_and_forgotten_there() {
    let (scratch, job) = (tempfile::tempdir().unwrap(), Job::new("test"));
    let (counts, _) = job.service("counts", |(): (), mut count: State<u64>| {
        *count += 1;
        *count
    });
    let config = Config::new()
        .store(scratch.path().join("store"))
        .state_memory(4096)
        .state_folder(scratch.path());
    let running = job.start(config.clone()).await.unwrap();
    for _ in 0..2 {
        for n in 0..300u64 {
            assert_eq!(counts.ask(n % 100, ()).once(n.to_string()).await.unwrap(), n / 100 + 1);
        }
        running.faults().kill_primary("counts").await.unwrap();
        within(running.protected()).await.unwrap();
    }
    // If they had only seemed old, they would count again under the longer time.
    running.reconfigure(config.clone().keep_request_keys(ms(1))).await.unwrap();
    let stored_bytes = || bytes_in(&scratch.path().join("store/state"));
    let before = stored_bytes();
    within(async {
        while stored_bytes() > before / 3 {
            running.checkpoint().await.unwrap();
        }
    })
    .await;
    running.reconfigure(config).await.unwrap();
    assert_eq!(counts.ask(0, ()).once("0").await.unwrap(), 4);
}

#[tokio::test]
async fn no_checkpoint_after_the_first_writes_everything_and_old_files_still_go() {
    let (scratch, tap, job) = (tempfile::tempdir().unwrap(), Tap::default(), Job::new("test"));
    let key = |&n: &u64| if n < 10_000 { n } else { n * 7 % 10_000 };
    let add = |n: u64, mut sum: State<u64>| *sum += n;
    job.source("numbers", tap.clone()).key_by(key).stateful_map("sums", add).discard();
    let store = scratch.path().join("store");
    let config =
        with_budget(Config::new().store(&store).checkpoint_interval(ms(3_600_000)), scratch.path());
    // Otherwise a checkpoint could store records in place of their rows.
    let config = config.alignment(standfast::Alignment::Aligned);
    let (running, mut sizes) = (job.start(config.retain_checkpoints(1)).await.unwrap(), Vec::new());
    for limit in (10_000..=40_000).step_by(500) {
        tap.open_to(limit);
        until(|| running.report().records_in == limit).await;
        let is_on_disk = || running.snapshot().tasks.iter().any(|it| it.state_disk_bytes > Some(0));
        until(|| !sizes.is_empty() || is_on_disk()).await;
        while within(running.query::<u64, u64>("sums", 9999)).await.unwrap().is_none() {
            tokio::time::sleep(ms(1)).await;
        }
        sizes.push(within(running.checkpoint()).await.unwrap().state_bytes);
    }
    assert!(sizes[1..].iter().all(|&size| size < sizes[0] / 2), "{sizes:?}");
    let has_first = || {
        std::fs::read_dir(store.join("state"))
            .unwrap()
            .any(|it| it.unwrap().file_name().to_string_lossy().starts_with("0000000001"))
    };
    until(|| !has_first()).await;

    running
        .reconfigure(
            Config::new()
                .store(&store)
                .state_folder(scratch.path().join("spill"))
                .state_memory(1 << 30),
        )
        .await
        .unwrap();
    let mut sums = vec![0; 10_000];
    (0..40_000).for_each(|n| sums[key(&n) as usize] += n);
    assert_eq!(
        running.scan::<u64, u64>("sums", .., 10_000).await.unwrap(),
        Vec::from_iter((0..).zip(sums))
    );
}

#[tokio::test]
async fn a_failing_disk_fails_a_replica_over_and_then_the_job_and_nothing_is_lost() {
    let (scratch, tap, vault) = (tempfile::tempdir().unwrap(), Tap::default(), Vault::new());
    let (spill, config) =
        (scratch.path().join("spill"), config(Mode::Changelog).store(scratch.path().join("store")));
    let config = with_budget(config, scratch.path()).retry_for(ms(200));
    let running = job(&tap, &vault).start(config.clone()).await.unwrap();
    tap.open_to(3 * MANY);
    vault.holds(MANY as usize).await;
    // What is there cannot be read, and nothing can be written below a file.
    for file in row_files(scratch.path()) {
        std::fs::write(file, "").unwrap();
    }
    std::fs::rename(&spill, scratch.path().join("moved")).unwrap();
    std::fs::write(&spill, "").unwrap();
    tap.open_to(4 * MANY).end();
    let handle = running.handle();
    assert_says(
        within(running.wait()).await.unwrap_err(),
        &["`state.folder`", spill.to_str().unwrap()],
    );
    assert!(handle.report().failovers > 0);
    assert_says(
        failure(job(&tap, &vault), config.clone()).await,
        &["`state.folder`", "cannot be used"],
    );

    std::fs::remove_file(&spill).unwrap();
    within(job(&tap, &vault).start(config).await.unwrap().wait()).await.unwrap();
    assert_eq!(sorted(vault.visible()), expected(4 * MANY));
}

#[tokio::test]
async fn damage_to_a_file_of_rows_costs_a_failover_and_no_result() {
    let (scratch, tap, vault) = (tempfile::tempdir().unwrap(), Tap::default(), Vault::new());
    let config = config(Mode::Changelog).store(scratch.path().join("store"));
    let running = job(&tap, &vault).start(with_budget(config, scratch.path())).await.unwrap();
    tap.open_to(3 * MANY);
    vault.holds(MANY as usize).await;
    for file in row_files(scratch.path()) {
        let noise = vec![0x55; file.metadata().unwrap().len() as usize];
        std::io::Write::write_all(
            &mut std::fs::File::options().write(true).open(file).unwrap(),
            &noise,
        )
        .unwrap();
    }
    tap.open_to(4 * MANY).end();
    assert!(within(running.wait()).await.unwrap().failovers > 0);
    assert_eq!(sorted(vault.visible()), expected(4 * MANY));
}

fn sums(tap: &Tap) -> Job {
    let (job, add) = (Job::new("test"), |n: u64, mut sum: State<u64>| *sum += n);
    job.source("numbers", tap.clone())
        .key_by(|n| n * 7919 % 20_000)
        .stateful_map("sums", add)
        .discard();
    job
}

/// `records_in` would not do, as it counts what is still queued in the source.
async fn until_summed(running: &standfast::Running, count: u64) {
    let key = |n: u64| n * 7919 % 20_000;
    for n in count.saturating_sub(8)..count {
        let sum = (0..=n).filter(|&it| key(it) == key(n)).sum();
        within(async {
            while running.query::<u64, u64>("sums", key(n)).await.unwrap() < Some(sum) {
                tokio::time::sleep(ms(1)).await;
            }
        })
        .await;
    }
}

async fn assert_sums(running: &standfast::Running, count: u64) {
    let mut sums = BTreeMap::new();
    (0..count).for_each(|n| *sums.entry(n * 7919 % 20_000).or_default() += n);
    assert_eq!(
        running.scan::<u64, u64>("sums", ..10_000, 10_000).await.unwrap(),
        Vec::from_iter(sums.into_iter().take(10_000))
    );
}

#[tokio::test]
async fn a_start_writes_only_what_has_changed_since_the_last_run() {
    let (scratch, tap) = (tempfile::tempdir().unwrap(), Tap::default());
    let plain = Config::new().store(scratch.path().join("store")).retain_checkpoints(1);
    let plain = plain.checkpoint_interval(ms(3_600_000)).alignment(standfast::Alignment::Aligned);
    let mut sizes = Vec::new();
    for (run, count) in (20_000..20_400).step_by(100).enumerate() {
        let config =
            if run % 2 == 0 { with_budget(plain.clone(), scratch.path()) } else { plain.clone() };
        let running = sums(&tap).start(config).await.unwrap();
        tap.open_to(count);
        until_summed(&running, count).await;
        running.faults().kill_primary("sums").await.unwrap();
        sizes.push(within(running.checkpoint()).await.unwrap().state_bytes);
        assert_sums(&running, count).await;
        within(running.stop()).await.unwrap();
    }
    assert!(sizes[1..].iter().all(|&size| size < sizes[0] / 20), "{sizes:?}");
}

#[tokio::test]
async fn a_rescale_leaves_the_rows_on_disk_where_they_are() {
    let (scratch, tap) = (tempfile::tempdir().unwrap(), Tap::default());
    let config = with_budget(stored(&scratch.path().join("store")), scratch.path());
    let config = config.alignment(standfast::Alignment::Aligned);
    let running = sums(&tap).start(config.clone()).await.unwrap();
    tap.open_to(20_000);
    until_summed(&running, 20_000).await;
    within(running.checkpoint()).await.unwrap();
    let before = row_files(scratch.path());
    assert_eq!(before.len(), 2);
    for parallelism in [4, 2] {
        within(running.protected()).await.unwrap();
        within(running.reconfigure(config.clone().parallelism(parallelism))).await.unwrap();
        assert_sums(&running, 20_000).await;
        let size = |file: &std::path::PathBuf| file.metadata().map_or(0, |it| it.len());
        let (old, all) = (
            before.iter().map(size).sum::<u64>(),
            row_files(scratch.path()).iter().map(size).sum::<u64>(),
        );
        assert!(
            all - old < old / 4,
            "at {parallelism}, {old} of {all} bytes are in the first tasks' files"
        );
    }
    tap.open_to(50_000);
    kill_each_task(&running).await;
    until_summed(&running, 50_000).await;
    within(running.checkpoint()).await.unwrap();
    assert_sums(&running, 50_000).await;
    assert_eq!(running.stop().await.unwrap().rollbacks, 0);
    assert!(row_files(scratch.path()).is_empty());
    assert_sums(&sums(&tap).start(config).await.unwrap(), 50_000).await;
}

#[tokio::test]
async fn every_kind_of_state_on_disk_goes_through_rescales_under_load() {
    let (scratch, tap, vault) = (tempfile::tempdir().unwrap(), Tap::default(), Vault::new());
    let config =
        with_budget(config(Mode::Passive).store(scratch.path().join("store")), scratch.path());
    let running = job(&tap, &vault).start(config.clone()).await.unwrap();
    for (round, parallelism) in (3..).zip([3, 2, 1]) {
        tap.open_to(round * MANY);
        vault.holds((round as usize - 2) * MANY as usize - 10).await;
        tap.open_to(round * MANY + 500);
        within(running.reconfigure(config.clone().parallelism(parallelism))).await.unwrap();
    }
    tap.end();
    within(running.wait()).await.unwrap();
    assert_eq!(sorted(vault.visible()), expected(5 * MANY + 500));
}

#[tokio::test]
async fn without_a_store_checkpoints_go_to_the_disk_too() {
    let (scratch, tap) = (tempfile::tempdir().unwrap(), Tap::default());
    let config = with_budget(config(Mode::None), scratch.path()).checkpoint_interval(ms(3_600_000));
    let running = sums(&tap).start(config.alignment(standfast::Alignment::Aligned)).await.unwrap();
    tap.open_to(30_000);
    until_summed(&running, 30_000).await;
    within(running.checkpoint()).await.unwrap();
    assert_eq!(row_files(scratch.path()).len(), 2);
    running.faults().kill_primary("sums").await.unwrap();
    within(running.protected()).await.unwrap();
    within(running.checkpoint()).await.unwrap();
    assert_eq!(running.report().rollbacks, 1);
    assert_sums(&running, 30_000).await;
}

#[tokio::test]
async fn a_task_that_deletes_and_deletes_waits_while_checkpoints_fail() {
    delete_while_checkpoints_fail(Config::new(), 2000).await;
}

#[tokio::test]
async fn rows_that_come_and_go_at_once_are_deletions_too_if_a_standby_computes_them() {
    delete_while_checkpoints_fail(Config::new().mode(Mode::Active).journal(true), 0).await;
}

/// Each row is deleted when `later` more have been made.
async fn delete_while_checkpoints_fail(config: Config, later: u64) {
    let (job, tap, store) = (Job::new("test"), Tap::default(), Disk::default());
    let pass = |n: u64, mut state: State<u64>| {
        if n.is_multiple_of(2) { *state = n } else { _ = state.discard() }
    };
    let key_of = move |n: &u64| n / 2 + if n.is_multiple_of(2) { later } else { 0 };
    job.source("numbers", tap.clone()).key_by(key_of).stateful_map("brief", pass).discard();
    let config = config.outbox_bytes(16 << 10).channel_bytes(4 << 10).checkpoint_interval(ms(20));
    let running = store.start(job, config).await.unwrap();
    store.full_of_state.set(true);
    tap.open_to(200_000).end();
    let waits = |task: &standfast::TaskSnapshot| {
        task.name.operator() == "brief" && task.waits_for == Some(standfast::Wait::Checkpoint)
    };
    until(|| running.snapshot().tasks.iter().any(|it| waits(it) && it.state_rows > 8192)).await;
    assert!(running.report().records_in < 50_000);
    store.full_of_state.set(false);
    assert_eq!(within(running.wait()).await.unwrap().records_in, 200_000);
}

#[tokio::test]
async fn only_what_dead_processes_have_left_is_removed() {
    let scratch = tempfile::tempdir().unwrap();
    let spill = scratch.path().join("spill");
    for file in [
        "standfast-state-dead/standfast-owner",
        "standfast-state-live/standfast-owner",
        "standfast-state-mine/notes",
        "other/standfast-owner",
    ] {
        std::fs::create_dir_all(spill.join(file).parent().unwrap()).unwrap();
        std::fs::write(spill.join(file), "").unwrap();
    }
    let live = std::fs::File::open(spill.join("standfast-state-live/standfast-owner")).unwrap();
    live.lock().unwrap();
    let _running = job(&Tap::default(), &Vault::new())
        .start(with_budget(Config::new(), scratch.path()))
        .await
        .unwrap();
    assert_eq!(folders(scratch.path()), ["other", "standfast-state-live", "standfast-state-mine"]);
}

/// It takes for as long as the flag is set to open, and then fails.
struct Slow(Flag, Counter);

impl StateDisk for Slow {
    fn open(&self) -> io::Result<Box<dyn BlockStore>> {
        self.1.add(1);
        self.0.block_while_set();
        Err(io::ErrorKind::StorageFull.into())
    }

    fn locate(&self) -> String {
        "slow".to_owned()
    }
}

#[tokio::test]
async fn a_slow_disk_holds_up_no_other_task_and_is_no_hang() {
    let (job, tap, vault, (stalled, opened)) =
        (Job::new("test"), Tap::default(), Vault::new(), <(Flag, Counter)>::default());
    job.source("many", IterSource::new(0..10_000u64)).key_by(|n| *n).deduplicate("large").discard();
    job.source("numbers", tap.clone()).sink("vault", vault.sink());
    let graph = internal::graph(job);
    graph.mount(Arc::new(Slow(stalled.clone(), opened.clone())));
    stalled.set(true);
    let config = Config::new().threads(2).state_memory(BUDGET).hang_timeout(ms(1000));
    let running = internal::start(graph, config, None).await.unwrap();
    let mut events = running.events();
    until(|| opened.get() > 0).await;
    for limit in 1..=200 {
        tap.open_to(limit);
        vault.holds(limit as usize).await;
        tokio::time::sleep(ms(10)).await;
    }
    assert_eq!(running.report().failovers, 0);
    stalled.set(false);
    let error = next_event(&mut events, |event| match event {
        Event::ThreadAbandoned { .. } => panic!("it was taken for a hang"),
        Event::Retrying { error, .. } => Some(error),
        _ => None,
    });
    assert_says(error.await, &["`state.folder` slow has failed"]);
}

#[tokio::test]
async fn a_value_that_would_come_back_as_another_fails_the_job_even_if_a_checkpoint_has_it_first() {
    for pause_at in [10_000, 10] {
        let (job, tap) = (Job::new("test"), Tap::default());
        let mark = |n: u64, mut state: State<Option<Option<u8>>>| {
            *state = Some(Some(1).filter(|_| n != 5))
        };
        job.source("numbers", tap.clone()).key_by(|n| *n).stateful_map("marks", mark).discard();
        let running = job.start(Config::new().state_memory(BUDGET)).await.unwrap();
        tap.open_to(pause_at);
        until(|| tap.read.get() >= 10).await;
        let _ = within(running.checkpoint()).await;
        tap.open_to(10_000).end();
        assert_says(within(running.wait()).await.unwrap_err(), &["checkpoint.check_values"]);
    }
}

#[tokio::test]
async fn a_standby_that_joins_learns_of_deletions_that_have_left_memory() {
    let scratch = tempfile::tempdir().unwrap();
    let config = with_budget(config(Mode::Passive), scratch.path()).state_memory(4096);
    let config = config.store(scratch.path().join("store")).checkpoint_interval(ms(3_600_000));
    let start = async || {
        let job = Job::new("test");
        let (input, changes) = job.input::<(u64, bool)>("changes");
        let apply = |keeps, mut state: standfast::State<u64>| {
            if keeps { *state = 1 } else { _ = state.discard() }
        };
        changes.keyed().stateful_map("set", apply).discard();
        (input, job.start(config.clone()).await.unwrap())
    };
    let (input, running) = start().await;
    let send = async |keys: std::ops::Range<u64>, keeps| {
        let last = keys.end - 1;
        for key in keys {
            input.send((key, keeps)).await.unwrap();
        }
        while running.query::<u64, u64>("set", last).await.unwrap().is_some() != keeps {}
    };
    send(0..500, true).await;
    running.checkpoint().await.unwrap();
    send(0..250, false).await;
    send(500..1000, true).await;
    running.faults().kill_standby("set").await.unwrap();
    within(running.protected()).await.unwrap();
    running.faults().kill_primary("set").await.unwrap();
    within(running.stop()).await.unwrap();

    let (_input, running) = start().await;
    for key in (0..1000).step_by(7) {
        assert_eq!(
            running.query::<u64, u64>("set", key).await.unwrap().is_some(),
            key >= 250,
            "{key}"
        );
    }
}
