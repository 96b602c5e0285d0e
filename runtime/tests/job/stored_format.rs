//! What a release stored must open in every later one. `samples/` has a store for each version of
//! the format, and none of them may ever be written again.

use std::path::{Path, PathBuf};

use standfast::{
    Alignment, AsyncOptions, Commit, Config, Job, Mode, Timestamp, Watermarks, Window,
};

use crate::support::*;

const LATEST: u32 = 2;
const RECORDS: u64 = 400;

fn sample(version: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/samples/format-{version}"))
}

/// A job with keyed state, text keys, timers, a map, an async queue and sink tokens.
fn job(tap: &Tap, stalled: &Flag) -> (Job, standfast::Output<(String, i64, u64)>) {
    let (job, stalled) = (Job::new("sample"), stalled.clone());
    let timed = job.source("numbers", tap.clone());
    let timed = timed.event_time(Watermarks::ordered(), |n| Timestamp::from_millis(*n as i64));
    let output = chain(timed)
        .key_by(|link| format!("key {}", link.0 % 5))
        .map_async("call", AsyncOptions::new().capacity(4), move |link, _| {
            let stalled = stalled.clone();
            async move {
                if link.0 >= 50 {
                    stalled.cleared().await;
                }
                Ok(link)
            }
        })
        .key_by(|link| format!("key {}", link.0 % 5))
        .window(Window::tumbling(ms(1000)))
        .aggregate("sums", |sum: &mut u64, link| *sum = sum.wrapping_add(link.1))
        .map(|window| (window.key, window.start.as_millis(), window.value))
        .output("out");
    (job, output)
}

fn settings(store: &Path) -> Config {
    let config = Config::new().store(store).mode(Mode::Changelog).commit(Commit::Replicated);
    config.parallelism(2).checkpoint_interval(ms(600_000)).alignment(Alignment::Unaligned)
}

#[tokio::test]
async fn a_store_of_each_format_opens_whole_from_its_journals_and_from_its_savepoint() {
    let sum = |key: u64| {
        let links = expected_chain(0..RECORDS).into_iter().filter(|link| link.0 % 5 == key);
        (format!("key {key}"), 0, links.fold(0u64, |sum, link| sum.wrapping_add(link.1)))
    };
    let ways = [(false, 2), (false, 3), (true, 2), (true, 5)];
    for (version, (savepoint, parallelism)) in (1..=LATEST).flat_map(|it| ways.map(|way| (it, way)))
    {
        let (store, tap) = (tempfile::tempdir().unwrap(), Tap::default());
        copy_folder(&sample(version), store.path());
        tap.open_to(RECORDS).end();
        let (job, output) = job(&tap, &Flag::default());
        let config = settings(store.path()).parallelism(parallelism);
        let running = job
            .start(if savepoint {
                config.restore_savepoint("sample").accept_rollback(true)
            } else {
                config
            })
            .await
            .unwrap();
        assert_eq!(sorted(within(output.into_vec()).await.unwrap()), [0, 1, 2, 3, 4].map(sum));
        assert_eq!(running.wait().await.unwrap().records_in, RECORDS);
    }
}

#[tokio::test]
async fn a_later_format_is_refused_by_its_version() {
    let store = tempfile::tempdir().unwrap();
    copy_folder(&sample(1), store.path());
    let record =
        std::fs::read_dir(store.path().join("job")).unwrap().next().unwrap().unwrap().path();
    let mut bytes = std::fs::read(&record).unwrap();
    bytes[4] = 200;
    std::fs::write(record, bytes).unwrap();
    let error = failure(job(&Tap::default(), &Flag::default()).0, settings(store.path())).await;
    assert_says(error, &["format version 200"]);
}

#[tokio::test]
#[ignore = "not a test: run it once for each new version of the format"]
async fn write_the_sample_of_a_new_format() {
    let (folder, tap, stalled) = (sample(LATEST), Tap::default(), Flag::default());
    assert!(!folder.exists(), "a released sample must stay as it is");
    stalled.set(true);
    let running = job(&tap, &stalled).0.start(settings(&folder)).await.unwrap();
    for limit in [100, 200] {
        tap.open_to(limit);
        until(|| running.report().records_in == limit).await;
        tokio::time::sleep(ms(200)).await;
        if limit == 100 {
            running.savepoint("sample").await.unwrap();
        }
    }
}
