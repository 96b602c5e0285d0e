//! Journals on the disks of hosts: which copies count, and which one a task goes on from.

use std::time::Duration;

use super::{Notice, Supervisor};
use crate::{
    Bug, Cause, HostDisk, HostId, JournalCopy, JournalPlace, Probe, Seat, TaskId, TaskRecord,
    TaskSpec, Time,
};

/// A lone copy could be an old backup of its disk. So the others get this long to come and show that.
const GRACE: Duration = Duration::from_secs(5);
/// How often the application hears that a task waits.
const REMINDER: Duration = Duration::from_secs(1);

/// A task's wait for a copy of its journal.
#[derive(Clone, Debug)]
pub(super) struct DiskWait {
    /// When it began, or when the first copy came.
    since: Time,
    has_copy: bool,
    pub(super) remind_at: Time,
    /// What became of its primary, if this supervisor saw that.
    cause: Option<Cause>,
}

impl DiskWait {
    fn new(now: Time, cause: Option<Cause>) -> Self {
        Self { since: now, has_copy: false, remind_at: now + REMINDER, cause }
    }
}

impl Supervisor {
    /// `host` has a disk for journals. Say so before [`Self::add_host`].
    pub fn add_disk(&mut self, host: HostId, disk: HostDisk) {
        self.disks.insert(host, disk);
    }

    /// Where a new generation would keep its journals.
    pub(super) fn best_place(&self) -> JournalPlace {
        let mut hosts = self.hosts.iter().filter(|(_, program)| **program == self.policy.program);
        if self.policy.has_one_disk {
            JournalPlace::OneDisk
        } else if !self.disks.is_empty() && hosts.all(|(host, _)| self.disks.contains_key(host)) {
            JournalPlace::HostDisks
        } else {
            JournalPlace::Store
        }
    }

    /// Whether a journal would have to come onto disks, or off them, for the tasks to have these
    /// specs. That takes a new generation.
    pub fn must_move_journals(&self, specs: impl IntoIterator<Item = TaskSpec>) -> bool {
        let has_disks = self.best_place() != JournalPlace::Store;
        let mut tasks = self.record.tasks.iter().zip(specs);
        tasks.any(|(task, spec)| task.is_on_disks() != (has_disks && spec.suits_disks()))
    }

    /// How many followers a task gets. Where an answer needs two disks there is a third, so that the
    /// loss of a node holds no answer up.
    pub(super) fn followers_for(&self, spec: TaskSpec) -> usize {
        let needs_spare = self.record.needs_two_disks && spec.suits_disks();
        if needs_spare { spec.followers.max(2) } else { spec.followers }
    }

    pub(super) fn new_copy(&self, writer: Seat) -> JournalCopy {
        let node = self.disks.get(&writer.host).map(|disk| disk.node.clone()).unwrap_or_default();
        JournalCopy { stream: writer.replica, writer, node }
    }

    /// The copies of a task that begins a generation on these seats.
    pub(super) fn first_copies(&self, spec: TaskSpec, seats: &[Seat]) -> Vec<JournalCopy> {
        let writers = match self.record.journals {
            JournalPlace::OneDisk if spec.suits_disks() => &seats[..1],
            JournalPlace::HostDisks if spec.suits_disks() => seats,
            _ => &[],
        };
        writers.iter().map(|&seat| self.new_copy(seat)).collect()
    }

    /// Once a job has had three nodes, an answer needs two disks. That ends when all nodes but one
    /// leave, and never because they die.
    pub(super) fn count_disks(&mut self) {
        let staying = self.staying(self.policy.program);
        let is_last = staying == 1 && !self.leaving.is_empty();
        let needs_two = self.record.journals == JournalPlace::HostDisks
            && !self.policy.may_roll_back
            && (staying >= 3 || (self.record.needs_two_disks && !is_last));
        if std::mem::replace(&mut self.record.needs_two_disks, needs_two) != needs_two {
            self.change();
        }
    }

    /// Whether the job may need a journal that is on the disk of `host`. With another program, that
    /// can only help once it has been started again.
    pub(super) fn may_have_copy(&self, host: HostId) -> bool {
        if self.hosts.get(&host).is_some_and(|&program| program != self.policy.program) {
            return false;
        }
        let may_have = |copy: &JournalCopy| {
            self.disks.get(&host).is_none_or(|disk| disk.streams.contains_key(&copy.stream))
        };
        self.record.tasks.iter().any(|task| {
            let mut copies = task.copies.iter();
            copies.any(|copy| copy.writer.host == host || (task.awaits_disk() && may_have(copy)))
        })
    }

    /// Leaves `task` without a replica, until a copy of its journal is at hand.
    pub(super) fn await_disk(&mut self, task: TaskId, cause: Option<Cause>, now: Time) {
        let nobody = self.seat_on(HostId::NOWHERE);
        self.record.tasks[task.0].in_sync.clear();
        self.install(task, nobody);
        self.watches[task.0].disk_wait = Some(DiskWait::new(now, cause));
    }

    pub(super) fn tend_disks(&mut self, now: Time) {
        self.count_disks();
        for task in (0..self.record.tasks.len()).map(TaskId) {
            match self.record.tasks.get(task.0) {
                Some(record) if record.awaits_disk() => self.find_disk(task, now),
                _ => self.strike_off(task),
            }
        }
    }

    /// Stops listing the copies that nobody writes, if enough others are written.
    fn strike_off(&mut self, task: TaskId) {
        // A primary that has not answered since may be dead, or may yet find its copy damaged.
        let is_alone = self.record.may_go_on_alone(task) && self.watches[task.0].status.is_alone;
        let record = &mut self.record.tasks[task.0];
        let written = record.copies.iter().filter(|copy| record.writes(copy));
        let written: Vec<_> = written.cloned().collect();
        if (written.len() >= 2 || is_alone) && written.len() < record.copies.len() {
            record.copies = written;
            self.change();
        }
    }

    /// The copy that `task` should go on from, and the host that has it. The flag says whether that is
    /// sure to hold all that was released, as no other could tell more.
    fn best_copy(&self, task: &TaskRecord) -> (Option<(usize, HostId)>, bool) {
        let is_fit = |host: &HostId| {
            self.hosts.get(host) == Some(&self.policy.program) && !self.ailing.contains(host)
        };
        // A node that has lived since it wrote has not had its disk replaced.
        if let Some(index) = task.copies.iter().position(|copy| is_fit(&copy.writer.host)) {
            return (Some((index, task.copies[index].writer.host)), true);
        }
        let (mut found, mut are_all_back) = (Vec::new(), true);
        for (index, copy) in task.copies.iter().enumerate() {
            let mut disks = self.disks.iter().filter(|(host, _)| self.hosts.contains_key(host));
            // A disk that ails shows nothing of what it has, until its node is started again.
            are_all_back &= disks
                .clone()
                .any(|(host, disk)| disk.node == copy.node && !self.ailing.contains(host));
            if Bug::EmptyDiskVouches.is_planted()
                && let Some((&host, _)) =
                    disks.clone().find(|(host, disk)| disk.node == copy.node && is_fit(host))
            {
                return (Some((index, host)), true);
            }
            let holders =
                disks.by_ref().filter(|(host, _)| is_fit(host)).filter_map(|(&host, disk)| {
                    let end = disk.streams.get(&copy.stream)?;
                    (end.0.generation == self.record.generation).then_some((*end, index, host))
                });
            found.extend(holders.max());
        }
        let best =
            if Bug::TrustOldDisk.is_planted() { found.iter().min() } else { found.iter().max() };
        (best.map(|&(_, index, host)| (index, host)), found.len() >= 2 || are_all_back)
    }

    /// Whether `task` could go on from the disk of a host that is well.
    pub(super) fn has_fit_copy(&self, task: &TaskRecord) -> bool {
        self.record.journals == JournalPlace::HostDisks && self.best_copy(task).0.is_some()
    }

    fn find_disk(&mut self, task: TaskId, now: Time) {
        let (best, is_certain) = self.best_copy(&self.record.tasks[task.0]);
        let wait = self.watches[task.0].disk_wait.get_or_insert(DiskWait::new(now, None));
        if !std::mem::replace(&mut wait.has_copy, best.is_some()) && best.is_some() {
            wait.since = now;
        }
        let is_time = is_certain || now >= wait.since + GRACE;
        match best {
            Some((index, host)) if is_time => {
                Probe::ResumedFromDisk.hit();
                let (cause, seat) = (wait.cause.take(), self.seat_on(host));
                self.watches[task.0].disk_wait = None;
                let copy = self.new_copy(seat);
                let listed = &mut self.record.tasks[task.0].copies[index];
                *listed = JournalCopy { stream: listed.stream, ..copy };
                self.install(task, seat);
                if let Some(cause) = cause {
                    self.notify(Notice::Failover { task, fence: self.record.fence(task), cause });
                    self.notify(Notice::Unprotected(task));
                }
            }
            None if is_time && self.policy.may_roll_back => self.roll_back(task, Cause::Killed),
            _ if now >= wait.remind_at => {
                wait.remind_at = now + REMINDER;
                let nodes = self.record.tasks[task.0].copies.iter().map(|copy| copy.node.clone());
                self.notify(Notice::AwaitsDisks { task, nodes: nodes.collect() });
            }
            _ => {}
        }
    }
}
