//! The progress topic, where each transaction notes how far its task has come.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rdkafka::admin::{NewTopic, TopicReplication};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{Message, Offset};

use super::client::{Admin, CALL_TIMEOUT, is_harmless, list};
use crate::base::failure::Failure;
use crate::dataflow::endpoint::BatchId;

/// The header that has a note's ends.
pub(super) const ENDS: &str = "ends";

#[derive(Clone, Debug)]
pub(super) struct Note {
    pub(super) batch: BatchId,
    /// How many of its messages are committed, unless all are.
    pub(super) done: Option<usize>,
    /// How far the task has filled each partition of the sink's topic.
    pub(super) ends: BTreeMap<i32, i64>,
}

impl Note {
    /// Its value, and its header.
    pub(super) fn to_text(&self) -> (String, String) {
        let done = self.done.map(|done| format!("/{done}")).unwrap_or_default();
        (format!("{}{done}", self.batch), serde_json::to_string(&self.ends).unwrap_or_default())
    }

    fn read(message: &BorrowedMessage<'_>) -> Option<Self> {
        let mut parts = message.payload_view::<str>()?.ok()?.splitn(2, '/');
        let (batch, done) =
            (parts.next()?.parse().ok()?, parts.next().map(str::parse).transpose().ok()?);
        let ends = message.headers().and_then(|all| all.iter().find(|it| it.key == ENDS)?.value);
        Some(Self {
            batch,
            done,
            ends: ends.map(serde_json::from_slice).transpose().ok()?.unwrap_or_default(),
        })
    }
}

/// Creates the topic if there is none, with as many replicas as the `output` has, and refuses one that
/// would forget.
pub(super) async fn ensure(admin: &Admin, topic: &str, output: &str) -> Result<(), Failure> {
    let settings = admin.settings(topic).await?;
    let Some(policy) = settings.get("cleanup.policy") else {
        const BROKERS_DEFAULT: i32 = -1;
        let replicas = admin.replicas(output).await?.unwrap_or(BROKERS_DEFAULT);
        let new = NewTopic::new(topic, 1, TopicReplication::Fixed(replicas))
            .set("cleanup.policy", "compact");
        return match admin.create_topics([&new], &Admin::options()).await?.pop() {
            Some(Err((
                _,
                RDKafkaErrorCode::TopicAuthorizationFailed
                | RDKafkaErrorCode::ClusterAuthorizationFailed,
            ))) => {
                tracing::warn!(
                    topic,
                    "this login may not see or create the progress topic, which must be compacted"
                );
                Ok(())
            }
            // Another task has just made it.
            Some(Err((_, RDKafkaErrorCode::TopicAlreadyExists)) | Ok(_)) | None => Ok(()),
            Some(Err((_, error))) => {
                Err(Failure::transient(error).context("the second cannot be created"))
            }
        };
    };
    let is_limited = |key| settings.get(key).is_some_and(|limit| limit != "-1");
    if policy.contains("delete") && (is_limited("retention.ms") || is_limited("retention.bytes")) {
        return Err(Failure::fatal(format!(
            "the second has `cleanup.policy={policy}`, so it would forget what was written; run \
             `kafka-configs.sh --alter --topic {topic} --add-config cleanup.policy=compact`"
        )));
    }
    Ok(())
}

/// The last note under `key` before the offset `end`. It looks ever further back, and blocks.
pub(super) fn find_last(
    consumer: &BaseConsumer,
    topic: &str,
    key: &str,
    end: i64,
) -> KafkaResult<Option<Note>> {
    let (first, _) = consumer.fetch_watermarks(topic, 0, CALL_TIMEOUT)?;
    let (mut from, mut last) = (end + 1, None);
    while last.is_none() && from > first {
        from = first.max(end - 16 * (end - from + 8));
        consumer.assign(&list([(&(topic.into(), 0), Offset::Offset(from))])?)?;
        let mut heard = Instant::now();
        loop {
            match consumer.poll(Duration::from_millis(100)) {
                Some(Ok(message)) if message.offset() >= end => break,
                Some(Ok(message)) if message.key() == Some(key.as_bytes()) => {
                    last = Note::read(&message)
                }
                Some(Ok(_)) => heard = Instant::now(),
                // Another task's open transaction hides what comes after it, until that ends.
                None | Some(Err(KafkaError::PartitionEOF(_))) if heard.elapsed() < CALL_TIMEOUT => {
                }
                Some(Err(error)) if is_harmless(&error) && heard.elapsed() < CALL_TIMEOUT => {}
                Some(Err(error)) => return Err(error),
                None => {
                    return Err(KafkaError::MessageConsumption(
                        RDKafkaErrorCode::OperationTimedOut,
                    ));
                }
            }
        }
    }
    Ok(last)
}
