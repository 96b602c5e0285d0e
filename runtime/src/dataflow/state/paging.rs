//! A page of a table's rows, in order of key.

use super::eviction::BATCH_ROWS;
use super::selection::{Selection, Wanted};
use super::table::{ByKey, Table};
use crate::base::data::{Data, Key, key_group};
use crate::base::error::Result;
use crate::dataflow::request::page;

impl<K: Key, V: Data> Table<K, V, ByKey> {
    /// The first `limit` rows that are wanted. Until it can give them, each call
    /// does some more of the work.
    pub(crate) fn page(&mut self, wanted: Wanted<K>, limit: usize) -> Option<Result<Vec<(K, V)>>> {
        if self.on_disk().is_none() {
            let (range, group) = wanted;
            let rows =
                self.in_order(range)?.filter(|(key, _)| group == 0 || group <= key_group(key));
            return Some(page(rows.take(limit)));
        }
        self.selection.take_if(|selection| selection.is_given_up(&wanted));
        let start = self.start_copy(0);
        let selection =
            self.selection.get_or_insert_with(|| Selection::new(wanted.clone(), limit + 16, start));
        if let Some(mut scan) = selection.scan.take_if(|_| selection.wanted == wanted) {
            let rows = self.copy_piece(&mut scan, BATCH_ROWS);
            let selection = self.selection.as_mut()?;
            for key in rows.keys() {
                selection.offer(key);
            }
            selection.scan = Some(scan).filter(|scan| !scan.is_done());
        }
        let Selection { keys, most, .. } =
            self.selection.take_if(|it| it.wanted == wanted && it.scan.is_none())?;
        let rows: Vec<_> =
            keys.iter().filter_map(|key| Some((key, self.peek(key)?))).take(limit).collect();
        if rows.len() < limit && keys.len() == most {
            // Too many of them have been deleted.
            self.selection = Some(Selection::new(wanted, limit + 2 * most, self.start_copy(0)));
            return None;
        }
        Some(page(rows.iter().map(|(key, value)| (*key, value))))
    }
}
