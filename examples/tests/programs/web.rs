//! The web service, with its primaries being killed.

use std::io::{BufRead, BufReader};

use crate::*;

fn request(address: &str, method: &str, body: &str) -> String {
    let (line, headers) =
        (format!("{method} /totals/ada%20l"), "content-type: application/json\r\n");
    let (status, body) = http(address, &line, headers, body, Duration::from_secs(120)).unwrap();
    assert!(status < 300, "{status}: {body}");
    body
}

#[test]
fn totals_are_live_and_exact_through_failovers_and_a_restart() {
    let (scratch, mut total) = (Scratch::new(), 0);
    for _ in 0..2 {
        let mut command =
            scratch.command(env!("CARGO_BIN_EXE_web"), "--listen 127.0.0.1:0 --kill-every 10ms");
        let mut server = command.env("STANDFAST_CHECKPOINT_STORE", "store").spawn().unwrap();
        let first_line =
            BufReader::new(server.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        let address = first_line.strip_prefix("listening on ").unwrap();
        let mut failovers = BufReader::new(server.stderr.take().unwrap()).lines();
        for amount in 1..=30 {
            request(address, "POST", &amount.to_string());
            total += amount;
            assert!(failovers.next().unwrap().unwrap().contains("failed over"));
            until(|| request(address, "GET", "") == total.to_string());
        }
        request(address, "POST", "1000");
        total += 1000;
        succeeded(terminate(server));
    }
}
