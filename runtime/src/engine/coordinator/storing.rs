//! The coordinator's writes to the store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use standfast_replication::{
    Backoff, CheckpointId, Completed, Generation, JobRecord, Supervisor, TaskId, Time,
};

use super::context::{CoordinatorContext, Outcome};
use super::requests::{Responder, respond};
use crate::base::error::ErrorKind;
use crate::base::event::{Checkpoint, Event};
use crate::dataflow::shape::Shape;
use crate::engine::store::{self, Manifest, Origin, Saved, Savepoint, TaskPart, Wanted};

/// How far the latest version of the job record is on its way into the store.
#[derive(Clone, Copy, PartialEq)]
enum Swap {
    Due,
    UnderWay,
    Done,
}

pub(super) struct Storing {
    saved: Saved,
    swap: Swap,
    has_swapped: bool,
    retry: Backoff,
    /// The parts of the latest checkpoint that began, and their sizes.
    parts: BTreeMap<TaskId, TaskPart>,
    sizes: Checkpoint,
    /// The next clean-up. One runs at a time, and none while a savepoint is being named.
    cleanup: Option<(Vec<Completed>, CheckpointId, Generation)>,
    chores: usize,
}

impl Storing {
    /// A supervisor that `takes_over` a running job comes after one that has swapped.
    pub(super) fn new(saved: Saved, takes_over: bool) -> Self {
        let (retry, parts, sizes) = Default::default();
        Self {
            has_swapped: takes_over && !saved.record.stopped,
            saved,
            swap: Swap::Done,
            retry,
            parts,
            sizes,
            cleanup: None,
            chores: 0,
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.chores == 0 && self.cleanup.is_none()
    }

    pub(super) fn deadline(&self, now: Time) -> Option<Time> {
        self.retry.deadline(now)
    }

    pub(super) fn parts(&self) -> &BTreeMap<TaskId, TaskPart> {
        &self.parts
    }

    /// What this supervisor has seen of the latest checkpoint, if that is all of it.
    pub(super) fn manifest(&self, record: &JobRecord) -> Option<Manifest> {
        let (shape, tasks) = (self.saved.shape.clone(), self.parts.values().cloned().collect());
        (self.parts.len() == record.tasks.len()).then_some(Manifest { shape, tasks, origin: None })
    }

    /// A change to this, or to the next, is stored with the next record.
    pub(super) fn wanted(&mut self) -> &mut Option<Wanted> {
        &mut self.saved.wanted
    }

    pub(super) fn set_fallback(&mut self, shape: Option<Shape>) {
        self.saved.fallback = shape;
    }

    pub(super) fn sizes(&self, took: Duration) -> Checkpoint {
        Checkpoint { took, ..self.sizes }
    }

    pub(super) fn save(&mut self, record: Arc<JobRecord>, shape: &Shape) {
        standfast_replication::invariant!(self.swap == Swap::Done, "one swap follows another");
        self.saved.version += 1;
        self.saved.shape = shape.clone();
        self.saved.fallback.take_if(|_| record.settled && !record.stopped);
        self.saved.displaced.take_if(|_| record.settled || record.latest_own().is_some());
        (self.saved.record, self.swap) = (record, Swap::Due);
    }

    pub(super) fn begin_checkpoint(&mut self, id: CheckpointId) {
        self.parts.clear();
        self.sizes = Checkpoint { id: id.0, ..Checkpoint::default() };
    }

    pub(super) fn add_part(&mut self, task: TaskId, part: TaskPart, row_bytes: u64) {
        let in_flight_bytes = part.in_flight_bytes;
        if self.parts.insert(task, part).is_none() {
            self.sizes.state_bytes += row_bytes;
            self.sizes.in_flight_bytes += in_flight_bytes;
        }
    }

    pub(super) fn write_manifest(
        &self,
        id: CheckpointId,
        record: &JobRecord,
        shape: &Shape,
        cx: &mut CoordinatorContext,
    ) {
        let Saved { job, name, restored, .. } = self.saved.clone();
        let origin = Some(Origin { job, name, generation: record.generation, restored });
        let (base, tasks) = (record.latest_own(), self.parts.values().cloned().collect());
        let manifest = Manifest { shape: shape.clone(), tasks, origin };
        let store = cx.store.clone();
        cx.call(
            async move { Outcome::ManifestWritten(id, manifest.write(&*store, id, base).await) },
        );
    }

    /// Makes `checkpoint` a savepoint.
    pub(super) fn name(
        &mut self,
        checkpoint: Completed,
        name: String,
        sizes: Checkpoint,
        responder: Responder,
        cx: &mut CoordinatorContext,
    ) {
        self.chores += 1;
        let store = cx.store.clone();
        cx.call(async move {
            respond(responder, Savepoint::create(&*store, &name, checkpoint).await.map(|()| sizes));
            Outcome::SavepointWritten
        });
    }

    pub(super) fn clean_up(
        &mut self,
        retained: Vec<Completed>,
        ended: CheckpointId,
        generation: Generation,
    ) {
        self.cleanup = Some((retained, ended, generation));
    }

    /// Starts the calls that are due. While anything `is_read` beside them, none deletes.
    pub(super) fn drive(&mut self, is_read: bool, cx: &mut CoordinatorContext) {
        if self.swap == Swap::Due && self.retry.is_over(cx.now) {
            self.swap = Swap::UnderWay;
            let (store, saved, first) = (cx.store.clone(), self.saved.clone(), !self.has_swapped);
            cx.call(async move { Outcome::Swapped(saved.swap(&*store, first).await) });
        }
        let is_free = self.chores == 0 && self.saved.displaced.is_none() && !is_read;
        if let Some((retained, ended, generation)) = self.cleanup.take_if(|_| is_free) {
            self.chores += 1;
            let store = cx.store.clone();
            cx.call(async move {
                Outcome::CleanedUp(store::clean_up(&*store, &retained, ended, generation).await)
            });
        }
    }

    /// A job that has not `started` ends over an error that a running one would wait out.
    pub(super) fn take(
        &mut self,
        outcome: Outcome,
        supervisor: &mut Supervisor,
        started: bool,
        cx: &mut CoordinatorContext,
    ) {
        let is_patient = started || cx.authority.is_some();
        match outcome {
            Outcome::Swapped(Ok(true)) => {
                (self.swap, self.has_swapped, self.retry) = (Swap::Done, true, Backoff::default());
                supervisor.saved(cx.now);
            }
            Outcome::Swapped(Ok(false)) => cx.step_down(),
            Outcome::Swapped(Err(error)) if error.kind() == ErrorKind::Store && is_patient => {
                self.swap = Swap::Due;
                cx.retry_later(&mut self.retry, &error);
            }
            Outcome::Swapped(Err(error)) => cx.end(Err(error)),
            Outcome::ManifestWritten(id, Ok(())) => supervisor.written(id),
            Outcome::ManifestWritten(id, Err(error)) => {
                supervisor.decline(id, &error.to_string(), cx.now);
                cx.emit(Event::Retrying {
                    task: None,
                    error: format!("a checkpoint failed: {error}"),
                });
            }
            Outcome::SavepointWritten | Outcome::CleanedUp(Ok(())) => self.chores -= 1,
            Outcome::CleanedUp(Err(error)) => {
                self.chores -= 1;
                cx.emit(Event::Retrying { task: None, error: format!("clean-up failed: {error}") });
            }
            Outcome::Panicked(caught) => cx.end(Err(caught.into())),
            Outcome::Opened(_) | Outcome::Warmed(..) | Outcome::Tried(_) | Outcome::Cooled => {}
        }
    }
}
