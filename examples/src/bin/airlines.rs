//! The three most delayed airlines of each day in New York.

use std::cmp::Reverse;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use serde::{Deserialize, Serialize};
use standfast::{FileSource, Job, Timestamp, Watermarks, Window, Windowed, Zone};
use standfast_examples::cli::{self, Flags, Format};

/// Ranks the airlines of each day in New York by the sum of their departure delays.
#[derive(Parser)]
struct Arguments {
    /// CSV files with the columns carrier, tailnum, dep_delay and time_hour
    #[arg(long, value_name = "GLOB")]
    flights: PathBuf,
    /// A CSV file with the columns carrier and name
    #[arg(long, value_name = "FILE")]
    airlines: PathBuf,
    /// A CSV file with the columns tailnum and seats
    #[arg(long, value_name = "FILE")]
    planes: PathBuf,
    /// The format of the files in the output's folder
    #[arg(long, default_value = "jsonl")]
    format: Format,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Clone, Serialize, Deserialize)]
struct Flight {
    carrier: String,
    tailnum: Option<String>,
    dep_delay: Option<i32>,
    time_hour: Timestamp,
}

#[derive(Clone, Serialize, Deserialize)]
struct Airline {
    carrier: String,
    name: String,
}

#[derive(Clone, Serialize, Deserialize)]
struct Plane {
    tailnum: String,
    seats: Option<u32>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Ranked {
    day: String,
    rank: u32,
    carrier: String,
    name: Option<String>,
    flights: i64,
    delay_minutes: i64,
    seats: i64,
}

async fn run(Arguments { flights, airlines, planes, format, flags }: Arguments) -> cli::Outcome {
    let (job, new_york) = (Job::new("airlines"), "America/New_York".parse::<Zone>()?);
    let airlines = job.source("airlines", FileSource::<Airline>::csv(airlines));
    let planes = job.source("planes", FileSource::<Plane>::csv(planes).nulls(["NA"]));
    let ranked = job
        .source("flights", flags.paced(FileSource::<Flight>::csv(flights).nulls(["NA"])))
        .event_time(Watermarks::lagging(Duration::from_hours(24)), |flight| flight.time_hour)
        .key_by(|flight| flight.carrier.clone())
        .left_lookup("seats", planes.table_by(|it| Some(it.tailnum.clone())), |it| {
            it.tailnum.clone()
        })
        .key_by(|(flight, _)| flight.carrier.clone())
        .window(Window::days(new_york))
        .aggregate("days", |[flights, delay, seats]: &mut [i64; 3], (flight, plane)| {
            *flights += 1;
            *delay += i64::from(flight.dep_delay.unwrap_or(0));
            *seats += i64::from(plane.as_ref().and_then(|plane| plane.seats).unwrap_or(0));
        })
        .key_by(|day| day.key.clone())
        .left_join_table("names", airlines.table_by(|airline| airline.carrier.clone()))
        .key_by(|(day, _)| day.start)
        .window(Window::days(new_york))
        .top("worst", 3, |(day, _)| (day.value[1], Reverse(day.key.clone())))
        .flat_map(|worst| (1..).zip(worst.value))
        .map(move |(rank, (day, airline))| {
            let Windowed { key: carrier, start, value: [flights, delay_minutes, seats], .. } = day;
            let (day, name) = (new_york.date(start), airline.map(|airline| airline.name));
            Ranked { day, rank, carrier, name, flights, delay_minutes, seats }
        });
    flags.write_as(format, ranked)?;
    flags.run(job).await
}

fn main() -> ExitCode {
    cli::main(run(Arguments::parse()))
}
