//! Payments against balances. The result depends on the order in which inputs arrive, so a
//! failover that forked or repeated history would show.

use serde::{Deserialize, Serialize};
use standfast::{State, Stream};

/// One line of input.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are plain")]
pub struct Payment {
    pub id: i64,
    pub account: String,
    pub branch: String,
    pub amount: i64,
}

/// One line of output: the payment, and the steps that it made in its account and its branch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are plain")]
pub struct Posting {
    pub id: i64,
    pub account: String,
    pub branch: String,
    pub amount: i64,
    pub accepted: bool,
    pub account_n: u64,
    pub balance: i128,
    pub branch_n: u64,
    pub branch_total: i128,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Book {
    steps: u64,
    total: i128,
}

/// The job, between its sources and its sink.
pub fn post(payments: Stream<Payment>) -> Stream<Posting> {
    payments
        .key_by(|payment| payment.account.clone())
        .stateful_map("accounts", |payment, mut book: State<Book>| {
            let Payment { id, account, branch, amount } = payment;
            let accepted = book.total + i128::from(amount) >= 0;
            book.steps += 1;
            if accepted {
                book.total += i128::from(amount);
            }
            let (account_n, balance) = (book.steps, book.total);
            Posting {
                id,
                account,
                branch,
                amount,
                accepted,
                account_n,
                balance,
                branch_n: 0,
                branch_total: 0,
            }
        })
        .key_by(|posting| posting.branch.clone())
        .stateful_map("branches", |posting, mut book: State<Book>| {
            book.steps += 1;
            if posting.accepted {
                book.total += i128::from(posting.amount);
            }
            Posting { branch_n: book.steps, branch_total: book.total, ..posting }
        })
}

/// Made-up payments for input number `input`, the same each time.
pub fn sample(input: u32, count: u32) -> impl Iterator<Item = Payment> {
    let mut random = fastrand::Rng::with_seed(input.into());
    (0..count).map(move |line| Payment {
        id: i64::from(input) * i64::from(count) + i64::from(line),
        account: format!("a{}", random.u32(..50)),
        branch: format!("b{}", random.u32(..7)),
        amount: random.i64(-100..=100),
    })
}
