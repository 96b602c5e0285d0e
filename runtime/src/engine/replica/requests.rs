//! The requests that wait at a replica. It may get them before it hears that it is the primary.
//!
//! Each caller bounds what it waits for in bytes, and a request that it has given up is dropped.

use std::collections::VecDeque;

use standfast_replication::Time;

use crate::dataflow::request::{Operation, Request};

/// A request, and until when its caller waits.
pub(super) type Waiting = (Request, Time);

#[derive(Default)]
pub(super) struct WaitingRequests {
    /// Backpressure holds these up, and so they are apart from the reads.
    pub(super) changes: VecDeque<Waiting>,
    pub(super) reads: VecDeque<Waiting>,
}

impl WaitingRequests {
    pub(super) fn add(&mut self, request: Request, now: Time) {
        self.drop_overdue(now);
        let until = now + request.timeout;
        self.queue_for(&request).push_back((request, until));
    }

    /// Adds one that has had its turn before.
    pub(super) fn put_back(&mut self, waiting: Waiting) {
        self.queue_for(&waiting.0).push_front(waiting);
    }

    fn queue_for(&mut self, request: &Request) -> &mut VecDeque<Waiting> {
        if matches!(request.operation, Operation::Read(_)) {
            &mut self.reads
        } else {
            &mut self.changes
        }
    }

    pub(super) fn drop_overdue(&mut self, now: Time) {
        for queue in [&mut self.changes, &mut self.reads] {
            while queue.pop_front_if(|(_, until)| *until < now).is_some() {}
        }
    }
}
