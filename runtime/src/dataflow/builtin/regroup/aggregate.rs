//! An aggregate of the rows that a group has now.

use super::Change;
use crate::base::data::{Data, Key};
use crate::dataflow::builtin::Types;
use crate::dataflow::operator::{Context, Operator};
use crate::dataflow::update::Update;

pub(crate) struct GroupAggregate<F, S, G, K, V, A> {
    pub(crate) add: F,
    pub(crate) subtract: S,
    pub(crate) types: Types<(G, K, V, A)>,
}

impl<F, S, G: Key, K: Key, V: Data, A: Data + Default> Operator for GroupAggregate<F, S, G, K, V, A>
where
    F: Fn(&mut A, &V) + Send + Sync + 'static,
    S: Fn(&mut A, &V) + Send + Sync + 'static,
{
    type Key = G;
    type In = Change<K, V>;
    type Out = Update<G, A>;
    /// How many rows there are, and their aggregate.
    type State = (u64, A);

    fn process(&self, Change { old, new, .. }: Change<K, V>, cx: &mut Context<'_, Self>) {
        let mut state = cx.state();
        let (rows, aggregate) = &mut *state;
        *rows = (*rows + u64::from(new.is_some())).saturating_sub(old.is_some().into());
        if let Some(old) = &old {
            (self.subtract)(aggregate, old);
        }
        if let Some(new) = &new {
            (self.add)(aggregate, new);
        }
        let value = (*rows > 0).then(|| aggregate.clone());
        if value.is_none() {
            state.discard();
        }
        cx.emit(Update { key: cx.key().clone(), value });
    }
}
