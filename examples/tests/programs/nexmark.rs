//! Each Nexmark query, with primaries killed, against plain SQL on the same events.

use std::collections::BTreeMap;

use rusqlite::types::ValueRef;
use rusqlite::{Connection, params};
use standfast::{Config, Data, Job, Key, Mode, Output, Stream, Update};
use standfast_examples::cli::kill_in_turn;
use standfast_examples::nexmark::{Event, Events, Query, Results};
use standfast_examples::paced::{Paced, Schedule};

use crate::*;

/// Each column as text.
type Row = Vec<String>;

/// A minute and a half of event time, across midnight. Windows close and sessions end on the way.
fn events() -> Events {
    Events::new(9000, 100)
}

/// The columns of `bid` and of `auction` are in order of name, as [`flatten`] has those of a struct.
fn answer(sql: &str) -> Vec<Row> {
    let mut database = Connection::open_in_memory().unwrap();
    let load = database.transaction().unwrap();
    let tables = "create table person(id, name, city, state, time);
        create table auction(category, description, expires, extra, id, initial_bid, item, reserve, seller, time);
        create table bid(auction, bidder, channel, extra, price, time, url);
        create view dated as select *, date(time / 1000, 'unixepoch') as day,
            strftime('%H:%M', time / 1000, 'unixepoch') as minute,
            case when price < 10000 then 1 when price < 1000000 then 2 else 3 end as class from bid;
        create view sold as select a.*, max(price) as price from auction a
            join bid b on b.auction = a.id and b.time between a.time and a.expires group by a.id;";
    load.execute_batch(tables).unwrap();
    for event in events().iter() {
        let inserted = match event {
            Event::Person(p) => load.execute(
                "insert into person values (?, ?, ?, ?, ?)",
                params![p.id, p.name, p.city, p.state, p.time],
            ),
            Event::Auction(a) => load.execute(
                "insert into auction values (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                params![
                    a.category,
                    a.description,
                    a.expires,
                    a.extra,
                    a.id,
                    a.initial_bid,
                    a.item,
                    a.reserve,
                    a.seller,
                    a.time
                ],
            ),
            Event::Bid(b) => load.execute(
                "insert into bid values (?, ?, ?, ?, ?, ?, ?)",
                params![b.auction, b.bidder, b.channel, b.extra, b.price, b.time, b.url],
            ),
        };
        inserted.unwrap();
    }
    let mut statement = load.prepare(sql).unwrap();
    let columns = statement.column_count();
    let rows = statement.query_map([], |found| {
        let text = |column| match found.get_ref(column)? {
            ValueRef::Integer(number) => Ok(number.to_string()),
            text => Ok(text.as_str()?.to_owned()),
        };
        (0..columns).map(text).collect()
    });
    rows.unwrap().map(Result::unwrap).collect()
}

fn flatten(value: impl serde::Serialize) -> Row {
    match serde_json::to_value(value).unwrap() {
        Value::Array(items) => items.iter().flat_map(flatten).collect(),
        Value::Object(fields) => BTreeMap::from_iter(fields).values().flat_map(flatten).collect(),
        Value::String(text) => vec![text],
        other => vec![other.to_string()],
    }
}

/// Rows that never change have no key.
struct Collect<'a>(&'a mut Option<Output<Update<Row, Row>>>);

impl Results for Collect<'_> {
    fn rows<T: Data>(self, rows: Stream<T>) {
        *self.0 = Some(rows.map(|row| Update::put(Row::new(), flatten(row))).output("rows"));
    }

    fn updates<K: Key, V: Data>(self, updates: Stream<Update<K, V>>) {
        *self.0 = Some(
            updates
                .map(|it| Update { key: flatten(it.key), value: it.value.map(flatten) })
                .output("rows"),
        );
    }
}

/// The rows that stand at the end.
async fn run(query: Query, folder: &Path) -> Vec<Row> {
    let (job, mut output) = (Job::new("nexmark"), None);
    let source = Paced::new(events(), Schedule::new(Some(10_000)));
    query.run(&job, job.source("events", source), folder, Collect(&mut output)).unwrap();
    let mode = Mode::ALL[query as usize % Mode::ALL.len()];
    let config =
        Config::new().mode(mode).parallelism(2).checkpoint_interval(Duration::from_millis(100));
    let running = job.start(config).await.unwrap();
    // A file sink that is killed more often than it can write a batch would never finish.
    let killing = kill_in_turn(running.handle(), Duration::from_millis(50));
    tokio::spawn(tokio::time::timeout(Duration::from_secs(3), killing));
    let (mut rows, mut table) = (Vec::new(), BTreeMap::new());
    for Update { key, value } in
        if let Some(output) = output { output.into_vec().await.unwrap() } else { Vec::new() }
    {
        if key.is_empty() { rows.extend(value) } else { _ = table.insert(key, value) }
    }
    let report = running.wait().await.unwrap();
    assert!(report.failovers + report.rollbacks >= 1 && report.late == 0, "{report:?}");
    rows.extend(table.into_iter().filter_map(|(key, value)| Some([key, value?].concat())));
    rows
}

#[track_caller]
fn assert_equals_sql(mut rows: Vec<Row>, sql: &str) {
    let mut expected = answer(sql);
    rows.sort();
    expected.sort();
    assert_eq!(rows.iter().zip(&expected).find(|(ours, theirs)| ours != theirs), None);
    assert!(
        expected.len() > 1 && rows.len() == expected.len(),
        "{} rows, and SQL has {}",
        rows.len(),
        expected.len()
    );
}

/// For each class of price: how many bids, bidders and auctions there are.
fn activity() -> String {
    let classes = ["class > 0", "class = 1", "class = 2", "class = 3"];
    let counts =
        |what| classes.map(|class| format!("count({what}) filter (where {class})")).join(", ");
    ["*", "distinct bidder", "distinct auction"].map(counts).join(", ")
}

macro_rules! queries {
    ($($name:ident $query:ident $sql:expr;)*) => {$(
        #[tokio::test]
        async fn $name() {
            assert_equals_sql(run(Query::$query, Path::new("unused")).await, &$sql);
        }
    )*};
}

queries! {
    q0 Q0 "select auction, bidder, price, time, extra from bid";
    q1 Q1 "select auction, bidder, price * 908 / 1000, time, extra from bid";
    q2 Q2 "select auction, price from bid where auction % 123 = 0";
    q3 Q3 "select p.name, p.city, p.state, a.id from auction a join person p on a.seller = p.id
        where a.category = 10 and p.state in ('or', 'id', 'ca')";
    q4 Q4 "select category, sum(price) / count(*) from sold group by category";
    q5 Q5 "with steps(n) as (values (1), (2), (3), (4), (5)),
        counts as (select auction, count(*) as bids, (time / 2000 + n) * 2000 as finish
            from bid, steps group by auction, finish)
        select auction, bids, finish from (select *, max(bids) over (partition by finish) as most from counts)
        where bids = most";
    q6 Q6 "select seller, id, sum(price) over recent / count(*) over recent from sold
        window recent as (partition by seller order by expires, id rows 9 preceding)";
    q7 Q7 "select auction, price, bidder, time, extra
        from (select *, max(price) over (partition by time / 10000) as highest from bid) where price = highest";
    q8 Q8 "select distinct p.id, p.name, p.time / 10000 * 10000 from person p
        join auction a on a.seller = p.id and a.time / 10000 = p.time / 10000";
    q9 Q9 "select a.id, 1, a.*, b.* from auction a join bid b on b.rowid = (select rowid from bid
        where auction = a.id and time between a.time and a.expires order by price desc, time, rowid limit 1)";
    q11 Q11 "with gaps as (select bidder, time,
            time - lag(time) over (partition by bidder order by time) >= 10000 as opens from bid),
        numbered as (select *, total(opens) over (partition by bidder order by time) as session from gaps)
        select bidder, count(*), min(time), max(time) + 10000 from numbered group by bidder, session";
    q13 Q13 "select auction, bidder, price, time, auction % 10000 from bid";
    q14 Q14 "select auction, bidder, euros, case when hour between 8 and 18 then 'dayTime'
            when hour <= 6 or hour >= 20 then 'nightTime' else 'otherTime' end,
            time, extra, length(extra) - length(replace(extra, 'c', ''))
        from (select *, price * 908 / 1000 as euros, cast(substr(minute, 1, 2) as int) as hour from dated)
        where euros > 1000000 and euros < 50000000";
    q15 Q15 format!("select day, {} from dated group by day", activity());
    q16 Q16 format!("select channel, day, max(minute), {} from dated group by channel, day", activity());
    q17 Q17 "select auction, day, count(*), sum(class = 1), sum(class = 2), sum(class = 3),
        min(price), max(price), sum(price) / count(*), sum(price) from dated group by auction, day";
    q18 Q18 "select bidder, auction, * from bid where rowid in (select id from (select rowid as id,
        row_number() over (partition by bidder, auction order by time desc, rowid desc) as n from bid) where n = 1)";
    q19 Q19 "select auction, n, bid.* from bid join (select rowid as id,
        row_number() over (partition by auction order by price desc, rowid) as n from bid) on id = bid.rowid
        where n <= 10";
    q20 Q20 "select b.*, a.* from bid b join auction a on a.id = b.auction where a.category = 10";
    q21 Q21 "select * from (select auction, bidder, price, channel,
            case lower(channel) when 'apple' then 0 when 'google' then 1 when 'facebook' then 2 when 'baidu' then 3
            else substr(url, nullif(instr(url, '&channel_id='), 0) + 12) end as id from bid)
        where id is not null";
    q22 Q22 r#"select auction, bidder, price, channel, parts ->> 3, parts ->> 4, parts ->> 5
        from (select *, '["' || replace(url, '/', '","') || '"]' as parts from bid)"#;
}

#[tokio::test]
async fn q10() {
    let scratch = Scratch::new();
    run(Query::Q10, &scratch.path("out")).await;
    let mut rows = Vec::new();
    for file in scratch.files("out", "csv") {
        let folders =
            file.parent().unwrap().strip_prefix(scratch.path("out")).unwrap().to_str().unwrap();
        let text = std::fs::read_to_string(&file).unwrap();
        assert_eq!(text.lines().next(), Some("auction,bidder,price,channel,url,time,extra"));
        rows.extend(
            text.lines()
                .skip(1)
                .map(|line| line.split(',').chain([folders]).map(String::from).collect()),
        );
    }
    let folders = "'dt=' || day || '/hm=' || replace(minute, ':', '%3A')";
    assert_equals_sql(
        rows,
        &format!("select auction, bidder, price, channel, url, time, extra, {folders} from dated"),
    );
}

/// Which window a bid falls into depends on the clock, but each is in exactly one.
#[tokio::test]
async fn q12() {
    let (rows, mut counts) =
        (run(Query::Q12, Path::new("unused")).await, BTreeMap::<_, i64>::new());
    let mut windows = std::collections::BTreeSet::new();
    for row in rows {
        let [bidder, count, start, end] =
            [0, 1, 2, 3].map(|column| row[column].parse::<i64>().unwrap());
        assert!(
            start % 10_000 == 0 && end == start + 10_000 && windows.insert((bidder, start)),
            "{row:?}"
        );
        *counts.entry(bidder).or_default() += count;
    }
    assert_equals_sql(
        counts.into_iter().map(flatten).collect(),
        "select bidder, count(*) from bid group by bidder",
    );
}
