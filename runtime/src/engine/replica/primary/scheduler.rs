//! Soft backpressure, and which input goes next.

use standfast_replication::{CheckpointId, Log, Outbox, Throttle};

use crate::dataflow::shape::ChannelEnd;
use crate::engine::replica::ReplicaContext;
use crate::engine::task::{Channels, Entry, Task};

pub(super) struct Scheduler {
    next_channel: usize,
    throttles: Vec<Throttle>,
    random: fastrand::Rng,
}

impl Scheduler {
    pub(super) fn new(cx: &ReplicaContext, seed: u64) -> Self {
        let throttles = vec![Throttle::default(); cx.layout().outputs.len()];
        Self { next_channel: 0, throttles, random: fastrand::Rng::with_seed(seed) }
    }

    /// The seed of the next stretch of work.
    pub(super) fn seed(&mut self) -> u64 {
        self.random.u64(..)
    }

    /// Notes how fast each receiver is.
    pub(super) fn observe(&mut self, channels: &Channels, cx: &ReplicaContext) {
        for (throttle, outbox) in self.throttles.iter_mut().zip(channels.outboxes()) {
            throttle.observe(outbox.credit(), cx.now, cx.config().channel_time);
        }
    }

    /// Whether the task may produce more. If not, it takes no input and goes on serving control.
    pub(super) fn has_room(
        &self,
        log: &Log<Entry>,
        channels: &Channels,
        cx: &ReplicaContext,
    ) -> bool {
        self.full_channel(channels, cx).is_none()
            && kept_bytes(log, channels) < cx.config().outbox_bytes
            && cx.is_quorate()
    }

    pub(super) fn full_channel(&self, channels: &Channels, cx: &ReplicaContext) -> Option<usize> {
        // A sync takes long, and a window's worth of output per sync would be slow.
        let windows = if cx.protection().journal { 8 } else { 1 };
        let window = cx.config().channel_bytes * windows;
        let is_full = |(channel, outbox): (usize, &Outbox<_>)| {
            let (bytes, credit) = (outbox.unconsumed_bytes(), outbox.credit());
            let is_slow = |it: &Throttle| outbox.queue().end() - credit > it.allowance(credit);
            // A journal and a sink's destination take their time whatever they are given, so for them
            // less would only be slower.
            let throttle = self.throttles.get(channel).filter(|_| windows == 1);
            bytes >= window || (bytes >= window / 32 && throttle.is_some_and(is_slow))
        };
        channels.outboxes().iter().enumerate().position(is_full)
    }

    /// The backlog goes before all live input. Channels then take turns.
    pub(super) fn pick_channel(&mut self, task: &Task, past: CheckpointId) -> Option<usize> {
        let channels = &task.channels;
        if !channels.backlog().is_drained() {
            return Some(channels.backlog_number());
        }
        let inputs = channels.inputs();
        let open = task.logic.loading().unwrap_or(0..inputs.len());
        let turns = (self.next_channel..inputs.len()).chain(0..self.next_channel);
        let mut turns = turns.filter(|channel| open.contains(channel));
        let channel = turns.find(|&channel| inputs[channel].peek(past).is_some())?;
        self.next_channel = channel + 1;
        Some(channel)
    }
}

/// What a task keeps only for the sake of recovery.
pub(super) fn kept_bytes(log: &Log<Entry>, channels: &Channels) -> usize {
    log.bytes() + channels.outboxes().iter().map(Outbox::retained_bytes).sum::<usize>()
}

/// The part of that which only a checkpoint can free.
pub(super) fn pinned_bytes(log: &Log<Entry>, channels: &Channels, cx: &ReplicaContext) -> usize {
    let pins = |end: &ChannelEnd| cx.record.tasks[end.task.0].holds_input();
    let pinned = cx.layout().outputs.iter().zip(channels.outboxes()).filter(|(end, _)| pins(end));
    let log = if cx.own().holds_input() { log.bytes() } else { 0 };
    log + pinned.map(|(_, outbox)| outbox.retained_bytes()).sum::<usize>()
}
