//! A change to a row: what tables take in, and what results that change come as.

use serde::{Deserialize, Serialize};

use super::flow::Routed;
use crate::base::data::{Data, Key};

/// Sets the row of a key, or deletes it.
///
/// The updates of one key come in order, and each replaces the one before. To keep that order into
/// a destination, end the stream with [`Stream::apply`](crate::Stream::apply).
///
/// It will never have more fields, so it may be built and taken apart by name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Update<K, V> {
    /// Which row.
    pub key: K,
    /// What it now holds. `None` deletes it.
    pub value: Option<V>,
}

impl<K, V> Update<K, V> {
    /// Sets the row of `key`.
    pub fn put(key: K, value: V) -> Self {
        Self { key, value: Some(value) }
    }

    /// Deletes the row of `key`.
    pub fn delete(key: K) -> Self {
        Self { key, value: None }
    }

    /// The same update, with another form of value.
    pub fn map<U>(self, function: impl FnOnce(V) -> U) -> Update<K, U> {
        Update { key: self.key, value: self.value.map(function) }
    }
}

impl<K: Key, V: Data> Routed for Update<K, V> {
    type Key = K;

    fn key(&self) -> Option<&K> {
        Some(&self.key)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<super::Update<u8, bool>>("update-1");
    }
}
