//! The coordinator, while this node supervises or bids to. Its effects become words to nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::channel::oneshot;
use futures::future::{AbortHandle, BoxFuture, abortable};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use standfast_replication::{HostId, Intent, ReplicaId, Term, Time};

use super::wire::NodeMessage;
use crate::base::codec::Packet;
use crate::base::error::Result;
use crate::base::event::Event;
use crate::driver::Shared;
use crate::engine::coordinator::{
    Coordinator, CoordinatorEffect, CoordinatorInput, Request, StoreReply,
};
use crate::engine::replica::ReplicaInput;

/// What the node has to do for its coordinator.
pub(super) enum Duty {
    Lead(Term),
    Tell(HostId, NodeMessage),
    TellAll(NodeMessage),
    Resign,
    End(Result<()>),
}

pub(super) enum Finished {
    Call(StoreReply),
    /// A node's request, with its answer unless it was cancelled.
    Request((HostId, u64), Option<Result<Packet>>),
}

pub(super) struct Leadership {
    coordinator: Coordinator,
    shared: Arc<Shared>,
    hosts: BTreeSet<HostId>,
    pending: FuturesUnordered<BoxFuture<'static, Finished>>,
    requests: BTreeMap<(HostId, u64), AbortHandle>,
    /// What a node that connects has to be told.
    record: Option<NodeMessage>,
    started: bool,
    /// A decision is not news until it is in force. Without etcd it may never be.
    unannounced: Vec<Event>,
    duties: Vec<Duty>,
}

impl Leadership {
    pub(super) fn new(coordinator: Coordinator, shared: Arc<Shared>) -> Self {
        let (hosts, pending, requests, unannounced, duties) = Default::default();
        Self {
            coordinator,
            shared,
            hosts,
            pending,
            requests,
            record: None,
            started: false,
            unannounced,
            duties,
        }
    }

    fn tell_coordinator(&mut self, input: CoordinatorInput) {
        self.coordinator.handle(input, self.shared.clock.now());
    }

    /// Tells the coordinator which nodes it has, and what they mean to do.
    pub(super) fn survey(
        &mut self,
        hosts: BTreeSet<HostId>,
        intents: impl Iterator<Item = (HostId, Intent)>,
    ) {
        let old = std::mem::replace(&mut self.hosts, hosts.clone());
        hosts
            .difference(&old)
            .for_each(|&host| self.tell_coordinator(CoordinatorInput::HostUp(host)));
        old.difference(&hosts)
            .for_each(|&host| self.tell_coordinator(CoordinatorInput::HostDown(host, None)));
        for (host, intent) in intents {
            match intent {
                Intent::Leave if self.record.is_some() => {
                    self.tell_coordinator(CoordinatorInput::Leaving(host))
                }
                Intent::StopAll if self.record.is_some() => {
                    self.tell_coordinator(CoordinatorInput::Stop)
                }
                _ => {}
            }
        }
    }

    /// What a node that has just connected may have missed.
    pub(super) fn briefing(&self) -> impl Iterator<Item = NodeMessage> + use<> {
        self.record.clone().into_iter().chain(self.started.then_some(NodeMessage::Started))
    }

    pub(super) fn hear(&mut self, from: HostId, message: NodeMessage) {
        match message {
            NodeMessage::Notification(envelope) => {
                self.tell_coordinator(CoordinatorInput::Notification(envelope))
            }
            NodeMessage::Dead(replicas, culprit) => {
                self.tell_coordinator(CoordinatorInput::Dead(replicas, culprit))
            }
            NodeMessage::Request(number, request) => self.take_request((from, number), request),
            NodeMessage::Cancel(number) => {
                self.requests.remove(&(from, number)).iter().for_each(AbortHandle::abort)
            }
            _ => {}
        }
    }

    fn take_request(&mut self, id: (HostId, u64), request: Request) {
        let (responder, response) = oneshot::channel();
        let (response, handle) = abortable(response);
        self.requests.insert(id, handle).iter().for_each(AbortHandle::abort);
        let finished = response.map(move |it| Finished::Request(id, it.ok().and_then(Result::ok)));
        self.pending.push(finished.boxed());
        self.tell_coordinator(CoordinatorInput::Request(request, responder));
    }

    pub(super) async fn next(&mut self) -> Option<Finished> {
        self.pending.next().await
    }

    pub(super) fn finish(&mut self, finished: Finished) {
        match finished {
            Finished::Call(stored) => self.tell_coordinator(CoordinatorInput::Reply(stored)),
            Finished::Request(_, None) => {}
            Finished::Request(id, Some(answer)) => {
                self.requests.remove(&id);
                self.duties.push(Duty::Tell(id.0, NodeMessage::Answer(id.1, answer)));
            }
        }
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.coordinator.deadline()
    }

    pub(super) fn poll(&mut self) -> Vec<Duty> {
        loop {
            let effects = self.coordinator.poll(self.shared.clock.now());
            if effects.is_empty() {
                break;
            }
            effects.into_iter().for_each(|effect| self.perform(effect));
        }
        if self.coordinator.is_published() {
            self.duties
                .extend(self.unannounced.drain(..).map(|it| Duty::TellAll(NodeMessage::Event(it))));
        }
        std::mem::take(&mut self.duties)
    }

    fn tell(&mut self, replica: ReplicaId, message: NodeMessage) {
        self.duties.extend(self.shared.mesh.host_of(replica).map(|host| Duty::Tell(host, message)));
    }

    fn perform(&mut self, effect: CoordinatorEffect) {
        match effect {
            CoordinatorEffect::Publish(record, deployment) => {
                self.shared.mesh.route(&record);
                if self.record.is_none() {
                    self.duties.push(Duty::Lead(record.term));
                }
                let message = NodeMessage::Record {
                    record,
                    shape: deployment.plan.shape.clone(),
                    job: deployment.job,
                };
                self.duties.push(Duty::TellAll(self.record.insert(message).clone()));
            }
            CoordinatorEffect::Kill(replica) => self.tell(replica, NodeMessage::Kill(replica)),
            CoordinatorEffect::Deliver(to, ReplicaInput::Query(number, key)) => {
                self.tell(to, NodeMessage::Query(to, number, key))
            }
            CoordinatorEffect::Deliver(to, ReplicaInput::Panic) => {
                self.tell(to, NodeMessage::Panic(to))
            }
            CoordinatorEffect::Deliver(..) | CoordinatorEffect::NeedHosts(_) => {}
            CoordinatorEffect::Call(call) => {
                self.pending.push(self.shared.start(call).map(Finished::Call).boxed())
            }
            CoordinatorEffect::Event(
                event @ (Event::Failover { .. }
                | Event::Rollback { .. }
                | Event::Unprotected { .. }
                | Event::Protected { .. }
                | Event::Recovered { .. }),
            ) => self.unannounced.push(event),
            CoordinatorEffect::Event(event) => {
                self.duties.push(Duty::TellAll(NodeMessage::Event(event)))
            }
            CoordinatorEffect::Started => {
                self.started = true;
                self.duties.push(Duty::TellAll(NodeMessage::Started));
            }
            CoordinatorEffect::Released(host) => {
                self.duties.push(Duty::Tell(host, NodeMessage::Over(Ok(()))))
            }
            CoordinatorEffect::Done(outcome) => self.duties.push(Duty::End(outcome)),
            CoordinatorEffect::Deposed => self.duties.push(Duty::Resign),
        }
    }
}
