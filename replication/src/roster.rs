//! One node's view of a cluster: whom it hears, who supervises, and whether it should itself.
//!
//! None of this is about safety, which rests on the swap of the job record. It keeps a node that
//! is cut off from taking the job away from the others, and two nodes from taking it in turns.

use std::cmp::{Ordering, Reverse};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{HostId, Term, Time, is_default};

/// What a node has to do with supervising.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stance {
    /// It hears no supervisor.
    #[default]
    Adrift,
    /// It is trying to swap the next term in.
    Bidding,
    /// It supervises.
    Leading(Term),
    /// It hears a supervisor.
    Following,
}

/// What a node's application has asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Intent {
    /// Nothing.
    #[default]
    Stay,
    /// To hand over, and end here.
    Leave,
    /// To end the job on all nodes.
    StopAll,
}

/// What every node tells every other, several times within the failure timeout.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Beat {
    /// The nodes that it hears.
    pub hears: BTreeSet<HostId>,
    /// Its part in supervising.
    pub stance: Stance,
    /// Whether it can reach the job record.
    pub can_swap: bool,
    /// Whether it means to stay.
    pub intent: Intent,
    /// The version of its program.
    #[serde(default, skip_serializing_if = "is_default")]
    pub program: u32,
    /// Whether it would wait for more nodes before it bid.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gathers: bool,
    /// Whether its disk is failing, so that its replicas are better off elsewhere.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ailing: bool,
}

impl Beat {
    /// Of nodes that could supervise, the one with the least rank does. Only a node with the newest
    /// program can bring that in.
    fn rank(&self) -> (Intent, Reverse<u32>) {
        (self.intent, Reverse(self.program))
    }
}

#[derive(Debug)]
struct Peer {
    heard: Time,
    beat: Beat,
}

/// The other nodes, as this one sees them.
#[derive(Debug)]
pub struct Roster {
    me: HostId,
    timeout: Duration,
    own: Beat,
    peers: BTreeMap<HostId, Peer>,
    /// How many nodes are alive as far as the registry knows, this one included.
    members: usize,
    highest_term: Term,
    /// Since when nobody has been known to supervise.
    vacant_since: Option<Time>,
    rests_until: Time,
    /// After an outage nodes come back one by one. Until this time, a bid waits for all of them.
    gathers_until: Time,
    /// Since when others have been able to swap, while this node has not.
    outdone_since: Option<Time>,
    /// The nodes that take replicas, each with since when another of them has not heard it.
    hosts: BTreeMap<HostId, Option<Time>>,
    checked: Option<Time>,
}

impl Roster {
    /// The view of node `me`, which gives up on a node that is silent for `timeout`.
    pub fn new(me: HostId, program: u32, timeout: Duration) -> Self {
        Self {
            me,
            timeout,
            own: Beat { program, ..Beat::default() },
            peers: BTreeMap::new(),
            members: 1,
            highest_term: Term(0),
            vacant_since: None,
            rests_until: Time(0),
            gathers_until: Time(0),
            outdone_since: None,
            hosts: BTreeMap::new(),
            checked: None,
        }
    }

    /// How often to send a beat, and to call [`Self::expire`].
    pub fn period(&self) -> Duration {
        self.timeout / 10
    }

    /// What to tell the others.
    pub fn beat(&self) -> Beat {
        let follows = self.own.stance == Stance::Adrift && self.leader().is_some();
        let stance = if follows { Stance::Following } else { self.own.stance };
        Beat { hears: self.peers.keys().copied().collect(), stance, ..self.own.clone() }
    }

    /// Takes a peer's beat.
    pub fn hear(&mut self, host: HostId, beat: Beat, now: Time) {
        if let Stance::Leading(term) = beat.stance {
            self.highest_term = self.highest_term.max(term);
        }
        if self.peers.get(&host).is_none_or(|known| known.beat.hears != beat.hears) {
            self.rests_until = now;
        }
        self.peers.insert(host, Peer { heard: now, beat });
    }

    /// The connection to a peer is gone.
    pub fn lose(&mut self, host: HostId) {
        self.peers.remove(&host);
    }

    /// Forgets, and returns, the peers that have been silent for too long.
    pub fn expire(&mut self, now: Time) -> Vec<HostId> {
        // A node that was itself paused has no evidence against anybody.
        if self.checked.replace(now).is_some_and(|last| now - last > self.timeout / 2) {
            for peer in self.peers.values_mut() {
                peer.heard = now;
            }
        }
        let silent = self.peers.extract_if(.., |_, peer| now - peer.heard >= self.timeout);
        silent.map(|(host, _)| host).collect()
    }

    /// When a peer that says nothing more expires.
    pub fn deadline(&self) -> Option<Time> {
        self.peers.values().map(|peer| peer.heard + self.timeout).min()
    }

    /// Notes how many nodes the registry lists, or with `None` that it cannot be reached.
    pub fn registered(&mut self, members: Option<usize>) {
        self.own.can_swap = members.is_some();
        self.members = members.unwrap_or(self.members);
    }

    /// Notes what the application asks for. That cannot be taken back.
    pub fn intend(&mut self, intent: Intent) {
        self.own.intent = self.own.intent.max(intent);
    }

    /// Notes whether this node's disk is failing.
    pub fn ail(&mut self, is_ailing: bool) {
        self.own.ailing = is_ailing;
    }

    /// The nodes whose disks are failing.
    pub fn ailing(&self) -> BTreeSet<HostId> {
        let others = self.peers.iter().map(|(&host, peer)| (host, &peer.beat));
        others.chain([(self.me, &self.own)]).filter(|(_, it)| it.ailing).map(|it| it.0).collect()
    }

    /// What each node, this one too, means to do.
    pub fn intents(&self) -> impl Iterator<Item = (HostId, Intent)> {
        let others = self.peers.iter().map(|(&host, peer)| (host, peer.beat.intent));
        others.chain([(self.me, self.own.intent)])
    }

    /// This node has swapped `term` in.
    pub fn lead(&mut self, term: Term) {
        self.own.stance = Stance::Leading(term);
        self.highest_term = self.highest_term.max(term);
    }

    /// This node no longer supervises or bids, and lets others try before it does again.
    pub fn resign(&mut self, now: Time) {
        self.own.stance = Stance::Adrift;
        self.rests_until = now + self.timeout;
        self.outdone_since = None;
        self.hosts.clear();
    }

    /// The node that supervises in the latest term, if it is heard.
    pub fn leader(&self) -> Option<HostId> {
        let leads = |beat: &Beat| beat.stance == Stance::Leading(self.highest_term);
        let other = || self.peers.iter().find(|(_, peer)| leads(&peer.beat)).map(|(&host, _)| host);
        leads(&self.own).then_some(self.me).or_else(other)
    }

    /// Whether `host` may end the job: it supervises, or tries to while nobody does. An older program may
    /// fail to only because it is older.
    pub fn obeys(&self, host: HostId) -> bool {
        let beat = self.peers.get(&host).map(|peer| &peer.beat);
        let bids =
            beat.is_some_and(|it| it.stance == Stance::Bidding && it.program >= self.own.program);
        self.leader().map_or(bids, |leader| leader == host)
    }

    /// Whether this node only bids, and another does too. That may have won, and not said so yet.
    pub fn has_rival(&self) -> bool {
        self.own.stance == Stance::Bidding
            && self.peers.values().any(|it| it.beat.stance == Stance::Bidding)
    }

    /// The peers that are not about to expire. When one node is cut off, all its peers fall
    /// silent at once, and it must not act on the first of them as if the others were there.
    fn fresh(&self, now: Time) -> impl Iterator<Item = (HostId, &Beat)> {
        let fresh = self.peers.iter().filter(move |(_, peer)| now - peer.heard < self.timeout / 2);
        fresh.map(|(&host, peer)| (host, &peer.beat))
    }

    /// How the nodes that this one hears compare with half of all.
    pub fn share(&self, now: Time) -> Ordering {
        (2 * (1 + self.fresh(now).count())).cmp(&self.members.max(1 + self.peers.len()))
    }

    /// Whether to try to take over now. The oldest node tries first.
    pub fn bid(&mut self, now: Time) -> bool {
        let is_vacant = self.own.stance == Stance::Adrift
            && self.leader().is_none()
            && self.fresh(now).all(|(_, beat)| beat.stance == Stance::Adrift);
        if self.share(now).is_lt() {
            self.gathers_until = now + (6 * self.timeout).max(Duration::from_secs(3));
        }
        // All are back, or have come, so the supervisor's death need not wait for anybody.
        if now < self.gathers_until
            && self.leader().is_some()
            && self.agreeing().len() >= self.members
        {
            self.gathers_until = now;
        }
        self.own.gathers = now < self.gathers_until && self.agreeing().len() < self.members;
        if !is_vacant || !self.own.can_swap || self.share(now).is_lt() || self.own.gathers {
            self.vacant_since = None;
            return false;
        }
        let goes_first = |(host, beat): &(HostId, &Beat)| {
            beat.can_swap && (beat.rank(), *host) < (self.own.rank(), self.me)
        };
        let turn = self.timeout / 2 * self.fresh(now).filter(goes_first).count() as u32;
        let due = now >= self.rests_until.max(*self.vacant_since.get_or_insert(now) + turn);
        if due {
            self.own.stance = Stance::Bidding;
        }
        due
    }

    /// Whether a node that supervises, or bids, should leave that to others.
    pub fn should_resign(&mut self, now: Time) -> bool {
        let outranked = match self.own.stance {
            Stance::Leading(term) => term < self.highest_term,
            // It would judge the winner's replicas by the few nodes that it heard when it bid.
            Stance::Bidding => self.leader().is_some(),
            _ => false,
        };
        // When the registry itself fails or returns, nodes notice that one after another.
        let is_outdone = !self.own.can_swap && self.fresh(now).any(|(_, beat)| beat.can_swap);
        self.outdone_since = is_outdone.then(|| self.outdone_since.unwrap_or(now));
        let wait_limit = (2 * self.timeout).max(Duration::from_secs(1));
        let loses_a_host =
            self.hosts.keys().any(|it| *it != self.me && !self.peers.contains_key(it));
        let is_cut_off = self.share(now).is_lt() && loses_a_host;
        let is_heir = |(host, beat): (HostId, &Beat)| {
            let is_able = beat.can_swap && !beat.gathers && self.hosts.contains_key(&host);
            is_able && beat.intent == Intent::Stay && beat.program > self.own.program
        };
        let is_outdated = self.leader() == Some(self.me)
            && self.own.intent != Intent::StopAll
            && self.fresh(now).any(is_heir);
        outranked
            || is_cut_off
            || is_outdated
            || self.outdone_since.is_some_and(|since| now - since > wait_limit)
    }

    /// Nodes that all hear each other: this one, then those that take replicas, then the oldest.
    fn agreeing(&self) -> BTreeSet<HostId> {
        let hears = |a: HostId, b: HostId| a == self.me || self.peers[&a].beat.hears.contains(&b);
        let mut candidates: Vec<_> = self.peers.keys().copied().collect();
        candidates.sort_by_key(|host| !self.hosts.contains_key(host));
        let mut agreeing = BTreeSet::from([self.me]);
        for host in candidates {
            if agreeing.iter().all(|&other| hears(host, other) && hears(other, host)) {
                agreeing.insert(host);
            }
        }
        agreeing
    }

    /// The nodes that a supervisor may place replicas on, with their versions. Of two that stop hearing each other one
    /// is left out, but only after the timeout, since the usual cause is that one has died.
    pub fn hosts(&mut self, now: Time) -> BTreeMap<HostId, u32> {
        let mut hosts: BTreeMap<_, _> = self.agreeing().into_iter().map(|it| (it, None)).collect();
        for (&host, since) in self.hosts.iter().filter(|(host, _)| self.peers.contains_key(host)) {
            let since = since.unwrap_or(now);
            if now - since < self.timeout {
                hosts.entry(host).or_insert(Some(since));
            }
        }
        self.hosts = hosts;
        let program = |host| self.peers.get(host).map_or(&self.own, |peer| &peer.beat).program;
        self.hosts.keys().map(|host| (*host, program(host))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bidder_with_an_older_program_cannot_end_a_newer_node() {
        let mut roster = Roster::new(HostId(1), 1, Duration::from_secs(1));
        for program in [0, 1] {
            roster.hear(
                HostId(2),
                Beat { stance: Stance::Bidding, program, ..Beat::default() },
                Time(0),
            );
            assert_eq!(roster.obeys(HostId(2)), program == 1);
        }
    }

    #[test]
    fn of_two_that_bid_at_once_the_loser_gives_way() {
        let (mut roster, now) = (Roster::new(HostId(1), 0, Duration::from_secs(1)), Time(0));
        let beat = |stance| Beat { stance, hears: [HostId(1)].into(), ..Beat::default() };
        roster.registered(Some(1));
        assert!(roster.bid(now) && !roster.has_rival());
        roster.hear(HostId(2), beat(Stance::Bidding), now);
        assert!(roster.has_rival() && !roster.should_resign(now));
        roster.hear(HostId(2), beat(Stance::Leading(Term(1))), now);
        assert!(roster.should_resign(now));
    }
}
