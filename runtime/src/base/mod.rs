//! What every layer uses: errors, encoding, time, events and settings.

pub(crate) mod allowance;
pub(crate) mod blocking;
pub(crate) mod calendar;
pub(crate) mod codec;
pub(crate) mod config;
pub(crate) mod cron;
pub(crate) mod data;
pub(crate) mod disk_wait;
pub(crate) mod error;
pub(crate) mod event;
pub(crate) mod failure;
pub(crate) mod folders;
pub(crate) mod meter;
pub(crate) mod recycling;
#[cfg(feature = "s3")]
pub(crate) mod s3;
pub(crate) mod sync;
pub(crate) mod time;
#[cfg(any(feature = "cluster", feature = "postgres"))]
pub(crate) mod tls;
pub(crate) mod trace;
