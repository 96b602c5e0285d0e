//! Who runs where: promotion, rollback, and followers that join and leave.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Action, Halt, Notice, Supervisor, Watch};
use crate::{
    Backoff, Bug, Chain, Epoch, HostId, Joiner, JournalPlace, Probe, ReplicaId, Seat, Status,
    TaskId, TaskRecord, Time, invariant,
};

/// Followers that fail more often than this are replaced ever more slowly.
const STEADY: Duration = Duration::from_secs(5);

/// Why a replica is gone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// It was killed from outside, or went down with its host.
    Killed,
    /// The application asked for a switchover.
    Planned,
    /// It panicked, with this message.
    Panicked(String),
    /// It stopped answering.
    Hung,
    /// It could not reproduce its primary's work, for this reason.
    Diverged(String),
    /// It met this error, which another replica need not.
    Broken(String),
}

impl Cause {
    fn is_own_fault(&self) -> bool {
        !matches!(self, Self::Killed | Self::Planned)
    }
}

impl Supervisor {
    /// A host can take replicas of this version of the program.
    pub fn add_host(&mut self, host: HostId, program: u32) {
        self.arranged &= self.hosts.insert(host, program).is_some();
    }

    /// A host is gone with all its replicas. `culprit` is the one that hung it.
    pub fn lose_host(&mut self, host: HostId, culprit: Option<ReplicaId>, now: Time) {
        self.hosts.remove(&host);
        self.leaving.remove(&host);
        self.disks.remove(&host);
        self.arranged = false;
        self.lose_all(|seat| seat.host == host, culprit, now);
    }

    /// A replica is gone, or is thought to be.
    pub fn lose(&mut self, replica: ReplicaId, cause: Cause, now: Time) {
        let seat = self.record.seats().find(|(_, seat)| seat.replica == replica);
        let Some((task, _)) = seat.filter(|(_, seat)| seat.host != HostId::NOWHERE) else { return };
        if self.checkpoints.is_naming() {
            Probe::LossWhileNaming.hit();
        }
        if self.record.tasks[task.0].primary.replica == replica {
            let since = self.watches[task.0].down_since.unwrap_or(now);
            self.lose_primary(task, cause, now);
            self.watches[task.0].down_since = Some(since);
        } else {
            self.lose_follower(task, replica, &cause, now);
        }
    }

    /// As [`Self::lose`], for an injected fault, which uses up no restart.
    pub fn lose_excused(&mut self, replica: ReplicaId, cause: Cause, now: Time) {
        let restarts = std::mem::take(&mut self.restarts);
        let most = std::mem::replace(&mut self.policy.max_restarts, usize::MAX);
        self.lose(replica, cause, now);
        (self.restarts, self.policy.max_restarts) = (restarts, most);
    }

    /// `task` has set a record aside. That explains the restart that put it on guard, and no other.
    pub fn forgive_restart(&mut self, task: TaskId) {
        let last = self.restarts.iter().rposition(|restart| restart.1 == Some(task));
        last.and_then(|index| self.restarts.remove(index));
    }

    /// Several replicas are gone at once. `culprit` is the one that hung them.
    pub fn lose_all(
        &mut self,
        is_lost: impl Fn(Seat) -> bool,
        culprit: Option<ReplicaId>,
        now: Time,
    ) {
        let cause = |seat: Seat| match culprit == Some(seat.replica) {
            true => Cause::Hung,
            false => Cause::Killed,
        };
        let mut lost: Vec<_> = self.record.seats().filter(|&(_, seat)| is_lost(seat)).collect();
        // Followers go first, so that none of them is promoted. Then goes whoever is to blame,
        // so that its restart counts even if a neighbour's loss would roll the job back.
        lost.sort_by_key(|&(task, seat)| {
            (self.record.tasks[task.0].primary == seat, !cause(seat).is_own_fault())
        });
        for (_, seat) in lost {
            self.lose(seat.replica, cause(seat), now);
        }
    }

    fn lose_follower(&mut self, task: TaskId, replica: ReplicaId, cause: &Cause, now: Time) {
        let record = &mut self.record.tasks[task.0];
        let was_protected = !record.in_sync.is_empty();
        record.in_sync.retain(|seat| seat.replica != replica);
        record.joining.retain(|joiner| joiner.seat.replica != replica);
        if was_protected && record.in_sync.is_empty() {
            self.notify(Notice::Unprotected(task));
        }
        if cause.is_own_fault() {
            let watch = &mut self.watches[task.0];
            if watch.last_follower_loss.replace(now).is_none_or(|last| now - last > STEADY) {
                watch.joins = Backoff::default();
            }
            watch.joins.fail(now);
        }
        self.change();
    }

    fn lose_primary(&mut self, task: TaskId, cause: Cause, now: Time) {
        let alerts = matches!(cause, Cause::Panicked(_)) && !self.record.tasks[task.0].guarded;
        if cause.is_own_fault() && !self.spend_restart(now, alerts.then_some(task)) {
            return self.halt(Halt::OutOfRestarts(task, cause));
        }
        if self.abort("a primary was replaced") {
            Probe::CheckpointAbortedByFailover.hit();
        }
        let record = &mut self.record.tasks[task.0];
        record.in_sync.sort_by_key(|seat| self.leaving.contains(&seat.host));
        record.guarded |= alerts;
        let successor = if !record.in_sync.is_empty() {
            record.in_sync.remove(0)
        } else if record.is_on_disks() && self.record.journals == JournalPlace::HostDisks {
            // Otherwise the latest checkpoint has all that counts.
            return match self.record.settled && !self.record.stopped {
                true => self.await_disk(task, Some(cause), now),
                false => self.roll_back(task, cause),
            };
        } else if record.protection().journal {
            self.seat(&[], true)
        } else {
            return self.roll_back(task, cause);
        };
        self.install(task, successor);
        // A keeper must load the checkpoint that is being named: a neighbour that fails a moment
        // later will, and can then resend nothing from before it.
        if self.checkpoints.is_naming() && self.record.tasks[task.0].protection().has_keepers() {
            self.change_durably();
        }
        self.notify(Notice::Failover { task, fence: self.record.fence(task), cause });
        let record = &self.record.tasks[task.0];
        if record.protection().has_followers() && record.in_sync.is_empty() {
            self.notify(Notice::Unprotected(task));
        }
    }

    fn halt(&mut self, why: Halt) {
        self.has_halted = true;
        self.actions.push(Action::Halt(why));
    }

    fn spend_restart(&mut self, now: Time, alerted: Option<TaskId>) -> bool {
        self.restarts.retain(|&(at, _)| now - at < self.policy.restart_window);
        self.restarts.push_back((now, alerted));
        self.restarts.len() <= self.policy.max_restarts
    }

    /// Makes `seat` the primary, under the next epoch.
    pub(super) fn install(&mut self, task: TaskId, seat: Seat) {
        let record = &mut self.record.tasks[task.0];
        invariant!(
            record.joiner(seat.replica).is_none() || Bug::ListBeforeWaiting.is_planted(),
            "a joiner is never promoted"
        );
        record.epoch = record.epoch.next();
        record.primary = seat;
        if let ([copy], JournalPlace::OneDisk) = (&mut record.copies[..], self.record.journals) {
            copy.writer = seat;
        }
        // A joiner's pieces may hold work that dies with the old primary.
        if !std::mem::take(&mut record.joining).is_empty() {
            Probe::JoinInterrupted.hit();
        }
        self.watches[task.0].status = Status::default();
        self.change();
    }

    pub(super) fn roll_back(&mut self, task: TaskId, cause: Cause) {
        // Before a generation has settled, and after its last checkpoint, there is nothing to take back.
        if !self.policy.may_roll_back && self.record.settled && !self.record.stopped {
            return self.halt(Halt::RollbackRefused(task, cause));
        }
        self.repeat_generation();
        self.notify(Notice::Rollback { task, cause });
    }

    /// Starts the same tasks again, from the latest checkpoint.
    pub(super) fn repeat_generation(&mut self) {
        let before = self.record.tasks.clone();
        self.next_generation();
        for (new, old) in self.record.tasks.iter_mut().zip(before) {
            new.guarded = old.guarded;
        }
    }

    /// All replicas of a new generation load the same checkpoint, so followers begin in sync.
    pub(super) fn next_generation(&mut self) {
        self.abort("the job was restarted");
        self.record.generation = self.record.generation.next();
        (self.record.settled, self.record.holds_output) = (false, false);
        // The reason for stopping may have been the end of input, which is now ahead again.
        self.checkpoints.stopping.take_if(|_| !self.record.stopped);
        self.record.tasks.clear();
        self.watches = vec![Watch::default(); self.wanted.len()];
        self.record.journals = self.best_place();
        self.count_disks();
        let hosts = self.arrange(&self.wanted, self.policy.program);
        for (spec, hosts) in self.wanted.clone().into_iter().zip(hosts) {
            let mut seats: Vec<_> = hosts.into_iter().map(|host| self.seat_on(host)).collect();
            let copies = self.first_copies(spec, &seats);
            self.record.tasks.push(TaskRecord {
                spec,
                copies,
                epoch: Epoch(1),
                primary: seats.remove(0),
                in_sync: seats,
                joining: Vec::new(),
                guarded: false,
                chain: Chain::default(),
                shift: None,
            });
        }
        self.change_durably();
    }

    /// Starts a follower for each task that lacks one.
    pub(super) fn replenish(&mut self, now: Time) {
        let most = self.most_followers();
        for index in 0..self.record.tasks.len() {
            let task = &self.record.tasks[index];
            // A follower may share a host with one that it is to replace.
            let is_staying = |seat: &Seat| !(task.swaps_followers() && task.in_sync.contains(seat));
            let seats: Vec<_> = task.seats().filter(is_staying).collect();
            if !task.awaits_disk()
                && seats.len() <= self.followers_for(task.joiners_spec()).min(most)
                && self.watches[index].joins.is_over(now)
            {
                let seat = self.seat(&seats, false);
                self.join(TaskId(index), seat);
            }
        }
    }

    pub(super) fn join(&mut self, task: TaskId, seat: Seat) {
        // A standby with a disk writes all that it is sent, so that must not be the whole state.
        let writes = self.record.journals == JournalPlace::HostDisks
            && self.record.tasks[task.0].is_on_disks();
        let from = self.newest_own().filter(|_| self.policy.join_from_checkpoint || writes);
        let record = &mut self.record.tasks[task.0];
        let from = from.filter(|_| !record.joiners_spec().protection().has_keepers());
        record.joining.push(Joiner { seat, from });
        if Bug::ListBeforeWaiting.is_planted() {
            record.in_sync.push(seat);
        }
        self.change();
    }

    /// Makes a joiner eligible for promotion.
    pub(super) fn list(&mut self, task: TaskId, follower: ReplicaId) {
        let record = &mut self.record.tasks[task.0];
        let Some(joiner) = record.joiner(follower).filter(|_| !record.swaps_followers()) else {
            return;
        };
        Probe::FollowerListed.hit();
        record.joining.retain(|&other| other != joiner);
        record.in_sync.retain(|&seat| seat != joiner.seat);
        record.in_sync.push(joiner.seat);
        if record.in_sync.len() == 1 {
            self.notify(Notice::Protected(task));
        }
        if self.record.journals == JournalPlace::HostDisks
            && self.record.tasks[task.0].is_on_disks()
        {
            let copy = self.new_copy(joiner.seat);
            self.record.tasks[task.0].copies.push(copy);
        }
        self.change();
    }
}
