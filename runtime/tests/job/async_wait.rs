//! Async calls: order, capacity, retries, and what a failure does to them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use standfast::{
    Alignment, AsyncCall, AsyncOptions, Failure, Job, Mode, Poison, Timestamp, Watermarks, Window,
};

use crate::support::*;

#[tokio::test]
async fn results_keep_the_order_that_was_asked_for() {
    // The call for 0 waits until the results that may overtake it have come out.
    for (order, overtakers) in [("all", vec![]), ("key", vec![1, 3]), ("none", vec![1, 2, 3])] {
        let (gate, called, vault, job) =
            (Flag::default(), Counter::default(), Vault::new(), Job::new("test"));
        gate.set(true);
        let shared = (gate.clone(), called.clone());
        let call = move |number: u64, _| {
            let (gate, called) = shared.clone();
            async move {
                called.add(1);
                if number == 0 {
                    gate.cleared().await;
                }
                Ok(number)
            }
        };
        let numbers = job.source("numbers", Tap::default().open_to(4).clone());
        match order {
            "all" => numbers.map_async("call", AsyncOptions::new(), call),
            "key" => numbers.key_by(|n| n % 2).map_async("call", AsyncOptions::new(), call),
            _ => numbers.map_async("call", AsyncOptions::new().unordered(), call),
        }
        .sink("vault", vault.sink());
        let running = job.start(config(Mode::Active).standbys(2)).await.unwrap();
        until(|| called.get() == 4).await;
        vault.holds(overtakers.len()).await;
        running.checkpoint().await.unwrap();
        assert_eq!(vault.visible(), overtakers, "{order}");
        gate.set(false);
        vault.holds(4).await;
        let rest: Vec<_> = (0..4).filter(|number| !overtakers.contains(number)).collect();
        assert_eq!(vault.visible(), [overtakers, rest].concat(), "{order}");
        assert_eq!(called.get(), 4, "only the primary calls");
    }
}

#[tokio::test]
async fn a_full_queue_is_checkpointed_at_once_and_restored_into_a_smaller_one() {
    for &mode in Mode::ALL {
        let (tap, vault, disk, gate) =
            (Tap::default(), Vault::new(), Disk::default(), Flag::default());
        let keys = Arc::new(Mutex::new(BTreeMap::<u64, BTreeSet<String>>::new()));
        let (open, most_open) = (Arc::new(()), Counter::default());
        let job = |capacity, most_open: &Counter| {
            let (job, shared) = (Job::new("test"), (gate.clone(), keys.clone(), most_open.clone()));
            let open = Arc::downgrade(&open);
            let call = move |number: u64, call: AsyncCall| {
                let ((gate, keys, most_open), open) = (shared.clone(), open.upgrade().unwrap());
                async move {
                    keys.lock().entry(number).or_default().insert(call.idempotency_key());
                    most_open.raise_to(Arc::strong_count(&open) as u64 - 1);
                    gate.cleared().await;
                    Ok(number)
                }
            };
            let options = AsyncOptions::new().capacity(capacity);
            job.source("numbers", tap.clone())
                .map_async("call", options, call)
                .sink("vault", vault.sink());
            job
        };
        gate.set(true);
        let config = config(mode).alignment(Alignment::Unaligned);
        let running = disk.start(job(10, &Counter::default()), config.clone()).await.unwrap();
        tap.open_to(50);
        until(|| keys.lock().len() == 10).await;
        within(running.checkpoint()).await.unwrap();
        kill_each_task(&running).await;
        within(running.stop()).await.unwrap();
        assert_eq!(keys.lock().len(), 10, "{mode}: a full queue takes no input");

        let running = disk.start(job(3, &most_open), config).await.unwrap();
        until(|| most_open.get() == 3).await;
        gate.set(false);
        tap.end();
        within(running.wait()).await.unwrap();
        assert_eq!((vault.visible(), most_open.get()), ((0..50).collect(), 3), "{mode}");
        let all: Vec<_> = keys.lock().values().flatten().cloned().collect();
        assert_eq!(
            (all.len(), BTreeSet::from_iter(all).len()),
            (50, 50),
            "one key for each record"
        );
    }
}

#[tokio::test]
async fn failures_are_retried_then_go_to_the_fallback_or_are_set_aside() {
    let call = |number: u64, call: AsyncCall| async move {
        match number {
            1 if call.attempt() < 3 => Err(Failure::transient("not yet")),
            2 => Err(Failure::transient(format!("attempt {}", call.attempt()))),
            3 => Err(Failure::fatal(format!("attempt {}", call.attempt()))),
            4 => std::future::pending().await,
            5 => std::panic::resume_unwind(Box::new("a bug")),
            _ => Ok(format!("ok {}", call.attempt())),
        }
    };
    let options = AsyncOptions::new().retries(2, ms(1)).timeout(ms(1000));
    let (job, tap) = (Job::new("test"), Tap::default());
    tap.open_to(6).end();
    let numbers = job.source("numbers", tap);
    let fallback = options.clone().fallback(|_, failure| failure.to_string());
    let with = numbers.clone().map_async("with", fallback, call).output("all");
    let without = numbers.map_async("without", options, call).output("good");
    let letters = job.dead_letters().map(|letter| letter.record).output("letters");
    let _running = job.start(config(Mode::Passive).poison(Poison::DeadLetter)).await.unwrap();
    let expected =
        ["ok 1", "ok 3", "attempt 3", "attempt 1", "no result within 1s", "panicked: a bug"];
    assert_eq!(within(with.into_vec()).await.unwrap(), expected);
    assert_eq!(without.into_vec().await.unwrap(), expected[..2]);
    assert_eq!(letters.into_vec().await.unwrap(), ["2", "3", "4", "5"]);
}

#[tokio::test]
async fn a_watermark_never_passes_a_pending_result() {
    let (gate, returned, vault, job) =
        (Flag::default(), Counter::default(), Vault::new(), Job::new("test"));
    let (shared, tap) = ((gate.clone(), returned.clone()), Tap::default());
    gate.set(true);
    job.source("numbers", tap.open_to(30).clone())
        .event_time(Watermarks::ordered(), |n| Timestamp::from_millis(*n as i64))
        .map_async("call", AsyncOptions::new().unordered(), move |number, _| {
            let (gate, returned) = shared.clone();
            async move {
                if number == 2 {
                    gate.cleared().await;
                }
                returned.add(1);
                Ok(number)
            }
        })
        .key_by(|_| 0u8)
        .window(Window::tumbling(ms(10)))
        .aggregate("count", |count: &mut u64, _| *count += 1)
        .map(|window| window.value)
        .sink("vault", vault.sink());
    let running = job.start(config(Mode::Passive)).await.unwrap();
    until(|| returned.get() == 29).await;
    kill_each_task(&running).await;
    running.checkpoint().await.unwrap();
    gate.set(false);
    tap.end();
    assert_eq!(
        (within(running.wait()).await.unwrap().late, vault.visible()),
        (0, vec![10, 10, 10])
    );
}

#[tokio::test]
async fn an_attempt_that_hangs_is_retried_if_attempts_have_a_timeout() {
    let (job, options) =
        (Job::new("test"), AsyncOptions::new().attempt_timeout(ms(5)).retries(2, ms(1)));
    let call = |_: u8, call: AsyncCall| async move {
        if call.attempt() < 3 { std::future::pending().await } else { Ok(call.attempt()) }
    };
    let attempts = job
        .source("one", standfast::IterSource::new([0]))
        .map_async("call", options, call)
        .output("out");
    let _running = job.start(config(Mode::Passive)).await.unwrap();
    assert_eq!(within(attempts.into_vec()).await.unwrap(), [3]);
}
