//! Starting, changing shape, and stopping. The last two both begin with a last checkpoint.

use std::collections::BTreeMap;
use std::sync::Arc;

use standfast_replication::{Alignment, Supervisor, TaskId, Time};

use super::context::{CoordinatorContext, CoordinatorEffect};
use super::requests::{Responder, respond};
use super::storing::Storing;
use crate::base::config::{self, Config};
use crate::base::error::{Error, ErrorKind, Result, fail};
use crate::base::event::Event;
use crate::dataflow::graph::Plan;

/// A move from the running plan to the wanted one.
struct Change {
    /// Who asked for it, and the plan to return to if the state does not fit the new one.
    request: Option<(Responder, Arc<Plan>)>,
    /// Whether the last checkpoint has to wait for records that are half done.
    drain: bool,
    paused_at: Option<Time>,
    /// After this, sinks that are still committing leave that to their successors.
    flush_by: Option<Time>,
}

impl Change {
    fn new(request: Option<(Responder, Arc<Plan>)>) -> Self {
        Self { request, drain: false, paused_at: None, flush_by: None }
    }
}

/// Where a method returns a plan, the next generation is to begin with that.
pub(super) struct Lifecycle {
    /// The plan that the application asked for. Another may have to run first.
    wanted: Arc<Plan>,
    change: Option<Change>,
    stop_by: Option<Time>,
    started: bool,
    /// The last error of each task's connector, to explain a stop that runs out of time.
    retries: BTreeMap<TaskId, String>,
}

impl Lifecycle {
    pub(super) fn new(wanted: Arc<Plan>, must_change: bool) -> Self {
        let change = must_change.then(|| Change::new(None));
        Self { wanted, change, stop_by: None, started: false, retries: BTreeMap::new() }
    }

    pub(super) fn wanted(&self) -> &Plan {
        &self.wanted
    }

    pub(super) fn has_started(&self) -> bool {
        self.started
    }

    pub(super) fn is_changing(&self) -> bool {
        self.change.is_some()
    }

    pub(super) fn deadline(&self, now: Time) -> Option<Time> {
        let flush_by = self.change.as_ref().and_then(|change| change.flush_by);
        self.stop_by.into_iter().chain(flush_by).filter(|&at| at > now).min()
    }

    pub(super) fn note_retry(&mut self, task: TaskId, error: String) {
        self.retries.insert(task, error);
    }

    pub(super) fn forget_retries(&mut self) {
        self.retries.clear();
    }

    pub(super) fn reconfigure(
        &mut self,
        config: Config,
        responder: Responder,
        cx: &mut CoordinatorContext,
    ) {
        match self.replan(config) {
            Ok(plan) => {
                cx.push(CoordinatorEffect::NeedHosts(plan.hosts_needed()));
                let before = std::mem::replace(&mut self.wanted, Arc::new(plan));
                self.change = Some(Change::new(Some((responder, before))));
            }
            Err(error) => respond::<()>(responder, Err(error)),
        }
    }

    fn replan(&self, config: Config) -> Result<Plan> {
        let old = &self.wanted.config;
        if self.stop_by.is_some() {
            return Err(Error::stopped());
        }
        if config.clustered().is_some() != old.clustered().is_some() {
            fail!(Config, "a job cannot join or leave a cluster while it runs");
        }
        if self.change.is_some() {
            fail!(Request, "another reconfiguration is under way");
        }
        if (&config.store, &config.state_folder, config.fuse)
            != (&old.store, &old.state_folder, old.fuse)
        {
            fail!(
                Config,
                "`state.folder`, `checkpoint.store` and `fuse` cannot change while the job runs"
            );
        }
        if config.journal && !old.journal {
            config.check_store()?;
        }
        Plan::new(self.wanted.graph.clone(), config)
    }

    /// A task cannot go on. That ends the job, unless it only refuses new settings.
    pub(super) fn take_failure(
        &mut self,
        error: Error,
        running: &Arc<Plan>,
        cx: &mut CoordinatorContext,
    ) -> Option<Arc<Plan>> {
        let refuses = error.kind() == ErrorKind::Incompatible && Arc::ptr_eq(running, &self.wanted);
        let Some((responder, before)) = self.change.take_if(|_| refuses).and_then(|it| it.request)
        else {
            cx.end(Err(error));
            return None;
        };
        respond::<()>(responder, Err(error));
        self.wanted = before;
        Some(self.wanted.clone())
    }

    pub(super) fn begin_stop(&mut self, now: Time) {
        if self.stop_by.is_none() {
            (self.stop_by, self.change) = (Some(now + self.wanted.config.stop_timeout), None);
            self.wanted.graph.ports.iter().for_each(|port| port.stopping());
        }
    }

    pub(super) fn drive(
        &mut self,
        supervisor: &mut Supervisor,
        running: &Arc<Plan>,
        storing: &Storing,
        cx: &mut CoordinatorContext,
    ) -> Option<Arc<Plan>> {
        if supervisor.is_deserted() {
            self.begin_stop(cx.now);
        }
        if supervisor.is_ready() && !std::mem::replace(&mut self.started, true) {
            cx.push(CoordinatorEffect::Started);
        }
        if self.change.is_none() && self.stop_by.is_none() && supervisor.is_stranded() {
            // The same plan again, on the hosts that stay.
            self.wanted =
                self.wanted.in_shape(&self.wanted.shape).map_or(self.wanted.clone(), Arc::new);
            self.change = Some(Change::new(None));
        }
        if self.change.is_some() {
            return self.drive_change(supervisor, running, storing, cx);
        }
        // A supervisor that finds the job stopped cannot know why, so it lets it run on.
        if self.stop_by.is_some() || supervisor.is_finished() {
            supervisor.stop(last_alignment(running));
        } else if supervisor.record().stopped && supervisor.is_done() && !supervisor.is_stopping() {
            return Some(running.clone());
        }
        let overdue = self.stop_by.is_some_and(|by| cx.now >= by);
        if supervisor.is_done() && supervisor.is_stopping() && (overdue || storing.is_idle()) {
            cx.end(Ok(()));
        } else if overdue {
            cx.end(Err(self.explain_overdue_stop(supervisor, running, storing)));
        }
        None
    }

    fn drive_change(
        &mut self,
        supervisor: &mut Supervisor,
        running: &Arc<Plan>,
        storing: &Storing,
        cx: &mut CoordinatorContext,
    ) -> Option<Arc<Plan>> {
        let change = self.change.as_mut()?;
        if Arc::ptr_eq(running, &self.wanted) {
            if supervisor.is_ready() {
                let pause = cx.now - change.paused_at.unwrap_or(cx.now);
                change.request.take().into_iter().for_each(|(it, _)| respond(it, Ok(pause)));
                self.change = None;
                cx.emit(Event::Reconfigured { pause });
            }
            return None;
        }
        change.paused_at.get_or_insert(cx.now);
        supervisor.stop(if change.drain { Alignment::Drained } else { last_alignment(running) });
        if !supervisor.record().stopped {
            return None;
        }
        let flush_by = *change.flush_by.get_or_insert(cx.now + running.config.stop_timeout);
        if !supervisor.is_done() && !supervisor.is_refused() && cx.now < flush_by {
            return None;
        }
        // Half a record cannot be handed to other tasks: run on, and stop between records.
        let suspended =
            storing.parts().is_empty() || storing.parts().values().any(|it| it.suspended);
        (change.drain, change.flush_by) = (suspended, None);
        Some(if suspended { running } else { &self.wanted }.clone())
    }

    fn explain_overdue_stop(
        &self,
        supervisor: &Supervisor,
        plan: &Plan,
        storing: &Storing,
    ) -> Error {
        let stopped = supervisor.record().stopped;
        let is_behind = |task: &TaskId| match stopped {
            true => !supervisor.status(*task).flushed,
            false => !supervisor.status(*task).ready || !storing.parts().contains_key(task),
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
        config::Alignment::Unaligned => Alignment::Unaligned,
        _ => Alignment::Auto,
    }
}
