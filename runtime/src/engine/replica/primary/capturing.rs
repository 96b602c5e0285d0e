//! After its cut: capturing a task's state, and writing it to the store.

use standfast_replication::{
    Barrier, Captured, Chain, CheckpointId, Cut, EntryIndex, Position, Probe, Queue, Receipt,
    ToStore,
};

use super::aligning::is_aligned;
use super::gate::Committed;
use crate::base::error::{ErrorKind, Result};
use crate::dataflow::flow::Chunk;
use crate::dataflow::state::Rows;
use crate::engine::replica::{File, Notification, ReplicaContext, Returned};
use crate::engine::store::{InFlight, TaskPart};
use crate::engine::task::{Channels, Task};

/// Rows are written in files of about this size, one at a time, which bounds the memory they take.
const FILE_BYTES: usize = 8 << 20;

/// After the cut.
pub(super) struct Capturing {
    cut: Cut<Chunk>,
    entry: EntryIndex,
    is_announced: bool,
    summary: Captured,
    /// What it builds on.
    chain: Chain,
    part: TaskPart,
    /// The table being captured. `None` when all are.
    table: Option<usize>,
    rows: Vec<Rows>,
    writing_rows: bool,
    /// Taken once every receiver has answered.
    backlog: Option<Queue<Chunk>>,
    writing_in_flight: bool,
    /// What the supervisor is to hear, and whether it has.
    outcome: Option<Notification>,
    told: bool,
}

impl Capturing {
    /// Starts on the cut that the task has just sealed, with what has changed since `base`.
    pub(super) fn new(
        task: &mut Task,
        (base, chain): (Option<CheckpointId>, Chain),
        journal_from: u64,
        poisoned: bool,
    ) -> Result<Self> {
        let id = task.cursor.cut().id;
        task.logic.each_table(|table| table.begin_capture(Some(base.unwrap_or_default())));
        let backlog = task.channels.backlog().waiting(Position(0));
        let calm = !poisoned && backlog.is_empty() && !task.is_due() && is_aligned(id, task);
        // A sink's receiver is the outside world, which has what the tokens cover.
        if let (_, Some(staged)) = task.channels.own() {
            let position = staged.queue().start();
            let answer = Some(Barrier { checkpoint: id, position });
            staged.receive(Receipt {
                received: position,
                credit: position,
                acknowledged: position,
                answer,
            });
        }
        let mut part = TaskPart { is_base: base.is_none(), journal_from, ..TaskPart::at(task)? };
        let mut summary = Captured { id, is_base: part.is_base, row_bytes: 0, calm, renewed: None };
        if let Some(heritage) = task.heritage.as_ref().filter(|it| Some(it.checkpoint) == base) {
            Probe::FilesInherited.hit();
            (part.is_base, part.rows, summary.renewed) =
                (true, heritage.files.clone(), Some(chain));
        }
        Ok(Self {
            cut: Cut::new(id, task.channels.inputs(), &task.channels.outboxes),
            entry: task.cursor.last(),
            is_announced: false,
            summary,
            chain,
            part,
            table: Some(0),
            rows: Vec::new(),
            writing_rows: false,
            backlog: Some(backlog),
            writing_in_flight: false,
            outcome: None,
            told: false,
        })
    }

    /// Says that the files of checkpoints up to this one are no longer needed, and what that leaves.
    pub(super) fn shorten(&mut self, (last, chain): (CheckpointId, Chain)) {
        (self.part.supersedes, self.summary.renewed) = (Some(last), Some(chain));
    }

    pub(super) fn id(&self) -> CheckpointId {
        self.summary.id
    }

    pub(super) fn cut(&self) -> &Cut<Chunk> {
        &self.cut
    }

    /// The supervisor may have missed the outcome.
    pub(super) fn repeat(&mut self) {
        self.told = false;
    }

    /// Once the cut is committed: raises the barriers, and answers those that have come.
    pub(super) fn announce(&mut self, committed: &Committed, task: &mut Task) {
        if !committed.holds(self.entry) {
            return;
        }
        let Channels { inboxes, outboxes, .. } = &mut task.channels;
        if !std::mem::replace(&mut self.is_announced, true) {
            self.cut.raise(outboxes.all_mut());
            // A channel whose barrier came before the cut may be at rest by now.
            inboxes.all_mut();
        }
        inboxes.each_active(|channel, inbox| self.cut.answer(channel, inbox));
    }

    /// Does a bounded amount of work, and returns whether there is more to do at once.
    pub(super) fn work(
        &mut self,
        committed: &Committed,
        task: &mut Task,
        most_rows: usize,
        cx: &mut ReplicaContext,
    ) -> bool {
        let mut busy = false;
        if self.outcome.is_none() {
            busy = self.capture(task, most_rows, cx);
            self.store_in_flight(task, cx);
            let captured = self.table.is_none() && self.rows.is_empty() && !self.writing_rows;
            let stored = self.backlog.is_none() && !self.writing_in_flight;
            if captured && stored && committed.holds(self.entry) {
                self.part.chain = Some(self.summary.extend(self.chain));
                let snapshot = || Notification::Snapshot(self.summary, Box::new(self.part.clone()));
                self.outcome.get_or_insert_with(snapshot);
            }
        }
        if let Some(outcome) = self.outcome.as_ref().filter(|_| !self.told) {
            self.told = true;
            cx.notify(outcome.clone());
        }
        busy
    }

    fn capture(&mut self, task: &mut Task, most_rows: usize, cx: &mut ReplicaContext) -> bool {
        let is_full =
            |rows: &[Rows]| rows.iter().map(|rows| rows.bytes).sum::<usize>() >= FILE_BYTES;
        if let Some(index) = self.table.filter(|_| !is_full(&self.rows)) {
            match task.logic.table(index).map(|table| table.capture(most_rows)) {
                Some(Some(piece)) => self.rows.extend(piece),
                Some(None) => self.table = Some(index + 1),
                None => self.table = None,
            }
        }
        let more = self.table.is_some() && !is_full(&self.rows);
        if more || self.writing_rows || self.rows.is_empty() {
            return more;
        }
        let (id, rows, store) =
            (self.id(), std::mem::take(&mut self.rows), cx.deployment.store.clone());
        let name =
            TaskPart::file_name(id, cx.task, cx.fence(), &format!("rows{}", self.part.rows.len()));
        self.part.rows.push(name.clone());
        self.writing_rows = true;
        let checks = cx.config().checks_stored_values();
        cx.call(true, async move {
            let written = async {
                rows.iter().filter(|_| checks).try_for_each(Rows::check_round_trip)?;
                TaskPart::write_rows(&*store, &name, &rows).await
            };
            Returned::Written(id, File::Rows, written.await)
        });
        self.table.is_some()
    }

    fn store_in_flight(&mut self, task: &Task, cx: &mut ReplicaContext) {
        if self.backlog.is_none() {
            return;
        }
        let outputs = match self.cut.stored(&task.channels.outboxes) {
            ToStore::Waiting => return,
            ToStore::Mismatch => {
                return self.decline("a receiver cut outside what its sender holds");
            }
            ToStore::Ready(outputs) => outputs,
        };
        let in_flight = InFlight { outputs, backlog: self.backlog.take().unwrap_or_default() };
        let channels = 0..in_flight.outputs.len();
        self.part.stored_channels =
            channels.filter(|&n| !in_flight.outputs[n].is_empty()).collect();
        if self.part.stored_channels.is_empty() && in_flight.backlog.is_empty() {
            return;
        }
        let (id, store) = (self.id(), cx.deployment.store.clone());
        let name = TaskPart::file_name(id, cx.task, cx.fence(), "in-flight");
        self.part.in_flight = Some(name.clone());
        self.writing_in_flight = true;
        let checks = cx.config().checks_stored_values();
        cx.call(true, async move {
            let written = async {
                let chunks =
                    in_flight.outputs.iter().chain([&in_flight.backlog]).flat_map(Queue::runs);
                chunks.filter(|_| checks).try_for_each(|chunk| chunk.check_round_trip())?;
                TaskPart::write_in_flight(&*store, &name, &in_flight).await
            };
            Returned::Written(id, File::InFlight, written.await)
        });
    }

    /// Takes a write's outcome. What cannot be encoded never will be, so that fails the job.
    pub(super) fn written(&mut self, file: File, outcome: Result<u64>) -> Result<()> {
        match (file, outcome) {
            (File::Rows, Ok(bytes)) => {
                self.writing_rows = false;
                self.summary.row_bytes += bytes;
            }
            (File::InFlight, Ok(bytes)) => {
                self.writing_in_flight = false;
                self.part.in_flight_bytes = bytes;
            }
            (_, Err(error)) if error.kind() == ErrorKind::Store => self.decline(&error.to_string()),
            (_, Err(error)) => return Err(error),
        }
        Ok(())
    }

    fn decline(&mut self, reason: &str) {
        let declined = Notification::Declined(self.id(), reason.to_owned());
        self.outcome.get_or_insert(declined);
    }
}
