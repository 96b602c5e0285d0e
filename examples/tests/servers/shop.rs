//! Three `shop` processes on loopback, with journals on their own disks, while they are killed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use axum::http::{HeaderMap, StatusCode};
use axum::{Json, Router};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::*;

const SEATS: u64 = 30;
/// So many orders are for one event.
const ORDERS: u32 = 40;

/// The idempotency keys that each order was charged under.
type Charges = Arc<Mutex<BTreeMap<String, BTreeSet<String>>>>;

/// A payment service that is slow, fails one attempt in three, and declines odd amounts.
fn start_payments(runtime: &tokio::runtime::Runtime, charges: Charges) -> String {
    let charge = async move |headers: HeaderMap, Json(charge): Json<Value>| {
        let key = headers["idempotency-key"].to_str().unwrap().to_owned();
        charges.lock().entry(charge["order"].as_str().unwrap().to_owned()).or_default().insert(key);
        tokio::time::sleep(Duration::from_millis(fastrand::u64(..30))).await;
        match charge["cents"].as_u64().unwrap() % 2 {
            _ if fastrand::u8(..3) == 0 => StatusCode::BAD_GATEWAY,
            0 => StatusCode::OK,
            _ => StatusCode::PAYMENT_REQUIRED,
        }
    };
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}/charges", listener.local_addr().unwrap());
    let post = axum::routing::post(move |headers, body| {
        let charge = charge.clone();
        async move { charge(headers, body).await }
    });
    runtime.spawn(async { axum::serve(listener, Router::new().route("/charges", post)).await });
    url
}

struct Clients {
    addresses: [String; 3],
    orders: AtomicU32,
    retries: AtomicU32,
    answered: [AtomicU32; 3],
    /// Each order that has been answered, and the last state that it was said to have.
    states: Mutex<BTreeMap<u32, String>>,
    done: AtomicBool,
}

fn seats_of(order: u32) -> u64 {
    1 + u64::from(order % 3)
}

impl Clients {
    /// Asks any node until one answers.
    fn send(&self, line: &str, body: Value) -> Value {
        let mut answer = None;
        until(|| {
            let node = fastrand::usize(..3);
            answer =
                http(&self.addresses[node], line, "", &body.to_string(), Duration::from_secs(3))
                    .filter(|it| it.0 != 503);
            if answer.is_some() { &self.answered[node] } else { &self.retries }
                .fetch_add(1, SeqCst);
            answer.is_some()
        });
        let (status, text) = answer.unwrap();
        assert_eq!(status, 200, "{line}: {text}");
        serde_json::from_str(&text).unwrap_or_default()
    }

    fn note(&self, order: u32, answer: &Value) -> String {
        let state = answer["state"].as_str().unwrap().to_owned();
        let before = self.states.lock().insert(order, state.clone());
        assert!(
            before.as_ref().is_none_or(|it| it == "held" || *it == state),
            "order {order} was {before:?}, and is {state}"
        );
        state
    }

    fn buy(&self) {
        while !self.done.load(SeqCst) {
            let order = self.orders.fetch_add(1, SeqCst);
            let event = (order / ORDERS).to_string();
            self.send(&format!("PUT /events/{event}"), json!({ "seats": SEATS }));
            let wanted = json!({ "event": event, "seats": seats_of(order), "cents": order / 4 });
            self.note(order, &self.send(&format!("PUT /orders/{order}"), wanted));
            if !order.is_multiple_of(4) {
                assert_ne!(
                    self.note(order, &self.send(&format!("POST /orders/{order}/pay"), Value::Null)),
                    "held"
                );
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// Returns how many orders have ended in each state.
    fn check(&self, charges: &Charges) -> BTreeMap<String, u32> {
        let (mut sold, mut counts) = (BTreeMap::<u32, u64>::new(), BTreeMap::new());
        for order in 0..self.orders.load(SeqCst) {
            let mut state = String::new();
            until(|| {
                state = self
                    .note(order, &self.send(&format!("GET /orders/{order}?wait=2s"), Value::Null));
                state != "held"
            });
            let keys = charges.lock().get(&order.to_string()).map_or(0, BTreeSet::len);
            assert_eq!(
                keys,
                usize::from(state == "confirmed" || state == "declined"),
                "order {order} is {state}"
            );
            *sold.entry(order / ORDERS).or_default() +=
                if state == "confirmed" { seats_of(order) } else { 0 };
            *counts.entry(state).or_default() += 1;
        }
        for (event, sold) in sold {
            assert_eq!(
                self.send(&format!("GET /events/{event}"), Value::Null)["free"].as_u64().unwrap()
                    + sold,
                SEATS,
                "event {event}"
            );
        }
        counts
    }
}

/// Lets the clients end, even if the test fails.
struct Ending<'a>(&'a AtomicBool);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// Every fifth kill is of all nodes.
fn keeps_its_seats(mode: &str, kills: usize) {
    let (scratch, charges, runtime) =
        (Scratch::new(), Charges::default(), tokio::runtime::Runtime::new().unwrap());
    let (payments, etcd) =
        (start_payments(&runtime, charges.clone()), format!("http://127.0.0.1:{}", free_port()));
    let _etcd = Process::start(&scratch, "etcd", &mut scratch.command("etcd", &etcd_flags(&etcd)));
    let settings = format!(
        "parallelism = 2\nreplication.mode = '{mode}'\ncheckpoint.store = 'store'\n\
         cluster = {{ etcd = ['{etcd}'], min_nodes = 3, failure_timeout = '1s' }}"
    );
    scratch.write("shop.toml", settings);
    let [addresses, monitors] =
        [(); 2].map(|()| [(); 3].map(|()| format!("127.0.0.1:{}", free_port())));
    let start = |node: usize| {
        let flags = format!(
            "--listen {} --config shop.toml --payments {payments} --hold 500ms",
            addresses[node]
        );
        let mut shop = scratch.command(env!("CARGO_BIN_EXE_shop"), &flags);
        shop.env("STANDFAST_CLUSTER_NODE", format!("n{node}"))
            .env("STANDFAST_JOURNAL_FOLDER", format!("disk{node}"));
        Some(Process::start(
            &scratch,
            &format!("n{node}"),
            shop.env("STANDFAST_MONITOR_LISTEN", &monitors[node]),
        ))
    };
    let tasks = |node: usize| {
        let page = get(&monitors[node], "/page.json").map(|(_, body)| body).unwrap_or_default();
        serde_json::from_str::<Value>(&page).unwrap_or_default()["snapshot"]["tasks"]
            .as_array()
            .cloned()
            .unwrap_or_default()
    };
    let (orders, retries, answered, states, done) = Default::default();
    let clients = Clients { addresses: addresses.clone(), orders, retries, answered, states, done };
    let mut shops = [0, 1, 2].map(start);
    std::thread::scope(|scope| {
        let _ending = Ending(&clients.done);
        for _ in 0..6 {
            scope.spawn(|| clients.buy());
        }
        for kill in 0..kills {
            let before = clients.answered.each_ref().map(|it| it.load(SeqCst));
            let mut settled = Vec::new();
            until(|| {
                std::thread::sleep(Duration::from_millis(30));
                for (node, shop) in shops.iter_mut().flatten().enumerate() {
                    assert!(
                        shop.0.try_wait().unwrap().is_none(),
                        "{}",
                        scratch.read(&format!("n{node}.log"))
                    );
                }
                (0..3).all(|node| clients.answered[node].load(SeqCst) > before[node] + 8) && {
                    settled = tasks(0);
                    settled.iter().all(|it| {
                        it["mode"] == mode
                            && it["standbys"][0].is_string()
                            && it["joining"][0].is_null()
                    })
                }
            });
            let primary = &settled[kill % settled.len()]["primary"];
            let victims = Vec::from_iter(
                (0..3).filter(|node| kill % 5 == 4 || *primary == format!("n{node}")),
            );
            for &node in &victims {
                signal(&shops[node].as_ref().unwrap().0, Signal::SIGKILL);
            }
            for node in victims {
                shops[node] = None;
                shops[node] = start(node);
            }
        }
    });
    let counts = clients.check(&charges);
    let said = [0, 1, 2].map(|node| scratch.read(&format!("n{node}.log"))).concat();
    assert!(
        said.contains("failed over")
            && !said.contains("rolled back")
            && !said.contains("not deterministic")
    );
    assert!(
        clients.retries.load(SeqCst) > 0
            && ["confirmed", "expired"].iter().all(|it| counts.contains_key(*it))
    );
    println!("{kills} kills under `{mode}`: {counts:?}");
}

#[test]
fn no_seat_is_lost_or_sold_twice_and_no_order_is_charged_under_two_keys() {
    keeps_its_seats("active", 6);
}

#[test]
#[ignore = "it is too long for CI; `just long` runs it"]
fn five_hundred_kills_lose_no_seat() {
    std::thread::scope(|scope| {
        scope.spawn(|| keeps_its_seats("active", 250));
        keeps_its_seats("passive", 250);
    });
}
