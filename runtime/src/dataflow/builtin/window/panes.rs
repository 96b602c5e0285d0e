//! A key's open windows, and when each is emitted and dropped.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::data::{Data, Key};
use crate::base::time::Timestamp;
use crate::dataflow::builtin::{TICK, Types};
use crate::dataflow::operator::{Context, Either, Operator, Timer};
use crate::dataflow::state::{Declare, MapState};

/// The result of one window of one key. Its event time is the window's last millisecond.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Windowed<K, A> {
    /// The key.
    pub key: K,
    /// The window's first moment.
    pub start: Timestamp,
    /// The first moment after it.
    pub end: Timestamp,
    /// The aggregate.
    pub value: A,
}

/// Why a window's result was emitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Timing {
    /// The window is still open, and this is what it has so far.
    Early,
    /// The watermark has reached its end.
    OnTime,
    /// A record came after that, within the lateness that is allowed.
    Late,
}

/// An open window. It is emitted at its end, and dropped once late records are no longer allowed.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Pane<A> {
    pub(super) start: Timestamp,
    pub(super) value: A,
    /// Whether it has changed since it was last emitted. Early results do not count.
    pub(super) fresh: bool,
}

impl<A> Pane<A> {
    pub(crate) fn into_window<K>(self, key: K, end: Timestamp) -> Windowed<K, A> {
        Windowed { key, start: self.start, end, value: self.value }
    }
}

/// Panes by their end.
pub(crate) const fn panes<A>() -> MapState<Timestamp, Pane<A>> {
    MapState::new("panes")
}

/// The form in which windows are emitted.
pub(crate) trait Results<K: Key, T, A>: Send + Sync + 'static {
    type Out: Data;

    fn declare(&self, _state: &mut Declare<K>) {}

    fn emit<O: Operator<Key = K, Out = Self::Out>>(
        &self,
        window: Windowed<K, A>,
        timing: Timing,
        time: Timestamp,
        cx: &mut Context<'_, O>,
    );

    /// What a late record becomes.
    fn of_late(&self, record: T) -> Option<Self::Out>;

    /// A record has gone into the window with this start, and so have the sessions that had the starts `merged`.
    /// Returns whether that calls for an early result.
    fn note_record<O: Operator<Key = K>>(
        &self,
        _start: Timestamp,
        _merged: &[Timestamp],
        _cx: &mut Context<'_, O>,
    ) -> bool {
        false
    }

    /// The starts of the windows for which `timer` calls for an early result.
    fn early_at<O: Operator<Key = K>>(
        &self,
        _timer: Timer,
        _cx: &mut Context<'_, O>,
    ) -> Vec<Timestamp> {
        Vec::new()
    }

    fn forget<O: Operator<Key = K>>(&self, _start: Timestamp, _cx: &mut Context<'_, O>) {}
}

/// Each window at its end and after each late record, and on the right what is later still.
pub(crate) struct Final;

impl<K: Key, T: Data, A: Data> Results<K, T, A> for Final {
    type Out = Either<Windowed<K, A>, T>;

    fn emit<O: Operator<Key = K, Out = Self::Out>>(
        &self,
        window: Windowed<K, A>,
        _: Timing,
        time: Timestamp,
        cx: &mut Context<'_, O>,
    ) {
        cx.emit_at(Either::Left(window), time);
    }

    fn of_late(&self, record: T) -> Option<Self::Out> {
        Some(Either::Right(record))
    }
}

/// The rules for one operator's panes.
pub(crate) struct Panes<R, K, T, A> {
    pub(crate) lateness: Duration,
    /// Whether a record's time is that of its arrival.
    pub(crate) on_wall_clock: bool,
    pub(crate) results: R,
    pub(crate) types: Types<(K, T, A)>,
}

impl<R: Results<K, T, A>, K: Key, T, A: Data> Panes<R, K, T, A> {
    pub(super) fn declare(&self, state: &mut Declare<K>) {
        self.results.declare(state.map(&panes::<A>()));
    }

    /// The time of the current record, and the time up to which windows have ended.
    pub(super) fn times<O: Operator>(&self, cx: &Context<'_, O>) -> (Timestamp, Timestamp) {
        if self.on_wall_clock { (cx.now(), cx.now()) } else { (cx.time(), cx.watermark()) }
    }

    fn timer(&self, time: Timestamp) -> Timer {
        if self.on_wall_clock { Timer::processing(time) } else { Timer::event(time) }
    }

    pub(super) fn set_aside<O: Operator<Out = R::Out>>(&self, record: T, cx: &mut Context<'_, O>) {
        cx.count_late();
        if let Some(late) = self.results.of_late(record) {
            cx.emit(late);
        }
    }

    /// A record has gone into `window`. See [`Results::note_record`].
    pub(super) fn changed<O: Operator<Key = K, Out = R::Out>>(
        &self,
        window: Range<Timestamp>,
        merged: &[Timestamp],
        has_timer: bool,
        cx: &mut Context<'_, O>,
    ) {
        let wants_early = self.results.note_record(window.start, merged, cx);
        if !has_timer {
            let (_, reached) = self.times(cx);
            if window.end <= reached {
                return self.close(reached, Timing::Late, cx);
            }
            cx.set_timer(self.timer(window.end));
            if self.on_wall_clock {
                cx.set_timer(Timer::event(Timestamp::MAX));
            }
        }
        if wants_early {
            self.emit_early(window.end, cx);
        }
    }

    /// Returns the time up to which windows have ended, if `timer` says.
    pub(super) fn on_timer<O: Operator<Key = K, Out = R::Out>>(
        &self,
        timer: Timer,
        cx: &mut Context<'_, O>,
    ) -> Option<Timestamp> {
        let reached = Some(timer.time()).filter(|_| timer.is_event_time() || self.on_wall_clock);
        if let Some(time) = reached {
            self.close(time, Timing::OnTime, cx);
        }
        let starts = self.results.early_at(timer, cx);
        if !starts.is_empty() {
            let open = cx.map(&panes::<A>());
            let due = open.iter().filter(|(_, pane)| starts.binary_search(&pane.start).is_ok());
            let ends: Vec<_> = due.map(|(end, _)| *end).collect();
            for end in ends {
                self.emit_early(end, cx);
            }
        }
        reached
    }

    fn emit_early<O: Operator<Key = K, Out = R::Out>>(
        &self,
        end: Timestamp,
        cx: &mut Context<'_, O>,
    ) {
        let pane = cx.map(&panes::<A>()).get(&end).cloned();
        if let Some(pane) = pane {
            self.emit(pane, end, Timing::Early, cx);
        }
    }

    fn emit<O: Operator<Key = K, Out = R::Out>>(
        &self,
        pane: Pane<A>,
        end: Timestamp,
        timing: Timing,
        cx: &mut Context<'_, O>,
    ) {
        let time = if self.on_wall_clock { cx.time() } else { end - TICK };
        self.results.emit(pane.into_window(cx.key().clone(), end), timing, time, cx);
    }

    /// Emits the panes that have ended by `time`, drops those past their lateness, and sets the
    /// timer for what comes next.
    fn close<O: Operator<Key = K, Out = R::Out>>(
        &self,
        time: Timestamp,
        timing: Timing,
        cx: &mut Context<'_, O>,
    ) {
        let ended: Vec<_> = cx.map(&panes::<A>()).range(..=time).map(|(end, _)| *end).collect();
        for end in ended {
            let (mut open, is_over) = (cx.map(&panes::<A>()), end + self.lateness <= time);
            let pane = if is_over {
                open.remove(&end)
            } else if open.get(&end).is_some_and(|pane| pane.fresh) {
                let pane = open.get_mut(&end);
                pane.map(|pane| Pane { fresh: std::mem::take(&mut pane.fresh), ..pane.clone() })
            } else {
                None
            };
            let Some(pane @ Pane { start, .. }) = pane else { continue };
            if pane.fresh {
                self.emit(pane, end, timing, cx);
            }
            if is_over {
                self.results.forget(start, cx);
            }
        }
        let open = cx.map(&panes::<A>());
        let purge = open.range(..=time).next().map(|(end, _)| *end + self.lateness);
        let emit = open.range(time..).map(|(end, _)| *end).find(|end| *end > time);
        if self.on_wall_clock && open.is_empty() {
            cx.cancel_timer(Timer::event(Timestamp::MAX));
        }
        for next in purge.into_iter().chain(emit) {
            cx.set_timer(self.timer(next));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<Pane<u8>>("pane-1");
        crate::base::codec::assert_pinned::<Either<Windowed<u8, bool>, u8>>("windowed-1");
    }
}
