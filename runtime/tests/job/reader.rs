//! Output that is read by offset.

use standfast::{Commit, Config, ErrorKind, Job, Mode, Reader};

use crate::support::*;

fn job(tap: &Tap) -> (Job, Reader<Link>) {
    let job = Job::new("test");
    let reader = chain(job.source("numbers", tap.clone())).reader("links");
    (job, reader)
}

#[tokio::test]
async fn a_reader_that_saves_its_offset_sees_each_record_once_through_failures_and_restarts() {
    for &mode in Mode::ALL {
        let (store, tap, mut saved) = (tempfile::tempdir().unwrap(), Tap::default(), Vec::new());
        for life in 1..=3 {
            let (job, mut reader) = job(tap.open_to(life * 200));
            let running = job
                .start(config(mode).store(store.path()).parallelism(life as usize))
                .await
                .unwrap();
            reader.seek(saved.len() as u64);
            if life == 3 {
                tap.end();
            }
            while (saved.len() as u64) < life * 190 || life == 3 {
                let Some((offset, link)) = within(reader.next()).await.unwrap() else { break };
                assert_eq!(offset, saved.len() as u64);
                saved.push(link);
                if offset % 200 == 100 {
                    reader.acknowledge(offset).await.unwrap();
                    kill_each_task(&running).await;
                }
            }
            assert!(running.report().failovers + running.report().rollbacks >= 3);
            if life == 3 {
                reader.acknowledge(600).await.unwrap();
                assert_eq!(within(running.wait()).await.unwrap().records_out, 600);
                assert_eq!(reader.next().await, Ok(None));
            }
        }
        assert_eq!(sorted(saved), expected_chain(0..600), "{mode}");
    }
}

#[tokio::test]
async fn records_show_only_once_they_are_committed() {
    let tap = Tap::default();
    let (job, mut reader) = job(tap.open_to(5));
    let running = job.start(config(Mode::Passive).checkpoint_interval(ms(600_000))).await.unwrap();
    until(|| running.snapshot().tasks[2].state_rows > 0).await;
    assert!(tokio::time::timeout(ms(50), reader.next()).await.is_err());
    running.checkpoint().await.unwrap();
    assert_eq!(within(reader.next()).await, Ok(Some((0, expected_chain([0])[0]))));
}

#[tokio::test]
async fn a_job_waits_for_its_reader_and_says_when_that_waits_for_itself() {
    let tap = Tap::default();
    let (job, mut reader) = job(tap.open_to(1_000_000));
    let config = Config::new().commit(Commit::Replicated).channel_bytes(1024).outbox_bytes(8192);
    let running = job.start(config).await.unwrap();
    assert!(plateau(|| tap.read.get()).await < 5000);
    within(running.checkpoint()).await.unwrap();
    let mut end = 0;
    let stuck = loop {
        match within(reader.next()).await {
            Ok(found) => end = found.unwrap().0 + 1,
            Err(error) => break error,
        }
    };
    assert_eq!(stuck.kind(), ErrorKind::Busy);
    reader.acknowledge(end).await.unwrap();
    assert_eq!(within(reader.next()).await.unwrap().unwrap().0, end);
    for (offset, cause) in [(0, "offset 0 is gone"), (1 << 40, "past the end")] {
        reader.seek(offset);
        assert_says(reader.next().await.unwrap_err(), &["`links`", cause]);
    }
    assert_says(reader.acknowledge(1 << 40).await.unwrap_err(), &["past the end"]);
}
