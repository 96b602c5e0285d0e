//! The actors and transactions of the built-in workload of transfers.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use standfast::{Actor, Addr, Cx, Emits, Handles, IfExists, States, Transaction, Tx};

/// Its chain is a hash of all that has changed it, so no two orders of changes look alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Book {
    pub(super) balance: i64,
    pub(super) chain: u64,
}

impl Book {
    /// What a [`Safe`] has once it has started.
    pub(super) const OPENING: Self = Self { balance: 100, chain: 1 };

    pub(super) fn post(&mut self, id: u32, amount: i64) -> Self {
        *self = Self {
            balance: self.balance + amount,
            chain: super::mix(self.chain, id.into()) % 1000,
        };
        *self
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Purse(pub(super) Book);

impl Actor for Purse {
    type Key = u8;
}

impl Emits for Purse {
    type Record = u32;
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Safe(pub(super) Book);

impl Actor for Safe {
    type Key = u8;

    async fn started(&mut self, cx: &Cx<Self>) {
        if cx.key() % 2 == 1 {
            let _ = cx.sleep(Duration::from_millis(2)).await;
        }
        self.0 = Book::OPENING;
    }
}

/// Keeps the numbers of the transfers that it is told of, and of those that were emitted.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Clerk(pub(super) [Vec<u32>; 2]);

impl Actor for Clerk {
    type Key = ();
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Receipt(pub(super) usize, pub(super) u32);

impl Handles<Receipt> for Clerk {
    type Answer = ();

    async fn handle(&mut self, Receipt(way, id): Receipt, _: &Cx<Self>) {
        self.0[way].push(id);
    }
}

/// The first of its purses and safes pays `amount` to each of the others.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Transfer {
    pub(super) id: u32,
    pub(super) purses: Vec<u8>,
    pub(super) safes: Vec<u8>,
    /// A safe that it deletes.
    pub(super) closes: Option<u8>,
    pub(super) amount: i64,
    pub(super) panics: bool,
}

pub(super) type Transferred = Result<Vec<Book>, i64>;

impl Transfer {
    /// It changes the books even when it fails.
    pub(super) fn post(&self, books: Vec<&mut Book>) -> Transferred {
        let total = self.amount * (books.len() as i64 - 1);
        let amounts = std::iter::once(-total).chain(std::iter::repeat(self.amount));
        let after =
            Vec::from_iter(books.into_iter().zip(amounts).map(|(it, by)| it.post(self.id, by)));
        after.first().filter(|it| it.balance < -20).map(|it| it.balance).map_or(Ok(after), Err)
    }
}

impl Transaction for Transfer {
    type Instances = (Vec<Addr<Purse>>, Vec<Addr<Safe>>, Option<IfExists<Safe>>);
    type Answer = Vec<Book>;
    type Error = i64;

    fn instances(&self) -> Self::Instances {
        let purses = self.purses.iter().copied().map(Purse::at).collect();
        let safes = self.safes.iter().copied().map(Safe::at).collect();
        (purses, safes, self.closes.map(|key| Safe::at(key).if_exists()))
    }

    fn run(self, (purses, safes, closed): States<Self>, tx: &mut Tx) -> Transferred {
        tx.tell(&Clerk::at(()), Receipt(0, self.id));
        tx.emit(&Purse::at(0), self.id);
        closed.map(Option::take);
        let books =
            purses.into_iter().map(|it| &mut it.0).chain(safes.into_iter().map(|it| &mut it.0));
        let after = self.post(books.collect());
        if self.panics {
            // Unlike `panic!`, this prints nothing.
            std::panic::resume_unwind(Box::new("a poison transfer"));
        }
        after
    }
}

/// Pays one from a purse to the safe that its chain picks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Follow {
    pub(super) id: u32,
    pub(super) from: u8,
    pub(super) to: Option<u8>,
}

impl Transaction for Follow {
    type Instances = (Addr<Purse>, Option<Addr<Safe>>);
    type Answer = Book;
    type Error = ();

    fn instances(&self) -> Self::Instances {
        (Purse::at(self.from), self.to.map(Safe::at))
    }

    fn revise(&self, (from, _): States<Self>) -> Option<Self> {
        let to = Some(from.0.chain as u8 % 2);
        (to != self.to).then_some(Self { to, ..*self })
    }

    fn run(self, (from, to): States<Self>, _: &mut Tx) -> Result<Book, ()> {
        from.0.post(self.id, -1);
        Ok(to.ok_or(())?.0.post(self.id, 1))
    }
}

/// A message that changes one purse, perhaps after a sleep or a call to another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Deposit {
    pub(super) id: u32,
    pub(super) sleep_ms: u64,
    pub(super) calls: Option<u8>,
}

impl Handles<Deposit> for Purse {
    type Answer = Book;

    async fn handle(&mut self, Deposit { id, sleep_ms, calls }: Deposit, cx: &Cx<Self>) -> Book {
        let book = self.0.post(id, 30);
        if sleep_ms > 0 {
            let _ = cx.sleep(Duration::from_millis(sleep_ms)).await;
        }
        if let Some(other) = calls {
            // It may close a cycle, and then fails.
            let _ = cx.call(&Self::at(other), ()).await;
        }
        book
    }
}

impl Handles<()> for Purse {
    type Answer = ();

    async fn handle(&mut self, (): (), _: &Cx<Self>) {}
}

/// Has a purse's handler wait for a transaction, which may name it, or another that waits for it.
macro_rules! relays {
    ($($transaction:ty),*) => {$(
        impl Handles<$transaction> for Purse {
            type Answer = standfast::Result<Result<<$transaction as Transaction>::Answer, <$transaction as Transaction>::Error>>;

            async fn handle(&mut self, transaction: $transaction, cx: &Cx<Self>) -> Self::Answer {
                cx.transact(transaction).await
            }
        }
    )*};
}

relays!(Transfer, Follow);
