//! A coordinator once it has read the store. It hands each input and decision to its parts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use standfast_replication::{
    Action, Cause, CheckpointId, Halt, HostDisk, HostId, JobRecord, Notice, Policy, ReplicaId,
    Supervisor, Time,
};

use super::change::{Change, Next, Stage};
use super::context::{CoordinatorContext, CoordinatorEffect, Outcome, StoreReply};
use super::lifecycle::Lifecycle;
use super::requests::{JobRequest, Requests, Responder, respond};
use super::startup::{Opened, Start};
use super::steering::{Due, Helm, Steering};
use super::storing::Storing;
use crate::base::config::{CatchUp, Config};
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::event::{self, Event};
use crate::dataflow::graph::Plan;
use crate::engine::replica::{Deployment, Envelope, Notification};

/// Something that happened to the coordinator.
#[derive(Debug)]
pub enum CoordinatorInput {
    /// A replica spoke.
    Notification(Envelope<Notification>),
    /// A call returned.
    Reply(StoreReply),
    /// The application asks for something.
    Request(JobRequest, Responder),
    /// Take a last checkpoint, and end.
    Stop,
    /// A replica is gone, or is thought to be.
    Lost(ReplicaId),
    /// A host can take replicas of this version of the program.
    HostUp(HostId, u32),
    /// A host that is about to be up has a disk for journals.
    Disk(HostId, HostDisk),
    /// A node has loaded a checkpoint for the next generation, or cannot.
    Warmed(HostId, CheckpointId, Result<bool>),
    /// A host is gone, because this replica hung if one is named.
    HostDown(HostId, Option<ReplicaId>),
    /// These replicas are gone from a host that is still there, because the one named hung.
    Dead(Vec<ReplicaId>, Option<ReplicaId>),
    /// A host wants to hand over its replicas.
    Leaving(HostId),
    /// These are the hosts whose disks are failing.
    Ailing(BTreeSet<HostId>),
}

pub(super) struct Session {
    supervisor: Supervisor,
    deployment: Arc<Deployment>,
    lifecycle: Lifecycle,
    steering: Steering,
    storing: Storing,
    requests: Requests,
    /// The leaving hosts that have been told that they may go.
    released: BTreeSet<HostId>,
}

impl Session {
    pub(super) fn new(
        opened: Opened,
        (hosts, disks): (BTreeMap<HostId, u32>, BTreeMap<HostId, HostDisk>),
        cx: &mut CoordinatorContext,
    ) -> Self {
        let Opened { saved, start, plan, wanted, before, warning } = opened;
        if let Some(reason) = warning {
            cx.emit(Event::NotReconfigured { reason });
        }
        // A journal may hold the end of a pushed input, which only a new generation opens again.
        let reopens = start == Start::Resume && plan.graph.is_pushed();
        // An older program has no say in what a newer one does.
        let wanted = if wanted.shape.program < plan.shape.program { plan.clone() } else { wanted };
        let plan = if plan.shape == wanted.shape { wanted.clone() } else { plan };
        tracing::info!(?start, checkpoint = ?saved.record.latest(), "starting");
        let (policy, specs) = (policy(&plan, cx), plan.layout.specs(&plan.shape));
        let mut supervisor =
            Supervisor::new(policy.clone(), (*saved.record).clone(), hosts, cx.now);
        for (host, disk) in disks {
            supervisor.add_disk(host, of_job(disk, saved.job));
        }
        supervisor.want(policy.clone(), &specs);
        match start {
            Start::Begin => supervisor.begin(policy, &specs),
            Start::Resume => supervisor.resume(cx.now),
            Start::TakeOver => {
                let is_alive = |seat| cx.authority.as_ref().is_some_and(|it| (it.is_alive)(seat));
                supervisor.take_over(is_alive, cx.now);
            }
        }
        let due = match plan.shape == wanted.shape && supervisor.has_shifted() {
            _ if reopens => Due::Generation,
            true => Due::Nothing,
            false => Due::Change,
        };
        let deployment = cx.deploy(plan, saved.job);
        provide_for(&deployment.plan, cx);
        let change = before.map(|before| Change::new(deployment.clone(), before, Stage::Starting));
        Self {
            supervisor,
            deployment,
            lifecycle: Lifecycle::default(),
            steering: Steering::new(wanted, due, change),
            storing: Storing::new(saved, start == Start::TakeOver),
            requests: Requests::default(),
            released: BTreeSet::new(),
        }
    }

    /// Lets the steering decide, and does what that comes to.
    fn steer(
        &mut self,
        cx: &mut CoordinatorContext,
        decide: impl FnOnce(&mut Steering, &mut Lifecycle, &mut Helm<'_>) -> Option<Next>,
    ) {
        let Self { supervisor, storing, deployment: running, steering, lifecycle, .. } = self;
        let Some(next) =
            decide(steering, lifecycle, &mut Helm { supervisor, storing, running, cx })
        else {
            return;
        };
        // These are about the tasks of the old plan.
        for action in self.supervisor.take_actions() {
            self.perform(action, cx);
        }
        let (Next::Shift(deployment) | Next::Begin(deployment)) = &next;
        let (plan, specs) =
            (&deployment.plan, deployment.plan.layout.specs(&deployment.plan.shape));
        provide_for(plan, cx);
        if let Next::Begin(_) = next {
            self.supervisor.begin(policy(plan, cx), &specs);
            self.lifecycle.forget_retries();
        } else {
            self.supervisor.want(policy(plan, cx), &specs);
        }
        self.deployment = deployment.clone();
    }

    pub(super) fn is_published(&self) -> bool {
        self.supervisor.is_published()
    }

    pub(super) fn deadline(&self, now: Time) -> Option<Time> {
        let all = [
            self.supervisor.deadline(now),
            self.storing.deadline(now),
            self.lifecycle.stop_by(),
            self.steering.deadline(now),
        ];
        all.into_iter().flatten().filter(|&at| at > now).min()
    }

    pub(super) fn poll(&mut self, cx: &mut CoordinatorContext) {
        self.steer(cx, |steering, lifecycle, helm| lifecycle.drive(steering, helm));
        for action in self.supervisor.poll(cx.now) {
            self.perform(action, cx);
        }
        self.storing.drive(self.steering.is_reading(), cx);
        self.requests.serve(&self.supervisor, self.steering.is_changing());
        let released = self.supervisor.released().filter(|host| self.released.insert(*host));
        for host in released {
            cx.push(CoordinatorEffect::Released(host));
        }
    }

    pub(super) fn take(&mut self, input: CoordinatorInput, cx: &mut CoordinatorContext) {
        let supervisor = &mut self.supervisor;
        match input {
            CoordinatorInput::Notification(envelope) => self.hear(envelope, cx),
            CoordinatorInput::Reply(StoreReply(Outcome::Warmed(id, outcome))) => {
                self.take(CoordinatorInput::Warmed(HostId::default(), id, outcome), cx);
            }
            CoordinatorInput::Warmed(host, id, outcome) => self.steer(cx, |steering, _, helm| {
                steering.take_warmed((host, id), outcome, helm);
                None
            }),
            CoordinatorInput::Reply(StoreReply(Outcome::Tried(outcome))) => {
                self.steer(cx, |steering, _, helm| {
                    steering.take_tried(outcome, helm);
                    None
                })
            }
            CoordinatorInput::Reply(StoreReply(outcome)) => {
                self.storing.take(outcome, supervisor, self.lifecycle.has_started(), cx);
            }
            CoordinatorInput::Request(request, responder) => {
                self.take_request(request, responder, cx)
            }
            CoordinatorInput::Stop => self.lifecycle.begin_stop(&mut self.steering, cx),
            CoordinatorInput::Lost(replica) => supervisor.lose(replica, Cause::Killed, cx.now),
            CoordinatorInput::HostUp(host, version) => supervisor.add_host(host, version),
            CoordinatorInput::Disk(host, disk) => {
                supervisor.add_disk(host, of_job(disk, self.deployment.job))
            }
            CoordinatorInput::HostDown(host, culprit) => {
                let program = self.deployment.plan.shape.program;
                // Then a newer program starts the job from the store, as after a stop of all nodes.
                if cx.is_clustered()
                    && supervisor.hosts().iter().all(|(&it, &its)| it == host || its != program)
                {
                    return cx.step_down();
                }
                self.released.remove(&host);
                self.steering.lose_host(host);
                supervisor.lose_host(host, culprit, cx.now);
            }
            CoordinatorInput::Dead(replicas, culprit) => {
                supervisor.lose_all(|seat| replicas.contains(&seat.replica), culprit, cx.now);
            }
            CoordinatorInput::Leaving(host) => supervisor.drain(host),
            CoordinatorInput::Ailing(hosts) => supervisor.set_ailing(hosts),
        }
    }

    fn take_request(
        &mut self,
        request: JobRequest,
        responder: Responder,
        cx: &mut CoordinatorContext,
    ) {
        let (requests, supervisor, plan) =
            (&mut self.requests, &mut self.supervisor, &self.deployment.plan);
        match request {
            JobRequest::Checkpoint(name) => requests.checkpoint(name, responder, supervisor),
            JobRequest::Reconfigure(config) => self.reconfigure(*config, responder, cx),
            JobRequest::Amend(changes) => {
                let wanted = self.steering.wanted().config.clone();
                match changes
                    .iter()
                    .try_fold(wanted, |all, (key, value)| all.with_change(key, value))
                {
                    Ok(config) => self.reconfigure(config, responder, cx),
                    Err(error) => respond::<()>(responder, Err(error)),
                }
            }
            JobRequest::Retune(tuning) => self.reconfigure(
                self.steering.wanted().config.clone().tuned(&tuning),
                responder,
                cx,
            ),
            JobRequest::Inject(fault, task) => {
                requests.inject((fault, task), responder, supervisor, plan, cx)
            }
            JobRequest::Protected => requests.await_protection(responder),
            JobRequest::Tasks => respond(responder, Ok(plan.names())),
            JobRequest::Guarantee => respond(responder, Ok(self.steering.guarantee())),
        }
    }

    fn reconfigure(&mut self, config: Config, responder: Responder, cx: &mut CoordinatorContext) {
        self.steer(cx, |steering, lifecycle, helm| {
            match lifecycle.stop_by() {
                Some(_) => respond::<()>(responder, Err(Error::stopped())),
                None => steering.reconfigure(config, responder, helm),
            }
            None
        });
    }

    fn hear(&mut self, envelope: Envelope<Notification>, cx: &mut CoordinatorContext) {
        let Envelope { from, task, fence, body } = envelope;
        let (supervisor, plan) = (&mut self.supervisor, &self.deployment.plan);
        if !supervisor.record().tasks.get(task.0).is_some_and(|task| task.names(from)) {
            return;
        }
        let name = || plan.name(task);
        match body {
            Notification::Status(status) => supervisor.report(task, fence, status, cx.now),
            Notification::Snapshot(captured, part) => {
                if supervisor.snapshot(task, fence, captured) {
                    self.storing.add_part(task, *part, captured.row_bytes);
                }
            }
            Notification::Declined(id, reason) => {
                supervisor.decline(id, &reason, cx.now);
                let error = format!("a checkpoint failed: {reason}");
                self.lifecycle.note_retry(task, error.clone());
                cx.emit(Event::Retrying { task: Some(name()), error });
            }
            Notification::Crashed(cause) => {
                tracing::warn!(task = %name(), replica = from.0, ?cause, "a replica crashed");
                match &cause {
                    Cause::Diverged(_) => cx.emit(Event::Diverged { task: name() }),
                    Cause::Broken(error) => {
                        let error = format!("a replica cannot go on: {error}");
                        cx.emit(Event::Retrying { task: Some(name()), error });
                    }
                    _ => {}
                }
                match self.requests.take_excuse(from) {
                    true => supervisor.lose_excused(from, cause, cx.now),
                    false => supervisor.lose(from, cause, cx.now),
                }
            }
            Notification::Failed(error) => {
                let error = error.in_operator(name().operator());
                self.steer(cx, |steering, _, helm| steering.take_failure(error, helm));
            }
            Notification::Retrying(error) => {
                self.lifecycle.note_retry(task, error.clone());
                cx.emit(Event::Retrying { task: Some(name()), error });
            }
            Notification::SetAside(letter) => {
                supervisor.forgive_restart(task);
                cx.emit(Event::DeadLetter(letter));
            }
        }
    }

    fn perform(&mut self, action: Action, cx: &mut CoordinatorContext) {
        let (plan, record) = (&self.deployment.plan, self.supervisor.record());
        match action {
            _ if cx.is_over() => {}
            Action::Save(record) => self.storing.save(record, &plan.shape),
            Action::Publish(record) => self.publish(record, cx),
            Action::WriteManifest(id) => self.storing.write_manifest(id, record, &plan.shape, cx),
            Action::CleanUp { retained, ended } => {
                self.storing.clean_up(retained, ended, record.generation)
            }
            Action::Notify(notice) => self.announce(notice, cx),
            Action::Halt(halt) => cx.end(Err(explain(halt, plan))),
        }
    }

    fn publish(&mut self, record: Arc<JobRecord>, cx: &mut CoordinatorContext) {
        // A record that was being saved when the job changed shape describes other tasks.
        if record.generation == self.supervisor.generation() {
            self.requests.take_record(&record);
            if record.settled {
                cx.free(&self.deployment);
            }
            cx.push(CoordinatorEffect::Publish(record, self.deployment.clone()));
        }
    }

    fn announce(&mut self, notice: Notice, cx: &mut CoordinatorContext) {
        let name = |task| self.deployment.plan.name(task);
        let event = match notice {
            Notice::Failover { task, fence, cause } => Event::Failover {
                task: name(task),
                epoch: fence.epoch.0,
                cause: event::Cause::of(cause),
            },
            Notice::Rollback { task, cause } => {
                Event::Rollback { task: name(task), cause: event::Cause::of(cause) }
            }
            Notice::Recovered(task, gap) => Event::Recovered { task: name(task), gap },
            Notice::Unprotected(task) => Event::Unprotected { task: name(task) },
            Notice::Protected(task) => Event::Protected { task: name(task) },
            Notice::AwaitsDisks { task, nodes } => {
                let error = format!(
                    "it waits for its journal, which is on the disks of the nodes {}; bring one of them back with its \
         `journal.folder` and the program of the other nodes, or set `output.accept_rollback` to go back to the last checkpoint",
                    nodes.join(", ")
                );
                self.lifecycle.note_retry(task, error.clone());
                Event::Retrying { task: Some(name(task)), error }
            }
            Notice::CheckpointStarted(id) => {
                self.storing.begin_checkpoint(id);
                Event::CheckpointStarted { id: id.0 }
            }
            Notice::CheckpointCompleted { checkpoint, took } => {
                let sizes = self.storing.sizes(took);
                for (name, responder) in self.requests.served_by(checkpoint.id) {
                    match name {
                        Some(name) => {
                            self.storing.name(checkpoint, name, sizes.clone(), responder, cx)
                        }
                        None => respond(responder, Ok(sizes.clone())),
                    }
                }
                Event::CheckpointCompleted(sizes)
            }
            Notice::CheckpointAborted { id, reason } => {
                Event::CheckpointAborted { id: id.0, reason }
            }
        };
        cx.emit(event);
    }
}

/// `disk` without its streams, unless those are of this job.
fn of_job(disk: HostDisk, job: u64) -> HostDisk {
    if disk.job == job { disk } else { HostDisk { node: disk.node, ..HostDisk::default() } }
}

fn provide_for(plan: &Plan, cx: &mut CoordinatorContext) {
    for port in &plan.graph.ports {
        port.configure(&plan.config);
    }
    cx.push(CoordinatorEffect::NeedHosts(plan.hosts_needed()));
}

fn policy(plan: &Plan, cx: &CoordinatorContext) -> Policy {
    let config = &plan.config;
    Policy {
        interval: config.checkpoint_interval,
        timeout: config.checkpoint_timeout,
        alignment: config.alignment.protocol(),
        retain: config.retain_checkpoints,
        join_from_checkpoint: config.catch_up == CatchUp::Checkpoint,
        max_restarts: config.max_restarts,
        restart_window: config.restart_window,
        may_roll_back: plan.shape.at_stake().is_none() || config.accept_rollback,
        shared: cx.authority.is_some(),
        placement: cx.authority.as_ref().and_then(|it| Some(it.cluster.as_ref()?.placement)),
        program: plan.shape.program,
        has_one_disk: !cx.is_clustered() && cx.store.log().is_some(),
    }
}

fn explain(halt: Halt, plan: &Plan) -> Error {
    let (task, message) = match halt {
        Halt::OutOfRestarts(task, cause) => {
            let (most, window) = (plan.config.max_restarts, plan.config.restart_window);
            let cause = event::Cause::of(cause);
            (
                task,
                format!("it failed more than {most} times in {window:?}; the last time it {cause}"),
            )
        }
        Halt::RollbackRefused(task, cause) => {
            let (cause, loss) =
                (event::Cause::of(cause), plan.shape.at_stake().unwrap_or_default());
            let cure = match plan.shape.answers {
                true => "`replication.journal`",
                false => "`commit = \"checkpoint\"`, `replication.journal`",
            };
            let message = format!(
                "its primary {cause} while no standby was in sync; going back to a checkpoint could \
                 {loss}, so the job stopped (use {cure}, more standbys, or `output.accept_rollback`)"
            );
            (task, message)
        }
    };
    Error::new(ErrorKind::Operator, message).in_operator(&plan.operator(task).name)
}
