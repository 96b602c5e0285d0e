//! The first or the last record of each key, by event time and then by arrival.

use super::Types;
use crate::base::data::{Data, Key};
use crate::base::time::Timestamp;
use crate::dataflow::operator::{Context, Operator};
use crate::dataflow::update::Update;

pub(crate) struct Edge<K, T> {
    pub(crate) is_last: bool,
    pub(crate) types: Types<(K, T)>,
}

impl<K: Key, T: Data> Operator for Edge<K, T> {
    type Key = K;
    type In = T;
    type Out = Update<K, T>;
    /// The time of the record that stands.
    type State = Timestamp;

    fn process(&self, record: T, cx: &mut Context<'_, Self>) {
        self.process_borrowed(&record, cx);
    }

    fn process_borrowed(&self, record: &T, cx: &mut Context<'_, Self>) {
        let (time, mut standing) = (cx.time(), cx.state());
        if standing.is_vacant() || (time >= *standing) == self.is_last {
            *standing = time;
            cx.emit(Update::put(cx.key().clone(), record.clone()));
        }
    }
}
