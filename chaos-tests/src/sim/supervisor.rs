//! Driving the coordinator of one process, and watching what any coordinator decides.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use standfast::internal::{
    self, Authority, Coordinator, CoordinatorEffect, CoordinatorInput, Counters, Deployment, Graph,
    Plan, ReplicaInput,
};
use standfast::{Error, Event, Report};
use standfast_replication::{Fence, Generation, HostId, JobRecord, ReplicaId, TaskId, Time};

use super::calls::Outcome;
use super::journals::ONLY;
use super::network::Address;
use super::routers::RouterStep;
use super::{End, Parcel, Remedy, Step, World};
use crate::scenario::{Kind, Moment, Nodes};
use crate::{Chaos, Scenario};

pub(crate) const NOT_DETERMINISTIC: &str = "is not deterministic: a replica with the same input";

/// Whether the job ended because it would otherwise have had to repeat output, or take answers back.
pub(crate) fn is_rightful_refusal(error: &Error) -> bool {
    let at_stake = [
        "repeat or contradict published output",
        "take back answers that were given",
        "its journals need the job's old graph",
    ];
    at_stake.iter().any(|it| error.to_string().contains(it))
}

pub(super) struct Control {
    pub(super) plan: Arc<Plan>,
    coordinator: Option<Coordinator>,
    /// Counts coordinators, so that one gets no reply that was meant for another.
    pub(super) number: u64,
    shared: bool,
    pub(super) cluster: Option<Nodes>,
    /// Whether the job was asked to stop, and is to be started again when it has.
    pub(super) restarting: bool,
    pub(super) record: Arc<JobRecord>,

    /// The replicas that were ever started.
    pub(super) started: BTreeSet<ReplicaId>,
    pub(super) live_hosts: Vec<HostId>,
    /// That of the running process. While it stops for an upgrade, the graph is already the next one's.
    version: u32,
    alarm: Option<Time>,
    snapshots: usize,
    counters: BTreeMap<(Generation, TaskId), (Fence, Counters)>,
    /// The generation of the node that saw the job end. One that was cut off may have begun another.
    pub(super) ended_in: Option<Generation>,
}

impl Control {
    pub(super) fn new(
        suite: &Chaos,
        graph: &Arc<Graph>,
        scenario: &Scenario,
    ) -> Result<Self, Error> {
        let plan = |settings| Plan::new(graph.clone(), suite.config(settings)?);
        let first = Arc::new(plan(&scenario.settings)?);
        for fault in &scenario.faults {
            fault.settings.iter().try_for_each(|settings| plan(settings).map(drop))?;
            fault.task.iter().try_for_each(|task| first.find(&task.as_str().into()).map(drop))?;
        }
        Ok(Self {
            plan: first,
            coordinator: None,
            number: 0,
            cluster: scenario.cluster,
            shared: scenario.faults.iter().any(|fault| fault.kind == Kind::LoseSupervisor),
            restarting: false,
            record: Arc::default(),

            started: BTreeSet::new(),
            live_hosts: Vec::new(),
            version: 0,

            alarm: None,
            snapshots: 0,
            counters: BTreeMap::new(),
            ended_in: None,
        })
    }

    pub(super) fn count(&mut self, committed: Option<(TaskId, Fence, Counters)>) {
        let Some((task, fence, counters)) = committed else { return };
        if self.counters.get(&(fence.generation, task)).is_none_or(|(known, _)| *known <= fence) {
            self.counters.insert((fence.generation, task), (fence, counters));
        }
    }

    pub(super) fn report(&self) -> Report {
        let generation = self.ended_in.unwrap_or(self.record.generation);
        let current = self.counters.values().filter(|(it, _)| it.generation == generation);
        internal::report(current.map(|(_, counters)| *counters))
    }

    /// Returns whether that was the last task's snapshot.
    pub(super) fn note_snapshot(&mut self) -> bool {
        self.snapshots += 1;
        self.snapshots == self.record.tasks.len()
    }

    pub(super) fn is_running(&self) -> bool {
        self.coordinator.is_some() || self.cluster.is_some()
    }

    pub(super) fn lose(&mut self) {
        self.coordinator = None;
        self.number += 1;
    }
}

impl World<'_> {
    pub(super) fn start(&mut self) {
        match self.control.cluster {
            // Every disk comes back with a node.
            Some(cluster) => {
                for _ in 0..cluster.nodes.max(self.journals.count()) {
                    self.add_node();
                }
            }
            None => self.start_coordinator(),
        }
    }

    fn authority(&self) -> Authority {
        let is_dead = |id: &_| self.replicas.get(id).is_none_or(|it| it.zombie);
        let dead: BTreeSet<_> = self.control.started.iter().copied().filter(is_dead).collect();
        let hosts = self.control.live_hosts.clone();
        Authority {
            is_alive: Arc::new(move |it| hosts.contains(&it.host) && !dead.contains(&it.replica)),
            may_restart: true,
            may_found: true,
            cluster: None,
        }
    }

    /// Starts the job from its store, or takes it over if any of it is still running.
    pub(super) fn start_coordinator(&mut self) {
        self.control.lose();
        self.open_router(None);
        let writer = self.random.u64(..);
        let store = self.store_for(Some(ONLY), writer);
        let authority = self.control.shared.then(|| self.authority());
        let mut coordinator = Coordinator::new(self.control.plan.clone(), store, writer, authority);
        self.control.version = self.graph.version();
        for &host in &self.control.live_hosts {
            coordinator.handle(CoordinatorInput::HostUp(host, self.control.version), self.now);
        }

        self.control.coordinator = Some(coordinator);
        self.tell_coordinator(None);
    }

    pub(super) fn new_host(&mut self) -> HostId {
        let host = HostId(self.hosts.len() as u64 + 1);
        self.hosts.insert(host, Duration::from_micros(self.random.u64(..3000)));
        host
    }

    pub(super) fn add_host(&mut self) {
        let host = self.new_host();
        self.control.live_hosts.push(host);
        if let Some(coordinator) = &mut self.control.coordinator {
            coordinator.handle(CoordinatorInput::HostUp(host, self.control.version), self.now);
        }
    }

    /// Ends every replica and call at once, as the death of the process does.
    pub(super) fn lose_process(&mut self) {
        self.control.lose();
        self.control.restarting = false;
        self.lose_all_nodes();
        self.journals.end_life(ONLY);
        self.replicas.clear();
        self.control.started.clear();
        self.control.live_hosts.clear();

        self.calls.clear_job();
        self.routers.close(None);
        // The next process may give its replicas the same ids.
        let is_about_them = |step: &Step| {
            matches!(
                step,
                Step::Arrive(..)
                    | Step::Notice(_)
                    | Step::Remedy(Remedy::Bury(_) | Remedy::Thaw(_))
            )
        };
        self.steps.retain(|_, step| !is_about_them(step));
    }

    pub(super) fn tell_coordinator(&mut self, input: Option<CoordinatorInput>) {
        let Some(coordinator) = &mut self.control.coordinator else { return };
        if let Some(input) = input {
            coordinator.handle(input, self.now);
        }
        let number = self.control.number;
        while let Some(coordinator) =
            self.control.coordinator.as_mut().filter(|_| self.control.number == number)
        {
            let effects = coordinator.poll(self.now);
            if effects.is_empty() {
                let alarm =
                    super::sooner(&mut self.control.alarm, coordinator.deadline(), self.now);
                if let Some(alarm) = alarm {
                    self.at(alarm, Step::Alarm(Address::Supervisor));
                }
                return;
            }
            for effect in effects {
                self.obey(effect);
            }
        }
    }

    pub(super) fn tell(&mut self, replica: ReplicaId, input: ReplicaInput) {
        self.send((Address::Supervisor, Address::Replica(replica)), Parcel::Replica(input));
    }

    fn obey(&mut self, effect: CoordinatorEffect) {
        match effect {
            CoordinatorEffect::Kill(id) => self.dismiss(id),
            CoordinatorEffect::Publish(record, deployment) => self.publish(record, deployment),
            CoordinatorEffect::Released(_)
            | CoordinatorEffect::Warm(..)
            | CoordinatorEffect::Cool
            | CoordinatorEffect::Refuse(..) => {}
            CoordinatorEffect::Deliver(to, input) => self.tell(to, input),
            CoordinatorEffect::Call(call) => {
                let number = self.control.number;
                let stored = async move { Outcome::Stored(number, call.future.await) };
                self.calls.start(Address::Supervisor, true, Box::pin(stored));
            }
            CoordinatorEffect::NeedHosts(hosts) => {
                for _ in self.control.live_hosts.len()..hosts.max(3) {
                    self.add_host();
                }
            }
            CoordinatorEffect::Event(event) => self.witness(&event),
            CoordinatorEffect::Started => self.log("the job is running"),
            CoordinatorEffect::Deposed => {
                self.log("the supervisor lost a race for the job record");
                self.start_coordinator();
            }
            CoordinatorEffect::Done(outcome) => self.finish(outcome),
        }
    }

    fn publish(&mut self, record: Arc<JobRecord>, deployment: Arc<Deployment>) {
        self.step_router(None, RouterStep::Record(record.clone(), deployment.plan.clone()));
        self.journals.undamaged = None;
        self.pass_record(&record, |_| true, Self::tell);
        self.adopt(&record, &deployment, |_| true);
        self.observe(record, &deployment);
    }

    /// Checks the latest record, and aims faults at the moments that it brings.
    pub(super) fn observe(&mut self, record: Arc<JobRecord>, deployment: &Deployment) {
        self.changes.running = Some(deployment.plan.clone());
        let holds = self.invariants.check_record(&record, &self.disk);
        self.require(holds);
        let old = std::mem::replace(&mut self.control.record, record.clone());
        let mut epochs =
            old.tasks.iter().zip(&record.tasks).map(|(old, new)| old.epoch < new.epoch);
        if let Some(task) = epochs.position(|rose| rose) {
            self.cue(Moment::Promotion, Some(TaskId(task)));
        } else if record.generation != old.generation {
            self.cue(Moment::Promotion, None);
        }
        if record.pending.is_some() && record.issued != old.issued {
            self.control.snapshots = 0;
            self.cue(Moment::Cut, None);
        }
    }

    pub(super) fn witness(&mut self, event: &Event) {
        match event {
            Event::Failover { .. } => self.summary.failovers += 1,
            Event::Rollback { .. } => self.summary.rollbacks += 1,
            Event::Diverged { task, .. } => {
                let operator = task.operator();
                self.require(Err(format!(
                    "operator `{operator}` {NOT_DETERMINISTIC} gave other output"
                )));
            }
            Event::Reconfiguring { .. } => self.cue(Moment::Change, None),
            // A node that was out of touch has brought settings that the job never had, and says so.
            Event::NotReconfigured { reason, .. } if reason.contains("give way") => {
                self.changes.overrule()
            }
            Event::Reconfigured { .. } => self.summary.changes += 1,
            Event::CheckpointStarted { .. } => return,
            _ => {}
        }
        self.log(event);
    }

    fn finish(&mut self, outcome: Result<(), Error>) {
        let restarting = self.control.restarting;
        self.lose_process();
        match outcome {
            Ok(()) if restarting => {
                self.log("the job has stopped, and starts again");
                self.start_coordinator();
            }
            // A start that meets a full disk says so, and is simply tried again.
            // So is one that has refused a damaged journal, once that is put back.
            Err(error)
                if error.kind() == standfast::ErrorKind::Store
                    || (error.kind() == standfast::ErrorKind::Corrupt
                        && self.journals.repair()) =>
            {
                self.log(format_args!("the start failed: {error}"));
                self.at(self.now + Duration::from_millis(5), Step::Remedy(Remedy::Start));
            }
            outcome => self.conclude(outcome),
        }
    }

    /// Ends the run, as the job has ended.
    pub(super) fn conclude(&mut self, outcome: Result<(), Error>) {
        match outcome {
            Ok(()) => drop(self.end.get_or_insert(End::Finished)),
            Err(error) if self.summary.faults > 0 && is_rightful_refusal(&error) => {
                self.summary.refused += 1;
                self.end.get_or_insert(End::Refused);
            }
            Err(error) => self.require(Err(format!("the job failed: {error}"))),
        }
    }
}
