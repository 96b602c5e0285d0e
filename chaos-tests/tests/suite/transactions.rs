//! The rules of transactions, under the harness.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use standfast::{
    Actor, Actors, Addr, Cx, Emits, ErrorKind, Handles, IfExists, Job, Result, States, Transaction,
    Transactions, Tx, When,
};
use standfast_chaos::JobHarness;

const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Jar {
    coins: i32,
    /// The jar that gets what this one passes on.
    heir: Option<u32>,
    label: String,
}

impl Actor for Jar {
    type Key = u32;
}

impl Emits for Jar {
    type Record = i32;
}

/// It starts with ten coins, and gains one each second.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Mint(i32);

impl Actor for Mint {
    type Key = ();

    async fn started(&mut self, cx: &Cx<Self>) {
        self.0 = 10;
        cx.set_timer("coin", When::Every(SECOND), 1);
    }
}

impl Handles<i32> for Mint {
    type Answer = ();

    async fn handle(&mut self, more: i32, _: &Cx<Self>) {
        self.0 += more;
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
enum End {
    #[default]
    Well,
    Error,
    Panic,
    Label(usize),
}

/// Adds a coin to each jar, from the mint if it names that. It tells jar 99 of it, and emits the count.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Fill {
    jars: Vec<u32>,
    from_mint: bool,
    end: End,
    note: String,
}

fn fill(jars: impl IntoIterator<Item = u32>) -> Fill {
    Fill { jars: jars.into_iter().collect(), ..Fill::default() }
}

impl Transaction for Fill {
    type Instances = (Vec<Addr<Jar>>, Option<Addr<Mint>>);
    type Answer = Vec<i32>;
    type Error = String;

    fn instances(&self) -> Self::Instances {
        (self.jars.iter().copied().map(Jar::at).collect(), self.from_mint.then(|| Mint::at(())))
    }

    fn run(self, (mut jars, mint): States<Self>, tx: &mut Tx) -> Result<Vec<i32>, String> {
        jars.iter_mut().for_each(|jar| jar.coins += 1);
        mint.into_iter().for_each(|mint| mint.0 -= jars.len() as i32);
        tx.tell(&Jar::at(99), Do::Add(1));
        tx.emit(&Jar::at(0), jars.len() as i32);
        match self.end {
            End::Well => {}
            End::Error => return Err("no".into()),
            End::Panic => std::panic::resume_unwind(Box::new("it broke")),
            End::Label(bytes) => jars[0].label = "x".repeat(bytes),
        }
        Ok(jars.iter().map(|jar| jar.coins).collect())
    }
}

/// Empties a jar into the last of its line of heirs. It knows that line only once it has read it.
#[derive(Clone, Serialize, Deserialize)]
struct Bequeath(Vec<u32>);

impl Transaction for Bequeath {
    type Instances = Vec<Addr<Jar>>;
    type Answer = Vec<u32>;
    type Error = ();

    fn instances(&self) -> Self::Instances {
        self.0.iter().copied().map(Jar::at).collect()
    }

    fn revise(&self, jars: States<Self>) -> Option<Self> {
        let line: Vec<_> =
            [self.0[0]].into_iter().chain(jars.iter().map_while(|jar| jar.heir)).collect();
        (line != self.0).then_some(Self(line))
    }

    fn run(self, mut jars: States<Self>, _: &mut Tx) -> Result<Vec<u32>, ()> {
        let coins = std::mem::take(&mut jars[0].coins);
        jars.last_mut().ok_or(())?.coins += coins;
        Ok(self.0)
    }
}

/// Replaces the mint, and gives the old one.
#[derive(Clone, Serialize, Deserialize)]
struct Replace(Option<Mint>);

impl Transaction for Replace {
    type Instances = IfExists<Mint>;
    type Answer = Option<Mint>;
    type Error = ();

    fn instances(&self) -> IfExists<Mint> {
        Mint::at(()).if_exists()
    }

    fn run(self, mint: &mut Option<Mint>, _: &mut Tx) -> Result<Option<Mint>, ()> {
        Ok(std::mem::replace(mint, self.0))
    }
}

#[derive(Clone, Serialize, Deserialize)]
enum Do {
    Add(i32),
    Name(u32),
    /// Sleeps for a second, and then does that.
    Later(Box<Do>),
    Call(u32, Box<Do>),
    Fill(Fill),
    Submit(Fill),
    Bequeath(u32),
}

fn later(what: Do) -> Do {
    Do::Later(Box::new(what))
}

impl Handles<Do> for Jar {
    type Answer = Result<()>;

    async fn handle(&mut self, mut message: Do, cx: &Cx<Self>) -> Result<()> {
        loop {
            match message {
                Do::Add(more) => self.coins += more,
                Do::Name(heir) => self.heir = Some(heir),
                Do::Later(next) => {
                    cx.sleep(SECOND).await?;
                    message = *next;
                    continue;
                }
                Do::Call(other, what) => cx.call(&Self::at(other), *what).await??,
                Do::Fill(fill) => drop(cx.transact(fill).await?),
                Do::Submit(fill) => cx.submit(fill),
                Do::Bequeath(first) => drop(cx.transact(Bequeath(vec![first])).await?),
            }
            return Ok(());
        }
    }
}

struct Cellar {
    harness: JobHarness,
    jars: Actors<Jar>,
    mint: Actors<Mint>,
    fills: Transactions<Fill>,
    bequests: Transactions<Bequeath>,
    replacements: Transactions<Replace>,
}

impl Cellar {
    fn new() -> Self {
        let job = Job::new("cellar");
        let (jars, counts) = job.actor("jars").handles::<Do>().add_with_stream();
        counts.for_each("counts", drop);
        let mint = job.actor("mint").handles::<i32>().add();
        let (fills, bequests, replacements) =
            (job.transaction(), job.transaction(), job.transaction());
        Self { harness: JobHarness::new(job).unwrap(), jars, mint, fills, bequests, replacements }
    }

    fn coins<const N: usize>(&mut self, keys: [u32; N]) -> [i32; N] {
        keys.map(|key| self.harness.run(self.jars.get(key)).unwrap().unwrap_or_default().coins)
    }

    fn tell(&mut self, key: u32, what: Do) {
        self.harness.run(self.jars.tell(key, what)).unwrap();
    }

    /// Starts a request that cannot end yet.
    fn begin<T, F: Future<Output = Result<T>> + Unpin>(&mut self, mut request: F) -> F {
        assert_eq!(
            self.harness.run(&mut request).err().map(|it| it.kind()),
            Some(ErrorKind::Timeout)
        );
        request
    }
}

#[test]
fn it_commits_with_what_it_tells_and_emits_or_leaves_nothing_in_one_task_and_across_actors() {
    for from_mint in [false, true] {
        let mut cellar = Cellar::new();
        let mut run =
            |end| cellar.harness.run(cellar.fills.run(Fill { from_mint, end, ..fill([1, 2]) }));
        assert_eq!(run(End::Error), Ok(Err("no".into())));
        let panic = run(End::Panic).unwrap_err();
        assert!(panic.kind() == ErrorKind::Operator && panic.to_string().contains("it broke"));
        assert_eq!(cellar.harness.run(cellar.jars.get_many([1, 2, 99])), Ok([].into()));
        assert_eq!(cellar.harness.dead_letters().len(), 1);

        for _ in 0..2 {
            let request = cellar.fills.run(Fill { from_mint, ..fill([1, 2]) }).once("first");
            assert_eq!(cellar.harness.run(request), Ok(Ok(vec![1, 1])));
            cellar.harness.restore().unwrap();
        }
        let other = cellar.harness.run(cellar.fills.run(fill([1, 3])).once("first"));
        assert_eq!(other.unwrap_err().kind(), ErrorKind::Conflict);
        assert_eq!(
            (cellar.coins([1, 2, 99]), cellar.harness.output("counts")),
            ([1, 1, 1], Ok(vec![2]))
        );
        assert_eq!(cellar.harness.run(cellar.mint.get(())), Ok(from_mint.then_some(Mint(8))));
    }
}

#[test]
fn a_handler_that_waits_holds_up_only_the_transactions_that_name_its_instance_and_may_call_their_others()
 {
    let mut cellar = Cellar::new();
    cellar.tell(2, later(Do::Call(1, Box::new(Do::Add(100)))));
    cellar.tell(2, Do::Add(10));
    let waiting = cellar.begin(cellar.fills.run(fill([1, 2])));
    assert_eq!(
        cellar.harness.run(cellar.fills.run(Fill { from_mint: true, ..fill([1]) })),
        Ok(Ok(vec![1]))
    );
    assert_eq!(cellar.harness.run(cellar.jars.ask(1, Do::Add(5))), Ok(Ok(())));
    cellar.harness.restore().unwrap();
    cellar.harness.advance_clock(SECOND).unwrap();
    assert_eq!(cellar.harness.run(waiting), Ok(Ok(vec![107, 11])));
}

#[test]
fn instances_that_are_never_free_together_do_not_starve_it() {
    let mut cellar = Cellar::new();
    cellar.tell(1, later(Do::Add(0)));
    cellar.harness.advance_clock(SECOND / 2).unwrap();
    cellar.tell(2, later(Do::Add(0)));
    let waiting = cellar.begin(cellar.fills.run(fill([1, 2])));
    // Each jar always has its next slow message.
    for _ in 0..30 {
        cellar.tell(1, later(Do::Add(0)));
        cellar.tell(2, later(Do::Add(0)));
        cellar.harness.advance_clock(SECOND).unwrap();
    }
    assert_eq!(cellar.harness.run(waiting), Ok(Ok(vec![1, 1])));
}

#[test]
fn a_handler_waits_for_a_transaction_unless_that_waits_for_it() {
    let mut cellar = Cellar::new();
    let mut ask = |key, what| {
        cellar
            .harness
            .run(cellar.jars.ask(key, what))
            .unwrap()
            .map_err(|it| (it.kind(), it.to_string()))
    };
    assert_eq!(ask(1, Do::Fill(fill([2, 3]))), Ok(()));
    assert_eq!(ask(1, Do::Submit(fill([1, 2]))), Ok(()));
    assert_eq!(ask(2, Do::Name(1)), Ok(()));
    for (what, says) in [
        (Do::Fill(fill([2, 1])), "use `Cx::submit`"),
        (Do::Call(4, Box::new(Do::Fill(fill([2, 1])))), "jars 4"),
        (Do::Bequeath(2), "jars 1 -> jars 1"),
    ] {
        let (kind, message) = ask(1, what).unwrap_err();
        assert!(kind == ErrorKind::Deadlock && message.contains(says), "{message}");
    }
    assert_eq!(ask(1, Do::Submit(Fill { end: End::Error, ..fill([1]) })), Ok(()));
    assert_eq!(cellar.coins([1, 2, 3]), [1, 2, 1]);
    assert!(cellar.harness.dead_letters()[0].cause.contains("nobody waits"));

    // Two handlers each wait for a transaction over the other's instance. Only one of those fails.
    let both = [(5, 6), (6, 5)]
        .map(|(own, other)| cellar.begin(cellar.jars.ask(own, later(Do::Fill(fill([other]))))));
    cellar.harness.advance_clock(SECOND).unwrap();
    let failures = both.map(|it| i32::from(cellar.harness.run(it).unwrap().is_err()));
    assert!(failures[0] != failures[1] && cellar.coins([5, 6]) == failures);
}

#[test]
fn a_transaction_finds_its_instances_by_reading_even_if_they_change_meanwhile() {
    let mut cellar = Cellar::new();
    for (key, what) in [(1, Do::Add(7)), (1, Do::Name(2)), (2, Do::Name(3)), (3, later(Do::Add(0)))]
    {
        cellar.tell(key, what);
    }
    let waiting = cellar.begin(cellar.bequests.run(Bequeath(vec![1])).once("will"));
    cellar.tell(2, Do::Name(4));
    cellar.harness.restore().unwrap();
    cellar.harness.advance_clock(SECOND).unwrap();
    assert_eq!(cellar.harness.run(waiting), Ok(Ok(vec![1, 2, 4])));
    assert_eq!(cellar.coins([1, 2, 3, 4]), [0, 0, 0, 7]);
}

#[test]
fn an_instance_starts_before_a_transaction_has_it_unless_that_asks_whether_it_exists() {
    let mut cellar = Cellar::new();
    let replace = |cellar: &mut Cellar, new| {
        cellar.harness.run(cellar.replacements.run(Replace(new))).unwrap().unwrap()
    };
    assert_eq!(replace(&mut cellar, None), None);
    cellar.harness.run(cellar.fills.run(Fill { from_mint: true, ..fill([1]) })).unwrap().unwrap();
    cellar.harness.advance_clock(SECOND * 2).unwrap();
    assert_eq!(replace(&mut cellar, None), Some(Mint(11)));
    cellar.harness.advance_clock(SECOND * 2).unwrap();
    assert_eq!(replace(&mut cellar, Some(Mint(3))), None, "its timer went with it");
    assert_eq!(cellar.harness.run(cellar.mint.get(())), Ok(Some(Mint(3))));
}

/// Its stored form is never negative, and a state of 13 panics when it is dropped.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(try_from = "i32")]
struct Fussy(i32);

impl TryFrom<i32> for Fussy {
    type Error = &'static str;

    fn try_from(number: i32) -> Result<Self, Self::Error> {
        if number < 0 { Err("it is negative") } else { Ok(Self(number)) }
    }
}

impl Drop for Fussy {
    fn drop(&mut self) {
        if self.0 == 13 {
            std::panic::resume_unwind(Box::new("unlucky"));
        }
    }
}

impl Actor for Fussy {
    type Key = u8;
}

/// Sets two of those, by way of the sequencer. With 13 it fails, and with 99 it is revised for ever.
#[derive(Clone, Serialize, Deserialize)]
struct Upset(i32);

impl Transaction for Upset {
    type Instances = (Addr<Fussy>, Addr<Fussy>, Addr<Jar>);
    type Answer = ();
    type Error = ();

    fn instances(&self) -> Self::Instances {
        (Fussy::at(1), Fussy::at(2), Jar::at(1))
    }

    fn revise(&self, _: States<Self>) -> Option<Self> {
        (self.0 == 99).then(|| self.clone())
    }

    fn run(self, (one, other, _): States<Self>, _: &mut Tx) -> Result<(), ()> {
        (one.0, other.0) = (self.0, self.0);
        if self.0 == 13 { Err(()) } else { Ok(()) }
    }
}

#[test]
fn unreadable_states_panicking_drops_and_endless_revisions_fail_only_their_transaction() {
    let job = Job::new("fuss");
    let (fussy, _) = (job.actor::<Fussy>("fussy").add(), job.actor::<Jar>("jars").add());
    let upsets = job.transaction::<Upset>();
    let mut harness = JobHarness::new(job).unwrap();
    assert_eq!(harness.run(upsets.run(Upset(5))), Ok(Ok(())));
    assert_eq!(harness.run(upsets.run(Upset(13))), Ok(Err(())));
    for (number, cause) in [(-1, "it is negative"), (99, "revised 1000 times")] {
        let error = harness.run(upsets.run(Upset(number))).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(harness.run(fussy.get(2)).unwrap().map(|it| it.0), Some(5));
}

#[test]
fn one_over_a_limit_is_refused_with_the_cause_and_changes_nothing() {
    let mut cellar = Cellar::new();
    assert!(cellar.harness.run(cellar.fills.run(fill(1000..2000))).unwrap().is_ok());
    assert!(
        cellar
            .harness
            .run(cellar.fills.run(Fill { end: End::Label(1 << 20), ..fill([0]) }))
            .is_ok()
    );
    for from_mint in [false, true] {
        for (too_much, cause) in [
            (fill(1000..=2000), "at most 1000 instances"),
            (fill([1000, 1001, 1000]), "names jars 1000 twice"),
            (Fill { note: "x".repeat(1 << 20), ..fill([1000]) }, "at most 1 MiB"),
            (fill((1000..1100).chain([0])), "jars 0: its state holds"),
            (Fill { end: End::Label(1 << 20), ..fill(1000..1100) }, "jars 1000: its state holds"),
        ] {
            let error =
                cellar.harness.run(cellar.fills.run(Fill { from_mint, ..too_much })).unwrap_err();
            assert!(
                error.kind() == ErrorKind::Request && error.to_string().contains(cause),
                "{error}"
            );
        }
    }
    assert_eq!(cellar.coins([0, 1000, 1999]), [1, 1, 1]);
}
