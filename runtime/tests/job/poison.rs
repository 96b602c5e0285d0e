//! A record that always panics.

use standfast::{
    Context, DeadLetter, ErrorKind, Job, Mode, Operator, Poison, State, Timer, Timestamp,
};

use crate::support::*;

fn poisoned(tap: &Tap, vault: &Vault<Link>, letters: &Vault<DeadLetter>) -> Job {
    let job = Job::new("test");
    job.source("numbers", tap.clone())
        .map(|number| if number == 77 { panic!("bad at the source") } else { number })
        .key_by(|number| number % KEYS)
        .stateful_map("chain", |number, mut hash: State<u64>| {
            *hash = fold(*hash, number);
            assert!(number != 300, "bad in the operator");
            (number, *hash)
        })
        .flat_map(|link| {
            [link].into_iter().inspect(|link| assert!(link.0 != 600, "bad further on"))
        })
        .sink("vault", vault.sink());
    job.dead_letters().sink("letters", letters.sink());
    job
}

#[tokio::test]
async fn a_poison_record_is_set_aside_once_and_its_neighbours_pass() {
    for &mode in Mode::ALL {
        let (tap, vault, letters) = (Tap::default(), Vault::new(), Vault::new());
        let config = config(mode).poison(Poison::DeadLetter);
        let running = poisoned(&tap, &vault, &letters).start(config).await.unwrap();
        for limit in [100, 400, 1000] {
            running.protected().await.unwrap();
            let seen = letters.count();
            tap.open_to(limit);
            letters.holds(seen + 1).await;
        }
        kill_each_task(&running).await;
        tap.end();
        let report = within(running.wait()).await.unwrap();
        let good = (0..1000).filter(|number| ![77, 300, 600].contains(number));
        assert_eq!(vault.visible(), expected_chain(good), "{mode}");
        let letters = letters.visible();
        let records: Vec<_> = letters.iter().map(|it| (&*it.operator, &*it.record)).collect();
        assert_eq!(
            records,
            [("numbers", "77"), ("chain", "[1,300]"), ("chain", "[2,600]")],
            "{mode}"
        );
        assert_says(&letters[1].position, &["element", "numbers[0]"]);
        assert_says(&letters[1].cause, &["bad in the operator"]);
        assert_eq!((report.dead_letters, report.rollbacks > 0), (3, mode == Mode::None), "{mode}");
    }
}

#[tokio::test]
async fn by_default_a_poison_record_fails_the_job_by_name() {
    for &mode in Mode::ALL {
        let job = poisoned(Tap::default().open_to(100), &Vault::new(), &Vault::new());
        let error = failure(job, config(mode)).await;
        assert_says(error, &["`numbers`", "bad at the source", "the record is 77"]);
    }
}

struct Alarm;

impl Operator for Alarm {
    type Key = u64;
    type In = u64;
    type Out = u64;
    type State = ();

    fn process(&self, _: u64, cx: &mut Context<'_, Self>) {
        cx.set_timer(Timer::event(Timestamp::MAX));
    }

    fn on_timer(&self, _: Timer, cx: &mut Context<'_, Self>) {
        cx.emit(*cx.key());
        assert!(*cx.key() != 2, "a bad timer");
    }
}

#[tokio::test]
async fn a_timer_that_always_panics_is_set_aside_too() {
    for &mode in Mode::ALL {
        let (job, vault, tap) = (Job::new("test"), Vault::new(), Tap::default());
        tap.open_to(5).end();
        job.source("numbers", tap)
            .key_by(|n| *n)
            .process("alarm", Alarm)
            .sink("vault", vault.sink());
        let running = job.start(config(mode).poison(Poison::DeadLetter)).await.unwrap();
        assert_eq!(within(running.wait()).await.unwrap().dead_letters, 1, "{mode}");
        assert_eq!(vault.visible(), [0, 1, 3, 4], "{mode}");
    }
}

#[tokio::test]
async fn a_push_into_a_failed_job_says_why_it_failed() {
    let job = Job::new("test");
    let (input, numbers) = job.input::<u8>("numbers");
    numbers.map(|_| -> u8 { std::panic::resume_unwind(Box::new("a bug")) }).discard();
    let running = job.start(config(Mode::Passive)).await.unwrap();
    input.send(1).await.unwrap();
    let failure = within(running.wait()).await.unwrap_err();
    assert_eq!(standfast::Error::from(input.send(2).await.unwrap_err()), failure);
}

#[tokio::test]
async fn a_broken_invariant_fails_the_job_as_the_librarys_fault_even_under_guard() {
    for guarded in [false, true] {
        let (job, panicked) = (Job::new("test"), Flag::default());
        job.source("numbers", standfast::IterSource::new(0..10u64))
            .map(move |number| {
                assert!(!(guarded && panicked.first()), "so that the successor runs guarded");
                standfast_replication::invariant!(number != 7, "seven never comes");
            })
            .for_each("end", drop);
        let error = failure(job, config(Mode::Passive).poison(Poison::DeadLetter)).await;
        assert_eq!(error.kind(), ErrorKind::System);
        assert_says(error, &["a bug in Standfast", "seven never comes", "poison.rs"]);
    }
}
