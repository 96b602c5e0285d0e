//! What a primary does with messages, records and replies. None of it runs an operator.

use standfast_replication::{Bug, EntryIndex, JobRecord, Probe, ReplicaId, TaskId};

use super::Primary;
use crate::dataflow::shape::ChannelEnd;
use crate::engine::replica::journaling::JOURNAL;
use crate::engine::replica::{
    Envelope, Message, ReplicaContext, ReplicaInput, ReplicaReply, Returned, Stop,
};
use crate::engine::task::Task;

impl Primary {
    pub(in crate::engine::replica) fn take(
        &mut self,
        input: ReplicaInput,
        task: &mut Task,
        cx: &mut ReplicaContext,
    ) -> Result<(), Stop> {
        match input {
            ReplicaInput::Message(envelope) if envelope.task == cx.task => {
                self.hear_follower(envelope, cx)
            }
            ReplicaInput::Message(envelope) => hear_neighbour(envelope, task, cx),
            ReplicaInput::Reply(ReplicaReply(Ok(returned))) => {
                self.take_reply(returned, task, cx)?
            }
            ReplicaInput::Reconnected(Some(peer)) => {
                self.reconnect_follower(peer, cx);
                reconnect_channels(task, cx, |other| {
                    cx.record.tasks[other.0].primary.replica == peer
                });
            }
            ReplicaInput::Reconnected(None) => self.repeat_to_supervisor(),
            ReplicaInput::Query(number, key) => self.unanswered.push((number, key)),
            _ => {}
        }
        Ok(())
    }

    pub(in crate::engine::replica) fn take_record(
        &mut self,
        old: &JobRecord,
        task: &mut Task,
        cx: &mut ReplicaContext,
    ) {
        self.log.retain(|follower| follower == JOURNAL || cx.own().names(follower));
        self.joining.take_record(cx);
        reconnect_channels(task, cx, |other| old.fence(other) != cx.record.fence(other));
        if old.term != cx.record.term {
            self.repeat_to_supervisor();
        }
        // The end of a checkpoint ends alignment and withholding.
        let pending = cx.record.pending.map(|pending| pending.id);
        self.aligning.take_if(|aligning| Some(aligning.id) != pending);
        if self.snapshot.take_if(|snapshot| Some(snapshot.id()) != pending).is_some() {
            task.logic.each_table(|table| table.begin_capture(None));
        }
        if self.replayed {
            self.cover(task, cx);
        }
    }

    fn repeat_to_supervisor(&mut self) {
        self.told = None;
        self.snapshot.iter_mut().for_each(|snapshot| snapshot.told = false);
    }

    fn reconnect_follower(&mut self, follower: ReplicaId, cx: &mut ReplicaContext) {
        self.log.reconnect(follower);
        if cx.own().joiner(follower).is_some() && !self.log.waits_for(follower) {
            cx.send(follower, Message::Hail);
        }
    }

    fn hear_follower(&mut self, envelope: Envelope<Message>, cx: &mut ReplicaContext) {
        let Envelope { from, fence, body, .. } = envelope;
        match body {
            Message::Held(index) if fence == cx.fence() => self.log.hold(from, index),
            Message::Follow if self.log.waits_for(from) => self.log.reconnect(from),
            Message::Follow => self.joining.note_ready(from),
            Message::Append { append, .. } if Bug::AcceptOldEpoch.is_planted() => {
                let held = Message::Held(EntryIndex(append.after.0 + append.entries.len() as u64));
                cx.effects.messages.push((from, Envelope { fence, ..cx.envelope(held) }));
            }
            Message::Append { .. } => Probe::OldEpochRejected.hit(),
            _ => {}
        }
    }

    fn take_reply(
        &mut self,
        returned: Returned,
        task: &mut Task,
        cx: &mut ReplicaContext,
    ) -> Result<(), Stop> {
        match (returned, &mut self.journal, &mut self.snapshot) {
            (Returned::Logic(answer), ..) => task.logic.answer(answer),
            (Returned::Journaled(outcome), Some(journal), _) => {
                self.log.hold(JOURNAL, journal.written(outcome, cx)?);
            }
            (Returned::Written(id, file, outcome), _, Some(snapshot)) if snapshot.id() == id => {
                snapshot.written(file, outcome)?;
            }
            _ => {}
        }
        Ok(())
    }
}

/// Takes a message from the other end of a channel, if that is still the primary there. One from
/// a primary that we have not heard of is dropped too: we greet it when we do.
fn hear_neighbour(envelope: Envelope<Message>, task: &mut Task, cx: &ReplicaContext) {
    let Envelope { task: other, fence, body, .. } = envelope;
    let is_current = fence.generation == cx.record.generation
        && other.0 < cx.record.tasks.len()
        && (fence == cx.record.fence(other) || Bug::AcceptOldEpoch.is_planted());
    if !is_current {
        return Probe::OldEpochRejected.hit();
    }
    let layout = cx.deployment.plan.task(cx.task);
    let joins = |links: &[ChannelEnd], channel: usize| {
        links.get(channel).is_some_and(|it| it.task == other)
    };
    match body {
        Message::Data { channel, barrier, run } if joins(&layout.inputs, channel) => {
            let inbox = &mut task.inboxes[channel];
            barrier.into_iter().for_each(|barrier| inbox.receive_barrier(barrier));
            match run {
                Some((at, chunk)) => inbox.receive(at, chunk),
                None => inbox.repeat(),
            }
        }
        Message::Receipt { channel, receipt } if joins(&layout.outputs, channel) => {
            task.outboxes[channel].receive(receipt);
        }
        _ => {}
    }
}

fn reconnect_channels(task: &mut Task, cx: &ReplicaContext, is_new: impl Fn(TaskId) -> bool) {
    let layout = cx.deployment.plan.task(cx.task);
    let inputs = layout.inputs.iter().zip(&mut task.inboxes);
    inputs.filter(|(link, _)| is_new(link.task)).for_each(|(_, inbox)| inbox.repeat());
    let outputs = layout.outputs.iter().zip(&mut task.outboxes);
    outputs.filter(|(link, _)| is_new(link.task)).for_each(|(_, outbox)| outbox.reconnect());
}
