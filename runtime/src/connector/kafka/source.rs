//! Reading a topic. Offsets are task state, so no consumer group is joined.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::error::KafkaError;
use rdkafka::{Message, Offset, TopicPartitionList};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Client, Kafka, PATIENCE, is_harmless};
use crate::base::data::{Data, Part};
use crate::base::failure::Failure;
use crate::base::time::Timestamp;
use crate::connector::json;
use crate::connector::servers::gap;
use crate::dataflow::endpoint::{Batch, Source};
use crate::dataflow::flow::{Seen, Watermarks};

type TimeOf<T> = Arc<dyn Fn(&T) -> Timestamp + Send + Sync>;

/// Reads a topic from its beginning, without end. See [`Kafka::source`].
///
/// Partitions are dealt out to the source's tasks, and new ones are found as they appear. A
/// message that is not a `T` is a poison record. Offsets that expire before they are read fail the
/// job, with their number.
#[must_use]
pub struct KafkaSource<T> {
    cluster: Kafka,
    topic: String,
    time: Option<(Watermarks, TimeOf<T>)>,
    discover_every: Duration,
    skips_gaps: bool,
}

/// How much of one partition has been read.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Cursor {
    next: i64,
    seen: Seen,
}

/// An open topic.
#[derive(Debug)]
pub struct Assignment {
    consumer: Client<StreamConsumer>,
    part: Part,
    cursors: BTreeMap<i32, Cursor>,
    /// The partitions that have been read to their end, and since when. Time in which the task
    /// did not ask for more is left out, so that backpressure makes none idle.
    drained: BTreeMap<i32, Instant>,
    left_off: Instant,
    discover_at: Instant,
    /// The runtime has yet to hear where the partitions begin.
    is_new: bool,
}

impl<T> KafkaSource<T> {
    pub(super) fn new(cluster: Kafka, topic: &str) -> Self {
        Self {
            cluster,
            topic: topic.to_owned(),
            time: None,
            discover_every: Duration::from_secs(10),
            skips_gaps: false,
        }
    }

    /// Gives records their time, in place of [`Stream::event_time`](crate::Stream::event_time).
    /// Each partition then has a watermark of its own, and the lowest counts. So one that is read
    /// ahead of the others does not make their records late.
    pub fn event_time(
        self,
        watermarks: Watermarks,
        time_of: impl Fn(&T) -> Timestamp + Send + Sync + 'static,
    ) -> Self {
        Self { time: Some((watermarks, Arc::new(time_of))), ..self }
    }

    /// How often to look for new partitions. Default 10 s.
    pub fn discover_every(self, period: Duration) -> Self {
        Self { discover_every: period, ..self }
    }

    /// Passes over offsets that are gone, with a warning in the log, instead of failing.
    pub fn skip_gaps(self) -> Self {
        Self { skips_gaps: true, ..self }
    }

    fn named(&self) -> impl Fn(Failure) -> Failure {
        |failure| failure.context(format_args!("topic `{}`", self.topic))
    }

    /// Starts on this task's partitions that are not being read yet, from `saved` if it has them.
    async fn discover(
        &self,
        reader: &mut Assignment,
        mut saved: BTreeMap<i32, Cursor>,
    ) -> Result<(), Failure> {
        let (topic, part) = (self.topic.clone(), reader.part);
        let known: Vec<_> = reader.cursors.keys().copied().collect();
        let find = move |consumer: &StreamConsumer| {
            let metadata = consumer.fetch_metadata(Some(&topic), PATIENCE)?;
            if let Some(error) = metadata.topics().iter().find_map(|topic| topic.error()) {
                return Err(KafkaError::MetadataFetch(error.into()));
            }
            let all =
                metadata.topics().iter().flat_map(|topic| topic.partitions()).map(|it| it.id());
            let new = all.filter(|id| part.owns(*id as usize) && !known.contains(id));
            new.map(|id| Ok((id, consumer.fetch_watermarks(&topic, id, PATIENCE)?))).collect()
        };
        let found: Vec<_> = reader.consumer.call(find).await.map_err(self.named())?;
        let replaced = |partition| {
            let message = format!(
                "the job has read further than partition {partition} goes, so this is another topic of the same name; use a new store"
            );
            Err(self.named()(Failure::fatal(message)))
        };
        let mut new = TopicPartitionList::new();
        for (partition, (first, end)) in found {
            let mut cursor =
                saved.remove(&partition).unwrap_or(Cursor { next: first, seen: Seen::NOTHING });
            if cursor.next > end {
                return replaced(partition);
            } else if cursor.next < first {
                let place = format!("partition {partition} of topic `{}`", self.topic);
                gap(&place, cursor.next as u64..first as u64, self.skips_gaps)?;
                cursor.next = first;
            }
            new.add_partition_offset(&self.topic, partition, Offset::Offset(cursor.next))?;
            reader.cursors.insert(partition, cursor);
        }
        if let Some(&partition) = saved.keys().next() {
            return replaced(partition);
        }
        reader.discover_at = Instant::now() + self.discover_every.min(Duration::from_secs(86_400));
        if new.count() > 0 {
            reader.consumer.call(move |consumer| consumer.incremental_assign(&new)).await?;
        }
        Ok(())
    }

    /// Says how far event time has come, and returns when that may change without a message.
    fn mark_time(&self, reader: &Assignment, batch: &mut Batch<T>) -> Option<Instant>
    where
        T: Data,
    {
        let Some((rules, _)) = &self.time else {
            reader.cursors.is_empty().then(|| batch.idle());
            return None;
        };
        let idle_at =
            |partition: &i32| reader.drained.get(partition)?.checked_add(rules.idle_after?);
        let now = Instant::now();
        let awaited = reader.cursors.iter().filter(|(it, _)| idle_at(it).is_none_or(|at| at > now));
        let watermark = |cursor: &Cursor| cursor.seen.watermark(rules);
        let slowest = awaited.map(|(_, cursor)| watermark(cursor)).min();
        let furthest = reader.cursors.values().map(watermark).max();
        slowest.or(furthest).into_iter().for_each(|time| batch.advance_watermark(time));
        slowest.is_none().then(|| batch.idle());
        reader.drained.keys().filter_map(idle_at).filter(|&at| at > now).min()
    }
}

impl<T: Data> Source for KafkaSource<T> {
    type Record = T;
    type Position = BTreeMap<i32, Cursor>;
    type Reader = Assignment;

    async fn open(&self, position: Self::Position, part: Part) -> Result<Assignment, Failure> {
        let (consumer, cursors, drained) =
            (self.cluster.consumer()?, BTreeMap::new(), BTreeMap::new());
        let mut reader = Assignment {
            consumer,
            part,
            cursors,
            drained,
            discover_at: Instant::now(),
            is_new: true,
            left_off: Instant::now(),
        };
        self.discover(&mut reader, position).await?;
        Ok(reader)
    }

    async fn read(
        &self,
        reader: &mut Assignment,
        batch: &mut Batch<T>,
    ) -> Result<Self::Position, Failure> {
        if Instant::now() >= reader.discover_at {
            self.discover(reader, BTreeMap::new()).await?;
        }
        let away = reader.left_off.elapsed();
        reader.drained.values_mut().for_each(|since| *since += away);
        let idle_at = self.mark_time(reader, &mut Batch::new(0));
        let until = idle_at.map_or(reader.discover_at, |at| at.min(reader.discover_at));
        let Assignment { consumer, cursors, drained, is_new, .. } = reader;
        let until = if std::mem::take(is_new) { Instant::now() } else { until };
        let mut next = tokio::time::timeout_at(until, consumer.recv()).await.ok();
        while let Some(received) = next {
            match received {
                Ok(message) => {
                    let (partition, offset) = (message.partition(), message.offset());
                    let cursor = cursors
                        .get_mut(&partition)
                        .ok_or_else(|| Failure::transient("a stray message"))?;
                    cursor.next = offset + 1;
                    drained.remove(&partition);
                    let place = format_args!("{}[{partition}]:{offset}", self.topic);
                    match (
                        json::decode_or_reject(message.payload().unwrap_or(b"null"), place, batch),
                        &self.time,
                    ) {
                        (Some(record), Some((rules, time_of))) => {
                            let time = time_of(&record);
                            cursor.seen.observe(time, rules);
                            batch.push_at(record, time);
                        }
                        (record, _) => record.into_iter().for_each(|record| batch.push(record)),
                    }
                }
                Err(KafkaError::PartitionEOF(partition)) => {
                    drained.entry(partition).or_insert_with(Instant::now);
                    // The markers of transactions take offsets too, and their expiry is no gap.
                    let reached = consumer
                        .position()?
                        .find_partition(&self.topic, partition)
                        .map(|it| it.offset());
                    if let (Some(Offset::Offset(offset)), Some(cursor)) =
                        (reached, cursors.get_mut(&partition))
                    {
                        cursor.next = cursor.next.max(offset);
                    }
                }
                Err(error) if is_harmless(&error) => {}
                // If an offset has expired, opening again says so.
                Err(error) => return Err(self.named()(error.into())),
            }
            next = (!batch.is_full()).then(|| consumer.recv().now_or_never()).flatten();
        }
        drop(next);
        self.mark_time(reader, batch);
        reader.left_off = Instant::now();
        Ok(reader.cursors.clone())
    }

    fn is_parallel(&self) -> bool {
        true
    }

    fn has_event_time(&self) -> bool {
        self.time.is_some()
    }

    fn rescale(&self, old: &[Self::Position], part: Part) -> Option<Self::Position> {
        let all = old.iter().flatten().map(|(&partition, &cursor)| (partition, cursor));
        Some(all.filter(|(partition, _)| part.owns(*partition as usize)).collect())
    }
}

impl<T> fmt::Debug for KafkaSource<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KafkaSource").field("topic", &self.topic).finish_non_exhaustive()
    }
}
