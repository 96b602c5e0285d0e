//! Kafka as a source and a sink.

mod assignment;
mod client;
mod cursors;
mod lane;
mod message;
mod producer;
mod progress;
mod sink;
mod source;
mod subscription;
mod token;
mod updates;

use std::fmt;

use self::client::Brokers;
pub use self::message::{KafkaEnvelope, KafkaMessage};
pub use self::sink::KafkaSink;
pub use self::source::KafkaSource;
pub use self::subscription::KafkaStart;
use self::subscription::Subscription;
use super::format::Format;
use crate::base::config::Tls;
use crate::base::data::Data;

/// How to reach a Kafka cluster.
///
/// ```
/// use standfast::{Job, Kafka};
///
/// let kafka = Kafka::new("localhost:9092");
/// let job = Job::new("double");
/// job.source("in", kafka.source::<i64>("numbers"))
///     .map(|number| 2 * number)
///     .sink("out", kafka.sink("doubles"));
/// ```
#[derive(Clone)]
#[must_use]
pub struct Kafka(Brokers);

impl Kafka {
    /// The cluster with these brokers: hosts and ports, with commas between them.
    pub fn new(brokers: &str) -> Self {
        Self(Brokers::default()).set("bootstrap.servers", brokers)
    }

    /// Logs in by SASL. The `mechanism` is `PLAIN`, `SCRAM-SHA-256` or `SCRAM-SHA-512`.
    pub fn login(self, mechanism: &str, user: &str, password: &str) -> Self {
        let kafka = Self(Brokers { logs_in: true, ..self.0 });
        kafka
            .set("sasl.mechanism", mechanism)
            .set("sasl.username", user)
            .set("sasl.password", password)
    }

    /// Requires TLS. With `Tls::default()` the system's authorities are trusted.
    pub fn tls(self, tls: Tls) -> Self {
        let files = [("ca", tls.ca), ("certificate", tls.certificate), ("key", tls.key)];
        let files = files
            .into_iter()
            .filter_map(|(name, file)| Some((format!("ssl.{name}.location"), file?)));
        files.fold(Self(Brokers { encrypted: true, ..self.0 }), |it, (key, file)| {
            it.set(&key, &file.to_string_lossy())
        })
    }

    /// Sets any other property of librdkafka. Those that exactly-once rests on cannot be changed.
    pub fn set(mut self, property: &str, value: &str) -> Self {
        self.0.properties.insert(property.to_owned(), value.to_owned());
        self
    }

    /// A source of the values in every partition of `topic`.
    pub fn source<T>(&self, topic: &str) -> KafkaSource<T> {
        KafkaSource::new(self.0.clone(), Subscription::new(topic))
    }

    /// As [`Self::source`], of whole messages: with their keys, headers and times, and with
    /// tombstones. Their values are in `format`.
    pub fn messages<T: Data>(
        &self,
        topic: &str,
        format: impl Format<T>,
    ) -> KafkaSource<KafkaMessage<T>> {
        self.source(topic).of_messages(format)
    }

    /// A sink into `topic`.
    pub fn sink<T>(&self, topic: &str) -> KafkaSink<T> {
        KafkaSink::new(self.0.clone(), topic)
    }
}

impl fmt::Debug for Kafka {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kafka")
            .field("brokers", &self.0.properties.get("bootstrap.servers"))
            .finish_non_exhaustive()
    }
}
