//! One parallel instance of an operator: its logic, its state, and its ends of the channels.
//!
//! A task is deterministic. Given the same elements and the same [`Decision`]s, every replica of it
//! writes the same state, and emits the same elements at the same positions.

mod channels;
mod checks;
mod cursor;
mod ends;
mod entry;
mod job_rig;
mod letters;
mod mail;
mod replay;
mod rig;
mod run;
mod serving;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use standfast_replication::{Chain, CheckpointId, EntryForm, Position, TaskId, Time};

pub(crate) use self::channels::Channels;
pub use self::channels::Pressure;
use self::checks::SpotChecks;
pub(crate) use self::checks::{allowed_loss, apply_rows, check_keys, check_queued};
pub(crate) use self::cursor::CutMark;
use self::cursor::EntryCursor;
pub(crate) use self::entry::Piece;
use self::entry::{Decision, OpenEntry};
pub use self::entry::{Entry, Image};
pub use self::job_rig::JobRig;
use self::letters::DeadLetters;
pub(crate) use self::replay::Replayed;
pub use self::rig::Rig;
pub use self::run::Pace;
use crate::base::error::{Error, Result};
use crate::base::time::Timestamp;
use crate::dataflow::flow::{Flow, Mark, StepCommand, StepStates, Suspended};
use crate::dataflow::graph::{Asked, Plan};
use crate::dataflow::logic::{Counters, EventClock, Logic, Parked};
use crate::dataflow::shape::Role;
use crate::dataflow::state::DiskStore;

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

/// A task's share of a checkpoint of an earlier generation, if the task reads those files as its own.
pub(crate) struct Heritage {
    pub(crate) checkpoint: CheckpointId,
    pub(crate) files: Vec<String>,
    pub(crate) chain: Chain,
}

#[repr(align(128))]
pub(crate) struct Task {
    pub(crate) plan: Arc<Plan>,
    pub(crate) id: TaskId,
    pub(crate) job: u64,
    pub(crate) logic: Box<dyn Logic>,
    /// Its way to the disk, under a budget.
    pub(crate) disk: Option<Arc<DiskStore>>,
    /// How many deletions its tables had to remember, when it last tidied them.
    pub(crate) tombstones: u64,
    /// The files that its generation's first checkpoint can build on.
    pub(crate) heritage: Option<Heritage>,
    /// If it shares the runs of earlier tasks: which copy of theirs.
    pub(crate) lineage: Option<usize>,
    pub(crate) channels: Channels,
    pub(crate) letters: DeadLetters,
    pub(crate) cursor: EntryCursor,
    open: OpenEntry,
    pub(crate) clock: EventClock,
    pub(crate) now: Timestamp,
    /// The steady clock, when requests were last served.
    steady: Time,
    pub(crate) parked: Parked,
    /// Whether the job's actors have more mail than their budget.
    is_congested: bool,
    /// Whether an actor's timers and sleeps are passed over for one turn.
    pub(crate) is_yielding: bool,
    random: fastrand::Rng,
    pub(crate) counters: Counters,
    /// For monitoring alone: the records that this replica has processed.
    pub(crate) records_taken: u64,
    flow: Flow,
    suspended: Suspended,
    spot_checks: SpotChecks,
}

impl Task {
    /// A task that has done nothing.
    pub(crate) fn new(plan: Arc<Plan>, id: TaskId, job: u64) -> Self {
        let (mut logic, letters) = plan.build(id, job);
        let disk = DiskStore::new(&plan.graph.budget, &plan.config).filter(|_| plan.may_spill(id));
        disk.iter().for_each(|disk| logic.attach(disk));
        let (layout, operator) = (plan.task(id), plan.operator(id));
        let (inputs, outputs) = (layout.inputs.len(), layout.outputs.len());
        let is_sink = operator.role == Role::Sink;
        // The backlog stands in for a channel from outside: a source's, or that of requests. Those
        // keep a task from ending, but do not hold back the event time of its streams.
        let has_both = inputs > 0 && plan.head(id).asked == Some(Asked::Requests);
        let channels = inputs.max(1) + usize::from(has_both);
        let mut clock = EventClock::new(channels, operator.groups(layout.part));
        if has_both && layout.inputs.iter().any(|end| !end.is_mail) {
            clock.observe(inputs, Mark::Idle);
        }
        // Mail has no say in event time, and keeps no task from ending.
        for channel in (0..inputs).filter(|&channel| layout.inputs[channel].is_mail) {
            clock.observe(channel, Mark::End);
        }
        // A table has no say in event time, even before it has said so.
        for channel in plan.awaited(id).channels {
            clock.observe(channel, Mark::Idle);
        }
        Self {
            id,
            job,
            logic,
            disk,
            tombstones: 0,
            heritage: None,
            lineage: None,
            channels: Channels::new(inputs, outputs, is_sink),
            letters: DeadLetters::new(letters),
            cursor: EntryCursor::default(),
            open: OpenEntry::default(),
            clock,
            now: Timestamp::MIN,
            steady: Time(0),
            parked: Parked::default(),
            is_congested: false,
            is_yielding: false,
            random: fastrand::Rng::with_seed(0),
            counters: Counters::default(),
            records_taken: 0,
            flow: Flow::default(),
            suspended: Suspended::default(),
            spot_checks: SpotChecks::new(outputs + usize::from(is_sink), &plan.config),
            plan,
        }
    }

    /// What has gone wrong with its state on disk. If anything has, all that it did since is void.
    pub(crate) fn fault(&self) -> Option<&Error> {
        self.disk.as_ref()?.fault()
    }

    /// Between strides: frees what `checkpoint` has made needless, and keeps within the budget. Returns whether there is more to do.
    pub(crate) fn tidy(&mut self, checkpoint: CheckpointId) -> bool {
        let (mut is_busy, mut tombstones) = (false, 0);
        self.logic.expire();
        self.logic.each_table(|table| {
            is_busy |= table.tidy(checkpoint);
            tombstones += table.tombstones() as u64;
        });
        let most = self.plan.config.most_tombstones();
        let was_over = std::mem::replace(&mut self.tombstones, tombstones) > most;
        is_busy || was_over != (tombstones > most)
    }

    /// Whether a `flat_map` holds records that it has not expanded in full.
    pub(crate) fn is_suspended(&self) -> bool {
        self.suspended.any
    }

    /// Whether it is a sink with input that no token covers, in its outbox or on the way there.
    pub(crate) fn has_staged(&self) -> bool {
        let is_coming = self.flow.bytes > 0 && self.cursor.has_changed();
        self.channels.staged().is_some_and(|it| !it.queue().is_empty() || is_coming)
    }

    pub(crate) fn progress(&mut self) -> Result<Progress> {
        let mut steps = Ok(Vec::new());
        self.command(&mut StepCommand::Save(&mut steps));
        Ok(Progress {
            inputs: self.channels.input_positions(),
            clock: self.clock.clone(),
            now: self.now,
            steps: steps?,
            counters: self.counters,
            cut: self.cursor.cut().clone(),
        })
    }

    fn set_progress(&mut self, progress: &Progress) -> Result<()> {
        for (inbox, &position) in self.channels.inboxes.all_mut().iter_mut().zip(&progress.inputs) {
            inbox.forget(position);
        }
        self.clock = progress.clock.clone();
        self.now = progress.now;
        self.counters = progress.counters;
        self.cursor.set_cut(progress.cut.clone());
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
        self.clock.set_ceiling(self.logic.waiting().and_then(|it| it.ceiling()));
    }
}
