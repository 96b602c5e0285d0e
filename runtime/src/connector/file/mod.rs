//! Files as sources and sinks.

mod aside;
mod compression;
mod csv;
mod family;
mod finished;
mod folder;
mod follow;
mod header;
mod json_lines;
mod lines;
mod listing;
mod output;
#[cfg(feature = "parquet")]
mod parquet;
mod partitions;
mod rotation;
mod source;
mod text;

use std::sync::LazyLock;

pub use self::follow::FollowedFile;
pub use self::text::{CsvSource, JsonLinesSource};

pub use self::output::{FileSink, JsonLinesSink};
pub use self::source::FileSource;
use super::blocking;
use crate::base::error::explain_io;
use crate::base::failure::Failure;

#[derive(Clone, Copy, Debug)]
enum FileFormat {
    JsonLines,
    Csv,
    #[cfg(feature = "parquet")]
    Parquet,
}

/// How many threads parse one file, or encode for one task, at the most.
fn threads() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    (*CORES).min(4)
}

/// An I/O error on `path`. It is retried unless it says that the path or the file itself is wrong.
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
                | InvalidData
                | UnexpectedEof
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
