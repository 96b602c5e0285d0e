//! Links between replicas, to the supervisor, and between nodes. Each is in order, until it loses a suffix.
//! Between nodes, control messages overtake bulk.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use standfast_replication::{HostId, ReplicaId, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Address {
    Supervisor,
    Replica(ReplicaId),
    Node(HostId),
    Clients,
}

pub(super) type Link = (Address, Address);

#[derive(Default)]
struct State {
    /// Rises when the link breaks. What was sent before never arrives.
    connection: u64,
    /// Of control, and of bulk.
    last_arrival: [Time; 2],
    cuts: u32,
}

pub(super) struct Network {
    links: BTreeMap<Link, State>,
    usual_us: u64,
    pub(super) duplicating: u32,
}

impl Network {
    pub(super) fn new(random: &mut Rng) -> Self {
        Self {
            links: BTreeMap::new(),
            usual_us: [20, 200, 1000][random.usize(..3)],
            duplicating: 0,
        }
    }

    /// When a message sent now arrives, and on which connection, unless it is lost at once.
    pub(super) fn send(
        &mut self,
        link: Link,
        bulk: bool,
        now: Time,
        random: &mut Rng,
    ) -> Option<(Time, u64)> {
        let state = self.links.entry(link).or_default();
        let most_us = if random.u8(..40) == 0 { 10 * self.usual_us } else { self.usual_us };
        let arrival = &mut state.last_arrival[usize::from(bulk)];
        *arrival = (now + Duration::from_micros(random.u64(..most_us))).max(*arrival);
        (state.cuts == 0).then_some((*arrival, state.connection))
    }

    pub(super) fn arrives(&self, link: Link, connection: u64) -> bool {
        self.links.get(&link).is_some_and(|state| state.connection == connection)
    }

    /// The links that have carried anything, and that `wanted` picks.
    pub(super) fn links(&self, wanted: impl Fn(Link) -> bool) -> Vec<Link> {
        self.links.keys().copied().filter(|&link| wanted(link)).collect()
    }

    pub(super) fn stall(&mut self, link: Link, only_bulk: bool, until: Time) {
        let state = self.links.entry(link).or_default();
        for it in &mut state.last_arrival[usize::from(only_bulk)..] {
            *it = until.max(*it);
        }
    }

    pub(super) fn cut(&mut self, link: Link) {
        let state = self.links.entry(link).or_default();
        state.connection += 1;
        state.cuts += 1;
    }

    pub(super) fn mend(&mut self, link: Link) {
        self.links.entry(link).or_default().cuts -= 1;
    }
}
