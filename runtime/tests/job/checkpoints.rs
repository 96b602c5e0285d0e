//! Checkpoints in a store: what they cost, what they survive, and when they are refused.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use standfast::{CatchUp, Commit, Config, ErrorKind, Event, Guarantee, Job, Mode, State};

use crate::support::*;

fn files(folder: &Path) -> Vec<PathBuf> {
    sorted(std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect())
}

#[tokio::test]
async fn a_job_that_is_dropped_again_and_again_resumes_exactly_under_any_mode() {
    let (tap, vault, store) = (Tap::default(), Vault::new(), tempfile::tempdir().unwrap());
    let start = async |mode: Mode, parallelism| {
        let config = config(mode).store(store.path()).parallelism(parallelism);
        chain_job(&tap, &vault).start(config).await.unwrap()
    };
    for (round, &mode) in (1..).zip(Mode::ALL.iter().chain(Mode::ALL)) {
        tap.open_to(round * 1000 + 500);
        let running = start(mode, [1, 2, 5][round as usize % 3]).await;
        vault.holds(round as usize * 1000 - 500).await;
        drop(running);
    }
    tap.end();
    for _ in 0..2 {
        assert_eq!(within(start(Mode::Passive, 2).await.wait()).await.unwrap().records_in, 10_500);
        assert_eq!(sorted(vault.visible()), expected_chain(0..10_500));
    }
    assert_eq!(files(&store.path().join("checkpoints")).len(), 2);
    assert_eq!(files(&store.path().join("job")).len(), 1);
    assert!(files(&store.path().join("journal")).is_empty());
}

#[tokio::test]
async fn a_checkpoint_after_one_key_in_a_hundred_changed_writes_under_a_twentieth() {
    const KEYS: u64 = 200_000;
    let (tap, vault, disk) = (Tap::default(), Vault::new(), Disk::default());
    let job = || {
        let job = Job::new("test");
        job.source("numbers", tap.clone())
            .flat_map(|n| (0..1000).map(move |i| n * 1000 + i))
            .key_by(|&n| if n < KEYS { n } else { n % KEYS * 100 })
            .stateful_map("sums", |n, mut sum: State<u64>| {
                *sum += n;
                (n % 1000 == 999).then_some(n)
            })
            .filter_map(|n| n)
            .sink("vault", vault.sink());
        job
    };
    let config = Config::new().checkpoint_interval(ms(600_000)).hang_timeout(ms(600_000));
    let running = disk.start(job(), config.clone()).await.unwrap();
    tap.open_to(200);
    vault.holds(200).await;
    let whole = running.checkpoint().await.unwrap().state_bytes;
    tap.open_to(202);
    vault.holds(202).await;
    // The standby has to know what changed too.
    running.faults().kill_primary("sums").await.unwrap();
    let changed = running.checkpoint().await.unwrap().state_bytes;
    assert!(whole > 1_000_000 && changed > 10_000 && changed < whole / 20, "{changed} of {whole}");
    running.stop().await.unwrap();

    let running = disk.start(job(), config.mode(Mode::None)).await.unwrap();
    assert_eq!(running.query("sums", 700u64).await.unwrap(), Some(700 + KEYS + 7));
    assert_eq!(running.query("sums", 701u64).await.unwrap(), Some(701u64));
}

#[tokio::test]
async fn increments_are_compacted() {
    let (tap, vault, store) = (Tap::default(), Vault::new(), tempfile::tempdir().unwrap());
    let config = config(Mode::Passive).store(store.path()).checkpoint_interval(ms(600_000));
    let running = chain_job(&tap, &vault).start(config).await.unwrap();
    for round in 1..=30 {
        tap.open_to(round * 20);
        until(|| running.report().records_in == round * 20).await;
        running.checkpoint().await.unwrap();
    }
    running.stop().await.unwrap();
    assert!(files(&store.path().join("state")).len() < 25);
}

#[tokio::test]
async fn a_standby_can_catch_up_from_the_last_checkpoint() {
    for mode in [Mode::Passive, Mode::Active] {
        let (tap, vault) = (Tap::default(), Vault::new());
        let config =
            Config::new().mode(mode).catch_up(CatchUp::Checkpoint).checkpoint_interval(ms(600_000));
        let running = chain_job(tap.open_to(500), &vault).start(config).await.unwrap();
        vault.holds(500).await;
        running.checkpoint().await.unwrap();
        tap.open_to(505);
        vault.holds(505).await;
        kill_each_task(&running).await;
        kill_each_task(&running).await;
        tap.open_to(1000).end();
        within(running.wait()).await.unwrap();
        assert_eq!(vault.visible(), expected_chain(0..1000), "{mode}");
    }
}

#[tokio::test]
async fn a_savepoint_outlives_failures_and_clean_up_and_is_restored_once() {
    let (tap, vault, store) = (Tap::default(), Vault::new(), tempfile::tempdir().unwrap());
    let config = config(Mode::Passive).store(store.path()).retain_checkpoints(1);
    let running = chain_job(tap.open_to(300), &vault).start(config.clone()).await.unwrap();
    vault.holds(300).await;
    let (saved, ()) = tokio::join!(running.savepoint("before"), kill_each_task(&running));
    saved.unwrap();
    assert_says(running.savepoint("before").await.unwrap_err(), &["already"]);
    assert_says(running.savepoint("../up").await.unwrap_err(), &["cannot name a savepoint"]);
    tap.open_to(600);
    vault.holds(600).await;
    running.stop().await.unwrap();

    let wrong = failure(chain_job(&tap, &vault), config.clone().restore_savepoint("befor")).await;
    assert_says(wrong, &["no savepoint", "did you mean `before`"]);
    let second = Vault::new();
    for limit in [700, 800] {
        let job = chain_job(tap.open_to(limit), &second);
        let running = job.start(config.clone().restore_savepoint("before")).await.unwrap();
        second.holds(limit as usize - 300).await;
        running.stop().await.unwrap();
        assert_eq!(second.visible(), expected_chain(0..limit)[300..]);
    }
}

#[tokio::test]
async fn a_damaged_savepoint_keeps_checkpoints_but_no_journals_and_a_stray_file_keeps_nothing() {
    let (tap, vault, store) = (Tap::default(), Vault::new(), tempfile::tempdir().unwrap());
    let at = |name: &str| store.path().join(name);
    let config = config(Mode::Changelog).store(store.path()).retain_checkpoints(1);
    let config = config.checkpoint_interval(ms(600_000)).commit(Commit::Replicated);
    let running = chain_job(tap.open_to(100), &vault).start(config.clone()).await.unwrap();
    vault.holds(100).await;
    running.savepoint("good").await.unwrap();
    running.savepoint("bad").await.unwrap();
    running.stop().await.unwrap();
    let before = files(&at("checkpoints"));
    let whole = std::fs::read(at("savepoints/bad")).unwrap();
    std::fs::write(at("savepoints/bad"), &whole[..whole.len() - 1]).unwrap();
    std::fs::write(at("savepoints/notes.txt"), "`good` is from before the upgrade").unwrap();
    std::fs::create_dir(at("savepoints/attic")).unwrap();

    let refused = failure(chain_job(&tap, &vault), config.clone().restore_savepoint("bad")).await;
    assert_says(refused, &["savepoints/bad", "not as long"]);
    let (second, complaints) = (Vault::new(), Arc::new(Mutex::new(String::new())));
    let (job, log) = (chain_job(&tap, &second), complaints.clone());
    job.on_event(move |event| {
        if let Event::Retrying { error, .. } = event {
            log.lock().push_str(error);
        }
    });
    let running = job.start(config.clone().restore_savepoint("good")).await;
    tap.open_to(200).end();
    within(running.unwrap().wait()).await.unwrap();
    assert_eq!(second.visible(), expected_chain(0..200)[100..]);
    assert_says(complaints.lock(), &["every checkpoint is kept", "savepoints/bad"]);
    assert!(files(&at("checkpoints")).starts_with(&before));
    let of_the_first_run =
        |file: &PathBuf| file.file_name().unwrap().to_str().unwrap().starts_with("1-");
    assert!(
        !["journal", "seals"].iter().flat_map(|it| files(&at(it))).any(|it| of_the_first_run(&it))
    );

    std::fs::remove_file(at("savepoints/bad")).unwrap();
    within(chain_job(&tap, &second).start(config).await.unwrap().wait()).await.unwrap();
    assert_eq!(files(&at("checkpoints")).len(), 2, "those of `good` and of the last stop");
}

#[tokio::test]
async fn hooks_hear_of_start_abort_and_completion_even_if_one_panics() {
    let (vault, heard) = (Vault::new(), Arc::new(Mutex::new(Vec::new())));
    let (job, log) = (chain_job(Tap::default().open_to(10), &vault), heard.clone());
    job.on_event(|_| std::panic::resume_unwind(Box::new("a bad hook")));
    job.on_event(move |event| match event {
        Event::CheckpointStarted { id, .. } => log.lock().push(format!("start {id}")),
        Event::CheckpointAborted { id, .. } => log.lock().push(format!("abort {id}")),
        Event::CheckpointCompleted(it) => log.lock().push(format!("done {}", it.id)),
        _ => {}
    });
    // An aligned checkpoint waits for the stalled sink, so the kill is sure to meet it.
    vault.stalled.set(true);
    let config = config(Mode::Passive)
        .checkpoint_interval(ms(600_000))
        .alignment(standfast::Alignment::Aligned);
    let running = job.start(config).await.unwrap();
    until(|| running.report().records_in == 10).await;
    let kill = async {
        until(|| !heard.lock().is_empty()).await;
        running.faults().kill_primary("chain").await.unwrap();
        vault.stalled.set(false);
    };
    assert_eq!(tokio::join!(running.checkpoint(), kill).0.unwrap().id, 2);
    running.stop().await.unwrap();
    assert_eq!(*heard.lock(), ["start 1", "abort 1", "start 2", "done 2", "start 3", "done 3"]);
}

#[tokio::test]
async fn a_damaged_file_gives_an_error_that_names_it() {
    let (tap, vault, original) = (Tap::default(), Vault::new(), tempfile::tempdir().unwrap());
    let config =
        config(Mode::Passive).retain_checkpoints(1).channel_bytes(2048).alignment_timeout(ms(1));
    vault.stalled.set(true);
    let job = chain_job(tap.open_to(1000), &vault);
    let running = job.start(config.clone().store(original.path())).await.unwrap();
    plateau(|| tap.read.get()).await;
    running.stop().await.unwrap();
    tap.end();

    let damages: [fn(&mut Vec<u8>); 4] = [
        |bytes| bytes.truncate(bytes.len() - 1),
        |bytes| *bytes.last_mut().unwrap() ^= 1,
        |bytes| bytes[9] ^= 0x40,
        Vec::clear,
    ];
    let stored =
        ["job", "checkpoints", "state"].map(|folder| files(&original.path().join(folder))).concat();
    assert!(stored.iter().any(|file| file.to_string_lossy().ends_with("in-flight")));
    for (file, damage) in stored.iter().flat_map(|file| damages.map(|damage| (file, damage))) {
        let (copy, vault) = (tempfile::tempdir().unwrap(), Vault::new());
        copy_folder(original.path(), copy.path());
        let name = file.strip_prefix(original.path()).unwrap();
        let mut bytes = std::fs::read(file).unwrap();
        damage(&mut bytes);
        std::fs::write(copy.path().join(name), bytes).unwrap();
        let error = failure(chain_job(&tap, &vault), config.clone().store(copy.path())).await;
        assert_eq!(error.kind(), ErrorKind::Corrupt, "{error}");
        assert_says(error, &[name.to_str().unwrap()]);
    }

    std::fs::remove_file(&stored[0]).unwrap();
    let error = failure(chain_job(&tap, &vault), config.store(original.path())).await;
    assert_says(error, &["job record", "missing"]);
}

#[tokio::test]
async fn while_the_disk_is_full_nothing_is_called_durable_and_work_resumes_after() {
    for &mode in Mode::ALL {
        let (vault, disk, job) = (Vault::new(), Disk::default(), Job::new("test"));
        let (input, numbers) = job.input("numbers");
        chain(numbers).sink("vault", vault.sink());
        let running = disk.start(job, config(mode)).await.unwrap();
        let push = async |numbers: std::ops::Range<u64>| {
            for number in numbers {
                input.send(number).await.unwrap();
            }
        };
        push(0..100).await;
        assert_eq!(input.durable().await.unwrap(), 100);
        vault.holds(100).await;

        disk.full.set(true);
        until(|| disk.refused.get() > 0).await;
        push(100..200).await;
        let refused = disk.refused.get();
        tokio::select! {
            _ = input.durable() => panic!("{mode}: durable on a full disk"),
            () = until(|| disk.refused.get() > refused + 4) => {}
        }
        assert_eq!(
            (vault.count(), standfast::internal::verify(&disk).await.unwrap().checkpoints > 0),
            (100, true)
        );

        disk.full.set(false);
        assert_eq!(within(input.durable()).await.unwrap(), 200);
        input.close();
        within(running.wait()).await.unwrap();
        assert_eq!(vault.visible(), expected_chain(0..200), "{mode}");
    }
}

#[tokio::test]
async fn pushed_input_says_where_to_resume_after_a_crash() {
    for &mode in Mode::ALL {
        let (vault, disk) = (Vault::new(), Disk::default());
        for round in 1..=3 {
            let job = Job::new("test");
            let (input, numbers) = job.input("numbers");
            chain(numbers).sink("vault", vault.sink());
            let running = disk.start(job, config(mode).checkpoint_interval(ms(10))).await.unwrap();
            let resume_at = input.resume_at().await.unwrap();
            assert!(resume_at >= (round - 1) * 100, "{mode}: a durable record was lost");
            for number in resume_at..round * 100 + 50 {
                input.send(number).await.unwrap();
                if number + 1 == round * 100 {
                    assert_eq!(input.durable().await.unwrap(), round * 100);
                    running.faults().kill_primary("numbers").await.unwrap();
                }
            }
            if round == 3 {
                input.close();
                within(running.wait()).await.unwrap();
            }
        }
        assert_eq!(vault.visible(), expected_chain(0..350), "{mode}");
    }
}

#[tokio::test]
async fn a_store_has_one_owner_and_belongs_to_one_job() {
    let (tap, vault, store) = (Tap::default(), Vault::new(), tempfile::tempdir().unwrap());
    let config = Config::new().store(store.path());
    let first = chain_job(&tap, &vault).start(config.clone()).await.unwrap();
    assert_says(failure(chain_job(&tap, &vault), config.clone()).await, &["in use"]);
    drop(first);
    let other = Job::new("other");
    other.source("numbers", tap).discard();
    assert_says(failure(other, config).await, &["belongs to the job `test`"]);
}

#[tokio::test]
async fn early_commit_survives_the_process_only_with_journals() {
    for mode in [Mode::Changelog, Mode::Passive] {
        let (tap, vault, disk) = (Tap::default(), Vault::new(), Disk::default());
        let config = config(mode).commit(Commit::Replicated).checkpoint_interval(ms(3_600_000));
        let running =
            disk.start(chain_job(tap.open_to(100), &vault), config.clone()).await.unwrap();
        vault.holds(100).await;
        assert_eq!(running.report().checkpoints, 0);
        drop(running);
        tap.open_to(200).end();
        let again = disk.start(chain_job(&tap, &vault), config.clone().parallelism(2)).await;
        if mode == Mode::Passive {
            assert_says(again.unwrap_err(), &["cut short", "accept_rollback"]);
            let accepted = disk.start(chain_job(&tap, &vault), config.accept_rollback(true)).await;
            within(accepted.unwrap().wait()).await.unwrap();
            assert_eq!(vault.count(), 300);
        } else {
            within(again.unwrap().wait()).await.unwrap();
            assert_eq!(sorted(vault.visible()), expected_chain(0..200));
        }
    }
}

#[tokio::test]
async fn a_job_names_the_weakest_part_of_its_guarantee() {
    let guarantee = async |config: Config, careless: bool| {
        let (job, store) =
            (chain_job(&Tap::default(), &Vault::new()), tempfile::tempdir().unwrap());
        if careless {
            job.source("more", Tap::default()).for_each("careless", drop);
        }
        let running = job.start(config.store(store.path())).await.unwrap();
        let guarantee = running.guarantee().await.unwrap();
        (guarantee.level, guarantee.limited_by)
    };
    let early = Config::new().commit(Commit::Replicated);
    assert_eq!(guarantee(Config::new(), false).await, (Guarantee::ExactlyOnce, None));
    assert_eq!(
        guarantee(early.clone().mode(Mode::Changelog), false).await.0,
        Guarantee::ExactlyOnce
    );
    assert_eq!(guarantee(early.clone(), false).await, (Guarantee::ExactlyOnce, None));
    assert_eq!(
        guarantee(early.journal(false), false).await,
        (Guarantee::ExactlyOnceUntilRollback, Some("output.commit".into()))
    );
    assert_eq!(
        guarantee(Config::new(), true).await,
        (Guarantee::AtLeastOnce, Some("careless".into()))
    );
}

#[tokio::test]
async fn a_pushed_input_whose_end_is_in_a_journal_takes_records_again_after_a_crash() {
    let (vault, disk) = (Vault::new(), Disk::default());
    for round in 0..2 {
        let job = Job::new("test");
        let (input, numbers) = job.input("numbers");
        chain(numbers).sink("vault", vault.sink());
        job.source("endless", Tap::default()).discard();
        let _running = disk.start(job, config(Mode::Changelog)).await.unwrap();
        assert_eq!(within(input.resume_at()).await.unwrap(), round);
        input.send(round).await.unwrap();
        input.close();
        vault.holds(round as usize + 1).await;
    }
    assert_eq!(vault.visible(), expected_chain(0..2));
}

#[tokio::test]
async fn a_stop_publishes_a_record_that_reaches_the_sink_together_with_the_barrier() {
    let (tap, vault, store) = (Tap::default(), Vault::new(), tempfile::tempdir().unwrap());
    let (job, held, seen) = (Job::new("test"), Flag::default(), Counter::default());
    held.set(true);
    let (holds, counts) = (held.clone(), seen.clone());
    // The barrier comes while it is busy, so it cuts right after its only output.
    let keep_the_last = move |number: u64, _: State<()>| {
        counts.add(1);
        if number == 20 {
            holds.block_while_set();
        }
        std::thread::sleep(ms(2));
        (number == 49).then_some(number)
    };
    let last =
        job.source("numbers", tap.clone()).key_by(|_| ()).stateful_map("slow", keep_the_last);
    last.filter_map(|it| it).sink("vault", vault.sink());
    let config = Config::new().store(store.path()).mode(Mode::None).alignment_timeout(ms(600_000));
    let running = job.start(config.checkpoint_interval(ms(600_000)).hang_timeout(ms(600_000)));
    let running = running.await.unwrap();
    let mut events = running.events();
    tap.open_to(50);
    until(|| seen.get() > 20).await;
    running.request_stop();
    next_event(&mut events, |it| matches!(it, Event::CheckpointStarted { .. }).then_some(())).await;
    held.set(false);
    within(running.wait()).await.unwrap();
    assert_eq!(vault.visible(), [49]);
}
