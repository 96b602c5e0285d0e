//! That a task's values would come back, and that what comes back still fits the program.

use standfast_replication::{CheckpointId, TaskId};

use super::Task;
use crate::base::codec::AllowedLoss;
use crate::base::config::Config;
use crate::base::data::Part;
use crate::base::error::{Result, fail};
use crate::dataflow::flow::Chunk;
use crate::dataflow::graph::Plan;
use crate::dataflow::logic::Logic;
use crate::dataflow::shape::OperatorShape;
use crate::dataflow::state::Rows;

/// The checks of one channel come ever more rarely, down to one in so many records.
const RAREST: u64 = 1 << 20;

/// Tries the first values that a task makes, and a few later ones, so that a type that cannot come
/// back is found at once. Those that are stored are all tried, off the worker's thread.
pub(super) struct SpotChecks {
    /// For each output channel, and last for the task's own state: the records so far, and how
    /// many there must be for the next check.
    counts: Vec<(u64, u64)>,
    outcome: Result<()>,
}

impl SpotChecks {
    pub(super) fn new(channels: usize, config: &Config) -> Self {
        let counts = if config.check_values { vec![(0, 1); channels + 1] } else { Vec::new() };
        Self { counts, outcome: Ok(()) }
    }

    fn is_due(&mut self, place: usize, more: u64) -> bool {
        let Some((count, next)) = self.counts.get_mut(place) else { return false };
        *count += more;
        let is_due = count >= next && self.outcome.is_ok();
        if is_due {
            *next = *count + RAREST.min(*count);
        }
        is_due
    }

    pub(super) fn offer(&mut self, channel: usize, chunk: &Chunk) {
        if self.is_due(channel, chunk.records_made()) {
            self.outcome = chunk.check_round_trip();
        }
    }
}

impl Task {
    /// Ends an entry's checks. Without a store little depends on them, so a fault is a warning.
    pub(super) fn spot_check(&mut self) -> Result<()> {
        let (own, checks) = (self.channels.outboxes.len(), &mut self.spot_checks);
        let counted = checks.counts.get(own).map_or(0, |it| it.0);
        if checks.is_due(own, self.records_taken - counted) {
            let mut rows = Vec::new();
            self.logic.each_table(|table| {
                let mut scan = table.begin_copy(CheckpointId(0));
                rows.extend(table.copy(&mut scan, 16));
            });
            let read = self.channels.backlog().queue().runs().find(|it| it.records_made() > 0);
            let outcome = read.iter().try_for_each(Chunk::check_round_trip);
            checks.outcome =
                outcome.and_then(|()| rows.iter().try_for_each(Rows::check_round_trip));
        }
        match std::mem::replace(&mut checks.outcome, Ok(())) {
            Err(error) if !self.plan.config.checks_stored_values() => {
                tracing::warn!(task = %self.plan.name(self.id), "{error}");
                checks.counts.clear();
                Ok(())
            }
            outcome => outcome,
        }
    }
}

/// What `task` may lose of what its operator stored as `old`, unless it is certain to lose nothing.
pub(crate) fn allowed_loss<'a>(
    plan: &'a Plan,
    task: TaskId,
    old: &OperatorShape,
) -> Option<AllowedLoss<'a>> {
    let head = plan.head(task);
    let is_certain = old.signature.as_ref().is_some_and(|old| head.signature.has_types_of(old));
    let (dropped, is_lenient) = (&plan.config.drop_state, old.signature.is_none());
    (!is_certain).then_some(AllowedLoss { operator: &head.name, dropped, is_lenient })
}

/// Applies rows that this program wrote, or with a `allowed_loss` another.
pub(crate) fn apply_rows(
    logic: &mut (dyn Logic + 'static),
    rows: &Rows,
    allowed_loss: Option<AllowedLoss<'_>>,
) -> Result<()> {
    let table = logic.named_table(&rows.table)?;
    allowed_loss.map_or(Ok(()), |allowed_loss| table.check_fit(rows, allowed_loss))?;
    table.apply(rows)
}

/// Checks records that were stored on their way to `part` of the operator that was `old`, and of
/// which `task` is now one.
pub(crate) fn check_queued(
    plan: &Plan,
    task: TaskId,
    (old, part): (&OperatorShape, Part),
    chunk: &Chunk,
) -> Result<()> {
    let Some(allowed_loss) = allowed_loss(plan, task, old) else { return Ok(()) };
    let checked = (plan.head(task).wire.check)(chunk, allowed_loss, part);
    let checked = checked.and_then(|is_in_place| check_keys(is_in_place, plan, task));
    checked.map_err(|error| error.in_operator(&old.name))
}

/// With one task, it does not matter where a key was.
pub(crate) fn check_keys(are_in_place: bool, plan: &Plan, task: TaskId) -> Result<()> {
    if !are_in_place && plan.task(task).part.count() > 1 {
        fail!(
            Incompatible,
            "its type of key has changed, so that stored keys belong to other tasks than hold them; \
             after a clean stop of the old program, run the new one once with this operator's \
             parallelism at 1"
        );
    }
    Ok(())
}
