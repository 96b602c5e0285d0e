//! The commands that work on stores, backups and settings files.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use standfast::Config;
use standfast::internal::{Archive, Copied, back_up, restore};

use crate::output::{Failure, Progress};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Copy a running or stopped job. A later copy to the same target takes only what is new
    Backup {
        /// A folder, or an s3:// URL
        store: PathBuf,
        /// An empty folder or s3:// URL, or an earlier backup of the store
        target: PathBuf,
        /// A node's settings, by which to reach it if it runs on another machine
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
    },
    /// Fill an empty store from a backup
    Restore {
        /// A folder, or an s3:// URL
        backup: PathBuf,
        /// A folder, or an s3:// URL
        store: PathBuf,
    },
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
pub(crate) struct Choice {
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

fn describe(Copied { checkpoint, files, bytes, .. }: Copied) -> String {
    format!("checkpoint {checkpoint}: copied {files} files of {bytes} bytes")
}

pub(crate) async fn run(command: Command, out: &mut impl Write) -> Result<(), Failure> {
    let mut progress = Progress::new();
    match command {
        Command::Backup { store, target, config } => {
            let config = config.map(Config::from_file).transpose()?;
            let copied =
                back_up(&store, &target, config.as_ref(), &mut |it| progress.now_and_then(it))
                    .await?;
            writeln!(out, "backed up {}; {} were there already", describe(copied), copied.reused)?;
        }
        Command::Restore { backup, store } => {
            let copied = restore(&backup, &store, &mut |it| progress.now_and_then(it)).await?;
            writeln!(out, "restored {}", describe(copied))?;
        }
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
                .dump::<Failure>(checkpoint.as_deref(), &operator, |row| writeln!(out, "{row}"))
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
    Ok(())
}
