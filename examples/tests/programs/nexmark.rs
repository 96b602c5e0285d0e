//! Each Nexmark query, with primaries killed, against plain SQL on the same events.
//!
//! `examples/tools/nexmark-answers` has the SQL, and makes `data/nexmark.expected` with SQLite.

use std::collections::{BTreeMap, BTreeSet};

use standfast::Mode;

use crate::*;

/// The rows that stand at the end. The events are a minute and a half across midnight, so windows
/// close and sessions end on the way.
fn run(query: &str, scratch: &Scratch) -> Vec<String> {
    let arguments =
        format!("nexmark-rows --query {query} --events 9000 --per-second 100 --output out");
    let mode = Mode::ALL[query[1..].parse::<usize>().unwrap() % Mode::ALL.len()];
    let mut bench = scratch.command(env!("CARGO_BIN_EXE_bench"), &arguments);
    bench.env("STANDFAST_REPLICATION_MODE", mode.to_string());
    sorted_lines(&succeeded(bench.output().unwrap()))
}

#[track_caller]
fn assert_equals_sql(query: &str, mut rows: Vec<String>) {
    rows.sort();
    let found = format!("{query} {} {}", rows.len(), crc32fast::hash(rows.join("\n").as_bytes()));
    let all = std::fs::read_to_string(data("nexmark.expected")).unwrap();
    let expected = all.lines().find(|line| line.split(' ').next() == Some(query));
    assert!(rows.len() > 1);
    assert_eq!(Some(&*found), expected, "`nexmark-answers {query}` prints the rows of SQLite");
}

macro_rules! queries {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            assert_equals_sql(stringify!($name), run(stringify!($name), &Scratch::new()));
        }
    )*};
}

queries!(q0 q1 q2 q3 q4 q5 q6 q7 q8 q9 q11 q13 q14 q15 q16 q17 q18 q19 q20 q21 q22);

#[test]
fn q10() {
    let scratch = Scratch::new();
    run("q10", &scratch);
    let mut rows = Vec::new();
    for file in scratch.files("out", "csv") {
        let folders = file.parent().unwrap().strip_prefix(scratch.path("out")).unwrap().display();
        let text = std::fs::read_to_string(&file).unwrap();
        assert_eq!(text.lines().next(), Some("auction,bidder,price,channel,url,time,extra"));
        rows.extend(
            text.lines().skip(1).map(|line| format!("{}\t{folders}", line.replace(',', "\t"))),
        );
    }
    assert_equals_sql("q10", rows);
}

/// Which window a bid falls into depends on the clock, but each is in exactly one.
#[test]
fn q12() {
    let (mut counts, mut windows) = (BTreeMap::<_, i64>::new(), BTreeSet::new());
    for row in run("q12", &Scratch::new()) {
        let columns: Vec<i64> = row.split('\t').map(|it| it.parse().unwrap()).collect();
        let [bidder, count, start, end] = columns[..] else { panic!("{row}") };
        assert!(
            start % 10_000 == 0 && end == start + 10_000 && windows.insert((bidder, start)),
            "{row}"
        );
        *counts.entry(bidder).or_default() += count;
    }
    assert_equals_sql(
        "q12",
        counts.iter().map(|(bidder, count)| format!("{bidder}\t{count}")).collect(),
    );
}
