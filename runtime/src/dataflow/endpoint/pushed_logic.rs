//! The head of an input's task. In a cluster its source is silent, and the records come as
//! requests from every node.

use standfast_replication::invariant;

use super::{Source, SourceLogic};
use crate::base::error::{Result, fail};
use crate::base::time::Timestamp;
use crate::dataflow::flow::{Chunk, Outlet};
use crate::dataflow::logic::{
    CallResult, Callers, Consumed, IoContext, Logic, LogicStatus, Restore, Served, Serving, Turn,
};
use crate::dataflow::request::{Operation, Request};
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

    fn take(&mut self, request: &Request, now: Timestamp) -> Result<Served> {
        let is_known = || self.callers.is_stale(request) || self.callers.recall(request).is_some();
        let records = match &request.operation {
            Operation::Push(_) if is_known() => return Ok(Served::with(())),
            Operation::Push(records) => Some(request.unpack::<Vec<S::Record>>(records)?),
            Operation::End => None,
            _ => fail!(Request, "it takes records, and nothing else"),
        };
        self.has_served = true;
        match (records, self.source.next_batch().filter(|(batch, _)| !batch.ended)) {
            (Some(_), None) => fail!(Stopped, "the input was closed, by `close_everywhere`"),
            (Some(_), Some((batch, _))) if batch.is_full() => return Ok(Served::NotYet),
            (Some(records), Some((batch, position))) => {
                for record in records {
                    batch.push(record.clone());
                }
                *position += records.len() as u64;
                self.callers.keep(request, 0, (), now);
            }
            (None, Some((batch, _))) => batch.end(),
            (None, None) => {}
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

    fn drive(&mut self, io: &mut IoContext<'_>) -> Result<LogicStatus> {
        let status = self.source.drive(io)?;
        let is_left = std::mem::take(&mut self.has_served) && self.source.holds_batch();
        invariant!(!is_left, "pushed records are in the entry that acknowledges them");
        Ok(status)
    }

    fn take_result(&mut self, result: CallResult) {
        self.source.take_result(result);
    }

    fn serving(&mut self) -> Option<&mut dyn Serving> {
        Some(self)
    }
}

impl<S: Source<Position = u64>> Serving for PushedLogic<S> {
    fn serve(&mut self, request: &Request, has_backlog: bool, turn: &mut Turn<'_>) -> Served {
        if has_backlog {
            return Served::NotYet;
        }
        self.take(request, turn.now).unwrap_or_else(|error| Served::Done(Err(error)))
    }
}

impl<S: Source<Position = u64>> Restore for PushedLogic<S> {
    fn restart(&mut self, published: bool, stored: Option<&Signature>) {
        self.source.restart(published, stored);
    }
}
