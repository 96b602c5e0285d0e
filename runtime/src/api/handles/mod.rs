//! The application's ends of a job.

mod input;
mod output;

pub use self::input::{Input, SendError, SendErrorKind};
pub use self::output::Output;
