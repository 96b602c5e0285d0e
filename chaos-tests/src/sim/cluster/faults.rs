//! The faults that strike a cluster otherwise than they do one process.

use std::collections::VecDeque;
use std::time::Duration;

use standfast::internal::NodeInput;
use standfast_replication::{HostId, Intent, ReplicaId, Time};

use super::NodeStep;
use crate::scenario::{Fault, Kind};

use crate::sim::network::Address;
use crate::sim::{Remedy, Step, World};

impl World<'_> {
    /// Returns what was done to the node of `victim`, if anything could be.
    pub(in crate::sim) fn inflict_on_node(
        &mut self,
        fault: &Fault,
        victim: ReplicaId,
    ) -> Option<String> {
        let (host, lasts, until) =
            (self.replicas[&victim].host, fault.lasts, self.now + fault.lasts);
        Some(match fault.kind {
            Kind::Hang => {
                self.freeze(host, until)?;
                format!("node {host} freezes for {lasts:?}")
            }
            Kind::LoseNode | Kind::LoseSupervisor | Kind::DrainNode | Kind::FailJournal
                if self.control.restarting && !self.can_stop_without(1) =>
            {
                return None;
            }
            Kind::LoseNode => self.kill_node(host, until),
            Kind::LoseSupervisor => {
                let leads = self.nodes.running.iter().rfind(|(_, it)| it.supervises);
                self.kill_node(*leads?.0, until)
            }
            Kind::DrainNode => {
                self.drain(host, until);
                format!("node {host} wants to leave")
            }
            Kind::AddNode => {
                self.at(self.now, Step::Remedy(Remedy::AddNode));
                "a node joins".to_owned()
            }
            Kind::FailJournal => {
                let mut platter =
                    self.journals.platter(&self.nodes.running.get(&host)?.me.node)?.lock();
                let is_full = self.random.bool();
                (platter.is_full, platter.fails_syncs) = (is_full, !is_full);
                drop(platter);
                self.at(until, Step::Remedy(Remedy::MendJournal(host)));
                format!(
                    "the journal of node {host} {}",
                    if is_full { "is full" } else { "fails a sync" }
                )
            }
            Kind::MoveJournals => {
                let guest = self.journals.are_on_disks.then(|| self.start_node(false))??;
                let leave = NodeStep::Input(Box::new(NodeInput::Stop(Intent::Leave)));
                self.at(until + lasts, Step::Node(guest, leave));
                format!("node {guest}, which has no disk, joins for a while")
            }
            Kind::FailRegistry => {
                let outage = self.random.bool().then_some(host);
                self.nodes.registry.lock().outages.push(outage);
                self.at(until, Step::Remedy(Remedy::MendRegistry(outage)));
                let whom = outage.map_or("every node".to_owned(), |host| format!("node {host}"));
                format!("the registry fails {whom} for {lasts:?}")
            }
            _ => self.disturb_node(fault, host)?,
        })
    }

    fn freeze(&mut self, host: HostId, until: Time) -> Option<()> {
        let process = self.nodes.running.get_mut(&host).filter(|it| it.frozen.is_none())?;
        process.frozen = Some((until, Vec::new()));
        self.at(until, Step::Node(host, NodeStep::Thaw));
        let replicas =
            self.replicas.iter_mut().filter(|(_, it)| it.host == host && it.frozen.is_none());
        let frozen = replicas.map(|(&id, it)| (id, it.frozen = Some((until, VecDeque::new()))).0);
        for id in frozen.collect::<Vec<_>>() {
            self.at(until, Step::Remedy(Remedy::Thaw(id)));
        }
        Some(())
    }

    /// A process that is killed closes its links. A machine that loses power does not.
    fn kill_node(&mut self, host: HostId, replaced_at: Time) -> String {
        let is_silent = self.random.u8(..3) == 0;
        let name = self.nodes.running.get(&host).map(|it| it.me.node.clone()).unwrap_or_default();
        self.remove_node(
            host,
            if is_silent { 10 * self.nodes.failure_timeout } else { Duration::ZERO },
        );
        self.at(replaced_at, Step::Remedy(Remedy::AddNode));
        if is_silent {
            self.cut_power(Some(&name));
        }
        let is_harmed = self.journals.are_on_disks && self.random.u8(..3) == 0;
        let harm = is_harmed.then(|| self.spoil_disk(Some(&name))).flatten();
        let harm = harm.map(|harm| format!(", and {harm}")).unwrap_or_default();
        format!("node {host} dies{}{harm}", if is_silent { " in silence" } else { "" })
    }

    /// A full disk gets room. A node whose sync has failed is started again.
    pub(in crate::sim) fn mend_journal(&mut self, host: HostId) {
        let Some(process) = self.nodes.running.get(&host) else { return };
        let Some(mut platter) = self.journals.platter(&process.me.node).map(|it| it.lock()) else {
            return;
        };
        let was_harmless =
            std::mem::take(&mut platter.is_full) | std::mem::take(&mut platter.fails_syncs);
        drop(platter);
        if !was_harmless {
            self.log(format_args!("node {host} is started again"));
            self.remove_node(host, Duration::ZERO);
            self.at(self.now, Step::Remedy(Remedy::AddNode));
        }
    }

    fn drain(&mut self, host: HostId, replaced_at: Time) {
        self.at(
            self.now,
            Step::Node(host, NodeStep::Input(Box::new(NodeInput::Stop(Intent::Leave)))),
        );
        self.at(replaced_at, Step::Remedy(Remedy::AddNode));
    }

    /// New settings come by a rolling restart, which has begun once the supervisor has left.
    pub(in crate::sim) fn roll_supervisor(&mut self) -> Option<()> {
        let (&host, _) = self.nodes.running.iter().rfind(|(_, it)| it.supervises)?;
        self.drain(host, self.now);
        Some(())
    }

    /// Replaces a node that has an older program, once no other is leaving.
    pub(in crate::sim) fn roll_next(&mut self, pace: Duration) {
        let old = self.nodes.running.iter().filter(|(_, it)| it.version < self.graph.version());
        let Some(host) = self.random.choice(old.map(|(&host, _)| host).collect::<Vec<_>>()) else {
            return;
        };
        if !self.control.restarting
            && self.nodes.running.values().all(|it| !it.leaving)
            && self.can_stop_without(0)
        {
            self.log(format_args!("node {host} is to make way for a newer one"));
            self.drain(host, self.now + pace / 2);
        }
        self.at(self.now + pace + Duration::from_millis(1), Step::Remedy(Remedy::Roll(pace)));
    }

    /// One node is asked to stop all. Any that did not hear of that is stopped a little later.
    pub(in crate::sim) fn stop_nodes(&mut self, first: HostId) {
        for host in self.nodes.running.keys().copied().collect::<Vec<_>>() {
            let wait = if host == first { Duration::ZERO } else { 2 * self.nodes.failure_timeout };
            let stop = NodeStep::Input(Box::new(NodeInput::Stop(Intent::StopAll)));
            self.at(self.now + wait, Step::Node(host, stop));
        }
    }

    fn disturb_node(&mut self, fault: &Fault, host: HostId) -> Option<String> {
        let (mut links, lasts) = (self.nodes.links.of(host), fault.lasts);
        let (link, other) = self.random.choice(links.clone())?;
        if fault.kind == Kind::ResetLink {
            self.reset(link, host, other);
            return Some(format!("the link between nodes {host} and {other} is reset"));
        }
        let (outward, inward, way) =
            [(true, false, "from"), (false, true, "to"), (true, true, "from or to")]
                [self.random.usize(..3)];
        if fault.kind == Kind::Delay || self.random.u8(..3) == 0 {
            links = vec![(link, other)];
        }
        let only_bulk = fault.kind == Kind::Delay && self.random.bool();
        for &(_, other) in &links {
            let ways = [outward.then_some((host, other)), inward.then_some((other, host))];
            for (from, to) in ways.into_iter().flatten() {
                match fault.kind {
                    Kind::Delay => self.network.stall(
                        (Address::Node(from), Address::Node(to)),
                        only_bulk,
                        self.now + lasts,
                    ),
                    _ => self.bar((from, to), self.now + lasts),
                }
            }
        }
        let others: Vec<_> = links.iter().map(|(_, other)| other.0).collect();
        let what = if only_bulk { "no bulk" } else { "nothing" };
        Some(format!("{what} gets {way} node {host} on its links with {others:?} for {lasts:?}"))
    }
}
