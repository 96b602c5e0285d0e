//! Reading a table whose rows may be on disk.

use std::cmp::Ordering;
use std::ops::{Bound, RangeBounds};

use standfast_replication::Probe;

use super::cache::Cache;
use super::directory::Slot;
use super::runs::Seek;
use super::table::{BLANK, CLEAN, Index, Table};
use crate::base::data::{Data, Key};

/// Whether `key` lies before, in or after `range`.
pub(super) fn place_in<K: Ord>(range: &impl RangeBounds<K>, key: &K) -> Ordering {
    match (range.start_bound(), range.end_bound()) {
        (start, _) if !(start, Bound::Unbounded).contains(key) => Ordering::Less,
        (_, end) if !(Bound::Unbounded, end).contains(key) => Ordering::Greater,
        _ => Ordering::Equal,
    }
}

/// Two rows of values that share none, each in the order that `is_before` gives, as one.
pub(super) fn interleave<T>(
    first: impl Iterator<Item = T>,
    second: impl Iterator<Item = T>,
    is_before: impl Fn(&T, &T) -> bool,
) -> impl Iterator<Item = T> {
    let (mut first, mut second) = (first.peekable(), second.peekable());
    std::iter::from_fn(move || {
        let other = second.peek();
        first.next_if(|it| other.is_none_or(|other| is_before(it, other))).or_else(|| second.next())
    })
}

impl<K: Key, V: Data, X: Index<K>> Table<K, V, X> {
    #[inline]
    pub(super) fn on_disk(&self) -> Option<&Cache<K>> {
        self.cache.as_deref().filter(|_| X::SPILLS && self.is_on_disk)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.slots_in_use() == 0 && self.on_disk().is_none_or(|cache| cache.runs.is_empty())
    }

    /// The value of `key`, wherever it is.
    pub(crate) fn load(&mut self, key: &K) -> Option<&V> {
        if X::SPILLS && self.is_on_disk {
            self.fetch(key);
        }
        self.get(key)
    }

    /// The same, without keeping it in memory.
    pub(crate) fn peek(&self, key: &K) -> Option<V> {
        match self.slot_of(key) {
            Some(slot) => self.at(slot).cloned(),
            None => self.on_disk()?.runs.get(key),
        }
    }

    pub(super) fn fetch(&mut self, key: &K) {
        let slot = self.slot_of(key);
        let Some(cache) = &mut self.cache else { return };
        cache.usage.lookups += 1;
        if let Some(slot) = slot {
            return cache.note_use(slot.0 as usize);
        }
        cache.usage.misses += 1;
        if let Some(value) = cache.runs.get(key) {
            self.admit(key, value);
        }
    }

    /// As [`Self::fetch`], for a slot that may just have been made.
    pub(super) fn use_row(&mut self, slot: Slot) {
        let (Some(cache), row) = (&mut self.cache, &mut self.rows[slot.0 as usize]) else { return };
        cache.usage.lookups += 1;
        if row.stamp != BLANK {
            return cache.note_use(slot.0 as usize);
        }
        cache.usage.misses += 1;
        row.value = cache.runs.get(&row.key);
        if row.value.is_some() {
            Probe::RowFetched.hit();
            row.stamp = CLEAN;
        }
    }

    /// Takes in a row that is only on the disk.
    pub(super) fn admit(&mut self, key: &K, value: V) {
        let slot = self.locate(key);
        let row = &mut self.rows[slot.0 as usize];
        (row.value, row.stamp) = (Some(value), CLEAN);
        self.index.admit(&row.key, slot);
    }

    /// The rows that are only on the disk, and that `place` puts in its range. `owner` is as in [`Seek`].
    pub(super) fn stored(
        &self,
        place: impl Fn(&K) -> Ordering,
        is_backward: bool,
        owner: Option<u64>,
    ) -> impl Iterator<Item = (K, V)> {
        let seek = Seek { place: &place, is_backward, owner, since: 0 };
        let mut source = self.on_disk().map(|cache| (cache.runs.cursor(&seek), &cache.disk));
        let next = move || loop {
            let (cursor, disk) = source.as_mut()?;
            let (key, record) = cursor.next().filter(|(key, _)| place(key).is_eq())?;
            if let Some(value) = record.value.filter(|_| self.slot_of(&key).is_none()) {
                return Some((key, disk.decode(value)?));
            }
        };
        std::iter::from_fn(next).fuse()
    }

    /// The first of `rows` that are worth loading together, and the key of the one after them.
    pub(super) fn first_few(
        &self,
        mut rows: impl Iterator<Item = (K, V)>,
        least: usize,
    ) -> (Vec<(K, V)>, Option<K>) {
        let Some(sizes) = self.on_disk().map(|cache| cache.disk.sizes) else {
            return (Vec::new(), None);
        };
        let (mut first, mut bytes) = (Vec::new(), 0);
        for row in rows.by_ref().take(sizes.rows.max(least)) {
            bytes += crate::base::codec::weigh(&row);
            first.push(row);
            if bytes >= 4 * sizes.segment_bytes {
                break;
            }
        }
        (first, rows.next().map(|(key, _)| key))
    }

    /// Shows every row once, in no meaningful order.
    pub(crate) fn each_row(&self, mut visit: impl FnMut(&K, &V)) {
        for (key, value) in self.iter() {
            visit(key, value);
        }
        if X::SPILLS {
            for (key, value) in self.stored(|_| Ordering::Equal, false, None) {
                visit(&key, &value);
            }
        }
    }

    pub(crate) fn into_rows(mut self) -> impl Iterator<Item = (K, V)> {
        let mut cursor = self.on_disk().map(|cache| cache.runs.cursor(&Seek::all(0)));
        let mut held = None;
        std::iter::from_fn(move || {
            while X::SPILLS
                && let Some((key, record)) = cursor.as_mut().and_then(|it| it.next())
            {
                if let Some(value) = record.value.filter(|_| self.slot_of(&key).is_none()) {
                    return Some((key, self.on_disk()?.disk.decode(value)?));
                }
            }
            cursor = None;
            let held = held.get_or_insert_with(|| std::mem::take(&mut self.rows).into_iter());
            held.find_map(|row| Some((row.key, row.value?)))
        })
    }
}
