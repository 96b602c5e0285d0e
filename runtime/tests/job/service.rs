//! Requests and their answers, in one process.

use std::collections::HashMap;

use futures::FutureExt;
use futures::future::join_all;
use standfast::{
    Availability, Commit, Config, Context, Declare, ErrorKind, Guarantee, Handler, Job, ListState,
    Mode, Operator, Service, State, Stream, Timer, Timestamp, Watermarks, Window,
};

use crate::support::*;

type Chains = Service<u64, u64, u64>;

fn chains(job: &Job) -> (Chains, Stream<(u64, u64)>) {
    job.service("chains", |number, mut hash: State<u64>| {
        *hash = fold(*hash, number);
        *hash
    })
}

#[tokio::test]
async fn requests_take_effect_once_through_failovers_in_every_mode_that_may_answer() {
    for mode in Mode::ALL.iter().copied().filter(|&mode| mode != Mode::None) {
        let (job, vault, kills) = (Job::new("test"), Vault::new(), Flag::default());
        let (service, answers) = chains(&job);
        answers.sink("vault", vault.sink());
        let running = job.start(config(mode).parallelism(2)).await.unwrap();
        let client = async |key| {
            let mut hashes = vec![0];
            while !kills.is_set() {
                let number = hashes.len() as u64;
                hashes.push(fold(hashes[hashes.len() - 1], number));
                assert_eq!(
                    service.ask(key, number).timeout(ms(120_000)).await,
                    Ok(hashes[number as usize])
                );
            }
            Vec::from_iter(hashes.into_iter().skip(1).map(|hash| (key, hash)))
        };
        let meddle = async {
            kill_each_task(&running).await;
            kills.set(true);
        };
        let (answers, ()) =
            within(async { tokio::join!(join_all((0..KEYS).map(client)), meddle) }).await;
        vault.holds(answers.concat().len()).await;
        let report = running.stop().await.unwrap();
        assert!(report.failovers >= 3 && report.rollbacks == 0, "{mode}: {report:?}");
        assert_eq!(sorted(vault.visible()), sorted(answers.concat()));
    }
}

#[tokio::test]
async fn a_request_key_gets_the_first_answer_after_a_failover_a_death_and_a_rescale() {
    let (disk, mut hashes, mut answers) =
        (tempfile::tempdir().unwrap(), HashMap::new(), Vec::new());
    for (life, parallelism) in [2, 2, 3, 1].into_iter().enumerate() {
        let job = Job::new("test");
        let (service, _) = chains(&job);
        let config = Config::new().store(disk.path()).journal(true).parallelism(parallelism);
        let running = job.start(config).await.unwrap();
        assert_eq!(running.guarantee().await.unwrap().level, Guarantee::ExactlyOnce);
        let ask = |number: u64| service.ask(number % KEYS, number).once(format!("key {number}"));
        for number in life as u64 * 30..life as u64 * 30 + 30 {
            let hash = hashes.entry(number % KEYS).or_insert(0);
            *hash = fold(*hash, number);
            answers.push(Ok(*hash));
            assert_eq!(within(ask(number)).await, Ok(*hash));
        }
        kill_each_task(&running).await;
        assert_eq!(within(join_all((0..answers.len() as u64).map(ask))).await, answers);
        let other = service.ask(0, 13).once("key 0").await.unwrap_err();
        assert_eq!((other.kind(), other.operator()), (ErrorKind::Conflict, Some("chains")));
        assert_eq!(running.query("chains", 0u64).await, Ok(Some(hashes[&0])));
        assert!(running.report().failovers >= parallelism as u64);
    }
}

#[tokio::test]
async fn kept_keys_and_outcomes_are_dropped_in_time() {
    let job = Job::new("test");
    let (service, _) = chains(&job);
    let running = job.start(config(Mode::Passive).keep_request_keys(ms(50))).await.unwrap();
    for number in 0..500u64 {
        service.ask(0, number).once(number.to_string()).await.unwrap();
        service.ask(0, number).await.unwrap();
    }
    // The state, the caller, its last outcome, and the clock.
    until(|| running.snapshot().tasks[0].state_rows == 4).await;
    let before = running.query::<u64, u64>("chains", 0).await.unwrap().unwrap();
    assert_eq!(service.ask(0, 7).once("1").await, Ok(fold(before, 7)));
}

const SEEN: ListState<u64> = ListState::new("seen");

/// Keeps its requests and records in a list, and panics at 13 when it has done all that it can.
struct Careless(Availability);

impl Operator for Careless {
    type Key = u64;
    type In = u64;
    type Out = u64;
    type State = u64;

    fn declare(&self, state: &mut Declare<u64>) {
        state.list(&SEEN);
    }

    fn availability(&self) -> Option<&Availability> {
        Some(&self.0)
    }

    fn process(&self, number: u64, cx: &mut Context<'_, Self>) {
        *cx.state() += number;
        cx.list(&SEEN).push(number);
        cx.set_timer(Timer::processing(cx.now()));
        cx.emit(number);
    }

    fn on_timer(&self, _: Timer, cx: &mut Context<'_, Self>) {
        cx.emit(1000);
    }
}

impl Handler for Careless {
    type Request = u64;
    type Answer = u64;

    fn handle(&self, number: u64, cx: &mut Context<'_, Self>) -> u64 {
        self.process(number, cx);
        if number == 13 {
            std::panic::resume_unwind(Box::new("unlucky"));
        }
        *cx.state()
    }
}

#[tokio::test]
async fn a_panic_is_answered_with_an_error_and_takes_back_state_timers_and_output() {
    let job = Job::new("test");
    let (service, emitted) = job.serve("careless", Careless(Availability::new()));
    let mut emitted = emitted.flat_map(|number| [number]).output("emitted");
    let running = job.start(Config::new()).await.unwrap();
    assert_eq!(service.ask(1, 5).await, Ok(5));
    for (key, ask) in [
        (1u64, service.ask(1, 13)),
        (2, service.ask(2, 13).once("a")),
        (2, service.ask(2, 13).once("a")),
    ] {
        let error = ask.await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Operator);
        assert_says(error, &["`careless`", "panicked: unlucky"]);
        assert_eq!(running.get("careless", key).await, Ok((key == 1).then_some(5u64)));
    }
    assert_eq!(running.report().failovers, 0);
    kill_each_task(&running).await;
    assert_eq!(service.ask(1, 6).await, Ok(11));
    assert_eq!(running.query_list("careless", &SEEN, 1u64, 0..10).await, Ok(vec![5, 6]));
    for expected in [5, 1000, 6, 1000] {
        assert_eq!(within(emitted.next()).await, Some(Ok(expected)));
    }
}

#[tokio::test]
async fn a_full_queue_makes_callers_wait_and_a_timeout_says_that_the_outcome_is_unknown() {
    let (job, switch) = (Job::new("test"), Availability::new());
    let (service, _) = job.serve("careless", Careless(switch.clone()));
    let running = job.start(Config::new().outbox_bytes(16 << 10)).await.unwrap();
    switch.set(false);
    let late = service.ask(2, 1).once("late").timeout(ms(20)).await.unwrap_err();
    assert_eq!(late.kind(), ErrorKind::Timeout);
    assert_says(late, &["the outcome is unknown"]);

    let ask = || service.try_ask(1, 1).timeout(ms(120_000));
    let (mut waiting, mut next) = (Vec::new(), ask());
    let refused = loop {
        match (&mut next).now_or_never() {
            Some(outcome) => break outcome.unwrap_err(),
            None => waiting.push(std::mem::replace(&mut next, ask())),
        }
    };
    assert!(refused.kind() == ErrorKind::Busy && (2..50).contains(&waiting.len()), "{refused}");
    assert_eq!(service.ask(1, 1).timeout(ms(5)).await.unwrap_err().kind(), ErrorKind::Busy);
    waiting.extend((0..100).map(|_| service.ask(1, 1).timeout(ms(120_000))));
    let count = waiting.len() as u64;
    let (sums, ()) =
        within(async { tokio::join!(join_all(waiting), async { switch.set(true) }) }).await;
    assert_eq!(sorted(sums.into_iter().map(Result::unwrap).collect()), Vec::from_iter(1..=count));
    assert_eq!(service.ask(2, 1).once("late").await, Ok(1));

    switch.set(false);
    let (cut_short, _) = tokio::join!(service.ask(1, 1), running.stop());
    assert_says(cut_short.unwrap_err(), &["the outcome is unknown", "stopped"]);
    assert_eq!(service.ask(1, 1).await.unwrap_err().kind(), ErrorKind::Stopped);
}

#[tokio::test]
async fn a_service_with_a_stream_passes_its_event_time_on_and_outlives_it() {
    let (job, tap) = (Job::new("test"), Tap::default());
    let numbers = job.source("numbers", tap.clone());
    let timed = numbers.event_time(Watermarks::ordered(), |&it| Timestamp::from_millis(it as i64));
    let (service, emitted) = timed.key_by(|_| 0).serve("careless", Careless(Availability::new()));
    let windows = emitted.filter(|&it| it < 1000).key_by(|_| 0u8).window(Window::tumbling(ms(10)));
    let mut sums = windows.aggregate("sums", |sum: &mut u64, it| *sum += it).output("out");
    let running = job.start(Config::new()).await.unwrap();
    tap.open_to(12).end();
    assert_eq!(within(sums.next()).await.unwrap().unwrap().value, 45);
    kill_each_task(&running).await;
    assert_eq!(service.ask(0, 100).await, Ok(166));
}

#[tokio::test]
async fn what_is_over_a_limit_is_refused_and_changes_nothing() {
    let job = Job::new("test");
    let (service, _) = job.service("texts", |(_, size): (String, usize), mut count: State<u64>| {
        *count += 1;
        "x".repeat(size)
    });
    let running = job.start(Config::new()).await.unwrap();
    let refusals = [
        (service.ask(0u8, ("x".repeat(17 << 20), 0)), "the request holds more than 16 MiB"),
        (service.ask(0, (String::new(), 17 << 20)), "the answer holds more than 16 MiB"),
        (service.ask(0, (String::new(), 0)).once(""), "1 to 256 bytes"),
        (service.ask(0, (String::new(), 0)).once([7; 257]), "this has 257"),
    ];
    for (ask, cause) in refusals {
        assert_says(ask.await.unwrap_err(), &["`texts`", cause]);
    }
    assert_eq!(running.get::<u8, u64>("texts", 0).await, Ok(None));
}

#[tokio::test]
async fn settings_that_could_take_an_answer_back_in_silence_are_refused() {
    let job = || {
        let job = Job::new("test");
        (chains(&job).0, job)
    };
    let cases = [
        (Config::new().mode(Mode::None), "would take back answers"),
        (Config::new().journal(true), "`replication.journal` needs `checkpoint.store`"),
    ];
    for (config, cause) in cases {
        let (service, job) = job();
        assert_says(failure(job, config).await, &[cause]);
        assert_says(service.ask(0, 0).await.unwrap_err(), &[cause]);
    }

    // Without a journal, what was answered after the last checkpoint dies with the process.
    let store = tempfile::tempdir().unwrap();
    let config = Config::new()
        .store(store.path())
        .commit(Commit::Checkpoint)
        .journal(false)
        .checkpoint_interval(ms(600_000));
    let (service, first) = job();
    let running = first.start(config.clone()).await.unwrap();
    let guarantee = running.guarantee().await.unwrap();
    assert_eq!(guarantee.level, Guarantee::ExactlyOnceUntilRollback);
    assert_eq!(guarantee.limited_by.as_deref(), Some("replication.journal"));
    service.ask(0, 0).await.unwrap();
    drop(running);
    assert_says(failure(job().1, config.clone()).await, &["take back answers", "accept_rollback"]);
    let accepted = job().1.start(config.accept_rollback(true)).await.unwrap();
    assert_eq!(accepted.get::<u64, u64>("chains", 0).await, Ok(None));

    accepted.savepoint("early").await.unwrap();
    accepted.stop().await.unwrap();
    let back = Config::new().store(store.path()).journal(false).restore_savepoint("early");
    assert_says(failure(job().1, back).await, &["a savepoint would take back answers"]);
}

#[tokio::test]
async fn a_job_that_has_failed_says_stopped_and_its_handles_keep_none_of_its_closures() {
    let (job, held) = (Job::new("test"), std::sync::Arc::new(()));
    let ((service, _), (input, numbers), inside) =
        (chains(&job), job.input::<u8>("numbers"), held.clone());
    numbers.for_each("poison", move |_| std::panic::resume_unwind(Box::new(format!("{inside:?}"))));
    let running = job.start(Config::new()).await.unwrap();
    input.send(0).await.unwrap();
    assert_eq!(within(running.wait()).await.unwrap_err().kind(), ErrorKind::Operator);
    assert_eq!(
        running.query::<u64, u64>("chains", 0).await.unwrap_err().kind(),
        ErrorKind::Stopped
    );
    drop(running);
    let refused = service.ask(0, 0).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Stopped);
    assert_says(refused, &["the job has failed", "`poison`"]);
    until(|| std::sync::Arc::strong_count(&held) == 1).await;
}

#[test]
fn an_actix_actor_asks_and_so_does_a_plain_thread() {
    struct Teller(Chains);
    struct Add(u64);

    impl actix::Actor for Teller {
        type Context = actix::Context<Self>;
    }

    impl actix::Message for Add {
        type Result = standfast::Result<u64>;
    }

    impl actix::Handler<Add> for Teller {
        type Result = actix::ResponseFuture<standfast::Result<u64>>;

        fn handle(&mut self, Add(number): Add, _: &mut Self::Context) -> Self::Result {
            Box::pin(self.0.ask(0, number))
        }
    }

    let job = Job::new("test");
    let (service, _) = chains(&job);
    let running = standfast::block_on(job.start(Config::new())).unwrap();
    assert_eq!(standfast::block_on(service.ask(0, 1)), Ok(fold(0, 1)));
    actix_rt::System::new().block_on(async {
        kill_each_task(&running).await;
        let teller = actix::Actor::start(Teller(service));
        assert_eq!(teller.send(Add(2)).await.unwrap(), Ok(fold(fold(0, 1), 2)));
    });
}
