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

use std::collections::BTreeMap;
use std::sync::Arc;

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
use crate::base::error::{Error, Result};

/// For each task of an output: the last batch that was begun, and how many of its records were read.
pub(crate) type Bookmark = BTreeMap<usize, (BatchId, usize)>;

/// Whether the application has read all of a batch.
pub(crate) type IsRead = Arc<dyn Fn(BatchId) -> bool + Send + Sync>;

/// Keeps each output's bookmark in the store. Calls block, and work after the job has ended too.
pub(crate) trait Bookmarks: Send + Sync {
    fn load(&self, output: &str) -> Result<Bookmark>;

    fn save(&self, output: &str, bookmark: &Bookmark) -> Result<()>;
}

/// The job's side of a handle that the application holds.
pub(crate) trait Port: Send + Sync {
    fn configure(&self, config: &Config);

    /// The job has a store, which has been opened.
    fn resume(&self, _bookmarks: Arc<dyn Bookmarks>) -> Result<()> {
        Ok(())
    }

    /// What the job waits for in vain, if the application has dropped the handle.
    fn complaint(&self) -> Option<String>;
    /// A stop has been asked for.
    fn stopping(&self);
    /// The job is over.
    fn close(&self, outcome: Option<&Error>);
}
