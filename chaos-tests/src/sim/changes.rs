//! Changing a job's settings and its program, and checking that a change stays.

use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;
use standfast::Error;
use standfast::internal::{self, CoordinatorInput, Graph, JobRequest, Packet, Plan};
use standfast_replication::HostId;

use super::{Remedy, Step, World};

#[derive(Default)]
pub(super) struct Changes {
    /// The program that the next upgrade brings, if it is not simply the same again.
    upgrade: Option<Graph>,
    /// The requests for other settings, oldest first.
    asked: Vec<oneshot::Receiver<Result<Packet, Error>>>,
    /// Whether the last of those came after all other news of settings.
    is_last_word: bool,
    /// That of the latest job record.
    pub(super) running: Option<Arc<Plan>>,
}

impl Changes {
    pub(super) fn new(upgrade: Option<Graph>) -> Self {
        Self { upgrade, ..Self::default() }
    }

    /// Processes that start from now on have other settings.
    pub(super) fn overrule(&mut self) {
        self.is_last_word = false;
    }

    /// Settings that were said to be in force still are, whoever has supervised since.
    pub(super) fn check(&mut self, wanted: &Plan) -> Result<(), String> {
        let was_granted =
            self.asked.last_mut().is_some_and(|it| matches!(it.try_recv(), Ok(Some(Ok(_)))));
        let is_undone =
            self.running.as_ref().is_some_and(|it| !internal::are_tuned_alike(it, wanted));
        match was_granted && self.is_last_word && is_undone {
            true => {
                Err("the job was reconfigured, and later went back to older settings".to_owned())
            }
            false => Ok(()),
        }
    }
}

impl World<'_> {
    /// Asks for the settings that new processes would start with.
    pub(super) fn reconfigure(&mut self, host: HostId) {
        let (changes, plan) = (&mut self.changes, &self.control.plan);
        // One that is still open may take effect later. So may a new node's own, once it supervises.
        changes.asked.retain_mut(|asked| matches!(asked.try_recv(), Ok(None)));
        changes.is_last_word = changes.asked.is_empty();
        let (responder, outcome) = oneshot::channel();
        changes.asked.push(outcome);
        let request = match self.control.cluster {
            Some(_) => internal::retune(plan),
            None => JobRequest::Reconfigure(Box::new(internal::config_of(plan))),
        };
        self.request(request, responder, host);
    }

    /// Returns what was done.
    pub(super) fn upgrade(&mut self, pace: Duration) -> Option<String> {
        let graph = self.changes.upgrade.take().unwrap_or_else(|| (*self.graph).clone());
        let version = graph.version().max(self.graph.version() + 1);
        self.graph = Arc::new(graph.with_version(version));
        self.graph.mount(Arc::new(self.state_disk.clone()));
        match internal::plan_leniently(self.graph.clone(), internal::config_of(&self.control.plan))
        {
            Ok(plan) => self.control.plan = Arc::new(plan),
            Err(error) => {
                self.require(Err(format!("the new job cannot run under these settings: {error}")))
            }
        }
        if self.control.cluster.is_some() {
            self.at(self.now, Step::Remedy(Remedy::Roll(pace)));
            return Some(format!("nodes are replaced in turn, by those of version {version}"));
        }
        self.control.restarting = true;
        self.tell_coordinator(Some(CoordinatorInput::Stop));
        Some(format!("the job is stopped, and starts again as version {version}"))
    }
}
