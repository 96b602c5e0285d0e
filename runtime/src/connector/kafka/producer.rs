//! A transactional producer, and what became of the messages that it sent.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::pin::pin;
use std::time::{Duration, Instant};

use futures::future::{Either, select};
use parking_lot::Mutex;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{
    BaseRecord, DeliveryResult, Producer as _, ProducerContext, ThreadedProducer,
};
use rdkafka::{ClientContext, Message};
use tokio::sync::Notify;

use super::client::{Brokers, CALL_TIMEOUT, Client, Trouble};
use super::token::Outgoing;
use crate::base::failure::Failure;

/// What became of some messages.
#[derive(Default)]
pub(super) struct Sent {
    awaited: usize,
    /// The offset after the last that went to the usual topic, in each partition.
    pub(super) ends: BTreeMap<i32, i64>,
    /// The first error that a message may be to blame for, or else the first.
    pub(super) error: Option<KafkaError>,
}

/// Whether a broker would say this again of some message, whenever it was sent.
pub(super) fn blames_a_message(error: &KafkaError) -> bool {
    use RDKafkaErrorCode::*;
    matches!(
        error.rdkafka_error_code(),
        Some(
            MessageSizeTooLarge
                | MessageBatchTooLarge
                | InvalidRecord
                | InvalidDifferentRecord
                | InvalidTimestamp
                | UnknownPartition
        )
    )
}

#[derive(Default)]
struct Deliveries {
    sent: Mutex<Sent>,
    all_in: Notify,
    trouble: Trouble,
}

impl ClientContext for Deliveries {
    fn error(&self, error: KafkaError, reason: &str) {
        self.trouble.error(error, reason);
    }
}

impl ProducerContext for Deliveries {
    /// 1 if it went to the usual topic.
    type DeliveryOpaque = usize;

    fn delivery(&self, outcome: &DeliveryResult<'_>, is_usual: usize) {
        let mut sent = self.sent.lock();
        match outcome {
            Ok(message) if is_usual == 1 => {
                _ = sent.ends.insert(message.partition(), message.offset() + 1)
            }
            Err((error, _)) if sent.error.is_none() || blames_a_message(error) => {
                sent.error = Some(error.clone())
            }
            _ => {}
        }
        sent.awaited = sent.awaited.saturating_sub(1);
        if sent.awaited == 0 || sent.error.is_some() {
            self.all_in.notify_one();
        }
    }
}

#[derive(Debug)]
pub(super) struct Producer(Client<ThreadedProducer<Deliveries>>);

impl Producer {
    /// Fences the earlier producers of this `id`, and aborts what they left open. A topic's
    /// `size_limit` is on the messages that are sent together. It writes to `topic` first.
    pub(super) async fn open(
        brokers: &Brokers,
        id: &str,
        topic: &str,
        size_limit: Option<usize>,
    ) -> Result<Self, Failure> {
        const USUAL_BYTES: usize = 1_000_000;
        let limit = size_limit.unwrap_or(USUAL_BYTES).clamp(1, 1_000_000_000);
        let [batch_bytes, message_bytes] =
            [limit.min(USUAL_BYTES), limit.max(USUAL_BYTES)].map(|it| it.to_string());
        let defaults = [
            ("partitioner", "murmur2_random"),
            ("queue.buffering.max.kbytes", "65536"),
            ("batch.size", &batch_bytes),
            ("message.max.bytes", &message_bytes),
            ("linger.ms", "1"),
            ("retry.backoff.ms", "5"),
        ];
        let fixed = [("transactional.id", id), ("delivery.report.only.error", "false")];
        let producer = Self(brokers.client(Deliveries::default(), &defaults, &fixed)?);
        let init = producer.0.call(|it| it.init_transactions(CALL_TIMEOUT));
        let outcome = match select(pin!(init), pin!(producer.prompt(topic))).await {
            Either::Left((outcome, _)) => outcome,
            Either::Right((never, _)) => match never {},
        };
        match outcome {
            Ok(()) => Ok(producer),
            Err(failure) => Err(producer.explain(failure)),
        }
    }

    /// librdkafka waits 500 ms before it asks for its id again, as when the broker has first to abort
    /// a predecessor's transaction. But it also asks whenever it gets metadata.
    async fn prompt(&self, topic: &str) -> Infallible {
        const LONGEST: Duration = Duration::from_millis(500);
        let mut pause = Duration::from_millis(2);
        while pause < LONGEST {
            tokio::time::sleep(pause).await;
            let topic = topic.to_owned();
            let _ = self
                .0
                .call(move |it| it.client().fetch_metadata(Some(&topic), LONGEST).map(drop))
                .await;
            pause += pause / 4;
        }
        std::future::pending().await
    }

    fn explain(&self, failure: Failure) -> Failure {
        self.0.context().trouble.explain(failure)
    }

    pub(super) fn begin(&self) -> Result<(), Failure> {
        Ok(self.0.begin_transaction()?)
    }

    /// Sends `messages`, by default to `topic`, and waits for as long as the brokers take.
    pub(super) async fn send(&self, topic: &str, messages: &[Outgoing<'_>]) -> Sent {
        let Deliveries { sent, all_in, .. } = &**self.0.context();
        *sent.lock() = Sent { awaited: messages.len(), ..Sent::default() };
        let mut unsent = None;
        for (index, message) in messages.iter().enumerate() {
            if let Err(error) = self.enqueue(topic, message).await {
                sent.lock().awaited -= messages.len() - index;
                unsent = Some(error);
                break;
            }
        }
        // Those behind one that has failed are not reported until the transaction is aborted.
        while Some(sent.lock()).is_some_and(|sent| sent.awaited > 0 && sent.error.is_none()) {
            all_in.notified().await;
        }
        let sent = std::mem::take(&mut *sent.lock());
        Sent { error: sent.error.or(unsent), ..sent }
    }

    async fn enqueue(&self, usual: &str, message: &Outgoing<'_>) -> Result<(), KafkaError> {
        let &Outgoing { key, value, topic, partition, timestamp, ref headers } = message;
        loop {
            tokio::task::consume_budget().await;
            let add = |all: OwnedHeaders, &(key, value): &(_, &serde_bytes::Bytes)| {
                all.insert(Header { key, value: Some(&**value) })
            };
            let record = BaseRecord::<[u8], [u8], usize> {
                topic: topic.unwrap_or(usual),
                key: key.map(|it| &**it),
                payload: value.map(|it| &**it),
                partition,
                timestamp,
                headers: (!headers.is_empty())
                    .then(|| headers.iter().fold(OwnedHeaders::new(), add)),
                delivery_opaque: topic.is_none_or(|topic| topic == usual).into(),
            };
            match self.0.send(record).map_err(|(error, _)| error) {
                Err(KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull)) => {}
                outcome => return outcome,
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    /// Fails if `message` was refused only for a partition that is newer than the client knows.
    pub(super) async fn confirm(
        &self,
        error: &KafkaError,
        usual: &str,
        message: &Outgoing<'_>,
    ) -> Result<(), Failure> {
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::UnknownPartition) {
            return Ok(());
        }
        let (topic, wanted) = (message.topic.unwrap_or(usual).to_owned(), message.partition);
        let is_missing = self.0.call(move |producer| {
            let found = producer.client().fetch_metadata(Some(&topic), CALL_TIMEOUT)?;
            let count: usize = found.topics().iter().map(|topic| topic.partitions().len()).sum();
            Ok(count > 0 && wanted.is_some_and(|wanted| wanted as usize >= count))
        });
        if is_missing.await? {
            Ok(())
        } else {
            Err(Failure::transient("the partitions have changed"))
        }
    }

    pub(super) async fn commit(&self) -> Result<(), Failure> {
        let ended = self.0.call(move |producer| {
            // While the last report is being put away, the client would nap for 100 ms.
            let start = Instant::now();
            while producer.in_flight_count() > 0 && start.elapsed() < Duration::from_millis(100) {
                std::thread::sleep(Duration::from_micros(50));
            }
            producer.commit_transaction(3 * CALL_TIMEOUT)
        });
        ended.await.map_err(|failure| self.explain(failure))
    }
}
