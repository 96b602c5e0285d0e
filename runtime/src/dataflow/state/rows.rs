//! Rows on the move. Deltas, a joiner's pieces and checkpoints all have this one form.

use std::borrow::Cow;
use std::ops::Range;

use rmp::Marker;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::base::codec::{self, CompareItems, Packet};
use crate::base::data::{Data, Key};
use crate::base::error::Result;
use crate::base::recycling::Returnable;

/// A piece of a checkpoint or of a copy ends once it weighs this much.
pub(super) const PIECE_BYTES: usize = 256 << 10;

/// Rows to put, and keys to delete. No key is in both.
#[derive(Serialize, Deserialize)]
#[serde(bound(serialize = "K: Serialize, V: Serialize"))]
pub(super) struct Changes<K, V> {
    #[serde(serialize_with = "codec::serialize_batch")]
    pub(super) put: Returnable<(K, V)>,
    pub(super) delete: Vec<K>,
    #[serde(skip)]
    bytes: usize,
}

impl<K: Key, V: Data> Changes<K, V> {
    pub(super) fn with_capacity(rows: usize) -> Self {
        Self { put: Vec::with_capacity(rows).into(), delete: Vec::new(), bytes: 0 }
    }

    #[inline]
    pub(super) fn add(&mut self, key: &K, value: Option<&V>) {
        self.bytes += size_of::<(K, V)>() + codec::heap_bytes(key);
        match value {
            Some(value) => {
                self.bytes += codec::heap_bytes(value);
                self.put.push((key.clone(), value.clone()));
            }
            None => self.delete.push(key.clone()),
        }
    }

    pub(super) fn put(&mut self, key: K, value: V) {
        self.bytes += size_of::<(K, V)>() + codec::heap_bytes(&key) + codec::heap_bytes(&value);
        self.put.push((key, value));
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &K> {
        self.put.iter().map(|(key, _)| key).chain(&self.delete)
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn into_rows(self, table: &'static str) -> Option<Rows> {
        let any = !self.put.is_empty() || !self.delete.is_empty();
        any.then(|| self.into_any_rows(table))
    }

    fn into_any_rows(self, table: &'static str) -> Rows {
        let compare: CompareItems = |changes, mut items| {
            changes.get::<Self>().is_ok_and(|it| items.gives(&it.put) && items.gives(&it.delete))
        };
        let compare = (!codec::is_plain::<K>() || !codec::is_plain::<V>()).then_some(compare);
        Rows { table: table.into(), bytes: self.bytes, compare, changes: Packet::new(self) }
    }
}

/// [`Changes`] whose keys and values are encoded already: how many of each kind there are, and their bytes.
#[derive(Default)]
pub(super) struct EncodedChanges {
    put: (u32, Vec<u8>),
    delete: (u32, Vec<u8>),
}

impl EncodedChanges {
    pub(super) fn add(&mut self, key: &[u8], value: Option<&[u8]>) {
        let (count, bytes) = if value.is_some() { &mut self.put } else { &mut self.delete };
        *count += 1;
        bytes.extend(value.map(|_| Marker::FixArray(2).to_u8()));
        bytes.extend_from_slice(key);
        bytes.extend_from_slice(value.unwrap_or_default());
    }

    pub(super) fn bytes(&self) -> usize {
        self.put.1.len() + self.delete.1.len()
    }

    pub(super) fn into_rows(self, table: &'static str) -> Option<Rows> {
        (self.bytes() > 0).then(|| {
            let mut bytes = vec![Marker::FixMap(2).to_u8()];
            for (name, (count, list)) in [("put", self.put), ("delete", self.delete)] {
                bytes.push(Marker::FixStr(name.len() as u8).to_u8());
                bytes.extend(
                    name.bytes().chain([Marker::Array32.to_u8()]).chain(count.to_be_bytes()),
                );
                bytes.extend(list);
            }
            Rows::encoded(table, bytes)
        })
    }
}

/// [`Changes`] to one table, without their type.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Rows {
    pub(crate) table: Cow<'static, str>,
    pub(crate) bytes: usize,
    pub(super) changes: Packet,
    /// If they were made here, of types that need a check.
    #[serde(skip)]
    compare: Option<CompareItems>,
}

impl Rows {
    /// Sets each of these keys, or deletes it. No key may come twice.
    pub(crate) fn of<K: Key, V: Data>(
        table: &'static str,
        rows: impl IntoIterator<Item = (K, Option<V>)>,
    ) -> Self {
        let mut changes = Changes::with_capacity(0);
        for (key, value) in rows {
            changes.add(&key, value.as_ref());
        }
        changes.into_any_rows(table)
    }

    pub(super) fn encoded(table: &'static str, changes: Vec<u8>) -> Self {
        let (table, bytes) = (table.into(), changes.len());
        Self { table, bytes, compare: None, changes: Packet::encoded(changes) }
    }

    pub(crate) fn check_round_trip(&self) -> Result<()> {
        self.compare.map_or(Ok(()), |compare| self.changes.check_round_trip(compare))
    }

    fn untyped(&self) -> Result<Changes<rmpv::Value, rmpv::Value>> {
        codec::decode(self.changes.bytes()?)
    }

    /// The keys that are put, and then those that are deleted.
    pub(super) fn stored_keys(&self) -> Result<impl Iterator<Item = rmpv::Value>> {
        let changes: Changes<rmpv::Value, IgnoredAny> = codec::decode(self.changes.bytes()?)?;
        Ok(changes.put.into_iter().map(|(key, _)| key).chain(changes.delete))
    }

    /// Each key with its new value, or with `None` if it is deleted.
    pub(crate) fn plain(&self) -> Result<impl Iterator<Item = (rmpv::Value, Option<rmpv::Value>)>> {
        let Changes { put, delete, .. } = self.untyped()?;
        let put = put.into_iter().map(|(key, value)| (key, Some(value)));
        Ok(put.chain(delete.into_iter().map(|key| (key, None))))
    }

    /// Hands `change` each key, with its value unless it is deleted.
    pub(crate) fn rewrite(
        &mut self,
        mut change: impl FnMut(&mut rmpv::Value, Option<&mut rmpv::Value>) -> Result<()>,
    ) -> Result<()> {
        let mut changes = self.untyped()?;
        changes.put.iter_mut().try_for_each(|(key, value)| change(key, Some(value)))?;
        changes.delete.iter_mut().try_for_each(|key| change(key, None))?;
        self.changes = Packet::encoded(codec::encode(&changes)?);
        Ok(())
    }
}

/// A walk over a table's slots that can pause.
#[derive(Debug)]
pub(crate) struct Scan {
    slots: Range<usize>,
    last_cuts: Range<u64>,
    /// For a copy: the encoded key from which it has yet to read the disk. It is empty at first.
    pub(super) rest: Option<Vec<u8>>,
}

impl Scan {
    pub(super) fn new(slots: usize, last_cuts: Range<u64>) -> Self {
        Self { slots: 0..slots, last_cuts, rest: None }
    }

    pub(super) fn next(&mut self) -> Option<usize> {
        self.slots.next()
    }

    pub(super) fn skip_to(&mut self, slot: usize) {
        self.slots.start = slot.min(self.slots.end);
    }

    pub(super) fn wants_any_until(&self, last_cut: u64) -> bool {
        self.last_cuts.start <= last_cut
    }

    pub(super) fn wants(&self, last_cut: u64) -> bool {
        self.last_cuts.contains(&last_cut)
    }

    pub(super) fn has_yet_to_reach(&self, slot: usize) -> bool {
        self.slots.contains(&slot)
    }

    /// The first cut whose rows it wants.
    pub(super) fn first_cut(&self) -> u64 {
        self.last_cuts.start
    }

    pub(super) fn has_slots(&self) -> bool {
        !self.slots.is_empty()
    }

    pub(crate) fn is_done(&self) -> bool {
        self.slots.is_empty() && self.rest.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_or_value_that_would_not_come_back_is_found_wherever_it_is() {
        let check = |last| {
            let good = (0..40).map(|n| (Some(Some(n)), (n % 2 == 0).then_some(Some(Some(n)))));
            Rows::of::<Option<Option<u8>>, _>("test", good.chain([last])).check_round_trip()
        };
        assert!(check((None, Some(None))).is_ok());
        for bad in [(Some(None), Some(None)), (None, Some(Some(None))), (Some(None), None)] {
            assert!(check(bad).unwrap_err().to_string().contains("another value"));
        }
    }

    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<Changes<u8, bool>>("changes-1");
    }
}
