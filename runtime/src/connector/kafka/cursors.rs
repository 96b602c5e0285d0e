//! How far a task has read each of its partitions.

use std::collections::BTreeMap;
use std::sync::Arc;

use rdkafka::Message;
use rdkafka::message::BorrowedMessage;
use serde::{Deserialize, Serialize};

use super::client::Place;
use crate::base::failure::Failure;
use crate::dataflow::flow::Seen;

/// The entry that says that the task has begun, even if it has no partition.
const BEGUN: i32 = -1;

/// In stored format 1 a key is a partition of the source's one topic. Now it is only a number.
pub(super) type Position = BTreeMap<i32, Cursor>;

/// How much of one partition has been read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cursor {
    pub(super) next: i64,
    pub(super) seen: Seen,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    place: Option<Place>,
    /// The offset and the fingerprint of the last message. They tell the topic from another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) last: Option<(i64, u32)>,
    /// Where to stop.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) end: Option<i64>,
}

impl Cursor {
    pub(super) fn at(next: i64) -> Self {
        Self { next, seen: Seen::NOTHING, place: None, last: None, end: None }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.end.is_some_and(|end| self.next >= end)
    }
}

/// Of a message's time, its length and how it begins. The stored format fixes it.
pub(super) fn fingerprint(message: &BorrowedMessage<'_>) -> u32 {
    let (value, mut hasher) = (message.payload().unwrap_or_default(), crc32fast::Hasher::new());
    hasher.update(&message.timestamp().to_millis().unwrap_or(0).to_le_bytes());
    hasher.update(&(value.len() as u64).to_le_bytes());
    hasher.update(&value[..value.len().min(64)]);
    hasher.finalize()
}

/// The cursors in `position`, unless the task has never begun. Those of format 1 do not say of
/// which topic they are, so there must be an `only` one.
pub(super) fn unpack(
    position: &Position,
    only: Option<&Arc<str>>,
) -> Result<Option<BTreeMap<Place, Cursor>>, Failure> {
    let placed = |(&key, it): (_, &Cursor)| {
        Some((it.place.clone().or_else(|| Some((only?.clone(), key)))?, it.clone()))
    };
    let cursors: Option<_> =
        position.iter().filter(|(key, _)| **key != BEGUN).map(placed).collect();
    let unclear =
        "its offsets are from a release that read one topic; run once with that topic alone";
    Ok(Some(cursors.ok_or_else(|| Failure::fatal(unclear))?).filter(|_| !position.is_empty()))
}

pub(super) fn pack<'a>(
    cursors: impl Iterator<Item = (&'a Place, &'a Cursor)>,
    is_backfill: bool,
) -> Position {
    let placed = cursors.map(|(place, it)| Cursor { place: Some(place.clone()), ..it.clone() });
    (0..)
        .zip(placed)
        .chain([(BEGUN, Cursor { end: is_backfill.then_some(0), ..Cursor::at(0) })])
        .collect()
}

/// Whether the partitions in `position` are all that the task is to read.
pub(super) fn is_backfill(position: &Position) -> bool {
    position.get(&BEGUN).is_some_and(|begun| begun.end.is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_of_format_1_needs_one_topic_to_belong_to() {
        let (old, topic) = (Position::from([(3, Cursor::at(7))]), Arc::from("topic"));
        assert_eq!(unpack(&old, Some(&topic)).unwrap().unwrap()[&(topic, 3)].next, 7);
        assert!(unpack(&old, None).is_err());
    }
}
