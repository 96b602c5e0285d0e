//! Who supervises, when nodes die and links are cut.

use std::collections::BTreeSet;
use std::time::Duration;

use standfast_replication::{HostId, Roster, Term, Time};

const TIMEOUT: Duration = Duration::from_millis(500);

struct Nodes {
    rosters: Vec<Roster>,
    cuts: BTreeSet<(usize, usize)>,
    now: Time,
    /// Who won each term.
    winners: Vec<usize>,
    /// The hosts that the last winner has.
    hosts: BTreeSet<HostId>,
}

impl Nodes {
    fn new(count: usize) -> Self {
        let mut rosters: Vec<_> =
            (0..count).map(|n| Roster::new(HostId(n as u64), 0, TIMEOUT)).collect();
        rosters.iter_mut().for_each(|roster| roster.registered(Some(count)));
        let mut nodes = Self {
            rosters,
            cuts: BTreeSet::new(),
            now: Time(0),
            winners: Vec::new(),
            hosts: BTreeSet::new(),
        };
        nodes.run();
        nodes
    }

    fn cut(&mut self, node: usize, others: impl IntoIterator<Item = usize>) {
        self.cuts.extend(others.into_iter().flat_map(|other| [(node, other), (other, node)]));
    }

    /// Five seconds of beats. A bid is won as the coordinator would have it.
    fn run(&mut self) {
        self.run_for(100);
    }

    fn run_for(&mut self, beats: usize) {
        for _ in 0..beats {
            self.now = self.now + TIMEOUT / 10;
            (0..self.rosters.len()).for_each(|node| self.step(node));
        }
    }

    fn step(&mut self, node: usize) {
        let (now, roster) = (self.now, &mut self.rosters[node]);
        roster.expire(now);
        let leads = roster.leader() == Some(HostId(node as u64));
        if leads && (roster.should_resign(now) || self.winners.last() != Some(&node)) {
            roster.resign(now);
        } else if leads {
            self.hosts = roster.hosts(now).into_keys().collect();
        } else if roster.bid(now) {
            let hosts: BTreeSet<_> = roster.hosts(now).into_keys().collect();
            if roster.share(now).is_gt() || !hosts.is_disjoint(&self.hosts) {
                self.winners.push(node);
                self.hosts = hosts;
                roster.lead(Term(self.winners.len() as u64));
            } else {
                roster.resign(now);
            }
        }
        let beat = roster.beat();
        for other in
            (0..self.rosters.len()).filter(|&it| it != node && !self.cuts.contains(&(node, it)))
        {
            self.rosters[other].hear(HostId(node as u64), beat.clone(), now);
        }
    }

    fn hosts(&self) -> Vec<u64> {
        self.hosts.iter().map(|host| host.0).collect()
    }
}

#[test]
fn a_node_that_is_cut_off_never_takes_over_and_the_oldest_of_the_rest_does() {
    let mut nodes = Nodes::new(5);
    nodes.cut(4, 0..4);
    nodes.run();
    assert_eq!((&nodes.winners[..], nodes.hosts()), (&[0][..], vec![0, 1, 2, 3]));
    nodes.cut(0, 1..4);
    nodes.run();
    assert_eq!((&nodes.winners[..], nodes.hosts()), (&[0, 1][..], vec![1, 2, 3]));
    nodes.cuts.clear();
    nodes.run();
    assert_eq!((&nodes.winners[..], nodes.hosts()), (&[0, 1][..], vec![0, 1, 2, 3, 4]));
}

#[test]
fn a_supervisor_that_cannot_swap_gives_way_only_to_a_node_that_can() {
    let mut nodes = Nodes::new(3);
    nodes.rosters[0].registered(None);
    nodes.step(0);
    nodes.rosters.iter_mut().for_each(|roster| roster.registered(None));
    nodes.run();
    assert_eq!(nodes.winners, [0]);
    nodes.rosters[2].registered(Some(3));
    nodes.run();
    assert_eq!(nodes.winners, [0, 2]);
}

#[test]
fn however_links_are_cut_the_term_comes_to_rest_with_hosts_that_hear_each_other() {
    for count in 2..=5 {
        let pairs: Vec<_> = (0..count).flat_map(|a| (0..a).map(move |b| (a, b))).collect();
        for pattern in 0..1u32 << pairs.len() {
            let mut nodes = Nodes::new(count);
            let cut = pairs.iter().enumerate().filter(|(bit, _)| pattern >> bit & 1 == 1);
            cut.for_each(|(_, &(a, b))| nodes.cut(a, [b]));
            nodes.run();
            let terms = nodes.winners.len();
            nodes.run();
            assert_eq!(nodes.winners.len(), terms, "{:?} flaps", nodes.cuts);
            let leader = HostId(nodes.winners[terms - 1] as u64);
            let is_host = |node: usize| nodes.hosts.contains(&HostId(node as u64));
            let is_split = nodes.cuts.iter().any(|&(a, b)| is_host(a) && is_host(b));
            assert!(
                !is_split || nodes.rosters[leader.0 as usize].leader() != Some(leader),
                "{:?}",
                nodes.cuts
            );
        }
    }
}

#[test]
fn after_an_outage_the_first_two_to_meet_wait_for_the_third() {
    let mut nodes = Nodes::new(3);
    nodes.cut(0, [1, 2]);
    nodes.cut(1, [2]);
    nodes.run();
    nodes.cuts.retain(|&(a, b)| a == 2 || b == 2);
    nodes.run_for(20);
    assert_eq!(nodes.winners, [0]);
    nodes.cuts.clear();
    nodes.run_for(5);
    assert_eq!((nodes.winners.len(), nodes.hosts()), (2, vec![0, 1, 2]));
}

#[test]
fn once_all_have_met_the_supervisors_death_waits_for_nobody() {
    let mut nodes = Nodes::new(3);
    nodes.cut(0, [1, 2]);
    nodes.cut(1, [2]);
    nodes.run();
    nodes.cuts.clear();
    nodes.run_for(5);
    let (terms, leader) = (nodes.winners.len(), *nodes.winners.last().unwrap());
    nodes.cut(leader, (0..3).filter(|&other| other != leader));
    nodes.run_for(15);
    assert_eq!(nodes.winners.len(), terms + 1);
}
