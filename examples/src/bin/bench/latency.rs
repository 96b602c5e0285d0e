//! Delays in committed output, as the application sees them, at 50,000 records a second.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::{Value, json};
use standfast::{Config, Context, Job, Operator, Output, State, block_on};
use standfast_examples::cli::Outcome;
use standfast_examples::paced::{Paced, Schedule};
use tokio::time::sleep;

use crate::percentile_ms;
use crate::workload::{Numbers, splitmix64};

const PER_SECOND: u64 = 50_000;

/// A running sum. After the backlog, its first task emits the number of each record.
struct Sum {
    backlog: u64,
}

impl Operator for Sum {
    type Key = u64;
    type In = u64;
    type Out = u64;
    type State = u64;

    fn process(&self, i: u64, cx: &mut Context<'_, Self>) {
        *cx.state() += i % 1000;
        if i >= self.backlog && cx.part().index() == 0 {
            cx.emit(i);
        }
    }
}

/// When output arrived, and the number of the last record.
#[derive(Default)]
struct Arrivals {
    times: Vec<Instant>,
    last: Option<u64>,
}

impl Arrivals {
    fn record(mut output: Output<u64>) -> Arc<Mutex<Self>> {
        let arrivals = Arc::<Mutex<Self>>::default();
        let shared = arrivals.clone();
        std::thread::spawn(move || {
            while let Some(Ok(number)) = block_on(output.next()) {
                let (now, mut arrivals) = (Instant::now(), shared.lock());
                arrivals.times.pop_if(|last| now - *last < Duration::from_micros(5));
                arrivals.times.push(now);
                arrivals.last = Some(number);
            }
        });
        arrivals
    }

    /// The longest pause that overlaps `from..to`.
    fn longest_pause(&self, from: Instant, to: Instant) -> Duration {
        let pauses = self.times.windows(2).filter(|pair| pair[1] > from && pair[0] < to);
        pauses.map(|pair| pair[1] - pair[0]).max().unwrap_or(to - from)
    }
}

/// A backlog touches every key. Then the first task of `sum` is killed again and again.
pub async fn failover(config: Config, keys: u64, kills: u64) -> Outcome<Value> {
    let schedule = Schedule::new(Some(PER_SECOND)).after(keys);
    let job = Job::new("failover");
    let output = job
        .source(
            "numbers",
            Paced::new(Numbers { below: u64::MAX, parallel: false }, schedule.clone()),
        )
        .key_by(move |&i| if i < keys { i } else { splitmix64(i) % keys })
        .process("sum", Sum { backlog: keys })
        .output("output");
    let arrivals = Arrivals::record(output);
    let running = job.start(config).await?;
    let next_output = async || {
        let seen = arrivals.lock().last;
        while arrivals.lock().last <= seen {
            running.protected().await?;
            sleep(Duration::from_millis(5)).await;
        }
        Outcome::Ok(())
    };
    next_output().await?;

    let (mut gaps, mut unprotected, mut quiet) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..kills {
        let rested = Instant::now();
        // So that the kill falls anywhere between two checkpoints.
        sleep(Duration::from_millis(fastrand::u64(500..1500))).await;
        next_output().await?;
        let killed = Instant::now();
        running.faults().kill_primary("sum").await?;
        running.protected().await?;
        unprotected.push(killed.elapsed());
        sleep(Duration::from_millis(20)).await;
        next_output().await?;
        let arrivals = arrivals.lock();
        quiet.push(arrivals.longest_pause(rested, killed - Duration::from_millis(5)));
        gaps.push(arrivals.longest_pause(killed, Instant::now()));
    }
    let report = running.stop().await?;
    Ok(json!({
        "bench": "failover",
        "keys": keys,
        "failovers": report.failovers,
        "rollbacks": report.rollbacks,
        "gap_p50_ms": percentile_ms(&mut gaps, 0.5),
        "gap_max_ms": percentile_ms(&mut gaps, 1.0),
        "protected_again_ms": percentile_ms(&mut unprotected, 0.5),
        "pause_between_kills_max_ms": percentile_ms(&mut quiet, 1.0),
    }))
}

/// From the moment a record is due until the application has it. The first 2 s do not count.
pub async fn commit(config: Config) -> Outcome<Value> {
    let (warm_up, records) = (2 * PER_SECOND, 12 * PER_SECOND);
    let schedule = Schedule::new(Some(PER_SECOND));
    let job = Job::new("commit-latency");
    let mut output = job
        .source(
            "numbers",
            Paced::new(Numbers { below: records, parallel: false }, schedule.clone()),
        )
        .key_by(|&i| splitmix64(i) % 100_000)
        .stateful_map("count", |i, mut count: State<u64>| {
            *count += 1;
            i
        })
        .output("output");
    let running = job.start(config).await?;
    let mut delays = Vec::with_capacity(records as usize);
    while let Some(i) = output.next().await.transpose()? {
        delays.extend(schedule.due(i).filter(|_| i >= warm_up).map(|due| due.elapsed()));
    }
    running.wait().await?;
    Ok(json!({
        "bench": "commit-latency",
        "records": delays.len(),
        "p50_ms": percentile_ms(&mut delays, 0.5),
        "p99_ms": percentile_ms(&mut delays, 0.99),
        "max_ms": percentile_ms(&mut delays, 1.0),
    }))
}
