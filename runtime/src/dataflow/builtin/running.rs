//! An aggregate of all that a key has had.

use super::Types;
use crate::base::data::{Data, Key};
use crate::dataflow::operator::{Context, Operator};
use crate::dataflow::update::Update;

pub(crate) struct RunningAggregate<F, K, T, A>(pub(crate) F, pub(crate) Types<(K, T, A)>);

impl<F, K: Key, T: Data, A: Data + Default> Operator for RunningAggregate<F, K, T, A>
where
    F: Fn(&mut A, &T) + Send + Sync + 'static,
{
    type Key = K;
    type In = T;
    type Out = Update<K, A>;
    type State = A;

    fn process(&self, record: T, cx: &mut Context<'_, Self>) {
        self.process_borrowed(&record, cx);
    }

    fn process_borrowed(&self, record: &T, cx: &mut Context<'_, Self>) {
        (self.0)(&mut cx.state(), record);
        let update = Update::put(cx.key().clone(), cx.state().clone());
        cx.emit(update);
    }
}
