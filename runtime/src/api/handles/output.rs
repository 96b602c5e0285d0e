//! Records that a job hands to the application.

use std::collections::BTreeMap;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::base::codec;
use crate::base::config::Config;
use crate::base::data::Data;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::failure::Failure;
use crate::base::sync::{Lane, Offer};
use crate::dataflow::endpoint::{BatchId, Guarantee, Port, Records, Recovery, Sink};

/// What the handle and the sink share.
pub(crate) struct Delivery<T> {
    lane: Lane<Vec<T>>,
    /// The last batch of each task. A commit that is repeated, or comes from a deposed primary,
    /// delivers nothing.
    delivered: Mutex<BTreeMap<usize, BatchId>>,
    stopping_bytes: AtomicUsize,
    /// How many batches the application has read to their end.
    read: watch::Sender<u64>,
    /// In a cluster the job outlives this process, so a commit waits until its batch is read.
    awaits_reader: AtomicBool,
}

/// A job's committed output, as a [`Stream`](futures::Stream). See
/// [`Stream::output`](crate::Stream::output).
///
/// It ends when the job does, after one error if the job failed. If it is not read, the job slows
/// down and waits. If it is dropped, the records are.
///
/// In a cluster, records come out on the node that has the sink's primary, at least once: a batch
/// counts as delivered when the record after its last is asked for. For exactly once, on any
/// node, use a [`Reader`](crate::Reader).
#[must_use = "dropping an output drops its records"]
pub struct Output<T> {
    delivery: Arc<Delivery<T>>,
    batch: std::vec::IntoIter<T>,
    batches: u64,
    ended: bool,
}

impl<T: Data> Output<T> {
    pub(crate) fn new() -> (Self, Arc<Delivery<T>>) {
        let delivery = Arc::new(Delivery {
            lane: Lane::new(0),
            delivered: Mutex::default(),
            stopping_bytes: AtomicUsize::new(0),
            read: watch::Sender::new(0),
            awaits_reader: AtomicBool::new(false),
        });
        let batch = Vec::new().into_iter();
        (Self { delivery: delivery.clone(), batch, batches: 0, ended: false }, delivery)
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
                return Poll::Ready(Some(Ok(record)));
            }
            self.delivery.read.send_replace(self.batches);
            match ready!(self.delivery.lane.poll_pop(cx)) {
                Some(batch) => (self.batch, self.batches) = (batch.into_iter(), self.batches + 1),
                None => {
                    self.ended = true;
                    return Poll::Ready(self.delivery.lane.reason().map(Err));
                }
            }
        }
        Poll::Ready(None)
    }
}

impl<T> Drop for Output<T> {
    fn drop(&mut self) {
        self.delivery.lane.abandon(Error::new(ErrorKind::Stopped, "the output was dropped"));
        self.delivery.lane.release(u64::MAX);
        self.delivery.read.send_replace(u64::MAX);
    }
}

impl<T> fmt::Debug for Output<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Output").finish_non_exhaustive()
    }
}

impl<T: Data> Port for Delivery<T> {
    fn configure(&self, config: &Config) {
        self.lane.set_limit(config.outbox_bytes / 2);
        self.awaits_reader.store(config.clustered().is_some(), Relaxed);
        let tasks = config.operators.values().filter_map(|operator| operator.parallelism).max();
        let tokens = config.outbox_bytes * tasks.unwrap_or(1).max(config.parallelism);
        self.stopping_bytes.store(4 * (tokens + config.channel_bytes), Relaxed);
    }

    /// Makes room for all the tokens there can be, so that a stop does not wait for a reader.
    fn stopping(&self) {
        self.lane.set_limit(self.stopping_bytes.load(Relaxed));
    }

    fn close(&self, outcome: Option<&Error>) {
        match outcome {
            Some(error) => self.lane.abandon(error.clone()),
            None => self.lane.close(),
        }
    }
}

impl<T: Data> Sink<T> for Arc<Delivery<T>> {
    type Writer = Vec<T>;
    type Token = Vec<T>;

    async fn open(&self, _: &Recovery) -> Result<Vec<T>, Failure> {
        Ok(Vec::new())
    }

    async fn write(&self, held: &mut Vec<T>, records: Records<T>) -> Result<(), Failure> {
        held.extend(records.iter().cloned());
        Ok(())
    }

    async fn prepare(&self, held: &mut Vec<T>, _: BatchId) -> Result<Vec<T>, Failure> {
        Ok(std::mem::take(held))
    }

    async fn commit(
        &self,
        _: &mut Vec<T>,
        batch: BatchId,
        records: &Vec<T>,
    ) -> Result<(), Failure> {
        let bytes = size_of_val(&records[..]) + codec::weigh(records);
        let mut waiting = Some(records.clone());
        poll_fn(|cx| {
            let mut delivered = self.delivered.lock();
            let is_new = delivered.get(&batch.task).is_none_or(|last| *last < batch);
            match waiting.take().filter(|_| is_new).map(|all| self.lane.offer(all, bytes, Some(cx)))
            {
                Some(Offer::Full(records)) => waiting = Some(records),
                Some(Offer::Accepted | Offer::Closed(_)) => {
                    delivered.insert(batch.task, batch);
                }
                None => {}
            }
            if waiting.is_some() { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
        if self.awaits_reader.load(Relaxed) {
            let end = self.lane.end();
            self.read.subscribe().wait_for(|&read| read >= end).await?;
        }
        Ok(())
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnceInProcess
    }
}
