//! The two ends of a job: what a source and a sink must do, and the logic that calls them.

mod connection;
mod guarantee;
mod ids;
mod pushed_logic;
mod reader_logic;
mod recovery;
mod refusals;
mod sink;
mod sink_logic;
mod source;
mod source_logic;
mod tokens;

pub use self::guarantee::{Guarantee, JobGuarantee};
pub use self::ids::{BatchId, RecordId};
pub(crate) use self::pushed_logic::PushedLogic;
pub(crate) use self::reader_logic::ReaderLogic;
pub use self::recovery::Recovery;
pub use self::sink::{Records, Sink};
pub(crate) use self::sink_logic::SinkLogic;
pub use self::source::{Batch, Source};
pub(crate) use self::source_logic::SourceLogic;
use crate::base::config::Config;
use crate::base::error::Error;

/// The job's side of a handle that the application holds.
pub(crate) trait Port: Send + Sync {
    fn configure(&self, config: &Config);
    /// A stop has been asked for.
    fn stopping(&self);
    /// The job is over.
    fn close(&self, outcome: Option<&Error>);
}
