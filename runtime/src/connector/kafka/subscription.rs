//! Which partitions a task reads, and from where.

use std::collections::BTreeMap;
use std::sync::Arc;

use rdkafka::Offset;
use rdkafka::consumer::{Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult};
use regex_lite::Regex;

use super::client::{CALL_TIMEOUT, Place, check_name, list, offsets_at, unlist};
use crate::base::data::Part;
use crate::base::failure::Failure;
use crate::base::time::Timestamp;

/// Where a job begins to read, the first time that it runs. Partitions that come later are always
/// read from their beginning.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KafkaStart {
    /// At the oldest message.
    #[default]
    Earliest,
    /// After the newest.
    Latest,
    /// At the first message with this time or a later one.
    Time(Timestamp),
    /// At the offsets that this consumer group has committed. A partition without one is read from
    /// its beginning, but a group without any for the topics is refused.
    Group(String),
}

#[derive(Clone)]
pub(super) struct Subscription {
    pub(super) first: Arc<str>,
    pub(super) others: Vec<Arc<str>>,
    pub(super) is_pattern: bool,
    pub(super) start: KafkaStart,
}

impl Subscription {
    pub(super) fn new(topic: &str) -> Self {
        Self {
            first: topic.into(),
            others: Vec::new(),
            is_pattern: false,
            start: KafkaStart::Earliest,
        }
    }

    pub(super) fn only_topic(&self) -> Option<&Arc<str>> {
        Some(&self.first).filter(|_| self.others.is_empty() && !self.is_pattern)
    }

    fn names(&self) -> impl Iterator<Item = &Arc<str>> {
        [&self.first].into_iter().chain(&self.others)
    }

    /// What the topics' names must match, if they are not simply listed.
    pub(super) fn pattern(&self) -> Result<Option<Regex>, Failure> {
        if !self.is_pattern {
            return self
                .names()
                .try_for_each(|it| check_name(it))
                .map(|()| None)
                .map_err(Failure::fatal);
        }
        let each: Vec<_> = self.names().map(|it| format!("(?:{it})")).collect();
        Regex::new(&format!("^(?:{})$", each.join("|"))).map(Some).map_err(Failure::fatal)
    }

    /// Topics begin their deal at different tasks, or all with one partition would go to one.
    pub(super) fn is_for(&self, part: Part, (topic, partition): &Place) -> bool {
        let is_first = *topic == self.first && !self.is_pattern;
        let turn = if is_first { 0 } else { crc32fast::hash(topic.as_bytes()) as usize };
        part.owns(turn + *partition as usize)
    }

    /// The partitions of all the topics. This blocks.
    pub(super) fn places<X: ConsumerContext>(
        &self,
        consumer: &impl Consumer<X>,
        pattern: Option<&Regex>,
    ) -> KafkaResult<Vec<Place>> {
        let asked = if pattern.is_some() {
            vec![None]
        } else {
            self.names().map(|it| Some(&**it)).collect()
        };
        let is_internal = |name: &str| name.starts_with("__") || name.ends_with(".standfast");
        let is_wanted =
            |name: &str| pattern.is_none_or(|it| it.is_match(name) && !is_internal(name));
        let mut places = Vec::new();
        for asked in asked {
            let metadata = consumer.fetch_metadata(asked, CALL_TIMEOUT)?;
            for topic in metadata.topics().iter().filter(|topic| is_wanted(topic.name())) {
                topic
                    .error()
                    .map_or(Ok(()), |error| Err(KafkaError::MetadataFetch(error.into())))?;
                let name = Arc::<str>::from(topic.name());
                places.extend(
                    topic.partitions().iter().map(|partition| (name.clone(), partition.id())),
                );
            }
        }
        places.sort();
        places.dedup();
        Ok(places)
    }

    /// Where the job begins in `places`, as far as that is not their beginning. For a group,
    /// `consumer` must have its name. This blocks.
    pub(super) fn starts<X: ConsumerContext>(
        &self,
        consumer: &impl Consumer<X>,
        places: &[Place],
    ) -> KafkaResult<BTreeMap<Place, i64>> {
        match &self.start {
            KafkaStart::Earliest => Ok(BTreeMap::new()),
            _ if places.is_empty() => Ok(BTreeMap::new()),
            KafkaStart::Latest => offsets_at(consumer, places, Offset::End),
            KafkaStart::Time(time) => {
                let mut starts = offsets_at(consumer, places, Offset::End)?;
                starts.extend(offsets_at(
                    consumer,
                    places,
                    Offset::Offset(time.as_millis().max(0)),
                )?);
                Ok(starts)
            }
            KafkaStart::Group(_) => {
                let asked = list(places.iter().map(|place| (place, Offset::Invalid)))?;
                unlist(&consumer.committed_offsets(asked, CALL_TIMEOUT)?)
            }
        }
    }
}
