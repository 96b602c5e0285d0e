//! Where a checkpoint cuts a channel.

use serde::{Deserialize, Serialize};

use crate::{CheckpointId, Position};

/// "For this checkpoint, I cut the channel here." Both ends say it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Barrier {
    /// Compared first, so that a later checkpoint replaces an earlier one.
    pub checkpoint: CheckpointId,
    /// Elements before it are inside the cut.
    pub position: Position,
}

impl Barrier {
    pub(crate) fn position_in(self, id: CheckpointId) -> Option<Position> {
        (self.checkpoint == id).then_some(self.position)
    }
}
