//! Gives each record the row that its key had at the record's time.

use std::time::Duration;

use crate::base::data::{Data, Key};
use crate::base::time::Timestamp;
use crate::dataflow::builtin::timeline::Timeline;
use crate::dataflow::builtin::{TICK, Types};
use crate::dataflow::operator::{Context, Either, Operator, Timer};
use crate::dataflow::state::{Declare, MapState};

/// Both records and rows wait until the watermark has passed them. A deletion is kept for so long.
pub(crate) struct AsOf<K, T, V>(pub(crate) Option<Duration>, pub(crate) Types<(K, T, V)>);

const fn waiting<T>() -> Timeline<T> {
    Timeline::new("records")
}

/// The row from each time on. Of the times that have passed, only the last is kept, even if it is a
/// deletion: an older version may still come late.
const fn versions<V>() -> MapState<Timestamp, Option<V>> {
    MapState::new("versions")
}

impl<K: Key, T: Data, V: Data> Operator for AsOf<K, T, V> {
    type Key = K;
    type In = Either<T, Option<V>>;
    type Out = (T, Option<V>);
    type State = ();

    fn declare(&self, state: &mut Declare<K>) {
        state.map(&waiting::<T>()).map(&versions::<V>());
    }

    fn process(&self, record: Self::In, cx: &mut Context<'_, Self>) {
        let (time, watermark) = (cx.time(), cx.watermark());
        if time < watermark {
            cx.count_late();
        }
        match record {
            Either::Left(_) if time < watermark => return,
            Either::Left(record) => drop(cx.map(&waiting()).add_at(time, record)),
            // Records have missed a late row, but later ones need not.
            Either::Right(row) => drop(cx.map(&versions()).insert(time, row)),
        }
        cx.set_timer(Timer::event((time + TICK).max(watermark)));
    }

    fn on_timer(&self, timer: Timer, cx: &mut Context<'_, Self>) {
        let is_over = |time| time + TICK <= timer.time();
        while let Some(((time, _), record)) = { cx.map(&waiting::<T>()).pop_if(is_over) } {
            let row =
                cx.map(&versions::<V>()).range(..=time).next_back().and_then(|it| it.1.clone());
            cx.emit_at((record, row), time);
        }
        let mut rows = cx.map(&versions::<V>());
        while rows.iter().nth(1).is_some_and(|(time, _)| is_over(*time)) {
            rows.pop_first();
        }
        let deleted = rows.iter().next().filter(|(_, row)| row.is_none()).map(|(time, _)| *time);
        match deleted.zip(self.0).map(|(time, span)| time + span) {
            Some(until) if is_over(until) => drop(rows.pop_first()),
            Some(until) => cx.set_timer(Timer::event(until + TICK)),
            None => {}
        }
    }
}
