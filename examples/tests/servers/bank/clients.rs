//! Clients that pay and read on any node, and note what they saw.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::network::address;
use crate::support::*;

pub struct Clients {
    start: Instant,
    pub done: AtomicBool,
    /// How many payments each node has answered.
    pub answered: [AtomicU64; 4],
    /// One operation a line, as `check-bank` reads them.
    pub history: Mutex<Vec<String>>,
    pub retries: AtomicU64,
}

impl Clients {
    pub fn new() -> Self {
        let (done, answered, history, retries) = Default::default();
        Self { start: Instant::now(), done, answered, history, retries }
    }

    /// One attempt, on any node. Returns the node and its answer.
    fn attempt(&self, account: &str, payment: Option<(&str, i64)>) -> Option<(usize, Value)> {
        let (node, patience) =
            (fastrand::usize(1..=3), Duration::from_millis(fastrand::u64(20..300)));
        let to = format!("{}:8080", address(node));
        let answer = match payment {
            Some((key, amount)) => {
                let (line, key) = (
                    format!("POST /accounts/{account}/payments"),
                    format!("Idempotency-Key: {key}\r\n"),
                );
                http(&to, &line, &key, &json!({ "amount": amount }).to_string(), patience)
            }
            None => http(&to, &format!("GET /accounts/{account}"), "", "", patience),
        };
        std::thread::sleep(Duration::from_millis(u64::from(answer.is_none())));
        match answer? {
            (200, body) => Some((node, serde_json::from_str(&body).ok()?)),
            (404, _) => Some((node, json!({ "n": 0, "balance": 0 }))),
            (503, _) => None,
            other => panic!("{other:?}"),
        }
    }

    /// Makes an operation, and notes it. A payment is retried until it is answered.
    pub fn operate(&self, account: &str, payment: Option<(&str, i64)>) -> Option<Value> {
        let (call, now) = (self.start.elapsed(), || self.start.elapsed());
        let (node, answer) = loop {
            match self.attempt(account, payment) {
                Some(answer) => break answer,
                None if payment.is_none() => return None,
                None => self.retries.fetch_add(1, SeqCst),
            };
            assert!(now() - call < Duration::from_secs(120), "a payment is never answered");
        };
        let mut line = answer.clone();
        (line["call"], line["return"]) = (json!(call.as_nanos()), json!(now().as_nanos()));
        (line["account"], line["amount"]) = (account.into(), payment.map(|it| it.1).into());
        self.history.lock().push(line.to_string());
        self.answered[node].fetch_add(payment.is_some().into(), SeqCst);
        Some(answer)
    }

    /// Few accounts are in use at a time, so that operations overlap.
    fn account(&self) -> String {
        format!("a{}-{}", self.history.lock().len() / 2000, fastrand::u8(..4))
    }

    pub fn run(&self, client: u64) {
        let mut earlier = None;
        for number in (0..).take_while(|_| !self.done.load(SeqCst)) {
            std::thread::sleep(Duration::from_millis(2));
            let (account, key, amount) =
                (self.account(), format!("{client}-{number}"), fastrand::i64(-100..=95));
            if client.is_multiple_of(2) {
                self.operate(&account, None);
                continue;
            }
            let answer = self.operate(&account, Some((&key, amount)));
            if number % 20 == 0
                && let Some((account, key, amount, answer)) =
                    earlier.replace((account, key, amount, answer))
                && let Some((_, again)) = self.attempt(&account, Some((&key, amount)))
            {
                assert_eq!(Some(again), answer, "a late retry of {key}");
            }
        }
    }
}
