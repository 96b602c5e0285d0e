//! Nexmark queries, on events that are in memory before the clock starts.

use std::hash::BuildHasher;
use std::io::Write;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use foldhash::quality::FixedState;
use parking_lot::Mutex;
use serde_json::{Value, json};
use standfast::{Config, Data, Job, Key, Stream, Update};
use standfast_examples::cli::Outcome;

use crate::queries::{Auction, Bid, Event, Events, Person, Query, Results, Total};

use crate::workload::{Sums, Totals, splitmix64};

const EVENTS_A_SECOND: usize = 10_000;

/// Which events to make.
#[derive(clap::Args)]
pub struct Input {
    #[arg(long, default_value_t = 2_000_000)]
    events: usize,
    /// How many fall into each second of event time
    #[arg(long, default_value_t = EVENTS_A_SECOND)]
    per_second: usize,
}

impl Input {
    pub fn events(&self) -> Events {
        Events::new(self.events, self.per_second.max(1))
    }
}

/// Leaves a way to count the rows that stand at the end, and to sum a hash of each one's [`Total`].
/// It also tells when the last was committed.
struct Answer<'a>(&'a mut Box<dyn Fn() -> (Sums, Option<Instant>)>);

impl Results for Answer<'_> {
    fn rows<T: Data + Total>(self, rows: Stream<T>) {
        let totals = Totals::new(|row: &T| splitmix64(row.total() as u64));
        rows.sink("rows", totals.clone());
        *self.0 = Box::new(move || (totals.committed(), totals.last_commit()));
    }

    fn updates<K: Key + Total, V: Data + Total>(self, updates: Stream<Update<K, V>>) {
        let table = Arc::new(Mutex::new(HashMap::default()));
        let rows = table.clone();
        let apply = move |Update { key, value }: &Update<K, V>| {
            let (id, mut rows) = (FixedState::default().hash_one(key), rows.lock());
            let row = value.as_ref().map(|value| splitmix64((key.total() + value.total()) as u64));
            rows.insert(id, row);
            0
        };
        let totals = Totals::new(apply);
        updates.apply("rows", totals.clone());
        *self.0 = Box::new(move || {
            let add = |(rows, sum): Sums, row: &u64| (rows + 1, sum.wrapping_add(*row));
            (table.lock().values().flatten().fold((0, 0), add), totals.last_commit())
        });
    }
}

pub async fn run(config: Config, query: Query, count: usize) -> Outcome<Value> {
    let (job, folder) = (Job::new("nexmark"), tempfile::tempdir()?);
    // This copy keeps them from being freed while the clock runs.
    let events = Events::new(count, EVENTS_A_SECOND);
    let mut answer: Box<dyn Fn() -> _> = Box::new(Default::default);
    query.run(&job, job.source("events", events.clone()), folder.path(), Answer(&mut answer))?;
    let start = Instant::now();
    let report = job.start(config).await?.wait().await?;
    let (end, (sums, last_commit)) = (Instant::now(), answer());
    // As with the peers, freeing the state is not counted.
    let records_per_s = (count as f64 / (last_commit.unwrap_or(end) - start).as_secs_f64()) as u64;
    let (standing, checksum) = if query == Query::Q10 { (report.records_out, 0) } else { sums };
    Ok(json!({
        "bench": "nexmark", "query": format!("{query:?}").to_lowercase(), "records_per_s": records_per_s,
        "rows": report.records_out, "standing": standing, "checksum": checksum,
    }))
}

/// Prints the events for the peers, each as its kind and its fields, with tabs between.
pub fn print(events: &Events) -> Outcome {
    let mut out = std::io::BufWriter::new(std::io::stdout().lock());
    for event in events.iter() {
        match event {
            Event::Person(Person { id, name, city, state, time }) => {
                writeln!(out, "person\t{time}\t{name}\t{city}\t{state}\t{id}")
            }
            Event::Auction(it @ Auction { id, item, description, time, extra, .. }) => {
                let Auction { initial_bid, reserve, expires, seller, category, .. } = it;
                write!(out, "auction\t{time}\t{item}\t{description}\t{extra}\t{id}\t")?;
                writeln!(out, "{initial_bid}\t{reserve}\t{expires}\t{seller}\t{category}")
            }
            Event::Bid(Bid { auction, bidder, price, channel, url, time, extra }) => {
                writeln!(
                    out,
                    "bid\t{time}\t{channel}\t{url}\t{extra}\t{auction}\t{bidder}\t{price}"
                )
            }
        }?;
    }
    Ok(out.flush()?)
}
