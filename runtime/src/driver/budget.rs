//! The bytes that a process may have in open requests and their answers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::Semaphore;

use crate::dataflow::request::{Operation, Read};

/// What a request weighs beside its operation and its answer.
const OVERHEAD_BYTES: usize = 512;

/// A guess at a row of a page, before any is known.
const ROW_BYTES: usize = 64;

pub(super) struct Budget {
    /// A permit is a byte.
    pub(super) free: Arc<Semaphore>,
    pub(super) most_bytes: usize,
    /// About the largest of the latest answers.
    answer_bytes: AtomicUsize,
}

impl Budget {
    fn new(most_bytes: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(most_bytes)), most_bytes, answer_bytes: 0.into() }
    }

    /// How much to set aside for `operation`, which weighs `bytes`, and for its answer.
    pub(super) fn estimate(&self, operation: &Operation, bytes: usize) -> usize {
        let page_bytes = match operation {
            operation if operation.makes_room() => return 0,
            // It may wait for long, so it takes room for a large answer only once there is one.
            Operation::Read(Read::Watch { .. }) => return OVERHEAD_BYTES + bytes,
            Operation::Read(Read::Items { limit, .. } | Read::Scan { limit, .. }) => {
                limit * ROW_BYTES
            }
            _ => 0,
        };
        OVERHEAD_BYTES + bytes + page_bytes.max(self.answer_bytes.load(Relaxed))
    }

    pub(super) fn note_answer(&self, bytes: usize) {
        let known = self.answer_bytes.load(Relaxed);
        let next = bytes.max(known - known / 8);
        if next != known {
            self.answer_bytes.store(next, Relaxed);
        }
    }
}

/// Each kind of request has a budget of its own, so that a flood of one holds no other up.
pub(super) struct Budgets {
    changes: Budget,
    lookups: Budget,
    pages: Budget,
    watches: Budget,
}

impl Budgets {
    pub(super) fn new(outbox_bytes: usize) -> Self {
        let share = |parts| Budget::new(outbox_bytes / parts);
        Self { changes: share(2), lookups: share(4), pages: share(4), watches: share(2) }
    }

    pub(super) fn of(&self, operation: &Operation) -> &Budget {
        match operation {
            Operation::Read(Read::State(_)) => &self.lookups,
            Operation::Read(Read::Watch { .. }) => &self.watches,
            Operation::Read(_) => &self.pages,
            _ => &self.changes,
        }
    }

    pub(super) fn close(&self) {
        for budget in [&self.changes, &self.lookups, &self.pages, &self.watches] {
            budget.free.close();
        }
    }
}
