//! What a job asks of the kernel: syncs, as `strace` sees them, and memory.

use crate::support::*;

#[test]
fn new_folders_are_synced_into_their_parents_before_anything_is_published() {
    let scratch = Scratch::with_payments(10);
    let line = format!(
        "-f -y -o calls -e trace=fsync,rename,renameat,renameat2 {LEDGER} {INPUTS} --output a/b/out"
    );
    succeeded(
        scratch
            .command("strace", &line)
            .env("STANDFAST_CHECKPOINT_STORE", "c/d/store")
            .output()
            .unwrap(),
    );
    let calls = scratch.read("calls");
    let (before, _) = calls.split_once(".jsonl\"").unwrap();
    for folder in ["a", "a/b", "a/b/out", "c", "c/d", "c/d/store"] {
        assert!(before.contains(&format!("/{folder}>")), "{folder} is not synced in:\n{before}");
    }
}

#[test]
fn state_of_twenty_times_the_budget_is_exact_through_failovers_sigkills_and_rescales() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tools/beyond-memory");
    let run = Scratch::new().command(script, &format!("{LEDGER} 70000 1MiB 384 10")).output();
    let printed = succeeded(run.unwrap());
    assert!(
        printed.contains("left in the folder: 0\nexact") && !printed.contains(" 0 failovers"),
        "{printed}"
    );
}

#[test]
fn with_no_setting_state_goes_to_disk_before_the_process_reaches_its_limit() {
    let (scratch, accounts) = (Scratch::new(), 30_000);
    let line = |id: usize| {
        let account = format!("{:08000}", id * 7919 % accounts);
        format!("{{\"id\":{id},\"account\":\"{account}\",\"branch\":\"b\",\"amount\":1}}\n")
    };
    scratch.write("in.jsonl", String::from_iter((0..accounts).map(line)));
    // Two replicas of these accounts would take 480 MB.
    let limit = 450_000_000;
    let line =
        format!("--data={limit} {LEDGER} --input in.jsonl --output out --report report.json");
    let mut command = scratch.command("prlimit", &line);
    command.env("STANDFAST_CHECKPOINT_STORE", "store").env("STANDFAST_LIMITS_OUTBOX_BYTES", "8MiB");
    succeeded(command.output().unwrap());
    let report: serde_json::Value = scratch.read("report.json").parse().unwrap();
    assert_eq!(report["records_out"], accounts);
}

#[test]
fn without_a_budget_the_log_warns_before_memory_runs_out() {
    let scratch = Scratch::with_payments(2000);
    let mut calm = scratch.command(LEDGER, &format!("{INPUTS} --output a --rate 100"));
    let calm = Process::start(&scratch, "ledger", &mut calm);
    until(|| !scratch.files("a", "jsonl").is_empty());
    let status = std::fs::read_to_string(format!("/proc/{}/status", calm.0.id())).unwrap();
    let kib =
        status.lines().find_map(|line| line.strip_prefix("VmData:")?.split_whitespace().next());
    let limit = kib.unwrap().parse::<u64>().unwrap() * 1024 * 3 / 2;
    assert_eq!(scratch.read("ledger.log"), "");
    succeeded(
        scratch
            .command("prlimit", &format!("--pid {} --data={limit}", calm.0.id()))
            .output()
            .unwrap(),
    );
    until(|| scratch.read("ledger.log").contains("`ulimit -d` allows; set `state.memory`"));
}

#[test]
fn a_file_is_synced_through_the_handle_that_wrote_it() {
    let scratch = Scratch::with_payments(300);
    let line = format!(
        "-f -y -o calls -e trace=write,pwrite64,writev,fsync,fdatasync,close {LEDGER} {INPUTS} --output out"
    );
    succeeded(
        scratch
            .command("strace", &line)
            .env("STANDFAST_CHECKPOINT_STORE", "store")
            .output()
            .unwrap(),
    );
    let (calls, mut unsynced, mut written) =
        (scratch.read("calls"), std::collections::BTreeSet::new(), 0);
    let is_kept = |line: &&str| line.contains("/out/") || line.contains("/store/");
    for line in calls.lines().filter(is_kept) {
        let Some((call, rest)) = line.split_once('(') else { continue };
        let handle = rest.split('<').next().unwrap();
        if call.contains("write") {
            written += u32::from(unsynced.insert(handle));
        } else {
            assert!(!unsynced.remove(handle) || call.ends_with("sync"), "closed unsynced: {line}");
        }
    }
    assert!(written > 3, "{calls}");
}
