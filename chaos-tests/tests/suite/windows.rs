//! Windows against naive references.

use std::collections::{BTreeMap, BTreeSet};

use standfast::{Revision, Stream, Timestamp, Timing, Update, Window};

use crate::reference::*;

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
            let windows = windows.allow_lateness(ms(lateness));
            let each =
                windows.clone().aggregate("windows", add).into_records().map(|it| (false, row(it)));
            each.merge(
                windows
                    .combine("slices", add, Vec::extend)
                    .into_records()
                    .map(|it| (true, row(it))),
            )
        };
        let twice = rows.into_iter().flat_map(|row| [(false, row.clone()), (true, row)]);
        agrees((seed, lag, &events), build, (twice.collect(), 2 * late));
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
    // Those of another key only make the input last as long as the faults.
    let events: Vec<_> =
        events.into_iter().flat_map(|it| [it].into_iter().chain([((0, 1, 0), 0); 8])).collect();
    let build = |events: Stream<Event>| {
        let sessions =
            events.filter(|it| it.1 == 0).key_by(|it| it.1).sessions(ms(5)).allow_lateness(ms(50));
        sessions
            .aggregate("sessions", |all: &mut Vec<u32>, it| all.push(it.0), Vec::extend)
            .into_records()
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
    (0..3).for_each(|seed| agrees((seed, 0, &events), build, (rows.to_vec(), 1)));
}

fn push(numbers: &mut Vec<u32>, event: &Event) {
    numbers.push(event.0);
}

/// The events that each window gets, each with whether it came before the window's end.
fn contents(
    events: &[(Event, i64)],
    size: i64,
    slide: i64,
    lateness: i64,
) -> BTreeMap<(u8, i64), Vec<(Event, bool)>> {
    let mut windows = BTreeMap::<_, Vec<_>>::new();
    for &(event, watermark) in events {
        for start in starts(event.2, size, slide).filter(|it| it + size + lateness > watermark) {
            windows.entry((event.1, start)).or_default().push((event, start + size > watermark));
        }
    }
    windows
}

#[test]
fn early_and_late_results_are_marked_as_such() {
    for seed in 0..4 {
        let events = events(&mut fastrand::Rng::with_seed(seed), 3);
        let mut expected = Vec::new();
        for (window, all) in contents(&events, 20, 10, 30) {
            let in_time = all.iter().filter(|it| it.1).count();
            let early = (2..=in_time).step_by(2).map(|count| (Timing::Early, count));
            let late = (in_time + 1..=all.len()).map(|count| (Timing::Late, count));
            let results =
                early.chain((in_time > 0).then_some((Timing::OnTime, in_time))).chain(late);
            expected.extend(results.map(|(timing, count)| {
                (window, timing, Vec::from_iter(all[..count].iter().map(|it| it.0.0)))
            }));
        }
        assert!(expected.iter().any(|it| it.1 == Timing::Late));
        let build = |events: Stream<Event>| {
            let windows = events.key_by(|it| it.1).window(Window::sliding(ms(20), ms(10)));
            windows.allow_lateness(ms(30)).early_after(2).updates("windows", push).map(|update| {
                let (Revision { timing, value, .. }, (key, start)) =
                    (update.value.unwrap(), update.key);
                ((key, start.as_millis()), timing, value)
            })
        };
        agrees((seed, 3, &events), build, (expected, 0));
    }
}

#[test]
fn sessions_that_were_shown_early_leave_no_row_behind_when_they_merge() {
    for seed in 0..4 {
        let events = events(&mut fastrand::Rng::with_seed(seed), 24);
        let all = sorted(events.iter().map(|&((number, key, time), _)| (key, time, number)));
        let sessions = all.chunk_by(|a, b| a.0 == b.0 && b.1 < a.1 + 8);
        let session = |all: &[(u8, i64, u32)]| {
            ((all[0].0, all[0].1), (Timing::OnTime, sorted(all.iter().map(|it| it.2))))
        };
        let expected: BTreeMap<_, _> = sessions.map(session).collect();
        let build = move |events: Stream<Event>| {
            let sessions = events.key_by(|it| it.1).sessions(ms(8));
            let sessions =
                if seed < 2 { sessions.early_after(1) } else { sessions.early_every(ms(2)) };
            sessions.updates("sessions", push, Vec::extend).map(|Update { key, value }| Update {
                key: (key.0, key.1.as_millis()),
                value: value.map(|it| (it.timing, sorted(it.value))),
            })
        };
        holds((seed, 24, &events), build, move |updates, _| {
            assert_eq!(table(updates), expected);
            assert!(
                updates.iter().any(|it| it.value.as_ref().is_some_and(|it| it.0 == Timing::Early))
            );
            assert!(seed >= 2 || updates.iter().any(|it| it.value.is_none()));
        });
    }
}

#[test]
fn a_window_has_its_top_and_its_distinct_values() {
    for seed in 0..3 {
        let events = events(&mut fastrand::Rng::with_seed(seed), 24);
        let rows = contents(&events, 30, 15, 0).into_iter().flat_map(|((key, start), all)| {
            let mut best: Vec<_> = all.iter().map(|it| it.0.0).collect();
            best.sort_by_key(|number| 4 - number % 5);
            let distinct = BTreeSet::from_iter(best.iter().map(|number| number % 5)).len() as u32;
            best.truncate(3);
            [(key, start, true, best), (key, start, false, vec![distinct])]
        });
        let build = |events: Stream<Event>| {
            let windows =
                events.map(|it| (it.1, it.0)).keyed().window(Window::sliding(ms(30), ms(15)));
            let best = windows.clone().top("top", 3, |number| number % 5);
            let distinct = windows.count_distinct("distinct", |number| number % 5);
            best.map(|it| (it.key, it.start.as_millis(), true, it.value)).merge(
                distinct.map(|it| (it.key, it.start.as_millis(), false, vec![it.value as u32])),
            )
        };
        agrees((seed, 24, &events), build, (rows.collect(), 0));
    }
}

#[test]
fn days_have_23_and_25_hours_where_the_clocks_change() {
    let hour = |text: &str| text.parse::<Timestamp>().unwrap().as_millis() / 3_600_000;
    let hours =
        [hour("2013-03-09T05:00Z"), hour("2013-11-02T04:00Z")].map(|first| first..first + 71);
    let events: Vec<_> =
        hours.into_iter().flatten().map(|hour| ((0, 0, hour * 3_600_000), 0)).collect();
    let build = |events: Stream<Event>| {
        let zone = "America/New_York".parse().unwrap();
        let days = events.key_by(|_| ()).window(Window::days(zone));
        days.aggregate("days", |hours: &mut u32, _| *hours += 1)
            .map(move |it| (zone.date(it.start), it.value))
    };
    let days =
        [("03-09", 24), ("03-10", 23), ("03-11", 24), ("11-02", 24), ("11-03", 25), ("11-04", 22)];
    agrees(
        (0, 0, &events),
        build,
        (days.map(|(day, hours)| (format!("2013-{day}"), hours)).into(), 0),
    );
}

#[test]
fn windows_on_the_wall_clock_have_each_record_once_and_in_order() {
    for seed in 0..3 {
        let events = events(&mut fastrand::Rng::with_seed(seed), 0);
        let expected = Vec::from_iter(by_key(&events).into_values().flatten().map(|it| it.0));
        let build = |events: Stream<Event>| {
            let windows = events.key_by(|it| it.1).window(Window::tumbling(ms(10)));
            windows.on_wall_clock().aggregate("windows", push).map(row)
        };
        holds((seed, 0, &events), build, move |rows, late| {
            assert!(late == 0 && rows.len() > 3, "{rows:?}");
            assert_eq!(
                Vec::from_iter(sorted(rows.to_vec()).into_iter().flat_map(|it| it.3)),
                expected
            );
        });
    }
}
