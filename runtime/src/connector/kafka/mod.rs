//! Kafka as a source and a sink. A message's value is its record, as JSON.

mod sink;
mod source;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::config::FromClientConfig;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};

pub use self::sink::KafkaSink;
pub use self::source::KafkaSource;
use super::blocking;
use crate::base::config::Tls;
use crate::base::failure::Failure;

/// How long a broker may take over one request.
const PATIENCE: Duration = Duration::from_secs(10);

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
pub struct Kafka {
    properties: BTreeMap<String, String>,
    encrypted: bool,
    logs_in: bool,
}

impl Kafka {
    /// The cluster with these brokers: hosts and ports, with commas between them.
    pub fn new(brokers: &str) -> Self {
        Self { properties: BTreeMap::new(), encrypted: false, logs_in: false }
            .set("bootstrap.servers", brokers)
    }

    /// Logs in by SASL. The `mechanism` is `PLAIN`, `SCRAM-SHA-256` or `SCRAM-SHA-512`.
    pub fn login(self, mechanism: &str, user: &str, password: &str) -> Self {
        let kafka = Self { logs_in: true, ..self };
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
        files.fold(Self { encrypted: true, ..self }, |it, (key, file)| {
            it.set(&key, &file.to_string_lossy())
        })
    }

    /// Sets any other property of librdkafka. Those that exactly-once rests on cannot be changed.
    pub fn set(mut self, property: &str, value: &str) -> Self {
        self.properties.insert(property.to_owned(), value.to_owned());
        self
    }

    /// A source of every partition of `topic`.
    pub fn source<T>(&self, topic: &str) -> KafkaSource<T> {
        KafkaSource::new(self.clone(), topic)
    }

    /// A sink into `topic`.
    pub fn sink<T>(&self, topic: &str) -> KafkaSink<T> {
        KafkaSink::new(self.clone(), topic)
    }

    fn client<C>(
        &self,
        defaults: &[(&str, &str)],
        fixed: &[(&str, &str)],
    ) -> Result<Client<C>, Failure>
    where
        C: FromClientConfig + Send + Sync + 'static,
    {
        let protocol = match (self.logs_in, self.encrypted) {
            (false, false) => "plaintext",
            (false, true) => "ssl",
            (true, false) => "sasl_plaintext",
            (true, true) => "sasl_ssl",
        };
        let chosen = self.properties.iter().map(|(key, value)| (&**key, &**value));
        let all = defaults.iter().copied().chain([("security.protocol", protocol)]).chain(chosen);
        let mut config = ClientConfig::new();
        for (key, value) in all.chain(fixed.iter().copied()) {
            config.set(key, value);
        }
        Ok(Client(Some(Arc::new(config.create().map_err(Failure::fatal)?))))
    }

    /// A consumer that reads what is committed, from where it is told to, and stores no offset.
    fn consumer<C: FromClientConfig + Send + Sync + 'static>(&self) -> Result<Client<C>, Failure> {
        let defaults = [
            ("group.id", "standfast"),
            ("queued.max.messages.kbytes", "16384"),
            ("fetch.queue.backoff.ms", "10"),
        ];
        let fixed = [
            ("enable.auto.commit", "false"),
            ("enable.partition.eof", "true"),
            ("auto.offset.reset", "error"),
            ("isolation.level", "read_committed"),
        ];
        self.client(&defaults, &fixed)
    }
}

impl fmt::Debug for Kafka {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kafka")
            .field("brokers", &self.properties.get("bootstrap.servers"))
            .finish_non_exhaustive()
    }
}

/// A consumer needs a group's name, but we use no group. And it finds its way round one broker.
fn is_harmless(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::{BrokerTransportFailure, GroupAuthorizationFailed};
    matches!(error.rdkafka_error_code(), Some(BrokerTransportFailure | GroupAuthorizationFailed))
}

/// A client of librdkafka. Its requests block, and so does closing it: both leave the worker.
struct Client<C: Send + Sync + 'static>(Option<Arc<C>>);

impl<C: Send + Sync + 'static> Client<C> {
    async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&C) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T, Failure> {
        let client = Self(self.0.clone());
        blocking(move || Ok(call(&client)?)).await
    }
}

impl<C: Send + Sync + 'static> Deref for Client<C> {
    type Target = C;

    fn deref(&self) -> &C {
        self.0.as_ref().expect("only `drop` takes the client")
    }
}

impl<C: Send + Sync + 'static> Drop for Client<C> {
    fn drop(&mut self) {
        if let (Some(client), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn_blocking(|| drop(client));
        }
    }
}

impl<C: Send + Sync + 'static> fmt::Debug for Client<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Client")
    }
}
