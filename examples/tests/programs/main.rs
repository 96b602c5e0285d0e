//! The example programs, run as their users run them, and checked against independent answers.

mod flights;
mod ledger;
mod nexmark;
mod web;

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

/// A folder to run programs in.
struct Scratch(tempfile::TempDir);

impl Scratch {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), text).unwrap();
    }

    fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.0.path()).args(arguments.split_whitespace());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn report(&self) -> Value {
        serde_json::from_slice(&std::fs::read(self.path("report.json")).unwrap()).unwrap()
    }

    /// The lines of the finished files in `out`, sorted.
    fn published(&self) -> Vec<String> {
        let files =
            std::fs::read_dir(self.path("out")).into_iter().flatten().map(|it| it.unwrap().path());
        let files = files.filter(|file| file.extension().is_some_and(|it| it == "jsonl"));
        sorted_lines(&files.map(|file| std::fs::read_to_string(file).unwrap()).collect::<String>())
    }
}

fn sorted_lines(text: &str) -> Vec<String> {
    let mut lines: Vec<_> = text.lines().map(String::from).collect();
    lines.sort();
    lines
}

/// Standard output, if the program succeeded.
#[track_caller]
fn succeeded(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "the test is stuck");
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn terminate(child: Child) -> Output {
    let pid = nix::unistd::Pid::from_raw(child.id() as i32);
    nix::sys::signal::kill(pid, nix::sys::signal::SIGTERM).unwrap();
    child.wait_with_output().unwrap()
}

fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("data").join(name)
}

#[test]
fn the_benchmark_computes_what_a_plain_loop_does() {
    let splitmix64 = |i: u64| {
        let z = i.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        z ^ (z >> 31)
    };
    let mut sums = [0; 5000];
    let running_sum = |i: u64| {
        let sum = &mut sums[(splitmix64(i) % 5000) as usize];
        *sum += i % 1000;
        *sum
    };
    let checksum: u64 = (0..50_000).map(running_sum).sum();
    for mode in standfast::Mode::ALL {
        let scratch = Scratch::new();
        let mut bench =
            scratch.command(env!("CARGO_BIN_EXE_bench"), "keyed-sum --records 50000 --keys 5000");
        let printed =
            succeeded(bench.env("STANDFAST_REPLICATION_MODE", mode.to_string()).output().unwrap());
        assert_eq!(serde_json::from_str::<Value>(&printed).unwrap()["checksum"], checksum);
    }
}
