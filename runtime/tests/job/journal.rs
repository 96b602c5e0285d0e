//! The journal of one process, on its disk.

use std::path::{Path, PathBuf};

use standfast::{Config, ErrorKind, Job, Mode, Running, Service, State};

use crate::support::*;

fn segments(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    sorted(paths.filter(|path| path.extension().is_some_and(|it| it == "log")).collect())
}

/// Pays 1 into an account, whose balance then goes through `balances`.
async fn pay(accounts: &Service<u8, i64, i64>, balances: impl Iterator<Item = i64>) {
    for balance in balances {
        assert_eq!(within(accounts.ask(1, 1)).await, Ok(balance));
    }
}

/// A service that keeps each key's last text, and answers with how many it has had.
async fn notes(config: Config) -> (Service<u8, String, u64>, Running) {
    let job = Job::new("notes");
    let (notes, _) = job.service("notes", |text: String, mut last: State<(u64, String)>| {
        *last = (last.0 + 1, text);
        last.0
    });
    (notes, within(job.start(config)).await.unwrap())
}

#[tokio::test]
async fn it_outlives_a_failover_and_the_process_with_nothing_in_the_store() {
    let store = tempfile::tempdir().unwrap();
    for (life, standbys) in [(0, 2), (20, 2), (40, 1)] {
        let (accounts, running) = bank(stored(store.path()).standbys(standbys)).await.unwrap();
        pay(&accounts, life + 1..=life + 10).await;
        kill_each_task(&running).await;
        pay(&accounts, life + 11..=life + 20).await;
        assert_eq!((running.report().failovers, running.report().rollbacks), (1, 0));
    }
    assert!(!segments(&store.path().join("log")).is_empty());
    assert_eq!(std::fs::read_dir(store.path().join("journal")).unwrap().count(), 0);
}

#[tokio::test]
async fn a_folder_of_its_own_has_one_user_and_is_needed_after_a_crash() {
    let [store, other, disk, empty] = [(); 4].map(|()| tempfile::tempdir().unwrap());
    let config = stored(store.path()).journal_folder(disk.path());
    let (accounts, running) = bank(config.clone()).await.unwrap();
    pay(&accounts, 1..=10).await;
    let second = bank(stored(other.path()).journal_folder(disk.path())).await;
    assert_says(second.map(drop).unwrap_err(), &["`journal.folder`", "in use"]);
    drop(running);

    for wrong in [stored(store.path()), stored(store.path()).journal_folder(empty.path())] {
        assert_says(bank(wrong).await.map(drop).unwrap_err(), &["is missing", "accept_rollback"]);
    }
    let (accounts, running) = bank(config).await.unwrap();
    pay(&accounts, 11..=12).await;
    running.stop().await.unwrap();
    let (accounts, _running) = bank(stored(store.path())).await.unwrap();
    pay(&accounts, 13..=14).await;
}

#[tokio::test]
async fn damage_is_refused_by_name_and_a_torn_last_write_is_passed_over() {
    let store = tempfile::tempdir().unwrap();
    let (accounts, running) = bank(stored(store.path())).await.unwrap();
    pay(&accounts, 1..=10).await;
    drop(running);
    let file = segments(&store.path().join("log")).remove(0);
    let whole = std::fs::read(&file).unwrap();
    let end = whole.iter().rposition(|&byte| byte != 0).unwrap() + 1;

    let mut damaged = whole.clone();
    damaged[end / 2] ^= 1;
    std::fs::write(&file, damaged).unwrap();
    let error = bank(stored(store.path())).await.map(drop).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Corrupt);
    assert_says(error, &[file.to_str().unwrap(), "is damaged"]);

    let mut torn = whole;
    torn.copy_within(..60, end + 1);
    std::fs::write(&file, torn).unwrap();
    let (accounts, _running) = bank(stored(store.path())).await.unwrap();
    pay(&accounts, 11..=12).await;
}

#[tokio::test]
async fn it_stays_within_its_limit_and_without_the_store_requests_go_on_up_to_that() {
    let store = tempfile::tempdir().unwrap();
    let config =
        Config::new().store(store.path()).checkpoint_interval(ms(200)).journal_limit(4 << 20);
    let ((notes, running), text) = (notes(config.clone()).await, "x".repeat(100 << 10));
    for count in 1..=200 {
        assert_eq!(within(notes.ask(0, text.clone())).await, Ok(count));
    }
    assert!(segments(&store.path().join("log")).len() <= 8);

    running.checkpoint().await.unwrap();
    // No file of state can be made while its folder is away.
    let (state, away) = (store.path().join("state"), store.path().join("away"));
    std::fs::rename(&state, &away).unwrap();
    std::fs::write(&state, "").unwrap();
    let answered = Counter::default();
    let client = async {
        for count in 201..=300 {
            assert_eq!(notes.ask(0, text.clone()).timeout(HOUR).await, Ok(count));
            answered.add(1);
        }
    };
    let operator = async {
        until(|| running.snapshot().health.notes.concat().contains("has reached the store")).await;
        until(|| answered.get() >= 15).await;
        assert!(plateau(|| answered.get()).await < 60);
        std::fs::remove_file(&state).unwrap();
        std::fs::rename(&away, &state).unwrap();
    };
    within(futures::future::join(client, operator)).await;
    drop(running);
    assert_eq!(self::notes(config).await.0.ask(0, text).await, Ok(301));
}

#[tokio::test]
async fn a_running_job_moves_it_to_the_store_for_changelog_and_back() {
    let store = tempfile::tempdir().unwrap();
    let in_store = || std::fs::read_dir(store.path().join("journal")).unwrap().count();
    let mut config = stored(store.path());
    for (life, mode) in [(0, Mode::Changelog), (20, Mode::Passive), (40, Mode::Changelog)] {
        let (accounts, running) = bank(config.clone()).await.unwrap();
        pay(&accounts, life + 1..=life + 10).await;
        config = config.mode(mode);
        within(running.reconfigure(config.clone())).await.unwrap();
        let before = in_store();
        pay(&accounts, life + 11..=life + 20).await;
        assert_eq!(in_store() >= before + 10, mode == Mode::Changelog);
    }
}

#[tokio::test]
async fn a_url_for_its_folder_is_refused_and_a_wide_job_works_within_the_least_limit() {
    let store = tempfile::tempdir().unwrap();
    let config = stored(store.path());
    for (wrong, key) in [
        (config.clone().journal_folder("s3://bucket/journal"), "`journal.folder`"),
        (config.clone().journal_folder(""), "`journal.folder`"),
        (config.clone().journal_limit(0), "`journal.limit`"),
    ] {
        assert_says(bank(wrong).await.map(drop).unwrap_err(), &[key, "must be"]);
    }
    let (accounts, running) = bank(config.journal_limit(64 << 10).parallelism(128)).await.unwrap();
    pay(&accounts, 1..=10).await;
    assert!(running.report().checkpoints > 0);
}
