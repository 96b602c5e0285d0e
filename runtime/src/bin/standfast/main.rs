//! The `standfast` command.

mod output;
mod steering;
mod stores;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use clap::Parser;

use self::output::{Failure, plain};

/// Steers running Standfast jobs, backs them up, looks into their stores, and checks their settings.
#[derive(Parser)]
#[command(version)]
enum Command {
    #[command(flatten)]
    Steering(steering::Command),
    #[command(flatten)]
    Stores(stores::Command),
}

fn run(command: Command) -> Result<(), Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut out = BufWriter::new(io::stdout().lock());
    match command {
        Command::Steering(command) => runtime.block_on(steering::run(command, &mut out))?,
        Command::Stores(command) => runtime.block_on(stores::run(command, &mut out))?,
    }
    Ok(out.flush()?)
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        // A reader such as `head` has seen enough.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {}", plain(&error.to_string()));
            ExitCode::FAILURE
        }
    }
}
