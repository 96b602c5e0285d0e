//! Records that are only read are not copied.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};
use standfast::{Context, Either, Job, Mode, Operator, Timestamp, Watermarks};

use crate::support::*;

/// How often each kind of [`Heavy`] was cloned.
static CLONES: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

#[derive(Serialize, Deserialize)]
struct Heavy<const KIND: usize>(String);

impl<const KIND: usize> Clone for Heavy<KIND> {
    fn clone(&self) -> Self {
        CLONES[KIND].fetch_add(1, Relaxed);
        Self(self.0.clone())
    }
}

impl<const KIND: usize> Heavy<KIND> {
    fn number(&self) -> u64 {
        self.0.parse().unwrap()
    }
}

/// What [`chain`] does.
struct Chain;

impl Operator for Chain {
    type Key = u64;
    type In = Heavy<0>;
    type Out = Link;
    type State = u64;

    fn process(&self, record: Heavy<0>, cx: &mut Context<'_, Self>) {
        self.process_borrowed(&record, cx);
    }

    fn process_borrowed(&self, record: &Heavy<0>, cx: &mut Context<'_, Self>) {
        let hash = fold(*cx.state(), record.number());
        *cx.state() = hash;
        cx.emit((record.number(), hash));
    }
}

#[tokio::test]
async fn an_operator_that_borrows_is_exact_through_failovers_and_a_restore_without_a_clone() {
    let (tap, vault, store) = (Tap::default(), Vault::new(), tempfile::tempdir().unwrap());
    for (round, &mode) in (1..).zip(Mode::ALL) {
        let job = Job::new("test");
        job.source("numbers", tap.clone())
            .map(|number| Heavy(number.to_string()))
            .key_by(|heavy| heavy.number() % KEYS)
            .process("chain", Chain)
            .sink("vault", vault.sink());
        let running = job.start(config(mode).store(store.path())).await.unwrap();
        tap.open_to(round * 1000);
        kill_each_task(&running).await;
        vault.holds(round as usize * 1000).await;
        let report = within(running.stop()).await.unwrap();
        assert!(report.failovers + report.rollbacks > 0, "{mode}");
    }
    assert_eq!(sorted(vault.visible()), expected_chain(0..Mode::ALL.len() as u64 * 1000));
    assert_eq!(CLONES[0].load(Relaxed), 0);
}

#[tokio::test]
async fn steps_after_a_kept_or_shared_record_copy_only_what_goes_on() {
    let (job, tap, [tens, odds, evens]) =
        (Job::new("test"), Tap::default(), [(); 3].map(|()| Vault::new()));
    let all = job
        .source("numbers", tap.clone())
        .map(|number| Heavy::<1>(number.to_string()))
        .rebalance("kept")
        .event_time(Watermarks::ordered(), |it| Timestamp::from_millis(it.number() as i64));
    all.clone().filter(|it| it.number() % 10 == 0).map(|it| it.number()).sink("tens", tens.sink());
    let (left, right) =
        all.filter_map_borrowed(|it| Some(it.number()).filter(|&it| it < 6))
            .map(|it| {
                if it % 2 == 1 {
                    Either::Left(it)
                } else {
                    Either::Right(Heavy::<1>(it.to_string()))
                }
            })
            .split();
    left.sink("odds", odds.sink());
    right.map(|it| it.number()).sink("evens", evens.sink());
    tap.open_to(30).end();
    within(job.start(config(Mode::Passive)).await.unwrap().wait()).await.unwrap();
    assert_eq!([tens, odds, evens].map(|it| it.visible()), [[0, 10, 20], [1, 3, 5], [0, 2, 4]]);
    assert_eq!(CLONES[1].load(Relaxed), 3);
}
