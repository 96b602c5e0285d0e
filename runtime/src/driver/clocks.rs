//! Keeping a job's wall clock right, when the system's is corrected or a node's is wrong.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use standfast_replication::{HostId, Time};

use crate::base::time::{Timestamp, WallClock};

const PERIOD: Duration = Duration::from_millis(250);

/// A node that has not told its time for so long has no say.
const SILENCE: Duration = Duration::from_secs(5);

/// Clocks that differ by less agree. A reading takes a while to arrive.
const TOLERANCE_MS: i64 = 5000;

/// The wall clock follows no smaller change, so that it does not jitter.
const LEAST_CORRECTION_MS: i64 = 20;

#[derive(Default)]
pub(super) struct Clocks {
    /// The last reading of each other node's system clock, and when it came.
    others: BTreeMap<HostId, (Timestamp, Time)>,
    due: Time,
}

impl Clocks {
    pub(super) fn system() -> Timestamp {
        SystemTime::now().into()
    }

    #[cfg_attr(not(feature = "cluster"), allow(dead_code, reason = "one process has one clock"))]
    pub(super) fn hear(&mut self, host: HostId, reading: Timestamp, now: Time) {
        self.others.insert(host, (reading, now));
    }

    /// Whether it is time to [`Self::correct`] the clock again.
    pub(super) fn is_due(&mut self, now: Time) -> bool {
        let is_due = now >= self.due;
        if is_due {
            self.due = now + PERIOD;
        }
        is_due
    }

    /// Sets `wall` by this node's `own` clock, unless the cluster's is another: the median, or of two
    /// in the middle the older node's. Returns the nodes that differ from that, each with its lead in ms.
    pub(super) fn correct(
        &mut self,
        wall: &WallClock,
        (me, own): (HostId, Timestamp),
        now: Time,
    ) -> Vec<(HostId, i64)> {
        self.others.retain(|_, (_, heard)| now - *heard < SILENCE);
        let others = self.others.iter().map(|(&host, &(reading, at))| (reading + (now - at), host));
        let mut all: Vec<_> = others.chain([(own, me)]).collect();
        all.sort();
        let (low, high) = (all[(all.len() - 1) / 2], all[all.len() / 2]);
        let (agreed, _) = if low.1 <= high.1 { low } else { high };
        let lead = |a: Timestamp, b: Timestamp| a.as_millis().saturating_sub(b.as_millis());
        let right = if lead(own, agreed).abs() <= TOLERANCE_MS { own } else { agreed };
        if lead(wall.at(now), right).abs() >= LEAST_CORRECTION_MS {
            wall.set(now, right);
        }
        let leads = all.into_iter().map(|(reading, host)| (host, lead(reading, agreed)));
        leads.filter(|(_, lead)| lead.abs() > TOLERANCE_MS).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY_MS: i64 = 86_400_000;

    /// The day on the wall clock of node `me`, and the wrong clocks, if the nodes have these days.
    fn verdict(days: &[i64], me: u64) -> (i64, Vec<(u64, i64)>) {
        let (mut clocks, wall, now) = (Clocks::default(), WallClock::default(), Time(0));
        let reading = |host: u64| Timestamp::from_millis(days[host as usize] * DAY_MS);
        for host in (0..days.len() as u64).filter(|&host| host != me) {
            clocks.hear(HostId(host), reading(host), now);
        }
        let wrong = clocks.correct(&wall, (HostId(me), reading(me)), now);
        let wrong = wrong.into_iter().map(|(host, lead)| (host.0, lead / DAY_MS));
        (wall.at(now).as_millis() / DAY_MS, wrong.collect())
    }

    #[test]
    fn every_node_outvotes_and_names_one_wrong_clock() {
        for me in 0..3 {
            assert_eq!(verdict(&[8, 10, 10], me), (10, vec![(0, -2)]));
            assert_eq!(verdict(&[10, 10, 40], me), (10, vec![(2, 30)]));
        }
    }

    #[test]
    fn of_two_nodes_the_older_one_counts_and_a_lone_one_follows_its_system() {
        for me in 0..2 {
            assert_eq!(verdict(&[10, 8], me), (10, vec![(1, -2)]));
            assert_eq!(verdict(&[10, 12], me), (10, vec![(1, 2)]));
        }
        assert_eq!(verdict(&[7], 0), (7, vec![]));
    }
}
