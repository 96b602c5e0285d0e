//! Asks whether a job is exactly once, and then spoils it to show what a failure looks like.
//!
//! Run it with `cargo run -p standfast-chaos --example my_job`.

use std::sync::atomic::{AtomicI64, Ordering};

use standfast::{Job, State};
use standfast_chaos::{Chaos, Violation};

fn bank(fee: fn() -> i64) -> Job {
    let job = Job::new("bank");
    let (_handle, payments) = job.input::<(String, i64)>("payments");
    let balances =
        payments.keyed().stateful_map("balance", move |amount, mut total: State<i64>| {
            *total += amount - fee();
            *total
        });
    balances.for_each("balances", |balance| println!("{balance}"));
    job
}

fn suite(fee: fn() -> i64) -> Chaos {
    let payments = (0..200_i64).map(|n| (format!("account {}", n % 9), n));
    Chaos::new(move || bank(fee)).source("payments", payments).sink::<i64>("balances").seeds(0..50)
}

/// State that the runtime does not own, so each replica sees other values.
fn rising_fee() -> i64 {
    static CALLS: AtomicI64 = AtomicI64::new(0);
    CALLS.fetch_add(1, Ordering::Relaxed)
}

fn main() -> Result<(), Violation> {
    let summary = suite(|| 1).run()?;
    println!("a fixed fee: exactly once through {} failovers", summary.failovers);

    let violation = suite(rising_fee).run().expect_err("the rising fee should be caught");
    println!("a rising fee: {violation}");
    assert!(violation.message().contains("`balance` is not deterministic"));
    Ok(())
}

#[test]
fn the_example_runs() {
    main().unwrap();
}
