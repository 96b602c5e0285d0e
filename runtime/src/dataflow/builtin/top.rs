//! The greatest records of each key so far.

use super::Types;
use crate::base::data::{Data, Key};
use crate::dataflow::operator::{Context, Operator};
use crate::dataflow::update::Update;

/// Where `record` goes among the `most` that are `best`, if it is one of them. Of equals, the
/// earlier stays ahead.
pub(crate) fn place_among<T, R: Ord>(
    best: &[T],
    most: usize,
    record: &T,
    score: impl Fn(&T) -> R,
) -> Option<usize> {
    let ours = score(record);
    Some(best.partition_point(|theirs| score(theirs) >= ours)).filter(|&place| place < most)
}

pub(crate) struct Top<F, K, T> {
    pub(crate) most: usize,
    pub(crate) score: F,
    pub(crate) types: Types<(K, T)>,
}

impl<F, K: Key, T: Data, R: Ord> Operator for Top<F, K, T>
where
    F: Fn(&T) -> R + Send + Sync + 'static,
{
    type Key = K;
    type In = T;
    type Out = Update<(K, u64), T>;
    type State = Vec<T>;

    fn process(&self, record: T, cx: &mut Context<'_, Self>) {
        self.process_borrowed(&record, cx);
    }

    fn process_borrowed(&self, record: &T, cx: &mut Context<'_, Self>) {
        let mut best = cx.state();
        let Some(place) = place_among(&best, self.most, record, &self.score) else { return };
        best.truncate(self.most - 1);
        best.insert(place, record.clone());
        let moved = best[place..].to_vec();
        for (rank, record) in (place as u64 + 1..).zip(moved) {
            cx.emit(Update::put((cx.key().clone(), rank), record));
        }
    }

    /// If the key came back, its old ranks would stand among the new.
    fn on_expiry(&self, cx: &mut Context<'_, Self>) {
        let ranks = 1..=cx.state().len() as u64;
        for rank in ranks {
            cx.emit(Update::delete((cx.key().clone(), rank)));
        }
    }
}
