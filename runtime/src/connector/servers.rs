//! What the connectors to servers share.

use crate::base::failure::Failure;
use crate::dataflow::endpoint::{BatchId, Recovery};

impl Recovery {
    /// This task, and the former tasks that it answers for.
    pub(super) fn tasks(&self) -> Vec<usize> {
        let former =
            self.latest.iter().map(|batch| batch.task).filter(|&it| it != self.part.index());
        former.chain([self.part.index()]).collect()
    }

    /// Refuses a destination whose last batch shows that it does not go with the store.
    pub(super) fn check_last(&self, last: BatchId) -> Result<(), Failure> {
        if last.job != self.job && !self.accepts_rollback {
            return Err(Failure::fatal(
                "it holds the output of a run with another store, or with none, and this run would \
                 repeat that; use that run's store, or set `output.accept_rollback`",
            ));
        }
        self.check_not_ahead(&last)
    }
}

/// Input that a source had yet to read is gone. That fails the job, unless gaps are `skipped`.
#[cfg(any(feature = "kafka", feature = "nats"))]
pub(super) fn gap(
    place: &str,
    missing: std::ops::Range<u64>,
    skipped: bool,
) -> Result<(), Failure> {
    let (count, first, last) = (missing.end - missing.start, missing.start, missing.end - 1);
    let message = format!(
        "{count} messages of {place}, from {first} to {last}, expired before they were read"
    );
    if !skipped {
        return Err(Failure::fatal(message + "; to go on without them, use `skip_gaps`"));
    }
    tracing::warn!("{message}");
    Ok(())
}
