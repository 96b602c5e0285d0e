//! Watermarks, idle sources and lateness. Windows and joins meet a naive reference in the chaos
//! crate's tests, under faults.

use standfast::{Input, Job, Mode, Stream, Timestamp, Watermarks, Window};

use crate::support::*;

/// Counts records in windows of 10 ms. Each result is a window's start and its count.
fn count(
    times: Stream<i64>,
    watermarks: Watermarks,
    windows: &Vault<(i64, u64)>,
    late: &Vault<i64>,
) {
    let (results, side) = times
        .event_time(watermarks, |time| Timestamp::from_millis(*time))
        .key_by(|_| 0u8)
        .window(Window::tumbling(ms(10)))
        .aggregate_or_late("count", |count: &mut u64, _| *count += 1)
        .split();
    results.map(|window| (window.start.as_millis(), window.value)).sink("windows", windows.sink());
    side.sink("late", late.sink());
}

async fn send(input: &Input<i64>, times: impl IntoIterator<Item = i64>) {
    for time in times {
        input.send(time).await.unwrap();
    }
}

#[tokio::test]
async fn a_record_for_a_closed_window_is_still_late_after_a_failover_or_a_rescale() {
    for &mode in Mode::ALL {
        let (windows, late, job) = (Vault::new(), Vault::new(), Job::new("test"));
        let (input, times) = job.input("times");
        count(times, Watermarks::ordered(), &windows, &late);
        let running = job.start(config(mode)).await.unwrap();
        send(&input, [1, 2, 15]).await;
        windows.holds(1).await;
        kill_each_task(&running).await;
        send(&input, [3]).await;
        running.reconfigure(config(mode).parallelism(3)).await.unwrap();
        send(&input, [4, 16]).await;
        input.close();
        assert_eq!(within(running.wait()).await.unwrap().late, 2, "{mode}");
        assert_eq!(
            (sorted(windows.visible()), sorted(late.visible())),
            (vec![(0, 2), (10, 2)], vec![3, 4])
        );
    }
}

#[tokio::test]
async fn a_silent_source_stops_holding_windows_back_until_it_speaks() {
    for &mode in Mode::ALL {
        let (windows, late, job) = (Vault::new(), Vault::new(), Job::new("test"));
        let ((busy, first), (quiet, second)) = (job.input("busy"), job.input("quiet"));
        count(first.merge(second), Watermarks::ordered().idle_after(ms(20)), &windows, &late);
        let running = job.start(config(mode)).await.unwrap();
        send(&busy, [1, 25]).await;
        windows.holds(1).await;
        kill_each_task(&running).await;
        send(&busy, [35]).await;
        windows.holds(2).await;
        send(&quiet, [5, 36]).await;
        busy.close();
        quiet.close();
        within(running.wait()).await.unwrap();
        assert_eq!(
            (windows.visible(), late.visible()),
            (vec![(0, 1), (20, 1), (30, 2)], vec![5]),
            "{mode}"
        );
    }
}

#[tokio::test]
async fn a_source_that_is_blocked_by_backpressure_is_not_idle() {
    let (windows, late, blocker, job) =
        (Vault::new(), Vault::new(), Vault::new(), Job::new("test"));
    let (slow, fast) = (Tap::default(), Tap::default());
    let blocked = job.source("blocked", slow.open_to(5000).clone()).map(|n| n as i64);
    blocked.clone().sink("blocker", blocker.sink());
    let ahead = job.source("ahead", fast.open_to(1).clone()).map(|_| 1_000_000);
    count(blocked.merge(ahead), Watermarks::ordered().idle_after(ms(20)), &windows, &late);
    slow.end();
    blocker.stalled.set(true);
    // Were the blocked source marked idle, the other's watermark would make all its records late.
    let running = job
        .start(config(Mode::Passive).channel_bytes(2048).alignment_timeout(ms(1)))
        .await
        .unwrap();
    assert!(plateau(|| slow.read.get()).await < 5000);
    tokio::time::sleep(ms(200)).await;
    blocker.stalled.set(false);
    fast.end();
    assert_eq!(within(running.wait()).await.unwrap().late, 0);
    assert_eq!(windows.count(), 501);
}

#[tokio::test]
async fn one_far_future_timestamp_makes_nothing_late_if_it_is_guarded_against() {
    for (watermarks, expected) in
        [(Watermarks::ordered(), 4), (Watermarks::ordered().max_jump(ms(100)), 1)]
    {
        let (windows, late, job) = (Vault::new(), Vault::new(), Job::new("test"));
        let (input, times) = job.input("times");
        count(times, watermarks, &windows, &late);
        let running = job.start(config(Mode::Passive)).await.unwrap();
        send(&input, [1, 2, i64::MAX - 100]).await;
        input.durable().await.unwrap();
        kill_each_task(&running).await;
        // Two in a row are believed.
        send(&input, [3, 5000, 5001, 4]).await;
        input.close();
        assert_eq!(within(running.wait()).await.unwrap().late, expected);
    }
}

#[tokio::test]
async fn an_idle_source_does_not_hold_back_one_that_ended_before_it_fell_idle() {
    let (windows, late, job) = (Vault::new(), Vault::new(), Job::new("test"));
    let (_quiet, silence) = job.input("quiet");
    let times = job.source("brief", standfast::IterSource::new([1, 25])).merge(silence);
    count(times, Watermarks::ordered().idle_after(ms(100)), &windows, &late);
    let _running = job.start(config(Mode::Passive)).await.unwrap();
    windows.holds(1).await;
    assert_eq!(windows.visible(), [(0, 1)]);
}

#[tokio::test]
async fn without_a_setting_the_health_says_what_the_last_window_waits_for() {
    let (job, windows) = (Job::new("test"), Vault::new());
    let (input, times) = job.input("times");
    count(times, Watermarks::ordered().idle_after(ms(10)), &windows, &Vault::new());
    let running = job.start(config(Mode::Passive).monitor_slack(ms(100))).await.unwrap();
    send(&input, [0, 11, 12]).await;
    let says = |note: &String| note.contains("count[0] is idle") && note.contains("advance_after");
    until(|| running.snapshot().health.notes.iter().any(says)).await;
    assert_eq!(windows.visible(), [(0, 1)]);
}

#[tokio::test]
async fn time_goes_on_while_all_input_is_quiet_through_failovers_and_a_restore() {
    for &mode in Mode::ALL {
        let (disk, tap, windows) = (Disk::default(), Tap::default(), Vault::new());
        for (life, expected) in
            [(1, &[(0, 1), (1000, 2)][..]), (2, &[(0, 1), (1000, 2), (3_600_000, 1)])]
        {
            let job = Job::new("test");
            let time =
                |number: &u64| Timestamp::from_millis([0, 1100, 1500, 3_600_700][*number as usize]);
            job.source("numbers", tap.clone())
                .event_time(Watermarks::ordered().advance_after(ms(50)), time)
                .key_by(|_| 0)
                .window(Window::tumbling(ms(1000)))
                .aggregate("count", |count: &mut u64, _| *count += 1)
                .map(|window| (window.start.as_millis(), window.value))
                .sink("windows", windows.sink());
            tap.open_to(2 + life);
            let running = disk
                .start(job, config(mode).fuse(mode != Mode::Active).parallelism(2))
                .await
                .unwrap();
            kill_each_task(&running).await;
            windows.holds(expected.len()).await;
            assert_eq!(running.stop().await.unwrap().late, 0);
            assert_eq!(windows.visible(), expected, "{mode}");
        }
    }
}
