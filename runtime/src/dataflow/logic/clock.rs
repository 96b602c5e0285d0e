//! A task's event time: the least of its inputs' watermarks.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::base::time::Timestamp;
use crate::dataflow::flow::Mark;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Progress {
    watermark: Timestamp,
    idle: bool,
    ended: bool,
}

const START: Progress = Progress { watermark: Timestamp::MIN, idle: false, ended: false };

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct EventClock {
    inputs: Vec<Progress>,
    merged: Progress,
    /// What the task has told downstream.
    forwarded: Progress,
    groups: Range<usize>,
    /// After a restore: how far each key group had come under its old owner. A record that was
    /// late there must stay late here. Empty once the watermark has passed them all.
    floors: Vec<Timestamp>,
    /// The task's logic holds its time back to this. It follows from the logic's state.
    #[serde(skip)]
    ceiling: Option<Timestamp>,
}

impl EventClock {
    pub(crate) fn new(inputs: usize, groups: Range<usize>) -> Self {
        let inputs = vec![START; inputs];
        Self { inputs, merged: START, forwarded: START, groups, floors: Vec::new(), ceiling: None }
    }

    pub(crate) fn watermark(&self) -> Timestamp {
        self.capped(self.merged.watermark)
    }

    #[inline]
    fn capped(&self, time: Timestamp) -> Timestamp {
        self.ceiling.map_or(time, |ceiling| ceiling.min(time))
    }

    pub(crate) fn set_ceiling(&mut self, ceiling: Option<Timestamp>) {
        self.ceiling = ceiling;
    }

    pub(crate) fn have_ended(&self, channels: Range<usize>) -> bool {
        self.inputs[channels].iter().all(|input| input.ended)
    }

    /// The watermark, unless it is at either end of time.
    pub(crate) fn shown(&self) -> Option<Timestamp> {
        Some(self.watermark()).filter(|&time| Timestamp::MIN < time && time < Timestamp::MAX)
    }

    /// The watermark for a key group, which is worked out only if it matters.
    #[inline]
    pub(crate) fn watermark_of(&self, group: impl FnOnce() -> usize) -> Timestamp {
        self.capped(self.reached_by(group))
    }

    /// The same, as it would be without a ceiling.
    #[inline]
    pub(crate) fn reached_by(&self, group: impl FnOnce() -> usize) -> Timestamp {
        if self.floors.is_empty() {
            return self.merged.watermark;
        }
        let floor = self.floors.get(group().wrapping_sub(self.groups.start));
        floor.map_or(self.merged.watermark, |&floor| floor.max(self.merged.watermark))
    }

    pub(crate) fn furthest_floor(&self) -> Option<Timestamp> {
        self.floors.iter().map(|&floor| self.capped(floor)).max()
    }

    /// The input that holds the watermark back, and whether another is ahead of it.
    pub(crate) fn slowest(&self) -> Option<(usize, bool)> {
        let awaited = self.inputs.iter().enumerate().filter(|(_, it)| !it.ended && !it.idle);
        let (channel, slowest) = awaited.min_by_key(|(_, input)| input.watermark)?;
        Some((channel, self.inputs.iter().any(|input| input.watermark > slowest.watermark)))
    }

    /// Whether the end of input has been passed on.
    pub(crate) fn has_ended(&self) -> bool {
        self.forwarded.ended
    }

    /// Marks that would bring a fresh clock to where this one is.
    pub(crate) fn as_floors(&self) -> Vec<Mark> {
        let floor = |groups: Range<usize>, time| Mark::Floor {
            first: groups.start as u16,
            end: groups.end as u16,
            time,
        };
        let each = self.groups.clone().zip(&self.floors);
        let each = each.map(|(group, &time)| floor(group..group + 1, time));
        [floor(self.groups.clone(), self.watermark())].into_iter().chain(each).collect()
    }

    pub(crate) fn observe(&mut self, channel: usize, mark: Mark) {
        match (mark, self.inputs.get_mut(channel)) {
            (Mark::Floor { first, end, time }, _) => self.raise(first.into()..end.into(), time),
            (Mark::Watermark(time), Some(input)) => input.watermark = input.watermark.max(time),
            (Mark::Idle | Mark::Active, Some(input)) => input.idle = mark == Mark::Idle,
            (Mark::End, Some(input)) => input.ended = true,
            (_, None) => {}
        }
        self.merge();
    }

    fn raise(&mut self, groups: Range<usize>, time: Timestamp) {
        self.floors.resize(self.groups.len(), self.merged.watermark);
        let floors = self.groups.clone().zip(&mut self.floors);
        for (_, floor) in floors.filter(|(group, _)| groups.contains(group)) {
            *floor = time.max(*floor);
        }
    }

    fn merge(&mut self) {
        let open = || self.inputs.iter().filter(|input| !input.ended);
        let slowest = open().filter(|input| !input.idle).map(|input| input.watermark).min();
        // With all open inputs idle, the order in which they fell silent or ended must not matter.
        let furthest = open().next().and(self.inputs.iter().map(|input| input.watermark).max());
        let watermark = slowest.or(furthest).unwrap_or(Timestamp::MAX);
        let floor = self.floors.iter().copied().min().unwrap_or(Timestamp::MIN);
        self.merged = Progress {
            watermark: self.merged.watermark.max(watermark).max(floor),
            idle: slowest.is_none(),
            ended: furthest.is_none(),
        };
        if self.floors.iter().all(|&floor| floor <= self.merged.watermark) {
            self.floors = Vec::new();
        }
    }

    /// What downstream may know.
    fn outward(&self) -> Progress {
        match self.ceiling {
            Some(_) => Progress { watermark: self.watermark(), ..START },
            None => self.merged,
        }
    }

    pub(crate) fn has_news(&self) -> bool {
        self.outward() != self.forwarded
    }

    /// The next mark that downstream has yet to hear.
    pub(crate) fn take_news(&mut self) -> Option<Mark> {
        let (merged, forwarded) = (self.outward(), &mut self.forwarded);
        if merged == *forwarded {
            None
        } else if merged.ended {
            *forwarded = merged;
            Some(Mark::End)
        } else if merged.watermark > forwarded.watermark {
            forwarded.watermark = merged.watermark;
            Some(Mark::Watermark(merged.watermark))
        } else {
            forwarded.idle = merged.idle;
            Some(if merged.idle { Mark::Idle } else { Mark::Active })
        }
    }
}
