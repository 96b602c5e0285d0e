//! Handing events to the log, the application's readers, and its hooks.

use std::sync::Arc;

use standfast_replication::Time;
use tokio::sync::broadcast;

use super::Thread;
use crate::base::error::{Result, contain};
use crate::base::event::Event;
use crate::driver::monitor::Board;

const BACKLOG_EVENTS: usize = 1024;

pub(crate) type Hook = Box<dyn FnMut(&Event) + Send>;

pub(super) struct EventBus {
    pub(super) sender: broadcast::Sender<Event>,
    board: Arc<Board>,
    hooks: Option<Thread>,
}

impl EventBus {
    pub(super) fn new(mut hooks: Vec<Hook>, board: Arc<Board>) -> Result<Self> {
        let (sender, mut events) = broadcast::channel(BACKLOG_EVENTS);
        let wanted = !hooks.is_empty();
        let call_hooks = move || {
            while let Some(event) = futures::executor::block_on(next(&mut events)) {
                for panic in hooks.iter_mut().filter_map(|hook| contain(|| hook(&event)).err()) {
                    tracing::error!(%panic, "an event hook panicked");
                }
            }
        };
        let hooks = wanted.then(|| Thread::spawn("standfast-hooks", call_hooks)).transpose()?;
        Ok(Self { sender, board, hooks })
    }

    pub(super) fn announce(&self, event: Event, now: Time) {
        self.board.note(&event, now);
        match event {
            Event::CheckpointStarted { .. } | Event::CheckpointCompleted(_) => {
                tracing::debug!("{event}")
            }
            Event::Protected { .. }
            | Event::Recovered { .. }
            | Event::Reconfiguring { .. }
            | Event::Reconfigured { .. }
            | Event::NodeJoined { .. }
            | Event::Supervising { .. }
            | Event::CheckpointAborted { .. } => {
                tracing::info!("{event}");
            }
            _ => tracing::warn!("{event}"),
        }
        // Nobody has to be listening.
        let _ = self.sender.send(event);
    }

    /// Ends every reader's stream, and returns the thread that runs the hooks.
    pub(super) fn close(self) -> Option<Thread> {
        self.hooks
    }
}

pub(crate) async fn next(events: &mut broadcast::Receiver<Event>) -> Option<Event> {
    match events.recv().await {
        Ok(event) => Some(event),
        Err(broadcast::error::RecvError::Lagged(count)) => Some(Event::Missed { count }),
        Err(broadcast::error::RecvError::Closed) => None,
    }
}
