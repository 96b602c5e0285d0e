//! When to try again.

use std::time::Duration;

use crate::Time;

const FIRST: Duration = Duration::from_millis(5);
const LONGEST: Duration = Duration::from_secs(1);

/// A wait that doubles with each failure in a row. The default has seen no failure.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    since: Option<Time>,
    until: Time,
    wait: Duration,
}

impl Backoff {
    /// Notes a failure, and returns how long failures have gone on.
    pub fn fail(&mut self, now: Time) -> Duration {
        self.wait = (self.wait * 2).clamp(FIRST, LONGEST);
        self.until = now + self.wait;
        now - *self.since.get_or_insert(now)
    }

    /// Whether the last attempt failed.
    pub fn is_failing(&self) -> bool {
        self.since.is_some()
    }

    /// The end of the wait, if it still lies ahead.
    pub fn deadline(&self, now: Time) -> Option<Time> {
        (now < self.until).then_some(self.until)
    }

    /// Whether the next attempt may start.
    pub fn is_over(&self, now: Time) -> bool {
        self.until <= now
    }
}
