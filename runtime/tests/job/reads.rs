//! Reads of maps, lists and windows, and scans.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

use standfast::{
    Config, Context, Declare, Handler, Job, ListState, MapState, Operator, Timestamp, Watermarks,
    Window,
};

use crate::support::*;

const SQUARES: MapState<u64, u64> = MapState::new("squares");
const LAST: ListState<u64> = ListState::new("last");

/// Sums its numbers and keeps their squares, and the last three. A 0 deletes the sum.
struct Keeper;

impl Operator for Keeper {
    type Key = String;
    type In = ();
    type Out = ();
    type State = u64;

    fn declare(&self, state: &mut Declare<String>) {
        state.map(&SQUARES).list(&LAST);
    }

    fn process(&self, (): (), _: &mut Context<'_, Self>) {}
}

impl Handler for Keeper {
    type Request = u64;
    type Answer = ();

    fn handle(&self, number: u64, cx: &mut Context<'_, Self>) {
        *cx.state() += number;
        cx.map(&SQUARES).insert(number, number * number);
        cx.list(&LAST).push(number);
        if cx.list(&LAST).len() > 3 {
            cx.list(&LAST).pop_front();
        }
        if number == 0 {
            cx.state().discard();
        }
    }
}

#[tokio::test]
async fn scans_page_through_what_a_sorted_map_has_through_deletions_failovers_and_a_rescale() {
    let (job, mut random, mut model) =
        (Job::new("test"), fastrand::Rng::with_seed(14), BTreeMap::new());
    let (service, _) = job.serve("keeper", Keeper);
    let running = job.start(Config::new().parallelism(2)).await.unwrap();
    for round in 0..4 {
        let changes: BTreeMap<_, _> =
            (0..1500).map(|_| (format!("k{}", random.u32(..3000)), random.u64(..3))).collect();
        let asks = changes
            .iter()
            .map(|(key, &number)| service.ask(key.clone(), number).timeout(ms(120_000)));
        futures::future::try_join_all(asks).await.unwrap();
        for (key, number) in changes {
            *model.entry(key.clone()).or_default() += number;
            // A key whose value is gone still has its map.
            model.entry(key).and_modify(|sum| *sum *= u64::from(number != 0));
        }
        match round {
            1 => drop(running.checkpoint().await.unwrap()),
            2 => kill_each_task(&running).await,
            3 => _ = running.reconfigure(Config::new().parallelism(3)).await.unwrap(),
            _ => {}
        }
        let mut found = Vec::<(String, u64)>::new();
        while found.len().is_multiple_of(401) {
            let from = found.last().map_or(Unbounded, |(key, _)| Excluded(key.clone()));
            found.extend(running.scan("keeper", (from, Unbounded), 401).await.unwrap());
        }
        assert_eq!(found, Vec::from_iter(model.clone()));
        for (prefix, after) in [
            ("k12", None),
            ("k12", Some("k125")),
            ("k12", Some("a")),
            ("k12", Some("k3")),
            ("", Some("k99")),
        ] {
            let expected =
                found.iter().filter(|(key, _)| key.starts_with(prefix) && Some(&**key) > after);
            let page = running.scan_prefix("keeper", prefix, after, 20).await.unwrap();
            assert_eq!(
                page,
                Vec::from_iter(expected.take(20).cloned()),
                "{prefix} after {after:?}"
            );
        }
    }
    assert_eq!(running.report().failovers, 2);
}

#[tokio::test]
async fn maps_and_lists_are_read_in_pages_and_mistakes_are_named() {
    let (job, key) = (Job::new("test"), || "key".to_owned());
    let (service, _) = job.serve("keeper", Keeper);
    let running = job.start(Config::new()).await.unwrap();
    for number in [5, 1, 4, 2, 3] {
        service.ask(key(), number).await.unwrap();
    }
    kill_each_task(&running).await;
    assert_eq!(
        running.query_map("keeper", &SQUARES, key(), 2.., 2).await,
        Ok(vec![(2, 4), (3, 9)])
    );
    assert_eq!(
        running.query_map("keeper", &SQUARES, key(), (Excluded(4), Excluded(2)), 9).await,
        Ok(vec![])
    );
    assert_eq!(running.query_list("keeper", &LAST, key(), 1..9).await, Ok(vec![2, 3]));
    assert_eq!(running.query_list("keeper", &LAST, String::new(), 0..9).await, Ok(vec![]));
    let (other, texts) =
        (MapState::<u64, u64>::new("cubes"), MapState::<u64, String>::new("squares"));
    let refusals = [
        (
            running.query_map("keeper", &other, key(), .., 9).await.map(drop),
            "no map or list `cubes`",
        ),
        (running.query_map("keeper", &texts, key(), .., 9).await.map(drop), "wrong type of state"),
        (running.query_map("keeper", &SQUARES, 7, .., 9).await.map(drop), "wrong type of key"),
        (running.scan::<String, u64>("keeper", .., 10_001).await.map(drop), "at most 10000 rows"),
        (running.scan::<u8, u64>("keeper", .., 1).await.map(drop), "wrong type of key"),
        (running.scan::<String, u64>("keper", .., 1).await.map(drop), "did you mean `keeper`"),
    ];
    for (outcome, cause) in refusals {
        assert_says(outcome.unwrap_err(), &[cause]);
    }
}

#[tokio::test]
async fn open_windows_are_read_with_their_aggregates_so_far() {
    let (job, tap) = (Job::new("test"), Tap::default());
    job.source("numbers", tap.clone())
        .event_time(Watermarks::ordered(), |&it| Timestamp::from_millis(it as i64))
        .key_by(|number| number % 2)
        .window(Window::sliding(ms(20), ms(10)))
        .aggregate("sums", |sum: &mut u64, number| *sum += number)
        .discard();
    let running = job.start(Config::new().parallelism(2)).await.unwrap();
    tap.open_to(26);
    let open = async || {
        let windows = running.query_windows::<u64, u64>("sums", 1, .., 10).await.unwrap();
        Vec::from_iter(
            windows.iter().map(|it| (it.start.as_millis(), it.end.as_millis(), it.value)),
        )
    };
    let expected = [(10, 30, (11..26).step_by(2).sum()), (20, 40, 21 + 23 + 25)];
    within(async { while open().await != expected {} }).await;
    kill_each_task(&running).await;
    assert_eq!(open().await, expected);
}
