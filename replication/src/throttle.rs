//! Keeping a channel no fuller than its receiver can empty in a set time.
//!
//! What waits in a channel has to be worked off by an aligned checkpoint, and stored by an
//! unaligned one. A fast receiver doubles its allowance with each round trip.

use std::time::Duration;

use crate::{Position, Time};

/// How fast one channel is being consumed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Throttle {
    /// When this span began, and how far the receiver had consumed then.
    start: Option<(Time, Position)>,
    /// The elements that it consumed in the span before.
    before: u64,
}

impl Throttle {
    /// Notes how far the receiver has consumed.
    pub fn observe(&mut self, credit: Position, now: Time, span: Duration) {
        let (since, from) = *self.start.get_or_insert((now, credit));
        if now - since >= span {
            let share = span.div_duration_f64(now - since);
            (self.start, self.before) =
                (Some((now, credit)), ((credit - from) as f64 * share) as u64);
        }
    }

    /// How many elements may wait.
    pub fn allowance(&self, credit: Position) -> u64 {
        self.start.map_or(0, |(_, from)| credit - from).max(self.before)
    }
}
