//! Keeping a chain of checkpoints short, when the state is too large to write at once.
//!
//! Each checkpoint takes some unchanged rows along with the changed ones. Once all have been taken,
//! the files from before that began are no longer needed.

use standfast_replication::{Bug, Chain, CheckpointId, Probe};

use crate::dataflow::state::Scan;
use crate::engine::task::Task;

/// A chain with so many increments is renewed, within as many checkpoints.
const LONGEST: u32 = 1024;

pub(super) struct Renewing {
    /// The task's last cut when it began, and when it had taken every row.
    from: CheckpointId,
    until: Option<CheckpointId>,
    /// The chain as it was at first.
    chain: Chain,
    /// One for each table.
    scans: Vec<Scan>,
    /// What has been taken, and how much that may be by the next cut.
    bytes: u64,
    allowed: u64,
}

impl Renewing {
    /// One that begins at the task's last cut, if it is time for that.
    pub(super) fn begin(task: &mut Task, chain: Chain) -> Option<Self> {
        // A chain that only grows with the state has nothing to lose.
        let live_bytes = task.logic.total(|table| table.size().1);
        if chain.base_bytes + chain.added_bytes <= live_bytes + live_bytes / 2
            && chain.increments < LONGEST
        {
            return None;
        }
        let mut scans = Vec::new();
        task.logic.each_table(|table| scans.push(table.begin_renewal()));
        Some(Self { from: task.cursor.cut().id, until: None, chain, scans, bytes: 0, allowed: 0 })
    }

    /// At each cut, allows as much again as an increment had.
    pub(super) fn allow(&mut self) {
        let Chain { base_bytes, added_bytes, increments } = self.chain;
        let usual = added_bytes / u64::from(increments.max(1));
        self.allowed =
            self.bytes + usual.max((base_bytes + added_bytes) / u64::from(LONGEST)).max(1);
    }

    /// Takes some rows, and returns whether there is more to do at once.
    pub(super) fn work(&mut self, task: &mut Task, most_rows: usize) -> bool {
        if self.until.is_some() || self.bytes >= self.allowed {
            return false;
        }
        match self.scans.iter_mut().enumerate().find(|(_, scan)| !scan.is_done()) {
            Some((index, scan)) => {
                self.bytes +=
                    task.logic.table(index).map_or(0, |it| it.renew(scan, most_rows)) as u64;
            }
            None => self.until = Some(task.cursor.cut().id),
        }
        true
    }

    /// Whether checkpoint `id` has the last of the rows.
    pub(super) fn is_done_by(&self, id: CheckpointId) -> bool {
        self.until.is_some_and(|until| until < id) || Bug::DropFilesEarly.is_planted()
    }

    /// The last checkpoint whose files are then no longer needed, and what is left of `chain`.
    pub(super) fn outcome(&self, chain: Chain) -> (CheckpointId, Chain) {
        Probe::ChainRenewed.hit();
        let added_bytes = chain.added_bytes.saturating_sub(self.chain.added_bytes + self.bytes);
        (self.from, Chain { base_bytes: self.bytes, added_bytes, increments: 0 })
    }
}
