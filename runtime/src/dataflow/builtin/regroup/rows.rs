//! Turns each update into a change for the group that the row leaves, and the one that it joins.

use super::Change;
use crate::base::data::{Data, Key};
use crate::dataflow::builtin::Types;
use crate::dataflow::operator::{Context, Operator};

pub(crate) struct Regroup<F, K, V, G>(pub(crate) F, pub(crate) Types<(K, V, G)>);

impl<F, K: Key, V: Data, G: Key> Operator for Regroup<F, K, V, G>
where
    F: Fn(&K, &V) -> G + Send + Sync + 'static,
{
    type Key = K;
    type In = Option<V>;
    type Out = (G, Change<K, V>);
    type State = Option<(G, V)>;

    fn process(&self, value: Option<V>, cx: &mut Context<'_, Self>) {
        let key = cx.key();
        let (mut old, new) =
            (cx.state().discard().flatten(), value.map(|it| ((self.0)(key, &it), it)));
        if let Some((group, old)) = old.take_if(|old| new.as_ref().is_none_or(|new| new.0 != old.0))
        {
            cx.emit((group, Change { key: key.clone(), old: Some(old), new: None }));
        }
        if let Some((group, new)) = new {
            *cx.state() = Some((group.clone(), new.clone()));
            cx.emit((group, Change { key: key.clone(), old: old.map(|it| it.1), new: Some(new) }));
        }
    }
}
