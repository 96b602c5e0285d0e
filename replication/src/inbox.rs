//! The receiving end of a channel.

use serde::{Deserialize, Serialize};

use crate::{Barrier, Bug, CheckpointId, Position, Queue, Run, invariant};

/// All that a receiver has to tell its sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    /// Carry on from here.
    pub received: Position,
    /// Send no more than one window of bytes past here.
    pub credit: Position,
    /// Forget all before here.
    pub acknowledged: Position,
    /// Where the receiver cut the channel.
    pub answer: Option<Barrier>,
}

/// Received elements, in order and without duplicates.
///
/// `acknowledged <= queue.start() <= consumed <= queue.end()`.
#[derive(Debug)]
pub struct Inbox<R> {
    queue: Queue<R>,
    consumed: Position,
    acknowledged: Position,
    barrier: Option<Barrier>,
    answer: Option<Barrier>,
    told: Option<Receipt>,
}

impl<R: Run> Inbox<R> {
    /// An inbox that has consumed all before `position`.
    pub fn at(position: Position) -> Self {
        Self {
            queue: Queue::at(position),
            consumed: position,
            acknowledged: Position(0),
            barrier: None,
            answer: None,
            told: None,
        }
    }

    /// Takes a run from the sender.
    pub fn receive(&mut self, at: Position, run: R) {
        self.queue.accept(at, run);
    }

    /// Takes the sender's barrier, which must come before any element past it.
    pub fn receive_barrier(&mut self, barrier: Barrier) {
        self.barrier = self.barrier.max(Some(barrier));
    }

    /// Where the sender cut this channel for checkpoint `id`, once it has said so.
    pub fn barrier(&self, id: CheckpointId) -> Option<Position> {
        self.barrier.and_then(|barrier| barrier.position_in(id))
    }

    /// The next elements. They stop at the barrier of any checkpoint later than `past`.
    pub fn peek(&self, past: CheckpointId) -> Option<R> {
        let barrier = self.barrier.filter(|barrier| barrier.checkpoint > past);
        let limit = barrier.map_or(self.queue.end(), |barrier| barrier.position);
        self.queue.range(self.consumed, limit).next().map(|(_, run)| run)
    }

    /// Moves past elements that [`Self::peek`] showed.
    pub fn consume(&mut self, count: u64) {
        self.consumed = self.consumed + count;
        invariant!(self.consumed <= self.queue.end(), "only what was received is consumed");
    }

    /// The position of the next element to consume.
    pub fn consumed(&self) -> Position {
        self.consumed
    }

    /// The elements consumed since the last [`Self::forget`].
    pub fn recent(&self) -> Queue<R> {
        self.queue.part(self.queue.start(), self.consumed)
    }

    /// The elements held, whether consumed or not.
    pub fn queue(&self) -> &Queue<R> {
        &self.queue
    }

    /// The elements from `from` on that are not consumed yet.
    pub fn waiting(&self, from: Position) -> Queue<R> {
        self.queue.part(from.max(self.consumed), self.queue.end())
    }

    /// Whether every element received has been consumed.
    pub fn is_drained(&self) -> bool {
        self.consumed == self.queue.end()
    }

    /// Whether the sender may forget every element received.
    pub fn is_all_acknowledged(&self) -> bool {
        self.is_drained() && self.acknowledged >= self.consumed && self.queue.is_empty()
    }

    /// Forgets all before `position`, as consumed.
    pub fn forget(&mut self, position: Position) {
        self.consumed = self.consumed.max(position);
        self.queue.trim(position);
    }

    /// Lets the sender forget all before `position`.
    pub fn acknowledge(&mut self, position: Position) {
        invariant!(
            position <= self.queue.start(),
            "only what is in a sealed entry is acknowledged"
        );
        self.acknowledged = self.acknowledged.max(position);
    }

    pub(crate) fn answer(&mut self, answer: Barrier) {
        self.answer = Some(answer);
    }

    /// The sender may have missed the last receipt.
    pub fn repeat(&mut self) {
        if !Bug::NeverRepeatCredit.is_planted() {
            self.told = None;
        }
    }

    /// A receipt, if there is news for the sender.
    pub fn receipt(&mut self) -> Option<Receipt> {
        if Bug::AcknowledgeOnReceipt.is_planted() {
            self.acknowledged = self.queue.end();
        }
        let receipt = Receipt {
            received: self.queue.end(),
            credit: self.queue.run_start(self.consumed),
            acknowledged: self.acknowledged,
            answer: self.answer,
        };
        // Arrivals alone are no news: the sender knows what it has sent.
        let known =
            self.told.is_some_and(|told| Receipt { received: receipt.received, ..told } == receipt);
        self.told = Some(receipt);
        (!known).then_some(receipt)
    }
}
