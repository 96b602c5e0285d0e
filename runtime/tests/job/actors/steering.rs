//! The `standfast` command on a running job of actors.

use serde_json::{Value, json};
use standfast::{Addr, Config, ErrorKind, Mode, Running, States, Transaction, Tx};

use super::*;
use crate::command::run;

fn lines(text: Result<String, String>) -> Vec<Value> {
    text.unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn it_shows_saves_reconfigures_cancels_and_drains() {
    let (folder, outside) = (tempfile::tempdir().unwrap(), Outside::default());
    let run = |arguments: &str| run(folder.path(), arguments);
    let (job, nodes) = nodes(&outside);
    let (names, _) = job.service("names", |more: u32, mut sum: standfast::State<u32>| *sum += more);
    let running = job.start(stored(&folder.path().join("store")).parallelism(3)).await.unwrap();
    for key in 0..8 {
        nodes.ask(key, Do::Note(key + 10)).await.unwrap().unwrap();
        assert_eq!(
            lines(run(&format!("show store nodes {key}"))),
            [json!({ "notes": [key + 10] })]
        );
    }
    for (key, sum) in [("ada", 1), ("42", 2)] {
        names.ask(key.to_owned(), sum).await.unwrap();
        assert_eq!(lines(run(&format!("show ./store/ names {key}"))), [json!(sum)]);
    }
    assert_says(run("show store nodes 99").unwrap_err(), &["has no state for `99`"]);
    assert_says(run("show store nodes ada").unwrap_err(), &["`ada` is not a key of its type"]);
    assert_says(run("show store node 1").unwrap_err(), &["did you mean `nodes`"]);
    assert_says(run("status other").unwrap_err(), &["no job on this machine"]);
    assert_says(run("status store").unwrap(), &["test, version 0: healthy", "nodes[2]"]);
    assert_says(run("savepoint store noon").unwrap(), &["is the savepoint `noon`"]);
    assert_says(run("list store").unwrap(), &["noon"]);

    outside.down.set(true);
    let errand = tokio::spawn(nodes.ask(5, Do::Errand(vec![], 0)).timeout(ms(600_000)));
    until(|| !outside.keys.lock().is_empty()).await;
    run("set store parallelism=2").unwrap();
    run("set store operators.nodes.mode=active").unwrap();
    let tasks = || {
        Vec::from_iter(
            running
                .snapshot()
                .tasks
                .into_iter()
                .filter(|it| it.name.operator() == "nodes")
                .map(|it| it.mode),
        )
    };
    assert_eq!(tasks(), [Mode::Active; 2]);
    assert_says(run("set store paralelism=2").unwrap_err(), &["did you mean `parallelism`"]);
    assert_says(run("set store threads=2").unwrap_err(), &["only at a start"]);

    until(|| lines(run("handlers store")).len() == 1).await;
    let waiting = lines(run("handlers store")).remove(0);
    assert_eq!((&waiting["actor"], &waiting["key"]), (&json!("nodes"), &json!(5)));
    assert_says(&waiting["waits_for"], &["the effect `outside`"]);
    assert_says(run("cancel store nodes 4").unwrap_err(), &["no handler under way"]);
    run("cancel store nodes 5").unwrap();
    assert_eq!(within(errand).await.unwrap().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
    outside.down.set(false);
    nodes.ask(5, Do::Errand(vec![], 0)).await.unwrap().unwrap();
    let metrics = running.metrics();
    let labels = r#"{pipeline="test",operator="nodes",effect="outside",outcome="#;
    assert_says(&metrics, &[&format!("standfast_effects_total{labels}\"retried\"}}")]);
    assert_says(
        &metrics,
        &[&format!("standfast_effect_duration_seconds_count{labels}\"ok\"}} 1\n")],
    );

    assert_says(run("drain store").unwrap(), &["has ended"]);
    within(running.wait()).await.unwrap();
}

#[tokio::test]
async fn a_process_that_is_probed_answers_while_it_withdraws() {
    let outside = Outside::default();
    let (job, nodes) = nodes(&outside);
    let running = job.start(Config::new().drain_delay(ms(50))).await.unwrap();
    until(|| running.check_ready().is_ok()).await;
    outside.down.set(true);
    let errand = tokio::spawn(nodes.ask(5, Do::Errand(vec![], 0)));
    until(|| !outside.keys.lock().is_empty()).await;
    let mut withdrawing = std::pin::pin!(running.withdraw());
    assert!(tokio::time::timeout(ms(200), &mut withdrawing).await.is_err());
    assert!(running.check_ready().is_err());
    assert_eq!(nodes.ask(1, Do::Note(1)).await, Ok(Ok(1)));
    outside.down.set(false);
    within(withdrawing).await;
    assert_eq!(errand.await.unwrap(), Ok(Ok(0)));
}

/// It adds up what it is told, but fails while the outside is down.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Picky(u32);

impl Actor for Picky {
    type Key = u32;
}

#[derive(Clone, Serialize, Deserialize)]
enum Give {
    Sum(u32),
    Together(u32, u32),
    Ballast(String),
}

#[derive(Clone, Serialize, Deserialize)]
struct Take(u32, u32);

impl Transaction for Take {
    type Instances = (Addr<Picky>, Addr<Picky>);
    type Answer = ();
    type Error = ();

    fn instances(&self) -> Self::Instances {
        (Picky::at(self.0), Picky::at(self.1))
    }

    fn run(self, (from, to): States<'_, Self>, _: &mut Tx) -> Result<(), ()> {
        from.0 = from.0.checked_sub(1).ok_or(())?;
        to.0 += 1;
        Ok(())
    }
}

impl Handles<Give> for Picky {
    type Answer = Result<(), ()>;

    async fn handle(&mut self, message: Give, cx: &Cx<Self>) -> Self::Answer {
        match message {
            Give::Together(from, to) => cx.submit(Take(from, to)),
            Give::Sum(more) if !cx.shared::<Outside>().down.is_set() => self.0 += more,
            _ => return Err(()),
        }
        Ok(())
    }
}

async fn picky(outside: &Outside, config: Config) -> (Running, Actors<Picky>) {
    let job = Job::new("test");
    job.share(outside.clone());
    let picky = job.actor("picky").handles::<Give>().add();
    let _ = job.transaction::<Take>();
    (job.start(config).await.unwrap(), picky)
}

#[tokio::test]
async fn dead_letters_outlast_a_failover_a_rescale_and_a_restore_and_are_retried_once() {
    let (folder, outside) = (tempfile::tempdir().unwrap(), Outside::default());
    let run = |arguments: &str| run(folder.path(), arguments);
    let (running, actors) =
        picky(&outside, stored(&folder.path().join("old")).parallelism(2)).await;
    outside.down.set(true);
    for key in 0..20 {
        actors.tell(key % 10, Give::Sum(key + 1)).await.unwrap();
    }
    actors.tell(0, Give::Together(1, 2)).await.unwrap();
    assert_eq!(
        actors.ask(0, Give::Sum(1000)).await,
        Ok(Err(())),
        "its caller knows, so it is not kept"
    );
    within(actors.idle()).await.unwrap();
    let letters = lines(run("dead-letters old"));
    assert_eq!(letters.len(), 21);
    kill_each_task(&running).await;
    assert!(running.report().failovers >= 3);
    run("backup old backup").unwrap();
    run("restore backup store").unwrap();
    let (_running, actors) =
        picky(&outside, stored(&folder.path().join("store")).parallelism(3)).await;
    assert_eq!(lines(run("dead-letters store")), letters);

    assert_eq!(run("retry store picky --all").unwrap(), "20 retried\n");
    let again = lines(run("dead-letters store"));
    assert!(
        again.len() == 21
            && again[..20].iter().all(|it| letters[..20].iter().all(|old| old["id"] != it["id"]))
    );
    let first = &again.iter().find(|it| it["record"] == r#"{"Sum":1}"#).unwrap()["id"];
    assert_eq!(run(&format!("discard store picky {first}")).unwrap(), "1 discarded\n");
    assert_says(run(&format!("retry store picky {first}")).unwrap_err(), &["has no dead letter"]);
    outside.down.set(false);
    assert_eq!(run("retry store picky --all").unwrap(), "19 retried\n");
    assert_eq!(run("retry store sequencer --all").unwrap(), "1 retried\n");
    within(actors.idle()).await.unwrap();
    assert_eq!(run("dead-letters store").unwrap(), "");
    let mut expected = Vec::from_iter((0..10).map(|key| 2 * key + 12));
    (expected[0], expected[1], expected[2]) = (11, 13, 17);
    assert_eq!(
        Vec::from_iter(actors.get_many(0..10).await.unwrap().values().map(|it| it.0)),
        expected
    );

    for _ in 0..10 {
        actors.tell(0, Give::Ballast("x".repeat(100 << 10))).await.unwrap();
    }
    assert_eq!(lines(run("dead-letters store")).len(), 2, "the oldest have gone");
}

#[tokio::test]
async fn a_backup_has_the_request_keys_the_timers_and_the_handlers_that_wait() {
    let (folder, outside) = (tempfile::tempdir().unwrap(), Outside::default());
    let run = |arguments: &str| run(folder.path(), arguments);
    let (job, old) = nodes(&outside);
    let running = job.start(stored(&folder.path().join("old"))).await.unwrap();
    outside.down.set(true);
    assert_eq!(old.ask(1, Do::Note(7)).once("first").await, Ok(Ok(1)));
    // Its timer cannot fire while its handler waits.
    old.ask(2, Do::Later(9, 1000)).await.unwrap().unwrap();
    old.tell(2, Do::Errand(vec![3], 30)).await.unwrap();
    until(|| !outside.keys.lock().is_empty()).await;
    run("backup old backup").unwrap();
    drop(running);
    std::fs::remove_dir_all(folder.path().join("old")).unwrap();

    run("restore backup store").unwrap();
    outside.down.set(false);
    let (job, new) = nodes(&outside);
    let _running = job.start(stored(&folder.path().join("store")).parallelism(2)).await.unwrap();
    assert_eq!(new.ask(1, Do::Note(7)).once("first").await, Ok(Ok(1)));
    let mut watch = new.watch(2);
    while within(watch.next()).await.unwrap() != Some(Node { notes: vec![9] }) {}
    assert_eq!((notes(&new, 1).await, notes(&new, 3).await), (vec![7], vec![30, 31]));
    let keys = outside.keys.lock();
    assert!(keys.len() > 1 && keys.iter().all(|key| *key == keys[0]), "the effect keeps its key");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_savepoint_for_a_backup_goes_when_the_command_does() {
    use standfast::internal::{Console, Instruction};

    let folder = tempfile::tempdir().unwrap();
    let _running = nodes(&Outside::default()).0.start(stored(folder.path())).await.unwrap();
    let mut node = Console::local(folder.path()).await.unwrap().remove(0);
    node.ask(&Instruction::Pin("pin".into()), |_| Ok::<_, standfast::Error>(())).await.unwrap();
    assert!(folder.path().join("savepoints/pin").exists());
    drop(node);
    until(|| !folder.path().join("savepoints/pin").exists()).await;
}
