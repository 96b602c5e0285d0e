//! Transactions through failovers, crashes, rescales, savepoints and new programs.

use std::path::Path;

use standfast::{
    Addr, Config, ErrorKind, Mode, Savepoint, SavepointBuilder, States, Transaction, Transactions,
    Tx,
};

use super::*;

const ACCOUNTS: u32 = 12;

/// With `UNIT`, a later program keeps the same money in smaller units.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Account<const UNIT: i64>(i64);

impl<const UNIT: i64> Actor for Account<UNIT> {
    type Key = u32;
}

#[derive(Clone, Serialize, Deserialize)]
struct Transfer<const UNIT: i64>(u32, u32, i64);

impl<const UNIT: i64> Transaction for Transfer<UNIT> {
    type Instances = (Addr<Account<UNIT>>, Addr<Account<UNIT>>);
    type Answer = ();
    type Error = ();
    const NAME: Option<&'static str> = Some("Transfer");

    fn instances(&self) -> Self::Instances {
        (Account::at(self.0), Account::at(self.1))
    }

    fn run(self, (from, to): States<Self>, _: &mut Tx) -> Result<(), ()> {
        (from.0, to.0) = (from.0 - self.2 * UNIT, to.0 + self.2 * UNIT);
        Ok(())
    }
}

fn bank<const UNIT: i64>() -> (Job, Actors<Account<UNIT>>, Transactions<Transfer<UNIT>>) {
    let job = Job::new("bank");
    let (accounts, transfers) = (job.actor("accounts").add(), job.transaction());
    (job, accounts, transfers)
}

/// Account 0 is one side of every other transfer.
fn transfer<const UNIT: i64>(number: u32) -> Transfer<UNIT> {
    let from = number % 2 * (number / 2 % ACCOUNTS);
    Transfer(from, (from + 1 + number % (ACCOUNTS - 1)) % ACCOUNTS, i64::from(number % 97))
}

/// Has eight clients make the transfers from 0 on, until `is_over`. They count those that they begin.
async fn load<const UNIT: i64>(
    transfers: Transactions<Transfer<UNIT>>,
    begun: Counter,
    is_over: impl Fn(u32) -> bool,
) -> Result<()> {
    let client = async |_| {
        while let Some(number) = Some(begun.get() as u32).filter(|&number| !is_over(number)) {
            begun.add(1);
            transfers.run(transfer(number)).once(number.to_string()).timeout(HOUR).await?.unwrap();
        }
        Ok(())
    };
    try_join_all((0..8).map(client)).await.map(drop)
}

async fn assert_has_had<const UNIT: i64>(accounts: &Actors<Account<UNIT>>, count: u32) {
    let mut due = [0; ACCOUNTS as usize];
    for Transfer::<UNIT>(from, to, amount) in (0..count).map(transfer) {
        due[from as usize] -= amount * UNIT;
        due[to as usize] += amount * UNIT;
    }
    let found = within(accounts.get_many(0..ACCOUNTS)).await.unwrap();
    assert_eq!(Vec::from_iter(found.values().map(|it| it.0)), due);
}

#[tokio::test]
async fn each_transfer_happens_once_and_whole_through_failovers_rescales_and_a_crash_with_state_on_disk()
 {
    for mode in [Mode::Passive, Mode::Active, Mode::Changelog] {
        let (store, begun) = (tempfile::tempdir().unwrap(), Counter::default());
        let config = |parallelism| {
            let config = stored(store.path())
                .mode(mode)
                .parallelism(parallelism)
                .checkpoint_interval(ms(300));
            if mode == Mode::Passive { config.state_memory(1024) } else { config }
        };
        let (job, accounts, transfers) = bank::<1>();
        let running = within(job.start(config(3))).await.unwrap();
        let clients = tokio::spawn(load(transfers, begun.clone(), |_| false));
        kill_each_task(&running).await;
        within(running.reconfigure(config(2))).await.unwrap();
        let before = begun.get();
        while begun.get() < before + 40 {
            let books = within(accounts.get_many(0..ACCOUNTS)).await.unwrap();
            assert_eq!(books.values().map(|it| it.0).sum::<i64>(), 0, "{mode}");
        }
        assert_eq!(running.report().failovers, 4);
        drop(running);
        assert_eq!(clients.await.unwrap().unwrap_err().kind(), ErrorKind::Stopped);

        let ((job, accounts, transfers), count) = (bank::<1>(), begun.get() as u32);
        let _running = within(job.start(config(1))).await.unwrap();
        load(transfers, Counter::default(), |number| number == count).await.unwrap();
        assert_has_had(&accounts, count).await;
    }
}

#[tokio::test]
async fn a_savepoint_among_transfers_has_the_right_total_and_is_migrated_with_the_rows_that_are_lent()
 {
    const SAVEPOINTS: usize = 12;
    let (store, begun) = (tempfile::tempdir().unwrap(), Counter::default());
    let config = stored(store.path()).parallelism(3);
    let (job, _, transfers) = bank::<1>();
    let running = within(job.start(config.clone())).await.unwrap();
    let clients = tokio::spawn(load(transfers, begun.clone(), |_| false));
    for name in (0..SAVEPOINTS).map(|it| it.to_string()) {
        let before = begun.get();
        until(|| begun.get() > before + 10).await;
        within(running.savepoint(&name)).await.unwrap();
        let savepoint = Savepoint::open(&config, &name).await.unwrap();
        let rows = savepoint.state::<u32, Account<1>>("accounts").await.unwrap();
        assert_eq!(rows.map(|row| row.unwrap().1.0).sum::<i64>(), 0);
    }
    within(running.stop()).await.unwrap();
    assert!(clients.await.unwrap().is_err());

    let mut with_loans = Vec::new();
    for name in (0..SAVEPOINTS).map(|it| it.to_string()) {
        let mut copy =
            SavepointBuilder::from_savepoint(bank::<1>().0, &config, &name).await.unwrap();
        if let Err(error) = copy.put("accounts", [(0u32, Account::<1>(0))]).await {
            assert_says(error, &["a transaction has accounts 0"]);
            with_loans.push(name);
        }
    }
    assert!(!with_loans.is_empty(), "the busiest account is lent most of the time");
    for name in with_loans.iter().take(2) {
        let ((job, accounts, transfers), count) = (bank::<100>(), begun.get() as u32);
        job.migrate("accounts", 0, |Account::<1>(whole)| Account::<100>(whole * 100));
        let config = config.clone().parallelism(2).restore_savepoint(name).accept_rollback(true);
        let running = within(job.start(config)).await.unwrap();
        load(transfers, Counter::default(), |number| number == count).await.unwrap();
        assert_has_had(&accounts, count).await;
        within(running.stop()).await.unwrap();
    }
}

/// Adds a note to node 0, by way of the sequencer.
#[derive(Clone, Serialize, Deserialize)]
struct Grow(usize);

impl Transaction for Grow {
    type Instances = (Addr<Account<1>>, Addr<Node>);
    type Answer = ();
    type Error = ();

    fn instances(&self) -> Self::Instances {
        (Account::at(0), Node::at(0))
    }

    fn run(self, (_, node): States<Self>, _: &mut Tx) -> Result<(), ()> {
        node.notes.extend(std::iter::repeat_n(u32::MAX, self.0));
        Ok(())
    }
}

#[tokio::test]
async fn the_rows_that_many_transactions_return_stay_within_the_bound_of_mail() {
    let (job, actors) = nodes(&Outside::default());
    let (_, grows) = (job.actor::<Account<1>>("accounts").add(), job.transaction::<Grow>());
    let _running = within(job.start(Config::new().outbox_bytes(256 << 10))).await.unwrap();
    // Each of these returns 25 kB, and all together are twice what a task may hold.
    within(grows.run(Grow(5000))).await.unwrap().unwrap();
    within(try_join_all((0..350).map(|_| grows.run(Grow(1)).timeout(HOUR)))).await.unwrap();
    assert_eq!(notes(&actors, 0).await.len(), 5350);
}

/// Notes the same in a node and in an account.
#[derive(Clone, Serialize, Deserialize)]
struct Both(u32);

impl Transaction for Both {
    type Instances = (Addr<Account<1>>, Addr<Node>);
    type Answer = usize;
    type Error = ();

    fn instances(&self) -> Self::Instances {
        (Account::at(0), Node::at(0))
    }

    fn run(self, (account, node): States<Self>, _: &mut Tx) -> Result<usize, ()> {
        account.0 += i64::from(self.0);
        node.notes.push(self.0);
        Ok(node.notes.len())
    }
}

/// Leaves a transaction waiting for a handler, which waits for the outside.
async fn leave_waiting(store: &Path) {
    let outside = Outside::default();
    outside.down.set(true);
    let (job, actors) = nodes(&outside);
    let (accounts, both) = (job.actor::<Account<1>>("accounts").add(), job.transaction::<Both>());
    let running = within(job.start(stored(store).parallelism(2))).await.unwrap();
    within(actors.tell(0, Do::Errand(Vec::new(), 0))).await.unwrap();
    tokio::spawn(both.run(Both(5)).once("both"));
    let waiting =
        || running.snapshot().tasks.pop().unwrap().actors.unwrap_or_default().longest_waiting;
    until(|| !waiting().is_empty()).await;
    assert_eq!(
        (&*waiting()[0].message, &waiting()[0].waits_for),
        ("Both", &vec!["the instance nodes 0".to_owned()])
    );
    assert!(within(accounts.get_many([0])).await.unwrap().is_empty(), "its other instance is free");
    within(running.stop()).await.unwrap();
}

#[tokio::test]
async fn a_sample_with_a_waiting_transaction_opens_whole() {
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/transactions-3");
    if !sample.exists() {
        leave_waiting(&sample).await;
        panic!("{} was missing, and has been written; commit it", sample.display());
    }
    let store = tempfile::tempdir().unwrap();
    copy_folder(&sample, store.path());
    let (job, actors) = nodes(&Outside::default());
    let (accounts, both) = (job.actor::<Account<1>>("accounts").add(), job.transaction::<Both>());
    let _running = within(job.start(stored(store.path()).parallelism(3))).await.unwrap();
    within(actors.idle()).await.unwrap();
    assert_eq!(
        (notes(&actors, 0).await, within(accounts.get(0)).await.unwrap().unwrap().0),
        (vec![5], 5)
    );
    assert_eq!(within(both.run(Both(5)).once("both")).await, Ok(Ok(1)));
}

#[tokio::test]
async fn a_waiting_transaction_fails_whole_if_a_new_program_drops_it_or_one_of_its_actors() {
    for drops_actor in [false, true] {
        let store = tempfile::tempdir().unwrap();
        leave_waiting(store.path()).await;
        let job = if drops_actor { Job::new("test") } else { nodes(&Outside::default()).0 };
        let (accounts, _) =
            (job.actor::<Account<1>>("accounts").add(), job.transaction::<Transfer<1>>());
        let running = within(job.start(stored(store.path()).drop_state("nodes"))).await.unwrap();
        within(accounts.idle()).await.unwrap();
        assert!(within(accounts.get_many([0])).await.unwrap().is_empty());
        within(running.stop()).await.unwrap();
    }
}

#[tokio::test]
async fn the_sequencers_name_and_parallelism_are_its_own() {
    let job = bank::<1>().0;
    job.actor::<Node>("sequencer").add();
    assert_says(failure(job, Config::new()).await, &["`sequencer`", "this name is kept"]);
    let wide = Config::new().operator_parallelism("sequencer", 2);
    assert_says(failure(bank::<1>().0, wide).await, &["`sequencer`", "must be 1"]);
    let job = bank::<1>().0;
    job.transaction::<Transfer<100>>();
    assert_says(failure(job, Config::new()).await, &["two transactions are named `Transfer`"]);
}
