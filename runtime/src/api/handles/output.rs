//! Records that a job hands to the application.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use super::delivery::Delivery;
use crate::base::data::Data;
use crate::base::error::Result;

/// A job's committed output, as a [`Stream`](futures::Stream). See
/// [`Stream::output`](crate::Stream::output).
///
/// It ends when the job does, after one error if the job failed. If it is not read, the job slows
/// down and waits.
///
/// With a store no record is lost: what one run leaves unread, the next delivers. After a stop each
/// record comes once. After the death of the process, the last ones that were read may come again.
/// Without a store, dropping the output drops its records.
///
/// In a cluster, records come out on the node that has the sink's primary, at least once: a batch
/// counts as delivered when the record after its last is asked for. For exactly once, on any
/// node, use a [`Reader`](crate::Reader).
#[must_use = "a job waits for its output to be read"]
pub struct Output<T> {
    delivery: Arc<Delivery<T>>,
    batch: std::vec::IntoIter<T>,
    ended: bool,
}

impl<T: Data> Output<T> {
    pub(crate) fn new(name: &str) -> (Self, Arc<Delivery<T>>) {
        let (delivery, batch) = (Arc::new(Delivery::new(name)), Vec::new().into_iter());
        (Self { delivery: delivery.clone(), batch, ended: false }, delivery)
    }

    /// The next record. Cancel-safe.
    pub async fn next(&mut self) -> Option<Result<T>> {
        futures::StreamExt::next(self).await
    }

    /// All records until the job ends. Cancelling this drops them.
    ///
    /// # Errors
    /// The one that ended the job. To keep the records before it, use [`Self::next`].
    pub async fn into_vec(self) -> Result<Vec<T>> {
        futures::TryStreamExt::try_collect(self).await
    }
}

// No part of it is ever pinned.
impl<T> Unpin for Output<T> {}

impl<T> futures::Stream for Output<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        while !self.ended {
            if let Some(record) = self.batch.next() {
                // Only this handle writes the count.
                let taken = &self.delivery.taken;
                taken.store(taken.load(Relaxed) + 1, Relaxed);
                return Poll::Ready(Some(Ok(record)));
            }
            match ready!(self.delivery.poll_next(cx)) {
                Ok(Some(batch)) => self.batch = batch.into_iter(),
                end => {
                    self.ended = true;
                    return Poll::Ready(end.err().map(Err));
                }
            }
        }
        Poll::Ready(None)
    }
}

impl<T> Drop for Output<T> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // The last record may be the one that was being handled.
            let taken = &self.delivery.taken;
            taken.store(taken.load(Relaxed).saturating_sub(1), Relaxed);
        }
        self.delivery.abandon();
    }
}

impl<T> fmt::Debug for Output<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Output").finish_non_exhaustive()
    }
}
