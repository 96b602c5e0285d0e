//! What the workloads share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use standfast::{Batch, BatchId, Data, Failure, Part, Records, Recovery, Sink, Source};

pub fn splitmix64(i: u64) -> u64 {
    let z = i.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

/// A line of Linux's account of this process's memory.
pub fn memory_mib(label: &str) -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(label))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? / 1024)
}

/// The numbers below a limit, dealt out to the source's tasks.
pub struct Numbers {
    pub below: u64,
    pub parallel: bool,
}

impl Source for Numbers {
    type Record = u64;
    type Position = u64;
    type Reader = (u64, Part);

    async fn open(&self, given: u64, part: Part) -> Result<(u64, Part), Failure> {
        Ok((given, part))
    }

    async fn read(
        &self,
        (given, part): &mut (u64, Part),
        batch: &mut Batch<u64>,
    ) -> Result<u64, Failure> {
        let (step, before) = (part.count() as u64, batch.len());
        let mut next = *given * step + part.index() as u64;
        while next < self.below && !batch.is_full() {
            batch.push(next);
            next += step;
        }
        *given += (batch.len() - before) as u64;
        if next >= self.below {
            batch.end();
        }
        Ok(*given)
    }

    fn is_parallel(&self) -> bool {
        self.parallel
    }
}

/// How many records were committed, and the sum of their values.
pub type Sums = (u64, u64);

/// An exactly-once sink that keeps nothing but [`Sums`], and the time of its last commit.
#[derive(Clone)]
pub struct Totals<F> {
    value_of: F,
    tasks: Arc<Mutex<BTreeMap<usize, Committed>>>,
}

type Committed = (BatchId, Sums, Instant);

fn add(a: Sums, b: Sums) -> Sums {
    (a.0 + b.0, a.1.wrapping_add(b.1))
}

impl<F> Totals<F> {
    pub fn new(value_of: F) -> Self {
        Self { value_of, tasks: Arc::default() }
    }

    pub fn committed(&self) -> Sums {
        self.tasks.lock().values().map(|(_, sums, _)| *sums).fold((0, 0), add)
    }

    pub fn last_commit(&self) -> Option<Instant> {
        self.tasks.lock().values().map(|(.., at)| *at).max()
    }
}

impl<T: Data, F: Fn(&T) -> u64 + Send + Sync + 'static> Sink<T> for Totals<F> {
    type Writer = Sums;
    type Token = Sums;

    async fn open(&self, _: &Recovery) -> Result<Sums, Failure> {
        Ok((0, 0))
    }

    async fn write(&self, sums: &mut Sums, records: Records<T>) -> Result<(), Failure> {
        *sums = records.iter().map(|record| (1, (self.value_of)(record))).fold(*sums, add);
        Ok(())
    }

    async fn prepare(&self, sums: &mut Sums, _: BatchId) -> Result<Sums, Failure> {
        Ok(std::mem::take(sums))
    }

    async fn commit(&self, _: &mut Sums, batch: BatchId, token: &Sums) -> Result<(), Failure> {
        let mut tasks = self.tasks.lock();
        let before = tasks.get(&batch.task()).copied();
        if before.is_none_or(|(last, ..)| last < batch) {
            let sums = add(before.map_or((0, 0), |it| it.1), *token);
            tasks.insert(batch.task(), (batch, sums, Instant::now()));
        }
        Ok(())
    }
}
