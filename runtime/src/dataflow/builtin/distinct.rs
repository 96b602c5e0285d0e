//! An aggregate that can ask whether its key has had a value before.

use std::fmt;

use super::Types;
use crate::base::data::{Data, Key};
use crate::dataflow::operator::{Context, Operator};
use crate::dataflow::state::{Declare, MapState};
use crate::dataflow::update::Update;

/// The values that a key has had. See [`Keyed::aggregate_distinct`](crate::Keyed::aggregate_distinct).
pub struct Distinct<'a, V>(&'a mut dyn FnMut(V) -> bool);

impl<V> Distinct<'_, V> {
    /// Adds `value`, and returns whether it is new.
    pub fn insert(&mut self, value: V) -> bool {
        (self.0)(value)
    }
}

impl<V> fmt::Debug for Distinct<'_, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Distinct").finish_non_exhaustive()
    }
}

pub(crate) struct RunningDistinct<F, K, T, A, V>(pub(crate) F, pub(crate) Types<(K, T, A, V)>);

const fn values<V>() -> MapState<V, ()> {
    MapState::new("values")
}

impl<F, K: Key, T: Data, A: Data + Default, V: Key> Operator for RunningDistinct<F, K, T, A, V>
where
    F: Fn(&mut A, &T, &mut Distinct<'_, V>) + Send + Sync + 'static,
{
    type Key = K;
    type In = T;
    type Out = Update<K, A>;
    type State = A;

    fn declare(&self, state: &mut Declare<K>) {
        state.map(&values::<V>());
    }

    fn process(&self, record: T, cx: &mut Context<'_, Self>) {
        self.process_borrowed(&record, cx);
    }

    fn process_borrowed(&self, record: &T, cx: &mut Context<'_, Self>) {
        let mut aggregate = std::mem::take(&mut *cx.state());
        let mut seen = cx.set(&values::<V>());
        (self.0)(&mut aggregate, record, &mut Distinct(&mut |value| seen.add(value)));
        *cx.state() = aggregate.clone();
        cx.emit(Update::put(cx.key().clone(), aggregate));
    }
}
