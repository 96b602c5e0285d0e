//! Seeded input, and running an operator on it under seeded faults.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use standfast::{Data, Job, JsonLinesSink, Stream, Timestamp, Update, Watermarks, Windowed};
use standfast_chaos::Chaos;

/// A number, a key and a time.
pub type Event = (u32, u8, i64);
/// A key, a start, an end, and the numbers in the window.
pub type Row = (u8, i64, i64, Vec<u32>);

pub const CASES: u64 = 10;

pub fn ms(ms: i64) -> Duration {
    Duration::from_millis(ms as u64)
}

/// Events, each with the watermark that it meets.
pub fn events(random: &mut fastrand::Rng, lag: i64) -> Vec<(Event, i64)> {
    let mut watermark = i64::MIN;
    let event = |number: u32| {
        let time = i64::from(number) * 2 - 30 + random.i64(-12..=12);
        let next = watermark.max(time - lag);
        ((number, random.u8(..3), time), std::mem::replace(&mut watermark, next))
    };
    (0..50).map(event).collect()
}

pub fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.into_iter().collect();
    items.sort();
    items
}

/// The parallelism changes twice, once while records are on their way.
pub const RESCALES: &str = r#"
    settings = { parallelism = 2, checkpoint = { interval = "3ms", alignment = "unaligned" }, output = { commit = "checkpoint" } }
    fault = [
        { do = "kill", after = "5ms" },
        { do = "lose-everything", during = "naming", after = "3ms", settings = { parallelism = 3, output = { commit = "checkpoint" } } },
        { do = "reconfigure", after = "5ms", settings = { parallelism = 1, output = { commit = "checkpoint" } } },
    ]
"#;

type Out<T> = Update<(), [T; 1]>;

pub fn timed(events: Stream<Event>, lag: i64) -> Stream<Event> {
    events.event_time(Watermarks::lagging(ms(lag)), |it| Timestamp::from_millis(it.2))
}

/// Runs the faults of `seed`, and then [`RESCALES`]. `check` gets the output and the late count.
pub fn holds<T: Data>(
    (seed, lag, events): (u64, i64, &[(Event, i64)]),
    build: impl Fn(Stream<Event>) -> Stream<T> + Send + Sync + 'static,
    check: impl Fn(&[T], u64) + Send + Sync + 'static,
) {
    let job = move || {
        let job = Job::new("test");
        let results = build(timed(job.input::<Event>("events").1, lag));
        // One task keeps the order of a key's results across a rescale.
        results.map(|it| Update::put((), [it])).apply("out", JsonLinesSink::new("swapped"));
        job
    };
    let suite =
        Chaos::new(job).source("events", events.iter().map(|it| it.0)).sink::<Out<T>>("out");
    let suite = suite.seeds(seed..seed + 1).check(move |outputs| {
        let results = outputs.of::<Out<T>>("out").iter().flat_map(|it| it.value.clone()).flatten();
        check(&Vec::from_iter(results), outputs.report().late);
        Ok(())
    });
    suite.run().unwrap();
    suite.run_scenario(&format!("seed = {seed}\n{RESCALES}").parse().unwrap()).unwrap();
}

pub fn agrees<T: Data + Ord + Debug>(
    case: (u64, i64, &[(Event, i64)]),
    build: impl Fn(Stream<Event>) -> Stream<T> + Send + Sync + 'static,
    (expected, late): (Vec<T>, u64),
) {
    let expected = (sorted(expected), late);
    holds(case, build, move |found, late| assert_eq!((sorted(found.to_vec()), late), expected));
}

pub fn row(window: Windowed<u8, Vec<u32>>) -> Row {
    (window.key, window.start.as_millis(), window.end.as_millis(), sorted(window.value))
}

pub fn starts(time: i64, size: i64, slide: i64) -> impl Iterator<Item = i64> {
    (time - size + 1..=time).filter(move |start| start.rem_euclid(slide) == 0)
}

/// The rows that stand after `updates`. None deletes a row that is not there.
pub fn table<K: Ord + Clone + Debug, V: Clone>(updates: &[Update<K, V>]) -> BTreeMap<K, V> {
    let mut rows = BTreeMap::new();
    for Update { key, value } in updates.iter().cloned() {
        match value {
            Some(value) => drop(rows.insert(key, value)),
            None => assert!(rows.remove(&key).is_some(), "{key:?}"),
        }
    }
    rows
}

/// Each key's events, as they arrive.
pub fn by_key(events: &[(Event, i64)]) -> BTreeMap<u8, Vec<Event>> {
    let mut keys = BTreeMap::<_, Vec<_>>::new();
    events.iter().for_each(|(event, _)| keys.entry(event.1).or_default().push(*event));
    keys
}
