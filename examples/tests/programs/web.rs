//! The web service, with its primaries being killed.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use crate::*;

fn request(address: &str, method: &str, body: &str) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    let head = "host: test\r\nconnection: close\r\ncontent-type: application/json";
    let length = body.len();
    let text = format!(
        "{method} /totals/ada%20l HTTP/1.1\r\n{head}\r\ncontent-length: {length}\r\n\r\n{body}"
    );
    stream.write_all(text.as_bytes()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    assert!(response.starts_with("HTTP/1.1 20"), "{response}");
    response.rsplit("\r\n").next().unwrap().to_owned()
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
