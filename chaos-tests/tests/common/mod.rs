//! Running the `standfast-chaos` command.

use std::process::Command;

use serde_json::Value;

/// The exit status, all that was printed, and its last line as JSON.
pub fn chaos(arguments: &[&str]) -> (bool, String, Value) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_standfast-chaos"));
    let output = command.args(arguments).arg("--json").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let last = serde_json::from_str(text.lines().last().unwrap_or("")).unwrap_or_default();
    (output.status.success(), text + &String::from_utf8_lossy(&output.stderr), last)
}
