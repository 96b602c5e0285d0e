//! Kafka, on Apache's own broker.

mod brokers;
mod exact;
mod formats;
mod proxy;
mod sink;
mod source;
