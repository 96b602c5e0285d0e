//! The operators that need no time.

use std::marker::PhantomData;

use super::{Context, Operator};
use crate::base::data::{Data, Key};
use crate::dataflow::state::State;

pub(crate) struct StatefulMap<F, K, T, S, U>(
    pub(crate) F,
    pub(crate) PhantomData<fn(K, T, S) -> U>,
);

impl<F, K: Key, T: Data, S: Data + Default, U: Data> Operator for StatefulMap<F, K, T, S, U>
where
    F: Fn(T, State<'_, S>) -> U + Send + Sync + 'static,
{
    type Key = K;
    type In = T;
    type Out = U;
    type State = S;

    #[inline]
    fn process(&self, record: T, cx: &mut Context<'_, Self>) {
        let output = (self.0)(record, cx.state());
        cx.emit(output);
    }
}

pub(crate) struct Deduplicate<K, T>(pub(crate) PhantomData<fn(K, T)>);

impl<K: Key, T: Data> Operator for Deduplicate<K, T> {
    type Key = K;
    type In = T;
    type Out = T;
    type State = bool;

    fn process(&self, record: T, cx: &mut Context<'_, Self>) {
        if !*cx.state() {
            *cx.state() = true;
            cx.emit(record);
        }
    }
}
