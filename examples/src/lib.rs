//! Example jobs, and what their programs share. All of it uses the public API alone.

pub mod cli;
pub mod flights;
pub mod ledger;
pub mod nexmark;
pub mod paced;
