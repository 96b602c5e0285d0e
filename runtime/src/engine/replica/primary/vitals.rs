//! What a primary can tell of its own condition.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use standfast_replication::{Fence, Outbox, Position, TaskId, Time, Weigh};

use super::Primary;
use super::scheduler::pinned_bytes;
use crate::base::time::Timestamp;
use crate::dataflow::logic::{ActorSnapshot, Counters};
use crate::dataflow::shape::Role;
use crate::dataflow::state::Usage;
use crate::engine::replica::ReplicaContext;
use crate::engine::task::Task;

/// With this many samples unconsumed, the delay is that of the oldest anyway.
const MOST_SAMPLES: usize = 64;

/// Why a task takes no input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Blocker {
    Task(TaskId),
    Followers,
    Checkpoint,
    Outside,
    Table,
    Room,
    Mail,
}

/// One reading of a primary. The totals count from when it took over.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Vitals {
    pub(crate) fence: Fence,
    pub(crate) counters: Counters,
    /// By the clock of its own node.
    pub(crate) at: Time,
    pub(crate) records: u64,
    pub(crate) busy: Duration,
    pub(crate) blocked: Duration,
    pub(crate) blocker: Option<Blocker>,
    pub(crate) queue_bytes: u64,
    pub(crate) outbox_bytes: u64,
    pub(crate) state_rows: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) usage: Option<Usage>,
    pub(crate) source_lag: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) progress: Option<f64>,
    pub(crate) uncommitted_entries: u64,
    pub(crate) watermark: Option<Timestamp>,
    /// The task whose watermark is the lowest, and whether another input is ahead of it.
    pub(crate) slowest: Option<(TaskId, bool)>,
    /// How long its oldest output that is not consumed has waited.
    pub(crate) delay: Duration,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) actors: Option<ActorSnapshot>,
}

/// Where the outboxes ended at earlier readings, for as long as that is not consumed.
#[derive(Default)]
pub(super) struct Delays(VecDeque<(Time, Vec<Position>)>);

impl Delays {
    fn delay(&mut self, task: &Task, now: Time) -> Duration {
        let ends = task.channels.output_positions();
        if self.0.len() < MOST_SAMPLES && self.0.back().is_none_or(|(_, last)| *last != ends) {
            self.0.push_back((now, ends));
        }
        let is_consumed = |(_, ends): &mut (Time, Vec<Position>)| {
            task.channels
                .outboxes
                .iter()
                .map(Outbox::credit)
                .zip(ends)
                .all(|(credit, end)| credit >= *end)
        };
        while self.0.pop_front_if(is_consumed).is_some() {}
        self.0.front().map_or(Duration::ZERO, |(since, _)| now - *since)
    }
}

impl Primary {
    pub(in crate::engine::replica) fn blocker(
        &self,
        task: &Task,
        cx: &ReplicaContext,
    ) -> Option<Blocker> {
        let outputs = &cx.layout().outputs;
        let log = self.replication.log();
        if cx.is_burdened(task) {
            return Some(Blocker::Checkpoint);
        }
        if self.replication.is_cramped(cx) {
            Some(Blocker::Room)
        } else if self.scheduler.has_room(log, &task.channels, cx) {
            let loading = task.logic.loading().map(|_| Blocker::Table);
            (!task.logic.accepts_input())
                .then_some(Blocker::Outside)
                .or(loading)
                .or(task.is_congested().then_some(Blocker::Mail))
        } else if !cx.is_quorate() {
            Some(Blocker::Followers)
        } else if let Some(channel) = self.scheduler.full_channel(&task.channels, cx) {
            let outbox = &task.channels.outboxes[channel];
            let receiver =
                outputs.get(channel).map_or(Blocker::Outside, |it| Blocker::Task(it.task));
            Some(if outbox.credit() < outbox.released() { receiver } else { Blocker::Followers })
        } else if pinned_bytes(log, &task.channels, cx) > 0 {
            Some(Blocker::Checkpoint)
        } else {
            Some(Blocker::Followers)
        }
    }

    pub(in crate::engine::replica) fn vitals(
        &mut self,
        task: &mut Task,
        cx: &ReplicaContext,
    ) -> Option<Vitals> {
        let (plan, counters) = (&cx.deployment.plan, self.counters()?);
        let state_rows = task.logic.total(|table| table.size().0);
        let disk_bytes = task.disk.as_ref().map_or(0, |disk| disk.bytes());
        let mut usage = Usage { disk_bytes, ..Usage::default() };
        task.logic.each_table(|table| {
            let Usage { memory_bytes, disk_bytes, lookups, misses } = table.usage();
            usage.disk_bytes += disk_bytes;
            usage.memory_bytes += memory_bytes;
            usage.lookups += lookups;
            usage.misses += misses;
        });
        let actors = task.logic.acting().map(|it| it.snapshot(plan.graph.wall.at(cx.now)));
        let queued =
            task.channels.inboxes.iter().map(|inbox| inbox.queue().bytes_from(inbox.consumed()));
        let outboxes = task.channels.outboxes.iter().map(|outbox| outbox.queue().bytes());
        let sender = |(channel, lags): (usize, bool)| {
            Some((plan.task(cx.task).inputs.get(channel)?.task, lags))
        };
        let is_sink = plan.operator(cx.task).role == Role::Sink;
        Some(Vitals {
            fence: cx.fence(),
            counters,
            records: if is_sink { counters.shown_out() } else { task.records_taken },
            blocker: self.blocker(task, cx),
            queue_bytes: queued.sum::<usize>() as u64,
            outbox_bytes: outboxes.sum::<usize>() as u64,
            actors,
            state_rows,
            usage: task.disk.is_some().then_some(usage),
            source_lag: self.logic.lag,
            progress: self.logic.progress,
            uncommitted_entries: task
                .cursor
                .last()
                .0
                .saturating_sub(self.replication.log().commit().0),
            watermark: task.clock.shown(),
            slowest: task.clock.slowest().and_then(sender),
            delay: self.delays.delay(task, cx.now),
            ..Vitals::default()
        })
    }
}
