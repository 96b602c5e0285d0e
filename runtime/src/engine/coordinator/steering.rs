//! Which plan is wanted, and which change is under way.

use std::sync::Arc;

use standfast_replication::{CheckpointId, HostId, Probe, Supervisor, TaskRecord, Time};

use super::change::{Change, Next, Progress, Stage};
use super::context::{CoordinatorContext, CoordinatorEffect};
use super::requests::{Responder, respond};
use super::storing::Storing;
use super::upgrading::{Trial, has_the_nodes};
use crate::base::config::Config;
use crate::base::error::{Error, ErrorKind, Result, fail};
use crate::base::event::Event;
use crate::dataflow::endpoint::JobGuarantee;
use crate::dataflow::graph::Plan;
use crate::engine::replica::Deployment;
use crate::engine::store::Wanted;

/// What the session lends for one decision.
pub(super) struct Helm<'a> {
    pub(super) supervisor: &'a mut Supervisor,
    pub(super) storing: &'a mut Storing,
    pub(super) running: &'a Deployment,
    pub(super) cx: &'a mut CoordinatorContext,
}

impl Helm<'_> {
    pub(super) fn deploy(&self, plan: &Arc<Plan>) -> Arc<Deployment> {
        self.cx.deploy(plan.clone(), self.running.job)
    }
}

/// What it takes to get to the wanted plan.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Due {
    Nothing,
    Change,
    Generation,
}

pub(super) struct Steering {
    wanted: Arc<Plan>,
    due: Due,
    change: Option<Change>,
    trial: Trial,
    /// Those who wait for the wanted plan.
    responders: Vec<Responder>,
    /// A version that cannot take the job over, until its nodes have been told why.
    refused: Option<(u32, Error)>,
    failure: Option<Error>,
}

impl Steering {
    pub(super) fn new(wanted: Arc<Plan>, due: Due, change: Option<Change>) -> Self {
        let (trial, responders, refused, failure) = Default::default();
        Self { wanted, due, change, trial, responders, refused, failure }
    }

    pub(super) fn wanted(&self) -> &Plan {
        &self.wanted
    }

    /// During a change it is the weaker of the two.
    pub(super) fn guarantee(&self) -> JobGuarantee {
        let (wanted, before) =
            (self.wanted.guarantee(), self.change.as_ref().map(|it| it.before.guarantee()));
        before.filter(|before| before.level < wanted.level).unwrap_or(wanted)
    }

    pub(super) fn is_changing(&self) -> bool {
        self.change.is_some()
    }

    /// Whether checkpoints are being read that clean-up could take away.
    pub(super) fn is_reading(&self) -> bool {
        self.trial.is_under_way()
            || self
                .change
                .as_ref()
                .is_some_and(|it| matches!(it.stage, Stage::Warming(_) | Stage::Stopping(_)))
    }

    pub(super) fn deadline(&self, now: Time) -> Option<Time> {
        self.change
            .iter()
            .filter_map(|change| change.deadline(now))
            .chain(self.trial.deadline(now))
            .min()
    }

    pub(super) fn reconfigure(
        &mut self,
        config: Config,
        responder: Responder,
        helm: &mut Helm<'_>,
    ) {
        match self.want(config, helm) {
            Ok(()) => self.responders.push(responder),
            Err(error) => respond::<()>(responder, Err(error)),
        }
    }

    fn want(&mut self, config: Config, helm: &mut Helm<'_>) -> Result<()> {
        let (before, tuning) = (self.wanted.config.tuning(), config.tuning());
        if self.wanted.version() != helm.running.plan.shape.program {
            fail!(Request, "an upgrade is under way");
        }
        config.check_change_from(&self.wanted.config)?;
        // Several nodes may be asked for the same, and a new supervisor is asked again.
        if (self.change.is_some() || self.due != Due::Nothing)
            && tuning == before
            && self.wanted.shape.tuning.is_some()
            && config.makes_tasks_like(&self.wanted.config)
        {
            return Ok(());
        }
        let plan = Arc::new(Plan::retuned(self.wanted.graph.clone(), config)?);
        self.supersede(helm);
        // The change itself may need a checkpoint, which the old timeout would abort.
        helm.supervisor.extend_timeout(plan.config.checkpoint_timeout);
        self.wanted = plan;
        let youngest =
            helm.supervisor.hosts().keys().copied().fold(helm.cx.youngest_listed, Ord::max);
        let stored = helm.storing.wanted();
        *stored = Some(Wanted::after(stored.take(), &before, tuning, youngest));
        helm.supervisor.save();
        Ok(())
    }

    /// Makes way for a later change. The one under way may be stuck, and the later one its cure.
    fn supersede(&mut self, helm: &mut Helm<'_>) {
        // Tasks that are starting have nothing to return to but the plan before them, so they finish.
        let dropped = self.change.take_if(|it| !matches!(it.stage, Stage::Starting));
        let needs_generation = self.due == Due::Generation
            || dropped.as_ref().is_some_and(|it| matches!(it.stage, Stage::Stopping(_)));
        if let Some(change) = dropped {
            helm.cx.cool(&change.to);
        }
        self.due = if needs_generation { Due::Generation } else { Due::Change };
        let replaced = Error::new(ErrorKind::Request, "a later reconfiguration took its place");
        for responder in self.responders.drain(..) {
            respond::<()>(responder, Err(replaced.clone()));
        }
    }

    /// The job is to stop as it is.
    pub(super) fn give_up(&mut self, cx: &mut CoordinatorContext) {
        if let Some(change) = self.change.take() {
            cx.cool(&change.to);
        }
        self.responders.clear();
    }

    pub(super) fn lose_host(&mut self, host: HostId) {
        if let Some(Change { stage: Stage::Warming(warming), .. }) = &mut self.change {
            warming.lose_host(host);
        }
    }

    pub(super) fn take_warmed(
        &mut self,
        of: (HostId, CheckpointId),
        outcome: Result<bool>,
        helm: &mut Helm<'_>,
    ) {
        if let Some(Change { stage: Stage::Warming(warming), .. }) = &mut self.change
            && let Err(error) = warming.take(of, outcome, self.wanted.config.retry_limit(), helm.cx)
        {
            self.refuse(error, helm);
        }
    }

    pub(super) fn take_tried(&mut self, outcome: Result<()>, helm: &mut Helm<'_>) {
        let version = self.wanted.shape.program;
        match self.trial.take(outcome, helm.cx) {
            Err(error) => self.dismiss(helm.running.plan.clone(), version, error, helm),
            Ok(()) if self.trial.has_passed() => {
                let step = format!(
                    "version {version} can read the state, and takes over once most nodes have it"
                );
                helm.cx.emit(Event::Reconfiguring { step, pauses: true });
            }
            Ok(()) => {}
        }
    }

    /// A task cannot go on. That ends the job, unless it only refuses what it was changed to.
    pub(super) fn take_failure(&mut self, error: Error, helm: &mut Helm<'_>) -> Option<Next> {
        if error.kind() == ErrorKind::System
            || !matches!(self.change, Some(Change { stage: Stage::Starting, .. }))
        {
            // A node that was frozen may hear this from a task whose successor has fenced it out. Saving
            // the record shows whether it is still the supervisor.
            if helm.cx.is_clustered() && error.kind() == ErrorKind::Connector {
                self.failure.get_or_insert(error);
                helm.supervisor.save();
            } else {
                helm.cx.end(Err(error));
            }
            return None;
        }
        self.refuse(error, helm).map(|before| Next::Begin(helm.deploy(&before)))
    }

    /// Whether a task has failed for good. That ends the job once the record is saved, or if it `is_stopping`.
    pub(super) fn has_failed(&mut self, is_stopping: bool, helm: &mut Helm<'_>) -> bool {
        let Some(error) = &self.failure else { return false };
        if is_stopping || helm.supervisor.is_published() {
            helm.cx.end(Err(error.clone()));
        }
        true
    }

    /// Ends the change under way. Returns the plan that the job stays in, unless it ends too.
    fn refuse(&mut self, error: Error, helm: &mut Helm<'_>) -> Option<Arc<Plan>> {
        let change = self.change.take()?;
        let (to, before) = (&change.to, change.before.clone());
        helm.cx.cool(to);
        helm.storing.set_fallback(None);
        if change.is_upgrade() {
            self.dismiss(before.clone(), to.plan.shape.program, error, helm);
            return Some(before);
        }
        // One process was started with these, and the same plan again has nothing to return to.
        if self.responders.is_empty()
            && (helm.cx.authority.is_none() || to.plan.shape == before.shape)
        {
            helm.cx.end(Err(error));
            return None;
        }
        let stored = helm.storing.wanted();
        *stored = stored
            .take()
            .zip(before.shape.tuning.clone())
            .map(|(old, tuning)| Wanted { tuning: *tuning, ..old });
        helm.supervisor.save();
        helm.cx.emit(Event::NotReconfigured { reason: error.to_string() });
        for responder in self.responders.drain(..) {
            respond::<()>(responder, Err(error.clone()));
        }
        (self.wanted, self.due) = (before.clone(), Due::Nothing);
        Some(before)
    }

    fn dismiss(&mut self, staying: Arc<Plan>, version: u32, error: Error, helm: &mut Helm<'_>) {
        let error = error.within(format_args!("version {version} cannot take the job over"));
        helm.cx.emit(Event::NotReconfigured { reason: error.to_string() });
        (self.wanted, self.due, self.refused) = (staying, Due::Nothing, Some((version, error)));
    }

    pub(super) fn drive(&mut self, helm: &mut Helm<'_>) -> Option<Next> {
        if let Some((version, error)) = self.refused.take_if(|_| helm.supervisor.is_published()) {
            helm.cx.push(CoordinatorEffect::Refuse(version, error));
        }
        let is_premature = |change: &mut Change| {
            let is_warming = matches!(change.stage, Stage::Warming(_));
            is_warming
                && change.is_upgrade()
                && !has_the_nodes(&change.to.plan, &change.before, helm.supervisor)
        };
        if let Some(change) = self.change.take_if(is_premature) {
            helm.cx.cool(&change.to);
            self.due = Due::Generation;
        }
        if self.change.is_none() {
            self.change = self.next_change(helm);
        }
        match self.change.as_mut()?.drive(helm.supervisor, helm.storing, helm.cx) {
            Progress::Waiting => None,
            Progress::Next(next) => Some(next),
            Progress::Refused(error) => {
                self.refuse(error, helm).map(|before| Next::Begin(helm.deploy(&before)))
            }
            Progress::Done(pause) => {
                self.change.take().filter(Change::is_upgrade).inspect(|_| Probe::Upgraded.hit());
                helm.cx.emit(Event::Reconfigured { pause });
                if self.due == Due::Nothing {
                    for responder in self.responders.drain(..) {
                        respond(responder, Ok(pause));
                    }
                }
                self.drive(helm)
            }
        }
    }

    fn next_change(&mut self, helm: &mut Helm<'_>) -> Option<Change> {
        let running = helm.running.plan.clone();
        let is_ripe = self.due != Due::Nothing
            && (self.wanted.shape.program == running.shape.program
                || (self.trial.drive((&self.wanted, helm.running.job), helm.supervisor, helm.cx)
                    && has_the_nodes(&self.wanted, &running, helm.supervisor)));
        if is_ripe {
            let is_fresh = std::mem::replace(&mut self.due, Due::Nothing) == Due::Generation;
            let is_fresh = is_fresh
                || helm.supervisor.must_move_journals(self.wanted.layout.specs(&self.wanted.shape));
            return Some(Change::begin(helm.deploy(&self.wanted), running, is_fresh, helm.cx));
        }
        // The same plan again: on the hosts that stay, or with its journals in another place.
        let supervisor = &*helm.supervisor;
        let specs = supervisor.record().tasks.iter().map(TaskRecord::next_spec);
        let moves = supervisor.must_move_journals(specs)
            && supervisor.is_ready()
            && !supervisor.is_stopping();
        (moves || supervisor.is_stranded())
            .then(|| Change::begin(helm.deploy(&running), running.clone(), true, helm.cx))
    }
}
