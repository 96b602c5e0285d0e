//! The producer of one present or former task, and how far that has come.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rdkafka::Offset;
use rdkafka::consumer::{BaseConsumer, Consumer, DefaultConsumerContext};
use rdkafka::error::KafkaError;
use serde_bytes::Bytes;

use super::client::{Brokers, CALL_TIMEOUT, Client, offsets_at};
use super::producer::{Producer, blames_a_message};
use super::progress::{self, ENDS, Note};
use super::token::Outgoing;
use crate::base::codec;
use crate::base::failure::Failure;
use crate::dataflow::endpoint::{BatchId, Recovery};

/// A transaction has a time limit, and under a quota little gets through in that time. So a batch
/// goes out in slices. They grow while each takes less than this.
const BRISK: Duration = Duration::from_secs(1);
const SMALLEST_SLICE_BYTES: usize = 4 << 10;
const LARGEST_SLICE_BYTES: usize = 8 << 20;

/// Where a sink writes.
#[derive(Clone)]
pub(super) struct Target {
    pub(super) brokers: Brokers,
    pub(super) topic: String,
    pub(super) progress_topic: String,
    /// It outlasts the producers, so that a slice which failed is not tried again as it was.
    pub(super) slice_bytes: Arc<AtomicUsize>,
}

impl Target {
    async fn producer(&self, id: &str, size_limit: Option<usize>) -> Result<Producer, Failure> {
        Producer::open(&self.brokers, id, &self.progress_topic, size_limit).await
    }
}

#[derive(Debug)]
pub(super) struct Lane {
    producer: Producer,
    /// Its transactional id, and the key of its notes.
    key: String,
    /// That of stored formats 1 and 2, which jobs with a sink of one name had in common.
    former_key: String,

    size_limit: Option<usize>,
    job: u64,
    pub(super) last: Option<Note>,
}

pub(super) fn forgotten() -> Failure {
    Failure::fatal(
        "the store says that earlier output was written, but the progress topic does not; name the \
         same topics, and have the second compacted, or set `output.accept_rollback`",
    )
}

impl Lane {
    pub(super) async fn open(
        target: &Target,
        task: usize,
        recovery: &Recovery,
        size_limit: Option<usize>,
    ) -> Result<Self, Failure> {
        let (topic, sink) = (&target.topic, recovery.name());
        let former_key = format!("standfast-{topic}-{sink}-{task}");
        let key =
            format!("{former_key}-{:016x}", codec::digest(&(&recovery.job_name, topic, sink)));
        Ok(Self {
            producer: target.producer(&key, size_limit).await?,

            key,
            former_key,
            size_limit,
            job: recovery.job(),
            last: None,
        })
    }

    /// Ends the open transaction with a message in the progress topic, and returns its offset.
    async fn commit_with(&self, target: &Target, note: Outgoing<'_>) -> Result<i64, Failure> {
        let sent = self
            .producer
            .send(&target.progress_topic, &[Outgoing { partition: Some(0), ..note }])
            .await;
        sent.error.map_or(Ok(()), Err)?;
        self.producer.commit().await?;
        Ok(sent.ends.get(&0).map_or(0, |end| end - 1))
    }

    /// The task's last note: under its key, or else under the former.
    async fn find_last(&self, target: &Target) -> Result<Option<Note>, Failure> {
        let (found, is_former) = self.look_up(target).await?;
        if !is_former || found.as_ref().is_none_or(|it| it.batch.job != self.job) {
            return Ok(found);
        }
        // This aborts what an earlier release left open, and shuts its producer out.
        target.producer(&self.former_key, self.size_limit).await?;
        Ok(self.look_up(target).await?.0)
    }

    /// The last note, and whether it had to be sought under the former key.
    async fn look_up(&self, target: &Target) -> Result<(Option<Note>, bool), Failure> {
        let consumer: Client<BaseConsumer> =
            target.brokers.consumer(DefaultConsumerContext, &[("fetch.wait.max.ms", "10")])?;
        // A reader that has got as far as this has seen the outcome of every earlier transaction.
        let mark = Outgoing {
            key: Some(Bytes::new(b"standfast")),
            value: Some(Bytes::new(b"")),
            ..Outgoing::default()
        };
        self.producer.begin()?;
        let end = self.commit_with(target, mark).await?;
        let [topic, key, former_key] =
            [&target.progress_topic, &self.key, &self.former_key].map(String::clone);
        consumer
            .call(move |consumer| match progress::find_last(consumer, &topic, &key, end)? {
                None => Ok((progress::find_last(consumer, &topic, &former_key, end)?, true)),
                found => Ok((found, false)),
            })
            .await
    }

    /// Has a new producer abort the open transaction. A refusal leaves a gap in the old one's
    /// sequence numbers, and its own abort would wait while it resends what lies behind the gap.
    async fn start_over(&mut self, target: &Target) -> Result<(), Failure> {
        self.producer = target.producer(&self.key, self.size_limit).await?;
        let place = |note: &Note| (note.batch, note.done);
        // That would have fenced a successor too, which may have come further.
        match self.find_last(target).await?.as_ref().map(place) {
            found if found == self.last.as_ref().map(place) => Ok(()),
            Some((batch, _)) if self.last.is_none() && batch.job != self.job => Ok(()),
            _ => Err(Failure::transient("another producer has written meanwhile")),
        }
    }

    /// Finds out what was committed, and refuses topics that do not go with the store.
    pub(super) async fn catch_up(
        &mut self,
        target: &Target,
        task: usize,
        recovery: &Recovery,
    ) -> Result<(), Failure> {
        let uncommitted = [("isolation.level", "read_uncommitted")];
        let all = target.brokers.consumer(DefaultConsumerContext, &uncommitted)?;
        let last = self.find_last(target).await?;
        last.as_ref().map_or(Ok(()), |last| recovery.check_last(last.batch))?;
        self.last = last.filter(|last| last.batch.job == recovery.job());
        let has_committed =
            |batch: &BatchId| batch.task == task && !recovery.pending.contains(batch);
        if self.last.is_none()
            && recovery.expects_output()
            && recovery.latest.iter().any(has_committed)
        {
            return Err(forgotten());
        }
        recovery.check_not_behind(
            task,
            self.last.as_ref().map(|last| (last.batch, last.done.is_none())),
        )?;
        match &mut self.last {
            Some(last)
                if recovery.committed().iter().any(|it| it.task == task)
                    && !recovery.accepts_rollback =>
            {
                check_ends(last, &target.topic, &all).await
            }
            last => {
                for last in last.iter_mut() {
                    last.ends.clear();
                }
                Ok(())
            }
        }
    }

    /// Commits those of `messages` that are not yet.
    pub(super) async fn commit(
        &mut self,
        target: &Target,
        batch: BatchId,
        messages: &[Outgoing<'_>],
    ) -> Result<(), Failure> {
        // A broker refuses many messages for the fault of one, so they are halved until it is alone.
        let mut suspects = None;
        loop {
            let from = match &self.last {
                Some(last)
                    if last.batch > batch || (last.batch == batch && last.done.is_none()) =>
                {
                    return Ok(());
                }
                last => last
                    .as_ref()
                    .filter(|last| last.batch == batch)
                    .and_then(|last| last.done)
                    .unwrap_or(0),
            };
            let (most_bytes, mut bytes) = (target.slice_bytes.load(Relaxed), 0);
            let rest = messages.get(from..).unwrap_or_default();
            let fitting = rest
                .iter()
                .take_while(|it| (bytes < most_bytes).then(|| bytes += it.bytes()).is_some())
                .count();
            let count = suspects
                .filter(|&end| end > from)
                .map_or(fitting, |end: usize| fitting.min((end - from).div_ceil(2)));
            let (start, done) =
                (Instant::now(), Some(from + count).filter(|&done| done < messages.len()));
            let outcome = self.transact(target, &rest[..count], (batch, done)).await;
            match start.elapsed() {
                took if took > 2 * BRISK => {
                    target.slice_bytes.store((bytes / 4).max(SMALLEST_SLICE_BYTES), Relaxed)
                }
                took if took < BRISK && bytes >= most_bytes => {
                    target.slice_bytes.store((2 * most_bytes).min(LARGEST_SLICE_BYTES), Relaxed);
                }
                _ => {}
            }
            match outcome? {
                Some(error) if count == 1 => {
                    self.producer.confirm(&error, &target.topic, &rest[0]).await?;
                    return Err(Failure::refused([(from, error)]));
                }
                Some(_) => suspects = Some(from + count),
                None => {}
            }
        }
    }

    /// Commits `messages` with their note, or else returns why one of them is refused.
    async fn transact(
        &mut self,
        target: &Target,
        messages: &[Outgoing<'_>],
        (batch, done): (BatchId, Option<usize>),
    ) -> Result<Option<KafkaError>, Failure> {
        self.producer.begin()?;
        let sent = self.producer.send(&target.topic, messages).await;
        match sent.error {
            Some(error) if blames_a_message(&error) => {
                return self.start_over(target).await.map(|()| Some(error));
            }
            error => error.map_or(Ok(()), Err)?,
        }
        let before = self.last.iter().flat_map(|last| last.ends.clone());
        let note = Note { batch, done, ends: before.chain(sent.ends).collect() };
        let (value, ends) = note.to_text();
        let [key, value, ends] = [&self.key, &value, &ends].map(|text| Bytes::new(text.as_bytes()));
        let message = Outgoing {
            key: Some(key),
            value: Some(value),
            headers: vec![(ENDS, ends)],
            ..Outgoing::default()
        };
        self.commit_with(target, message).await?;
        self.last = Some(note);
        Ok(None)
    }
}

/// Refuses a topic that is shorter than the job has made it.
async fn check_ends(
    last: &Note,
    topic: &str,
    consumer: &Client<BaseConsumer>,
) -> Result<(), Failure> {
    if last.ends.is_empty() {
        return Ok(());
    }
    let topic = Arc::<str>::from(topic);
    let (name, written) = (topic.clone(), last.ends.clone());
    let found = consumer.call(move |consumer| {
        let metadata = consumer.fetch_metadata(Some(&name), CALL_TIMEOUT)?;
        let partitions = metadata.topics().iter().flat_map(|it| it.partitions()).map(|it| it.id());
        let places: Vec<_> =
            partitions.filter(|it| written.contains_key(it)).map(|it| (name.clone(), it)).collect();
        Ok((
            metadata.topics().iter().find_map(|it| it.error()),
            offsets_at(consumer, &places, Offset::End)?,
        ))
    });
    let (error, found) = found.await?;
    // A broker that has just started may not know of a topic that is there.
    error.map_or(Ok(()), |error| Err(KafkaError::MetadataFetch(error.into())))?;
    for (&partition, &written) in &last.ends {
        let end = found.get(&(topic.clone(), partition)).copied().unwrap_or(0);
        if end < written {
            return Err(Failure::fatal(format!(
                "partition {partition} of the first lacks output that the job has committed, from \
                 offset {end} up to {written}, as if it was made again or restored from a backup; set \
                 `output.accept_rollback` to go on without that"
            )));
        }
    }
    Ok(())
}
