//! What the application asks of a running job, and the requests that are waiting for an answer.

use std::collections::BTreeMap;

use futures::channel::oneshot;
use serde::{Deserialize, Serialize};
use standfast_replication::{Cause, CheckpointId, ReplicaId, TaskId};

use super::{Coordinator, CoordinatorEffect, Session};
use crate::base::codec::Packet;
use crate::base::config::Config;
use crate::base::data::Part;
use crate::base::error::{Error, Result, fail};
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
pub enum Request {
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
    /// Read the state of the key in this group.
    Query(String, usize, Packet),
    /// Go on under these settings.
    #[serde(skip)]
    Reconfigure(Box<Config>),
}

struct Query {
    operator: String,
    group: usize,
    key: Packet,
    asked: Option<ReplicaId>,
    responder: Responder,
}

#[derive(Default)]
pub(super) struct Waiting {
    /// Each wants a checkpoint later than this one.
    pub(super) checkpoints: Vec<(CheckpointId, Option<String>, Responder)>,
    /// Each waits for a replica to be out of the published record.
    replaced: Vec<(ReplicaId, Responder)>,
    protected: Vec<Responder>,
    queries: BTreeMap<u64, Query>,
    last_query: u64,
}

pub(super) fn respond<T>(responder: Responder, outcome: Result<T>)
where
    T: Serialize + Send + Sync + 'static,
{
    // The application may have stopped waiting.
    let _ = responder.send(outcome.map(Packet::new));
}

impl Coordinator {
    pub(super) fn take_request(
        &mut self,
        request: Request,
        responder: Responder,
        session: &mut Session,
    ) {
        match request {
            Request::Checkpoint(name) => {
                if let Some(Err(error)) = name.as_deref().map(Savepoint::check_name) {
                    return respond::<()>(responder, Err(error));
                }
                self.waiting.checkpoints.retain(|(.., responder)| !responder.is_canceled());
                self.waiting.checkpoints.push((
                    session.supervisor.record().issued,
                    name,
                    responder,
                ));
                session.supervisor.request_checkpoint();
            }
            Request::Reconfigure(config) => match self.replan(*config) {
                Ok(plan) => self.begin_change(plan, responder),
                Err(error) => respond::<()>(responder, Err(error)),
            },
            Request::Inject(fault, task) => match self.inject(fault, &task, session) {
                Ok(victim) => self.waiting.replaced.push((victim, responder)),
                Err(error) => respond::<()>(responder, Err(error)),
            },
            Request::Protected => self.waiting.protected.push(responder),
            Request::Tasks => respond(responder, Ok(session.deployment.plan.names())),
            Request::Guarantee => respond(responder, Ok(self.wanted.guarantee())),
            Request::Query(operator, group, key) => {
                self.waiting.last_query += 1;
                let query = Query { operator, group, key, asked: None, responder };
                self.waiting.queries.insert(self.waiting.last_query, query);
            }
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
        if (&config.store, config.fuse) != (&old.store, old.fuse) {
            fail!(Config, "`checkpoint.store` and `fuse` cannot change while the job runs");
        }
        Plan::new(self.wanted.graph.clone(), config)
    }

    fn inject(
        &mut self,
        fault: Fault,
        name: &TaskName,
        session: &mut Session,
    ) -> Result<ReplicaId> {
        let task = &session.supervisor.record().tasks[session.deployment.plan.find(name)?.0];
        let has_successor = !task.in_sync.is_empty() || task.spec.mode.has_journal();
        let (victim, cause) = match (fault, task.in_sync.first()) {
            (Fault::KillPrimary | Fault::PanicPrimary, _) => (task.primary, Cause::Killed),
            (Fault::KillStandby, Some(&standby)) => (standby, Cause::Killed),
            (Fault::Switchover, _) if has_successor => (task.primary, Cause::Planned),
            _ => fail!(Request, "{name} has no standby in sync"),
        };
        if fault == Fault::PanicPrimary && session.supervisor.is_published() {
            // The panic is ours, so it must not count against the job.
            self.excused.push(victim.replica);
            self.effects.push(CoordinatorEffect::Deliver(victim.replica, ReplicaInput::Panic));
        } else {
            self.effects.push(CoordinatorEffect::Kill(victim.replica));
            session.supervisor.lose(victim.replica, cause, self.now);
        }
        Ok(victim.replica)
    }

    pub(super) fn take_answer(&mut self, number: u64, answer: Result<Packet>) {
        if let Some(query) = self.waiting.queries.remove(&number) {
            let _ =
                query.responder.send(answer.map_err(|error| error.in_operator(&query.operator)));
        }
    }

    /// Answers the requests whose time has come, and sends queries to whoever is primary now.
    pub(super) fn serve(&mut self, session: &Session) {
        let (supervisor, waiting) = (&session.supervisor, &mut self.waiting);
        if !supervisor.is_published() {
            return;
        }
        let record = supervisor.record();
        let is_gone = |replica| record.seats().all(|(_, seat)| seat.replica != replica);
        let replaced = waiting.replaced.extract_if(.., |(replica, _)| is_gone(*replica));
        replaced.for_each(|(_, responder)| respond(responder, Ok(())));
        waiting.protected.retain(|responder| !responder.is_canceled());
        if supervisor.is_protected() && waiting.replaced.is_empty() && self.change.is_none() {
            waiting.protected.drain(..).for_each(|responder| respond(responder, Ok(())));
        }

        let mut refused = Vec::new();
        waiting.queries.retain(|_, query| !query.responder.is_canceled());
        for (&number, query) in &mut waiting.queries {
            let task = match session.deployment.plan.tasks_of(&query.operator) {
                Ok(tasks) => TaskId(tasks.start + Part::owner_of(query.group, tasks.len())),
                Err(error) => {
                    refused.push((number, error));
                    continue;
                }
            };
            let primary = record.tasks[task.0].primary.replica;
            if supervisor.status(task).ready && query.asked.replace(primary) != Some(primary) {
                self.effects.push(CoordinatorEffect::Deliver(
                    primary,
                    ReplicaInput::Query(number, query.key.clone()),
                ));
            }
        }
        for (number, error) in refused {
            waiting
                .queries
                .remove(&number)
                .into_iter()
                .for_each(|query| respond::<()>(query.responder, Err(error.clone())));
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_names_in_answers_are_pinned() {
        crate::base::codec::assert_pinned::<crate::dataflow::endpoint::JobGuarantee>("guarantee-1");
    }
}
