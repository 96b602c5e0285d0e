//! Where records come from, and where they go.

mod adapters;
mod calls;
mod file;
mod input;
mod json;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "nats")]
mod nats;
mod output;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(test)]
mod samples;
#[cfg(any(feature = "kafka", feature = "nats", feature = "postgres"))]
mod servers;
mod sink;
mod sink_logic;
mod source;
mod source_logic;

use std::fmt;

use serde::{Deserialize, Serialize};

pub(crate) use self::adapters::Closure;
pub use self::adapters::{Idempotent, Retracting, Transactional, WriteAhead};
pub use self::adapters::{RetractingTarget, TransactionalTarget};
pub use self::file::{CsvSource, FollowedFile, JsonLinesSink, JsonLinesSource};
pub use self::input::{Input, SendError, SendErrorKind};
#[cfg(feature = "kafka")]
pub use self::kafka::{Kafka, KafkaSink, KafkaSource};
#[cfg(feature = "nats")]
pub use self::nats::{JetStreamSink, JetStreamSource, Nats};
pub use self::output::Output;
#[cfg(feature = "postgres")]
pub use self::postgres::PostgresSink;
pub use self::sink::{BatchId, RecordId, Records, Recovery, Sink};
pub(crate) use self::sink_logic::SinkLogic;
pub use self::source::{Batch, IterSource, Source};
pub(crate) use self::source_logic::SourceLogic;
use crate::config::Config;
use crate::error::Error;

/// The job's side of a handle that the application holds.
pub(crate) trait Port: Send + Sync {
    fn configure(&self, config: &Config);
    /// A stop has been asked for.
    fn stopping(&self);
    /// The job is over.
    fn close(&self, outcome: Option<&Error>);
}

/// What went wrong in the outside world.
///
/// `?` turns any error into a failure that is retried, with backoff. Use [`Failure::fatal`] where
/// trying again cannot help.
#[derive(Clone, Debug)]
pub struct Failure {
    message: String,
    fatal: bool,
}

impl Failure {
    /// A failure that may pass.
    pub fn transient(message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), fatal: false }
    }

    /// A failure that will not pass.
    pub fn fatal(message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), fatal: true }
    }

    /// Whether trying again cannot help.
    pub fn is_fatal(&self) -> bool {
        self.fatal
    }

    /// Puts `context`, such as a file's name, in front of the message.
    #[must_use]
    pub fn context(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }
}

impl<E: Into<Box<dyn std::error::Error + Send + Sync>>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::with_causes(&*error.into())
    }
}

impl Failure {
    pub(crate) fn with_causes(error: &dyn std::error::Error) -> Self {
        let causes = std::iter::successors(error.source(), |cause| cause.source());
        let mut message = error.to_string();
        for cause in causes.take(8).map(ToString::to_string) {
            if !message.contains(&cause) {
                message = format!("{message}: {cause}");
            }
        }
        Self { message, fatal: false }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Runs work that blocks off the worker thread.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    match tokio::runtime::Handle::try_current() {
        Ok(runtime) => runtime.spawn_blocking(work).await?,
        Err(_) => work(),
    }
}

/// How often a record's effect shows in the output. A weaker guarantee compares as less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Guarantee {
    /// Records can be lost, because a source cannot go back.
    BestEffort,
    /// Nothing is lost, but output can repeat.
    AtLeastOnce,
    /// Exactly once while some replica of every task survives. If none does, the job stops with
    /// an error, unless its settings accept a rollback.
    ExactlyOnceUntilRollback,
    /// Exactly once through any failure but the death of the process.
    ExactlyOnceInProcess,
    /// Exactly once through any failure.
    ExactlyOnce,
}

/// What a whole job promises. See [`Handle::guarantee`](crate::Handle::guarantee).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JobGuarantee {
    /// That of its weakest part.
    pub level: Guarantee,
    /// That part's name: a source, a sink or a setting. There is none if the job is exactly once.
    pub limited_by: Option<String>,
}

impl fmt::Display for Guarantee {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::BestEffort => "best effort",
            Self::AtLeastOnce => "at least once",
            Self::ExactlyOnceUntilRollback => "exactly once until a rollback",
            Self::ExactlyOnceInProcess => "exactly once while the process lives",
            Self::ExactlyOnce => "exactly once",
        })
    }
}
