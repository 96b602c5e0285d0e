//! Rankings, running results and operators on rows, against naive references.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use standfast::{Stream, Timestamp, Update};

use crate::reference::*;

fn each_case(lag: i64, test: impl Fn((u64, i64, &[(Event, i64)]))) {
    (0..3).for_each(|seed| test((seed, lag, &events(&mut fastrand::Rng::with_seed(seed), lag))));
}

fn numbers(events: &[Event]) -> Vec<u32> {
    events.iter().map(|it| it.0).collect()
}

fn push(numbers: &mut Vec<u32>, event: &Event) {
    numbers.push(event.0);
}

#[test]
fn the_top_of_each_key_is_that_of_a_stable_sort() {
    each_case(0, |case| {
        let ranks = by_key(case.2).into_iter().flat_map(|(key, mut all)| {
            all.sort_by_key(|it| Reverse(it.0 % 7));
            (1..=4).map(move |rank| (key, rank)).zip(all)
        });
        let expected: BTreeMap<_, _> = ranks.collect();
        let build = |events: Stream<Event>| events.key_by(|it| it.1).top("top", 4, |it| it.0 % 7);
        holds(case, build, move |updates, _| assert_eq!(table(updates), expected));
    });
}

#[test]
fn first_and_last_go_by_time_and_then_by_arrival() {
    each_case(0, |case| {
        let edges = by_key(case.2).into_iter().flat_map(|(key, all)| {
            let all = sorted(all.into_iter().map(|it| (it.2, it.0)));
            [((key, false), all[0].1), ((key, true), all[all.len() - 1].1)]
        });
        let expected: BTreeMap<_, _> = edges.collect();
        let build = |events: Stream<Event>| {
            let keyed = |is_last| events.clone().map(move |it| ((it.1, is_last), it.0)).keyed();
            keyed(false).first("first").merge(keyed(true).last("last"))
        };
        holds(case, build, move |updates, _| assert_eq!(table(updates), expected));
    });
}

#[test]
fn running_results_are_those_of_each_prefix() {
    each_case(0, |case| {
        let mut expected = Vec::new();
        for (key, all) in by_key(case.2) {
            for end in 1..=all.len() {
                let distinct =
                    BTreeSet::from_iter(all[..end].iter().map(|it| it.0 % 6)).len() as u32;
                expected.push((0, key, numbers(&all[..end])));
                expected.push((1, key, vec![distinct]));
                expected.push((2, key, numbers(&all[end.saturating_sub(3)..end])));
            }
            let windows =
                (0..all.len()).step_by(2).map(|start| &all[start..all.len().min(start + 5)]);
            expected.extend(windows.map(|window| (3, key, numbers(window))));
            expected.extend(all.chunks(4).map(|window| (4, key, numbers(window))));
        }
        let build = |events: Stream<Event>| {
            let keyed = || events.clone().key_by(|it| it.1);
            let distinct = keyed().count_distinct("distinct", |it| it.0 % 6);
            (keyed().aggregate("all", push).map(|it| (0, it.key, it.value.unwrap())))
                .merge(distinct.map(|it| (1, it.key, vec![it.value.unwrap() as u32])))
                .merge(keyed().over_last("last", 3, push).map(|(event, last)| (2, event.1, last)))
                .merge(keyed().count_windows("sliding", 5, 2, push).map(|(key, all)| (3, key, all)))
                .merge(
                    keyed().count_windows("tumbling", 4, 4, push).map(|(key, all)| (4, key, all)),
                )
        };
        agrees(case, build, (expected, 0));
    });
}

#[test]
fn a_sort_has_all_but_the_late_in_order_of_their_postponed_time() {
    each_case(5, |case| {
        let due = |event: &Event| event.2 + i64::from(event.0 % 3) * 4;
        let in_time = case.2.iter().filter(|(event, watermark)| due(event) >= *watermark);
        let mut expected: Vec<_> = in_time.map(|it| it.0).collect();
        expected.sort_by_key(|it| (it.1, due(it), Reverse(it.0)));
        let late = (case.2.len() - expected.len()) as u64;
        let build = move |events: Stream<Event>| {
            let events = events.postpone(move |it| Timestamp::from_millis(due(it)));
            // The aggregate keeps the order in which it saw them.
            events
                .key_by(|it| it.1)
                .sort_by_time("sort", |it| Reverse(it.0))
                .key_by(|it| it.1)
                .aggregate("order", push)
        };
        holds(case, build, move |updates, counted| {
            let longest = sorted(updates.iter().map(|it| (it.key, it.value.clone().unwrap())));
            let order = Vec::from_iter(BTreeMap::from_iter(longest).into_values().flatten());
            assert!(late > 0);
            assert_eq!((order, counted), (numbers(&expected), late));
        });
    });
}

#[test]
fn groups_of_rows_that_change_end_as_those_of_the_last_rows() {
    each_case(0, |case| {
        // Rows move between groups, rise, fall, and are deleted.
        let update = |(number, key, time): Event| Update {
            key: number % 9,
            value: (time % 4 != 0).then_some((key, time % 10)),
        };
        let last: BTreeMap<_, _> =
            case.2.iter().map(|it| update(it.0)).map(|it| (it.key, it.value)).collect();
        let mut expected = BTreeMap::new();
        for group in 0..3 {
            let rows = last.iter().filter_map(|(&key, row)| {
                row.filter(|it| it.0 == group).map(|it| (Reverse(it.1), key))
            });
            let rows = sorted(rows);
            expected.extend(
                rows.iter().map(|it| it.0.0).reduce(|a, b| a + b).map(|sum| ((group, 0), (0, sum))),
            );
            expected.extend(
                (1..=2).zip(rows).map(|(rank, (score, key))| ((group, rank), (key, score.0))),
            );
        }
        let build = move |events: Stream<Event>| {
            let groups = events.map(update).regroup("rows", |_, row| row.0);
            let best = groups
                .clone()
                .top("top", 2, |row| row.1)
                .map(|it| it.map(|(key, row)| (key, row.1)));
            let sums = groups.aggregate(
                "sums",
                |sum: &mut i64, row| *sum += row.1,
                |sum, row| *sum -= row.1,
            );
            best.merge(
                sums.map(|it| Update { key: (it.key, 0), value: it.value.map(|sum| (0, sum)) }),
            )
        };
        holds(case, build, move |updates, _| assert_eq!(table(updates), expected));
    });
}
