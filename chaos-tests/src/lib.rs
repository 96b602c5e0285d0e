//! Is *your* pipeline exactly once? Ask from `cargo test`.
//!
//! [`Chaos`] runs a job's real code on one thread in virtual time, under every replication mode,
//! while it kills tasks, cuts links and tears writes. A seed decides everything, so a failure
//! replays exactly.
//!
//! ```
//! use standfast::{Job, State};
//! use standfast_chaos::Chaos;
//!
//! fn job() -> Job {
//!     let job = Job::new("bank");
//!     let (_handle, payments) = job.input::<(u8, i64)>("payments");
//!     let balance = |amount, mut total: State<i64>| { *total += amount; *total };
//!     let _output = payments.keyed().stateful_map("balance", balance).output("balances");
//!     job
//! }
//!
//! let summary = Chaos::new(job)
//!     .source("payments", (0..100).map(|n| (n % 7, i64::from(n))).collect::<Vec<(u8, _)>>())
//!     .sink::<i64>("balances")
//!     .seeds(0..20)
//!     .run()?;
//! assert!(summary.failovers > 0);
//! # Ok::<(), standfast_chaos::Violation>(())
//! ```
//!
//! [`Clients`] ask a service meanwhile, and check that what they see is linearizable.
//! [`Chaos::with_client`] runs your own client code against a job's actors, and [`History`] checks what that sees of transactions.
//! [`Harness`] works one operator by hand, and [`JobHarness`] a job's actors. [`check_source`] and [`check_sink`] put a connector of
//! your own through what the runtime will ask of it.

#[doc(hidden)]
pub mod cli;
mod client_io;
mod clients;
mod conditions;
mod conformance;
mod feed;
mod harness;
mod history;
mod job_harness;
mod judge;
mod linearize;
mod processes;
mod real_time;
mod recorder;
mod scenario;
mod sim;
mod suite;
mod threads;
mod verdict;
mod workload;

pub use client_io::retry;
pub use clients::Clients;
pub use conformance::{check_sink, check_source};
pub use harness::Harness;
pub use history::History;
pub use job_harness::JobHarness;
pub use recorder::Outputs;
pub use scenario::Scenario;
pub use suite::Chaos;
pub use verdict::{Summary, Violation};

/// The example in the manual is run as a test.
#[cfg(doctest)]
#[doc = include_str!("../../docs/chaos.md")]
struct Manual;
