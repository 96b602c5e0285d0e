//! One move from the plan that runs to another.
//!
//! If the tasks stay the same, each shifts to its new protection. Otherwise a new generation takes
//! over: it loads its rows, the old one takes a last checkpoint, and the new one starts from that.

use std::sync::Arc;
use std::time::Duration;

use standfast_replication::{Alignment, Supervisor, Time};

use super::context::CoordinatorContext;
use super::startup::fit;
use super::storing::Storing;
use super::warming::Warming;
use crate::base::config;
use crate::base::error::Error;
use crate::base::event::Event;
use crate::dataflow::graph::Plan;
use crate::engine::replica::Deployment;

pub(super) enum Stage {
    /// The supervisor has yet to be told of the shift.
    Decided,
    Shifting,
    Warming(Warming),
    /// After this time, sinks that are still committing leave that to their successors.
    Stopping(Option<Time>),
    Starting,
}

/// What the session is to do.
pub(super) enum Next {
    /// Go on in this generation, under these settings.
    Shift(Arc<Deployment>),
    /// Begin a generation.
    Begin(Arc<Deployment>),
}

pub(super) enum Progress {
    Waiting,
    Next(Next),
    /// It is in force, after such a pause.
    Done(Duration),
    Refused(Error),
}

pub(super) struct Change {
    pub(super) to: Arc<Deployment>,
    /// The plan to return to if the state does not fit.
    pub(super) before: Arc<Plan>,
    pub(super) stage: Stage,
    /// Whether the last checkpoint has to wait for records that are queued or half done.
    drain: bool,
    paused_at: Option<Time>,
}

impl Change {
    pub(super) fn new(to: Arc<Deployment>, before: Arc<Plan>, stage: Stage) -> Self {
        Self { to, before, stage, drain: false, paused_at: None }
    }

    /// A change with no pause if that is possible, unless `is_fresh` asks for a new generation.
    pub(super) fn begin(
        to: Arc<Deployment>,
        before: Arc<Plan>,
        is_fresh: bool,
        cx: &mut CoordinatorContext,
    ) -> Self {
        let (new, old) = (&to.plan, &before);
        if !is_fresh
            && new.shape.has_tasks_of(&old.shape)
            && new.config.makes_tasks_like(&old.config)
        {
            cx.emit(Event::Reconfiguring {
                step: "each task moves to its new settings, with no pause".to_owned(),
                pauses: false,
            });
            return Self::new(to, before, Stage::Decided);
        }
        let step = "new tasks load the state while the old ones work; then all pause for a last checkpoint";
        cx.emit(Event::Reconfiguring { step: step.to_owned(), pauses: true });
        Self::new(to, before, Stage::Warming(Warming::default()))
    }

    pub(super) fn is_upgrade(&self) -> bool {
        self.to.plan.shape.program != self.before.shape.program
    }

    pub(super) fn deadline(&self, now: Time) -> Option<Time> {
        match &self.stage {
            Stage::Warming(warming) => warming.deadline(now),
            Stage::Stopping(flush_by) => *flush_by,
            _ => None,
        }
    }

    pub(super) fn drive(
        &mut self,
        supervisor: &mut Supervisor,
        storing: &mut Storing,
        cx: &mut CoordinatorContext,
    ) -> Progress {
        let has_stopped = supervisor.record().stopped || supervisor.is_stopping();
        match &mut self.stage {
            Stage::Decided | Stage::Shifting if has_stopped => self.stop(supervisor, storing, cx),
            Stage::Decided => {
                self.stage = Stage::Shifting;
                Progress::Next(Next::Shift(self.to.clone()))
            }
            Stage::Shifting if supervisor.has_shifted() && supervisor.is_published() => {
                Progress::Done(Duration::ZERO)
            }
            Stage::Warming(warming) => match has_stopped || warming.drive(&self.to, supervisor, cx)
            {
                true => self.stop(supervisor, storing, cx),
                false => Progress::Waiting,
            },
            Stage::Stopping(_) => self.stop(supervisor, storing, cx),
            Stage::Starting if supervisor.is_ready() => {
                storing.set_fallback(None);
                Progress::Done(cx.now - self.paused_at.unwrap_or(cx.now))
            }
            Stage::Shifting | Stage::Starting => Progress::Waiting,
        }
    }

    fn stop(
        &mut self,
        supervisor: &mut Supervisor,
        storing: &mut Storing,
        cx: &mut CoordinatorContext,
    ) -> Progress {
        let Stage::Stopping(flush_by) = &mut self.stage else {
            cx.emit(Event::Reconfiguring {
                step: "all tasks pause for a last checkpoint".to_owned(),
                pauses: true,
            });
            (self.stage, self.paused_at) = (Stage::Stopping(None), Some(cx.now));
            return self.stop(supervisor, storing, cx);
        };
        supervisor.stop(if self.drain { Alignment::Drained } else { last_alignment(&self.before) });
        if !supervisor.record().stopped {
            return Progress::Waiting;
        }
        let flush_by = *flush_by.get_or_insert(cx.now + self.before.config.stop_timeout);
        if !supervisor.is_done() && !supervisor.is_refused() && cx.now < flush_by {
            return Progress::Waiting;
        }
        // A supervisor that has just taken over knows nothing of that checkpoint.
        let last = storing
            .manifest(supervisor.record())
            .filter(|it| it.tasks.iter().all(|part| !part.suspended));
        match last.map(|last| {
            if self.is_upgrade() { fit(&last, self.to.plan.clone()).map(drop) } else { Ok(()) }
        }) {
            Some(Ok(())) => {
                storing.set_fallback(Some(self.before.shape.clone()));
                self.stage = Stage::Starting;
                Progress::Next(Next::Begin(self.to.clone()))
            }
            Some(Err(error)) if self.drain => Progress::Refused(error),
            // Half a record cannot be handed to other tasks, nor any to another graph. So run on, and
            // stop between records.
            _ => {
                (self.drain, self.stage) = (true, Stage::Warming(Warming::default()));
                Progress::Next(Next::Begin(cx.deploy(self.before.clone(), self.to.job)))
            }
        }
    }
}

/// Even an aligned job overtakes in the end, so that a stop does not depend on the backlog.
pub(super) fn last_alignment(plan: &Plan) -> Alignment {
    match plan.config.alignment {
        config::Alignment::Unaligned => Alignment::Unaligned,
        _ => Alignment::Auto,
    }
}
