//! A primary's channels: soft backpressure, and what is sent and acknowledged.

use standfast_replication::{CheckpointId, Mode, Outbox, Throttle};

use super::Primary;
use crate::dataflow::shape::ChannelEnd;
use crate::engine::replica::{Message, ReplicaContext};
use crate::engine::task::Task;

impl Primary {
    /// Whether the task may produce more. If not, it takes no input and goes on serving control.
    pub(super) fn has_room(&self, task: &Task, cx: &ReplicaContext) -> bool {
        self.full_channel(task, cx).is_none()
            && self.kept_bytes(task) < cx.config().outbox_bytes
            && self.is_quorate(cx)
    }

    pub(super) fn full_channel(&self, task: &Task, cx: &ReplicaContext) -> Option<usize> {
        // A sync takes long, and a window's worth of output per sync would be slow.
        let windows = if self.journal.is_some() { 8 } else { 1 };
        let window = cx.config().channel_bytes * windows;
        let is_full = |(channel, outbox): (usize, &Outbox<_>)| {
            let (bytes, credit) = (outbox.unconsumed_bytes(), outbox.credit());
            let is_slow = |it: &Throttle| outbox.queue().end() - credit > it.allowance(credit);
            bytes >= window
                || (bytes >= window / 32 && self.throttles.get(channel).is_some_and(is_slow))
        };
        task.outboxes.iter().enumerate().position(is_full)
    }

    /// A journal and a sink's destination take their time whatever they are given, so for them
    /// less would only be slower.
    pub(super) fn throttles(cx: &ReplicaContext) -> Vec<Throttle> {
        let channels = cx.deployment.plan.task(cx.task).outputs.len();
        vec![Throttle::default(); if cx.mode() == Mode::Changelog { 0 } else { channels }]
    }

    pub(super) fn is_quorate(&self, cx: &ReplicaContext) -> bool {
        !cx.mode().has_followers() || cx.own().in_sync.len() >= cx.config().min_in_sync
    }

    /// What the task keeps only for the sake of recovery.
    pub(super) fn kept_bytes(&self, task: &Task) -> usize {
        self.log.bytes() + task.outboxes.iter().map(Outbox::retained_bytes).sum::<usize>()
    }

    /// The part of that which only a checkpoint can free.
    pub(super) fn pinned_bytes(&self, task: &Task, cx: &ReplicaContext) -> usize {
        let backs_up =
            |link: &ChannelEnd| cx.record.tasks[link.task.0].spec.mode == Mode::UpstreamBackup;
        let channels = cx.deployment.plan.task(cx.task).outputs.iter().zip(&task.outboxes);
        let pinned = channels.filter(|(link, _)| backs_up(link));
        let log = if cx.mode() == Mode::UpstreamBackup { self.log.bytes() } else { 0 };
        log + pinned.map(|(_, outbox)| outbox.retained_bytes()).sum::<usize>()
    }

    /// The backlog goes before all live input. Channels then take turns.
    pub(super) fn pick_channel(&mut self, task: &Task, past: CheckpointId) -> Option<usize> {
        let channels = task.backlog();
        if !task.inboxes[channels].is_drained() {
            return Some(channels);
        }
        let mut turns = (self.next_channel..channels).chain(0..self.next_channel);
        let channel = turns.find(|&channel| task.inboxes[channel].peek(past).is_some())?;
        self.next_channel = channel + 1;
        Some(channel)
    }

    /// Sends what is released and has credit, and acknowledges what is safe.
    pub(super) fn pump(&mut self, task: &mut Task, cx: &mut ReplicaContext) {
        let deployment = cx.deployment.clone();
        for (throttle, outbox) in self.throttles.iter_mut().zip(&task.outboxes) {
            throttle.observe(outbox.credit(), cx.now, deployment.plan.config.channel_time);
        }
        for (link, outbox) in deployment.plan.task(cx.task).outputs.iter().zip(&mut task.outboxes) {
            let to = cx.record.tasks[link.task.0].primary.replica;
            let barrier = outbox.barrier();
            let greeting = outbox.greet().then_some(None);
            let runs = std::iter::from_fn(|| outbox.next(deployment.plan.config.channel_bytes));
            for run in greeting.into_iter().chain(runs.map(Some)) {
                cx.send(to, Message::Data { channel: link.channel, barrier, run });
            }
        }
        let safe = match (cx.mode(), &self.released) {
            // Its successor will start from the checkpoint, and need all input since.
            (Mode::UpstreamBackup, _) => &self.covered.inputs[..],
            (_, Some(released)) => &released.inputs[..],
            (_, None) => &[],
        };
        let channels = task.backlog();
        for (channel, (inbox, &safe)) in task.inboxes[..channels].iter_mut().zip(safe).enumerate() {
            let cut = self.snapshot.as_ref().map(|snapshot| &snapshot.cut);
            inbox.acknowledge(cut.map_or(safe, |cut| cut.acknowledgeable(channel, inbox, safe)));
        }
        send_receipts(task, cx);
    }
}

pub(super) fn send_receipts(task: &mut Task, cx: &mut ReplicaContext) {
    let deployment = cx.deployment.clone();
    for (link, inbox) in deployment.plan.task(cx.task).inputs.iter().zip(&mut task.inboxes) {
        if let Some(receipt) = inbox.receipt() {
            let to = cx.record.tasks[link.task.0].primary.replica;
            cx.send(to, Message::Receipt { channel: link.channel, receipt });
        }
    }
}
