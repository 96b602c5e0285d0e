//! The main loop of a node: it feeds the pure [`Node`], and does what that asks for.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use standfast_replication::{HostId, Time};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::handshake::{Connected, Handshake};
use super::joining::{Joined, attend};
use super::mesh::Pump;
use crate::base::config::Cluster;
use crate::base::error::{Error, Result};
use crate::base::event::Event;
use crate::driver::Command;
use crate::driver::clocks::Clocks;
use crate::driver::main_thread::MainThread;
use crate::engine::coordinator::CoordinatorInput;
use crate::engine::node::{Member, Node, NodeEffect, NodeInput, NodeMessage, NodeReply, NodeSetup};

/// Ends the loop, with the job's outcome.
type Step = std::result::Result<(), Result<()>>;
/// Unbounded in form only: the protocol bounds what peers say, and the handshake who connects.
type Queue<T> = (mpsc::UnboundedSender<T>, mpsc::UnboundedReceiver<T>);

pub(super) struct Runner<'a> {
    main: &'a mut MainThread,
    node: Node,
    me: HostId,
    handshake: Arc<Handshake>,
    inputs: Queue<NodeInput>,
    connections: Queue<Connected>,
    calls: FuturesUnordered<BoxFuture<'static, NodeReply>>,
    /// Listening, attending and dialling. They end when this is dropped.
    helpers: JoinSet<()>,
    bulk_thread: Handle,
    failure_timeout: Duration,
    last_link: u64,
    clocks: Clocks,
}

impl<'a> Runner<'a> {
    pub(super) fn new(
        main: &'a mut MainThread,
        cluster: Cluster,
        joined: Joined,
        bulk_thread: Handle,
    ) -> Self {
        let Joined { me, handshake, listener, etcd, store } = joined;
        let (inputs, connections) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        main.shared.mesh.introduce(me.host);
        let mut helpers = JoinSet::new();
        helpers.spawn(handshake.clone().listen(listener, connections.0.clone()));
        helpers.spawn(attend(etcd.clone(), me.clone(), inputs.0.clone()));
        let (plan, lease, seed) = (main.plan.clone(), etcd.lease_time, fastrand::u64(..));
        Self {
            me: me.host,
            failure_timeout: cluster.failure_timeout,
            node: Node::new(NodeSetup { me, cluster, lease, plan, store, seed }),
            main,
            handshake,
            inputs,
            connections,
            calls: FuturesUnordered::new(),
            helpers,
            bulk_thread,
            last_link: 0,
            clocks: Clocks::default(),
        }
    }

    pub(super) async fn run(mut self) -> Result<()> {
        self.main.workers.spawn_missing(1)?;
        loop {
            if let Err(outcome) = async {
                self.step()?;
                self.wait().await
            }
            .await
            {
                return outcome;
            }
        }
    }

    fn step(&mut self) -> Step {
        let now = self.main.shared.clock.now();
        while self.helpers.try_join_next().is_some() {}
        if self.clocks.is_due(now) {
            self.correct_clock(now);
            self.tell_time(self.node.linked())?;
            self.handle(NodeInput::Ailing(self.main.plan.graph.budget.trouble().is_some()))?;
        }
        for stuck in self.main.workers.watch(now) {
            self.main.workers.spawn_missing(1).map_err(Err)?;
            self.main.bus.announce(Event::ThreadAbandoned { task: stuck.task }, now);
            self.handle(NodeInput::Stuck(stuck.replicas, stuck.culprit))?;
        }
        self.node.poll(now).into_iter().try_for_each(|effect| self.perform(effect))
    }

    fn correct_clock(&mut self, now: Time) {
        let wrong =
            self.clocks.correct(&self.main.plan.graph.wall, (self.me, Clocks::system()), now);
        self.main.shared.board.show_clocks(wrong);
    }

    fn tell_time(&self, hosts: Vec<HostId>) -> Step {
        self.main.shared.mesh.tell(hosts, &NodeMessage::Clock(Clocks::system())).map_err(Err)
    }

    async fn wait(&mut self) -> Step {
        let tick = self.main.workers.deadline();
        let until = self.node.deadline().map_or(tick, |deadline| deadline.min(tick));
        tokio::select! {
            Some(input) = self.inputs.1.recv() => self.handle(input)?,
            Some(connected) = self.connections.1.recv() => self.link(connected)?,
            Some(command) = self.main.queue.recv() => self.take_command(command)?,
            Some(reply) = self.calls.next() => self.handle(NodeInput::Reply(reply))?,
            () = tokio::time::sleep_until(self.main.shared.clock.instant(until)) => {}
        }
        for _ in 0..256 {
            let (input, command) = (self.inputs.1.try_recv().ok(), self.main.queue.try_recv().ok());
            if input.is_none() && command.is_none() {
                break;
            }
            input.map_or(Ok(()), |input| self.handle(input))?;
            command.map_or(Ok(()), |command| self.take_command(command))?;
        }
        Ok(())
    }

    fn take_command(&mut self, command: Command) -> Step {
        self.handle(match command {
            Command::Coordinator(CoordinatorInput::Notification(it)) => NodeInput::Notification(it),
            Command::Coordinator(CoordinatorInput::Request(request, responder)) => {
                NodeInput::Request(request, responder)
            }
            Command::Coordinator(_) => return Ok(()),
            Command::Stop(intent) => NodeInput::Stop(intent),
            Command::Abandon => return Err(Err(Error::stopped())),
        })
    }

    fn link(&mut self, connected: Connected) -> Step {
        self.last_link += 1;
        let (host, link, node) = (connected.host, self.last_link, connected.node.clone());
        let (shared, inputs) = (self.main.shared.clone(), self.inputs.0.clone());
        let pump = Pump { shared, inputs, host, link, failure_timeout: self.failure_timeout };
        pump.start(connected, &self.bulk_thread);
        // Before any job record, so that no task starts under a wrong clock.
        self.tell_time(vec![host])?;
        self.handle(NodeInput::Linked(host, link, node))
    }

    fn handle(&mut self, input: NodeInput) -> Step {
        let now = self.main.shared.clock.now();
        if let NodeInput::Heard(host, _, message) = &input
            && let NodeMessage::Clock(reading) = **message
        {
            self.clocks.hear(*host, reading, now);
            self.correct_clock(now);
            return Ok(());
        }
        let effects = self.node.handle(input, now);
        effects.into_iter().try_for_each(|effect| self.perform(effect))
    }

    fn perform(&mut self, effect: NodeEffect) -> Step {
        let shared = &self.main.shared;
        match effect {
            NodeEffect::Send(hosts, message) => shared.mesh.tell(hosts, &message).map_err(Err)?,
            NodeEffect::SendVitals(hosts, fences) => {
                let all = shared
                    .board
                    .vitals(|task, it| fences.get(&task).is_some_and(|&from| from <= it.fence));
                shared.mesh.tell(hosts, &NodeMessage::Vitals(all)).map_err(Err)?;
            }
            NodeEffect::Dial(member) => self.dial(member),
            NodeEffect::Cut(host) => shared.mesh.cut(host),
            NodeEffect::Apply(record, deployment) => {
                shared.mesh.route(&record);
                self.main.workers.apply(&record, &deployment, Some(self.me));
            }
            NodeEffect::Deliver(to, input) => shared.deliver(to, input),
            NodeEffect::AskAgain(replicas) => shared.router.ask_again(&replicas),
            NodeEffect::Kill(replica) => shared.kill(replica),
            NodeEffect::Call(call) => self.calls.push(shared.start(call)),
            NodeEffect::Event(event) => self.main.bus.announce(event, shared.clock.now()),
            NodeEffect::ShowNodes(nodes) => shared.board.show_nodes(nodes),
            NodeEffect::ShowVitals(all) => {
                for (task, vitals) in all {
                    shared.board.update(task, vitals.fence, |known| *known = vitals);
                }
            }
            NodeEffect::Started => self.main.start(),
            NodeEffect::Done(outcome) => return Err(outcome),
        }
        Ok(())
    }

    fn dial(&mut self, member: Member) {
        let (handshake, inputs, connections) =
            (self.handshake.clone(), self.inputs.0.clone(), self.connections.0.clone());
        self.helpers.spawn(async move {
            match handshake.dial(&member).await {
                Ok(connected) => drop(connections.send(connected)),
                Err(miss) => drop(inputs.send(NodeInput::Missed(member.host, miss))),
            }
        });
    }
}
