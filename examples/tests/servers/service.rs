//! Requests, reads, pushes and readers on a cluster whose nodes are jobs in this process.

use futures::future::{join_all, try_join_all};
use standfast::{
    Commit, Config, ErrorKind, Guarantee, Input, Job, Reader, Running, Service, State,
};

use crate::cluster::{Rig, fold};
use crate::support::*;

struct Node {
    job: Running,
    chains: Service<u64, u64, u64>,
    input: Input<(u64, u64)>,
    /// Each pusher's numbers, with the hash of them so far.
    reader: Reader<(u64, u64, u64)>,
}

async fn start(rig: &Rig, name: &str, change: impl Fn(Config) -> Config) -> Node {
    let job = Job::new("test");
    let link = |number, hash: &mut u64| {
        *hash = fold(*hash, number);
        *hash
    };
    let (chains, _) =
        job.service("chains", move |number, mut hash: State<u64>| link(number, &mut hash));
    let (input, pushed) = job.input::<(u64, u64)>("pushed");
    let hashed =
        move |(pusher, number), mut hash: State<u64>| (pusher, number, link(number, &mut hash));
    let reader = pushed.key_by(|it| it.0).stateful_map("hashes", hashed).reader("out");
    let config = change(rig.config(rig.node(name).min_nodes(3)));
    Node { job: within(job.start(config)).await.unwrap(), chains, input, reader }
}

async fn three(rig: &Rig, change: impl Fn(Config) -> Config + Copy) -> Vec<Node> {
    let nodes = join_all(["a", "b", "c"].map(|name| start(rig, name, change))).await;
    within(nodes[0].job.protected()).await.unwrap();
    nodes
}

/// Ends the node that has the first primary of `operator`, without a goodbye.
async fn kill_home_of(operator: &str, nodes: &mut Vec<Node>) {
    within(nodes[0].job.protected()).await.unwrap();
    let tasks = nodes[0].job.snapshot().tasks;
    let home = &tasks.iter().find(|it| it.name.operator() == operator).unwrap().primary;
    nodes.retain(|node| node.job.snapshot().node.as_ref() != Some(home));
    assert_eq!(nodes.len(), 2);
}

#[tokio::test]
async fn a_rolling_restart_that_waits_for_readiness_finds_every_task_protected() {
    let rig = Rig::new();
    let (mut nodes, mut hash) = (three(&rig, |config| config).await, 0);
    for (number, name) in (0..).zip(["a", "b", "c"]) {
        soon(async || nodes.iter().all(|node| node.job.check_ready().is_ok())).await;
        let leaving = nodes.remove(0);
        leaving.job.request_stop();
        assert!(leaving.job.check_ready().is_err());
        within(leaving.job.wait()).await.unwrap();
        assert!(leaving.job.check_live().is_err());
        hash = fold(hash, number);
        assert_eq!(within(nodes[0].chains.ask(0, number)).await, Ok(hash));

        nodes.push(start(&rig, name, |config| config).await);
        soon(async || nodes[2].job.check_ready().is_ok()).await;
        let tasks = nodes[2].job.snapshot().tasks;
        assert!(
            tasks.iter().all(|it| !it.standbys.is_empty() && it.joining.is_empty()),
            "{tasks:?}"
        );
    }
    // Alone, it has no supervisor, and a restart would not help.
    let home = nodes[2].job.snapshot().tasks.remove(0).primary;
    nodes.retain(|node| node.job.snapshot().node.as_ref() != Some(&home));
    let last = nodes.remove(0);
    nodes.clear();
    soon(async || last.job.check_ready().is_err()).await;
    assert_eq!(last.job.check_live(), Ok(()));
}

#[tokio::test]
async fn any_node_answers_and_with_a_journal_a_retry_outlives_all_nodes_and_a_rescale() {
    let rig = Rig::new();
    let journaled = |config: Config| {
        config.journal(true).checkpoint_interval(std::time::Duration::from_secs(3600))
    };
    let (mut nodes, mut hashes, mut answers) = (three(&rig, journaled).await, [0; 7], Vec::new());
    assert_eq!(nodes[1].job.guarantee().await.unwrap().level, Guarantee::ExactlyOnce);
    for number in 0..90u64 {
        match number {
            30 => kill_home_of("chains", &mut nodes).await,
            60 => {
                assert!(nodes[0].job.report().failovers > 0);
                nodes.clear();
                nodes = three(&rig, |config| journaled(config).parallelism(2)).await;
            }
            _ => {}
        }
        let (key, node) =
            (number % 7, |more: usize| &nodes[(number as usize + more) % nodes.len()]);
        let ask = |more, number: u64| {
            within(node(more).chains.ask(number % 7, number).once(number.to_string()))
        };
        hashes[key as usize] = fold(hashes[key as usize], number);
        answers.push(hashes[key as usize]);
        assert_eq!(ask(0, number).await, Ok(answers[number as usize]));
        assert_eq!(ask(1, number / 2).await, Ok(answers[number as usize / 2]));
        assert_eq!(node(2).job.get("chains", key).await, Ok(Some(answers[number as usize])));
    }
    let all: Vec<_> = (0..7).zip(hashes).collect();
    assert_eq!(nodes[2].job.scan::<u64, u64>("chains", .., 10).await, Ok(all));
    let wrong = nodes.iter().map(|node| node.job.get::<u64, String>("chains", 0));
    for outcome in join_all(wrong).await {
        assert!(outcome.unwrap_err().to_string().contains("wrong type of state"));
    }
}

#[tokio::test]
async fn all_nodes_push_at_once_and_a_reader_goes_on_from_its_offset_on_another() {
    let rig = Rig::new();
    let mut nodes = three(&rig, |config| config.commit(Commit::Replicated).journal(false)).await;
    let guarantee = nodes[0].job.guarantee().await.unwrap();
    assert_eq!(guarantee.level, Guarantee::ExactlyOnceUntilRollback);
    assert_eq!(guarantee.limited_by.as_deref(), Some("replication.journal"));
    assert_eq!(nodes[0].input.resume_at().await.unwrap_err().kind(), ErrorKind::Request);
    let pusher = |node: &Node| u64::from(node.job.snapshot().node.unwrap().as_bytes()[0] - b'a');
    let push = async |node: &Node, numbers: std::ops::Range<u64>| {
        for number in numbers {
            node.input.send((pusher(node), number)).await?;
        }
        Ok::<_, standfast::Error>(())
    };
    let (mut offset, mut seen) = (0, [(0, 0); 3]);
    let mut read = async |node: &mut Node, count| {
        node.reader.seek(offset);
        for _ in 0..count {
            let (at, (pusher, number, hash)) = within(node.reader.next()).await.unwrap().unwrap();
            let (next, before) = seen[pusher as usize];
            assert_eq!((at, number, hash), (offset, next, fold(before, next)));
            (offset, seen[pusher as usize]) = (offset + 1, (next + 1, hash));
        }
        node.reader.acknowledge(offset - 10).await.unwrap();
    };

    try_join_all(nodes.iter().map(|node| push(node, 0..500))).await.unwrap();
    within(try_join_all(nodes.iter().map(|node| node.input.acknowledged()))).await.unwrap();
    read(&mut nodes[0], 700).await;
    kill_home_of("pushed", &mut nodes).await;
    try_join_all(nodes.iter().map(|node| push(node, 500..1000))).await.unwrap();
    assert_eq!(within(nodes[0].input.durable()).await, Ok(1000));
    read(&mut nodes[1], 900).await;

    // A node that leaves first hands in what it holds, and does not end the input.
    within(nodes[0].job.protected()).await.unwrap();
    push(&nodes[0], 1000..1100).await.unwrap();
    assert!(within(nodes.remove(0).job.stop()).await.unwrap().failovers > 0);
    push(&nodes[0], 1000..1100).await.unwrap();
    within(nodes[0].input.close_everywhere()).await.unwrap();
    read(&mut nodes[0], 1100).await;
    assert_eq!(within(nodes[0].reader.next()).await, Ok(None));
    nodes[0].reader.seek(5);
    assert!(nodes[0].reader.next().await.unwrap_err().to_string().contains("offset 5 is gone"));
}

#[tokio::test]
async fn a_push_after_the_end_is_an_error_on_its_node() {
    let rig = Rig::new();
    let mut nodes = three(&rig, |config| config).await;
    within(nodes[0].input.close_everywhere()).await.unwrap();
    nodes[1].input.send((1, 0)).await.unwrap();
    let refused = within(nodes[1].input.acknowledged()).await.unwrap_err();
    assert!(refused.to_string().contains("the input was closed"), "{refused}");
    let lost = within(nodes.remove(1).job.stop()).await.unwrap_err();
    assert!(lost.to_string().contains("1 pushed records"), "{lost}");
}

/// A node with a disk of its own, whose journal no checkpoint trims.
async fn start_on_disk(rig: &Rig, name: &str, disk: &str, accepts_rollback: bool) -> Node {
    let (folder, hour) = (rig.scratch.path(disk), std::time::Duration::from_secs(3600));
    start(rig, name, |config| {
        config.journal_folder(&folder).checkpoint_interval(hour).accept_rollback(accepts_rollback)
    })
    .await
}

async fn three_on_disks(rig: &Rig, disks: [&str; 3], accepts_rollback: bool) -> Vec<Node> {
    let names = ["a", "b", "c"].into_iter().zip(disks);
    let nodes =
        join_all(names.map(|(name, disk)| start_on_disk(rig, name, disk, accepts_rollback))).await;
    within(nodes[0].job.protected()).await.unwrap();
    nodes
}

/// Goes on with the chain of key 0, whose numbers so far were those below `numbers`.
async fn extend_chain(nodes: &[Node], numbers: std::ops::Range<u64>) {
    for number in numbers {
        let answer = within(nodes[number as usize % nodes.len()].chains.ask(0, number)).await;
        assert_eq!(answer, Ok((0..=number).fold(0, fold)));
    }
}

#[tokio::test]
async fn disks_that_are_swapped_new_or_old_lose_no_answer() {
    let rig = Rig::new();
    let lives =
        [["1", "2", "3"], ["2", "1", "3"], ["new", "1", "3"], ["new", "2", "3"], ["new", "2", "1"]];
    for (life, disks) in (0..).zip(lives) {
        let nodes = three_on_disks(&rig, disks, false).await;
        extend_chain(&nodes, life * 10..life * 10 + 10).await;
    }
    assert_eq!(std::fs::read_dir(rig.scratch.path("store/journal")).unwrap().count(), 0);
}

#[tokio::test]
async fn without_any_of_its_disks_a_job_waits_and_names_their_nodes_unless_it_may_roll_back() {
    let rig = Rig::new();
    extend_chain(&three_on_disks(&rig, ["1", "2", "3"], false).await, 0..10).await;

    // The nodes ended in turn, so the last is sure to be up to date.
    let monitor = format!("127.0.0.1:{}", free_port());
    let empty = |config: Config| config.journal_folder(rig.scratch.path("empty")).monitor(&monitor);
    let says_so = soon(async || {
        let health = get(&monitor, "/healthz").unwrap_or_default().1;
        let nodes =
            health.split("on the disks of the nodes ").nth(1).and_then(|it| it.split(';').next());
        nodes.is_some_and(|nodes| nodes.split(", ").any(|it| it == "c"))
    });
    let with_one_disk = async {
        says_so.await;
        start_on_disk(&rig, "c", "3", false).await
    };
    let nodes: [Node; 2] = tokio::join!(start(&rig, "a", empty), with_one_disk).into();
    extend_chain(&nodes, 10..20).await;
    within(nodes[0].job.protected()).await.unwrap();
    within(nodes[0].job.checkpoint()).await.unwrap();
    extend_chain(&nodes, 20..25).await;
    drop(nodes);

    // The job goes back to its last checkpoint, which may be a later one than was asked for.
    let nodes = three_on_disks(&rig, ["4", "5", "6"], true).await;
    let hash = within(nodes[0].job.get("chains", 0u64)).await.unwrap();
    let kept = (20..=25).find(|&kept| hash == Some((0..kept).fold(0, fold))).unwrap();
    extend_chain(&nodes, kept..30).await;
}

#[tokio::test]
async fn a_rolling_restart_moves_the_journals_from_the_store_to_disks_and_back() {
    let rig = Rig::new();
    let (mut nodes, mut sent) = (three(&rig, |config| config).await, 0);
    for has_disks in [true, false] {
        for name in ["a", "b", "c"] {
            within(nodes.remove(0).job.stop()).await.unwrap();
            let folder = rig.scratch.path(name);
            let change =
                |config: Config| if has_disks { config.journal_folder(&folder) } else { config };
            nodes.push(start(&rig, name, change).await);
            extend_chain(&nodes, sent..sent + 5).await;
            sent += 5;
        }
        let segments = || std::fs::read_dir(rig.scratch.path("store/journal")).unwrap().count();
        soon(async || (segments() == 0) == has_disks).await;
        extend_chain(&nodes, sent..sent + 5).await;
        sent += 5;
        nodes.clear();
        nodes = match has_disks {
            true => three_on_disks(&rig, ["a", "b", "c"], false).await,
            false => three(&rig, |config| config).await,
        };
    }
    extend_chain(&nodes, sent..sent + 5).await;
}
