//! What an application holds: the builder, and the handles of a running job.

#[cfg(feature = "actix")]
pub mod bridge;
pub(crate) mod builder;
pub(crate) mod handles;
mod reads;
pub(crate) mod router_cell;
pub(crate) mod running;
pub(crate) mod savepoints;
mod steering;
