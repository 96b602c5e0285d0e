//! The commands that ask a running job.

use std::io::Write;
use std::path::PathBuf;

use clap::{Args, Subcommand};
use standfast::Config;
use standfast::internal::{Console, Instruction, Reply};

use crate::output::{Failure, Progress, plain};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show a running job's health and tasks
    Status {
        #[command(flatten)]
        job: Job,
        /// Print all that the status page knows, as JSON
        #[arg(long)]
        json: bool,
    },
    /// Take a savepoint
    Savepoint {
        #[command(flatten)]
        job: Job,
        /// Its name
        name: String,
    },
    /// Change settings of the running job, on all nodes
    Set {
        #[command(flatten)]
        job: Job,
        /// Such as parallelism=4
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = setting)]
        changes: Vec<(String, String)>,
    },
    /// Have a node take no more requests, hand its tasks over, and leave
    Drain(Job),
    /// Print the state of one instance or key, as JSON
    Show(Instance),
    /// List the handlers that have waited longest, one line of JSON each
    Handlers(Job),
    /// Cancel the handler that an instance has under way
    Cancel(Instance),
    /// List the dead letters, one line of JSON each
    DeadLetters(Job),
    /// Try an actor's dead letters again
    Retry(Letters),
    /// Give an actor's dead letters up
    Discard(Letters),
}

#[derive(Args)]
pub(crate) struct Job {
    /// The job's store, if it runs on this machine. Otherwise tls://HOST:PORT of a node, with --config
    job: PathBuf,
    /// Which node, if several run on this machine
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Settings whose `cluster.tls` names the certificates to use
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct Instance {
    #[command(flatten)]
    job: Job,
    /// The actor or operator
    operator: String,
    /// The key, as JSON or as bare text
    #[arg(allow_negative_numbers = true)]
    key: String,
}

#[derive(Args)]
pub(crate) struct Letters {
    #[command(flatten)]
    job: Job,
    /// The actor that has them
    actor: String,
    /// Their ids
    #[arg(required_unless_present = "all")]
    ids: Vec<u64>,
    /// All that the actor has
    #[arg(long, conflicts_with = "ids")]
    all: bool,
}

fn setting(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("it has no `=`")?;
    Ok((key.trim().to_owned(), value.trim().trim_matches(['"', '\'']).to_owned()))
}

impl Job {
    /// Any node will do, unless the instruction `is_for_one`.
    async fn reach(self, is_for_one: bool) -> Result<Console, Failure> {
        let mut nodes = match self.job.to_str().and_then(|it| it.strip_prefix("tls://")) {
            Some(address) => {
                let config =
                    self.config.ok_or("tls:// needs --config, with the cluster's certificates")?;
                vec![Console::remote(&Config::from_file(config)?, Some(address)).await?]
            }
            None => Console::local(&self.job).await?,
        };
        let names = Vec::from_iter(nodes.iter().filter_map(Console::node)).join(", ");
        let is_any = !nodes.is_empty();
        nodes.retain(|it| self.node.is_none() || it.node() == self.node.as_deref());
        Err(match nodes.pop() {
            Some(node) if nodes.is_empty() || !is_for_one => return Ok(node),
            Some(_) => format!("several nodes run here; choose with --node among: {names}"),
            None if is_any => format!("no node of that name is here; there are: {names}"),
            None => format!("no job on this machine has the store {}", self.job.display()),
        }
        .into())
    }
}

pub(crate) async fn run(command: Command, out: &mut impl Write) -> Result<(), Failure> {
    let take = |Letters { job, actor, ids, .. }, retries| {
        (job, Instruction::TakeDeadLetters { actor, ids, retries })
    };
    let (job, instruction) = match command {
        Command::Status { job, json } => (job, Instruction::Status { json }),
        Command::Savepoint { job, name } => (job, Instruction::Savepoint(name)),
        Command::Set { job, changes } => (job, Instruction::Set(changes)),
        Command::Drain(job) => (job, Instruction::Drain),
        Command::Show(Instance { job, operator, key }) => {
            (job, Instruction::Show { operator, key })
        }
        Command::Handlers(job) => (job, Instruction::Handlers),
        Command::Cancel(Instance { job, operator, key }) => {
            (job, Instruction::Cancel { actor: operator, key })
        }
        Command::DeadLetters(job) => (job, Instruction::DeadLetters),
        Command::Retry(letters) => take(letters, true),
        Command::Discard(letters) => take(letters, false),
    };
    let mut node = job.reach(matches!(instruction, Instruction::Drain)).await?;
    let (mut progress, is_chatty) =
        (Progress::new(), matches!(instruction, Instruction::TakeDeadLetters { .. }));
    let show = |reply| {
        match reply {
            Reply::Line(line) => writeln!(out, "{}", plain(&line))?,
            Reply::Progress(step) if is_chatty => progress.now_and_then(&step),
            Reply::Progress(step) => progress.now(&step),
            Reply::Node(_) | Reply::Done(_) => {}
        }
        Ok(())
    };
    node.ask(&instruction, show).await
}
