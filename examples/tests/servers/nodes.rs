//! Three `ledger` processes on three machines, with etcd and MinIO on a fourth.

use std::time::Duration;

use serde_json::Value;
use standfast::Mode;

use crate::network::{HUB, Network, address};
use crate::support::*;

const NODES: [usize; 3] = [1, 2, 3];
/// Enough for five minutes at the rate at which faults strike.
const PAYMENTS: u32 = 6000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    Freeze,
    /// It still reaches etcd and the store.
    CutFromNodes,
    CutFromAll,
}

struct Rig {
    nodes: [Option<Process>; 4],
    etcd: Option<Process>,
    _minio: Process,
    network: Network,
    scratch: Scratch,
    mode: Mode,
    output: &'static str,
    payments: u32,
    /// What has been published so far.
    seen: Vec<String>,
}

fn name(node: usize) -> String {
    format!("n{node}")
}

impl Rig {
    fn new(mode: Mode, commit: &str, output: &'static str) -> Self {
        Self::with_payments(PAYMENTS, mode, commit, output)
    }

    fn with_payments(payments: u32, mode: Mode, commit: &str, output: &'static str) -> Self {
        let (scratch, network, hub) =
            (Scratch::with_payments(payments), Network::new(3), address(HUB));
        let minio = network.start_minio(&scratch);
        let settings = format!(
            "parallelism = 2\nreplication = {{ mode = '{mode}', journal = false }}\noutput.commit = '{commit}'\n\
             checkpoint = {{ store = 's3://bucket/ledger', interval = '700ms' }}\n\
             monitor.listen = '127.0.0.1:9464'\n\
             [cluster]\netcd = ['http://{hub}:2379']\nmin_nodes = 3\nfailure_timeout = '1s'\n\
             allow_plaintext = true"
        );
        scratch.write("standfast.toml", settings);
        let mut rig = Self {
            nodes: Default::default(),
            etcd: None,
            _minio: minio,
            network,
            scratch,
            mode,
            output,
            seen: Vec::new(),
            payments,
        };
        rig.start_etcd();
        NODES.into_iter().for_each(|node| rig.start(node, "--rate 20"));
        rig.settle(&NODES);
        rig
    }

    fn start_etcd(&mut self) {
        let line = format!("etcd {}", etcd_flags(&format!("http://{}:2379", address(HUB))));
        self.etcd = Some(Process::start(
            &self.scratch,
            "etcd",
            &mut self.network.command(HUB, &self.scratch, &line),
        ));
    }

    fn start(&mut self, node: usize, flags: &str) {
        let line =
            format!("{LEDGER} {INPUTS} --output {} --config standfast.toml {flags}", self.output);
        let mut command = self.network.command(node, &self.scratch, &line);
        command.env("STANDFAST_CLUSTER_NODE", name(node));
        command.env("STANDFAST_CLUSTER_LISTEN", format!("{}:7001", address(node)));
        command.env("AWS_ENDPOINT", format!("http://{}:9000", address(HUB)));
        command.envs(DUMMY_KEYS);
        self.nodes[node] = Some(Process::start(&self.scratch, &name(node), &mut command));
    }

    fn signal(&self, node: usize, what: Signal) {
        signal(&self.nodes[node].as_ref().unwrap().0, what);
    }

    fn snapshot(&self, node: usize) -> Value {
        let body = self.network.get(node, 9464, "/page.json").map(|(_, body)| body);
        serde_json::from_str::<Value>(&body.unwrap_or_default()).unwrap_or_default()["snapshot"]
            .take()
    }

    fn supervisor(&self) -> usize {
        let supervisor = self.snapshot(1)["supervisor"].take();
        NODES.into_iter().find(|&node| supervisor == name(node)).unwrap()
    }

    fn published(&self) -> Vec<String> {
        match self.output {
            "-" => {
                sorted_lines(&NODES.map(|node| self.scratch.read(&format!("n{node}.out"))).concat())
            }
            _ => self.scratch.published(),
        }
    }

    fn running(&mut self) -> usize {
        let statuses = self.nodes.iter_mut().flatten().map(|node| node.0.try_wait().unwrap());
        statuses.filter(Option::is_none).count()
    }

    fn wait(&mut self, mut holds: impl FnMut(&Self) -> bool) {
        until(|| {
            std::thread::sleep(Duration::from_millis(100));
            assert_eq!(self.running(), self.nodes.iter().flatten().count(), "a node has ended");
            holds(self)
        });
    }

    fn flows(&mut self) {
        let before = self.published().len();
        self.wait(|rig| rig.published().len() > before);
        let now = self.published();
        assert!(self.seen.iter().all(|line| now.binary_search(line).is_ok()), "a line vanished");
        self.seen = now;
    }

    /// Waits until the job runs on `nodes` alone, protected and at rest, and output flows.
    fn settle(&mut self, nodes: &[usize]) {
        let followed = !matches!(self.mode, Mode::Changelog | Mode::None);
        let is_among = |host: &Value| nodes.iter().any(|&node| *host == name(node));
        let is_settled = |snapshot: Value| {
            let tasks = snapshot["tasks"].as_array().cloned().unwrap_or_default();
            let seats = |task: &Value| {
                [vec![task["primary"].clone()], task["standbys"].as_array().unwrap().clone()]
                    .concat()
            };
            let is_whole = |task: &Value| {
                seats(task).len() == 1 + usize::from(followed) && task["joining"][0].is_null()
            };
            let all: Vec<_> = tasks.iter().flat_map(seats).collect();
            let is_used = |&node: &usize| !followed || all.contains(&name(node).into());
            is_among(&snapshot["supervisor"])
                && !all.is_empty()
                && all.iter().all(is_among)
                && tasks.iter().all(is_whole)
                && nodes.iter().all(is_used)
        };
        let hears_all =
            |rig: &Self, node| nodes.iter().all(|&it| it == node || rig.hears(node, it));
        self.wait(|rig| nodes.iter().all(|&it| hears_all(rig, it) && is_settled(rig.snapshot(it))));
        self.flows();
    }

    /// Whether the last that `node` said of `other` is that it has joined.
    fn hears(&self, node: usize, other: usize) -> bool {
        let log = self.scratch.read(&format!("n{node}.log"));
        let last = |what| log.rfind(&format!("node n{other} {what}"));
        last("has joined") > last("is out of touch")
    }

    fn said(&self, what: &str) -> usize {
        NODES
            .iter()
            .map(|node| self.scratch.read(&format!("n{node}.log")).matches(what).count())
            .sum()
    }

    /// Strikes each node in turn, the supervisor's first.
    fn strike_each(&mut self, fault: Fault) {
        self.strike(fault, NODES.into_iter().cycle().skip(self.supervisor() - 1).take(3));
    }

    /// A node that has a primary: the supervisor's if `is_supervisor`, or else another, as far as there is one.
    fn busy_node(&self, is_supervisor: bool) -> usize {
        let (tasks, supervisor) = (self.snapshot(1)["tasks"].take(), self.supervisor());
        let is_busy =
            |node: &usize| tasks.as_array().unwrap().iter().any(|it| it["primary"] == name(*node));
        NODES
            .into_iter()
            .filter(is_busy)
            .max_by_key(|&node| (node == supervisor) == is_supervisor)
            .unwrap()
    }

    fn strike(&mut self, fault: Fault, victims: impl IntoIterator<Item = usize>) {
        let incidents = self.said("failed over") + self.said("rolled back");
        for victim in victims {
            let others: Vec<_> = NODES.into_iter().filter(|&node| node != victim).collect();
            match fault {
                Fault::Kill => self.nodes[victim] = None,
                Fault::Freeze => self.signal(victim, Signal::SIGSTOP),
                Fault::CutFromNodes => self.network.cut(victim, others.iter().copied()),
                Fault::CutFromAll => self.network.cut(victim, others.iter().copied().chain([HUB])),
            }
            self.wait(|rig| others.iter().all(|&other| !rig.hears(other, victim)));
            self.settle(&others);
            match fault {
                Fault::Kill => self.start(victim, "--rate 20"),
                Fault::Freeze => self.signal(victim, Signal::SIGCONT),
                Fault::CutFromNodes | Fault::CutFromAll => self.network.heal(victim),
            }
            self.settle(&NODES);
        }
        assert!(
            self.said("failed over") + self.said("rolled back") > incidents,
            "{fault:?} struck no primary"
        );
    }

    fn restart_etcd(&mut self) {
        let complaints = self.said("cannot use etcd");
        self.etcd = None;
        self.wait(|rig| rig.said("cannot use etcd") >= complaints + 3);
        self.start_etcd();
        self.settle(&NODES);
    }

    fn restart_in_turn(&mut self) {
        let rollbacks = self.said("rolled back");
        for node in NODES {
            self.signal(node, Signal::SIGTERM);
            assert!(self.nodes[node].take().unwrap().ends_well());
            self.start(node, "--rate 20");
            self.settle(&NODES);
        }
        assert_eq!(self.said("rolled back"), rollbacks);
    }

    /// Ends all nodes with `how`, and lets new ones finish the job at full speed.
    fn finish(mut self, how: Signal) {
        NODES.into_iter().for_each(|node| self.signal(node, how));
        for node in NODES {
            assert_eq!(self.nodes[node].take().unwrap().ends_well(), how == Signal::SIGTERM);
        }
        assert!(self.published().len() < 3 * self.payments as usize, "the input ran out too soon");
        NODES.into_iter().for_each(|node| self.start(node, ""));
        // However long it takes, it is not stuck while its output grows.
        while self.running() > 0 {
            let before = self.published().len();
            until(|| {
                std::thread::sleep(Duration::from_millis(300));
                self.running() == 0 || self.published().len() > before
            });
        }
        NODES.into_iter().for_each(|node| assert!(self.nodes[node].take().unwrap().ends_well()));
        self.scratch.write("all", self.published().join("\n"));
        self.scratch.check_ledger(if self.output == "-" { "--repeats all" } else { "out" });
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        for node in NODES.into_iter().filter(|_| std::thread::panicking()) {
            let log = self.scratch.read(&format!("n{node}.log"));
            let last: Vec<_> = log.lines().rev().take(25).collect();
            eprintln!(
                "n{node}, latest first:\n{}\n{}\n",
                last.join("\n"),
                self.snapshot(node)["health"]
            );
        }
    }
}

const FAULTS: [Fault; 4] = [Fault::Kill, Fault::Freeze, Fault::CutFromNodes, Fault::CutFromAll];

/// Each fault strikes one node. Among the modes, each strikes a supervisor too.
fn survives_everything(mode: Mode) {
    let mut rig = Rig::new(mode, "checkpoint", "out");
    for (turn, fault) in FAULTS.into_iter().enumerate() {
        rig.strike(fault, [rig.busy_node((turn + mode as usize).is_multiple_of(2))]);
    }
    survives_restarts(rig);
}

fn survives_restarts(mut rig: Rig) {
    assert_eq!(rig.said("rolled back") > 0, rig.mode == Mode::None);
    rig.restart_etcd();
    rig.restart_in_turn();
    rig.finish(Signal::SIGKILL);
}

#[test]
#[ignore = "it is too long for CI; `just long` runs it"]
fn every_mode_survives_every_fault_on_every_node() {
    for mode in Mode::ALL {
        let mut rig = Rig::with_payments(2 * PAYMENTS, *mode, "checkpoint", "out");
        for fault in FAULTS {
            rig.strike_each(fault);
        }
        survives_restarts(rig);
    }
}

#[test]
fn passive_survives_everything() {
    survives_everything(Mode::Passive);
}

#[test]
fn active_survives_everything() {
    survives_everything(Mode::Active);
}

#[test]
fn changelog_survives_everything() {
    survives_everything(Mode::Changelog);
}

#[test]
fn upstream_backup_survives_everything() {
    survives_everything(Mode::UpstreamBackup);
}

#[test]
fn none_survives_everything() {
    survives_everything(Mode::None);
}

#[test]
fn journals_keep_prompt_output_exact_through_the_loss_of_all_nodes() {
    let mut rig = Rig::new(Mode::Changelog, "replicated", "out");
    rig.strike_each(Fault::Freeze);
    rig.finish(Signal::SIGKILL);
}

#[test]
fn printed_lines_are_never_lost_and_repeat_only_identically() {
    let mut rig = Rig::new(Mode::Passive, "replicated", "-");
    rig.strike_each(Fault::Kill);
    rig.strike_each(Fault::Freeze);
    rig.finish(Signal::SIGTERM);
}

#[test]
fn without_etcd_output_flows_and_nobody_is_promoted() {
    let mut rig = Rig::new(Mode::Passive, "replicated", "out");
    rig.etcd = None;
    rig.wait(|rig| rig.said("cannot use etcd") >= 12);
    rig.flows();
    let victim = rig.supervisor() % 3 + 1;
    let failovers = rig.said("failed over");
    rig.nodes[victim] = None;
    let complaints = rig.said("cannot use etcd");
    rig.wait(|rig| rig.said("cannot use etcd") >= complaints + 12);
    assert_eq!(rig.said("failed over"), failovers);
    rig.start_etcd();
    rig.wait(|rig| rig.said("failed over") > failovers);
    rig.start(victim, "--rate 20");
    rig.settle(&NODES);
    rig.finish(Signal::SIGTERM);
}

#[test]
fn an_outage_of_the_whole_network_rolls_nothing_back() {
    let mut rig = Rig::new(Mode::Passive, "replicated", "out");
    NODES.into_iter().for_each(|node| rig.network.cut(node, NODES.into_iter()));
    rig.wait(|rig| NODES.iter().all(|&node| NODES.iter().all(|&it| !rig.hears(node, it))));
    NODES.into_iter().for_each(|node| rig.network.heal(node));
    rig.settle(&NODES);
    assert_eq!(rig.said("rolled back"), 0);
    rig.finish(Signal::SIGTERM);
}

#[test]
fn of_two_nodes_that_cannot_hear_each_other_one_is_left_out() {
    let mut rig = Rig::new(Mode::Active, "replicated", "out");
    for supervisor_is_one in [false, true] {
        let supervisor = rig.supervisor();
        let (a, b) = (supervisor % 3 + 1, (supervisor + 1) % 3 + 1);
        let other = if supervisor_is_one { supervisor } else { b };
        let failovers = rig.said("failed over");
        rig.network.cut(a, [other].into_iter());
        rig.wait(|rig| rig.said("failed over") > failovers);
        rig.flows();
        rig.network.heal(a);
        rig.settle(&NODES);
        assert_eq!(rig.supervisor(), supervisor);
    }
    rig.finish(Signal::SIGTERM);
}
