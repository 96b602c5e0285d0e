//! The step that gives records their time, and derives watermarks from it.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Emit, Flow, Mark, Next, Outlet, StepCommand, load_step, save_step};
use crate::base::time::Timestamp;

/// How often the time of a silent source goes on.
const TICK_PERIOD: Duration = Duration::from_millis(100);

/// How watermarks follow from records' times. See [`Stream::event_time`](crate::Stream::event_time).
///
/// A watermark says that no earlier record is expected. Windows close when it reaches their end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Watermarks {
    lag: Duration,
    pub(crate) idle_after: Option<Duration>,
    advances: bool,
    max_jump: Option<Duration>,
}

impl Watermarks {
    /// For records that come in order: the watermark is the greatest time so far.
    pub fn ordered() -> Self {
        Self::default()
    }

    /// For records that are out of order by at most `lag`.
    pub fn lagging(lag: Duration) -> Self {
        Self { lag, ..Self::default() }
    }

    /// A source that has had nothing to give for this long stops holding windows back, until it
    /// speaks again. Time spent blocked by backpressure does not count.
    ///
    /// Windows then follow the other sources. With none, they stay open until records come; see
    /// [`Self::advance_after`].
    pub fn idle_after(mut self, silence: Duration) -> Self {
        self.idle_after = Some(silence);
        self
    }

    /// Once the source has been silent for this long, its event time goes on at the pace of the
    /// wall clock, from the greatest time so far. So the last windows close without a later record.
    ///
    /// Use it for live input, in place of [`Self::idle_after`]. A record that is held up for longer
    /// than `silence`, as by an outage of the source, may then be late. Given to a source that has
    /// watermarks of its own, such as Kafka, it does only what `idle_after` does.
    pub fn advance_after(self, silence: Duration) -> Self {
        Self { advances: true, ..self.idle_after(silence) }
    }

    /// Guards against one far-future timestamp, which would make all later records late.
    ///
    /// A record more than `jump` ahead of the greatest time so far passes as usual, but moves the
    /// watermark only if the next record is far ahead too. So does the very first record.
    pub fn max_jump(mut self, jump: Duration) -> Self {
        self.max_jump = Some(jump);
        self
    }
}

/// The times that have come by, on a stream or in one partition of a source.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Seen {
    greatest: Timestamp,
    /// The time of the last record, if it was too far ahead to be believed.
    doubted: Option<Timestamp>,
}

impl Seen {
    pub(crate) const NOTHING: Self = Self { greatest: Timestamp::MIN, doubted: None };

    /// Takes a record's time. Returns whether the watermark has moved.
    #[inline]
    pub(crate) fn observe(&mut self, time: Timestamp, rules: &Watermarks) -> bool {
        let doubted = self.doubted.take();
        let mut believed = Some(time);
        if rules.max_jump.is_some_and(|jump| time > self.greatest + jump) {
            (self.doubted, believed) = (Some(time), doubted.map(|doubted| doubted.min(time)));
        }
        let later = believed.filter(|&time| time > self.greatest);
        self.greatest = later.unwrap_or(self.greatest);
        later.is_some()
    }

    pub(crate) fn watermark(&self, rules: &Watermarks) -> Timestamp {
        self.greatest - rules.lag
    }
}

#[repr(align(128))]
pub(crate) struct EventTimeStep<F, T> {
    name: String,
    time_of: Arc<F>,
    rules: Watermarks,
    seen: Seen,
    /// While time goes on by the wall clock: the last tick, or before the first the start of time.
    ticked: Option<Timestamp>,
    remembered: (Seen, Option<Timestamp>),
    next: Next<T>,
}

impl<F, T> EventTimeStep<F, T> {
    pub(crate) fn new(name: &str, time_of: Arc<F>, rules: Watermarks, next: Next<T>) -> Self {
        Self {
            name: name.to_owned(),
            time_of,
            rules,
            seen: Seen::NOTHING,
            ticked: None,
            remembered: (Seen::NOTHING, None),
            next,
        }
    }

    fn tick_name(&self) -> String {
        format!("{}#ticked", self.name)
    }

    fn tick(&mut self, now: Timestamp, flow: &mut Flow) {
        let passed = match self.ticked.filter(|&last| last + TICK_PERIOD <= now) {
            Some(Timestamp::MIN) => Duration::ZERO,
            // Time in which the task did not run says nothing of its source.
            Some(last) => Duration::from_millis(now.as_millis().abs_diff(last.as_millis()))
                .min(10 * TICK_PERIOD),
            None => return,
        };
        (self.seen.greatest, self.ticked) = (self.seen.greatest + passed, Some(now));
        self.announce(flow);
    }

    #[inline]
    fn observe(&mut self, time: Timestamp, flow: &mut Flow) {
        if self.seen.observe(time, &self.rules) {
            self.announce(flow);
        }
    }

    fn announce(&mut self, flow: &mut Flow) {
        self.next
            .apply(&mut StepCommand::Mark(Mark::watermark(self.seen.watermark(&self.rules)), flow));
    }
}

impl<T: Clone, F: Fn(&T) -> Timestamp + Send + Sync> Emit<T> for EventTimeStep<F, T> {
    #[inline]
    fn emit(&mut self, record: T, _: Timestamp, flow: &mut Flow) {
        let time = (self.time_of)(&record);
        self.next.emit(record, time, flow);
        self.observe(time, flow);
    }

    fn emit_borrowed(&mut self, record: &T, _: Timestamp, flow: &mut Flow) {
        let time = (self.time_of)(record);
        self.next.emit_borrowed(record, time, flow);
        self.observe(time, flow);
    }
}

impl<F: Send + Sync, T> Outlet for EventTimeStep<F, T> {
    fn apply(&mut self, command: &mut StepCommand<'_>) {
        match command {
            StepCommand::Mark(Mark::Watermark(_), _) => return,
            // It stays active. With all its inputs idle, a task follows the furthest, and the
            // results of a slower one would be late there.
            StepCommand::Mark(Mark::Idle, flow)
                if self.rules.advances && self.seen.greatest > Timestamp::MIN =>
            {
                (self.ticked, flow.pause) = (Some(Timestamp::MIN), true);
                return;
            }
            StepCommand::Mark(Mark::Active | Mark::End, flow) => {
                flow.pause |= self.ticked.take().is_some()
            }
            StepCommand::Tick(now, flow) => self.tick(*now, flow),
            StepCommand::Survey(suspended) => {
                let due = self.ticked.map(|last| last + TICK_PERIOD);
                suspended.tick_at = suspended.tick_at.into_iter().chain(due).min();
            }
            StepCommand::Save(states) => {
                save_step(states, &self.name, &self.seen);
                if let Some(last) = &self.ticked {
                    save_step(states, &self.tick_name(), last);
                }
            }
            StepCommand::Load(states, result) => {
                self.seen = load_step(states, &self.name, result).unwrap_or(Seen::NOTHING);
                self.ticked = self
                    .rules
                    .advances
                    .then(|| load_step(states, &self.tick_name(), result))
                    .flatten();
            }
            StepCommand::Inherit { old, result, .. } => {
                let seen = old.iter().filter_map(|old| load_step::<Seen>(old, &self.name, result));
                self.seen = seen.min_by_key(|seen| seen.greatest).unwrap_or(Seen::NOTHING);
            }
            StepCommand::Remember => self.remembered = (self.seen, self.ticked),
            StepCommand::Undo => (self.seen, self.ticked) = self.remembered,
            _ => {}
        }
        self.next.apply(command);
        // Receivers in a new generation have heard nothing yet.
        if let StepCommand::Begin(flow) = command
            && self.seen.greatest > Timestamp::MIN
        {
            self.announce(flow);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<Seen>("event-time-1");
    }
}
