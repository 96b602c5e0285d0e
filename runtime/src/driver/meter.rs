//! Timing a replica, and putting a primary's vitals on the board.

use std::time::Duration;

use standfast_replication::Time;

use crate::dataflow::logic::Counters;
use crate::driver::monitor::Board;
use crate::engine::replica::Replica;

const PERIOD: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Meter {
    busy: Duration,
    blocked: Duration,
    /// The end of the last turn, if the replica was left waiting for room.
    blocked_since: Option<Time>,
    reported: Option<Counters>,
    due: Time,
}

impl Meter {
    /// Reports the record counts if they have changed. They must be exact when the job ends, so
    /// this comes before the replica's notifications leave.
    pub(super) fn count(&mut self, replica: &Replica, board: &Board) {
        if let Some((task, fence, counters)) = replica.counters()
            && self.reported.replace(counters) != Some(counters)
        {
            board.update(task, fence, |vitals| vitals.counters = counters);
        }
    }

    /// Notes a turn. Returns when the replica has to be woken for the board's sake, if it has to.
    pub(super) fn turn(
        &mut self,
        (start, end): (Time, Time),
        replica: &mut Replica,
        board: &Board,
    ) -> Option<Time> {
        replica.counters()?;
        self.busy += end - start;
        self.blocked += self.blocked_since.map_or(Duration::ZERO, |since| start - since);
        self.blocked_since = replica.is_blocked().then_some(end);
        if end < self.due {
            return Some(self.due);
        }
        self.due = end + PERIOD;
        let (task, mut vitals) = replica.vitals()?;
        (vitals.at, vitals.busy, vitals.blocked) = (end, self.busy, self.blocked);
        let keeps_changing = self.blocked_since.is_some()
            || vitals.outbox_bytes > 0
            || vitals.actors.as_ref().is_some_and(|it| it.waiting > 0);
        board.update(task, vitals.fence, |known| *known = vitals);
        keeps_changing.then_some(self.due)
    }
}
