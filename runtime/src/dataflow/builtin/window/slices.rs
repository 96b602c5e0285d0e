//! Overlapping windows that share their work.
//!
//! Time is cut into slices wherever a window starts or ends, and a record goes into one slice. A
//! window is the merge of its slices. Windows close in order, so those that span one *pivot* share
//! the merges from each earlier slice up to it, and one that grows from it on. So a slice is merged
//! a few times, however many windows it is in.

use std::ops::Bound::{Excluded, Included};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::panes::Windowed;
use super::spans::Fixed;
use crate::base::data::{Data, Key};
use crate::base::time::Timestamp;
use crate::dataflow::builtin::{TICK, Types};
use crate::dataflow::operator::{Context, Either, Operator, Timer};
use crate::dataflow::state::{Declare, MapState};

pub(crate) struct Slices<F, M, K, T, A> {
    pub(crate) window: Fixed,
    pub(crate) lateness: Duration,
    pub(crate) add: F,
    pub(crate) merge: M,
    pub(crate) types: Types<(K, T, A)>,
}

/// By their end.
const fn slices<A>() -> MapState<Timestamp, A> {
    MapState::new("slices")
}

/// For each slice before the pivot: the merge from it up to there.
const fn suffixes<A>() -> MapState<Timestamp, A> {
    MapState::new("suffixes")
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Prefix<A> {
    pivot: Timestamp,
    until: Timestamp,
    /// The merge of the slices between the two, if there are any. `A` may be an option itself.
    merged: Option<[A; 1]>,
}

impl<F, M, K: Key, T: Data, A: Data + Default> Slices<F, M, K, T, A>
where
    F: Fn(&mut A, &T) + Send + Sync + 'static,
    M: Fn(&mut A, A) + Send + Sync + 'static,
{
    fn merge_all(&self, parts: impl IntoIterator<Item = A>) -> Option<A> {
        parts.into_iter().reduce(|mut earlier, later| {
            (self.merge)(&mut earlier, later);
            earlier
        })
    }

    fn between(from: Timestamp, to: Timestamp, cx: &mut Context<'_, Self>) -> Vec<(Timestamp, A)> {
        let all = cx.map(&slices::<A>());
        all.range((Excluded(from), Included(to))).map(|(end, it)| (*end, it.clone())).collect()
    }

    fn emit(&self, end: Timestamp, value: Option<A>, cx: &mut Context<'_, Self>) {
        let (key, start) = (cx.key().clone(), end - self.window.size);
        if let Some(value) = value {
            cx.emit_at(Either::Left(Windowed { key, start, end, value }), end - TICK);
        }
    }

    /// The aggregate of the window that has just ended.
    fn close(&self, end: Timestamp, cx: &mut Context<'_, Self>) -> Option<A> {
        let start = end - self.window.size;
        let prefix = cx.state().discard().flatten().filter(|it| start < it.pivot);
        let Prefix { pivot, until, merged } = prefix.unwrap_or_else(|| {
            cx.map(&suffixes::<A>()).clear();
            let mut suffix = None;
            for (its_end, slice) in Self::between(start, end, cx).into_iter().rev() {
                suffix = self.merge_all([slice].into_iter().chain(suffix));
                if let Some(it) = &suffix {
                    cx.map(&suffixes()).insert(its_end, it.clone());
                }
            }
            Prefix { pivot: end, until: end, merged: None }
        });
        let newer = Self::between(until, end, cx).into_iter().map(|(_, slice)| slice);
        let merged = self.merge_all(merged.into_iter().flatten().chain(newer));
        *cx.state() = Some(Prefix { pivot, until: end, merged: merged.clone().map(|it| [it]) });

        let mut older = cx.map(&suffixes::<A>());
        while older.iter().next().is_some_and(|(its_end, _)| *its_end <= start) {
            older.pop_first();
        }
        let suffix = older.iter().next().map(|(_, suffix)| suffix.clone());
        self.merge_all(suffix.into_iter().chain(merged))
    }

    /// When the slice with this end can no longer matter.
    fn over_at(&self, end: Timestamp) -> Timestamp {
        self.window.last_end(end - TICK) + self.lateness
    }
}

impl<F, M, K: Key, T: Data, A: Data + Default> Operator for Slices<F, M, K, T, A>
where
    F: Fn(&mut A, &T) + Send + Sync + 'static,
    M: Fn(&mut A, A) + Send + Sync + 'static,
{
    type Key = K;
    type In = T;
    type Out = Either<Windowed<K, A>, T>;
    type State = Option<Prefix<A>>;

    fn declare(&self, state: &mut Declare<K>) {
        state.map(&slices::<A>()).map(&suffixes::<A>());
    }

    fn process(&self, record: T, cx: &mut Context<'_, Self>) {
        self.process_borrowed(&record, cx);
    }

    fn process_borrowed(&self, record: &T, cx: &mut Context<'_, Self>) {
        let (time, watermark) = (cx.time(), cx.watermark());
        let slice = self.window.slice_end(time);
        if slice <= watermark && self.over_at(slice) <= watermark {
            cx.count_late();
            return cx.emit(Either::Right(record.clone()));
        }
        let mut all = cx.map(&slices::<A>());
        if let Some(value) = all.get_mut(&slice) {
            (self.add)(value, record);
        } else {
            let mut value = A::default();
            (self.add)(&mut value, record);
            all.insert(slice, value);
            let next = self.window.end_after(time.max(watermark));
            cx.set_timer(Timer::event(next.min(self.over_at(slice))));
        }
        if slice <= watermark {
            // What was merged may lack this record.
            cx.state().discard();
            let mut end = self.window.end_after(time.max(watermark - self.lateness));
            while end <= watermark.min(self.window.last_end(time)) {
                let parts = Self::between(end - self.window.size, end, cx);
                self.emit(end, self.merge_all(parts.into_iter().map(|(_, slice)| slice)), cx);
                end = self.window.end_after(end);
            }
        }
    }

    fn on_timer(&self, timer: Timer, cx: &mut Context<'_, Self>) {
        let now = timer.time();
        if self.window.end_after(now - TICK) == now {
            let value = self.close(now, cx);
            self.emit(now, value, cx);
        }
        let mut all = cx.map(&slices::<A>());
        while all.iter().next().is_some_and(|(end, _)| self.over_at(*end) <= now) {
            all.pop_first();
        }
        let Some(purge) = all.iter().next().map(|(end, _)| self.over_at(*end)) else {
            cx.state().discard();
            return cx.map(&suffixes::<A>()).clear();
        };
        let next = self.window.end_after(now);
        let first = all.range(next - self.window.size + TICK..).next();
        let emit = first.map(|(end, _)| next.max(self.window.end_after(*end - TICK)));
        cx.set_timer(Timer::event(emit.map_or(purge, |emit| emit.min(purge))));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<super::Prefix<u8>>("slices-1");
    }
}
