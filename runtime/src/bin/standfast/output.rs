//! What the command shows.

use std::io::{self, Write};
use std::time::{Duration, Instant};

pub(crate) type Failure = Box<dyn std::error::Error>;

/// A job's data may be in `text`, and must not steer the terminal. In JSON the escapes mean the same.
pub(crate) fn plain(text: &str) -> String {
    let escape =
        |it: char| if it.is_control() { format!("\\u{:04x}", it as u32) } else { it.into() };
    text.chars().map(escape).collect()
}

/// Tells of long work, on standard error.
pub(crate) struct Progress(Instant);

impl Progress {
    pub(crate) fn new() -> Self {
        Self(Instant::now())
    }

    pub(crate) fn now(&mut self, step: &str) {
        self.0 = Instant::now();
        let _ = writeln!(io::stderr(), "{}", plain(step));
    }

    pub(crate) fn now_and_then(&mut self, step: &str) {
        if self.0.elapsed() >= Duration::from_secs(1) {
            self.now(step);
        }
    }
}
