//! Which windows a time is in.

use std::ops::Range;
use std::time::Duration;

use crate::base::calendar::{Period, Zone};
use crate::base::error::{Result, fail};
use crate::base::time::{Timestamp, millis};

/// Windows of a fixed size, counted from 1970, or of the calendar. Each holds the times `start..end`.
///
/// ```
/// # use standfast::{Config, IterSource, Job, Timestamp, Watermarks, Window, Zone, block_on};
/// # let job = Job::new("example");
/// let berlin: Zone = "Europe/Berlin".parse()?;
/// let days = job
///     .source("sales", IterSource::new(["2024-03-31T12:00:00Z".parse::<Timestamp>()?]))
///     .event_time(Watermarks::ordered(), |time| *time)
///     .key_by(|_| ())
///     .window(Window::days(berlin))
///     .aggregate("days", |sales: &mut u32, _| *sales += 1)
///     .map(move |day| [day.start, day.end].map(|time| berlin.local(time)))
///     .output("bounds");
/// # let _running = block_on(job.start(Config::new()))?;
/// let short_day = ["2024-03-31T00:00:00+01:00", "2024-04-01T00:00:00+02:00"];
/// assert_eq!(block_on(days.into_vec())?, [short_day]);
/// # Ok::<(), standfast::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Fixed(Fixed),
    Calendar(Period, Zone),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fixed {
    pub(super) size: Duration,
    slide: Duration,
}

impl Window {
    /// Windows that follow each other without overlap.
    pub fn tumbling(size: Duration) -> Self {
        Self::sliding(size, size)
    }

    /// A window of `size` that starts every `slide`. A record may be in at most 10,000.
    pub fn sliding(size: Duration, slide: Duration) -> Self {
        Self(Kind::Fixed(Fixed { size, slide }))
    }

    /// From each midnight in `zone` to the next, which may be 23 or 25 hours later.
    pub fn days(zone: Zone) -> Self {
        Self(Kind::Calendar(Period::Day, zone))
    }

    /// From the start of each Monday in `zone` to that of the next.
    pub fn weeks(zone: Zone) -> Self {
        Self(Kind::Calendar(Period::Week, zone))
    }

    /// The months of the calendar in `zone`.
    pub fn months(zone: Zone) -> Self {
        Self(Kind::Calendar(Period::Month, zone))
    }

    pub(crate) fn check(self) -> Result<()> {
        let Kind::Fixed(Fixed { size, slide }) = self.0 else { return Ok(()) };
        let (size, slide) = (millis(size), millis(slide));
        if slide == 0 || slide > size || size / slide > 10_000 {
            fail!(
                Graph,
                "a window's slide must be at least 1 ms, and from 1/10,000 of its size to all of it"
            );
        }
        Ok(())
    }

    /// This text is stored, in signatures.
    pub(crate) fn describe(self) -> String {
        match self.0 {
            Kind::Fixed(Fixed { size, slide }) => {
                format!("windows of {} ms that start every {} ms", millis(size), millis(slide))
            }
            Kind::Calendar(Period::Day, zone) => format!("days in {zone}"),
            Kind::Calendar(Period::Week, zone) => format!("weeks in {zone}"),
            Kind::Calendar(Period::Month, zone) => format!("months in {zone}"),
        }
    }

    /// Itself, if its windows overlap.
    pub(crate) fn overlapping(self) -> Option<Fixed> {
        let Kind::Fixed(fixed) = self.0 else { return None };
        (millis(fixed.slide) < millis(fixed.size)).then_some(fixed)
    }

    /// The windows that hold `time`, earliest first.
    pub(crate) fn holding(self, time: Timestamp) -> impl Iterator<Item = Range<Timestamp>> {
        let first = match self.0 {
            Kind::Fixed(fixed) => fixed.ending_at(fixed.end_after(time)),
            Kind::Calendar(period, zone) => period.around(time, zone),
        };
        let overlapping = self.overlapping().map(|fixed| (fixed, fixed.last_end(time)));
        std::iter::successors(Some(first), move |window| {
            let (fixed, _) = overlapping.filter(|&(_, last)| window.end < last)?;
            Some(fixed.ending_at(window.end + fixed.slide))
        })
    }
}

impl Fixed {
    /// The greatest multiple of the slide that is at most `time - before`, plus `after`.
    fn round(self, time: Timestamp, before: Duration, after: [Duration; 2]) -> Timestamp {
        let wide = |span| i128::from(millis(span));
        let (time, slide) = (i128::from(time.as_millis()) - wide(before), wide(self.slide));
        let rounded = time.div_euclid(slide) * slide + wide(after[0]) + wide(after[1]);
        Timestamp::from_millis(rounded.try_into().unwrap_or(i64::MAX))
    }

    /// The first end of a window after `time`.
    pub(super) fn end_after(self, time: Timestamp) -> Timestamp {
        self.round(time, self.size, [self.slide, self.size])
    }

    /// The end of the last window that holds `time`.
    pub(super) fn last_end(self, time: Timestamp) -> Timestamp {
        self.round(time, Duration::ZERO, [Duration::ZERO, self.size])
    }

    /// The first moment after `time` at which a window starts or ends.
    pub(super) fn slice_end(self, time: Timestamp) -> Timestamp {
        self.end_after(time).min(self.round(time, Duration::ZERO, [self.slide, Duration::ZERO]))
    }

    pub(super) fn ending_at(self, end: Timestamp) -> Range<Timestamp> {
        end - self.size..end
    }
}
