//! The head of a sink's task: output commit.
//!
//! Input goes into the task's outbox, whose receiver is the outside world. Committed records are
//! written from there, and leave it in the entry that holds their token. So at every entry, each
//! record is in the outbox or under a token, never both.

use std::sync::Arc;
use std::time::Duration;

use standfast_replication::{Outbox, Position, Probe, Receipt, Run, Time, Weigh};

use super::connection::{Connection, Outcome};
use super::ids::job_of_sink;
use super::tokens::{Tokens, is_old};
use super::{BatchId, IsRead, Records, Recovery, Sink, refusals};
use crate::base::config::{Commit, Poison};
use crate::base::data::{Data, Part};
use crate::base::error::Result;
use crate::base::event::DeadLetter;
use crate::base::failure::Failure;
use crate::dataflow::flow::{Chunk, Mark, Outlet, StepCommand};
use crate::dataflow::logic::{
    CallResult, Consumed, IoContext, Logic, LogicStatus, Restore, Setup, Turn, predecessors,
};
use crate::dataflow::signature::Signature;
use crate::dataflow::state::AnyTable;

/// A batch is prepared once it has had so many records refused, which bounds their memory.
const MOST_REFUSALS: usize = 4096;

enum Done<K> {
    Opened,
    Wrote {
        end: Position,
        records: u64,
        refused: Vec<DeadLetter>,
    },
    Prepared(K),
    /// These were committed, and then perhaps one failed.
    Committed(Vec<BatchId>, Option<(BatchId, Failure)>),
}

type Returned<S, T> = Outcome<<S as Sink<T>>::Writer, Done<<S as Sink<T>>::Token>>;

/// The batch that is being written.
struct OpenBatch<K> {
    id: BatchId,
    since: Time,
    end: Position,
    /// How many were offered, and those of them that were refused.
    records: u64,
    refused: Vec<DeadLetter>,
    token: Option<K>,
}

/// Input on its way to the outbox.
struct Staging {
    outbox: usize,
    chunks: Vec<Chunk>,
}

impl Outlet for Staging {
    fn apply(&mut self, command: &mut StepCommand<'_>) {
        if let StepCommand::Flush { into, .. } = command {
            for chunk in self.chunks.drain(..) {
                into(self.outbox, chunk);
            }
        }
    }
}

pub(crate) struct SinkLogic<S: Sink<T>, T> {
    sink: Arc<S>,
    /// For an output of a job with a store.
    is_read: Option<IsRead>,

    name: String,
    job_name: String,
    store: u64,
    job: u64,
    part: Part,
    commit: Commit,
    accepts_rollback: bool,
    write_bytes: usize,
    budget_bytes: usize,
    tokens: Tokens<S::Token>,
    staging: Staging,
    connection: Connection<S::Writer>,
    returned: Option<Returned<S, T>>,
    batch: Option<OpenBatch<S::Token>>,
    token_bytes: usize,
    poison: Poison,
    /// Whether it may yet have dead letters. A later run may have them under another policy.
    has_letters: bool,
    loses_letters: bool,
    /// The last batch whose commit was refused, and whether that has to wait for a new generation.
    refused: Option<(BatchId, bool)>,
}

impl<S: Sink<T>, T: Data> SinkLogic<S, T> {
    pub(crate) fn new(sink: Arc<S>, is_read: Option<IsRead>, setup: &Setup<'_>) -> Self {
        let config = setup.config;
        Self {
            sink,
            is_read: is_read.filter(|_| config.store.is_some()),

            name: setup.name.to_owned(),
            job_name: setup.job_name.to_owned(),
            store: setup.job,
            job: job_of_sink(setup.job, setup.name),
            part: setup.part,
            commit: setup.commit,
            accepts_rollback: config.accept_rollback,
            write_bytes: config.channel_bytes,
            budget_bytes: config.outbox_bytes,
            tokens: Tokens::new(setup.commit),
            staging: Staging { outbox: setup.outputs, chunks: Vec::new() },
            connection: Connection::new(setup.retry_for),
            returned: None,
            batch: None,
            token_bytes: 0,
            poison: config.poison,
            has_letters: config.poison == Poison::DeadLetter || setup.outputs > 0,
            loses_letters: setup.loses_letters,
            refused: None,
        }
    }

    fn reject(&self, letters: Vec<DeadLetter>, io: &mut IoContext<'_>) {
        io.rejected
            .extend(letters.into_iter().map(|it| DeadLetter { operator: self.name.clone(), ..it }));
    }

    /// Takes what `failure` refuses out of a token. Any other failure is given back.
    fn withdraw(
        &mut self,
        batch: BatchId,
        failure: Failure,
        io: &mut IoContext<'_>,
    ) -> Option<Failure> {
        let withdraw = |token| refusals::withdraw(&*self.sink, (batch, token), &failure);
        let Some((token, letters)) = self.tokens.get(batch).and_then(withdraw) else {
            return Some(failure);
        };
        // Where the policy is to fail, it does not matter that the state is frozen.
        let is_late = (io.frozen || self.loses_letters) && self.poison == Poison::DeadLetter;
        self.refused = Some((batch, is_late));
        if !is_late {
            Probe::RecordWithdrawn.hit();
            io.counters.records_out = io.counters.records_out.wrapping_sub(letters.len() as u64);
            let left = self.tokens.size(batch).saturating_sub(letters.len() as u64);
            self.tokens.put(batch, token, left, io);
            self.reject(letters, io);
            io.requests.changed = true;
        }
        None
    }

    fn take_returned(&mut self, io: &mut IoContext<'_>) -> Result<()> {
        let Some(mut returned) = self.returned.take() else { return Ok(()) };
        if let Ok((_, Done::Committed(batches, failed))) = &mut returned {
            for &mut batch in batches {
                self.connection.progressed();
                self.tokens.note_committed(batch);
                io.requests.changed = true;
            }
            let failure = failed.take().and_then(|(batch, it)| self.withdraw(batch, it, io));
            returned = failure.map_or(returned, Err);
        }
        match (self.connection.finish(returned, io)?, &mut self.batch) {
            // Opening aborts the batch, so it is written again.
            (None, _) => self.batch = None,
            (Some(Done::Wrote { end, records, refused }), Some(batch)) => {
                batch.refused.extend(refused);
                (batch.end, batch.records) = (end, batch.records + records);
            }
            (Some(Done::Prepared(token)), Some(batch)) => batch.token = Some(token),
            (Some(Done::Opened), _) if self.accepts_rollback && !io.frozen => {
                self.tokens.forget_committed();
                io.requests.changed = true;
            }
            _ => {}
        }
        Ok(())
    }

    /// Moves a finished batch out of the outbox, and its token into the state.
    fn close_batch(&mut self, staged: &mut Outbox<Chunk>, io: &mut IoContext<'_>) {
        let is_done = |batch: &mut OpenBatch<_>| {
            batch.token.is_some() || (batch.records == 0 && self.connection.is_idle())
        };
        let Some(batch) = self.batch.take_if(is_done) else { return };
        if let Some(token) = batch.token {
            let taken = batch.records - batch.refused.len() as u64;
            self.tokens.put(batch.id, token, taken, io);
            if self.is_read.is_some() {
                self.tokens.keep_until_read(batch.id);
            }
            io.counters.records_out = io.counters.records_out.wrapping_add(taken);
            self.reject(batch.refused, io);
        }
        staged.acknowledge(batch.end);
        io.requests.changed = true;
    }

    fn open(&self, io: &mut IoContext<'_>) {
        let recovery = Recovery {
            name: self.name.clone(),
            job_name: self.job_name.clone(),
            store: self.store,
            job: self.job,
            part: self.part,
            fence: io.fence,
            pending: self.tokens.pending().collect(),
            latest: self.tokens.latest(),
            committed: self.tokens.committed(),
            accepts_rollback: self.accepts_rollback,
            reopens: self.connection.has_opened(),
        };
        let sink = self.sink.clone();
        io.requests
            .call::<Returned<S, T>>(async move { Ok((sink.open(&recovery).await?, Done::Opened)) });
    }

    fn commit(&mut self, io: &mut IoContext<'_>) {
        let ready = self.tokens.ready(io);
        let Some(&(first, _)) = ready.first() else { return };
        if is_old(first, io) {
            Probe::RestoredTokenCommitted.hit();
        }
        let (sink, Some(mut writer)) = (self.sink.clone(), self.connection.lend(io.now)) else {
            return;
        };
        io.requests.call::<Returned<S, T>>(async move {
            let mut done = Vec::new();
            for (batch, token) in ready {
                if let Err(failure) = sink.commit(&mut writer, batch, &token).await {
                    return Ok((writer, Done::Committed(done, Some((batch, failure)))));
                }
                done.push(batch);
            }
            Ok((writer, Done::Committed(done, None)))
        });
    }

    /// When the open batch is to be prepared, if that is known yet.
    fn prepare_at(&self, staged: &Outbox<Chunk>, io: &IoContext<'_>) -> Option<Time> {
        let batch = self.batch.as_ref().filter(|batch| batch.records > 0)?;
        let has_all = batch.end == staged.queue().end() && self.staging.chunks.is_empty();
        let written_bytes = staged.queue().bytes() - staged.queue().bytes_from(batch.end);
        let is_large =
            written_bytes >= self.budget_bytes / 4 || batch.refused.len() >= MOST_REFUSALS;
        if (has_all && (io.cutting || io.ended)) || is_large {
            return Some(io.now);
        }
        let gather = (self.commit == Commit::Replicated).then(|| self.sink.gather());
        self.sink
            .batch_time()
            .or(gather)
            .filter(|&time| time < Duration::MAX)
            .map(|time| batch.since + time)
    }

    fn prepare(&mut self, io: &mut IoContext<'_>) {
        let (Some(batch), Some(mut writer)) = (&self.batch, self.connection.lend(io.now)) else {
            return;
        };
        let (sink, id) = (self.sink.clone(), batch.id);
        io.requests.call::<Returned<S, T>>(async move {
            let token = sink.prepare(&mut writer, id).await?;
            Ok((writer, Done::Prepared(token)))
        });
    }

    fn write(&mut self, staged: &Outbox<Chunk>, io: &mut IoContext<'_>) -> Result<()> {
        let first = staged.queue().start();
        let from = self.batch.as_ref().map_or(first, |batch| batch.end);
        let (mut runs, mut end, mut bytes, mut records) = (Vec::new(), from, 0, 0);
        for (at, chunk) in staged.queue().range(from, staged.released()) {
            records += chunk.stretch::<T>()?.records.len() as u64;
            (end, bytes) = (at + chunk.count(), bytes + chunk.bytes());
            runs.push((at, chunk));
            if bytes >= self.write_bytes {
                break;
            }
        }
        let Some(mut writer) = (end > from).then(|| self.connection.lend(io.now)).flatten() else {
            return Ok(());
        };
        let id = BatchId { job: self.job, task: self.part.index(), fence: io.fence, first };
        let fresh = OpenBatch {
            id,
            since: io.now,
            end: from,
            records: 0,
            refused: Vec::new(),
            token: None,
        };
        let (sink, batch) = (self.sink.clone(), self.batch.get_or_insert(fresh).id);
        io.requests.call::<Returned<S, T>>(async move {
            let offered = Records { batch, runs, record: Default::default() };
            let refused = refusals::write(&*sink, &mut writer, offered).await?;
            Ok((writer, Done::Wrote { end, records, refused }))
        });
        Ok(())
    }

    fn is_stuck(&self) -> bool {
        self.refused.is_some_and(|(_, is_late)| is_late)
    }

    fn status(&mut self, staged: &Outbox<Chunk>, io: &mut IoContext<'_>) -> LogicStatus {
        let waiting_bytes;
        (self.token_bytes, waiting_bytes) = self.tokens.bytes(io);
        let oldest = self.tokens.pending().next();
        let holds_records = !staged.queue().is_empty() || !self.staging.chunks.is_empty();
        if self.has_letters && io.ended && !io.frozen && !holds_records && oldest.is_none() {
            (self.has_letters, io.requests.ends_letters, io.requests.changed) = (false, true, true);
        }
        let is_held_up = self.tokens.is_held_up(self.refused.map(|it| it.0), io);
        let at_end = io.ended && !holds_records && waiting_bytes > 0;
        let deadlines = [self.prepare_at(staged, io), self.connection.deadline(io.now)];
        LogicStatus {
            opening: self.connection.is_opening(),
            holds_records: holds_records || (io.ended && self.has_letters),
            holds_tokens: oldest.is_some(),
            holds_old_tokens: oldest.is_some_and(|batch| is_old(batch, io)),
            refused: self.is_stuck(),
            wants_checkpoint: at_end || is_held_up || waiting_bytes >= self.budget_bytes / 2,
            // The job may not settle until a checkpoint holds another task's withdrawal.
            starved: (waiting_bytes > 0 || !io.record.settled) && !self.accepts_input(),
            deadline: deadlines.into_iter().flatten().filter(|&at| at > io.now).min(),
            ..LogicStatus::default()
        }
    }
}

impl<S: Sink<T>, T: Data> Logic for SinkLogic<S, T> {
    fn table(&mut self, index: usize) -> Option<&mut dyn AnyTable> {
        self.tokens.table(index)
    }

    fn outlet(&mut self) -> &mut dyn Outlet {
        &mut self.staging
    }

    fn accepts_input(&self) -> bool {
        self.token_bytes < self.budget_bytes
    }

    /// The whole chunk is staged as it is, with no copy. Of its marks only the end matters here.
    fn consume(&mut self, chunk: &Chunk, _: usize, turn: &mut Turn<'_>) -> Result<Consumed> {
        let ends = chunk.stretch::<T>()?.has_end();
        turn.flow.bytes += chunk.bytes();
        self.staging.chunks.push(chunk.clone());
        Ok(Consumed { count: chunk.count() as usize, mark: ends.then_some(Mark::End) })
    }

    /// A record can be refused until its batch is committed, so the end of the dead letters waits.
    fn forward(&mut self, mark: Mark, turn: &mut Turn<'_>) {
        if !self.has_letters {
            turn.forward(&mut self.staging, mark);
        }
    }

    fn take_result(&mut self, result: CallResult) {
        self.returned = result.downcast().ok().map(|returned| *returned);
    }

    fn drive(&mut self, io: &mut IoContext<'_>) -> Result<LogicStatus> {
        let Some(staged) = io.staged.take() else { return Ok(LogicStatus::default()) };
        self.take_returned(io)?;
        if !io.frozen {
            self.close_batch(staged, io);
            io.requests.changed |= self.is_read.as_ref().is_some_and(|it| self.tokens.release(it));
        }
        // What is written is no longer waiting, which is what gives the task room.
        let credit = self.batch.as_ref().map_or(staged.queue().start(), |batch| batch.end);
        staged.receive(Receipt {
            received: credit,
            credit,
            acknowledged: Position(0),
            answer: None,
        });

        if self.connection.begin_open(io.now) {
            self.open(io);
        }
        // The last checkpoint may have been given up.
        self.refused.take_if(|(_, is_late)| *is_late && !io.frozen && !self.loses_letters);
        if self.connection.is_idle() && !self.is_stuck() {
            self.commit(io);
        }
        if self.connection.is_idle() && !io.frozen {
            match self.prepare_at(staged, io) {
                Some(at) if at <= io.now => self.prepare(io),
                _ => self.write(staged, io)?,
            }
        }
        Ok(self.status(staged, io))
    }
}

impl<S: Sink<T>, T: Data> Restore for SinkLogic<S, T> {
    fn adopt(&mut self, old: Vec<(Part, Box<dyn Logic>)>) -> Result<()> {
        for (_, old) in &predecessors::<Self>(old) {
            self.tokens.adopt(&old.tokens, self.part);
        }
        Ok(())
    }

    fn restart(&mut self, published: bool, _: Option<&Signature>) {
        self.tokens.restart(published);
    }
}
