//! Points in event time and processing time.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use standfast_replication::Time;

use crate::base::error::{Error, excerpt, fail};

/// Milliseconds since 1970, UTC. Arithmetic saturates.
///
/// In JSON and the like it is written as RFC 3339, and read from that or from milliseconds.
///
/// ```
/// use std::time::Duration;
/// use standfast::Timestamp;
///
/// let noon: Timestamp = "2013-01-01T12:00:00Z".parse()?;
/// assert_eq!((noon + Duration::from_secs(90)).to_string(), "2013-01-01T12:01:30Z");
/// # Ok::<(), standfast::Error>(())
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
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

impl Serialize for Timestamp {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let readable = serializer.is_human_readable();
        match readable.then(|| jiff::Timestamp::from_millisecond(self.0).ok()).flatten() {
            Some(time) => serializer.collect_str(&time),
            None => serializer.serialize_i64(self.0),
        }
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match deserializer.is_human_readable() {
            #[cfg(feature = "parquet")]
            true if traced::IS_ON.get() => {
                traced::Marked::deserialize(deserializer).map(|it| Self(it.millis))
            }
            true => deserializer.deserialize_any(EitherForm),
            false => i64::deserialize(deserializer).map(Self),
        }
    }
}

/// Where a schema is made of what a type asks to read, a time would look like any value, or like
/// any number. So there it asks for a struct with this one field.
#[cfg(feature = "parquet")]
pub(crate) mod traced {
    use std::cell::Cell;

    pub(crate) const FIELD: &str = "#timestamp";

    #[derive(serde::Deserialize)]
    pub(super) struct Marked {
        #[serde(rename = "#timestamp")]
        pub(super) millis: i64,
    }

    thread_local!(pub(super) static IS_ON: Cell<bool> = const { Cell::new(false) });

    pub(crate) fn during<R>(tracing: impl FnOnce() -> R) -> Result<R, String> {
        IS_ON.set(true);
        let outcome = crate::base::error::contain(tracing);
        IS_ON.set(false);
        outcome.map_err(|panic| panic.to_string())
    }
}

struct EitherForm;

impl de::Visitor<'_> for EitherForm {
    type Value = Timestamp;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a time like 2013-01-31T09:00:00Z, or milliseconds since 1970")
    }

    fn visit_i64<E>(self, millis: i64) -> Result<Timestamp, E> {
        Ok(Timestamp(millis))
    }

    fn visit_u64<E: de::Error>(self, millis: u64) -> Result<Timestamp, E> {
        millis.try_into().map(Timestamp).map_err(E::custom)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Timestamp, E> {
        text.parse().map_err(E::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_has_a_readable_time_and_takes_either_form() {
        let time = Timestamp(1_500);
        assert_eq!(
            serde_json::json!([time, Timestamp::MIN]).to_string(),
            r#"["1970-01-01T00:00:01.5Z",-9223372036854775808]"#
        );
        assert_eq!(
            serde_json::from_str::<[Timestamp; 2]>(r#"["1970-01-01 00:00:01.5", 1500]"#).unwrap(),
            [time; 2]
        );
        assert_eq!(
            crate::base::codec::encode(&time).unwrap(),
            crate::base::codec::encode(&1500).unwrap()
        );
    }
}
