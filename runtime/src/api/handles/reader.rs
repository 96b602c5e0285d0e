//! Output that any node can read, from an offset.

use futures::future::BoxFuture;
use std::fmt;
use std::sync::Arc;

use crate::api::router_cell::RouterCell;
use crate::base::codec::Packet;
use crate::base::data::Data;
use crate::base::error::Result;
use crate::dataflow::request::{Fetched, NewRequest, Operation, Read};
use crate::driver::Timeout;

/// A stream's committed records, numbered from 0, on any node. See
/// [`Stream::reader`](crate::Stream::reader).
///
/// The job keeps each record until it is [acknowledged](Self::acknowledge), up to
/// `limits.outbox_bytes`, and then slows down and waits. It does not finish before all are.
///
/// To handle each record exactly once, save the offset of the next in the same transaction as the
/// record's effects, and acknowledge afterwards. Whichever node takes over [seeks](Self::seek) to
/// the saved offset, and acknowledges that too. Read on one node at a time: every reader of one
/// name sees the same records.
///
/// ```
/// # use standfast::{Config, IterSource, Job};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> standfast::Result<()> {
/// # let job = Job::new("example");
/// let mut letters = job.source("all", IterSource::new('a'..='c')).reader("letters");
/// let running = job.start(Config::new()).await?;
///
/// # assert_eq!(letters.next().await?, Some((0, 'a')));
/// let mut saved = (1, "a".to_owned()); // What an earlier reader had done.
/// letters.seek(saved.0);
/// letters.acknowledge(saved.0).await?;
/// while let Some((offset, letter)) = letters.next().await? {
///     saved = (offset + 1, format!("{}{letter}", saved.1));
///     letters.acknowledge(saved.0).await?;
/// }
/// assert_eq!(saved.1, "abc");
/// running.wait().await?;
/// # Ok(())
/// # }
/// ```
#[must_use = "a job waits for its readers"]
pub struct Reader<T> {
    name: Arc<str>,
    router: RouterCell,
    /// The offset of the next record, unless that is simply the first that the job has.
    next: Option<u64>,
    fetched: std::vec::IntoIter<T>,
    /// It outlives a call that is cancelled.
    fetching: Option<BoxFuture<'static, Result<Packet>>>,
    acknowledged: u64,
}

impl<T: Data> Reader<T> {
    pub(crate) fn new(name: &str, router: RouterCell) -> Self {
        Self {
            name: name.into(),
            router,
            next: None,
            fetched: Vec::new().into_iter(),
            fetching: None,
            acknowledged: 0,
        }
    }

    /// Goes on from `offset`. Without this, it begins at the first record that is not acknowledged.
    pub fn seek(&mut self, offset: u64) {
        (self.next, self.fetched, self.fetching) = (Some(offset), Vec::new().into_iter(), None);
    }

    /// The next record, with its offset. There is none once the stream has ended, or the job has
    /// stopped on this node. Cancel-safe.
    ///
    /// # Errors
    /// [`Incompatible`](crate::ErrorKind::Incompatible) if the job no longer has this offset, or
    /// never had it. [`Busy`](crate::ErrorKind::Busy) if no more can come until some are
    /// acknowledged. Or the one that ended the job.
    pub async fn next(&mut self) -> Result<Option<(u64, T)>> {
        if self.fetched.len() == 0 {
            let read = Read::Output { from: self.next, acknowledged: self.acknowledged };
            let fetch = self.ask(Operation::Read(read), Timeout::Never);
            let found = self.fetching.get_or_insert_with(|| Box::pin(fetch)).await;
            self.fetching = None;
            let found = match (found, self.router.get().await?.outcome()) {
                (Err(_), Some(outcome)) => return outcome.clone().map(|()| None),
                (found, _) => found?,
            };
            let Fetched { first, records } = found.get::<Fetched<T>>()?.clone();
            (self.next, self.fetched) = (Some(first), records.into_iter());
        }
        let found = self.next.zip(self.fetched.next());
        self.next = self.next.map(|offset| offset + u64::from(found.is_some()));
        Ok(found)
    }

    /// Lets the job drop the records before `offset`. It takes a round trip to a standby, so call
    /// it once for many records.
    ///
    /// # Errors
    /// As those of an [`Ask`](crate::Ask). It can always be called again.
    pub async fn acknowledge(&mut self, offset: u64) -> Result<()> {
        if offset > self.acknowledged {
            self.ask(Operation::Acknowledge(offset), Timeout::Default).await?;
            (self.acknowledged, self.fetching) = (offset, None);
        }
        Ok(())
    }

    fn ask(
        &self,
        operation: Operation,
        timeout: Timeout,
    ) -> impl Future<Output = Result<Packet>> + use<T> {
        let (name, router) = (self.name.clone(), self.router.clone());
        async move { router.get().await?.ask(name, NewRequest::new(0, operation), timeout, true).await }
    }
}

impl<T> fmt::Debug for Reader<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader")
            .field("name", &self.name)
            .field("next", &self.next)
            .finish_non_exhaustive()
    }
}
