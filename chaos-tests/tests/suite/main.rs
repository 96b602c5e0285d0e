//! The chaos suite, as its users meet it.

mod command;
mod connectors;
mod operators;
mod user_jobs;
