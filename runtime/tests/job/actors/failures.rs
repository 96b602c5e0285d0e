//! Handlers, timers and watchers go on through failovers, restarts and rescales.

use standfast::{Config, ErrorKind, Mode, State};

use super::*;

#[tokio::test]
async fn a_waiting_handler_goes_on_through_a_failover_a_crash_and_a_rescale_in_every_mode() {
    for mode in [Mode::Passive, Mode::Active, Mode::Changelog, Mode::UpstreamBackup] {
        let (store, outside) = (tempfile::tempdir().unwrap(), Outside::default());
        let config = |parallelism| stored(store.path()).mode(mode).parallelism(parallelism);
        let errand =
            |nodes: &Actors<Node>| nodes.ask(0, Do::Errand(vec![1, 2, 3, 4], 10)).once("errand");
        outside.down.set(true);

        let (job, actors) = nodes(&outside);
        let running = within(job.start(config(2))).await.unwrap();
        let first = tokio::spawn(errand(&actors));
        until(|| !outside.keys.lock().is_empty()).await;
        within(actors.tell(0, Do::Note(7))).await.unwrap();
        kill_each_task(&running).await;
        assert!(running.report().failovers == 3 && notes(&actors, 0).await.is_empty(), "{mode}");
        drop(running);
        assert_eq!(first.await.unwrap().unwrap_err().kind(), ErrorKind::Stopped);

        let (job, actors) = nodes(&outside);
        let running = within(job.start(config(2))).await.unwrap();
        let retry = tokio::spawn(errand(&actors).timeout(HOUR));
        within(running.reconfigure(config(3))).await.unwrap();
        outside.down.set(false);
        assert_eq!(within(retry).await.unwrap().unwrap(), Ok(8), "{mode}");
        within(actors.idle()).await.unwrap();
        assert_eq!((notes(&actors, 0).await, notes(&actors, 4).await), (vec![7], vec![10, 11]));
        let keys = outside.keys.lock();
        assert!(keys.len() > 1 && keys.iter().all(|key| *key == keys[0]), "{keys:?}");
    }
}

#[tokio::test]
async fn a_watcher_never_goes_back_and_gets_the_last_state_through_failovers() {
    let (job, actors) = nodes(&Outside::default());
    let running = within(job.start(Config::new())).await.unwrap();
    let (mut watch, mut slow) = (actors.watch(1), actors.watch(1));
    assert_eq!((within(watch.next()).await, within(slow.next()).await), (Ok(None), Ok(None)));
    let watcher = tokio::spawn(async move {
        let mut seen = 0;
        while seen < 41 {
            let now = watch.next().await.unwrap().unwrap().notes.len();
            assert!(std::mem::replace(&mut seen, now) < now);
        }
    });
    for note in 0..40 {
        within(actors.ask(0, Do::Tell(1, note))).await.unwrap().unwrap();
        if note % 10 == 5 {
            kill_each_task(&running).await;
        }
    }
    within(actors.ask(1, Do::Later(40, 200))).await.unwrap().unwrap();
    kill_each_task(&running).await;
    within(watcher).await.unwrap();
    assert_eq!(within(slow.next()).await.unwrap().unwrap().notes, Vec::from_iter(0..=40));
    assert_eq!(running.scan::<u32, Node>("nodes", .., 9).await.unwrap().len(), 2);
}

#[tokio::test]
async fn under_active_the_standbys_of_actors_and_services_compute_even_beside_a_journal() {
    for (mode, in_force, copies) in
        [(Mode::Active, Mode::Active, 2), (Mode::UpstreamBackup, Mode::Passive, 1)]
    {
        let (store, outside, served) =
            (tempfile::tempdir().unwrap(), Outside::default(), Counter::default());
        for life in 0..2 {
            let ((job, actors), counted) = (nodes(&outside), served.clone());
            let (sums, _) = job.service("sums", move |more: u64, mut sum: State<u64>| {
                counted.add(1);
                *sum += more;
                *sum
            });
            let running = within(job.start(stored(store.path()).mode(mode))).await.unwrap();
            within(running.protected()).await.unwrap();
            assert!(running.snapshot().tasks.iter().all(|task| task.mode == in_force));
            // The second life gets its answers from the journal, which is read without running a handler.
            for n in 1..=10 {
                assert_eq!(within(sums.ask(0, 1).once(n.to_string())).await, Ok(n), "{life}");
                assert_eq!(
                    within(actors.ask(0, Do::Note(0)).once(n.to_string())).await,
                    Ok(Ok(n as usize))
                );
            }
            kill_each_task(&running).await;
            assert_eq!((served.get(), outside.begun.get()), (10 * copies, 10 * copies), "{mode}");
        }
    }
}

#[tokio::test]
async fn the_snapshot_says_what_an_instance_waits_for_and_a_cancel_reaches_its_handler() {
    let outside = Outside::default();
    let (job, actors) = nodes(&outside);
    let running = within(job.start(Config::new())).await.unwrap();
    outside.down.set(true);
    let errand = tokio::spawn(actors.ask(5, Do::Errand(Vec::new(), 0)).timeout(HOUR));
    until(|| !outside.keys.lock().is_empty()).await;
    within(actors.tell(5, Do::Note(1))).await.unwrap();
    assert_eq!(within(actors.ask(6, Do::Note(1))).await, Ok(Ok(1)), "only that instance waits");
    let shown = || running.snapshot().tasks[0].actors.clone().unwrap_or_default();
    until(|| !shown().longest_waiting.is_empty() && shown().mailbox_messages == 1).await;
    let waiting = &shown().longest_waiting[0];
    assert_eq!((&*waiting.key, &*waiting.message, waiting.mailbox_messages), ("5", "Do", 1));
    assert_says(&waiting.waits_for[0], &["the effect `outside`", "it is down"]);
    assert!(!running.snapshot().health.problems.iter().any(|it| it.contains("outside")));

    assert_eq!(
        (within(actors.cancel(5)).await, within(actors.cancel(6)).await),
        (Ok(true), Ok(false))
    );
    assert_eq!(within(errand).await.unwrap().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(within(actors.ask(5, Do::Note(2))).await, Ok(Ok(2)));
}
