//! Publishing exactly once, however long a failure lasts.
//!
//! A batch waits in the task's state until it may be seen. Each message has an id that says where
//! in which batch it is, so the last message on a task's subject is its position. The server takes
//! a message only if the one before it is the one that we name: by its sequence number for the
//! first of a burst, and by its id for the others. Nothing rests on the deduplication window.
//!
//! A stream with replicas gets no bursts, and no id that the server knows as one. There a refused
//! id stops the stream, or is remembered as if it had been taken, depending on the server's version.

use std::collections::BTreeMap;

use async_nats::HeaderMap;
use async_nats::header::{
    NATS_EXPECTED_LAST_MESSAGE_ID, NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, NATS_EXPECTED_STREAM,
    NATS_MESSAGE_ID,
};
use async_nats::jetstream::Context;
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream::{LastRawMessageErrorKind, RetentionPolicy, Stream};
use serde::{Deserialize, Serialize};

use super::Nats;
use crate::base::data::Data;
use crate::base::failure::Failure;
use crate::connector::format::{Format, Json};
use crate::connector::{json, messages, without};
use crate::dataflow::endpoint::{BatchId, Guarantee, Records, Recovery, Sink};

const LONGEST_BURST: usize = 512;
/// The header that has a message's id, in a stream with replicas.
const OWN_ID: &str = "Standfast-Id";
/// For the digits that counts in the headers gain in the course of a batch.
const SPARE_BYTES: usize = 16;
/// The header that says how many messages of the batch follow.
const FOLLOWING: &str = "Standfast-Following";

/// Publishes records to a subject that nobody else publishes to, exactly once. See [`Nats::sink`].
///
/// The stream must keep its messages by limits, and for longer than the job may be down. A record
/// that is over the size limit of the server or the stream is a poison record. If the stream has
/// several replicas, each task publishes one message at a time.
#[derive(Clone, Debug)]
#[must_use]
pub struct JetStreamSink<F = Json> {
    format: F,
    server: Nats,
    stream: String,
    subject: String,
}

/// Messages that wait to be published.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Messages {
    payloads: Vec<Payload>,
    /// Each will get a higher sequence number than this.
    after: u64,
}

/// It is stored as text if it is text, which is all that format 1 has.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
struct Payload(#[serde(with = "serde_bytes")] Vec<u8>);

impl Serialize for Payload {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match str::from_utf8(&self.0) {
            Ok(text) => serializer.serialize_str(text),
            Err(_) => serializer.serialize_bytes(&self.0),
        }
    }
}

/// The last message on a subject.
#[derive(Clone, Copy, Debug, Default)]
struct Tail {
    sequence: u64,
    /// Its batch, and how many of that are published.
    progress: Option<(BatchId, usize)>,
    /// Whether it was found on the server, and is not the last of its batch.
    is_partial: bool,
}

/// A connection, and what it knows of its subjects.
#[derive(Debug)]
pub struct Publisher {
    context: Context,
    stream: Stream,
    recovery: Recovery,
    tails: BTreeMap<usize, Tail>,
    payloads: Vec<Payload>,
}

impl JetStreamSink {
    pub(super) fn new(server: Nats, stream: &str, subject: &str) -> Self {
        Self { server, stream: stream.to_owned(), subject: subject.to_owned(), format: Json }
    }
}

impl<F> JetStreamSink<F> {
    /// Writes messages in this format, instead of JSON.
    pub fn format<G>(self, format: G) -> JetStreamSink<G> {
        JetStreamSink { format, server: self.server, stream: self.stream, subject: self.subject }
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
        let progress =
            last.headers.get(NATS_MESSAGE_ID).or(last.headers.get(OWN_ID)).and_then(|id| {
                let mut parts = id.as_str().splitn(3, '/');
                let (batch, count) =
                    (parts.next()?.parse::<BatchId>().ok()?, parts.next()?.parse().ok()?);
                (batch.task == task && parts.next()? == id_ending(recovery))
                    .then_some((batch, count))
            });
        if progress.is_none() && !recovery.accepts_rollback {
            return Err(Failure::fatal(
                "its last message is not this sink's; give the sink a subject of its own",
            ));
        }
        let is_partial = last.headers.get(FOLLOWING).is_some_and(|count| count.as_str() != "0");
        Ok(Tail { sequence: last.sequence, progress, is_partial })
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
        for (&task, tail) in &tails {
            let holds = tail.progress.map(|(last, _)| (last, !tail.is_partial));
            match recovery.check_not_behind(task, holds) {
                Err(_) if holds.is_none() => tracing::warn!(
                    subject = self.subject(task),
                    "the sink's earlier output is not on this subject: it has expired, went to another, or is lost"
                ),
                checked => checked?,
            }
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
        let config = &stream.cached_info().config;
        let is_replicated = config.num_replicas > 1;
        let longest = if is_replicated { 1 } else { LONGEST_BURST };
        let stream_limit = usize::try_from(config.max_message_size).ok().filter(|&limit| limit > 0);
        let limit = context.client().max_payload().min(stream_limit.unwrap_or(usize::MAX));
        let (ending, mut burst) = (id_ending(recovery), longest);
        let id = |count: usize| format!("{batch}/{count}/{ending}");
        // The message at `index`, which is the first of a burst if it is to follow a `sequence`.
        let headers = |index: usize, sequence: Option<u64>| {
            let mut headers = HeaderMap::new();
            headers.insert(FOLLOWING, (messages.payloads.len() - index - 1).to_string());
            match is_replicated {
                true => headers.insert(OWN_ID, id(index + 1)),
                false => headers.insert(NATS_MESSAGE_ID, id(index + 1)),
            }
            if let Some(sequence) = sequence {
                headers.insert(NATS_EXPECTED_STREAM, &*self.stream);
                headers.insert(NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, sequence.to_string());
            } else {
                headers.insert(NATS_EXPECTED_LAST_MESSAGE_ID, id(index));
            }
            headers
        };
        let mut is_checked = false;
        loop {
            let done = match tail.progress.filter(|(last, _)| last.job == batch.job) {
                Some((last, count)) if last == batch => count,
                Some((last, _)) if last > batch => usize::MAX,
                _ => 0,
            };
            if done >= messages.payloads.len() {
                return Ok(());
            }
            if !std::mem::replace(&mut is_checked, true) {
                let room =
                    |index| [Some(u64::MAX), None].map(|it| size_of_headers(&headers(index, it)));
                let room =
                    limit.saturating_sub(room(done).into_iter().max().unwrap_or(0) + SPARE_BYTES);
                check_sizes(&messages.payloads, done, room)?;
            }
            let mut answers = Vec::new();
            for (index, payload) in messages.payloads.iter().enumerate().skip(done).take(burst) {
                let headers = headers(index, (index == done).then_some(tail.sequence));
                let message =
                    PublishMessage::build().payload(payload.0.clone().into()).headers(headers);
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
            burst = (2 * taken.len()).clamp(1, longest);
            if let Some(last) = taken.last() {
                *tail = Tail {
                    sequence: last.sequence,
                    progress: Some((batch, done + taken.len())),
                    ..*tail
                };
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

fn size_of_headers(headers: &HeaderMap) -> usize {
    let lines = headers.iter().map(|(name, values)| format!("{name}: {}\r\n", values[0]).len());
    "NATS/1.0\r\n\r\n".len() + lines.sum::<usize>()
}

/// Refuses the payloads from `first` on that have more than `room` bytes.
fn check_sizes(payloads: &[Payload], first: usize, room: usize) -> Result<(), Failure> {
    let large =
        payloads.iter().map(|it| it.0.len()).enumerate().skip(first).filter(|it| it.1 > room);
    let cause = |bytes| {
        format!(
            "it has {bytes} bytes, and the size limit of the server or the stream leaves room for {room}"
        )
    };
    let refused: Vec<_> = large.map(|(index, bytes)| (index, cause(bytes))).collect();
    if refused.is_empty() { Ok(()) } else { Err(Failure::refused(refused)) }
}

/// Tells another sink's messages from this one's of another run. A name is not fit for a header.
fn id_ending(recovery: &Recovery) -> String {
    format!("{:08x}", crc32fast::hash(recovery.name().as_bytes()))
}

impl<T: Data, F: Format<T>> Sink<T> for JetStreamSink<F> {
    type Writer = Publisher;
    type Token = Messages;

    async fn open(&self, recovery: &Recovery) -> Result<Publisher, Failure> {
        self.recover(recovery).await.map_err(self.named())
    }

    async fn write(&self, publisher: &mut Publisher, records: Records<T>) -> Result<(), Failure> {
        let encode = messages::encoder(&self.format).await?;
        json::encode_all(&records, |it| encode(it).map(Payload))
            .map(|all| publisher.payloads.extend(all))
    }

    async fn prepare(&self, publisher: &mut Publisher, _: BatchId) -> Result<Messages, Failure> {
        let after = publisher.stream.info().await?.state.last_sequence;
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

    fn withdraw(&self, messages: &Messages, refused: &[usize]) -> Option<(Messages, Vec<String>)> {
        let (payloads, refused) = without(&messages.payloads, refused, |it| messages::shown(&it.0));
        Some((Messages { payloads, ..*messages }, refused))
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnce
    }
}
