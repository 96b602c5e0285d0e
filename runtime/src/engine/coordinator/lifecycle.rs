//! Starting, changing shape, and stopping. The last two both begin with a last checkpoint.

use std::collections::BTreeMap;
use std::sync::Arc;

use standfast_replication::{Alignment, Backoff, Policy, Supervisor, TaskId, Time};

use super::requests::respond;
use super::startup::{Opening, Start};
use super::{Coordinator, CoordinatorEffect, Responder, Session};
use crate::base::config::{CatchUp, Commit};
use crate::base::error::{Error, ErrorKind};
use crate::base::event::{Checkpoint, Event};
use crate::dataflow::graph::Plan;
use crate::engine::replica::Deployment;

/// A move from the running plan to the wanted one.
pub(super) struct Change {
    /// Who asked for it, and the plan to return to if the state does not fit the new one.
    request: Option<(Responder, Arc<Plan>)>,
    /// Whether the last checkpoint has to wait for records that are half done.
    drain: bool,
    paused_at: Option<Time>,
    /// After this, sinks that are still committing leave that to their successors.
    pub(super) flush_by: Option<Time>,
}

impl Change {
    fn new(request: Option<(Responder, Arc<Plan>)>) -> Self {
        Self { request, drain: false, paused_at: None, flush_by: None }
    }
}

impl Coordinator {
    fn policy(&self, plan: &Plan) -> Policy {
        let config = &plan.config;
        Policy {
            interval: config.checkpoint_interval,
            timeout: config.checkpoint_timeout,
            alignment: config.alignment.protocol(),
            retain: config.retain_checkpoints,
            join_from_checkpoint: config.catch_up == CatchUp::Checkpoint,
            max_restarts: config.max_restarts,
            restart_window: config.restart_window,
            may_roll_back: plan.shape.commit == Commit::Checkpoint || config.accept_rollback,
            shared: self.mandate.is_some(),
            placement: self.mandate.as_ref().and_then(|mandate| mandate.placement),
        }
    }

    fn deployment(&mut self, plan: Arc<Plan>, job: u64) -> Arc<Deployment> {
        self.effects.push(CoordinatorEffect::NeedHosts(plan.hosts_needed()));
        Arc::new(Deployment { plan, store: self.store.clone(), job })
    }

    pub(super) fn open_session(&mut self, opening: Opening) {
        let Opening { saved, start, mut plan } = opening;
        // A journal may hold the end of a pushed input, which only a new generation opens again.
        let reopens = start == Start::Resume && plan.graph.pushed;
        if plan.shape == self.wanted.shape && !reopens {
            plan = self.wanted.clone();
        } else {
            self.change = Some(Change::new(None));
        }
        tracing::info!(?start, checkpoint = ?saved.record.latest(), "starting");
        let (policy, hosts) = (self.policy(&plan), std::mem::take(&mut self.hosts));
        let mut supervisor =
            Supervisor::new(policy.clone(), (*saved.record).clone(), hosts, self.now);
        match start {
            Start::Begin => supervisor.begin(policy, &plan.layout.specs(&plan.shape)),
            Start::Resume => supervisor.resume(),
            Start::TakeOver => {
                let is_alive = |seat| self.mandate.as_ref().is_some_and(|it| (it.is_alive)(seat));
                supervisor.take_over(is_alive, self.now);
            }
        }
        let deployment = self.deployment(plan, saved.job);
        let (parts, sizes) = (BTreeMap::new(), Checkpoint::default());
        let mut session = Box::new(Session { supervisor, deployment, saved, parts, sizes });
        self.storing.retry = Backoff::default();
        std::mem::take(&mut self.early).into_iter().for_each(|it| self.take(it, &mut session));
        self.session = Some(session);
    }

    pub(super) fn begin_change(&mut self, plan: Plan, responder: Responder) {
        self.effects.push(CoordinatorEffect::NeedHosts(plan.hosts_needed()));
        let before = std::mem::replace(&mut self.wanted, Arc::new(plan));
        self.change = Some(Change::new(Some((responder, before))));
    }

    /// A task cannot go on. That ends the job, unless it only refuses new settings.
    pub(super) fn take_failure(&mut self, error: Error, session: &mut Session) {
        let refuses = error.kind() == ErrorKind::Incompatible
            && Arc::ptr_eq(&session.deployment.plan, &self.wanted);
        let Some((responder, before)) = self.change.take_if(|_| refuses).and_then(|it| it.request)
        else {
            return self.end(Err(error));
        };
        respond::<()>(responder, Err(error));
        self.wanted = before;
        self.next_generation(session, self.wanted.clone());
    }

    pub(super) fn begin_stop(&mut self, session: &Session) {
        if self.stop_by.is_none() {
            self.stop_by = Some(self.now + self.wanted.config.stop_timeout);
            self.change = None;
            session.deployment.plan.graph.ports.iter().for_each(|port| port.stopping());
        }
    }

    pub(super) fn drive_lifecycle(&mut self, session: &mut Session) {
        if session.supervisor.is_deserted() {
            self.begin_stop(session);
        }
        let supervisor = &mut session.supervisor;
        if supervisor.is_ready() && !std::mem::replace(&mut self.started, true) {
            self.effects.push(CoordinatorEffect::Started);
        }
        if self.change.is_none() && self.stop_by.is_none() && supervisor.is_stranded() {
            // The same plan again, on the hosts that stay.
            self.wanted =
                self.wanted.in_shape(&self.wanted.shape).map_or(self.wanted.clone(), Arc::new);
            self.change = Some(Change::new(None));
        }
        if self.change.is_some() {
            return self.drive_change(session);
        }
        // A supervisor that finds the job stopped cannot know why, so it lets it run on.
        let ending = self.stop_by.is_some() || supervisor.is_finished();
        if ending {
            supervisor.stop(last_alignment(&session.deployment.plan));
        } else if supervisor.record().stopped && supervisor.is_done() && !supervisor.is_stopping() {
            return self.next_generation(session, session.deployment.plan.clone());
        }
        let overdue = self.stop_by.is_some_and(|by| self.now >= by);
        if supervisor.is_done() && supervisor.is_stopping() && (overdue || self.storing.is_idle()) {
            self.end(Ok(()));
        } else if overdue {
            self.end(Err(self.explain_overdue_stop(session)));
        }
    }

    fn drive_change(&mut self, session: &mut Session) {
        let (Some(change), supervisor) = (&mut self.change, &mut session.supervisor) else {
            return;
        };
        if Arc::ptr_eq(&session.deployment.plan, &self.wanted) {
            if supervisor.is_ready() {
                let pause = self.now - change.paused_at.unwrap_or(self.now);
                change.request.take().into_iter().for_each(|(it, _)| respond(it, Ok(pause)));
                self.change = None;
                self.emit(Event::Reconfigured { pause });
            }
            return;
        }
        change.paused_at.get_or_insert(self.now);
        let plan = &session.deployment.plan;
        supervisor.stop(if change.drain { Alignment::Drained } else { last_alignment(plan) });
        if !supervisor.record().stopped {
            return;
        }
        let flush_by = *change.flush_by.get_or_insert(self.now + plan.config.stop_timeout);
        if supervisor.is_done() || self.now >= flush_by {
            // Half a record cannot be handed to other tasks: run on, and stop between records.
            let suspended =
                session.parts.is_empty() || session.parts.values().any(|it| it.suspended);
            (change.drain, change.flush_by) = (suspended, None);
            let next = if suspended { plan.clone() } else { self.wanted.clone() };
            self.next_generation(session, next);
        }
    }

    fn next_generation(&mut self, session: &mut Session, plan: Arc<Plan>) {
        // These are about the tasks of the old plan.
        session
            .supervisor
            .take_actions()
            .into_iter()
            .for_each(|action| self.perform(action, session));
        plan.graph.ports.iter().for_each(|port| port.configure(&plan.config));
        session.supervisor.begin(self.policy(&plan), &plan.layout.specs(&plan.shape));
        session.deployment = self.deployment(plan, session.deployment.job);
        self.retries.clear();
    }

    fn explain_overdue_stop(&self, session: &Session) -> Error {
        let (supervisor, plan) = (&session.supervisor, &session.deployment.plan);
        let stopped = supervisor.record().stopped;
        let is_behind = |task: &TaskId| match stopped {
            true => !supervisor.status(*task).flushed,
            false => !supervisor.status(*task).ready || !session.parts.contains_key(task),
        };
        let limit = plan.config.stop_timeout;
        let mut tasks = (0..plan.layout.tasks.len()).map(TaskId);
        let troubled = tasks.clone().filter(is_behind).find(|task| self.retries.contains_key(task));
        let Some(task) = troubled.or_else(|| tasks.find(is_behind)) else {
            let message = format!("the store did not take the last checkpoint within {limit:?}");
            return Error::new(ErrorKind::Timeout, message);
        };
        let what = if stopped { "commit its output" } else { "finish the last checkpoint" };
        let why = self.retries.get(&task).map(|error| format!(" (last error: {error})"));
        let why = why.unwrap_or_default();
        let message = format!("it did not {what} within {limit:?} of the stop{why}");
        Error::new(ErrorKind::Timeout, message).in_operator(&plan.operator(task).name)
    }
}

/// Even an aligned job overtakes in the end, so that a stop does not depend on the backlog.
fn last_alignment(plan: &Plan) -> Alignment {
    match plan.config.alignment {
        crate::Alignment::Unaligned => Alignment::Unaligned,
        _ => Alignment::Auto,
    }
}
