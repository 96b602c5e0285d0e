//! The chaos suite, as its users meet it.

mod actors;
mod command;
#[path = "../common/mod.rs"]
mod common;
mod connectors;
mod joins;
mod operators;
mod rankings;
mod reference;
mod tables;
mod transactions;
mod user_jobs;
mod windows;
