//! Keeping a link to every other member.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use standfast_replication::{HostId, Time};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::News;
use super::etcd::Member;
use super::handshake::{Connected, Handshake, Miss};
use super::mesh::Pump;
use crate::base::error::Error;
use crate::driver::Shared;

#[derive(Default)]
struct Dialling {
    under_way: bool,
    next: Time,
    refused_since: Option<Time>,
}

pub(super) struct Peers {
    me: Member,
    handshake: Arc<Handshake>,
    shared: Arc<Shared>,
    news: mpsc::UnboundedSender<News>,
    bulk_thread: Handle,
    failure_timeout: Duration,
    members: Vec<Member>,
    /// Each link's number, and the name of its node.
    links: BTreeMap<HostId, (u64, String)>,
    last_link: u64,
    dialling: BTreeMap<HostId, Dialling>,
    dials: JoinSet<()>,
}

impl Peers {
    pub(super) fn new(
        (me, handshake): (Member, Arc<Handshake>),
        shared: Arc<Shared>,
        news: mpsc::UnboundedSender<News>,
        bulk_thread: Handle,
        failure_timeout: Duration,
    ) -> Self {
        let (members, links, dialling, dials) = Default::default();
        Self {
            me,
            handshake,
            shared,
            news,
            bulk_thread,
            failure_timeout,
            members,
            links,
            last_link: 0,
            dialling,
            dials,
        }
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

    pub(super) fn dial(&mut self, now: Time) {
        while self.dials.try_join_next().is_some() {}
        for member in self.members.iter().filter(|it| it.host < self.me.host) {
            let dialling = self.dialling.entry(member.host).or_default();
            if dialling.under_way || now < dialling.next || self.links.contains_key(&member.host) {
                continue;
            }
            (dialling.under_way, dialling.next) = (true, now + self.failure_timeout / 5);
            let (handshake, news, member) =
                (self.handshake.clone(), self.news.clone(), member.clone());
            self.dials.spawn(async move {
                let missed = |miss| News::Missed(member.host, miss);
                let _ =
                    news.send(handshake.dial(&member).await.map_or_else(missed, News::Connected));
            });
        }
    }

    /// Returns why the node can never be reached, once that is certain. A refusal is not at first:
    /// the member may be dead, and its address another's, until its lease runs out.
    pub(super) fn missed(
        &mut self,
        host: HostId,
        miss: Miss,
        lease_time: Duration,
        now: Time,
    ) -> Option<Error> {
        let dialling = self.dialling.get_mut(&host)?;
        dialling.under_way = false;
        let error = match miss {
            Miss::Absent => dialling.refused_since.take().and(None),
            Miss::Mismatch(error) => Some(error),
            Miss::Refused(error) => (now - *dialling.refused_since.get_or_insert(now)
                > lease_time * 3 / 2)
                .then_some(error),
        };
        error.inspect(|_| dialling.next = now + Duration::from_secs(1))
    }

    pub(super) fn link(&mut self, connected: Connected) {
        let host = connected.host;
        self.last_link += 1;
        self.links.insert(host, (self.last_link, connected.node.clone()));
        self.dialling.remove(&host);
        let (shared, news) = (self.shared.clone(), self.news.clone());
        let pump = Pump {
            shared,
            news,
            host,
            link: self.last_link,
            failure_timeout: self.failure_timeout,
        };
        pump.start(connected, &self.bulk_thread);
    }

    /// Returns the node's name, if there was a link to it.
    pub(super) fn cut(&mut self, host: HostId) -> Option<String> {
        self.shared.mesh.cut(host);
        self.links.remove(&host).map(|(_, node)| node)
    }
}
