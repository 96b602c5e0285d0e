//! Driving the coordinator, and starting another when it is lost.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use standfast::internal::{
    self, Coordinator, CoordinatorEffect, CoordinatorInput, Counters, Deployment, Folder, Graph,
    Plan, ReplicaInput,
};
use standfast::{Commit, Error, Event, Report};
use standfast_replication::{Fence, HostId, JobRecord, ReplicaId, TaskId, Time};

use super::calls::Outcome;
use super::network::Address;
use super::{End, Parcel, Remedy, Step, World};
use crate::scenario::{Kind, Moment, Nodes};
use crate::{Chaos, Scenario};

pub(crate) const NOT_DETERMINISTIC: &str = "is not deterministic: a replica with the same input";

/// Whether the job ended because it would otherwise have had to repeat output.
pub(crate) fn is_rightful_refusal(error: &Error) -> bool {
    error.to_string().contains("repeat or contradict published output")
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
    pub(super) deployment: Option<Arc<Deployment>>,
    /// The replicas that were ever started.
    pub(super) started: BTreeSet<ReplicaId>,
    pub(super) live_hosts: Vec<HostId>,
    pub(super) leaving: BTreeSet<HostId>,
    /// Whether all nodes have wanted to leave at once. The job then stops, whoever joins meanwhile.
    deserted: bool,
    alarm: Option<Time>,
    snapshots: usize,
    counters: BTreeMap<TaskId, (Fence, Counters)>,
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
            shared: scenario.cluster.is_some()
                || scenario.faults.iter().any(|fault| fault.kind == Kind::LoseSupervisor),
            restarting: false,
            record: Arc::default(),
            deployment: None,
            started: BTreeSet::new(),
            live_hosts: Vec::new(),
            leaving: BTreeSet::new(),
            deserted: false,
            alarm: None,
            snapshots: 0,
            counters: BTreeMap::new(),
        })
    }

    pub(super) fn count(&mut self, committed: Option<(TaskId, Fence, Counters)>) {
        let Some((task, fence, counters)) = committed else { return };
        if self.counters.get(&task).is_none_or(|(known, _)| *known <= fence) {
            self.counters.insert(task, (fence, counters));
        }
    }

    pub(super) fn report(&self) -> Report {
        let current =
            self.counters.values().filter(|(it, _)| it.generation == self.record.generation);
        internal::report(current.map(|(_, counters)| *counters))
    }

    /// Returns whether that was the last task's snapshot.
    pub(super) fn note_snapshot(&mut self) -> bool {
        self.snapshots += 1;
        self.snapshots == self.record.tasks.len()
    }

    pub(super) fn commits_early(&self) -> bool {
        self.plan.commit() == Commit::Replicated
    }

    pub(super) fn is_running(&self) -> bool {
        self.coordinator.is_some()
    }

    pub(super) fn lose(&mut self) {
        self.coordinator = None;
        self.number += 1;
    }
}

impl World<'_> {
    /// Starts the job from its store, or takes it over if any of it is still running.
    pub(super) fn start_coordinator(&mut self) {
        self.control.lose();
        let writer = self.random.u64(..);
        let store = Arc::new(Folder::new(self.disk.clone(), writer));
        let mandate = self.control.shared.then(|| self.mandate());
        let mut coordinator = Coordinator::new(self.control.plan.clone(), store, writer, mandate);
        for &host in &self.control.live_hosts {
            coordinator.handle(CoordinatorInput::HostUp(host), self.now);
        }
        for &host in &self.control.leaving {
            coordinator.handle(CoordinatorInput::Leaving(host), self.now);
        }
        self.control.coordinator = Some(coordinator);
        self.tell_coordinator(None);
    }

    pub(super) fn add_host(&mut self) {
        let host = HostId(self.hosts.len() as u64 + 1);
        self.hosts.insert(host, Duration::from_micros(self.random.u64(..3000)));
        self.control.live_hosts.push(host);
        if let Some(coordinator) = &mut self.control.coordinator {
            coordinator.handle(CoordinatorInput::HostUp(host), self.now);
        }
    }

    /// Ends every replica and call at once, as the death of the process does.
    pub(super) fn lose_process(&mut self) {
        self.control.lose();
        self.control.restarting = false;
        self.replicas.clear();
        self.control.started.clear();
        self.control.live_hosts.clear();
        self.control.leaving.clear();
        self.control.deserted = false;
        self.control.deployment = None;
        self.calls.clear();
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
        let Control { live_hosts, leaving, deserted, .. } = &mut self.control;
        *deserted |= !leaving.is_empty() && live_hosts.iter().all(|host| leaving.contains(host));
        let Some(coordinator) = &mut self.control.coordinator else { return };
        input.into_iter().for_each(|input| coordinator.handle(input, self.now));
        let number = self.control.number;
        while let Some(coordinator) =
            self.control.coordinator.as_mut().filter(|_| self.control.number == number)
        {
            let effects = coordinator.poll(self.now);
            if effects.is_empty() {
                let pending = self.control.alarm.filter(|&alarm| alarm > self.now);
                let alarm = coordinator.deadline().filter(|&at| pending.is_none_or(|it| at < it));
                self.control.alarm = alarm.or(pending);
                return alarm
                    .into_iter()
                    .for_each(|alarm| self.at(alarm, Step::Alarm(Address::Supervisor)));
            }
            effects.into_iter().for_each(|effect| self.obey(effect));
        }
    }

    pub(super) fn tell(&mut self, replica: ReplicaId, input: ReplicaInput) {
        self.send((Address::Supervisor, Address::Replica(replica)), Parcel::Replica(input));
    }

    fn obey(&mut self, effect: CoordinatorEffect) {
        match effect {
            CoordinatorEffect::Kill(id) => self.dismiss(id),
            CoordinatorEffect::Publish(record, deployment) => self.publish(record, deployment),
            CoordinatorEffect::Released(host) => self.release(host),
            CoordinatorEffect::Deliver(to, input) => self.tell(to, input),
            CoordinatorEffect::Call(call) => {
                let number = self.control.number;
                let stored = async move { Outcome::Stored(number, call.future.await) };
                self.calls.start(Address::Supervisor, true, Box::pin(stored));
            }
            CoordinatorEffect::NeedHosts(hosts) => {
                let usual = self.control.cluster.map_or(3, |cluster| cluster.nodes);
                (self.control.live_hosts.len()..hosts.max(usual)).for_each(|_| self.add_host())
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

    /// Ends a replica, unless it is out of the supervisor's reach.
    fn dismiss(&mut self, id: ReplicaId) {
        if self.replicas.get(&id).is_none_or(|it| !it.zombie) {
            self.remove(id);
        }
    }

    fn publish(&mut self, record: Arc<JobRecord>, deployment: Arc<Deployment>) {
        let holds = self.invariants.check_record(&record, &self.disk);
        self.require(holds);
        let named: BTreeSet<_> = record.seats().map(|(_, seat)| seat.replica).collect();
        let gone: Vec<_> = self.replicas.keys().copied().filter(|id| !named.contains(id)).collect();
        gone.into_iter().for_each(|id| self.dismiss(id));
        for id in self.replicas.keys().copied().collect::<Vec<_>>() {
            self.tell(id, ReplicaInput::Record(record.clone()));
        }
        let old = std::mem::replace(&mut self.control.record, record.clone());
        self.control.deployment = Some(deployment);
        self.settle_in();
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

    fn witness(&mut self, event: &Event) {
        match event {
            Event::Failover { .. } => self.summary.failovers += 1,
            Event::Rollback { .. } => self.summary.rollbacks += 1,
            Event::Diverged { task, .. } => {
                let operator = task.operator();
                self.require(Err(format!(
                    "operator `{operator}` {NOT_DETERMINISTIC} gave other output"
                )));
            }
            Event::CheckpointStarted { .. } => return,
            _ => {}
        }
        self.log(event);
    }

    fn finish(&mut self, outcome: Result<(), Error>) {
        // A job whose last nodes leave stops, and their successors start it again.
        let restarting = self.control.restarting || self.control.deserted;
        self.lose_process();
        match outcome {
            Ok(()) if restarting => {
                self.log("the job has stopped, and starts again");
                self.start_coordinator();
            }
            Ok(()) => drop(self.end.get_or_insert(End::Finished)),
            Err(error) if self.summary.faults > 0 && is_rightful_refusal(&error) => {
                self.summary.refused += 1;
                self.end.get_or_insert(End::Refused);
            }
            // A start that meets a full disk says so, and is simply tried again.
            Err(error) if error.kind() == standfast::ErrorKind::Store => {
                self.log(format_args!("the start failed: {error}"));
                self.at(self.now + Duration::from_millis(5), Step::Remedy(Remedy::Start));
            }
            Err(error) => self.require(Err(format!("the job failed: {error}"))),
        }
    }
}
