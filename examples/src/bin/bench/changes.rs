//! How late any record is while the job of `failover` changes.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use standfast::{Config, Mode, block_on};
use standfast_examples::cli::Outcome;
use tokio::time::{Instant, sleep};

use crate::latency::{steady_after, sum_job};
use crate::percentile_ms;

/// Parallelism goes from 2 to 4 and back, and then the mode through the four that protect.
///
/// A change's figure is the longest time from when a record was due until the application had it, up to
/// a second after the change. No key can have paused for longer.
pub async fn reconfigure(config: Config, keys: u64) -> Outcome<Value> {
    let (config, schedule) = (config.parallelism(2), steady_after(keys));
    let (job, numbers) = sum_job(keys, &schedule, false);
    let (mut output, longest) = (numbers.output("output"), Arc::new(Mutex::new(Duration::ZERO)));
    let noted = longest.clone();
    std::thread::spawn(move || {
        while let Some(Ok(number)) = block_on(output.next()) {
            let mut longest = noted.lock();
            *longest =
                schedule.due(number).map_or(Duration::ZERO, |due| due.elapsed()).max(*longest);
        }
    });
    let running = job.start(config.clone()).await?;
    while running.report().records_out == 0 {
        running.checkpoint().await?;
    }
    let measure = async |changes: Vec<Config>| {
        let (mut delays, mut spans) = (Vec::new(), Vec::new());
        for next in changes {
            running.checkpoint().await?;
            sleep(Duration::from_secs(1)).await;
            *longest.lock() = Duration::ZERO;
            let start = Instant::now();
            running.reconfigure(next).await?;
            spans.push(start.elapsed());
            sleep(Duration::from_secs(1)).await;
            delays.push(*longest.lock());
        }
        let each_ms = Vec::from_iter(delays.iter().map(|&it| percentile_ms(&mut [it], 1.0)));
        Outcome::Ok(json!({
        "each_ms": each_ms,
            "p50_ms": percentile_ms(&mut delays, 0.5),
            "max_ms": percentile_ms(&mut delays, 1.0),
            "longest_change_ms": percentile_ms(&mut spans, 1.0),
        }))
    };
    let mut figures =
        measure([4, 2].repeat(3).into_iter().map(|it| config.clone().parallelism(it)).collect())
            .await?;
    let modes = [
        Mode::Active,
        Mode::Changelog,
        Mode::UpstreamBackup,
        Mode::Passive,
        Mode::UpstreamBackup,
        Mode::Changelog,
        Mode::Passive,
    ];
    figures["modes"] = measure(modes.map(|it| config.clone().mode(it)).into()).await?;
    for mode in [Mode::Passive, Mode::Changelog] {
        running.reconfigure(config.clone().mode(mode)).await?;
        figures[format!("staying_{mode}")] = measure(vec![config.clone().mode(mode); 3]).await?;
    }
    (figures["bench"], figures["keys"]) = ("reconfigure".into(), keys.into());
    Ok(figures)
}
