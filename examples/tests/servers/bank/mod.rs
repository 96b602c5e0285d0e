//! Three `bank` processes on three machines, each beside a member of etcd. Clients on a fourth
//! reach all of them whatever is cut, and Porcupine checks what they saw.

mod clients;

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use serde_json::Value;

use self::clients::Clients;
use crate::network::{HUB, Network, address};
use crate::support::*;

const NODES: [usize; 3] = [1, 2, 3];
const CLIENTS: u64 = 16;

#[derive(Clone, Copy, PartialEq)]
enum Journal {
    Off,
    InStore,
    /// On each node's own disk, with the store in a bucket.
    OnDisks,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    /// With its member of etcd.
    KillMachine,
    KillAll,
    /// All nodes are killed, and one's disk is wiped. With `true`, the bucket has been frozen for a while.
    LoseDisk(bool),
    Freeze,
    Cut,
    Leave,
    /// Other settings, by SIGHUP. With `true`, a node is killed meanwhile.
    Reconfigure(bool),
    /// All nodes are restarted in turn with the next version. With `true`, one of them by a kill.
    Upgrade(bool),
}

struct Rig<'a> {
    banks: [Option<Process>; 4],
    etcds: [Option<Process>; 4],
    minio: Option<Process>,
    network: &'a Network,
    scratch: &'a Scratch,
    clients: &'a Clients,
    version: u32,
    /// Those that `Reconfigure` leaves as they are.
    settings: String,
}

impl Rig<'_> {
    /// Starts what is not running on that machine.
    fn start(&mut self, node: usize) {
        let (here, network, scratch) = (address(node), self.network, self.scratch);
        let members = NODES.map(|it| format!("e{it}=http://{}:2380", address(it))).join(",");
        let etcd = format!(
            "etcd --name e{node} --initial-cluster {members} --heartbeat-interval 50 --election-timeout 500 \
             --listen-client-urls http://{here}:2379 --advertise-client-urls http://{here}:2379 \
             --listen-peer-urls http://{here}:2380 --initial-advertise-peer-urls http://{here}:2380"
        );
        let mut bank = network.command(
            node,
            scratch,
            &format!("{} --config bank.toml", env!("CARGO_BIN_EXE_bank")),
        );
        bank.args([
            "--listen",
            &format!("{here}:8080"),
            "--program-version",
            &self.version.to_string(),
        ]);
        bank.env("STANDFAST_CLUSTER_NODE", format!("n{node}"))
            .env("STANDFAST_CLUSTER_LISTEN", format!("{here}:7001"));
        if self.minio.is_some() {
            bank.env("STANDFAST_JOURNAL_FOLDER", format!("disk{node}"));
            bank.env("AWS_ENDPOINT", format!("http://{}:9000", address(HUB))).envs(DUMMY_KEYS);
        }
        self.etcds[node].get_or_insert_with(|| {
            Process::start(scratch, "etcd", &mut network.command(node, scratch, &etcd))
        });
        self.banks[node]
            .get_or_insert_with(|| Process::start(scratch, &format!("n{node}"), &mut bank));
    }

    fn snapshot(&self, node: usize) -> Value {
        let page = self.network.get(node, 9464, "/page.json").map(|(_, body)| body);
        serde_json::from_str::<Value>(&page.unwrap_or_default()).unwrap_or_default()["snapshot"]
            .clone()
    }

    fn tasks(&self, node: usize) -> Vec<Value> {
        self.snapshot(node)["tasks"].as_array().cloned().unwrap_or_default()
    }

    fn wait(&mut self, mut holds: impl FnMut(&Self) -> bool) {
        until(|| {
            std::thread::sleep(Duration::from_millis(10));
            let mut banks = self.banks.iter_mut().flatten();
            assert!(banks.all(|bank| bank.0.try_wait().unwrap().is_none()), "a node has ended");
            holds(self)
        });
    }

    /// Waits until every task has its primary and a standby on `nodes`, and they all answer.
    fn settle(&mut self, nodes: &[usize]) {
        let is_among = |host: &Value| nodes.iter().any(|node| *host == format!("n{node}"));
        let is_whole = |it: &Value| {
            let has_standby = it["mode"] == "changelog" || is_among(&it["standbys"][0]);
            is_among(&it["primary"]) && has_standby && it["joining"][0].is_null()
        };
        let is_settled = |tasks: Vec<Value>| !tasks.is_empty() && tasks.iter().all(is_whole);
        self.answer_on(nodes);
        self.wait(|rig| nodes.iter().all(|&node| is_settled(rig.tasks(node))));
    }

    fn answer_on(&mut self, nodes: &[usize]) {
        for &node in nodes {
            let before = self.clients.answered[node].load(SeqCst);
            self.wait(|rig| rig.clients.answered[node].load(SeqCst) > before + 1);
        }
    }

    fn epochs(&self, node: usize) -> u64 {
        self.tasks(node).iter().map(|task| task["epoch"].as_u64().unwrap()).sum()
    }

    /// A journal stays throughout, by the mode or beside it, so that any kill can be survived.
    fn reconfigure(&mut self, kills: bool) {
        let (mode, standbys, tasks) = (
            fastrand::choice(["passive", "changelog"]).unwrap(),
            fastrand::usize(1..=2),
            fastrand::usize(2..=4),
        );
        let replication =
            format!("mode = '{mode}', standbys = {standbys}, journal = {}", mode == "passive");
        self.scratch.write(
            "bank.toml",
            format!("parallelism = {tasks}\nreplication = {{ {replication} }}\n{}", self.settings),
        );
        let (node, said) = (fastrand::usize(1..=3), |rig: &Self, node, what| {
            rig.scratch.read(&format!("n{node}.log")).matches(what).count()
        });
        let before = ["changing: ", "reconfigured, "].map(|what| said(self, node, what));
        signal(&self.banks[node].as_ref().unwrap().0, Signal::SIGHUP);
        if kills {
            self.wait(|rig| said(rig, node, "changing: ") > before[0]);
            let victim = (node + fastrand::usize(..2)) % 3 + 1;
            self.banks[victim] = None;
            self.start(victim);
        }
        let is_changed = |found: Vec<Value>| {
            found.len() == tasks + 1 && found.iter().all(|it| it["mode"] == mode)
        };
        self.wait(|rig| {
            said(rig, node, "reconfigured, ") > before[1]
                && NODES.iter().all(|&it| is_changed(rig.tasks(it)))
        });
        self.settle(&NODES);
    }

    fn upgrade(&mut self, kills: bool) {
        self.version += 1;
        let killed = fastrand::usize(1..=3);
        for node in NODES {
            let bank = self.banks[node].take().unwrap();
            if !kills || node != killed {
                signal(&bank.0, Signal::SIGTERM);
                assert!(bank.ends_well());
            } else {
                drop(bank);
            }
            self.start(node);
            self.answer_on(&[node]);
        }
        self.wait(|rig| NODES.iter().all(|&node| rig.snapshot(node)["version"] == rig.version));
        self.settle(&NODES);
    }

    fn kill_all(&mut self) {
        for bank in self.banks.iter().flatten() {
            signal(&bank.0, Signal::SIGKILL);
        }
        self.banks = Default::default();
    }

    fn signal_bucket(&self, what: Signal) {
        signal(&self.minio.as_ref().unwrap().0, what);
    }

    fn lose_disk(&mut self, node: usize, freezes_bucket: bool) {
        if freezes_bucket {
            self.signal_bucket(Signal::SIGSTOP);
            let notes = |rig: &Self| rig.snapshot(node)["health"]["notes"].to_string();
            self.wait(|rig| notes(rig).contains("no checkpoint has reached the store"));
            let supervisor =
                NODES.into_iter().find(|it| self.snapshot(node)["supervisor"] == format!("n{it}"));
            self.answer_on(&NODES);
            // A new supervisor needs the bucket as little as requests do.
            self.banks[supervisor.unwrap()] = None;
            self.answer_on(&Vec::from_iter(NODES.into_iter().filter(|it| Some(*it) != supervisor)));
        }
        self.kill_all();
        let disk = self.scratch.path(&format!("disk{node}"));
        assert!(std::fs::read_dir(&disk).unwrap().count() > 1, "it has a segment beside its lock");
        std::fs::remove_dir_all(disk).unwrap();
        self.signal_bucket(Signal::SIGCONT);
    }

    /// Strikes a node that has a primary, or changes the job.
    fn strike(&mut self, fault: Fault) {
        let task = fastrand::choice(self.tasks(1)).unwrap();
        let victim = NODES.into_iter().find(|node| task["primary"] == format!("n{node}")).unwrap();
        let others: Vec<_> = NODES.into_iter().filter(|&node| node != victim).collect();
        let (pid, epochs) = (self.banks[victim].as_ref().unwrap(), self.epochs(others[0]));
        match fault {
            Fault::Reconfigure(kills) => return self.reconfigure(kills),
            Fault::Upgrade(kills) => return self.upgrade(kills),
            Fault::Kill => self.banks[victim] = None,
            Fault::KillMachine => (self.etcds[victim], self.banks[victim]) = (None, None),
            Fault::KillAll => self.kill_all(),
            Fault::LoseDisk(freezes_bucket) => self.lose_disk(victim, freezes_bucket),
            Fault::Freeze => signal(&pid.0, Signal::SIGSTOP),
            Fault::Cut => self.network.cut(victim, others.iter().copied()),
            Fault::Leave => {
                signal(&pid.0, Signal::SIGTERM);
                assert!(self.banks[victim].take().unwrap().ends_well());
            }
        }
        if !matches!(fault, Fault::KillAll | Fault::LoseDisk(_)) {
            self.settle(&others);
            assert!(
                self.epochs(others[0]) > epochs || matches!(fault, Fault::Leave),
                "{fault:?} struck no primary"
            );
        }
        match fault {
            Fault::Freeze => signal(&self.banks[victim].as_ref().unwrap().0, Signal::SIGCONT),
            Fault::Cut => self.network.heal(victim),
            _ => NODES.into_iter().for_each(|node| self.start(node)),
        }
        self.settle(&NODES);
    }
}

impl Drop for Rig<'_> {
    fn drop(&mut self) {
        self.clients.done.store(true, SeqCst);
        for node in NODES.into_iter().filter(|_| std::thread::panicking()) {
            let log = self.scratch.read(&format!("n{node}.log"));
            eprintln!(
                "n{node}, latest first:\n{}\n",
                Vec::from_iter(log.lines().rev().take(25)).join("\n")
            );
        }
    }
}

fn check(scratch: &Scratch, history: &[String]) -> std::process::Output {
    scratch.write("history", history.join("\n"));
    let input = std::fs::File::open(scratch.path("history")).unwrap();
    scratch
        .command("check-bank", "")
        .stdin(input)
        .output()
        .expect("`just servers` builds check-bank")
}

fn stays_serializable(journal: Journal, faults: impl Iterator<Item = Fault>) {
    let (scratch, network) = (&Scratch::new(), &Network::new(3));
    let etcd = NODES.map(|node| format!("http://{}:2379", address(node)));
    let minio = (journal == Journal::OnDisks).then(|| network.start_minio(scratch));
    let store = if minio.is_some() { "s3://bucket/bank" } else { "store" };
    let settings = format!(
        "monitor.listen = '127.0.0.1:9464'\n\
         checkpoint = {{ store = '{store}', interval = '1s' }}\nrequests.keep_keys = '3min'\n\
         cluster = {{ etcd = {etcd:?}, min_nodes = 3, failure_timeout = '1s', allow_plaintext = true }}"
    );
    scratch.write(
        "bank.toml",
        format!("parallelism = 3\nreplication.journal = {}\n{settings}", journal != Journal::Off),
    );
    let clients = &Clients::new();
    let mut rig = Rig {
        banks: Default::default(),
        etcds: Default::default(),
        minio,
        network,
        scratch,
        clients,
        version: 0,
        settings,
    };
    NODES.into_iter().for_each(|node| rig.start(node));
    std::thread::scope(|scope| {
        let mut rig = rig;
        let run = |client| scope.spawn(move || (network.enter(HUB), clients.run(client)));
        let threads: Vec<_> = (0..CLIENTS).map(run).collect();
        rig.settle(&NODES);
        faults.for_each(|fault| rig.strike(fault));
        clients.done.store(true, SeqCst);
        threads.into_iter().for_each(|thread| _ = thread.join().unwrap());
        scope.spawn(move || (network.enter(HUB), clients.read_all())).join().unwrap();
    });
    let said = NODES.map(|node| scratch.read(&format!("n{node}.log"))).concat();
    assert!(!said.contains("rolled back") && clients.retries.load(SeqCst) > 0);
    let mut history = std::mem::take(&mut *clients.history.lock());
    print!("{} retries; {}", clients.retries.load(SeqCst), succeeded(check(scratch, &history)));

    let first = history.iter().position(|line| line.contains(r#""accepted":true"#)).unwrap();
    history.remove(first);
    let complaint = check(scratch, &history).stderr;
    assert!(
        String::from_utf8_lossy(&complaint).contains("not strictly serializable"),
        "the checker can fail"
    );
}

const SURVIVED_BY_A_STANDBY: [Fault; 5] =
    [Fault::Kill, Fault::Freeze, Fault::Cut, Fault::KillMachine, Fault::Leave];

#[test]
fn with_a_standby_the_history_is_strictly_serializable() {
    stays_serializable(Journal::Off, SURVIVED_BY_A_STANDBY.repeat(2).into_iter());
}

#[test]
fn with_a_journal_it_also_is_through_the_death_of_all_nodes() {
    stays_serializable(
        Journal::InStore,
        [Fault::Kill, Fault::KillAll, Fault::Freeze, Fault::Cut, Fault::KillAll].into_iter(),
    );
}

#[test]
fn with_journals_on_disks_it_also_is_through_the_loss_of_one_disk_and_without_the_bucket() {
    let others =
        [Fault::LoseDisk(false), Fault::LoseDisk(true), Fault::Upgrade(true), Fault::KillAll];
    stays_serializable(Journal::OnDisks, SURVIVED_BY_A_STANDBY.into_iter().chain(others));
}

#[test]
#[ignore = "it is too long for CI; `just long` runs it"]
fn three_hundred_wiped_disks_leave_a_strictly_serializable_history() {
    let losses = || (0..100).map(|round| Fault::LoseDisk(round % 5 == 0));
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| stays_serializable(Journal::OnDisks, losses()));
        }
    });
}

#[test]
#[ignore = "it is too long for CI; `just long` runs it"]
fn a_thousand_kills_leave_a_strictly_serializable_history() {
    let kills = |rare: &'static [Fault]| {
        (0..10).flat_map(move |round| {
            std::iter::repeat_n(Fault::Kill, 50).chain([rare[round % rare.len()]])
        })
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            stays_serializable(
                Journal::Off,
                kills(&[Fault::Freeze, Fault::Cut, Fault::KillMachine]),
            )
        });
        stays_serializable(
            Journal::InStore,
            kills(&[Fault::KillAll, Fault::Freeze, Fault::Cut, Fault::KillMachine]),
        );
    });
}

#[test]
#[ignore = "it is too long for CI; `just long` runs it"]
fn five_hundred_kills_and_freezes_leave_a_strictly_serializable_history() {
    let faults = || {
        (1..=250).map(|turn| match turn % 10 {
            0 => Fault::KillAll,
            5 => Fault::Freeze,
            _ => Fault::Kill,
        })
    };
    std::thread::scope(|scope| {
        scope.spawn(|| stays_serializable(Journal::InStore, faults()));
        stays_serializable(Journal::OnDisks, faults());
    });
}

fn changes(count: usize) -> impl Iterator<Item = Fault> {
    let change = |turn: usize| {
        [Fault::Reconfigure, Fault::Reconfigure, Fault::Upgrade][turn % 3](turn % 2 == 1)
    };
    (0..count).map(change)
}

#[test]
fn it_also_is_through_new_settings_and_versions_with_kills_among_them() {
    stays_serializable(Journal::InStore, changes(6));
}

#[test]
#[ignore = "it is too long for CI; `just long` runs it"]
fn a_hundred_changes_leave_a_strictly_serializable_history() {
    stays_serializable(Journal::InStore, changes(100));
}
