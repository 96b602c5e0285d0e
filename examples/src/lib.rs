//! Example jobs, and what their programs share. All of it uses the public API alone.

pub mod cli;
pub mod flights;
pub mod ledger;
pub mod listener;
pub mod paced;
mod print;
mod progress;
pub mod serving;
pub mod shop;

/// The examples in the manual are compiled and run as tests.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/getting-started.md")]
#[doc = include_str!("../../docs/tutorial.md")]
#[doc = include_str!("../../docs/actors.md")]
#[doc = include_str!("../../docs/transactions.md")]
#[doc = include_str!("../../docs/from-actix.md")]
#[doc = include_str!("../../docs/services.md")]
#[doc = include_str!("../../docs/operators.md")]
#[doc = include_str!("../../docs/connectors.md")]
#[doc = include_str!("../../docs/files.md")]
#[doc = include_str!("../../docs/running.md")]
#[doc = include_str!("../../docs/changing.md")]
#[doc = include_str!("../../docs/monitoring.md")]
struct Manual;
