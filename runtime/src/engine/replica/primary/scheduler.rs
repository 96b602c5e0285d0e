//! Soft backpressure, and which input goes next.
//!
//! A task with a full channel takes no input. Mail goes round in circles, where that would deadlock. So an
//! actor's task always takes mail, and while any such task holds too much, none takes new work: requests,
//! timers, or the records of streams.

use std::time::Duration;

use crate::base::error::{Result, fail};
use standfast_replication::{CheckpointId, Log, Outbox, Probe, Throttle, Time};

use crate::dataflow::shape::ChannelEnd;
use crate::engine::replica::ReplicaContext;
use crate::engine::task::{Channels, Entry, Pressure, Task};

/// An actor's timers go before its other work for no longer than this, as they may never be done.
const MOST_BEHIND: Duration = Duration::from_millis(10);

/// Which inputs a task takes. Each kind of input is taken from its own level up.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Intake {
    Mail,
    /// Also streams that come from an actor. That actor may have to get rid of its records, before it can take the mail that waits here.
    Loops,
    All,
}

pub(super) struct Scheduler {
    next_channel: usize,
    throttles: Vec<Throttle>,
    random: fastrand::Rng,
    intake: Intake,
    /// The least intake at which each input channel is taken.
    levels: Vec<Intake>,
    /// For an actor: whether each output channel leads to an actor.
    loops: Vec<bool>,
    /// Since when its timers and sleeps have kept other work waiting.
    behind_since: Option<Time>,
}

impl Scheduler {
    pub(super) fn new(cx: &ReplicaContext, seed: u64) -> Self {
        let throttles = vec![Throttle::default(); cx.layout().outputs.len()];
        let plan = &cx.deployment.plan;
        let level = |end: &ChannelEnd| match end.is_mail {
            true => Intake::Mail,
            false if plan.operator(cx.task).is_actor && plan.follows_actor(end.task) => {
                Intake::Loops
            }
            false => Intake::All,
        };
        let levels = cx.layout().inputs.iter().map(level).collect();
        Self {
            next_channel: 0,
            throttles,
            random: fastrand::Rng::with_seed(seed),
            intake: Intake::All,
            levels,
            loops: Vec::from_iter(cx.layout().outputs.iter().map(|end| {
                plan.operator(cx.task).is_actor && !end.is_mail && plan.leads_to_actor(end.task)
            })),
            behind_since: None,
        }
    }

    /// For an actor's task: decides what work it takes in, and has the other actors told how it fares.
    pub(super) fn gauge_mail(&mut self, task: &mut Task, cx: &ReplicaContext) -> Result<()> {
        let (bytes, config) = (task.mail_bytes(), cx.config());
        if bytes > config.most_mail_bytes() {
            fail!(
                Operator,
                "its mailboxes and the messages that it has sent hold over {}, though the job takes no new work, so \
                 handlers multiply messages without end; to start again, mend them and raise `limits.outbox_bytes`",
                bytesize::ByteSize(config.most_mail_bytes() as u64)
            );
        }
        let own = Pressure {
            is_congested: bytes >= config.mail_budget_bytes()
                || task.waiting_bytes() >= config.waiting_budget_bytes(),
            is_stalled: self.all_full(&task.channels, false, cx).any(|channel| self.loops[channel]),
        };
        if std::mem::replace(&mut task.channels.pressure, own) != own {
            for inbox in task.channels.inboxes.all_mut() {
                inbox.repeat();
            }
        }
        let ends = cx.layout().outputs.iter().zip(&task.channels.pressures);
        let others = ends.filter(|(end, _)| end.is_mail && end.task != cx.task).map(|(_, it)| it);
        let is_congested = own.is_congested || others.clone().any(|it| it.is_congested);
        let holds_streams =
            is_congested || self.all_full(&task.channels, true, cx).next().is_some();
        self.intake = match holds_streams {
            false => Intake::All,
            true if others.clone().any(|it| it.is_stalled) => Intake::Loops,
            true => Intake::Mail,
        };
        if is_congested && !task.is_congested() {
            Probe::MailOverBudget.hit();
        }
        task.set_congested(is_congested);
        Ok(())
    }

    /// For an actor's task: notes whether what is due has kept requests or input waiting in this turn.
    pub(super) fn note_behind(&mut self, is_behind: bool, now: Time) {
        self.behind_since = is_behind.then(|| self.behind_since.unwrap_or(now));
    }

    /// Whether that has gone on for so long that they should have a turn of their own.
    pub(super) fn should_yield(&self, now: Time) -> bool {
        self.behind_since.is_some_and(|since| now >= since + MOST_BEHIND)
    }

    /// The seed of the next stretch of work.
    pub(super) fn seed(&mut self) -> u64 {
        self.random.u64(..)
    }

    /// Notes how fast each receiver is.
    pub(super) fn observe(&mut self, channels: &Channels, cx: &ReplicaContext) {
        for (channel, outbox) in channels.outboxes.active() {
            if let Some(throttle) = self.throttles.get_mut(channel) {
                throttle.observe(outbox.credit(), cx.now, cx.config().channel_time);
            }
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
            && !Self::is_ahead(channels, cx)
    }

    /// Whether it is the sequencer, and has sent too much. It can wait for that to be taken, as no actor waits for it so.
    fn is_ahead(channels: &Channels, cx: &ReplicaContext) -> bool {
        let to_others = cx
            .layout()
            .outputs
            .iter()
            .zip(channels.outboxes.iter())
            .filter(|(end, _)| end.task != cx.task);
        cx.deployment.plan.shape.is_sequencer(cx.layout().operator)
            && to_others.map(|(_, it)| it.unconsumed_bytes()).sum::<usize>()
                >= cx.config().mail_budget_bytes()
    }

    /// A channel that keeps the task from working.
    pub(super) fn full_channel(&self, channels: &Channels, cx: &ReplicaContext) -> Option<usize> {
        self.all_full(channels, false, cx).next()
    }

    fn all_full(
        &self,
        channels: &Channels,
        is_mail: bool,
        cx: &ReplicaContext,
    ) -> impl Iterator<Item = usize> {
        // A sync takes long, and a window's worth of output per sync would be slow.
        let windows = if cx.protection().journal { 8 } else { 1 };
        let window = cx.config().channel_bytes * windows;
        let is_full = move |&(channel, outbox): &(usize, &Outbox<_>)| {
            let (bytes, credit) = (outbox.unconsumed_bytes(), outbox.credit());
            let is_slow = |it: &Throttle| outbox.queue().end() - credit > it.allowance(credit);
            // A journal and a sink's destination take their time whatever they are given, so for them
            // less would only be slower.
            let throttle = self.throttles.get(channel).filter(|_| windows == 1);
            (bytes >= window || (bytes >= window / 32 && throttle.is_some_and(is_slow)))
                && cx.layout().outputs.get(channel).is_some_and(|end| end.is_mail) == is_mail
        };
        channels.outboxes.active().filter(is_full).map(|(channel, _)| channel)
    }

    /// The backlog goes before all live input. Channels then take turns.
    pub(super) fn pick_channel(&mut self, task: &Task, past: CheckpointId) -> Option<usize> {
        let channels = &task.channels;
        if !channels.backlog().is_drained() {
            return Some(channels.backlog_number());
        }
        let inputs = channels.inputs();
        let open = task.logic.loading().unwrap_or(0..inputs.len());
        let active = || channels.inboxes.active();
        let later = active().skip_while(|&(channel, _)| channel < self.next_channel);
        let mut turns =
            later.chain(active().take_while(|&(channel, _)| channel < self.next_channel));
        let (channel, _) = turns.find(|(channel, inbox)| {
            open.contains(channel)
                && self.levels[*channel] <= self.intake
                && inbox.peek(past).is_some()
        })?;
        self.next_channel = channel + 1;
        Some(channel)
    }
}

/// What a task keeps only for the sake of recovery.
pub(super) fn kept_bytes(log: &Log<Entry>, channels: &Channels) -> usize {
    log.bytes() + channels.outboxes.active().map(|(_, it)| it.retained_bytes()).sum::<usize>()
}

/// The part of that which only a checkpoint can free.
pub(super) fn pinned_bytes(log: &Log<Entry>, channels: &Channels, cx: &ReplicaContext) -> usize {
    let pins = |end: &ChannelEnd| cx.record.tasks[end.task.0].holds_input();
    let ends = &cx.layout().outputs;
    let pinned =
        channels.outboxes.active().filter(|&(channel, _)| ends.get(channel).is_some_and(pins));
    let log = if cx.own().holds_input() { log.bytes() } else { 0 };
    log + pinned.map(|(_, outbox)| outbox.retained_bytes()).sum::<usize>()
}
