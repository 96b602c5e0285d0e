//! The bank as one process, with no settings.

use serde_json::json;

use crate::*;

fn start(scratch: &Scratch, flags: &str) -> Served {
    Served::start(scratch, env!("CARGO_BIN_EXE_bank"), flags)
}

impl Served {
    fn pay(&self, account: &str, key: &str, amount: impl std::fmt::Display) -> (u16, Value) {
        let (line, body) =
            (format!("POST /accounts/{account}/payments"), format!(r#"{{"amount":{amount}}}"#));
        self.send(&line, &format!("Idempotency-Key: {key}\r\n"), &body)
    }

    fn transfer(&self, key: &str, from: &str, to: &str, amount: i64) -> (u16, Value) {
        let body = json!({ "from": from, "to": to, "amount": amount }).to_string();
        self.send("POST /transfers", &format!("Idempotency-Key: {key}\r\n"), &body)
    }
}

#[test]
fn what_was_answered_survives_kill_9_and_a_retry_gets_the_first_answer() {
    let (scratch, mut balance, mut answers) = (Scratch::new(), 0, Vec::new());
    for life in 0..4 {
        let mut bank = start(&scratch, "");
        for n in life * 10 + 1..=life * 10 + 10 {
            let amount = n * 37 % 101 - 55;
            let accepted = balance + amount >= 0;
            balance += if accepted { amount } else { 0 };
            answers.push((
                n.to_string(),
                amount,
                json!({ "accepted": accepted, "n": n, "balance": balance }),
            ));
            for (key, amount, answer) in
                [answers.last().unwrap(), &answers[n as usize / 2 % answers.len()]]
            {
                assert_eq!(bank.pay("ada", key, amount), (200, answer.clone()));
            }
        }
        assert_eq!(
            bank.get("/accounts/ada"),
            (200, json!({ "n": life * 10 + 10, "balance": balance }))
        );
        if life == 2 {
            signal(&bank.child, Signal::SIGTERM);
            assert!(bank.child.wait().unwrap().success());
        }
    }
    assert!(answers.iter().any(|(.., answer)| answer["accepted"] == false));
}

#[test]
fn a_transfer_moves_all_or_nothing_once_through_kills_and_rescales() {
    let (scratch, book) =
        (Scratch::new(), |n: u64, balance: i64| json!({ "n": n, "balance": balance }));
    for parallelism in [1, 4, 2] {
        scratch.write("bank.toml", format!("parallelism = {parallelism}"));
        let bank = start(&scratch, "--config bank.toml");
        assert_eq!((bank.pay("a", "1", 120).0, bank.pay("rich", "1", i64::MAX).0), (200, 200));
        let moved = json!({ "accepted": true, "from": book(2, 90), "to": book(1, 30) });
        assert_eq!(bank.transfer("1", "a", "b", 30), (200, moved));
        let refused = json!({ "accepted": false, "from": book(2, 30), "to": book(1, 0) });
        assert_eq!(bank.transfer("2", "b", "c", 31), (200, refused));
        let (other, overflow) =
            (bank.transfer("1", "a", "c", 30), bank.transfer("3", "a", "rich", 1));
        assert_eq!((other.0, overflow.0), (422, 422));
        let all = json!({ "a": book(2, 90), "b": book(2, 30), "c": book(1, 0), "d": book(0, 0) });
        assert_eq!(bank.get("/balances?accounts=a,b,c,d,a"), (200, all));
        assert_eq!(
            (bank.get("/accounts/d").0, bank.get("/balances?accounts=")),
            (404, (200, json!({})))
        );
    }
}

#[test]
fn bad_requests_get_a_4xx_that_names_the_cause_and_change_nothing() {
    let scratch = Scratch::new();
    let (bank, long) = (start(&scratch, ""), "x".repeat(257));
    assert_eq!(bank.pay("ada", "first", i64::MAX).0, 200);
    let many = Vec::from_iter((0..=1000).map(|it| it.to_string()));
    let refusals = [
        (bank.pay("ada", "first", 1), 422, "another message"),
        (bank.pay("ada", "second", 1), 422, "overflow"),
        (bank.pay("ada", "third", "9223372036854775808"), 422, "amount"),
        (bank.pay("ada", "third", "\"ten\""), 422, "amount"),
        (bank.pay("ada", "third", "1,"), 400, "JSON"),
        (bank.pay("ada", "third", format!("1{}", " ".repeat(5000))), 413, "length limit"),
        (bank.pay("ada", &long, 1), 400, "1 to 256 bytes"),
        (bank.pay("ada", "", 1), 400, "1 to 256 bytes"),
        (bank.pay(&long, "third", 1), 400, "at most 256 bytes"),
        (bank.send("POST /accounts/ada/payments", "", r#"{"amount":1}"#), 400, "Idempotency-Key"),
        (bank.transfer("t", "ada", "ada", 1), 400, "twice"),
        (bank.transfer("t", "ada", "bob", 0), 422, "positive"),
        (bank.transfer("t", "ada", "bob", i64::MIN), 422, "positive"),
        (bank.transfer("t", "ada", &long, 1), 400, "at most 256 bytes"),
        (
            bank.send("POST /transfers", "", r#"{"from":"a","to":"b","amount":1}"#),
            400,
            "Idempotency-Key",
        ),
        (bank.get(&format!("/balances?accounts={}", many.join(","))), 400, "at most 1000"),
        (bank.get("/balances"), 400, "accounts"),
        (bank.get("/accounts?limit=10001"), 400, "at most 10000"),
        (bank.get("/accounts?limit=few"), 400, "limit"),
        (bank.get("/accounts/bob"), 404, "no payment"),
    ];
    for ((status, body), expected, cause) in refusals {
        assert!(status == expected && body.to_string().contains(cause), "{cause}: {status} {body}");
    }
    assert_eq!(bank.get("/accounts").1, json!([{ "account": "ada", "n": 1, "balance": i64::MAX }]));
}

#[test]
fn accounts_are_listed_in_pages_and_sighup_takes_new_settings() {
    let scratch = Scratch::new();
    scratch.write("bank.toml", "parallelism = 1");
    let mut bank = start(&scratch, "--config bank.toml");
    for account in ["b", "a%2F2", "a", "a%C3%A9", "c", "a1"] {
        assert_eq!(bank.pay(account, "same", 5).1["n"], 1, "a key counts within one account");
    }
    let mut said = BufReader::new(bank.child.stderr.take().unwrap()).lines().map(Result::unwrap);
    for (settings, outcome) in
        [("paralelism = 3", "the settings stay"), ("parallelism = 3", "paus")]
    {
        scratch.write("bank.toml", settings);
        signal(&bank.child, Signal::SIGHUP);
        assert!(said.any(|line| line.contains(outcome)));
    }
    let names = |query| {
        let (_, page) = bank.get(&format!("/accounts?{query}"));
        Vec::from_iter(page.as_array().unwrap().iter().map(|it| it["account"].clone()))
    };
    assert_eq!(names("prefix=a&limit=3"), ["a", "a/2", "a1"]);
    assert_eq!(names("prefix=a&after=a1&limit=3"), ["aé"]);
    assert_eq!(names("after=a1"), ["aé", "b", "c"]);
    assert_eq!(bank.pay("b", "same", 5).1["n"], 1);
}
