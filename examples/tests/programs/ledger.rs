//! `ledger` through kills of tasks and of the process. The check is that of `tools/check-ledger`,
//! written again here so that these tests need nothing but cargo.

use std::collections::BTreeMap;

use standfast::Mode;
use standfast_examples::ledger::{Payment, Posting, sample};

use crate::*;

const LEDGER: &str = env!("CARGO_BIN_EXE_ledger");
const FLAGS: &str = "--input 0.jsonl --input 1.jsonl 2.jsonl --output out --config standfast.toml --report report.json";

fn check(scratch: &Scratch, count: u32) {
    let mut postings: Vec<Posting> =
        scratch.published().iter().map(|it| serde_json::from_str(it).unwrap()).collect();
    postings.sort_by_key(|posting| posting.id);
    let payment = |it: &Posting| Payment {
        id: it.id,
        account: it.account.clone(),
        branch: it.branch.clone(),
        amount: it.amount,
    };
    assert!(
        postings.iter().map(payment).eq((0..3).flat_map(|input| sample(input, count))),
        "{} postings",
        postings.len()
    );

    let (mut accounts, mut last_of_input) = (BTreeMap::new(), BTreeMap::new());
    postings.sort_by_key(|posting| posting.account_n);
    for it in &postings {
        let (steps, balance) = accounts.entry(&it.account).or_insert((0, 0));
        let accepted = *balance + i128::from(it.amount) >= 0;
        (*steps, *balance) = (*steps + 1, *balance + i128::from(it.amount * i64::from(accepted)));
        assert_eq!((it.account_n, it.accepted, it.balance), (*steps, accepted, *balance));
        assert!(last_of_input.insert((&it.account, it.id / i64::from(count)), it.id) < Some(it.id));
    }
    let mut branches = BTreeMap::new();
    postings.sort_by_key(|posting| posting.branch_n);
    for it in &postings {
        let (steps, total) = branches.entry(&it.branch).or_insert((0, 0));
        (*steps, *total) = (*steps + 1, *total + i128::from(it.amount * i64::from(it.accepted)));
        assert_eq!((it.branch_n, it.branch_total), (*steps, *total));
    }
}

#[test]
fn three_inputs_are_exact_while_primaries_are_killed() {
    for mode in ["passive", "active"] {
        let scratch = Scratch::with_payments(3000);
        scratch.write("standfast.toml", format!("parallelism = 2\nreplication.mode = '{mode}'"));
        succeeded(
            scratch
                .command(LEDGER, &format!("{FLAGS} --rate 1000 --kill-every 50ms"))
                .output()
                .unwrap(),
        );
        check(&scratch, 3000);
        let report = scratch.report();
        assert!(report["failovers"].as_u64() >= Some(15) && report["rollbacks"] == 0, "{report}");
    }
}

/// Kills `lives` processes, every other one only once it has published more, and lets one finish.
fn survive_sigkills(lives: usize, settings: impl Fn(usize) -> String) {
    const COUNT: u32 = 6000;
    let (scratch, mut random, mut seen) =
        (Scratch::with_payments(COUNT), fastrand::Rng::with_seed(1), Vec::new());
    for life in 0..lives {
        scratch.write("standfast.toml", settings(life));
        let mut child = scratch
            .command(LEDGER, &format!("{FLAGS} --rate 300 --kill-every 40ms"))
            .spawn()
            .unwrap();
        until(|| {
            life % 2 == 0
                || scratch.published().len() > seen.len()
                || child.try_wait().unwrap().is_some()
        });
        std::thread::sleep(Duration::from_millis(random.u64(..200)));
        child.kill().unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), None, "{}", String::from_utf8_lossy(&output.stderr));
        let published = scratch.published();
        assert!(seen.iter().all(|line| published.binary_search(line).is_ok()), "a line vanished");
        seen = published;
    }
    for _ in 0..2 {
        succeeded(scratch.command(LEDGER, FLAGS).output().unwrap());
        check(&scratch, COUNT);
        assert_eq!(scratch.report()["records_out"], 3 * COUNT);
    }
}

#[test]
fn twenty_sigkills_with_other_settings_each_time_lose_and_repeat_nothing() {
    survive_sigkills(20, |life| {
        let (mode, parallelism) = (Mode::ALL[life % 5], [1, 2, 5][life % 3]);
        let alignment = ["aligned", "unaligned", "auto"][life / 2 % 3];
        format!(
            "parallelism = {parallelism}\nreplication.mode = '{mode}'\n\
             checkpoint = {{ store = 'store', interval = '50ms', alignment = '{alignment}' }}"
        )
    });
}

#[test]
fn with_journals_output_flows_without_checkpoints_and_is_exact_through_sigkills() {
    let settings = "replication.mode = 'changelog'\noutput.commit = 'replicated'\n\
                    checkpoint = { store = 'store', interval = '1h' }";
    survive_sigkills(8, |_| settings.to_owned());
}

#[test]
fn more_inputs_than_the_process_may_have_open_are_all_read() {
    let scratch = Scratch::new();
    let names = Vec::from_iter((0..100).map(|input| format!("{input}.jsonl")));
    for (input, name) in (0..).zip(&names) {
        let line = |payment| serde_json::to_string(&payment).unwrap() + "\n";
        scratch.write(name, sample(input, 5).map(line).collect::<String>());
    }
    let mut shell = scratch.command("sh", "-c");
    shell.args(["ulimit -n 64 && exec \"$0\" \"$@\"", LEDGER, "--output", "out", "--input"]);
    succeeded(shell.args(names).env("STANDFAST_THREADS", "2").output().unwrap());
    assert_eq!(scratch.published().len(), 500);
}

#[test]
fn a_store_that_takes_no_checkpoint_is_named_on_standard_error() {
    let scratch = Scratch::with_payments(2000);
    scratch.write("standfast.toml", "checkpoint = { store = 'store', interval = '50ms' }");
    let mut command = scratch.command(LEDGER, &format!("{FLAGS} --rate 50"));
    let mut ledger =
        command.stderr(std::fs::File::create(scratch.path("log")).unwrap()).spawn().unwrap();
    until(|| !scratch.published().is_empty());
    std::fs::rename(scratch.path("store/state"), scratch.path("store/aside")).unwrap();
    let log = || std::fs::read_to_string(scratch.path("log")).unwrap();
    until(|| {
        log()
            .lines()
            .any(|line| line.contains("a checkpoint failed") && line.contains("store/state/"))
    });
    ledger.kill().and_then(|()| ledger.wait()).unwrap();
}

#[test]
fn sighup_brings_new_settings_or_says_what_is_wrong_with_them() {
    let scratch = Scratch::with_payments(1500);
    let settings = |more: &str| {
        scratch.write(
            "standfast.toml",
            format!("checkpoint = {{ store = 'store', interval = '50ms' }}\n{more}"),
        )
    };
    settings("");
    let log = std::fs::File::create(scratch.path("log")).unwrap();
    let child = scratch.command(LEDGER, &format!("{FLAGS} --rate 20")).stderr(log).spawn().unwrap();
    until(|| !scratch.published().is_empty());
    for (more, answer) in [
        ("replication.mode = 'pasive'", "the settings stay: standfast.toml, line 2"),
        ("replication.mode = 'changelog'", "reconfigured, with no pause"),
        ("parallelism = 3", "reconfigured, with a pause"),
    ] {
        settings(more);
        signal(&child, nix::sys::signal::Signal::SIGHUP);
        until(|| std::fs::read_to_string(scratch.path("log")).unwrap().contains(answer));
    }
    succeeded(terminate(child));
    succeeded(scratch.command(LEDGER, FLAGS).output().unwrap());
    check(&scratch, 1500);
}
