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

    /// Refuses a destination that has lost output of `task`, of which it `holds` this batch last,
    /// whole or not.
    pub(super) fn check_not_behind(
        &self,
        task: usize,
        holds: Option<(BatchId, bool)>,
    ) -> Result<(), Failure> {
        let holds = holds.filter(|it| it.0.job == self.job);
        let Some(committed) =
            self.committed.iter().find(|it| it.task == task && Some((**it, true)) > holds)
        else {
            return Ok(());
        };
        let from = holds.map_or("the start".to_owned(), |(last, is_whole)| {
            format!("{} batch {last}", if is_whole { "after" } else { "within" })
        });
        let gap = format!(
            "it lacks output that the job has committed, from {from} up to batch {committed}, as if \
             it was restored from a backup"
        );
        if !self.accepts_rollback {
            return Err(Failure::fatal(
                gap + "; set `output.accept_rollback` to go on without that, \
                 and with it `checkpoint.restore` to write it again from a savepoint that is no newer than the backup",
            ));
        }
        tracing::warn!(sink = self.name, "{gap}");
        Ok(())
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
