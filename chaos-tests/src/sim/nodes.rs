//! Starting replicas on their hosts, and hosts as the nodes of a cluster, which come and go.

use std::collections::BTreeSet;
use std::sync::Arc;

use standfast::internal::{CoordinatorInput, Mandate, Replica};
use standfast_replication::{HostId, Placement};

use super::replicas::Occupant;
use super::{Step, World};
use crate::scenario::{Kind, Moment, Nodes};

impl World<'_> {
    pub(super) fn mandate(&self) -> Mandate {
        let is_dead = |id: &_| self.replicas.get(id).is_none_or(|it| it.zombie);
        let dead: BTreeSet<_> = self.control.started.iter().copied().filter(is_dead).collect();
        let hosts = self.control.live_hosts.clone();
        let placement = |cluster: Nodes| match cluster.placement {
            Some(standfast::Placement::Paired) => Placement::Paired,
            _ => Placement::Spread,
        };
        Mandate {
            is_alive: Arc::new(move |it| hosts.contains(&it.host) && !dead.contains(&it.replica)),
            may_restart: true,
            may_found: true,
            placement: self.control.cluster.map(placement),
        }
    }

    /// Threads start their new replicas together. Nodes do so each in its own time.
    pub(super) fn settle_in(&mut self) {
        if self.control.cluster.is_none() {
            return self.adopt(|_| true);
        }
        let new = self
            .control
            .record
            .seats()
            .filter(|(_, it)| !self.control.started.contains(&it.replica));
        for host in new.map(|(_, seat)| seat.host).collect::<BTreeSet<_>>() {
            self.soon(2000, Step::Adopt(host));
        }
    }

    pub(super) fn adopt(&mut self, is_here: impl Fn(HostId) -> bool) {
        let (record, Some(deployment)) =
            (self.control.record.clone(), self.control.deployment.clone())
        else {
            return;
        };
        for (task, seat) in record.seats().filter(|(_, seat)| is_here(seat.host)) {
            let id = seat.replica;
            if !self.control.started.insert(id) {
                continue;
            }
            // A replica that is put on a host which has hung, but is not given up yet, is lost.
            if self.control.live_hosts.contains(&seat.host) {
                let replica =
                    Replica::new(id, task, deployment.clone(), record.clone(), self.random.u64(..));
                self.replicas.insert(id, Occupant::new(replica, task, seat.host));
                self.wake(id);
            } else {
                self.soon(1000, Step::Notice(CoordinatorInput::Lost(id)));
            }
            if self.control.cluster.is_some() {
                let peers = deployment.plan.peers_of(&record, task, seat);
                peers.into_iter().for_each(|peer| self.soon(500, Step::Meet(peer, id)));
            }
            if record.tasks[task.0].joiner(id).is_some() {
                self.cue(Moment::Join, Some(task));
            }
        }
    }

    /// Returns what was done, if anything could be.
    pub(super) fn change_nodes(&mut self, kind: Kind, host: HostId) -> Option<String> {
        let live = &self.control.live_hosts;
        self.control.cluster.filter(|_| live.len() > 1 && live.contains(&host))?;
        Some(match kind {
            Kind::LoseNode => {
                self.lose_node(host);
                format!("node {host} dies")
            }
            Kind::DrainNode => {
                self.control.leaving.insert(host);
                self.tell_coordinator(Some(CoordinatorInput::Leaving(host)));
                format!("node {host} wants to leave")
            }
            _ => "a node joins".to_owned(),
        })
    }

    fn lose_node(&mut self, host: HostId) {
        let tenants = self.replicas.iter().filter(|(_, it)| it.host == host).map(|(&id, _)| id);
        tenants.collect::<Vec<_>>().into_iter().for_each(|id| self.remove(id));
        self.control.live_hosts.retain(|&live| live != host);
        self.control.leaving.remove(&host);
        self.soon(500, Step::Notice(CoordinatorInput::HostDown(host, None)));
    }

    pub(super) fn release(&mut self, host: HostId) {
        if self.control.record.seats().any(|(_, seat)| seat.host == host) {
            self.require(Err(format!("node {host} was let go while it had replicas")));
        }
        self.log(format_args!("node {host} has left"));
        self.lose_node(host);
    }
}
