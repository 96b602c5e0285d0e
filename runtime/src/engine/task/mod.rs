//! One parallel instance of an operator: its logic, its state, and its ends of the channels.
//!
//! A task is deterministic. Given the same elements and the same [`Decision`]s, every replica of it
//! writes the same state, and emits the same elements at the same positions.

mod entry;
mod replay;
mod rig;
mod run;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use standfast_replication::{CheckpointId, EntryIndex, Inbox, Outbox, Position, Queue, TaskId};

use self::entry::{Decision, OpenEntry};
pub use self::entry::{Entry, Image};
pub(crate) use self::entry::{EntryForm, Piece};
pub(crate) use self::replay::Replayed;
pub use self::rig::Rig;
pub use self::run::Pace;
use crate::base::error::{Result, fail};
use crate::base::event::DeadLetter;
use crate::base::time::Timestamp;
use crate::dataflow::flow::{Chunk, Flow, Next, StepCommand, StepStates, Suspended};
use crate::dataflow::graph::Plan;
use crate::dataflow::logic::{Counters, EventClock, Logic};
use crate::dataflow::shape::Role;
use crate::dataflow::state::Rows;

/// Where a task cut for a checkpoint.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct CutMark {
    pub(crate) id: CheckpointId,
    pub(crate) entry: EntryIndex,
    pub(crate) inputs: Vec<Position>,
}

/// All of a task's state that is neither rows nor elements.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Progress {
    inputs: Vec<Position>,
    pub(crate) clock: EventClock,
    pub(crate) now: Timestamp,
    pub(crate) steps: StepStates,
    pub(crate) counters: Counters,
    pub(crate) cut: CutMark,
}

pub(crate) struct Task {
    pub(crate) plan: Arc<Plan>,
    pub(crate) id: TaskId,
    pub(crate) job: u64,
    pub(crate) logic: Box<dyn Logic>,
    letters: Next<DeadLetter>,
    /// One for each input channel, then the backlog: what a source read, or a restore left.
    pub(crate) inboxes: Vec<Inbox<Chunk>>,
    /// One for each output channel. A sink has one for the outside world.
    pub(crate) outboxes: Vec<Outbox<Chunk>>,
    pub(crate) clock: EventClock,
    pub(crate) now: Timestamp,
    random: fastrand::Rng,
    pub(crate) counters: Counters,
    /// For monitoring alone: the records that this replica has processed.
    pub(crate) records_taken: u64,
    pub(crate) cut: CutMark,
    /// The last entry that was sealed or applied.
    pub(crate) entry: EntryIndex,
    open: OpenEntry,
    flow: Flow,
    suspended: Suspended,
    rejected: Vec<DeadLetter>,
    /// Dead letters that the application has not been told of.
    pub(crate) set_aside: Vec<DeadLetter>,
    /// How far the next entry has been replayed: steps, and units within a step.
    replayed: Option<(usize, u64)>,
}

impl Task {
    /// A task that has done nothing.
    pub(crate) fn new(plan: Arc<Plan>, id: TaskId, job: u64) -> Self {
        let (logic, letters) = plan.build(id, job);
        let (layout, operator) = (plan.task(id), plan.operator(id));
        let outboxes = layout.outputs.len() + usize::from(operator.role == Role::Sink);
        // A source has no channel, and its backlog stands in for one.
        let clock = EventClock::new(layout.inputs.len().max(1), operator.groups(layout.part));
        Self {
            id,
            job,
            logic,
            letters,
            inboxes: (0..=layout.inputs.len()).map(|_| Inbox::at(Position(0))).collect(),
            outboxes: (0..outboxes).map(|_| Outbox::new(Queue::default())).collect(),
            clock,
            now: Timestamp::MIN,
            random: fastrand::Rng::with_seed(0),
            counters: Counters::default(),
            records_taken: 0,
            cut: CutMark::default(),
            entry: EntryIndex(0),
            open: OpenEntry::default(),
            flow: Flow::default(),
            suspended: Suspended::default(),
            rejected: Vec::new(),
            set_aside: Vec::new(),
            replayed: None,
            plan,
        }
    }

    /// The number of the backlog among the inboxes, which is also the number of input channels.
    pub(crate) fn backlog(&self) -> usize {
        self.inboxes.len() - 1
    }

    pub(crate) fn input_positions(&self) -> Vec<Position> {
        self.inboxes.iter().map(Inbox::consumed).collect()
    }

    pub(crate) fn output_positions(&self) -> Vec<Position> {
        self.outboxes.iter().map(|outbox| outbox.queue().end()).collect()
    }

    /// Whether a `flat_map` holds records that it has not expanded in full.
    pub(crate) fn is_suspended(&self) -> bool {
        self.suspended.any
    }

    pub(crate) fn progress(&mut self) -> Result<Progress> {
        let mut steps = Ok(Vec::new());
        self.command(&mut StepCommand::Save(&mut steps));
        Ok(Progress {
            inputs: self.input_positions(),
            clock: self.clock.clone(),
            now: self.now,
            steps: steps?,
            counters: self.counters,
            cut: self.cut.clone(),
        })
    }

    fn set_progress(&mut self, progress: &Progress) -> Result<()> {
        for (inbox, &position) in self.inboxes.iter_mut().zip(&progress.inputs) {
            inbox.forget(position);
        }
        self.clock = progress.clock.clone();
        self.now = progress.now;
        self.counters = progress.counters;
        self.cut = progress.cut.clone();
        let mut loaded = Ok(());
        self.command(&mut StepCommand::Load(&progress.steps, &mut loaded));
        self.survey();
        loaded
    }

    pub(crate) fn command(&mut self, command: &mut StepCommand<'_>) {
        self.logic.outlet().apply(command);
        self.letters.apply(command);
    }

    pub(crate) fn survey(&mut self) {
        let mut suspended = Suspended::default();
        self.command(&mut StepCommand::Survey(&mut suspended));
        self.suspended = suspended;
    }
}

pub(crate) fn apply_rows(logic: &mut (dyn Logic + 'static), rows: &Rows) -> Result<()> {
    let mut applied = None;
    logic.each_table(|table| {
        if table.name() == rows.table {
            applied = Some(table.apply(rows));
        }
    });
    match applied {
        Some(result) => result,
        None => fail!(Incompatible, "it no longer declares the state `{}`", rows.table),
    }
}
