//! What a primary tells the supervisor of itself.

use std::time::Duration;

use standfast_replication::{EntryIndex, Probe, Status, Time};

use super::gate::Committed;
use super::replication::Replication;
use super::scheduler::{kept_bytes, pinned_bytes};
use crate::base::event::DeadLetter;
use crate::dataflow::logic::LogicStatus;
use crate::engine::replica::{Notification, ReplicaContext};
use crate::engine::task::Task;

/// With this many deleted rows remembered, a task asks for the checkpoint that frees them.
const MANY_TOMBSTONES: u64 = 1 << 20;
/// The supervisor hears of no more dead letters than this, so that they cannot swamp it.
const LETTER_EVENTS_PER_SECOND: u64 = 100;

pub(super) struct Reporting {
    told: Option<Status>,
    /// How many dead letters there have been since this time.
    letters: (Time, u64),
}

impl Reporting {
    pub(super) fn new(now: Time) -> Self {
        Self { told: None, letters: (now, 0) }
    }

    /// The supervisor may have missed the last status.
    pub(super) fn repeat(&mut self) {
        self.told = None;
    }

    pub(super) fn tell_of(&mut self, letter: DeadLetter, cx: &mut ReplicaContext) {
        if cx.now - self.letters.0 >= Duration::from_secs(1) {
            self.letters = (cx.now, 0);
        }
        self.letters.1 += 1;
        if self.letters.1 <= LETTER_EVENTS_PER_SECOND {
            cx.notify(Notification::SetAside(letter));
        }
    }

    /// Sends the task's status, if it has changed. The latest checkpoint has it up to the entry `covered`.
    pub(super) fn report(
        &mut self,
        (committed, covered): (&Committed, EntryIndex),
        logic: LogicStatus,
        replication: &mut Replication,
        task: &mut Task,
        cx: &mut ReplicaContext,
    ) {
        let ready = committed.entry().is_some() && !logic.opening;
        let is_calm = committed.holds(task.cursor.last_change());
        let (log, budget) = (replication.log(), cx.config().outbox_bytes);
        let pinned_bytes = pinned_bytes(log, &task.channels, cx);
        let is_cramped = replication.is_cramped(cx) || cx.is_burdened(task);
        let is_spent =
            is_cramped || (pinned_bytes > 0 && kept_bytes(log, &task.channels) >= budget);
        let shifted = replication.shifted(covered, cx);
        let wants = logic.wants_checkpoint
            || shifted.is_err()
            || is_cramped
            || pinned_bytes >= budget / 2
            || task.tombstones >= MANY_TOMBSTONES
            || replication.is_long(cx);
        if pinned_bytes >= budget / 2 {
            Probe::CheckpointAskedFor.hit();
        }
        let has_finished = self.told.as_ref().is_some_and(|told| told.finished);
        let status = Status {
            ready,
            settled: ready && !logic.holds_old_tokens,
            finished: has_finished
                || (is_calm && task.clock.has_ended() && !task.is_due() && !logic.holds_records),
            flushed: ready && cx.record.stopped && is_calm && !logic.holds_tokens,
            wants_checkpoint: wants.then(|| cx.record.latest().map(|it| it.id).unwrap_or_default()),
            starved: logic.starved || is_spent,
            refused: logic.refused,
            joined: replication.joined(),
            shifted: shifted.unwrap_or_default(),
            lacks_followers: cx.lacks_followers(),
            is_alone: cx.record.may_go_on_alone(cx.task),
        };
        if self.told.as_ref() != Some(&status) {
            cx.notify(Notification::Status(status.clone()));
            self.told = Some(status);
        }
    }
}
