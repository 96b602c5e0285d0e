//! Benchmarks. Each prints one JSON line; `docs/performance.md` says how its figures are taken.

mod actors;
mod changes;
mod checkpoints;
mod endurance;
mod latency;
mod nexmark;
mod nexmark_rows;
mod nodes;
mod queries;
mod smallbank;
mod throughput;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, Subcommand, value_parser};
use standfast::{Alignment, Commit, Config};
use standfast_examples::cli;

use self::queries::Query;

/// Measures one workload, and prints one JSON line.
#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    workload: Workload,
    /// A TOML file of settings [default: a temporary store, checkpoints every second]
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
    /// Run keyed-sum or failover as so many processes. It starts `etcd` unless the settings name one
    #[arg(long, default_value_t = 1, global = true, value_parser = value_parser!(u64).range(1..=16))]
    nodes: u64,
    #[arg(long, global = true, hide = true)]
    as_node: bool,
}

#[derive(Subcommand)]
enum Workload {
    /// Throughput of a running sum for each key
    KeyedSum(throughput::KeyedSum),
    /// The pause in committed output when a primary is killed
    Failover {
        #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u64).range(1..))]
        keys: u64,
        #[arg(long, default_value_t = 10, value_parser = value_parser!(u64).range(1..))]
        kills: u64,
        /// With several nodes: SIGSTOP in place of SIGKILL
        #[arg(long)]
        freeze: bool,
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
    /// The processor time of a job without input
    Idle,
    /// The pause when mode and parallelism change
    Reconfigure {
        #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u64).range(1..))]
        keys: u64,
    },
    /// Exactness and memory while primaries are killed for a long time
    Soak {
        #[arg(long, default_value_t = 20, value_parser = value_parser!(u64).range(1..100_000))]
        minutes: u64,
    },
    /// Messages a second between actors, beside plain actix
    Tell {
        #[arg(long, default_value_t = 20_000_000)]
        messages: u64,
    },
    /// The memory and processor time of instances that each wait on a timer
    Timers {
        #[arg(long, default_value_t = 1000, value_parser = value_parser!(u64).range(1..))]
        thousands: u64,
    },
    /// Transactions a second in SmallBank, with a check that money is conserved
    Smallbank(smallbank::SmallBank),
    /// Not a benchmark: serves payments through actors, for `examples/tools/actor-calls`
    Tellers(standfast_examples::serving::Server),
    /// Throughput of a Nexmark query
    Nexmark {
        #[arg(long, default_value = "q5")]
        query: Query,
        #[arg(long, default_value_t = 2_000_000)]
        events: usize,
    },
    /// Not a benchmark: prints those events, for the peers
    NexmarkEvents(nexmark::Input),
    /// Not a benchmark: prints a query's result, while its primaries are killed
    NexmarkRows {
        #[arg(long)]
        query: Query,
        #[command(flatten)]
        input: nexmark::Input,
        /// Where q10 writes its files
        #[arg(long, value_name = "DIR")]
        output: PathBuf,
    },
}

async fn run(arguments: Arguments) -> cli::Outcome {
    // A node is killed, and would leave its own folder behind.
    let folder = (!arguments.as_node).then(tempfile::tempdir).transpose()?;
    let stores = folder.as_ref().map(|it| it.path().to_owned()).unwrap_or_default();
    let file = arguments.config.as_deref();
    // Without a file, each workload has the settings that its peers are measured under.
    let settings = |name: &str, usual: Config| match file {
        Some(file) => Config::from_file(file),
        None => usual.store(stores.join(name)).with_env(),
    };
    let prompt = || settings("store", Config::new().commit(Commit::Replicated).journal(false));
    let shuffled = |alignment: Alignment| {
        settings(&alignment.to_string(), Config::new().parallelism(2).alignment(alignment))
    };
    let (as_node, leads) = (arguments.as_node, arguments.nodes > 1 && !arguments.as_node);
    let cluster = || nodes::Cluster::new(arguments.nodes, file, &stores);
    let figures = match arguments.workload {
        Workload::KeyedSum(shape) if leads => cluster()?.keyed_sum(shape.records)?,
        Workload::Failover { keys, kills, freeze } if leads => {
            cluster()?.failover(keys, kills, freeze)?
        }
        Workload::Failover { keys, .. } if as_node => {
            return nodes::failover_node(prompt()?, keys).await;
        }
        _ if leads => return Err("only keyed-sum and failover take --nodes".into()),
        Workload::KeyedSum(shape) => shape.run(settings("store", Config::new())?, as_node).await?,
        Workload::Nexmark { query, events } => {
            nexmark::run(settings("store", Config::new())?, query, events).await?
        }
        Workload::Failover { keys, kills, .. } => latency::failover(prompt()?, keys, kills).await?,
        Workload::NexmarkEvents(input) => return nexmark::print(&input.events()),
        Workload::NexmarkRows { query, input, output } => {
            let config =
                Config::new().parallelism(2).checkpoint_interval(Duration::from_millis(100));
            return nexmark_rows::print(config.with_env()?, query, input.events(), &output).await;
        }
        Workload::Tell { messages } => {
            actors::tell(settings("store", Config::new().journal(false))?, messages).await?
        }
        Workload::Smallbank(options) => {
            smallbank::run(settings("store", Config::new())?, options).await?
        }
        Workload::Timers { thousands } => {
            actors::timers(settings("store", Config::new())?, thousands).await?
        }
        Workload::Tellers(server) => return actors::serve(server).await,
        Workload::Idle => endurance::idle(settings("store", Config::new())?).await?,
        Workload::Reconfigure { keys } => changes::reconfigure(prompt()?, keys).await?,
        Workload::Soak { minutes } => {
            endurance::soak(settings("store", Config::new())?, minutes).await?
        }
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
