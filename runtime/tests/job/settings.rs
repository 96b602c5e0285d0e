//! Settings are refused with their line, and the nearest valid choice.

use standfast::{Config, ErrorKind};

use crate::support::*;

async fn refusal(toml: &str) -> standfast::Error {
    let error = match Config::from_toml(toml) {
        Ok(config) => chain_job(&Tap::default(), &Vault::new()).start(config).await.unwrap_err(),
        Err(error) => error,
    };
    assert_eq!(error.kind(), ErrorKind::Config, "{error}");
    error
}

#[tokio::test]
async fn mistakes_are_named() {
    let cases: [(&str, &[&str]); 15] = [
        ("paralelism = 2", &["line 1", "did you mean `parallelism`"]),
        ("\n[replication]\nmode = 'pasive'", &["line 3", "did you mean `passive`"]),
        ("[replication]\nstandby = 1", &["line 2", "`replication.standbys`"]),
        ("[checkpoints]", &["line 1", "did you mean `checkpoint`"]),
        ("\n\n[operators.chian]\nmode = 'active'", &["line 3", "did you mean `chain`"]),
        ("[operators.chain]\nmod = 'active'", &["line 2", "did you mean `mode`"]),
        ("[checkpoint]\ninterval = 5", &["line 2", "unit"]),
        ("parallelism = 0", &["line 1", "from 1 to 256"]),
        ("parallelism = -1", &["line 1", "whole number"]),
        ("parallelism = [1]", &["line 1", "array"]),
        ("parallelism = \n", &["line 1"]),
        ("[operators.numbers]\nparallelism = 2", &["`numbers`", "cannot be split"]),
        ("replication.mode = 'none'\noutput.commit = 'replicated'", &["replicated", "`numbers`"]),
        ("replication.standbys = 0", &["use mode `none`"]),
        ("threads = 1", &["need 2 threads"]),
    ];
    for (toml, parts) in cases {
        assert_says(refusal(toml).await, parts);
    }
    assert_says(refusal(&format!("a = {}", "[".repeat(100_000))).await, &["line 1"]);
}

#[tokio::test]
async fn a_file_with_a_byte_order_mark_and_windows_line_ends_sets_modes_for_each_operator() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text =
        "\u{feff}parallelism = 2\r\n[operators.chain]\r\nmode = \"none\"\r\nparallelism = 3\r\n";
    std::fs::write(&file, text).unwrap();
    let running = chain_job(&Tap::default(), &Vault::new())
        .start(Config::from_file(&file).unwrap())
        .await
        .unwrap();
    assert_eq!(running.tasks().await.unwrap().len(), 7);
    running.faults().kill_primary("numbers").await.unwrap();
    running.faults().kill_primary(("chain", 2)).await.unwrap();
    assert_eq!((running.report().failovers, running.report().rollbacks), (1, 1));
}

#[test]
fn a_choice_may_be_in_any_case_and_a_count_may_end_in_zeros() {
    let read = |toml| format!("{:?}", Config::from_toml(toml).unwrap());
    let clean = read("parallelism = 2\nfuse = false\nreplication.mode = 'upstream-backup'");
    assert_eq!(
        read("parallelism = 2.0\nfuse = 'False'\nreplication.mode = 'UPSTREAM_BACKUP'"),
        clean
    );
    assert!(Config::from_toml("parallelism = 2.5").is_err());
}

#[test]
fn an_item_of_a_list_keeps_its_comma() {
    let parsed = Config::from_toml("checkpoint.drop_state = ['a, b', 'c']").unwrap();
    assert_eq!(
        format!("{parsed:?}"),
        format!("{:?}", Config::new().drop_state("a, b").drop_state("c"))
    );
}
