//! Encoded values that are cheap to make and to copy, for the messages between actors.

use std::cell::Cell;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::ByteBuf;

use super::fit::{self, AllowedLoss};
use super::typed::Storable;
use super::walk::sum_of;
use super::{Packet, round_trip};
use crate::base::error::Result;

const INLINE_BYTES: usize = 22;
const LARGEST_SCRATCH_BYTES: usize = 64 << 10;
const NIL: u8 = 0xc0;

/// Bytes of which a copy allocates nothing.
#[derive(Clone)]
pub(crate) enum SmallBytes {
    Inline(u8, [u8; INLINE_BYTES]),
    Shared(Arc<[u8]>),
}

/// Shows `prefix` and the encoding of `value` to `take`.
pub(crate) fn with_encoding<R>(
    prefix: &[u8],
    value: &impl Serialize,
    take: impl FnOnce(&[u8]) -> R,
) -> Result<R> {
    thread_local!(static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
    let mut bytes = SCRATCH.take();
    bytes.clear();
    bytes.extend_from_slice(prefix);
    let taken = super::encode_into(&mut bytes, value).map(|()| take(&bytes));
    if bytes.capacity() <= LARGEST_SCRATCH_BYTES {
        SCRATCH.set(bytes);
    }
    taken
}

impl SmallBytes {
    pub(crate) const EMPTY: Self = Self::Inline(0, [0; INLINE_BYTES]);

    #[inline]
    pub(crate) fn new(bytes: &[u8]) -> Self {
        let mut inline = [0; INLINE_BYTES];
        match inline.get_mut(..bytes.len()) {
            Some(front) => {
                front.copy_from_slice(bytes);
                Self::Inline(bytes.len() as u8, inline)
            }
            None => Self::Shared(bytes.into()),
        }
    }
}

impl Deref for SmallBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline(length, bytes) => &bytes[..usize::from(*length)],
            Self::Shared(bytes) => bytes,
        }
    }
}

impl PartialEq for SmallBytes {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for SmallBytes {}

impl PartialOrd for SmallBytes {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for SmallBytes {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        (**self).cmp(other)
    }
}

impl Hash for SmallBytes {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (**self).hash(state);
    }
}

/// For bytes that are a name.
impl fmt::Display for SmallBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        String::from_utf8_lossy(self).fmt(f)
    }
}

impl Serialize for SmallBytes {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self)
    }
}

impl<'de> Deserialize<'de> for SmallBytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        ByteBuf::deserialize(deserializer).map(|bytes| Self::new(&bytes))
    }
}

/// A value of a user's type, encoded. Equal hash maps encode their items in different orders, so the
/// name tells a digest to ignore the order of the bytes.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename = "$unordered")]
pub(crate) struct Encoded(SmallBytes);

impl Encoded {
    /// Fails if `value` would be read back as another.
    pub(crate) fn of<T: Storable>(value: &T) -> Result<Self> {
        let bytes = with_encoding(&[], value, SmallBytes::new)?;
        // Only a nil can stand for two values, such as `None` and `Some(None)`.
        if size_of::<T>() > 0 && bytes.contains(&NIL) {
            round_trip::check(value, &bytes)?;
        }
        Ok(Self(bytes))
    }

    pub(crate) fn unit() -> Self {
        Self(SmallBytes::new(&[NIL]))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// The value, unless a `T` would read only part of it.
    pub(crate) fn read<T: Storable>(&self, allowed_loss: AllowedLoss<'_>) -> Result<T> {
        let value: T = super::decode_data(&self.0)?;
        let is_alike = |again: &[u8]| again == &*self.0 || sum_of(again) == sum_of(&self.0);
        if !with_encoding(&[], &value, is_alike)? {
            fit::check(&value, &self.0, allowed_loss)?;
        }
        Ok(value)
    }

    /// Whether it is the `Err` of a `Result`.
    pub(crate) fn is_err(&self) -> bool {
        self.0.starts_with(b"\x81\xa3Err")
    }

    pub(crate) fn to_packet(&self) -> Packet {
        Packet::encoded(self.0.to_vec())
    }

    pub(crate) fn preview(&self) -> String {
        preview_encoded(&self.0)
    }
}

/// An encoded value in a form for people.
pub(crate) fn preview_encoded(bytes: &[u8]) -> String {
    super::decode::<rmpv::Value>(bytes)
        .map_or_else(|error| error.to_string(), |it| super::preview(&it))
}
