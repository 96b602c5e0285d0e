//! A record that a destination will never take goes to the policy for poison, and wedges nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use standfast::{
    Commit, Config, DeadLetter, ErrorKind, Failure, Idempotent, Job, Mode, Poison, RecordId,
};

use crate::support::*;

/// A destination that takes no multiple of 7, and says so only when it is given one to keep.
#[derive(Clone)]
struct Rig {
    tap: Tap,
    taken: Arc<Mutex<BTreeMap<RecordId, Link>>>,
    refusals: Counter,
    letters: Vault<DeadLetter>,
}

impl Rig {
    fn new() -> Self {
        let (tap, taken, refusals) = Default::default();
        Self { tap, taken, refusals, letters: Vault::new() }
    }

    fn job(&self) -> Job {
        let (job, rig) = (Job::new("test"), self.clone());
        let deliver = move |batch: Vec<(RecordId, Link)>| {
            let bad = batch.iter().enumerate().filter(|(_, (_, link))| link.0 % 7 == 0);
            let bad: Vec<_> = bad.map(|(index, _)| (index, "a multiple of 7")).collect();
            rig.refusals.add(bad.len() as u64);
            rig.taken.lock().extend(batch.into_iter().filter(|_| bad.is_empty()));
            std::future::ready(if bad.is_empty() { Ok(()) } else { Err(Failure::refused(bad)) })
        };
        chain(job.source("numbers", self.tap.clone())).sink("picky", Idempotent::new(deliver));
        job.dead_letters().sink("letters", self.letters.sink());
        job
    }

    /// Each record below `limit` is either taken or set aside, once.
    fn check(&self, limit: u64) {
        let (refused, taken): (Vec<_>, Vec<_>) =
            expected_chain(0..limit).into_iter().partition(|link| link.0 % 7 == 0);
        assert_eq!(sorted(self.taken.lock().values().copied().collect()), taken);
        let letters = self.letters.visible();
        assert!(
            letters.iter().all(|it| (&*it.operator, &*it.cause) == ("picky", "a multiple of 7"))
        );
        let links =
            letters.iter().map(|letter| serde_json::from_str::<Link>(&letter.record).unwrap());
        assert_eq!(sorted(links.collect()), refused);
    }
}

#[tokio::test]
async fn refused_records_are_set_aside_once_through_failovers_stops_and_restores() {
    for &mode in Mode::ALL {
        for commit in [Commit::Checkpoint, Commit::Replicated] {
            if (mode, commit) == (Mode::None, Commit::Replicated) {
                continue;
            }
            let (rig, disk) = (Rig::new(), Disk::default());
            let config = config(mode).commit(commit).poison(Poison::DeadLetter);
            let running = disk.start(rig.job(), config.clone().parallelism(2)).await.unwrap();
            rig.tap.open_to(300);
            until(|| rig.refusals.get() > 0).await;
            rig.tap.open_to(600);
            kill_each_task(&running).await;
            let report = running.stop().await.unwrap();
            assert!(report.failovers + report.rollbacks > 0);

            rig.tap.open_to(900).end();
            let report = within(disk.start(rig.job(), config).await.unwrap().wait()).await.unwrap();
            rig.check(900);
            assert_eq!((report.records_out, report.dead_letters), (900, 129), "{mode} {commit}");
        }
    }
}

#[tokio::test]
async fn a_refusal_of_the_last_checkpoints_output_does_not_fail_the_stop() {
    let (rig, config) = (Rig::new(), config(Mode::Passive).checkpoint_interval(ms(600_000)));
    let running = rig.job().start(config.poison(Poison::DeadLetter)).await.unwrap();
    rig.tap.open_to(50);
    until(|| running.snapshot().tasks[1].state_rows == KEYS && running.report().records_in == 50)
        .await;
    assert_eq!(rig.refusals.get(), 0);
    within(running.stop()).await.unwrap();
    rig.check(50);
}

#[tokio::test]
async fn a_job_that_fails_over_a_stored_record_goes_on_once_the_policy_allows() {
    let (rig, disk) = (Rig::new(), Disk::default());
    let start = async |config: Config| {
        within(async { disk.start(rig.job(), config).await?.wait().await }).await
    };
    rig.tap.open_to(10).end();
    for _ in 0..2 {
        let error = start(config(Mode::Passive)).await.unwrap_err();
        assert_eq!((error.kind(), error.operator()), (ErrorKind::Connector, Some("picky")));
        assert_says(error, &["a multiple of 7", "[0,1]", "failure.poison"]);
    }
    start(config(Mode::Passive).poison(Poison::DeadLetter)).await.unwrap();
    rig.check(10);
}

/// The sample is of this job, which failed in the first release over the records 0 to 9.
#[tokio::test]
async fn a_record_that_wedged_a_job_of_stored_format_1_reaches_the_dead_letters() {
    let (rig, store) = (Rig::new(), tempfile::tempdir().unwrap());
    copy_folder(
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/format-1-refused").as_ref(),
        store.path(),
    );
    rig.tap.open_to(20).end();
    let config = config(Mode::Changelog).commit(Commit::Replicated).poison(Poison::DeadLetter);
    let running =
        rig.job().start(config.store(store.path()).stop_timeout(ms(600_000))).await.unwrap();
    within(running.wait()).await.unwrap();
    rig.check(20);
}
