//! What records, state and keys must be, and which task owns a key.

use std::hash::Hash;
use std::ops::Range;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::codec;

/// A record or a piece of state. Derive `Clone`, `Serialize` and `Deserialize` to get it.
///
/// A clone must be independent of the original: no `Arc<Mutex<_>>` or the like. It may be dropped
/// long after its use, on any thread, so nothing may wait for that.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a record or state of a job",
    note = "add `#[derive(Clone, serde::Serialize, serde::Deserialize)]`, and own its data (`String`, not `&str`)"
)]
pub trait Data: Serialize + DeserializeOwned + Clone + Send + Sync + 'static {}

impl<T: Serialize + DeserializeOwned + Clone + Send + Sync + 'static> Data for T {}

/// What records are grouped by. Equal keys must serialise alike.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a key",
    note = "add `#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]`"
)]
pub trait Key: Data + Hash + Ord {}

impl<T: Data + Hash + Ord> Key for T {}

/// The largest record that can be pushed, or read from a file.
pub(crate) const LARGEST_RECORD_BYTES: usize = 16 << 20;

/// `12` for `12.0`, which is how many tools write a whole number. Any other text is left alone.
pub(crate) fn without_zero_fraction(text: &str) -> &str {
    let is_zero = |(_, fraction): &(&str, &str)| {
        !fraction.is_empty() && fraction.bytes().all(|it| it == b'0')
    };
    text.split_once('.').filter(is_zero).map_or(text, |(whole, _)| whole)
}

/// Keys move between tasks in this many groups, so it is also the highest parallelism.
pub(crate) const KEY_GROUPS: usize = 256;

/// The group of a key. The stored format fixes this function.
#[inline]
pub(crate) fn key_group(key: &impl Serialize) -> usize {
    (codec::digest(key) >> 56) as usize
}

/// Which of an operator's parallel tasks this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    index: usize,
    count: usize,
}

impl Part {
    pub(crate) fn new(index: usize, count: usize) -> Self {
        Self { index, count }
    }

    /// This task's number, from 0.
    pub fn index(self) -> usize {
        self.index
    }

    /// How many tasks the operator has.
    pub fn count(self) -> usize {
        self.count
    }

    /// Whether the thing numbered `number` falls to this task when things are dealt out in turn.
    pub fn owns(self, number: usize) -> bool {
        number % self.count == self.index
    }

    /// This task's share of `items`. Over all tasks, each item is kept exactly once.
    pub fn split<T>(self, items: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
        items.into_iter().skip(self.index).step_by(self.count)
    }

    #[inline]
    pub(crate) fn owner_of(group: usize, count: usize) -> usize {
        group * count / KEY_GROUPS
    }

    pub(crate) fn groups(self) -> Range<usize> {
        let first = |index: usize| (index * KEY_GROUPS).div_ceil(self.count);
        first(self.index)..first(self.index + 1)
    }

    pub(crate) fn owns_key(self, key: &impl Serialize) -> bool {
        Self::owner_of(key_group(key), self.count) == self.index
    }
}

/// The name of a type, without its paths.
pub(crate) fn without_paths(type_name: &str) -> String {
    let paths = type_name.split_inclusive(['<', '(', '[', ',', ';', ' ']);
    paths.filter_map(|path| path.rsplit("::").next()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_group_has_the_one_owner_whose_range_holds_it() {
        for count in 1..=KEY_GROUPS {
            for group in 0..KEY_GROUPS {
                let holds = |&index: &usize| Part::new(index, count).groups().contains(&group);
                let owner = Part::owner_of(group, count);
                let near = owner.saturating_sub(1)..(owner + 2).min(count);
                assert_eq!(near.filter(holds).collect::<Vec<_>>(), [owner]);
            }
        }
    }

    #[test]
    fn consecutive_keys_spread_evenly() {
        let mut counts = [0; KEY_GROUPS];
        for key in 0..25_600u64 {
            counts[key_group(&key)] += 1;
        }
        for key in 0..25_600 {
            counts[key_group(&format!("user-{key}"))] += 1;
        }
        assert!(counts.iter().all(|count| (140..270).contains(count)), "{counts:?}");
    }
}
