//! What a source, a sink or a whole job promises.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How often a record's effect shows in the output. A weaker guarantee compares as less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Guarantee {
    /// Records can be lost, because a source cannot go back, or has not said that it can.
    BestEffort,
    /// Nothing is lost, but output can repeat.
    AtLeastOnce,
    /// Exactly once while some replica of every task survives. If none does, the job stops with
    /// an error, unless its settings accept a rollback.
    ExactlyOnceUntilRollback,
    /// Exactly once through any failure but the death of the process.
    ExactlyOnceInProcess,
    /// Exactly once through any failure.
    ExactlyOnce,
}

/// What a whole job promises. See [`Handle::guarantee`](crate::Handle::guarantee).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JobGuarantee {
    /// That of its weakest part.
    pub level: Guarantee,
    /// That part's name: a source, a sink or a setting. There is none if the job is exactly once.
    pub limited_by: Option<String>,
}

impl fmt::Display for Guarantee {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::BestEffort => "best effort",
            Self::AtLeastOnce => "at least once",
            Self::ExactlyOnceUntilRollback => "exactly once until a rollback",
            Self::ExactlyOnceInProcess => "exactly once while the process lives",
            Self::ExactlyOnce => "exactly once",
        })
    }
}
