//! Striking faults, one after another, and aiming them at the narrow moments.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;
use standfast::internal::{self, CoordinatorInput, JobRequest, NodeInput, Packet, ReplicaInput};
use standfast_replication::{HostId, ReplicaId, TaskId, Time};

use super::cluster::NodeStep;
use super::journals::ONLY;
use super::network::Address;
use super::routers::RouterStep;
use super::{Remedy, Step, World};
use crate::Scenario;
use crate::scenario::{Fault, Kind, Moment};

/// A fault whose moment does not come within this long strikes anyway.
const LONGEST_WAIT: Duration = Duration::from_millis(25);

pub(super) struct Director<'a> {
    faults: &'a [Fault],
    next: usize,
    /// Whether the next fault is still waiting for its moment.
    waiting: bool,
    /// The task that the moment was about.
    aim: Option<TaskId>,
    pub(super) last_strike: Time,
}

impl<'a> Director<'a> {
    pub(super) fn new(scenario: &'a Scenario) -> Self {
        Self { faults: &scenario.faults, next: 0, waiting: false, aim: None, last_strike: Time(0) }
    }

    pub(super) fn is_calm(&self) -> bool {
        self.faults.is_empty()
    }
}

impl World<'_> {
    pub(super) fn arm(&mut self) {
        let Some(fault) = self.director.faults.get(self.director.next) else { return };
        (self.director.waiting, self.director.aim) = (fault.during.is_some(), None);
        let wait = fault.after + if self.director.waiting { LONGEST_WAIT } else { Duration::ZERO };
        self.at(self.now + wait, Step::Strike(self.director.next));
    }

    pub(super) fn cue(&mut self, moment: Moment, task: Option<TaskId>) {
        let fault = self.director.faults.get(self.director.next);
        let Some(fault) = fault.filter(|it| self.director.waiting && it.during == Some(moment))
        else {
            return;
        };
        (self.director.waiting, self.director.aim) = (false, task);
        self.at(self.now + fault.after, Step::Strike(self.director.next));
    }

    pub(super) fn watch_conditions(&mut self) {
        let mut now = self.conditions.now();
        let (committing, violation) = (std::mem::take(&mut now.committing), now.violation.take());
        drop(now);
        self.require(violation.map_or(Ok(()), Err));
        if committing {
            // Sinks come last.
            self.cue(Moment::Commit, self.control.record.tasks.len().checked_sub(1).map(TaskId));
        }
    }

    pub(super) fn strike(&mut self, index: usize) {
        if index != self.director.next {
            return;
        }
        let fault = &self.director.faults[index];
        self.director.next += 1;
        self.director.last_strike = self.now;
        let victim = self.victim(fault);
        let backs_up = self.journals.are_on_disks && fault.kind != Kind::LoseDisk;
        if backs_up {
            self.back_up_disks();
        }
        if let Some(what) = victim.and_then(|victim| self.inflict(fault, victim)) {
            self.summary.faults += 1;
            self.log(format_args!("FAULT {what}"));
        }
        self.arm();
    }

    /// The primary of the task to strike, if it is running.
    fn victim(&mut self, fault: &Fault) -> Option<ReplicaId> {
        let tasks = &self.control.record.tasks;
        let primaries =
            tasks.iter().filter_map(|task| Some((task, self.replicas.get(&task.primary.replica)?)));
        let aim = self.director.aim.filter(|_| self.random.u8(..4) > 0);
        let suits = primaries.filter(|(_, it)| match &fault.task {
            Some(name) => it.name().operator() == name,
            None => aim.is_none_or(|aim| aim == it.task),
        });
        // A job that cannot roll back would mostly just end, which shows little.
        let spares =
            self.control.plan.dreads_rollback() && fault.task.is_none() && self.random.u8(..20) > 0;
        let fatal = matches!(fault.kind, Kind::Kill | Kind::Panic | Kind::Suspect | Kind::LoseNode);
        let is_last = |task: &standfast_replication::TaskRecord| {
            task.in_sync.is_empty() && !task.protection().journal
        };
        let fit = suits.filter(|(task, it)| !(it.zombie || spares && fatal && is_last(task)));
        let fit: Vec<_> = fit.map(|(task, _)| task.primary.replica).collect();
        self.random.choice(fit).filter(|_| self.control.is_running())
    }

    /// Returns what was done, if anything could be.
    fn inflict(&mut self, fault: &Fault, victim: ReplicaId) -> Option<String> {
        let (name, until) = (self.replicas[&victim].name(), self.now + fault.lasts);
        let (task, host) = (self.replicas[&victim].task, self.replicas[&victim].host);
        let lasts = fault.lasts;
        Some(match fault.kind {
            Kind::Hang
            | Kind::ResetLink
            | Kind::Partition
            | Kind::Delay
            | Kind::LoseSupervisor
            | Kind::LoseNode
            | Kind::DrainNode
            | Kind::AddNode
            | Kind::FailRegistry
            | Kind::FailJournal
            | Kind::MoveJournals
                if self.control.cluster.is_some() =>
            {
                self.inflict_on_node(fault, victim)?
            }
            Kind::LoseNode
            | Kind::DrainNode
            | Kind::AddNode
            | Kind::FailRegistry
            | Kind::MoveJournals => return None,
            Kind::FailJournal => {
                self.journals.platter(ONLY)?.lock().fails_syncs = true;
                "a sync of the journal fails".to_owned()
            }
            Kind::Kill => {
                self.kill(victim);
                format!("the primary of {name} is killed")
            }
            Kind::KillStandby => {
                let followers: Vec<_> = self.control.record.tasks[task.0].seats().skip(1).collect();
                let standby = self.random.choice(followers)?;
                self.kill(standby.replica);
                format!("a follower of {name} is killed")
            }
            Kind::Panic => {
                self.hand(victim, ReplicaInput::Panic);
                format!("the primary of {name} panics")
            }
            Kind::Hang => {
                self.control.live_hosts.iter().find(|&&live| live == host)?;
                let neighbours =
                    self.replicas.iter().filter(|(_, it)| it.host == host && !it.zombie);
                for id in neighbours.map(|(&id, _)| id).collect::<Vec<_>>() {
                    self.forsake(id, Some(until), until + lasts);
                }
                self.control.live_hosts.retain(|&live| live != host);
                self.at(self.now + lasts / 2, Step::Remedy(Remedy::GiveUp(host, victim)));
                format!("the primary of {name} hangs its host for {lasts:?}")
            }
            Kind::Suspect => {
                let pause = self.random.bool().then_some(self.now + lasts / 2);
                self.forsake(victim, pause, until + lasts);
                self.notice_loss(victim, 200);
                format!("the primary of {name} is wrongly thought dead, and works on")
            }
            Kind::Switchover => {
                self.request(
                    JobRequest::Inject(internal::Fault::Switchover, name.clone()),
                    oneshot::channel().0,
                    host,
                );
                format!("{name} is switched over")
            }
            Kind::ResetLink | Kind::Partition | Kind::Delay => self.disturb_links(fault, victim)?,
            Kind::SkewClock => {
                *self.hosts.get_mut(&host)? += lasts * 10;
                for id in self.replicas.keys().copied().collect::<Vec<_>>() {
                    self.wake(id);
                }
                format!("the clock of {name}'s host jumps ahead")
            }
            Kind::LoseSupervisor if self.control.restarting => return None,
            Kind::LoseSupervisor => {
                self.control.lose();
                self.at(self.now + lasts / 10, Step::Remedy(Remedy::Start));
                "the supervisor is lost".to_owned()
            }
            Kind::Restart if !self.can_stop_without(0) => return None,
            Kind::Upgrade => self.upgrade(lasts)?,
            Kind::LoseEverything | Kind::LoseDisk | Kind::Restart | Kind::Reconfigure => {
                self.start_again(fault, host)?
            }
            kind => {
                self.change_level(kind, |level| level + 1);
                self.at(until, Step::Remedy(Remedy::Conditions(kind)));
                format!("{kind:?} for {lasts:?}")
            }
        })
    }

    /// In a cluster, the application on `host` asks.
    pub(super) fn request(
        &mut self,
        request: JobRequest,
        responder: oneshot::Sender<standfast::Result<Packet>>,
        host: HostId,
    ) {
        match self.control.cluster {
            Some(_) => self
                .step_node(host, NodeStep::Input(Box::new(NodeInput::Request(request, responder)))),
            None => self.tell_coordinator(Some(CoordinatorInput::Request(request, responder))),
        }
    }

    fn kill(&mut self, replica: ReplicaId) {
        self.remove(replica);
        self.notice_loss(replica, 500);
    }

    fn notice_loss(&mut self, replica: ReplicaId, within_us: u64) {
        let step = match self.nodes.home(replica) {
            Some(host) => {
                Step::Node(host, NodeStep::Input(Box::new(NodeInput::Stuck(vec![replica], None))))
            }
            None => Step::Notice(CoordinatorInput::Lost(replica)),
        };
        self.soon(within_us, step);
    }

    /// Cuts a replica off from the supervisor for the rest of its life.
    fn forsake(&mut self, id: ReplicaId, frozen_until: Option<Time>, dies: Time) {
        let Some(occupant) = self.replicas.get_mut(&id) else { return };
        occupant.zombie = true;
        if let Some(until) = frozen_until {
            occupant.frozen = Some((until, VecDeque::new()));
            self.at(until, Step::Remedy(Remedy::Thaw(id)));
        }
        self.at(dies, Step::Remedy(Remedy::Bury(id)));
    }

    fn disturb_links(&mut self, fault: &Fault, victim: ReplicaId) -> Option<String> {
        let (node, name) = (Address::Replica(victim), self.replicas[&victim].name());
        let is_live = |node| {
            matches!(node, Address::Replica(id) if self.replicas.contains_key(&id))
                || node == Address::Supervisor
        };
        let mut links = self
            .network
            .links(|(from, to)| (from == node || to == node) && is_live(from) && is_live(to));
        let (from, to) = self.random.choice(links.clone())?;
        let way = if from == node { "from" } else { "to" };
        let until = self.now + fault.lasts;
        if fault.kind == Kind::Delay {
            self.network.stall((from, to), false, until);
            return Some(format!("a link {way} {name} stalls for {:?}", fault.lasts));
        }
        let (until, what) = if fault.kind == Kind::Partition {
            links.retain(|link| (link.0 == node) == (from == node));
            (until, format!("nothing gets {way} {name} for {:?}", fault.lasts))
        } else {
            links = vec![(from, to), (to, from)];
            (self.now + fault.lasts / 20, format!("a link of {name} is reset"))
        };
        for &link in &links {
            self.network.cut(link);
        }
        self.at(until, Step::Remedy(Remedy::Mend(links)));
        Some(what)
    }

    fn start_again(&mut self, fault: &Fault, host: HostId) -> Option<String> {
        let exposed = self.changes.running.as_ref().is_some_and(|it| it.dreads_rollback())
            && !self.control.record.is_journaled();
        if matches!(fault.kind, Kind::LoseEverything | Kind::LoseDisk)
            && exposed
            && self.random.u8(..20) > 0
        {
            return None;
        }
        let config = fault.settings.as_ref().and_then(|settings| self.suite.config(settings).ok());
        if let Some(config) = &config {
            self.control.plan =
                Arc::new(internal::plan_leniently(self.graph.clone(), config.clone()).ok()?);
            self.changes.overrule();
        }
        let under = if config.is_some() { ", and goes on under other settings" } else { "" };
        match fault.kind {
            Kind::LoseEverything | Kind::LoseDisk => {
                self.lose_process();
                self.disk.crash();
                self.cut_power(None);
                let harm = (fault.kind == Kind::LoseDisk).then(|| self.spoil_disk(None)).flatten();
                let harm = harm.map(|harm| format!(", {harm}")).unwrap_or_default();
                self.at(self.now + Duration::from_micros(100), Step::Remedy(Remedy::Start));
                Some(format!("the machine loses power{harm}{under}"))
            }
            Kind::Restart => {
                self.control.restarting = true;
                match self.control.cluster {
                    Some(_) => self.stop_nodes(host),
                    None => self.tell_coordinator(Some(CoordinatorInput::Stop)),
                }
                Some(format!("the job is stopped{under}"))
            }
            _ if self.control.cluster.is_some() && self.random.u8(..4) == 0 => config
                .and_then(|_| self.roll_supervisor())
                .map(|()| "the supervisor is replaced by a node with other settings".to_owned()),
            _ => {
                config.map(|_| self.reconfigure(host))?;
                Some("the job is reconfigured".to_owned())
            }
        }
    }

    fn change_level(&mut self, kind: Kind, change: impl FnOnce(u32) -> u32) {
        let mut now = self.conditions.now();
        let level = match kind {
            Kind::SlowDisk => &mut now.slow_disk,
            Kind::FullDisk => &mut now.full_disk,
            Kind::StallSinks => &mut now.stalled_sink,
            Kind::FailConnectors => &mut now.failing_connectors,
            _ => &mut self.network.duplicating,
        };
        *level = change(*level);
    }

    pub(super) fn remedy(&mut self, remedy: Remedy) {
        match remedy {
            Remedy::Thaw(id) => {
                let frozen = self.replicas.get_mut(&id).and_then(|it| it.frozen.take());
                for it in frozen.into_iter().flat_map(|(_, waiting)| waiting) {
                    self.hand(id, it);
                }
                self.wake(id);
            }
            Remedy::Bury(id) => self.remove(id),
            Remedy::GiveUp(host, culprit) => {
                self.add_host();
                self.tell_coordinator(Some(CoordinatorInput::HostDown(host, Some(culprit))));
            }
            Remedy::Mend(links) => {
                for &link in &links {
                    self.network.mend(link);
                }
                for (from, to) in links {
                    self.reconnect(from, to);
                    self.reconnect(to, from);
                }
            }
            Remedy::AddNode => self.add_node(),
            Remedy::RecallDisk => self.recall_disk(),
            Remedy::MendJournal(host) => self.mend_journal(host),
            Remedy::Roll(pace) => self.roll_next(pace),
            Remedy::MendRegistry(outage) => self.nodes.mend_registry(outage),
            Remedy::Start if self.control.cluster.is_none() && self.control.is_running() => {}
            Remedy::Start => self.start(),
            Remedy::Conditions(kind) => self.change_level(kind, |level| level - 1),
        }
    }

    /// Tells `node` that its link with `peer` is new.
    fn reconnect(&mut self, node: Address, peer: Address) {
        match (node, peer) {
            (Address::Replica(id), Address::Replica(peer)) => {
                self.hand(id, ReplicaInput::Reconnected(Some(peer)))
            }
            (Address::Replica(id), Address::Supervisor) => {
                self.hand(id, ReplicaInput::Reconnected(None))
            }
            (Address::Supervisor, Address::Replica(id)) => {
                self.tell(id, ReplicaInput::Record(self.control.record.clone()));
                self.step_router(None, RouterStep::AskAgain(vec![id]));
            }
            _ => {}
        }
    }
}
