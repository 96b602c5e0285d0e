//! What the replicas of one generation share in a process, and loading their rows beforehand.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use standfast_replication::{CheckpointId, Probe, TaskId};

use super::handover::{Handover, Offers};
use super::inheriting::{Ancestry, Inheritance};
use crate::base::error::{Result, contain_async};
use crate::dataflow::graph::Plan;
use crate::engine::store::{Manifest, Store};

/// What all replicas of one generation share.
pub struct Deployment {
    /// The tasks.
    pub plan: Arc<Plan>,
    pub(crate) store: Arc<dyn Store>,
    pub(crate) job: u64,
    pub(super) handover: Handover,
    /// Its request for the rows that the running generation has on disk, until it first loads.
    offers: Mutex<Option<Arc<Offers>>>,
    /// Rows for replicas that have yet to start. They only save time. `None` once no more will.
    warm: Mutex<Option<BTreeMap<TaskId, Vec<Inheritance>>>>,
}

impl std::fmt::Debug for Deployment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Deployment").field("plan", &self.plan).finish_non_exhaustive()
    }
}

impl Deployment {
    pub(crate) fn new(
        plan: Arc<Plan>,
        store: Arc<dyn Store>,
        job: u64,
        handover: Handover,
    ) -> Arc<Self> {
        plan.log_modes();
        Arc::new(Self {
            plan,
            store,
            job,
            handover,
            offers: Mutex::new(None),
            warm: Mutex::new(Some(BTreeMap::new())),
        })
    }

    fn take_warm(&self, task: TaskId) -> Option<Inheritance> {
        self.warm.lock().as_mut()?.get_mut(&task)?.pop()
    }

    fn fresh(&self, task: TaskId) -> Inheritance {
        Inheritance::new(self.plan.clone(), task, self.job)
    }

    pub(super) fn inheritance(&self, task: TaskId) -> Inheritance {
        self.take_warm(task).inspect(|_| Probe::WarmStart.hit()).unwrap_or_else(|| self.fresh(task))
    }

    /// Loads `checkpoint` for a replica of each of `tasks`, or what it adds to the last. Returns false if it would
    /// rather wait for a later one, by when the running tasks will have handed their rows on disk over.
    pub(crate) async fn warm(&self, tasks: &[TaskId], checkpoint: CheckpointId) -> Result<bool> {
        let is_first = self.warm.lock().as_ref().is_some_and(BTreeMap::is_empty);
        if is_first && self.plan.graph.budget.has_spilled() {
            let offers = self.offers.lock().get_or_insert_with(|| self.handover.ask()).clone();
            if offers.are_coming(checkpoint) {
                return Ok(false);
            }
        }
        let offers = self.offers.lock().take();
        let manifest = Manifest::read(&*self.store, checkpoint).await?;
        let mut loaded = BTreeMap::<_, Vec<Inheritance>>::new();
        for &task in tasks {
            let copy = loaded.get(&task).map_or(0, Vec::len);
            let follow = async {
                let mut rows = self.take_warm(task).unwrap_or_else(|| self.fresh(task));
                rows.offers =
                    offers.as_ref().map(|it| it.for_copy(copy, checkpoint)).unwrap_or_default();
                rows.follow(&*self.store, &manifest).await.map(|()| rows)
            };
            loaded.entry(task).or_default().push(self.attempt(task, follow).await?);
        }
        let unneeded = self.warm.lock().as_mut().map(|warm| std::mem::replace(warm, loaded));
        drop(unneeded);
        Ok(true)
    }

    /// Whether each task could take over the rows of `manifest`. One at a time is in memory.
    pub(crate) async fn try_out(&self, manifest: &Manifest) -> Result<()> {
        for task in (0..self.plan.layout.tasks.len()).map(TaskId) {
            let load = async {
                let mut rows = self.fresh(task);
                rows.follow(&*self.store, manifest).await?;
                rows.into_task(Ancestry::of(&self.plan, task, manifest).as_ref()).map(drop)
            };
            self.attempt(task, load).await?;
        }
        Ok(())
    }

    async fn attempt<T>(&self, task: TaskId, load: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = contain_async(load).await.unwrap_or_else(|panic| Err(panic.into()));
        outcome.map_err(|error| error.in_operator(&self.plan.operator(task).name))
    }

    /// Gives up the rows that no replica has taken. Freeing them takes long, so that is a call.
    pub(crate) fn cool(&self) -> Option<impl Future<Output = ()> + use<>> {
        let (left, offers) = (self.warm.lock().take(), self.offers.lock().take());
        let is_any =
            offers.is_some() || left.iter().flat_map(BTreeMap::values).any(|it| !it.is_empty());
        is_any.then_some(async { drop((left, offers)) })
    }
}
