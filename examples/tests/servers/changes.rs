//! A cluster whose settings and program change while it runs.

use serde::{Deserialize, Serialize};
use standfast::{ErrorKind, Event, Job, JsonLinesSink, Mode, Running, State};

use crate::cluster::Rig;
use crate::support::*;

async fn all_have(nodes: &[Running], holds: impl Fn(standfast::Snapshot) -> bool) {
    soon(async || nodes.iter().all(|node| holds(node.snapshot()))).await;
}

#[tokio::test]
async fn any_node_changes_the_settings_and_no_restart_with_the_old_ones_undoes_that() {
    let rig = Rig::new();
    let mut nodes = rig.start_three(|node| node).await;
    let next = |mode, parallelism| rig.config(rig.node("c")).mode(mode).parallelism(parallelism);
    rig.flows().await;
    assert!(within(nodes[2].reconfigure(next(Mode::Changelog, 3))).await.unwrap().is_zero());
    rig.flows().await;

    // The supervisor dies halfway.
    let supervisor = nodes[0].snapshot().supervisor;
    let victim =
        nodes.remove(nodes.iter().position(|it| it.snapshot().node == supervisor).unwrap());
    let (handle, mut events, wanted) =
        (nodes[0].handle(), nodes[0].events(), next(Mode::Active, 2));
    let change = tokio::spawn(async move { handle.reconfigure(wanted).await });
    while !matches!(within(events.next()).await, Some(Event::Reconfiguring { pauses: true, .. })) {}
    drop(victim);
    within(change).await.unwrap().unwrap();

    let is_changed =
        |it: standfast::Snapshot| it.tasks.len() == 5 && it.tasks[1].mode == Mode::Active;
    for name in ["d", "e"] {
        nodes.push(rig.start(rig.config(rig.node(name))).await);
        within(nodes.remove(0).stop()).await.unwrap();
        rig.flows().await;
        all_have(&nodes, is_changed).await;
    }
    let is_warning = |(_, event): &(_, Event)| matches!(event, Event::NotReconfigured { .. });
    assert!(nodes[0].snapshot().timeline.iter().any(is_warning));
    nodes[0].request_stop_everywhere();
    for node in nodes {
        assert_eq!(within(node.wait()).await.unwrap().rollbacks, 0);
    }
    let again = [rig.start(rig.config(rig.node("a"))).await];
    rig.flows().await;
    all_have(&again, is_changed).await;
}

#[tokio::test]
async fn another_graph_takes_over_node_by_node_and_one_that_cannot_read_the_state_is_sent_away() {
    let rig = Rig::new();
    let mut nodes = rig.start_three(|node| node).await;
    rig.flows().await;
    let program = |version, chain| {
        let job = Job::new("test").version(version);
        let links = rig.chain(&job, chain).key_by(|(number, _)| *number).deduplicate("added");
        links.sink("files", JsonLinesSink::new(rig.scratch.path("out")));
        job
    };
    let refused = failure_of(program(1, "renamed"), rig.config(rig.node("d"))).await;
    assert!(
        refused.contains("version 1 cannot take the job over") && refused.contains("`chain`"),
        "{refused}"
    );
    rig.flows().await;

    for (turn, name) in ["a", "b", "c"].into_iter().enumerate() {
        assert_eq!(within(nodes.remove(0).stop()).await.unwrap().rollbacks, 0);
        nodes.push(within(program(2, "chain").start(rig.config(rig.node(name)))).await.unwrap());
        rig.flows().await;
        all_have(&nodes, |it| {
            (it.version, it.tasks.len()) == if turn == 0 { (0, 7) } else { (2, 10) }
        })
        .await;
        rig.flows().await;
    }
}

#[tokio::test]
async fn an_older_program_takes_a_newer_ones_request_whole_or_not_at_all() {
    #[derive(Clone, Serialize, Deserialize)]
    struct Old {
        amount: u64,
    }
    #[derive(Clone, Serialize, Deserialize)]
    struct New {
        amount: u64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        fee: Option<u64>,
    }
    fn add(more: u64, mut sum: State<u64>) -> u64 {
        *sum += more;
        *sum
    }
    let (rig, mut nodes) = (Rig::new(), Vec::new());
    for name in ["a", "b"] {
        let job = Job::new("test");
        let _ = job.service::<u8, _, _, _>("sums", |it: Old, sum| add(it.amount, sum));
        nodes.push(within(job.start(rig.config(rig.node(name)))).await.unwrap());
    }
    let (mut services, handles) = (Vec::new(), parking_lot::Mutex::new(Vec::new()));
    let mut start_new = async |name| {
        let job = Job::new("test").version(1);
        job.migrate("sums", 0, |sum: u64| sum);
        let service =
            job.service("sums", |it: New, sum| add(it.amount + it.fee.unwrap_or(0), sum)).0;
        let running = within(job.start(rig.config(rig.node(name)))).await.unwrap();
        handles.lock().push(running.handle());
        services.push(running);
        service
    };
    let sums = start_new("c").await;
    assert_eq!(sums.ask(1u8, New { amount: 40, fee: None }).await.unwrap(), 40);
    let with_fee = || sums.ask(1u8, New { amount: 1, fee: Some(1) }).into_future();
    assert_eq!(with_fee().await.unwrap_err().kind(), ErrorKind::Incompatible);
    let asking = handles.lock().pop().unwrap();
    assert_eq!(
        asking.query::<u8, u64>("sums", 1).await.unwrap_err().kind(),
        ErrorKind::Incompatible
    );
    start_new("d").await;
    all_have(&services, |it| it.version == 1).await;
    assert_eq!(with_fee().await.unwrap(), 42);
}

#[tokio::test]
async fn state_on_disk_goes_through_a_rescale_and_the_loss_of_a_node() {
    let (rig, mut nodes) = (Rig::new(), Vec::new());
    let config = |name| {
        rig.config(rig.node(name)).state_memory(2048).state_folder(rig.scratch.path("spill"))
    };
    for name in ["a", "b", "c"] {
        let job = Job::new("test");
        // Each link waits on disk for the number 50 after it, which gives it out.
        let both = rig
            .chain(&job, "chain")
            .flat_map(|link| [(link.0, Some(link)), (link.0.wrapping_sub(50), None)]);
        let held = both.keyed().stateful_map(
            "held",
            |link: Option<(u64, u64)>, mut seen: State<(u8, Option<(u64, u64)>)>| {
                *seen = (seen.0 + 1, seen.1.or(link));
                seen.1.filter(|_| seen.0 == 2)
            },
        );
        held.flat_map(|link| link).sink("files", JsonLinesSink::new(rig.scratch.path("out")));
        nodes.push(within(job.start(config(name))).await.unwrap());
    }
    rig.flows_but_for(50).await;
    // A node makes its folder when the first row leaves memory.
    soon(async || std::fs::read_dir(rig.scratch.path("spill")).unwrap().count() > 0).await;
    within(nodes[1].reconfigure(config("b").parallelism(2))).await.unwrap();
    rig.flows_but_for(50).await;
    within(nodes[1].protected()).await.unwrap();
    drop(nodes.remove(0));
    rig.flows_but_for(50).await;
    let report = nodes[0].report();
    assert!(report.failovers > 0 && report.rollbacks == 0, "{report:?}");
}
