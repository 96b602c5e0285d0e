//! The names of what sinks write.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use standfast_replication::{Fence, Position};

use crate::base::codec;
use crate::base::error::{Error, excerpt, fail};

/// Names a batch, among those of all sinks and jobs. A task's later batches compare as greater.
///
/// Its text has only digits, `a` to `f` and `-`, sorts like the id itself, and parses back.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BatchId {
    pub(crate) job: u64,
    pub(crate) task: usize,
    pub(crate) fence: Fence,
    pub(crate) first: Position,
}

impl BatchId {
    /// The [`Recovery::job`](crate::Recovery::job) of the sink that made it.
    pub fn job(&self) -> u64 {
        self.job
    }

    /// The sink task that made it.
    pub fn task(&self) -> usize {
        self.task
    }
}

/// What the ids of `sink` begin with, in the job whose store has the number `store`.
pub(super) fn job_of_sink(store: u64, sink: &str) -> u64 {
    codec::digest(&(store, sink))
}

impl fmt::Display for BatchId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { job, task, fence: Fence { generation, epoch }, first } = self;
        write!(f, "{job:016x}-{task:03}-{:08}-{:08}-{:016}", generation.0, epoch.0, first.0)
    }
}

impl fmt::Debug for BatchId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for BatchId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let [job, task, generation, epoch, first] = text.splitn(5, '-').collect::<Vec<_>>()[..]
            else {
                return None;
            };
            let mut fence = Fence::default();
            (fence.generation.0, fence.epoch.0) = (generation.parse().ok()?, epoch.parse().ok()?);
            let (job, first) = (u64::from_str_radix(job, 16).ok()?, Position(first.parse().ok()?));
            Some(Self { job, task: task.parse().ok()?, fence, first })
        };
        match parse() {
            Some(id) => Ok(id),
            None => fail!(Encoding, "{:?} is not a batch id", excerpt(text, 100)),
        }
    }
}

/// Names a record, among those of all sinks and jobs. The same id always comes with the same record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RecordId {
    pub(super) job: u64,
    pub(super) task: usize,
    pub(super) generation: u64,
    pub(super) position: u64,
}

impl fmt::Display for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-{}-{}-{}", self.job, self.task, self.generation, self.position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_number_of_a_sink_is_fixed_by_the_format() {
        assert_eq!(job_of_sink(7, "out"), 11_192_683_168_951_279_084);
    }
}
