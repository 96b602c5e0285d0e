//! Actors under the harness, and a user's application under each runner.

use std::collections::HashMap;
use std::time::Duration;

use futures::future::{join, join_all, try_join_all};
use serde::{Deserialize, Serialize};
use standfast::{
    Actor, Actors, Addr, Cron, Cx, Emits, ErrorKind, Failure, Handles, Job, Result, Timestamp, When,
};
use standfast_chaos::{Chaos, JobHarness, retry};

const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Clerk {
    starts: u32,
    notes: Vec<(u32, Timestamp)>,
    friend: Option<Addr<Clerk>>,
}

impl Actor for Clerk {
    type Key = char;

    async fn started(&mut self, _: &Cx<Self>) {
        self.starts += 1;
    }
}

impl Emits for Clerk {
    type Record = u32;
}

/// A step of a program for a clerk.
#[derive(Clone, Serialize, Deserialize)]
enum Do {
    Note(u32),
    Befriend(Addr<Clerk>),
    TellFriend(Vec<Do>),
    Call(char, Vec<Do>),
    Both(Vec<Do>, char, char),
    Fan(Vec<char>),
    Within(u64, char, Vec<Do>),
    Sleep(u64),
    Timer(String, When, u32),
    Cancel(String),
    Emit(u32),
    Fetch,
    Delete,
    Panic,
    AwaitForeign,
    TellUnknown,
    Shuffle(HashMap<char, u32>),
    Patch(Option<Option<u8>>),
    Count(u32),
}

impl Handles<Vec<Do>> for Clerk {
    type Answer = Result<usize>;

    async fn handle(&mut self, program: Vec<Do>, cx: &Cx<Self>) -> Result<usize> {
        for step in program {
            match step {
                Do::Note(note) => self.notes.push((note, cx.now())),
                Do::Befriend(friend) => self.friend = Some(friend),
                Do::TellFriend(program) => cx.tell(self.friend.as_ref().unwrap(), program),
                Do::Call(other, program) => drop(cx.call(&Self::at(other), program).await??),
                Do::Both(program, one, other) => {
                    let [one, other] =
                        [one, other].map(|it| cx.call(&Self::at(it), program.clone()));
                    let (one, other) = join(one, other).await;
                    one?.and(other?)?;
                }
                Do::Fan(others) => {
                    try_join_all(
                        others.into_iter().map(|it| cx.call(&Self::at(it), Vec::<Do>::new())),
                    )
                    .await?;
                }
                Do::Within(seconds, other, program) => {
                    cx.timeout(Duration::from_secs(seconds), cx.call(&Self::at(other), program))
                        .await???;
                }
                Do::Sleep(seconds) => cx.sleep(Duration::from_secs(seconds)).await?,
                Do::Timer(name, when, note) => cx.set_timer(&name, when, vec![Do::Note(note)]),
                Do::Cancel(name) => cx.cancel_timer(&name),
                Do::Emit(record) => cx.emit(record),
                Do::Fetch => {
                    self.notes.push((cx.effect("fetch", |_| async { Ok(0) }).await?, cx.now()))
                }
                Do::Delete => cx.delete(),
                Do::Panic => std::panic::resume_unwind(Box::new("on purpose")),
                Do::AwaitForeign => std::future::pending().await,
                Do::TellUnknown => cx.tell(&cx.addr(), 7u8),
                Do::Shuffle(notes) => {
                    try_join_all(
                        notes
                            .into_iter()
                            .map(|(to, note)| cx.call(&Self::at(to), vec![Do::Note(note)])),
                    )
                    .await?;
                }
                Do::Patch(_) => {}
                Do::Count(steps) => {
                    join_all((0..steps).map(|_| cx.sleep(SECOND))).await;
                }
            }
        }
        Ok(self.notes.len())
    }
}

impl Handles<u8> for Clerk {
    type Answer = ();

    async fn handle(&mut self, _: u8, _: &Cx<Self>) {}
}

struct Office(JobHarness, Actors<Clerk>);

impl Office {
    fn new() -> Self {
        let job = Job::new("office");
        let (clerks, records) = job.actor("clerks").handles::<Vec<Do>>().add_with_stream();
        records.map(|record: u32| 12 / record).for_each("records", drop);
        Self(JobHarness::new(job).unwrap(), clerks)
    }

    fn ask(&mut self, key: char, program: impl Into<Vec<Do>>) -> Result<usize> {
        self.0.run(self.1.ask(key, program.into()))?
    }

    fn tell(&mut self, key: char, program: impl Into<Vec<Do>>) {
        self.0.run(self.1.tell(key, program.into())).unwrap();
    }

    /// Each with the second at which it was made.
    fn notes(&mut self, key: char) -> Vec<(u32, i64)> {
        let notes = self.0.run(self.1.get(key)).unwrap().unwrap_or_default().notes;
        notes.into_iter().map(|(note, time)| (note, time.as_millis() / 1000)).collect()
    }

    fn pass(&mut self, seconds: u32) {
        self.0.restore().unwrap();
        self.0.advance_clock(seconds * SECOND).unwrap();
    }
}

#[track_caller]
fn assert_fails(outcome: Result<usize>, kind: ErrorKind, says: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(says), "{error:?}");
}

#[test]
fn an_instance_exists_from_its_first_message_until_it_deletes_itself_with_its_timers() {
    let mut office = Office::new();
    office.tell('a', [Do::Befriend(Clerk::at('b')), Do::Timer("t".into(), When::After(SECOND), 9)]);
    office.0.restore().unwrap();
    office.tell(
        'a',
        [Do::TellFriend(vec![Do::Note(1)]), Do::Call('b', vec![Do::Note(2)]), Do::Emit(4)],
    );
    assert_eq!(
        (office.notes('b'), office.0.output::<u32>("records").unwrap()),
        (vec![(1, 0), (2, 0)], vec![3])
    );
    assert_eq!(office.0.run(office.1.get('a')).unwrap().unwrap().starts, 1);
    office.tell('a', [Do::Delete]);
    office.pass(5);
    assert!(office.0.run(office.1.get('a')).unwrap().is_none());
    assert_eq!(office.ask('a', [Do::Note(1)]), Ok(1));
}

#[test]
fn steps_run_side_by_side_and_the_state_changes_when_the_handler_ends() {
    let mut office = Office::new();
    let slow = || vec![Do::Sleep(10), Do::Note(1)];
    office.tell('a', [Do::Note(0), Do::Both(slow(), 'b', 'c'), Do::Note(2)]);
    office.tell('a', [Do::Note(3)]);
    let mut impatient = office.1.ask('d', vec![Do::Within(4, 'e', slow())]);
    assert_fails(
        office.0.run(&mut impatient).flatten(),
        ErrorKind::Timeout,
        "clerks \"d\" waits for the call of `Vec<Do>` to clerks \"e\"",
    );
    office.pass(9);
    assert_eq!(office.notes('a'), []);
    assert_fails(office.0.run(impatient).unwrap(), ErrorKind::Timeout, "within 4s");
    office.pass(9);
    assert_eq!(
        (office.notes('a'), office.notes('e')),
        (vec![(0, 0), (2, 10), (3, 10)], vec![(1, 10)])
    );
}

#[test]
fn a_call_that_could_never_return_fails_at_once_and_names_the_cycle() {
    let mut office = Office::new();
    assert_fails(
        office.ask('a', [Do::Call('a', vec![])]),
        ErrorKind::Deadlock,
        r#"clerks "a" -> clerks "a""#,
    );
    let back = vec![Do::Call('c', vec![Do::Call('a', vec![Do::Note(1)])])];
    assert_fails(
        office.ask('a', [Do::Call('b', back)]),
        ErrorKind::Deadlock,
        r#""a" -> clerks "b" -> clerks "c" -> clerks "a""#,
    );
    assert_eq!(office.notes('a'), []);

    // Two requests that each hold one instance, and then want the other. One gives way.
    let [mut one, mut other] = [('x', 'y'), ('y', 'x')]
        .map(|(at, to)| office.1.ask(at, vec![Do::Sleep(1), Do::Call(to, vec![Do::Note(1)])]));
    office.0.run(futures::future::try_join(&mut one, &mut other)).unwrap_err();
    office.pass(1);
    let failed = [one, other].map(|it| office.0.run(it).unwrap().err().map(|error| error.kind()));
    assert!(failed.contains(&None) && failed.contains(&Some(ErrorKind::Deadlock)), "{failed:?}");
    assert_eq!(office.notes('x').len() + office.notes('y').len(), 1);
}

#[test]
fn every_cycle_is_broken_where_one_call_closes_several() {
    // Which call gives way is random.
    for round in 0..12 {
        let (mut office, note) = (Office::new(), || vec![Do::Note(1)]);
        for _ in 0..round {
            office.tell('z', note());
        }

        let calls = match round % 3 {
            0 => Do::Both(note(), 'x', 'x'),
            1 => Do::Both(vec![Do::Call('x', note())], 'b', 'c'),
            _ => Do::Fan(('A'..='Z').chain(['x']).collect()),
        };
        office.tell('x', [Do::Sleep(1), Do::Call('a', note())]);
        office.tell('a', [calls]);
        office.pass(2);
        office.0.run(office.1.idle()).unwrap();
        assert!(office.0.dead_letters().iter().any(|it| it.cause.contains("could never return")));
    }
}

#[test]
fn a_handler_that_fails_changes_no_state_and_keeps_only_what_it_sent_before_it_last_waited() {
    let mut office = Office::new();
    office.tell('a', [Do::Befriend(Clerk::at('b'))]);
    let tell = |note| Do::TellFriend(vec![Do::Note(note)]);
    for (last, kind, says) in [
        (Do::Panic, ErrorKind::Operator, "panicked: on purpose"),
        (Do::Emit(0), ErrorKind::Operator, "a step of its stream panicked"),
        (Do::AwaitForeign, ErrorKind::Operator, "put that into `Cx::effect`"),
        (Do::TellUnknown, ErrorKind::Graph, "`Clerk` that was added with `.handles::<u8>()`"),
        (Do::Count(10_000), ErrorKind::Operator, "at most 10000 steps"),
    ] {
        let timer = Do::Timer("t".into(), When::After(SECOND), 9);
        let program =
            [Do::Note(0), timer, tell(1), Do::Call('c', vec![]), tell(2), Do::Emit(1), last];
        assert_fails(office.ask('a', program), kind, says);
        let letters = office.0.dead_letters();
        assert!(
            letters.len() == 1
                && letters[0].cause.contains(says)
                && letters[0].position.contains("\"a\"")
        );
    }
    office.pass(5);
    assert_eq!((office.notes('a'), office.notes('b')), (vec![], vec![(1, 0); 5]));
    assert!(office.0.output::<u32>("records").unwrap().is_empty());

    assert_fails(
        office.ask('a', [Do::Call('b', vec![Do::Panic])]),
        ErrorKind::Operator,
        "on purpose",
    );
    office.0.dead_letters();
    office.tell('a', [Do::Call('a', vec![])]);
    assert!(office.0.dead_letters()[0].cause.contains("nobody waits for its answer"));
    assert_fails(
        office.ask('a', [Do::Patch(Some(None))]),
        ErrorKind::Encoding,
        "as `Some(None)` is",
    );
    assert_eq!(office.0.run(office.1.ask('a', 7u8)).unwrap_err().kind(), ErrorKind::Incompatible);
}

#[test]
fn a_handler_that_does_something_else_when_it_is_run_again_is_held() {
    let mut office = Office::new();
    let notes = ('b'..='z').zip(0..).collect();
    assert_fails(
        office.ask('a', [Do::Shuffle(notes)]),
        ErrorKind::Timeout,
        "is held in `Vec<Do>`: where it first made a call",
    );
    assert_eq!(office.0.run(office.1.cancel('a')), Ok(true));
    assert_eq!(office.ask('a', [Do::Note(1)]), Ok(1));
}

#[test]
fn timers_fire_at_their_times_and_never_once_they_are_cancelled() {
    let mut office = Office::new();
    let cron = Cron::new("31-39/2 5 * * *", "Asia/Kathmandu".parse().unwrap()).unwrap();
    let whens = [
        When::After(5 * SECOND),
        When::At(Timestamp::from_millis(7000)),
        When::Every(70 * SECOND),
        When::Cron(cron),
    ];
    office.tell(
        'a',
        Vec::from_iter(
            whens.into_iter().zip(0..).map(|(when, n)| Do::Timer(n.to_string(), when, n)),
        ),
    );
    office.pass(200);
    // In 1970, that zone was five and a half hours ahead.
    assert_eq!(office.notes('a'), [(0, 5), (1, 7), (3, 60), (2, 70), (2, 140), (3, 180)]);

    // While the instance is busy, both come due several times.
    office.tell('a', [Do::Sleep(1000), Do::Cancel("3".into())]);
    office.pass(1070);
    assert_eq!(office.notes('a')[6..], [(2, 1200), (2, 1260)]);
    let many = (0..1025).map(|n| Do::Timer(n.to_string(), When::After(SECOND), 0));
    assert_fails(office.ask('b', Vec::from_iter(many)), ErrorKind::Operator, "at most 1024 timers");
}

#[test]
fn an_effect_is_tried_again_with_a_capped_backoff_until_it_succeeds_or_fails_for_good() {
    let mut office = Office::new();
    office
        .0
        .fake("fetch", |call| {
            if call.attempt() < 30 {
                Err(Failure::transient("not yet"))
            } else {
                Ok(call.attempt())
            }
        })
        .unwrap();
    office.tell('a', [Do::Fetch, Do::Sleep(100)]);
    office.0.advance_clock(60 * SECOND).unwrap();
    office.0.fake::<u32>("fetch", |_| Err(Failure::fatal("no such page"))).unwrap();
    office.pass(100);
    assert!(matches!(office.notes('a')[..], [(30, 22..=47)]), "{:?}", office.notes('a'));
    assert_fails(
        office.ask('a', [Do::Fetch]),
        ErrorKind::Connector,
        "the effect `fetch` failed: no such page",
    );
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Seat(Option<u8>);

impl Actor for Seat {
    type Key = u8;
}

/// Gives the seat to a buyer, or with none says whether it is free.
impl Handles<Option<u8>> for Seat {
    type Answer = bool;

    async fn handle(&mut self, buyer: Option<u8>, _: &Cx<Self>) -> bool {
        let is_free = self.0.is_none();
        self.0 = self.0.or(buyer);
        is_free
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Buyer;

impl Actor for Buyer {
    type Key = u8;
}

/// A seat, and whether to look at it first and trust in that.
impl Handles<(u8, bool)> for Buyer {
    type Answer = Result<bool>;

    async fn handle(&mut self, (seat, looks_first): (u8, bool), cx: &Cx<Self>) -> Result<bool> {
        let looked_free = looks_first && cx.call(&Seat::at(seat), None).await?;
        Ok(cx.call(&Seat::at(seat), Some(*cx.key())).await? || looked_free)
    }
}

fn box_office(looks_first: bool) -> Chaos {
    Chaos::with_client(move || {
        let job = Job::new("box office");
        let seats = job.actor::<Seat>("seats").handles::<Option<u8>>().add();
        let buyers = job.actor::<Buyer>("buyers").handles::<(u8, bool)>().add();
        let client = async move {
            for seat in 0..12 {
                let buy = |buyer| {
                    let buyers = &buyers;
                    retry(move || buyers.ask(buyer, (seat, looks_first)).once(seat.to_string()))
                };
                let got = try_join_all((0..3).map(buy)).await?;
                let owners =
                    Vec::from_iter((0..3).filter(|&buyer| got[usize::from(buyer)] == Ok(true)));
                if owners != Vec::from_iter(retry(|| seats.get(seat)).await?.and_then(|it| it.0)) {
                    return Err(format!("seat {seat} was sold to {owners:?}").into());
                }
                tokio::time::sleep(Duration::from_millis(8)).await;
            }
            Ok(())
        };
        (job, client)
    })
}

#[test]
fn an_application_passes_in_the_simulator_and_on_threads_and_a_double_sale_is_caught() {
    for summary in
        [box_office(false).seeds(0..6).run(), box_office(false).seeds(0..4).run_on_threads()]
    {
        assert!(summary.unwrap().failovers > 0);
    }
    for caught in [box_office(true).run(), box_office(true).run_on_threads()] {
        assert!(caught.unwrap_err().message().contains("was sold to"));
    }
}

#[test]
fn an_application_passes_while_its_process_is_killed() {
    assert!(box_office(false).seeds(0..3).run_in_processes().unwrap().faults > 0);
}

#[test]
fn a_double_sale_is_caught_in_another_process() {
    assert!(box_office(true).run_in_processes().unwrap_err().message().contains("was sold to"));
}
