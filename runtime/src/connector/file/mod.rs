//! Files as sources and sinks.

mod csv;
mod family;
mod follow;
mod handle;
mod header;
mod json_lines;
mod lines;
mod rotation;
mod sink;

pub use self::csv::CsvSource;
pub use self::follow::FollowedFile;
pub use self::json_lines::JsonLinesSource;
pub use self::sink::JsonLinesSink;
use super::blocking;
use crate::base::error::explain_io;
use crate::base::failure::Failure;

/// An I/O error on `path`. It is retried unless it says that the path itself is wrong.
fn io_failure(path: &std::path::Path) -> impl Fn(std::io::Error) -> Failure + '_ {
    use std::io::ErrorKind::*;
    move |error| {
        let fatal = matches!(
            error.kind(),
            NotFound
                | PermissionDenied
                | IsADirectory
                | NotADirectory
                | AlreadyExists
                | InvalidInput
                | InvalidFilename
                | ReadOnlyFilesystem
                | NotSeekable
        );
        let error = explain_io(&error);
        let failure = if fatal { Failure::fatal(error) } else { Failure::transient(error) };
        failure.context(path.display())
    }
}
