//! The example programs, run as their users run them, and checked against independent answers.

mod airlines;
mod bank;
#[path = "../common/mod.rs"]
mod common;
mod flights;
mod ledger;
mod nexmark;
mod shop;
mod web;

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;

use self::common::*;

fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("data").join(name)
}

/// A program that serves HTTP. It is killed when this is dropped.
struct Served {
    child: std::process::Child,
    address: String,
}

impl Served {
    fn start(scratch: &Scratch, program: &str, flags: &str) -> Self {
        let mut child =
            scratch.command(program, &format!("--listen 127.0.0.1:0 {flags}")).spawn().unwrap();
        let line = BufReader::new(child.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        Self { child, address: line.strip_prefix("listening on ").unwrap().to_owned() }
    }

    fn send(&self, line: &str, headers: &str, body: &str) -> (u16, Value) {
        let (status, body) =
            http(&self.address, line, headers, body, Duration::from_secs(120)).unwrap();
        (status, serde_json::from_str(&body).unwrap_or(body.into()))
    }

    fn get(&self, path: &str) -> (u16, Value) {
        self.send(&format!("GET {path}"), "", "")
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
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
