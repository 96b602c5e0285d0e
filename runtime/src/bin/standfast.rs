//! The `standfast` command: looks into stores, and checks settings. It writes to neither.

use std::error::Error;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, Parser};
use standfast::internal::Archive;
use standfast::{Config, block_on};

/// Looks into the stores of Standfast jobs, and checks their settings.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// List the checkpoints and savepoints
    List {
        /// A folder, or an s3:// URL
        store: PathBuf,
    },
    /// Describe a checkpoint's tasks, as JSON
    Inspect(Choice),
    /// Read every checkpoint and the current journals, and check that they are whole
    Verify {
        /// A folder, or an s3:// URL
        store: PathBuf,
    },
    /// Print an operator's state, one line of JSON for each row
    Dump {
        #[command(flatten)]
        choice: Choice,
        /// The operator's name
        operator: String,
    },
    /// Check a settings file, under the STANDFAST_ variables
    Check {
        /// A TOML file
        file: PathBuf,
    },
}

#[derive(Args)]
struct Choice {
    /// A folder, or an s3:// URL
    store: PathBuf,
    /// A checkpoint's number, or a savepoint's name [default: the latest]
    #[arg(long, value_name = "WHICH")]
    checkpoint: Option<String>,
}

async fn open(store: &Path) -> standfast::Result<Archive> {
    let archive = Archive::open(store).await?;
    for warning in archive.warnings() {
        let _ = writeln!(io::stderr(), "warning: {warning}");
    }
    Ok(archive)
}

async fn run(command: Command, out: &mut impl Write) -> Result<(), Box<dyn Error>> {
    match command {
        Command::List { store } => {
            writeln!(out, "{:>10} {:>6} {:>14}  savepoints", "checkpoint", "tasks", "records in")?;
            for it in open(&store).await?.list().await? {
                let line = format!(
                    "{:>10} {:>6} {:>14}  {}",
                    it.id,
                    it.tasks,
                    it.records_in,
                    it.savepoints.join(" ")
                );
                writeln!(out, "{}", line.trim_end())?;
            }
        }
        Command::Inspect(Choice { store, checkpoint }) => {
            writeln!(out, "{:#}", open(&store).await?.inspect(checkpoint.as_deref()).await?)?;
        }
        Command::Verify { store } => {
            let whole = open(&store).await?.verify().await?;
            let (checkpoints, segments) = (whole.checkpoints, whole.segments);
            writeln!(out, "{checkpoints} checkpoints and {segments} journal segments are whole")?;
        }
        Command::Dump { choice: Choice { store, checkpoint }, operator } => {
            let archive = open(&store).await?;
            archive
                .dump::<Box<dyn Error>>(checkpoint.as_deref(), &operator, |row| {
                    writeln!(out, "{row}")
                })
                .await?;
        }
        Command::Check { file } => {
            standfast::internal::check(&Config::from_file(&file)?)?;
            writeln!(
                out,
                "{} is valid; operators' names are checked when the job starts",
                file.display()
            )?;
        }
    }
    Ok(out.flush()?)
}

fn main() -> ExitCode {
    match block_on(run(Command::parse(), &mut BufWriter::new(io::stdout().lock()))) {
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
            let _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::FAILURE
        }
    }
}
