//! A value comes back as it went in, or its type is refused at its first use.

use std::collections::{BTreeMap, BinaryHeap, HashMap, HashSet};
use std::fmt::Debug;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use fastrand::Rng;
use serde::{Deserialize, Deserializer, Serialize};
use standfast::{
    Alignment, Commit, Config, CsvSource, Data, IterSource, Job, JsonLinesSink, JsonLinesSource,
    Mode, Poison, State, Timestamp,
};

use crate::support::*;

macro_rules! data {
    ($($item:item)*) => {$(#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)] $item)*};
}

data! {
    struct Unit;
    struct Meters(f32);
    struct Pair(i8, char);

    #[serde(tag = "kind", rename_all = "snake_case")]
    enum Tagged { Nothing, Host { at: IpAddr, port: Option<u16> }, Peer { at: SocketAddr, since: Timestamp } }

    #[serde(tag = "t", content = "c")]
    enum Adjacent { Nothing, Number(f64), Both(u8, String) }

    #[serde(untagged)]
    enum Untagged { Number(i64), Address(IpAddr), List(Vec<bool>) }

    #[serde(rename_all = "camelCase", deny_unknown_fields)]
    struct Scalars {
        small_numbers: (u8, i16, u32, i64),
        large_numbers: (u64, i128, u128),
        floats: (Meters, f64),
        text: (String, Pair, Unit, ()),
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        maybe: Option<Box<Model>>,
    }

    struct Flat { id: u32, #[serde(flatten)] host: Tagged }
    struct Loose { id: u32, #[serde(flatten)] rest: BTreeMap<String, f64> }

    enum Model {
        Nothing,
        Scalars(Scalars),
        Tuple(Adjacent, Untagged),
        Struct { flat: Flat, loose: Loose, at: IpAddr },
        List(Vec<Model>),
        Maps(HashMap<i32, Model>, HashSet<String>, [u16; 3]),
    }

    #[serde(tag = "kind")]
    enum Bare { Four { at: Ipv4Addr }, Six { at: Ipv6Addr } }
}

fn float(random: &mut Rng) -> f64 {
    std::iter::repeat_with(|| f64::from_bits(random.u64(..))).find(|it| it.is_finite()).unwrap()
}

fn text(random: &mut Rng) -> String {
    (0..random.u8(..6))
        .map(|_| if random.bool() { random.char(..) } else { random.char(..='~') })
        .collect()
}

fn address(random: &mut Rng) -> IpAddr {
    if random.bool() {
        Ipv4Addr::from(random.u32(..)).into()
    } else {
        Ipv6Addr::from(random.u128(..)).into()
    }
}

fn model(random: &mut Rng, depth: u8) -> Model {
    let r = random;
    let tagged = match r.u8(..3) {
        0 => Tagged::Nothing,
        1 => Tagged::Host { at: address(r), port: r.bool().then(|| r.u16(..)) },
        _ => Tagged::Peer {
            at: (address(r), r.u16(..)).into(),
            since: Timestamp::from_millis(r.i64(..)),
        },
    };
    match r.u8(..if depth == 0 { 4 } else { 6 }) {
        0 => Model::Nothing,
        1 => Model::Scalars(Scalars {
            small_numbers: (r.u8(..), r.i16(..), r.u32(..), r.i64(..)),
            large_numbers: (r.u64(..), r.i128(..), r.u128(..)),
            floats: (Meters(r.f32() * 1e20), float(r)),
            text: (text(r), Pair(r.i8(..), r.char(..)), Unit, ()),
            bytes: text(r).into(),
            maybe: (depth > 0 && r.bool()).then(|| model(r, depth - 1).into()),
        }),
        2 => {
            let adjacent =
                [Adjacent::Nothing, Adjacent::Number(float(r)), Adjacent::Both(r.u8(..), text(r))];
            let untagged = [
                Untagged::Number(r.i64(..)),
                Untagged::Address(address(r)),
                Untagged::List(vec![r.bool()]),
            ];
            Model::Tuple(r.choice(adjacent).unwrap(), r.choice(untagged).unwrap())
        }
        3 => Model::Struct {
            flat: Flat { id: r.u32(..), host: tagged },
            loose: Loose {
                id: r.u32(..),
                rest: (0..r.u8(..3)).map(|_| (text(r) + "!", float(r))).collect(),
            },
            at: address(r),
        },
        4 => Model::List((0..r.u8(..4)).map(|_| model(r, depth - 1)).collect()),
        _ => Model::Maps(
            (0..r.u8(..4)).map(|_| (r.i32(..), model(r, depth - 1))).collect(),
            (0..r.u8(..9)).map(|_| text(r)).collect(),
            [r.u16(..); 3],
        ),
    }
}

/// Stores `values` as state and as queued records, and checks what a second run finds.
async fn comes_back<T: Data + PartialEq + Debug>(values: Vec<T>) {
    let (store, vault) = (tempfile::tempdir().unwrap(), Vault::new());
    let config = config(Mode::Changelog).store(store.path()).alignment(Alignment::Unaligned);
    for is_first in [true, false] {
        let job = Job::new("test");
        let (input, stream) = job.input::<(usize, T)>("values");
        let keep = |value: T, mut kept: State<Vec<T>>| {
            kept.push(value.clone());
            value
        };
        stream.keyed().stateful_map("kept", keep).sink("vault", vault.sink());
        vault.stalled.set(is_first);
        let running = job.start(config.clone().alignment_timeout(ms(1))).await.unwrap();
        for (key, value) in values.iter().enumerate().filter(|_| is_first) {
            input.send((key, value.clone())).await.map_err(|it| it.to_string()).unwrap();
        }
        for (key, value) in values.iter().enumerate() {
            let kept = async {
                loop {
                    if let Some(kept) = running.query::<_, Vec<T>>("kept", key).await.unwrap() {
                        return kept;
                    }
                }
            };
            assert_eq!(within(kept).await, std::slice::from_ref(value));
        }
        if is_first {
            kill_each_task(&running).await;
            assert!(running.checkpoint().await.unwrap().in_flight_bytes > 0);
        } else {
            vault.holds(values.len()).await;
        }
        running.stop().await.unwrap();
    }
    assert_eq!(vault.visible(), values);
}

fn lines_in(folder: &Path) -> String {
    let files = sorted(std::fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()).collect());
    let files = files.iter().filter(|file| file.extension().is_some_and(|it| it == "jsonl"));
    files.map(|file| std::fs::read_to_string(file).unwrap()).collect()
}

/// `values`, after a file sink has written them and a file source has read them.
async fn through_a_file<T: Data>(values: Vec<T>) -> Vec<T> {
    let (folder, writing, reading) =
        (tempfile::tempdir().unwrap(), Job::new("test"), Job::new("test"));
    let (out, joined) = (folder.path().join("out"), folder.path().join("all"));
    writing.source("values", IterSource::new(values)).sink("files", JsonLinesSink::new(&out));
    within(writing.start(Config::new()).await.unwrap().wait()).await.unwrap();
    std::fs::write(&joined, lines_in(&out)).unwrap();
    let output = reading.source("file", JsonLinesSource::new(joined)).output("values");
    let _running = reading.start(Config::new()).await.unwrap();
    within(output.into_vec()).await.unwrap()
}

#[tokio::test]
async fn the_whole_data_model_comes_back_from_state_queues_journals_and_files() {
    let mut random = Rng::with_seed(13);
    let values: Vec<_> = (0..300).map(|_| model(&mut random, 3)).collect();
    comes_back(values.clone()).await;
    assert_eq!(through_a_file(values.clone()).await, values);
}

#[tokio::test]
async fn floats_keep_their_last_digit_in_json() {
    let mut random = Rng::with_seed(26);
    let floats: Vec<_> = (0..1000).flat_map(|_| [random.f64(), float(&mut random)]).collect();
    assert_eq!(through_a_file(floats.clone()).await, floats);
}

#[tokio::test]
async fn addresses_come_back_from_types_that_serde_buffers() {
    let at = IpAddr::from([10, 0, 0, 1]);
    comes_back(vec![Tagged::Host { at, port: None }]).await;
    comes_back(vec![Untagged::Address(at)]).await;
    comes_back(vec![Bare::Four { at: Ipv4Addr::LOCALHOST }, Bare::Six { at: Ipv6Addr::LOCALHOST }])
        .await;
}

#[tokio::test]
async fn a_number_that_json_lacks_is_a_poison_record() {
    let folder = tempfile::tempdir().unwrap();
    let job = |name| {
        let (job, values) =
            (Job::new("test"), [Some(1.5), Some(f64::NAN), None, Some(f64::INFINITY)]);
        job.source("values", IterSource::new(values))
            .sink("files", JsonLinesSink::new(folder.path().join(name)));
        job
    };
    assert_says(failure(job("strict"), Config::new()).await, &["`files`", "NaN", "failure.poison"]);
    let running = job("lenient").start(Config::new().poison(Poison::DeadLetter)).await.unwrap();
    let report = within(running.wait()).await.unwrap();
    assert_eq!((report.records_out, report.dead_letters), (2, 2));
    assert_eq!(lines_in(&folder.path().join("lenient")), "1.5\nnull\n");
}

#[tokio::test]
async fn equal_keys_that_are_written_differently_are_an_error() {
    // As a decimal's 1.0 and 1.00 are, these paths are equal.
    let paths =
        (0..50).flat_map(|n| [format!("a/{n}"), format!("a//{n}")]).map(std::path::PathBuf::from);
    let job = Job::new("test");
    job.source("paths", IterSource::new(paths)).key_by(Clone::clone).deduplicate("seen").discard();
    assert_says(
        failure(job, Config::new().parallelism(4)).await,
        &["\"a//", "are equal", "key_by"],
    );
}

fn na<'de, D: Deserializer<'de>>(text: D) -> Result<Option<i32>, D::Error> {
    Ok(String::deserialize(text)?.parse().ok())
}

data! {
    struct Flight { #[serde(deserialize_with = "na")] delay: Option<i32> }
}

#[tokio::test]
async fn a_record_that_would_not_come_back_is_refused_before_anything_depends_on_it() {
    let run = async |config: Config| {
        let (job, vault) = (Job::new("test"), Vault::new());
        let flights =
            job.source("flights", CsvSource::<Flight>::embedded("file", "delay\n5\nNA\n"));
        flights.map(|flight| flight.delay).sink("vault", vault.sink());
        let outcome =
            within(async { job.start(config.commit(Commit::Replicated)).await?.wait().await })
                .await;
        (outcome, vault.visible())
    };
    let store = tempfile::tempdir().unwrap();
    let (refused, output) = run(Config::new().store(store.path().join("a"))).await;
    assert_says(refused.unwrap_err(), &["`flights`", "values::Flight", "CsvSource::nulls"]);
    assert_eq!(output, []);
    let daring = Config::from_toml("checkpoint.check_values = false").unwrap();
    for config in [Config::new(), daring.store(store.path().join("b"))] {
        let (outcome, output) = run(config).await;
        assert_eq!((outcome.is_ok(), output), (true, vec![Some(5), None]));
    }
}

#[tokio::test]
async fn state_that_would_come_back_as_another_value_is_never_stored() {
    for mode in [Mode::Passive, Mode::Changelog] {
        let (store, job) = (tempfile::tempdir().unwrap(), Job::new("test"));
        let keyed = job.source("numbers", IterSource::new(0..1000)).key_by(|number| *number);
        let set = |number, mut state: State<Option<Option<u8>>>| {
            *state = Some((number != 700).then_some(1))
        };
        keyed.stateful_map("state", set).discard();
        let refused = failure(job, config(mode).store(store.path())).await;
        assert_says(refused, &["`state`", "another value", "check_values"]);
    }
}

#[tokio::test]
async fn a_collection_that_comes_back_in_another_order_is_not_refused() {
    #[derive(Clone, Default, Serialize, Deserialize)]
    struct Unordered(BinaryHeap<u32>, #[serde(serialize_with = "one_by_one")] HashSet<u32>);

    fn one_by_one<S: serde::Serializer>(set: &HashSet<u32>, to: S) -> Result<S::Ok, S::Error> {
        Vec::from_iter(set).serialize(to)
    }
    let (store, job) = (tempfile::tempdir().unwrap(), Job::new("test"));
    let add = |number, mut state: State<Unordered>| {
        state.0.push(number);
        state.1.insert(number);
    };
    job.source("numbers", IterSource::new(0..100))
        .key_by(|_| 0)
        .stateful_map("state", add)
        .discard();
    let running = job.start(Config::new().store(store.path())).await.unwrap();
    assert_eq!(within(running.wait()).await.unwrap().records_in, 100);
}
