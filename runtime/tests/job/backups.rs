//! `standfast backup` and `standfast restore`.

use std::path::Path;

use standfast::{Config, FileSink, IterSource, Job};

use crate::command::run;
use crate::file_support::files;
use crate::support::*;

async fn refusal(store: &Path) -> standfast::Error {
    bank(stored(store)).await.map(drop).unwrap_err()
}

#[tokio::test]
async fn a_later_backup_copies_only_what_is_new_and_has_every_answer_given_before_it() {
    let folder = tempfile::tempdir().unwrap();
    let (run, path) = (|it: &str| run(folder.path(), it), |it: &str| folder.path().join(it));
    let (accounts, running) = bank(stored(&path("store")).parallelism(4)).await.unwrap();
    for key in 0..200 {
        accounts.ask(key, key.into()).await.unwrap();
    }
    assert_says(run("backup store backup").unwrap(), &["; 0 were there already"]);
    let first = files(&path("backup/state"));
    assert_eq!(accounts.ask(7, 100).once("last").await, Ok(107));
    assert!(!run("backup store backup").unwrap().contains("; 0 were there already"));
    assert!(first.iter().any(|file| file.exists()));
    assert_eq!(
        (files(&path("backup/checkpoints")).len(), files(&path("store/savepoints")).len()),
        (1, 0)
    );
    accounts.ask(7, 1000).await.unwrap();
    assert_says(run("verify backup").unwrap(), &["1 checkpoints"]);

    run("restore backup new").unwrap();
    let (restored, copy) = bank(stored(&path("new"))).await.unwrap();
    assert_eq!(restored.ask(7, 100).once("last").await, Ok(107));
    let expected = (0..200).map(|key| (key, if key == 7 { 107 } else { i64::from(key) }));
    assert_eq!(copy.scan::<u8, i64>("accounts", .., 1000).await.unwrap(), Vec::from_iter(expected));
    assert_says(run("backup new backup").unwrap_err(), &["a backup of another store"]);

    // Its journal has an answer that no checkpoint has.
    drop(running);
    assert_says(run("backup store backup").unwrap_err(), &["was not stopped"]);
    bank(stored(&path("store"))).await.unwrap().1.stop().await.unwrap();
    run("backup store backup").unwrap();
    run("restore backup newer").unwrap();
    let (restored, _running) = bank(stored(&path("newer"))).await.unwrap();
    assert_eq!(restored.ask(7, 0).await, Ok(1107));
}

#[tokio::test]
async fn a_later_backup_mends_damage_and_is_not_misled_by_a_store_that_was_put_back() {
    let folder = tempfile::tempdir().unwrap();
    let (run, path) = (|it: &str| run(folder.path(), it), |it: &str| folder.path().join(it));
    let pay = async |store: &str, amount| {
        let (accounts, running) = bank(stored(&path(store))).await.unwrap();
        let balance = accounts.ask(1, amount).await.unwrap();
        running.stop().await.map(|_| balance).unwrap()
    };
    pay("store", 1).await;
    copy_folder(&path("store"), &path("copy"));
    assert_eq!((pay("store", 100).await, pay("copy", 5000).await), (101, 5001));
    run("backup store backup").unwrap();
    assert_says(run("backup copy backup").unwrap_err(), &["put back from a copy"]);
    std::fs::write(&files(&path("backup/state"))[0], "SFST").unwrap();
    assert_says(run("backup store backup").unwrap(), &["copied 1 files"]);
    run("restore backup new").unwrap();
    assert_eq!(pay("new", 0).await, 101);

    let (_, running) = bank(stored(&path("store"))).await.unwrap();
    for name in ["standfast-backup-1000-0000000a", "backup-1000-mine"] {
        running.savepoint(name).await.unwrap();
    }
    run("backup store backup").unwrap();
    assert_eq!(files(&path("store/savepoints")), [path("store/savepoints/backup-1000-mine")]);
}

#[tokio::test]
async fn what_is_damaged_or_cut_short_or_in_the_way_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let (run, path) = (|it: &str| run(folder.path(), it), |it: &str| folder.path().join(it));
    let (accounts, running) = bank(stored(&path("store"))).await.unwrap();
    accounts.ask(1, 5).await.unwrap();
    running.stop().await.unwrap();
    run("backup store backup").unwrap();
    assert_says(run("restore backup store").unwrap_err(), &["not empty"]);
    assert_says(run("backup store store").unwrap_err(), &["not empty"]);
    assert_says(run("restore store new").unwrap_err(), &["store is not a backup"]);
    assert_says(run("restore absent new").unwrap_err(), &["there is no backup", "absent"]);
    assert_says(refusal(&path("backup")).await, &["marks a backup"]);

    let all = files(&path("backup")).into_iter().filter(|it| !it.ends_with("lock"));
    for file in all {
        let (whole, name) =
            (std::fs::read(&file).unwrap(), file.file_name().unwrap().to_str().unwrap());
        let mut flipped = whole.clone();
        *flipped.last_mut().unwrap() ^= 1;
        for damaged in [&flipped[..], &whole[..whole.len() / 2]] {
            std::fs::write(&file, damaged).unwrap();
            assert_says(run("restore backup new").unwrap_err(), &[name]);
            assert_says(run("verify backup").unwrap_err(), &[name]);
        }
        std::fs::remove_file(&file).unwrap();
        assert_says(run("restore backup new").unwrap_err(), &[name]);
        std::fs::write(&file, whole).unwrap();
    }
    assert_says(refusal(&path("new")).await, &["cut short"]);
    run("restore backup new").unwrap();
    let (restored, _running) = bank(stored(&path("new"))).await.unwrap();
    assert_eq!(restored.ask(1, 0).await, Ok(5));

    let lost = files(&path("store/state")).remove(0);
    std::fs::rename(&lost, path("aside")).unwrap();
    assert_says(run("backup store half").unwrap_err(), &["is missing"]);
    assert_says(run("restore half newer").unwrap_err(), &["half/job/backup", "cut short"]);
    std::fs::rename(path("aside"), lost).unwrap();
    run("backup store half").unwrap();
    run("restore half newer").unwrap();
}

#[tokio::test]
async fn a_sink_that_has_later_output_than_the_backup_is_refused_until_repeats_are_accepted() {
    let folder = tempfile::tempdir().unwrap();
    let (run, path) = (|it: &str| run(folder.path(), it), |it: &str| folder.path().join(it));
    let write = async |count: u32, config: Config| {
        let job = Job::new("test");
        job.source("numbers", IterSource::new(0..count))
            .sink("files", FileSink::json_lines(path("out")));
        within(async { job.start(config).await?.wait().await }).await?;
        let text = String::from_iter(
            files(&path("out")).iter().map(|it| std::fs::read_to_string(it).unwrap()),
        );
        Ok::<_, standfast::Error>(sorted(
            text.lines().map(|it| it.parse::<u32>().unwrap()).collect(),
        ))
    };
    write(10, stored(&path("first"))).await.unwrap();
    run("backup first backup").unwrap();
    run("restore backup second").unwrap();
    assert_eq!(write(20, stored(&path("second"))).await, Ok((0..20).collect()));

    run("backup second again").unwrap();
    write(30, stored(&path("second"))).await.unwrap();
    run("restore again third").unwrap();
    assert_says(write(40, stored(&path("third"))).await.unwrap_err(), &["accept_rollback"]);
    let written = write(40, stored(&path("third")).accept_rollback(true)).await;
    assert_eq!(written, Ok(sorted((0..30).chain(20..40).collect())));

    // Each second of a backup's age makes up for one start since it was last restored.
    tokio::time::sleep(ms(4000)).await;
    run("restore again fourth").unwrap();
    let written = write(21, stored(&path("fourth")).accept_rollback(true)).await;
    assert_eq!(written, Ok(sorted((0..30).chain(20..40).chain([20]).collect())));
}

#[tokio::test]
async fn the_sample_of_a_backup_is_restored() {
    let (folder, sample) = (
        tempfile::tempdir().unwrap(),
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/backup-1"),
    );
    copy_folder(Path::new(sample), &folder.path().join("backup"));
    run(folder.path(), "restore backup store").unwrap();
    let (accounts, _running) = bank(stored(&folder.path().join("store"))).await.unwrap();
    assert_eq!(accounts.ask(1, 40).once("first").await, Ok(40));
    assert_eq!(accounts.ask(1, 2).await, Ok(42));
}
