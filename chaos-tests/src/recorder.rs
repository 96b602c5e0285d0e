//! The sink that stands in for a job's own: a transactional destination that keeps what it is
//! given, and notices when the rules of commit are broken.

use std::any::{Any, type_name};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use standfast::{BatchId, Data, Failure, Records, Recovery, Report, Sink, TransactionalTarget};

use crate::conditions::{SharedConditions, pause};

/// What the sinks of one run committed.
#[derive(Debug, Default)]
pub struct Outputs {
    pub(crate) sinks: BTreeMap<String, Box<dyn Any>>,
    pub(crate) report: Option<Report>,
}

impl Outputs {
    /// The records that `sink` committed, in the order of their commits.
    ///
    /// # Panics
    /// If [`Chaos::sink`](crate::Chaos::sink) was not called with this name and type.
    pub fn of<T: Data>(&self, sink: &str) -> &[T] {
        match self.sinks.get(sink).and_then(|records| records.downcast_ref::<Vec<T>>()) {
            Some(records) => records,
            None => panic!("no sink `{sink}` of `{}` was swapped in", type_name::<T>()),
        }
    }

    /// The job's record counts at its end.
    pub fn report(&self) -> Report {
        self.report.clone().unwrap_or_default()
    }
}

pub(crate) struct Books<T> {
    open: BTreeMap<BatchId, (Vec<T>, bool)>,
    committed: BTreeSet<BatchId>,
    pub(crate) visible: Vec<T>,
}

#[derive(Clone)]
pub(crate) struct Recorder<T> {
    pub(crate) books: Arc<Mutex<Books<T>>>,
    conditions: SharedConditions,
}

impl<T> Recorder<T> {
    pub(crate) fn new(conditions: SharedConditions) -> Self {
        let books =
            Books { open: BTreeMap::new(), committed: BTreeSet::new(), visible: Vec::new() };
        Self { books: Arc::new(Mutex::new(books)), conditions }
    }

    /// Runs `effect` as a remote call would: late, and perhaps failing before or after it.
    async fn remotely<R>(
        &self,
        effect: impl FnOnce(&mut Books<T>) -> Result<R, Failure>,
    ) -> Result<R, Failure> {
        let trip = || {
            if self.conditions.trips() {
                Err(Failure::transient("an injected error"))
            } else {
                Ok(())
            }
        };
        pause().await;
        while self.conditions.now().stalled_sink > 0 {
            self.conditions.linger(5).await;
        }
        trip()?;
        let outcome = effect(&mut self.books.lock())?;
        pause().await;
        trip().map(|()| outcome)
    }
}

fn gone(id: BatchId) -> Failure {
    Failure::fatal(format!("batch {id} was aborted, but is still in use"))
}

impl<T: Data> TransactionalTarget<T> for Recorder<T> {
    type Transaction = BatchId;

    async fn begin(&self, id: BatchId) -> Result<BatchId, Failure> {
        self.remotely(|books| Ok(books.open.insert(id, (Vec::new(), false)))).await.map(|_| id)
    }

    async fn write(&self, id: &mut BatchId, records: Records<T>) -> Result<(), Failure> {
        self.remotely(|books| {
            books.open.get_mut(id).ok_or(gone(*id))?.0.extend(records.iter().cloned());
            Ok(())
        })
        .await
    }

    async fn prepare(&self, id: BatchId) -> Result<(), Failure> {
        self.remotely(|books| books.open.get_mut(&id).map(|open| open.1 = true).ok_or(gone(id)))
            .await
    }

    async fn commit(&self, id: BatchId) -> Result<(), Failure> {
        self.conditions.now().committing = true;
        self.remotely(|books| {
            if books.committed.contains(&id) {
                return Ok(());
            }
            let (records, prepared) = books.open.remove(&id).ok_or(gone(id))?;
            let overtaken =
                books.committed.range(id..).next().is_some_and(|it| it.task() == id.task());
            if overtaken || !prepared {
                let broken = format!("batch {id} was committed out of order, or unprepared");
                self.conditions.now().violation = Some(broken);
            }
            books.committed.insert(id);
            books.visible.extend(records);
            Ok(())
        })
        .await
    }

    async fn in_doubt(&self) -> Result<Vec<BatchId>, Failure> {
        self.remotely(|books| Ok(books.open.keys().copied().collect())).await
    }

    async fn abort(&self, id: BatchId) -> Result<(), Failure> {
        self.remotely(|books| Ok(books.open.remove(&id))).await.map(drop)
    }
}

/// When a destination refuses a record.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Refusal {
    AtWrite,
    AtCommit,
}

/// A sink that holds records in its tokens, for a destination that will never take some of them.
pub(crate) struct Picky<T>(pub(crate) Recorder<T>, pub(crate) fn(&T) -> Option<Refusal>);

impl<T> Picky<T> {
    fn check<'a>(
        &'a self,
        records: impl Iterator<Item = &'a T>,
        when: Refusal,
    ) -> Result<(), Failure> {
        let refused = records.enumerate().filter(|(_, record)| (self.1)(record) == Some(when));
        // Two at most, so that a batch is also refused more than once.
        let refused: Vec<_> =
            refused.take(2).map(|(index, _)| (index, "it is not wanted")).collect();
        if refused.is_empty() { Ok(()) } else { Err(Failure::refused(refused)) }
    }
}

impl<T: Data> Sink<T> for Picky<T> {
    type Writer = Vec<T>;
    type Token = Vec<T>;

    async fn open(&self, _: &Recovery) -> Result<Vec<T>, Failure> {
        self.0.remotely(|_| Ok(Vec::new())).await
    }

    async fn write(&self, held: &mut Vec<T>, records: Records<T>) -> Result<(), Failure> {
        self.0.remotely(|_| self.check(records.iter(), Refusal::AtWrite)).await?;
        held.extend(records.iter().cloned());
        Ok(())
    }

    async fn prepare(&self, held: &mut Vec<T>, _: BatchId) -> Result<Vec<T>, Failure> {
        Ok(std::mem::take(held))
    }

    async fn commit(&self, _: &mut Vec<T>, id: BatchId, token: &Vec<T>) -> Result<(), Failure> {
        self.0.conditions.now().committing = true;
        let commit = |books: &mut Books<T>| {
            if !books.committed.contains(&id) {
                self.check(token.iter(), Refusal::AtCommit)?;
                books.committed.insert(id);
                books.visible.extend_from_slice(token);
            }
            Ok(())
        };
        self.0.remotely(commit).await
    }

    fn withdraw(&self, token: &Vec<T>, refused: &[usize]) -> Option<(Vec<T>, Vec<String>)> {
        let mut kept = token.clone();
        let texts =
            refused.iter().rev().map(|&index| serde_json::to_string(&kept.remove(index)).ok());
        let texts: Vec<_> = texts.collect::<Option<_>>()?;
        Some((kept, texts.into_iter().rev().collect()))
    }
}
