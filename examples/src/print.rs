//! A sink of JSON lines on standard output.
//!
//! A commit returns only when its lines are written, so a process that dies loses none. Its
//! successor, in another process, may print the last of them again.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use standfast::{BatchId, Data, Failure, Guarantee, Records, Recovery, Sink};

/// A pipe takes a write of this size whole, so a process that dies leaves no line torn.
const WHOLE_BYTES: usize = 4096;

#[derive(Default)]
pub(crate) struct Print {
    /// The last batch of each task that this process has printed.
    printed: Arc<Mutex<BTreeMap<usize, BatchId>>>,
}

fn print(mut lines: &str) -> io::Result<()> {
    while !lines.is_empty() {
        let fitting = lines[..lines.floor_char_boundary(WHOLE_BYTES)].rfind('\n');
        let end = fitting.or_else(|| lines.find('\n')).map_or(lines.len(), |last| last + 1);
        io::stdout().write_all(&lines.as_bytes()[..end])?;
        lines = &lines[end..];
    }
    Ok(())
}

impl<T: Data> Sink<T> for Print {
    type Writer = String;
    type Token = String;

    async fn open(&self, _: &Recovery) -> Result<String, Failure> {
        Ok(String::new())
    }

    async fn write(&self, lines: &mut String, records: Records<T>) -> Result<(), Failure> {
        for record in records.iter() {
            *lines += &serde_json::to_string(record).map_err(Failure::fatal)?;
            lines.push('\n');
        }
        Ok(())
    }

    async fn prepare(&self, lines: &mut String, _: BatchId) -> Result<String, Failure> {
        Ok(std::mem::take(lines))
    }

    async fn commit(&self, _: &mut String, batch: BatchId, lines: &String) -> Result<(), Failure> {
        let (printed, lines) = (self.printed.clone(), lines.clone());
        let printing = tokio::task::spawn_blocking(move || {
            let mut printed = printed.lock();
            if printed.get(&batch.task()).is_none_or(|last| *last < batch) {
                print(&lines).map_err(|error| Failure::fatal(error).context("standard output"))?;
                printed.insert(batch.task(), batch);
            }
            Ok(())
        });
        printing.await?
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::AtLeastOnce
    }
}
