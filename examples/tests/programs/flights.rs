//! `flights` against SQLite's answer for the same week.

use crate::*;

const FLIGHTS: &str = env!("CARGO_BIN_EXE_flights");

fn expected() -> Vec<String> {
    sorted_lines(&std::fs::read_to_string(data("flights-week.expected.jsonl")).unwrap())
}

#[test]
fn a_week_of_flights_is_exact_while_primaries_are_killed() {
    for mode in ["passive", "active"] {
        let scratch = Scratch::new();
        scratch.write("standfast.toml", format!("parallelism = 2\nreplication.mode = '{mode}'"));
        let flags = "--output out --config standfast.toml --rate 2000 --kill-every 50ms --report report.json";
        succeeded(
            scratch
                .command(FLIGHTS, flags)
                .arg("--input")
                .arg(data("flights-week.csv"))
                .output()
                .unwrap(),
        );
        assert_eq!(scratch.published(), expected(), "{mode}");
        let report = scratch.report();
        assert!(report["failovers"].as_u64() >= Some(15) && report["rollbacks"] == 0, "{report}");
        assert!(report["records_in"] == 6099 && report["records_out"] == 373, "{report}");
    }
}

#[test]
fn without_flags_it_prints_the_embedded_week() {
    let printed = succeeded(Scratch::new().command(FLIGHTS, "").output().unwrap());
    assert_eq!(sorted_lines(&printed), expected());
}

#[test]
fn late_and_cancelled_rows_are_counted_as_such() {
    let scratch = Scratch::new();
    let rows =
        ["EWR,NA,01T10", "EWR,,01T10", "JFK,5,02T10", "EWR,7,01T10", "JFK,1,02T11", "EWR,9,01T10"];
    let rows = rows.map(|row| {
        row.rsplit_once(',').map(|(head, hour)| format!("{head},2013-01-{hour}:00:00Z\n")).unwrap()
    });
    scratch.write("in.csv", format!("origin,dep_delay,time_hour\n{}", rows.concat()));
    let printed = succeeded(
        scratch.command(FLIGHTS, "--input in.csv --report report.json").output().unwrap(),
    );
    let first = r#"{"origin":"EWR","hour":"2013-01-01T10:00:00Z","flights":3,"cancelled":2,"delay_minutes":7}"#;
    assert_eq!((printed.lines().next(), printed.lines().count()), (Some(first), 3));
    assert_eq!(scratch.report()["late"], 1);
}

#[test]
fn a_mistake_gives_one_clear_message() {
    let scratch = Scratch::new();
    scratch.write("bad.csv", "origin,dep_delay,time_hour\nEWR,soon,2013-01-01T10:00:00Z\n");
    for (flags, variable, says) in [
        ("--input bad.csv", "STANDFAST_PARALLELISM", "bad.csv:2: `dep_delay` is \"soon\""),
        ("--input absent.csv", "STANDFAST_PARALLELISM", "absent.csv"),
        ("--config absent.toml", "STANDFAST_PARALLELISM", "absent.toml"),
        ("", "STANDFAST_PARALELISM", "did you mean `STANDFAST_PARALLELISM`"),
        ("", "STANDFAST_OPERATORS_HOUR_PARALLELISM", "did you mean `hours`"),
    ] {
        let output = scratch.command(FLIGHTS, flags).env(variable, "2").output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            !output.status.success() && message.lines().count() == 1 && message.contains(says),
            "{message}"
        );
    }
}

#[test]
fn a_signal_stops_it_and_a_rerun_prints_only_the_rest() {
    let scratch = Scratch::new();
    scratch.write("standfast.toml", "[checkpoint]\nstore = 'store'\ninterval = '50ms'");
    let run = |flags: &str| {
        scratch.command(FLIGHTS, &format!("--config standfast.toml {flags}")).spawn().unwrap()
    };
    let slow = run("--rate 500");
    until(|| std::fs::read_dir(scratch.path("store/checkpoints")).is_ok_and(|all| all.count() > 1));
    let first = succeeded(terminate(slow));
    let rest = succeeded(run("").wait_with_output().unwrap());
    assert!(!rest.is_empty());
    assert_eq!(sorted_lines(&(first + &rest)), expected());
    assert_eq!(succeeded(run("").wait_with_output().unwrap()), "");
}
