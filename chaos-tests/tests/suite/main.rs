//! The chaos suite, as its users meet it.

mod command;
#[path = "../common/mod.rs"]
mod common;
mod connectors;
mod operators;
mod user_jobs;
