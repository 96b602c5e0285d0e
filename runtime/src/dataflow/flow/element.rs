//! What travels on a channel.

use serde::{Deserialize, Serialize};

use crate::base::codec;
use crate::base::time::Timestamp;

/// An element that is not a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Mark {
    /// No more records before this time are expected.
    #[serde(rename = "w")]
    Watermark(Timestamp),
    /// The sender should not hold the watermark back.
    Idle,
    /// It should again.
    Active,
    /// Nothing follows.
    End,
    /// Among restored elements: the watermark of the key groups `first..end`.
    Floor { first: u16, end: u16, time: Timestamp },
}

impl Mark {
    /// Only the end of input may take the watermark to the end of time.
    pub(crate) fn watermark(time: Timestamp) -> Self {
        Self::Watermark(time.min(Timestamp::from_millis(i64::MAX - 1)))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Element<T> {
    Record(T, Timestamp),
    Mark(Mark),
}

impl<T: Serialize> Element<T> {
    #[inline]
    pub(super) fn digest(&self) -> u64 {
        match self {
            Self::Record(record, time) => codec::digest(record) ^ time.as_millis() as u64,
            Self::Mark(mark) => codec::digest(mark),
        }
    }

    #[inline]
    pub(crate) fn record(&self) -> Option<&T> {
        match self {
            Self::Record(record, _) => Some(record),
            Self::Mark(_) => None,
        }
    }
}

impl<T: Clone> Element<&T> {
    pub(super) fn cloned(self) -> Element<T> {
        match self {
            Self::Record(record, time) => Element::Record(record.clone(), time),
            Self::Mark(mark) => Element::Mark(mark),
        }
    }
}
