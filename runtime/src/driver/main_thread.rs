//! What a job's main thread holds.

use std::sync::Arc;

use futures::channel::oneshot;
use tokio::sync::mpsc;

use super::events::EventBus;
use super::pool::WorkerPool;
use super::{Command, Shared};
use crate::dataflow::graph::Plan;

/// What the main thread works with, alone or in a cluster.
pub(super) struct MainThread {
    pub(super) plan: Arc<Plan>,
    pub(super) shared: Arc<Shared>,
    pub(super) workers: WorkerPool,
    pub(super) bus: EventBus,
    pub(super) queue: mpsc::UnboundedReceiver<Command>,
    pub(super) started: Option<oneshot::Sender<()>>,
}

impl MainThread {
    /// Lets `Job::start` return.
    pub(super) fn start(&mut self) {
        self.started.take().map(|started| started.send(()));
    }
}
