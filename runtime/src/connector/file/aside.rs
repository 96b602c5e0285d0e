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
        // If this call is dropped, the batch keeps what it had.
        let mut lent = batch.rest();
        let reading = blocking(move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| read(&mut reader, &mut lent)));
            Ok((outcome, reader, lent))
        });
        let (outcome, reader, lent) = reading.await?;
        self.0 = Some(reader);
        batch.append(lent);
        // A panic in the user's `Deserialize` is the task's, and not an I/O error to be retried.
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, channel};

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_read_that_is_given_up_loses_no_earlier_record_and_is_an_error_to_the_next() {
        let read = |numbers: &mut Receiver<u8>, batch: &mut Batch<u8>| {
            Ok(numbers.recv().map(|it| batch.push(it))?)
        };
        let ((send, numbers), mut batch) = (channel(), Batch::new(1000));
        let mut reader = Aside::new(numbers);
        for number in [1, 2] {
            send.send(number).unwrap();
            reader.read(&mut batch, read).await.unwrap();
        }
        assert!(reader.read(&mut batch, read).now_or_never().is_none());
        assert!(reader.read(&mut batch, read).await.is_err());
        assert_eq!(Vec::from_iter(batch.records()), [&1, &2]);
    }
}
