//! What a job computes: its graph, operators and state, and the records between them.
//!
//! Nothing here knows of replicas or failures.

pub(crate) mod actor;
pub(crate) mod builtin;
pub(crate) mod endpoint;
pub(crate) mod flow;
pub(crate) mod graph;
pub(crate) mod logic;
pub(crate) mod migration;
pub(crate) mod operator;
pub(crate) mod request;
pub(crate) mod shape;
pub(crate) mod signature;
pub(crate) mod state;
pub(crate) mod update;
