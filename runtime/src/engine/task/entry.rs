//! Entries: a primary's work, in the form that its followers need.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use standfast_replication::{
    CheckpointId, EntryForm, Inbox, Position, Queue, ReplicaId, Weigh, invariant,
};

use super::{CutMark, Progress, Task};
use crate::base::codec;
use crate::base::error::Result;
use crate::base::event::DeadLetter;
use crate::base::time::Timestamp;
use crate::dataflow::flow::{Chunk, StepCommand};
use crate::dataflow::operator::CLOCKED_TABLES;
use crate::dataflow::request::{Operation, Request};
use crate::dataflow::state::Rows;

/// A decision of the runtime.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Decision {
    /// Do so many units of work: whatever is due, or else the next element of `channel`.
    Work {
        channel: Option<usize>,
        units: u64,
        now: Timestamp,
        seed: u64,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_congested: bool,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_yielding: bool,
    },
    /// Serve this request.
    Serve { request: Box<Request>, now: Timestamp, seed: u64 },
    /// Pass over the next unit, which panicked.
    Skip { channel: Option<usize>, now: Timestamp, letter: Box<DeadLetter> },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Body {
    Delta {
        rows: Vec<Rows>,
        progress: Box<Progress>,
        /// What was added to the backlog, and is still in it.
        admitted: Queue<Chunk>,
        outputs: Vec<Queue<Chunk>>,
    },
    #[serde(rename = "Steps")]
    Decisions {
        #[serde(rename = "steps")]
        decisions: Vec<Decision>,
        /// What each channel gave, and then what was added to the backlog.
        inputs: Vec<Queue<Chunk>>,
        /// The rows that no standby could compute.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        rows: Vec<Rows>,
        /// Of the output, so that a replica knows if it computed something else.
        digest: u64,
    },
}

/// Part of the state, for one joining standby.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Piece {
    pub(crate) to: ReplicaId,
    pub(crate) rows: Rows,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Contents {
    pub(super) body: Body,
    /// What a journal keeps in place of decisions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    delta: Option<Body>,
    /// What downstream has acknowledged, so that followers trim their outboxes too.
    pub(super) acknowledged: Vec<Position>,
    /// The task cut for this checkpoint at the end of the entry.
    pub(super) cut: Option<CheckpointId>,
    pub(super) piece: Option<Piece>,
    bytes: usize,
    /// Whether it changes nothing, and was sealed only to show a read that the primary is still that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_void: bool,
}

/// One numbered piece of a primary's work.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry(pub(super) Arc<Contents>);

impl Entry {
    /// The entry as a journal keeps it: a delta, with a piece only if that is for `holder`.
    pub(crate) fn for_journal(&self, holder: Option<ReplicaId>) -> Self {
        let Contents { body, delta, acknowledged, cut, piece, bytes, is_void } = &*self.0;
        let foreign = piece.as_ref().filter(|piece| Some(piece.to) != holder);
        if delta.is_none() && foreign.is_none() {
            return self.clone();
        }
        Self(Arc::new(Contents {
            body: delta.as_ref().unwrap_or(body).clone(),
            delta: None,
            acknowledged: acknowledged.clone(),
            cut: *cut,
            piece: piece.clone().filter(|_| foreign.is_none()),
            bytes: bytes - foreign.map_or(0, |piece| piece.rows.bytes),
            is_void: *is_void,
        }))
    }

    /// Whether nothing is lost with it.
    pub(crate) fn is_void(&self) -> bool {
        self.0.is_void
    }

    /// The output that it holds.
    #[cfg(feature = "cluster")]
    pub(crate) fn outputs(&self) -> impl Iterator<Item = Chunk> {
        let outputs =
            if let Body::Delta { outputs, .. } = &self.0.body { &outputs[..] } else { &[] };
        outputs.iter().flat_map(Queue::runs)
    }

    #[cfg(all(test, feature = "cluster"))]
    pub(crate) fn of_output(chunk: Chunk) -> Self {
        let (inputs, steps, counters, cut, rows, admitted, acknowledged) = Default::default();
        let (clock, mut output) =
            (crate::dataflow::logic::EventClock::new(0, 0..0), Queue::default());
        let progress =
            Box::new(Progress { inputs, clock, now: Timestamp::MIN, steps, counters, cut });
        output.push(chunk);
        let body = Body::Delta { rows, progress, admitted, outputs: vec![output] };
        Self(Arc::new(Contents {
            body,
            delta: None,
            acknowledged,
            cut: None,
            piece: None,
            bytes: 0,
            is_void: false,
        }))
    }

    /// Fails if a value in a delta would not come back from a journal.
    pub(crate) fn check_round_trip(&self) -> Result<()> {
        let Body::Delta { rows, admitted, outputs, .. } = &self.0.body else { return Ok(()) };
        rows.iter().try_for_each(Rows::check_round_trip)?;
        let mut chunks = outputs.iter().chain([admitted]).flat_map(Queue::runs);
        chunks.try_for_each(|chunk| chunk.check_round_trip())
    }
}

impl Weigh for Entry {
    fn bytes(&self) -> usize {
        self.0.bytes
    }
}

/// A task between two entries, but for its rows. A joining standby starts from this.
#[derive(Debug, Serialize, Deserialize)]
pub struct Image {
    pub(crate) progress: Progress,
    pub(crate) backlog: Queue<Chunk>,
    pub(crate) outboxes: Vec<Queue<Chunk>>,
    /// How many rows each table has, if that is known.
    pub(crate) sizes: Vec<usize>,
}

/// The entry that is being made.
#[derive(Default)]
pub(super) struct OpenEntry {
    pub(super) form: EntryForm,
    pub(super) decisions: Vec<Decision>,
    pub(super) digests: Vec<u64>,

    output_bytes: usize,
    request_bytes: usize,
    /// Where the outboxes and the backlog ended when it was opened.
    outputs: Vec<Position>,
    backlog: Position,
}

impl Task {
    /// Opens the next entry. The one before must be sealed or applied.
    pub(crate) fn begin_entry(&mut self, form: EntryForm) {
        let last_cut = self.cursor.cut().id;
        self.logic.each_table(|table| {
            let is_sent =
                form.has_delta() || (form.is_mirrored() && CLOCKED_TABLES.contains(&table.name()));
            table.begin_entry(last_cut, is_sent);
        });
        self.cursor.set_changed(false);
        self.open = OpenEntry {
            form,
            digests: if form.has_decisions() {
                vec![0; self.channels.outboxes.len()]
            } else {
                Vec::new()
            },
            outputs: self.channels.output_positions(),
            backlog: self.channels.backlog().queue().end(),
            ..OpenEntry::default()
        };
    }

    /// How much the open entry has put into the outboxes.
    pub(crate) fn output_bytes(&self) -> usize {
        self.open.output_bytes
    }

    /// Whether the open entry should be sealed for its size alone.
    pub(crate) fn entry_is_large(&mut self) -> bool {
        const MOST_ROWS: usize = 32 << 10;
        let mut rows = self.open.decisions.len();
        self.logic.each_table(|table| rows += table.dirty_rows());
        rows >= MOST_ROWS
            || self.open.output_bytes + self.open.request_bytes
                >= self.plan.config.channel_bytes / 4
    }

    pub(super) fn record(&mut self, decision: Decision) {
        self.cursor.set_changed(true);
        if self.open.form.has_decisions() {
            self.open.decisions.push(decision);
        }
    }

    /// Notes that `request` is served, from when the dice had `seed`.
    pub(super) fn record_request(&mut self, request: &Request, seed: u64) {
        self.cursor.set_changed(true);
        if self.open.form.has_decisions() {
            let bytes = if let Operation::Handle(packet, _) = &request.operation {
                packet.weigh()
            } else {
                0
            };
            self.open.request_bytes += size_of::<Request>() + bytes;
            self.record(Decision::Serve {
                request: Box::new(request.clone()),
                now: self.now,
                seed,
            });
        }
    }

    /// Moves the batches that steps have gathered into the outboxes.
    pub(crate) fn flush(&mut self) {
        let mut digests = std::mem::take(&mut self.open.digests);
        let mut command = StepCommand::Flush {
            into: &mut |channel, chunk: Chunk| {
                self.open.output_bytes += chunk.bytes();
                self.spot_checks.offer(channel, &chunk);
                self.channels.outboxes.get_mut(channel).push(chunk);
            },
            digests: Some(&mut digests[..]).filter(|digests| !digests.is_empty()),
        };
        self.logic.outlet().apply(&mut command);
        self.letters.apply(&mut command);
        self.open.digests = digests;
        self.flow.bytes = 0;
    }

    pub(super) fn digest(&self) -> u64 {
        codec::digest(&self.open.digests)
    }

    /// Ends the open entry, or a replayed one.
    pub(super) fn end_entry(&mut self, cut: Option<CheckpointId>) {
        let entry = self.cursor.last().next();
        self.cursor.move_to(entry);
        if let Some(id) = cut {
            self.cursor.set_cut(CutMark { id, entry, inputs: self.channels.input_positions() });
        }
    }

    /// Ends the open entry, and opens one in the form `next`.
    pub(crate) fn seal(
        &mut self,
        cut: Option<CheckpointId>,
        piece: Option<Piece>,
        next: EntryForm,
    ) -> Result<Entry> {
        let is_new = cut.is_none_or(|id| id > self.cursor.cut().id);
        invariant!(is_new, "a task cuts once for each checkpoint, in order");
        self.flush();
        self.spot_check()?;
        self.end_entry(cut);
        let mut rows = Vec::new();
        self.logic.each_table(|table| {
            if self.open.form == EntryForm::Delta {
                table.drop_unseen();
            }
            rows.extend(table.take_delta());
        });
        let (body, delta, body_bytes) = match self.open.form {
            EntryForm::Delta => self.delta(rows).map(|(body, bytes)| (body, None, bytes))?,
            form => {
                let (body, bytes) = self.decisions(&rows);
                let (delta, delta_bytes) =
                    form.has_delta().then(|| self.delta(rows)).transpose()?.unzip();
                (body, delta, bytes + delta_bytes.unwrap_or(0))
            }
        };
        let acknowledged =
            self.channels.outboxes.iter().map(|outbox| outbox.queue().start()).collect();
        let piece_bytes = piece.as_ref().map_or(0, |piece| piece.rows.bytes);
        let bytes = size_of::<Contents>() + body_bytes + piece_bytes;
        let is_void =
            self.cursor.is_only_demanded() && body_bytes == 0 && cut.is_none() && piece.is_none();
        self.channels.forget_consumed();
        self.begin_entry(next);
        Ok(Entry(Arc::new(Contents { body, delta, acknowledged, cut, piece, bytes, is_void })))
    }

    fn delta(&mut self, rows: Vec<Rows>) -> Result<(Body, usize)> {
        let admitted = self.channels.backlog().waiting(self.open.backlog);
        let outputs = self.channels.outboxes.iter().zip(&self.open.outputs);
        let outputs =
            outputs.map(|(outbox, &from)| outbox.queue().part(from, outbox.queue().end()));
        let outputs = outputs.collect();
        let row_bytes: usize = rows.iter().map(|rows| rows.bytes).sum();
        let bytes = row_bytes + admitted.bytes() + self.open.output_bytes;
        Ok((Body::Delta { rows, progress: Box::new(self.progress()?), admitted, outputs }, bytes))
    }

    fn decisions(&mut self, changed: &[Rows]) -> (Body, usize) {
        let mut inputs = Vec::new();
        if self.open.form.is_mirrored() {
            let backlog = self.channels.backlog().queue();
            inputs.extend(self.channels.inputs().iter().map(Inbox::recent));
            inputs.push(backlog.part(self.open.backlog, backlog.end()));
        }
        let rows: Vec<_> =
            changed.iter().filter(|it| CLOCKED_TABLES.contains(&&*it.table)).cloned().collect();
        let decisions = std::mem::take(&mut self.open.decisions);
        let bytes =
            inputs.iter().map(Queue::bytes).chain(rows.iter().map(|it| it.bytes)).sum::<usize>();
        let bytes = bytes + size_of_val(&decisions[..]) + self.open.request_bytes;
        (Body::Decisions { decisions, inputs, rows, digest: self.digest() }, bytes)
    }

    /// The task as it stands. No change may be unsealed.
    pub(crate) fn image(&mut self) -> Result<Image> {
        invariant!(!self.cursor.has_changed(), "an image is taken between entries");
        let mut sizes = Vec::new();
        self.logic.each_table(|table| sizes.push(table.reserve(0)));
        Ok(Image {
            sizes,
            progress: self.progress()?,
            backlog: self.channels.backlog().waiting(Position(0)),
            outboxes: self.channels.outboxes.iter().map(|outbox| outbox.queue().clone()).collect(),
        })
    }
}
