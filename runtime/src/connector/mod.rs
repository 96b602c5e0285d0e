//! The sources and sinks that are built in. They use the same traits as any other.

mod adapters;
mod datum;
mod fields;
#[cfg(feature = "files")]
mod file;
pub mod format;
mod iter;
mod json;
#[cfg(feature = "kafka")]
mod kafka;
mod messages;
#[cfg(feature = "nats")]
mod nats;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(all(test, feature = "files"))]
mod samples;
#[cfg(any(feature = "kafka", feature = "nats", feature = "postgres"))]
mod servers;

use futures::FutureExt;

pub(crate) use self::adapters::Closure;
pub use self::adapters::{Idempotent, Retracting, Transactional, WriteAhead};
pub use self::adapters::{RetractingTarget, TransactionalTarget};
#[cfg(feature = "files")]
pub use self::file::{
    CsvSource, FileSink, FileSource, FollowedFile, JsonLinesSink, JsonLinesSource,
};
pub use self::iter::IterSource;
#[cfg(feature = "kafka")]
pub use self::kafka::{Kafka, KafkaEnvelope, KafkaMessage, KafkaSink, KafkaSource, KafkaStart};
#[cfg(feature = "nats")]
pub use self::nats::{JetStreamSink, JetStreamSource, Nats};
#[cfg(feature = "postgres")]
pub use self::postgres::{PostgresSink, PostgresUpdates};
use crate::base::failure::Failure;

/// The `held` records but for those at the sorted indices `refused`, and those as text.
fn without<T: Clone>(
    held: &[T],
    refused: &[usize],
    show: impl Fn(&T) -> String,
) -> (Vec<T>, Vec<String>) {
    let kept = held.iter().enumerate().filter(|(index, _)| refused.binary_search(index).is_err());
    let shown = refused.iter().filter_map(|&index| held.get(index)).map(show);
    (kept.map(|(_, record)| record.clone()).collect(), shown.collect())
}

/// Starts work that blocks off the worker thread. It runs whether or not it is awaited.
fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> impl Future<Output = Result<T, Failure>> + Send + 'static {
    match tokio::runtime::Handle::try_current() {
        Ok(runtime) => runtime.spawn_blocking(work).map(|outcome| outcome?).left_future(),
        Err(_) => std::future::ready(work()).right_future(),
    }
}
