//! Pairs the records that share a key and a window, as soon as the second arrives.

use super::{Pairing, left, right};
use crate::base::data::{Data, Key};
use crate::base::time::Timestamp;
use crate::dataflow::builtin::timeline::Timeline;
use crate::dataflow::builtin::{Keeping, TICK, Types, Window};
use crate::dataflow::operator::{Context, Either, Operator, Timer};
use crate::dataflow::state::Declare;

/// A record is held once for each of its windows, under that window's end.
pub(crate) struct WindowJoin<K, L, R, U, H> {
    pub(crate) window: Window,
    pub(crate) pairing: Pairing<L, R, U>,
    pub(crate) types: Types<(K, H)>,
}

fn held<O: Operator, T: Data, H: Keeping>(
    side: &Timeline<H::Of<T>>,
    end: Timestamp,
    cx: &mut Context<'_, O>,
) -> Vec<T> {
    cx.map(side).between(end..=end).map(|(_, record)| H::copy(record)).collect()
}

/// Drops one side of the window that has reached its `end`, and emits its records with `alone`.
fn close<O: Operator, T: Data, H: Keeping>(
    side: &Timeline<H::Of<T>>,
    end: Timestamp,
    alone: Option<fn(T) -> O::Out>,
    cx: &mut Context<'_, O>,
) {
    while let Some((_, record)) = { cx.map(side).pop_if(|time| time <= end) } {
        if let Some(alone) = alone {
            cx.emit_at(alone(H::into_record(record)), end - TICK);
        }
    }
}

impl<K: Key, L: Data, R: Data, U: Data, H: Keeping> Operator for WindowJoin<K, L, R, U, H> {
    type Key = K;
    type In = Either<H::Of<L>, H::Of<R>>;
    type Out = U;
    type State = ();

    fn declare(&self, state: &mut Declare<K>) {
        state.map(&left::<H::Of<L>>()).map(&right::<H::Of<R>>());
    }

    fn process(&self, record: Self::In, cx: &mut Context<'_, Self>) {
        self.process_borrowed(&record, cx);
    }

    fn process_borrowed(&self, record: &Self::In, cx: &mut Context<'_, Self>) {
        let (watermark, mut joined) = (cx.watermark(), false);
        for end in self.window.holding(cx.time()).map(|it| it.end).filter(|&end| end > watermark) {
            joined = true;
            match record {
                Either::Left(ours) => {
                    for theirs in held::<_, R, H>(&right::<H::Of<R>>(), end, cx) {
                        cx.emit_at((self.pairing.both)(H::copy(ours), theirs), end - TICK);
                    }
                    cx.map(&left()).add_at(end, ours.clone());
                }
                Either::Right(ours) => {
                    for theirs in held::<_, L, H>(&left::<H::Of<L>>(), end, cx) {
                        cx.emit_at((self.pairing.both)(theirs, H::copy(ours)), end - TICK);
                    }
                    cx.map(&right()).add_at(end, ours.clone());
                }
            }
            cx.set_timer(Timer::event(end));
        }
        if !joined {
            cx.count_late();
        }
    }

    fn on_timer(&self, timer: Timer, cx: &mut Context<'_, Self>) {
        let end = timer.time();
        let no_left = cx.map(&left::<H::Of<L>>()).between(end..=end).next().is_none();
        let no_right = cx.map(&right::<H::Of<R>>()).between(end..=end).next().is_none();
        close::<_, L, H>(&left(), end, self.pairing.left.filter(|_| no_right), cx);
        close::<_, R, H>(&right(), end, self.pairing.right.filter(|_| no_left), cx);
    }
}
