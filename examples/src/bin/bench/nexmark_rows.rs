//! The result of a Nexmark query while its primaries are killed. The tests compare it with SQLite's.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use serde_json::Value;
use standfast::{Config, Data, Job, Key, Output, Stream, Update};
use standfast_examples::cli::{Outcome, kill_in_turn};
use standfast_examples::paced::{Paced, Schedule};

use crate::queries::{Events, Query, Results};

/// Each column as text.
type Row = Vec<String>;

/// The columns of a struct come in order of name.
fn flatten(value: &Value) -> Row {
    match value {
        Value::Array(items) => items.iter().flat_map(flatten).collect(),
        Value::Object(fields) => {
            BTreeMap::from_iter(fields).into_values().flat_map(flatten).collect()
        }
        Value::String(text) => vec![text.clone()],
        other => vec![other.to_string()],
    }
}

fn columns(value: impl serde::Serialize) -> Row {
    flatten(&serde_json::json!(value))
}

/// Rows that never change have no key.
struct Collect<'a>(&'a mut Option<Output<Update<Row, Row>>>);

impl Results for Collect<'_> {
    fn rows<T: Data>(self, rows: Stream<T>) {
        *self.0 = Some(rows.map(|row| Update::put(Row::new(), columns(row))).output("rows"));
    }

    fn updates<K: Key, V: Data>(self, updates: Stream<Update<K, V>>) {
        *self.0 = Some(
            updates
                .map(|it| Update { key: columns(it.key), value: it.value.map(columns) })
                .output("rows"),
        );
    }
}

/// Prints the rows that stand at the end, with tabs between their columns. q10 writes files to `folder`.
pub async fn print(config: Config, query: Query, events: Events, folder: &Path) -> Outcome {
    let (job, mut output) = (Job::new("nexmark"), None);
    let source = Paced::new(events, Schedule::new(Some(10_000)));
    query.run(&job, job.source("events", source), folder, Collect(&mut output))?;
    let running = job.start(config).await?;
    // A file sink that is killed more often than it can write a batch would never finish.
    let killing = kill_in_turn(running.handle(), Duration::from_millis(50));
    tokio::spawn(tokio::time::timeout(Duration::from_secs(3), killing));
    let (mut rows, mut table) = (Vec::new(), BTreeMap::new());
    if let Some(output) = output {
        for Update { key, value } in output.into_vec().await? {
            if key.is_empty() { rows.extend(value) } else { _ = table.insert(key, value) }
        }
    }
    let report = running.wait().await?;
    if report.failovers + report.rollbacks == 0 || report.late > 0 {
        return Err(format!("no primary was killed, or records were late: {report:?}").into());
    }
    rows.extend(table.into_iter().filter_map(|(key, value)| Some([key, value?].concat())));
    for row in rows {
        println!("{}", row.join("\t"));
    }
    Ok(())
}
