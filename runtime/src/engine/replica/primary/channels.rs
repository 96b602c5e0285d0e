//! What a primary sends to its neighbours, and hears from them.

use standfast_replication::{Bug, Position, Probe, TaskId};

use super::checkpointing::Announced;
use crate::dataflow::shape::ChannelEnd;
use crate::engine::replica::{Envelope, Message, ReplicaContext};
use crate::engine::task::Channels;

/// Sends what is released and has credit, and acknowledges input as far as it is `safe`.
pub(super) fn pump(
    announced: &Announced<'_>,
    safe: &[Position],
    channels: &mut Channels,
    cx: &mut ReplicaContext,
) {
    let plan = cx.deployment.plan.clone();
    let layout = plan.task(cx.task);
    channels.outboxes.tend(layout.outputs.len(), |channel, outbox| {
        let end = &layout.outputs[channel];
        let to = cx.record.tasks[end.task.0].primary.replica;
        let barrier = outbox.barrier();
        let greeting = outbox.greet().then_some(None);
        let runs = std::iter::from_fn(|| outbox.next(plan.config.channel_bytes));
        for run in greeting.into_iter().chain(runs.map(Some)) {
            cx.send(to, Message::Data { channel: end.channel, barrier, run });
        }
        outbox.queue().is_empty()
    });
    channels.inboxes.each_active(|channel, inbox| {
        if let Some(&safe) = safe.get(channel).filter(|_| channel < layout.inputs.len()) {
            let cut = announced.cut();
            inbox.acknowledge(cut.map_or(safe, |cut| cut.acknowledgeable(channel, inbox, safe)));
        }
    });
    send_receipts(channels, cx);
}

pub(super) fn send_receipts(channels: &mut Channels, cx: &mut ReplicaContext) {
    let (plan, pressure) = (cx.deployment.plan.clone(), channels.pressure);
    let ends = &plan.task(cx.task).inputs;
    channels.inboxes.tend(ends.len(), |channel, inbox| {
        if let Some(receipt) = inbox.receipt() {
            let end = &ends[channel];
            let to = cx.record.tasks[end.task.0].primary.replica;
            cx.send(to, Message::Receipt { channel: end.channel, receipt, pressure });
        }
        inbox.is_all_acknowledged()
    });
}

/// Takes a message from the other end of a channel, if that is still the primary there. One from
/// a primary that we have not heard of is dropped too: we greet it when we do.
pub(super) fn hear(envelope: Envelope<Message>, channels: &mut Channels, cx: &ReplicaContext) {
    let Envelope { task: other, fence, body, .. } = envelope;
    let is_current = fence.generation == cx.record.generation
        && other.0 < cx.record.tasks.len()
        && (fence == cx.record.fence(other) || Bug::AcceptOldEpoch.is_planted());
    if !is_current {
        return Probe::OldEpochRejected.hit();
    }
    let layout = cx.layout();
    let joins =
        |ends: &[ChannelEnd], channel: usize| ends.get(channel).is_some_and(|it| it.task == other);
    match body {
        Message::Data { channel, barrier, run } if joins(&layout.inputs, channel) => {
            let inbox = channels.inboxes.get_mut(channel);
            if let Some(barrier) = barrier {
                inbox.receive_barrier(barrier);
            }
            match run {
                Some((at, chunk)) => inbox.receive(at, chunk),
                None => inbox.repeat(),
            }
        }
        Message::Receipt { channel, receipt, pressure } if joins(&layout.outputs, channel) => {
            channels.outboxes.get_mut(channel).receive(receipt);
            channels.pressures[channel] = pressure;
        }
        _ => {}
    }
}

/// Repeats itself to the neighbours that may have missed something.
pub(super) fn reconnect(
    channels: &mut Channels,
    cx: &ReplicaContext,
    is_new: impl Fn(TaskId) -> bool,
) {
    let is_new = |(_, end): &(usize, &ChannelEnd)| is_new(end.task);
    for (channel, _) in cx.layout().inputs.iter().enumerate().filter(is_new) {
        channels.inboxes.get_mut(channel).repeat();
    }
    for (channel, _) in cx.layout().outputs.iter().enumerate().filter(is_new) {
        channels.outboxes.get_mut(channel).reconnect();
    }
}
