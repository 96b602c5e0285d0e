//! Trouble with the store, or with a sink, ends the job or says what it is.

use serde::{Deserialize, Deserializer, Serialize};
use standfast::{Commit, Config, Job, Mode, Poison, State};

use crate::support::*;

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_lock_of_a_store_is_open_for_reading_and_writing_as_nfs_needs() {
    let store = tempfile::tempdir().unwrap();
    let job = chain_job(&Tap::default(), &Vault::new());
    let _running = job.start(Config::new().store(store.path())).await.unwrap();
    let lock = store.path().canonicalize().unwrap().join("lock");
    let mut open = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let link = open.find(|link| link.read_link().is_ok_and(|target| target == lock)).unwrap();
    let mode = std::os::unix::fs::MetadataExt::mode(&link.symlink_metadata().unwrap());
    assert_eq!(mode & 0o600, 0o600);
}

#[tokio::test]
async fn clean_up_deletes_nothing_of_the_users_and_a_repeated_write_is_no_rival() {
    use standfast::internal::Store;

    let names =
        ["state/0001-01-01.json", "state/1", "checkpoints/1-notes", "journal/0-0-1", "job/0"];
    let disk = Disk::default();
    for name in names {
        disk.put(name, b"the user's".into()).await.unwrap();
    }
    let job = chain_job(Tap::default().open_to(10), &Vault::new());
    let running = disk.start(job, config(Mode::Changelog)).await.unwrap();
    until(|| running.report().checkpoints > 5).await;
    disk.repeats_savepoints.set(true);
    running.savepoint("once").await.unwrap();
    assert_says(running.savepoint("once").await.unwrap_err(), &["already a savepoint"]);
    running.stop().await.unwrap();
    for name in names {
        assert!(disk.get(name).await.unwrap().is_some(), "{name}");
    }
}

#[tokio::test]
async fn a_journal_is_applied_while_it_is_read() {
    static DISK: std::sync::LazyLock<Disk> = std::sync::LazyLock::new(Disk::default);
    static READS_AT_FIRST_USE: std::sync::OnceLock<u64> = std::sync::OnceLock::new();

    #[derive(Clone, Default, Serialize, Deserialize)]
    struct Count(#[serde(deserialize_with = "noting")] u64);

    fn noting<'de, D: Deserializer<'de>>(stored: D) -> Result<u64, D::Error> {
        let reads = Some(DISK.journal_reads.get()).filter(|&reads| reads > 0);
        reads.map(|reads| READS_AT_FIRST_USE.set(reads));
        u64::deserialize(stored)
    }
    let (job, tap, vault) = (Job::new("test"), Tap::default(), Vault::new());
    let count = |_, mut count: State<Count>| {
        count.0 += 1;
        count.0
    };
    job.source("numbers", tap.clone())
        .key_by(|_| 0)
        .stateful_map("count", count)
        .sink("vault", vault.sink());
    let config =
        config(Mode::Changelog).commit(Commit::Replicated).checkpoint_interval(ms(600_000));
    let running = DISK.start(job, config).await.unwrap();
    for limit in 1..=50 {
        tap.open_to(limit);
        vault.holds(limit as usize).await;
    }
    running.faults().kill_primary("count").await.unwrap();
    tap.open_to(51);
    vault.holds(51).await;
    assert_eq!(vault.visible(), Vec::from_iter(1..=51));
    assert!(
        DISK.journal_reads.get() > 50 && READS_AT_FIRST_USE.get().is_some_and(|&reads| reads < 5)
    );
}

/// Unlike `panic!`, this prints nothing.
fn quietly() -> ! {
    std::panic::resume_unwind(Box::new("always"))
}

#[tokio::test]
async fn a_dead_letter_does_not_excuse_the_panics_of_a_sink() {
    let (job, panics) = (Job::new("test"), Counter::default());
    let counted = panics.clone();
    let numbers = job.source("numbers", Tap::default().open_to(10).clone());
    numbers.map(move |number| if number == 0 { quietly() } else { number }).for_each(
        "sink",
        move |_| {
            counted.add(1);
            quietly()
        },
    );
    let config = Config::new().mode(Mode::None).poison(Poison::DeadLetter).max_restarts(3);
    assert_says(failure(job, config).await, &["`sink`", "more than 3 times"]);
    assert_eq!(panics.get(), 4);
}

#[tokio::test]
async fn a_full_disk_is_named_in_the_health() {
    let (tap, disk) = (Tap::default(), Disk::default());
    let running = disk.start(chain_job(&tap, &Vault::new()), config(Mode::Passive)).await.unwrap();
    disk.full_of_state.set(true);
    tap.open_to(10);
    let says = |it: &String| it.contains("cannot write state/") && it.contains("no storage space");
    until(|| running.snapshot().health.problems.iter().any(says)).await;
    disk.full_of_state.set(false);
    until(|| running.snapshot().health.problems.is_empty()).await;
}

#[tokio::test]
async fn a_call_that_is_repeated_is_a_note_in_the_health() {
    let job = Job::new("test");
    let options = standfast::AsyncOptions::new().retries(u32::MAX, ms(1));
    let call = |_, _| async { Err::<(), _>(standfast::Failure::transient("it is busy")) };
    job.source("numbers", Tap::default().open_to(1).clone())
        .map_async("call", options, call)
        .discard();
    let running = job.start(Config::new()).await.unwrap();
    until(|| running.snapshot().health.notes == ["call[0] is retrying: it is busy"]).await;
}
