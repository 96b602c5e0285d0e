//! The head of a sink's task: output commit.
//!
//! Input goes into the task's outbox, whose receiver is the outside world. Committed records are
//! written from there, and leave it in the entry that holds their token. So at every entry, each
//! record is in the outbox or under a token, never both.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use standfast_replication::{
    Bug, CheckpointId, EntryIndex, Generation, Outbox, Position, Probe, Receipt, Run, Time, Weigh,
};

use super::connection::{Connection, Outcome};
use super::sink::job_of_sink;
use super::{BatchId, Records, Recovery, Sink};
use crate::base::codec;
use crate::base::config::Commit;
use crate::base::data::{Data, Part};
use crate::base::error::Result;
use crate::base::failure::Failure;
use crate::dataflow::flow::{Chunk, Mark, Outlet, StepCommand};
use crate::dataflow::logic::{
    Answer, Consumed, IoContext, KeepRecord, Logic, LogicStatus, RewriteMark, Setup, Turn,
    predecessors,
};
use crate::dataflow::state::{AnyTable, Sorted, Table};

#[derive(Clone, Serialize, Deserialize)]
struct Prepared<K> {
    token: Arc<K>,
    /// The entry that holds it, and the last cut before that.
    entry: EntryIndex,
    #[serde(rename = "era")]
    last_cut: CheckpointId,
    bytes: usize,
}

/// Tokens commit in the order of their keys: earlier generations first.
type TokenKey = (Generation, BatchId);

enum Done<K> {
    Opened,
    Wrote {
        end: Position,
        records: u64,
    },
    Prepared(K),
    /// These were committed, and then perhaps one failed.
    Committed(Vec<TokenKey>, Option<Failure>),
}

type Returned<S, T> = Outcome<<S as Sink<T>>::Writer, Done<<S as Sink<T>>::Token>>;

/// The batch that is being written.
struct OpenBatch<K> {
    id: BatchId,
    since: Time,
    end: Position,
    records: u64,
    token: Option<K>,
}

/// Input on its way to the outbox.
struct Staging(Vec<Chunk>);

impl Outlet for Staging {
    fn apply(&mut self, command: &mut StepCommand<'_>) {
        if let StepCommand::Flush { into, .. } = command {
            self.0.drain(..).for_each(|chunk| into(0, chunk));
        }
    }
}

pub(crate) struct SinkLogic<S: Sink<T>, T> {
    sink: Arc<S>,
    name: String,
    store: u64,
    job: u64,
    part: Part,
    commit: Commit,
    accepts_rollback: bool,
    write_bytes: usize,
    budget_bytes: usize,
    tokens: Table<TokenKey, Prepared<S::Token>, Sorted<TokenKey>>,
    /// The last batch of each present or former task that this one answers for.
    latest: Table<usize, BatchId>,
    staging: Staging,
    connection: Connection<S::Writer>,
    returned: Option<Returned<S, T>>,
    batch: Option<OpenBatch<S::Token>>,
    token_bytes: usize,
}

impl<S: Sink<T>, T: Data> SinkLogic<S, T> {
    pub(crate) fn new(sink: Arc<S>, setup: &Setup<'_>) -> Self {
        let config = setup.config;
        Self {
            sink,
            name: setup.name.to_owned(),
            store: setup.job,
            job: job_of_sink(setup.job, setup.name),
            part: setup.part,
            commit: setup.commit,
            accepts_rollback: config.accept_rollback,
            write_bytes: config.channel_bytes,
            budget_bytes: config.outbox_bytes,
            tokens: Table::new("tokens"),
            latest: Table::new("latest"),
            staging: Staging(Vec::new()),
            connection: Connection::new(config.retry_for),
            returned: None,
            batch: None,
            token_bytes: 0,
        }
    }

    fn tokens(&self) -> impl Iterator<Item = (&TokenKey, &Prepared<S::Token>)> {
        self.tokens.index().iter().filter_map(|key| Some((key, self.tokens.get(key)?)))
    }

    fn awaits_checkpoint(&self, prepared: &Prepared<S::Token>, io: &IoContext<'_>) -> bool {
        let held = io.record.latest_own().is_some_and(|latest| prepared.last_cut < latest);
        self.commit == Commit::Checkpoint && !held && prepared.entry.0 > 0
    }

    fn may_commit(
        &self,
        key: &TokenKey,
        prepared: &Prepared<S::Token>,
        io: &IoContext<'_>,
    ) -> bool {
        let is_safe = io.record.settled
            && prepared.entry <= io.committed
            && !self.awaits_checkpoint(prepared, io);
        key.0 < io.fence.generation || is_safe || Bug::CommitSinkEarly.is_planted()
    }

    fn take_returned(&mut self, io: &mut IoContext<'_>) -> Result<()> {
        let Some(mut returned) = self.returned.take() else { return Ok(()) };
        if let Ok((_, Done::Committed(keys, failure))) = &mut returned {
            for key in keys {
                self.connection.progressed();
                self.tokens.remove(key);
                io.requests.changed = true;
            }
            returned = failure.take().map_or(returned, Err);
        }
        match (self.connection.finish(returned, io)?, &mut self.batch) {
            // Opening aborts the batch, so it is written again.
            (None, _) => self.batch = None,
            (Some(Done::Wrote { end, records }), Some(batch)) => {
                (batch.end, batch.records) = (end, batch.records + records);
            }
            (Some(Done::Prepared(token)), Some(batch)) => batch.token = Some(token),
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
            // Even an empty token costs something, so that their number is bounded too.
            let bytes = 1024 + codec::weigh(&token) * 2;
            let (entry, last_cut) = (io.open_entry, io.last_cut);
            let prepared = Prepared { token: Arc::new(token), entry, last_cut, bytes };
            self.tokens.insert(&(batch.id.fence.generation, batch.id), prepared);
            self.latest.insert(&batch.id.task, batch.id);
            io.counters.records_out += batch.records;
        }
        staged.acknowledge(batch.end);
        io.requests.changed = true;
    }

    fn open(&self, io: &mut IoContext<'_>) {
        let recovery = Recovery {
            name: self.name.clone(),
            store: self.store,
            job: self.job,
            part: self.part,
            fence: io.fence,
            pending: self.tokens().map(|((_, id), _)| *id).collect(),
            latest: self.latest.iter().map(|(_, id)| *id).collect(),
            accepts_rollback: self.accepts_rollback,
            reopens: self.connection.has_opened(),
        };
        let sink = self.sink.clone();
        io.requests
            .call::<Returned<S, T>>(async move { Ok((sink.open(&recovery).await?, Done::Opened)) });
    }

    fn commit(&mut self, io: &mut IoContext<'_>) {
        let ready = self.tokens().take_while(|(key, prepared)| self.may_commit(key, prepared, io));
        let ready: Vec<_> = ready.map(|(key, prepared)| (*key, prepared.token.clone())).collect();
        let Some(((generation, _), _)) = ready.first() else { return };
        if *generation < io.fence.generation {
            Probe::RestoredTokenCommitted.hit();
        }
        let (sink, Some(mut writer)) = (self.sink.clone(), self.connection.lend(io.now)) else {
            return;
        };
        io.requests.call::<Returned<S, T>>(async move {
            let mut done = Vec::new();
            for (key, token) in ready {
                if let Err(failure) = sink.commit(&mut writer, key.1, &token).await {
                    return Ok((writer, Done::Committed(done, Some(failure))));
                }
                done.push(key);
            }
            Ok((writer, Done::Committed(done, None)))
        });
    }

    /// When the open batch is to be prepared, if that is known yet.
    fn prepare_at(&self, staged: &Outbox<Chunk>, io: &IoContext<'_>) -> Option<Time> {
        let batch = self.batch.as_ref().filter(|batch| batch.records > 0)?;
        let has_all = batch.end == staged.queue().end() && self.staging.0.is_empty();
        let written_bytes = staged.queue().bytes() - staged.queue().bytes_from(batch.end);
        if (has_all && (io.cutting || io.ended)) || written_bytes >= self.budget_bytes / 4 {
            return Some(io.now);
        }
        let gather =
            if self.commit == Commit::Replicated { self.sink.gather() } else { Duration::MAX };
        (gather < Duration::MAX).then(|| batch.since + gather)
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
        let fresh = OpenBatch { id, since: io.now, end: from, records: 0, token: None };
        let (sink, batch) = (self.sink.clone(), self.batch.get_or_insert(fresh).id);
        io.requests.call::<Returned<S, T>>(async move {
            if records > 0 {
                sink.write(&mut writer, Records { batch, runs, record: Default::default() })
                    .await?;
            }
            Ok((writer, Done::Wrote { end, records }))
        });
        Ok(())
    }

    fn status(&mut self, staged: &Outbox<Chunk>, io: &IoContext<'_>) -> LogicStatus {
        let waiting = self.tokens().filter(|(_, prepared)| self.awaits_checkpoint(prepared, io));
        let waiting_bytes: usize = waiting.map(|(_, prepared)| prepared.bytes).sum();
        self.token_bytes = self.tokens().map(|(_, prepared)| prepared.bytes).sum();
        let oldest = self.tokens.index().first();
        let holds_records = !staged.queue().is_empty() || !self.staging.0.is_empty();
        let at_end = io.ended && !holds_records && waiting_bytes > 0;
        let deadlines = [self.prepare_at(staged, io), self.connection.deadline(io.now)];
        LogicStatus {
            opening: self.connection.is_opening(),
            holds_records,
            holds_tokens: oldest.is_some(),
            holds_old_tokens: oldest.is_some_and(|key| key.0 < io.fence.generation),
            wants_checkpoint: at_end || waiting_bytes >= self.budget_bytes / 2,
            starved: waiting_bytes > 0 && !self.accepts_input(),
            deadline: deadlines.into_iter().flatten().filter(|&at| at > io.now).min(),
        }
    }
}

impl<S: Sink<T>, T: Data> Logic for SinkLogic<S, T> {
    fn table(&mut self, index: usize) -> Option<&mut dyn AnyTable> {
        [&mut self.tokens as &mut dyn AnyTable, &mut self.latest].into_iter().nth(index)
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
        self.staging.0.push(chunk.clone());
        Ok(Consumed { count: chunk.count() as usize, mark: ends.then_some(Mark::End) })
    }

    fn describe(&self, chunk: &Chunk) -> String {
        chunk.describe::<T>()
    }

    fn answer(&mut self, answer: Answer) {
        self.returned = answer.downcast().ok().map(|returned| *returned);
    }

    fn drive(&mut self, io: &mut IoContext<'_>) -> Result<LogicStatus> {
        let Some(staged) = io.staged.take() else { return Ok(LogicStatus::default()) };
        self.take_returned(io)?;
        if !io.frozen {
            self.close_batch(staged, io);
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
        if self.connection.is_idle() {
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

    fn adopt(&mut self, old: Vec<(Part, Box<dyn Logic>)>) -> Result<()> {
        for (_, old) in predecessors::<Self>(old) {
            for (key, prepared) in old.tokens().filter(|(key, _)| self.part.owns(key.1.task)) {
                self.tokens.insert(key, prepared.clone());
            }
            for (task, id) in old.latest.iter().filter(|(task, _)| self.part.owns(**task)) {
                self.latest.insert(task, *id);
            }
        }
        Ok(())
    }

    fn restart(&mut self, published: bool) {
        let tokens: Vec<_> =
            self.tokens().map(|(key, prepared)| (*key, prepared.clone())).collect();
        for (key, prepared) in tokens {
            match published {
                true => self.tokens.remove(&key),
                false => self.tokens.insert(&key, Prepared { entry: EntryIndex(0), ..prepared }),
            };
        }
    }

    fn sift(&self, chunk: &Chunk, keep: KeepRecord<'_>, mark: RewriteMark<'_>) -> Result<Chunk> {
        chunk.sift::<T>(|_| keep(None), mark)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<(TokenKey, Prepared<u8>)>("sink-token-1");
    }
}
