//! Nexmark queries, on events that are in memory before the clock starts.

use std::hash::BuildHasher;
use std::io::Write;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::quality::FixedState;
use parking_lot::Mutex;
use serde_json::{Value, json};
use standfast::{Config, Data, Job, Key, Stream, Update};
use standfast_examples::cli::Outcome;
use standfast_examples::nexmark::{Auction, Bid, Event, Events, Person, Query, Results, Total};

use crate::throughput::measure;
use crate::workload::{Sums, Totals, splitmix64};

const EVENTS_A_SECOND: usize = 10_000;

/// Leaves a way to count the rows that stand at the end, and to sum a hash of each one's [`Total`].
struct Answer<'a>(&'a mut Box<dyn Fn() -> Sums>);

impl Results for Answer<'_> {
    fn rows<T: Data + Total>(self, rows: Stream<T>) {
        let totals = Totals::new(|row: &T| splitmix64(row.total() as u64));
        rows.sink("rows", totals.clone());
        *self.0 = Box::new(move || totals.committed());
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
        updates.apply("rows", Totals::new(apply));
        *self.0 = Box::new(move || {
            let add = |(rows, sum): Sums, row: &u64| (rows + 1, sum.wrapping_add(*row));
            table.lock().values().flatten().fold((0, 0), add)
        });
    }
}

pub async fn run(config: Config, query: Query, count: usize) -> Outcome<Value> {
    let (job, folder) = (Job::new("nexmark"), tempfile::tempdir()?);
    // This copy keeps them from being freed while the clock runs.
    let events = Events::new(count, EVENTS_A_SECOND);
    let mut answer: Box<dyn Fn() -> Sums> = Box::new(Sums::default);
    query.run(&job, job.source("events", events.clone()), folder.path(), Answer(&mut answer))?;
    let (records_per_s, report) = measure(job, config, count as u64).await?;
    let (standing, checksum) = if query == Query::Q10 { (report.records_out, 0) } else { answer() };
    Ok(json!({
        "bench": "nexmark", "query": format!("{query:?}").to_lowercase(), "records_per_s": records_per_s,
        "rows": report.records_out, "standing": standing, "checksum": checksum,
    }))
}

/// Prints the events for the peers, each as its kind and its fields, with tabs between.
pub fn print(events: usize) -> Outcome {
    let mut out = std::io::BufWriter::new(std::io::stdout().lock());
    for event in Events::new(events, EVENTS_A_SECOND).iter() {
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
