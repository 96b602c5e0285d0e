//! Windows and joins against naive references, on seeded input, under seeded faults.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use standfast::{
    BroadcastState, Context, Data, Declare, Job, ListState, MapState, Operator, Stream, Timer,
    Timestamp, Watermarks, Window, Windowed,
};
use standfast_chaos::{Chaos, Harness};

/// A number, a key and a time.
type Event = (u32, u8, i64);
/// A key, a start, an end, and the numbers in the window.
type Row = (u8, i64, i64, Vec<u32>);

const CASES: u64 = 16;

fn ms(ms: i64) -> Duration {
    Duration::from_millis(ms as u64)
}

/// Events, each with the watermark that it meets.
fn events(random: &mut fastrand::Rng, lag: i64) -> Vec<(Event, i64)> {
    let mut watermark = i64::MIN;
    let event = |number: u32| {
        let time = i64::from(number) * 2 - 30 + random.i64(-12..=12);
        let next = watermark.max(time - lag);
        ((number, random.u8(..3), time), std::mem::replace(&mut watermark, next))
    };
    (0..50).map(event).collect()
}

fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.into_iter().collect();
    items.sort();
    items
}

fn agrees<T: Data + Ord + Debug>(
    (seed, lag, events): (u64, i64, &[(Event, i64)]),
    build: impl Fn(Stream<Event>) -> Stream<T> + Send + Sync + 'static,
    (expected, late): (Vec<T>, u64),
) {
    let job = move || {
        let job = Job::new("test");
        let (_, events) = job.input::<Event>("events");
        let timed =
            events.event_time(Watermarks::lagging(ms(lag)), |it| Timestamp::from_millis(it.2));
        build(timed).for_each("out", drop);
        job
    };
    let expected = sorted(expected);
    let suite = Chaos::new(job).source("events", events.iter().map(|it| it.0)).sink::<T>("out");
    let suite = suite.seeds(seed..seed + 1).check(move |outputs| {
        assert_eq!(
            (sorted(outputs.of::<T>("out").to_vec()), outputs.report().late),
            (expected.clone(), late)
        );
        Ok(())
    });
    suite.run().unwrap();
}

fn row(window: Windowed<u8, Vec<u32>>) -> Row {
    (window.key, window.start.as_millis(), window.end.as_millis(), sorted(window.value))
}

fn starts(time: i64, size: i64, slide: i64) -> impl Iterator<Item = i64> {
    (time - size + 1..=time).filter(move |start| start.rem_euclid(slide) == 0)
}

#[test]
fn tumbling_and_sliding_windows_equal_a_naive_reference() {
    for seed in 0..CASES {
        let mut random = fastrand::Rng::with_seed(seed);
        let (size, lag, lateness) =
            (random.i64(1..20), random.i64(0..10), random.i64(-8..8).max(0));
        let slide = if random.bool() { size } else { random.i64(1..=size) };
        let events = events(&mut random, lag);

        // A window gives one row for all that came in time, and one more for each record after.
        let (mut windows, mut rows, mut late) =
            (BTreeMap::<_, (Vec<u32>, usize)>::new(), Vec::new(), 0);
        for &((number, key, time), watermark) in &events {
            let open: Vec<_> =
                starts(time, size, slide).filter(|it| it + size + lateness > watermark).collect();
            late += u64::from(open.is_empty());
            for start in open {
                let (numbers, in_time) = windows.entry((key, start)).or_default();
                numbers.push(number);
                match start + size > watermark {
                    true => *in_time += 1,
                    false => rows.push((key, start, start + size, numbers.clone())),
                }
            }
        }
        let on_time = windows.into_iter().filter(|(_, (_, in_time))| *in_time > 0);
        rows.extend(
            on_time.map(|((key, start), (all, n))| (key, start, start + size, all[..n].to_vec())),
        );

        let build = move |events: Stream<Event>| {
            let windows = events.key_by(|it| it.1).window(Window::sliding(ms(size), ms(slide)));
            let add = |numbers: &mut Vec<u32>, event: &Event| numbers.push(event.0);
            windows.allow_lateness(ms(lateness)).aggregate("windows", add).map(row)
        };
        agrees((seed, lag, &events), build, (rows, late));
    }
}

#[test]
fn sessions_equal_a_naive_reference() {
    for seed in 0..CASES {
        let mut random = fastrand::Rng::with_seed(seed);
        let (gap, lag) = (random.i64(1..12), random.i64(0..20));
        let events = events(&mut random, lag);
        let in_time = events.iter().filter(|(event, watermark)| event.2 >= *watermark);
        let in_time = sorted(in_time.map(|&((number, key, time), _)| (key, time, number)));
        let sessions = in_time.chunk_by(|a, b| a.0 == b.0 && b.1 < a.1 + gap);
        let rows = sessions.map(|all| {
            (all[0].0, all[0].1, all[all.len() - 1].1 + gap, sorted(all.iter().map(|it| it.2)))
        });

        let build = move |events: Stream<Event>| {
            let add = |numbers: &mut Vec<u32>, event: &Event| numbers.push(event.0);
            let sessions = events.key_by(|it| it.1).sessions(ms(gap));
            sessions.aggregate("sessions", add, |numbers, more| numbers.extend(more)).map(row)
        };
        agrees(
            (seed, lag, &events),
            build,
            (rows.collect(), (events.len() - in_time.len()) as u64),
        );
    }
}

#[test]
fn a_late_record_that_is_allowed_bridges_sessions_that_were_already_emitted() {
    let events =
        [(0, 0), (1, 8), (2, 30), (3, 4), (4, 100), (5, 5)].map(|(n, time)| ((n, 0, time), 0));
    let build = |events: Stream<Event>| {
        let sessions = events.key_by(|it| it.1).sessions(ms(5)).allow_lateness(ms(50));
        sessions
            .aggregate("sessions", |all: &mut Vec<u32>, it| all.push(it.0), Vec::extend)
            .map(row)
    };
    let rows = [
        (0, 5, vec![0]),
        (8, 13, vec![1]),
        (0, 13, vec![0, 1, 3]),
        (30, 35, vec![2]),
        (100, 105, vec![4]),
    ];
    let rows = rows.map(|(start, end, numbers)| (0, start, end, numbers));
    (0..5).for_each(|seed| agrees((seed, 0, &events), build, (rows.to_vec(), 1)));
}

fn sides(events: Stream<Event>) -> [standfast::Keyed<u8, Event>; 2] {
    [0, 1].map(|side| events.clone().filter(move |it| it.0 % 2 == side).key_by(|it| it.1))
}

fn pairs(events: &[(Event, i64)]) -> impl Iterator<Item = (Event, Event)> {
    let side = |side| events.iter().map(|it| it.0).filter(move |it| it.0 % 2 == side);
    side(0).flat_map(move |left| side(1).filter(move |it| it.1 == left.1).map(move |it| (left, it)))
}

// Each side has its own channel, so what is late would depend on timing. These lag far enough
// for nothing to be.
const SAFE_LAG: i64 = 24;

#[test]
fn a_window_join_equals_a_nested_loop() {
    for seed in 0..CASES {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = random.i64(1..20);
        let (slide, events) = (random.i64((size / 3).max(1)..=size), events(&mut random, SAFE_LAG));
        let shared = |(left, right): (Event, Event)| {
            starts(left.2, size, slide)
                .filter(move |start| (*start..start + size).contains(&right.2))
                .map(move |_| (left, right))
        };
        let build = move |events| {
            let [left, right] = sides(events);
            left.window_join("join", right, Window::sliding(ms(size), ms(slide)))
        };
        agrees((seed, SAFE_LAG, &events), build, (pairs(&events).flat_map(shared).collect(), 0));
    }
}

#[test]
fn an_interval_join_equals_a_nested_loop() {
    for seed in 0..CASES {
        let mut random = fastrand::Rng::with_seed(seed);
        let (before, after, events) =
            (random.i64(0..15), random.i64(0..15), events(&mut random, SAFE_LAG));
        let near = pairs(&events)
            .filter(|(left, right)| (left.2 - before..=left.2 + after).contains(&right.2));
        let build = move |events| {
            let [left, right] = sides(events);
            left.interval_join("join", right, ms(before), ms(after))
        };
        agrees((seed, SAFE_LAG, &events), build, (near.collect(), 0));
    }
}

/// Reports a key that has been silent for 10 ms of event time, or a second of wall-clock time.
struct Silence;

impl Operator for Silence {
    type Key = char;
    type In = ();
    type Out = (char, bool);
    type State = Timestamp;

    fn process(&self, (): (), cx: &mut Context<'_, Self>) {
        if cx.time() < cx.watermark() {
            return cx.count_late();
        }
        let until = cx.time() + ms(10);
        let before = std::mem::replace(&mut *cx.state(), until);
        cx.cancel_timer(Timer::event(before));
        cx.set_timer(Timer::event(until));
        cx.set_timer(Timer::processing(cx.now() + ms(1000)));
    }

    fn on_timer(&self, timer: Timer, cx: &mut Context<'_, Self>) {
        cx.emit((*cx.key(), timer.is_event_time()));
    }
}

#[test]
fn the_harness_fires_timers_by_hand_and_through_a_restore() -> standfast::Result<()> {
    let (mut harness, at) = (Harness::new(Silence)?, Timestamp::from_millis);
    for (key, time) in [('b', 1), ('a', 2), ('b', 8)] {
        assert_eq!(harness.push_at(key, (), at(time))?, []);
    }
    assert_eq!(harness.advance_watermark(at(11))?, []);
    harness.restore()?;
    assert_eq!((harness.push_at('a', (), at(3))?, harness.late()), (vec![], 1));
    assert_eq!(harness.advance_watermark(at(18))?, [('a', true), ('b', true)]);
    assert_eq!(harness.advance_clock(ms(999))?, []);
    assert_eq!(harness.advance_clock(ms(1))?, [('a', false), ('b', false)]);
    assert_eq!((harness.state('b')?, harness.state('c')?), (Some(at(18)), None));
    Ok(())
}

struct Till;

const PRICES: BroadcastState<char, u32> = BroadcastState::new("prices");
const COUNTS: MapState<char, u32> = MapState::new("counts");
const RECEIPT: ListState<u32> = ListState::new("receipt");

impl Operator for Till {
    type Key = u8;
    type In = char;
    type Out = Option<u32>;
    type State = ();

    fn declare(&self, state: &mut Declare<u8>) {
        state.map(&COUNTS).list(&RECEIPT);
    }

    fn process(&self, item: char, cx: &mut Context<'_, Self>) {
        let price = cx.broadcast_item(&PRICES, &item).copied();
        let count = cx.map(&COUNTS).get(&item).map_or(1, |count| count + 1);
        cx.map(&COUNTS).insert(item, count);
        price.into_iter().for_each(|price| cx.list(&RECEIPT).push(price));
        cx.emit(price);
    }
}

#[test]
fn case_53_the_harness_works_with_every_kind_of_state() -> standfast::Result<()> {
    let mut till = Harness::new(Till)?;
    assert_eq!(till.push(1, 'a')?, [None]);
    till.broadcast(&PRICES, 'a', Some(5))?;
    till.broadcast(&PRICES, 'b', Some(7))?;
    assert_eq!(till.push(1, 'b')?, [Some(7)]);
    till.restore()?;
    till.broadcast(&PRICES, 'b', None)?;
    assert_eq!([till.push(1, 'a')?, till.push(1, 'b')?], [[Some(5)], [None]]);
    assert_eq!(
        (till.map(&COUNTS, 1)?, till.list(&RECEIPT, 1)?),
        (vec![('a', 2), ('b', 2)], vec![7, 5])
    );
    assert!(till.list(&RECEIPT, 2)?.is_empty());
    assert!(till.list(&ListState::<i8>::new("receipt"), 1).is_err());
    assert!(till.broadcast(&BroadcastState::new("prices"), 1u8, Some(())).is_err());
    Ok(())
}
