//! Records a second, from before the start until the job has ended.

use std::time::Instant;

use clap::value_parser;
use serde_json::{Value, json};
use standfast::{Config, Job, Key, Report, State};
use standfast_examples::cli::Outcome;

use crate::workload::{Numbers, Sums, Totals, memory_mib, splitmix64};

/// The shape of `keyed-sum`.
#[derive(Clone, Copy, clap::Args)]
pub struct KeyedSum {
    #[arg(long, default_value_t = 60_000_000, value_parser = value_parser!(u64).range(1..))]
    pub records: u64,
    #[arg(long, default_value_t = 1)]
    sources: usize,
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u64).range(1..))]
    keys: u64,
    /// Keys are text, like "customer-00001234"
    #[arg(long)]
    strings: bool,
    /// With --strings: of 40 bytes, and not 17
    #[arg(long, requires = "strings")]
    long: bool,
    /// Nine records in ten have the same key
    #[arg(long)]
    skewed: bool,
    /// So many keyed operators in a row
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u64).range(1..=500))]
    operators: u64,
}

impl KeyedSum {
    fn build<K: Key>(
        self,
        job: &Job,
        key_of: impl Fn(u64) -> K + Send + Sync + 'static,
    ) -> Box<dyn Fn() -> Sums> {
        let totals = Totals::new(|(_, sum): &(K, u64)| *sum);
        let numbers = job.source("numbers", Numbers { below: self.records, parallel: true });
        let mut stream = numbers.map(move |i| (key_of(i), i % 1000));
        for number in 1..=self.operators {
            let name = if number == 1 { "sum".to_owned() } else { format!("sum-{number}") };
            stream = stream.key_by(|(key, _)| key.clone()).stateful_map(
                &name,
                |(key, value), mut sum: State<u64>| {
                    *sum = sum.wrapping_add(value);
                    (key, *sum)
                },
            );
        }
        stream.sink("totals", totals.clone());
        Box::new(move || totals.committed())
    }

    /// On one node of several, only part of the records may be committed here.
    pub async fn run(self, config: Config, is_node: bool) -> Outcome<Value> {
        let (job, Self { records, keys, skewed, .. }) = (Job::new("keyed-sum"), self);
        let key_of =
            move |i: u64| if skewed && !i.is_multiple_of(10) { 0 } else { splitmix64(i) % keys };
        let committed = match self.strings {
            true if self.long => self
                .build(&job, move |i| format!("customer-of-the-northern-branch-{:08}", key_of(i))),
            true => self.build(&job, move |i| format!("customer-{:08}", key_of(i))),
            false => self.build(&job, key_of),
        };
        let config = config.operator_parallelism("numbers", self.sources);
        let start = Instant::now();
        let Report { checkpoints, .. } = job.start(config).await?.wait().await?;
        let records_per_s = (records as f64 / start.elapsed().as_secs_f64()) as u64;
        let (committed, checksum) = committed();
        if committed != records && !is_node {
            return Err(format!(
                "{committed} of {records} records were committed; is the store new?"
            )
            .into());
        }
        Ok(json!({
            "bench": "keyed-sum",
            "records": records,
            "committed": committed,
            "records_per_s": records_per_s,
            "checksum": checksum,
            "checkpoints": checkpoints,
            "peak_rss_mib": memory_mib("VmHWM:"),
        }))
    }
}
