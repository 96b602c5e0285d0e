//! The records that were pushed in this process, on their way to their task.
//!
//! In one process the task reads them as from any source. In a cluster they are sent to it, a
//! batch at a time, so that they stay in order.

use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::BoxFuture;
use parking_lot::Mutex;

use crate::api::running::Feeder;
use crate::base::config::Config;
use crate::base::data::{Data, Part};
use crate::base::error::{Error, Result};
use crate::base::failure::Failure;
use crate::base::sync::{Lane, Taken};
use crate::dataflow::endpoint::{Batch, Guarantee, Port, Source};
use crate::dataflow::request::{NewRequest, Operation};
use crate::driver::{Router, Timeout};

/// What the handles and the source share.
pub(crate) struct Pushed<T> {
    pub(super) name: Arc<str>,
    pub(super) lane: Lane<T>,
    /// How many records earlier runs took. The lane numbers this run's from 0.
    base: OnceLock<u64>,
    opened: Mutex<Option<oneshot::Sender<u64>>>,
    pub(super) in_cluster: AtomicBool,
    /// Whether the application has no handle left.
    pub(super) is_dropped: AtomicBool,
    batch_bytes: AtomicUsize,
    acknowledged: AtomicU64,
}

impl<T: Data> Pushed<T> {
    /// The receiver gets the base, when the source is first opened.
    pub(super) fn new(name: &str) -> (Self, oneshot::Receiver<u64>) {
        let ((opened, base), lane) =
            (oneshot::channel(), Lane::new(Config::new().outbox_bytes / 2));
        let (in_cluster, is_dropped, batch_bytes, acknowledged) = Default::default();
        let (name, opened) = (name.into(), Mutex::new(Some(opened)));
        (
            Self {
                name,
                lane,
                base: OnceLock::new(),
                opened,
                in_cluster,
                is_dropped,
                batch_bytes,
                acknowledged,
            },
            base,
        )
    }

    /// Waits until the lane has let go of all that is in it now. Returns how many that makes.
    pub(super) async fn released(&self) -> Result<u64> {
        let end = self.lane.end();
        poll_fn(|cx| self.lane.poll_released(end, cx)).await.map(|()| end)
    }

    pub(super) async fn end_everywhere(&self, router: &Router) -> Result<()> {
        router
            .ask(self.name.clone(), NewRequest::new(0, Operation::End), Timeout::Default, true)
            .await
            .map(drop)
    }
}

impl<T: Data> Feeder for Pushed<T> {
    fn feed(self: Arc<Self>, router: Arc<Router>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let (mut next, most_bytes) = (0, self.batch_bytes.load(SeqCst));
            while let Taken::Items(records) =
                poll_fn(|cx| self.lane.poll_read(next, most_bytes, false, cx)).await
            {
                next += records.len() as u64;
                let sent =
                    router.ask(self.name.clone(), NewRequest::push(records), Timeout::Never, true);
                if let Err(error) = sent.await {
                    return self.lane.abandon(error);
                }
                self.acknowledged.store(next, SeqCst);
                self.lane.release(next);
            }
        })
    }

    fn flush(self: Arc<Self>) -> BoxFuture<'static, ()> {
        self.lane.close();
        async move { drop(self.released().await) }.boxed()
    }

    fn unacknowledged(&self) -> (&str, u64) {
        (&self.name, self.lane.end() - self.acknowledged.load(SeqCst))
    }
}

impl<T: Data> Port for Pushed<T> {
    fn configure(&self, config: &Config) {
        self.lane.set_limit(config.outbox_bytes / 2);
        self.in_cluster.store(config.clustered().is_some(), SeqCst);
        self.batch_bytes.store(config.batch_bytes(), SeqCst);
    }

    fn complaint(&self) -> Option<String> {
        let waits =
            self.is_dropped.load(SeqCst) && !self.in_cluster.load(SeqCst) && !self.lane.is_closed();
        waits.then(|| {
            format!(
                "the input `{}` was dropped without `close`, so the job waits for more of it; call \
                 `close` to end an input, or stop the job to go on in a later run",
                self.name
            )
        })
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
        if self.in_cluster.load(SeqCst) {
            return std::future::pending().await;
        }
        let base = self.base.get().copied().unwrap_or_default();
        let (from, room) = (cursor.next.saturating_sub(base), batch.room().1);
        let taken = poll_fn(|cx| self.lane.poll_read(from, room, !cursor.asked, cx)).await;
        cursor.asked = matches!(taken, Taken::Stuck);
        match taken {
            Taken::Items(records) => {
                cursor.next += records.len() as u64;
                for record in records {
                    batch.push(record);
                }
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

    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnce
    }

    fn on_durable(&self, position: &u64, _: Part) {
        if !self.in_cluster.load(SeqCst) {
            self.lane.release(self.base.get().map_or(0, |base| position.saturating_sub(*base)));
        }
    }
}
