//! The `standfast` command.

use std::path::Path;

use serde_json::{Value, json};
use standfast::Mode;

use crate::support::*;

/// What it printed, or else its complaint.
pub fn run(folder: &Path, arguments: &str) -> Result<String, String> {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_standfast"));
    let output = command.current_dir(folder).args(arguments.split(' ')).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[tokio::test]
async fn it_lists_inspects_dumps_and_verifies_a_store_even_while_its_job_runs() {
    let (folder, tap, vault) = (tempfile::tempdir().unwrap(), Tap::default(), Vault::new());
    let run = |arguments: &str| run(folder.path(), arguments);
    let settings = config(Mode::Passive).parallelism(2).store(folder.path().join("store"));
    let settings = settings
        .checkpoint_interval(ms(3_600_000))
        .commit(standfast::Commit::Replicated)
        .journal(false)
        .retain_checkpoints(9);
    let running = chain_job(&tap, &vault).start(settings).await.unwrap();
    for (count, name) in [(100, "early"), (104, "late")] {
        tap.open_to(count);
        vault.holds(count as usize).await;
        running.savepoint(name).await.unwrap();
    }

    let list = run("list store").unwrap();
    let lines: Vec<Vec<_>> =
        list.lines().skip(1).map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(lines, [["1", "5", "100", "early"], ["2", "5", "104", "late"]]);
    let inspected: Value =
        serde_json::from_str(&run("inspect store --checkpoint 1").unwrap()).unwrap();
    assert_eq!(
        (&inspected["savepoints"], &inspected["tasks"][2]["operator"]),
        (&json!(["early"]), &json!("chain"))
    );
    for (count, arguments) in
        [(100, "dump store chain --checkpoint early"), (104, "dump store chain")]
    {
        let rows = run(arguments).unwrap();
        let rows = rows.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let rows = rows.map(|row| (row["key"].as_u64().unwrap(), row["value"].as_u64().unwrap()));
        let last = expected_chain(0..count).into_iter().rev().take(KEYS as usize);
        assert_eq!(
            sorted(rows.collect()),
            sorted(last.map(|(number, hash)| (number % KEYS, hash)).collect())
        );
    }
    assert_says(run("dump store chian").unwrap_err(), &["did you mean `chain`"]);
    assert_says(run("inspect store --checkpoint erly").unwrap_err(), &["did you mean `early`"]);
    assert_says(run("list elsewhere").unwrap_err(), &["elsewhere is not a store"]);
    assert_eq!(run("verify store").unwrap(), "2 checkpoints and 0 journal segments are whole\n");

    let file = inspected["tasks"][2]["files"][0].as_str().unwrap();
    std::fs::write(folder.path().join("store").join(file), b"SFST").unwrap();
    assert_says(run("verify store").unwrap_err(), &[file, "cut short"]);
}

/// A folder with `store` in it: a job with journals that was cut short, and its savepoint `sample`.
fn sample() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/format-1");
    copy_folder(&sample, &folder.path().join("store"));
    folder
}

#[test]
fn verify_names_a_journal_segment_that_is_damaged_or_missing() {
    let folder = sample();
    let (verify, at) = (|| run(folder.path(), "verify store"), |it: &str| folder.path().join(it));
    let segments = std::fs::read_dir(at("store/journal")).unwrap().count();
    std::fs::write(at("store/journal/0-1-000000000000"), "of an earlier generation").unwrap();
    let whole = format!("1 checkpoints and {segments} journal segments are whole\n");
    assert_eq!(verify(), Ok(whole));

    let file = "store/journal/1-1-000000000004";
    std::fs::write(at(file), b"SFST").unwrap();
    assert_says(verify().unwrap_err(), &[file, "cut short"]);
    std::fs::remove_file(at(file)).unwrap();
    assert_says(verify().unwrap_err(), &[file, "missing"]);

    std::fs::remove_file(at("store/job/000000000004")).unwrap();
    assert_says(verify().unwrap_err(), &["job record", "missing"]);
    // So it looks while a cluster runs on it.
    std::fs::write(at("store/job/identity"), "").unwrap();
    assert_says(verify().unwrap(), &[&format!("{} journal segments", segments - 1)]);
    std::fs::write(at(file), b"SFST").unwrap();
    assert_says(verify().unwrap_err(), &[file, "cut short"]);
}

#[test]
fn verify_names_a_damaged_segment_of_the_log() {
    let folder = tempfile::tempdir().unwrap();
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/service-with-log-3");
    copy_folder(&sample, &folder.path().join("store"));
    // Git keeps no empty folder.
    for empty in ["journal", "savepoints", "seals"] {
        std::fs::create_dir_all(folder.path().join("store").join(empty)).unwrap();
    }
    assert_says(run(folder.path(), "verify store").unwrap(), &["1 journal segments are whole"]);
    let file = std::fs::read_dir(folder.path().join("store/log")).unwrap().next().unwrap().unwrap();
    let mut bytes = std::fs::read(file.path()).unwrap();
    bytes[100] ^= 1;
    std::fs::write(file.path(), bytes).unwrap();
    let name = file.file_name().into_string().unwrap();
    assert_says(run(folder.path(), "verify store").unwrap_err(), &[&name, "is damaged"]);
}

#[test]
fn a_damaged_savepoint_fails_only_what_needs_it_and_a_stray_file_nothing() {
    let folder = sample();
    let run = |arguments: &str| run(folder.path(), arguments);
    std::fs::write(folder.path().join("store/savepoints/notes.txt"), "mine").unwrap();
    assert_says(run("verify store").unwrap(), &["1 checkpoints"]);
    std::fs::write(folder.path().join("store/savepoints/bad"), b"SFST").unwrap();
    assert_says(run("list store").unwrap(), &["sample"]);
    assert_says(run("inspect store --checkpoint sample").unwrap(), &["sums"]);
    for arguments in ["verify store", "inspect store --checkpoint bad"] {
        assert_says(
            run(arguments).unwrap_err(),
            &["notes.txt is not a Standfast file", "error: cannot use store/savepoints/bad"],
        );
    }
}

#[cfg(feature = "s3")]
#[test]
fn a_prefix_that_holds_nothing_is_not_a_store() {
    use std::io::{BufRead, BufReader, Write};

    let bucket = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", bucket.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in bucket.incoming().map(Result::unwrap) {
            let mut lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let status = if lines.next().unwrap().contains("list-type") { 200 } else { 404 };
            lines.find(String::is_empty);
            write!(stream, "HTTP/1.1 {status} X\r\nConnection: close\r\n\r\n<ListBucketResult/>")
                .unwrap();
        }
    });
    for verb in ["verify", "list"] {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_standfast"));
        command.args([verb, "s3://bucket/typo"]).env_clear().env("AWS_ENDPOINT", &endpoint);
        command.envs([("AWS_ACCESS_KEY_ID", "dummy"), ("AWS_SECRET_ACCESS_KEY", "dummy-key")]);
        let output = command.output().unwrap();
        assert!(!output.status.success());
        assert_says(String::from_utf8_lossy(&output.stderr), &["s3://bucket/typo is not a store"]);
    }
}

#[test]
fn it_checks_settings() {
    let folder = tempfile::tempdir().unwrap();
    let check = |text: &str| {
        std::fs::write(folder.path().join("job.toml"), text).unwrap();
        run(folder.path(), "check job.toml")
    };
    assert_says(
        check("checkpoint.store = 'state'\n[cluster]\netcd = ['http://etcd:2379']").unwrap(),
        &["is valid"],
    );
    assert_says(
        check("[cluster]\nplacement = 'pared'").unwrap_err(),
        &["job.toml, line 2", "`paired`"],
    );
    assert_says(check("[cluster]").unwrap_err(), &["needs `checkpoint.store`"]);
    assert_says(check("replication.standbys = 0").unwrap_err(), &["use mode `none`"]);
    assert_says(
        check("output.commit = 'replicated'\noperators.sums.mode = 'none'").unwrap_err(),
        &["`sums`", "mode `none`"],
    );
    assert!(!folder.path().join("state").exists());
}
