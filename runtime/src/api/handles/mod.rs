//! The application's ends of a job.

mod actors;
mod delivery;
mod input;
mod output;
mod pushed;
mod reader;
mod service;
mod transactions;

pub use self::actors::{Actors, Watch};
pub use self::input::{Input, SendError, SendErrorKind};
pub use self::output::Output;
pub use self::reader::Reader;
pub use self::service::{Ask, Service};
pub use self::transactions::Transactions;
