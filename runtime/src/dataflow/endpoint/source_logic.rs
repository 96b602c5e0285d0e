//! The head of a source's task. What is read goes into the task's backlog, in the same entry as
//! the position after it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use standfast_replication::{CheckpointId, EntryIndex, Time};

use super::connection::{Connection, Outcome};
use super::{Batch, Source};
use crate::base::data::Part;
use crate::base::error::{Result, fail};
use crate::base::event::DeadLetter;
use crate::base::recycling::Recycler;
use crate::base::time::Timestamp;
use crate::dataflow::flow::{Chunk, Columns, Element, Mark, Next, Outlet};
use crate::dataflow::logic::{
    CallResult, Consumed, IoContext, Logic, LogicStatus, Restore, Setup, Turn, predecessors,
};
use crate::dataflow::signature::Signature;
use crate::dataflow::state::{AnyTable, Table};

#[derive(Clone, Default, Serialize, Deserialize)]
struct Place<P> {
    position: P,
    idle: bool,
    ended: bool,
    /// An earlier generation reached the end, and closed its windows.
    ended_before: bool,
}

type Read<S> = (Batch<<S as Source>::Record>, <S as Source>::Position);
type Returned<S> = Outcome<<S as Source>::Reader, Option<Read<S>>>;

pub(crate) struct SourceLogic<S: Source> {
    source: Arc<S>,
    name: String,
    part: Part,
    timed: bool,
    batch_bytes: usize,
    idle_after: Option<Duration>,
    place: Table<(), Place<S::Position>>,
    next: Next<S::Record>,
    connection: Connection<S::Reader>,
    returned: Option<Returned<S>>,
    /// One batch is read ahead.
    read: Option<Read<S>>,
    last_count: usize,
    /// Lent to the batch that is being read.
    recycler: Recycler<S::Record>,
    quiet_since: Option<Time>,
    /// Positions that the source has not been told are durable, with the entry and last cut of each.
    undurable: VecDeque<(EntryIndex, CheckpointId, S::Position)>,
    wants_checkpoint: bool,
    lag: Option<u64>,
    progress: Option<f64>,
}

impl<S: Source> SourceLogic<S> {
    pub(crate) fn new(source: Arc<S>, setup: &Setup<'_>, next: Next<S::Record>) -> Self {
        let config = setup.config;
        Self {
            source,
            name: setup.name.to_owned(),
            part: setup.part,
            timed: setup.timed,
            batch_bytes: config.batch_bytes(),
            idle_after: setup.idle_after,
            place: Table::new("position"),
            next,
            connection: Connection::new(setup.retry_for),
            returned: None,
            read: None,
            last_count: 0,
            recycler: Recycler::default(),
            quiet_since: None,
            undurable: VecDeque::new(),
            wants_checkpoint: false,
            lag: None,
            progress: None,
        }
    }

    fn place(&self) -> Place<S::Position> {
        self.place.get(&()).cloned().unwrap_or_default()
    }

    fn is(&self, flag: impl Fn(&Place<S::Position>) -> bool) -> bool {
        self.place.get(&()).is_some_and(flag)
    }

    /// The batch that the next [`Logic::drive`] takes in, with the position after it, unless the
    /// input has ended. Only for a source that reads nothing itself.
    pub(super) fn next_batch(&mut self) -> Option<&mut Read<S>> {
        let place = Some(self.place()).filter(|place| !place.ended)?;
        Some(self.read.get_or_insert_with(|| (Batch::new(self.batch_bytes), place.position)))
    }

    pub(super) fn holds_batch(&self) -> bool {
        self.read.is_some()
    }

    fn admit(&mut self, (batch, position): Read<S>, io: &mut IoContext<'_>) -> Result<()> {
        let mut place = self.place();
        if !batch.is_empty() {
            if place.ended_before && self.timed {
                fail!(
                    Incompatible,
                    "its input has grown since the job finished, but the job's windows closed \
                     then; use a new store, and stop a job instead of ending its input"
                );
            }
            if std::mem::take(&mut place.idle) {
                push_marks::<S>(&[Mark::Active], io);
            }
            self.quiet_since = None;
        }
        (self.wants_checkpoint, self.lag) = (batch.wants_checkpoint, batch.lag.or(self.lag));
        self.progress = batch.progress.or(self.progress);
        self.last_count = batch.columns.records().len();
        io.counters.records_in += self.last_count as u64;
        let named = |letter| DeadLetter { operator: self.name.clone(), ..letter };
        io.rejected.extend(batch.rejected.into_iter().map(named));
        self.recycler = batch.recycler;
        push(Chunk::new(batch.columns.made_by(&self.recycler)), io);
        let idle = batch.idle && !std::mem::replace(&mut place.idle, true);
        let watermark = batch.watermark.filter(|&time| time > Timestamp::MIN).map(Mark::watermark);
        let marks = [watermark, idle.then_some(Mark::Idle), batch.ended.then_some(Mark::End)];
        for mark in marks.into_iter().flatten() {
            push_marks::<S>(&[mark], io);
        }
        self.note_undurable(io.open_entry, io.last_cut, position.clone(), io);
        self.place.insert(&(), Place { position, ended: batch.ended, ..place });
        io.requests.changed = true;
        Ok(())
    }

    fn note_undurable(
        &mut self,
        entry: EntryIndex,
        last_cut: CheckpointId,
        at: S::Position,
        io: &IoContext<'_>,
    ) {
        // Without journals, all that was read after one cut becomes durable at once.
        self.undurable.pop_back_if(|last| last.1 == last_cut && !io.record.is_journaled());
        self.undurable.push_back((entry, last_cut, at));
    }

    fn report_durable(&mut self, io: &IoContext<'_>) {
        let checkpoint = io.record.latest().map(|latest| latest.id).unwrap_or_default();
        // A job that holds its output may have its journals on one disk only.
        let journaled = io.record.is_journaled() && !io.record.holds_output;
        let is_durable = |(entry, last_cut, _): &mut (EntryIndex, CheckpointId, S::Position)| {
            *last_cut < checkpoint
                || entry.0 == 0
                || (journaled && io.record.settled && *entry <= io.committed)
        };
        if let Some((.., position)) =
            std::iter::from_fn(|| self.undurable.pop_front_if(is_durable)).last()
        {
            self.source.on_durable(&position, self.part);
        }
        self.wants_checkpoint &= !self.undurable.is_empty();
    }

    fn call(&mut self, io: &mut IoContext<'_>) {
        let source = self.source.clone();
        if self.connection.begin_open(io.now) {
            let (position, part) = (self.place().position, self.part);
            io.requests
                .call::<Returned<S>>(async move { Ok((source.open(position, part).await?, None)) });
        } else if let Some(mut reader) = self.connection.lend_to_wait() {
            let mut batch = Batch::new(self.batch_bytes);
            batch.columns = Columns::with_capacity(self.last_count);
            std::mem::swap(&mut batch.recycler, &mut self.recycler);
            io.requests.call::<Returned<S>>(async move {
                let position = source.read(&mut reader, &mut batch).await?;
                Ok((reader, Some((batch, position))))
            });
        }
    }

    /// Silence counts only while the task is waiting for the source, and not the other way round.
    fn watch_silence(&mut self, io: &mut IoContext<'_>) -> Option<Time> {
        let waiting = is_hungry(io) && !self.is(|it| it.idle || it.ended);
        // A source that waits for a checkpoint is blocked, not silent.
        self.quiet_since.take_if(|_| self.wants_checkpoint);
        let after = self.idle_after.filter(|_| waiting && !self.wants_checkpoint)?;
        let deadline = *self.quiet_since.get_or_insert(io.now) + after;
        if io.now >= deadline {
            push_marks::<S>(&[Mark::Idle], io);
            self.place.insert(&(), Place { idle: true, ..self.place() });
            io.requests.changed = true;
        }
        Some(deadline)
    }
}

fn is_hungry(io: &IoContext<'_>) -> bool {
    io.backlog.is_drained() && !io.frozen && !io.record.draining
}

fn push(chunk: Chunk, io: &mut IoContext<'_>) {
    io.backlog.receive(io.backlog.queue().end(), chunk);
}

fn push_marks<S: Source>(marks: &[Mark], io: &mut IoContext<'_>) {
    push(Chunk::of::<S::Record>(marks.iter().copied().map(Element::Mark)), io);
}

impl<S: Source> Logic for SourceLogic<S> {
    fn table(&mut self, index: usize) -> Option<&mut dyn AnyTable> {
        (index == 0).then_some(&mut self.place)
    }

    fn outlet(&mut self) -> &mut dyn Outlet {
        &mut *self.next
    }

    fn consume(&mut self, chunk: &Chunk, limit: usize, turn: &mut Turn<'_>) -> Result<Consumed> {
        turn.relay(chunk, limit, &mut self.next)
    }

    fn take_result(&mut self, result: CallResult) {
        self.returned = result.downcast().ok().map(|returned| *returned);
    }

    fn drive(&mut self, io: &mut IoContext<'_>) -> Result<LogicStatus> {
        if self.connection.is_opening() && self.undurable.is_empty() && self.returned.is_none() {
            // What the task inherited. If it has done nothing since its cut, that cut holds it.
            let last_cut = CheckpointId(io.last_cut.0.saturating_sub(u64::from(io.frozen)));
            self.note_undurable(io.committed, last_cut, self.place().position, io);
        }
        if let Some(returned) = self.returned.take()
            && let Some(read) = self.connection.finish(returned, io)?.flatten()
        {
            self.connection.progressed();
            self.read = Some(read);
        }
        let has_room = is_hungry(io);
        if let Some(read) = self.read.take_if(|_| has_room) {
            self.admit(read, io)?;
        }
        let ended = self.is(|place| place.ended);
        if self.read.is_none() && !ended {
            self.call(io);
        }
        self.report_durable(io);
        let deadlines = [self.watch_silence(io), self.connection.deadline(io.now)];
        Ok(LogicStatus {
            opening: self.connection.is_opening() && !ended,
            wants_checkpoint: self.wants_checkpoint,
            deadline: deadlines.into_iter().flatten().min(),
            lag: self.lag,
            progress: if ended { Some(1.0) } else { self.progress },
            ..LogicStatus::default()
        })
    }
}

impl<S: Source> Restore for SourceLogic<S> {
    fn adopt(&mut self, old: Vec<(Part, Box<dyn Logic>)>) -> Result<()> {
        let old: Vec<_> = predecessors::<Self>(old).iter().map(|(_, old)| old.place()).collect();
        let ended_before = old.iter().all(|place| place.ended || place.ended_before);
        let positions: Vec<_> = old.into_iter().map(|place| place.position).collect();
        let Some(position) = self.source.rescale(&positions, self.part) else {
            fail!(
                Incompatible,
                "this source cannot change its parallelism from {}",
                positions.len()
            );
        };
        self.place.insert(&(), Place { position, ended_before, ..Place::default() });
        Ok(())
    }

    fn restart(&mut self, _: bool, _: Option<&Signature>) {
        let Place { position, ended, ended_before, .. } = self.place();
        let ended_before = ended || ended_before;
        self.place.insert(&(), Place { position, ended_before, ..Place::default() });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<Place<u8>>("source-position-1");
    }
}
