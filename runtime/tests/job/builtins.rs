//! What the simulator cannot show of the built-in operators: their memory, their work, and misuse.

use standfast::{
    Config, Expiry, IterSource, Job, Keyed, Mode, Timestamp, Update, Wait, Watermarks, Window,
};

use crate::support::*;

fn timed(job: &Job, tap: &Tap) -> Keyed<u64, u64> {
    // The last number is far ahead, and only moves the watermark.
    let time = |&n: &u64| Timestamp::from_millis(if n == 200 { 1 << 40 } else { n as i64 });
    let numbers = job.source("numbers", tap.clone()).event_time(Watermarks::ordered(), time);
    numbers.filter(|&n| n < 200).key_by(|n| n % KEYS)
}

fn count(count: &mut u64, _: &u64) {
    *count += 1;
}

#[tokio::test]
async fn state_is_dropped_once_it_can_no_longer_matter() {
    let (job, tap) = (Job::new("test"), Tap::default());
    let all = timed(&job, &tap);
    let (sliding, sum) = (Window::sliding(ms(30), ms(7)), |sum: &mut u64, more| *sum += more);
    let windows = || all.clone().window(sliding).allow_lateness(ms(5));
    let fading = || all.clone().expire(Expiry::event_time(ms(50)));
    windows().combine("slices", count, sum).discard();
    windows().early_after(1).updates("updates", count).discard();
    windows().count_distinct("distinct", |n| n % 3).discard();
    windows().top("window-top", 2, |n| *n).discard();
    all.clone().window(Window::tumbling(ms(5))).on_wall_clock().aggregate("wall", count).discard();
    all.clone().sessions(ms(20)).early_every(ms(5)).updates("sessions", count, sum).discard();
    all.clone().join(all.clone()).interval(ms(3), ms(40)).full("interval").discard();
    all.clone().join(all.clone()).window(sliding).full("window").discard();
    all.clone().sort_by_time("sort", |_| ()).discard();
    fading().join(all.clone()).inner("unbounded").discard();
    fading().over_last("last-rows", 3, count).discard();
    fading().count_distinct("running", |n| n % 3).discard();
    fading().last("last").discard();
    let counts = fading().count_windows("counts", 4, 4, count).map(|it| it.1).output("partial");
    // Each rank is deleted in the end, and with it each version, row and group.
    let ranks = fading().top("top", 2, |n| *n);
    ranks.clone().regroup("rows", |_, n| n % 2).top("groups", 1, |n| *n).discard();
    let rows = ranks.map(|Update { key, value }| Update { key: key.0, value }).table().changing();

    fading().left_join_table("as-of", rows).discard();

    let running = job.start(config(Mode::None)).await.unwrap();
    let holding = || {
        let tasks = running.snapshot().tasks.into_iter();
        tasks
            .filter(|it| it.state_rows > 0 && !["numbers", "partial"].contains(&it.name.operator()))
            .count()
    };
    tap.open_to(200);
    until(|| holding() >= 16).await;
    tap.open_to(201);
    until(|| holding() == 0).await;
    tap.end();
    assert_eq!(within(counts.into_vec()).await.unwrap().iter().sum::<u64>(), 200);
}

#[tokio::test]
async fn a_record_costs_the_same_however_many_windows_overlap() {
    for overlap in [10, 1000] {
        let (job, calls) = (Job::new("test"), Counter::default());
        let numbers = job.source("numbers", IterSource::new(0..5000));
        let numbers = numbers.event_time(Watermarks::ordered(), |&n| Timestamp::from_millis(n));
        let (adds, merges) = (calls.clone(), calls.clone());
        let sums = numbers.key_by(|_| ()).window(Window::sliding(ms(overlap), ms(1))).combine(
            "sums",
            move |sum: &mut i64, n| (_, *sum) = (adds.add(1), *sum + n),
            move |sum, more| (_, *sum) = (merges.add(1), *sum + more),
        );
        let sums = sums.map(|it| (it.end.as_millis(), it.value)).output("out");
        let _running = job.start(Config::new()).await.unwrap();
        let expected = |end: i64| (end, ((end - overlap as i64).max(0)..end.min(5000)).sum());
        assert_eq!(
            within(sums.into_vec()).await.unwrap(),
            Vec::from_iter((1..5000 + overlap as i64).map(expected))
        );
        assert!(calls.get() <= 4 * 5000, "{}", calls.get());
    }
}

#[tokio::test]
async fn a_stream_waits_for_its_table_in_its_source_while_checkpoints_and_a_stop_go_through() {
    let (store, stream, table, vault) =
        (tempfile::tempdir().unwrap(), Tap::default(), Tap::default(), Vault::new());
    let start = |parallelism| {
        let job = Job::new("test");
        let rows = job.source("rows", table.clone()).table_by(|n| n % KEYS);
        let numbers = job.source("numbers", stream.clone()).key_by(|n| n % KEYS);
        numbers.join_table("join", rows).sink("vault", vault.sink());
        let config =
            config(Mode::Passive).alignment(standfast::Alignment::Aligned).channel_bytes(4096);
        job.start(config.store(store.path()).parallelism(parallelism))
    };
    stream.open_to(20_000).end();
    table.open_to(100);
    let running = start(2).await.unwrap();
    let read = plateau(|| stream.read.get()).await;
    for _ in 0..3 {
        within(running.checkpoint()).await.unwrap();
    }
    assert!(stream.read.get() == read && read < 5000 && vault.count() == 0, "{read}");
    until(|| running.snapshot().tasks.iter().any(|it| it.waits_for == Some(Wait::Table))).await;
    kill_each_task(&running).await;
    within(running.stop()).await.unwrap();

    let running = start(3).await.unwrap();
    table.open_to(10 * KEYS).end();
    within(running.wait()).await.unwrap();
    assert_eq!(
        sorted(vault.visible()),
        Vec::from_iter((0..20_000).map(|n| (n, 9 * KEYS + n % KEYS)))
    );
}

#[tokio::test]
async fn misuse_is_refused_with_its_cause() {
    let second = Window::tumbling(ms(1000));
    type Build = Box<dyn Fn(&Job, Keyed<u64, u64>)>;
    let cases: [(Build, &str); 6] = [
        (
            Box::new(|_, all| all.clone().join(all).left("x").discard()),
            "needs an `interval` or a `window`",
        ),
        (Box::new(|_, all| all.top("x", 0, |n| *n).discard()), "from 1 to 10,000 rows, not 0"),
        (Box::new(|_, all| all.count_windows("x", 2, 3, count).discard()), "`every` must be"),
        (
            Box::new(move |_, all| {
                all.window(second).early_after(1).aggregate("x", count).discard()
            }),
            "only from `updates`",
        ),
        (
            Box::new(move |_, all| {
                all.window(second).early_every(ms(0)).updates("x", count).discard()
            }),
            "every 1 ms",
        ),
        (
            Box::new(|job, all| {
                let rows = job.source("rows", IterSource::new([1u64])).table_by(|n| *n);
                all.join_table("x", rows.changing()).discard();
            }),
            "needs event time",
        ),
    ];
    for (build, cause) in cases {
        let job = Job::new("test");
        build(&job, timed(&job, &Tap::default()));
        assert_says(failure(job, Config::new()).await, &["`x`", cause]);
    }
}
