//! Which host a replica goes to, and moving replicas to better ones while the job runs.
//!
//! A move is a join, and then a switchover or a leave, so it never costs a task its protection.
//! Each step follows from the job record alone, so another supervisor can finish it.

use std::collections::{BTreeMap, BTreeSet};

use super::{Cause, Supervisor};
use crate::{HostId, JournalPlace, Probe, Seat, TaskId, TaskRecord, TaskSpec, Time};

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
    /// Counts the hosts of a task, its primary's first.
    fn add(&mut self, hosts: impl Iterator<Item = HostId>) {
        for (place, host) in hosts.enumerate() {
            let (primaries, followers) = self.counts.entry(host).or_default();
            *(if place == 0 { primaries } else { followers }) += 1;
        }
    }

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

    /// These are the hosts whose disks are failing. They get replicas only if all hosts ail.
    pub fn set_ailing(&mut self, hosts: BTreeSet<HostId>) {
        (self.ailing, self.arranged) = (hosts, false);
    }

    /// Gives up the replicas on ailing hosts, where that loses nothing. They may be waiting for their
    /// disk, so they can take no part in a move.
    pub(super) fn evacuate(&mut self, now: Time) {
        if self.ailing.is_empty() {
            return;
        }
        let usable: BTreeSet<_> = self.usable(self.policy.program).collect();
        if usable.is_empty() || !usable.is_disjoint(&self.ailing) {
            return;
        }
        for task in 0..self.record.tasks.len() {
            let followers: Vec<_> = self.record.tasks[task].seats().skip(1).collect();
            for seat in followers {
                if self.ailing.contains(&seat.host) {
                    self.lose(seat.replica, Cause::Planned, now);
                }
            }
            let record = &self.record.tasks[task];
            if self.ailing.contains(&record.primary.host)
                && (!record.in_sync.is_empty()
                    || record.has_store_journal()
                    || self.has_fit_copy(record))
            {
                self.lose(record.primary.replica, Cause::Planned, now);
            }
        }
    }

    /// Whether there is nobody to hand over to: every host wants to leave, or has an older program.
    pub fn is_deserted(&self) -> bool {
        let is_out =
            |(host, &program)| self.leaving.contains(host) || program < self.policy.program;
        !self.leaving.is_empty() && self.hosts.iter().all(is_out)
    }

    /// Every host, with the version of its program.
    pub fn hosts(&self) -> &BTreeMap<HostId, u32> {
        &self.hosts
    }

    /// How many hosts have this version, and do not want to leave.
    pub fn staying(&self, program: u32) -> usize {
        self.hosts
            .iter()
            .filter(|&(host, &its)| its == program && !self.leaving.contains(host))
            .count()
    }

    /// Whether a leaving host has a primary that only a new generation can move.
    pub fn is_stranded(&self) -> bool {
        let stranded = |task: &TaskRecord| {
            !task.next_spec().protection().can_fail_over()
                && self.leaving.contains(&task.primary.host)
        };
        !self.leaving.is_empty()
            && self.staying(self.policy.program) > 0
            && self.record.tasks.iter().any(stranded)
    }

    /// The leaving hosts that the job no longer depends on. After a halt there are none: the record
    /// that frees one may never be sent, and it is to end with the job's error.
    pub fn released(&self) -> impl Iterator<Item = HostId> {
        let is_empty = |host: &HostId| self.record.seats().all(|(_, seat)| seat.host != *host);
        let empty = self.leaving.iter().copied().filter(is_empty);
        empty.filter(|&host| !self.has_halted && self.is_published() && !self.may_have_copy(host))
    }

    /// The hosts that have this version. Those that lack a disk, want to leave or ail count only if all
    /// do, as a task whose journal is in the store must always have a host.
    fn usable(&self, program: u32) -> impl Iterator<Item = HostId> {
        let fit = self.hosts.iter().filter(move |(_, its)| **its == program).map(|(&host, _)| host);
        let needs_disk = self.record.journals == JournalPlace::HostDisks
            && fit.clone().any(|host| self.disks.contains_key(&host));
        let fit = fit.filter(move |host| !needs_disk || self.disks.contains_key(host));
        let all_leave = fit.clone().all(|host| self.leaving.contains(&host));
        let staying = fit.filter(move |host| all_leave || !self.leaving.contains(host));
        let all_ail = staying.clone().all(|host| self.ailing.contains(&host));
        staying.filter(move |host| all_ail || !self.ailing.contains(host))
    }

    /// The most followers that a task can have, each on a host of its own.
    pub(super) fn most_followers(&self) -> usize {
        self.usable(self.policy.program).count().saturating_sub(1)
    }

    fn no_loads(&self, program: u32) -> Loads {
        let paired = self.policy.placement == Some(Placement::Paired);
        Loads { counts: BTreeMap::new(), usable: self.usable(program).collect(), paired }
    }

    fn loads(&self) -> Loads {
        let mut loads = self.no_loads(self.policy.program);
        for task in &self.record.tasks {
            loads.add(task.seats().map(|seat| seat.host));
        }
        loads
    }

    /// The hosts that a new generation of `program` would give each task now, its primary's first.
    pub fn arrange(&self, tasks: &[TaskSpec], program: u32) -> Vec<Vec<HostId>> {
        let mut loads = self.no_loads(program);
        let hosts_for = |spec: &TaskSpec| {
            let mut hosts = Vec::new();
            while hosts.len() <= self.followers_for(*spec).min(loads.usable.len().saturating_sub(1))
            {
                let free = loads.usable.iter().copied().filter(|host| !hosts.contains(host));
                hosts.push(loads.best(free, hosts.is_empty()).unwrap_or_default());
            }
            loads.add(hosts.iter().copied());
            hosts
        };
        tasks.iter().map(hosts_for).collect()
    }

    /// A new replica on the best host that none of `siblings` is on.
    pub(super) fn seat(&mut self, siblings: &[Seat], primary: bool) -> Seat {
        let loads = self.loads();
        self.seat_on(loads.best(loads.free(siblings), primary).unwrap_or_default())
    }

    pub(super) fn seat_on(&mut self, host: HostId) -> Seat {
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
        let spares = |supervisor: &Self, task: TaskId| {
            let task = &supervisor.record.tasks[task.0];
            task.in_sync.len().cmp(&supervisor.followers_for(task.spec).min(most))
        };
        let is_idle = |supervisor: &Self, task: TaskId| {
            let watch = &supervisor.watches[task.0];
            let TaskRecord { joining, shift, .. } = &supervisor.record.tasks[task.0];
            watch.is_up() && joining.is_empty() && shift.is_none() && watch.joins.is_over(now)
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
        let is_calm = |&task: &TaskId| is_idle(self, task) && spares(self, task).is_ge();
        if tasks.iter().all(is_calm) {
            // A move that has begun is finished first, or the next could take away its point.
            tasks.sort_by_key(|&task| spares(self, task).is_le());
            let loads = self.loads();
            self.arranged = !tasks.into_iter().any(|task| self.improve(task, &loads, now));
        }
    }

    /// Takes the next step towards better hosts for `task`. Returns whether there was one.
    fn improve(&mut self, task: TaskId, loads: &Loads, now: Time) -> bool {
        let record = &self.record.tasks[task.0];
        let (primary, protection) = (record.primary, record.protection());
        let leaving = !loads.usable.contains(&primary.host);
        if !protection.has_followers() {
            let moves = leaving && protection.journal;
            if moves {
                self.lose(primary.replica, Cause::Planned, now);
            }
            return moves;
        }
        // A keeper takes over only after loading and replaying, which balance is not worth.
        let movable = leaving || !protection.has_keepers();
        let suits_primary = |&host: &HostId| movable && loads.gains(primary.host, host, true);
        let followers = || record.in_sync.iter().map(|seat| seat.host);
        let heir = loads.best(followers(), true).filter(suits_primary);
        let worst = record.in_sync.iter().max_by_key(|seat| loads.cost(seat.host, false, true));
        let staying = followers().filter(|host| loads.usable.contains(host)).count();
        let wanted = self.followers_for(record.spec).min(self.most_followers());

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
