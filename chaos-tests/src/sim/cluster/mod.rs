//! Driving the nodes of a cluster. Each is the production node, over simulated links and a
//! simulated registry.

mod faults;
mod links;
mod registry;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use standfast::internal::{
    self, Deployment, Envelope, Folder, Member, Node, NodeEffect, NodeInput, NodeMessage,
    NodeSetup, Notification, ReplicaInput, SharedStore, Store,
};
use standfast::{Cluster, Error, Event};
use standfast_replication::{Generation, HostId, JobRecord, ReplicaId, Time};

use self::links::Links;
use super::calls::Outcome;
use super::network::Address;
use super::routers::RouterStep;
use super::{Remedy, Step, World};

pub(super) enum NodeStep {
    Input(Box<NodeInput>),
    Poll,
    /// A deadline of the node.
    Alarm,
    /// It renews its lease.
    Attend,
    Dial(HostId),
    Router(Box<RouterStep>),
    Thaw,
}

struct Process {
    node: Node,
    me: Member,
    version: u32,
    scheduled: bool,
    alarm: Option<Time>,
    /// While it is frozen, its steps wait here.
    frozen: Option<(Time, Vec<NodeStep>)>,
    supervises: bool,
    leaving: bool,
    generation: Generation,
}

/// Empty unless the scenario has a cluster.
#[derive(Default)]
pub(super) struct Nodes {
    running: BTreeMap<HostId, Process>,
    /// Where each replica was put.
    homes: BTreeMap<ReplicaId, HostId>,
    links: Links,
    registry: Arc<Mutex<registry::Contents>>,
    failure_timeout: Duration,
    /// The last generation in which every journal on disks had two copies, and needed them since.
    with_two_disks: Option<Generation>,
}

impl Nodes {
    pub(super) fn new(failure_timeout: Duration) -> Self {
        Self { failure_timeout, ..Self::default() }
    }

    pub(super) fn home(&self, replica: ReplicaId) -> Option<HostId> {
        self.homes.get(&replica).copied()
    }

    pub(super) fn frozen_until(&self, host: HostId) -> Option<Time> {
        Some(self.running.get(&host)?.frozen.as_ref()?.0)
    }

    pub(super) fn mend_registry(&self, outage: Option<HostId>) {
        let outages = &mut self.registry.lock().outages;
        outages.iter().position(|it| *it == outage).map(|index| outages.remove(index));
    }

    pub(super) fn registered_record(&self) -> Option<Arc<JobRecord>> {
        internal::record_in(&self.registry.lock().record.as_ref()?.1).ok()
    }

    pub(super) fn has_had_two_disks(&self, record: &JobRecord) -> bool {
        self.with_two_disks == Some(record.generation)
    }

    fn lease(&self) -> Duration {
        4 * self.failure_timeout
    }
}

/// Whether a node's links deliver it without the node.
fn is_for_the_driver(message: &NodeMessage) -> bool {
    message.is_bulk() || matches!(message, NodeMessage::Message(..))
}

impl World<'_> {
    /// Whether so many nodes could be lost, and the rest still stop the job. None joins a job that
    /// is being stopped, and `min_in_sync` may need a standby for the last checkpoint. Each task needs
    /// a node that has its journal.
    pub(super) fn can_stop_without(&self, lost: usize) -> bool {
        let stays = |host: &HostId| self.nodes.running.get(host).is_some_and(|it| !it.leaving);
        let keeps_journal = |task: &standfast_replication::TaskRecord| {
            task.copies.is_empty()
                || task.copies.iter().filter(|copy| stays(&copy.writer.host)).count() > lost
        };
        self.control.cluster.is_none()
            || (self.nodes.running.keys().filter(|host| stays(host)).count() >= 2 + lost
                && self.control.record.tasks.iter().all(keeps_journal))
    }

    /// Starts a node under a name that is free. One whose disk has a journal comes first.
    pub(super) fn add_node(&mut self) {
        self.start_node(true);
    }

    /// An operator brings a node back, if a task waits for its disk. If that is there already, its program
    /// is not the job's, so the operator finishes the upgrade by force. So too a stop that waits for the disk.
    pub(super) fn recall_disk(&mut self) {
        let record = self.nodes.registered_record().unwrap_or_default();
        let awaited =
            record.tasks.iter().filter(|task| task.awaits_disk()).flat_map(|task| &task.copies);
        let is_there = |name: &String| self.nodes.running.values().any(|it| it.me.node == *name);
        match awaited.map(|copy| is_there(&copy.node)).min() {
            None => {}
            Some(_) if self.control.restarting => self.lose_all_nodes(),
            Some(false) => self.add_node(),
            Some(true) => {
                let older =
                    self.nodes.running.iter().filter(|(_, it)| it.version < self.graph.version());
                for (host, is_replaced) in
                    Vec::from_iter(older.map(|(&host, it)| (host, it.leaving)))
                {
                    self.remove_node(host, Duration::ZERO);
                    if !is_replaced {
                        self.add_node();
                    }
                }
            }
        }
    }

    /// A node's name decides which disk it has. One without a disk has another kind of name.
    fn start_node(&mut self, has_disk: bool) -> Option<HostId> {
        let size = self.control.cluster.filter(|_| !self.control.restarting)?;
        let letter = if has_disk { 'n' } else { 'x' };
        let is_free = |name: &String| self.nodes.running.values().all(|it| it.me.node != *name);
        let record = self.nodes.registered_record().filter(|_| has_disk).unwrap_or_default();
        let copies = record.tasks.iter().flat_map(|task| &task.copies);
        let names = copies.map(|copy| copy.node.clone());
        let mut names = names.chain((1..).map(|number| format!("{letter}{number}")));
        let name = names.find(is_free).unwrap_or_default();
        let (host, seed) = (self.new_host(), self.random.u64(..));
        let me = Member { host, node: name, address: String::new(), tls: false };
        let cluster =
            Cluster::new().min_nodes(size.nodes).failure_timeout(self.nodes.failure_timeout);

        let objects = self.store_for(has_disk.then_some(&me.node), seed);
        let node = Node::new(NodeSetup {
            me: me.clone(),
            cluster: size.placement.into_iter().fold(cluster, Cluster::placement),
            lease: self.nodes.lease(),
            plan: self.control.plan.clone(),
            store: self.shared_store(host, objects),
            seed,
        });
        self.log(format_args!("node {host} starts as {}", me.node));
        let process = Process {
            node,
            me,
            version: self.graph.version(),
            scheduled: false,
            alarm: None,
            frozen: None,
            supervises: false,
            leaving: false,
            generation: Generation::default(),
        };
        self.nodes.running.insert(host, process);
        self.open_router(Some(host));
        self.soon(500, Step::Node(host, NodeStep::Attend));
        Some(host)
    }

    fn shared_store(&self, host: HostId, objects: Arc<dyn Store>) -> Arc<SharedStore> {
        let (contents, conditions) = (self.nodes.registry.clone(), self.conditions.clone());

        Arc::new(SharedStore::new(
            objects,
            Arc::new(registry::Client { contents, host, conditions }),
        ))
    }

    /// The store after the run, with its registry if it has one.
    pub(super) fn store_at_rest(&self) -> Arc<dyn Store> {
        self.nodes.registry.lock().outages.clear();
        let objects = Arc::new(Folder::new(self.disk.clone(), 0));
        if self.control.cluster.is_some() { self.shared_store(HostId(0), objects) } else { objects }
    }

    /// Ends a node with all on it. Its links close after `delay`.
    fn remove_node(&mut self, host: HostId, delay: Duration) {
        if let Some(process) = self.nodes.running.remove(&host) {
            self.journals.end_life(&process.me.node);
            if self.journals.are_on_disks {
                self.at(self.now + Duration::from_millis(500), Step::Remedy(Remedy::RecallDisk));
            }
        }
        self.routers.close(Some(host));
        let replicas = self.replicas.iter().filter(|(_, it)| it.host == host).map(|(&id, _)| id);
        for id in replicas.collect::<Vec<_>>() {
            self.remove(id);
        }
        for (link, other) in self.nodes.links.of(host) {
            self.close(link, (host, other), delay);
        }
        if self.nodes.running.is_empty() && std::mem::take(&mut self.control.restarting) {
            self.log("the job has stopped, and starts again");
            self.start();
        }
    }

    pub(super) fn lose_all_nodes(&mut self) {
        for host in self.nodes.running.keys().copied().collect::<Vec<_>>() {
            self.remove_node(host, Duration::ZERO);
        }
    }

    /// Hands the node of a replica what that has said.
    pub(super) fn notify_node(&mut self, host: HostId, envelope: Envelope<Notification>) {
        let way = (Address::Replica(envelope.from), Address::Node(host));
        if let Some((arrival, _)) = self.network.send(way, false, self.now, &mut self.random) {
            self.at(
                arrival,
                Step::Node(host, NodeStep::Input(Box::new(NodeInput::Notification(envelope)))),
            );
        }
    }

    /// Hands `step` to a process's table of open requests. A frozen node takes it later.
    pub(super) fn tell_router(&mut self, process: Option<HostId>, step: RouterStep) {
        match process {
            Some(host) => self.step_node(host, NodeStep::Router(Box::new(step))),
            None => self.step_router(None, step),
        }
    }

    pub(super) fn step_node(&mut self, host: HostId, step: NodeStep) {
        let (now, lease) = (self.now + self.hosts[&host], self.nodes.lease());
        let Some(process) = self.nodes.running.get_mut(&host) else { return };
        match (step, &mut process.frozen) {
            (NodeStep::Thaw, frozen) => {
                let waiting = frozen.take().into_iter().flat_map(|(_, waiting)| waiting);
                for step in waiting {
                    self.step_node(host, step);
                }
            }
            (step, Some((_, waiting))) => waiting.push(step),
            (NodeStep::Input(input), None) if !self.nodes.links.admits(host, &input) => {}
            (NodeStep::Input(input), None) => match *input {
                NodeInput::Heard(_, _, message) if is_for_the_driver(&message) => match *message {
                    NodeMessage::Message(to, envelope) => {
                        self.hand(to, ReplicaInput::Message(envelope))
                    }
                    NodeMessage::TaskRequest(to, request) => {
                        self.hand(to, ReplicaInput::Request(request))
                    }
                    NodeMessage::Responses(all) => all
                        .into_iter()
                        .for_each(|it| self.step_router(Some(host), RouterStep::Hear(it))),
                    _ => {}
                },
                input => {
                    process.leaving |= matches!(input, NodeInput::Stop(_));
                    let effects = process.node.handle(input, now);
                    self.perform_for_node(host, effects);
                    self.step_node(host, NodeStep::Alarm);
                }
            },
            (NodeStep::Alarm, None) => {
                if !std::mem::replace(&mut process.scheduled, true) {
                    self.soon(200, Step::Node(host, NodeStep::Poll));
                }
            }
            (NodeStep::Poll, None) => {
                process.scheduled = false;
                let effects = process.node.poll(now);
                let deadline = process.node.deadline().map(|deadline| self.now + (deadline - now));
                if let Some(at) = super::sooner(&mut process.alarm, deadline, self.now) {
                    self.at(at, Step::Node(host, NodeStep::Alarm));
                }
                self.perform_for_node(host, effects);
            }
            (NodeStep::Attend, None) => {
                let members =
                    self.nodes.registry.lock().attend(&process.me, self.now, self.now + lease);
                let members = members.ok_or_else(|| internal::store_error("the registry is down"));
                self.step_node(host, NodeStep::Input(Box::new(NodeInput::Members(members))));
                self.at(self.now + lease / 8, Step::Node(host, NodeStep::Attend));
            }
            (NodeStep::Router(step), None) => self.step_router(Some(host), *step),
            (NodeStep::Dial(to), None) => self.dial(host, to),
        }
    }

    fn perform_for_node(&mut self, host: HostId, effects: Vec<NodeEffect>) {
        for effect in effects {
            let Some(process) = self.nodes.running.get_mut(&host) else { return };
            match effect {
                NodeEffect::Send(hosts, message) => {
                    for to in hosts {
                        self.send_afar(host, to, message.clone());
                    }
                }
                NodeEffect::Dial(member) => {
                    self.soon(500, Step::Node(host, NodeStep::Dial(member.host)))
                }
                NodeEffect::Cut(other) => self.cut(host, other),
                NodeEffect::Apply(record, deployment) => {
                    process.generation = record.generation;
                    self.apply(host, &record, &deployment);
                }
                NodeEffect::Deliver(to, input) => self.hand(to, input),
                NodeEffect::AskAgain(replicas) => {
                    self.step_router(Some(host), RouterStep::AskAgain(replicas))
                }
                NodeEffect::Kill(replica) => self.dismiss(replica),
                NodeEffect::Call(call) => {
                    let future = Box::pin(async { Outcome::Node(call.future.await) });
                    self.calls.start(Address::Node(host), true, future);
                }
                NodeEffect::Event(event @ Event::NodeLost { .. }) => {
                    self.log(format_args!("node {host}: {event}"))
                }
                // Every node hears of each event, and one should count it.
                NodeEffect::Event(event) if process.supervises => self.witness(&event),
                NodeEffect::ShowNodes(nodes) => process.supervises = nodes.supervisor == Some(host),
                NodeEffect::Done(outcome) => self.end_node(host, outcome),
                _ => {}
            }
        }
    }

    fn apply(&mut self, host: HostId, record: &Arc<JobRecord>, deployment: &Arc<Deployment>) {
        self.nodes.homes.extend(record.seats().map(|(_, seat)| (seat.replica, seat.host)));
        self.step_router(Some(host), RouterStep::Record(record.clone(), deployment.plan.clone()));
        self.pass_record(record, |it| it == host, Self::hand);
        self.adopt(record, deployment, |it| it == host);
        if record.supersedes(&self.control.record) {
            if self.control.record.tasks.is_empty() {
                self.arm();
            }
            let needs_two = record.needs_two_disks && !record.holds_output;
            self.nodes.with_two_disks.take_if(|_| !needs_two);
            if needs_two && record.tasks.iter().all(|task| task.copies.len() != 1) {
                self.nodes.with_two_disks = Some(record.generation);
            }
            self.observe(record.clone(), deployment);
        }
    }

    fn end_node(&mut self, host: HostId, outcome: Result<(), Error>) {
        let (leaving, record) = (self.nodes.running[&host].leaving, &self.control.record);
        let is_needed =
            |replica| self.replicas.get(&replica).is_some_and(|it| it.host == host && !it.zombie);
        let deserts = !record.stopped && record.seats().any(|(_, seat)| is_needed(seat.replica));
        let has_stopped_all =
            self.control.restarting && record.stopped && self.nodes.running[&host].supervises;
        match outcome {
            Ok(()) if deserts && !self.control.restarting => {
                self.require(Err(format!("node {host} left without handing over its replicas")));
            }
            // No node of the newer program was there. As a deploy would, another is started.
            Err(error)
                if self.nodes.running[&host].version < self.graph.version()
                    && error.to_string().contains("older version") =>
            {
                self.log(format_args!("node {host} ends: {error}"));
                self.at(self.now, Step::Remedy(Remedy::AddNode));
            }
            Ok(()) if leaving || self.control.restarting => {
                self.log(format_args!("node {host} has left"))
            }
            outcome => {
                let process = &self.nodes.running[&host];
                self.control.ended_in = process.supervises.then_some(process.generation);
                self.conclude(outcome);
            }
        }
        self.nodes.registry.lock().withdraw(host);
        // One that missed the stop would start the job again, perhaps with too few nodes to stop it.
        if has_stopped_all { self.lose_all_nodes() } else { self.remove_node(host, Duration::ZERO) }
    }
}
