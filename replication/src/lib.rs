//! Standfast's protocol, as pure state machines.
//!
//! **This crate is internal.** Any release may change any of it; depend on `standfast` instead.
//!
//! Nothing here reads a clock, a disk or a random number, and payloads are opaque. Every message
//! is absolute ("forget up to p", never "forget n more"), so repeating one is harmless.

mod backoff;
mod barrier;
mod bugs;
mod cut;
mod disks;
mod follower;
mod ids;
mod inbox;
mod invariant;
mod log;
mod outbox;
mod probes;
mod protection;
mod queue;
mod record;
mod roster;
mod supervisor;
mod throttle;

pub use backoff::Backoff;
pub use barrier::Barrier;
pub use bugs::Bug;
pub use cut::{Cut, ToStore};
pub use disks::{HostDisk, JournalPlace};
pub use follower::Follower;
pub use ids::{
    CheckpointId, EntryIndex, Epoch, Fence, Generation, HostId, Position, ReplicaId, TaskId, Term,
    Time,
};
pub use inbox::{Inbox, Receipt};
pub use invariant::BrokenInvariant;
pub use log::{Append, Entries, Log};
pub use outbox::Outbox;
pub use probes::Probe;
pub use protection::{EntryForm, FollowerKind, Mode, Protection, TaskSpec};
pub use queue::{Queue, Run, Weigh};
pub use record::{
    Alignment, Chain, Completed, JobRecord, Joiner, JournalCopy, Pending, Seat, Shift, TaskRecord,
};
pub use roster::{Beat, Intent, Roster, Stance};
pub use supervisor::{
    Action, Captured, Cause, Halt, Notice, Placement, Policy, Status, Supervisor,
};
pub use throttle::Throttle;

/// For a field that is left out of its stored form while it has its default.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
