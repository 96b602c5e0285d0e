//! Reading a stream. The position is ours, so the server keeps nothing for the job.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, pull};
use async_nats::jetstream::stream::{RawMessageErrorKind, Stream};
use futures::{FutureExt, StreamExt};
use serde::{Deserialize, Serialize};

use super::Nats;
use crate::base::data::{Data, Part};
use crate::base::failure::Failure;
use crate::connector::format::{Format, Json};
use crate::connector::messages;
use crate::connector::servers::gap;
use crate::dataflow::endpoint::{Batch, Guarantee, Source};

/// Reads a JetStream stream from its first message on, without end. See [`Nats::source`].
///
/// A message that is not a `T` is a poison record. Messages that expire or are deleted before
/// they are read fail the job, with their number.
#[derive(Clone, Debug)]
#[must_use]
pub struct JetStreamSource<T, F = Json> {
    format: F,
    server: Nats,
    stream: String,
    skips_gaps: bool,
    record: PhantomData<fn() -> T>,
}

/// How much of a stream has been read.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct StreamPosition {
    /// When the stream was created, in seconds. A server may give it a later time after a restart.
    created: Option<i64>,
    /// The sequence number of the last message that was read or passed over.
    read: u64,
    /// When the server took that message, in nanoseconds. It tells the stream from another.
    #[serde(skip_serializing_if = "Option::is_none")]
    stamp: Option<i64>,
}

/// An open stream.
pub struct Subscription {
    messages: pull::Stream,
    position: StreamPosition,
    delivered: u64,
    /// The runtime has yet to hear where the stream begins.
    is_new: bool,
}

impl<T> JetStreamSource<T> {
    pub(super) fn new(server: Nats, stream: &str) -> Self {
        Self {
            server,
            stream: stream.to_owned(),
            skips_gaps: false,
            format: Json,
            record: PhantomData,
        }
    }
}

impl<T, F> JetStreamSource<T, F> {
    /// Reads messages in this format, instead of JSON.
    pub fn format<G: Format<T>>(self, format: G) -> JetStreamSource<T, G> {
        let Self { server, stream, skips_gaps, record, .. } = self;
        JetStreamSource { format, server, stream, skips_gaps, record }
    }

    /// Passes over messages that are gone, with a warning in the log, instead of failing.
    pub fn skip_gaps(self) -> Self {
        Self { skips_gaps: true, ..self }
    }

    /// Checks that the message numbered `next` follows on from `position`.
    fn follow_on(&self, position: StreamPosition, next: u64) -> Result<(), Failure> {
        if next <= position.read + 1 {
            return Ok(());
        }
        gap(&format!("stream `{}`", self.stream), position.read + 1..next, self.skips_gaps)
    }
}

/// Whether `stream` is the one that `position` is in, and that was then said to be `created`.
async fn is_same(stream: &Stream, created: i64, position: StreamPosition) -> Result<bool, Failure> {
    let (info, StreamPosition { read, stamp, .. }) = (stream.cached_info(), position);
    if read > info.state.last_sequence {
        return Ok(false);
    }
    if let Some(stamp) = stamp.filter(|_| read >= info.state.first_sequence) {
        match stream.get_raw_message(read).await {
            Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => {}
            found => return Ok(found?.time.unix_timestamp_nanos() == stamp.into()),
        }
    }
    // No new stream has messages older than itself. With none up to `read`, none can be skipped.
    Ok(info.created.unix_timestamp() == created
        || info.state.first_timestamp < info.created
        || info.state.first_sequence > read)
}

impl<T: Data, F: Format<T>> Source for JetStreamSource<T, F> {
    type Record = T;
    type Position = StreamPosition;
    type Reader = Subscription;

    async fn open(&self, mut position: StreamPosition, _: Part) -> Result<Subscription, Failure> {
        let named = |failure: Failure| failure.context(format_args!("stream `{}`", self.stream));
        let (_, stream) = self.server.open(&self.stream).await.map_err(named)?;
        let (state, created) =
            (&stream.cached_info().state, stream.cached_info().created.unix_timestamp());
        match position.created.replace(created) {
            None => {}
            Some(known) if is_same(&stream, known, position).await.map_err(named)? => {
                self.follow_on(position, state.first_sequence)?;
            }
            Some(_) => {
                let read = position.read;
                let message = format!(
                    "the job has read to message {read}, but of an earlier stream of this name; use a new store"
                );
                return Err(named(Failure::fatal(message)));
            }
        }
        if state.first_sequence > position.read + 1 {
            (position.read, position.stamp) = (state.first_sequence - 1, None);
        }
        let consumer = stream.create_consumer(pull::Config {
            deliver_policy: DeliverPolicy::ByStartSequence { start_sequence: position.read + 1 },
            ack_policy: AckPolicy::None,
            inactive_threshold: Duration::from_secs(60),
            memory_storage: true,
            num_replicas: 1,
            ..pull::Config::default()
        });
        let consumer = consumer.await?;
        let messages = consumer.stream().max_messages_per_batch(1024).max_bytes_per_batch(16 << 20);
        let messages = messages.heartbeat(Duration::from_secs(1)).messages().await?;
        Ok(Subscription { messages, position, delivered: 0, is_new: true })
    }

    async fn read(
        &self,
        reader: &mut Subscription,
        batch: &mut Batch<T>,
    ) -> Result<StreamPosition, Failure> {
        if std::mem::take(&mut reader.is_new) {
            return Ok(reader.position);
        }
        let mut next = Some(reader.messages.next().await);
        while let Some(message) = next {
            let message =
                message.ok_or_else(|| Failure::transient("the connection is closed"))??;
            let info = message.info().map_err(Failure::transient)?;
            reader.delivered += 1;
            if info.consumer_sequence != reader.delivered {
                return Err(Failure::transient("a delivery was lost on its way"));
            }
            self.follow_on(reader.position, info.stream_sequence)?;
            reader.position.read = info.stream_sequence;
            reader.position.stamp = info.published.unix_timestamp_nanos().try_into().ok();
            match messages::decode(&self.format, &message.payload).await? {
                Ok(record) => batch.push(record),
                Err(cause) => {
                    let place = format_args!("{}:{}", self.stream, info.stream_sequence);
                    messages::reject(batch, place, &message.payload, cause);
                }
            }
            next = (!batch.is_full()).then(|| reader.messages.next().now_or_never()).flatten();
        }
        Ok(reader.position)
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnce
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription").field("position", &self.position).finish_non_exhaustive()
    }
}
