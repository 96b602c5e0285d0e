//! Machines made of network namespaces: a hub with a bridge, and nodes that are plugged into it.

use std::process::Command;

use crate::support::*;

pub const HUB: usize = 0;

pub struct Network {
    names: Vec<String>,
}

fn run(line: &str) {
    let mut words = line.split_whitespace();
    let output = Command::new(words.next().unwrap()).args(words).output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "`{line}` failed, and these tests need root: {complaint}");
}

/// No route leads out of the namespaces, so these are reached from nowhere else.
pub fn address(machine: usize) -> String {
    format!("10.77.0.{}", machine + 1)
}

impl Network {
    pub fn new(nodes: usize) -> Self {
        let id = fastrand::u32(..);
        let network =
            Self { names: (0..=nodes).map(|n| format!("standfast-{id:x}-{n}")).collect() };
        let hub = &network.names[HUB];
        for (machine, name) in network.names.iter().enumerate() {
            run(&format!("ip netns add {name}"));
            if machine == HUB {
                run(&format!("ip -n {hub} link add wire type bridge"));
            } else {
                run(&format!(
                    "ip -n {hub} link add port{machine} type veth peer name wire netns {name}"
                ));
                run(&format!("ip -n {hub} link set port{machine} master wire up"));
            }
            run(&format!("ip -n {name} address add {}/24 dev wire", address(machine)));
            run(&format!("ip -n {name} link set wire up"));
            run(&format!("ip -n {name} link set lo up"));
        }
        network
    }

    pub fn command(&self, machine: usize, scratch: &Scratch, line: &str) -> Command {
        scratch.command("ip", &format!("netns exec {} {line}", self.names[machine]))
    }

    /// Starts MinIO on port 9000 of the hub, with the bucket `bucket`.
    pub fn start_minio(&self, scratch: &Scratch) -> Process {
        std::fs::create_dir_all(scratch.path("minio/bucket")).unwrap();
        let mut minio =
            self.command(HUB, scratch, "minio server minio --address :9000 --certs-dir certs");
        let minio = Process::start(scratch, "minio", minio.envs(MINIO_SETTINGS));
        until(|| self.get(HUB, 9000, "/minio/health/cluster").is_some_and(|it| it.0 == 200));
        minio
    }

    /// Drops every packet between `machine` and `others`, without a word to either.
    pub fn cut(&self, machine: usize, others: impl Iterator<Item = usize>) {
        let nft = |rule: &str| run(&format!("ip netns exec {} nft {rule}", self.names[machine]));
        nft("add table ip cut");
        nft("add chain ip cut in { type filter hook input priority 0 ; }");
        nft("add chain ip cut out { type filter hook output priority 0 ; }");
        let others = others.map(address).collect::<Vec<_>>().join(",");
        nft(&format!(
            "add rule ip cut in ip saddr {{ {others} }} drop ; add rule ip cut out ip daddr {{ {others} }} drop"
        ));
    }

    pub fn heal(&self, machine: usize) {
        run(&format!("ip netns exec {} nft delete table ip cut", self.names[machine]));
    }

    /// Puts this thread on that machine.
    pub fn enter(&self, machine: usize) {
        let namespace = std::fs::File::open(format!("/run/netns/{}", self.names[machine])).unwrap();
        nix::sched::setns(namespace, nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
    }

    /// Asks a server on that machine's loopback.
    pub fn get(&self, machine: usize, port: u16, path: &str) -> Option<(u16, String)> {
        let ask = || {
            self.enter(machine);
            get(&format!("127.0.0.1:{port}"), path)
        };
        std::thread::scope(|scope| scope.spawn(ask).join().unwrap())
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for name in &self.names {
            let _ = Command::new("ip").args(["netns", "delete", name]).output();
        }
    }
}
