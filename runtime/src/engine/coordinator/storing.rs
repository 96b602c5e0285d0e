//! The coordinator's calls to the store.

use std::sync::Arc;

use standfast_replication::{Backoff, CheckpointId, Completed, Generation, JobRecord};

use super::requests::respond;
use super::startup::{self, Opening};
use super::{Coordinator, CoordinatorEffect, Session};
use crate::base::error::{Caught, Error, ErrorKind, Result, contain_async};
use crate::base::event::{Checkpoint, Event};
use crate::engine::replica::Call;
use crate::engine::store::{self, Manifest, Savepoint};

/// The outcome of a call to the store.
pub struct StoreReply(Outcome);

enum Outcome {
    Opened(Result<Option<Box<Opening>>>),
    Swapped(Result<bool>),
    ManifestWritten(CheckpointId, Result<()>),
    SavepointWritten,
    CleanedUp(Result<()>),
    Panicked(Caught),
}

impl std::fmt::Debug for StoreReply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Stored")
    }
}

#[derive(Default)]
pub(super) struct Storing {
    /// The job record is being read or swapped.
    busy: bool,
    /// The session's record has yet to be swapped in.
    unsaved: bool,
    has_saved: bool,
    pub(super) retry: Backoff,
    /// The next clean-up. One runs at a time, and none while a savepoint is being named.
    pub(super) cleanup: Option<(Vec<Completed>, CheckpointId, Generation)>,
    chores: usize,
}

impl Storing {
    pub(super) fn is_idle(&self) -> bool {
        self.chores == 0 && self.cleanup.is_none()
    }
}

impl Coordinator {
    fn call(&mut self, call: impl Future<Output = Outcome> + Send + 'static) {
        let future =
            async { StoreReply(contain_async(call).await.unwrap_or_else(Outcome::Panicked)) };
        self.effects
            .push(CoordinatorEffect::Call(Call { blocking: true, future: Box::pin(future) }));
    }

    pub(super) fn open_store(&mut self) {
        if self.storing.busy || !self.storing.retry.is_over(self.now) {
            return;
        }
        self.storing.busy = true;
        let (store, plan) = (self.store.clone(), self.wanted.clone());
        let (writer, mandate) = (self.writer, self.mandate.clone());
        self.call(async move {
            let opened = startup::open(&*store, plan, writer, mandate).await;
            Outcome::Opened(opened.map(|opening| opening.map(Box::new)))
        });
    }

    pub(super) fn take_opening(&mut self, stored: StoreReply) {
        self.storing.busy = false;
        match stored.0 {
            Outcome::Opened(Ok(Some(opening))) => self.open_session(*opening),
            Outcome::Opened(Ok(None)) => self.step_down(),
            // A job that is running must not end over this, but one that is not can just say so.
            Outcome::Opened(Err(error))
                if self.mandate.is_some() && error.kind() == ErrorKind::Store =>
            {
                self.retry_later(&error);
            }
            Outcome::Opened(Err(error)) => self.end(Err(error)),
            Outcome::Panicked(caught) => self.end(Err(caught.into())),
            _ => {}
        }
    }

    fn retry_later(&mut self, error: &Error) {
        self.storing.retry.fail(self.now);
        self.emit(Event::Retrying { task: None, error: error.to_string() });
    }

    pub(super) fn save(&mut self, record: Arc<JobRecord>, session: &mut Session) {
        session.saved.version += 1;
        session.saved.shape = session.deployment.plan.shape.clone();
        session.saved.displaced.take_if(|_| record.settled || record.latest_own().is_some());
        session.saved.record = record;
        self.storing.unsaved = true;
    }

    pub(super) fn write_manifest(&mut self, id: CheckpointId, session: &Session) {
        let tasks = session.parts.values().cloned().collect();
        let manifest = Manifest { shape: session.deployment.plan.shape.clone(), tasks };
        let (store, base) = (self.store.clone(), session.supervisor.record().latest_own());
        self.call(
            async move { Outcome::ManifestWritten(id, manifest.write(&*store, id, base).await) },
        );
    }

    /// Answers those who asked for a checkpoint before this one began.
    pub(super) fn answer_checkpoints(&mut self, completed: Completed, sizes: Checkpoint) {
        let served = self.waiting.checkpoints.extract_if(.., |(after, ..)| *after < completed.id);
        for (_, name, responder) in served.collect::<Vec<_>>() {
            let sizes = sizes.clone();
            let Some(name) = name else {
                respond(responder, Ok(sizes));
                continue;
            };
            let store = self.store.clone();
            self.storing.chores += 1;
            self.call(async move {
                respond(
                    responder,
                    Savepoint::create(&*store, &name, completed).await.map(|()| sizes),
                );
                Outcome::SavepointWritten
            });
        }
    }

    pub(super) fn drive_store(&mut self, session: &Session) {
        let storing = &mut self.storing;
        if storing.unsaved && !storing.busy && storing.retry.is_over(self.now) {
            storing.busy = true;
            let (store, saved) = (self.store.clone(), session.saved.clone());
            let first = !storing.has_saved;
            self.call(async move { Outcome::Swapped(saved.swap(&*store, first).await) });
        }
        let free = self.storing.chores == 0 && session.saved.displaced.is_none();
        if let Some((retained, ended, generation)) = self.storing.cleanup.take_if(|_| free) {
            self.storing.chores += 1;
            let store = self.store.clone();
            self.call(async move {
                Outcome::CleanedUp(store::clean_up(&*store, &retained, ended, generation).await)
            });
        }
    }

    pub(super) fn take_stored(&mut self, stored: StoreReply, session: &mut Session) {
        let supervisor = &mut session.supervisor;
        match stored.0 {
            Outcome::Swapped(outcome) => {
                self.storing.busy = false;
                match outcome {
                    Ok(true) => {
                        (self.storing.unsaved, self.storing.retry) = (false, Backoff::default());
                        self.storing.has_saved = true;
                        supervisor.saved(self.now);
                    }
                    Ok(false) => self.step_down(),
                    Err(error)
                        if error.kind() == ErrorKind::Store
                            && (self.started || self.mandate.is_some()) =>
                    {
                        self.retry_later(&error);
                    }
                    Err(error) => self.end(Err(error)),
                }
            }
            Outcome::ManifestWritten(id, Ok(())) => supervisor.written(id),
            Outcome::ManifestWritten(id, Err(error)) => {
                supervisor.decline(id, &error.to_string(), self.now);
            }
            Outcome::SavepointWritten | Outcome::CleanedUp(Ok(())) => self.storing.chores -= 1,
            Outcome::CleanedUp(Err(error)) => {
                self.storing.chores -= 1;
                self.emit(Event::Retrying {
                    task: None,
                    error: format!("clean-up failed: {error}"),
                });
            }
            Outcome::Panicked(caught) => self.end(Err(caught.into())),
            Outcome::Opened(_) => {}
        }
    }

    fn step_down(&mut self) {
        if self.mandate.is_some() {
            self.over = true;
            self.effects.push(CoordinatorEffect::Deposed);
        } else {
            let message = "another process has taken over the store";
            self.end(Err(Error::new(ErrorKind::Incompatible, message)));
        }
    }
}
