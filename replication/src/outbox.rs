//! The sending end of a channel.

use crate::{Barrier, CheckpointId, Position, Queue, Receipt, Run, Weigh, invariant};

/// Elements that are kept until they are acknowledged, and sent once they are committed.
///
/// The receiver can be ahead of a sender that is still replaying, so `acknowledged`, `credit` and
/// `sent` may all lie past the end of the queue.
#[derive(Debug)]
pub struct Outbox<R> {
    queue: Queue<R>,
    acknowledged: Position,
    released: Position,
    credit: Position,
    /// `None` until the receiver has said where to carry on.
    sent: Option<Position>,
    barrier: Option<Barrier>,
    greeted: bool,
    answer: Option<Barrier>,
}

impl<R: Run> Outbox<R> {
    /// An outbox that holds `queue`, and has released nothing.
    pub fn new(queue: Queue<R>) -> Self {
        Self {
            acknowledged: queue.start(),
            released: queue.start(),
            credit: queue.start(),
            queue,
            sent: None,
            barrier: None,
            greeted: false,
            answer: None,
        }
    }

    /// What is not yet acknowledged.
    pub fn queue(&self) -> &Queue<R> {
        &self.queue
    }

    /// Adds output.
    pub fn push(&mut self, run: R) {
        self.queue.push(run);
        self.acknowledge(self.acknowledged);
    }

    /// Forgets all before `position`.
    pub fn acknowledge(&mut self, position: Position) {
        self.acknowledged = self.acknowledged.max(position);
        self.queue.trim(self.acknowledged.min(self.queue.end()));
    }

    /// Lets all before `position` leave.
    pub fn release(&mut self, position: Position) {
        invariant!(position <= self.queue.end(), "only what was emitted is released");
        self.released = self.released.max(position);
    }

    /// The end of what may leave.
    pub fn released(&self) -> Position {
        self.released
    }

    /// How far the receiver has consumed.
    pub fn credit(&self) -> Position {
        self.credit
    }

    /// The bytes that the receiver has yet to consume.
    pub fn unconsumed_bytes(&self) -> usize {
        self.queue.bytes_from(self.credit)
    }

    /// The bytes that the receiver has consumed but not acknowledged.
    pub fn retained_bytes(&self) -> usize {
        self.queue.bytes() - self.unconsumed_bytes()
    }

    /// Takes a receipt from the receiver's current primary.
    pub fn receive(&mut self, receipt: Receipt) {
        // A receiver that had not heard of this primary dropped its greetings, barrier and all.
        self.greeted &= self.sent.is_some() || self.barrier.is_none();
        self.acknowledge(receipt.acknowledged);
        self.credit = self.credit.max(receipt.credit);
        self.sent = self.sent.max(Some(receipt.received));
        self.answer = self.answer.max(receipt.answer);
    }

    /// The link broke, or the receiver is a new one: nothing that was sent can be counted on.
    pub fn reconnect(&mut self) {
        self.credit = self.acknowledged;
        self.sent = None;
        self.greeted = false;
    }

    /// Whether a greeting is due. It carries the barrier, and asks for a receipt.
    pub fn greet(&mut self) -> bool {
        !std::mem::replace(&mut self.greeted, true)
    }

    /// The latest barrier. It travels with every run, so that no element can overtake it.
    pub fn barrier(&self) -> Option<Barrier> {
        self.barrier
    }

    /// The next run to send, if a window of `window_bytes` has room.
    pub fn next(&mut self, window_bytes: usize) -> Option<(Position, R)> {
        let sent = self.sent.filter(|&sent| sent < self.released)?;
        let in_flight = self.unconsumed_bytes().saturating_sub(self.queue.bytes_from(sent));
        if in_flight >= window_bytes {
            return None;
        }
        let (at, run) = self.queue.range(sent, self.released).next()?;
        invariant!(at + run.count() <= self.released, "only what is released is sent");
        self.sent = Some(at + run.count());
        Some((at, run))
    }

    pub(crate) fn raise(&mut self, barrier: Barrier) {
        if self.barrier < Some(barrier) {
            self.barrier = Some(barrier);
            self.greeted = false;
        }
    }

    pub(crate) fn answer(&self, id: CheckpointId) -> Option<Position> {
        self.answer.and_then(|answer| answer.position_in(id))
    }
}
