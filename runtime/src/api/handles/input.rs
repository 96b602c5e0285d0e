//! Records that the application pushes into a job.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::Shared;

use super::pushed::Pushed;
use crate::api::router_cell::RouterCell;
use crate::base::codec;
use crate::base::data::{Data, LARGEST_RECORD_BYTES};
use crate::base::error::{Error, Result, fail};
use crate::base::sync::Offer;
use crate::driver::Router;
use crate::engine::coordinator::JobRequest;

/// A handle for pushing records into a job. See [`Job::input`](crate::Job::input).
///
/// Clones feed the same input. Only [`close`](Self::close) ends it. If every handle is dropped, as by a
/// panic or an early return, windows stay open for a later run, and the job's health says so. The handle
/// keeps records until they are durable, up to half of `limits.outbox_bytes`, and then
/// [`send`](Self::send) waits.
///
/// In a cluster every node may push. Each node's records arrive once and in order, and the handle
/// keeps them only until they are [acknowledged](Self::acknowledged). There the input ends only by
/// [`Self::close_everywhere`].
///
/// ```
/// # use standfast::{Config, Job};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> standfast::Result<()> {
/// # let job = Job::new("example");
/// let (input, numbers) = job.input::<u64>("numbers");
/// numbers.for_each("print", |number| println!("{number}"));
/// let running = job.start(Config::new()).await?;
/// for number in input.resume_at().await?..3 {
///     input.send(number).await?;
/// }
/// input.close();
/// assert_eq!(running.wait().await?.records_in, 3);
/// # Ok(())
/// # }
/// ```
pub struct Input<T> {
    open: Arc<Open<T>>,
    base: Shared<oneshot::Receiver<u64>>,
    router: RouterCell,
}

/// Notes when the last handle goes.
struct Open<T>(Arc<Pushed<T>>);

impl<T> Drop for Open<T> {
    fn drop(&mut self) {
        self.0.is_dropped.store(true, SeqCst);
    }
}

impl<T: Data> Input<T> {
    pub(crate) fn new(name: &str, router: RouterCell) -> (Self, Arc<Pushed<T>>) {
        let (pushed, base) = Pushed::new(name);
        let pushed = Arc::new(pushed);
        (Self { open: Arc::new(Open(pushed.clone())), base: base.shared(), router }, pushed)
    }

    fn offer(&self, record: T, cx: Option<&mut Context<'_>>) -> Result<(), SendError<T>> {
        let refuse = |record, kind| Err(SendError { record, kind, cause: None });
        let bytes = match codec::measure(&record) {
            Ok(bytes) if bytes <= LARGEST_RECORD_BYTES => bytes + size_of::<(T, usize)>(),
            Ok(_) => return refuse(record, SendErrorKind::TooLarge),
            Err(_) => return refuse(record, SendErrorKind::Unencodable),
        };
        match self.open.0.lane.offer(record, bytes, cx) {
            Offer::Accepted => Ok(()),
            Offer::Full(record) => refuse(record, SendErrorKind::Full),
            Offer::Closed(record) => Err(SendError {
                record,
                kind: SendErrorKind::Closed,
                cause: self.open.0.lane.reason(),
            }),
        }
    }

    /// Pushes a record, waiting for room. It is not durable yet; see [`Self::durable`].
    ///
    /// If this is cancelled, the record is dropped and was not pushed.
    pub async fn send(&self, record: T) -> Result<(), SendError<T>> {
        let mut waiting = Some(record);
        poll_fn(|cx| match waiting.take().map(|record| self.offer(record, Some(cx))) {
            Some(Err(SendError { record, kind: kind @ SendErrorKind::Full, .. })) => {
                if let Err(error) = self.router.check_caller() {
                    return Poll::Ready(Err(SendError { record, kind, cause: Some(error) }));
                }
                waiting = Some(record);
                Poll::Pending
            }
            outcome => Poll::Ready(outcome.unwrap_or(Ok(()))),
        })
        .await
    }

    /// Pushes a record if there is room now.
    pub fn try_send(&self, record: T) -> Result<(), SendError<T>> {
        self.offer(record, None)
    }

    /// Waits until no failover, and no death of this process, can lose a record that was pushed
    /// before this call. In a cluster that takes a round trip to a standby. In one process it is
    /// the same as [`Self::durable`]. Cancel-safe.
    pub async fn acknowledged(&self) -> Result<()> {
        self.router.check_caller()?;
        self.open.0.released().await.map(drop)
    }

    /// Waits until a checkpoint or a journal holds every record pushed before this call. Returns
    /// how many records that makes: over all runs, or in a cluster on this node in this run.
    /// Cancel-safe.
    pub async fn durable(&self) -> Result<u64> {
        self.router.check_caller()?;
        let count = self.open.0.released().await?;
        let Some(router) = self.cluster().await? else {
            return Ok(self.resume_at().await? + count);
        };
        if !router.is_journaled() {
            router.ask_coordinator(JobRequest::Checkpoint(None)).await?;
        }
        Ok(count)
    }

    /// How many records the job already held when it started. After a restart, push again from
    /// the record of this number, counting from 0. It waits for the job to start. Cancel-safe.
    ///
    /// # Errors
    /// In a cluster, where many nodes push. To retry there without doubling a record, ask a
    /// [`Service`](crate::Service) with a request key.
    pub async fn resume_at(&self) -> Result<u64> {
        if self.cluster().await?.is_some() {
            fail!(Request, "`resume_at` has no meaning in a cluster, where every node pushes");
        }
        let reason = || self.open.0.lane.reason().unwrap_or_else(Error::stopped);
        self.base.clone().await.map_err(|_| reason())
    }

    /// The job once it has started, if that is in a cluster.
    async fn cluster(&self) -> Result<Option<&Router>> {
        let started = self.router.get().await;
        Some(started).filter(|_| self.open.0.in_cluster.load(SeqCst)).transpose()
    }

    /// Ends the input, for all clones. Windows close, and a job whose inputs have all ended
    /// finishes. To go on in a later run, stop the job instead.
    ///
    /// In a cluster it only ends this node's pushing. See [`Self::close_everywhere`].
    pub fn close(&self) {
        self.open.0.lane.close();
    }

    /// As [`Self::close`], but in a cluster the input then ends for all nodes, after the records
    /// that were pushed here. Later pushes on other nodes fail.
    ///
    /// As in one process, the input opens again whenever the job starts from a checkpoint, which it
    /// also does for new settings. This node then ends it anew, if it is still there.
    pub async fn close_everywhere(&self) -> Result<()> {
        self.close();
        let Some(router) = self.cluster().await? else { return Ok(()) };
        self.acknowledged().await?;
        self.open.0.end_everywhere(router).await
    }
}

impl<T> Clone for Input<T> {
    fn clone(&self) -> Self {
        Self { open: self.open.clone(), base: self.base.clone(), router: self.router.clone() }
    }
}

impl<T> fmt::Debug for Input<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Input").finish_non_exhaustive()
    }
}

/// Why a record was not pushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendErrorKind {
    /// There is no room now. [`Input::send`] says this only to the job's own operators, which must not wait.
    Full,
    /// The input was closed, or the job is over.
    Closed,
    /// The record holds more than 16 MiB.
    TooLarge,
    /// The record is nested more than 64 levels deep, or refuses to serialise.
    Unencodable,
}

/// A record that was not pushed. If the job has failed, its message is the job's.
pub struct SendError<T> {
    record: T,
    kind: SendErrorKind,
    /// Why the job is over, if it is.
    cause: Option<Error>,
}

impl<T> SendError<T> {
    /// Why not.
    pub fn kind(&self) -> SendErrorKind {
        self.kind
    }

    /// The record.
    pub fn into_inner(self) -> T {
        self.record
    }
}

impl<T> fmt::Display for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(cause) = &self.cause {
            return cause.fmt(f);
        }
        f.write_str(match self.kind {
            SendErrorKind::Full => "the input is full",
            SendErrorKind::Closed => "the input is closed",
            SendErrorKind::TooLarge => "the record holds more than 16 MiB",
            SendErrorKind::Unencodable => "the record is nested over 64 deep, or cannot be encoded",
        })
    }
}

impl<T> fmt::Debug for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<T> std::error::Error for SendError<T> {}

impl<T> From<SendError<T>> for Error {
    fn from(error: SendError<T>) -> Self {
        let closed = error.kind == SendErrorKind::Closed;
        let kind = if closed { crate::ErrorKind::Stopped } else { crate::ErrorKind::Request };
        error.cause.clone().unwrap_or_else(|| Self::new(kind, error))
    }
}
