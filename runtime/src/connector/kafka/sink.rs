//! Writing to a topic in transactions.
//!
//! A new producer cannot resume an old one's transaction, only abort it. So nothing is left open
//! across a failure: a batch waits in the task's state until it may be seen, and then goes out in
//! transactions, each with a note in the progress topic. A successor has the same transactional
//! id, which fences its predecessor, and reads from that topic what was committed.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_bytes::Bytes;
use standfast_replication::Fence;

use super::client::{Brokers, check_name};
use super::lane::{Lane, Target, forgotten};
use super::message::KafkaEnvelope;
use super::progress;
use super::token::{Outgoing, Transaction};
use crate::base::data::Data;
use crate::base::failure::Failure;
use crate::connector::format::{Format, Json};
use crate::connector::{json, messages, without};
use crate::dataflow::endpoint::{BatchId, Guarantee, Records, Recovery, Sink};

const FIRST_SLICE_BYTES: usize = 256 << 10;

type Of<T, U> = Option<Arc<dyn Fn(&T) -> U + Send + Sync>>;

/// Writes records to a topic, exactly once for readers with `isolation.level=read_committed`. See
/// [`Kafka::sink`](crate::Kafka::sink).
///
/// It keeps its position in a second topic, `TOPIC.standfast`, which it creates with compaction. A
/// message that the broker will never take, as for its size, is a poison record.
#[must_use]
pub struct KafkaSink<T> {
    target: Target,
    format: Option<Arc<dyn Format<T>>>,
    key_of: Of<T, String>,
    envelope_of: Of<T, Result<KafkaEnvelope, String>>,
    gather: Duration,
    /// The latest primary of each task that has opened in this process. An earlier one is stopped
    /// here, before it can reopen and so have the broker fence its successor.
    fences: Mutex<BTreeMap<usize, Fence>>,
}

/// A task's producers.
#[derive(Debug)]
pub struct Producers {
    lanes: BTreeMap<usize, Lane>,
    open: Transaction,
    recovery: Recovery,
}

impl<T> KafkaSink<T> {
    pub(super) fn new(brokers: Brokers, topic: &str) -> Self {
        let (topic, progress_topic) = (topic.to_owned(), format!("{topic}.standfast"));
        let target = Target {
            brokers,
            topic,
            progress_topic,
            slice_bytes: Arc::new(FIRST_SLICE_BYTES.into()),
        };
        let gather = Duration::from_millis(20);
        Self {
            target,
            format: None,
            key_of: None,
            envelope_of: None,
            gather,
            fences: Mutex::default(),
        }
    }

    /// Writes values in this format, instead of JSON.
    pub fn format(self, format: impl Format<T>) -> Self {
        Self { format: Some(Arc::new(format)), ..self }
    }

    /// Gives each message a key, and so keeps the messages of a key in one partition, in order.
    /// That is the partition which the Java client would choose.
    pub fn key(self, key_of: impl Fn(&T) -> String + Send + Sync + 'static) -> Self {
        Self { key_of: Some(Arc::new(key_of)), ..self }
    }

    /// Gives each message a key of any bytes, headers or a time, or chooses its topic or partition.
    ///
    /// ```
    /// use standfast::{Kafka, KafkaEnvelope};
    ///
    /// let sink = Kafka::new("localhost:9092").sink("stock").envelope(|&(item, count): &(u32, u64)| {
    ///     let envelope = KafkaEnvelope::new().key(item.to_be_bytes()).header("origin", "shop");
    ///     if count == 0 { envelope.tombstone() } else { envelope }
    /// });
    /// ```
    pub fn envelope(
        self,
        envelope_of: impl Fn(&T) -> KafkaEnvelope + Send + Sync + 'static,
    ) -> Self {
        self.try_envelope(move |record| Ok(envelope_of(record)))
    }

    pub(super) fn try_envelope(
        self,
        envelope_of: impl Fn(&T) -> Result<KafkaEnvelope, String> + Send + Sync + 'static,
    ) -> Self {
        Self { envelope_of: Some(Arc::new(envelope_of)), ..self }
    }

    /// Keeps the position in this topic instead. Several sinks may share one.
    pub fn progress_topic(mut self, topic: &str) -> Self {
        topic.clone_into(&mut self.target.progress_topic);
        self
    }

    /// With [`Commit::Replicated`](crate::Commit::Replicated): how long to gather records for one
    /// transaction. Default 20 ms.
    pub fn commit_every(self, period: Duration) -> Self {
        Self { gather: period, ..self }
    }

    fn named(&self) -> impl Fn(Failure) -> Failure {
        let Target { topic, progress_topic, .. } = &self.target;
        move |failure| failure.context(format_args!("topics `{topic}` and `{progress_topic}`"))
    }

    fn claim(&self, recovery: &Recovery) -> Result<(), Failure> {
        let mut fences = self.fences.lock();
        let latest = fences.entry(recovery.part().index()).or_default();
        *latest = recovery.fence.max(*latest);
        (*latest == recovery.fence)
            .then_some(())
            .ok_or_else(|| Failure::fatal("a later primary has taken over"))
    }

    async fn open_lanes(&self, recovery: &Recovery) -> Result<BTreeMap<usize, Lane>, Failure> {
        let Target { brokers, topic, progress_topic, .. } = &self.target;
        check_name(topic).and(check_name(progress_topic)).map_err(Failure::fatal)?;
        let admin = brokers.admin()?;
        let checked = futures::future::try_join(
            admin.settings(topic),
            progress::ensure(&admin, progress_topic, topic),
        );
        let settings = match checked.await {
            Ok((settings, ())) => settings,
            Err(failure) if failure.is_fatal() => return Err(failure),
            Err(failure) => return Err(brokers.diagnose(failure).await),
        };
        let size_limit = settings.get("max.message.bytes").and_then(|limit| limit.parse().ok());
        let mut lanes = BTreeMap::new();
        for task in recovery.tasks() {
            lanes.insert(task, Lane::open(&self.target, task, recovery, size_limit).await?);
        }
        // Only now, as an open transaction of any lane would hide what the others look for.
        for (&task, lane) in &mut lanes {
            lane.catch_up(&self.target, task, recovery).await?;
        }
        Ok(lanes)
    }

    fn pack(
        &self,
        record: &T,
        encode: impl Fn(&T) -> Result<Vec<u8>, String>,
    ) -> Result<Vec<u8>, String> {
        let envelope =
            self.envelope_of.as_ref().map(|of| of(record)).transpose()?.unwrap_or_default();
        let KafkaEnvelope { topic, partition, timestamp, key, headers, is_tombstone } = envelope;
        let key = key.or_else(|| self.key_of.as_ref().map(|of| of(record).into_bytes()));
        let (value, timestamp) = (
            (!is_tombstone).then(|| encode(record)).transpose()?,
            timestamp.map(|it| it.as_millis()),
        );
        topic.as_deref().map_or(Ok(()), check_name)?;
        // To the client, these would mean that it is to choose.
        if partition.is_some_and(|it| it < 0) || timestamp.is_some_and(|it| it <= 0) {
            return Err(
                "its partition is below 0, or its time is not after the start of 1970".to_owned()
            );
        }
        let (key, value) = (key.as_deref().map(Bytes::new), value.as_deref().map(Bytes::new));
        let headers = headers.iter().map(|(name, value)| (&**name, Bytes::new(value))).collect();
        Outgoing { key, value, topic: topic.as_deref(), partition, timestamp, headers }.pack()
    }
}

impl<T: Data> Sink<T> for KafkaSink<T> {
    type Writer = Producers;
    type Token = Transaction;

    async fn open(&self, recovery: &Recovery) -> Result<Producers, Failure> {
        self.claim(recovery)?;
        let lanes = self.open_lanes(recovery).await.map_err(self.named())?;
        let follows = recovery.latest.iter().any(|batch| batch.task == recovery.part().index());
        Ok(Producers { lanes, open: Transaction::new(follows), recovery: recovery.clone() })
    }

    async fn write(&self, producers: &mut Producers, records: Records<T>) -> Result<(), Failure> {
        let encode = messages::encoder(self.format.as_deref().unwrap_or(&Json)).await?;
        json::encode_all(&records, |record| self.pack(record, &encode))
            .map(|all| producers.open.extend(&all))
    }

    async fn prepare(&self, producers: &mut Producers, _: BatchId) -> Result<Transaction, Failure> {
        Ok(std::mem::replace(&mut producers.open, Transaction::new(true)))
    }

    async fn commit(
        &self,
        producers: &mut Producers,
        batch: BatchId,
        token: &Transaction,
    ) -> Result<(), Failure> {
        self.claim(&producers.recovery)?;
        let lane = producers.lanes.get_mut(&batch.task);
        let lane = lane.ok_or_else(|| Failure::fatal("the batch is another task's"))?;
        if lane.last.is_none() && token.follows && !producers.recovery.accepts_rollback {
            return Err(self.named()(forgotten()));
        }
        lane.commit(&self.target, batch, &token.messages()?).await.map_err(self.named())
    }

    fn withdraw(
        &self,
        token: &Transaction,
        refused: &[usize],
    ) -> Option<(Transaction, Vec<String>)> {
        let show = |it: &Outgoing<'_>| messages::shown(it.value.map_or(&[], |value| value));
        let (kept, refused) = without(&token.messages().ok()?, refused, show);
        let mut rest = Transaction::new(token.follows);
        rest.extend(&kept.iter().map(Outgoing::pack).collect::<Result<Vec<_>, _>>().ok()?);
        Some((rest, refused))
    }

    fn gather(&self) -> Duration {
        self.gather
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnce
    }
}

impl<T> fmt::Debug for KafkaSink<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KafkaSink").field("topic", &self.target.topic).finish_non_exhaustive()
    }
}
