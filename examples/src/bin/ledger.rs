//! Posts payments to accounts and branches.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use standfast::{IterSource, Job, JsonLinesSource, Stream};
use standfast_examples::{cli, ledger};

/// Accepts each payment that leaves its account at zero or more, and totals them by branch.
#[derive(Parser)]
struct Arguments {
    /// JSON Lines files of payments, one source each [default: three made-up inputs]
    #[arg(long, value_name = "FILE", num_args = 1..)]
    input: Vec<PathBuf>,
    #[command(flatten)]
    flags: cli::Flags,
}

fn main() -> ExitCode {
    let Arguments { input, flags } = Arguments::parse();
    let job = Job::new("ledger");
    let file = |(number, path)| {
        job.source(&format!("payments-{number}"), flags.paced(JsonLinesSource::new(path)))
    };
    let sample = |number| {
        job.source(
            &format!("sample-{number}"),
            flags.paced(IterSource::new(ledger::sample(number, 1000))),
        )
    };
    let files = (1..).zip(input).map(file).reduce(Stream::merge);
    let payments = files.unwrap_or_else(|| sample(1).merge(sample(2)).merge(sample(3)));
    let postings = ledger::post(payments);
    cli::main(async {
        match flags.database() {
            Some(url) => insert(postings, url)?,
            None => flags.write(postings)?,
        }
        flags.run(job).await
    })
}

#[cfg(feature = "postgres")]
fn insert(postings: Stream<ledger::Posting>, url: &str) -> cli::Outcome {
    let columns = "id bigint, account text, branch text, amount bigint, accepted boolean, \
                   account_n bigint, balance numeric, branch_n bigint, branch_total numeric";
    postings.sink("output", standfast::PostgresSink::new(url, "ledger")?.create_table(columns));
    Ok(())
}

#[cfg(not(feature = "postgres"))]
fn insert(_: Stream<ledger::Posting>, _: &str) -> cli::Outcome {
    Err("a postgres:// output needs a build with `--features postgres`".into())
}
