//! A task's open partitions. Offsets are task state, so no consumer group is joined.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::consumer::{
    BaseConsumer, CommitMode, Consumer, ConsumerContext, DefaultConsumerContext, StreamConsumer,
};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::{ClientContext, Offset, Statistics, TopicPartitionList};
use regex_lite::Regex;
use tokio::time::Instant;

use super::client::{Brokers, Client, Place, list, offsets_at, unlist};
use super::cursors::{self, Cursor, Position};
use super::subscription::{KafkaStart, Subscription};
use crate::base::data::Part;
use crate::base::failure::Failure;
use crate::connector::servers::gap;

/// How often the lag is found out, and offsets go to a group.
pub(super) const REPORT_PERIOD: Duration = Duration::from_millis(500);

/// The offsets in so many partitions that are gone are remembered.
const MOST_ABSENT: usize = 1000;

/// All that a source is told, but for what depends on its type of record.
#[derive(Clone)]
pub(super) struct Intake {
    pub(super) brokers: Brokers,
    pub(super) subscription: Subscription,
    pub(super) discover_every: Duration,
    pub(super) skips_gaps: bool,
    pub(super) stops_at_end: bool,
    pub(super) group: Option<String>,
    /// Offsets that have become durable since they last went to the group.
    pub(super) durable: Arc<Mutex<BTreeMap<Place, i64>>>,
    /// The tasks whose start depended on the moment, and is in no checkpoint yet.
    pub(super) unsaved: Arc<Mutex<BTreeSet<usize>>>,
}

/// Hears where each partition ends.
#[derive(Default)]
pub(super) struct Ends(Mutex<BTreeMap<Place, i64>>);

impl ClientContext for Ends {
    fn stats(&self, statistics: Statistics) {
        let mut ends = self.0.lock();
        for (name, topic) in statistics.topics {
            let name = Arc::<str>::from(name);
            let known = topic.partitions.into_iter().filter(|(_, it)| it.ls_offset >= 0);
            ends.extend(known.map(|(partition, it)| ((name.clone(), partition), it.ls_offset)));
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!(%error, "{reason}");
    }
}

impl ConsumerContext for Ends {
    fn commit_callback(&self, outcome: KafkaResult<()>, _: &TopicPartitionList) {
        if let Err(error) = outcome {
            tracing::warn!(%error, "offsets did not get to their consumer group");
        }
    }
}

pub(super) struct Partition {
    pub(super) place: Place,
    pub(super) cursor: Cursor,
    /// Its last message is being read again, to see that it is still the same.
    pub(super) is_doubted: bool,
    /// Since when it has been read to its end. Time in which the task did not ask for more is left
    /// out, so that backpressure makes none idle.
    pub(super) drained: Option<Instant>,
}

/// A task's open partitions.
pub struct Assignment {
    pub(super) consumer: Client<StreamConsumer<Ends>>,
    pub(super) intake: Intake,
    pub(super) part: Part,
    pattern: Option<Regex>,
    /// In order of place.
    pub(super) partitions: Vec<Partition>,
    /// Where the job was in topics that match its pattern, but are gone or may not be described now.
    pub(super) absent: BTreeMap<Place, Cursor>,
    pub(super) left_off: Instant,
    pub(super) discover_at: Instant,
    pub(super) report_at: Instant,
    /// The runtime has yet to hear where the partitions begin.
    pub(super) is_new: bool,
    /// Whether an earlier run has settled what a backfill reads.
    is_settled: bool,
}

pub(super) fn another_topic((topic, partition): &Place, how: &str) -> Failure {
    Failure::fatal(format!(
        "partition {partition} of `{topic}` {how}, so this is another topic of the same name; use a new store"
    ))
}

impl Assignment {
    /// Goes on from `position`, or begins.
    pub(super) async fn open(
        intake: Intake,
        position: &Position,
        part: Part,
    ) -> Result<Self, Failure> {
        let saved = cursors::unpack(position, intake.subscription.only_topic())?;
        if saved.is_none()
            && (intake.stops_at_end || intake.subscription.start != KafkaStart::Earliest)
        {
            intake.unsaved.lock().insert(part.index());
        }
        let is_settled = intake.stops_at_end && cursors::is_backfill(position);
        let period = REPORT_PERIOD.as_millis().to_string();
        let group = intake.group.as_deref().map(|group| ("group.id", group));
        let fixed = Vec::from_iter(group.into_iter().chain([("statistics.interval.ms", &*period)]));
        let (consumer, now) = (intake.brokers.consumer(Ends::default(), &fixed)?, Instant::now());
        let mut open = Self {
            consumer,
            part,
            pattern: intake.subscription.pattern()?,
            intake,
            partitions: Vec::new(),
            absent: BTreeMap::new(),
            left_off: now,
            discover_at: now,
            report_at: now,
            is_new: true,
            is_settled,
        };
        match open.discover(saved).await {
            Err(failure) if !failure.is_fatal() => Err(open.intake.brokers.diagnose(failure).await),
            outcome => outcome.map(|()| open),
        }
    }

    async fn starts(&self, places: Vec<Place>) -> Result<BTreeMap<Place, i64>, Failure> {
        let subscription = self.intake.subscription.clone();
        let KafkaStart::Group(group) = subscription.start.clone() else {
            return self
                .consumer
                .call(move |consumer| subscription.starts(consumer, &places))
                .await;
        };
        let member: Client<BaseConsumer> =
            self.intake.brokers.consumer(DefaultConsumerContext, &[("group.id", &group)])?;
        let starts = member.call(move |consumer| subscription.starts(consumer, &places)).await?;
        if starts.is_empty() {
            return Err(Failure::fatal(format!(
                "the group `{group}` has no offsets here to start from"
            )));
        }
        Ok(starts)
    }

    /// Starts on this task's partitions that are not being read yet, from `saved` if it has them.
    /// Without `saved`, this is the job's first start.
    pub(super) async fn discover(
        &mut self,
        saved: Option<BTreeMap<Place, Cursor>>,
    ) -> Result<(), Failure> {
        let (subscription, pattern) = (self.intake.subscription.clone(), self.pattern.clone());
        let all = self
            .consumer
            .call(move |consumer| subscription.places(consumer, pattern.as_ref()))
            .await?;
        let starts =
            if saved.is_none() { self.starts(all.clone()).await? } else { BTreeMap::new() };
        let mut saved = saved.unwrap_or_default();
        self.check_gone(&all, &mut saved)?;
        let back: BTreeMap<_, _> =
            self.absent.extract_if(.., |it, _| all.binary_search(it).is_ok()).collect();
        saved.extend(back.clone());
        let is_known =
            |place: &Place| self.partitions.binary_search_by(|it| it.place.cmp(place)).is_ok();
        let is_ours = |place: &Place| {
            self.intake.subscription.is_for(self.part, place)
                && (!self.is_settled || saved.contains_key(place))
        };
        let new: Vec<_> =
            all.into_iter().filter(|place| is_ours(place) && !is_known(place)).collect();
        let asked = new.clone();
        let bounds = move |it: &StreamConsumer<Ends>| {
            Ok((offsets_at(it, &asked, Offset::Beginning)?, offsets_at(it, &asked, Offset::End)?))
        };
        let (firsts, ends) = self.consumer.call(bounds).await?;

        let mut assigned = Vec::new();
        for place in new {
            let bounds = firsts.get(&place).zip(ends.get(&place));
            let (&first, &end) =
                bounds.ok_or_else(|| Failure::transient("a partition has no offsets"))?;
            let fresh = || Cursor::at(starts.get(&place).map_or(first, |&start| start.min(end)));
            let mut cursor = saved.remove(&place).unwrap_or_else(fresh);
            if cursor.next > end && back.contains_key(&place) {
                // The topic was deleted indeed, and this is a new one.
                cursor = Cursor::at(first);
            } else if cursor.next > end {
                return Err(another_topic(&place, "is shorter than the job has read"));
            } else if cursor.next < first {
                let name = format!("partition {} of topic `{}`", place.1, place.0);
                gap(&name, cursor.next as u64..first as u64, self.intake.skips_gaps)?;
                cursor.next = first;
            }
            cursor.end = self.intake.stops_at_end.then(|| cursor.end.unwrap_or(end));
            let again = cursor
                .last
                .map(|(offset, _)| offset)
                .filter(|&offset| offset >= first && !cursor.has_ended());
            assigned.extend(
                (!cursor.has_ended())
                    .then(|| (place.clone(), Offset::Offset(again.unwrap_or(cursor.next)))),
            );
            self.partitions.push(Partition {
                place,
                cursor,
                is_doubted: again.is_some(),
                drained: None,
            });
        }
        self.partitions.sort_by(|a, b| a.place.cmp(&b.place));
        self.discover_at =
            Instant::now() + self.intake.discover_every.min(Duration::from_secs(86_400));
        let assigned = list(assigned.iter().map(|(place, offset)| (place, *offset)))?;
        if assigned.count() > 0 {
            self.consumer.call(move |consumer| consumer.incremental_assign(&assigned)).await?;
        }
        Ok(())
    }

    /// Refuses to forget where the job was in a partition that it is no longer to read.
    fn check_gone(
        &mut self,
        all: &[Place],
        saved: &mut BTreeMap<Place, Cursor>,
    ) -> Result<(), Failure> {
        if self.partitions.iter().any(|it| all.binary_search(&it.place).is_err()) {
            return Err(Failure::transient("a partition that was being read is gone"));
        }
        for (place, cursor) in saved.extract_if(.., |place, _| all.binary_search(place).is_err()) {
            let message =
                format!("the job has read `{}`, which is gone or no longer named", place.0);
            match (all.iter().any(|(topic, _)| *topic == place.0), self.intake.skips_gaps) {
                (true, _) => return Err(another_topic(&place, "is gone")),
                (_, true) => {
                    tracing::warn!("{message}");
                    let may_return = self.pattern.as_ref().is_some_and(|it| it.is_match(&place.0));
                    if may_return && self.absent.len() < MOST_ABSENT {
                        self.absent.insert(place, cursor);
                    }
                }
                _ => {
                    return Err(Failure::fatal(
                        message + "; use a new store, or to forget that topic `skip_gaps`",
                    ));
                }
            }
        }
        match saved.keys().find(|place| !self.intake.subscription.is_for(self.part, place)) {
            Some((topic, _)) => Err(Failure::fatal(format!(
                "`{topic}` would move to other tasks, as another topic is named first; keep that order, \
                 or run once with a parallelism of 1"
            ))),
            None => Ok(()),
        }
    }

    /// The message that was last read at `place` is no longer there, though older ones may be.
    pub(super) async fn excuse_loss(&self, place: &Place) -> Result<(), Failure> {
        let settings = self.intake.brokers.admin()?.settings(&place.0).await?;
        match settings.get("cleanup.policy") {
            Some(policy) if !policy.contains("compact") => {
                Err(another_topic(place, "lacks the last message that the job read"))
            }
            _ => Ok(()),
        }
    }

    /// How many offsets the task has yet to read, once that is known.
    pub(super) fn lag(&self) -> Option<u64> {
        let ends = self.consumer.context().0.lock();
        let lag = |it: &Partition| {
            Some((it.cursor.end.or(ends.get(&it.place).copied())? - it.cursor.next).max(0) as u64)
        };
        self.partitions.iter().map(lag).sum()
    }

    /// Sends the group this task's durable offsets, without waiting.
    pub(super) fn tell_group(&self) {
        let mut durable = self.intake.durable.lock();
        let ours = self
            .partitions
            .iter()
            .filter_map(|it| Some((&it.place, Offset::Offset(durable.remove(&it.place)?))));
        if let Some(offsets) = list(ours).ok().filter(|offsets| offsets.count() > 0)
            && let Err(error) = self.consumer.commit(&offsets, CommitMode::Async)
        {
            self.consumer.context().commit_callback(Err(error), &offsets);
        }
    }
}

/// Notes which partitions are read to their end. The client has said so of one with this `number`,
/// but not of which topic, so with several of those the last known ends decide.
pub(super) fn note_end(
    consumer: &StreamConsumer<Ends>,
    partitions: &mut [Partition],
    number: Option<i32>,
) -> KafkaResult<()> {
    let (reached, ends) = (unlist(&consumer.position()?)?, consumer.context().0.lock());
    let is_alone = partitions.iter().filter(|it| Some(it.place.1) == number).count() == 1;
    for Partition { place, cursor, drained, .. } in partitions {
        // The markers of transactions take offsets too, and their expiry is no gap.
        let reached = reached.get(place).copied().unwrap_or(0).min(cursor.end.unwrap_or(i64::MAX));
        cursor.next = cursor.next.max(reached);
        if (is_alone && Some(place.1) == number)
            || ends.get(place).is_some_and(|&end| cursor.next >= end)
        {
            drained.get_or_insert_with(Instant::now);
        }
    }
    Ok(())
}

impl Drop for Assignment {
    /// Closing the consumer waits for this.
    fn drop(&mut self) {
        self.tell_group();
    }
}

impl fmt::Debug for Assignment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Assignment").field("part", &self.part).finish_non_exhaustive()
    }
}
