//! What a job with a store, and otherwise the default settings, neither loses nor gives away.

use std::path::Path;

use standfast::{
    Batch, BatchId, Commit, Config, ErrorKind, Failure, Guarantee, IterSource, Job, JsonLinesSink,
    Output, Part, Records, Recovery, Running, Sink, Source, Timestamp, Watermarks, Window,
};

use crate::support::*;

#[tokio::test]
async fn answers_since_the_last_checkpoint_outlive_the_process() {
    for accepts_rollback in [false, true] {
        let store = tempfile::tempdir().unwrap();
        let config = || stored(store.path()).accept_rollback(accepts_rollback);
        let (accounts, running) = bank(config()).await.unwrap();
        accounts.ask(1, 40).await.unwrap();
        running.checkpoint().await.unwrap();
        accounts.ask(1, 2).once("second").await.unwrap();
        assert_eq!(running.guarantee().await.unwrap().level, Guarantee::ExactlyOnce);
        drop(running);

        let (accounts, _running) = bank(config()).await.unwrap();
        assert_eq!(accounts.ask(1, 2).once("second").await.unwrap(), 42);
        assert_eq!(accounts.ask(1, 0).await.unwrap(), 42);
    }
}

#[tokio::test]
async fn output_that_is_committed_early_outlives_the_process() {
    let (store, tap, vault) = (tempfile::tempdir().unwrap(), Tap::default(), Vault::new());
    let config = || stored(store.path()).commit(Commit::Replicated);
    let running = chain_job(tap.open_to(50), &vault).start(config()).await.unwrap();
    vault.holds(50).await;
    drop(running);
    tap.open_to(100).end();
    let running = chain_job(&tap, &vault).start(config()).await.unwrap();
    assert_eq!(running.guarantee().await.unwrap().level, Guarantee::ExactlyOnce);
    within(running.wait()).await.unwrap();
    assert_eq!(vault.visible(), expected_chain(0..100));
}

#[tokio::test]
async fn a_journal_that_was_emptied_is_refused() {
    for has_checkpoint in [false, true] {
        let store = tempfile::tempdir().unwrap();
        let config = || stored(store.path()).journal(true);
        let (accounts, running) = bank(config()).await.unwrap();
        accounts.ask(1, 100).await.unwrap();
        if has_checkpoint {
            running.checkpoint().await.unwrap();
        }
        for _ in 0..10 {
            accounts.ask(1, 1).await.unwrap();
        }
        drop(running);
        std::fs::remove_dir_all(store.path().join("log")).unwrap();

        for _ in 0..2 {
            let error = bank(config()).await.map(drop).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Corrupt);
            assert_says(error, &["/log", "is missing", "`output.accept_rollback`"]);
        }
        let (accounts, _running) = bank(config().accept_rollback(true)).await.unwrap();
        assert_eq!(accounts.ask(1, 0).await.unwrap(), if has_checkpoint { 100 } else { 0 });
    }
}

/// A run of a job that gives out the numbers below 100, once they are all committed.
async fn hundred(store: &Path) -> (Output<u64>, Running) {
    let job = Job::new("numbers");
    let (input, numbers) = job.input::<u64>("in");
    let output = numbers.output("out");
    let running = job.start(stored(store)).await.unwrap();
    for number in input.resume_at().await.unwrap()..100 {
        input.send(number).await.unwrap();
        if number % 30 == 29 {
            until(|| running.report().records_in > number).await;
            running.checkpoint().await.unwrap();
        }
    }
    while running.report().records_out < 100 {
        running.checkpoint().await.unwrap();
    }
    // These would let go of what has been committed.
    for _ in 0..3 {
        running.checkpoint().await.unwrap();
    }
    std::mem::forget(input);
    (output, running)
}

async fn take(output: &mut Output<u64>, count: usize) -> Vec<u64> {
    let mut taken = Vec::new();
    while taken.len() < count {
        taken.push(within(output.next()).await.unwrap().unwrap());
    }
    taken
}

#[tokio::test]
async fn output_that_was_not_read_comes_after_the_death_of_the_process() {
    let [store, at_death] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (mut output, running) = hundred(store.path()).await;
    assert_eq!(take(&mut output, 1).await, [0]);
    running.faults().kill_primary("out").await.unwrap();
    running.checkpoint().await.unwrap();
    drop((running, output));
    copy_folder(store.path(), at_death.path());
    // A process that dies leaves no bookmark.
    for file in glob::glob(&format!("{}/job/read-*", at_death.path().display())).unwrap() {
        std::fs::remove_file(file.unwrap()).unwrap();
    }

    let (output, running) = hundred(at_death.path()).await;
    running.stop().await.unwrap();
    assert_eq!(output.into_vec().await.unwrap(), Vec::from_iter(0..100));
}

#[tokio::test]
async fn each_record_of_an_output_is_read_once_across_stops() {
    let (store, mut read) = (tempfile::tempdir().unwrap(), Vec::new());
    for (before_the_stop, after_it) in [(1, 0), (0, 0), (40, 5), (0, 54)] {
        let (mut output, running) = hundred(store.path()).await;
        read.extend(take(&mut output, before_the_stop).await);
        running.stop().await.unwrap();
        read.extend(take(&mut output, after_it).await);
    }
    assert_eq!(read, Vec::from_iter(0..100));
    let (output, running) = hundred(store.path()).await;
    running.stop().await.unwrap();
    assert_eq!(output.into_vec().await.unwrap(), [0u64; 0]);
}

#[tokio::test]
async fn an_input_that_is_dropped_closes_no_window_and_the_health_says_so() {
    let (store, vault) = (tempfile::tempdir().unwrap(), Vault::<u32>::new());
    let start = async || {
        let job = Job::new("counts");
        let (input, clicks) = job.input::<i64>("clicks");
        clicks
            .event_time(Watermarks::ordered(), |&at| Timestamp::from_millis(at))
            .key_by(|_| ())
            .window(Window::tumbling(HOUR))
            .aggregate("hours", |count: &mut u32, _| *count += 1)
            .map(|hour| hour.value)
            .sink("out", vault.sink());
        (input, job.start(Config::new().store(store.path())).await.unwrap())
    };
    let (input, running) = start().await;
    let pushing = std::thread::spawn(move || {
        input.try_send(1).unwrap();
        panic!("the thread that pushes has a bug");
    });
    assert!(pushing.join().is_err());
    until(|| running.report().records_in == 1).await;
    running.checkpoint().await.unwrap();
    assert_says(
        running.snapshot().health.problems.join("\n"),
        &["`clicks` was dropped", "`close`"],
    );
    running.stop().await.unwrap();
    assert_eq!(vault.count(), 0);

    let (input, running) = start().await;
    input.send(2).await.unwrap();
    input.close();
    within(running.wait()).await.unwrap();
    assert_eq!(vault.visible(), [2]);
}

/// A source and a sink that say nothing of their guarantees.
struct Silent;

impl Source for Silent {
    type Record = u8;
    type Position = ();
    type Reader = ();

    async fn open(&self, (): (), _: Part) -> Result<(), Failure> {
        Ok(())
    }

    async fn read(&self, (): &mut (), _: &mut Batch<u8>) -> Result<(), Failure> {
        std::future::pending().await
    }
}

impl Sink<u64> for Silent {
    type Writer = ();
    type Token = ();

    async fn open(&self, _: &Recovery) -> Result<(), Failure> {
        Ok(())
    }

    async fn write(&self, (): &mut (), _: Records<u64>) -> Result<(), Failure> {
        Ok(())
    }

    async fn prepare(&self, (): &mut (), _: BatchId) -> Result<(), Failure> {
        Ok(())
    }

    async fn commit(&self, (): &mut (), _: BatchId, (): &()) -> Result<(), Failure> {
        Ok(())
    }
}

#[tokio::test]
async fn a_job_claims_no_more_than_its_sources_and_sinks_have_said() {
    let claim = async |build: &dyn Fn(&Job, &Path)| {
        let (folder, job) = (tempfile::tempdir().unwrap(), Job::new("test"));
        job.source("endless", Tap::default()).discard();
        build(&job, &folder.path().join("out"));
        let running = job.start(stored(&folder.path().join("store"))).await.unwrap();
        running.guarantee().await.map(|it| (it.level, it.limited_by)).unwrap()
    };
    let numbers = |job: &Job| job.source("in", IterSource::new([1u64]));
    assert_eq!(
        claim(&|job, out| numbers(job).sink("out", JsonLinesSink::new(out))).await,
        (Guarantee::ExactlyOnce, None)
    );
    assert_eq!(
        claim(&|job, _| numbers(job).sink("out", Silent)).await,
        (Guarantee::AtLeastOnce, Some("out".into()))
    );
    assert_eq!(
        claim(&|job, _| job.source("in", Silent).discard()).await,
        (Guarantee::BestEffort, Some("in".into()))
    );
}

#[cfg(unix)]
#[tokio::test]
async fn stores_and_state_on_disk_are_private_to_their_owner() {
    use std::os::unix::fs::PermissionsExt;

    let folder = tempfile::tempdir().unwrap();
    let [store, scratch] = ["store", "scratch"].map(|name| folder.path().join(name));
    // As an earlier release left it.
    std::fs::create_dir_all(store.join("state")).unwrap();
    std::fs::set_permissions(store.join("state"), PermissionsExt::from_mode(0o755)).unwrap();
    let config = stored(&store).journal(true).state_memory(1024).state_folder(&scratch);
    let (accounts, running) = bank(config).await.unwrap();
    for account in 0..100 {
        accounts.ask(account, 1).await.unwrap();
    }
    running.checkpoint().await.unwrap();
    for (pattern, least) in [("store/*", 8), ("store/*/*", 4), ("scratch", 1), ("scratch/*", 1)] {
        let paths = glob::glob(&format!("{}/{pattern}", folder.path().display())).unwrap();
        let modes =
            paths.flatten().filter_map(|it| Some((it.metadata().ok()?.permissions().mode(), it)));
        let modes: Vec<_> = modes.collect();
        assert!(
            modes.len() >= least && modes.iter().all(|(mode, _)| mode & 0o077 == 0),
            "{modes:?}"
        );
    }
}

#[tokio::test]
async fn a_group_that_may_write_to_a_stores_folder_shares_the_store() {
    use std::os::unix::fs::PermissionsExt;
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(folder.path(), PermissionsExt::from_mode(0o2775)).unwrap();
    bank(stored(folder.path())).await.unwrap().1.stop().await.unwrap();
    assert_eq!(folder.path().join("job").metadata().unwrap().permissions().mode() & 0o7777, 0o2770);
}
