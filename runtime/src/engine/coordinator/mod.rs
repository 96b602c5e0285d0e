//! The supervisor, joined up with the store and the application. Pure, like a replica.
//!
//! The protocol's [`Supervisor`] decides. This turns its decisions into calls, replicas and
//! events, and takes a job through its life: opening the store, running, changing shape, stopping.

mod lifecycle;
mod requests;
mod startup;
mod storing;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use standfast_replication::{
    Action, Cause, Halt, HostId, JobRecord, Notice, ReplicaId, Supervisor, TaskId, Time,
};

use self::lifecycle::Change;
use self::requests::Waiting;
pub use self::requests::{Fault, Request, Responder};
pub use self::startup::Mandate;
pub use self::storing::StoreReply;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::event::{self, Checkpoint, Event};
use crate::dataflow::graph::Plan;
use crate::engine::replica::{Call, Deployment, Envelope, Notification, ReplicaInput};
use crate::engine::store::{Saved, Store, TaskPart};

/// Something that happened to the coordinator.
#[derive(Debug)]
pub enum CoordinatorInput {
    /// A replica spoke.
    Notification(Envelope<Notification>),
    /// A call returned.
    Reply(StoreReply),
    /// The application asks for something.
    Request(Request, Responder),
    /// Take a last checkpoint, and end.
    Stop,
    /// A replica is gone, or is thought to be.
    Lost(ReplicaId),
    /// A host can take replicas.
    HostUp(HostId),
    /// A host is gone, because this replica hung if one is named.
    HostDown(HostId, Option<ReplicaId>),
    /// These replicas are gone from a host that is still there, because the one named hung.
    Dead(Vec<ReplicaId>, Option<ReplicaId>),
    /// A host wants to hand over its replicas.
    Leaving(HostId),
}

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

/// What exists once the store has been read.
struct Session {
    supervisor: Supervisor,
    deployment: Arc<Deployment>,
    /// The last version of the job record that was written, or is being written.
    saved: Saved,
    /// The parts of the checkpoint under way, and their sizes.
    parts: BTreeMap<TaskId, TaskPart>,
    sizes: Checkpoint,
}

/// Runs one job.
pub struct Coordinator {
    /// The plan that the application asked for. Another may have to run first.
    wanted: Arc<Plan>,
    store: Arc<dyn Store>,
    writer: u64,
    /// Present if another coordinator could take over.
    mandate: Option<Mandate>,
    now: Time,
    hosts: BTreeSet<HostId>,
    session: Option<Box<Session>>,
    /// What came before the store was read.
    early: Vec<CoordinatorInput>,
    released: BTreeSet<HostId>,
    waiting: Waiting,
    storing: storing::Storing,
    change: Option<Change>,
    stop_by: Option<Time>,
    /// The last error of each task's connector, to explain a stop that runs out of time.
    retries: BTreeMap<TaskId, String>,
    excused: Vec<ReplicaId>,
    started: bool,
    over: bool,
    effects: Vec<CoordinatorEffect>,
}

impl std::fmt::Debug for Coordinator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Coordinator").field("plan", &self.wanted).finish_non_exhaustive()
    }
}

impl Coordinator {
    /// A coordinator that will start `plan` from what `store` holds. `writer` must be random.
    pub fn new(plan: Arc<Plan>, store: Arc<dyn Store>, writer: u64) -> Self {
        plan.graph.ports.iter().for_each(|port| port.configure(&plan.config));
        Self {
            effects: vec![CoordinatorEffect::NeedHosts(plan.hosts_needed())],
            wanted: plan,
            store,
            writer,
            mandate: None,
            now: Time(0),
            hosts: BTreeSet::new(),
            session: None,
            early: Vec::new(),
            released: BTreeSet::new(),
            waiting: Waiting::default(),
            storing: storing::Storing::default(),
            change: None,
            stop_by: None,
            retries: BTreeMap::new(),
            excused: Vec::new(),
            started: false,
            over: false,
        }
    }

    /// Makes every decision durable before it acts, so that another coordinator can take over.
    #[must_use]
    pub fn shared(self, mandate: Mandate) -> Self {
        Self { mandate: Some(mandate), ..self }
    }

    /// Whether every decision so far is in force.
    pub fn is_published(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.supervisor.is_published())
    }

    /// Takes an input. Call [`Self::poll`] afterwards.
    pub fn handle(&mut self, input: CoordinatorInput, now: Time) {
        self.now = now;
        match (input, self.session.take()) {
            (_, _) if self.over => {}
            // A host that is there already has been lost since, and that has to come first.
            (CoordinatorInput::HostUp(host), None) if self.hosts.insert(host) => {}
            (CoordinatorInput::Reply(stored), None) => self.take_opening(stored),
            (input, None) => self.early.push(input),
            (input, Some(mut session)) => {
                self.take(input, &mut session);
                self.session = Some(session);
            }
        }
    }

    /// Makes the decisions that are due, and returns what to do.
    pub fn poll(&mut self, now: Time) -> Vec<CoordinatorEffect> {
        self.now = now;
        match self.session.take() {
            _ if self.over => {}
            None => self.open_store(),
            Some(mut session) => {
                self.drive_lifecycle(&mut session);
                for action in session.supervisor.poll(now) {
                    self.perform(action, &mut session);
                }
                self.drive_store(&session);
                self.serve(&session);
                let released = session.supervisor.released().filter(|it| self.released.insert(*it));
                self.effects.extend(released.map(CoordinatorEffect::Released));
                self.session = Some(session);
            }
        }
        std::mem::take(&mut self.effects)
    }

    /// When to poll again if nothing happens.
    pub fn deadline(&self) -> Option<Time> {
        let supervisor = self.session.as_ref().and_then(|it| it.supervisor.deadline(self.now));
        let change = self.change.as_ref().and_then(|change| change.flush_by);
        let all = [supervisor, self.storing.retry.deadline(self.now), self.stop_by, change];
        all.into_iter().flatten().filter(|&at| at > self.now && !self.over).min()
    }

    fn take(&mut self, input: CoordinatorInput, session: &mut Session) {
        let supervisor = &mut session.supervisor;
        match input {
            CoordinatorInput::Notification(envelope) => self.hear(envelope, session),
            CoordinatorInput::Reply(stored) => self.take_stored(stored, session),
            CoordinatorInput::Request(request, responder) => {
                self.take_request(request, responder, session)
            }
            CoordinatorInput::Stop => self.begin_stop(session),
            CoordinatorInput::Lost(replica) => supervisor.lose(replica, Cause::Killed, self.now),
            CoordinatorInput::HostUp(host) => supervisor.add_host(host),
            CoordinatorInput::HostDown(host, culprit) => {
                self.released.remove(&host);
                supervisor.lose_host(host, culprit, self.now);
            }
            CoordinatorInput::Dead(replicas, culprit) => {
                supervisor.lose_all(|seat| replicas.contains(&seat.replica), culprit, self.now);
            }
            CoordinatorInput::Leaving(host) => supervisor.drain(host),
        }
    }

    fn hear(&mut self, envelope: Envelope<Notification>, session: &mut Session) {
        let Envelope { from, task, fence, body } = envelope;
        let supervisor = &mut session.supervisor;
        if !supervisor.record().tasks.get(task.0).is_some_and(|task| task.names(from)) {
            return;
        }
        let name = || session.deployment.plan.name(task);
        match body {
            Notification::Status(status) => supervisor.report(task, fence, status, self.now),
            Notification::Snapshot(snapshot, part) => {
                let in_flight_bytes = part.in_flight_bytes;
                if supervisor.snapshot(task, fence, snapshot)
                    && session.parts.insert(task, *part).is_none()
                {
                    session.sizes.state_bytes += snapshot.row_bytes;
                    session.sizes.in_flight_bytes += in_flight_bytes;
                }
            }
            Notification::Declined(id, reason) => supervisor.decline(id, &reason, self.now),
            Notification::Crashed(cause) => {
                tracing::warn!(task = %name(), replica = from.0, ?cause, "a replica crashed");
                if matches!(cause, Cause::Diverged(_)) {
                    self.emit(Event::Diverged { task: name() });
                }
                if self.excused.extract_if(.., |excused| *excused == from).count() > 0 {
                    supervisor.lose_excused(from, cause, self.now);
                } else {
                    supervisor.lose(from, cause, self.now);
                }
            }
            Notification::Failed(error) => {
                let error = error.in_operator(name().operator());
                self.take_failure(error, session);
            }
            Notification::Retrying(error) => {
                self.retries.insert(task, error.clone());
                self.emit(Event::Retrying { task: Some(name()), error });
            }
            Notification::SetAside(letter) => {
                if supervisor.record().tasks[task.0].guarded {
                    supervisor.forgive_restart();
                }
                self.emit(Event::DeadLetter(letter));
            }
            Notification::Answer(number, answer) => self.take_answer(number, answer),
        }
    }

    fn perform(&mut self, action: Action, session: &mut Session) {
        match action {
            _ if self.over => {}
            Action::Save(record) => self.save(record, session),
            Action::Publish(record) => self.publish(record, session),
            Action::WriteManifest(id) => self.write_manifest(id, session),
            Action::CleanUp { retained, ended } => {
                self.storing.cleanup = Some((retained, ended, session.supervisor.generation()));
            }
            Action::Notify(notice) => self.announce(notice, session),
            Action::Halt(halt) => self.end(Err(explain(halt, &session.deployment.plan))),
        }
    }

    fn publish(&mut self, record: Arc<JobRecord>, session: &Session) {
        // A record that was being saved when the job changed shape describes other tasks.
        if record.generation != session.supervisor.generation() {
            return;
        }
        self.excused.retain(|&excused| record.seats().any(|(_, seat)| seat.replica == excused));
        self.effects.push(CoordinatorEffect::Publish(record, session.deployment.clone()));
    }

    fn announce(&mut self, notice: Notice, session: &mut Session) {
        let name = |task| session.deployment.plan.name(task);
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
            Notice::CheckpointStarted(id) => {
                session.parts.clear();
                session.sizes = Checkpoint { id: id.0, ..Checkpoint::default() };
                Event::CheckpointStarted { id: id.0 }
            }
            Notice::CheckpointCompleted { checkpoint, took } => {
                let sizes = Checkpoint { took, ..session.sizes };
                self.answer_checkpoints(checkpoint, sizes.clone());
                Event::CheckpointCompleted(sizes)
            }
            Notice::CheckpointAborted { id, reason } => {
                Event::CheckpointAborted { id: id.0, reason }
            }
        };
        self.emit(event);
    }

    fn emit(&mut self, event: Event) {
        self.effects.push(CoordinatorEffect::Event(event));
    }

    fn end(&mut self, outcome: Result<()>) {
        if !std::mem::replace(&mut self.over, true) {
            self.effects.push(CoordinatorEffect::Done(outcome));
        }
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
            let message = format!(
                "its primary {} while no standby was in sync; going back to a checkpoint could \
                 repeat or contradict published output, so the job stopped (use `commit = \
                 \"checkpoint\"`, more standbys, or `output.accept_rollback`)",
                event::Cause::of(cause)
            );
            (task, message)
        }
    };
    Error::new(ErrorKind::Operator, message).in_operator(&plan.operator(task).name)
}
