//! What a release stored must open in every later one. `samples/` has a store for each version of
//! the format, and none of them may ever be written again.

use std::path::{Path, PathBuf};
use std::time::Duration;

use standfast::{
    Alignment, AsyncOptions, Commit, Config, Job, Mode, Reader, Running, Service, State, Timestamp,
    Watermarks, Window,
};

use crate::support::*;

const LATEST: u32 = 3;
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
    let (job, _output) = job(&tap, &stalled);
    let running = job.start(settings(&folder)).await.unwrap();
    for limit in [100, 200] {
        tap.open_to(limit);
        until(|| running.report().records_in == limit).await;
        tokio::time::sleep(ms(200)).await;
        if limit == 100 {
            running.savepoint("sample").await.unwrap();
        }
    }
}

/// A job with kept request keys and callers, a reader's output, and a journal beside its standbys.
async fn start_service(config: Config) -> (Running, Service<u64, u64, u64>, Reader<Link>) {
    let job = Job::new("sample");
    let (service, answers) = job.service("chains", |number, mut hash: State<u64>| {
        *hash = fold(*hash, number);
        *hash
    });
    let reader = answers.reader("answers");
    let config = config.journal(true).commit(Commit::Replicated).keep_request_keys(Duration::MAX);
    (job.start(config.checkpoint_interval(ms(600_000))).await.unwrap(), service, reader)
}

/// The last has its journal in a log. The others have it among the files of the store.
const SERVICE_SAMPLES: [&str; 3] = ["service-2", "service-3", "service-with-log-3"];

fn service_sample(name: &str) -> PathBuf {
    sample(LATEST).with_file_name(name)
}

#[tokio::test]
async fn a_service_of_each_format_still_knows_its_request_keys_and_its_output() {
    for (name, parallelism) in SERVICE_SAMPLES.into_iter().flat_map(|it| [(it, 2), (it, 3)]) {
        let store = tempfile::tempdir().unwrap();
        copy_folder(&service_sample(name), store.path());
        // What one process reads from the store's journal, it goes on with in its log.
        drop(start_service(Config::new().store(store.path()).parallelism(2)).await);
        let (_running, service, mut reader) =
            start_service(Config::new().store(store.path()).parallelism(parallelism)).await;
        for (number, hash) in expected_chain(0..40) {
            assert_eq!(
                service.ask(number % KEYS, number).once(format!("key {number}")).await,
                Ok(hash)
            );
        }
        let mut output = Vec::new();
        while output.len() < 36 {
            output.push(within(reader.next()).await.unwrap().unwrap());
        }
        let expected =
            expected_chain(0..40).into_iter().map(|(number, hash)| (number % KEYS, hash));
        let expected = expected.chain([(KEYS, fold(0, 1))]).skip(5);
        assert_eq!(sorted(output.iter().map(|it| it.1).collect()), sorted(expected.collect()));
        assert_eq!(output[0].0, 5);
    }
}

/// The service of the samples, as an actor.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
struct Chain(u64);

impl standfast::Actor for Chain {
    type Key = u64;
}

impl standfast::Emits for Chain {
    type Record = Link;
}

impl standfast::Handles<u64> for Chain {
    type Answer = u64;

    async fn handle(&mut self, number: u64, cx: &standfast::Cx<Self>) -> u64 {
        self.0 = fold(self.0, number);
        cx.emit((*cx.key(), self.0));
        self.0
    }
}

#[tokio::test]
async fn an_actor_goes_on_from_a_service_of_its_name_even_after_a_crash() {
    for (name, parallelism) in SERVICE_SAMPLES.into_iter().flat_map(|it| [(it, 2), (it, 3)]) {
        let store = tempfile::tempdir().unwrap();
        copy_folder(&service_sample(name), store.path());
        for _life in 0..2 {
            let job = Job::new("sample");
            let (chains, answers) = job.actor::<Chain>("chains").handles::<u64>().add_with_stream();
            let _reader = answers.reader("answers");
            let config =
                stored(store.path()).commit(Commit::Replicated).keep_request_keys(Duration::MAX);
            let _running = within(job.start(config.parallelism(parallelism))).await.unwrap();
            // The first 20 are retries of what the service has answered.
            for (number, hash) in expected_chain(0..40) {
                let answer = chains.ask(number % KEYS, number).once(format!("key {number}"));
                assert_eq!(within(answer).await, Ok(hash), "{name}");
            }
            let other = within(chains.ask(0, 1).once("key 0")).await;
            assert_eq!(other.unwrap_err().kind(), standfast::ErrorKind::Conflict);
            assert_eq!(within(chains.get_many(0..=KEYS)).await.unwrap().len() as u64, KEYS + 1);
        }
    }
}

#[tokio::test]
#[ignore = "not a test: run it once for each new version of the format"]
async fn write_the_sample_of_a_service() {
    let folder = service_sample(SERVICE_SAMPLES[SERVICE_SAMPLES.len() - 1]);
    assert!(!folder.exists(), "a released sample must stay as it is");
    let (running, service, mut reader) =
        start_service(Config::new().store(folder).parallelism(2)).await;
    for number in 0..20 {
        service.ask(number % KEYS, number).once(format!("key {number}")).await.unwrap();
        reader.next().await.unwrap();
        if number == 15 {
            reader.acknowledge(5).await.unwrap();
            running.checkpoint().await.unwrap();
        }
    }
    service.ask(KEYS, 1).await.unwrap();
}

/// The numbers below 20, into an output.
async fn start_output(store: &Path) -> (Running, standfast::Output<u64>) {
    let (job, tap) = (Job::new("sample"), Tap::default());
    let output = job.source("numbers", tap.open_to(20).clone()).output("out");
    (job.start(Config::new().store(store)).await.unwrap(), output)
}

#[tokio::test]
async fn an_output_of_each_format_goes_on_after_the_last_record_that_was_read() {
    for version in 3..=LATEST {
        let store = tempfile::tempdir().unwrap();
        copy_folder(&sample(version).with_file_name(format!("output-{version}")), store.path());
        let (running, mut output) = start_output(store.path()).await;
        for number in 7..20 {
            assert_eq!(within(output.next()).await, Some(Ok(number)));
        }
        running.stop().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "not a test: run it once for each new version of the format"]
async fn write_the_sample_of_an_output() {
    let folder = sample(LATEST).with_file_name(format!("output-{LATEST}"));
    assert!(!folder.exists(), "a released sample must stay as it is");
    let (running, mut output) = start_output(&folder).await;
    for _ in 0..7 {
        output.next().await.unwrap().unwrap();
    }
    running.stop().await.unwrap();
}
