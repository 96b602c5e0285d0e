//! What leads from a handle that was made with the job to the job once it has started.

use std::sync::Arc;

use tokio::sync::SetOnce;

use super::running::Handle;
use crate::base::error::Result;

#[derive(Clone, Debug, Default)]
pub(crate) struct Line(Arc<SetOnce<Result<Handle>>>);

impl Line {
    /// Says how the start went. Only the first call counts.
    pub(crate) fn connect(&self, outcome: Result<Handle>) {
        let _ = self.0.set(outcome);
    }

    /// Waits for the start.
    pub(crate) async fn handle(&self) -> Result<&Handle> {
        self.0.wait().await.as_ref().map_err(Clone::clone)
    }
}
