//! A primary's part in checkpoints: aligning before its cut, capturing after it.

use standfast_replication::{CheckpointId, Cut, JobRecord};

use super::aligning::{Aligning, waits_for_token};
use super::capturing::Capturing;
use super::gate::Committed;
use super::renewing::Renewing;
use crate::base::error::Result;
use crate::dataflow::flow::Chunk;
use crate::engine::replica::{File, ReplicaContext, Worked};
use crate::engine::task::{CutMark, Task};

/// Every barrier that may be raised has been. Sending needs this, or an element could pass its
/// barrier.
pub(super) struct Announced<'a> {
    /// The cut of the latest completed checkpoint.
    covered: &'a CutMark,
    /// The cut of the checkpoint under way, once the task has made it.
    cut: Option<&'a Cut<Chunk>>,
}

impl Announced<'_> {
    pub(super) fn covered(&self) -> &CutMark {
        self.covered
    }

    pub(super) fn cut(&self) -> Option<&Cut<Chunk>> {
        self.cut
    }
}

pub(super) struct Checkpointing {
    aligning: Option<Aligning>,
    capturing: Option<Capturing>,
    renewing: Option<Renewing>,
    /// The cut of the latest completed checkpoint of this generation.
    covered: CutMark,
    /// Whether a poison record was met since the last cut.
    poisoned: bool,
}

impl Checkpointing {
    pub(super) fn new(task: &Task) -> Self {
        Self {
            aligning: None,
            capturing: None,
            renewing: None,
            covered: task.cursor.cut().clone(),
            poisoned: false,
        }
    }

    pub(super) fn covered(&self) -> &CutMark {
        &self.covered
    }

    /// Notes that the task's last cut is in a completed checkpoint. Returns whether that is news.
    pub(super) fn cover(&mut self, task: &Task, record: &JobRecord) -> bool {
        let cut = task.cursor.cut();
        let is_news = record.latest_own() == Some(cut.id) && self.covered.id != cut.id;
        if is_news {
            self.covered = cut.clone();
        }
        is_news
    }

    pub(super) fn note_poison(&mut self) {
        self.poisoned = true;
    }

    /// Whether the task has stopped taking input, in order to cut.
    pub(super) fn is_cutting(&self) -> bool {
        self.aligning.as_ref().is_some_and(Aligning::has_arrived)
    }

    /// Whether it only waits for a sink to prepare.
    pub(super) fn awaits_token(&self, cx: &ReplicaContext) -> bool {
        self.is_cutting() && cx.record.pending.is_some_and(|it| waits_for_token(it, cx))
    }

    pub(super) fn is_aligned(&self) -> bool {
        self.aligning.as_ref().is_some_and(Aligning::is_aligned)
    }

    /// The checkpoint to cut for now, if there is one.
    pub(super) fn due_cut(
        &mut self,
        task: &Task,
        cx: &ReplicaContext,
    ) -> (Option<CheckpointId>, Worked) {
        let Some(pending) = cx.record.pending.filter(|it| it.id > task.cursor.cut().id) else {
            return (None, Worked::default());
        };
        let aligning = self.aligning.get_or_insert_with(|| Aligning::new(pending.id, cx.now));
        let had_arrived = aligning.has_arrived();
        let Err(again) = aligning.check(pending, task, cx) else {
            return (Some(pending.id), Worked::default());
        };
        (
            None,
            Worked::busy(aligning.has_arrived() != had_arrived).merge(Worked::until(again, cx.now)),
        )
    }

    /// Starts on the cut that the task has just sealed.
    pub(super) fn begin_capture(
        &mut self,
        task: &mut Task,
        journal_from: u64,
        cx: &ReplicaContext,
    ) -> Result<Worked> {
        let poisoned = std::mem::take(&mut self.poisoned);
        let latest = cx.record.latest_own();
        let heritage = task.heritage.as_ref();
        let heritage =
            heritage.filter(|it| cx.record.latest().is_some_and(|last| last.id == it.checkpoint));
        let chain = heritage.map_or(cx.own().chain, |it| it.chain);
        let base = latest.or(heritage.map(|it| it.checkpoint));
        let has_spilled = task.disk.as_ref().is_some_and(|disk| disk.has_spilled());
        let has_shrunk =
            task.logic.total(|it| it.lapsed() as u64) > task.logic.total(|it| it.size().0);
        // The job waits for its last checkpoint, so a new base is left to the next generation.
        let is_last = cx.record.pending.is_some_and(|pending| pending.last);
        let base = base.filter(|_| has_spilled || is_last || !(chain.is_worn() || has_shrunk));
        let mut capturing = Capturing::new(task, (base, chain), journal_from, poisoned)?;

        self.renewing.take_if(|renewing| latest.is_some_and(|id| renewing.is_done_by(id)));
        if self.renewing.is_none() && has_spilled && latest.is_some() {
            self.renewing = Renewing::begin(task, chain);
        }
        if let Some(renewing) = &mut self.renewing {
            renewing.allow();
            if renewing.is_done_by(capturing.id()) {
                capturing.shorten(renewing.outcome(chain));
            }
        }
        self.capturing = Some(capturing);
        self.aligning = None;
        Ok(Worked::busy(true))
    }

    pub(super) fn announce(&mut self, committed: &Committed, task: &mut Task) -> Announced<'_> {
        if let Some(capturing) = &mut self.capturing {
            capturing.announce(committed, task);
        }
        Announced { covered: &self.covered, cut: self.capturing.as_ref().map(Capturing::cut) }
    }

    pub(super) fn capture(
        &mut self,
        committed: &Committed,
        task: &mut Task,
        most_rows: usize,
        cx: &mut ReplicaContext,
    ) -> Worked {
        let capturing = self.capturing.as_mut().filter(|_| committed.entry().is_some());
        let is_capturing = capturing.is_some_and(|it| it.work(committed, task, most_rows, cx));
        Worked::busy(
            is_capturing || self.renewing.as_mut().is_some_and(|it| it.work(task, most_rows)),
        )
    }

    pub(super) fn take_written(
        &mut self,
        id: CheckpointId,
        file: File,
        outcome: Result<u64>,
    ) -> Result<()> {
        let capturing = self.capturing.as_mut().filter(|capturing| capturing.id() == id);
        capturing.map_or(Ok(()), |capturing| capturing.written(file, outcome))
    }

    /// The end of a checkpoint ends alignment and withholding.
    pub(super) fn take_record(&mut self, task: &mut Task, record: &JobRecord) {
        let pending = record.pending.map(|pending| pending.id);
        self.aligning.take_if(|aligning| Some(aligning.id()) != pending);
        if self.capturing.take_if(|capturing| Some(capturing.id()) != pending).is_some() {
            task.logic.each_table(|table| table.begin_capture(None));
        }
    }

    pub(super) fn repeat(&mut self) {
        if let Some(capturing) = &mut self.capturing {
            capturing.repeat();
        }
    }
}
