//! One node of a cluster, as a pure state machine.
//!
//! Each node runs the replicas that the job record puts on it, and one also runs the coordinator.
//! The registry holds the record and the list of members. Who is alive is judged by the nodes
//! themselves, from their links and beats, since that is far quicker than a lease.

mod context;
mod disk;
mod ending;
mod hosting;
mod leadership;
mod message;
mod peers;
mod requests;

use std::sync::Arc;
use std::time::Duration;

use standfast_replication::{Beat, Bug, HostId, Intent, ReplicaId, Roster, Time};

use self::context::{NodeContext, Returned};
pub use self::context::{NodeEffect, NodeReply, Nodes};
use self::disk::Disks;
use self::ending::Ending;
use self::hosting::Hosting;
use self::leadership::{Leadership, LeadershipEffect};
#[cfg(feature = "cluster")]
pub(crate) use self::message::LARGEST_MESSAGE_BYTES;
pub use self::message::{Member, NodeMessage};
pub use self::peers::Miss;
use self::peers::Peers;
use self::requests::OpenJobRequests;
use crate::base::config::Cluster;
use crate::base::error::{Error, Result};
use crate::base::event::Event;
use crate::dataflow::graph::Plan;
use crate::engine::coordinator::{
    Authority, ClusterView, Coordinator, CoordinatorInput, JobRequest, Responder,
};
use crate::engine::replica::{Envelope, Notification, ReplicaInput};
use crate::engine::store::{SharedStore, Store};

/// Something that happened to a node. A link has a number, which no other to that node has.
#[derive(Debug)]
pub enum NodeInput {
    /// The registry lists these members, or cannot be reached.
    Members(Result<Vec<Member>>),
    /// There is a link to the node of this name. It has replaced any earlier one.
    Linked(HostId, u64, String),
    /// Dialling came to nothing.
    Missed(HostId, Miss),
    /// A message came on a link.
    Heard(HostId, u64, Box<NodeMessage>),
    /// A link has closed.
    Broken(HostId, u64),
    /// A replica here spoke.
    Notification(Envelope<Notification>),
    /// These replicas here have been given up, because the one named hung.
    Stuck(Vec<ReplicaId>, Option<ReplicaId>),
    /// The application asks for something.
    Request(JobRequest, Responder),
    /// The application wants this node, or all, to end.
    Stop(Intent),
    /// Whether this node's disk for state is failing.
    Ailing(bool),
    /// A call returned.
    Reply(NodeReply),
}

/// What a node is made from.
#[derive(Debug)]
pub struct NodeSetup {
    /// How the registry lists it.
    pub me: Member,
    /// Its settings.
    pub cluster: Cluster,
    /// How long the registry lists a member that has died.
    pub lease: Duration,
    /// The job, under this node's settings.
    pub plan: Arc<Plan>,
    /// The store, and the registry.
    pub store: Arc<SharedStore>,
    /// All its randomness comes from this.
    pub seed: u64,
}

/// One process of a cluster.
pub struct Node {
    cx: NodeContext,
    setup: NodeSetup,
    peers: Peers,
    roster: Roster,
    /// The last beat that was sent, and when the next is due.
    beat: (Beat, Time),
    leadership: Option<Leadership>,
    hosting: Hosting,
    disks: Disks,
    requests: OpenJobRequests,
    started: bool,
    ending: Ending,
}

impl std::fmt::Debug for Node {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Node").field("me", &self.setup.me).finish_non_exhaustive()
    }
}

impl Node {
    /// A node that knows of no other yet.
    pub fn new(setup: NodeSetup) -> Self {
        let NodeSetup { me, cluster, lease, plan, store, .. } = &setup;
        for port in &plan.graph.ports {
            port.configure(&plan.config);
        }
        let mut node = Self {
            cx: NodeContext::new(me.host),
            peers: Peers::new(me.clone(), cluster.failure_timeout, *lease),
            roster: Roster::new(me.host, plan.version(), cluster.failure_timeout),
            beat: Default::default(),
            leadership: None,
            hosting: Hosting::new(plan.clone(), store.clone()),
            disks: Disks::new(store.log().cloned(), me.host, &me.node),
            requests: OpenJobRequests::default(),
            started: false,
            ending: Ending::NotYet { leave_by: None },
            setup,
        };
        node.show();
        node
    }

    /// Takes an input, and returns what to do at once. Call [`Self::poll`] when no more have come,
    /// so that one swap of the job record answers all of them.
    pub fn handle(&mut self, input: NodeInput, now: Time) -> Vec<NodeEffect> {
        self.cx.now = now;
        match input {
            input if self.ending.is_working() => self.take(input),
            NodeInput::Broken(host, _) => self.ending.lose(host),
            NodeInput::Reply(NodeReply(Returned::Deposited)) => self.end(Ok(())),
            _ => {}
        }
        self.cx.take_effects()
    }

    /// Makes the decisions that are due, and returns what to do.
    pub fn poll(&mut self, now: Time) -> Vec<NodeEffect> {
        self.cx.now = now;
        if self.ending.is_working() {
            self.keep_time();
        }
        while self.ending.is_working() {
            self.elect();
            while let Some(message) = self.cx.next_echo() {
                self.hear(self.cx.me, message);
            }
            let effects = self.leadership.as_mut().map(|it| it.poll(&mut self.cx));
            let Some(effects) = effects.filter(|effects| !effects.is_empty()) else { break };
            for effect in effects {
                self.perform(effect);
            }
        }
        self.ending.poll(&self.setup.store, &mut self.cx);
        self.cx.take_effects()
    }

    /// The nodes that it has a link to.
    pub fn linked(&self) -> Vec<HostId> {
        self.peers.linked()
    }

    /// When to poll again if nothing happens.
    pub fn deadline(&self) -> Option<Time> {
        let leadership = self.leadership.as_ref().and_then(Leadership::deadline);
        let working = [Some(self.beat.1), self.roster.deadline(), leadership];
        let working = working.into_iter().flatten().filter(|_| self.ending.is_working());
        working.chain(self.ending.deadline()).min()
    }

    fn keep_time(&mut self) {
        for host in self.roster.expire(self.cx.now) {
            self.cut(host);
        }
        self.peers.dial(&mut self.cx);
        self.roster.ail(self.disks.check(&mut self.cx));
        if self.hosting.share_vitals(|| self.peers.linked(), &mut self.cx) {
            self.requests.prune(&mut self.cx);
        }
        let is_idle = self.hosting.is_empty() && !self.hosting.awaits_disk_of(&self.setup.me.node);
        let is_idle = is_idle || Bug::LeaveWithoutHandover.is_planted();
        let limit = self.hosting.stop_timeout();
        self.ending.check_leave(self.cx.leader.is_none() && is_idle, limit, &mut self.cx);
    }

    fn take(&mut self, input: NodeInput) {
        match input {
            NodeInput::Members(Ok(members)) => {
                self.peers.list(members);
                self.roster.registered(Some(self.peers.count()));
                self.show();
            }
            NodeInput::Members(Err(error)) => {
                self.roster.registered(None);
                self.retry(&error);
            }
            NodeInput::Linked(host, link, node) => self.link(host, link, node),
            NodeInput::Missed(host, miss) => match self.peers.missed(host, miss, self.cx.now) {
                Some(error) if !self.started => self.end(Err(error)),
                Some(error) => self.retry(&error),
                None => {
                    if let Some(complaint) = self.peers.complaint(host, self.cx.now) {
                        self.retry(&complaint);
                    }
                }
            },
            NodeInput::Heard(host, link, it) if self.peers.is_current(host, link) => {
                self.hear(host, *it)
            }
            NodeInput::Broken(host, link) if self.peers.is_current(host, link) => self.cut(host),
            NodeInput::Heard(..) | NodeInput::Broken(..) => {}
            NodeInput::Notification(envelope) => self.hosting.forward(envelope, &mut self.cx),
            NodeInput::Stuck(replicas, culprit) => {
                self.hosting.bury(&replicas);
                self.hosting.report_dead(culprit, &mut self.cx);
            }
            NodeInput::Request(JobRequest::Reconfigure(config), responder) => {
                match config
                    .check_change_from(&self.setup.plan.config)
                    .and_then(|()| config.check())
                {
                    Ok(()) => self.requests.ask(
                        JobRequest::Retune(Box::new(config.tuning())),
                        responder,
                        &mut self.cx,
                    ),
                    Err(error) => drop(responder.send(Err(error))),
                }
            }
            NodeInput::Request(request, responder) => {
                self.requests.ask(request, responder, &mut self.cx)
            }
            NodeInput::Ailing(is_ailing) => self.disks.has_ailing_state = is_ailing,
            NodeInput::Stop(intent) => {
                self.roster.intend(intent);
                // The supervisor's own deadline comes first, as its error says more.
                self.ending.leave(
                    self.cx.now
                        + self.hosting.stop_timeout()
                        + 2 * self.setup.cluster.failure_timeout,
                );
            }
            NodeInput::Reply(NodeReply(Returned::Warmed(id, outcome))) => {
                self.cx.tell_leader(NodeMessage::Warmed(id, outcome))
            }
            NodeInput::Reply(NodeReply(returned)) => self.take_reply(returned),
        }
    }

    fn take_reply(&mut self, returned: Returned) {
        let Some(leadership) = &mut self.leadership else { return };
        match returned {
            Returned::Store(number, reply) if number == leadership.number() => {
                leadership.handle(CoordinatorInput::Reply(reply), self.cx.now);
            }
            Returned::Confirmed(number, error) if number == leadership.number() => match error {
                Some(error) if !self.roster.has_rival() => self.dissolve(Err(error)),
                _ => self.resign(),
            },
            _ => {}
        }
    }

    fn hear(&mut self, from: HostId, message: NodeMessage) {
        let cx = &mut self.cx;
        match message {
            NodeMessage::Beat(beat) => {
                self.roster.hear(from, beat, cx.now);
                self.follow();
            }
            NodeMessage::Over(outcome) if self.roster.obeys(from) => {
                if let Ok(()) = &outcome {
                    self.start();
                }
                self.end(outcome);
            }
            NodeMessage::Notification(_)
            | NodeMessage::Dead(..)
            | NodeMessage::Request(..)
            | NodeMessage::Cancel(_)
            | NodeMessage::Warmed(..) => {
                if let Some(leadership) = &mut self.leadership {
                    leadership.hear(from, message, cx.now);
                }
            }
            NodeMessage::Record { record, shape, job } => {
                let taken =
                    self.hosting.take_record(record, (&shape, job), self.peers.linked(), cx);
                taken.unwrap_or_else(|error| self.end(Err(error)));
            }
            NodeMessage::Spawned(new) => self.hosting.reconnect(|it| new.contains(&it.replica), cx),
            NodeMessage::Disk(disk) => _ = self.disks.known.insert(from, disk),
            NodeMessage::Vitals(all) => cx.push(NodeEffect::ShowVitals(all)),
            NodeMessage::Answer(number, answer) => self.requests.answer(number, answer),
            // The rest counts only from the supervisor of the latest term.
            _ if from != cx.me && cx.leader != Some(from) => {}
            NodeMessage::Started => self.start(),
            NodeMessage::Warm(warmup) => self.hosting.warm(*warmup, cx),
            NodeMessage::Cool => self.hosting.cool(cx),
            NodeMessage::Event(event) => cx.push(NodeEffect::Event(event)),
            NodeMessage::Panic(replica) => {
                cx.push(NodeEffect::Deliver(replica, ReplicaInput::Panic))
            }
            NodeMessage::Kill(replica) => {
                self.hosting.bury(&[replica]);
                cx.push(NodeEffect::Kill(replica));
            }
            _ => {}
        }
    }

    fn link(&mut self, host: HostId, link: u64, node: String) {
        // The supervisor has to see the loss, or it would not repeat what the old link dropped.
        self.lose(host);
        self.elect();
        self.peers.link(host, link, node.clone());
        self.show();
        self.cx.push(NodeEffect::Event(Event::NodeJoined { node }));
        if let Some(disk) = self.disks.known.get(&self.cx.me) {
            self.cx.tell([host], NodeMessage::Disk(disk.clone()));
        }
        self.cx.tell([host], NodeMessage::Beat(self.roster.beat()));
        let briefing = self.leadership.iter().flat_map(Leadership::briefing);
        for message in briefing {
            self.cx.tell([host], message);
        }
        if !Bug::NoRepeatOnNewLink.is_planted() {
            self.hosting.reconnect(|seat| seat.host == host, &mut self.cx);
        }
    }

    fn cut(&mut self, host: HostId) {
        self.cx.push(NodeEffect::Cut(host));
        self.lose(host);
    }

    fn lose(&mut self, host: HostId) {
        self.roster.lose(host);
        self.disks.known.remove(&host);
        if let Some(node) = self.peers.unlink(host) {
            self.show();
            self.cx.push(NodeEffect::Event(Event::NodeLost { node }));
        }
    }

    /// Takes or gives up the leadership as the roster says, and tells the others of any change.
    fn elect(&mut self) {
        let now = self.cx.now;
        if self.leadership.is_some() && self.roster.should_resign(now) {
            self.resign();
        }
        if self.leadership.is_none() && self.roster.bid(now) {
            self.leadership = Some(self.bid());
        }
        if let Some(leadership) = &mut self.leadership {
            leadership.survey(
                self.roster.hosts(now),
                &self.disks.known,
                self.roster.intents(),
                now,
            );
            leadership.note_ailing(self.roster.ailing(), now);
            leadership.note_listed(self.peers.youngest());
        }
        self.send_beat();
        self.follow();
    }

    fn bid(&mut self) -> Leadership {
        let NodeSetup { cluster, plan, store, seed, .. } = &mut self.setup;
        let (hosts, trusts_all) =
            (self.roster.hosts(self.cx.now), Bug::TakeOverTheDead.is_planted());
        let authority = Authority {
            may_restart: self.roster.share(self.cx.now).is_gt(),
            may_found: hosts.len() >= cluster.min_nodes,
            cluster: Some(ClusterView {
                me: self.cx.me,
                placement: cluster.placement.protocol(),
                versions: hosts.values().copied().collect(),
            }),
            is_alive: Arc::new(move |seat| trusts_all || hosts.contains_key(&seat.host)),
        };
        *seed = fastrand::Rng::with_seed(*seed).u64(..);
        Leadership::new(
            *seed,
            Coordinator::new(plan.clone(), store.clone(), *seed, Some(authority)),
        )
    }

    fn resign(&mut self) {
        self.leadership = None;
        self.roster.resign(self.cx.now);
    }

    fn send_beat(&mut self) {
        let beat = self.roster.beat();
        if beat != self.beat.0 || self.cx.now >= self.beat.1 {
            self.cx.tell(self.peers.linked(), NodeMessage::Beat(beat.clone()));
            self.beat = (beat, self.cx.now + self.roster.period());
        }
    }

    /// Notices a new supervisor, and tells it all that the last may have known.
    fn follow(&mut self) {
        let leader = self.roster.leader();
        if std::mem::replace(&mut self.cx.leader, leader) != leader {
            self.show();
            if let Some(node) = leader.and_then(|leader| self.peers.names().remove(&leader)) {
                self.cx.push(NodeEffect::Event(Event::Supervising { node }));
                self.hosting.cool(&mut self.cx);
                self.hosting.repeat(&mut self.cx);
                self.requests.repeat(&mut self.cx);
            }
        }
    }

    fn perform(&mut self, effect: LeadershipEffect) {
        match effect {
            LeadershipEffect::Lead(term) => {
                self.roster.lead(term);
                self.send_beat();
                self.follow();
            }
            LeadershipEffect::Tell(host, message) => self.cx.tell([host], message),
            LeadershipEffect::TellAll(message) => {
                self.cx.tell(self.peers.linked().into_iter().chain([self.cx.me]), message);
            }
            LeadershipEffect::Resign => self.resign(),
            LeadershipEffect::End(Ok(())) => self.dissolve(Ok(())),
            // A supervisor that was replaced without knowing it must not end the job.
            LeadershipEffect::End(Err(error)) => {
                let number = self.leadership.as_ref().map_or(0, Leadership::number);
                let store = self.setup.store.clone();
                self.cx.call(async move {
                    Returned::Confirmed(number, store.is_unchanged().await.then_some(error))
                });
            }
        }
    }

    /// Ends the job here, and on the nodes that are to end with it.
    fn dissolve(&mut self, outcome: Result<()>) {
        let intents = self.roster.intents().collect();
        let hosts = ending::companions(self.peers.linked(), &intents, &outcome, self.cx.me);
        self.cx.push(NodeEffect::SendVitals(hosts.clone(), self.hosting.fences()));
        self.cx.tell(hosts.clone(), NodeMessage::Over(outcome.clone()));
        self.ending.part(hosts, outcome, self.cx.now);
    }

    fn start(&mut self) {
        self.started = true;
        self.cx.push(NodeEffect::Started);
    }

    fn end(&mut self, outcome: Result<()>) {
        self.ending.end(outcome, &mut self.cx);
    }

    fn retry(&mut self, error: &Error) {
        self.cx.push(NodeEffect::Event(Event::Retrying { task: None, error: error.to_string() }));
    }

    fn show(&mut self) {
        let nodes = Nodes {
            me: self.cx.me,
            names: self.peers.names(),
            linked: self.peers.linked(),
            supervisor: self.cx.leader,
        };
        self.cx.push(NodeEffect::ShowNodes(nodes));
    }
}
