//! Links between nodes, as TCP has them: in order, late while the way is barred, and losing a
//! suffix when they break. Each end learns of that in its own time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use standfast::internal::{Miss, NodeInput, NodeMessage};
use standfast_replication::{HostId, Time};

use super::NodeStep;
use crate::sim::network::Address;
use crate::sim::{Step, World};

#[derive(Default)]
pub(super) struct Links {
    last: u64,
    /// The ends of each link that neither has closed.
    open: BTreeMap<u64, [HostId; 2]>,
    /// The link that a node uses for another.
    used: BTreeMap<(HostId, HostId), u64>,
    /// What is still on its way on these is lost.
    severed: BTreeSet<u64>,
    /// Until when nothing gets from one node to another.
    barred: BTreeMap<(HostId, HostId), Time>,
}

impl Links {
    pub(super) fn of(&self, host: HostId) -> Vec<(u64, HostId)> {
        let other = |(&link, &[a, b]): (&u64, &[HostId; 2])| {
            (a == host || b == host).then_some((link, if a == host { b } else { a }))
        };
        self.open.iter().filter_map(other).collect()
    }

    /// Whether `input` gets through to the node `to`.
    pub(super) fn admits(&mut self, to: HostId, input: &NodeInput) -> bool {
        match *input {
            NodeInput::Linked(from, link, _) => _ = self.used.insert((to, from), link),
            NodeInput::Heard(from, link, _) => {
                return self.used.get(&(to, from)) == Some(&link) && !self.severed.contains(&link);
            }
            _ => {}
        }
        true
    }
}

impl World<'_> {
    /// Returns when `input` will arrive.
    fn carry(&mut self, (from, to): (HostId, HostId), bulk: bool, input: NodeInput) -> Time {
        let way = (Address::Node(from), Address::Node(to));
        let sent = self.network.send(way, bulk, self.now, &mut self.random);
        let arrival = sent.map_or(self.now, |(arrival, _)| arrival);
        self.at(arrival, Step::Node(to, NodeStep::Input(Box::new(input))));
        arrival
    }

    /// Without a link it is lost.
    pub(in crate::sim) fn send_afar(&mut self, from: HostId, to: HostId, message: NodeMessage) {
        let bulk = message.is_bulk();
        if let Some(&link) = self.nodes.links.used.get(&(from, to)) {
            self.carry((from, to), bulk, NodeInput::Heard(from, link, Box::new(message)));
        }
    }

    pub(super) fn dial(&mut self, from: HostId, to: HostId) {
        let links = &self.nodes.links;
        let is_barred = |way| links.barred.get(&way).is_some_and(|&until| self.now < until);
        let answers = self.nodes.running.get(&to).is_some_and(|it| it.frozen.is_none());
        if !answers || is_barred((from, to)) || is_barred((to, from)) {
            let missed = NodeInput::Missed(to, Miss::Absent);
            let most_us = self.nodes.failure_timeout.as_micros() as u64;
            return self.soon(most_us, Step::Node(from, NodeStep::Input(Box::new(missed))));
        }
        let links = &mut self.nodes.links;
        links.last += 1;
        let link = links.last;
        links.open.insert(link, [from, to]);
        for (from, to) in [(from, to), (to, from)] {
            let name = self.nodes.running[&from].me.node.clone();
            let arrival = self.carry((from, to), false, NodeInput::Linked(from, link, name));
            self.network.stall((Address::Node(from), Address::Node(to)), true, arrival);
        }
    }

    /// `host` stops using its link to `other`.
    pub(super) fn cut(&mut self, host: HostId, other: HostId) {
        if let Some(link) = self.nodes.links.used.remove(&(host, other)) {
            self.close(link, (host, other), Duration::ZERO);
        }
    }

    /// The end `from` is gone, and `to` finds that out no sooner than after `delay`.
    pub(super) fn close(&mut self, link: u64, (from, to): (HostId, HostId), delay: Duration) {
        if self.nodes.links.open.remove(&link).is_none() {
            return;
        }
        if self.random.bool() {
            self.nodes.links.severed.insert(link);
        }
        if !delay.is_zero() {
            self.bar((from, to), self.now + delay);
        }
        self.carry((from, to), false, NodeInput::Broken(from, link));
    }

    /// The network breaks a link, whatever its ends want.
    pub(super) fn reset(&mut self, link: u64, a: HostId, b: HostId) {
        self.nodes.links.open.remove(&link);
        self.nodes.links.severed.insert(link);
        for (from, to) in [(a, b), (b, a)] {
            self.carry((from, to), false, NodeInput::Broken(from, link));
        }
    }

    pub(super) fn bar(&mut self, (from, to): (HostId, HostId), until: Time) {
        let barred = self.nodes.links.barred.entry((from, to)).or_default();
        *barred = until.max(*barred);
        self.network.stall((Address::Node(from), Address::Node(to)), false, until);
    }
}
