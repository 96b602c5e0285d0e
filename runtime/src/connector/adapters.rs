//! Sinks for the usual kinds of destination.

use std::fmt;

use super::without;
use crate::base::codec;
use crate::base::data::Data;
use crate::base::failure::Failure;
use crate::dataflow::endpoint::{BatchId, Guarantee, RecordId, Records, Recovery, Sink};

type Done = Result<(), Failure>;

/// A destination with two-phase transactions. Wrap it in [`Transactional`].
pub trait TransactionalTarget<T>: Send + Sync + 'static {
    /// An open transaction.
    type Transaction: Send + 'static;

    /// Opens a transaction that is known by the name `id`.
    fn begin(&self, id: BatchId)
    -> impl Future<Output = Result<Self::Transaction, Failure>> + Send;
    /// Adds records to it, or adds none and says which are [refused](Failure::refused).
    fn write(
        &self,
        transaction: &mut Self::Transaction,
        records: Records<T>,
    ) -> impl Future<Output = Done> + Send;
    /// Makes it durable, but not visible.
    fn prepare(&self, transaction: Self::Transaction) -> impl Future<Output = Done> + Send;
    /// Makes it visible. This succeeds if it is committed already, and fails if it was aborted.
    fn commit(&self, id: BatchId) -> impl Future<Output = Done> + Send;
    /// The transactions that are neither committed nor aborted.
    fn in_doubt(&self) -> impl Future<Output = Result<Vec<BatchId>, Failure>> + Send;
    /// Aborts a transaction, unless it is committed or gone.
    fn abort(&self, id: BatchId) -> impl Future<Output = Done> + Send;
}

/// An exactly-once sink, for a [`TransactionalTarget`].
///
/// It does not ask [`Recovery::is_ahead`]: with an old copy of the store, or a savepoint, it cannot
/// tell that the destination holds later output. It then repeats records, and may use the id of a
/// committed transaction again.
///
/// ```
/// # use std::collections::BTreeMap;
/// # use std::sync::{Arc, Mutex};
/// # use standfast::{BatchId, Config, Failure, IterSource, Job, Records, block_on};
/// use standfast::{Transactional, TransactionalTarget};
///
/// /// Each prepared transaction, and whether it is committed.
/// #[derive(Clone, Default)]
/// struct Bank(Arc<Mutex<BTreeMap<BatchId, (u64, bool)>>>);
///
/// impl TransactionalTarget<u64> for Bank {
///     type Transaction = (BatchId, u64);
///
///     async fn begin(&self, id: BatchId) -> Result<(BatchId, u64), Failure> {
///         Ok((id, 0))
///     }
///     async fn write(&self, open: &mut (BatchId, u64), new: Records<u64>) -> Result<(), Failure> {
///         open.1 += new.iter().sum::<u64>();
///         Ok(())
///     }
///     async fn prepare(&self, (id, sum): (BatchId, u64)) -> Result<(), Failure> {
///         self.0.lock().unwrap().insert(id, (sum, false));
///         Ok(())
///     }
///     async fn commit(&self, id: BatchId) -> Result<(), Failure> {
///         self.0.lock().unwrap().get_mut(&id).ok_or(Failure::fatal("it was aborted"))?.1 = true;
///         Ok(())
///     }
///     async fn in_doubt(&self) -> Result<Vec<BatchId>, Failure> {
///         Ok(self.0.lock().unwrap().iter().filter(|(_, it)| !it.1).map(|(id, _)| *id).collect())
///     }
///     async fn abort(&self, id: BatchId) -> Result<(), Failure> {
///         self.0.lock().unwrap().retain(|other, it| *other != id || it.1);
///         Ok(())
///     }
/// }
///
/// let bank = Bank::default();
/// let job = Job::new("example");
/// job.source("numbers", IterSource::new(1..=3)).sink("bank", Transactional::new(bank.clone()));
/// block_on(block_on(job.start(Config::new()))?.wait())?;
/// assert_eq!(bank.0.lock().unwrap().values().filter(|it| it.1).map(|it| it.0).sum::<u64>(), 6);
/// # Ok::<(), standfast::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Transactional<D>(D);

impl<D> Transactional<D> {
    /// A sink that writes to `target`.
    pub fn new(target: D) -> Self {
        Self(target)
    }
}

impl<T: Data, D: TransactionalTarget<T>> Sink<T> for Transactional<D> {
    type Writer = Option<D::Transaction>;
    type Token = ();

    async fn open(&self, recovery: &Recovery) -> Result<Self::Writer, Failure> {
        for id in self.0.in_doubt().await? {
            if recovery.is_abandoned(&id) {
                self.0.abort(id).await?;
            }
        }
        Ok(None)
    }

    async fn write(&self, open: &mut Self::Writer, records: Records<T>) -> Done {
        let transaction = match open {
            Some(transaction) => transaction,
            None => open.insert(self.0.begin(records.batch()).await?),
        };
        self.0.write(transaction, records).await
    }

    async fn prepare(&self, open: &mut Self::Writer, _: BatchId) -> Done {
        match open.take() {
            Some(transaction) => self.0.prepare(transaction).await,
            None => Err(Failure::fatal("there is no open transaction to prepare")),
        }
    }

    async fn commit(&self, _: &mut Self::Writer, batch: BatchId, (): &()) -> Done {
        self.0.commit(batch).await
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnce
    }
}

/// A destination that shows records early, marked as unconfirmed, and can withdraw them. Wrap it
/// in [`Retracting`].
pub trait RetractingTarget<T>: Send + Sync + 'static {
    /// Shows records durably, marked with their batch and as unconfirmed; or shows none, and says
    /// which are [refused](Failure::refused). So a batch may be confirmed that has no record.
    fn append(&self, records: Records<T>) -> impl Future<Output = Done> + Send;
    /// Marks a batch as final. This succeeds if it is already, and fails if it was withdrawn.
    fn confirm(&self, batch: BatchId) -> impl Future<Output = Done> + Send;
    /// The batches that are shown but not confirmed.
    fn unconfirmed(&self) -> impl Future<Output = Result<Vec<BatchId>, Failure>> + Send;
    /// Withdraws or truncates a batch, unless it is confirmed or gone.
    fn retract(&self, batch: BatchId) -> impl Future<Output = Done> + Send;
}

/// A sink whose readers see records at once, and whose confirmed records are exactly once.
///
/// It does not ask [`Recovery::is_ahead`]: with an old copy of the store, or a savepoint, it cannot
/// tell that the destination holds later output. It then repeats records, and may use the id of a
/// confirmed batch again.
///
/// ```
/// # use std::collections::BTreeMap;
/// # use std::sync::{Arc, Mutex};
/// # use standfast::{BatchId, Config, Failure, IterSource, Job, Records, block_on};
/// use standfast::{Retracting, RetractingTarget};
///
/// /// Each batch that is shown, and whether it is confirmed.
/// #[derive(Clone, Default)]
/// struct Board(Arc<Mutex<BTreeMap<BatchId, (u64, bool)>>>);
///
/// impl RetractingTarget<u64> for Board {
///     async fn append(&self, new: Records<u64>) -> Result<(), Failure> {
///         self.0.lock().unwrap().entry(new.batch()).or_default().0 += new.iter().sum::<u64>();
///         Ok(())
///     }
///     async fn confirm(&self, id: BatchId) -> Result<(), Failure> {
///         self.0.lock().unwrap().get_mut(&id).ok_or(Failure::fatal("it was withdrawn"))?.1 = true;
///         Ok(())
///     }
///     async fn unconfirmed(&self) -> Result<Vec<BatchId>, Failure> {
///         Ok(self.0.lock().unwrap().iter().filter(|(_, it)| !it.1).map(|(id, _)| *id).collect())
///     }
///     async fn retract(&self, id: BatchId) -> Result<(), Failure> {
///         self.0.lock().unwrap().retain(|other, it| *other != id || it.1);
///         Ok(())
///     }
/// }
///
/// let board = Board::default();
/// let job = Job::new("example");
/// job.source("numbers", IterSource::new(1..=3)).sink("board", Retracting::new(board.clone()));
/// block_on(block_on(job.start(Config::new()))?.wait())?;
/// assert_eq!(board.0.lock().unwrap().values().filter(|it| it.1).map(|it| it.0).sum::<u64>(), 6);
/// # Ok::<(), standfast::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Retracting<D>(D);

impl<D> Retracting<D> {
    /// A sink that writes to `target`.
    pub fn new(target: D) -> Self {
        Self(target)
    }
}

impl<T: Data, D: RetractingTarget<T>> Sink<T> for Retracting<D> {
    type Writer = ();
    type Token = ();

    async fn open(&self, recovery: &Recovery) -> Done {
        for batch in self.0.unconfirmed().await? {
            if recovery.is_abandoned(&batch) {
                self.0.retract(batch).await?;
            }
        }
        Ok(())
    }

    async fn write(&self, (): &mut (), records: Records<T>) -> Done {
        self.0.append(records).await
    }

    async fn prepare(&self, (): &mut (), _: BatchId) -> Done {
        Ok(())
    }

    async fn commit(&self, (): &mut (), batch: BatchId, (): &()) -> Done {
        self.0.confirm(batch).await
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnce
    }
}

macro_rules! holding_sinks {
    ($($(#[$doc:meta])* $name:ident holds $item:ty, $guarantee:ident, |$records:ident| $items:expr, |$held:pat_param| $record:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Clone)]
        pub struct $name<F>(F);

        impl<F> $name<F> {
            /// A sink that hands each batch to `deliver`, once no failure can take it back. That
            /// may deliver nothing, and say which records are [refused](Failure::refused).
            pub fn new<T, Fut>(deliver: F) -> Self
            where
                F: Fn(Vec<$item>) -> Fut,
                Fut: Future<Output = Done>,
            {
                Self(deliver)
            }
        }

        impl<F> fmt::Debug for $name<F> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(stringify!($name))
            }
        }

        impl<T: Data, F, Fut> Sink<T> for $name<F>
        where
            F: Fn(Vec<$item>) -> Fut + Send + Sync + 'static,
            Fut: Future<Output = Done> + Send,
        {
            type Writer = Vec<$item>;
            type Token = Vec<$item>;

            async fn open(&self, _: &Recovery) -> Result<Self::Writer, Failure> {
                Ok(Vec::new())
            }

            async fn write(&self, held: &mut Self::Writer, $records: Records<T>) -> Done {
                held.extend($items);
                Ok(())
            }

            async fn prepare(&self, held: &mut Self::Writer, _: BatchId) -> Result<Self::Token, Failure> {
                Ok(std::mem::take(held))
            }

            async fn commit(&self, _: &mut Self::Writer, _: BatchId, token: &Self::Token) -> Done {
                if token.is_empty() { Ok(()) } else { (self.0)(token.clone()).await }
            }

            fn withdraw(&self, token: &Self::Token, refused: &[usize]) -> Option<(Self::Token, Vec<String>)> {
                Some(without(token, refused, |$held| codec::preview($record)))
            }

            fn guarantee(&self) -> Guarantee {
                Guarantee::$guarantee
            }
        }
    )*};
}

holding_sinks! {
    /// A sink for a destination without transactions. It holds records in its own state until
    /// they are safe, so nothing delivered is ever contradicted. A batch whose delivery is cut
    /// short by a failure is delivered again, identically.
    ///
    /// It does not ask [`Recovery::is_ahead`]: with an old copy of the store, or a savepoint, it cannot
    /// tell that the destination holds later output. It then delivers those records again.
    ///
    /// ```
    /// # use standfast::{Config, IterSource, Job, WriteAhead, block_on};
    /// let (sender, receiver) = std::sync::mpsc::channel();
    /// let sink = WriteAhead::new(move |batch: Vec<u64>| {
    ///     let sender = sender.clone();
    ///     async move { Ok(sender.send(batch)?) }
    /// });
    /// let job = Job::new("example");
    /// job.source("numbers", IterSource::new(1..=3)).sink("channel", sink);
    /// block_on(block_on(job.start(Config::new()))?.wait())?;
    /// assert_eq!(receiver.try_iter().flatten().collect::<Vec<_>>(), [1, 2, 3]);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    WriteAhead holds T, AtLeastOnce, |records| records.iter().cloned(), |record| record;

    /// A [`WriteAhead`] sink that gives each record a stable id. It is exactly once if the
    /// destination ignores an id that it has seen.
    ///
    /// It does not ask [`Recovery::is_ahead`]: with an old copy of the store, or a savepoint, it cannot
    /// tell that the destination holds later output. It then delivers those records again under
    /// new ids, and an old copy may give a new record an id that the destination has seen.
    Idempotent holds (RecordId, T), ExactlyOnce,
        |records| records.with_ids().map(|(id, record)| (id, record.clone())), |(_, record)| record;
}

/// Calls a function on each record as soon as the task's followers hold it.
pub(crate) struct Closure<F>(pub(crate) F);

impl<T: Data, F: Fn(T) + Send + Sync + 'static> Sink<T> for Closure<F> {
    type Writer = ();
    type Token = ();

    async fn open(&self, _: &Recovery) -> Done {
        Ok(())
    }

    async fn write(&self, (): &mut (), records: Records<T>) -> Done {
        let mut turn = std::time::Instant::now();
        for record in records.iter() {
            crate::base::blocking::during(|| (self.0)(record.clone()));
            // The function may be slow, and the thread has other work.
            if turn.elapsed() > std::time::Duration::from_micros(200) {
                tokio::task::yield_now().await;
                turn = std::time::Instant::now();
            }
        }
        Ok(())
    }

    async fn prepare(&self, (): &mut (), _: BatchId) -> Done {
        Ok(())
    }

    async fn commit(&self, (): &mut (), _: BatchId, (): &()) -> Done {
        Ok(())
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::AtLeastOnce
    }
}
