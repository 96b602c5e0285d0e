//! What the file sink and the store ask of the kernel, as `strace` sees it.

use crate::support::*;

#[test]
fn case_58_new_folders_are_synced_into_their_parents_before_anything_is_published() {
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
