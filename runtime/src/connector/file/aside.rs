//! Reading and parsing on another thread than the task's, which meanwhile works on the batch before.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::blocking;
use crate::base::data::Data;
use crate::base::failure::Failure;
use crate::dataflow::endpoint::Batch;

/// A reader that is lent to that thread for each batch.
#[derive(Debug)]
pub struct Aside<R>(Option<R>);

impl<R: Send + 'static> Aside<R> {
    pub(super) fn new(reader: R) -> Self {
        Self(Some(reader))
    }

    pub(super) async fn read<T: Data, P: Send + 'static>(
        &mut self,
        batch: &mut Batch<T>,
        read: fn(&mut R, &mut Batch<T>) -> Result<P, Failure>,
    ) -> Result<P, Failure> {
        let mut reader =
            self.0.take().ok_or_else(|| Failure::transient("an earlier read failed"))?;
        let mut lent = std::mem::replace(batch, Batch::new(0));
        let reading = blocking(move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| read(&mut reader, &mut lent)));
            Ok((outcome, reader, lent))
        });
        let (outcome, reader, lent) = reading.await?;
        (self.0, *batch) = (Some(reader), lent);
        // A panic in the user's `Deserialize` is the task's, and not an I/O error to be retried.
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }
}
