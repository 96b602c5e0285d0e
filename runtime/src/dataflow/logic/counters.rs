//! Record counts.

use serde::{Deserialize, Serialize};

/// A task's share of the job's record counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub(crate) records_in: u64,
    /// It may wrap below zero: after a rescale, a task withdraws records that another has counted.
    pub(crate) records_out: u64,
    pub(crate) late: u64,
    pub(crate) dead_letters: u64,
    #[serde(default, skip_serializing_if = "standfast_replication::is_default")]
    pub(crate) unfired_timers: u64,
}

impl Counters {
    /// The records out, as far as these counts alone can say.
    pub(crate) fn shown_out(&self) -> u64 {
        self.records_out.cast_signed().max(0).cast_unsigned()
    }
}

impl std::iter::Sum for Counters {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, more| Self {
            records_in: sum.records_in + more.records_in,
            records_out: sum.records_out.wrapping_add(more.records_out),
            late: sum.late + more.late,
            dead_letters: sum.dead_letters + more.dead_letters,
            unfired_timers: sum.unfired_timers + more.unfired_timers,
        })
    }
}
