//! What every part of a node works with, and what they want done.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use standfast_replication::{CheckpointId, Fence, HostId, JobRecord, ReplicaId, TaskId, Time};

use super::message::{Member, NodeMessage};
use crate::base::error::{Error, Result};
use crate::base::event::Event;
use crate::engine::coordinator::StoreReply;
use crate::engine::replica::{Call, Deployment, ReplicaInput, Vitals};

/// The nodes of a cluster that this one knows of.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Nodes {
    /// This one.
    pub me: HostId,
    /// The name of each.
    pub names: BTreeMap<HostId, String>,
    /// Those that this one has a link to.
    pub linked: Vec<HostId>,
    /// The one that supervises, if this one hears it.
    pub supervisor: Option<HostId>,
}

/// What a node wants done, in this order.
#[derive(Debug)]
pub enum NodeEffect {
    /// Send a message on the links to these nodes.
    Send(Vec<HostId>, NodeMessage),
    /// Send these nodes the vitals of these tasks, each unless it is from before its fence.
    SendVitals(Vec<HostId>, BTreeMap<TaskId, Fence>),
    /// Try to link to a member. The outcome is `Linked` or `Missed`.
    Dial(Member),
    /// Close the link to a node.
    Cut(HostId),
    /// End the replicas here that this record does not name, send it to the others, and start
    /// those that it is the first to put here.
    Apply(Arc<JobRecord>, Arc<Deployment>),
    /// Hand a replica here an input.
    Deliver(ReplicaId, ReplicaInput),
    /// Requests for these replicas, or their answers, may have been lost.
    AskAgain(Vec<ReplicaId>),
    /// End a replica here.
    Kill(ReplicaId),
    /// Run a call.
    Call(Call<NodeReply>),
    /// Tell the application.
    Event(Event),
    /// Put this on the monitor's board.
    ShowNodes(Nodes),
    /// And this.
    ShowVitals(Vec<(TaskId, Vitals)>),
    /// The job is running.
    Started,
    /// The job is over for this node.
    Done(Result<()>),
}

/// The outcome of a call.
#[derive(Debug)]
pub struct NodeReply(pub(super) Returned);

/// A number is that of the leadership which made the call.
#[derive(Debug)]
pub(super) enum Returned {
    Store(u64, StoreReply),
    /// The error that ends the job, unless a rival may have taken the job over.
    Confirmed(u64, Option<Error>),
    Warmed(CheckpointId, Result<bool>),
    /// A call whose outcome nobody needs.
    Done,
    Deposited,
}

pub(super) struct NodeContext {
    pub(super) me: HostId,
    pub(super) now: Time,
    /// The node that supervises, which may be this one.
    pub(super) leader: Option<HostId>,
    /// What this node has said to itself.
    echoes: VecDeque<NodeMessage>,
    effects: Vec<NodeEffect>,
}

impl NodeContext {
    pub(super) fn new(me: HostId) -> Self {
        Self { me, now: Time(0), leader: None, echoes: VecDeque::new(), effects: Vec::new() }
    }

    pub(super) fn push(&mut self, effect: NodeEffect) {
        self.effects.push(effect);
    }

    pub(super) fn take_effects(&mut self) -> Vec<NodeEffect> {
        std::mem::take(&mut self.effects)
    }

    pub(super) fn call(&mut self, call: impl Future<Output = Returned> + Send + 'static) {
        let future = Box::pin(async { NodeReply(call.await) });
        self.push(NodeEffect::Call(Call { blocking: true, is_urgent: false, future }));
    }

    pub(super) fn tell(&mut self, hosts: impl IntoIterator<Item = HostId>, message: NodeMessage) {
        let mut hosts = Vec::from_iter(hosts);
        if hosts.extract_if(.., |host| *host == self.me).count() > 0 {
            self.echoes.push_back(message.clone());
        }
        if !hosts.is_empty() {
            self.push(NodeEffect::Send(hosts, message));
        }
    }

    /// Without a supervisor this is lost, so it has to be repeated to each new one.
    pub(super) fn tell_leader(&mut self, message: NodeMessage) {
        self.tell(self.leader, message);
    }

    pub(super) fn next_echo(&mut self) -> Option<NodeMessage> {
        self.echoes.pop_front()
    }
}
