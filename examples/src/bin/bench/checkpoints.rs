//! How long checkpoints take while channels are full.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use standfast::{AsyncOptions, Config, Event, Job, Stream};
use standfast_examples::cli::Outcome;

use crate::workload::{Numbers, Totals};
use crate::{percentile, percentile_ms};

const WARM_UP: Duration = Duration::from_secs(3);
const WINDOW: Duration = Duration::from_secs(10);
const LEAST_SAMPLES: usize = 3;

/// Runs `middle` between an endless source and a sink, with a shuffle on either side.
async fn measure(
    name: &str,
    config: Config,
    middle: impl FnOnce(Stream<u64>) -> Stream<u64>,
) -> Outcome<Value> {
    let job = Job::new(name);
    let numbers = job.source("numbers", Numbers { below: u64::MAX, parallel: true });
    middle(numbers.rebalance("first")).sink("totals", Totals::new(|&i: &u64| i));
    let running = job.start(config).await?;
    tokio::time::sleep(WARM_UP).await;

    let (mut events, start, before) = (running.events(), Instant::now(), running.report());
    let (mut first, mut aborted) = (u64::MAX, 0);
    let (mut times, mut sizes) = (Vec::new(), Vec::new());
    while times.len() < LEAST_SAMPLES || start.elapsed() < WINDOW {
        match events.next().await {
            Some(Event::CheckpointStarted { id, .. }) => first = first.min(id),
            Some(Event::CheckpointAborted { .. }) => aborted += 1,
            Some(Event::CheckpointCompleted(checkpoint)) if checkpoint.id >= first => {
                times.push(checkpoint.took);
                sizes.push(checkpoint.state_bytes + checkpoint.in_flight_bytes);
            }
            Some(_) => {}
            None => {
                return Err(running.wait().await.err().map_or("the job ended".into(), Into::into));
            }
        }
    }
    let delivered = running.report().records_out - before.records_out;
    Ok(json!({
        "bench": name,
        "checkpoints": times.len(),
        "aborted": aborted,
        "p50_ms": percentile_ms(&mut times, 0.5),
        "max_ms": percentile_ms(&mut times, 1.0),
        "p50_bytes": percentile(&mut sizes, 0.5),
        "records_per_s": (delivered as f64 / start.elapsed().as_secs_f64()) as u64,
    }))
}

/// The topology of FLIP-76: a source, two maps, a slow map and a last map, with shuffles between.
pub async fn backpressure(config: Config, sleep_ms: f64) -> Outcome<Value> {
    // Shorter sleeps than 1 ms are not accurate, so one record in so many sleeps for all.
    let every = if sleep_ms > 0.0 { (1.0 / sleep_ms).round().max(1.0) as u64 } else { 0 };
    let nap = Duration::from_secs_f64(sleep_ms.max(1.0) / 1000.0);
    let sleepy = move |i: u64| {
        if every > 0 && crate::workload::splitmix64(i).is_multiple_of(every) {
            std::thread::sleep(nap);
        }
        i
    };
    let middle = |first: Stream<u64>| {
        first.rebalance("second").rebalance("slow").map(sleepy).rebalance("last")
    };
    measure("backpressure", config, middle).await
}

/// Calls that take 2 s, ten at a time.
pub async fn async_full(config: Config) -> Outcome<Value> {
    let slow_call = |i, _| async move {
        tokio::time::sleep(Duration::from_secs(2)).await;
        Ok(i)
    };
    let middle =
        |first: Stream<u64>| first.map_async("calls", AsyncOptions::new().capacity(10), slow_call);
    measure("async-full", config, middle).await
}
