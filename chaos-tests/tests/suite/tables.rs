//! Streams that are joined with tables, while those load and while they change.

use standfast::{Data, Job, Stream, Update, Window};
use standfast_chaos::Chaos;

use crate::reference::*;

type Joined = (Event, Option<Event>);

/// The rows that come last stand, and key 2 has none.
fn rows() -> Vec<Event> {
    (0..300).map(|number| (number, (number % 2) as u8, 0)).collect()
}

fn joined(events: &[(Event, i64)]) -> impl Iterator<Item = Joined> {
    events.iter().map(|&(event, _)| (event, rows().into_iter().rfind(|row| row.1 == event.1)))
}

/// Each seed restores, or rescales, at another point of the table's loading.
fn survives<T: Data + Ord + std::fmt::Debug>(
    events: &[(Event, i64)],
    narrow: &'static [&str],
    build: fn(Stream<Event>, Stream<Event>) -> Stream<T>,
    expected: (Vec<T>, u64),
) {
    let job = move || {
        let job = Job::new("test");
        build(timed(job.input("events").1, 3), job.input("rows").1).for_each("out", drop);
        job
    };
    let expected = (sorted(expected.0), expected.1);
    let suite =
        Chaos::new(job).source("events", events.iter().map(|it| it.0)).source("rows", rows());
    let suite = suite.configure(|config| {
        narrow.iter().fold(config, |it, name| it.operator_parallelism(name, 1))
    });
    let suite = suite.sink::<T>("out").seeds(0..25).check(move |outputs| {
        assert_eq!((sorted(outputs.of::<T>("out").to_vec()), outputs.report().late), expected);
        Ok(())
    });
    assert!(suite.run().unwrap().failovers > 10);
    for after in [5, 20, 40, 60] {
        let scenario = RESCALES
            .replacen("5ms", &format!("{after}ms"), 1)
            .replace("{ do = \"reconfigure", "# ");
        suite.run_scenario(&scenario.parse().unwrap()).unwrap();
    }
}

fn events_of(seed: u64) -> Vec<(Event, i64)> {
    events(&mut fastrand::Rng::with_seed(seed), 3)
}

#[test]
fn no_record_meets_a_table_that_has_not_loaded_and_none_is_more_or_less_late_for_waiting() {
    let events = events_of(0);
    let (in_time, late): (Vec<_>, Vec<_>) =
        events.iter().partition(|(event, watermark)| event.2 + 1 > *watermark);
    assert!(late.len() > 5);
    let build = |events: Stream<Event>, rows: Stream<Event>| {
        let rows = rows.table_by(|row| row.1);
        let large = events.clone().key_by(|it| it.1).left_join_table("large", rows.clone());
        let small = events.key_by(|it| it.0).left_lookup("small", rows, |it| it.1);
        let in_time = |name, joined: Stream<Joined>| {
            let windows = joined.key_by(|it| it.0.1).window(Window::tumbling(ms(1)));
            windows
                .aggregate(name, |all: &mut Vec<Joined>, it| all.push(*it))
                .flat_map(|it| it.value)
        };
        in_time("a", large).merge(in_time("b", small))
    };
    // With two senders, what is late would depend on timing.
    survives(
        &events,
        &["large", "small"],
        build,
        (joined(&in_time).chain(joined(&in_time)).collect(), 2 * late.len() as u64),
    );
}

#[test]
fn every_record_meets_the_whole_table_through_rescales() {
    let events = events_of(1);
    let build = |events: Stream<Event>, rows: Stream<Event>| {
        let rows = rows.table_by(|row| row.1);
        let large = events.clone().key_by(|it| it.1).left_join_table("large", rows.clone());
        let small = events.key_by(|it| it.0).lookup("small", rows, |it| it.1);
        large.merge(small.map(|(event, row)| (event, Some(row))))
    };
    let expected = joined(&events).chain(joined(&events).filter(|it| it.1.is_some()));
    survives(&events, &[], build, (expected.collect(), 0));
}

#[test]
fn a_table_may_come_from_the_streams_own_source_and_two_may_wait_for_each_other() {
    let events = events_of(2);
    let last = |row: Event| events.iter().map(|it| it.0).rfind(|it| it.1 == row.1);
    let own = events.iter().map(|it| (it.0, last(it.0)));
    let expected = joined(&events).chain(own).chain(rows().into_iter().map(|row| (row, last(row))));
    let build = |events: Stream<Event>, rows: Stream<Event>| {
        let join = |name, stream: &Stream<Event>, table: &Stream<Event>| {
            stream
                .clone()
                .key_by(|it| it.1)
                .left_join_table(name, table.clone().table_by(|it| it.1))
        };
        join("one", &events, &rows)
            .merge(join("other", &rows, &events))
            .merge(join("own", &events, &events))
    };
    survives(&events, &[], build, (expected.collect(), 0));
}

#[test]
fn a_changing_table_is_joined_as_of_each_records_time() {
    for seed in 0..4 {
        let events = events(&mut fastrand::Rng::with_seed(seed), 24);
        let is_row = |event: &Event| event.0 % 2 == 1;
        let update = |row: Event| Update { key: row.1, value: (row.0 % 5 < 4).then_some(row) };
        let all = || events.iter().map(|it| it.0);
        let as_of = |event: Event| {
            let before = all().filter(|row| is_row(row) && row.1 == event.1 && row.2 <= event.2);
            (event, before.max_by_key(|row| row.2).and_then(|row| update(row).value))
        };
        let expected = all().filter(|it| !is_row(it)).map(as_of).collect();
        let build = move |events: Stream<Event>| {
            let rows = events.clone().filter(is_row).map(update).table().changing();
            events
                .filter(move |it| !is_row(it))
                .key_by(|_| ())
                .left_lookup("as-of", rows, |it| it.1)
        };
        agrees((seed, 24, &events), build, (expected, 0));
    }
}
