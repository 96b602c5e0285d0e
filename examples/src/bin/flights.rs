//! Counts flights by airport and hour.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use standfast::{CsvSource, Job};
use standfast_examples::{cli, flights};

/// Counts departures, cancellations and delay for each airport and hour.
#[derive(Parser)]
struct Arguments {
    /// A CSV file with the columns origin, dep_delay and time_hour [default: a week of 2013]
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    #[command(flatten)]
    flags: cli::Flags,
}

fn main() -> ExitCode {
    let Arguments { input, flags } = Arguments::parse();
    let file = input
        .map_or_else(|| CsvSource::embedded("flights-week.csv", flights::WEEK), CsvSource::new);
    let job = Job::new("flights");
    let hours = flights::hourly(job.source("flights", flags.paced(file)));
    cli::main(async {
        flags.write(hours)?;
        flags.run(job).await
    })
}
