//! Programs that could give a wrong result without a word. Each gives the right one, or is refused.

use std::collections::BTreeMap;
use std::time::Duration;

use standfast::{
    AsyncOptions, BroadcastState, Config, Context, Data, Declare, ErrorKind, Expiry, Handler,
    IterSource, Job, Keyed, MapState, Mode, Operator, Stream, Timer, Timestamp, Update, Watermarks,
    Window,
};

use crate::support::*;

const SECOND: Duration = Duration::from_secs(1);

fn timed<T: Data>(job: &Job, name: &str, records: Vec<(T, i64)>) -> Stream<(T, i64)> {
    let records = job.source(name, IterSource::new(records));
    records.event_time(Watermarks::ordered(), |&(_, millis)| Timestamp::from_millis(millis))
}

async fn refusal(build: impl FnOnce(&Job)) -> standfast::Error {
    let job = Job::new("test");
    build(&job);
    job.start(Config::new()).await.map(drop).unwrap_err()
}

const RATES: BroadcastState<u64, u64> = BroadcastState::new("rates");

struct Convert;

impl Operator for Convert {
    type Key = u64;
    type In = u64;
    type Out = Option<u64>;
    type State = ();

    fn process(&self, amount: u64, cx: &mut Context<'_, Self>) {
        let converted = cx.broadcast_item(&RATES, cx.key()).map(|rate| rate * amount);
        cx.emit(converted);
    }
}

#[tokio::test]
async fn broadcast_updates_that_end_are_loaded_before_the_first_record() {
    let (job, vault, held) = (Job::new("test"), Vault::new(), Flag::default());
    held.set(true);
    let wait = {
        let held = held.clone();
        move |rate, _| {
            let held = held.clone();
            async move {
                held.cleared().await;
                Ok(rate)
            }
        }
    };
    let rates = job.source("rates", IterSource::new((0..10).map(|it| (it, Some(it + 1)))));
    let rates = rates.map_async("slow", AsyncOptions::new(), wait);
    let payments = job.source("payments", IterSource::new((0..1000).map(|it| (it % 10, it))));
    payments.keyed().process_with("convert", Convert, &RATES, rates).sink("out", vault.sink());
    let running = job.start(config(Mode::Passive).parallelism(2)).await.unwrap();
    until(|| running.report().records_in == 1010).await;
    kill_each_task(&running).await;
    held.set(false);
    assert!(within(running.wait()).await.unwrap().failovers > 5);
    let expected = (0..1000).map(|it| Some(it * (it % 10 + 1)));
    assert_eq!(sorted(vault.visible()), sorted(expected.collect()));
}

/// The running sum of 1, 2 and 3, keyed again.
fn sums(job: &Job) -> Keyed<(), u32> {
    let amounts = timed(job, "amounts", vec![(1u32, 0), (2, 1), (3, 2)]).key_by(|_| 'a');
    let sums = amounts.aggregate("sums", |sum: &mut u32, (amount, _)| *sum += amount);
    sums.filter_map(|update| update.value).key_by(|_| ())
}

#[tokio::test]
async fn no_operator_counts_an_update_as_a_new_record() {
    let add = |sum: &mut u32, more: &u32| *sum += more;
    let counters: [&dyn Fn(&Job); 11] = [
        &|job| sums(job).aggregate("total", add).discard(),
        &|job| sums(job).window(Window::tumbling(SECOND)).aggregate("total", add).discard(),
        &|job| sums(job).window(Window::tumbling(SECOND)).updates("total", add).discard(),
        &|job| sums(job).sessions(SECOND).aggregate("total", add, |a, b| *a += b).discard(),
        &|job| sums(job).count_windows("total", 3, 3, add).discard(),
        &|job| sums(job).over_last("total", 3, add).discard(),
        &|job| sums(job).count_distinct("total", |it| *it).discard(),
        &|job| sums(job).top("total", 2, |it| *it).discard(),
        &|job| timed(job, "other", vec![((), 0)]).keyed().join(sums(job)).inner("total").discard(),
        &|job| {
            let called = sums(job).map_async("call", AsyncOptions::new(), async |it, _| Ok(it));
            called.key_by(|_| ()).aggregate("total", add).discard();
        },
        &|job| {
            let pushed = job.source("in", IterSource::new([Update::put(1u8, 1u32)]));
            pushed.map(|it| it.value.unwrap_or(0)).key_by(|_| ()).aggregate("total", add).discard();
        },
    ];
    for build in counters {
        let error = refusal(build).await;
        assert_eq!((error.kind(), error.operator()), (ErrorKind::Graph, Some("total")));
        assert_says(error, &["updates", "`regroup`"]);
    }
}

#[tokio::test]
async fn the_last_update_of_each_key_arrives_last_across_a_rescale() {
    for fuse in [true, false] {
        let (job, tap, vault) = (Job::new("test"), Tap::default(), Vault::new());
        let numbers = job.source("numbers", tap.clone()).key_by(|number| number % 64);
        let counts = numbers.aggregate("counts", |count: &mut u64, _| *count += 1);
        counts.map(|update| (update.key, update.value)).sink("out", vault.sink());
        let settings = |parallelism| config(Mode::Passive).fuse(fuse).parallelism(parallelism);
        let running = job.start(settings(2)).await.unwrap();
        vault.stalled.set(true);
        tap.open_to(6400);
        until(|| running.report().records_in == 6400).await;
        within(running.reconfigure(settings(3))).await.unwrap();
        tap.open_to(6464).end();
        until(|| running.report().records_in == 6464).await;
        vault.stalled.set(false);
        within(running.wait()).await.unwrap();
        let mut by_key = BTreeMap::<u64, Vec<_>>::new();
        for (key, count) in vault.visible() {
            by_key.entry(key).or_default().extend(count);
        }
        assert_eq!(by_key, (0..64).map(|key| (key, Vec::from_iter(1..=101))).collect());
    }
}

#[tokio::test]
async fn what_would_reorder_updates_is_refused() {
    let updates = |job: &Job| sums(job).last("latest");
    let unordered = || AsyncOptions::new().unordered();
    assert_says(
        refusal(|job| updates(job).rebalance("deal").discard()).await,
        &["`deal`", "overtake"],
    );
    assert_says(
        refusal(|job| updates(job).map_async("call", unordered(), async |it, _| Ok(it)).discard())
            .await,
        &["`call`", "overtake"],
    );
    let job = Job::new("test");
    updates(&job).for_each("out", drop);
    assert_says(failure(job, Config::new().operator_parallelism("out", 2)).await, &["`apply`"]);
}

#[tokio::test]
async fn a_window_that_may_come_again_is_taken_only_as_an_update() {
    let clicks = |job: &Job| timed(job, "clicks", vec![('a', 0), ('a', 1500), ('a', 1)]).keyed();
    let windows = |job: &Job, window| clicks(job).window(window).allow_lateness(SECOND);
    let (tumbling, sliding) = (Window::tumbling(SECOND), Window::sliding(2 * SECOND, SECOND));
    let (count, merge) = (|count: &mut u32, _: &i64| *count += 1, |a: &mut u32, b| *a += b);
    let takers: [&dyn Fn(&Job); 5] = [
        &|job| windows(job, tumbling).aggregate("w", count).for_each("end", drop),
        &|job| windows(job, sliding).combine("w", count, merge).for_each("end", drop),
        &|job| windows(job, tumbling).top("w", 1, |it| *it).for_each("end", drop),
        &|job| {
            clicks(job)
                .sessions(SECOND)
                .allow_lateness(SECOND)
                .aggregate("w", count, merge)
                .for_each("end", drop)
        },
        &|job| {
            let counts =
                windows(job, tumbling).aggregate("w", count).map(|it| it.value).key_by(|_| ());
            counts.aggregate("end", |sum: &mut u32, more| *sum += more).discard();
        },
    ];
    for build in takers {
        assert_says(refusal(build).await, &["`end`", "`allow_lateness`", "`updates`"]);
    }
}

#[tokio::test]
async fn open_windows_are_kept_when_a_program_goes_from_aggregate_to_updates() {
    let (store, vault) = (tempfile::tempdir().unwrap(), Vault::new());
    for as_updates in [false, true] {
        let job = Job::new("test");
        let (input, clicks) = job.input::<i64>("clicks");
        let clicks = clicks.event_time(Watermarks::ordered(), |&at| Timestamp::from_millis(at));
        let windows = clicks.key_by(|_| ()).window(Window::tumbling(SECOND));
        let count = |count: &mut u32, _: &i64| *count += 1;
        let counts = match as_updates {
            false => windows.aggregate("counts", count).map(|it| it.value),
            true => windows.updates("counts", count).filter_map(|it| Some(it.value?.value)),
        };
        counts.sink("out", vault.sink());
        let running = job.start(Config::new().store(store.path())).await.unwrap();
        input.send(5).await.unwrap();
        input.durable().await.unwrap();
        if as_updates {
            input.close();
            within(running.wait()).await.unwrap();
        }
        running.stop().await.unwrap();
    }
    assert_eq!(vault.visible(), [2]);
}

#[tokio::test]
async fn an_expiry_that_would_drop_results_or_do_nothing_is_refused() {
    let expiry = |seconds| Expiry::event_time(seconds * SECOND);
    let keyed =
        |job: &Job, name| timed(job, name, vec![(1u8, 1000), (2, 30_000), (2, 59_000)]).keyed();
    let expiring = |job: &Job| keyed(job, "in").expire(expiry(10));
    let table = |job: &Job| timed(job, "rows", vec![(1u8, 0)]).table_by(|it| it.1);
    let (count, minute) = (|count: &mut u32, _: &i64| *count += 1, Window::tumbling(60 * SECOND));
    let builds: [&dyn Fn(&Job); 9] = [
        &|job| expiring(job).window(minute).aggregate("it", count).discard(),
        &|job| expiring(job).sessions(60 * SECOND).aggregate("it", count, |a, b| *a += b).discard(),
        &|job| expiring(job).sort_by_time("it", |_| ()).discard(),
        &|job| expiring(job).window_join("it", keyed(job, "other"), minute).discard(),
        &|job| keyed(job, "other").interval_join("it", expiring(job), SECOND, SECOND).discard(),
        &|job| expiring(job).map_async("it", AsyncOptions::new(), async |it, _| Ok(it)).discard(),
        &|job| expiring(job).lookup("it", table(job).changing(), |it| *it).discard(),
        &|job| expiring(job).lookup("it", table(job), |it| *it).discard(),
        &|job| {
            expiring(job)
                .connect(keyed(job, "other").expire(expiry(20)))
                .deduplicate("it")
                .discard()
        },
    ];
    for build in builds {
        assert_says(refusal(build).await, &["`expire`"]);
    }
}

#[tokio::test]
async fn a_put_that_would_come_back_as_a_delete_is_refused() {
    async fn store<V: Data>(value: V) -> standfast::Error {
        let (folder, job) = (tempfile::tempdir().unwrap(), Job::new("test"));
        job.source("in", IterSource::new([Update::put(1u8, value)])).for_each("out", drop);
        failure(job, Config::new().store(folder.path())).await
    }
    assert_says(store(None::<u8>).await, &["Update<", "would not come back"]);
    assert_says(store(()).await, &["Update<", "would not come back"]);
}

#[tokio::test]
async fn a_late_version_does_not_bring_a_deleted_row_back() {
    let (job, vault) = (Job::new("test"), Vault::new());
    let (rows, versions) = job.input::<(Update<char, u8>, i64)>("rows");
    let (records, lookups) = job.input::<(char, i64)>("records");
    let at = |millis: &i64| Timestamp::from_millis(*millis);
    let versions = versions.event_time(Watermarks::ordered(), move |it| at(&it.1)).map(|it| it.0);
    let lookups = lookups.event_time(Watermarks::ordered(), move |it| at(&it.1)).keyed();
    lookups.left_join_table("join", versions.table().changing()).sink("out", vault.sink());
    let running = job.start(config(Mode::Passive)).await.unwrap();
    for row in [(Update::put('a', 1), 1), (Update::delete('a'), 10), (Update::put('b', 1), 20)] {
        rows.send(row).await.unwrap();
    }
    for record in [('b', 15), ('c', 20)] {
        records.send(record).await.unwrap();
    }
    vault.holds(1).await;
    running.faults().kill_primary("join").await.unwrap();
    rows.send((Update::put('a', 2), 5)).await.unwrap();
    records.send(('a', 30)).await.unwrap();
    rows.close();
    records.close();
    let report = within(running.wait()).await.unwrap();
    assert_eq!((report.late, report.failovers), (1, 1));
    assert_eq!(vault.visible(), [(15, None), (20, None), (30, None)]);
}

const ITEMS: MapState<u8, ()> = MapState::new("items");

/// Gives a key an item, or with 0 takes its items. A key of over 100 also has state.
struct Carts;

impl Operator for Carts {
    type Key = u32;
    type In = ();
    type Out = ();
    type State = u8;

    fn declare(&self, state: &mut Declare<u32>) {
        state.map(&ITEMS);
    }

    fn process(&self, (): (), _: &mut Context<'_, Self>) {}
}

impl Handler for Carts {
    type Request = u8;
    type Answer = ();

    fn handle(&self, item: u8, cx: &mut Context<'_, Self>) {
        if *cx.key() > 100 {
            *cx.state() = 7;
        }
        match item {
            0 => cx.map(&ITEMS).clear(),
            item => drop(cx.map(&ITEMS).insert(item, ())),
        }
    }
}

#[tokio::test]
async fn a_scan_has_the_keys_that_have_only_maps() {
    let scratch = tempfile::tempdir().unwrap();
    for config in [Config::new(), Config::new().state_memory(1024).state_folder(scratch.path())] {
        let job = Job::new("test");
        let (carts, _) = job.serve("carts", Carts);
        let running = job.start(config.parallelism(2)).await.unwrap();
        let scan = async |from| running.scan::<u32, u8>("carts", from.., 4).await.unwrap();
        for key in [3, 1, 2] {
            carts.ask(key, 1).await.unwrap();
            carts.ask(key, 2).await.unwrap();
        }
        assert_eq!(scan(0).await, [(1, 0), (2, 0), (3, 0)]);
        for key in 90..110 {
            carts.ask(key, key as u8 % 2).await.unwrap();
        }
        carts.ask(2, 0).await.unwrap();
        for _ in 0..2 {
            assert_eq!(scan(0).await, [(1, 0), (3, 0), (91, 0), (93, 0)]);
            assert_eq!(scan(98).await, [(99, 0), (101, 7), (102, 7), (103, 7)]);
            kill_each_task(&running).await;
        }
    }
}

/// Gathers each key's records for an hour.
struct Gather;

impl Operator for Gather {
    type Key = u64;
    type In = u64;
    type Out = u64;
    type State = u64;

    fn process(&self, _: u64, cx: &mut Context<'_, Self>) {
        if cx.state().is_vacant() {
            cx.set_timer(Timer::processing(cx.now() + 3600 * SECOND));
        }
        *cx.state() += 1;
    }
}

#[tokio::test]
async fn the_report_counts_the_timers_that_the_end_of_input_left_unfired() {
    let store = tempfile::tempdir().unwrap();
    for parallelism in [1, 2] {
        let job = Job::new("test");
        let numbers = job.source("in", IterSource::new(0..10)).key_by(|number| number % 3);
        numbers
            .clone()
            .expire(Expiry::processing_time(3600 * SECOND))
            .process("gather", Gather)
            .discard();
        let hours = numbers.window(Window::tumbling(3600 * SECOND)).on_wall_clock();
        hours.aggregate("hours", |count: &mut u8, _| *count += 1).discard();
        let running =
            job.start(Config::new().store(store.path()).parallelism(parallelism)).await.unwrap();
        let report = serde_json::to_value(within(running.wait()).await.unwrap()).unwrap();
        assert_eq!(report["unfired_timers"], 3);
    }
}
