//! Changing how tasks are protected while they work.
//!
//! A task keeps what it has until what it is to get would do by itself. Each step follows from the
//! job record and what is wanted, so another supervisor can finish it.

use super::{Notice, Policy, Supervisor, Watch};
use crate::{Bug, Probe, Shift, TaskId, TaskRecord, TaskSpec};

impl Supervisor {
    /// Has the tasks of this generation move to these specs, each by itself.
    pub fn want(&mut self, policy: Policy, tasks: &[TaskSpec]) {
        self.checkpoints.reschedule(self.policy.interval, policy.interval);
        (self.policy, self.wanted) = (policy, tasks.to_vec());
        self.change_durably();
    }

    /// Whether every task has the spec that is wanted.
    pub fn has_shifted(&self) -> bool {
        let is_there =
            |(task, spec): (&TaskRecord, &TaskSpec)| task.shift.is_none() && task.spec == *spec;
        self.record.tasks.iter().zip(&self.wanted).all(is_there)
    }

    /// Whether a leaving host has a part in a task that waits for its input to be sent again. A sender
    /// that lacks a follower sends nothing, and the next follower may come only once that host has left.
    fn keeps_leaver_waiting(&self) -> bool {
        let is_kept = |(task, watch): (&TaskRecord, &Watch)| {
            task.protection().needs_input_resent()
                && !watch.is_up()
                && task.seats().any(|seat| self.leaving.contains(&seat.host))
        };
        !self.leaving.is_empty() && self.record.tasks.iter().zip(&self.watches).any(is_kept)
    }

    /// A change or a stop needs a checkpoint, and the followers that tasks wait for may come only after
    /// it. So while one `is_due` they go on without, and what they do shows only once it is safe.
    pub fn unblock(&mut self, is_due: bool) {
        // A shift may outlive the supervisor that had reason for it.
        let is_due = is_due
            || self.record.tasks.iter().any(|task| task.shift.is_some())
            || self.keeps_leaver_waiting();
        // Going on would give up the other copies of a journal, so a task waits for a standby that can come.
        let can_join = self.most_followers() > 0 && self.record.needs_two_disks;
        let is_served = |(task, watch): (&TaskRecord, &Watch)| {
            !watch.status.lacks_followers
                || (can_join && task.is_on_disks() && task.in_sync.is_empty())
        };
        let holds = match self.record.tasks.iter().zip(&self.watches).all(is_served) {
            true => self.record.holds_output && !self.is_ready(),
            false => self.record.holds_output || is_due,
        };
        if std::mem::replace(&mut self.record.holds_output, holds) != holds {
            self.change();
        }
    }

    pub(super) fn drive_shifts(&mut self) {
        if self.record.stopped || self.is_stopping() {
            return;
        }
        for index in 0..self.record.tasks.len() {
            let (task, to) = (&self.record.tasks[index], self.wanted[index]);
            match task.shift {
                // A successor that still replays depends on the mode that it began in.
                _ if !self.watches[index].status.ready => {}
                Some(shift) if self.is_built_up(index, shift) => self.shift(index, shift.to),
                None if to.has_other_followers_than(task.spec)
                    || to.needs_checkpoint_after(task.spec) =>
                {
                    self.begin_shift(index, to);
                }
                None if to != task.spec => self.shift(index, to),
                _ => {}
            }
        }
    }

    fn begin_shift(&mut self, index: usize, to: TaskSpec) {
        let task = &mut self.record.tasks[index];
        task.shift = Some(Shift { to, since: self.record.revision });
        if task.swaps_followers() {
            task.joining.clear();
        }
        self.change_durably();
    }

    fn is_built_up(&self, index: usize, shift: Shift) -> bool {
        let (task, status) = (&self.record.tasks[index], &self.watches[index].status);
        let have_joined = task.joining.len() >= shift.to.followers.min(self.most_followers())
            && task.joining.iter().all(|joiner| status.joined.contains(&joiner.seat.replica));
        status.shifted == Some(shift.since)
            && (have_joined || !task.swaps_followers() || Bug::ShiftBeforeJoin.is_planted())
    }

    fn shift(&mut self, index: usize, to: TaskSpec) {
        let followers = self.followers_for(to);
        let task = &mut self.record.tasks[index];
        let had_none = task.in_sync.is_empty();
        if task.swaps_followers() {
            Probe::FollowersSwapped.hit();
            task.in_sync = task.joining.drain(..).map(|joiner| joiner.seat).collect();
        }
        task.in_sync.truncate(followers);
        task.joining.truncate(followers - task.in_sync.len());
        (task.spec, task.shift) = (to, None);
        if had_none && !task.in_sync.is_empty() {
            self.notify(Notice::Protected(TaskId(index)));
        }
        self.change_durably();
    }
}
