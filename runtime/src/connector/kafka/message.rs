//! What a message has beside its value.

use serde::{Deserialize, Serialize};

use crate::base::time::Timestamp;

/// A message as it was read. See [`Kafka::messages`](crate::Kafka::messages).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KafkaMessage<T> {
    /// Its topic.
    pub topic: String,
    /// Its partition.
    pub partition: i32,
    /// Its offset.
    pub offset: i64,
    /// When it was made or appended, as its topic has it.
    pub timestamp: Option<Timestamp>,
    /// Its key.
    pub key: Option<Vec<u8>>,
    /// Its headers, in order. A name may come more than once.
    pub headers: Vec<(String, Option<Vec<u8>>)>,
    /// Its value. A tombstone has none.
    pub value: Option<T>,
}

/// Where one message goes, and what it has beside its value. See
/// [`KafkaSink::envelope`](crate::KafkaSink::envelope).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct KafkaEnvelope {
    pub(super) topic: Option<String>,
    pub(super) partition: Option<i32>,
    pub(super) timestamp: Option<Timestamp>,
    pub(super) key: Option<Vec<u8>>,
    pub(super) headers: Vec<(String, Vec<u8>)>,
    pub(super) is_tombstone: bool,
}

impl KafkaEnvelope {
    /// One that leaves everything to the sink.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sends it to this topic, and not the sink's own.
    pub fn topic(self, topic: impl Into<String>) -> Self {
        Self { topic: Some(topic.into()), ..self }
    }

    /// Sends it to this partition, whatever its key.
    pub fn partition(self, partition: i32) -> Self {
        Self { partition: Some(partition), ..self }
    }

    /// Gives it this time, after the start of 1970, and not that of its commit.
    pub fn timestamp(self, timestamp: Timestamp) -> Self {
        Self { timestamp: Some(timestamp), ..self }
    }

    /// Gives it a key.
    pub fn key(self, key: impl Into<Vec<u8>>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Adds a header.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<Vec<u8>>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Sends it without a value, which deletes its key from a compacted topic.
    pub fn tombstone(self) -> Self {
        Self { is_tombstone: true, ..self }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<super::KafkaMessage<u8>>("kafka-message-1");
    }
}
