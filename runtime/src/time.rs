//! Points in event time and processing time.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use standfast_replication::Time;

use crate::error::{Error, excerpt, fail};

/// Milliseconds since 1970, UTC. Arithmetic saturates.
///
/// ```
/// use std::time::Duration;
/// use standfast::Timestamp;
///
/// let noon: Timestamp = "2013-01-01T12:00:00Z".parse()?;
/// assert_eq!((noon + Duration::from_secs(90)).to_string(), "2013-01-01T12:01:30Z");
/// # Ok::<(), standfast::Error>(())
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Timestamp(i64);

impl Timestamp {
    /// Before every time. It is the time of a record that has been given none.
    pub const MIN: Self = Self(i64::MIN);
    /// After every time. The watermark gets here at the end of input.
    pub const MAX: Self = Self(i64::MAX);

    /// The time this many milliseconds after 1970.
    pub const fn from_millis(millis: i64) -> Self {
        Self(millis)
    }

    /// Milliseconds since 1970.
    pub const fn as_millis(self) -> i64 {
        self.0
    }

    pub(crate) fn of(time: Time) -> Self {
        Self((time.0 / 1_000_000) as i64)
    }

    pub(crate) fn to_time(self) -> Time {
        Time(self.0.max(0).unsigned_abs().saturating_mul(1_000_000))
    }
}

pub(crate) fn millis(duration: Duration) -> i64 {
    i64::try_from(duration.as_millis()).unwrap_or(i64::MAX)
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(millis(duration)))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(millis(duration)))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        match time.duration_since(UNIX_EPOCH) {
            Ok(after) => Self(0) + after,
            Err(before) => Self(0) - before.duration(),
        }
    }
}

/// Reads RFC 3339. A space may stand for the `T`, and a time without an offset is UTC.
impl FromStr for Timestamp {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let trimmed = text.trim();
        let zoned = trimmed.parse::<jiff::Timestamp>();
        let parsed = zoned.or_else(|_| {
            jiff::tz::Offset::UTC.to_timestamp(trimmed.parse::<jiff::civil::DateTime>()?)
        });
        match parsed {
            Ok(time) => Ok(Self(time.as_millisecond())),
            Err(_) => fail!(
                Encoding,
                "{:?} is not a time; write it like 2013-01-31T09:00:00Z",
                excerpt(text, 60)
            ),
        }
    }
}

/// Writes RFC 3339, or plain milliseconds outside the years that it can express.
impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match jiff::Timestamp::from_millisecond(self.0) {
            Ok(time) => time.fmt(f),
            Err(_) => write!(f, "{} ms", self.0),
        }
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
