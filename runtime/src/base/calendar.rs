//! Days, weeks and months, as they are in a time zone.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use jiff::ToSpan;
use jiff::civil::Date;
use jiff::tz::{TimeZone, TimeZoneDatabase};
use parking_lot::Mutex;

use super::error::{Error, excerpt, fail, suggest};
use super::time::Timestamp;

/// A time zone, parsed from its IANA name. The rules are built into the library, so that all nodes
/// agree.
///
/// ```
/// let new_york: standfast::Zone = "America/New_York".parse()?;
/// let time = "2013-01-02T03:00:00Z".parse()?;
/// assert_eq!(new_york.date(time), "2013-01-01");
/// assert_eq!(new_york.local(time), "2013-01-01T22:00:00-05:00");
/// # Ok::<(), standfast::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Zone(&'static TimeZone);

/// The zones that have been named. There are about 600 in all.
static ZONES: Mutex<BTreeMap<String, Zone>> = Mutex::new(BTreeMap::new());

impl FromStr for Zone {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let database = TimeZoneDatabase::bundled();
        let Some(rules) = database.get(name.trim()).ok().filter(|it| !it.is_unknown()) else {
            let nearest = suggest(name, database.available().map(|it| it.to_string()));
            fail!(
                Config,
                "`{}` is not a time zone like `Europe/Paris`{nearest}",
                excerpt(name, 60)
            );
        };
        let name = rules.iana_name().unwrap_or("UTC").to_owned();
        Ok(*ZONES.lock().entry(name).or_insert_with(|| Self(Box::leak(Box::new(rules)))))
    }
}

impl Zone {
    /// The local date at `time`, like `2013-01-31`.
    pub fn date(self, time: Timestamp) -> String {
        self.date_at(time).map_or_else(|| time.to_string(), |date| date.to_string())
    }

    /// The local time as RFC 3339, like `2013-01-31T09:00:00-05:00`.
    pub fn local(self, time: Timestamp) -> String {
        match jiff::Timestamp::from_millisecond(time.as_millis()) {
            Ok(time) => time.display_with_offset(self.0.to_offset(time)).to_string(),
            Err(_) => time.to_string(),
        }
    }

    pub(super) fn rules(self) -> &'static TimeZone {
        self.0
    }

    fn date_at(self, time: Timestamp) -> Option<Date> {
        Some(self.0.to_datetime(jiff::Timestamp::from_millisecond(time.as_millis()).ok()?).date())
    }

    /// The first moment of `date`, even if clocks skip its midnight or have it twice.
    fn start_of(self, date: Date) -> Option<Timestamp> {
        let start = self.0.to_timestamp(date.into()).ok()?;
        Some(Timestamp::from_millis(start.as_millisecond()))
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.iana_name().unwrap_or("UTC"))
    }
}

impl fmt::Debug for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Period {
    Day,
    /// From Monday on.
    Week,
    Month,
}

impl Period {
    /// The period that holds `time`. All before the year -9000 is one period, as is all after 9000.
    pub(crate) fn around(self, time: Timestamp, zone: Zone) -> Range<Timestamp> {
        const YEAR_MS: i64 = 31_556_952_000;
        let [first, last] =
            [-9000, 9000].map(|year| Timestamp::from_millis((year - 1970) * YEAR_MS));
        match self.find(time.clamp(first, last), zone) {
            Some(period) if time < period.start => Timestamp::MIN..period.start,
            Some(period) if time >= period.end => period.end..Timestamp::MAX,
            period => period.unwrap_or(Timestamp::MIN..Timestamp::MAX),
        }
    }

    fn find(self, time: Timestamp, zone: Zone) -> Option<Range<Timestamp>> {
        let date = zone.date_at(time)?;
        let (first, step) = match self {
            Self::Day => (date, 1.day()),
            Self::Week => {
                (date.saturating_sub(date.weekday().to_monday_zero_offset().days()), 1.week())
            }
            Self::Month => (date.first_of_month(), 1.month()),
        };
        // Where clocks go back across midnight, the date of a later moment can be an earlier one.
        let mut starts = first.series(step).map_while(|date| zone.start_of(date));
        let mut period = starts.next()?..starts.next()?;
        while period.end <= time {
            period = period.end..starts.next()?;
        }
        Some(period)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_follow_the_clocks_of_their_zone() {
        for (zone, period, time, start, end) in [
            // Days of 23 and of 25 hours.
            (
                "America/New_York",
                Period::Day,
                "2013-03-10T12:00Z",
                "2013-03-10T05:00Z",
                "2013-03-11T04:00Z",
            ),
            (
                "america/new_york",
                Period::Day,
                "2013-11-04T04:30Z",
                "2013-11-03T04:00Z",
                "2013-11-04T05:00Z",
            ),
            // No midnight; back from 00:01 to 23:01; and a day that never was.
            (
                "America/Sao_Paulo",
                Period::Day,
                "2017-10-15T12:00Z",
                "2017-10-15T03:00Z",
                "2017-10-16T02:00Z",
            ),
            (
                "America/St_Johns",
                Period::Day,
                "2009-11-01T03:00Z",
                "2009-11-01T02:30Z",
                "2009-11-02T03:30Z",
            ),
            (
                "Pacific/Apia",
                Period::Day,
                "2011-12-30T09:00Z",
                "2011-12-29T10:00Z",
                "2011-12-30T10:00Z",
            ),
            (
                "Europe/Berlin",
                Period::Week,
                "2024-03-31T21:59Z",
                "2024-03-24T23:00Z",
                "2024-03-31T22:00Z",
            ),
            (
                "Asia/Kathmandu",
                Period::Month,
                "2024-02-29T18:14Z",
                "2024-01-31T18:15Z",
                "2024-02-29T18:15Z",
            ),
        ] {
            let [time, start, end] = [time, start, end].map(|it| it.parse::<Timestamp>().unwrap());
            assert_eq!(period.around(time, zone.parse().unwrap()), start..end, "{zone}");
        }
    }

    #[test]
    fn the_ends_of_time_are_in_a_period_and_a_wrong_name_is_explained() {
        let utc = "UTC".parse().unwrap();
        assert_eq!(Period::Month.around(Timestamp::MIN, utc).start, Timestamp::MIN);
        assert_eq!(Period::Day.around(Timestamp::MAX, utc).end, Timestamp::MAX);
        let error = "America/New York".parse::<Zone>().unwrap_err().to_string();
        assert!(error.contains("did you mean `America/New_York`"), "{error}");
    }
}
