//! The replicas on this node, whoever supervises.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use standfast_replication::{Bug, Fence, HostId, JobRecord, ReplicaId, Seat, TaskId, Time};

use super::context::{NodeContext, NodeEffect, Returned};
use super::message::NodeMessage;
use crate::base::error::{Result, fail};
use crate::base::event::Event;
use crate::dataflow::graph::Plan;
use crate::dataflow::shape::Shape;
use crate::engine::coordinator::Warmup;
use crate::engine::replica::{Deployment, Envelope, Notification, ReplicaInput};
use crate::engine::store::Store;

const VITALS_PERIOD: Duration = Duration::from_millis(250);

pub(super) struct Hosting {
    plan: Arc<Plan>,
    store: Arc<dyn Store>,
    record: Arc<JobRecord>,
    deployment: Option<Arc<Deployment>>,
    /// That of the next generation, while its rows are loaded beforehand.
    upcoming: Option<Arc<Deployment>>,
    handover: crate::engine::replica::Handover,
    /// The replicas that the record puts here. They are running, unless they are `dead`.
    here: BTreeSet<ReplicaId>,
    dead: BTreeSet<ReplicaId>,
    vitals_due: Time,
}

impl Hosting {
    pub(super) fn new(plan: Arc<Plan>, store: Arc<dyn Store>) -> Self {
        let (record, handover, here, dead, vitals_due) = Default::default();
        Self {
            plan,
            store,
            record,
            deployment: None,
            upcoming: None,
            handover,
            here,
            dead,
            vitals_due,
        }
    }

    pub(super) fn stop_timeout(&self) -> Duration {
        self.deployment.as_ref().map_or(&self.plan, |it| &it.plan).config.stop_timeout
    }

    pub(super) fn is_empty(&self) -> bool {
        self.here.len() == self.dead.len()
    }

    /// Whether a task waits for a journal that may be on the disk of `node`.
    pub(super) fn awaits_disk_of(&self, node: &str) -> bool {
        let waiting = self.record.tasks.iter().filter(|task| task.awaits_disk());
        waiting.flat_map(|task| &task.copies).any(|copy| copy.node == node)
    }

    pub(super) fn take_record(
        &mut self,
        record: Arc<JobRecord>,
        (shape, job): (&Shape, u64),
        linked: Vec<HostId>,
        cx: &mut NodeContext,
    ) -> Result<()> {
        if !record.supersedes(&self.record) {
            return Ok(());
        }
        if self.deployment.is_none()
            && shape.tuning.as_deref().is_some_and(|it| *it != self.plan.config.tuning())
        {
            let reason =
                "this node's settings differ from those that `reconfigure` gave the job".to_owned();
            cx.push(NodeEffect::Event(Event::NotReconfigured { reason }));
        }
        let is_it = |it: &mut Arc<Deployment>| it.plan.shape == *shape && it.job == job;
        let warm =
            self.upcoming.take_if(|it| record.generation != self.record.generation && is_it(it));
        let deployment = match warm.or_else(|| self.deployment.take_if(is_it)) {
            Some(known) => known,
            None => self.deploy(shape, job)?,
        };
        for port in &deployment.plan.graph.ports {
            port.configure(&deployment.plan.config);
        }
        for it in self.deployment.iter().chain(record.settled.then_some(&deployment)) {
            free(it, cx);
        }
        // A node whose disk is full may have no replica to tell its log what can go.
        if let Some(log) = self.store.log() {
            log.take_record(job, &record);
        }
        let seats = record.seats().filter(|(_, seat)| seat.host == cx.me);
        let before = std::mem::replace(&mut self.here, seats.map(|(_, it)| it.replica).collect());
        self.dead.retain(|replica| self.here.contains(replica));
        cx.push(NodeEffect::Apply(record.clone(), deployment.clone()));
        let spawned: Vec<_> = self.here.difference(&before).copied().collect();
        if !spawned.is_empty() {
            cx.tell(linked, NodeMessage::Spawned(spawned));
        }
        (self.record, self.deployment) = (record, Some(deployment));
        Ok(())
    }

    fn deploy(&self, shape: &Shape, job: u64) -> Result<Arc<Deployment>> {
        match self.plan.of_generation(shape) {
            Some(plan) => {
                Ok(Deployment::new(Arc::new(plan), self.store.clone(), job, self.handover.clone()))
            }
            None => fail!(Incompatible, "the cluster runs another job graph than this node has"),
        }
    }

    pub(super) fn warm(&mut self, warmup: Warmup, cx: &mut NodeContext) {
        let Warmup { shape, job, tasks, checkpoint } = warmup;
        self.upcoming.take_if(|it| it.plan.shape != shape).inspect(|it| free(it, cx));
        let next = self.upcoming.clone().map_or_else(|| self.deploy(&shape, job), Ok);
        self.upcoming = next.clone().ok();
        cx.call(async move {
            Returned::Warmed(checkpoint, async { next?.warm(&tasks, checkpoint).await }.await)
        });
    }

    pub(super) fn cool(&mut self, cx: &mut NodeContext) {
        self.upcoming.take().inspect(|it| free(it, cx));
    }

    /// Tells the application and the replicas here that what they sent to these seats may have been lost.
    pub(super) fn reconnect(&self, is_new: impl Fn(Seat) -> bool, cx: &mut NodeContext) {
        let Some(deployment) = &self.deployment else { return };
        let seats = self.record.seats().filter(|&(_, seat)| is_new(seat));
        let seats: Vec<_> = seats.collect();
        cx.push(NodeEffect::AskAgain(seats.iter().map(|(_, seat)| seat.replica).collect()));
        for (task, seat) in seats {
            for &peer in deployment.plan.peers_of(&self.record, task, seat).intersection(&self.here)
            {
                cx.push(NodeEffect::Deliver(peer, ReplicaInput::Reconnected(Some(seat.replica))));
            }
        }
    }

    pub(super) fn forward(&self, envelope: Envelope<Notification>, cx: &mut NodeContext) {
        let leader = cx.leader.filter(|&leader| leader != cx.me);
        if let (Notification::Status(_), Some(leader)) = (&envelope.body, leader) {
            // So that the supervisor's counts are final when it finds the job done.
            cx.push(NodeEffect::SendVitals(
                vec![leader],
                [(envelope.task, Fence::default())].into(),
            ));
        }
        cx.tell_leader(NodeMessage::Notification(envelope));
    }

    /// Notes that these replicas have ended.
    pub(super) fn bury(&mut self, replicas: &[ReplicaId]) {
        self.dead.extend(replicas.iter().filter(|replica| self.here.contains(replica)));
    }

    pub(super) fn report_dead(&self, culprit: Option<ReplicaId>, cx: &mut NodeContext) {
        cx.tell_leader(NodeMessage::Dead(self.dead.iter().copied().collect(), culprit));
    }

    /// Tells a new supervisor all that the last may have known.
    pub(super) fn repeat(&self, cx: &mut NodeContext) {
        for &replica in self.here.difference(&self.dead) {
            cx.push(NodeEffect::Deliver(replica, ReplicaInput::Reconnected(None)));
        }
        if !Bug::DeadNotRepeated.is_planted() {
            self.report_dead(None, cx);
        }
    }

    /// Sends the vitals of the primaries here if they are due, and returns whether they were.
    pub(super) fn share_vitals(
        &mut self,
        linked: impl FnOnce() -> Vec<HostId>,
        cx: &mut NodeContext,
    ) -> bool {
        let is_due = cx.now >= self.vitals_due;
        if is_due {
            self.vitals_due = cx.now + VITALS_PERIOD;
            let mut fences = self.fences();
            fences.retain(|task, _| self.record.tasks[task.0].primary.host == cx.me);
            cx.push(NodeEffect::SendVitals(linked(), fences));
        }
        is_due
    }

    /// The fence of every task.
    pub(super) fn fences(&self) -> BTreeMap<TaskId, Fence> {
        (0..self.record.tasks.len()).map(TaskId).map(|it| (it, self.record.fence(it))).collect()
    }
}

fn free(deployment: &Deployment, cx: &mut NodeContext) {
    if let Some(free) = deployment.cool() {
        cx.call(async {
            free.await;
            Returned::Done
        });
    }
}
