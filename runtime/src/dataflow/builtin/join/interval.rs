//! Pairs the records that share a key and are near in time, as soon as the second arrives.

use std::time::Duration;

use super::{Pairing, left, right};
use crate::base::data::{Data, Key};
use crate::base::time::Timestamp;
use crate::dataflow::builtin::timeline::Timeline;
use crate::dataflow::builtin::{Keeping, TICK, Types};
use crate::dataflow::operator::{Context, Either, Operator, Timer};
use crate::dataflow::state::Declare;

pub(crate) struct IntervalJoin<K, L, R, U, H> {
    /// How much earlier and later than a left record its partners may be. With `None`, any.
    pub(crate) reach: Option<(Duration, Duration)>,
    pub(crate) pairing: Pairing<L, R, U>,
    pub(crate) types: Types<(K, H)>,
}

struct Side<T: Data, U, H: Keeping> {
    records: Timeline<H::Of<T>>,
    /// The places of those that have no partner yet. Only an outer side keeps them.
    single: Timeline<()>,
    alone: Option<fn(T) -> U>,
    /// How long after one of its records a partner may come.
    waits: Option<Duration>,
}

impl<T: Data, U, H: Keeping> Side<T, U, H> {
    fn declare<K: Key>(&self, state: &mut Declare<K>) {
        state.map(&self.records);
        if self.alone.is_some() {
            state.map(&self.single);
        }
    }

    fn take<P: Data, O: Operator<Out = U>>(
        &self,
        record: H::Of<T>,
        other: &Side<P, U, H>,
        pair: impl Fn(T, P) -> U,
        cx: &mut Context<'_, O>,
    ) {
        let time = cx.time();
        let records = cx.map(&self.records);
        let place = records.next_place(time);
        // Pairing hides the wait for memory.
        records.prefetch(place);
        let first = other.waits.map_or(Timestamp::MIN, |waits| time - waits);
        let last = self.waits.map_or(Timestamp::MAX, |waits| time + waits);
        let partners: Vec<_> = cx
            .map(&other.records)
            .between(first..=last)
            .map(|(at, it)| (*at, H::copy(it)))
            .collect();
        let is_single = partners.is_empty();
        for (place, partner) in partners {
            cx.emit_at(pair(H::copy(&record), partner), place.0.max(time));
            if other.alone.is_some() {
                cx.map(&other.single).remove(&place);
            }
        }
        cx.map(&self.records).insert(place, record);
        if is_single && self.alone.is_some() {
            cx.map(&self.single).insert(place, ());
        }
        if self.waits.is_some() {
            cx.set_timer(Timer::event(last + TICK));
        }
    }

    /// Drops the records that can get no more partners.
    fn close<O: Operator<Out = U>>(&self, now: Timestamp, cx: &mut Context<'_, O>) {
        let Some(waits) = self.waits else { return };
        let is_over = |time| time + waits + TICK <= now;
        while let Some((place, record)) = { cx.map(&self.records).pop_if(is_over) } {
            if let Some(alone) =
                self.alone.filter(|_| cx.map(&self.single).remove(&place).is_some())
            {
                cx.emit_at(alone(H::into_record(record)), place.0 + waits);
            }
        }
    }
}

impl<K, L: Data, R: Data, U, H: Keeping> IntervalJoin<K, L, R, U, H> {
    fn sides(&self) -> (Side<L, U, H>, Side<R, U, H>) {
        let (before, after) = self.reach.unzip();
        let [lefts, rights] = ["single-left", "single-right"].map(Timeline::new);
        (
            Side { records: left(), single: lefts, alone: self.pairing.left, waits: after },
            Side { records: right(), single: rights, alone: self.pairing.right, waits: before },
        )
    }
}

impl<K: Key, L: Data, R: Data, U: Data, H: Keeping> Operator for IntervalJoin<K, L, R, U, H> {
    type Key = K;
    type In = Either<H::Of<L>, H::Of<R>>;
    type Out = U;
    type State = ();

    fn declare(&self, state: &mut Declare<K>) {
        let (left, right) = self.sides();
        left.declare(state);
        right.declare(state);
    }

    fn process(&self, record: Self::In, cx: &mut Context<'_, Self>) {
        if self.reach.is_some() && cx.time() < cx.watermark() {
            return cx.count_late();
        }
        let ((left, right), both) = (self.sides(), self.pairing.both);
        match record {
            Either::Left(ours) => left.take(ours, &right, both, cx),
            Either::Right(ours) => right.take(ours, &left, |ours, theirs| both(theirs, ours), cx),
        }
    }

    fn on_timer(&self, timer: Timer, cx: &mut Context<'_, Self>) {
        let (left, right) = self.sides();
        left.close(timer.time(), cx);
        right.close(timer.time(), cx);
    }
}
