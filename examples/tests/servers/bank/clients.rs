//! Clients that pay, transfer and read on any node, and note what they saw.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::network::address;
use crate::support::*;

/// Few accounts are in use at a time, so that operations overlap. They change after so many operations.
const ERA: usize = 2000;

pub struct Clients {
    start: Instant,
    pub done: AtomicBool,
    /// How many payments and transfers each node has answered.
    pub answered: [AtomicU64; 4],
    /// One operation a line, as `check-bank` reads them.
    pub history: Mutex<Vec<String>>,
    pub retries: AtomicU64,
}

fn accounts_of(era: usize) -> Vec<String> {
    (0..4).map(|number| format!("a{era}-{number}")).collect()
}

impl Clients {
    pub fn new() -> Self {
        let (done, answered, history, retries) = Default::default();
        Self { start: Instant::now(), done, answered, history, retries }
    }

    /// One attempt on any node, after so many `failures`. Returns the node, and its answer as `check-bank` reads it.
    fn attempt(
        &self,
        accounts: &[String],
        change: Option<(&str, i64)>,
        failures: u32,
    ) -> Option<(usize, Value)> {
        // A read of several accounts is carried out even if it is given up, so haste would swamp a slow machine.
        let doublings =
            if change.is_none() && accounts.len() > 1 { 5 } else { (failures / 4).min(3) };
        let (node, patience) =
            (fastrand::usize(1..=3), Duration::from_millis(fastrand::u64(20..300) << doublings));
        let (line, body) = match (accounts, change.map(|it| it.1)) {
            ([one], Some(amount)) => {
                (format!("POST /accounts/{one}/payments"), Some(json!({ "amount": amount })))
            }
            ([from, to], Some(amount)) => (
                "POST /transfers".to_owned(),
                Some(json!({ "from": from, "to": to, "amount": amount })),
            ),
            ([one], None) => (format!("GET /accounts/{one}"), None),
            _ => (format!("GET /balances?accounts={}", accounts.join(",")), None),
        };
        let key = change.map(|(key, _)| format!("Idempotency-Key: {key}\r\n")).unwrap_or_default();
        let body = body.map(|it| it.to_string()).unwrap_or_default();
        let answer = http(&format!("{}:8080", address(node)), &line, &key, &body, patience);
        std::thread::sleep(Duration::from_millis(u64::from(answer.is_none())));
        let seen: Value = match answer? {
            (200, body) => serde_json::from_str(&body).ok()?,
            (404, _) => json!({ "n": 0, "balance": 0 }),
            (503, _) => return None,
            other => panic!("{other:?}"),
        };
        let books = match accounts {
            [_] => vec![&seen],
            _ if change.is_some() => vec![&seen["from"], &seen["to"]],
            _ => accounts.iter().map(|account| &seen[account]).collect(),
        };
        Some((node, json!({ "accepted": seen["accepted"], "books": books })))
    }

    /// Makes an operation, and notes it. One that changes anything is retried until it is answered.
    fn operate(&self, accounts: &[String], change: Option<(&str, i64)>) -> Option<Value> {
        let (call, now) = (self.start.elapsed(), || self.start.elapsed());
        let mut failures = 0..;
        let (node, answer) = loop {
            match self.attempt(accounts, change, failures.next()?) {
                Some(answer) => break answer,
                None if change.is_none() => return None,
                None => self.retries.fetch_add(1, SeqCst),
            };
            assert!(now() - call < Duration::from_secs(120), "a request is never answered");
        };
        let mut line = answer.clone();
        (line["call"], line["return"]) = (json!(call.as_nanos()), json!(now().as_nanos()));
        (line["accounts"], line["amount"]) = (accounts.into(), change.map(|it| it.1).into());
        self.history.lock().push(line.to_string());
        self.answered[node].fetch_add(change.is_some().into(), SeqCst);
        Some(answer)
    }

    pub fn run(&self, client: u64) {
        let mut earlier = None;
        for number in (0..).take_while(|_| !self.done.load(SeqCst)) {
            std::thread::sleep(Duration::from_millis(2));
            let mut accounts = accounts_of(self.history.lock().len() / ERA);
            fastrand::shuffle(&mut accounts);
            if client.is_multiple_of(2) {
                self.operate(&accounts[..[1, 1, 1, 2, 1, 1, 1, 4][number % 8]], None);
                continue;
            }
            accounts.truncate([1, 1, 2][fastrand::usize(..3)]);
            let least = if accounts.len() == 1 { -100 } else { 1 };
            let (key, amount) = (format!("{client}-{number}"), fastrand::i64(least..=95));
            let answer = self.operate(&accounts, Some((&key, amount)));
            if number % 20 == 0
                && let Some((accounts, key, amount, answer)) =
                    earlier.replace((accounts, key, amount, answer))
                && let Some((_, again)) = self.attempt(&accounts, Some((&key, amount)), 0)
            {
                assert_eq!(Some(again), answer, "a late retry of {key}");
            }
        }
    }

    /// An answer that was lost with its account's last change shows only in a later read.
    pub fn read_all(&self) {
        let eras = self.history.lock().len() / ERA;
        for accounts in (0..=eras).map(accounts_of) {
            until(|| self.operate(&accounts, None).is_some());
        }
    }
}
