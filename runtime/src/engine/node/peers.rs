//! Keeping a link to every other member. Of two nodes, the younger dials.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use standfast_replication::{HostId, Time};

use super::context::{NodeContext, NodeEffect};
use super::message::Member;
use crate::base::error::{Error, ErrorKind};

/// Why dialling came to nothing.
#[derive(Debug)]
pub enum Miss {
    /// Nobody answered, or not the node that was meant.
    Absent,
    /// Somebody answered, and then the handshake failed.
    Refused(Error),
    /// The node runs something else.
    Mismatch(Error),
}

#[derive(Default)]
struct Dialling {
    under_way: bool,
    next: Time,
    refused_since: Option<Time>,
    /// When to say next that the member does not answer.
    complain_at: Option<Time>,
}

pub(super) struct Peers {
    me: Member,
    /// The least time between two attempts to reach a member.
    period: Duration,
    /// How long a dead member stays listed.
    lease: Duration,
    members: Vec<Member>,
    /// Each link's number, and the name of its node.
    links: BTreeMap<HostId, (u64, String)>,
    dialling: BTreeMap<HostId, Dialling>,
}

impl Peers {
    pub(super) fn new(me: Member, failure_timeout: Duration, lease: Duration) -> Self {
        let (members, links, dialling) = Default::default();
        Self { me, period: failure_timeout / 5, lease, members, links, dialling }
    }

    pub(super) fn youngest(&self) -> HostId {
        self.members.iter().map(|it| it.host).fold(self.me.host, Ord::max)
    }

    pub(super) fn list(&mut self, members: Vec<Member>) {
        self.dialling.retain(|host, _| members.iter().any(|member| member.host == *host));
        self.members = members;
    }

    /// How many nodes there are. A node that was restarted is listed twice for a while.
    pub(super) fn count(&self) -> usize {
        self.names().into_values().collect::<BTreeSet<_>>().len()
    }

    pub(super) fn names(&self) -> BTreeMap<HostId, String> {
        let listed = self.members.iter().chain([&self.me]).map(|it| (it.host, it.node.clone()));
        listed.chain(self.links.iter().map(|(&host, (_, node))| (host, node.clone()))).collect()
    }

    pub(super) fn linked(&self) -> Vec<HostId> {
        self.links.keys().copied().collect()
    }

    pub(super) fn is_current(&self, host: HostId, link: u64) -> bool {
        self.links.get(&host).is_some_and(|(current, _)| *current == link)
    }

    pub(super) fn dial(&mut self, cx: &mut NodeContext) {
        for member in self.members.iter().filter(|it| it.host < self.me.host) {
            let dialling = self.dialling.entry(member.host).or_default();
            if !dialling.under_way
                && cx.now >= dialling.next
                && !self.links.contains_key(&member.host)
            {
                (dialling.under_way, dialling.next) = (true, cx.now + self.period);
                cx.push(NodeEffect::Dial(member.clone()));
            }
        }
    }

    /// Returns why the node can never be reached, once that is certain. A refusal is not at first:
    /// the member may be dead, and its address another's, until its lease runs out.
    pub(super) fn missed(&mut self, host: HostId, miss: Miss, now: Time) -> Option<Error> {
        let dialling = self.dialling.get_mut(&host)?;
        dialling.under_way = false;
        let error = match miss {
            Miss::Absent => dialling.refused_since.take().and(None),
            Miss::Mismatch(error) => Some(error),
            Miss::Refused(error) => (now - *dialling.refused_since.get_or_insert(now)
                > self.lease * 3 / 2)
                .then_some(error),
        };
        error.inspect(|_| dialling.next = now + Duration::from_secs(1))
    }

    /// What to say of a member that has been out of reach for longer than a dead one is listed.
    pub(super) fn complaint(&mut self, host: HostId, now: Time) -> Option<Error> {
        let due = self.dialling.get_mut(&host)?.complain_at.get_or_insert(now + 2 * self.lease);
        let Member { node, address, .. } =
            self.members.iter().find(|it| it.host == host && now >= *due)?;
        *due = now + Duration::from_secs(1);
        let message = format!("node `{node}` is alive in etcd, but does not answer at {address}");
        Some(Error::new(ErrorKind::Timeout, message))
    }

    pub(super) fn link(&mut self, host: HostId, link: u64, node: String) {
        self.links.insert(host, (link, node));
        self.dialling.remove(&host);
    }

    /// Returns the node's name, if there was a link to it.
    pub(super) fn unlink(&mut self, host: HostId) -> Option<String> {
        self.links.remove(&host).map(|(_, node)| node)
    }
}
