//! Joins of two streams against nested loops.

use standfast::{Join, Stream, Window};

use crate::reference::*;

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

type Pair = (Option<Event>, Option<Event>);

/// The four forms of `join`, each with its number.
fn forms(join: Join<u8, Event, Event>) -> Stream<(usize, Pair)> {
    let inner = join.clone().inner("inner").map(|(left, right)| (0, (Some(left), Some(right))));
    let left = join.clone().left("left").map(|(left, right)| (1, (Some(left), right)));
    let right = join.clone().right("right").map(|(left, right)| (2, (left, Some(right))));
    inner.merge(left).merge(right).merge(join.full("full").map(|pair| (3, pair)))
}

/// What [`forms`] gives for these events, of which those that are `near` are partners.
fn nested_loop(
    events: &[(Event, i64)],
    near: impl Fn(&(Event, Event)) -> bool,
) -> Vec<(usize, Pair)> {
    let pairs: Vec<_> = pairs(events).filter(near).collect();
    let single = events
        .iter()
        .map(|it| it.0)
        .filter(|it| !pairs.iter().any(|pair| [pair.0, pair.1].contains(it)));
    let single = single.flat_map(|it| match it.0 % 2 {
        0 => [1, 3].map(|form| (form, (Some(it), None))),
        _ => [2, 3].map(|form| (form, (None, Some(it)))),
    });
    pairs
        .iter()
        .flat_map(|it| (0..4).map(|form| (form, (Some(it.0), Some(it.1)))))
        .chain(single)
        .collect()
}

#[test]
fn window_joins_equal_a_nested_loop() {
    for seed in 0..CASES / 2 {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = random.i64(1..20);
        let (slide, events) = (random.i64((size / 3).max(1)..=size), events(&mut random, SAFE_LAG));
        let rows = (-100..100).filter(|start| start % slide == 0).flat_map(|start| {
            let within =
                events.iter().copied().filter(|it| (start..start + size).contains(&it.0.2));
            nested_loop(&Vec::from_iter(within), |_| true)
        });
        let build = move |events| {
            let [left, right] = sides(events);
            forms(left.join(right).window(Window::sliding(ms(size), ms(slide))))
        };
        agrees((seed, SAFE_LAG, &events), build, (rows.collect(), 0));
    }
}

#[test]
fn interval_joins_equal_a_nested_loop() {
    for seed in 0..CASES / 2 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (before, after, events) =
            (random.i64(0..15), random.i64(0..15), events(&mut random, SAFE_LAG));
        let rows = nested_loop(&events, |(left, right)| {
            (left.2 - before..=left.2 + after).contains(&right.2)
        });
        let build = move |events| {
            let [left, right] = sides(events);
            // A result behind the watermark would be late here.
            forms(left.join(right).interval(ms(before), ms(after)))
                .key_by(|_| ())
                .sort_by_time("sort", |_| ())
        };
        agrees((seed, SAFE_LAG, &events), build, (rows, 0));
    }
}

#[test]
fn a_join_without_a_bound_has_every_pair_however_late() {
    let events = events(&mut fastrand::Rng::with_seed(1), 0);
    let build = |events| {
        let [left, right] = sides(events);
        left.join(right).inner("join")
    };
    agrees((1, 0, &events), build, (pairs(&events).collect(), 0));
}

#[test]
fn records_that_own_memory_are_joined_alike() {
    for seed in 0..CASES / 4 {
        let events = events(&mut fastrand::Rng::with_seed(seed), SAFE_LAG);
        let rows = nested_loop(&events, |(left, right)| match seed % 2 {
            0 => left.2.div_euclid(9) == right.2.div_euclid(9),
            _ => left.2.abs_diff(right.2) <= 4,
        });
        let build = move |events: Stream<Event>| {
            let [left, right] = [0, 1].map(|side| {
                events.clone().filter(move |it| it.0 % 2 == side).map(Box::new).key_by(|it| it.1)
            });
            let join = match seed % 2 {
                0 => left.join(right).window(Window::tumbling(ms(9))),
                _ => left.join(right).interval(ms(4), ms(4)),
            };
            join.full("full").map(|(left, right)| (3, (left.map(|it| *it), right.map(|it| *it))))
        };
        let full = rows.into_iter().filter(|(form, _)| *form == 3);
        agrees((seed, SAFE_LAG, &events), build, (full.collect(), 0));
    }
}
