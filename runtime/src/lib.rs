//! Actors and stream pipelines that run inside your application, and keep running when parts of
//! them die.
//!
//! Build a [`Job`] of [`Actor`]s and streams, start it with a [`Config`], and talk to it through [`Actors`], an [`Input`], an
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
//! # The types that most programs need
//!
//! | Type | Is |
//! |---|---|
//! | [`Job`] | what you build: actors, sources, operators, services and sinks |
//! | [`Actor`], [`Handles`], [`Cx`] | an actor's state, its handler for one type of message, and what that handler can do |
//! | [`Actors`], [`Addr`] | how the application reaches instances, and how other actors do |
//! | [`Stream`], [`Keyed`] | records on their way, before and after [`key_by`](Stream::key_by) |
//! | [`State`] | what an operator or a service keeps for one key |
//! | [`Service`] | how you send requests to a job |
//! | [`Input`], [`Output`] | how you push records in, and read results |
//! | [`Config`] | the settings, such as the store |
//! | [`Running`], [`Handle`] | a job that has started: read its state, watch it, stop it |
//!
//! # The others, by what they are for
//!
//! | To | see |
//! |---|---|
//! | do more with actors | [`ActorBuilder`], [`Step`], [`When`], [`Cron`], [`Emits`], [`Watch`] |
//! | change several instances at once | [`Transaction`], [`Transactions`], [`Tx`], [`States`], [`Addrs`], [`IfExists`] |
//! | write an operator or a handler | [`Operator`], [`Handler`], [`Context`], [`MapState`], [`ListState`], [`BroadcastState`], [`Expiry`] |
//! | work in event time | [`Timestamp`], [`Watermarks`], [`Window`], [`Windows`], [`SessionWindows`], [`Timer`] |
//! | join, rank, and keep results up to date | [`Table`], [`Join`], [`Keyed::top`], [`Update`], [`Regrouped`] |
//! | call other systems | [`AsyncOptions`], [`Failure`] |
//! | read and write files | [`FileSource`], [`FileSink`], [`FollowedFile`] |
//! | reach servers (each a feature) | `PostgresSink`, `Nats`, `Kafka`, and their [`format`](mod@format)s |
//! | write a connector | [`Source`], [`Sink`], [`Transactional`], [`Idempotent`], [`WriteAhead`], [`Retracting`], [`Reader`] |
//! | run on several machines (feature `cluster`) | [`Cluster`], [`Tls`] |
//! | choose what failures cost | [`Mode`], [`Commit`], [`Poison`], [`Guarantee`] |
//! | watch and break a job | [`Event`], [`Report`], [`Snapshot`], [`Health`], [`Faults`] |
//! | read or make stored state | [`Savepoint`], [`SavepointBuilder`] |
//!
//! Events, snapshots, reports and errors can be serialised, for logs and dashboards. Later
//! releases may add fields and variants to those forms.

// Files and the other connectors share helpers, which are not each gated.
#![cfg_attr(not(feature = "files"), allow(dead_code))]

mod api;
mod base;
mod connector;
mod dataflow;
mod driver;
mod engine;
#[doc(hidden)]
pub mod internal;

#[cfg(feature = "actix")]
pub use api::bridge;
pub use api::builder::{
    ActorBuilder, Job, Join, Keyed, Regrouped, SessionWindows, Stream, Table, Windows,
};
pub use api::handles::{
    Actors, Ask, Input, Output, Reader, SendError, SendErrorKind, Service, Transactions, Watch,
};
pub use api::running::{Events, Faults, Handle, Running};
pub use api::savepoints::{Savepoint, SavepointBuilder};
pub use base::calendar::Zone;
pub use base::config::{Alignment, CatchUp, Cluster, Commit, Config, Mode, Placement, Poison, Tls};
pub use base::cron::Cron;
pub use base::data::{Data, Key, Part};
pub use base::error::{Error, ErrorKind, Result};
pub use base::event::{Cause, Checkpoint, DeadLetter, Event, Report, TaskName};
pub use base::failure::Failure;
pub use base::meter::RequestSnapshot;
pub use base::sync::Availability;
pub use base::time::Timestamp;
pub use connector::format;
#[cfg(feature = "files")]
pub use connector::{
    CsvSource, FileSink, FileSource, FollowedFile, JsonLinesSink, JsonLinesSource,
};
pub use connector::{
    Idempotent, IterSource, Retracting, RetractingTarget, Transactional, TransactionalTarget,
    WriteAhead,
};
#[cfg(feature = "nats")]
pub use connector::{JetStreamSink, JetStreamSource, Nats};
#[cfg(feature = "kafka")]
pub use connector::{Kafka, KafkaEnvelope, KafkaMessage, KafkaSink, KafkaSource, KafkaStart};
#[cfg(feature = "postgres")]
pub use connector::{PostgresSink, PostgresUpdates};
pub use dataflow::actor::{
    Actor, Addr, Addrs, Cx, Emits, Handles, IfExists, States, Step, Transaction, Tx, When,
};
pub use dataflow::builtin::{Distinct, Revision, Timing, Window, Windowed};
pub use dataflow::endpoint::{
    Batch, BatchId, Guarantee, JobGuarantee, RecordId, Records, Recovery, Sink, Source,
};
pub use dataflow::flow::Watermarks;
pub use dataflow::logic::{ActorSnapshot, WaitingHandler};
pub use dataflow::operator::{
    AsyncCall, AsyncOptions, Context, Either, Expiry, Handler, Operator, Timer,
};
pub use dataflow::state::{BroadcastState, Declare, ListState, ListView, MapState, MapView, State};
pub use dataflow::update::Update;
pub use driver::monitor::{Health, Snapshot, TaskSnapshot, Wait};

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
    base::blocking::during(|| futures::executor::block_on(future))
}
