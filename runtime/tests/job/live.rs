//! A job whose settings change while it runs.

use std::sync::Arc;

use parking_lot::Mutex;
use standfast::{Config, Event, Job, Mode};

use crate::support::*;

fn watched(job: Job) -> (Job, Arc<Mutex<Vec<Event>>>) {
    let events = Arc::<Mutex<Vec<_>>>::default();
    let kept = events.clone();
    job.on_event(move |event| kept.lock().push(event.clone()));
    (job, events)
}

#[tokio::test]
async fn a_task_goes_between_any_two_modes_with_no_pause_and_then_fails_over_in_the_new() {
    let (tap, vault, disk) = (Tap::default(), Vault::new(), Disk::default());
    let (mut sent, mut rollbacks) = (0, 0);
    let running = disk.start(chain_job(&tap, &vault), config(Mode::Passive)).await.unwrap();
    let mut events = running.events();
    // A round trip from each to each later one takes all twenty ways.
    let pairs = (0..5).flat_map(|from| (from + 1..5).flat_map(move |to| [from, to, from]));
    for mode in pairs.map(|index| Mode::ALL[index]) {
        sent += 100;
        tap.open_to(sent);
        assert!(within(running.reconfigure(config(mode))).await.unwrap().is_zero());
        let pauses = |event| {
            if let Event::Reconfiguring { pauses, .. } = event { Some(pauses) } else { None }
        };
        assert!(!next_event(&mut events, pauses).await);
        until(|| running.snapshot().tasks[1].mode == mode).await;
        let task = running.snapshot().tasks.remove(1);
        let has_followers = !matches!(mode, Mode::Changelog | Mode::None);
        assert_eq!(task.standbys.len() + task.joining.len(), usize::from(has_followers));

        within(running.protected()).await.unwrap();
        running.faults().kill_primary("chain").await.unwrap();
        rollbacks += u64::from(mode == Mode::None);
        within(running.protected()).await.unwrap();
        assert_eq!(running.report().rollbacks, rollbacks, "{mode}");
    }
    tap.end();
    assert_eq!(within(running.wait()).await.unwrap().failovers + rollbacks, 30);
    assert_eq!(vault.visible(), expected_chain(0..sent));
}

#[tokio::test]
async fn a_journal_that_is_added_live_carries_the_job_through_the_death_of_its_process() {
    let (folder, tap, vault) = (tempfile::tempdir().unwrap(), Tap::default(), Vault::new());
    let prompt = Config::new().store(folder.path()).commit(standfast::Commit::Replicated);
    let running = chain_job(tap.open_to(500), &vault).start(prompt.clone()).await.unwrap();
    let journaled = prompt.journal(true).standbys(2).checkpoint_interval(ms(3_600_000));
    assert!(within(running.reconfigure(journaled.clone())).await.unwrap().is_zero());
    within(running.protected()).await.unwrap();
    until(|| running.snapshot().tasks.iter().all(|task| task.standbys.len() == 2)).await;
    tap.open_to(1000);
    vault.holds(1000).await;
    drop(running);

    tap.open_to(1500).end();
    within(chain_job(&tap, &vault).start(journaled).await.unwrap().wait()).await.unwrap();
    assert_eq!(vault.visible(), expected_chain(0..1500));
}

#[tokio::test]
async fn a_rescale_says_that_it_will_pause_and_works_on_until_its_new_tasks_have_loaded() {
    let (tap, vault, disk) = (Tap::default(), Vault::new(), Disk::default());
    let prompt = config(Mode::Passive).commit(standfast::Commit::Replicated);
    let running = disk.start(chain_job(tap.open_to(100), &vault), prompt.clone()).await.unwrap();
    let (handle, mut events) = (running.handle(), running.events());
    vault.holds(100).await;
    disk.reads_stalled.set(true);
    let change = tokio::spawn(async move { handle.reconfigure(prompt.parallelism(4)).await });
    let pauses =
        |event| if let Event::Reconfiguring { pauses, .. } = event { Some(pauses) } else { None };
    assert!(next_event(&mut events, pauses).await);
    tap.open_to(2000);
    vault.holds(2000).await;
    assert!(running.snapshot().health.notes.iter().any(|note| note.starts_with("changing")));

    running.faults().kill_primary("chain").await.unwrap();

    disk.reads_stalled.set(false);
    within(change).await.unwrap().unwrap();
    assert_eq!(running.tasks().await.unwrap().len(), 9);
    tap.open_to(3000).end();
    within(running.wait()).await.unwrap();
    assert_eq!(sorted(vault.visible()), expected_chain(0..3000));
}

#[tokio::test]
async fn a_start_with_the_settings_from_before_a_change_says_that_it_undoes_it() {
    let (folder, tap, vault) = (tempfile::tempdir().unwrap(), Tap::default(), Vault::new());
    let old = config(Mode::Passive).store(folder.path());
    for (restart, warnings) in [(old.clone().parallelism(2), 0), (old.clone(), 1)] {
        let running = chain_job(&tap, &vault).start(old.clone()).await.unwrap();
        within(running.reconfigure(old.clone().parallelism(2))).await.unwrap();
        drop(running);
        let (job, events) = watched(chain_job(&tap, &vault));
        within(job.start(restart).await.unwrap().stop()).await.unwrap();
        assert_eq!(
            events.lock().iter().filter(|it| matches!(it, Event::NotReconfigured { .. })).count(),
            warnings
        );
    }
}

#[tokio::test]
async fn an_older_version_refuses_state_that_a_newer_has_written_but_takes_its_own_savepoint() {
    let (folder, tap, vault) = (tempfile::tempdir().unwrap(), Tap::default(), Vault::new());
    let (config, job) = (config(Mode::Passive).store(folder.path()), |version| {
        chain_job(&tap, &vault).version(version)
    });
    let running = job(1).start(config.clone()).await.unwrap();
    running.savepoint("first").await.unwrap();
    running.stop().await.unwrap();
    job(2).start(config.clone()).await.unwrap().stop().await.unwrap();
    assert_says(failure(job(1), config.clone()).await, &["version 2", "older version 1"]);
    let running = job(1).start(config.restore_savepoint("first")).await.unwrap();
    assert_eq!(running.snapshot().version, 1);
}
