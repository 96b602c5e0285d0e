//! Output that is read by offset.

use futures::FutureExt;
use futures::future::try_join_all;
use standfast::{Commit, Config, ErrorKind, Job, Mode, Reader, State};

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

#[tokio::test]
async fn a_read_that_is_cancelled_again_and_again_still_comes_and_takes_no_room_from_requests() {
    let job = Job::new("test");
    let (service, answers) = job.service("echo", |number: u64, _: State<()>| number);
    let mut reader = answers.reader("answers");
    let _running = job.start(Config::new().outbox_bytes(4096)).await.unwrap();
    assert!((0..100).all(|_| reader.next().now_or_never().is_none()));
    assert_eq!(service.try_ask(0u8, 7).await, Ok(7));
    until(|| reader.next().now_or_never().is_some_and(|found| found == Ok(Some((0, (0, 7))))))
        .await;

    // These fill the reader, and then the room for requests. Its acknowledgements get past them.
    let asks = try_join_all((1..2000).map(|number| service.ask(0, number).timeout(ms(600_000))));
    let read = async {
        for offset in 1..2000 {
            reader.next().await?;
            reader.acknowledge(offset + 1).await?;
        }
        Ok(())
    };
    within(async { tokio::try_join!(asks, read) }).await.unwrap();
}
