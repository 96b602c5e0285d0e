//! A page of a table's rows, in order of key.

use std::borrow::Cow;
use std::ops::Bound;

use super::fetching::{interleave, place_in};
use super::index::ByKey;
use super::table::Table;
use crate::base::data::{Data, Key, key_group};
use crate::base::error::Result;
use crate::dataflow::request::page;

/// Keys within a range, and of this group or a later.
pub(crate) type Wanted<K> = ((Bound<K>, Bound<K>), usize);

impl<K: Key, V: Data> Table<K, V, ByKey> {
    /// The first `limit` rows that are wanted. Until it can give them, each call sorts some more of those in memory.
    pub(crate) fn page(&mut self, wanted: Wanted<K>, limit: usize) -> Option<Result<Vec<(K, V)>>> {
        let (range, group) = wanted;
        self.sort_some().then_some(())?;
        let held = self.in_order(range.clone());
        let held = held.map(|(key, value)| (Cow::Borrowed(key), Cow::Borrowed(value)));
        let stored = self.stored(|key| place_in(&range, key), false, None);
        let stored = stored.map(|(key, value)| (Cow::Owned(key), Cow::Owned(value)));
        let rows = interleave(held, stored, |a, b| a.0 < b.0);
        Some(page(rows.filter(|(key, _)| group == 0 || group <= key_group(&**key)).take(limit)))
    }
}
