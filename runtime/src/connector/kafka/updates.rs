//! Updates as keyed messages and tombstones.

use super::{Kafka, KafkaEnvelope, KafkaSink};
use crate::base::data::{Data, Key};
use crate::connector::format::{Format, Loading, Misfit};
use crate::connector::json;
use crate::dataflow::update::Update;

/// An update as its value alone.
struct Values<F>(F);

impl<K, V, F: Format<V>> Format<Update<K, V>> for Values<F> {
    fn encode(&self, update: &Update<K, V>) -> Result<Vec<u8>, Misfit> {
        self.0.encode(update.value.as_ref().ok_or("a delete must be sent as a tombstone")?)
    }

    fn decode(&self, _: &[u8]) -> Result<Update<K, V>, Misfit> {
        Err("a value is not a whole update".into())
    }

    fn load(&self, bytes: Option<&[u8]>) -> Option<Loading<'_>> {
        self.0.load(bytes)
    }
}

fn envelope<K: Key, V>(update: &Update<K, V>) -> Result<KafkaEnvelope, String> {
    let key = json::encode(&update.key).map_err(|cause| format!("its key: {cause}"))?;
    let envelope = KafkaEnvelope::new().key(serde_json::from_str::<String>(&key).unwrap_or(key));
    Ok(if update.value.is_some() { envelope } else { envelope.tombstone() })
}

impl Kafka {
    /// A sink for [`Stream::apply`](crate::Stream::apply), which keeps a compacted `topic` equal to
    /// the rows that updates make. A key is written as its text, or else as JSON. A value is in
    /// `format`, and a delete is a tombstone.
    ///
    /// ```
    /// # fn save(amounts: standfast::Keyed<String, i64>) {
    /// let sink = standfast::Kafka::new("localhost:9092").updates("totals", standfast::format::Json);
    /// amounts.aggregate("totals", |sum: &mut i64, amount| *sum += amount).apply("kafka", sink);
    /// # }
    /// ```
    pub fn updates<K: Key, V: Data>(
        &self,
        topic: &str,
        format: impl Format<V>,
    ) -> KafkaSink<Update<K, V>> {
        self.sink(topic).format(Values(format)).try_envelope(envelope)
    }
}
