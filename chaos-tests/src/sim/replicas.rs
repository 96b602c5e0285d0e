//! Driving replicas.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use standfast::internal::{
    self, CoordinatorInput, Deployment, Envelope, Message, NodeMessage, Notification, Pace,
    Replica, ReplicaEffects, ReplicaInput, Signal,
};
use standfast_replication::{HostId, JobRecord, ReplicaId, TaskId, Time};

use super::calls::Outcome;
use super::network::Address;
use super::{Parcel, Step, World};
use crate::scenario::Moment;

pub(super) struct Occupant {
    replica: Replica,
    pub(super) task: TaskId,
    pub(super) host: HostId,
    scheduled: bool,
    alarm: Option<Time>,
    /// While it is frozen, its inputs wait here.
    pub(super) frozen: Option<(Time, VecDeque<ReplicaInput>)>,
    /// The supervisor has given it up, and it hears nothing of that.
    pub(super) zombie: bool,
}

impl Occupant {
    pub(super) fn new(replica: Replica, task: TaskId, host: HostId) -> Self {
        Self { replica, task, host, scheduled: false, alarm: None, frozen: None, zombie: false }
    }

    pub(super) fn name(&self) -> standfast::TaskName {
        self.replica.name()
    }
}

impl World<'_> {
    pub(super) fn frozen_until(&self, node: Address) -> Option<Time> {
        let until = match node {
            Address::Replica(id) => self.replicas.get(&id)?.frozen.as_ref()?.0,
            Address::Node(host) => self.nodes.frozen_until(host)?,
            Address::Supervisor | Address::Clients => return None,
        };
        Some(until + Duration::from_micros(1))
    }

    pub(super) fn remove(&mut self, id: ReplicaId) {
        self.replicas.remove(&id);
        self.calls.orphan(Address::Replica(id));
    }

    pub(super) fn hand(&mut self, id: ReplicaId, input: ReplicaInput) {
        let Some(occupant) = self.replicas.get_mut(&id) else { return };
        match (&mut occupant.frozen, input) {
            (_, ReplicaInput::Record(_)) if occupant.zombie => {}
            (Some((_, waiting)), input) => waiting.push_back(input),
            (None, input) => {
                occupant.replica.handle(input, self.now + self.hosts[&occupant.host]);
                self.wake(id);
            }
        }
    }

    pub(super) fn wake(&mut self, id: ReplicaId) {
        if self.replicas.get_mut(&id).is_some_and(|it| !std::mem::replace(&mut it.scheduled, true))
        {
            self.soon(60, Step::Work(id));
        }
    }

    pub(super) fn work(&mut self, id: ReplicaId) {
        let Some(occupant) = self.replicas.get_mut(&id) else { return };
        occupant.scheduled = false;
        if occupant.frozen.is_some() {
            return;
        }
        let (stride, piece_rows) =
            (self.random.usize(1..=self.stride), self.random.usize(1..=2 * self.stride));
        // The driver makes such a pass after an urgent message.
        let stride = if self.random.u8(..8) == 0 { 0 } else { stride };
        let skew = self.hosts[&occupant.host];
        let worked = occupant
            .replica
            .work(self.now + skew, Pace { stride, piece_rows, signal: &Signal::default() });
        let effects = std::mem::take(occupant.replica.effects());
        self.control.count(occupant.replica.counters());
        let deadline = worked.deadline.map(|deadline| Time(deadline.0 - skew.as_nanos() as u64));
        let alarm = super::sooner(&mut occupant.alarm, deadline, self.now);
        let delay = self.state_disk.take_delay();
        if !delay.is_zero() {
            occupant.scheduled = true;
            self.at(self.now + delay, Step::Work(id));
        }
        if let Some(alarm) = alarm {
            self.at(alarm, Step::Alarm(Address::Replica(id)));
        }
        if worked.busy || stride == 0 {
            self.wake(id);
        }
        self.perform(id, effects);
    }

    fn perform(&mut self, id: ReplicaId, effects: ReplicaEffects) {
        let me = Address::Replica(id);
        for call in effects.calls {
            self.calls.start(
                me,
                call.blocking,
                Box::pin(async { Outcome::Reply(call.future.await) }),
            );
        }
        for (to, mut envelope) in effects.messages {
            if let Some(receiver) = self.replicas.get(&to) {
                let holds = self
                    .invariants
                    .check_message(&envelope, receiver.task, || self.replicas[&id].name());
                self.require(holds);
            }
            if self.encodes {
                match internal::round_trip(&envelope) {
                    Ok(decoded) => envelope = decoded,
                    Err(error) => {
                        self.require(Err(format!("{}: {error}", self.replicas[&id].name())))
                    }
                }
            }
            if self.network.duplicating > 0 && self.random.bool() {
                self.post(id, to, envelope.clone());
            }
            self.post(id, to, envelope);
        }
        for (process, it) in effects.responses {
            self.respond(id, process, it);
        }
        for envelope in effects.notifications {
            if matches!(envelope.body, Notification::Snapshot(..)) {
                self.audit(id);
                if self.control.note_snapshot() {
                    self.cue(Moment::Naming, None);
                }
            }
            match self.nodes.home(id) {
                Some(host) => self.notify_node(host, envelope),
                None => self.send(
                    (me, Address::Supervisor),
                    Parcel::Supervisor(CoordinatorInput::Notification(envelope)),
                ),
            }
        }
    }

    fn post(&mut self, from: ReplicaId, to: ReplicaId, envelope: Envelope<Message>) {
        match (self.nodes.home(from), self.nodes.home(to)) {
            (Some(here), Some(there)) if here != there => {
                self.send_afar(here, there, NodeMessage::Message(to, envelope))
            }
            _ => self.send(
                (Address::Replica(from), Address::Replica(to)),
                Parcel::Replica(ReplicaInput::Message(envelope)),
            ),
        }
    }

    /// Ends a replica, unless it is out of the supervisor's reach.
    pub(super) fn dismiss(&mut self, id: ReplicaId) {
        if self.replicas.get(&id).is_none_or(|it| !it.zombie) {
            self.remove(id);
        }
    }

    /// On the hosts that are `here`, ends the replicas that `record` does not name, and gives it to the others.
    pub(super) fn pass_record(
        &mut self,
        record: &Arc<JobRecord>,
        is_here: impl Fn(HostId) -> bool,
        give: fn(&mut Self, ReplicaId, ReplicaInput),
    ) {
        let named: BTreeSet<_> = record.seats().map(|(_, seat)| seat.replica).collect();
        let here = self.replicas.iter().filter(|(_, it)| is_here(it.host)).map(|(&id, _)| id);
        for id in here.collect::<Vec<_>>() {
            if !named.contains(&id) {
                self.dismiss(id);
            }
            if self.replicas.contains_key(&id) {
                give(self, id, ReplicaInput::Record(record.clone()));
            }
        }
    }

    /// Starts the replicas that `record` is the first to put on those hosts.
    pub(super) fn adopt(
        &mut self,
        record: &Arc<JobRecord>,
        deployment: &Arc<Deployment>,
        is_here: impl Fn(HostId) -> bool,
    ) {
        for (task, seat) in record.seats().filter(|(_, seat)| is_here(seat.host)) {
            let id = seat.replica;
            if !self.control.started.insert(id) {
                continue;
            }
            // A replica that is put on a thread which has hung, but is not given up yet, is lost.
            if self.control.cluster.is_some() || self.control.live_hosts.contains(&seat.host) {
                let replica =
                    Replica::new(id, task, deployment.clone(), record.clone(), self.random.u64(..));
                self.replicas.insert(id, Occupant::new(replica, task, seat.host));
                self.wake(id);
            } else {
                self.soon(1000, Step::Notice(CoordinatorInput::Lost(id)));
            }
            if record.tasks[task.0].joiner(id).is_some() {
                self.cue(Moment::Join, Some(task));
            }
        }
    }

    fn audit(&mut self, id: ReplicaId) {
        let Some(occupant) =
            self.replicas.get_mut(&id).filter(|_| self.encodes || self.director.is_calm())
        else {
            return;
        };
        let name = occupant.name();
        let audited = occupant.replica.audit().map_err(|error| {
            format!(
                "operator `{}` has state that does not survive encoding: {error}",
                name.operator()
            )
        });
        self.require(audited);
    }
}
