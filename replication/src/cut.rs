//! One task's part in a checkpoint.
//!
//! Sender and receiver each cut a channel, the receiver never later than the sender. The sender
//! stores what lies between the two cuts. An aligned checkpoint is the case where nothing does.

use crate::{Barrier, Bug, CheckpointId, Inbox, Outbox, Position, Probe, Queue, Run};

/// What a sender has to store.
#[derive(Debug)]
pub enum ToStore<R> {
    /// A receiver has not answered yet.
    Waiting,
    /// For each channel, the elements between the two cuts.
    Ready(Vec<Queue<R>>),
    /// A receiver's cut lies outside what the sender holds. The checkpoint must be aborted.
    Mismatch,
}

/// Where a task cut its channels.
#[derive(Debug)]
pub struct Cut<R> {
    id: CheckpointId,
    inputs: Vec<Position>,
    pinned: Vec<Queue<R>>,
}

impl<R: Run> Cut<R> {
    /// Cuts every channel where it stands, and pins the outboxes.
    pub fn new(id: CheckpointId, inboxes: &[Inbox<R>], outboxes: &[Outbox<R>]) -> Self {
        Self {
            id,
            inputs: inboxes.iter().map(Inbox::consumed).collect(),
            pinned: outboxes.iter().map(|outbox| outbox.queue().clone()).collect(),
        }
    }

    /// Raises the barriers. The cut must be committed.
    pub fn raise(&self, outboxes: &mut [Outbox<R>]) {
        for (outbox, pinned) in outboxes.iter_mut().zip(&self.pinned) {
            outbox.raise(Barrier { checkpoint: self.id, position: pinned.end() });
        }
    }

    /// Answers the barrier of input `channel`, if that has come. The cut must be committed.
    pub fn answer(&self, channel: usize, inbox: &mut Inbox<R>) {
        if inbox.barrier(self.id).is_some() {
            inbox.answer(Barrier { checkpoint: self.id, position: self.inputs[channel] });
        }
    }

    /// How much of `safe` may be acknowledged on input `channel`. Until the sender has cut, it
    /// must keep all past our cut, as it may have to store it.
    pub fn acknowledgeable(&self, channel: usize, inbox: &Inbox<R>, safe: Position) -> Position {
        let cut = self.inputs[channel];
        let pinned = inbox.barrier(self.id).is_some();
        if pinned || safe <= cut || Bug::NoWithheldAcknowledgement.is_planted() {
            return safe;
        }
        Probe::AcknowledgementWithheld.hit();
        cut
    }

    /// The elements to store, once every receiver has answered.
    pub fn stored(&self, outboxes: &[Outbox<R>]) -> ToStore<R> {
        let answers: Option<Vec<_>> = outboxes.iter().map(|out| out.answer(self.id)).collect();
        let Some(answers) = answers else { return ToStore::Waiting };
        let mut stored = Vec::new();
        for (pinned, mut answer) in self.pinned.iter().zip(answers) {
            let outside = answer < pinned.start() || answer > pinned.end();
            if outside && !Bug::NoWithheldAcknowledgement.is_planted() {
                return ToStore::Mismatch;
            }
            if Bug::OmitStoredElements.is_planted() {
                answer = pinned.end();
            }
            if answer < pinned.end() {
                Probe::ElementsStored.hit();
            }
            stored.push(pinned.part(answer, pinned.end()));
        }
        ToStore::Ready(stored)
    }
}
