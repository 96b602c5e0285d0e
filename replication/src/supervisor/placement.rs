//! Which host a replica goes to, and moving replicas to better ones while the job runs.
//!
//! A move is a join, and then a switchover or a leave, so it never costs a task its protection.
//! Each step follows from the job record alone, so another supervisor can finish it.

use std::collections::{BTreeMap, BTreeSet};

use super::{Cause, Supervisor};
use crate::{HostId, Probe, Seat, TaskId, TaskRecord, Time};

/// How replicas are laid out over the nodes of a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Every node has about as many primaries, and about as many replicas.
    Spread,
    /// All primaries share a node, and so do their followers.
    Paired,
}

/// What it costs to put a replica somewhere. Lower is better.
type Cost = (bool, i64, i64);

/// How many primaries and followers each host has, and which hosts can take more.
struct Loads {
    counts: BTreeMap<HostId, (i64, i64)>,
    usable: BTreeSet<HostId>,
    paired: bool,
}

impl Loads {
    fn cost(&self, host: HostId, primary: bool, already_there: bool) -> Cost {
        let (mut primaries, mut followers) = self.counts.get(&host).copied().unwrap_or_default();
        *(if primary { &mut primaries } else { &mut followers }) -= i64::from(already_there);
        let (first, second) = match (self.paired, primary) {
            (false, true) => (primaries, primaries + followers),
            (false, false) => (primaries + followers, 0),
            (true, true) => (-primaries, 0),
            (true, false) => (-followers, 0),
        };
        (!self.usable.contains(&host), first, second)
    }

    /// The host that suits a new replica best.
    fn best(&self, hosts: impl Iterator<Item = HostId>, primary: bool) -> Option<HostId> {
        hosts.min_by_key(|&host| self.cost(host, primary, false))
    }

    /// Whether a move is worth making. The last part of a cost only breaks ties.
    fn gains(&self, from: HostId, to: HostId, primary: bool) -> bool {
        let (now, then) = (self.cost(from, primary, true), self.cost(to, primary, false));
        !then.0 && (then.0, then.1) < (now.0, now.1)
    }

    fn free<'a>(&'a self, taken: &'a [Seat]) -> impl Iterator<Item = HostId> + 'a {
        self.usable.iter().copied().filter(|&host| taken.iter().all(|seat| seat.host != host))
    }
}

impl Supervisor {
    /// A host wants to leave. It gets no more replicas, and those that it has are moved.
    pub fn drain(&mut self, host: HostId) {
        self.arranged &= !self.leaving.insert(host);
    }

    /// Whether every host wants to leave, so that there is nobody to hand over to.
    pub fn is_deserted(&self) -> bool {
        !self.leaving.is_empty() && self.hosts.is_subset(&self.leaving)
    }

    /// Whether a leaving host has a primary that only a new generation can move.
    pub fn is_stranded(&self) -> bool {
        let stranded = |task: &TaskRecord| {
            !task.spec.mode.can_fail_over() && self.leaving.contains(&task.primary.host)
        };
        !self.leaving.is_empty() && self.record.tasks.iter().any(stranded)
    }

    /// The leaving hosts that the job no longer depends on.
    pub fn released(&self) -> impl Iterator<Item = HostId> {
        let is_empty = |host: &HostId| self.record.seats().all(|(_, seat)| seat.host != *host);
        self.leaving.iter().copied().filter(is_empty).filter(|_| self.is_published())
    }

    fn usable(&self) -> impl Iterator<Item = HostId> {
        let deserted = self.is_deserted();
        self.hosts.iter().copied().filter(move |host| deserted || !self.leaving.contains(host))
    }

    /// The most followers that a task can have, each on a host of its own.
    pub(super) fn most_followers(&self) -> usize {
        self.usable().count().saturating_sub(1)
    }

    fn loads(&self) -> Loads {
        let mut counts = BTreeMap::<_, (i64, i64)>::new();
        for task in &self.record.tasks {
            counts.entry(task.primary.host).or_default().0 += 1;
            task.seats().skip(1).for_each(|seat| counts.entry(seat.host).or_default().1 += 1);
        }
        let paired = self.policy.placement == Some(Placement::Paired);
        Loads { counts, usable: self.usable().collect(), paired }
    }

    /// A new replica on the best host that none of `siblings` is on.
    pub(super) fn seat(&mut self, siblings: &[Seat], primary: bool) -> Seat {
        let loads = self.loads();
        self.seat_on(loads.best(loads.free(siblings), primary).unwrap_or_default())
    }

    fn seat_on(&mut self, host: HostId) -> Seat {
        self.record.last_replica = self.record.last_replica.next();
        Seat { replica: self.record.last_replica, host }
    }

    /// Moves replicas off leaving hosts, all at once, and others one at a time.
    pub(super) fn rearrange(&mut self, now: Time) {
        let ending = self.record.stopped || self.is_stopping() || self.is_deserted();
        if self.policy.placement.is_none() || self.arranged || ending {
            return;
        }
        let most = self.most_followers();
        let spares = |task: &TaskRecord| task.in_sync.len().cmp(&task.spec.followers.min(most));
        let is_idle = |supervisor: &Self, task: TaskId| {
            let watch = &supervisor.watches[task.0];
            let joining = &supervisor.record.tasks[task.0].joining;
            watch.status.ready && joining.is_empty() && watch.joins.is_over(now)
        };
        let mut tasks: Vec<_> = (0..self.record.tasks.len()).map(TaskId).collect();
        for &task in &tasks {
            let mut seats = self.record.tasks[task.0].seats();
            let is_leaving = seats.any(|seat| self.leaving.contains(&seat.host));
            drop(seats);
            if is_leaving && is_idle(self, task) {
                self.improve(task, &self.loads(), now);
            }
        }
        let is_calm =
            |&task: &TaskId| is_idle(self, task) && spares(&self.record.tasks[task.0]).is_ge();
        if tasks.iter().all(is_calm) {
            // A move that has begun is finished first, or the next could take away its point.
            tasks.sort_by_key(|task| spares(&self.record.tasks[task.0]).is_le());
            let loads = self.loads();
            self.arranged = !tasks.into_iter().any(|task| self.improve(task, &loads, now));
        }
    }

    /// Takes the next step towards better hosts for `task`. Returns whether there was one.
    fn improve(&mut self, task: TaskId, loads: &Loads, now: Time) -> bool {
        let record = &self.record.tasks[task.0];
        let (primary, mode) = (record.primary, record.spec.mode);
        let leaving = !loads.usable.contains(&primary.host);
        if !mode.has_followers() {
            let moves = leaving && mode.has_journal();
            if moves {
                self.lose(primary.replica, Cause::Planned, now);
            }
            return moves;
        }
        // A keeper takes over only after loading and replaying, which balance is not worth.
        let movable = leaving || !mode.has_keepers();
        let suits_primary = |&host: &HostId| movable && loads.gains(primary.host, host, true);
        let followers = || record.in_sync.iter().map(|seat| seat.host);
        let heir = loads.best(followers(), true).filter(suits_primary);
        let worst = record.in_sync.iter().max_by_key(|seat| loads.cost(seat.host, false, true));
        let staying = followers().filter(|host| loads.usable.contains(host)).count();
        let wanted = record.spec.followers.min(self.most_followers());

        if let Some(heir) = heir.filter(|_| staying > wanted) {
            Probe::PrimaryMoved.hit();
            self.record.tasks[task.0].in_sync.sort_by_key(|seat| seat.host != heir);
            self.lose(primary.replica, Cause::Planned, now);
        } else if let Some(worst) = worst.filter(|_| record.in_sync.len() > wanted && !leaving) {
            self.lose(worst.replica, Cause::Planned, now);
        } else {
            let taken: Vec<_> = record.seats().collect();
            let suits_follower = |&host: &HostId| {
                heir.is_some() || worst.is_some_and(|worst| loads.gains(worst.host, host, false))
            };
            let for_primary = loads.best(loads.free(&taken), true).filter(suits_primary);
            let for_follower = loads.best(loads.free(&taken), false).filter(suits_follower);
            let Some(host) = for_primary.or(for_follower) else { return false };
            let seat = self.seat_on(host);
            self.join(task, seat);
        }
        true
    }
}
