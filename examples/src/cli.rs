//! The flags that `flights`, `ledger` and `airlines` share, and running a job under them.

use std::error::Error;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use standfast::{Config, Data, Event, FileSink, Handle, Job, JsonLinesSink, Source, Stream};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::paced::{Paced, Schedule};
use crate::print::Print;
use crate::progress::Bar;

/// How long a start may go on after a signal, so as to end with a checkpoint.
const START_GRACE: Duration = Duration::from_secs(3);

/// A result whose error is only ever printed.
pub type Outcome<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

/// How to run a job.
#[derive(Debug, clap::Args)]
pub struct Flags {
    /// A folder or an s3:// URL for files, - to print lines as they commit, or for ledger a postgres:// or kafka:// URL
    #[arg(long, value_name = "DIR", default_value = "-")]
    output: PathBuf,
    /// A TOML file of settings, read again on SIGHUP; STANDFAST_ variables override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Records a second from each input
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    rate: Option<u64>,
    /// Kill every task's primary in turn, this often (for example 200ms)
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    kill_every: Option<Duration>,
    /// Write the job's counts here on exit, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

/// The format of output files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[allow(missing_docs, reason = "the names are those of the formats")]
pub enum Format {
    Jsonl,
    Csv,
    Parquet,
}

impl Flags {
    /// `source`, at the rate that was asked for.
    pub fn paced<S: Source>(&self, source: S) -> Paced<S> {
        Paced::new(source, Schedule::new(self.rate))
    }

    /// The database that `--output` names, if it names one.
    pub fn database(&self) -> Option<&str> {
        let is_postgres =
            |url: &&str| url.starts_with("postgres://") || url.starts_with("postgresql://");
        self.output.to_str().filter(is_postgres)
    }

    /// The brokers and the topic that `--output` names, if it names any.
    pub fn topic(&self) -> Option<&str> {
        kafka_url(&self.output)
    }

    /// Sends `results` to the folder that was asked for, or to standard output.
    pub fn write<T: Data>(&self, results: Stream<T>) -> Outcome {
        if self.output == Path::new("-") {
            results.sink("output", Print::default());
        } else if self
            .output
            .to_str()
            .is_some_and(|it| it.contains("://") && !it.starts_with("s3://"))
        {
            return Err(
                "this program cannot write to that kind of URL; give --output a folder, or -"
                    .into(),
            );
        } else {
            results.sink("output", JsonLinesSink::new(&self.output));
        }
        Ok(())
    }

    /// As [`Self::write`], in any format.
    pub fn write_as<T: Data>(&self, format: Format, results: Stream<T>) -> Outcome {
        let files = match format {
            _ if self.output == Path::new("-") && format == Format::Jsonl => {
                return self.write(results);
            }
            _ if self.output == Path::new("-") => {
                return Err("only jsonl can be printed; give --output a folder".into());
            }
            Format::Jsonl => FileSink::json_lines(&self.output),
            Format::Csv => FileSink::csv(&self.output),
            #[cfg(feature = "parquet")]
            Format::Parquet => FileSink::parquet(&self.output),
            #[cfg(not(feature = "parquet"))]
            Format::Parquet => {
                return Err("for Parquet, build this program with `--features parquet`".into());
            }
        };
        results.sink("output", files);
        Ok(())
    }

    /// Runs the job until its end or a signal.
    pub async fn run(self, job: Job) -> Outcome {
        let mut stop = Box::pin(stop_signal()?);
        let (config, file) = (settings(self.config.as_deref())?, self.config.clone());
        let reload = reloading(move || settings(file.as_deref()))?;
        job.on_event(narrate);
        let mut starting = Box::pin(job.start(config));
        let (running, stopping) = tokio::select! {
            running = &mut starting => (running?, false),
            // A node may be waiting for others, for ever.
            () = &mut stop => match tokio::time::timeout(START_GRACE, starting).await {
                Ok(running) => (running?, true),
                Err(_) => return Ok(()),
            }
        };
        let handle = running.handle();
        tokio::spawn(reload(handle.clone()));
        if let Some(period) = self.kill_every {
            tokio::spawn(kill_in_turn(handle.clone(), period));
        }
        // Lines of output on the same terminal would tear the bar.
        let prints_there = self.output == Path::new("-") && io::stdout().is_terminal();
        let bar = (io::stderr().is_terminal() && !prints_there).then(|| Bar::show(handle.clone()));
        let outcome = tokio::select! {
            outcome = running.wait() => outcome,
            () = async { if !stopping { stop.await } } => {
                running.stop().await
            }
        };
        drop(bar);
        let report = handle.report();
        if report.late > 0 && outcome.is_ok() {
            say(format_args!(
                "warning: {} records came too late for their window, and are left out",
                report.late
            ));
        }
        if report.unfired_timers > 0 && outcome.is_ok() {
            say(format_args!(
                "warning: the input ended before {} timers were due",
                report.unfired_timers
            ));
        }
        if self.kill_every.is_some() && outcome.is_ok() {
            let standfast::Report { records_in, records_out, failovers, rollbacks, .. } = report;
            say(format_args!(
                "{records_in} records in, {records_out} out, through {failovers} failovers and {rollbacks} rollbacks"
            ));
        }
        let written = self.report.map_or(Ok(()), |path| {
            let json = serde_json::to_string(&report)? + "\n";
            std::fs::write(&path, json)
                .map_err(|error| format!("{}: {error}", path.display()).into())
        });
        outcome?;
        written
    }
}

/// What follows `kafka://`, if `place` starts so.
pub fn kafka_url(place: &Path) -> Option<&str> {
    place.to_str()?.strip_prefix("kafka://")
}

/// The settings in `file`, or else the defaults, under the environment.
pub fn settings(file: Option<&Path>) -> standfast::Result<Config> {
    file.map_or_else(|| Config::new().with_env(), Config::from_file)
}

/// Resolves at SIGINT or SIGTERM. They are caught from this call on.
pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Catches SIGHUP from this call on. What it returns gives a job the settings that `read` then finds.
pub fn reloading(
    read: impl Fn() -> standfast::Result<Config> + Send + 'static,
) -> io::Result<impl FnOnce(Handle) -> BoxFuture<'static, ()>> {
    let mut hangups = signal(SignalKind::hangup())?;
    Ok(|job: Handle| {
        async move {
            while hangups.recv().await.is_some() {
                let config = read();
                if let Err(error) = async { job.reconfigure(config?).await }.await {
                    say(format_args!("the settings stay: {error}"));
                }
            }
        }
        .boxed()
    })
}

/// Tells of failures and changes on standard error.
pub fn narrate(event: &Event) {
    match event {
        Event::CheckpointStarted { .. } | Event::CheckpointCompleted(_) => {}
        Event::CheckpointAborted { .. } | Event::Recovered { .. } => {}
        Event::Protected { .. } | Event::Unprotected { .. } => {}
        event => say(event),
    }
}

/// Writes a line to standard error.
pub fn say(message: impl std::fmt::Display) {
    // Unlike `eprintln!`, this does not panic if nobody is listening.
    let _ = writeln!(io::stderr(), "{}{message}", Bar::eraser());
}

/// Kills each task's primary in turn, whenever the job is protected again, until it ends.
pub async fn kill_in_turn(job: Handle, period: Duration) -> standfast::Result<()> {
    let mut ticks = tokio::time::interval(period.max(Duration::from_millis(1)));
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    ticks.tick().await;
    let mut events = job.events();
    for turn in 0.. {
        ticks.tick().await;
        // Each kill aborts the checkpoint under way. If they take longer than the period, none
        // would ever complete.
        let mut starving = false;
        while let Some(Some(event)) = events.next().now_or_never() {
            starving |= matches!(event, Event::CheckpointAborted { .. });
            starving &= !matches!(event, Event::CheckpointCompleted(_));
        }
        if starving {
            job.checkpoint().await?;
        }
        job.protected().await?;
        let tasks = job.tasks().await?;
        let rollbacks = job.report().rollbacks;
        job.faults().kill_primary(tasks[turn % tasks.len()].clone()).await?;
        // A rollback undoes all since the last checkpoint. Without one between two kills, the job
        // would never get anywhere.
        if job.report().rollbacks > rollbacks {
            job.protected().await?;
            tokio::time::sleep(period).await;
            job.checkpoint().await?;
        }
    }
    Ok(())
}

/// Runs a program's `body`, and turns its error into one message and a failing exit code.
/// `RUST_LOG=debug` shows all of the library's log, and not only its warnings.
pub fn main(body: impl Future<Output = Outcome>) -> ExitCode {
    let filter =
        match std::env::var("RUST_LOG").ok().and_then(|level| level.parse::<LevelFilter>().ok()) {
            Some(level) => Targets::new().with_default(level),
            // The programs print events and errors themselves.
            None => Targets::new().with_target("standfast", LevelFilter::WARN).with_targets([
                ("standfast::driver::events", LevelFilter::OFF),
                ("standfast::driver::launch", LevelFilter::OFF),
                ("standfast::engine::coordinator::session", LevelFilter::OFF),
            ]),
        };
    tracing_subscriber::registry()
        .with(filter)
        .with(tracing_subscriber::fmt::layer().with_ansi(false).with_writer(io::stderr))
        .init();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(body)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            say(format_args!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}
