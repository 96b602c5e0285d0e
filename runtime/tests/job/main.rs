//! Jobs on real threads, through the public API. No test here measures time: each waits for what
//! it needs, and fails if that never comes.

mod actors;
mod async_wait;
mod backpressure;
#[cfg(feature = "cli")]
mod backups;
mod borrowing;
#[cfg(feature = "actix")]
mod bridge;
mod builtins;
mod change;
mod checkpoints;
#[cfg(feature = "cli")]
mod command;
mod defaults;
mod disk;
mod embedding;
mod failover;
mod file_support;
mod files;
mod folders;
mod following;
mod journal;
mod layout;
mod live;
mod migrations;
mod monitoring;
mod overload;
mod poison;
mod programs;
mod reader;
mod reads;
mod refusals;
mod results;
mod savepoints;
mod service;
mod settings;
mod sinks;
mod state;
mod stored_format;
mod support;
mod time;
mod trouble;
mod values;
