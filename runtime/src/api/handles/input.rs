//! Records that the application pushes into a job.

use std::fmt;
use std::future::poll_fn;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::Shared;
use parking_lot::Mutex;

use crate::base::codec;
use crate::base::config::Config;
use crate::base::data::{Data, LARGEST_RECORD_BYTES, Part};
use crate::base::error::{Error, Result};
use crate::base::failure::Failure;
use crate::base::sync::{Lane, Offer, Taken};
use crate::dataflow::endpoint::{Batch, Port, Source};

/// What the handles and the source share.
pub(crate) struct Pushed<T> {
    lane: Lane<T>,
    /// How many records earlier runs took. The lane numbers this run's from 0.
    base: OnceLock<u64>,
    opened: Mutex<Option<oneshot::Sender<u64>>>,
}

/// A handle for pushing records into a job. See [`Job::input`](crate::Job::input).
///
/// Clones feed the same input. When the last is dropped, or one is [closed](Self::close), the
/// input ends. The handle keeps records until they are durable, up to half of
/// `limits.outbox_bytes`, and then [`send`](Self::send) waits.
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
}

/// Ends the input when the last handle goes.
struct Open<T>(Arc<Pushed<T>>);

impl<T> Drop for Open<T> {
    fn drop(&mut self) {
        self.0.lane.close();
    }
}

impl<T: Data> Input<T> {
    pub(crate) fn new() -> (Self, Arc<Pushed<T>>) {
        let (opened, base) = oneshot::channel();
        let lane = Lane::new(Config::new().outbox_bytes / 2);
        let pushed =
            Arc::new(Pushed { lane, base: OnceLock::new(), opened: Mutex::new(Some(opened)) });
        (Self { open: Arc::new(Open(pushed.clone())), base: base.shared() }, pushed)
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
            Some(Err(SendError { record, kind: SendErrorKind::Full, .. })) => {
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

    /// Waits until a checkpoint or a journal holds every record pushed before this call. Returns
    /// how many records that makes, over all runs. Cancel-safe.
    pub async fn durable(&self) -> Result<u64> {
        let (lane, end) = (&self.open.0.lane, self.open.0.lane.end());
        let base = self.resume_at().await?;
        poll_fn(|cx| lane.poll_released(end, cx)).await.map(|()| base + end)
    }

    /// How many records the job already held when it started. After a restart, push again from
    /// the record of this number, counting from 0. It waits for the job to start. Cancel-safe.
    pub async fn resume_at(&self) -> Result<u64> {
        let reason = || self.open.0.lane.reason().unwrap_or_else(Error::stopped);
        self.base.clone().await.map_err(|_| reason())
    }

    /// Ends the input, for all clones. Windows close, and a job whose inputs have all ended
    /// finishes. To go on in a later run, stop the job instead.
    pub fn close(&self) {
        self.open.0.lane.close();
    }
}

impl<T> Clone for Input<T> {
    fn clone(&self) -> Self {
        Self { open: self.open.clone(), base: self.base.clone() }
    }
}

impl<T> fmt::Debug for Input<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Input").finish_non_exhaustive()
    }
}

impl<T: Data> Port for Pushed<T> {
    fn configure(&self, config: &Config) {
        self.lane.set_limit(config.outbox_bytes / 2);
    }

    fn stopping(&self) {}

    fn close(&self, outcome: Option<&Error>) {
        self.lane.abandon(outcome.cloned().unwrap_or_else(Error::stopped));
        self.opened.lock().take();
    }
}

pub(crate) struct Cursor {
    next: u64,
    /// Whether a checkpoint has been asked for since the last record.
    asked: bool,
}

impl<T: Data> Source for Arc<Pushed<T>> {
    type Record = T;
    type Position = u64;
    type Reader = Cursor;

    async fn open(&self, next: u64, _: Part) -> Result<Cursor, Failure> {
        let base = *self.base.get_or_init(|| next);
        if let Some(opened) = self.opened.lock().take() {
            let _ = opened.send(base);
        }
        Ok(Cursor { next, asked: false })
    }

    async fn read(&self, cursor: &mut Cursor, batch: &mut Batch<T>) -> Result<u64, Failure> {
        let base = self.base.get().copied().unwrap_or_default();
        let (from, room) = (cursor.next.saturating_sub(base), batch.room().1);
        let taken = poll_fn(|cx| self.lane.poll_read(from, room, !cursor.asked, cx)).await;
        cursor.asked = matches!(taken, Taken::Stuck);
        match taken {
            Taken::Items(records) => {
                cursor.next += records.len() as u64;
                records.into_iter().for_each(|record| batch.push(record));
            }
            Taken::Stuck => batch.request_checkpoint(),
            // A job that is over must not take its handle's closing for the end of input.
            Taken::Ended if self.lane.reason().is_some() => std::future::pending().await,
            Taken::Ended => batch.end(),
            Taken::Gone(first) => {
                let gap = first - from;
                return Err(Failure::fatal(format!("{gap} pushed records are no longer held")));
            }
        }
        Ok(cursor.next)
    }

    fn on_durable(&self, position: &u64, _: Part) {
        self.lane.release(self.base.get().map_or(0, |base| position.saturating_sub(*base)));
    }
}

/// Why a record was not pushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendErrorKind {
    /// There is no room now. Only [`Input::try_send`] says this.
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
