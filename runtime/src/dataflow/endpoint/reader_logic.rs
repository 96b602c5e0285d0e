//! The head of a reader's task. It numbers its input, and keeps that as state until the
//! application acknowledges it.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use standfast_replication::{Bug, CheckpointId};

use crate::base::codec;
use crate::base::config::Commit;
use crate::base::data::Data;
use crate::base::error::{Result, fail};
use crate::dataflow::flow::{Chunk, Outlet, Tee};
use crate::dataflow::logic::{
    Consumed, IoContext, Logic, LogicStatus, Readable, Restore, Served, Serving, Setup, Turn,
};
use crate::dataflow::request::{Fetched, Operation, Read, Request};
use crate::dataflow::state::{AnyTable, Sorted, Table};

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Extent {
    /// The offsets of the first record that is kept, and of the next to come.
    first: u64,
    end: u64,
    bytes: usize,
}

pub(crate) struct ReaderLogic<T> {
    /// Runs of records, each with its weight, by the offset after its last.
    runs: Table<u64, (Vec<T>, usize), Sorted<u64>>,
    extent: Table<(), Extent>,
    commit: Commit,
    most_bytes: usize,
    batch_bytes: usize,
    /// The records before this offset may be shown. A new primary has to find that out.
    visible: Option<u64>,
    /// The later ones: up to each offset they came after that cut, so the next checkpoint has them.
    unsaved: VecDeque<(CheckpointId, u64)>,
    /// A reader may have seen some of them already, and should not wait long.
    has_inherited: bool,
    ended: bool,
    nowhere: Tee<()>,
}

impl<T: Data> ReaderLogic<T> {
    pub(crate) fn new(setup: &Setup<'_>) -> Self {
        Self {
            runs: Table::new("#output"),
            extent: Table::new("#extent"),
            commit: setup.commit,
            most_bytes: setup.config.outbox_bytes,
            batch_bytes: setup.config.batch_bytes(),
            visible: None,
            unsaved: VecDeque::new(),
            has_inherited: false,
            ended: false,
            nowhere: Tee(Vec::new()),
        }
    }

    fn extent(&self) -> Extent {
        self.extent.get(&()).copied().unwrap_or_default()
    }

    fn check(&self, offset: u64) -> Result<Extent> {
        let extent = self.extent();
        if offset > extent.end {
            fail!(
                Incompatible,
                "offset {offset} is past the end of its output, {}; the offset is from another \
                 store, or the job has gone back",
                extent.end
            );
        }
        Ok(extent)
    }

    fn acknowledge(&mut self, operation: &Operation, turn: &mut Turn<'_>) -> Result<Served> {
        let &Operation::Acknowledge(offset) = operation else {
            fail!(Request, "it takes no requests")
        };
        let mut extent = self.check(offset)?;
        while let Some(&end) = self.runs.index().first().filter(|&&end| end <= offset) {
            extent.bytes -= self.runs.remove(&end).map_or(0, |(_, bytes)| bytes);
        }
        turn.counters.records_out += offset.saturating_sub(extent.first);
        self.extent.insert(&(), Extent { first: offset.max(extent.first), ..extent });
        Ok(Served::with(()))
    }

    /// About a batch of the records in `from..to`.
    fn records(&self, from: u64, to: u64) -> Vec<T> {
        let (mut records, mut bytes) = (Vec::new(), 0);
        let ends = self.runs.index().range(from + 1..).take_while(|&&end| end <= to);
        for (end, (run, weight)) in ends.filter_map(|end| Some((end, self.runs.get(end)?))) {
            records.extend_from_slice(&run[run.len().saturating_sub((end - from) as usize)..]);
            bytes += weight;
            if bytes >= self.batch_bytes {
                break;
            }
        }
        records
    }
}

impl<T: Data> Logic for ReaderLogic<T> {
    fn table(&mut self, index: usize) -> Option<&mut dyn AnyTable> {
        [&mut self.runs as &mut dyn AnyTable, &mut self.extent].into_iter().nth(index)
    }

    fn outlet(&mut self) -> &mut dyn Outlet {
        &mut self.nowhere
    }

    fn accepts_input(&self) -> bool {
        self.extent().bytes < self.most_bytes
    }

    fn consume(&mut self, chunk: &Chunk, limit: usize, turn: &mut Turn<'_>) -> Result<Consumed> {
        let mut run = Vec::new();
        let consumed = turn.each(chunk, limit, |record: &T, _, _| run.push(record.clone()))?;
        if !run.is_empty() {
            let (mut extent, bytes) =
                (self.extent(), 64 + size_of_val(&run[..]) + codec::weigh(&run));
            (extent.end, extent.bytes) = (extent.end + run.len() as u64, extent.bytes + bytes);
            self.runs.insert(&extent.end, (run, bytes));
            self.extent.insert(&(), extent);
        }
        Ok(consumed)
    }

    fn drive(&mut self, io: &mut IoContext<'_>) -> Result<LogicStatus> {
        let (Extent { first, end, bytes }, is_new) = (self.extent(), self.visible.is_none());
        let visible = self.visible.get_or_insert(first);
        if self.unsaved.back().map_or(*visible, |last| last.1) < end {
            // If a frozen task has records that it has not seen come, its last cut holds them.
            let cut = CheckpointId(io.last_cut.0.saturating_sub(u64::from(io.frozen)));
            self.unsaved.pop_back_if(|last| last.0 == cut);
            self.unsaved.push_back((cut, end));
            self.has_inherited |= is_new;
        }
        let saved = io.record.latest().map(|latest| latest.id).unwrap_or_default();
        let is_prompt =
            self.commit == Commit::Replicated || Bug::ReadUncheckpointedOutput.is_planted();
        let is_safe =
            |(cut, _): &mut (CheckpointId, u64)| io.record.settled && (is_prompt || *cut < saved);
        while let Some((_, end)) = self.unsaved.pop_front_if(is_safe) {
            (*visible, self.has_inherited) = (end, false);
        }
        self.ended = io.ended;
        let is_urgent = io.ended || self.has_inherited || bytes >= self.most_bytes / 2;
        Ok(LogicStatus {
            holds_records: first < end,
            wants_checkpoint: is_urgent
                && !is_prompt
                && self.unsaved.back().is_some_and(|it| it.0 >= saved),
            starved: !self.accepts_input(),
            ..LogicStatus::default()
        })
    }

    fn serving(&mut self) -> Option<&mut dyn Serving> {
        Some(self)
    }

    fn readable(&mut self) -> Option<&mut dyn Readable> {
        Some(self)
    }
}

impl<T: Data> Serving for ReaderLogic<T> {
    fn serve(&mut self, request: &Request, _: bool, turn: &mut Turn<'_>) -> Served {
        self.acknowledge(&request.operation, turn).unwrap_or_else(|error| Served::Done(Err(error)))
    }
}

impl<T: Data> Readable for ReaderLogic<T> {
    fn read(&mut self, read: &Read) -> Result<Served> {
        let &Read::Output { from, acknowledged } = read else {
            fail!(Request, "it has no keyed state to query");
        };
        let Extent { first, end, .. } = self.check(from.unwrap_or(0))?;
        let from = from.unwrap_or(first);
        if from < first {
            fail!(Incompatible, "offset {from} is gone, as all before {first} was acknowledged");
        }
        if from == end && !self.ended && !self.accepts_input() && acknowledged <= first {
            fail!(
                Busy,
                "it holds `limits.outbox_bytes` of records that were read; acknowledge them"
            );
        }
        let records = self.records(from, self.visible.unwrap_or(first));
        let is_news = !records.is_empty() || (self.ended && from == end);
        Ok(if is_news { Served::with(Fetched { first: from, records }) } else { Served::NotYet })
    }
}

impl<T: Data> Restore for ReaderLogic<T> {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<Extent>("reader-1");
        crate::base::codec::assert_pinned::<Fetched<u8>>("fetched-1");
    }
}
