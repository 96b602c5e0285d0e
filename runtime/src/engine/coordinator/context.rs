//! What every part of a coordinator works with, and what they want done.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use standfast_replication::{Backoff, CheckpointId, HostId, JobRecord, ReplicaId, TaskId, Time};

use super::startup::{Authority, Opened};
use crate::base::error::{Caught, Error, ErrorKind, Result, contain_async};
use crate::base::event::Event;
use crate::dataflow::graph::Plan;
use crate::dataflow::shape::Shape;
use crate::engine::replica::Handover;
use crate::engine::replica::{Call, Deployment, ReplicaInput};
use crate::engine::store::Store;

/// Has a node load a checkpoint for the replicas that it will have in the next generation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Warmup {
    pub(crate) shape: Shape,
    pub(crate) job: u64,
    pub(crate) tasks: Vec<TaskId>,
    pub(crate) checkpoint: CheckpointId,
}

/// What the coordinator wants done.
#[derive(Debug)]
pub enum CoordinatorEffect {
    /// End a replica, without letting it say anything more.
    Kill(ReplicaId),
    /// End the replicas that this record does not name, send it to the others, and start those
    /// that it is the first to name.
    Publish(Arc<JobRecord>, Arc<Deployment>),
    /// In a cluster: have a node load rows. It answers with `Warmed`.
    Warm(HostId, Box<Warmup>),
    /// In a cluster: have all nodes drop those.
    Cool,
    /// In a cluster: end the nodes that have this version of the program.
    Refuse(u32, Error),
    /// A leaving host may go.
    Released(HostId),
    /// Hand a replica an input.
    Deliver(ReplicaId, ReplicaInput),
    /// Run a call.
    Call(Call<StoreReply>),
    /// Provide at least this many hosts.
    NeedHosts(usize),
    /// Tell the application.
    Event(Event),
    /// Every task is running, for the first time.
    Started,
    /// The job is over. End every replica.
    Done(Result<()>),
    /// A rival supervisor has taken over, or this one has no authority. It must do nothing more.
    Deposed,
}

/// The outcome of a call to the store.
pub struct StoreReply(pub(super) Outcome);

pub(super) enum Outcome {
    Opened(Result<Option<Box<Opened>>>),
    Swapped(Result<bool>),
    ManifestWritten(CheckpointId, Result<()>),
    Warmed(CheckpointId, Result<bool>),
    Tried(Result<()>),
    Cooled,
    SavepointWritten,
    CleanedUp(Result<()>),
    Panicked(Caught),
}

impl std::fmt::Debug for StoreReply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Stored")
    }
}

pub(super) struct CoordinatorContext {
    pub(super) store: Arc<dyn Store>,
    /// Present if another coordinator could take over.
    pub(super) authority: Option<Authority>,
    pub(super) now: Time,
    /// The youngest node that the registry lists, even if it is out of touch.
    pub(super) youngest_listed: HostId,
    handover: Handover,
    effects: Vec<CoordinatorEffect>,
    is_over: bool,
}

impl CoordinatorContext {
    pub(super) fn new(store: Arc<dyn Store>, authority: Option<Authority>) -> Self {
        Self {
            store,
            authority,
            now: Time(0),
            youngest_listed: HostId::default(),
            handover: Handover::default(),
            effects: Vec::new(),
            is_over: false,
        }
    }

    pub(super) fn deploy(&self, plan: Arc<Plan>, job: u64) -> Arc<Deployment> {
        Deployment::new(plan, self.store.clone(), job, self.handover.clone())
    }

    pub(super) fn push(&mut self, effect: CoordinatorEffect) {
        self.effects.push(effect);
    }

    pub(super) fn take_effects(&mut self) -> Vec<CoordinatorEffect> {
        std::mem::take(&mut self.effects)
    }

    pub(super) fn emit(&mut self, event: Event) {
        self.push(CoordinatorEffect::Event(event));
    }

    pub(super) fn call(&mut self, call: impl Future<Output = Outcome> + Send + 'static) {
        let future =
            async { StoreReply(contain_async(call).await.unwrap_or_else(Outcome::Panicked)) };
        self.push(CoordinatorEffect::Call(Call {
            blocking: true,
            is_urgent: true,
            future: Box::pin(future),
        }));
    }

    /// Returns for how long it has been failing.
    pub(super) fn retry_later(&mut self, retry: &mut Backoff, error: &Error) -> Duration {
        self.emit(Event::Retrying { task: None, error: error.to_string() });
        retry.fail(self.now)
    }

    pub(super) fn is_clustered(&self) -> bool {
        self.authority.as_ref().is_some_and(|authority| authority.cluster.is_some())
    }

    /// Drops what was loaded for a generation that will not begin.
    pub(super) fn cool(&mut self, deployment: &Deployment) {
        self.free(deployment);
        if self.is_clustered() {
            self.push(CoordinatorEffect::Cool);
        }
    }

    /// Drops what this process has loaded, and no replica has taken.
    pub(super) fn free(&mut self, deployment: &Deployment) {
        if let Some(free) = deployment.cool() {
            self.call(async {
                free.await;
                Outcome::Cooled
            });
        }
    }

    /// Whether the job has ended, or this coordinator has stepped down.
    pub(super) fn is_over(&self) -> bool {
        self.is_over
    }

    pub(super) fn end(&mut self, outcome: Result<()>) {
        if !std::mem::replace(&mut self.is_over, true) {
            self.push(CoordinatorEffect::Done(outcome));
        }
    }

    pub(super) fn step_down(&mut self) {
        if self.authority.is_some() {
            self.is_over = true;
            self.push(CoordinatorEffect::Deposed);
        } else {
            let message = "another process has taken over the store";
            self.end(Err(Error::new(ErrorKind::Incompatible, message)));
        }
    }
}
