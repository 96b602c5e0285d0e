//! The commit rule: nothing leaves a task before the entry that it depends on has committed.

use std::collections::VecDeque;

use standfast_replication::{Bug, EntryIndex, Log, Position, invariant};

use crate::dataflow::logic::Counters;
use crate::engine::replica::ReplicaContext;
use crate::engine::task::{Entry, Task};

/// What may leave once an entry commits.
struct Release {
    entry: EntryIndex,
    inputs: Vec<Position>,
    outputs: Vec<Position>,
    counters: Counters,
}

/// How far the gate has opened. Only [`CommitGate::release`] makes one, and all that lets
/// anything out of the task asks for one.
pub(super) struct Committed {
    /// `None` until the inherited entries have committed. Greetings leave before that.
    entry: Option<EntryIndex>,
    is_new: bool,
}

impl Committed {
    pub(super) fn entry(&self) -> Option<EntryIndex> {
        self.entry
    }

    pub(super) fn holds(&self, entry: EntryIndex) -> bool {
        self.entry >= Some(entry)
    }

    /// Whether this release let anything out.
    pub(super) fn is_new(&self) -> bool {
        self.is_new
    }
}

#[derive(Default)]
pub(super) struct CommitGate {
    waiting: VecDeque<Release>,
    released: Option<Release>,
}

impl CommitGate {
    /// Holds back what the task has done, up to its last entry.
    pub(super) fn hold(&mut self, task: &Task) {
        let (entry, before) = (task.cursor.last(), self.waiting.back().or(self.released.as_ref()));
        invariant!(before.is_none_or(|it| it.entry.next() == entry), "every entry passes the gate");
        self.waiting.push_back(Release {
            entry,
            inputs: task.channels.input_positions(),
            outputs: task.channels.output_positions(),
            counters: task.counters,
        });
    }

    /// Lets out what the committed entries of `log` hold.
    pub(super) fn release(
        &mut self,
        log: &Log<Entry>,
        task: &mut Task,
        cx: &ReplicaContext,
    ) -> Committed {
        let early = Bug::ReleaseBeforeCommit.is_planted();
        let commit = if early { task.cursor.last() } else { log.commit() };
        let mut is_new = false;
        while cx.is_quorate()
            && log.is_fenced()
            && let Some(release) = self.waiting.pop_front_if(|release| release.entry <= commit)
        {
            // The planted bug has to get past this, or it would prove nothing of the simulator.
            invariant!(release.entry <= log.commit() || early, "nothing uncommitted is released");
            task.channels.outboxes.each_active(|channel, it| it.release(release.outputs[channel]));
            (self.released, is_new) = (Some(release), true);
        }
        Committed { entry: self.released.as_ref().map(|release| release.entry), is_new }
    }

    /// How far each input had been consumed in the last committed entry.
    pub(super) fn inputs(&self, _: &Committed) -> &[Position] {
        self.released.as_ref().map_or(&[], |release| &release.inputs)
    }

    pub(super) fn counters(&self) -> Option<Counters> {
        self.released.as_ref().map(|release| release.counters)
    }
}
