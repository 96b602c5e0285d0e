//! Writing to a topic in transactions.
//!
//! A new producer cannot resume an old one's transaction, only abort it. So nothing is left open
//! across a failure: a batch waits in the task's state until it may be seen, and then goes out in
//! one transaction, with a message in the progress topic that names it. A successor has the same
//! transactional id, which fences its predecessor, and reads from that topic what was committed.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::producer::{DeliveryFuture, FutureProducer, FutureRecord, Producer};
use rdkafka::{Message, Offset, TopicPartitionList};
use serde::{Deserialize, Serialize};
use standfast_replication::Fence;

use super::{Client, Kafka, PATIENCE, is_harmless};
use crate::base::data::Data;
use crate::base::failure::Failure;
use crate::connector::json;
use crate::dataflow::endpoint::{BatchId, Records, Recovery, Sink};

type KeyOf<T> = Arc<dyn Fn(&T) -> String + Send + Sync>;

/// Writes records to a topic, exactly once for readers with `isolation.level=read_committed`. See
/// [`Kafka::sink`].
///
/// It keeps its position in a second topic, `TOPIC.standfast`. Create that with
/// `cleanup.policy=compact`.
#[must_use]
pub struct KafkaSink<T> {
    cluster: Kafka,
    topic: String,
    progress_topic: String,
    key_of: Option<KeyOf<T>>,
    /// The latest primary of each task that has opened in this process. An earlier one is stopped
    /// here, before it can reopen and so have the broker fence its successor.
    fences: Mutex<BTreeMap<usize, Fence>>,
}

/// Messages that wait for their transaction.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Transaction {
    messages: Vec<(Option<String>, String)>,
    /// Whether its task has had an earlier batch, which the progress topic must then show.
    follows: bool,
}

/// The producer of one present or former task, and the last batch that it committed.
#[derive(Debug)]
struct Lane {
    producer: Client<FutureProducer>,
    key: String,
    last: Option<BatchId>,
}

/// A task's producers.
#[derive(Debug)]
pub struct Producers {
    lanes: BTreeMap<usize, Lane>,
    open: Transaction,
    recovery: Recovery,
}

impl<T> KafkaSink<T> {
    pub(super) fn new(cluster: Kafka, topic: &str) -> Self {
        Self {
            cluster,
            topic: topic.to_owned(),
            progress_topic: format!("{topic}.standfast"),
            key_of: None,
            fences: Mutex::default(),
        }
    }

    /// Gives each message a key, and so keeps the messages of a key in one partition, in order.
    pub fn key(self, key_of: impl Fn(&T) -> String + Send + Sync + 'static) -> Self {
        Self { key_of: Some(Arc::new(key_of)), ..self }
    }

    /// Keeps the position in this topic instead. Several sinks may share one.
    pub fn progress_topic(self, topic: &str) -> Self {
        Self { progress_topic: topic.to_owned(), ..self }
    }

    fn named(&self) -> impl Fn(Failure) -> Failure {
        |failure| {
            failure.context(format_args!("topics `{}` and `{}`", self.topic, self.progress_topic))
        }
    }

    fn claim(&self, recovery: &Recovery) -> Result<(), Failure> {
        let mut fences = self.fences.lock();
        let latest = fences.entry(recovery.part().index()).or_default();
        *latest = recovery.fence.max(*latest);
        (*latest == recovery.fence)
            .then_some(())
            .ok_or_else(|| Failure::fatal("a later primary has taken over"))
    }

    /// Commits `messages`, and `note` under `key` in the progress topic. Returns the note's offset.
    async fn transact(
        &self,
        producer: &Client<FutureProducer>,
        messages: &[(Option<String>, String)],
        (key, note): (&str, &str),
    ) -> Result<i64, Failure> {
        producer.begin_transaction()?;
        for (key, value) in messages {
            let record = FutureRecord::<str, str>::to(&self.topic).payload(value);
            // A message that fails makes the commit fail.
            drop(enqueue(producer, FutureRecord { key: key.as_deref(), ..record }).await?);
        }
        let note = FutureRecord::to(&self.progress_topic).partition(0).key(key).payload(note);
        let noted = enqueue(producer, note).await?.await?.map_err(|(error, _)| error)?;
        producer.call(|producer| producer.commit_transaction(3 * PATIENCE)).await?;
        Ok(noted.offset)
    }

    /// Fences the earlier producers of `task`, and aborts what they left open.
    async fn open_lane(&self, task: usize, recovery: &Recovery) -> Result<Lane, Failure> {
        let key = format!("standfast-{}-{}-{task}", self.topic, recovery.name());
        let defaults = [("partitioner", "murmur2_random"), ("queue.buffering.max.kbytes", "65536")];
        let producer: Client<FutureProducer> =
            self.cluster.client(&defaults, &[("transactional.id", &key)])?;
        producer.call(|producer| producer.init_transactions(PATIENCE)).await?;
        Ok(Lane { producer, key, last: None })
    }

    async fn catch_up(
        &self,
        (task, lane): (usize, &mut Lane),
        recovery: &Recovery,
    ) -> Result<(), Failure> {
        let Lane { producer, key, .. } = lane;
        // A reader that has got as far as this has seen the outcome of every earlier transaction.
        let end = self.transact(producer, &[], ("standfast", "")).await?;
        let (consumer, topic, wanted) =
            (self.cluster.consumer::<BaseConsumer>()?, self.progress_topic.clone(), key.clone());
        let last = consumer.call(move |consumer| find_last(consumer, &topic, &wanted, end)).await?;
        last.map_or(Ok(()), |last| recovery.check_last(last))?;
        let last = last.filter(|last| last.job == recovery.job());
        let has_committed =
            |batch: &BatchId| batch.task == task && !recovery.pending.contains(batch);
        if last.is_none() && recovery.expects_output() && recovery.latest.iter().any(has_committed)
        {
            return Err(forgotten());
        }
        lane.last = last;
        Ok(())
    }
}

fn forgotten() -> Failure {
    Failure::fatal(
        "the store says that earlier output was written, but the progress topic does not; name the \
         same topics, and have the second compacted, or set `output.accept_rollback`",
    )
}

async fn enqueue(
    producer: &FutureProducer,
    mut record: FutureRecord<'_, str, str>,
) -> Result<DeliveryFuture, Failure> {
    loop {
        tokio::task::consume_budget().await;
        let (error, refused) = match producer.send_result(record) {
            Ok(delivery) => return Ok(delivery),
            Err(refusal) => refusal,
        };
        match error.rdkafka_error_code() {
            Some(RDKafkaErrorCode::QueueFull) => tokio::time::sleep(Duration::from_millis(5)).await,
            Some(RDKafkaErrorCode::MessageSizeTooLarge) => return Err(Failure::fatal(error)),
            _ => return Err(error.into()),
        }
        record = refused;
    }
}

/// The last batch under `key` before the offset `end`. It looks ever further back.
fn find_last(
    consumer: &BaseConsumer,
    topic: &str,
    key: &str,
    end: i64,
) -> KafkaResult<Option<BatchId>> {
    let (first, _) = consumer.fetch_watermarks(topic, 0, PATIENCE)?;
    let (mut from, mut last) = (end + 1, None);
    while last.is_none() && from > first {
        from = first.max(end - 16 * (end - from + 64));
        let mut start = TopicPartitionList::new();
        start.add_partition_offset(topic, 0, Offset::Offset(from))?;
        consumer.assign(&start)?;
        let mut heard = Instant::now();
        loop {
            match consumer.poll(Duration::from_millis(100)) {
                Some(Ok(message)) if message.offset() >= end => break,
                Some(Ok(message)) if message.key() == Some(key.as_bytes()) => {
                    last = message.payload_view::<str>().and_then(|id| id.ok()?.parse().ok());
                }
                Some(Ok(_)) => heard = Instant::now(),
                // Another task's open transaction hides what comes after it, until that ends.
                None | Some(Err(KafkaError::PartitionEOF(_))) if heard.elapsed() < PATIENCE => {}
                Some(Err(error)) if is_harmless(&error) && heard.elapsed() < PATIENCE => {}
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

impl<T: Data> Sink<T> for KafkaSink<T> {
    type Writer = Producers;
    type Token = Transaction;

    async fn open(&self, recovery: &Recovery) -> Result<Producers, Failure> {
        self.claim(recovery)?;
        let mut lanes = BTreeMap::new();
        for task in recovery.tasks() {
            lanes.insert(task, self.open_lane(task, recovery).await.map_err(self.named())?);
        }
        // Only now, as an open transaction of any lane would hide what the others look for.
        for (&task, lane) in &mut lanes {
            self.catch_up((task, lane), recovery).await.map_err(self.named())?;
        }
        let follows = recovery.latest.iter().any(|batch| batch.task == recovery.part().index());
        let open = Transaction { messages: Vec::new(), follows };
        Ok(Producers { lanes, open, recovery: recovery.clone() })
    }

    async fn write(&self, producers: &mut Producers, records: Records<T>) -> Result<(), Failure> {
        let key = |record: &T| self.key_of.as_ref().map(|key_of| key_of(record));
        producers
            .open
            .messages
            .extend(json::encode_all(&records, |it| Ok((key(it), json::encode(it)?)))?);
        Ok(())
    }

    async fn prepare(&self, producers: &mut Producers, _: BatchId) -> Result<Transaction, Failure> {
        Ok(std::mem::replace(
            &mut producers.open,
            Transaction { messages: Vec::new(), follows: true },
        ))
    }

    async fn commit(
        &self,
        producers: &mut Producers,
        batch: BatchId,
        token: &Transaction,
    ) -> Result<(), Failure> {
        self.claim(&producers.recovery)?;
        let lane = producers
            .lanes
            .get_mut(&batch.task)
            .ok_or_else(|| Failure::fatal("the batch is another task's"))?;
        if lane.last.is_none() && token.follows && !producers.recovery.accepts_rollback {
            return Err(self.named()(forgotten()));
        }
        if lane.last < Some(batch) {
            let note = (&*lane.key, &*batch.to_string());
            self.transact(&lane.producer, &token.messages, note).await.map_err(self.named())?;
            lane.last = Some(batch);
        }
        Ok(())
    }

    fn gather(&self) -> Duration {
        Duration::from_millis(100)
    }
}

impl<T> fmt::Debug for KafkaSink<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KafkaSink").field("topic", &self.topic).finish_non_exhaustive()
    }
}
