//! A task with too much to do, or nowhere to put it, stays bounded and keeps answering.

use std::collections::HashSet;

use parking_lot::Mutex;
use standfast::{
    Alignment, AsyncOptions, Availability, Context, Job, Mode, Operator, State, Timer, Timestamp,
};

use crate::support::*;

const ENDLESS: u64 = u64::MAX;

/// Takes a millisecond a record, and emits only when its one timer fires.
struct Sluggish;

impl Operator for Sluggish {
    type Key = ();
    type In = u64;
    type Out = u64;
    type State = u64;

    fn process(&self, _: u64, cx: &mut Context<'_, Self>) {
        std::thread::sleep(ms(1));
        *cx.state() += 1;
        if *cx.state() == 1 {
            cx.set_timer(Timer::processing(cx.now() + ms(1200)));
        }
    }

    fn on_timer(&self, _: Timer, cx: &mut Context<'_, Self>) {
        cx.emit(7);
    }
}

#[tokio::test]
async fn a_saturated_operator_still_serves_timers_replies_heartbeats_and_stop() {
    let run = async |mode: Mode| {
        let (job, vault) = (Job::new("test"), Vault::new());
        // Its queue holds more than half a minute of work, and the watchdog allows one second.
        job.source("numbers", Tap::default().open_to(ENDLESS).clone())
            .process("sluggish", Sluggish)
            .map_async("call", AsyncOptions::new(), |n, _| async move { Ok(n + 1) })
            .sink("vault", vault.sink());
        let running = job.start(config(mode).hang_timeout(ms(1000))).await.unwrap();
        vault.holds(1).await;
        let report = within(running.stop()).await.unwrap();
        assert_eq!(
            (vault.visible(), report.failovers, report.rollbacks),
            (vec![8], 0, 0),
            "{mode}"
        );
    };
    futures::future::join_all(Mode::ALL.iter().copied().map(run)).await;
}

#[tokio::test]
async fn whatever_stalls_the_source_slows_and_memory_stays_within_budget() {
    let size = |number: u64| if number % 100 == 99 { 1_000_000 } else { 10 + number % 100 };
    for &mode in Mode::ALL {
        let (tap, vault, disk) = (Tap::default(), Vault::new(), Disk::default());
        let (standby_stalled, produced, job) =
            (Flag::default(), Counter::default(), Job::new("test"));
        let (stall, count, met) =
            (standby_stalled.clone(), produced.clone(), Mutex::new(HashSet::new()));
        job.source("numbers", tap.clone())
            .map(move |number| {
                count.raise_to(number + 1);
                (number, "x".repeat(size(number) as usize))
            })
            .key_by(|(number, _)| number % KEYS)
            .stateful_map("pass", move |record, _: State<()>| {
                // Whoever meets a record second is an active standby.
                if !met.lock().insert(record.0) {
                    stall.block_while_set();
                }
                record
            })
            .sink("vault", vault.sink());
        let limits = config(mode)
            .channel_bytes(64 << 10)
            .outbox_bytes(2 << 20)
            .alignment(Alignment::Aligned);
        let running = disk.start(job, limits.threads(6).hang_timeout(ms(600_000))).await.unwrap();

        let stalls = [
            (&vault.stalled, true),
            (&standby_stalled, mode == Mode::Active),
            (&disk.stalled, mode == Mode::Changelog),
        ];
        let mut total = 0;
        for (stall, _) in stalls.into_iter().filter(|(_, applies)| *applies) {
            stall.set(true);
            tap.open_to(total + 3000);
            until(|| produced.get() > total).await;
            let ahead: u64 = (total..plateau(|| produced.get()).await).map(size).sum();
            // Each of three tasks may hold its outbox, its window, and one record more.
            assert!(ahead < 12_000_000, "{mode}: {ahead} of 30 MB were taken in");
            stall.set(false);
            total += 3000;
            vault.holds(total as usize).await;
        }
        tap.end();
        within(running.wait()).await.unwrap();
        let numbers: Vec<_> = vault.visible().iter().map(|(number, _)| *number).collect();
        assert_eq!(numbers, (0..total).collect::<Vec<_>>(), "{mode}");
    }
}

#[tokio::test]
async fn behind_a_stalled_sink_an_unaligned_checkpoint_and_a_stop_still_finish() {
    for &mode in Mode::ALL {
        let (tap, vault, disk) = (Tap::default(), Vault::new(), Disk::default());
        let config = config(mode)
            .channel_bytes(8 << 10)
            .alignment(Alignment::Unaligned)
            .alignment_timeout(ms(5));
        vault.stalled.set(true);
        let running =
            disk.start(chain_job(tap.open_to(20_000), &vault), config.clone()).await.unwrap();
        assert!(plateau(|| tap.read.get()).await < 20_000);
        assert!(within(running.checkpoint()).await.unwrap().in_flight_bytes > 1000, "{mode}");
        within(running.stop()).await.unwrap();
        assert_eq!(vault.count(), 0);

        // What was stored goes to its new owners, ahead of live input.
        vault.stalled.set(false);
        tap.end();
        let running = disk.start(chain_job(&tap, &vault), config.parallelism(3)).await.unwrap();
        within(running.wait()).await.unwrap();
        assert_eq!(sorted(vault.visible()), expected_chain(0..20_000), "{mode}");
    }
}

#[tokio::test]
async fn a_huge_flat_map_is_drawn_lazily_through_failover_and_rescale() {
    const OUTPUTS: u64 = 30_000;
    for &mode in Mode::ALL {
        let (tap, vault, drawn, job) =
            (Tap::default(), Vault::new(), Counter::default(), Job::new("test"));
        let count = drawn.clone();
        let expand = move |(), _: State<()>| 0;
        let expanded = job
            .source("numbers", tap.clone())
            .map(drop)
            .key_by(|()| 0u8)
            .stateful_map("one", expand);
        chain(expanded.flat_map(move |first: u64| {
            let count = count.clone();
            (first..OUTPUTS).inspect(move |&number| count.raise_to(number))
        }))
        .sink("vault", vault.sink());
        let config = config(mode).channel_bytes(8192).alignment_timeout(ms(5));
        vault.stalled.set(true);
        let running = job.start(config.clone()).await.unwrap();
        tap.open_to(1);
        assert!(plateau(|| drawn.get()).await < OUTPUTS / 2, "{mode}");
        within(running.checkpoint()).await.unwrap();
        kill_each_task(&running).await;
        let handle = running.handle();
        let rescaled = tokio::spawn(async move { handle.reconfigure(config.parallelism(2)).await });
        tokio::time::sleep(ms(100)).await;
        vault.stalled.set(false);
        within(rescaled).await.unwrap().unwrap();
        tap.end();
        within(running.wait()).await.unwrap();
        assert_eq!(sorted(vault.visible()), expected_chain(0..OUTPUTS), "{mode}");
    }
}

#[tokio::test]
async fn a_huge_flat_map_that_cannot_be_repeated_fails_the_job_by_name() {
    let (vault, calls, job) = (Vault::new(), Counter::default(), Job::new("test"));
    job.source("numbers", Tap::default().open_to(1).clone())
        .flat_map(move |_| calls.add(1)..ENDLESS)
        .sink("vault", vault.sink());
    let running = job.start(config(Mode::Passive).channel_bytes(4096)).await.unwrap();
    vault.holds(1).await;
    running.faults().kill_primary("numbers").await.unwrap();
    assert_says(within(running.wait()).await.unwrap_err(), &["numbers.flat_map", "deterministic"]);
}

struct Storm {
    fired: Counter,
}

const TIMERS: i64 = 1_000_000;

impl Operator for Storm {
    type Key = ();
    type In = u64;
    type Out = u32;
    type State = ();

    fn process(&self, batch: u64, cx: &mut Context<'_, Self>) {
        let times = (0..1000).map(|n| Timestamp::from_millis(batch as i64 * 1000 + n));
        times.for_each(|time| cx.set_timer(Timer::event(time)));
    }

    fn on_timer(&self, timer: Timer, cx: &mut Context<'_, Self>) {
        self.fired.add(1);
        cx.emit(timer.time().as_millis() as u32);
    }
}

#[tokio::test]
async fn a_checkpoint_in_the_middle_of_a_million_timers_restores_exactly() {
    let (tap, vault, disk, fired) =
        (Tap::default(), Vault::new(), Disk::default(), Counter::default());
    let job = || {
        let job = Job::new("test");
        let storm = Storm { fired: fired.clone() };
        job.source("numbers", tap.clone()).process("storm", storm).sink("vault", vault.sink());
        job
    };
    tap.open_to(TIMERS as u64 / 1000).end();
    vault.stalled.set(true);
    let config = config(Mode::None).checkpoint_interval(ms(600_000)).hang_timeout(ms(600_000));
    let running = disk.start(job(), config.clone()).await.unwrap();
    let midway = plateau(|| fired.get()).await;
    within(running.checkpoint()).await.unwrap();
    assert!(fired.get() < TIMERS as u64 / 2);
    drop(running);

    vault.stalled.set(false);
    within(disk.start(job(), config).await.unwrap().wait()).await.unwrap();
    assert!(vault.visible().into_iter().eq(0..TIMERS as u32));
    assert!(fired.get() < TIMERS as u64 + midway, "the checkpoint did not hold the progress");
}

struct Picky(Availability, Counter);

impl Operator for Picky {
    type Key = ();
    type In = u64;
    type Out = u64;
    type State = ();

    fn process(&self, number: u64, cx: &mut Context<'_, Self>) {
        if number == 9 && self.1.get() == 9 {
            self.0.set(false);
        }
        self.1.raise_to(number + 1);
        cx.emit(number);
    }

    fn availability(&self) -> Option<&Availability> {
        Some(&self.0)
    }
}

#[tokio::test]
async fn an_unavailable_operator_takes_no_input_but_checkpoints_and_fails_over() {
    for &mode in Mode::ALL {
        let (tap, vault, job) = (Tap::default(), Vault::new(), Job::new("test"));
        let (switch, taken) = (Availability::new(), Counter::default());
        let picky = Picky(switch.clone(), taken.clone());
        job.source("numbers", tap.open_to(50).clone())
            .process("picky", picky)
            .sink("vault", vault.sink());
        let running = job.start(config(mode).alignment_timeout(ms(5))).await.unwrap();
        vault.holds(10).await;
        kill_each_task(&running).await;
        within(running.checkpoint()).await.unwrap();
        assert_eq!(taken.get(), 10, "{mode}");
        switch.set(true);
        tap.end();
        within(running.wait()).await.unwrap();
        assert_eq!(vault.visible(), (0..50).collect::<Vec<_>>(), "{mode}");
    }
}

#[tokio::test]
async fn a_flood_of_queries_stops_neither_input_of_a_slow_operator() {
    let job = Job::new("test");
    let side = |name, side: usize| {
        job.source(name, Tap::default().open_to(2000).clone()).map(move |_| side)
    };
    let count = |side: usize, mut counts: State<[u64; 2]>| {
        std::thread::sleep(ms(1));
        counts[side] += 1;
    };
    side("left", 0).merge(side("right", 1)).key_by(|_| 0u8).stateful_map("count", count).discard();
    // All records fit in the channels, and no barrier holds one back, so both always have some.
    let settings = config(Mode::None).channel_bytes(64 << 20).checkpoint_interval(ms(3_600_000));
    let running = job.start(settings).await.unwrap();
    let ask_until = async |least: [u64; 2]| loop {
        let counts: [u64; 2] = running.query("count", 0u8).await.unwrap().unwrap_or_default();
        if counts[0] >= least[0] && counts[1] >= least[1] {
            return counts;
        }
    };
    let before = within(ask_until([1, 1])).await;
    let flood = (0..8).map(|_| ask_until(before.map(|count| count + 100)));
    let after = within(futures::future::join_all(flood)).await[0];
    let [left, right] = [0, 1].map(|side| after[side] - before[side]);
    assert!(left.max(right) < 4 * left.min(right), "the inputs gave {left} and {right}");
}
