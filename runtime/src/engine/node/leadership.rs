//! The coordinator, while this node supervises or bids to. Its effects become messages to nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::channel::oneshot;
use standfast_replication::{HostDisk, HostId, Intent, JobRecord, ReplicaId, Term, Time};

use super::context::{NodeContext, Returned};
use super::message::NodeMessage;
use crate::base::codec::Packet;
use crate::base::error::Result;
use crate::base::event::Event;
use crate::engine::coordinator::{Coordinator, CoordinatorEffect, CoordinatorInput};
use crate::engine::replica::{Deployment, ReplicaInput};

/// What the node has to do for its coordinator.
pub(super) enum LeadershipEffect {
    Lead(Term),
    Tell(HostId, NodeMessage),
    TellAll(NodeMessage),
    Resign,
    End(Result<()>),
}

pub(super) struct Leadership {
    /// Tells its calls from those of this node's earlier leaderships.
    number: u64,
    coordinator: Coordinator,
    hosts: BTreeMap<HostId, u32>,
    ailing: BTreeSet<HostId>,
    /// The requests of all nodes. Dropping one cancels it.
    requests: BTreeMap<(HostId, u64), oneshot::Receiver<Result<Packet>>>,
    published: Option<(Arc<JobRecord>, Arc<Deployment>)>,
    started: bool,
    /// A decision is not news until it is in force. Without the registry it may never be.
    unannounced: Vec<Event>,
}

impl Leadership {
    pub(super) fn new(number: u64, coordinator: Coordinator) -> Self {
        let (hosts, ailing, requests, unannounced) = Default::default();
        Self {
            number,
            coordinator,
            hosts,
            ailing,
            requests,
            published: None,
            started: false,
            unannounced,
        }
    }

    pub(super) fn number(&self) -> u64 {
        self.number
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.coordinator.deadline()
    }

    pub(super) fn handle(&mut self, input: CoordinatorInput, now: Time) {
        self.coordinator.handle(input, now);
    }

    /// Tells the coordinator which nodes it has, and what they mean to do.
    pub(super) fn survey(
        &mut self,
        hosts: BTreeMap<HostId, u32>,
        disks: &BTreeMap<HostId, HostDisk>,
        intents: impl Iterator<Item = (HostId, Intent)>,
        now: Time,
    ) {
        let old = std::mem::take(&mut self.hosts);
        for (&host, &version) in hosts.iter().filter(|(host, _)| !old.contains_key(host)) {
            if let Some(disk) = disks.get(&host) {
                self.handle(CoordinatorInput::Disk(host, disk.clone()), now);
            }
            self.handle(CoordinatorInput::HostUp(host, version), now);
        }
        for host in old.into_keys().filter(|host| !hosts.contains_key(host)) {
            self.handle(CoordinatorInput::HostDown(host, None), now);
        }
        self.hosts = hosts;
        for (host, intent) in intents {
            match intent {
                _ if self.published.is_none() => {}
                Intent::Leave => self.handle(CoordinatorInput::Leaving(host), now),
                Intent::StopAll => self.handle(CoordinatorInput::Stop, now),
                Intent::Stay => {}
            }
        }
    }

    pub(super) fn note_listed(&mut self, youngest: HostId) {
        self.coordinator.note_listed(youngest);
    }

    /// Tells the coordinator whose disks are failing.
    pub(super) fn note_ailing(&mut self, hosts: BTreeSet<HostId>, now: Time) {
        if hosts != self.ailing {
            self.ailing.clone_from(&hosts);
            self.handle(CoordinatorInput::Ailing(hosts), now);
        }
    }

    /// What a node that has just connected may have missed.
    pub(super) fn briefing(&self) -> impl Iterator<Item = NodeMessage> + use<> {
        self.record().into_iter().chain(self.started.then_some(NodeMessage::Started))
    }

    fn record(&self) -> Option<NodeMessage> {
        let (record, deployment) = self.published.clone()?;
        Some(NodeMessage::Record {
            record,
            shape: deployment.plan.shape.clone(),
            job: deployment.job,
        })
    }

    pub(super) fn hear(&mut self, from: HostId, message: NodeMessage, now: Time) {
        let input = match message {
            NodeMessage::Notification(envelope) => CoordinatorInput::Notification(envelope),
            NodeMessage::Dead(replicas, culprit) => CoordinatorInput::Dead(replicas, culprit),
            NodeMessage::Request(number, request) => {
                let (responder, response) = oneshot::channel();
                self.requests.insert((from, number), response);
                CoordinatorInput::Request(request, responder)
            }
            NodeMessage::Warmed(id, outcome) => CoordinatorInput::Warmed(from, id, outcome),
            NodeMessage::Cancel(number) => return drop(self.requests.remove(&(from, number))),
            _ => return,
        };
        self.handle(input, now);
    }

    pub(super) fn poll(&mut self, cx: &mut NodeContext) -> Vec<LeadershipEffect> {
        let mut all = Vec::new();
        while let effects = self.coordinator.poll(cx.now)
            && !effects.is_empty()
        {
            for effect in effects {
                self.translate(effect, &mut all, cx);
            }
        }
        if self.coordinator.is_published() {
            all.extend(
                self.unannounced.drain(..).map(NodeMessage::Event).map(LeadershipEffect::TellAll),
            );
        }
        self.requests.retain(|&(host, number), response| match response.try_recv() {
            Ok(Some(answer)) => {
                all.push(LeadershipEffect::Tell(host, NodeMessage::Answer(number, answer)));
                false
            }
            unanswered => unanswered.is_ok(),
        });
        all
    }

    fn tell_host_of(&self, replica: ReplicaId, message: NodeMessage) -> Option<LeadershipEffect> {
        let (record, _) = self.published.as_ref()?;
        let (_, seat) = record.seats().find(|(_, seat)| seat.replica == replica)?;
        Some(LeadershipEffect::Tell(seat.host, message))
    }

    fn translate(
        &mut self,
        effect: CoordinatorEffect,
        all: &mut Vec<LeadershipEffect>,
        cx: &mut NodeContext,
    ) {
        use LeadershipEffect::{End, Lead, Resign, Tell, TellAll};
        match effect {
            CoordinatorEffect::Publish(record, deployment) => {
                let term = record.term;
                let is_first = self.published.replace((record, deployment)).is_none();
                all.extend(is_first.then_some(Lead(term)));
                all.extend(self.record().map(TellAll));
            }
            CoordinatorEffect::Kill(replica) => {
                all.extend(self.tell_host_of(replica, NodeMessage::Kill(replica)))
            }
            CoordinatorEffect::Deliver(to, ReplicaInput::Panic) => {
                all.extend(self.tell_host_of(to, NodeMessage::Panic(to)))
            }
            CoordinatorEffect::Deliver(..) | CoordinatorEffect::NeedHosts(_) => {}
            CoordinatorEffect::Call(call) => {
                let number = self.number;
                cx.call(async move { Returned::Store(number, call.future.await) });
            }
            CoordinatorEffect::Event(
                event @ (Event::Failover { .. }
                | Event::Rollback { .. }
                | Event::Unprotected { .. }
                | Event::Protected { .. }
                | Event::Recovered { .. }
                | Event::Reconfiguring { .. }
                | Event::Reconfigured { .. }
                | Event::NotReconfigured { .. }),
            ) => self.unannounced.push(event),
            CoordinatorEffect::Event(event) => all.push(TellAll(NodeMessage::Event(event))),
            CoordinatorEffect::Started => {
                self.started = true;
                all.push(TellAll(NodeMessage::Started));
            }
            CoordinatorEffect::Warm(host, warmup) => {
                all.push(Tell(host, NodeMessage::Warm(warmup)))
            }
            CoordinatorEffect::Cool => all.push(TellAll(NodeMessage::Cool)),
            CoordinatorEffect::Refuse(version, error) => {
                let hosts = self.hosts.iter().filter(|(_, its)| **its == version);
                all.extend(
                    hosts.map(|(&host, _)| Tell(host, NodeMessage::Over(Err(error.clone())))),
                );
            }
            CoordinatorEffect::Released(host) => all.push(Tell(host, NodeMessage::Over(Ok(())))),
            CoordinatorEffect::Done(outcome) => all.push(End(outcome)),
            CoordinatorEffect::Deposed => all.push(Resign),
        }
    }
}
