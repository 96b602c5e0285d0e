//! What the application asks of a running job, and the requests that are waiting for an answer.

use futures::channel::oneshot;
use serde::{Deserialize, Serialize};
use standfast_replication::{Cause, CheckpointId, JobRecord, ReplicaId, Supervisor, TaskRecord};

use super::context::{CoordinatorContext, CoordinatorEffect};
use crate::base::codec::Packet;
use crate::base::config::{Config, Tuning};
use crate::base::error::{Result, fail};
use crate::base::event::TaskName;
use crate::dataflow::graph::Plan;
use crate::engine::replica::ReplicaInput;
use crate::engine::store::Savepoint;

/// Where the outcome of a request goes. It is a packet, as it may have to travel to another node.
pub type Responder = oneshot::Sender<Result<Packet>>;

/// A fault to inject.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    /// The primary vanishes.
    KillPrimary,
    /// The primary panics.
    PanicPrimary,
    /// A standby vanishes.
    KillStandby,
    /// The primary hands over. Not a fault, but it takes the same path.
    Switchover,
}

/// A request from the application.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum JobRequest {
    /// Take a checkpoint, and perhaps name it.
    Checkpoint(Option<String>),
    /// Inject a fault.
    Inject(Fault, TaskName),
    /// Answer when every task has all its followers.
    Protected,
    /// List the tasks.
    Tasks,
    /// Give the weakest guarantee of any part of the job, and what that part is.
    Guarantee,

    /// Go on under these settings, and otherwise those of the supervisor's node.
    Retune(Box<Tuning>),
    /// Go on with these keys of the settings changed, and the others as they were last wanted.
    Amend(Vec<(String, String)>),
    /// Go on under these settings.
    #[serde(skip)]
    Reconfigure(Box<Config>),
}

/// The requests that wait for their answer.
#[derive(Default)]
pub(super) struct Requests {
    /// Each wants a checkpoint later than this one.
    checkpoints: Vec<(CheckpointId, Option<String>, Responder)>,
    /// Each waits for a replica to be out of the published record.
    replaced: Vec<(ReplicaId, Responder)>,
    /// Replicas that were made to panic, which must not count against the job.
    excused: Vec<ReplicaId>,
    protected: Vec<Responder>,
}

pub(super) fn respond<T>(responder: Responder, outcome: Result<T>)
where
    T: Serialize + serde::de::DeserializeOwned + Send + Sync + 'static,
{
    // The application may have stopped waiting.
    let _ = responder.send(outcome.map(Packet::new));
}

impl Requests {
    pub(super) fn checkpoint(
        &mut self,
        name: Option<String>,
        responder: Responder,
        supervisor: &mut Supervisor,
    ) {
        if let Some(Err(error)) = name.as_deref().map(Savepoint::check_name) {
            return respond::<()>(responder, Err(error));
        }
        self.checkpoints.retain(|(.., responder)| !responder.is_canceled());
        self.checkpoints.push((supervisor.record().issued, name, responder));
        supervisor.request_checkpoint();
    }

    /// Those who asked for a checkpoint before this one began, each with a name for it, if any.
    pub(super) fn served_by(&mut self, id: CheckpointId) -> Vec<(Option<String>, Responder)> {
        let served = self.checkpoints.extract_if(.., |(after, ..)| *after < id);
        served.map(|(_, name, responder)| (name, responder)).collect()
    }

    pub(super) fn await_protection(&mut self, responder: Responder) {
        self.protected.push(responder);
    }

    pub(super) fn inject(
        &mut self,
        (fault, name): (Fault, TaskName),
        responder: Responder,
        supervisor: &mut Supervisor,
        plan: &Plan,
        cx: &mut CoordinatorContext,
    ) {
        let aimed =
            plan.find(&name).and_then(|task| aim(fault, &name, &supervisor.record().tasks[task.0]));
        let (victim, cause) = match aimed {
            Ok(aimed) => aimed,
            Err(error) => return respond::<()>(responder, Err(error)),
        };
        if fault == Fault::PanicPrimary && supervisor.is_published() {
            self.excused.push(victim);
            cx.push(CoordinatorEffect::Deliver(victim, ReplicaInput::Panic));
        } else {
            cx.push(CoordinatorEffect::Kill(victim));
            supervisor.lose(victim, cause, cx.now);
        }
        self.replaced.push((victim, responder));
    }

    /// Whether the crash of `replica` was asked for.
    pub(super) fn take_excuse(&mut self, replica: ReplicaId) -> bool {
        self.excused.extract_if(.., |excused| *excused == replica).count() > 0
    }

    pub(super) fn take_record(&mut self, record: &JobRecord) {
        self.excused.retain(|&excused| record.seats().any(|(_, seat)| seat.replica == excused));
    }

    /// Answers the requests whose time has come.
    pub(super) fn serve(&mut self, supervisor: &Supervisor, is_changing: bool) {
        if !supervisor.is_published() {
            return;
        }
        let record = supervisor.record();
        let is_gone = |replica| record.seats().all(|(_, seat)| seat.replica != replica);
        let replaced = self.replaced.extract_if(.., |(replica, _)| is_gone(*replica));
        for (_, responder) in replaced {
            respond(responder, Ok(()));
        }
        self.protected.retain(|responder| !responder.is_canceled());
        if supervisor.is_protected() && self.replaced.is_empty() && !is_changing {
            for responder in self.protected.drain(..) {
                respond(responder, Ok(()));
            }
        }
    }
}

/// The replica that `fault` strikes.
fn aim(fault: Fault, name: &TaskName, task: &TaskRecord) -> Result<(ReplicaId, Cause)> {
    let has_successor = !task.in_sync.is_empty() || task.protection().journal;
    Ok(match (fault, task.in_sync.first()) {
        (Fault::KillPrimary | Fault::PanicPrimary, _) => (task.primary.replica, Cause::Killed),
        (Fault::KillStandby, Some(standby)) => (standby.replica, Cause::Killed),
        (Fault::Switchover, _) if has_successor => (task.primary.replica, Cause::Planned),
        _ => fail!(Request, "{name} has no standby in sync"),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_names_in_answers_are_pinned() {
        crate::base::codec::assert_pinned::<crate::dataflow::endpoint::JobGuarantee>("guarantee-1");
    }
}
