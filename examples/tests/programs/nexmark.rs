//! Each Nexmark query, with primaries killed, against plain SQL on the same events.

use rusqlite::types::ValueRef;
use rusqlite::{Connection, params};
use standfast::{Config, Job, Mode};
use standfast_examples::cli::kill_in_turn;
use standfast_examples::nexmark::{Bid, Event, Events, Query, Row};
use standfast_examples::paced::{Paced, Schedule};

use crate::*;

/// Two and a half minutes of event time, so that windows close and sessions end on the way.
fn events() -> Events {
    Events::new(15_000, 100)
}

fn answer(sql: &str) -> Vec<Row> {
    let mut database = Connection::open_in_memory().unwrap();
    let load = database.transaction().unwrap();
    let tables = "create table person(id, name, city, state, time);
                  create table auction(id, seller, category, time);
                  create table bid(auction, bidder, price, time);";
    load.execute_batch(tables).unwrap();
    for event in events().iter() {
        let inserted = match event {
            Event::Person { id, name, city, state, time } => load.execute(
                "insert into person values (?, ?, ?, ?, ?)",
                params![id, name, city, state, time],
            ),
            Event::Auction { id, seller, category, time } => load
                .execute("insert into auction values (?, ?, ?, ?)", [id, seller, category, time]),
            Event::Bid(Bid { auction, bidder, price, time }) => {
                load.execute("insert into bid values (?, ?, ?, ?)", [auction, bidder, price, time])
            }
        };
        inserted.unwrap();
    }
    let mut statement = load.prepare(sql).unwrap();
    let columns = statement.column_count();
    let rows = statement.query_map([], |found| {
        let mut row = Row::default();
        for column in 0..columns {
            match found.get_ref(column)? {
                ValueRef::Integer(number) => row.0.push(number),
                text => row.1 = text.as_str()?.to_owned(),
            }
        }
        Ok(row)
    });
    rows.unwrap().map(Result::unwrap).collect()
}

async fn equals_sql(query: Query, mode: Mode, sql: &str) {
    let (job, mut expected) = (Job::new("nexmark"), answer(sql));
    let source = Paced::new(events(), Schedule::new(Some(10_000)));
    let output = query.run(job.source("events", source)).output("rows");
    let config =
        Config::new().mode(mode).parallelism(2).checkpoint_interval(Duration::from_millis(100));
    let running = job.start(config).await.unwrap();
    tokio::spawn(kill_in_turn(running.handle(), Duration::from_millis(50)));
    let mut rows = output.into_vec().await.unwrap();
    let report = running.wait().await.unwrap();
    assert!(report.failovers + report.rollbacks >= 2 && report.late == 0, "{report:?}");
    rows.sort();
    expected.sort();
    assert!(
        expected.len() > 5 && rows == expected,
        "{} rows, and SQL has {}",
        rows.len(),
        expected.len()
    );
}

#[tokio::test]
async fn q1() {
    equals_sql(
        Query::Q1,
        Mode::Passive,
        "select auction, bidder, price * 908 / 1000, time from bid",
    )
    .await;
}

#[tokio::test]
async fn q2() {
    equals_sql(Query::Q2, Mode::None, "select auction, price from bid where auction % 123 = 0")
        .await;
}

#[tokio::test]
async fn q3() {
    let sql = "select a.id, p.name || ',' || p.city || ',' || p.state
               from auction a join person p on a.seller = p.id
               where a.category = 10 and p.state in ('or', 'id', 'ca')";
    equals_sql(Query::Q3, Mode::Active, sql).await;
}

#[tokio::test]
async fn q5() {
    let sql = "with steps(n) as (values (1), (2), (3), (4), (5)),
                    counts as (select auction, count(*) as bids, (time / 2000 + n) * 2000 as finish
                               from bid, steps group by auction, finish)
               select auction, bids, finish
               from (select *, max(bids) over (partition by finish) as most from counts)
               where bids = most";
    equals_sql(Query::Q5, Mode::UpstreamBackup, sql).await;
}

#[tokio::test]
async fn q7() {
    let sql = "select auction, price, bidder, time
               from (select *, max(price) over (partition by time / 10000) as highest from bid)
               where price = highest";
    equals_sql(Query::Q7, Mode::Changelog, sql).await;
}

#[tokio::test]
async fn q8() {
    let sql = "select distinct p.id, p.time / 10000 * 10000, p.name
               from person p join auction a on a.seller = p.id and a.time / 10000 = p.time / 10000";
    equals_sql(Query::Q8, Mode::Active, sql).await;
}

#[tokio::test]
async fn q11() {
    let sql = "with gaps as (select bidder, time,
                             time - lag(time) over (partition by bidder order by time) >= 10000 as opens
                             from bid),
                    numbered as (select *, total(opens) over (partition by bidder order by time) as session
                                 from gaps)
               select bidder, count(*), min(time), max(time) + 10000 from numbered group by bidder, session";
    equals_sql(Query::Q11, Mode::Passive, sql).await;
}
