//! The sink behind an [`Output`](super::Output): committed batches, on their way to the application.
//!
//! With a store, a batch stays in the task's state until it is read, so a later run delivers it again.
//! A bookmark, written when the job or the reading ends, spares that run what has been read since the
//! last checkpoint.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::base::codec;
use crate::base::config::Config;
use crate::base::data::Data;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::failure::Failure;
use crate::base::sync::{Lane, Offer};
use crate::dataflow::endpoint::{
    BatchId, Bookmark, Bookmarks, Guarantee, Port, Records, Recovery, Sink,
};

/// What a batch costs beside its records, here and in the task's state.
const BATCH_BYTES: usize = 1024;

/// In a bookmark: all records of the batch.
const ALL: usize = usize::MAX;

#[derive(Default)]
struct Reading {
    bookmark: Bookmark,
    /// The task whose batch is being read. Its count is in [`Delivery::taken`].
    current: Option<usize>,
    /// Where the bookmark goes, and what is there.
    stored: Option<(Arc<dyn Bookmarks>, Bookmark)>,
    has_job_ended: bool,
}

/// What the handle and the sink share.
pub(crate) struct Delivery<T> {
    name: String,
    /// Each batch with how many of its records an earlier run has read, and the others.
    lane: Lane<(BatchId, usize, Vec<T>)>,
    /// The last batch of each task. A commit that is repeated, or comes from a deposed primary,
    /// delivers nothing.
    delivered: Mutex<BTreeMap<usize, BatchId>>,
    reading: Mutex<Reading>,
    /// How many records of the current batch have been read.
    pub(super) taken: AtomicUsize,
    stopping_bytes: AtomicUsize,
    /// How many batches the application has read to their end. With `u64::MAX`, no commit waits.
    read: watch::Sender<u64>,
    /// In a cluster the job outlives this process, so a commit waits until its batch is read.
    awaits_reader: AtomicBool,
    /// Whether a later run could deliver what this one does not.
    has_store: AtomicBool,
    is_dropped: AtomicBool,
}

impl<T> Delivery<T> {
    pub(super) fn new(name: &str) -> Self {
        let (delivered, reading, taken, stopping_bytes, awaits_reader, has_store, is_dropped) =
            Default::default();
        Self {
            name: name.to_owned(),
            lane: Lane::new(0),
            delivered,
            reading,
            taken,
            stopping_bytes,
            read: watch::Sender::new(0),
            awaits_reader,
            has_store,
            is_dropped,
        }
    }

    /// Notes that the current batch has been read, and gives the next. At the end there is none, or the
    /// error that ended the job.
    pub(super) fn poll_next(&self, cx: &mut Context<'_>) -> Poll<Result<Option<Vec<T>>>> {
        let mut reading = self.reading.lock();
        if let Some(task) = reading.current.take() {
            reading.bookmark.entry(task).and_modify(|(_, count)| *count = ALL);
            self.read.send_modify(|read| *read = read.saturating_add(1));
        }
        let Some((batch, skipped, records)) = ready!(self.lane.poll_pop(cx)) else {
            self.save(&mut reading);
            reading.stored = None;
            return Poll::Ready(self.lane.reason().map_or(Ok(None), Err));
        };
        reading.bookmark.insert(batch.task, (batch, skipped));
        reading.current = Some(batch.task);
        self.taken.store(skipped, Relaxed);
        Poll::Ready(Ok(Some(records)))
    }

    pub(crate) fn is_read(&self, batch: BatchId) -> bool {
        self.place_beside(batch).is_some_and(|place| place >= (batch, ALL))
    }

    /// How far the task of `batch` has been read. A bookmark may outlive its job's record.
    fn place_beside(&self, batch: BatchId) -> Option<(BatchId, usize)> {
        self.reading
            .lock()
            .bookmark
            .get(&batch.task)
            .copied()
            .filter(|(read, _)| read.job == batch.job)
    }

    /// The application will read no more.
    pub(super) fn abandon(&self) {
        self.is_dropped.store(true, SeqCst);
        self.read.send_replace(u64::MAX);
        self.save(&mut self.reading.lock());
        let is_configured = self.stopping_bytes.load(SeqCst) > 0;
        if is_configured && !self.has_store.load(SeqCst) {
            self.discard();
        }
    }

    fn discard(&self) {
        self.lane.abandon(Error::new(ErrorKind::Stopped, "the output was dropped"));
        self.lane.release(u64::MAX);
    }

    /// Writes the bookmark. While the job runs, its checkpoints say as much.
    fn save(&self, reading: &mut Reading) {
        let Reading { bookmark, current, stored: Some((store, saved)), has_job_ended: true } =
            reading
        else {
            return;
        };
        if let Some((_, count)) = current.and_then(|task| bookmark.get_mut(&task)) {
            *count = self.taken.load(Relaxed);
        }
        if bookmark != saved {
            match store.save(&self.name, bookmark) {
                Ok(()) => saved.clone_from(bookmark),
                Err(error) => {
                    tracing::warn!(%error, "the next run will repeat the last records of `{}`", self.name);
                }
            }
        }
    }
}

impl<T: Data> Port for Delivery<T> {
    fn configure(&self, config: &Config) {
        self.lane.set_limit(config.outbox_bytes / 2);
        self.awaits_reader.store(config.clustered().is_some(), Relaxed);
        self.has_store.store(config.store.is_some(), SeqCst);
        let tasks = config.operators.values().filter_map(|operator| operator.parallelism).max();
        let tokens = config.outbox_bytes * tasks.unwrap_or(1).max(config.parallelism);
        self.stopping_bytes.store(4 * (tokens + config.channel_bytes), SeqCst);
        if config.store.is_none() && self.is_dropped.load(SeqCst) {
            self.discard();
        }
    }

    fn resume(&self, bookmarks: Arc<dyn Bookmarks>) -> Result<()> {
        let (bookmark, mut reading) = (bookmarks.load(&self.name)?, self.reading.lock());
        (reading.stored, reading.bookmark) = (Some((bookmarks, bookmark.clone())), bookmark);
        Ok(())
    }

    fn complaint(&self) -> Option<String> {
        let is_full = self.is_dropped.load(SeqCst) && self.lane.is_full();
        is_full.then(|| {
            format!(
                "the output `{}` was dropped, so its records wait for a later run; to drop them, end \
                 the stream with `discard`",
                self.name
            )
        })
    }

    /// Makes room for all the tokens there can be, so that a stop does not wait for a reader.
    fn stopping(&self) {
        self.lane.set_limit(self.stopping_bytes.load(SeqCst));
        self.read.send_replace(u64::MAX);
    }

    fn close(&self, outcome: Option<&Error>) {
        let mut reading = self.reading.lock();
        reading.has_job_ended = true;
        self.save(&mut reading);
        drop(reading);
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
        let skipped = match self.place_beside(batch) {
            Some(place) if place >= (batch, ALL) => return Ok(()),
            Some((begun, count)) if begun == batch => count.min(records.len()),
            _ => 0,
        };
        let bytes = BATCH_BYTES + size_of_val(&records[..]) + codec::weigh(records);
        let mut waiting = Some((batch, skipped, records[skipped..].to_vec()));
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
