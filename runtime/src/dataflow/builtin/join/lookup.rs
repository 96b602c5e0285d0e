//! Gives each record a row of a table that every task holds whole.

use crate::base::data::{Data, Key};
use crate::dataflow::builtin::Types;
use crate::dataflow::operator::{Context, Operator};
use crate::dataflow::state::BroadcastState;

pub(crate) const fn small_table<I, V>() -> BroadcastState<I, V> {
    BroadcastState::new("table")
}

pub(crate) struct Lookup<F, K, T, I, V>(pub(crate) F, pub(crate) Types<(K, T, I, V)>);

impl<F, K: Key, T: Data, I: Key, V: Data> Operator for Lookup<F, K, T, I, V>
where
    F: Fn(&T) -> I + Send + Sync + 'static,
{
    type Key = K;
    type In = T;
    type Out = (T, Option<V>);
    type State = ();

    fn process(&self, record: T, cx: &mut Context<'_, Self>) {
        let row = cx.broadcast_item(&small_table::<I, V>(), &(self.0)(&record)).cloned();
        cx.emit((record, row));
    }
}
