//! The key that an item of a map or a list belongs to.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// It is compared, hashed and stored as its key is.
#[derive(Clone)]
pub(crate) enum Owner<K> {
    Own(K),
    /// One copy for all the items of a key that owns memory, and for their deltas.
    Shared(Arc<K>),
}

impl<K: Clone> Owner<K> {
    /// A copy of `key` that is cheap to copy again.
    pub(super) fn new(key: &K) -> Self {
        match std::mem::needs_drop::<K>() {
            true => Self::Shared(Arc::new(key.clone())),
            false => Self::Own(key.clone()),
        }
    }
}

impl<K> Deref for Owner<K> {
    type Target = K;

    #[inline]
    fn deref(&self) -> &K {
        match self {
            Self::Own(key) => key,
            Self::Shared(key) => key,
        }
    }
}

impl<K> Borrow<K> for Owner<K> {
    #[inline]
    fn borrow(&self) -> &K {
        self
    }
}

impl<K: Eq> PartialEq for Owner<K> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq::<K>(&**self, &**other) || **self == **other
    }
}

impl<K: Eq> Eq for Owner<K> {}

impl<K: Ord> PartialOrd for Owner<K> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<K: Ord> Ord for Owner<K> {
    fn cmp(&self, other: &Self) -> Ordering {
        K::cmp(self, other)
    }
}

impl<K: Hash> Hash for Owner<K> {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        K::hash(self, hasher);
    }
}

impl<K: Serialize> Serialize for Owner<K> {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        K::serialize(self, serializer)
    }
}

impl<'de, K: Deserialize<'de>> Deserialize<'de> for Owner<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        K::deserialize(deserializer).map(Self::Own)
    }
}
