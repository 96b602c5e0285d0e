//! Gives each record the row of its key. The row is the key's state.

use crate::base::data::{Data, Key};
use crate::dataflow::builtin::Types;
use crate::dataflow::operator::{Context, Either, Operator};

pub(crate) struct TableJoin<K, T, V>(pub(crate) Types<(K, T, V)>);

impl<K: Key, T: Data, V: Data> Operator for TableJoin<K, T, V> {
    type Key = K;
    type In = Either<T, Option<V>>;
    type Out = (T, Option<V>);
    type State = Option<V>;

    fn process(&self, record: Self::In, cx: &mut Context<'_, Self>) {
        match record {
            Either::Left(record) => {
                let row = cx.state().clone();
                cx.emit((record, row));
            }
            Either::Right(None) => drop(cx.state().discard()),
            Either::Right(row) => *cx.state() = row,
        }
    }
}
