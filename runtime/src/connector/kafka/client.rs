//! Clients of librdkafka, and what source and sink both ask of them.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::admin::{AdminClient, AdminOptions, ResourceSpecifier};
use rdkafka::client::DefaultClientContext;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::{Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::producer::{BaseProducer, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};

use crate::base::error::excerpt;
use crate::base::failure::Failure;
use crate::connector::blocking;

/// How long a broker may take over one request.
pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// A topic, and one of its partitions.
pub(super) type Place = (Arc<str>, i32);

pub(super) type Admin = Client<AdminClient<DefaultClientContext>>;

/// The last thing that went wrong in a client. A call that times out does not say why, such as
/// that a login was refused.
#[derive(Default)]
pub(super) struct Trouble(Mutex<Option<String>>);

impl ClientContext for Trouble {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(?level, facility, "{message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        use RDKafkaErrorCode::{AllBrokersDown, PartitionEOF};
        if !matches!(error.rdkafka_error_code(), Some(AllBrokersDown | PartitionEOF)) {
            tracing::debug!(%error, "{reason}");
            *self.0.lock() = Some(reason.to_owned());
        }
    }
}

impl ProducerContext for Trouble {
    type DeliveryOpaque = ();

    fn delivery(&self, _: &DeliveryResult<'_>, (): ()) {}
}

impl Trouble {
    pub(super) fn explain(&self, failure: Failure) -> Failure {
        self.0.lock().take().into_iter().fold(failure, Failure::context)
    }
}

#[derive(Clone, Default)]
pub(super) struct Brokers {
    pub(super) properties: BTreeMap<String, String>,
    pub(super) encrypted: bool,
    pub(super) logs_in: bool,
}

impl Brokers {
    /// The user's properties go over `defaults`, and `fixed` over those.
    pub(super) fn client<X: ClientContext, C>(
        &self,
        context: X,
        defaults: &[(&str, &str)],
        fixed: &[(&str, &str)],
    ) -> Result<Client<C>, Failure>
    where
        C: FromClientConfigAndContext<X> + Send + Sync + 'static,
    {
        let protocol = match (self.logs_in, self.encrypted) {
            (false, false) => "plaintext",
            (false, true) => "ssl",
            (true, false) => "sasl_plaintext",
            (true, true) => "sasl_ssl",
        };
        let usual = [
            ("security.protocol", protocol),
            ("socket.nagle.disable", "true"),
            // A new client waits half of this between the first broker and the next.
            ("reconnect.backoff.ms", "20"),
        ];
        let chosen = self.properties.iter().map(|(key, value)| (&**key, &**value));
        let mut config = ClientConfig::new();
        for (key, value) in
            defaults.iter().copied().chain(usual).chain(chosen).chain(fixed.iter().copied())
        {
            config.set(key, value);
        }
        Ok(Client(Some(Arc::new(config.create_with_context(context).map_err(Failure::fatal)?))))
    }

    /// A consumer that reads what is committed, from where it is told to, and stores no offset.
    pub(super) fn consumer<X: ClientContext, C>(
        &self,
        context: X,
        fixed: &[(&str, &str)],
    ) -> Result<Client<C>, Failure>
    where
        C: FromClientConfigAndContext<X> + Send + Sync + 'static,
    {
        let defaults = [
            ("group.id", "standfast"),
            ("check.crcs", "true"),
            ("queued.max.messages.kbytes", "8192"),
            ("fetch.queue.backoff.ms", "5"),
            // Other requests to a broker wait behind a fetch.
            ("fetch.wait.max.ms", "100"),
        ];
        let exact = [
            ("enable.auto.commit", "false"),
            ("enable.partition.eof", "true"),
            ("auto.offset.reset", "error"),
            ("isolation.level", "read_committed"),
        ];
        self.client(context, &defaults, &[&exact, fixed].concat())
    }

    pub(super) fn admin(&self) -> Result<Admin, Failure> {
        self.client(DefaultClientContext, &[], &[("allow.auto.create.topics", "false")])
    }

    /// `failure`, with what a new client meets on its way to the brokers.
    pub(super) async fn diagnose(&self, failure: Failure) -> Failure {
        let Ok(client) = self.client::<_, BaseProducer<Trouble>>(
            Trouble::default(),
            &[],
            &[("allow.auto.create.topics", "false")],
        ) else {
            return failure;
        };
        let _ = client
            .call(|it| {
                let outcome = it.client().fetch_metadata(Some("standfast"), Duration::from_secs(1));
                it.poll(Duration::from_millis(10));
                outcome.map(drop)
            })
            .await;
        client.context().explain(failure)
    }
}

impl Admin {
    pub(super) fn options() -> AdminOptions {
        AdminOptions::new()
            .request_timeout(Some(CALL_TIMEOUT))
            .operation_timeout(Some(CALL_TIMEOUT))
    }

    /// How many replicas the partitions of `topic` have, if it exists.
    pub(super) async fn replicas(&self, topic: &str) -> Result<Option<i32>, Failure> {
        let topic = topic.to_owned();
        let count = move |admin: &AdminClient<DefaultClientContext>| {
            let metadata = admin.inner().fetch_metadata(Some(&topic), CALL_TIMEOUT)?;
            let partitions = metadata.topics().iter().flat_map(|it| it.partitions());
            Ok(partitions.map(|it| it.replicas().len() as i32).min())
        };
        self.call(count).await
    }

    /// The settings of `topic`. There are none if it does not exist, or we may not see them.
    pub(super) async fn settings(&self, topic: &str) -> Result<BTreeMap<String, String>, Failure> {
        let found =
            self.describe_configs([&ResourceSpecifier::Topic(topic)], &Self::options()).await?;
        let entries = found.into_iter().flatten().flat_map(|resource| resource.entries);
        Ok(entries.filter_map(|entry| Some((entry.name, entry.value?))).collect())
    }
}

/// Refuses what Kafka would not take for a topic's name.
pub(super) fn check_name(topic: &str) -> Result<(), String> {
    let is_legal = |it: u8| it.is_ascii_alphanumeric() || b"._-".contains(&it);
    if (1..=249).contains(&topic.len())
        && topic.bytes().all(is_legal)
        && !matches!(topic, "." | "..")
    {
        return Ok(());
    }
    Err(format!(
        "{:?} is no topic's name, which has 1 to 249 letters, digits, `.`, `_` and `-`",
        excerpt(topic, 100)
    ))
}

pub(super) fn list<'a>(
    offsets: impl IntoIterator<Item = (&'a Place, Offset)>,
) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for ((topic, partition), offset) in offsets {
        list.add_partition_offset(topic, *partition, offset)?;
    }
    Ok(list)
}

/// Those of `list` that are real offsets.
pub(super) fn unlist(list: &TopicPartitionList) -> KafkaResult<BTreeMap<Place, i64>> {
    let mut offsets = BTreeMap::new();
    for element in list.elements() {
        element.error()?;
        if let Offset::Offset(offset) = element.offset() {
            offsets.insert((element.topic().into(), element.partition()), offset);
        }
    }
    Ok(offsets)
}

/// The offset of each of `places` at its beginning, its end or a time. This blocks.
pub(super) fn offsets_at<X: ConsumerContext>(
    consumer: &impl Consumer<X>,
    places: &[Place],
    at: Offset,
) -> KafkaResult<BTreeMap<Place, i64>> {
    if places.is_empty() {
        return Ok(BTreeMap::new());
    }
    unlist(
        &consumer.offsets_for_times(list(places.iter().map(|place| (place, at)))?, CALL_TIMEOUT)?,
    )
}

/// A consumer needs a group's name, but we join none. And it finds its way round one broker.
pub(super) fn is_harmless(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::{BrokerTransportFailure, GroupAuthorizationFailed};
    matches!(error.rdkafka_error_code(), Some(BrokerTransportFailure | GroupAuthorizationFailed))
}

/// A client of librdkafka. Its requests block, and so does closing it: both leave the worker.
pub(super) struct Client<C: Send + Sync + 'static>(Option<Arc<C>>);

impl<C: Send + Sync + 'static> Client<C> {
    pub(super) async fn call<T: Send + 'static>(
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
