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
        let is_read = matches!(request.operation, Operation::Read(_));
        let (queue, until) =
            (if is_read { &mut self.reads } else { &mut self.changes }, now + request.timeout);
        queue.push_back((request, until));
    }

    pub(super) fn drop_overdue(&mut self, now: Time) {
        for queue in [&mut self.changes, &mut self.reads] {
            while queue.pop_front_if(|(_, until)| *until < now).is_some() {}
        }
    }
}
