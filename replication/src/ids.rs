//! The numbers of the protocol, each with a type of its own.

use std::fmt;
use std::ops::{Add, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

macro_rules! numbers {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u64);

        impl $name {
            /// The number after this one.
            #[must_use]
            pub fn next(self) -> Self {
                Self(self.0 + 1)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

numbers! {
    /// How many elements of a channel come before this point.
    Position,
    /// Rises when a task's primary changes.
    Epoch,
    /// Rises when the whole job starts from a checkpoint.
    Generation,
    /// Rises when a supervisor takes over.
    Term,
    /// Numbers a task's entries from 1 in each generation.
    EntryIndex,
    /// Numbers checkpoints from 1, over the life of a store.
    CheckpointId,
    /// Names one replica. Never used twice.
    ReplicaId,
    /// A place where replicas run and fail together: a worker thread, or in a cluster a process.
    HostId,
}

impl Add<u64> for Position {
    type Output = Self;

    fn add(self, elements: u64) -> Self {
        Self(self.0 + elements)
    }
}

impl Sub for Position {
    type Output = u64;

    /// The elements from `earlier` up to `self`; none if `earlier` is later.
    fn sub(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

/// A task's place in the job record of one generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct TaskId(pub usize);

/// A primary's authority. A higher fence shuts out every lower one.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Fence {
    /// Compared first.
    pub generation: Generation,
    /// Compared within a generation.
    pub epoch: Epoch,
}

/// A clock reading, in nanoseconds since 1970. Arithmetic saturates.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Time(pub u64);

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, wait: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(wait.as_nanos()).unwrap_or(u64::MAX)))
    }
}

impl Sub for Time {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl HostId {
    /// Stands for the host of a primary, while a task has none.
    pub const NOWHERE: Self = Self(u64::MAX);
}
