//! The disks that nodes keep their journals on, and what befalls them while their node is down.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::FutureExt;
use parking_lot::Mutex;
use standfast::internal::{Folder, NodeLog, Store, with_log};
use standfast_replication::HostId;

use super::World;
use super::log_disk::{Files, Platter, SimLogDisk};

/// The name of the disk of a job in one process.
pub(super) const ONLY: &str = "";

#[derive(Default)]
struct Drive {
    platter: Arc<Mutex<Platter>>,
    /// That of the process which has it now.
    log: Option<Arc<NodeLog>>,
    backup: Files,
    /// What nodes up to this one wrote there may be gone.
    spoiled_until: HostId,
}

#[derive(Default)]
pub(super) struct Journals {
    /// Whether the scenario has any.
    pub(super) are_on_disks: bool,
    drives: BTreeMap<String, Drive>,
    /// What the only disk held before it was damaged, until the job has started again.
    pub(super) undamaged: Option<Files>,
}

impl Journals {
    pub(super) fn new(are_on_disks: bool) -> Self {
        Self { are_on_disks, ..Self::default() }
    }

    pub(super) fn count(&self) -> usize {
        self.drives.len()
    }

    pub(super) fn platter(&self, node: &str) -> Option<&Mutex<Platter>> {
        Some(&self.drives.get(node)?.platter)
    }

    /// The process on `node` is gone.
    pub(super) fn end_life(&mut self, node: &str) {
        if let Some(drive) = self.drives.get_mut(node) {
            drive.platter.lock().end_life();
            drive.log = None;
        }
    }

    /// Undoes the damage that has kept one process from starting. Returns whether there was any.
    pub(super) fn repair(&mut self) -> bool {
        let undamaged = self.undamaged.take().zip(self.drives.get(ONLY));
        undamaged.map(|(files, drive)| drive.platter.lock().replace(files)).is_some()
    }
}

impl World<'_> {
    /// The store, with the log of `node` if it has a disk.
    pub(super) fn store_for(&mut self, node: Option<&str>, writer: u64) -> Arc<dyn Store> {
        let store = Arc::new(Folder::new(self.disk.clone(), writer));
        let Some(node) = node.filter(|_| self.journals.are_on_disks) else { return store };
        let drive = self.journals.drives.entry(node.to_owned()).or_default();
        let log = drive.log.get_or_insert_with(|| {
            let disk = SimLogDisk::new(drive.platter.clone(), self.conditions.clone());
            let opened = NodeLog::open(disk, writer).now_or_never();
            Arc::new(opened.and_then(Result::ok).expect("a simulated disk can be read at once"))
        });
        with_log(store, log.clone())
    }

    /// Now and then an operator copies a disk while its node runs.
    pub(super) fn back_up_disks(&mut self) {
        for drive in self.journals.drives.values_mut() {
            if self.random.bool() {
                drive.backup = drive.platter.lock().files.clone();
            }
        }
    }

    pub(super) fn cut_power(&mut self, node: Option<&str>) {
        for (_, drive) in
            self.journals.drives.iter().filter(|(name, _)| node.is_none_or(|it| it == *name))
        {
            drive.platter.lock().lose_power(&mut self.random);
        }
    }

    /// Whether the job promises to survive the loss of any one disk now. It does not while it has yet
    /// to make up for an earlier one.
    fn can_lose_a_disk(&self) -> bool {
        let Some(record) = self.nodes.registered_record() else { return false };
        let mut copies = record.tasks.iter().flat_map(|task| &task.copies);
        let is_whole =
            copies.all(|copy| self.journals.drives[&copy.node].spoiled_until < copy.writer.host);
        let has_two = |task: &standfast_replication::TaskRecord| task.copies.len() != 1;
        // A job that has just come to need two disks may still have one. A job that had two has no such excuse.
        let is_covered = record.tasks.iter().all(has_two) || self.nodes.has_had_two_disks(&record);
        record.needs_two_disks && !record.holds_output && is_whole && is_covered
    }

    /// Does harm to the disk of `node`, or of any, whose process is gone. Returns what it did.
    pub(super) fn spoil_disk(&mut self, node: Option<&str>) -> Option<String> {
        if self.control.cluster.is_none() {
            let files = self.damage(ONLY, 0)?;
            self.journals.undamaged.get_or_insert(files);
            return Some("its journal is damaged".to_owned());
        }
        let names = Vec::from_iter(self.journals.drives.keys().cloned());
        let other = self.random.choice(&names).filter(|_| self.can_lose_a_disk())?;
        let name = node.or(self.random.choice(&names).map(String::as_str))?;
        let (platter, now) =
            (self.journals.drives.get(name)?.platter.clone(), HostId(self.hosts.len() as u64));
        let what = match self.random.u8(..6) {
            0 | 1 => {
                platter.lock().replace(Files::new());
                "is wiped"
            }
            2 | 3 => {
                platter.lock().replace(self.journals.drives[name].backup.clone());
                "is put back from an old copy"
            }
            4 if node.is_none() && name != other => {
                let (theirs, ours) =
                    (self.journals.drives.get_mut(other)?, platter.lock().replace(Files::new()));
                let files = theirs.platter.lock().replace(ours);
                platter.lock().replace(files);
                theirs.spoiled_until = now;
                "is swapped with another"
            }
            _ => {
                let write = self.random.usize(..2);
                self.damage(name, write)?;
                "is damaged"
            }
        };
        self.journals.drives.get_mut(name)?.spoiled_until = now;
        Some(format!("the disk of {name} {what}"))
    }

    /// Flips a bit in the last write but one, or in the last. Returns the files as they were.
    fn damage(&mut self, node: &str, write: usize) -> Option<Files> {
        let mut platter = self.journals.platter(node)?.lock();
        let (file, place) = platter.last_writes[write].clone()?;
        let before = platter.files.clone();
        platter.files.get_mut(&file)?[self.random.usize(place)] ^= 0x40;
        Some(before)
    }
}
