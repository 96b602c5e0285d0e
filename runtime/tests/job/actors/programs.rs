//! What is stored of actors meets another program.

use std::path::Path;

use standfast::{Config, ErrorKind, Running};

use super::*;

/// A later program, whose errand has no tells.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Changed {
    notes: Vec<u32>,
}

impl Actor for Changed {
    type Key = u32;
}

impl Handles<Do> for Changed {
    type Answer = Result<usize>;

    async fn handle(&mut self, message: Do, cx: &Cx<Self>) -> Result<usize> {
        match message {
            Do::Note(note) => self.notes.push(note),
            _ => cx.effect("outside", |_| async { Ok(()) }).await?,
        }
        Ok(self.notes.len())
    }
}

/// Leaves two errands waiting, a message behind each, and a timer.
async fn leave_waiting(store: &Path) {
    let outside = Outside::default();
    outside.down.set(true);
    let (job, actors) = nodes(&outside);
    let running = within(job.start(stored(store).parallelism(2))).await.unwrap();
    for key in [0, 1] {
        let errand = actors.ask(key, Do::Errand(vec![2 + key], 10)).once("errand");
        tokio::spawn(errand);
        within(actors.watch(2 + key).next()).await.unwrap();
        while notes(&actors, 2 + key).await.is_empty() {}
        within(actors.tell(key, Do::Note(7))).await.unwrap();
    }
    within(actors.tell(4, Do::Later(9, 2000))).await.unwrap();
    within(running.stop()).await.unwrap();
}

async fn resume(config: Config, version: u32) -> (Actors<Node>, Running) {
    let (job, actors) = nodes(&Outside::default());
    (actors, within(job.version(version).start(config)).await.unwrap())
}

#[tokio::test]
async fn a_program_that_does_not_fit_a_waiting_handler_holds_only_that_instance_and_says_so() {
    let store = tempfile::tempdir().unwrap();
    leave_waiting(store.path()).await;

    let job = Job::new("test").version(1);
    let changed = job.actor::<Changed>("nodes").handles::<Do>().add();
    let running = within(job.start(stored(store.path()))).await.unwrap();
    let held = || {
        Vec::from_iter(
            running.snapshot().health.problems.into_iter().filter(|it| it.contains("is held")),
        )
    };
    until(|| held().len() == 2).await;
    assert_says(
        held().concat(),
        &[
            "nodes 0",
            "`Do`",
            "first made a tell of `Do` {\"Note\":10} to nodes 2",
            "the effect `outside`",
        ],
    );
    assert_eq!(within(changed.ask(5, Do::Note(1))).await, Ok(Ok(1)));
    assert!(within(changed.get(0)).await.unwrap().is_none());
    assert_eq!(within(changed.cancel(1)).await, Ok(true));
    let errand = changed.ask(1, Do::Errand(vec![3], 10)).once("errand");
    assert_eq!(within(errand).await.unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(within(running.stop()).await.unwrap().dead_letters, 1);

    let (actors, _running) = resume(stored(store.path()), 2).await;
    assert_eq!(
        within(actors.ask(0, Do::Errand(vec![2], 10)).once("errand").timeout(HOUR)).await,
        Ok(Ok(2))
    );
    within(actors.idle()).await.unwrap();
    for (key, expected) in [(0, &[7][..]), (1, &[7]), (2, &[10, 11]), (3, &[10])] {
        assert_eq!(notes(&actors, key).await, expected);
    }
}

/// It calls a node, whose errand waits.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Client;

impl Actor for Client {
    type Key = ();
}

impl Handles<()> for Client {
    type Answer = ();

    async fn handle(&mut self, (): (), cx: &Cx<Self>) {
        let _ = cx.call(&Node::at(0), Do::Errand(Vec::new(), 0)).await;
    }
}

#[tokio::test]
async fn a_handler_that_waits_for_an_actor_which_was_dropped_is_held() {
    let (store, outside) = (tempfile::tempdir().unwrap(), Outside::default());
    outside.down.set(true);
    let job = nodes(&outside).0;
    let client = job.actor::<Client>("client").handles::<()>().add();
    let running = within(job.start(stored(store.path()))).await.unwrap();
    within(client.tell((), ())).await.unwrap();
    until(|| !outside.keys.lock().is_empty()).await;
    within(running.stop()).await.unwrap();

    let job = Job::new("test").version(1);
    let client = job.actor::<Client>("client").handles::<()>().add();
    let running = within(job.start(stored(store.path()).drop_state("nodes"))).await.unwrap();
    until(|| running.snapshot().health.problems.concat().contains("is held")).await;
    assert_eq!(within(client.cancel(())).await, Ok(true));
    within(client.idle()).await.unwrap();
}

#[tokio::test]
async fn a_sample_with_waiting_handlers_mail_and_a_timer_opens_whole() {
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/actors-3");
    if !sample.exists() {
        leave_waiting(&sample).await;
        panic!("{} was missing, and has been written; commit it", sample.display());
    }
    let store = tempfile::tempdir().unwrap();
    copy_folder(&sample, store.path());
    let (actors, _running) = resume(stored(store.path()).parallelism(3), 0).await;
    assert_eq!(within(actors.ask(1, Do::Errand(vec![3], 10)).once("errand")).await, Ok(Ok(2)));
    let mut timed = actors.watch(4);
    while within(timed.next()).await.unwrap().unwrap().notes != [9] {}
    within(actors.idle()).await.unwrap();
    for (key, expected) in [(0, &[7][..]), (1, &[7]), (2, &[10, 11]), (3, &[10, 11])] {
        assert_eq!(notes(&actors, key).await, expected);
    }
}

#[tokio::test]
async fn mistakes_in_adding_actors_are_named_at_the_start() {
    let twice = nodes(&Outside::default()).0;
    twice.actor::<Node>("again").add();
    assert_says(failure(twice, Config::new()).await, &["`again`", "is added twice"]);
    let migrated = nodes(&Outside::default()).0;
    migrated.migrate_keys("nodes", 0, |key: u8| u32::from(key));
    assert_says(failure(migrated, Config::new()).await, &["`nodes`", "cannot be migrated"]);
}
