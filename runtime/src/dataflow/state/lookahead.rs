//! Loading the rows of the next keys while the current ones are worked on.
//!
//! A lookup is two loads that miss the cache: the directory's bucket, then the row. While one
//! group of keys is worked on, the rows of the next and the buckets of the one after are loading.

use std::slice::Chunks;

use super::directory::{KeyHash, Slot};
use super::table::{Index, Table};
use crate::base::codec;
use crate::base::data::{Data, Key};

const GROUP: usize = 32;

/// Guesses a slot for each of some items, in their order. A guess may be wrong.
pub(crate) struct Lookahead<'a, T, F> {
    groups: Chunks<'a, T>,
    key_of: F,
    far: [Option<KeyHash>; GROUP],
    near: [Slot; GROUP],
    current: [Slot; GROUP],
    taken: usize,
}

impl<'a, T, K: Key, F: Fn(&T) -> Option<&K>> Lookahead<'a, T, F> {
    pub(crate) fn new<V: Data, X: Index<K>>(
        items: &'a [T],
        key_of: F,
        table: &Table<K, V, X>,
    ) -> Self {
        let (groups, none) = (items.chunks(GROUP), [Slot::default(); GROUP]);
        let mut ahead =
            Self { groups, key_of, far: [None; GROUP], near: none, current: none, taken: 0 };
        ahead.advance(table);
        ahead.advance(table);
        ahead
    }

    /// The guess for the next item.
    #[inline(always)]
    pub(crate) fn guess<V: Data, X: Index<K>>(&mut self, table: &Table<K, V, X>) -> Slot {
        let index = self.taken % GROUP;
        if index == 0 {
            self.advance(table);
        }
        self.taken += 1;
        self.current[index]
    }

    #[inline(never)]
    fn advance<V: Data, X: Index<K>>(&mut self, table: &Table<K, V, X>) {
        self.current = self.near;
        if std::mem::needs_drop::<K>() {
            for &slot in &self.current {
                table.prefetch_key(slot);
            }
        }
        for (near, far) in self.near.iter_mut().zip(&mut self.far) {
            *near = far.take().map_or(Slot::default(), |hash| table.prefetch_row(hash));
        }
        for (far, item) in self.far.iter_mut().zip(self.groups.next().unwrap_or_default()) {
            *far = (self.key_of)(item).map(|key| table.prefetch_cell(key));
        }
        if std::mem::needs_drop::<K>() {
            let next = self.groups.clone().next().unwrap_or_default();
            for item in next {
                codec::prefetch((self.key_of)(item));
            }
        }
    }
}
