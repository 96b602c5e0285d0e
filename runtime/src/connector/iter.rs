//! Records from memory.

use crate::base::data::{Data, Part};
use crate::base::failure::Failure;
use crate::dataflow::endpoint::{Batch, Guarantee, Source};

/// A source of records that are already in memory.
#[derive(Clone, Debug)]
pub struct IterSource<T>(Vec<T>);

impl<T: Data> IterSource<T> {
    /// Collects `records`.
    pub fn new(records: impl IntoIterator<Item = T>) -> Self {
        Self(records.into_iter().collect())
    }
}

impl<T: Data> Source for IterSource<T> {
    type Record = T;
    type Position = usize;
    type Reader = usize;

    async fn open(&self, next: usize, _: Part) -> Result<usize, Failure> {
        let held = self.0.len();
        let short =
            || Failure::fatal(format!("{next} records were read before, but it has {held}"));
        (next <= held).then_some(next).ok_or_else(short)
    }

    async fn read(&self, next: &mut usize, batch: &mut Batch<T>) -> Result<usize, Failure> {
        while let Some(record) = self.0.get(*next).filter(|_| !batch.is_full()) {
            batch.push(record.clone());
            *next += 1;
        }
        batch.report_progress(*next as u64, self.0.len() as u64);
        batch.ended = *next == self.0.len();
        Ok(*next)
    }

    fn is_bounded(&self) -> bool {
        true
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnce
    }
}
