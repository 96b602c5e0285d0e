//! Stateful stream pipelines that run inside your application, and keep running when parts of
//! them die.
//!
//! Build a [`Job`], start it with a [`Config`], and talk to it through an [`Input`], an
//! [`Output`] and a [`Handle`]. Each task has a standby that takes over in milliseconds, and
//! output is exactly once.
//!
//! ```
//! use standfast::{Config, Job, State};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> standfast::Result<()> {
//! let job = Job::new("words");
//! let (lines, stream) = job.input::<String>("lines");
//! let counts = stream
//!     .flat_map(|line| line.split(' ').map(String::from).collect::<Vec<_>>())
//!     .key_by(|word| word.clone())
//!     .stateful_map("count", |word, mut seen: State<u64>| {
//!         *seen += 1;
//!         format!("{word} {}", *seen)
//!     })
//!     .output("counts");
//! let running = job.start(Config::new()).await?;
//!
//! lines.send("to be or not to be".into()).await?;
//! lines.close();
//! assert_eq!(counts.into_vec().await?[4..], ["to 2", "be 2"]);
//! assert_eq!(running.wait().await?.records_out, 6);
//! # Ok(())
//! # }
//! ```
//!
//! | To | see |
//! |---|---|
//! | transform records | [`Stream`], [`Keyed`], [`Operator`] |
//! | work in event time | [`Watermarks`], [`Window`], [`Timer`] |
//! | read and write | [`Source`], [`Sink`], [`CsvSource`], [`JsonLinesSource`], [`JsonLinesSink`] |
//! | reach servers (each a feature) | `PostgresSink`, `Nats`, `Kafka` |
//! | run on several machines (feature `cluster`) | [`Cluster`] |
//! | choose what failures cost | [`Mode`], [`Commit`], [`Guarantee`] |
//! | watch, steer and break a job | [`Running`], [`Handle`], [`Event`], [`Snapshot`], [`Faults`] |
//!
//! Events, snapshots, reports and errors can be serialised, for logs and dashboards. Later
//! releases may add fields and variants to those forms.

#[cfg(feature = "actix")]
pub mod bridge;
mod builder;
mod codec;
mod config;
mod connector;
mod coordinator;
mod data;
mod driver;
mod endpoint;
mod error;
mod event;
mod failure;
mod flow;
mod graph;
mod handles;
#[doc(hidden)]
pub mod internal;
mod logic;
mod monitor;
mod operator;
mod replica;
mod running;
mod shape;
mod state;
mod store;
mod sync;
mod task;
mod time;
#[cfg(any(feature = "cluster", feature = "postgres"))]
mod tls;

pub use builder::{Job, Keyed, SessionWindows, Stream, Windows};
pub use config::{Alignment, CatchUp, Cluster, Commit, Config, Mode, Placement, Poison, Tls};
#[cfg(feature = "postgres")]
pub use connector::PostgresSink;
pub use connector::{
    CsvSource, FollowedFile, Idempotent, IterSource, JsonLinesSink, JsonLinesSource, Retracting,
    RetractingTarget, Transactional, TransactionalTarget, WriteAhead,
};
#[cfg(feature = "nats")]
pub use connector::{JetStreamSink, JetStreamSource, Nats};
#[cfg(feature = "kafka")]
pub use connector::{Kafka, KafkaSink, KafkaSource};
pub use data::{Data, Key, Part};
pub use endpoint::{
    Batch, BatchId, Guarantee, JobGuarantee, RecordId, Records, Recovery, Sink, Source,
};
pub use error::{Error, ErrorKind, Result};
pub use event::{Cause, Checkpoint, DeadLetter, Event, Report, TaskName};
pub use failure::Failure;
pub use flow::Watermarks;
pub use handles::{Input, Output, SendError, SendErrorKind};
pub use monitor::{Health, Snapshot, TaskSnapshot, Wait};
pub use operator::{
    AsyncCall, AsyncOptions, Context, Either, Expiry, Operator, Timer, Window, Windowed,
};
pub use running::{Events, Faults, Handle, Running};
pub use state::{BroadcastState, Declare, ListState, ListView, MapState, MapView, State};
pub use sync::Availability;
pub use time::Timestamp;

/// Waits for a future on the current thread, for programs that have no async runtime.
///
/// ```
/// use standfast::{Config, IterSource, Job, block_on};
///
/// let job = Job::new("squares");
/// let squares = job.source("numbers", IterSource::new(1..=3)).map(|n: u32| n * n).output("squares");
/// let running = block_on(job.start(Config::new()))?;
/// assert_eq!(block_on(squares.into_vec())?, [1, 4, 9]);
/// block_on(running.wait())?;
/// # Ok::<(), standfast::Error>(())
/// ```
pub fn block_on<F: Future>(future: F) -> F::Output {
    futures::executor::block_on(future)
}
