//! Posts payments to accounts and branches.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use standfast::{IterSource, Job, JsonLinesSource, Stream};
use standfast_examples::{cli, ledger};

/// Accepts each payment that leaves its account at zero or more, and totals them by branch.
#[derive(Parser)]
struct Arguments {
    /// JSON Lines files of payments, or kafka://HOST:PORT/TOPIC, one source each [default: three made-up inputs]
    #[arg(long, value_name = "FILE", num_args = 1..)]
    input: Vec<PathBuf>,
    #[command(flatten)]
    flags: cli::Flags,
}

fn main() -> ExitCode {
    let Arguments { input, flags } = Arguments::parse();
    let job = Job::new("ledger");
    let source = |(number, path): (u32, PathBuf)| {
        let name = format!("payments-{number}");
        match cli::kafka_url(&path) {
            Some(url) => kafka::read(&job, &name, url, &flags),
            None => Ok(job.source(&name, flags.paced(JsonLinesSource::new(path)))),
        }
    };
    let sample = |number| {
        job.source(
            &format!("sample-{number}"),
            flags.paced(IterSource::new(ledger::sample(number, 1000))),
        )
    };
    let inputs: cli::Outcome<Vec<_>> = (1..).zip(input).map(source).collect();
    let samples = || sample(1).merge(sample(2)).merge(sample(3));
    let payments = inputs.map(|all| all.into_iter().reduce(Stream::merge).unwrap_or_else(samples));
    cli::main(async {
        let postings = ledger::post(payments?);
        match (flags.database(), flags.topic()) {
            (Some(url), _) => insert(postings, url)?,
            (_, Some(url)) => kafka::write(postings, url)?,
            _ => flags.write(postings)?,
        }
        flags.run(job).await
    })
}

#[cfg(feature = "kafka")]
mod kafka {
    use standfast::Kafka;

    use super::*;

    fn parse(url: &str) -> cli::Outcome<(Kafka, &str)> {
        let parts = url
            .split_once('/')
            .filter(|(brokers, topic)| brokers.contains(':') && !topic.is_empty());
        let (brokers, topic) =
            parts.ok_or_else(|| format!("kafka://{url} is not like kafka://HOST:PORT/TOPIC"))?;
        Ok((Kafka::new(brokers), topic.trim_end_matches('/')))
    }

    pub fn read(
        job: &Job,
        name: &str,
        url: &str,
        flags: &cli::Flags,
    ) -> cli::Outcome<Stream<ledger::Payment>> {
        let (kafka, topic) = parse(url)?;
        Ok(job.source(name, flags.paced(kafka.source(topic))))
    }

    pub fn write(postings: Stream<ledger::Posting>, url: &str) -> cli::Outcome {
        let (kafka, topic) = parse(url)?;
        postings.sink("output", kafka.sink(topic).key(|it: &ledger::Posting| it.branch.clone()));
        Ok(())
    }
}

#[cfg(not(feature = "kafka"))]
mod kafka {
    use super::*;

    const MISSING: &str = "a kafka:// URL needs a build with `--features kafka`";

    pub fn read(
        _: &Job,
        _: &str,
        _: &str,
        _: &cli::Flags,
    ) -> cli::Outcome<Stream<ledger::Payment>> {
        Err(MISSING.into())
    }

    pub fn write(_: Stream<ledger::Posting>, _: &str) -> cli::Outcome {
        Err(MISSING.into())
    }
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
