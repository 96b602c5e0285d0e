//! The ledger from topic to topic, as a `read_committed` consumer sees it after all kinds of death.

use std::collections::BTreeSet;
use std::time::Duration;

use nix::unistd::Pid;
use rdkafka::producer::FutureProducer;
use serde_json::Value;
use standfast::{Config, Job, Mode};
use standfast_examples::ledger::{self, Payment, Posting};

use super::brokers::{Brokers, send};
use super::proxy::{END_TRANSACTION, Proxy, STEPS};
use crate::support::*;

/// Payments go from three files into three partitions, a few at a time.
struct Books<'a> {
    brokers: &'a Brokers,
    producer: FutureProducer,
    scratch: Scratch,
    payments: [Vec<String>; 3],
    topics: [String; 2],
    paid: usize,
}

impl<'a> Books<'a> {
    async fn new(brokers: &'a Brokers) -> Self {
        let scratch = Scratch::with_payments(30_000);
        let payments = [0, 1, 2]
            .map(|it| scratch.read(&format!("{it}.jsonl")).lines().map(String::from).collect());
        let topics = [brokers.topic(3).await, brokers.topic(2).await];
        Self { brokers, producer: brokers.producer(&[]), scratch, payments, topics, paid: 0 }
    }

    async fn pay(&mut self, count: usize) {
        for (partition, payments) in (0..).zip(&self.payments) {
            send(
                &self.producer,
                &self.topics[0],
                partition,
                &payments[self.paid..self.paid + count],
            )
            .await;
        }
        self.paid += count;
    }

    async fn posted(&self) -> Vec<String> {
        let mut rows = Vec::new();
        soon(async || {
            rows = self.brokers.values(&self.topics[1]);
            rows.len() >= 3 * self.paid
        })
        .await;
        rows
    }

    async fn check(self) {
        self.scratch.write("rows", self.posted().await.join("\n"));
        for (number, payments) in self.payments.iter().enumerate() {
            self.scratch.write(&format!("{number}.jsonl"), payments[..self.paid].join("\n"));
        }
        self.scratch.check_ledger("rows");
    }

    /// Starts `ledger`, which writes by way of `output`.
    fn ledger(&self, name: &str, output: &str, settings: &str) -> Process {
        let [from, to] = &self.topics;
        self.scratch
            .write(&format!("{name}.toml"), format!("checkpoint.store = 'store'\n{settings}"));
        let flags = format!(
            "--input kafka://{}/{from} --output kafka://{output}/{to} --config {name}.toml",
            self.brokers.address
        );
        Process::start(&self.scratch, name, &mut self.scratch.command(LEDGER, &flags))
    }
}

impl Drop for Books<'_> {
    fn drop(&mut self) {
        for name in ["job", "a", "b", "c"].into_iter().filter(|_| std::thread::panicking()) {
            let log = self.scratch.read(&format!("{name}.log"));
            eprintln!(
                "{name}, latest first:\n{}",
                Vec::from_iter(log.lines().rev().take(15)).join("\n")
            );
        }
    }
}

const PROMPT: &str = "output.commit = 'replicated'\nreplication.journal = true\n";
const CHECKPOINTED: &str = "checkpoint.interval = '100ms'\n";

#[tokio::test]
async fn through_failovers_restores_and_rescaling() {
    let brokers = Brokers::shared();
    let mut books = Books::new(&brokers).await;
    for (parallelism, &mode) in [1, 4, 2, 3].into_iter().zip(Mode::ALL) {
        let (job, [input, output]) = (Job::new("ledger"), &books.topics);
        let postings = ledger::post(job.source("in", brokers.kafka.source::<Payment>(input)));
        postings.sink("out", brokers.kafka.sink(output).key(|it: &Posting| it.branch.clone()));
        let config =
            Config::new().store(books.scratch.path("store")).parallelism(parallelism).mode(mode);
        let running =
            job.start(config.checkpoint_interval(Duration::from_millis(100))).await.unwrap();
        books.pay(200).await;
        kill_each_task(&running).await;
        books.posted().await;
        assert!(running.report().failovers >= 4);
    }
    books.check().await;
}

#[tokio::test]
async fn through_kill_9_before_and_after_each_step_of_an_opening_and_a_commit() {
    let brokers = Brokers::shared();
    let (mut books, proxy) = (Books::new(&brokers).await, Proxy::start(brokers.proxied[0]));
    let (by_proxy, mut struck) = (format!("127.0.0.1:{}", brokers.proxied[0].0), BTreeSet::new());
    // An opening has one transaction, so the steps of a commit follow its end.
    let steps = (0..5).map(|step| (false, step)).chain((0..7).map(|step| (true, step)));
    for ((is_commit, step), arrives) in steps.flat_map(|step| [(step, false), (step, true)]) {
        let (mut is_counting, mut count) = (!is_commit, 0);
        let caught = proxy.trap(move |key| {
            let is_end = is_counting && key == END_TRANSACTION;
            count += u32::from(is_counting);
            is_counting |= key == END_TRANSACTION;
            // On a busy machine a commit has more writes, so the last step waits for its end.
            if step == 6 { is_end } else { count > step }
        });
        books.pay(20).await;
        let job = books.ledger("job", &by_proxy, PROMPT);
        let caught = std::thread::spawn(caught);
        while !caught.is_finished() {
            tokio::time::sleep(Duration::from_millis(50)).await;
            books.pay(2).await;
        }
        drop(job);
        let caught = caught.join().unwrap();
        struck.insert((is_commit, caught.key));
        arrives.then(|| caught.deliver());
    }
    assert_eq!(struck.len(), 2 * STEPS.len() - 1, "{struck:?}");
    let _job = books.ledger("job", &by_proxy, PROMPT);
    books.check().await;
}

#[tokio::test]
async fn through_a_frozen_primary_that_commits_after_its_successor_and_a_clusters_failover() {
    let brokers = Brokers::shared();
    let (mut books, proxy) = (Books::new(&brokers).await, Proxy::start(brokers.proxied[1]));
    let (by_proxy, etcd) = (
        format!("127.0.0.1:{}", brokers.proxied[1].0),
        format!("http://127.0.0.1:{}", free_port()),
    );
    let _etcd = Process::start(
        &books.scratch,
        "etcd",
        &mut books.scratch.command("etcd", &etcd_flags(&etcd)),
    );
    let start = |name| {
        let monitor = format!("127.0.0.1:{}", free_port());
        let cluster = format!(
            "cluster = {{ etcd = ['{etcd}'], node = '{name}', min_nodes = 3, failure_timeout = '2s' }}"
        );
        (
            name,
            books.ledger(
                name,
                &by_proxy,
                &format!("{PROMPT}monitor.listen = '{monitor}'\n{cluster}"),
            ),
            monitor,
        )
    };
    let mut nodes = Vec::from(["a", "b", "c"].map(start));
    let sink = |monitor: &str| {
        let page: Value = serde_json::from_str(&get(monitor, "/page.json").unwrap().1).unwrap();
        page["snapshot"]["tasks"].as_array().unwrap().last().unwrap().clone()
    };
    for is_frozen in [true, false] {
        books.pay(50).await;
        books.posted().await;
        let caught = proxy.trap(|key| key == END_TRANSACTION);
        books.pay(50).await;
        let (caught, before) = (caught(), sink(&nodes[0].2));
        let victim = nodes.remove(nodes.iter().position(|it| before["primary"] == it.0).unwrap());
        signal(&victim.1.0, if is_frozen { Signal::SIGSTOP } else { Signal::SIGKILL });
        books.pay(50).await;
        books.posted().await;
        assert!(sink(&nodes[0].2)["epoch"].as_u64() > before["epoch"].as_u64());
        caught.deliver();
        if is_frozen {
            signal(&victim.1.0, Signal::SIGCONT);
            nodes.push(victim);
        }
    }
    books.pay(50).await;
    books.check().await;
}

/// Kills the job so often between two kills of a broker. Those take the three in turn, and so
/// strike every leader and coordinator.
async fn survive(broker_kills: usize, job_kills_each: usize) {
    let brokers = Brokers::start(3);
    let (mut books, mut random) = (Books::new(&brokers).await, fastrand::Rng::with_seed(15));
    let settings = if broker_kills > 3 { PROMPT } else { CHECKPOINTED };
    let mut job = books.ledger("job", &brokers.address, settings);
    for round in 0..broker_kills {
        books.pay(50).await;
        books.posted().await;
        let pid = brokers.scratch.read(&format!("{}/pid", round % 3 + 1));
        books.pay(50).await;
        nix::sys::signal::kill(Pid::from_raw(pid.trim().parse().unwrap()), Signal::SIGKILL)
            .unwrap();
        books.pay(50).await;
        books.posted().await;
        for _ in 0..job_kills_each {
            assert!(job.0.try_wait().unwrap().is_none(), "the job has ended");
            drop(job);
            job = books.ledger("job", &brokers.address, settings);
            for _ in 0..random.u32(1..25) {
                books.pay(3).await;
                tokio::time::sleep(Duration::from_millis(40)).await;
            }
        }
        soon(async || {
            let all = brokers.admin.inner().fetch_metadata(None, Duration::from_secs(5));
            let is_back = brokers.scratch.read(&format!("{}/pid", round % 3 + 1)) != pid;
            is_back
                && all.is_ok_and(|all| {
                    all.topics().iter().flat_map(|it| it.partitions()).all(|it| it.isr().len() == 3)
                })
        })
        .await;
    }
    println!("{} payments", 3 * books.paid);
    books.check().await;
}

#[tokio::test]
async fn through_the_kill_of_each_of_three_brokers() {
    survive(3, 2).await;
}

#[tokio::test]
#[ignore = "it is too long for CI; `just long` runs it"]
async fn through_200_kills_of_the_job_and_20_of_brokers() {
    survive(20, 10).await;
}
