//! A newer program that waits to take the job over from the nodes of an older one.

use std::sync::Arc;

use standfast_replication::{Backoff, Supervisor, Time};

use super::context::{CoordinatorContext, Outcome};
use super::startup::fit;
use crate::base::error::{ErrorKind, Result};
use crate::dataflow::graph::Plan;
use crate::engine::store::Manifest;

/// Trying the program on the latest checkpoint, so that it is refused before more old nodes go.
#[derive(Default)]
pub(super) struct Trial {
    under_way: bool,
    passed: bool,
    retry: Backoff,
}

impl Trial {
    pub(super) fn is_under_way(&self) -> bool {
        self.under_way
    }

    pub(super) fn has_passed(&self) -> bool {
        self.passed
    }

    pub(super) fn deadline(&self, now: Time) -> Option<Time> {
        self.retry.deadline(now)
    }

    /// Returns whether it has passed.
    pub(super) fn drive(
        &mut self,
        (plan, job): (&Arc<Plan>, u64),
        supervisor: &Supervisor,
        cx: &mut CoordinatorContext,
    ) -> bool {
        if !self.passed && !self.under_way && self.retry.is_over(cx.now) {
            self.under_way = true;
            let (next, latest) = (cx.deploy(plan.clone(), job), supervisor.record().latest());
            let trial = async move {
                let Some(latest) = latest else { return Ok(()) };
                let mut manifest = Manifest::read(&*next.store, latest.id).await?;
                // What is queued now may be gone by the last checkpoint.
                for part in &mut manifest.tasks {
                    (part.in_flight, part.stored_channels, part.suspended) = Default::default();
                }
                fit(&manifest, next.plan.clone())?;
                next.try_out(&manifest).await
            };
            cx.call(async { Outcome::Tried(trial.await) });
        }
        self.passed
    }

    /// An error means that the program cannot take the job over.
    pub(super) fn take(&mut self, outcome: Result<()>, cx: &mut CoordinatorContext) -> Result<()> {
        (self.under_way, self.passed) = (false, outcome.is_ok());
        match outcome {
            Err(error) if error.kind() == ErrorKind::Store => {
                _ = cx.retry_later(&mut self.retry, &error)
            }
            outcome => outcome?,
        }
        Ok(())
    }
}

/// Whether the nodes with the `new` program are more than those with the `old`, or as many and enough.
pub(super) fn has_the_nodes(new: &Plan, old: &Plan, supervisor: &Supervisor) -> bool {
    let [new_nodes, old_nodes] = [new, old].map(|plan| supervisor.staying(plan.shape.program));
    new_nodes > old_nodes || (new_nodes == old_nodes && new_nodes >= new.hosts_needed())
}
