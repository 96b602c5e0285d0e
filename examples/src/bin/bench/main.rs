//! Benchmarks. Each prints one JSON line; `docs/performance.md` says how its figures are taken.

mod checkpoints;
mod latency;
mod throughput;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, Subcommand, value_parser};
use standfast::{Alignment, Commit, Config};
use standfast_examples::cli;
use standfast_examples::nexmark::Query;

/// Measures one workload, and prints one JSON line.
#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    workload: Workload,
    /// A TOML file of settings [default: a temporary store, checkpoints every second]
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Workload {
    /// Throughput of a running sum for each key
    KeyedSum {
        #[arg(long, default_value_t = 60_000_000, value_parser = value_parser!(u64).range(1..))]
        records: u64,
        #[arg(long, default_value_t = 1)]
        sources: usize,
        #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u64).range(1..))]
        keys: u64,
    },
    /// The pause in committed output when a primary is killed
    Failover {
        #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u64).range(1..))]
        keys: u64,
        #[arg(long, default_value_t = 10, value_parser = value_parser!(u64).range(1..))]
        kills: u64,
        /// Only 1 so far
        #[arg(long, default_value_t = 1, value_parser = value_parser!(u64).range(1..=1))]
        nodes: u64,
    },
    /// The time from input to committed output, at 50,000 records a second
    CommitLatency,
    /// Checkpoint time behind a slow operator
    Backpressure {
        /// The slow operator's mean time for a record
        #[arg(long, default_value_t = 0.1, value_name = "X")]
        sleep_ms: f64,
    },
    /// Checkpoint time while an async operator's queue is full
    AsyncFull,
    /// Throughput of a Nexmark query
    Nexmark {
        #[arg(long, default_value = "q5")]
        query: Query,
        #[arg(long, default_value_t = 2_000_000)]
        events: u64,
    },
}

async fn run(arguments: Arguments) -> cli::Outcome {
    let stores = tempfile::tempdir()?;
    let file = arguments.config.as_deref();
    // Without a file, each workload has the settings that its peers are measured under.
    let settings = |name: &str, usual: Config| match file {
        Some(file) => Config::from_file(file),
        None => usual.store(stores.path().join(name)).with_env(),
    };
    let prompt = || settings("store", Config::new().commit(Commit::Replicated));
    let shuffled = |alignment: Alignment| {
        settings(&alignment.to_string(), Config::new().parallelism(2).alignment(alignment))
    };
    let figures = match arguments.workload {
        Workload::KeyedSum { records, sources, keys } => {
            throughput::keyed_sum(settings("store", Config::new())?, records, sources, keys).await?
        }
        Workload::Nexmark { query, events } => {
            throughput::nexmark(settings("store", Config::new())?, query, events).await?
        }
        Workload::Failover { keys, kills, .. } => latency::failover(prompt()?, keys, kills).await?,
        Workload::CommitLatency => latency::commit(prompt()?).await?,
        Workload::AsyncFull => checkpoints::async_full(shuffled(Alignment::Unaligned)?).await?,
        Workload::Backpressure { sleep_ms } => {
            if !(0.0..=1000.0).contains(&sleep_ms) {
                return Err("--sleep-ms must be from 0 to 1000".into());
            }
            let mut figures =
                checkpoints::backpressure(shuffled(Alignment::Unaligned)?, sleep_ms).await?;
            if file.is_none() {
                figures["aligned"] =
                    checkpoints::backpressure(shuffled(Alignment::Aligned)?, sleep_ms).await?;
            }
            figures
        }
    };
    println!("{figures}");
    Ok(())
}

/// The nearest-rank percentile.
fn percentile<T: Ord + Copy + Default>(samples: &mut [T], share: f64) -> T {
    samples.sort_unstable();
    let rank = (share * samples.len() as f64).ceil() as usize;
    samples.get(rank.saturating_sub(1)).copied().unwrap_or_default()
}

fn percentile_ms(samples: &mut [Duration], share: f64) -> f64 {
    percentile(samples, share).as_micros() as f64 / 1000.0
}

fn main() -> ExitCode {
    cli::main(run(Arguments::parse()))
}
