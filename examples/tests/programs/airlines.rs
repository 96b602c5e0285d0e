//! `airlines` on a few flights. A year of them is tested with the servers, against DuckDB.

use crate::*;

#[test]
fn days_are_those_of_new_york_and_nothing_unknown_is_dropped() {
    let scratch = Scratch::new();
    scratch.write("airlines.csv", "Carrier;Name\nAA;=American\nBB;Bee\nCC;Sea\n");
    scratch.write("planes.csv", "tailnum,seats\nN1,100\nN2,NA\n");
    let header = "carrier,tailnum,dep_delay,time_hour";
    let first =
        "DD,N1,5,2013-03-10T05:00:00Z\nCC,NA,5,2013-03-10T06:00:00Z\nAA,N1,NA,2013-03-10T07:00:00Z";
    scratch.write("f-1.csv", format!("{header}\n{first}\nBB,N1,-1,2013-03-10T08:00:00Z"));
    scratch.write(
        "f-2.csv",
        format!("{header}\nAA,N9,9,2013-03-11T03:00:00Z\nBB,N2,1,2013-03-11T04:00:00Z"),
    );
    let flags =
        "--flights f-*.csv --airlines airlines.csv --planes planes.csv --output out --format csv";
    succeeded(scratch.command(env!("CARGO_BIN_EXE_airlines"), flags).output().unwrap());

    let text: String =
        scratch.files("out", "csv").iter().map(|it| std::fs::read_to_string(it).unwrap()).collect();
    let mut lines = sorted_lines(&text.replace('"', ""));
    lines.dedup();
    let expected = [
        "2013-03-10,1,AA,'=American,2,9,100",
        "2013-03-10,2,CC,Sea,1,5,0",
        "2013-03-10,3,DD,,1,5,100",
        "2013-03-11,1,BB,Bee,1,1,0",
        "day,rank,carrier,name,flights,delay_minutes,seats",
    ];
    assert_eq!(lines, expected);
}
