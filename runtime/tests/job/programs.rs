//! A changed program keeps its state whole, or is refused by operator with the cure.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use standfast::{
    Alignment, Commit, Config, Data, Expiry, Job, Key, Keyed, Mode, State, Stream, Timestamp,
    Watermarks, Window,
};
use tempfile::TempDir;

use crate::support::*;

macro_rules! types {
    ($($name:ident $fields:tt)*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        struct $name $fields
    )*};
}

types! {
    User { tenant: u64, user: u64 }
    Swapped { user: u64, tenant: u64 }
    WithRegion { tenant: u64, user: u64, #[serde(default)] region: String }
    Tenant { tenant: u64 }
    Account { balance: u64, note: String }
    Renamed { #[serde(default)] amount: u64, note: String }
    Aliased { #[serde(alias = "balance")] amount: u64, note: String }
    Bare { balance: u64 }
}

/// A store, a destination, and a source that goes on where the last run stopped.
struct Runs {
    store: TempDir,
    tap: Tap,
    vault: Vault<u64>,
    config: Config,
}

impl Runs {
    fn new() -> Self {
        let store = tempfile::tempdir().unwrap();
        let config = config(Mode::Passive).store(store.path()).parallelism(4);
        Self { store, tap: Tap::default(), vault: Vault::new(), config }
    }

    /// Its runs end as a crash does, and the next takes up their journals.
    fn journaled() -> Self {
        let runs = Self::new();
        let config = runs.config.clone().mode(Mode::Changelog).commit(Commit::Replicated);
        Self { config: config.checkpoint_interval(ms(600_000)), ..runs }
    }

    /// Runs the numbers up to `limit` through `program`, and waits for `count` results.
    async fn run(
        &self,
        (limit, count): (u64, usize),
        change: impl Fn(Config) -> Config,
        program: impl Fn(Stream<u64>) -> Stream<u64>,
    ) -> standfast::Result<Vec<u64>> {
        let (job, vault, before) = (Job::new("test"), &self.vault, self.vault.count());
        program(job.source("numbers", self.tap.clone())).sink("vault", vault.sink());
        let running = job.start(change(self.config.clone())).await?;
        self.tap.open_to(limit);
        until(|| vault.count() >= before + count && running.report().records_in == limit).await;
        if running.snapshot().tasks[0].mode == Mode::Changelog {
            let lock = std::fs::File::open(self.store.path().join("lock")).unwrap();
            drop(running);
            until(|| lock.try_lock().is_ok()).await;
        } else {
            running.stop().await?;
        }
        Ok(sorted(vault.visible().split_off(before)))
    }
}

fn count_by<K: Key>(key: fn(u64, u64) -> K) -> impl Fn(Stream<u64>) -> Stream<u64> {
    move |numbers| {
        let keyed = numbers.key_by(move |number| key(number % 10, number / 10 % 10));
        keyed.stateful_map("counts", |_, mut count: State<u64>| {
            *count += 1;
            *count
        })
    }
}

#[tokio::test]
async fn a_key_that_would_move_is_refused_and_the_cure_keeps_all_state() {
    async fn check<K: Key>(key: fn(u64, u64) -> K) {
        let (runs, journaled) = (Runs::new(), Runs::journaled());
        for runs in [&runs, &journaled] {
            runs.run((100, 100), |it| it, count_by(|tenant, user| User { tenant, user }))
                .await
                .unwrap();
            for tasks in [4, 3] {
                let refused = runs.run((200, 100), |it| it.parallelism(tasks), count_by(key)).await;
                assert_says(refused.unwrap_err(), &["`counts`", "type of key", "parallelism at 1"]);
            }
        }
        let moved = runs.run((200, 100), |it| it.operator_parallelism("counts", 1), count_by(key));
        assert_eq!(moved.await.unwrap(), [2; 100]);
        assert_eq!(runs.run((300, 100), |it| it, count_by(key)).await.unwrap(), [3; 100]);
    }
    check(|tenant, user| WithRegion { tenant, user, region: String::new() }).await;
    check(|tenant, user| Swapped { tenant, user }).await;
}

#[tokio::test]
async fn stored_keys_that_would_become_one_are_refused() {
    // Two keys that differ in `user` alone: in one piece, in two files, and in several tasks.
    for (tasks, limits) in [(1, &[2][..]), (1, &[1, 2]), (16, &[2])] {
        let (runs, job) = (Runs::new(), Job::new("test"));
        count_by(|user, tenant| User { tenant, user })(job.source("numbers", runs.tap.clone()))
            .discard();
        let running =
            job.start(runs.config.clone().mode(Mode::None).parallelism(tasks)).await.unwrap();
        for &limit in limits {
            runs.tap.open_to(limit);
            let last = User { tenant: 0, user: limit - 1 };
            within(async {
                while running.query::<_, u64>("counts", last.clone()).await.unwrap().is_none() {}
            })
            .await;
            running.checkpoint().await.unwrap();
        }
        running.stop().await.unwrap();
        let alone = |it: Config| it.parallelism(1).drop_state("counts.user");
        let refused = runs.run((2, 0), alone, count_by(|_, tenant| Tenant { tenant })).await;
        assert_says(refused.unwrap_err(), &["`counts`", "several stored keys"]);
    }
}

fn add_to<S: Data + Default>(field: fn(&mut S) -> &mut u64) -> impl Fn(Stream<u64>) -> Stream<u64> {
    move |numbers| {
        numbers.key_by(|number| number % 10).stateful_map(
            "accounts",
            move |_, mut state: State<S>| {
                *field(&mut state) += 1;
                *field(&mut state)
            },
        )
    }
}

#[tokio::test]
async fn a_stored_field_that_is_not_read_is_refused_by_name_unless_it_is_dropped() {
    for runs in [Runs::new(), Runs::journaled()] {
        runs.run((10, 10), |it| it, add_to(|it: &mut Account| &mut it.balance)).await.unwrap();
        let renamed = runs.run((20, 10), |it| it, add_to(|it: &mut Renamed| &mut it.amount)).await;
        assert_says(renamed.unwrap_err(), &["`accounts`", "field `balance`", "alias"]);
        let bare = || add_to(|it: &mut Bare| &mut it.balance);
        let refused = runs.run((20, 10), |it| it, bare()).await;
        assert_says(refused.unwrap_err(), &["`accounts.note` in `checkpoint.drop_state`"]);

        let aliased = runs.run((20, 10), |it| it, add_to(|it: &mut Aliased| &mut it.amount)).await;
        assert_eq!(aliased.unwrap(), [2; 10]);
        let dropped = |it: Config| it.drop_state("accounts.note").drop_state("accounts.amount");
        let emptied = runs.run((30, 10), dropped, add_to(|it: &mut Defaulted| &mut it.count)).await;
        assert_eq!(emptied.unwrap(), [1; 10]);
    }
}

types! {
    Defaulted { #[serde(default)] count: u64 }
}

#[tokio::test]
async fn a_number_that_its_new_type_would_round_is_refused() {
    let runs = Runs::new();
    let wide = |it: Stream<u64>| {
        it.key_by(|_| 0).stateful_map("sum", |_, mut sum: State<f64>| *sum += 0.1).map(|()| 0)
    };
    let narrow = |it: Stream<u64>| {
        it.key_by(|_| 0).stateful_map("sum", |_, mut sum: State<f32>| *sum += 0.1).map(|()| 0)
    };
    runs.run((1, 1), |it| it, wide).await.unwrap();
    assert_says(runs.run((2, 1), |it| it, narrow).await.unwrap_err(), &["`sum`", "round", "0.1"]);
}

#[tokio::test]
async fn a_field_of_a_queued_record_that_is_not_read_is_refused() {
    let (runs, vault) = (Runs::new(), Vault::<Account>::new());
    vault.stalled.set(true);
    let job = Job::new("test");
    let account = |balance| Account { balance, note: "kept".into() };
    job.source("numbers", runs.tap.open_to(10).clone()).map(account).sink("vault", vault.sink());
    let config = runs.config.clone().alignment(Alignment::Unaligned).alignment_timeout(ms(1));
    let running = job.start(config).await.unwrap();
    until(|| running.report().records_in == 10).await;
    assert!(running.checkpoint().await.unwrap().in_flight_bytes > 0);
    running.stop().await.unwrap();

    let (job, renamed) = (Job::new("test"), |amount| Renamed { amount, note: String::new() });
    job.source("numbers", runs.tap.clone()).map(renamed).sink("vault", Vault::new().sink());
    let refused = failure(job, runs.config.clone()).await;
    assert_says(refused, &["`vault`", "field `balance`"]);
}

fn timed(numbers: Stream<u64>) -> Keyed<u64, u64> {
    let timed = numbers.event_time(Watermarks::ordered(), |n| Timestamp::from_millis(*n as i64));
    // From 100 on, numbers only move the watermark.
    timed.key_by(|number| if *number < 100 { *number } else { 100 })
}

#[tokio::test]
async fn keys_that_were_stored_before_an_expiry_was_set_or_changed_expire() {
    let (hour, short) = (Duration::from_secs(3600), ms(20));
    let befores = [None, Some(Expiry::event_time(hour)), Some(Expiry::processing_time(hour))];
    for before in befores {
        for after in [Expiry::event_time(short), Expiry::processing_time(short)] {
            let (runs, job) = (Runs::new(), Job::new("test"));
            let program = |expiry: Option<Expiry>| {
                move |it| expiry.into_iter().fold(timed(it), Keyed::expire).deduplicate("seen")
            };
            runs.run((100, 100), |it| it, program(before)).await.unwrap();
            program(Some(after))(job.source("numbers", runs.tap.clone()))
                .sink("vault", Vault::new().sink());
            let running = job.start(runs.config.clone().parallelism(2)).await.unwrap();
            running.faults().kill_primary("seen").await.unwrap();
            runs.tap.open_to(200);
            for key in 0..100u64 {
                within(async {
                    while running.query::<_, bool>("seen", key).await.unwrap().is_some() {}
                })
                .await;
            }
        }
    }
}

#[tokio::test]
async fn a_longer_expiry_counts_from_the_last_record_of_each_key() {
    let program = |span| {
        move |numbers: Stream<u64>| {
            let time = |number: &u64| Timestamp::from_millis([550, 1450, 1950][*number as usize]);
            let timed = numbers.event_time(Watermarks::lagging(ms(600)), time);
            let keyed = timed.key_by(|number| *number == 1).expire(Expiry::event_time(ms(span)));
            keyed.deduplicate("seen")
        }
    };
    // The watermark is at 850 when the first key comes again. That then lives until 900, or 800.
    for (span, expected) in [(350, &[1][..]), (250, &[1, 2])] {
        let runs = Runs::new();
        runs.run((1, 1), |it| it, program(100)).await.unwrap();
        assert_eq!(runs.run((3, expected.len()), |it| it, program(span)).await.unwrap(), expected);
    }
    let runs = Runs::journaled();
    runs.run((1, 1), |it| it, program(100)).await.unwrap();
    assert_says(
        runs.run((1, 0), |it| it, program(350)).await.unwrap_err(),
        &["`seen`", "old `expire`"],
    );
}

#[tokio::test]
async fn a_parameter_that_gives_state_another_meaning_is_refused() {
    type Program = fn(Stream<u64>, u64) -> Stream<u64>;
    fn windows(numbers: Stream<u64>, window: Window, lateness: u64) -> Stream<u64> {
        let windows = timed(numbers).window(window).allow_lateness(ms(lateness));
        windows
            .aggregate("it", |count: &mut u64, _| *count += 1)
            .into_records()
            .map(|window| window.value)
    }
    fn sessions(numbers: Stream<u64>, gap: u64, lateness: u64) -> Stream<u64> {
        let sessions = timed(numbers).sessions(ms(gap)).allow_lateness(ms(lateness));
        sessions
            .aggregate("it", |count: &mut u64, _| *count += 1, |a, b| *a += b)
            .into_records()
            .map(|it| it.value)
    }
    fn join(numbers: Stream<u64>, before: u64, after: u64) -> Stream<u64> {
        let side = timed(numbers);
        side.clone().interval_join("it", side, ms(before), ms(after)).map(|pair| pair.0)
    }
    let programs: [(Program, &str, bool); 8] = [
        (|it, n| windows(it, Window::tumbling(ms(n)), 0), "windows of 500 ms", false),
        (|it, n| windows(it, Window::sliding(ms(1000), ms(n)), 0), "every 500 ms", false),
        (|it, n| windows(it, Window::tumbling(ms(10)), n), "`allow_lateness` has grown", true),
        (|it, n| sessions(it, n, 0), "a gap of 500 ms", false),
        (|it, n| sessions(it, 10, n), "`allow_lateness` has grown", true),
        (|it, n| join(it, n, 0), "`before` has grown", true),
        (|it, n| join(it, 0, n), "`after` has grown", true),
        (
            |it, n| {
                let side = timed(it);
                side.clone().window_join("it", side, Window::tumbling(ms(n))).map(|pair| pair.0)
            },
            "a join of windows of 500 ms",
            false,
        ),
    ];
    for (index, (program, says, may_shrink)) in programs.into_iter().enumerate() {
        let runs = if index % 4 == 0 { Runs::journaled() } else { Runs::new() };
        runs.run((10, 0), |it| it, |it| program(it, 500)).await.unwrap();
        let grown = runs.run((10, 0), |it| it, |it| program(it, 1000)).await;
        assert_says(grown.unwrap_err(), &["`it`", says, "checkpoint.drop_state"]);
        assert_eq!(runs.run((20, 0), |it| it, |it| program(it, 250)).await.is_ok(), may_shrink);
    }
}

#[tokio::test]
async fn a_savepoint_is_gone_back_to_again_under_a_new_tag() {
    let (runs, job) = (Runs::new(), Job::new("test"));
    let program = || add_to(|it: &mut Bare| &mut it.balance);
    program()(job.source("numbers", runs.tap.clone())).sink("vault", Vault::new().sink());
    let running = job.start(runs.config.clone()).await.unwrap();
    running.savepoint("empty").await.unwrap();
    running.stop().await.unwrap();
    for (request, limit, counts) in
        [("empty", 10, 1..2), ("empty", 20, 2..3), ("empty#2", 20, 1..3)]
    {
        let expected: Vec<_> = counts.flat_map(|count| [count; 10]).collect();
        let found =
            runs.run((limit, expected.len()), |it| it.restore_savepoint(request), program());
        assert_eq!(found.await.unwrap(), expected, "{request}");
    }
}

#[tokio::test]
async fn a_query_of_another_type_names_the_types_as_they_were_written() {
    let running = chain_job(&Tap::default(), &Vault::new()).start(Config::new()).await.unwrap();
    let state = running.query::<u64, String>("chain", 0).await.unwrap_err();
    assert!(
        state.to_string().ends_with("state: it is a `u64`, not a `alloc::string::String`"),
        "{state}"
    );
    let key = running.query::<i8, u64>("chain", 0).await.unwrap_err();
    assert!(key.to_string().ends_with("key: it is a `i8`, not a `u64`"), "{key}");
}
