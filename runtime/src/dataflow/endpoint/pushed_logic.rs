//! The head of an input's task. In a cluster its source is silent, and the records come as
//! questions from every node.

use standfast_replication::invariant;

use super::{Source, SourceLogic};
use crate::base::error::{Result, fail};
use crate::base::time::Timestamp;
use crate::dataflow::flow::{Chunk, Outlet};
use crate::dataflow::logic::{
    Answer, Callers, Consumed, IoContext, KeepRecord, Logic, LogicStatus, RewriteMark, Served, Turn,
};
use crate::dataflow::question::{Question, Wish};
use crate::dataflow::signature::Signature;
use crate::dataflow::state::AnyTable;

pub(crate) struct PushedLogic<S: Source> {
    source: SourceLogic<S>,
    callers: Callers<()>,
    /// Whether pushes were served that are not in the backlog yet.
    has_served: bool,
}

impl<S: Source<Position = u64>> PushedLogic<S> {
    pub(crate) fn new(source: SourceLogic<S>) -> Self {
        Self { source, callers: Callers::new(), has_served: false }
    }

    fn take(&mut self, question: &Question, now: Timestamp) -> Result<Served> {
        let is_known =
            || self.callers.is_stale(question) || self.callers.recall(question).is_some();
        let records = match &question.wish {
            Wish::Push(_) if is_known() => return Ok(Served::with(())),
            Wish::Push(records) => Some(question.unpack::<Vec<S::Record>>(records)?),
            Wish::End => None,
            _ => fail!(Request, "it takes records, and nothing else"),
        };
        self.has_served = true;
        match (records, self.source.next_batch().filter(|(batch, _)| !batch.ended)) {
            (Some(_), None) => fail!(Stopped, "the input was closed, by `close_everywhere`"),
            (Some(_), Some((batch, _))) if batch.is_full() => return Ok(Served::NotYet),
            (Some(records), Some((batch, position))) => {
                records.iter().for_each(|record| batch.push(record.clone()));
                *position += records.len() as u64;
                self.callers.keep(question, 0, (), now);
            }
            (None, open) => open.into_iter().for_each(|(batch, _)| batch.end()),
        }
        Ok(Served::with(()))
    }
}

impl<S: Source<Position = u64>> Logic for PushedLogic<S> {
    fn table(&mut self, index: usize) -> Option<&mut dyn AnyTable> {
        self.source.table(0).into_iter().chain(self.callers.tables()).nth(index)
    }

    fn outlet(&mut self) -> &mut dyn Outlet {
        self.source.outlet()
    }

    fn consume(&mut self, chunk: &Chunk, limit: usize, turn: &mut Turn<'_>) -> Result<Consumed> {
        self.source.consume(chunk, limit, turn)
    }

    fn describe(&self, chunk: &Chunk) -> String {
        self.source.describe(chunk)
    }

    fn drive(&mut self, io: &mut IoContext<'_>) -> Result<LogicStatus> {
        let status = self.source.drive(io)?;
        let is_left = std::mem::take(&mut self.has_served) && self.source.holds_batch();
        invariant!(!is_left, "pushed records are in the entry that acknowledges them");
        Ok(status)
    }

    fn answer(&mut self, answer: Answer) {
        self.source.answer(answer);
    }

    fn serve(&mut self, question: &Question, has_backlog: bool, turn: &mut Turn<'_>) -> Served {
        if has_backlog {
            return Served::NotYet;
        }
        self.take(question, turn.now).unwrap_or_else(|error| Served::Done(Err(error)))
    }

    fn restart(&mut self, published: bool, stored: Option<&Signature>) {
        self.source.restart(published, stored);
    }

    fn sift(&self, chunk: &Chunk, keep: KeepRecord<'_>, mark: RewriteMark<'_>) -> Result<Chunk> {
        self.source.sift(chunk, keep, mark)
    }
}
