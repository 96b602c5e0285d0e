//! A job that rests, and one that is killed for a long time.

use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use serde_json::{Value, json};
use standfast::{Config, Job, State};
use standfast_examples::cli::{Outcome, kill_in_turn};
use standfast_examples::paced::{Paced, Schedule};
use tokio::time::sleep;

use crate::workload::{Numbers, Totals, memory_mib, splitmix64};

fn processor_time() -> Outcome<Duration> {
    let usage = getrusage(UsageWho::RUSAGE_SELF)?;
    Ok(Duration::from_micros(
        (usage.user_time() + usage.system_time()).num_microseconds().try_into()?,
    ))
}

/// The processor time of the whole process over 10 s without input.
pub async fn idle(config: Config) -> Outcome<Value> {
    let job = Job::new("idle");
    let (_input, numbers) = job.input::<u64>("numbers");
    numbers
        .key_by(|&it| it)
        .stateful_map("count", |_, mut count: State<u64>| *count += 1)
        .for_each("end", drop);
    let _running = job.start(config).await?;
    Ok(json!({ "bench": "idle", "percent_of_a_core": idle_percent().await? }))
}

/// The share of a core that the process takes over the next 10 s.
pub async fn idle_percent() -> Outcome<f64> {
    sleep(Duration::from_secs(1)).await;
    let (start, before) = (Instant::now(), processor_time()?);
    sleep(Duration::from_secs(10)).await;
    let share = (processor_time()? - before).div_duration_f64(start.elapsed());
    Ok((share * 1e4).round() / 100.0)
}

/// A running sum at 100,000 records a second, with a primary killed every 200 ms. The result must
/// be that of a plain loop.
pub async fn soak(config: Config, minutes: u64) -> Outcome<Value> {
    const KEYS: u64 = 100_000;
    let (job, records) = (Job::new("soak"), minutes * 60 * 100_000);
    let totals = Totals::new(|&sum: &u64| sum);
    let numbers =
        Paced::new(Numbers { below: records, parallel: false }, Schedule::new(Some(100_000)));
    let add = |i: u64, sum: &mut u64| {
        *sum += i % 1000;
        *sum
    };
    job.source("numbers", numbers)
        .key_by(|&i| splitmix64(i) % KEYS)
        .stateful_map("sum", move |i, mut sum: State<u64>| add(i, &mut sum))
        .sink("totals", totals.clone());
    let running = job.start(config).await?;
    tokio::spawn(kill_in_turn(running.handle(), Duration::from_millis(200)));
    let mut memory = Vec::new();
    let report = loop {
        match tokio::time::timeout(Duration::from_secs(60), running.wait()).await {
            Ok(report) => break report?,
            Err(_) => memory.push(memory_mib("VmRSS:")),
        }
    };
    let mut sums = vec![0; KEYS as usize];
    let expected = (0..records).map(|i| add(i, &mut sums[(splitmix64(i) % KEYS) as usize]));
    if totals.committed() != (records, expected.fold(0, u64::wrapping_add)) {
        return Err("the output is not that of a plain loop".into());
    }
    Ok(json!({
        "bench": "soak",
        "records": records,
        "failovers": report.failovers,
        "rollbacks": report.rollbacks,
        "rss_mib_each_minute": memory,
    }))
}
