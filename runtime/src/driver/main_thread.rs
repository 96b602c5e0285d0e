//! What a job's main thread holds.

use std::sync::Arc;

use futures::channel::oneshot;
use tokio::sync::mpsc;

use super::crew::Crew;
use super::events::Herald;
use super::{Command, Shared};
use crate::dataflow::graph::Plan;

/// What the main thread works with, alone or in a cluster.
pub(super) struct Home {
    pub(super) plan: Arc<Plan>,
    pub(super) shared: Arc<Shared>,
    pub(super) crew: Crew,
    pub(super) herald: Herald,
    pub(super) queue: mpsc::UnboundedReceiver<Command>,
    pub(super) started: Option<oneshot::Sender<()>>,
}

impl Home {
    /// Lets `Job::start` return.
    pub(super) fn start(&mut self) {
        self.started.take().map(|started| started.send(()));
    }

    #[cfg(feature = "cluster")]
    pub(super) fn has_started(&self) -> bool {
        self.started.is_none()
    }
}
