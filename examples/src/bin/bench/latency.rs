//! Delays in committed output, as the application sees them, at 50,000 records a second.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::{Value, json};
use standfast::{Config, Context, Job, Operator, Output, State, Stream, block_on};
use standfast_examples::cli::Outcome;
use standfast_examples::paced::{Paced, Schedule};
use tokio::time::sleep;

use crate::percentile_ms;
use crate::workload::{Numbers, splitmix64};

const PER_SECOND: u64 = 50_000;

/// A running sum. After the backlog, it emits the number of each record.
struct Sum {
    backlog: u64,
    /// Whether only its first task does.
    is_first_only: bool,
}

impl Operator for Sum {
    type Key = u64;
    type In = u64;
    type Out = u64;
    type State = u64;

    fn process(&self, i: u64, cx: &mut Context<'_, Self>) {
        *cx.state() += i % 1000;
        if i >= self.backlog && (cx.part().index() == 0 || !self.is_first_only) {
            cx.emit(i);
        }
    }
}

/// When output arrived, and the number of the last record.
#[derive(Default)]
pub struct Arrivals {
    times: Vec<Instant>,
    pub last: Option<u64>,
}

impl Arrivals {
    fn record(mut output: Output<u64>) -> Arc<Mutex<Self>> {
        let arrivals = Arc::<Mutex<Self>>::default();
        let shared = arrivals.clone();
        std::thread::spawn(move || {
            while let Some(Ok(number)) = block_on(output.next()) {
                shared.lock().note(number);
            }
        });
        arrivals
    }

    /// Output that comes again does not count.
    pub fn note(&mut self, number: u64) {
        if self.last < Some(number) {
            let now = Instant::now();
            self.times.pop_if(|last| now - *last < Duration::from_micros(5));
            self.times.push(now);
            self.last = Some(number);
        }
    }

    /// The longest pause that overlaps `from..to`.
    pub fn longest_pause(&self, from: Instant, to: Instant) -> Duration {
        let pauses = self.times.windows(2).filter(|pair| pair[1] > from && pair[0] < to);
        pauses.map(|pair| pair[1] - pair[0]).max().unwrap_or(to - from)
    }
}

/// What was measured at each kill.
#[derive(Default)]
pub struct Kills {
    pub gaps: Vec<Duration>,
    pub unprotected: Vec<Duration>,
    /// The longest pause in the time before it.
    pub quiet: Vec<Duration>,
}

impl Kills {
    pub fn summary(mut self, keys: u64) -> Value {
        json!({
            "bench": "failover",
            "keys": keys,
            "gap_p50_ms": percentile_ms(&mut self.gaps, 0.5),
            "gap_max_ms": percentile_ms(&mut self.gaps, 1.0),
            "protected_again_ms": percentile_ms(&mut self.unprotected, 0.5),
            "pause_between_kills_max_ms": percentile_ms(&mut self.quiet, 1.0),
        })
    }
}

pub fn steady_after(backlog: u64) -> Schedule {
    Schedule::new(Some(PER_SECOND)).after(backlog)
}

/// A backlog touches every key, and then records come at a steady rate.
pub fn sum_job(keys: u64, schedule: &Schedule, is_first_only: bool) -> (Job, Stream<u64>) {
    let job = Job::new("failover");
    let numbers = job
        .source(
            "numbers",
            Paced::new(Numbers { below: u64::MAX, parallel: false }, schedule.clone()),
        )
        .key_by(move |&i| if i < keys { i } else { splitmix64(i) % keys })
        .process("sum", Sum { backlog: keys, is_first_only });
    (job, numbers)
}

/// Kills the first task of `sum` again and again.
pub async fn failover(config: Config, keys: u64, kills: u64) -> Outcome<Value> {
    let (job, numbers) = sum_job(keys, &steady_after(keys), true);
    let arrivals = Arrivals::record(numbers.output("output"));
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

    let mut figures = Kills::default();
    for _ in 0..kills {
        let rested = Instant::now();
        // So that the kill falls anywhere between two checkpoints.
        sleep(Duration::from_millis(fastrand::u64(500..1500))).await;
        next_output().await?;
        let killed = Instant::now();
        running.faults().kill_primary("sum").await?;
        running.protected().await?;
        figures.unprotected.push(killed.elapsed());
        sleep(Duration::from_millis(20)).await;
        next_output().await?;
        let arrivals = arrivals.lock();
        figures.quiet.push(arrivals.longest_pause(rested, killed - Duration::from_millis(5)));
        figures.gaps.push(arrivals.longest_pause(killed, Instant::now()));
    }
    let report = running.stop().await?;
    let mut figures = figures.summary(keys);
    (figures["failovers"], figures["rollbacks"]) =
        (report.failovers.into(), report.rollbacks.into());
    Ok(figures)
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
