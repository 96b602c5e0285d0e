//! What leads from a handle that was made with the job to the job once it has started.

use std::sync::Arc;

use tokio::sync::SetOnce;

use crate::base::error::Result;
use crate::driver::Router;

/// It holds nothing of a job that has ended, so the job's closures may hold it in turn.
#[derive(Clone, Debug, Default)]
pub(crate) struct RouterCell(Arc<SetOnce<Result<Arc<Router>>>>);

impl RouterCell {
    /// Says how the start went. Only the first call counts.
    pub(crate) fn connect(&self, outcome: Result<Arc<Router>>) {
        let _ = self.0.set(outcome);
    }

    /// Fails if the caller is code of this job that blocks its thread.
    pub(crate) fn check_caller(&self) -> Result<()> {
        self.0
            .get()
            .and_then(|router| router.as_ref().ok())
            .map_or(Ok(()), |router| router.check_caller())
    }

    /// Waits for the start.
    pub(crate) async fn get(&self) -> Result<&Router> {
        self.0.wait().await.as_deref().map_err(Clone::clone)
    }
}
