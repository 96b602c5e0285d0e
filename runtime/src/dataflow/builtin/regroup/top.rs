//! The greatest of the rows that a group has now. It holds them all, as any may rise by another's fall.

use std::cmp::Reverse;

use super::Change;
use crate::base::data::{Data, Key};
use crate::dataflow::builtin::Types;
use crate::dataflow::operator::{Context, Operator};
use crate::dataflow::state::{Declare, MapState};
use crate::dataflow::update::Update;

pub(crate) struct GroupTop<F, G, K, V, R> {
    pub(crate) most: usize,
    pub(crate) score: F,
    pub(crate) types: Types<(G, K, V, R)>,
}

const fn rows<R, K, V>() -> MapState<(Reverse<R>, K), V> {
    MapState::new("rows")
}

impl<F, G: Key, K: Key, V: Data, R: Key> Operator for GroupTop<F, G, K, V, R>
where
    F: Fn(&V) -> R + Send + Sync + 'static,
{
    type Key = G;
    type In = Change<K, V>;
    type Out = Update<(G, u64), (K, V)>;
    type State = ();

    fn declare(&self, state: &mut Declare<G>) {
        state.map(&rows::<R, K, V>());
    }

    fn process(&self, Change { key, old, new }: Change<K, V>, cx: &mut Context<'_, Self>) {
        let (mut all, item) =
            (cx.map(&rows()), |row: &V| (Reverse((self.score)(row)), key.clone()));
        let (left, entered) = (old.as_ref().map(item), new.as_ref().map(item));
        // A row that is not there has the place after the last, and none counts past `most`.
        let from = left.as_ref().map_or(all.len(), |it| all.range(..it).take(self.most).count());
        if let Some(item) = &left {
            all.remove(item);
        }
        let to = entered.as_ref().map_or(all.len(), |it| all.range(..it).take(self.most).count());
        for (item, row) in entered.into_iter().zip(new) {
            all.insert(item, row);
        }

        let moved = from.min(to)..self.most.min(from.max(to) + 1);
        let ranked = all.iter().skip(moved.start.min(self.most)).take(moved.len());
        let ranked: Vec<_> = ranked.map(|((_, key), row)| (key.clone(), row.clone())).collect();
        let mut ranked = ranked.into_iter();
        for place in moved {
            cx.emit(Update { key: (cx.key().clone(), place as u64 + 1), value: ranked.next() });
        }
    }
}
