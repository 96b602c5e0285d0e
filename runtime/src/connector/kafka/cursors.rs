//! How far a task has read each of its partitions.

use std::collections::BTreeMap;
use std::sync::Arc;

use rdkafka::Message;
use rdkafka::message::BorrowedMessage;
use serde::{Deserialize, Serialize};

use super::client::Place;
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

/// The cursors in `position`, unless the task has never begun. `topic` is that of format 1.
pub(super) fn unpack(position: &Position, topic: &Arc<str>) -> Option<BTreeMap<Place, Cursor>> {
    let cursors = position.iter().filter(|(key, _)| **key != BEGUN);
    let placed =
        |(&key, it): (_, &Cursor)| (it.place.clone().unwrap_or((topic.clone(), key)), it.clone());
    (!position.is_empty()).then(|| cursors.map(placed).collect())
}

pub(super) fn pack<'a>(cursors: impl Iterator<Item = (&'a Place, &'a Cursor)>) -> Position {
    let placed = cursors.map(|(place, it)| Cursor { place: Some(place.clone()), ..it.clone() });
    (0..).zip(placed).chain([(BEGUN, Cursor::at(0))]).collect()
}
