//! Servers, certificates, and the independent checker.

use std::fs::File;
use std::net::TcpListener;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};
use std::time::Duration;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};
use standfast::{Config, Data, DeadLetter, IterSource, Job, Poison, Sink, Tls, Update};
use standfast_examples::paced::{Paced, Schedule};

pub use crate::common::*;

pub const LEDGER: &str = env!("CARGO_BIN_EXE_ledger");
pub const INPUTS: &str = "--input 0.jsonl 1.jsonl 2.jsonl";

pub const DUMMY_KEYS: [(&str, &str); 2] =
    [("AWS_ACCESS_KEY_ID", "dummy"), ("AWS_SECRET_ACCESS_KEY", "dummy-key")];
pub const MINIO_SETTINGS: [(&str, &str); 4] = [
    ("MINIO_ROOT_USER", "dummy"),
    ("MINIO_ROOT_PASSWORD", "dummy-key"),
    ("MINIO_UPDATE", "off"),
    ("MINIO_BROWSER", "off"),
];

/// A process that ends with its test. What it prints is added to `NAME.out` and `NAME.log`.
pub struct Process(pub Child);

impl Process {
    pub fn start(scratch: &Scratch, name: &str, command: &mut Command) -> Self {
        let log = |ending| {
            File::options()
                .create(true)
                .append(true)
                .open(scratch.path(&format!("{name}.{ending}")))
                .unwrap()
        };
        match command.stdout(log("out")).stderr(log("log")).spawn() {
            Ok(child) => Self(child),
            Err(error) => {
                panic!("{:?}: {error}; `just servers` installs it", command.get_program())
            }
        }
    }

    pub fn ends_well(mut self) -> bool {
        until(|| self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().success()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

impl Scratch {
    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Runs `check-ledger` on `output` and the three inputs.
    pub fn check_ledger(&self, output: &str) {
        let checker = concat!(env!("CARGO_MANIFEST_DIR"), "/tools/check-ledger");
        let arguments = format!("{output} 0.jsonl 1.jsonl 2.jsonl");
        assert!(
            succeeded(self.command(checker, &arguments).output().unwrap()).starts_with("exact")
        );
    }

    /// Makes an authority `CA.pem`, and under it `CA-node.pem` and `.key`, for loopback.
    pub fn authority(&self, name: &str) -> Tls {
        let named = |mut parameters: CertificateParams, name: &str| {
            parameters.distinguished_name.push(DnType::CommonName, name);
            parameters
        };
        let mut authority = named(CertificateParams::default(), name);
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let hosts = CertificateParams::new(["localhost".into(), "127.0.0.1".into()]).unwrap();
        let key = KeyPair::generate().unwrap();
        let [ca, chain, secret] =
            [".pem", "-node.pem", "-node.key"].map(|it| format!("{name}{it}"));
        self.write(&ca, authority.pem());
        self.write(&chain, named(hosts, "node").signed_by(&key, &authority).unwrap().pem());
        self.write(&secret, key.serialize_pem());
        Tls::trusting(self.path(&ca)).identity(self.path(&chain), self.path(&secret))
    }
}

/// A free port below those that the system hands out, so that it stays free while its server is
/// down. Each process starts somewhere else.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let first = (std::process::id() % 200) as u16 * 100;
    let next = || 10_000 + (first + TAKEN.fetch_add(1, SeqCst)) % 20_000;
    std::iter::repeat_with(next)
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

/// The status and the body, if the server answers.
pub fn get(address: &str, path: &str) -> Option<(u16, String)> {
    http(address, &format!("GET {path}"), "", "", Duration::from_secs(5))
}

/// The flags of a one-member etcd that serves clients at `url`.
pub fn etcd_flags(url: &str) -> String {
    // The peer's URL is part of the stored membership, so it must be the same after a restart.
    let peer = format!("unix://peer:{}", url.rsplit_once(':').unwrap().1);
    format!(
        "--data-dir etcd --listen-client-urls {url} --advertise-client-urls {url} \
         --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} \
         --initial-cluster default={peer} --heartbeat-interval 20 --election-timeout 200"
    )
}

pub async fn soon(mut holds: impl AsyncFnMut() -> bool) {
    let waiting = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    within(waiting).await;
}

pub async fn within<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(120), future).await.expect("the test is stuck")
}

/// The error that ends a job, at its start or later.
pub async fn failure_of(job: standfast::Job, config: standfast::Config) -> String {
    within(async { job.start(config).await?.wait().await }).await.unwrap_err().to_string()
}

/// Kills each task's primary once.
pub async fn kill_each_task(job: &standfast::Handle) {
    for task in job.tasks().await.unwrap() {
        within(job.protected()).await.unwrap();
        job.faults().kill_primary(task).await.unwrap();
    }
}

/// Writes 20 records in two runs. A copy of the store from between them must then be refused,
/// even with `accept_rollback`.
pub async fn old_copy_is_refused<S: Sink<Value>>(scratch: &Scratch, sink: impl Fn() -> S) {
    let job = |count: u32| {
        let job = Job::new("test");
        job.source("in", IterSource::new(0..count)).map(|n| json!({ "n": n })).sink("out", sink());
        job
    };
    let config = |store| Config::new().store(scratch.path(store)).accept_rollback(true);
    within(job(10).start(config("store")).await.unwrap().wait()).await.unwrap();
    succeeded(scratch.command("cp", "-r store copy").output().unwrap());
    within(job(20).start(config("store")).await.unwrap().wait()).await.unwrap();
    let refused = failure_of(job(30), config("copy")).await;
    assert!(refused.contains("after this copy of the store was made"), "{refused}");
}

/// A group, a rank and a number.
pub const LAST_RANKS: [(u64, u64, u64); 3] = [(0, 1, 2980), (1, 1, 2991), (1, 2, 2986)];

/// Keeps the two greatest rows of each group up to date, through kills and rescales. All rows are
/// deleted in the end but one of group 0, and three of group 1. So [`LAST_RANKS`] stand.
pub async fn rank_into<S: Sink<Update<(u64, u64), Value>>>(sink: impl Fn() -> S) {
    let scratch = Scratch::new();
    for (parallelism, rate) in [(2, Some(500)), (3, Some(500)), (2, None)] {
        let (job, numbers) = (Job::new("test"), 0..3000u64);
        let update = |n: u64| Update {
            key: n % 20,
            value: (n % 70 < 40 && n < 2980 || [2980, 2981, 2986, 2991].contains(&n)).then_some(n),
        };
        job.source("in", Paced::new(IterSource::new(numbers), Schedule::new(rate)))
            .map(update)
            .regroup("rows", |key, _| key % 5)
            .top("top", 2, |n| *n)
            .map(|it| it.map(|(_, n)| json!({ "n": n })))
            .apply("out", sink());
        let config = Config::new()
            .store(scratch.path("store"))
            .checkpoint_interval(Duration::from_millis(50));
        let running = job.start(config.parallelism(parallelism)).await.unwrap();
        if rate.is_some() {
            let before = running.report().records_out;
            soon(async || running.report().records_out > before).await;
            kill_each_task(&running).await;
            within(running.stop()).await.unwrap();
        } else {
            within(running.wait()).await.unwrap();
        }
    }
}

/// Writes `records` to the end, and returns the dead letters.
pub async fn deliver<T: Data>(
    records: &[T],
    sink: impl Sink<T>,
    config: Config,
) -> standfast::Result<Vec<DeadLetter>> {
    let job = Job::new("test");
    job.source("in", IterSource::new(records.to_vec())).sink("out", sink);
    let letters = job.dead_letters().output("letters");
    let running = job.start(config).await?;
    Ok(within(async { tokio::try_join!(letters.into_vec(), running.wait()) }).await?.0)
}

/// The third of `records` is refused `because` of this. It fails the job, with all four stored, until
/// the policy is changed. Then it is the one dead letter.
pub async fn third_is_refused<S: Sink<Value>>(
    records: [Value; 4],
    sink: impl Fn() -> S,
    because: &str,
) {
    let scratch = Scratch::new();
    let config = Config::new().store(scratch.path("store"));
    for _ in 0..2 {
        let error = deliver(&records, sink(), config.clone()).await.unwrap_err().to_string();
        assert!(error.contains(because) && error.contains("failure.poison"), "{error}");
    }
    let letters = deliver(&records, sink(), config.poison(Poison::DeadLetter)).await.unwrap();
    let [DeadLetter { record, cause, .. }] = &letters[..] else { panic!("{letters:?}") };
    assert!(
        records[2].to_string().starts_with(record.trim_end_matches('…')) && cause.contains(because)
    );
}

/// Writes 0 to 9, has the destination copied, writes 10 to 19, and has the copy put back. The job
/// must be refused, and then write 20 to 29 once the gap has been accepted.
pub async fn restored_backup_is_refused<S: Sink<Value>>(
    sink: impl Fn() -> S,
    mut swap: impl AsyncFnMut(bool),
) {
    let (scratch, records) = (Scratch::new(), Vec::from_iter((0..30).map(|n| json!({ "n": n }))));
    let config = Config::new().store(scratch.path("store")).poison(Poison::DeadLetter);
    for (count, restores) in [(10, false), (20, true)] {
        deliver(&records[..count], sink(), config.clone()).await.unwrap();
        swap(restores).await;
    }
    let error = deliver(&records, sink(), config.clone()).await.unwrap_err().to_string();
    assert!(
        ["from after batch", "up to batch", "accept_rollback"].iter().all(|it| error.contains(it)),
        "{error}"
    );
    deliver(&records[..20], sink(), config.clone().accept_rollback(true)).await.unwrap();
    deliver(&records, sink(), config).await.unwrap();
}
