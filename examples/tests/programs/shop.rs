//! The shop: by hand, in the simulator, and as one process.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::sync::Arc;

use futures::future::try_join_all;
use parking_lot::Mutex;
use serde_json::json;
use standfast::{Failure, Job};
use standfast_chaos::{Chaos, JobHarness, retry};
use standfast_examples::shop::{Open, Pay, Place, Refusal, Setup, Shop, Status, shop};

use crate::*;

const SEATS: u32 = 12;

fn wanted(seats: u32, cents: u64) -> Place {
    Place { event: "hamlet".into(), seats, cents }
}

/// The idempotency keys that each order was charged under.
type Charges = Arc<Mutex<BTreeMap<String, BTreeSet<String>>>>;

/// A shop whose payment service fails the first attempt for each order, and declines odd amounts.
fn build(charges: &Charges) -> (Job, Shop) {
    let (job, charges) = (Job::new("shop"), charges.clone());
    let charge = move |order, cents: u64, key| {
        let is_first = charges.lock().entry(order).or_default().insert(key);
        Box::pin(async move {
            if is_first {
                Err(Failure::transient("try again"))
            } else {
                Ok(cents.is_multiple_of(2))
            }
        }) as _
    };
    let shop = shop(&job, Setup { charge: Box::new(charge), hold: Duration::from_millis(30) });
    (job, shop)
}

#[test]
fn no_seat_is_lost_or_sold_twice_and_no_order_is_charged_under_two_keys() {
    let suite = Chaos::with_client(|| {
        let charges = Charges::default();
        let (job, Shop { events, orders }) = build(&charges);
        let client = async move {
            retry(|| events.ask("hamlet".into(), Open { seats: SEATS })).await?;
            let buy = async |n: u32| {
                let (order, seats) = (n.to_string(), 1 + n % 3);
                tokio::time::sleep(Duration::from_millis(4 * u64::from(n))).await;
                let mut status =
                    retry(|| orders.ask(order.clone(), wanted(seats, (n / 3).into()))).await?.ok();
                if !n.is_multiple_of(4) {
                    retry(|| orders.ask(order.clone(), Pay)).await?.unwrap();
                }
                while status == Some(Status::Held) {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                    status = retry(|| orders.get(order.clone())).await?.unwrap().status;
                }
                let keys = charges.lock().get(&order).map_or(0, BTreeSet::len);
                assert_eq!(
                    keys,
                    usize::from(matches!(status, Some(Status::Confirmed | Status::Declined))),
                    "order {n}"
                );
                Ok::<_, standfast::Error>(if status == Some(Status::Confirmed) { seats } else { 0 })
            };
            let sold: u32 = try_join_all((0..24).map(buy)).await?.into_iter().sum();
            let free = retry(|| events.get("hamlet".into())).await?.unwrap().free.unwrap();
            assert_eq!(sold + free, SEATS, "{sold} seats are sold, and {free} are free");
            Ok(())
        };
        (job, client)
    });
    assert!(suite.seeds(0..12).run().unwrap().failovers > 0);
}

#[test]
fn an_order_does_not_expire_while_its_charge_is_tried_again() {
    let (job, Shop { events, orders }) = build(&Charges::default());
    let mut harness = JobHarness::new(job).unwrap();
    assert_eq!(
        harness.run(orders.ask("a".into(), wanted(1, 2))).unwrap(),
        Err(Refusal::NoSuchEvent)
    );
    assert!(harness.run(orders.get("a".into())).unwrap().is_none());
    harness.run(events.ask("hamlet".into(), Open { seats: 5 })).unwrap();
    for order in ["a", "b"] {
        assert_eq!(harness.run(orders.ask(order.into(), wanted(2, 2))).unwrap(), Ok(Status::Held));
    }
    harness.fake::<bool>("charge", |_| Err(Failure::transient("it is down"))).unwrap();
    let mut paying = orders.ask("a".into(), Pay);
    assert!(
        harness
            .run(&mut paying)
            .unwrap_err()
            .to_string()
            .contains("`charge`, after 1 attempts: it is down")
    );
    harness.advance_clock(Duration::from_secs(60)).unwrap();
    assert_eq!(harness.run(orders.get("b".into())).unwrap().unwrap().status, Some(Status::Expired));
    harness.fake("charge", |_| Ok(true)).unwrap();
    assert_eq!(harness.run(paying).unwrap(), Ok(Status::Confirmed));
    harness.advance_clock(Duration::from_secs(60)).unwrap();
    assert_eq!(harness.run(events.get("hamlet".into())).unwrap().unwrap().free, Some(3));
}

#[test]
fn orders_are_held_paid_and_expired_through_kill_9() {
    let scratch = Scratch::new();
    let start =
        |hold| Served::start(&scratch, env!("CARGO_BIN_EXE_shop"), &format!("--hold {hold}"));
    let state = |state: &str| (200, json!({ "state": state }));
    let order = |seats: u32| json!({ "event": "hamlet", "seats": seats, "cents": 500 }).to_string();
    let shop = start("1h");
    assert_eq!(
        (shop.get("/events/hamlet").0, shop.send("PUT /orders/1", "", &order(1)).0),
        (404, 404)
    );
    for seats in [5, 99] {
        assert_eq!(
            shop.send("PUT /events/hamlet", "", &json!({ "seats": seats }).to_string()).0,
            200
        );
    }
    assert_eq!(shop.send("PUT /orders/1", "", &order(3)), state("held"));
    assert_eq!(shop.send("PUT /orders/2", "", &order(3)), state("sold-out"));
    assert_eq!(shop.get("/orders/1?wait=10ms"), state("held"));
    for (line, body, status) in [
        ("PUT /orders/3", order(0), 422),
        ("PUT /orders/3", "{".into(), 400),
        ("POST /orders/3/pay", String::new(), 404),
        ("GET /orders/3", String::new(), 404),
        ("GET /orders/1?wait=soon", String::new(), 400),
    ] {
        assert_eq!(shop.send(line, "", &body).0, status, "{line}");
    }
    drop(shop);

    let shop = start("300ms");
    let mut events = std::net::TcpStream::connect(&shop.address).unwrap();
    events.write_all(b"GET /orders/1/changes HTTP/1.0\r\n\r\n").unwrap();
    let mut heard = Vec::new();
    while !heard.ends_with(b"{\"state\":\"held\"}\n\n") {
        heard.push(0);
        events.read_exact(std::slice::from_mut(heard.last_mut().unwrap())).unwrap();
    }
    assert_eq!(shop.send("POST /orders/1/pay", "", ""), state("confirmed"));
    assert_eq!(std::io::read_to_string(events).unwrap(), "data: {\"state\":\"confirmed\"}\n\n");
    assert_eq!(shop.send("PUT /orders/4", "", &order(2)), state("held"));
    drop(shop);

    let shop = start("1h");
    assert_eq!(shop.get("/orders/4?wait=100s"), state("expired"));
    assert_eq!(shop.send("PUT /orders/1", "", &order(1)), state("confirmed"));
    assert_eq!(shop.get("/events/hamlet"), (200, json!({ "free": 2 })));
}
