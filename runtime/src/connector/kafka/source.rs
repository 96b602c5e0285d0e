//! Reading topics.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{Message, Offset};
use tokio::time::Instant;

use super::assignment::{Assignment, Intake, Partition, REPORT_PERIOD, another_topic, note_end};
use super::client::{Brokers, Place, is_harmless, list};
use super::cursors::{self, Position, fingerprint};
use super::message::KafkaMessage;
use super::subscription::{KafkaStart, Subscription};
use crate::base::data::{Data, Part};
use crate::base::error::contain;
use crate::base::failure::Failure;
use crate::base::time::Timestamp;
use crate::connector::format::{Format, Json, Loading, Misfit};
use crate::connector::messages;
use crate::dataflow::endpoint::{Batch, Guarantee, Source};
use crate::dataflow::flow::Watermarks;

type TimeOf<T> = Arc<dyn Fn(&T) -> Timestamp + Send + Sync>;

/// How records come of messages, where that is not as JSON values.
struct Reading<T> {
    format: Arc<dyn Format<T>>,
    /// For whole messages: makes one of what has the value, or of nothing for a tombstone.
    complete: Option<fn(Option<T>, &BorrowedMessage<'_>) -> T>,
}

/// Reads what is committed in a topic, from its beginning and without end unless it is told
/// otherwise. See [`Kafka::source`](crate::Kafka::source).
///
/// Partitions are dealt out to the source's tasks, and new ones are found as they appear. A
/// message that is not a `T` is a poison record. A tombstone is passed over, unless no format is
/// given and `T` can be `null`. Offsets that expire before they are read fail the job, with their
/// number, and so does a topic that was made again.
///
/// ```
/// use standfast::format::Raw;
/// use standfast::{Kafka, KafkaStart};
///
/// let backfill = Kafka::new("localhost:9092")
///     .source::<String>("logs-.*")
///     .as_pattern()
///     .format(Raw)
///     .start_from(KafkaStart::Time("2030-01-01T00:00:00Z".parse()?))
///     .stop_at_end();
/// # Ok::<(), standfast::Error>(())
/// ```
#[must_use]
pub struct KafkaSource<T> {
    intake: Intake,
    reading: Option<Reading<T>>,
    time: Option<(Watermarks, TimeOf<T>)>,
}

impl<T> KafkaSource<T> {
    pub(super) fn new(brokers: Brokers, subscription: Subscription) -> Self {
        let (skips_gaps, stops_at_end, group, durable, unsaved) = Default::default();
        let discover_every = Duration::from_secs(10);
        let intake = Intake {
            brokers,
            subscription,
            discover_every,
            skips_gaps,
            stops_at_end,
            group,
            durable,
            unsaved,
        };
        Self { intake, reading: None, time: None }
    }

    /// Reads values in this format, instead of JSON.
    pub fn format(self, format: impl Format<T>) -> Self {
        Self { reading: Some(Reading { format: Arc::new(format), complete: None }), ..self }
    }

    /// Reads `topic` as well. One that a later run adds is read from its beginning.
    pub fn and_topic(mut self, topic: &str) -> Self {
        self.intake.subscription.others.push(topic.into());
        self
    }

    /// Takes the names for regular expressions, and reads every topic whose whole name matches one,
    /// now or later. Those that start with `__` or end in `.standfast` never do.
    pub fn as_pattern(mut self) -> Self {
        self.intake.subscription.is_pattern = true;
        self
    }

    /// Where to begin, if the job's store holds no offsets. A checkpoint then follows at once.
    pub fn start_from(mut self, start: KafkaStart) -> Self {
        self.intake.subscription.start = start;
        self
    }

    /// Ends the input at the offsets where the partitions ended when the job began.
    pub fn stop_at_end(mut self) -> Self {
        self.intake.stops_at_end = true;
        self
    }

    /// Tells this consumer group the offsets that are durable, so that Kafka's tools show the lag.
    /// The job itself goes on from its store. The group must have no members.
    pub fn commit_to_group(mut self, group: &str) -> Self {
        self.intake.group = Some(group.to_owned());
        self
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

    /// How often to look for new partitions and topics. Default 10 s.
    pub fn discover_every(mut self, period: Duration) -> Self {
        self.intake.discover_every = period;
        self
    }

    /// Passes over offsets and topics that are gone, with a warning in the log, instead of failing.
    pub fn skip_gaps(mut self) -> Self {
        self.intake.skips_gaps = true;
        self
    }

    fn named(&self) -> impl Fn(Failure) -> Failure {
        |failure| failure.context(format_args!("topic `{}`", self.intake.subscription.first))
    }
}

/// Decodes the values of messages, and leaves the rest of each to be filled in.
struct Values<F>(F);

fn bare<T>(value: Option<T>) -> KafkaMessage<T> {
    let (topic, partition, offset, timestamp, key, headers) = Default::default();
    KafkaMessage { topic, partition, offset, timestamp, key, headers, value }
}

impl<T, F: Format<T>> Format<KafkaMessage<T>> for Values<F> {
    fn encode(&self, message: &KafkaMessage<T>) -> Result<Vec<u8>, Misfit> {
        message.value.as_ref().map_or(Ok(Vec::new()), |value| self.0.encode(value))
    }

    fn decode(&self, bytes: &[u8]) -> Result<KafkaMessage<T>, Misfit> {
        self.0.decode(bytes).map(Some).map(bare)
    }

    fn load(&self, bytes: Option<&[u8]>) -> Option<Loading<'_>> {
        self.0.load(bytes)
    }
}

impl<T: Data> KafkaSource<KafkaMessage<T>> {
    pub(super) fn of_messages(self, format: impl Format<T>) -> Self {
        let complete = |decoded: Option<KafkaMessage<T>>, message: &BorrowedMessage<'_>| {
            let headers = message.headers().into_iter().flat_map(Headers::iter);
            KafkaMessage {
                topic: message.topic().to_owned(),
                partition: message.partition(),
                offset: message.offset(),
                timestamp: message.timestamp().to_millis().map(Timestamp::from_millis),
                key: message.key().map(Vec::from),
                headers: headers.map(|it| (it.key.to_owned(), it.value.map(Vec::from))).collect(),
                value: decoded.and_then(|it| it.value),
            }
        };
        Self {
            reading: Some(Reading { format: Arc::new(Values(format)), complete: Some(complete) }),
            ..self
        }
    }
}

impl<T: Data> KafkaSource<T> {
    /// The record that a message gives, if any, or why it is poison.
    async fn decode(
        &self,
        message: &BorrowedMessage<'_>,
    ) -> Result<Result<Option<T>, String>, Failure> {
        let decoded = match (&self.reading, message.payload()) {
            (None, Some(value)) => messages::decode(&Json, value).await?.map(Some),
            (None, None) => Ok(Json.decode(b"null").ok()),
            (Some(reading), Some(value)) => {
                messages::decode(&*reading.format, value).await?.map(Some)
            }
            (Some(_), None) => Ok(None),
        };
        let Some(complete) = self.reading.as_ref().and_then(|it| it.complete) else {
            return Ok(decoded);
        };
        // The client panics at a header's name that is not UTF-8.
        let whole = |decoded| {
            contain(|| Some(complete(decoded, message)))
                .map_err(|_| "a header's name is not UTF-8".to_owned())
        };
        Ok(decoded.and_then(whole))
    }

    /// Returns whether the partition's last message was not found again.
    async fn take(
        &self,
        message: &BorrowedMessage<'_>,
        partition: &mut Partition,
        batch: &mut Batch<T>,
    ) -> Result<bool, Failure> {
        let (Partition { place, cursor, is_doubted, drained }, offset) =
            (partition, message.offset());
        let (print, doubted) =
            (fingerprint(message), cursor.last.filter(|_| std::mem::take(is_doubted)));
        if doubted.is_some_and(|(at, known)| at == offset && known != print) {
            return Err(another_topic(place, "has another message where the job read its last"));
        }
        *drained = None;
        if let Some(end) = cursor.end.filter(|&end| offset >= end) {
            cursor.next = cursor.next.max(end);
        } else if offset >= cursor.next {
            (cursor.next, cursor.last) = (offset + 1, Some((offset, print)));
            match (self.decode(message).await?, &self.time) {
                (Ok(Some(record)), Some((rules, time_of))) => {
                    let time = time_of(&record);
                    cursor.seen.observe(time, rules);
                    batch.push_at(record, time);
                }
                (Ok(Some(record)), _) => batch.push(record),
                (Ok(None), _) => {}
                (Err(cause), _) => {
                    let at = format_args!("{}[{}]:{offset}", place.0, place.1);
                    messages::reject(batch, at, message.payload().unwrap_or_default(), cause);
                }
            }
        }
        Ok(doubted.is_some_and(|(at, _)| at < offset))
    }

    /// Adds what has come, or comes by `until`. Returns the partitions whose last message is lost.
    async fn receive(
        &self,
        reader: &mut Assignment,
        until: Instant,
        batch: &mut Batch<T>,
    ) -> Result<Vec<Place>, Failure> {
        let Assignment { consumer, partitions, .. } = reader;
        let (mut stream, mut lost) = (consumer.stream(), Vec::new());
        let mut next = tokio::time::timeout_at(until, stream.next()).await.ok().flatten();
        // Messages that give no record must not keep the worker for ever.
        for left in (0..10_000).rev() {
            match next.take() {
                Some(Ok(message)) => {
                    let place = (message.topic(), message.partition());
                    let found =
                        partitions.binary_search_by(|it| (&*it.place.0, it.place.1).cmp(&place));
                    let partition = &mut partitions
                        [found.map_err(|_| Failure::transient("a stray message"))?];
                    let had_ended = partition.cursor.has_ended();
                    lost.extend(
                        self.take(&message, partition, batch)
                            .await?
                            .then(|| partition.place.clone()),
                    );
                    if partition.cursor.has_ended() && !had_ended {
                        consumer.pause(&list([(&partition.place, Offset::Invalid)])?)?;
                    }
                }
                Some(Err(KafkaError::PartitionEOF(number))) => {
                    note_end(consumer, partitions, Some(number))?
                }
                Some(Err(error)) if is_harmless(&error) => {}
                Some(Err(error @ KafkaError::MessageConsumption(RDKafkaErrorCode::BadMessage))) => {
                    return Err(Failure::fatal(format!(
                        "a message fails its CRC, so the broker's copy is damaged: {error}"
                    )));
                }
                // If an offset has expired, opening again says so.
                Some(Err(error)) => return Err(error.into()),
                None => break,
            }
            if batch.is_full() || left == 0 {
                break;
            }
            next = stream.next().now_or_never().flatten();
        }
        Ok(lost)
    }

    /// Says how far event time has come, and returns when that may change without a message.
    fn mark_time(&self, partitions: &[Partition], batch: &mut Batch<T>) -> Option<Instant> {
        let Some((rules, _)) = &self.time else {
            partitions.is_empty().then(|| batch.idle());
            return None;
        };
        let (now, idle_at) =
            (Instant::now(), |it: &Partition| it.drained?.checked_add(rules.idle_after?));
        let awaited = partitions
            .iter()
            .filter(|it| !it.cursor.has_ended() && idle_at(it).is_none_or(|at| at > now));
        let watermark = |it: &Partition| it.cursor.seen.watermark(rules);
        let (slowest, furthest) =
            (awaited.map(watermark).min(), partitions.iter().map(watermark).max());
        if let Some(time) = slowest.or(furthest) {
            batch.advance_watermark(time);
        }
        slowest.is_none().then(|| batch.idle());
        partitions.iter().filter_map(idle_at).filter(|&at| at > now).min()
    }

    async fn read_some(
        &self,
        reader: &mut Assignment,
        batch: &mut Batch<T>,
    ) -> Result<(), Failure> {
        let Intake { stops_at_end, unsaved, .. } = &self.intake;
        if Instant::now() >= reader.discover_at && !stops_at_end {
            reader.discover(Some(BTreeMap::new())).await?;
        }
        let away = reader.left_off.elapsed();
        for since in reader.partitions.iter_mut().flat_map(|it| &mut it.drained) {
            *since += away;
        }
        let idle_at = self.mark_time(&reader.partitions, &mut Batch::new(0));
        let until = idle_at
            .into_iter()
            .chain(Some(reader.discover_at).filter(|_| !stops_at_end))
            .fold(reader.report_at, Instant::min);
        if !std::mem::take(&mut reader.is_new) {
            for place in self.receive(reader, until, batch).await? {
                reader.excuse_loss(&place).await?;
            }
        }
        if unsaved.lock().contains(&reader.part.index()) {
            batch.request_checkpoint();
        }
        if Instant::now() >= reader.report_at {
            reader.report_at = Instant::now() + REPORT_PERIOD;
            note_end(&reader.consumer, &mut reader.partitions, None)?;
            if let Some(lag) = reader.lag() {
                batch.report_lag(lag);
            }
            reader.tell_group();
        }
        self.mark_time(&reader.partitions, batch);
        if *stops_at_end && reader.partitions.iter().all(|it| it.cursor.has_ended()) {
            batch.report_lag(0);
            batch.end();
        }
        reader.left_off = Instant::now();
        Ok(())
    }
}

impl<T: Data> Source for KafkaSource<T> {
    type Record = T;
    type Position = Position;
    type Reader = Assignment;

    async fn open(&self, position: Position, part: Part) -> Result<Assignment, Failure> {
        Assignment::open(self.intake.clone(), &position, part).await.map_err(self.named())
    }

    async fn read(
        &self,
        reader: &mut Assignment,
        batch: &mut Batch<T>,
    ) -> Result<Position, Failure> {
        self.read_some(reader, batch).await.map_err(self.named())?;
        Ok(cursors::pack(
            reader.partitions.iter().map(|it| (&it.place, &it.cursor)).chain(&reader.absent),
            self.intake.stops_at_end,
        ))
    }

    fn is_parallel(&self) -> bool {
        true
    }

    fn has_event_time(&self) -> bool {
        self.time.is_some()
    }

    fn rescale(&self, old: &[Position], part: Part) -> Option<Position> {
        let subscription = &self.intake.subscription;
        let all: Vec<_> = old
            .iter()
            .map(|it| cursors::unpack(it, subscription.only_topic()).ok())
            .collect::<Option<_>>()?;
        let ours =
            all.iter().flatten().flatten().filter(|(place, _)| subscription.is_for(part, place));
        let position = cursors::pack(ours, old.iter().any(cursors::is_backfill));
        Some(if all.iter().any(Option::is_some) { position } else { Position::new() })
    }

    fn on_durable(&self, position: &Position, part: Part) {
        let Intake { subscription, group, durable, unsaved, .. } = &self.intake;
        let Ok(Some(cursors)) = cursors::unpack(position, subscription.only_topic()) else {
            return;
        };
        unsaved.lock().remove(&part.index());
        if group.is_some() {
            durable.lock().extend(cursors.into_iter().map(|(place, cursor)| (place, cursor.next)));
        }
    }

    fn is_bounded(&self) -> bool {
        self.intake.stops_at_end
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnce
    }
}

impl<T> fmt::Debug for KafkaSource<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KafkaSource")
            .field("topic", &self.intake.subscription.first)
            .finish_non_exhaustive()
    }
}
