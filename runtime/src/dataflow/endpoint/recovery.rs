//! Whether a destination goes with a task's state.

use standfast_replication::Fence;

use super::BatchId;
use crate::base::data::Part;
use crate::base::failure::Failure;

/// What a sink's task knows of earlier batches when it opens.
#[derive(Clone, Debug)]
pub struct Recovery {
    pub(crate) name: String,
    /// The name of the job.
    #[cfg_attr(not(feature = "kafka"), expect(dead_code, reason = "only Kafka's ids need it"))]
    pub(crate) job_name: String,
    /// The store's number, which all sinks of the job share.
    pub(crate) store: u64,
    pub(crate) job: u64,
    pub(crate) part: Part,
    pub(crate) fence: Fence,
    pub(crate) pending: Vec<BatchId>,
    /// The last batch of each task that this one answers for.
    pub(crate) latest: Vec<BatchId>,
    /// Of each of those tasks, the last batch with records that is known to be committed.
    pub(crate) committed: Vec<BatchId>,
    pub(crate) accepts_rollback: bool,
    /// Whether this primary has had the sink open before.
    pub(crate) reopens: bool,
}

impl Recovery {
    /// The sink's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Tells this sink of this job from any other sink, of the same job or another. It is the same
    /// in every run from one store, while the sink keeps its name.
    pub fn job(&self) -> u64 {
        self.job
    }

    /// Which of the sink's tasks this is. It also answers for each former task that it
    /// [owns](Part::owns).
    pub fn part(&self) -> Part {
        self.part
    }

    /// Whether a batch that is not committed never will be, and is this task's to abort.
    pub fn is_abandoned(&self, batch: &BatchId) -> bool {
        self.answers_for(batch) && batch.fence <= self.fence && !self.pending.contains(batch)
    }

    /// Whether a committed batch is one that the task's state does not know of. The job would then
    /// repeat it, so the sink should refuse to open.
    ///
    /// It is false if the settings accept that, unless the store is a copy so old that new batches
    /// would not compare as greater than this one, and so would pass for committed.
    pub fn is_ahead(&self, batch: &BatchId) -> bool {
        self.hides_new_batches(batch) || (self.is_unknown(batch) && !self.accepts_rollback)
    }

    /// Whether the destination must hold earlier output of this job. If it holds none, it is the
    /// wrong one, and the sink should refuse to open. It is false if the settings accept that.
    pub fn expects_output(&self) -> bool {
        !self.latest.is_empty() && !self.accepts_rollback
    }

    /// For each task that this one answers for, the last batch with records that is known to be
    /// committed. A destination whose last batch of that task is an earlier one has lost output,
    /// as when it is restored from a backup, and the sink should refuse to open.
    pub fn committed(&self) -> &[BatchId] {
        &self.committed
    }

    /// Whether the settings say to go on, though output may be repeated or missing.
    pub fn accepts_rollback(&self) -> bool {
        self.accepts_rollback
    }

    /// Refuses a destination that has committed `batch`, if that [is ahead](Self::is_ahead).
    pub(crate) fn check_not_ahead(&self, batch: &BatchId) -> Result<(), Failure> {
        if self.hides_new_batches(batch) {
            return Err(Failure::fatal(
                "it holds later output than the store knows of, from a run that began after this \
                 copy of the store was made, so new output could be taken for that and be lost; \
                 use the latest store, or a new destination and `output.accept_rollback`",
            ));
        }
        if self.is_ahead(batch) {
            return Err(Failure::fatal(
                "it holds later output than the store knows of, and this run would repeat that; \
                 use the latest store, or set `output.accept_rollback`",
            ));
        }
        Ok(())
    }

    /// Whether a committed batch shows that another run has used this primary's fence, or a higher.
    ///
    /// A higher fence that appears between two openings is a successor's. A primary that is deposed
    /// before its first cannot tell, and may refuse: the supervisor no longer listens to it.
    fn hides_new_batches(&self, batch: &BatchId) -> bool {
        let is_successors = self.reopens && batch.fence > self.fence;
        self.is_unknown(batch) && batch.fence >= self.fence && !is_successors
    }

    fn is_unknown(&self, batch: &BatchId) -> bool {
        let known = self.latest.iter().any(|latest| latest.task == batch.task && batch <= latest);
        self.answers_for(batch) && !known
    }

    fn answers_for(&self, batch: &BatchId) -> bool {
        batch.job == self.job && self.part.owns(batch.task)
    }
}

#[cfg(test)]
mod tests {
    use standfast_replication::{Epoch, Generation};

    use super::*;
    use crate::internal::{batch_id, recovery};

    #[test]
    fn a_rollback_is_accepted_only_over_lower_fences_or_by_a_primary_that_sees_its_successor() {
        let fence =
            |generation, epoch| Fence { generation: Generation(generation), epoch: Epoch(epoch) };
        let known = batch_id(7, 0, fence(3, 2), 10);
        let strict = recovery(7, Part::new(0, 1), fence(3, 2), Vec::new(), vec![known]);
        let first = Recovery { accepts_rollback: true, ..strict.clone() };
        let again = Recovery { reopens: true, ..first.clone() };
        for (batch, expected) in [
            (known, [false, false, false]),
            (batch_id(8, 0, fence(9, 9), 0), [false, false, false]),
            (batch_id(7, 1, fence(2, 9), 0), [true, false, false]),
            (batch_id(7, 0, fence(3, 2), 11), [true, true, true]),
            (batch_id(7, 0, fence(3, 3), 0), [true, true, false]),
            (batch_id(7, 1, fence(4, 1), 0), [true, true, false]),
        ] {
            assert_eq!(
                [&strict, &first, &again].map(|it| it.is_ahead(&batch)),
                expected,
                "{batch}"
            );
        }
    }
}
