//! Publishing exactly once, however long a failure lasts.
//!
//! A batch waits in the task's state until it may be seen. Each message has an id that says where
//! in which batch it is, so the last message on a task's subject is its position. The server takes
//! a message only if the one before it is the one that we name: by its sequence number for the
//! first of a burst, and by its id for the others. Nothing rests on the deduplication window.

use std::collections::BTreeMap;

use async_nats::header::NATS_MESSAGE_ID;
use async_nats::jetstream::Context;
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream::{LastRawMessageErrorKind, RetentionPolicy, Stream};
use serde::{Deserialize, Serialize};

use super::Nats;
use crate::base::data::Data;
use crate::base::failure::Failure;
use crate::connector::json;
use crate::dataflow::endpoint::{BatchId, Records, Recovery, Sink};

const LONGEST_BURST: usize = 512;

/// Publishes records to a subject that nobody else publishes to, exactly once. See [`Nats::sink`].
///
/// The stream must keep its messages by limits, and for longer than the job may be down.
#[derive(Clone, Debug)]
#[must_use]
pub struct JetStreamSink {
    server: Nats,
    stream: String,
    subject: String,
}

/// Messages that wait to be published.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Messages {
    payloads: Vec<String>,
    /// Each will get a higher sequence number than this.
    after: u64,
}

/// The last message on a subject.
#[derive(Clone, Copy, Debug, Default)]
struct Tail {
    sequence: u64,
    /// Its batch, and how many of that are published.
    progress: Option<(BatchId, usize)>,
}

/// A connection, and what it knows of its subjects.
#[derive(Debug)]
pub struct Publisher {
    context: Context,
    stream: Stream,
    recovery: Recovery,
    tails: BTreeMap<usize, Tail>,
    payloads: Vec<String>,
}

impl JetStreamSink {
    pub(super) fn new(server: Nats, stream: &str, subject: &str) -> Self {
        Self { server, stream: stream.to_owned(), subject: subject.to_owned() }
    }

    fn subject(&self, task: usize) -> String {
        self.subject.replace("{task}", &task.to_string())
    }

    fn named(&self) -> impl Fn(Failure) -> Failure {
        |failure| {
            failure.context(format_args!("subject `{}` of stream `{}`", self.subject, self.stream))
        }
    }

    async fn tail(
        &self,
        stream: &Stream,
        task: usize,
        recovery: &Recovery,
    ) -> Result<Tail, Failure> {
        let last = match stream.get_last_raw_message_by_subject(&self.subject(task)).await {
            Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => {
                return Ok(Tail::default());
            }
            last => last?,
        };
        let progress = last.headers.get(NATS_MESSAGE_ID).and_then(|id| {
            let mut parts = id.as_str().splitn(3, '/');
            let (batch, count) =
                (parts.next()?.parse::<BatchId>().ok()?, parts.next()?.parse().ok()?);
            (batch.task == task && parts.next()? == id_ending(recovery)).then_some((batch, count))
        });
        if progress.is_none() && !recovery.accepts_rollback {
            return Err(Failure::fatal(
                "its last message is not this sink's; give the sink a subject of its own",
            ));
        }
        Ok(Tail { sequence: last.sequence, progress })
    }

    async fn recover(&self, recovery: &Recovery) -> Result<Publisher, Failure> {
        let is_odd = |c: char| c.is_whitespace() || c.is_control() || "*>".contains(c);
        if self.subject.contains(is_odd) || self.subject.split('.').any(str::is_empty) {
            return Err(Failure::fatal("that is not a subject that can be published to"));
        }
        if recovery.part().count() > 1 && !self.subject.contains("{task}") {
            return Err(Failure::fatal(
                "the sink has several tasks; put `{task}` in the subject, or set its parallelism to 1",
            ));
        }
        let (context, stream) = self.server.open(&self.stream).await?;
        let info = stream.cached_info();
        if info.config.retention != RetentionPolicy::Limits {
            return Err(Failure::fatal(
                "the stream drops what is consumed, so it cannot show what was published",
            ));
        }
        let mut tails = BTreeMap::new();
        for task in recovery.tasks() {
            let tail = self.tail(&stream, task, recovery).await?;
            tail.progress.map_or(Ok(()), |(last, _)| recovery.check_last(last))?;
            tails.insert(task, tail);
        }
        if recovery.expects_output() && recovery.pending.is_empty() && info.state.last_sequence == 0
        {
            return Err(Failure::fatal(
                "the store says that earlier output was published, but not to this stream; name the \
                 same one, or use a new store, or set `output.accept_rollback`",
            ));
        }
        Ok(Publisher { context, stream, recovery: recovery.clone(), tails, payloads: Vec::new() })
    }

    async fn publish(
        &self,
        publisher: &mut Publisher,
        batch: BatchId,
        messages: &Messages,
    ) -> Result<(), Failure> {
        let Publisher { context, stream, recovery, tails, .. } = publisher;
        let tail = tails.entry(batch.task).or_default();
        let may_have_expired = stream.cached_info().state.first_sequence > messages.after + 1;
        if tail.sequence == 0
            && may_have_expired
            && recovery.pending.contains(&batch)
            && !recovery.accepts_rollback
        {
            return Err(Failure::fatal(
                "a batch may have been published before the failure, and has expired if so; to \
                 publish it now, set `output.accept_rollback`",
            ));
        }
        let (ending, mut burst) = (id_ending(recovery), LONGEST_BURST);
        let id = |count: usize| format!("{batch}/{count}/{ending}");
        loop {
            let done = match tail.progress.filter(|(last, _)| last.job == batch.job) {
                Some((last, count)) if last == batch => count,
                Some((last, _)) if last > batch => usize::MAX,
                _ => 0,
            };
            if done >= messages.payloads.len() {
                return Ok(());
            }
            let mut answers = Vec::new();
            for (index, payload) in messages.payloads.iter().enumerate().skip(done).take(burst) {
                let message = PublishMessage::build()
                    .payload(payload.clone().into())
                    .message_id(id(index + 1));
                let message = match index == done {
                    true => message
                        .expected_stream(&self.stream)
                        .expected_last_subject_sequence(tail.sequence),
                    false => message.expected_last_message_id(id(index)),
                };
                answers.push(
                    context.send_publish(self.subject(batch.task), message).await?.into_future(),
                );
            }
            let answers = futures::future::join_all(answers).await;
            let taken: Vec<_> = answers
                .iter()
                .map_while(|it| it.as_ref().ok().filter(|ack| !ack.duplicate))
                .collect();
            // Others who publish to the stream break a burst, so it adapts to how many they are.
            burst = (2 * taken.len()).clamp(1, LONGEST_BURST);
            if let Some(last) = taken.last() {
                *tail =
                    Tail { sequence: last.sequence, progress: Some((batch, done + taken.len())) };
                continue;
            }
            let found = self.tail(stream, batch.task, recovery).await?;
            if found.sequence == tail.sequence {
                answers.into_iter().next().transpose()?;
                return Err(Failure::transient("the server takes a new message for a duplicate"));
            }
            *tail = Tail { progress: found.progress.or(tail.progress), ..found };
        }
    }
}

/// Tells another sink's messages from this one's of another run. A name is not fit for a header.
fn id_ending(recovery: &Recovery) -> String {
    format!("{:08x}", crc32fast::hash(recovery.name().as_bytes()))
}

impl<T: Data> Sink<T> for JetStreamSink {
    type Writer = Publisher;
    type Token = Messages;

    async fn open(&self, recovery: &Recovery) -> Result<Publisher, Failure> {
        self.recover(recovery).await.map_err(self.named())
    }

    async fn write(&self, publisher: &mut Publisher, records: Records<T>) -> Result<(), Failure> {
        records
            .iter()
            .try_for_each(|record| json::encode(record).map(|it| publisher.payloads.push(it)))
    }

    async fn prepare(&self, publisher: &mut Publisher, _: BatchId) -> Result<Messages, Failure> {
        let after = publisher.stream.get_info().await?.state.last_sequence;
        Ok(Messages { payloads: std::mem::take(&mut publisher.payloads), after })
    }

    async fn commit(
        &self,
        publisher: &mut Publisher,
        batch: BatchId,
        messages: &Messages,
    ) -> Result<(), Failure> {
        self.publish(publisher, batch, messages).await.map_err(self.named())
    }
}
