//! The built-in workload of transactions: transfers among a few instances of two actors, beside messages whose
//! handlers wait, and reads. All that the clients see must be strictly serializable.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use futures::TryFutureExt;
use futures::future::{select, try_join_all};
use parking_lot::Mutex;
use serde::Serialize;
use standfast::{Actors, ErrorKind, Job, Result, Transactions};

use super::purses::{Book, Clerk, Deposit, Follow, Purse, Receipt, Safe, Transfer, Transferred};
use crate::{Chaos, History, retry};

const CLIENTS: usize = 5;
const READERS: u8 = 2;
const MOST_KEYS: usize = 5;

type Outcome = Result<(), Box<dyn std::error::Error + Send + Sync>>;

#[derive(Clone, Serialize)]
struct Model {
    purses: [Book; MOST_KEYS],
    /// One that does not exist counts as one that has just started.
    safes: [Book; MOST_KEYS],
}

impl Default for Model {
    fn default() -> Self {
        Self { purses: Default::default(), safes: [Book::OPENING; MOST_KEYS] }
    }
}

impl Model {
    fn transfer(&mut self, transfer: &Transfer) -> Transferred {
        let purses = transfer.purses.iter().map(|&key| self.purses[usize::from(key)]);
        let safes = transfer.safes.iter().map(|&key| self.safes[usize::from(key)]);
        let mut copies = Vec::from_iter(purses.chain(safes));
        let after = transfer.post(copies.iter_mut().collect())?;
        let (purses, safes) = after.split_at(transfer.purses.len());
        for (&key, &book) in transfer.purses.iter().zip(purses) {
            self.purses[usize::from(key)] = book;
        }
        let closed = transfer.closes.iter().zip(&[Book::OPENING]);
        for (&key, &book) in transfer.safes.iter().zip(safes).chain(closed) {
            self.safes[usize::from(key)] = book;
        }
        Ok(after)
    }

    fn follow(&mut self, &Follow { id, from, .. }: &Follow) -> Result<Book, ()> {
        let from = &mut self.purses[usize::from(from)];
        let to = from.chain as usize % 2;
        from.post(id, -1);
        Ok(self.safes[to].post(id, 1))
    }
}

/// A transaction may go by way of a purse's handler.
#[derive(Clone, Debug)]
enum Order {
    Transfer(Transfer, Option<u8>),
    Follow(Follow, Option<u8>),
    Deposit(u8, Deposit),
    ReadAll,
}

fn make_order(random: &mut Rng, id: u32, keys: u8) -> Order {
    let some = |random: &mut Rng, most: usize| {
        let mut all = Vec::from_iter(0..keys);
        random.shuffle(&mut all);
        all.truncate(random.usize(..=most));
        all
    };
    let rarely =
        |random: &mut Rng, one_in: u8| (random.u8(..one_in) == 0).then(|| random.u8(..keys));
    match random.u8(..10) {
        0..5 => {
            let most_safes = 2 * random.usize(..2);
            let (purses, safes) = (some(random, 3), some(random, most_safes));
            let closes = rarely(random, 8).filter(|key| !safes.contains(key));
            let (amount, panics) = (random.i64(..).rem_euclid(30), random.u8(..16) == 0);
            Order::Transfer(
                Transfer { id, purses, safes, closes, amount, panics },
                rarely(random, 4),
            )
        }
        5 => Order::Follow(Follow { id, from: random.u8(..keys), to: None }, rarely(random, 3)),
        6..9 => {
            let (sleep_ms, calls) = ([0, 0, 2, 15][random.usize(..4)], rarely(random, 3));
            Order::Deposit(random.u8(..keys), Deposit { id, sleep_ms, calls })
        }
        _ => Order::ReadAll,
    }
}

pub(super) fn suite(seed: u64) -> Chaos {
    let mut random = Rng::with_seed(seed ^ 0x7a45);
    let keys = random.u8(2..=MOST_KEYS as u8);
    let orders =
        Vec::from_iter((0..random.u32(15..40)).map(|id| make_order(&mut random, id, keys)));
    Chaos::with_client(move || {
        let job = Job::new("chaos");
        let purses = job.actor::<Purse>("purses").handles::<Deposit>().handles::<()>();
        let (purses, emitted) = purses.handles::<Transfer>().handles::<Follow>().add_with_stream();
        let safes = job.actor("safes").add();
        let clerk = job.actor("clerk").takes(emitted.map(|id| ((), Receipt(1, id))).keyed()).add();
        let (transfers, follows) = (job.transaction(), job.transaction());
        let (history, committed) = Default::default();
        let bank = Bank { purses, safes, clerk, transfers, follows, keys, history, committed };
        (job, bank.work(orders.clone()))
    })
}

struct Bank {
    purses: Actors<Purse>,
    safes: Actors<Safe>,
    clerk: Actors<Clerk>,
    transfers: Transactions<Transfer>,
    follows: Transactions<Follow>,
    keys: u8,
    history: History<Model>,
    committed: Mutex<BTreeSet<u32>>,
}

/// Sends a request until it is answered, under the request key `$id`.
macro_rules! insist {
    ($request:expr, $id:expr) => {
        retry(|| {
            $request.once($id.to_string()).timeout(Duration::from_millis([5, 80][$id as usize % 2]))
        })
    };
}

impl Bank {
    async fn carry_out(&self, order: &Order) -> Result<()> {
        let (history, keys) = (&self.history, self.keys);
        match order.clone() {
            Order::Transfer(transfer, relay) => {
                let (id, sent) = (transfer.id, transfer.clone());
                let request = async {
                    match relay {
                        Some(key) => insist!(self.purses.ask(key, sent.clone()), id).await?,
                        None => insist!(self.transfers.run(sent.clone()), id).await,
                    }
                };
                if history.record(order, request, move |it| it.transfer(&transfer)).await?.is_ok() {
                    self.committed.lock().insert(id);
                }
                Ok(())
            }
            Order::Follow(follow, relay) => {
                let (id, sent) = (follow.id, follow.clone());
                let request = async {
                    match relay {
                        Some(key) => insist!(self.purses.ask(key, sent.clone()), id).await?,
                        None => insist!(self.follows.run(sent.clone()), id).await,
                    }
                };
                history.record(order, request, move |it| it.follow(&follow)).await.map(drop)
            }
            Order::Deposit(key, deposit) => {
                let id = deposit.id;
                let request = insist!(self.purses.ask(key, deposit.clone()), id);
                let model = move |it: &mut Model| it.purses[usize::from(key)].post(id, 30);
                history.record(order, request, model).await.map(drop)
            }
            Order::ReadAll => {
                let request = retry(|| self.purses.get_many(0..keys)).map_ok(|found| {
                    Vec::from_iter(
                        (0..keys).map(|key| found.get(&key).map_or(Book::default(), |it| it.0)),
                    )
                });
                history
                    .record(order, request, move |it| it.purses[..keys.into()].to_vec())
                    .await
                    .map(drop)
            }
        }
    }

    /// Reads a purse, or from `keys` on a safe.
    async fn read(&self, place: u8) -> Result<Book> {
        let key = place % self.keys;
        if place < self.keys {
            let request = retry(|| self.purses.get(key)).map_ok(|it| it.unwrap_or_default().0);
            self.history
                .record(("purse", key), request, move |it| it.purses[usize::from(key)])
                .await
        } else {
            let request =
                retry(|| self.safes.get(key)).map_ok(|it| it.map_or(Book::OPENING, |it| it.0));
            self.history.record(("safe", key), request, move |it| it.safes[usize::from(key)]).await
        }
    }

    async fn work(self, orders: Vec<Order>) -> Outcome {
        let lane = async |first: usize| -> Outcome {
            for (turn, order) in orders.iter().enumerate().skip(first).step_by(CLIENTS) {
                tokio::time::sleep(Duration::from_millis(turn as u64 * 7 % 13)).await;
                let may_fail = |kind| match (order, kind) {
                    (Order::Transfer(transfer, _), ErrorKind::Operator) => transfer.panics,
                    (Order::Transfer(_, relay) | Order::Follow(_, relay), ErrorKind::Deadlock) => {
                        relay.is_some()
                    }
                    _ => false,
                };
                match self.carry_out(order).await {
                    Err(error) if !may_fail(error.kind()) => return Err(error.into()),
                    // Whoever hears of a transaction may at once read what it changed.
                    _ => drop(self.read((turn % usize::from(2 * self.keys)) as u8).await?),
                }
            }
            Ok(())
        };
        let reader = async |first: u8| -> Outcome {
            for place in (0..2 * self.keys).cycle().skip(first.into()).take(30) {
                tokio::time::sleep(Duration::from_millis(3)).await;
                self.read(place).await?;
            }
            std::future::pending().await
        };
        let (lanes, readers) =
            (try_join_all((0..CLIENTS).map(lane)), try_join_all((0..READERS).map(reader)));
        select(lanes, readers).await.factor_first().0?;
        retry(|| self.clerk.idle()).await?;
        for place in 0..2 * self.keys {
            self.read(place).await?;
        }
        self.history.check()?;
        self.check_receipts().await
    }

    /// Each transfer that committed, and no other, has told the clerk once and emitted once.
    async fn check_receipts(&self) -> Outcome {
        let due = Vec::from_iter(self.committed.lock().iter().copied());
        let mut found = [Vec::new(), Vec::new()];
        // A stream may be slower than mail.
        for pause_ms in 5..85 {
            found = retry(|| self.clerk.get(())).await?.unwrap_or_default().0;
            found.iter_mut().for_each(|it| it.sort());
            if found.iter().all(|it| *it == due) {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(pause_ms)).await;
        }
        Err(format!("the transfers {due:?} committed, but the clerk has heard of {found:?}").into())
    }
}
