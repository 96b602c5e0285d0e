//! The main loop of a node.

mod tenancy;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use standfast_replication::{Beat, HostId, Intent, JobRecord, Roster, Time};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::News;
use super::etcd::Etcd;
use super::handshake::Connected;
use super::joining::{Joined, attend};
use super::leadership::{Duty, Leadership};
use super::peers::Peers;
use super::wire::NodeMessage;
use crate::base::config::Cluster;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::event::Event;
use crate::driver::main_thread::MainThread;
use crate::driver::monitor::Nodes;
use crate::engine::coordinator::{Coordinator, Mandate, Request, Responder};
use crate::engine::replica::Deployment;
use crate::engine::store::{Saved, Store};

pub(super) struct Node<'a> {
    main: &'a mut MainThread,
    cluster: Cluster,
    me: HostId,
    etcd: Arc<Etcd>,
    lease: Option<i64>,
    store: Arc<dyn Store>,
    news: mpsc::UnboundedReceiver<News>,
    helpers: JoinSet<()>,
    peers: Peers,
    roster: Roster,
    /// The last beat that was sent, and when the next is due.
    beat: (Beat, Time),
    leader: Option<HostId>,
    leadership: Option<Leadership>,
    /// What this node has said to itself.
    echoes: VecDeque<NodeMessage>,
    record: Arc<JobRecord>,
    deployment: Option<Arc<Deployment>>,
    /// The application's requests. Each new supervisor is asked again.
    requests: BTreeMap<u64, (Request, Responder)>,
    last_request: u64,
    vitals_due: Time,
    leave_by: Option<Time>,
    outcome: Option<Result<()>>,
}

impl<'a> Node<'a> {
    pub(super) fn new(
        main: &'a mut MainThread,
        cluster: Cluster,
        joined: Joined,
        bulk_thread: Handle,
    ) -> Self {
        let Joined { me, handshake, listener, etcd, store } = joined;
        let ((sender, news), mut helpers) = (mpsc::unbounded_channel(), JoinSet::new());
        helpers.spawn(handshake.clone().listen(listener, sender.clone()));
        helpers.spawn(attend(etcd.clone(), me.clone(), sender.clone()));
        let (host, timeout) = (me.host, cluster.failure_timeout);
        main.plan.graph.ports.iter().for_each(|port| port.configure(&main.plan.config));
        Self {
            peers: Peers::new((me, handshake), main.shared.clone(), sender, bulk_thread, timeout),
            roster: Roster::new(host, timeout),
            main,
            cluster,
            me: host,
            etcd,
            lease: None,
            store,
            news,
            helpers,
            beat: Default::default(),
            leader: None,
            leadership: None,
            echoes: VecDeque::new(),
            record: Arc::default(),
            deployment: None,
            requests: BTreeMap::new(),
            last_request: 0,
            vitals_due: Time(0),
            leave_by: None,
            outcome: None,
        }
    }

    pub(super) async fn run(mut self) -> Result<()> {
        self.main.workers.spawn_missing(1)?;
        self.show();
        let outcome = loop {
            self.step().await;
            match self.outcome.take() {
                Some(outcome) => break outcome,
                None => self.wait().await,
            }
        };
        self.helpers.abort_all();
        // A job that is dropped says no goodbye, like a process that dies.
        let is_dropped = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Stopped);
        if let Some(lease) = self.lease.filter(|_| !is_dropped) {
            self.etcd.withdraw(lease).await;
        }
        outcome
    }

    fn now(&self) -> Time {
        self.main.shared.clock.now()
    }

    fn end(&mut self, outcome: Result<()>) {
        self.outcome.get_or_insert(outcome);
    }

    async fn wait(&mut self) {
        let others =
            [self.roster.deadline(), self.leadership.as_ref().and_then(Leadership::deadline)];
        let until = others
            .into_iter()
            .flatten()
            .fold(self.beat.1.min(self.main.workers.deadline()), Time::min);
        let finished = OptionFuture::from(self.leadership.as_mut().map(Leadership::next));
        tokio::select! {
            Some(news) = self.news.recv() => self.take_news(news),
            Some(command) = self.main.queue.recv() => self.take_command(command),
            Some(Some(finished)) = finished => self.leadership.as_mut().map_or((), |it| it.finish(finished)),
            () = tokio::time::sleep_until(self.main.shared.clock.instant(until)) => {}
        }
        // Whatever else has come is taken first, so that one swap answers all of it.
        for _ in 0..256 {
            let (news, command) = (self.news.try_recv().ok(), self.main.queue.try_recv().ok());
            if news.is_none() && command.is_none() {
                break;
            }
            news.into_iter().for_each(|news| self.take_news(news));
            command.into_iter().for_each(|command| self.take_command(command));
        }
    }

    /// Does all that is due.
    async fn step(&mut self) {
        let now = self.now();
        self.roster.expire(now).into_iter().for_each(|host| self.lose(host));
        self.peers.dial(now);
        self.watch(now);
        while self.outcome.is_none() {
            self.elect();
            while let Some(message) = self.echoes.pop_front() {
                self.hear(self.me, message);
            }
            let duties = self.leadership.as_mut().map(Leadership::poll).unwrap_or_default();
            if duties.is_empty() {
                break;
            }
            for duty in duties {
                self.perform(duty).await;
            }
        }
    }

    /// Takes or gives up the office as the roster says, and tells the others of any change.
    fn elect(&mut self) {
        let now = self.now();
        if self.leadership.is_some() && self.roster.should_resign(now) {
            self.resign();
        }
        if self.leadership.is_none() && self.roster.bid(now) {
            let hosts = self.roster.hosts(now);
            let mandate = Mandate {
                may_restart: self.roster.share(now).is_gt(),
                may_found: hosts.len() >= self.cluster.min_nodes,
                placement: Some(self.cluster.placement.protocol()),
                is_alive: Arc::new(move |seat| hosts.contains(&seat.host)),
            };
            let coordinator = Coordinator::new(
                self.main.plan.clone(),
                self.store.clone(),
                fastrand::u64(..),
                Some(mandate),
            );
            self.leadership = Some(Leadership::new(coordinator, self.main.shared.clone()));
        }
        if let Some(leadership) = &mut self.leadership {
            leadership.survey(self.roster.hosts(now), self.roster.intents());
        }
        self.send_beat();
        self.follow();
    }

    fn resign(&mut self) {
        self.leadership = None;
        self.roster.resign(self.now());
    }

    fn send_beat(&mut self) {
        let (beat, now) = (self.roster.beat(), self.now());
        if beat != self.beat.0 || now >= self.beat.1 {
            self.tell(self.peers.linked(), NodeMessage::Beat(beat.clone()));
            self.beat = (beat, now + self.roster.period());
        }
    }

    fn follow(&mut self) {
        let leader = self.roster.leader();
        if std::mem::replace(&mut self.leader, leader) != leader {
            self.show();
            if let Some(node) = leader.and_then(|leader| self.peers.names().remove(&leader)) {
                self.announce(Event::Supervising { node });
                self.repeat_to_leader();
            }
        }
    }

    fn show(&self) {
        self.main.shared.board.show_nodes(Nodes {
            me: self.me,
            names: self.peers.names(),
            supervisor: self.leader,
        });
    }

    fn announce(&self, event: Event) {
        self.main.bus.announce(event, self.now());
    }

    fn tell(&mut self, hosts: impl IntoIterator<Item = HostId>, message: NodeMessage) {
        let hosts: Vec<_> = hosts.into_iter().collect();
        if let Err(error) = self.main.shared.mesh.tell(hosts.iter().copied(), &message) {
            match message.failing_with(error.clone()) {
                Some(message) => self.tell(hosts, message),
                None => self.end(Err(error)),
            }
        } else if hosts.contains(&self.me) {
            self.echoes.push_back(message);
        }
    }

    fn everyone(&self) -> Vec<HostId> {
        self.peers.linked().into_iter().chain([self.me]).collect()
    }

    async fn perform(&mut self, duty: Duty) {
        match duty {
            Duty::Lead(term) => {
                self.roster.lead(term);
                self.send_beat();
                self.follow();
            }
            Duty::Tell(host, message) => self.tell([host], message),
            Duty::TellAll(message) => self.tell(self.everyone(), message),
            Duty::Resign => self.resign(),
            // A supervisor that was replaced without knowing it must not end the job.
            Duty::End(Err(_)) if !self.etcd.is_unchanged().await => self.resign(),
            Duty::End(outcome) => self.dissolve(outcome).await,
        }
    }

    /// Ends the job here, and on the nodes that are to end with it.
    async fn dissolve(&mut self, outcome: Result<()>) {
        let intents: BTreeMap<_, _> = self.roster.intents().collect();
        // If it stopped only because all were leaving, one that has come since starts it again.
        let deserted = intents[&self.me] == Intent::Leave
            && !intents.values().any(|it| *it == Intent::StopAll);
        let stays =
            |host: &HostId| deserted && outcome.is_ok() && intents.get(host) == Some(&Intent::Stay);
        let mut hosts = self.peers.linked();
        hosts.retain(|host| !stays(host));
        self.tell(hosts.clone(), NodeMessage::Vitals(self.main.shared.board.vitals(|_, _| true)));
        self.tell(hosts.clone(), NodeMessage::Over(outcome.clone()));
        // Closing first could lose those words.
        let parted = async {
            while !hosts.is_empty()
                && let Some(news) = self.news.recv().await
            {
                hosts.retain(|host| !matches!(&news, News::Broken(broken, _) if broken == host));
            }
        };
        let _ = tokio::time::timeout(Duration::from_secs(2), parted).await;
        if outcome.is_ok()
            && let Err(error) = Saved::deposit(&*self.store).await
        {
            tracing::warn!(%error, "the job record stays in etcd alone");
        }
        self.end(outcome);
    }

    fn take_news(&mut self, news: News) {
        let now = self.now();
        match news {
            News::Members(Ok((lease, members))) => {
                self.lease = Some(lease);
                self.peers.list(members);
                self.roster.registered(Some(self.peers.count()));
                self.show();
            }
            News::Members(Err(error)) => {
                self.roster.registered(None);
                self.announce(Event::Retrying { task: None, error: error.to_string() });
            }
            News::Connected(connected) => self.link(connected),
            News::Missed(host, miss) => {
                match self.peers.missed(host, miss, self.etcd.lease_time, now) {
                    Some(error) if !self.main.has_started() => self.end(Err(error)),
                    Some(error) => {
                        self.announce(Event::Retrying { task: None, error: error.to_string() })
                    }
                    None => {}
                }
            }
            News::Heard(host, link, message) if self.peers.is_current(host, link) => {
                self.hear(host, *message)
            }
            News::Broken(host, link) if self.peers.is_current(host, link) => self.lose(host),
            News::Heard(..) | News::Broken(..) => {}
        }
    }

    fn link(&mut self, connected: Connected) {
        let (host, node) = (connected.host, connected.node.clone());
        // The supervisor has to see the loss, or it would not repeat what the old link dropped.
        self.lose(host);
        self.elect();
        self.peers.link(connected);
        self.show();
        self.announce(Event::NodeJoined { node });
        self.tell([host], NodeMessage::Beat(self.roster.beat()));
        let briefing = self.leadership.as_ref().map(Leadership::briefing).into_iter().flatten();
        briefing.for_each(|message| self.tell([host], message));
        self.reconnect(|seat| seat.host == host);
    }

    fn lose(&mut self, host: HostId) {
        self.roster.lose(host);
        if let Some(node) = self.peers.cut(host) {
            self.announce(Event::NodeLost { node });
        }
    }

    fn hear(&mut self, from: HostId, message: NodeMessage) {
        match message {
            NodeMessage::Beat(beat) => {
                self.roster.hear(from, beat, self.now());
                self.follow();
            }
            NodeMessage::Over(outcome) if self.roster.obeys(from) => {
                if outcome.is_ok() {
                    self.main.start();
                }
                self.end(outcome);
            }
            NodeMessage::Notification(_)
            | NodeMessage::Dead(..)
            | NodeMessage::Request(..)
            | NodeMessage::Cancel(_) => {
                self.leadership
                    .iter_mut()
                    .zip([message])
                    .for_each(|(leadership, message)| leadership.hear(from, message));
            }
            message => self.obey(from, message),
        }
    }

    /// A node that cannot hand over must not stay for ever.
    fn check_leave(&mut self, now: Time) {
        if self.leave_by.is_some() && self.leader.is_none() && self.main.shared.addresses.is_empty()
        {
            self.end(Ok(()));
        } else if self.leave_by.is_some_and(|by| now >= by) {
            let limit = self.main.plan.config.stop_timeout;
            let message = format!(
                "this node could not hand over its tasks, or stop the job, within {limit:?}"
            );
            self.end(Err(Error::new(ErrorKind::Timeout, message)));
        }
    }
}
