//! Running programs in a folder of their own.

#![allow(dead_code, reason = "each test target uses a part")]

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

pub use nix::sys::signal::Signal;
use serde_json::Value;
use standfast_examples::ledger::sample;

/// A folder to run programs in.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), text).unwrap();
    }

    pub fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.0.path()).args(arguments.split_whitespace());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// Writes three inputs for `ledger`, as `0.jsonl` to `2.jsonl`.
    pub fn with_payments(count: u32) -> Self {
        let scratch = Self::new();
        for input in 0..3 {
            let line = |payment| serde_json::to_string(&payment).unwrap() + "\n";
            scratch.write(
                &format!("{input}.jsonl"),
                sample(input, count).map(line).collect::<String>(),
            );
        }
        scratch
    }

    pub fn report(&self) -> Value {
        serde_json::from_slice(&std::fs::read(self.path("report.json")).unwrap()).unwrap()
    }

    /// The files in and below `folder` that have this extension.
    pub fn files(&self, folder: impl AsRef<std::path::Path>, extension: &str) -> Vec<PathBuf> {
        let entries = std::fs::read_dir(self.0.path().join(folder)).into_iter().flatten();
        let within = |path: PathBuf| match path.is_dir() {
            true => self.files(path, extension),
            false => {
                Vec::from_iter(path.extension().is_some_and(|it| it == extension).then_some(path))
            }
        };
        entries.flat_map(|entry| within(entry.unwrap().path())).collect()
    }

    /// The lines of the finished files in `out`, sorted.
    pub fn published(&self) -> Vec<String> {
        let files = self.files("out", "jsonl").into_iter();
        sorted_lines(&files.map(|file| std::fs::read_to_string(file).unwrap()).collect::<String>())
    }
}

pub fn sorted_lines(text: &str) -> Vec<String> {
    let mut lines: Vec<_> = text.lines().map(String::from).collect();
    lines.sort();
    lines
}

/// Standard output, if the program succeeded.
#[track_caller]
pub fn succeeded(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "the test is stuck");
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub fn signal(child: &Child, signal: Signal) {
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(child.id() as i32), signal).unwrap();
}

pub fn terminate(child: Child) -> Output {
    signal(&child, Signal::SIGTERM);
    child.wait_with_output().unwrap()
}

/// The status and the body, if the server answers in time.
pub fn http(
    address: &str,
    line: &str,
    headers: &str,
    body: &str,
    patience: Duration,
) -> Option<(u16, String)> {
    let mut stream = TcpStream::connect_timeout(&address.parse().unwrap(), patience).ok()?;
    stream.set_read_timeout(Some(patience)).unwrap();
    let head =
        format!("{line} HTTP/1.0\r\nHost: {address}\r\n{headers}Content-Length: {}", body.len());
    stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).ok()?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).ok()?;
    Some((answer.get(9..12)?.parse().ok()?, answer.split_once("\r\n\r\n")?.1.to_owned()))
}
