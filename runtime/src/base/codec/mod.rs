//! Turning values into bytes and back, safely.
//!
//! Values are MessagePack with named fields: the compact form misreads reordered fields without
//! a word. No length or depth in the bytes is taken on trust.
//!
//! rmp-serde writes and reads the files and messages. The records and rows inside them go through
//! `writer` and `reader`, which give the same bytes but for `names`; `docs/performance.md` has what that gains.

mod addresses;
mod encoded;
mod fit;
mod frame;
mod json;
mod names;
mod outline;
mod packet;
mod reader;
mod round_trip;
mod typed;
mod walk;
mod weight;
mod writer;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::encoded::{Encoded, SmallBytes, preview_encoded, with_encoding};
pub(crate) use self::fit::AllowedLoss;

pub(crate) use self::frame::{FrameKind, HEADER_BYTES, MAGIC, body_bytes, frame, frames, unframe};
pub(crate) use self::json::to_json;
pub(crate) use self::names::{Batch, serialize_batch};
#[cfg(test)]
pub(crate) use self::outline::assert_pinned;
pub(crate) use self::outline::outline;
pub(crate) use self::packet::CompareItems;
pub use self::packet::Packet;
#[cfg(feature = "cluster")]
pub(crate) use self::packet::PacketId;
pub(crate) use self::round_trip::{ItemCheck, is_plain};
pub(crate) use self::typed::Storable;
pub(crate) use self::walk::{digest, is_finite};
pub(crate) use self::weight::{AHEAD, heap_bytes, measure, prefetch, weigh};
use crate::base::error::{Error, ErrorKind, Result, excerpt};

pub(crate) fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(64);
    encode_into(&mut bytes, value).map(|()| bytes)
}

pub(crate) fn encode_into<T: Serialize + ?Sized>(bytes: &mut Vec<u8>, value: &T) -> Result<()> {
    writer::write(bytes, value).map_err(encoding)
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    reader::read(bytes, false).map_err(encoding)
}

/// As [`decode`], for what may hold a user's types.
pub(crate) fn decode_data<T: Storable>(bytes: &[u8]) -> Result<T> {
    let error = match decode(bytes) {
        Ok(value) => return Ok(value),
        Err(error) => error,
    };
    let Some(value) = addresses::decode_as_text(bytes, typed::decoder::<T>()) else {
        return Err(error);
    };
    match (value as Box<dyn std::any::Any>).downcast() {
        Ok(value) => Ok(*value),
        Err(_) => Err(error),
    }
}

/// Fails unless `value` is what `bytes`, its encoding, decode to.
pub(crate) fn check_round_trip<T: Storable>(value: &T, bytes: &[u8]) -> Result<()> {
    round_trip::check(value, bytes)
}

/// A short, readable form of a value, for messages and dead letters.
pub(crate) fn preview(value: &impl Serialize) -> String {
    let text = measure(value)
        .map_err(|error| error.to_string())
        .and_then(|_| serde_json::to_string(value).map_err(|error| error.to_string()));
    excerpt(&text.unwrap_or_else(|reason| format!("(not shown: {reason})")), 4096)
}

fn encoding(reason: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Encoding, excerpt(&reason.to_string(), 500))
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, HashMap, HashSet};

    use serde::Deserialize;

    use super::*;

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    enum Tree {
        Leaf,
        Node { child: Box<Tree> },
    }

    fn tree(depth: usize) -> Tree {
        (0..depth).fold(Tree::Leaf, |child, _| Tree::Node { child: Box::new(child) })
    }

    #[test]
    fn whatever_is_encoded_can_be_decoded() {
        let encodable: Vec<_> = (0..300).map(tree).filter(|tree| encode(tree).is_ok()).collect();
        assert!((walk::DEEPEST..300).contains(&encodable.len()));
        for tree in encodable {
            assert_eq!(decode::<Tree>(&encode(&tree).unwrap()).unwrap(), tree);
        }
    }

    #[test]
    fn forged_lengths_depths_and_trailing_bytes_are_refused() {
        let message = |bytes: &[u8]| decode::<rmpv::Value>(bytes).unwrap_err().to_string();
        assert!(message(&[0xdd, 0xff, 0xff, 0xff, 0xff, 0]).contains("cut short"));
        assert!(message(&[0x91; 100_000]).contains("nested"));
        assert!(message(&[1, 2]).contains("follow"));
        assert!(message(&[]).contains("cut short"));
    }

    #[test]
    fn a_digest_ignores_the_order_of_maps_and_sets_but_not_of_lists() {
        let pairs = || (0..50u32).map(|n| (n, n * n));
        let sorted = digest(&pairs().collect::<BTreeMap<_, _>>());
        assert_eq!(digest(&pairs().collect::<HashMap<_, _>>()), sorted);
        assert_ne!(digest(&pairs().map(|(a, b)| (b, a)).collect::<HashMap<_, _>>()), sorted);
        let set = || digest(&pairs().collect::<HashSet<_>>());
        assert_eq!(set(), set());
        assert_ne!(digest(&vec![1, 2]), digest(&vec![2, 1]));
        assert_ne!(digest(&("ab", "c")), digest(&("a", "bc")));
    }
}
