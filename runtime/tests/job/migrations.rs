//! Maps, lists, windows, queued records and keys that are stored under one type and read under another.

use std::marker::PhantomData;

use standfast::{
    Alignment, Config, Context, Data, Declare, Job, Key, ListState, MapState, Mode, Operator,
    State, Timer, Timestamp, Watermarks, Window,
};

use crate::support::*;

/// Keeps each number in a map and a list, and gives all of a key's at the end of time.
struct Keeper<K, V>(fn(u64) -> V, PhantomData<fn(K)>);

const fn map<V>() -> MapState<u64, V> {
    MapState::new("map")
}

const fn list<V>() -> ListState<V> {
    ListState::new("list")
}

type Kept<K, V> = (K, u64, Vec<V>, Vec<V>);

impl<K: Key, V: Data> Operator for Keeper<K, V> {
    type Key = K;
    type In = u64;
    type Out = Kept<K, V>;
    type State = u64;

    fn declare(&self, state: &mut Declare<K>) {
        state.map(&map::<V>()).list(&list::<V>());
    }

    fn process(&self, number: u64, cx: &mut Context<'_, Self>) {
        let hash = fold(*cx.state(), number);
        *cx.state() = hash;
        cx.map(&map()).insert(number, self.0(number));
        cx.list(&list()).push(self.0(number));
        if cx.list(&list::<V>()).len() == 1 {
            cx.set_timer(Timer::event(Timestamp::from_millis(1 << 40)));
        }
    }

    fn on_timer(&self, _: Timer, cx: &mut Context<'_, Self>) {
        let mapped = cx.map(&map::<V>()).iter().map(|(_, value)| value.clone()).collect();
        let (listed, hash) = (cx.list(&list::<V>()).iter().cloned().collect(), *cx.state());
        cx.emit((cx.key().clone(), hash, mapped, listed));
    }
}

fn timed(job: &Job, tap: &Tap) -> standfast::Stream<u64> {
    job.source("numbers", tap.clone())
        .event_time(Watermarks::ordered(), |&it| Timestamp::from_millis(it as i64))
}

fn keeper<K: Key, V: Data>(
    tap: &Tap,
    key: fn(u64) -> K,
    value: fn(u64) -> V,
) -> (Job, Vault<Kept<K, V>>) {
    let (job, vault) = (Job::new("test"), Vault::new());
    timed(&job, tap)
        .key_by(move |&it| key(it % KEYS))
        .process("keeper", Keeper(value, PhantomData))
        .sink("vault", vault.sink());
    (job, vault)
}

/// Has `job` read the first 100 numbers. A stop then leaves records queued only in the source.
async fn begin(job: Job, tap: &Tap, config: &Config) -> standfast::Running {
    let running =
        job.start(config.clone().parallelism(2).alignment_timeout(ms(600_000))).await.unwrap();
    tap.open_to(100);
    until(|| running.report().records_in == 100).await;
    running
}

async fn finish(job: Job, tap: &Tap, config: Config) {
    let running = job.start(config.parallelism(3)).await.unwrap();
    kill_each_task(&running).await;
    tap.open_to(200).end();
    assert!(within(running.wait()).await.unwrap().failovers > 0);
}

#[tokio::test]
async fn keys_take_their_state_items_and_timers_along_and_items_change_their_type() {
    let (folder, tap) = (tempfile::tempdir().unwrap(), Tap::default());
    let config = config(Mode::Passive).store(folder.path());
    let running = begin(keeper(&tap, |key| key, |number| number).0, &tap, &config).await;
    let last = Some((99 % KEYS..100).step_by(KEYS as usize).fold(0, fold));
    within(async { while running.get("keeper", 99 % KEYS).await.unwrap() != last {} }).await;
    within(running.stop()).await.unwrap();
    let (name, text) = (|key: u64| format!("key {key}"), |number: u64| number.to_string());
    let migrated = |rename: fn(u64) -> String| {
        let (job, vault) = keeper(&tap, name, text);
        job.migrate_keys("keeper", 0, rename);
        // State of version 0 has what version 1 found, of the parts that it left alone.
        job.migrate_map("keeper", 1, &map(), text);
        job.migrate_list("keeper", 0, &list(), text);
        (job, vault)
    };
    let merging = migrated(|key| format!("key {}", key / 2)).0;
    assert_says(failure(merging, config.clone()).await, &["`keeper`", "several stored keys"]);

    let (stray, absent) = (migrated(name).0, MapState::<u64, u64>::new("absent"));
    stray.migrate_map("keeper", 0, &absent, |it: u64| it);
    assert_says(failure(stray, config.clone()).await, &["`absent`", "would do nothing"]);
    let stray = migrated(name).0;
    stray.migrate_windows("keeper", 0, |it: u64| it);
    assert_says(failure(stray, config.clone()).await, &["`keeper`", "would do nothing"]);

    let (job, vault) = migrated(name);
    finish(job, &tap, config).await;
    let expected = (0..KEYS).map(|key| {
        let numbers = (key..200).step_by(KEYS as usize);
        (
            name(key),
            numbers.clone().fold(0, fold),
            numbers.clone().map(text).collect(),
            numbers.map(text).collect(),
        )
    });
    assert_eq!(sorted(vault.visible()), sorted(expected.collect()));
}

#[tokio::test]
async fn open_windows_of_each_kind_take_another_type_of_aggregate() {
    fn windows<A: Data + Default>(
        tap: &Tap,
        kind: &str,
        add: fn(&mut A, &u64),
        merge: fn(&mut A, A),
        show: fn(A) -> String,
    ) -> (Job, Vault<String>) {
        let (job, vault) = (Job::new("test"), Vault::new());
        let keyed = timed(&job, tap).key_by(|number| number % 2);
        let values = match kind {
            "tumbling" => {
                keyed.window(Window::tumbling(ms(70))).aggregate("windows", add).map(|it| it.value)
            }
            "sliding" => keyed
                .window(Window::sliding(ms(70), ms(10)))
                .combine("windows", add, merge)
                .map(|it| it.value),
            "sessions" => {
                keyed.sessions(ms(10)).aggregate("windows", add, merge).map(|it| it.value)
            }
            _ => keyed.count_windows("windows", 30, 10, add).map(|(_, value)| value),
        };
        // A stop may store records on their way to the sink, so its type stays.
        values.map(show).sink("vault", vault.sink());
        (job, vault)
    }
    for kind in ["tumbling", "sliding", "sessions", "counted"] {
        let (folder, tap, whole) = (tempfile::tempdir().unwrap(), Tap::default(), Tap::default());
        let text = |all: Vec<u64>| all.iter().map(|it| format!("{it},")).collect::<String>();
        let old = |tap| {
            windows::<Vec<u64>>(
                tap,
                kind,
                |all, &it| all.push(it),
                |all, more| all.extend(more),
                text,
            )
        };
        let (job, expected) = old(whole.open_to(200));
        whole.end();
        within(job.start(Config::new()).await.unwrap().wait()).await.unwrap();

        let config = config(Mode::Passive).store(folder.path());
        let (job, before) = old(&tap);
        within(begin(job, &tap, &config).await.stop()).await.unwrap();
        let (job, after) = windows::<String>(
            &tap,
            kind,
            |all, it| *all += &format!("{it},"),
            |all, more| *all += &more,
            |text| text,
        );
        job.migrate_windows("windows", 0, text);
        finish(job, &tap, config).await;
        let found = before.visible().into_iter().chain(after.visible());
        assert_eq!(sorted(found.collect()), sorted(expected.visible()), "{kind}");
    }
}

#[tokio::test]
async fn queued_records_and_their_keys_take_other_types() {
    let (folder, tap, vault, slow) =
        (tempfile::tempdir().unwrap(), Tap::default(), Vault::new(), Flag::default());
    let config = config(Mode::Passive).store(folder.path()).alignment(Alignment::Unaligned);
    let link = move |number: u64, mut hash: State<u64>| {
        std::thread::sleep(ms(2 * u64::from(!slow.is_set())));
        slow.set(slow.is_set() || number >= 150);
        *hash = fold(*hash, number);
        (number, *hash)
    };
    let job = Job::new("test");
    job.source("numbers", tap.open_to(1000).clone())
        .key_by(|it| it % KEYS)
        .stateful_map("chain", link.clone())
        .sink("vault", vault.sink());
    let mut events =
        job.start(config.clone()).await.map(|running| (running.events(), running)).unwrap();
    let is_queued = |event| {
        matches!(event, standfast::Event::CheckpointCompleted(it) if it.in_flight_bytes > 1000)
            .then_some(())
    };
    next_event(&mut events.0, is_queued).await;
    drop(events);

    let job = Job::new("test");
    let texts =
        job.source("numbers", tap.clone()).map(|number| (number % KEYS, number.to_string()));
    let keyed = texts.map(|(key, text)| (format!("key {key}"), text)).keyed();
    keyed
        .stateful_map("chain", move |text: String, hash| link(text.parse().unwrap(), hash))
        .sink("vault", vault.sink());
    job.migrate_records("chain", 0, |number: u64| number.to_string());
    job.migrate_keys("chain", 0, |key: u64| format!("key {key}"));
    finish(job, &tap, config).await;
    assert_eq!(sorted(vault.visible()), expected_chain(0..1000));
}

#[tokio::test]
async fn a_service_changes_its_keys_only_if_it_may_forget_its_request_keys() {
    let folder = tempfile::tempdir().unwrap();
    let (config, job) = (Config::new().store(folder.path()), Job::new("test"));
    let add = |more: u64, mut sum: State<u64>| {
        *sum += more;
        *sum
    };
    let (sums, _) = job.service("sums", add);
    let running = job.start(config.clone()).await.unwrap();
    sums.ask(7u64, 40).once("first").await.unwrap();
    running.stop().await.unwrap();
    let renamed = || {
        let job = Job::new("test");
        job.migrate_keys("sums", 0, |key: u64| key.to_string());
        (job.service("sums", add).0, job)
    };
    assert_says(failure(renamed().1, config.clone()).await, &["a retry", "`sums.request-keys`"]);
    let (sums, job) = renamed();
    let _running = job.start(config.drop_state("sums.request-keys")).await.unwrap();
    assert_eq!(sums.ask("7".to_owned(), 2).await.unwrap(), 42);
}
