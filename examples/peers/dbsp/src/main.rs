//! Nexmark on dbsp: two workers, state in memory, no checkpoints, and the allocator that Feldera uses.
//!
//! The events are batches in memory before the clock starts, and are moved into the circuit. The time
//! leaves out building it.

mod answer;
mod queries;

use std::error::Error;
use std::sync::Arc;
use std::time::Instant;

use dbsp::Runtime;
use dbsp::utils::{Tup2, Tup5, Tup8, Tup10};

use answer::Answer;

#[global_allocator]
static ALLOCATOR: dbsp::mimalloc::MiMalloc = dbsp::mimalloc::MiMalloc;

/// Events in a transaction. Larger ones are quicker, and give fewer updates.
const STEP: usize = 40_000;

/// Id, name, city, state and time.
type Person = Tup5<i64, String, String, String, i64>;
/// Id, item, description, initial bid, reserve, time, expiry, seller, category and extra.
type Auction = Tup10<i64, String, String, i64, i64, i64, i64, i64, i64, String>;
/// Its number, which breaks ties; auction, bidder, price, channel, URL, time and extra.
type Bid = Tup8<u64, i64, i64, i64, String, String, i64, String>;

#[derive(Clone, Default)]
struct Step(Vec<Tup2<Person, i64>>, Vec<Tup2<Auction, i64>>, Vec<Tup2<Bid, i64>>);

fn read(text: &str) -> Result<Vec<Step>, Box<dyn Error>> {
    let mut steps = vec![Step::default(); text.lines().count().div_ceil(STEP)];
    for (number, line) in text.lines().enumerate() {
        let (fields, step) = (Vec::from_iter(line.split('\t')), &mut steps[number / STEP]);
        let [kind, time, a, b, c, numbers @ ..] = &fields[..] else { return Err(line.into()) };
        let numbers = numbers.iter().map(|it| it.parse()).collect::<Result<Vec<i64>, _>>()?;
        let (time, [a, b, c]) = (time.parse()?, [a, b, c].map(|it| it.to_string()));
        match (*kind, &numbers[..]) {
            ("person", &[id]) => step.0.push(Tup2(Tup5(id, a, b, c, time), 1)),
            ("auction", &[id, initial, reserve, expires, seller, category]) => {
                step.1.push(Tup2(
                    Tup10(id, a, b, initial, reserve, time, expires, seller, category, c),
                    1,
                ));
            }
            ("bid", &[auction, bidder, price]) => {
                step.2.push(Tup2(Tup8(number as u64, auction, bidder, price, a, b, time, c), 1));
            }
            _ => return Err(line.into()),
        }
    }
    Ok(steps)
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let text =
        std::fs::read_to_string(arguments.next().ok_or("usage: run EVENTS_FILE [QUERY...]")?)?;
    let (steps, events, chosen) = (read(&text)?, text.lines().count(), Vec::from_iter(arguments));
    for (name, query) in queries::ALL {
        if !chosen.is_empty() && !chosen.iter().any(|it| it == name) {
            continue;
        }
        let (steps, answer) = (steps.clone(), Arc::new(Answer::default()));
        let sink = answer.clone();
        let (mut circuit, inputs) = Runtime::init_circuit(2, move |circuit| {
            let (people, auctions, bids) =
                (circuit.add_input_zset(), circuit.add_input_zset(), circuit.add_input_zset());
            let side = circuit.add_input_zset();
            query(
                &queries::Inputs {
                    people: people.0,
                    auctions: auctions.0,
                    bids: bids.0,
                    side: side.0,
                },
                &sink,
            );
            Ok((people.1, auctions.1, bids.1, side.1))
        })?;
        let start = Instant::now();
        (0..10_000).for_each(|key: i64| inputs.3.push(Tup2(key, key.to_string()), 1));
        for Step(mut people, mut auctions, mut bids) in steps {
            inputs.0.append(&mut people);
            inputs.1.append(&mut auctions);
            inputs.2.append(&mut bids);
            circuit.transaction()?;
        }
        let (speed, (standing, checksum)) =
            (events as f64 / start.elapsed().as_secs_f64(), answer.get());
        println!(
            r#"{{"bench":"nexmark","query":"{name}","records_per_s":{speed:.0},"standing":{standing},"checksum":{checksum}}}"#
        );
    }
    Ok(())
}
