//! A job that changes: its settings while it runs, and its graph and types between runs.

use serde::{Deserialize, Serialize};
use standfast::{Alignment, Config, Context, Data, Job, Mode, Operator, Part, State};

use crate::support::*;

#[tokio::test]
async fn reconfigure_changes_mode_and_parallelism_with_no_loss_even_through_a_kill() {
    let (tap, vault) = (Tap::default(), Vault::new());
    let running = chain_job(&tap, &vault).start(config(Mode::Passive)).await.unwrap();
    for (round, &mode) in (1..).zip(Mode::ALL) {
        tap.open_to(round * 3000);
        let parallelism = [2, 5, 1][round as usize % 3];
        let next = config(mode).parallelism(parallelism).alignment(Alignment::Unaligned);
        let (pause, killed) =
            tokio::join!(running.reconfigure(next), running.faults().kill_primary("chain"));
        killed.unwrap();
        assert!(!pause.unwrap().is_zero());
        assert_eq!(running.tasks().await.unwrap().len(), 1 + 2 * parallelism);
    }
    let moved = running.reconfigure(Config::new().store("elsewhere")).await;
    assert_says(moved.unwrap_err(), &["`checkpoint.store`", "cannot change"]);
    tap.end();
    within(running.wait()).await.unwrap();
    assert_eq!(sorted(vault.visible()), expected_chain(0..15_000));
}

/// Keeps every number that its task has seen, and emits them all when it sees 1000 or more.
struct Hoard {
    whole: Option<bool>,
}

impl Operator for Hoard {
    type Key = ();
    type In = u64;
    type Out = u64;
    type State = Vec<u64>;

    fn process(&self, number: u64, cx: &mut Context<'_, Self>) {
        if number < 1000 {
            return cx.state().push(number);
        }
        let held = cx.state().discard();
        held.into_iter().flatten().for_each(|number| cx.emit(number));
    }

    fn rescale(&self, old: Vec<Vec<u64>>, part: Part) -> Option<Vec<u64>> {
        let all = old.into_iter().flatten();
        self.whole.map(|whole| if whole { all.collect() } else { part.split(all).collect() })
    }
}

#[tokio::test]
async fn unkeyed_state_is_split_or_handed_whole_as_its_operator_declares() {
    for (whole, copies) in [(Some(false), 1), (Some(true), 3), (None, 1)] {
        let (vault, job) = (Vault::new(), Job::new("test"));
        let (input, numbers) = job.input("numbers");
        numbers.rebalance("spread").process("hoard", Hoard { whole }).sink("vault", vault.sink());
        let config = config(Mode::Passive).alignment_timeout(ms(600_000));
        let running = job.start(config.clone().parallelism(2)).await.unwrap();
        for number in 0..30 {
            input.send(number).await.unwrap();
        }
        input.durable().await.unwrap();
        kill_each_task(&running).await;
        match running.reconfigure(config.parallelism(3)).await {
            Ok(_) => assert!(whole.is_some()),
            // The job goes on as it was.
            Err(error) => assert_says(error, &["`hoard`", "Operator::rescale"]),
        }
        for number in 1000..1003 {
            input.send(number).await.unwrap();
        }
        input.close();
        within(running.wait()).await.unwrap();
        assert_eq!(
            sorted(vault.visible()),
            (0..30).flat_map(|n| vec![n; copies]).collect::<Vec<_>>()
        );
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct First {
    hash: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Grown {
    #[serde(default)]
    seen: u64,
    hash: u64,
}

fn chain_with<S: Data + Default>(
    tap: &Tap,
    vault: &Vault<Link>,
    step: fn(&mut S, u64) -> u64,
) -> Job {
    let job = Job::new("test");
    job.source("numbers", tap.clone())
        .key_by(|number| number % KEYS)
        .stateful_map("chain", move |number, mut state: State<S>| {
            (number, step(&mut state, number))
        })
        .sink("vault", vault.sink());
    job
}

#[tokio::test]
async fn state_evolves_by_default_or_migration_and_otherwise_is_left_alone() {
    let (tap, vault, disk) = (Tap::default(), Vault::new(), Disk::default());
    let run = async |job: Job, limit: u64| {
        let running =
            disk.start(job, config(Mode::Passive).parallelism(limit as usize / 100)).await?;
        tap.open_to(limit);
        kill_each_task(&running).await;
        vault.holds(limit as usize).await;
        running.stop().await
    };
    let first = |it: &mut First, n| {
        it.hash = fold(it.hash, n);
        it.hash
    };
    let grown = |it: &mut Grown, n| {
        *it = Grown { seen: it.seen + 1, hash: fold(it.hash, n) };
        it.hash
    };
    let text = |it: &mut String, n| {
        *it = fold(it.parse().unwrap_or(0), n).to_string();
        it.parse().unwrap()
    };
    run(chain_with(&tap, &vault, first), 100).await.unwrap();
    run(chain_with(&tap, &vault, grown), 200).await.unwrap();
    let refused = run(chain_with(&tap, &vault, text), 300).await.unwrap_err();
    assert_says(refused, &["`chain`", "does not fit", "migration"]);
    for limit in [300, 400] {
        let job = chain_with(&tap, &vault, text);
        job.migrate("chain", 0, |old: Grown| old.hash.to_string());
        run(job, limit).await.unwrap();
    }
    assert_says(
        run(chain_with(&tap, &vault, grown), 500).await.unwrap_err(),
        &["`chain`", "version 1"],
    );
    assert_eq!(sorted(vault.visible()), expected_chain(0..400));
}

#[tokio::test]
async fn an_operator_can_be_added_but_dropping_state_takes_a_setting() {
    let (tap, vault, disk) = (Tap::default(), Vault::new(), Disk::default());
    let config = config(Mode::Passive);
    let run = async |extra: bool, config: Config, limit: u64| {
        let job = Job::new("test");
        let numbers = job.source("numbers", tap.clone());
        if extra {
            numbers.clone().key_by(|n| *n).deduplicate("extra").discard();
        }
        chain(numbers).sink("vault", vault.sink());
        let running = disk.start(job, config).await?;
        tap.open_to(limit);
        vault.holds(limit as usize).await;
        running.stop().await
    };
    run(false, config.clone(), 100).await.unwrap();
    run(true, config.clone(), 200).await.unwrap();
    assert_says(run(false, config.clone(), 300).await.unwrap_err(), &["`extra`", "drop_state"]);
    run(false, config.drop_state("extra"), 300).await.unwrap();
    assert_eq!(vault.visible(), expected_chain(0..300));
}

#[tokio::test]
async fn records_stored_on_an_edge_that_is_gone_are_refused_by_name() {
    let (tap, vault, disk) = (Tap::default(), Vault::new(), Disk::default());
    let config = config(Mode::Passive).channel_bytes(1024).alignment_timeout(ms(1));
    vault.stalled.set(true);
    let running = disk.start(chain_job(tap.open_to(10_000), &vault), config.clone()).await.unwrap();
    plateau(|| tap.read.get()).await;
    running.stop().await.unwrap();
    let job = Job::new("test");
    chain(job.source("numbers", tap).rebalance("between")).sink("vault", vault.sink());
    assert_says(disk.start(job, config).await.unwrap_err(), &["`numbers`", "edge to `chain`"]);
}

#[tokio::test]
async fn a_start_that_fails_leaves_the_store_as_good_as_it_was() {
    for mode in [Mode::Changelog, Mode::Passive] {
        let (tap, vault, disk) = (Tap::default(), Vault::new(), Disk::default());
        let start = async |parallelism| {
            let job = Job::new("test");
            let numbers = job.source("numbers", tap.clone()).rebalance("spread");
            numbers.process("hoard", Hoard { whole: None }).sink("vault", vault.sink());
            disk.start(job, Config::new().mode(mode).parallelism(parallelism)).await
        };
        let running = start(1).await.unwrap();
        tap.open_to(1001);
        vault.holds(1000).await;
        tap.open_to(1002);
        running.stop().await.unwrap();
        let job = chain_job(&tap, &Vault::new());
        assert_says(disk.start(job, Config::new()).await.unwrap_err(), &["drop_state"]);
        let unopenable = Job::new("test");
        let absent = standfast::JsonLinesSource::<u64>::new("absent.jsonl");
        unopenable.source("typo", absent).discard();
        let numbers = unopenable.source("numbers", tap.clone()).rebalance("spread");
        numbers.process("hoard", Hoard { whole: None }).sink("vault", vault.sink());
        assert_says(
            disk.start(unopenable, Config::new().mode(mode)).await.unwrap_err(),
            &["absent.jsonl"],
        );
        tap.end();
        within(start(1).await.unwrap().wait()).await.unwrap();
        assert_eq!(vault.visible(), (0..1000).collect::<Vec<_>>(), "{mode}");
    }
}

#[tokio::test]
async fn a_shorter_interval_applies_at_once_and_extreme_timeouts_are_harmless() {
    let (tap, vault) = (Tap::default(), Vault::new());
    let never = std::time::Duration::MAX;
    let patient =
        config(Mode::Passive).hang_timeout(never).stop_timeout(never).checkpoint_timeout(never);
    let running =
        chain_job(&tap, &vault).start(patient.clone().checkpoint_interval(never)).await.unwrap();
    running.reconfigure(patient).await.unwrap();
    tap.open_to(10);
    vault.holds(10).await;
    running.stop().await.unwrap();
}
