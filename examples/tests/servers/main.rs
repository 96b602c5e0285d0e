//! Tests against real servers, which each test starts for itself. `just servers` installs them.
//! Partitions need network namespaces, and so root.

mod airlines;
mod avro;
mod bank;
mod bucket;
mod changes;
mod cluster;
#[path = "../common/mod.rs"]
mod common;
mod files;
mod hardship;
mod kafka;
mod monitor;
mod nats;
mod network;
mod nodes;
mod parquet;
mod postgres;
mod service;
mod shop;
mod support;
mod tls;
mod traces;
