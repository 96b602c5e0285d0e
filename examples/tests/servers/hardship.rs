//! `bank` processes with a wrong clock, a full disk, few file descriptors, or a crowd of clients.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::Value;

use crate::support::*;

const BANK: &str = env!("CARGO_BIN_EXE_bank");

struct Bank {
    process: Process,
    /// For clients, for the monitor, and for other nodes.
    addresses: [String; 3],
}

impl Bank {
    fn start(scratch: &Scratch, name: &str, settings: &str) -> Self {
        Self::launch(
            scratch,
            name,
            settings,
            scratch.command(BANK, ""),
            [(); 3].map(|()| format!("127.0.0.1:{}", free_port())),
        )
    }

    fn launch(
        scratch: &Scratch,
        name: &str,
        settings: &str,
        mut command: Command,
        addresses: [String; 3],
    ) -> Self {
        let [listen, monitor, peers] = &addresses;
        let node = if settings.contains("cluster.") {
            format!("cluster.node = '{name}'\ncluster.listen = '{peers}'")
        } else {
            String::new()
        };
        scratch.write(
            name,
            format!(
                "checkpoint.store = 'store/bank'\nmonitor.listen = '{monitor}'\n{settings}\n{node}"
            ),
        );
        let process =
            Process::start(scratch, name, command.args(["--listen", listen, "--config", name]));
        Self { process, addresses }
    }

    /// The count of the account's payments, if the bank answers within a second.
    fn try_pay(&self, account: &str, key: &str) -> Option<u64> {
        let (line, key) =
            (format!("POST /accounts/{account}/payments"), format!("Idempotency-Key: {key}\r\n"));
        let (status, body) =
            http(&self.addresses[0], &line, &key, r#"{"amount":1}"#, Duration::from_secs(1))?;
        assert!([200, 503].contains(&status), "{status} {body}");
        body.parse::<Value>().ok()?["n"].as_u64()
    }

    fn pay(&self, account: &str, key: &str) -> u64 {
        let mut count = None;
        until(|| {
            count = self.try_pay(account, key);
            count.is_some()
        });
        count.unwrap()
    }

    /// Makes a payment to each of so many accounts, whose names have `width` characters.
    fn open_accounts(&self, count: usize, width: usize, key: &str) -> Vec<u64> {
        let open = |first| {
            Vec::from_iter(
                (first..count).step_by(32).map(|it| self.pay(&format!("{it:0width$}"), key)),
            )
        };
        std::thread::scope(|scope| {
            let clients = Vec::from_iter((0..32).map(|first| scope.spawn(move || open(first))));
            clients.into_iter().flat_map(|it| it.join().unwrap()).collect()
        })
    }

    fn snapshot(&self) -> Value {
        std::thread::sleep(Duration::from_millis(20));
        let page = get(&self.addresses[1], "/page.json").unwrap_or_default().1;
        page.parse::<Value>().unwrap_or_default()["snapshot"].clone()
    }

    fn health_says(&self, what: &str) -> bool {
        self.snapshot()["health"].to_string().contains(what)
    }

    /// Whether there are so many tasks with the sequencer, each with a standby, and none with a replica on `avoided`.
    fn is_protected(&self, count: usize, avoided: &str) -> bool {
        let is_whole = |task: &Value| {
            task["standbys"][0].is_string()
                && task["joining"][0].is_null()
                && task["primary"] != avoided
                && task["standbys"][0] != avoided
        };
        self.snapshot()["tasks"]
            .as_array()
            .is_some_and(|all| all.len() == count && all.iter().all(is_whole))
    }

    /// Opens connections, and sends `request` on each.
    fn crowd(&self, count: usize, request: &str) -> Vec<TcpStream> {
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
        let connect = |_| {
            let mut stream = TcpStream::connect(&self.addresses[0]).unwrap();
            stream.write_all(request.as_bytes()).unwrap();
            stream
        };
        (0..count).map(connect).collect()
    }
}

/// A small disk of its own.
struct Disk(PathBuf);

impl Disk {
    fn mount(path: PathBuf, size: &str) -> Self {
        std::fs::create_dir(&path).unwrap();
        succeeded(
            Command::new("mount")
                .args(["-t", "tmpfs", "-o", &format!("size={size}"), "tmpfs"])
                .arg(&path)
                .output()
                .unwrap(),
        );
        Self(path)
    }

    /// An ext4 file system, as only one on a device can be frozen.
    fn mount_image(path: PathBuf) -> Self {
        let image = path.with_extension("image");
        std::fs::create_dir(&path).unwrap();
        std::fs::File::create(&image).unwrap().set_len(64 << 20).unwrap();
        succeeded(Command::new("mkfs.ext4").arg(&image).output().unwrap());
        succeeded(
            Command::new("mount").args(["-o", "loop"]).args([&image, &path]).output().unwrap(),
        );
        Self(path)
    }

    /// Writes to it wait until what this returns is dropped.
    fn freeze(&self) -> impl Drop {
        struct Frozen<'a>(&'a Disk);
        impl Drop for Frozen<'_> {
            fn drop(&mut self) {
                let _ = Command::new("fsfreeze").arg("--unfreeze").arg(&self.0.0).status();
            }
        }
        succeeded(Command::new("fsfreeze").arg("--freeze").arg(&self.0).output().unwrap());
        Frozen(self)
    }

    fn fill(&self) {
        let mut filler =
            std::fs::File::options().create(true).append(true).open(self.0.join("filler")).unwrap();
        while filler.write_all(&[0; 4096]).is_ok() {}
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

/// The settings of a node, and what starts its etcd.
fn cluster(scratch: &Scratch) -> (String, impl Fn() -> Process) {
    let url = format!("http://127.0.0.1:{}", free_port());
    let settings = format!("cluster.etcd = ['{url}']\ncluster.failure_timeout = '2s'\n");
    (settings, move || {
        Process::start(scratch, "etcd", &mut scratch.command("etcd", &etcd_flags(&url)))
    })
}

fn addresses() -> [String; 3] {
    [(); 3].map(|()| format!("127.0.0.1:{}", free_port()))
}

#[test]
fn a_node_with_a_wrong_clock_is_named_and_makes_no_request_key_expire() {
    for (wrong, is_corrected) in [("-2d", true), ("+2d", false)] {
        let scratch = Scratch::new();
        let (settings, start_etcd) = cluster(&scratch);
        let (_etcd, mut command) = (start_etcd(), scratch.command(BANK, ""));
        let library =
            succeeded(scratch.command("faketime", "-m now printenv LD_PRELOAD").output().unwrap());
        scratch.write("time", wrong);
        command
            .env("LD_PRELOAD", library.trim())
            .env("FAKETIME_TIMESTAMP_FILE", scratch.path("time"));
        command.env("FAKETIME_CACHE_DURATION", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        let first = |name| Bank::start(&scratch, name, &settings);
        let mut others = Vec::from_iter((!is_corrected).then(|| first("b")));
        let earlier = others.first().map(|it| it.pay("bob", "key"));
        let odd = Bank::launch(&scratch, "odd", &settings, command, addresses());
        assert_eq!(odd.pay("ada", "key"), 1);
        others.extend(["c", "d"].map(first));
        until(|| others[0].health_says("clock of node `odd`"));
        if is_corrected {
            scratch.write("time", "+0");
            until(|| !others[0].health_says("clock"));
        }
        assert_eq!(earlier.map(|_| odd.pay("bob", "key")), earlier);
        assert_eq!(odd.pay("ada", "another"), 2);
        signal(&odd.process.0, Signal::SIGTERM);
        assert!(odd.process.ends_well());
        // A checkpoint, and with it a look at what has expired.
        assert_eq!(others[0].pay("ada", "third"), 3);
        std::thread::sleep(Duration::from_secs(2));
        assert_eq!(["key", "another"].map(|key| others[0].pay("ada", key)), [1, 2]);
    }
}

#[test]
fn a_crowd_that_asks_for_large_pages_takes_little_memory_and_payments_go_on() {
    let scratch = Scratch::new();
    let bank = Bank::start(&scratch, "a", "");
    bank.open_accounts(3000, 100, "first");
    let (status, mut most_kib) = (format!("/proc/{}/status", bank.process.0.id()), 0u64);
    let mut crowd = bank.crowd(3000, "GET /accounts?limit=10000 HTTP/1.0\r\n\r\n");
    assert_eq!(bank.pay("ada", "meanwhile"), 1);
    let mut statuses = std::collections::BTreeSet::new();
    for client in &mut crowd {
        let status = std::fs::read_to_string(&status).unwrap();
        let kib = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next());
        most_kib = most_kib.max(kib.unwrap().parse().unwrap());
        assert!(most_kib < 256 << 10, "{most_kib} KiB");
        let mut answer = String::new();
        client.read_to_string(&mut answer).unwrap();
        statuses.insert(answer[9..12].to_owned());
    }
    assert!(statuses.remove("200") && statuses.iter().all(|it| it == "503"), "{statuses:?}");
    assert!(!scratch.read("a.log").contains("failed over"));
}

const SPILLING: &str = "state.memory = '128KiB'\nstate.folder = 'spill'";

#[test]
fn more_connections_than_file_descriptors_end_nothing() {
    let scratch = Scratch::new();
    let limited = scratch.command("prlimit", &format!("--nofile=1024 {BANK}"));
    let bank = Bank::launch(&scratch, "a", SPILLING, limited, addresses());
    bank.open_accounts(500, 200, "first");
    let mut crowd = bank.crowd(1500, "");
    // They keep their connections while the state grows.
    for (round, client) in (0..3).flat_map(|round| (0..500).map(move |client| (round, client))) {
        let request = format!(
            "POST /accounts/{client:0200}/payments HTTP/1.1\r\nHost: bank\r\nIdempotency-Key: {round}\r\nContent-Length: 12\r\n\r\n{{\"amount\":1}}"
        );
        let mut answer = [0; 1000];
        crowd[client].write_all(request.as_bytes()).unwrap();
        let length = crowd[client].read(&mut answer).unwrap();
        assert!(
            answer.starts_with(b"HTTP/1.1 200"),
            "{}",
            String::from_utf8_lossy(&answer[..length])
        );
    }
    drop(crowd);
    assert_eq!(bank.open_accounts(500, 200, "last"), [5; 500]);
}

#[test]
fn a_full_disk_for_state_is_waited_out() {
    let scratch = Scratch::new();
    let disk = Disk::mount(scratch.path("spill"), "64m");
    let bank = Bank::start(&scratch, "a", SPILLING);
    bank.open_accounts(500, 200, "first");
    disk.fill();
    std::thread::scope(|scope| {
        let paying = scope.spawn(|| {
            assert_eq!(bank.open_accounts(1000, 201, "more"), [1; 1000]);
            bank.open_accounts(500, 200, "second")
        });
        until(|| bank.health_says("`state.folder` spill cannot be used"));
        std::thread::sleep(Duration::from_secs(3));
        std::fs::remove_file(disk.0.join("filler")).unwrap();
        assert_eq!(paying.join().unwrap(), [2; 500]);
    });
    until(|| !bank.health_says("state.folder"));
}

#[test]
fn a_disk_for_state_that_stalls_for_longer_than_a_hang_is_waited_out() {
    let scratch = Scratch::new();
    let disk = Disk::mount_image(scratch.path("spill"));
    let bank = Bank::start(&scratch, "a", &format!("{SPILLING}\nfailure.hang_timeout = '2s'"));
    bank.open_accounts(500, 200, "first");
    let frozen = disk.freeze();
    std::thread::scope(|scope| {
        let paying = scope.spawn(|| bank.open_accounts(500, 200, "second"));
        std::thread::sleep(Duration::from_secs(5));
        let has_waited = !paying.is_finished();
        drop(frozen);
        assert_eq!((has_waited, paying.join().unwrap()), (true, vec![2; 500]));
    });
    assert!(!scratch.read("a.log").contains("failed over"));
}

#[test]
fn replicas_leave_a_node_whose_disk_for_state_is_full() {
    let scratch = Scratch::new();
    let (disk, (settings, start_etcd)) =
        (Disk::mount(scratch.path("spill"), "1m"), cluster(&scratch));
    let (_etcd, settings) =
        (start_etcd(), format!("{settings}cluster.min_nodes = 3\nparallelism = 3\n{SPILLING}"));
    disk.fill();
    let roomy = settings.replace("'spill'", "'roomy'");
    let banks = [("a", &roomy), ("b", &roomy), ("full", &settings)]
        .map(|(name, settings)| Bank::start(&scratch, name, settings));
    assert_eq!(banks[0].open_accounts(1000, 200, "first"), [1; 1000]);
    until(|| banks[0].is_protected(3 + 1, "full"));
    scratch.write("a", scratch.read("a").replace("parallelism = 3", "parallelism = 4"));
    signal(&banks[0].process.0, Signal::SIGHUP);
    until(|| banks[0].is_protected(4 + 1, "full"));
    assert_eq!(banks[2].open_accounts(1000, 200, "second"), [2; 1000]);
}

#[test]
fn a_journal_that_fills_the_store_while_etcd_is_down_leaves_room_for_the_checkpoint_that_frees_it()
{
    let scratch = Scratch::new();
    let (_disk, (settings, start_etcd)) =
        (Disk::mount(scratch.path("store"), "3m"), cluster(&scratch));
    let (etcd, bank) = (start_etcd(), Bank::start(&scratch, "a", &settings));
    bank.pay("ada", "0");
    drop(etcd);
    let stuck = (1..)
        .find(|key: &u64| (0..3).all(|_| bank.try_pay("ada", &key.to_string()).is_none()))
        .unwrap();
    assert!(stuck > 50 && bank.health_says("store"), "{stuck}");
    let _etcd = start_etcd();
    for key in stuck..stuck + 100 {
        assert_eq!(bank.pay("ada", &key.to_string()), key + 1);
    }
}

#[test]
fn a_node_that_is_started_again_at_once_does_not_take_itself_for_a_namesake() {
    let scratch = Scratch::new();
    let (settings, start_etcd) = cluster(&scratch);
    let (_etcd, other) = (start_etcd(), Bank::start(&scratch, "b", &settings));
    let (mut bank, count) = (Bank::start(&scratch, "a", &settings), 2);
    for life in 1..=count {
        assert_eq!(bank.pay("ada", &life.to_string()), life);
        drop(bank.process);
        bank = Bank::launch(&scratch, "a", &settings, scratch.command(BANK, ""), bank.addresses);
    }
    assert_eq!([&bank, &other].map(|it| it.pay("ada", "last")), [count + 1; 2]);
    assert!(!scratch.read("a.log").contains("same name"), "{}", scratch.read("a.log"));
}
