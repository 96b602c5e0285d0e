//! Deciding when a primary cuts for a checkpoint.

use std::time::Duration;

use standfast_replication::{Alignment, CheckpointId, Pending, Probe, Time};

use crate::base::config::Commit;
use crate::engine::replica::ReplicaContext;
use crate::engine::task::Task;

/// Before the cut.
pub(super) struct Aligning {
    id: CheckpointId,
    heard: Time,
    /// When the task could first have cut. It takes no input from then on.
    arrived: Option<Time>,
    /// Whether every channel is at its barrier, so that even the backlog can wait.
    aligned: bool,
}

impl Aligning {
    pub(super) fn new(id: CheckpointId, now: Time) -> Self {
        Self { id, heard: now, arrived: None, aligned: false }
    }

    pub(super) fn id(&self) -> CheckpointId {
        self.id
    }

    pub(super) fn is_aligned(&self) -> bool {
        self.aligned
    }

    pub(super) fn has_arrived(&self) -> bool {
        self.arrived.is_some()
    }

    /// Whether to cut now, or else when to ask again at the latest.
    pub(super) fn check(
        &mut self,
        pending: Pending,
        task: &Task,
        cx: &ReplicaContext,
    ) -> Result<(), Option<Time>> {
        let timeout = cx.config().alignment_timeout;
        if self.arrived.is_none() {
            let aligned = is_aligned(self.id, task);
            self.aligned = aligned;
            match pending.alignment {
                Alignment::Unaligned => {}
                Alignment::Aligned | Alignment::Auto if aligned => {}
                Alignment::Drained if aligned && !task.is_suspended() => {}
                Alignment::Auto if cx.now >= self.heard + timeout => Probe::AlignmentTimedOut.hit(),
                Alignment::Auto => return Err(Some(self.heard + timeout)),
                Alignment::Aligned | Alignment::Drained => return Err(None),
            }
        }
        // A sink waits for a token that covers all it has, so that this checkpoint publishes it.
        // If the sink is stalled, the records are stored instead.
        let arrived = *self.arrived.get_or_insert(cx.now);
        if !task.has_staged() || !waits_for_token(pending, cx) {
            return Ok(());
        }
        let limit = match pending.alignment {
            Alignment::Aligned | Alignment::Drained => return Err(None),
            _ if pending.last => timeout.saturating_mul(10),
            _ => timeout.max(Duration::from_millis(1)),
        };
        if cx.now >= arrived + limit { Ok(()) } else { Err(Some(arrived + limit)) }
    }
}

pub(super) fn waits_for_token(pending: Pending, cx: &ReplicaContext) -> bool {
    let plan = &cx.deployment.plan;
    pending.last
        || (plan.shape.commit == Commit::Checkpoint && !plan.head(cx.task).spans_checkpoints)
}

/// Mail goes round in circles, so an actor's task waits for no barrier.
pub(super) fn is_aligned(id: CheckpointId, task: &Task) -> bool {
    let channels = task.channels.inputs();
    task.is_actor()
        || channels.iter().all(|inbox| inbox.barrier(id).is_some_and(|at| inbox.consumed() >= at))
}
