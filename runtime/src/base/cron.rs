//! Cron rules. The crates for them each bring a second library of dates, with the machine's time zones.

use jiff::ToSpan;
use jiff::civil::Date;
use serde::{Deserialize, Serialize};

use super::calendar::Zone;
use super::error::{Result, excerpt, fail};
use super::time::Timestamp;

/// There can be eight years between two leap days.
const MOST_DAYS: usize = 9 * 366;

/// The times that a cron rule names, in a time zone.
///
/// A rule has five fields: minute, hour, day of the month, month and day of the week. Each is `*`, a
/// value, a range like `MON-FRI`, either with a step like `*/15`, or a list of those. Sunday is 0 or 7. If
/// both kinds of day are restricted, either will do.
///
/// A time that the clocks skip comes an hour later. One that they show twice comes only the first time.
///
/// ```
/// let mornings = standfast::Cron::new("30 9 * * MON-FRI", "Europe/Paris".parse()?)?;
/// let saturday = "2027-01-02T12:00:00Z".parse()?;
/// assert_eq!(mornings.after(saturday), Some("2027-01-04T08:30:00Z".parse()?));
/// # Ok::<(), standfast::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cron {
    /// Each field has a bit for each value.
    minutes: u64,
    hours: u64,
    days: u64,
    months: u64,
    weekdays: u64,
    either_day: bool,
    zone: String,
}

/// A field's name, its least and greatest value, and the names of its values from the least on.
type Field = (&'static str, u64, u64, &'static str);

const FIELDS: [Field; 5] = [
    ("minute", 0, 59, ""),
    ("hour", 0, 23, ""),
    ("day of the month", 1, 31, ""),
    ("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    ("day of the week", 0, 7, "sun mon tue wed thu fri sat"),
];

fn parse_field(text: &str, (_, least, most, names): Field) -> Option<u64> {
    let value = |text: &str| {
        let named = names.split_whitespace().position(|name| name.eq_ignore_ascii_case(text));
        let value = named.map(|place| least + place as u64).or_else(|| text.parse().ok());
        value.filter(|value| (least..=most).contains(value))
    };
    text.split(',').try_fold(0, |bits, item| {
        let (range, step) =
            item.split_once('/').map_or((item, None), |(range, step)| (range, Some(step)));
        let (first, last) = match range.split_once('-') {
            _ if range == "*" => (least, most),
            // A range of days may end on Sunday.
            Some((first, last)) if most == 7 && value(last)? == 0 && value(first)? > 0 => {
                (value(first)?, 7)
            }
            Some((first, last)) => (value(first)?, value(last)?),
            None => (value(range)?, if step.is_some() { most } else { value(range)? }),
        };
        let step = step.map_or(Some(1), |step| step.parse().ok().filter(|&step| step > 0))?;
        (first <= last).then(|| (first..=last).step_by(step).fold(bits, |bits, it| bits | 1 << it))
    })
}

impl Cron {
    /// Reads `rule`.
    ///
    /// # Errors
    /// If it is no rule, or names a day that never comes.
    pub fn new(rule: &str, zone: Zone) -> Result<Self> {
        let (texts, shown) = (Vec::from_iter(rule.split_whitespace().take(6)), excerpt(rule, 100));
        if texts.len() != FIELDS.len() {
            fail!(Config, "the cron rule `{shown}` must have five fields, like `30 9 * * MON-FRI`");
        }
        let mut bits = [0; 5];
        for ((bits, text), field @ (name, least, most, _)) in
            bits.iter_mut().zip(&texts).zip(FIELDS)
        {
            match parse_field(text, field) {
                Some(parsed) => *bits = parsed,
                None => fail!(
                    Config,
                    "the {name} in the cron rule `{shown}` is not `*`, or values from {least} to {most}"
                ),
            }
        }
        let [minutes, hours, days, months, weekdays] = bits;
        let either_day = !texts[2].starts_with('*') && !texts[4].starts_with('*');
        let weekdays = weekdays | weekdays >> 7;
        let cron =
            Self { minutes, hours, days, months, weekdays, either_day, zone: zone.to_string() };
        let mut dates = Date::constant(2000, 1, 1).series(1.day()).take(28 * 366);
        if !dates.any(|date| cron.has_date(date)) {
            fail!(Config, "the cron rule `{shown}` names a day that never comes");
        }
        Ok(cron)
    }

    fn has_date(&self, date: Date) -> bool {
        let has = |bits: u64, value: i8| bits >> value & 1 == 1;
        let (day, weekday) = (
            has(self.days, date.day()),
            has(self.weekdays, date.weekday().to_sunday_zero_offset()),
        );
        has(self.months, date.month())
            && if self.either_day { day || weekday } else { day && weekday }
    }

    /// The first of its times that is later than `time`, within the calendar.
    pub fn after(&self, time: Timestamp) -> Option<Timestamp> {
        let rules = self.zone.parse::<Zone>().ok()?.rules();
        let local = rules.to_datetime(jiff::Timestamp::from_millisecond(time.as_millis()).ok()?);
        let values = |bits: u64| (0..60i8).filter(move |value| bits >> value & 1 == 1);
        let times_on = |date: Date| {
            values(self.hours).flat_map(move |hour| {
                values(self.minutes).map(move |minute| date.at(hour, minute, 0, 0))
            })
        };
        let dates =
            local.date().series(1.day()).take(4 * MOST_DAYS).filter(|&date| self.has_date(date));
        // A time that the clocks have just skipped is still to come.
        let near = dates.flat_map(times_on).filter(|&it| it >= local.saturating_sub(2.hours()));
        let mut times = near.filter_map(|it| rules.to_timestamp(it).ok());
        times
            .find(|it| it.as_millisecond() > time.as_millis())
            .map(|it| Timestamp::from_millis(it.as_millisecond()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_follow_the_rule_and_the_clocks_of_its_zone() {
        for (rule, after, times) in [
            ("*/20 9-10 * * *", "2027-01-01T15:30Z", ["2027-01-01T15:40Z", "2027-01-02T14:00Z"]),
            ("0 0 29 FEB *", "2027-01-01T00:00Z", ["2028-02-29T05:00Z", "2032-02-29T05:00Z"]),
            ("0 12 13 * fri", "2027-01-08T18:00Z", ["2027-01-13T17:00Z", "2027-01-15T17:00Z"]),
            ("0 12 * * Sat-Sun", "2027-01-01T00:00Z", ["2027-01-02T17:00Z", "2027-01-03T17:00Z"]),
            // The clocks skip 02:30, and then show 01:30 twice.
            ("30 2 * * *", "2027-03-14T07:10Z", ["2027-03-14T07:30Z", "2027-03-15T06:30Z"]),
            ("30 1 * * *", "2027-11-07T00:00Z", ["2027-11-07T05:30Z", "2027-11-08T06:30Z"]),
        ] {
            let cron = Cron::new(rule, "America/New_York".parse().unwrap()).unwrap();
            let found = std::iter::successors(after.parse().ok(), |&time| cron.after(time));
            assert_eq!(
                Vec::from_iter(found.skip(1).take(2)),
                times.map(|it| it.parse().unwrap()),
                "{rule}"
            );
        }
    }

    #[test]
    fn a_bad_rule_is_explained() {
        for (rule, says) in [
            ("0 9 * * * *", "five fields"),
            ("60 * * * *", "minute"),
            ("* 5-1 * * *", "hour"),
            ("*/0 * * * *", "minute"),
            ("* * * * funday", "day of the week"),
            ("0 0 30 2 *", "never comes"),
        ] {
            let error = Cron::new(rule, "UTC".parse().unwrap()).unwrap_err().to_string();
            assert!(error.contains(says), "{error}");
        }
    }
}
