//! Counting a window's distinct values. Each is a row of its own, so a delta holds only new ones.

use super::aggregate::Fold;
use crate::base::data::Key;
use crate::base::time::Timestamp;
use crate::dataflow::operator::{Context, Operator};
use crate::dataflow::state::{Declare, MapState};

pub(crate) struct CountDistinct<F>(pub(crate) F);

/// By the end of their window.
const fn values<V>() -> MapState<(Timestamp, V), ()> {
    MapState::new("values")
}

impl<K: Key, T, V: Key, F: Fn(&T) -> V + Send + Sync + 'static> Fold<K, T, u64>
    for CountDistinct<F>
{
    fn add(&self, count: &mut u64, _: &T) {
        *count += 1;
    }

    fn declare(&self, state: &mut Declare<K>) {
        state.map(&values::<V>());
    }

    fn admits<O: Operator<Key = K>>(
        &self,
        record: &T,
        end: Timestamp,
        cx: &mut Context<'_, O>,
    ) -> bool {
        cx.set(&values()).add((end, (self.0)(record)))
    }

    fn forget<O: Operator<Key = K>>(
        &self,
        is_over: impl Fn(Timestamp) -> bool,
        cx: &mut Context<'_, O>,
    ) {
        let mut seen = cx.map(&values::<V>());
        while seen.pop_if(&is_over).is_some() {}
    }
}
