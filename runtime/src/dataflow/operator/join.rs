//! Inner joins in event time. A pair is emitted as soon as its second record arrives.

use std::marker::PhantomData;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::window::TICK;
use super::{Context, Either, Operator, Timer, Window};
use crate::base::data::{Data, Key};
use crate::base::time::Timestamp;
use crate::dataflow::state::{Declare, MapState};

/// The records of one side, by a time and then by arrival.
type Side<T> = MapState<(Timestamp, u64), T>;

const fn left<L>() -> Side<L> {
    MapState::new("left")
}

const fn right<R>() -> Side<R> {
    MapState::new("right")
}

fn keep<O: Operator, T: Data>(side: &Side<T>, time: Timestamp, record: T, cx: &mut Context<'_, O>) {
    let mut held = cx.map(side);
    let last = held.range((time, 0)..=(time, u64::MAX)).next_back().map(|((_, last), _)| *last);
    held.insert((time, last.map_or(0, |last| last + 1)), record);
}

fn within<O: Operator, T: Data>(
    side: &Side<T>,
    times: RangeInclusive<Timestamp>,
    cx: &mut Context<'_, O>,
) -> Vec<(Timestamp, T)> {
    let held = cx.map(side);
    let matches = held.range((*times.start(), 0)..=(*times.end(), u64::MAX));
    matches.map(|((time, _), record)| (*time, record.clone())).collect()
}

fn drop_while<O: Operator, T: Data>(
    side: &Side<T>,
    is_over: impl Fn(Timestamp) -> bool,
    cx: &mut Context<'_, O>,
) {
    let mut held = cx.map(side);
    while held.iter().next().is_some_and(|((time, _), _)| is_over(*time)) {
        held.pop_first();
    }
}

/// Pairs the records that share a key and a window.
pub(crate) struct WindowJoin<K, L, R>(pub(crate) Window, pub(crate) PhantomData<fn(K, L, R)>);

impl<K: Key, L: Data, R: Data> Operator for WindowJoin<K, L, R> {
    type Key = K;
    type In = Either<L, R>;
    type Out = (L, R);
    type State = ();

    fn declare(&self, state: &mut Declare<K>) {
        state.map(&left::<L>()).map(&right::<R>());
    }

    fn process(&self, record: Either<L, R>, cx: &mut Context<'_, Self>) {
        let (watermark, mut joined) = (cx.watermark(), false);
        for end in self.0.ends(cx.time()).filter(|&end| end > watermark) {
            joined = true;
            match &record {
                Either::Left(ours) => {
                    for (_, theirs) in within(&right::<R>(), end..=end, cx) {
                        cx.emit_at((ours.clone(), theirs), end - TICK);
                    }
                    keep(&left(), end, ours.clone(), cx);
                }
                Either::Right(ours) => {
                    for (_, theirs) in within(&left::<L>(), end..=end, cx) {
                        cx.emit_at((theirs, ours.clone()), end - TICK);
                    }
                    keep(&right(), end, ours.clone(), cx);
                }
            }
            cx.set_timer(Timer::event(end));
        }
        if !joined {
            cx.count_late();
        }
    }

    fn on_timer(&self, timer: Timer, cx: &mut Context<'_, Self>) {
        drop_while(&left::<L>(), |end| end <= timer.time(), cx);
        drop_while(&right::<R>(), |end| end <= timer.time(), cx);
    }
}

/// Pairs each left record with the right ones from `before` earlier to `after` later.
pub(crate) struct IntervalJoin<K, L, R> {
    pub(crate) before: Duration,
    pub(crate) after: Duration,
    pub(crate) types: PhantomData<fn(K, L, R)>,
}

impl<K: Key, L: Data, R: Data> Operator for IntervalJoin<K, L, R> {
    type Key = K;
    type In = Either<L, R>;
    type Out = (L, R);
    type State = ();

    fn declare(&self, state: &mut Declare<K>) {
        state.map(&left::<L>()).map(&right::<R>());
    }

    fn process(&self, record: Either<L, R>, cx: &mut Context<'_, Self>) {
        let time = cx.time();
        if time < cx.watermark() {
            return cx.count_late();
        }
        let last_partner = match record {
            Either::Left(ours) => {
                for (at, theirs) in
                    within(&right::<R>(), time - self.before..=time + self.after, cx)
                {
                    cx.emit_at((ours.clone(), theirs), at.max(time));
                }
                keep(&left(), time, ours, cx);
                time + self.after
            }
            Either::Right(ours) => {
                for (at, theirs) in within(&left::<L>(), time - self.after..=time + self.before, cx)
                {
                    cx.emit_at((theirs, ours.clone()), at.max(time));
                }
                keep(&right(), time, ours, cx);
                time + self.before
            }
        };
        cx.set_timer(Timer::event(last_partner + TICK));
    }

    fn on_timer(&self, timer: Timer, cx: &mut Context<'_, Self>) {
        drop_while(&left::<L>(), |time| time + self.after + TICK <= timer.time(), cx);
        drop_while(&right::<R>(), |time| time + self.before + TICK <= timer.time(), cx);
    }
}
