//! Clusters whose nodes are jobs in this process, which shows what the API does on each.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use futures::future::try_join_all;
use parking_lot::Mutex;
use standfast::{
    Batch, Cluster, Commit, Config, Failure, Guarantee, Handle, Job, JsonLinesSink, Mode, Part,
    Placement, Running, Source, State, Stream, Tls,
};

use crate::support::*;

/// The numbers below a limit that the test raises.
#[derive(Clone, Default)]
struct Tap(Arc<AtomicU64>);

impl Source for Tap {
    type Record = u64;
    type Position = u64;
    type Reader = u64;

    async fn open(&self, next: u64, _: Part) -> Result<u64, Failure> {
        Ok(next)
    }

    async fn read(&self, next: &mut u64, batch: &mut Batch<u64>) -> Result<u64, Failure> {
        while *next >= self.0.load(SeqCst) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        batch.push(*next);
        *next += 1;
        Ok(*next)
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnce
    }
}

pub fn fold(hash: u64, number: u64) -> u64 {
    hash.wrapping_mul(1_000_003).wrapping_add(number + 1)
}

/// The hash of all numbers of its key, up to `number`.
fn expected(number: u64) -> (u64, u64) {
    (number, (number % 7..=number).step_by(7).fold(0, fold))
}

pub struct Rig {
    etcd: Process,
    pub scratch: Scratch,
    pub url: String,
    tap: Tap,
}

impl Rig {
    pub fn new() -> Self {
        Self::with_etcd(Scratch::new(), "http", "")
    }

    pub fn with_etcd(scratch: Scratch, scheme: &str, flags: &str) -> Self {
        let url = format!("{scheme}://127.0.0.1:{}", free_port());
        let mut etcd = scratch.command("etcd", &format!("{} {flags}", etcd_flags(&url)));
        Self {
            etcd: Process::start(&scratch, "etcd", &mut etcd),
            scratch,
            url,
            tap: Tap::default(),
        }
    }

    pub fn node(&self, name: &str) -> Cluster {
        Cluster::new().etcd([&self.url]).node(name).failure_timeout(Duration::from_secs(1))
    }

    fn alone(&self) -> Config {
        Config::new()
            .parallelism(3)
            .store(self.scratch.path("store"))
            .checkpoint_interval(Duration::from_millis(100))
    }

    pub fn config(&self, node: Cluster) -> Config {
        self.alone().cluster(node)
    }

    pub fn chain(&self, job: &Job, name: &str) -> Stream<(u64, u64)> {
        job.source("numbers", self.tap.clone()).key_by(|number| number % 7).stateful_map(
            name,
            |number, mut hash: State<u64>| {
                *hash = fold(*hash, number);
                (number, *hash)
            },
        )
    }

    pub fn job(&self) -> Job {
        let job = Job::new("test");
        self.chain(&job, "chain").sink("files", JsonLinesSink::new(self.scratch.path("out")));
        job
    }

    pub async fn start(&self, config: Config) -> Running {
        within(self.job().start(config)).await.unwrap()
    }

    pub async fn start_three(&self, change: impl Fn(Cluster) -> Cluster) -> Vec<Running> {
        let start = |name| self.job().start(self.config(change(self.node(name).min_nodes(3))));
        within(try_join_all(["a", "b", "c"].map(start))).await.unwrap()
    }

    /// Lets 100 more numbers through, and checks all output.
    pub async fn flows(&self) {
        self.flows_but_for(0).await;
    }

    /// The same, for a job that holds so many back.
    pub async fn flows_but_for(&self, held: u64) {
        let count = self.tap.0.fetch_add(100, SeqCst) + 100 - held;
        soon(async || self.scratch.published().len() as u64 >= count).await;
        let mut found: Vec<(u64, u64)> =
            self.scratch.published().iter().map(|it| serde_json::from_str(it).unwrap()).collect();
        found.sort();
        assert!(found.into_iter().eq((0..count).map(expected)));
    }
}

/// How many primaries and how many standbys each node has, once no replica is on the move.
fn layout(job: &Handle) -> Option<BTreeMap<String, (usize, usize)>> {
    let mut nodes = BTreeMap::<_, (usize, usize)>::new();
    for task in job.snapshot().tasks {
        assert!(!task.standbys.contains(&task.primary));
        let ([standby], []) = (&task.standbys[..], &task.joining[..]) else { return None };
        nodes.entry(standby.clone()).or_default().1 += 1;
        nodes.entry(task.primary).or_default().0 += 1;
    }
    Some(nodes)
}

async fn laid_out(job: &Handle, shares: &[(usize, usize)]) {
    let sorted = |nodes: BTreeMap<_, _>| nodes.into_values().collect::<BTreeSet<_>>();
    soon(async || {
        layout(job).is_some_and(|it| it.len() >= shares.len() && sorted(it).iter().eq(shares))
    })
    .await;
}

#[tokio::test]
async fn paired_keeps_primaries_together_through_the_loss_of_a_node_and_of_a_task() {
    let rig = Rig::new();
    let mut nodes = rig.start_three(|node| node.placement(Placement::Paired)).await;
    for _ in 0..2 {
        laid_out(&nodes[0], &[(0, 7), (7, 0)]).await;
        rig.flows().await;
        if nodes.len() == 3 {
            nodes[0].faults().kill_primary(("chain", 1)).await.unwrap();
            soon(async || nodes[0].report().failovers > 1).await;
            laid_out(&nodes[0], &[(0, 7), (7, 0)]).await;
        }
        let home = nodes[0].snapshot().tasks[0].primary.clone();
        nodes.retain(|node| node.snapshot().node.as_ref() != Some(&home));
        soon(async || nodes[0].snapshot().tasks.iter().all(|task| task.primary != home)).await;
    }
    rig.flows().await;
    assert_eq!(nodes[0].report().rollbacks, 0);
}

#[tokio::test]
async fn nodes_that_join_take_their_share_and_any_node_answers_queries() {
    let rig = Rig::new();
    let mut nodes = Vec::new();
    for name in ["a", "b", "c"] {
        nodes.push(rig.start(rig.config(rig.node(name))).await);
        rig.flows().await;
    }
    let is_even = |(primaries, standbys): &(usize, usize)| {
        (2..=3).contains(primaries) && (4..=5).contains(&(primaries + standbys))
    };
    soon(async || layout(&nodes[2]).is_some_and(|it| it.len() == 3 && it.values().all(is_even)))
        .await;
    loop {
        for (node, last) in nodes.iter().flat_map(|node| (293..300).map(move |it| (node, it))) {
            let hash = within(node.query::<u64, u64>("chain", last % 7)).await.unwrap();
            assert_eq!(hash, Some(expected(last).1));
        }
        if nodes.len() == 1 {
            break;
        }
        within(nodes[0].protected()).await.unwrap();
        // The oldest node supervises.
        drop(nodes.remove(0));
    }
    assert_eq!(nodes[0].report().rollbacks, 0);
}

#[tokio::test]
async fn a_job_moves_between_one_process_and_a_cluster_and_takes_new_settings_node_by_node() {
    let rig = Rig::new();
    let alone = rig.start(rig.alone()).await;
    rig.flows().await;
    let refused = failure_of(rig.job(), rig.config(rig.node("a"))).await;
    assert!(refused.contains("in use"), "{refused}");
    alone.stop().await.unwrap();

    let mut nodes = rig.start_three(|node| node).await;
    assert!(
        nodes[1]
            .reconfigure(rig.alone())
            .await
            .unwrap_err()
            .to_string()
            .contains("cannot join or leave")
    );
    for name in ["a", "b", "c"] {
        rig.flows().await;
        assert_eq!(within(nodes.remove(0).stop()).await.unwrap().rollbacks, 0);
        nodes.push(rig.start(rig.config(rig.node(name)).parallelism(2).mode(Mode::Active)).await);
    }
    let is_changed = |node: &Running| {
        node.snapshot().tasks.iter().filter(|it| it.mode == Mode::Active).count() == 2
    };
    soon(async || nodes.iter().all(is_changed)).await;
    rig.flows().await;
    within(nodes[1].savepoint("kept")).await.unwrap();
    nodes[2].request_stop_everywhere();
    let reports =
        within(try_join_all(nodes.into_iter().map(async |node| node.wait().await))).await.unwrap();
    assert!(reports.iter().all(|report| report.records_out == 500), "{reports:?}");

    let _alone = rig.start(rig.alone()).await;
    rig.flows().await;
}

#[tokio::test]
async fn a_node_that_does_not_belong_is_refused_by_name_and_garbage_harms_nothing() {
    let rig = Rig::new();
    let listen = format!("127.0.0.1:{}", free_port());
    let first = rig.start(rig.config(rig.node("first").listen(&listen))).await;
    let other_graph = Job::new("test");
    rig.chain(&other_graph, "renamed").sink("files", JsonLinesSink::new(rig.scratch.path("out")));
    let misfits = [
        (other_graph, rig.config(rig.node("second")), "job graphs differ at `renamed`"),
        (
            rig.job(),
            rig.config(rig.node("second")).store(rig.scratch.path("own")),
            "different stores",
        ),
        (rig.job(), rig.config(rig.node("first")), "same name"),
    ];
    for (job, config, why) in misfits {
        let refused = failure_of(job, config).await;
        assert!(refused.contains("node `first`") && refused.contains(why), "{refused}");
    }

    let mut random = fastrand::Rng::with_seed(6);
    let header = |length: u64| [&b"SFST\x01\0\x09\0"[..], &length.to_le_bytes(), &[0; 4]].concat();
    let noise: Vec<_> = std::iter::repeat_with(|| random.u8(..)).take(100_000).collect();
    let garbage = [
        Vec::new(),
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        header(u64::MAX),
        header(1000),
        [header(1000), noise.clone()].concat(),
        noise,
    ];
    let send = |bytes: &Vec<u8>| {
        let mut stream = TcpStream::connect(&listen).unwrap();
        // The node may have hung up already.
        let _ = stream.write_all(bytes);
        stream
    };
    let _open: Vec<_> = garbage.iter().cycle().take(300).map(send).collect();
    let second = rig.start(rig.config(rig.node("second"))).await;
    within(second.protected()).await.unwrap();
    rig.flows().await;
    assert_eq!(first.report().rollbacks, 0);
}

#[tokio::test]
async fn what_a_cluster_cannot_keep_is_refused() {
    let rig = Rig::new();
    let pushed = || {
        let job = Job::new("test");
        job.input::<u8>("pushed").1.discard();
        job
    };
    let cases = [
        (pushed(), rig.config(rig.node("a")).mode(Mode::None), "would take back answers"),
        (rig.job(), Config::new().cluster(rig.node("a")), "needs `checkpoint.store`"),
        (
            rig.job(),
            rig.config(rig.node("a").listen("0.0.0.0:0")),
            "`cluster.allow_plaintext = true`",
        ),
        (
            rig.job(),
            rig.config(rig.node("a").listen("0.0.0.0:0").allow_plaintext(true)),
            "`cluster.advertise`",
        ),
        (rig.job(), rig.config(rig.node("a").tls(Tls::trusting("ca.pem"))), "needs all of"),
    ];
    for (job, config, why) in cases {
        let refused = failure_of(job, config).await;
        assert!(refused.contains(why), "{refused}");
    }
}

#[tokio::test]
async fn output_that_a_dying_node_had_not_read_comes_out_on_another() {
    let (rig, mut read) = (Rig::new(), BTreeSet::new());
    let start = async |name| {
        let job = Job::new("test");
        let output = rig.chain(&job, "chain").output("output");
        (
            within(job.start(rig.config(rig.node(name)).commit(Commit::Replicated))).await.unwrap(),
            output,
        )
    };
    let ((first, mut unread), (second, mut output)) = (start("first").await, start("second").await);
    assert_eq!(second.guarantee().await.unwrap().level, Guarantee::AtLeastOnce);
    within(second.protected()).await.unwrap();
    rig.tap.0.store(500, SeqCst);
    read.insert(within(unread.next()).await.unwrap().unwrap());
    soon(async || second.report().records_in == 500).await;
    drop(first);
    while read.len() < 500 {
        let record = within(output.next()).await.unwrap().unwrap();
        read.insert(record);
    }
    assert!(read.iter().copied().eq((0..500).map(expected)));
}

#[tokio::test]
async fn a_thread_that_hangs_on_one_node_fails_over_to_another() {
    let (rig, hangs) = (Rig::new(), Arc::new(AtomicU64::new(0)));
    let start = |name| {
        let (job, hangs) = (Job::new("test"), hangs.clone());
        let hang_once = move |link: (u64, u64)| {
            let is_first = link.0 == 50 && hangs.fetch_add(1, SeqCst) == 0;
            until(|| !is_first || hangs.load(SeqCst) > 1);
            link
        };
        rig.chain(&job, "chain")
            .map(hang_once)
            .sink("files", JsonLinesSink::new(rig.scratch.path("out")));
        job.start(rig.config(rig.node(name).min_nodes(2)).hang_timeout(Duration::from_secs(1)))
    };
    let nodes = within(try_join_all(["a", "b"].map(start))).await.unwrap();
    rig.flows().await;
    let timeline = nodes[0].snapshot().timeline;
    assert!(timeline.iter().any(|(_, event)| event.to_string().ends_with("its primary hung")));
}

/// Copies frames, and keeps the first of each kind.
fn eavesdrop(
    mut from: TcpStream,
    mut to: TcpStream,
    kept: &Mutex<BTreeMap<Vec<bool>, Vec<u8>>>,
) -> std::io::Result<()> {
    let names = "hello Beat Spawned Vitals Event Status Snapshot Dead Request Record Started Question Responses Kill \
                 Answer Over Data Receipt Delta Steps Held Hail Follow";
    loop {
        let mut frame = vec![0; 20];
        from.read_exact(&mut frame)?;
        let length = u64::from_le_bytes(frame[8..16].try_into().unwrap());
        (&from).take(length).read_to_end(&mut frame)?;
        to.write_all(&frame)?;
        let text = String::from_utf8_lossy(&frame).into_owned();
        kept.lock()
            .entry(names.split(' ').map(|name| !text.contains(name)).collect())
            .or_insert(frame);
    }
}

#[tokio::test]
#[ignore = "it writes the sample of a new wire version, to a temporary file"]
async fn write_the_sample_of_a_new_wire_version() {
    let (rig, kept) = (Rig::new(), Arc::<Mutex<BTreeMap<_, _>>>::default());
    let [front, back] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
    let config = |node| rig.config(node).mode(Mode::Active);
    let first = rig.start(config(rig.node("a").listen(&back).advertise(&front))).await;
    let (listener, sample) = (std::net::TcpListener::bind(front).unwrap(), kept.clone());
    std::thread::spawn(move || {
        for near in listener.incoming().map(Result::unwrap) {
            let far = TcpStream::connect(&back).unwrap();
            for (from, to) in [(&near, &far), (&far, &near)] {
                let (from, to, kept) =
                    (from.try_clone().unwrap(), to.try_clone().unwrap(), kept.clone());
                std::thread::spawn(move || eavesdrop(from, to, &kept));
            }
        }
    });
    let second = rig.start(config(rig.node("b"))).await;
    within(second.protected()).await.unwrap();
    second.faults().kill_primary("chain").await.unwrap();
    rig.flows().await;
    for (node, key) in [&first, &second].into_iter().flat_map(|it| (0..7).map(move |key| (it, key)))
    {
        node.query::<u64, u64>("chain", key).await.unwrap();
    }
    kill_each_task(&second).await;
    second.request_stop_everywhere();
    first.wait().await.unwrap();
    let frames: Vec<_> = sample.lock().values().flatten().copied().collect();
    std::fs::write(std::env::temp_dir().join("standfast-wire-sample"), frames).unwrap();
}

#[tokio::test]
async fn a_node_whose_state_has_other_fields_is_refused() {
    #[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
    struct Old {
        count: u64,
    }
    #[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
    struct New {
        count: u64,
        #[serde(default)]
        sum: u64,
    }
    fn job<S: standfast::Data + Default>() -> Job {
        let job = Job::new("test");
        job.source("numbers", Tap::default())
            .key_by(|n| *n)
            .stateful_map("totals", |_, _: State<S>| ())
            .discard();
        job
    }
    let rig = Rig::new();
    let _old = within(job::<Old>().start(rig.config(rig.node("old")))).await.unwrap();
    let refused =
        within(job::<New>().start(rig.config(rig.node("new")))).await.unwrap_err().to_string();
    assert!(refused.contains("give `totals` other types"), "{refused}");
}

#[tokio::test]
async fn a_job_whose_etcd_is_lost_goes_on_by_the_step_that_the_refusal_gives() {
    let mut rig = Rig::new();
    let nodes = rig.start_three(|node| node).await;
    rig.flows().await;
    // Without etcd, the nodes cannot leave the record in the store.
    rig.etcd.0.kill().and_then(|()| rig.etcd.0.wait()).unwrap();
    drop(nodes);
    let lock = std::fs::File::open(rig.scratch.path("store/lock")).unwrap();
    soon(async || lock.try_lock().is_ok()).await;
    drop(lock);
    std::fs::remove_dir_all(rig.scratch.path("etcd")).unwrap();
    let rig = Rig { tap: rig.tap, ..Rig::with_etcd(rig.scratch, "http", "") };

    let refused = failure_of(rig.job(), rig.config(rig.node("a"))).await;
    let step = refused.rsplit('`').nth(1).unwrap();
    let rebuild = |step: &str, name| {
        let config =
            Config::from_toml(step).unwrap().parallelism(2).store(rig.scratch.path("store"));
        rig.job().start(config.cluster(rig.node(name).min_nodes(2)))
    };
    assert!(within(rebuild("checkpoint.rebuild_from = 0", "a")).await.is_err());
    let nodes = within(try_join_all(["b", "c"].map(|name| rebuild(step, name)))).await.unwrap();
    kill_each_task(&nodes[0]).await;
    rig.flows().await;
}

#[tokio::test]
async fn an_etcd_that_is_put_back_to_a_snapshot_is_recovered_like_a_lost_one() {
    let restart = |mut rig: Rig, meanwhile: &str| {
        rig.etcd.0.kill().and_then(|()| rig.etcd.0.wait()).unwrap();
        succeeded(rig.scratch.command("sh", "-c").arg(meanwhile).output().unwrap());
        let mut etcd = rig.scratch.command("etcd", &etcd_flags(&rig.url));
        Rig { etcd: Process::start(&rig.scratch, "etcd", &mut etcd), ..rig }
    };
    let rig = Rig::new();
    let node = rig.start(rig.config(rig.node("a"))).await;
    rig.flows().await;
    let rig = restart(rig, "cp -r etcd snapshot");
    for _ in 0..4 {
        rig.flows().await;
        within(node.checkpoint()).await.unwrap();
    }
    signal(&rig.etcd.0, Signal::SIGKILL);
    drop(node);
    let lock = std::fs::File::open(rig.scratch.path("store/lock")).unwrap();
    soon(async || lock.try_lock().is_ok()).await;
    drop(lock);
    let rig = restart(rig, "rm -r etcd && mv snapshot etcd");

    let refused = failure_of(rig.job(), rig.config(rig.node("b"))).await;
    assert!(refused.contains("restored from a snapshot"), "{refused}");
    let config = Config::from_toml(refused.rsplit('`').nth(1).unwrap()).unwrap();
    let _node = rig.start(config.store(rig.scratch.path("store")).cluster(rig.node("c"))).await;
    rig.flows().await;
}
