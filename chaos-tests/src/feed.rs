//! The source that stands in for a job's own.

use std::sync::Arc;

use standfast::{Batch, Data, Failure, Guarantee, Part, Source};

use crate::conditions::SharedConditions;

/// The input is given in about this many bursts, so that it lasts while the faults do.
const BURSTS: usize = 30;

pub(crate) struct Feed<T> {
    pub(crate) records: Arc<[T]>,
    pub(crate) conditions: SharedConditions,
}

impl<T: Data> Source for Feed<T> {
    type Record = T;
    type Position = usize;
    type Reader = usize;

    async fn open(&self, next: usize, _: Part) -> Result<usize, Failure> {
        Ok(next)
    }

    async fn read(&self, next: &mut usize, batch: &mut Batch<T>) -> Result<usize, Failure> {
        self.conditions.linger(6).await;
        let burst =
            self.conditions.now().random.usize(1..=2 * self.records.len().div_ceil(BURSTS) + 1);
        for record in self.records.iter().skip(*next).take(burst) {
            batch.push(record.clone());
            *next += 1;
        }
        if self.conditions.trips() {
            return Err(Failure::transient("an injected read error"));
        }
        if *next >= self.records.len() {
            batch.end();
        }
        Ok(*next)
    }

    fn is_bounded(&self) -> bool {
        true
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnce
    }
}
