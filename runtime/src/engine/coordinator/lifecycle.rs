//! Starting, and stopping.

use std::collections::BTreeMap;

use standfast_replication::{Supervisor, TaskId, Time};

use super::change::{Next, last_alignment};
use super::context::{CoordinatorContext, CoordinatorEffect};
use super::steering::{Helm, Steering};
use super::storing::Storing;
use crate::base::error::{Error, ErrorKind};
use crate::dataflow::graph::Plan;

#[derive(Default)]
pub(super) struct Lifecycle {
    stop_by: Option<Time>,
    started: bool,
    /// The last error of each task's connector, to explain a stop that runs out of time.
    retries: BTreeMap<TaskId, String>,
}

impl Lifecycle {
    pub(super) fn has_started(&self) -> bool {
        self.started
    }

    /// When a stop that has been asked for runs out of time.
    pub(super) fn stop_by(&self) -> Option<Time> {
        self.stop_by
    }

    pub(super) fn note_retry(&mut self, task: TaskId, error: String) {
        self.retries.insert(task, error);
    }

    pub(super) fn forget_retries(&mut self) {
        self.retries.clear();
    }

    pub(super) fn begin_stop(&mut self, steering: &mut Steering, cx: &mut CoordinatorContext) {
        if self.stop_by.is_none() {
            self.stop_by = Some(cx.now + steering.wanted().config.stop_timeout);
            steering.give_up(cx);
            for port in &steering.wanted().graph.ports {
                port.stopping();
            }
        }
    }

    pub(super) fn drive(&mut self, steering: &mut Steering, helm: &mut Helm<'_>) -> Option<Next> {
        if steering.has_failed(self.stop_by.is_some(), helm) {
            return None;
        }
        if helm.supervisor.is_deserted() {
            self.begin_stop(steering, helm.cx);
        }
        if helm.supervisor.is_ready() && !std::mem::replace(&mut self.started, true) {
            helm.cx.push(CoordinatorEffect::Started);
        }
        let next = self.stop_by.is_none().then(|| steering.drive(helm)).flatten();
        let is_ending = self.stop_by.is_some()
            || helm.supervisor.is_stopping()
            || helm.supervisor.record().stopped;
        helm.supervisor.unblock(steering.is_changing() || is_ending);
        if next.is_some() || steering.is_changing() {
            return next;
        }
        let running = &helm.running.plan;
        let Helm { supervisor, storing, cx, .. } = &mut *helm;
        // A supervisor that finds the job stopped cannot know why, so it lets it run on.
        if self.stop_by.is_some() || supervisor.is_finished() {
            supervisor.stop(last_alignment(running));
        } else if supervisor.record().stopped && supervisor.is_done() && !supervisor.is_stopping() {
            return Some(Next::Begin(helm.deploy(running)));
        }
        let overdue = self.stop_by.is_some_and(|by| cx.now >= by);
        if supervisor.is_done() && supervisor.is_stopping() && (overdue || storing.is_idle()) {
            cx.end(Ok(()));
        } else if overdue {
            cx.end(Err(self.explain_overdue_stop(supervisor, running, storing)));
        }
        None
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
