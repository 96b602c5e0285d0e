//! Points in event time and processing time.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::SignedDuration;
use jiff::civil::DateTime;
use jiff::fmt::temporal::Pieces;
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

    fn civil(self) -> Option<DateTime> {
        civil_time(i128::from(self.0) * 1_000_000)
    }

    pub(crate) fn to_time(self) -> Time {
        Time(self.0.max(0).unsigned_abs().saturating_mul(1_000_000))
    }
}

/// The time of day for a job's operators. Timeouts run on a steady clock, which was set at the start.
/// This is that clock, with every correction since.
#[derive(Debug, Default)]
pub(crate) struct WallClock {
    ahead_ms: AtomicI64,
}

impl WallClock {
    /// Its reading when the steady clock shows `now`.
    pub(crate) fn at(&self, now: Time) -> Timestamp {
        Timestamp(Timestamp::of(now).0.saturating_add(self.ahead_ms.load(Relaxed)))
    }

    /// What the steady clock will show when this one reaches `time`.
    pub(crate) fn when(&self, time: Timestamp) -> Time {
        Timestamp(time.0.saturating_sub(self.ahead_ms.load(Relaxed))).to_time()
    }

    pub(crate) fn set(&self, now: Time, reading: Timestamp) {
        self.ahead_ms.store(reading.0.saturating_sub(Timestamp::of(now).0), Relaxed);
    }
}

const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);

/// The nanoseconds since 1970 of a time in RFC 3339. It is read in pieces, as that crate's own timestamps
/// end a day before the last date, which warehouses use for "still valid".
pub(crate) fn parse_nanos(text: &str) -> Option<i128> {
    let text = text.trim();
    let respelt;
    let pieces = match Pieces::parse(text) {
        Ok(pieces) => pieces,
        Err(_) => {
            respelt = respell(text)?;
            Pieces::parse(&respelt).ok()?
        }
    };
    let time = pieces.date().to_datetime(pieces.time().unwrap_or_default());
    let offset = pieces.to_numeric_offset().map_or(0, |it| it.seconds());
    Some((time.duration_since(EPOCH) - SignedDuration::from_secs(offset.into())).as_nanos())
}

/// The date and time in UTC so many nanoseconds after 1970, within the years -9999 to 9999.
pub(crate) fn civil_time(nanos: i128) -> Option<DateTime> {
    let (seconds, nanos) = (nanos.div_euclid(1_000_000_000), nanos.rem_euclid(1_000_000_000));
    EPOCH.checked_add(SignedDuration::new(seconds.try_into().ok()?, nanos as i32)).ok()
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

/// `text` with its date in ISO 8601, if it begins with a spelling that can mean only one day.
fn respell(text: &str) -> Option<String> {
    const SPELLINGS: [&str; 7] =
        ["%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"];
    SPELLINGS.iter().find_map(|spelling| {
        let (parts, length) =
            jiff::fmt::strtime::BrokenDownTime::parse_prefix(spelling, text).ok()?;
        let date = parts.to_date().ok().filter(|date| date.year() >= 1000)?;
        Some(format!("{date}{}", text.get(length..)?))
    })
}

/// Reads RFC 3339. A space may stand for the `T`, and a time without an offset is UTC.
/// The date may also be spelt like `2026/03/14`, `14.03.2026`, `14 Mar 2026` or `March 14, 2026`.
impl FromStr for Timestamp {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match parse_nanos(text) {
            Some(nanos) => Ok(Self(nanos.div_euclid(1_000_000) as i64)),
            None => fail!(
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
        match self.civil() {
            Some(time) => write!(f, "{time}Z"),
            None => write!(f, "{} ms", self.0),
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
        match serializer.is_human_readable() && self.civil().is_some() {
            true => serializer.collect_str(self),
            false => serializer.serialize_i64(self.0),
        }
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match deserializer.is_human_readable() {
            true => deserializer.deserialize_any(EitherForm),
            false => i64::deserialize(deserializer).map(Self),
        }
    }
}

/// Reads a [`Timestamp`] from text or from a number.
pub(crate) struct EitherForm;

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
    fn the_last_day_of_the_calendar_is_a_time_like_any_other() {
        let end: Timestamp = "9999-12-31 00:00:00".parse().unwrap();
        assert_eq!(end.as_millis(), 253_402_214_400_000);
        assert_eq!(serde_json::json!(end), "9999-12-31T00:00:00Z");
        let last: Timestamp = "9999-12-31T23:59:59.999999+01:00".parse().unwrap();
        assert_eq!(last.to_string(), "9999-12-31T22:59:59.999Z");
        assert_eq!("0001-01-01".parse::<Timestamp>().unwrap().as_millis(), -62_135_596_800_000);
    }

    #[test]
    fn a_date_may_be_spelt_in_any_way_that_can_mean_only_one_day() {
        for date in
            ["2026/3/4", "04.03.2026", "4 Mar 2026", "4 march 2026", "04-MAR-2026", "March 4, 2026"]
        {
            let read = |text: &str| text.parse::<Timestamp>().unwrap().to_string();
            assert_eq!(read(date), "2026-03-04T00:00:00Z");
            assert_eq!(read(&format!("{date} 09:30")), "2026-03-04T09:30:00Z");
        }
        for unclear in ["04/03/2026", "26/03/04", "04.03.26", "4 Mar 20260"] {
            assert!(unclear.parse::<Timestamp>().is_err(), "{unclear}");
        }
    }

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
