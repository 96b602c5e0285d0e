//! Each record with an aggregate of the last so many of its key.

use super::Types;
use crate::base::data::{Data, Key};
use crate::dataflow::operator::{Context, Operator};
use crate::dataflow::state::{Declare, ListState};

pub(crate) struct LastRows<F, K, T, A> {
    pub(crate) most: usize,
    pub(crate) add: F,
    pub(crate) types: Types<(K, T, A)>,
}

const fn rows<T>() -> ListState<T> {
    ListState::new("rows")
}

impl<F, K: Key, T: Data, A: Data + Default> Operator for LastRows<F, K, T, A>
where
    F: Fn(&mut A, &T) + Send + Sync + 'static,
{
    type Key = K;
    type In = T;
    type Out = (T, A);
    type State = ();

    fn declare(&self, state: &mut Declare<K>) {
        state.list(&rows::<T>());
    }

    fn process(&self, record: T, cx: &mut Context<'_, Self>) {
        let (mut last, mut aggregate) = (cx.list(&rows()), A::default());
        last.push(record.clone());
        for row in last.iter() {
            (self.add)(&mut aggregate, row);
        }
        if last.len() == self.most {
            last.pop_front();
        }
        cx.emit((record, aggregate));
    }
}
