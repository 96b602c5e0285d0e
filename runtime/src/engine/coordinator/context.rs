//! What every part of a coordinator works with, and what they want done.

use std::sync::Arc;

use standfast_replication::{Backoff, CheckpointId, HostId, JobRecord, ReplicaId, Time};

use super::startup::{Mandate, Opened};
use crate::base::error::{Caught, Error, ErrorKind, Result, contain_async};
use crate::base::event::Event;
use crate::engine::replica::{Call, Deployment, ReplicaInput};
use crate::engine::store::Store;

/// What the coordinator wants done.
#[derive(Debug)]
pub enum CoordinatorEffect {
    /// End a replica, without letting it say anything more.
    Kill(ReplicaId),
    /// End the replicas that this record does not name, send it to the others, and start those
    /// that it is the first to name.
    Publish(Arc<JobRecord>, Arc<Deployment>),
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
    /// A rival supervisor has taken over, or this one has no mandate. It must do nothing more.
    Deposed,
}

/// The outcome of a call to the store.
pub struct StoreReply(pub(super) Outcome);

pub(super) enum Outcome {
    Opened(Result<Option<Box<Opened>>>),
    Swapped(Result<bool>),
    ManifestWritten(CheckpointId, Result<()>),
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
    pub(super) mandate: Option<Mandate>,
    pub(super) now: Time,
    effects: Vec<CoordinatorEffect>,
    is_over: bool,
}

impl CoordinatorContext {
    pub(super) fn new(store: Arc<dyn Store>, mandate: Option<Mandate>) -> Self {
        Self { store, mandate, now: Time(0), effects: Vec::new(), is_over: false }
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
        self.push(CoordinatorEffect::Call(Call { blocking: true, future: Box::pin(future) }));
    }

    pub(super) fn retry_later(&mut self, retry: &mut Backoff, error: &Error) {
        retry.fail(self.now);
        self.emit(Event::Retrying { task: None, error: error.to_string() });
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
        if self.mandate.is_some() {
            self.is_over = true;
            self.push(CoordinatorEffect::Deposed);
        } else {
            let message = "another process has taken over the store";
            self.end(Err(Error::new(ErrorKind::Incompatible, message)));
        }
    }
}
