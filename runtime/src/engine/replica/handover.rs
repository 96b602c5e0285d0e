//! Passing the rows on a process's disk to the next generation, which then loads only what has changed.
//!
//! When asked, each replica that is in sync writes its rows in memory to the disk too, and freezes its runs.
//! Those have every row as it was at some time after a cut. So with the increments since that cut, they
//! make the state of any later checkpoint. The replica offers them once such a checkpoint has completed,
//! as until then a failover might undo some of what they hold.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use standfast_replication::{CheckpointId, Generation, JobRecord, ReplicaId, TaskId};

use crate::dataflow::state::{Scan, SharedRuns};
use crate::engine::task::Task;

/// After so many checkpoints, the next generation loads what has not been offered.
const MOST_WAITS: u32 = 32;

/// The runs of one replica.
pub(super) struct Offer {
    pub(super) generation: Generation,
    /// The last cuts before the first table was flushed, and before the last was frozen.
    pub(super) since: CheckpointId,
    pub(super) until: CheckpointId,
    lineage: Option<usize>,
    /// Rows that have expired under it may be missing.
    pub(super) keep_request_keys: Duration,
    pub(super) tables: Vec<(&'static str, SharedRuns)>,
}

/// Which copy of a new task it is for, and an offer of each old task that has one.
pub(super) type Chosen = (usize, BTreeMap<TaskId, Arc<Offer>>);

/// One request for offers. Dropping it withdraws it.
#[derive(Default)]
pub(super) struct Offers {
    by_task: Mutex<BTreeMap<TaskId, Vec<Arc<Offer>>>>,
    /// Each replica that is making one has a copy.
    pending: Arc<()>,
    waits: Mutex<u32>,
}

impl Offers {
    /// Whether it is worth waiting for a later checkpoint than this.
    pub(super) fn are_coming(&self, checkpoint: CheckpointId) -> bool {
        let is_early = self.by_task.lock().values().flatten().any(|it| it.until >= checkpoint);
        let mut waits = self.waits.lock();
        *waits += 1;
        // A replica learns of the request only with the next checkpoint.
        *waits == 1 || (*waits < MOST_WAITS && (is_early || Arc::strong_count(&self.pending) > 1))
    }

    /// The offers for this `copy` of a new task. Each copy gets others, so that a damaged file does not end both.
    pub(super) fn for_copy(&self, copy: usize, checkpoint: CheckpointId) -> Chosen {
        let pick = |(&task, all): (&TaskId, &Vec<Arc<Offer>>)| {
            Some((task, all.get(copy).filter(|it| it.until < checkpoint)?.clone()))
        };
        (copy, self.by_task.lock().iter().filter_map(pick).collect())
    }
}

/// Where the generations of one process meet.
#[derive(Clone, Default)]
pub(crate) struct Handover(Arc<Mutex<Weak<Offers>>>);

impl Handover {
    pub(super) fn ask(&self) -> Arc<Offers> {
        let offers = Arc::default();
        *self.0.lock() = Arc::downgrade(&offers);
        offers
    }
}

/// An offer in the making.
struct Draft {
    offer: Offer,
    table: usize,
    scan: Option<Scan>,
    _pending: Arc<()>,
}

/// A replica's side of it.
#[derive(Default)]
pub(super) struct Giver {
    /// The last request that it has heard.
    offers: Weak<Offers>,
    /// The last checkpoint that had begun when it was listed as in sync. By a later cut it has applied all that it joined with.
    listed: Option<CheckpointId>,
    draft: Option<Draft>,
}

impl Giver {
    /// Does a bounded amount of work, and returns whether there is more to do at once.
    pub(super) fn work(
        &mut self,
        task: &mut Task,
        handover: &Handover,
        (record, me): (&JobRecord, ReplicaId),
    ) -> bool {
        let own = &record.tasks[task.id.0];
        let is_in_sync = own.primary.replica == me || own.in_sync.iter().any(|it| it.replica == me);
        let cut = task.cursor.cut().id;
        let is_able = is_in_sync
            && cut > *self.listed.get_or_insert(record.issued)
            && task.disk.as_ref().is_some_and(|it| it.has_spilled());
        let Some(offers) = is_able.then(|| handover.0.lock().upgrade()).flatten() else {
            self.draft = None;
            return false;
        };
        if !std::mem::replace(&mut self.offers, Arc::downgrade(&offers)).ptr_eq(&self.offers) {
            let (generation, keep_request_keys) =
                (record.generation, task.plan.config.keep_request_keys);
            let offer = Offer {
                generation,
                since: cut,
                until: cut,
                lineage: task.lineage,
                keep_request_keys,
                tables: Vec::new(),
            };
            self.draft =
                Some(Draft { offer, table: 0, scan: None, _pending: offers.pending.clone() });
        }
        let Some(draft) = &mut self.draft else { return false };
        if let Some(table) = task.logic.table(draft.table) {
            draft.scan = draft.scan.take().or_else(|| table.begin_flush());
            let runs = draft.scan.as_mut().map(|scan| table.flush(scan));
            if !matches!(runs, Some(None)) {
                draft.offer.tables.extend(runs.flatten().map(|runs| (table.name(), runs)));
                (draft.table, draft.scan, draft.offer.until) = (draft.table + 1, None, cut);
            }
            return true;
        }
        let is_safe = |draft: &mut Draft| {
            record.latest_own().is_some_and(|latest| latest.min(cut) > draft.offer.until)
                && task.fault().is_none()
        };
        if let Some(draft) = self.draft.take_if(is_safe) {
            let mut by_task = offers.by_task.lock();
            let all = by_task.entry(task.id).or_default();
            all.push(Arc::new(draft.offer));
            // Replicas that share a file already come to the same place. One that shares none fits between any.
            all.sort_by_key(|it| it.lineage.map_or(1, |copy| 2 * copy));
        }
        false
    }
}
