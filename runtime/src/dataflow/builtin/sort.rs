//! Holds records until the watermark has passed them, and emits them in order of time.

use super::timeline::Timeline;
use super::{TICK, Types};
use crate::base::data::{Data, Key};
use crate::dataflow::operator::{Context, Operator, Timer};
use crate::dataflow::state::Declare;

/// The function orders records of the same time.
pub(crate) struct Sort<F, K, T>(pub(crate) F, pub(crate) Types<(K, T)>);

const fn waiting<T>() -> Timeline<T> {
    Timeline::new("records")
}

impl<F, K: Key, T: Data, R: Ord> Operator for Sort<F, K, T>
where
    F: Fn(&T) -> R + Send + Sync + 'static,
{
    type Key = K;
    type In = T;
    type Out = T;
    type State = ();

    fn declare(&self, state: &mut Declare<K>) {
        state.map(&waiting::<T>());
    }

    fn process(&self, record: T, cx: &mut Context<'_, Self>) {
        let time = cx.time();
        if time < cx.watermark() {
            return cx.count_late();
        }
        cx.map(&waiting()).add_at(time, record);
        cx.set_timer(Timer::event(time + TICK));
    }

    fn on_timer(&self, timer: Timer, cx: &mut Context<'_, Self>) {
        let mut held = cx.map(&waiting::<T>());
        let mut due: Vec<_> =
            std::iter::from_fn(|| held.pop_if(|it| it + TICK <= timer.time())).collect();
        due.sort_by_cached_key(|((time, _), record)| (*time, (self.0)(record)));
        for ((time, _), record) in due {
            cx.emit_at(record, time);
        }
    }
}
