//! What a node does for its own replicas and its own application, whoever supervises.

use std::sync::Arc;
use std::time::Duration;

use standfast_replication::{HostId, JobRecord, Seat, TaskId, Time};

use super::Node;
use crate::base::error::{Error, ErrorKind, Result, fail};
use crate::base::event::Event;
use crate::dataflow::shape::Shape;
use crate::driver::Command;
use crate::driver::cluster::wire::NodeMessage;
use crate::engine::coordinator::{CoordinatorInput, Request, Responder};
use crate::engine::replica::{Deployment, Notification, ReplicaInput};

const VITALS_PERIOD: Duration = Duration::from_millis(250);

impl Node<'_> {
    fn tell_leader(&mut self, message: NodeMessage) {
        self.tell(self.leader, message);
    }

    pub(super) fn take_command(&mut self, command: Command) {
        match command {
            Command::Coordinator(CoordinatorInput::Notification(envelope)) => {
                if matches!(envelope.body, Notification::Status(_)) {
                    // So that the supervisor's counts are final when it finds the job done.
                    let vitals = self.main.shared.board.vitals(|task, _| task == envelope.task);
                    self.tell(self.leader.filter(|&it| it != self.me), NodeMessage::Vitals(vitals));
                }
                self.tell_leader(NodeMessage::Notification(envelope));
            }
            Command::Coordinator(CoordinatorInput::Request(request, responder)) => {
                self.ask(request, responder)
            }
            Command::Coordinator(_) => {}
            Command::Stop(intent) => {
                self.roster.intend(intent);
                // The supervisor's own deadline comes first, as its error says more.
                let patience =
                    self.main.plan.config.stop_timeout + 2 * self.cluster.failure_timeout;
                self.leave_by.get_or_insert(self.main.shared.clock.now() + patience);
            }
            Command::Abandon => self.end(Err(Error::stopped())),
        }
    }

    fn ask(&mut self, request: Request, responder: Responder) {
        if matches!(request, Request::Reconfigure(_)) {
            let message = "a cluster takes new settings by a rolling restart, not by `reconfigure`";
            return drop(responder.send(Err(Error::new(ErrorKind::Request, message))));
        }
        self.last_request += 1;
        let message = NodeMessage::Request(self.last_request, request.clone());
        if let Err(error) = message.frame() {
            return drop(responder.send(Err(error)));
        }
        self.requests.insert(self.last_request, (request, responder));
        self.tell_leader(message);
    }

    /// Tells a new supervisor all that the last may have known.
    pub(super) fn repeat_to_leader(&mut self) {
        self.main
            .shared
            .addresses
            .iter()
            .for_each(|it| it.deliver(ReplicaInput::Reconnected(None)));
        self.tell_leader(NodeMessage::Dead(self.main.workers.dead(), None));
        // A fault may have struck already, and a second could roll the job back.
        let is_fault = |request: &Request| matches!(request, Request::Inject(..));
        for (_, (_, responder)) in self.requests.extract_if(.., |_, (request, _)| is_fault(request))
        {
            let message = "the supervisor changed, so the fault may or may not have struck";
            let _ = responder.send(Err(Error::new(ErrorKind::Request, message)));
        }
        let again =
            self.requests.iter().map(|(&number, (it, _))| NodeMessage::Request(number, it.clone()));
        again.collect::<Vec<_>>().into_iter().for_each(|message| self.tell_leader(message));
    }

    /// The chores that go by the clock.
    pub(super) fn watch(&mut self, now: Time) {
        for stuck in self.main.workers.watch(now) {
            if let Err(error) = self.main.workers.spawn_missing(1) {
                self.end(Err(error));
            }
            tracing::debug!(thread = stuck.thread.0, "a worker thread is replaced");
            self.announce(Event::ThreadAbandoned { task: stuck.task });
            self.tell_leader(NodeMessage::Dead(self.main.workers.dead(), stuck.culprit));
        }
        if now >= self.vitals_due {
            self.vitals_due = now + VITALS_PERIOD;
            let is_here = |task: TaskId| {
                self.record.tasks.get(task.0).is_some_and(|it| it.primary.host == self.me)
            };
            let vitals = self
                .main
                .shared
                .board
                .vitals(|task, it| is_here(task) && it.fence == self.record.fence(task));
            self.tell(self.peers.linked(), NodeMessage::Vitals(vitals));
            let cancelled =
                self.requests.extract_if(.., |_, (_, responder)| responder.is_canceled());
            let cancelled: Vec<_> =
                cancelled.map(|(number, _)| NodeMessage::Cancel(number)).collect();
            cancelled.into_iter().for_each(|message| self.tell_leader(message));
        }
        self.check_leave(now);
    }

    pub(super) fn obey(&mut self, from: HostId, message: NodeMessage) {
        let shared = self.main.shared.clone();
        match message {
            NodeMessage::Record { record, shape, job } => {
                self.take_record(record, &shape, job).unwrap_or_else(|error| self.end(Err(error)));
            }
            NodeMessage::Spawned(replicas) => {
                self.reconnect(|seat| replicas.contains(&seat.replica))
            }
            NodeMessage::Vitals(all) => {
                for (task, vitals) in all {
                    shared.board.update(task, vitals.fence, |known| *known = vitals);
                }
            }
            NodeMessage::Answer(number, answer) => {
                self.requests.remove(&number).map(|(_, responder)| responder.send(answer));
            }
            // The rest counts only from the supervisor of the latest term.
            _ if from != self.me && self.leader != Some(from) => {}
            NodeMessage::Started => self.main.start(),
            NodeMessage::Event(event) => self.announce(event),
            NodeMessage::Query(to, number, key) => {
                shared.deliver(to, ReplicaInput::Query(number, key))
            }
            NodeMessage::Panic(replica) => shared.deliver(replica, ReplicaInput::Panic),
            NodeMessage::Kill(replica) => shared.kill(replica),
            _ => {}
        }
    }

    fn take_record(&mut self, record: Arc<JobRecord>, shape: &Shape, job: u64) -> Result<()> {
        if !record.supersedes(&self.record) {
            return Ok(());
        }
        let known = self.deployment.take().filter(|it| it.plan.shape == *shape && it.job == job);
        let deployment = match known {
            Some(deployment) => deployment,
            None => match self.main.plan.in_shape(shape) {
                Some(plan) => {
                    Arc::new(Deployment { plan: Arc::new(plan), store: self.store.clone(), job })
                }
                None => {
                    fail!(Incompatible, "the cluster runs another job graph than this node has")
                }
            },
        };
        self.main.shared.mesh.route(&record);
        let spawned = self.main.workers.apply(&record, &deployment, Some(self.me));
        if !spawned.is_empty() {
            self.tell(self.peers.linked(), NodeMessage::Spawned(spawned));
        }
        (self.record, self.deployment) = (record, Some(deployment));
        Ok(())
    }

    /// Tells the replicas here that what they sent to these seats may have been lost.
    pub(super) fn reconnect(&self, is_new: impl Fn(Seat) -> bool) {
        let Some(deployment) = &self.deployment else { return };
        for (task, seat) in self.record.seats().filter(|&(_, seat)| is_new(seat)) {
            for peer in deployment.plan.peers_of(&self.record, task, seat) {
                self.main.shared.deliver(peer, ReplicaInput::Reconnected(Some(seat.replica)));
            }
        }
    }
}
