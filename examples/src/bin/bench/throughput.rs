//! Records a second, from before the start until the last commit.

use std::time::Instant;

use serde_json::{Value, json};
use standfast::{Config, Job, State};
use standfast_examples::cli::Outcome;
use standfast_examples::nexmark::{Events, Query, Row};

use crate::workload::{Numbers, Totals, splitmix64};

/// Runs `job` to its end, and returns its rate and its checkpoints.
async fn measure(job: Job, config: Config, records: u64) -> Outcome<(u64, u64)> {
    let start = Instant::now();
    let running = job.start(config).await?;
    let report = running.wait().await?;
    Ok(((records as f64 / start.elapsed().as_secs_f64()) as u64, report.checkpoints))
}

fn peak_rss_mib() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? / 1024)
}

pub async fn keyed_sum(config: Config, records: u64, sources: usize, keys: u64) -> Outcome<Value> {
    let job = Job::new("keyed-sum");
    let totals = Totals::new(|&(_, sum): &(u64, u64)| sum);
    job.source("numbers", Numbers { below: records, parallel: true })
        .map(move |i| (splitmix64(i) % keys, i % 1000))
        .key_by(|&(key, _)| key)
        .stateful_map("sum", |(key, value), mut sum: State<u64>| {
            *sum += value;
            (key, *sum)
        })
        .sink("totals", totals.clone());
    let config = config.operator_parallelism("numbers", sources);
    let (records_per_s, checkpoints) = measure(job, config, records).await?;
    let (committed, checksum) = totals.committed();
    if committed != records {
        return Err(
            format!("{committed} of {records} records were committed; is the store new?").into()
        );
    }
    Ok(json!({
        "bench": "keyed-sum",
        "records": records,
        "records_per_s": records_per_s,
        "checksum": checksum,
        "checkpoints": checkpoints,
        "peak_rss_mib": peak_rss_mib(),
    }))
}

pub async fn nexmark(config: Config, query: Query, events: u64) -> Outcome<Value> {
    let job = Job::new("nexmark");
    let totals =
        Totals::new(|row: &Row| row.0.iter().fold(0, |sum: u64, n| sum.wrapping_add(*n as u64)));
    query.run(job.source("events", Events::new(events, 10_000))).sink("rows", totals.clone());
    let (records_per_s, _) = measure(job, config, events).await?;
    let (rows, checksum) = totals.committed();
    Ok(json!({
        "bench": "nexmark",
        "query": format!("{query:?}").to_lowercase(),
        "records_per_s": records_per_s,
        "rows": rows,
        "checksum": checksum,
        "peak_rss_mib": peak_rss_mib(),
    }))
}
