//! A task's ends of its channels, and the two queues that are its own.

use serde::{Deserialize, Serialize};
use standfast_replication::{Inbox, Outbox, Position, Queue};

use super::ends::Ends;
use crate::dataflow::flow::Chunk;

/// What an actor's task tells all that send it mail.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pressure {
    /// It holds more mail, or more waiting handlers, than its budget.
    pub(crate) is_congested: bool,
    /// It does no work, as a stream that leads to an actor has no room.
    pub(crate) is_stalled: bool,
}

/// Entries and checkpoints list queues in this order: the task's own after those of its channels.
pub(crate) struct Channels {
    /// One for each input channel, then the backlog.
    pub(crate) inboxes: Ends<Inbox<Chunk>>,
    /// One for each output channel. A sink has one more, for what it has staged.
    pub(crate) outboxes: Ends<Outbox<Chunk>>,
    is_sink: bool,
    /// Only on a primary: its own, and that of the task at the end of each output channel.
    pub(crate) pressure: Pressure,
    pub(crate) pressures: Vec<Pressure>,
}

impl Channels {
    pub(super) fn new(inputs: usize, outputs: usize, is_sink: bool) -> Self {
        let outboxes = (0..outputs + usize::from(is_sink)).map(|_| Outbox::new(Queue::default()));
        let inboxes = (0..=inputs).map(|_| Inbox::at(Position(0)));
        Self {
            inboxes: inboxes.collect(),
            outboxes: outboxes.collect(),
            is_sink,
            pressure: Pressure::default(),
            pressures: vec![Pressure::default(); outputs],
        }
    }

    /// The inboxes of the input channels.
    pub(crate) fn inputs(&self) -> &[Inbox<Chunk>] {
        &self.inboxes[..self.backlog_number()]
    }

    /// The number by which a decision names the backlog.
    pub(crate) fn backlog_number(&self) -> usize {
        self.inboxes.len() - 1
    }

    /// What a source has read, or a restore has left. It goes before all other input.
    pub(crate) fn backlog(&self) -> &Inbox<Chunk> {
        &self.inboxes[self.backlog_number()]
    }

    /// A sink's records that no token covers yet.
    pub(crate) fn staged(&self) -> Option<&Outbox<Chunk>> {
        self.outboxes.last().filter(|_| self.is_sink)
    }

    /// The backlog, and what a sink has staged.
    pub(crate) fn own(&mut self) -> (&mut Inbox<Chunk>, Option<&mut Outbox<Chunk>>) {
        let (backlog, staged) =
            (self.backlog_number(), self.is_sink.then(|| self.outboxes.len() - 1));
        (self.inboxes.get_mut(backlog), staged.map(|staged| self.outboxes.get_mut(staged)))
    }

    pub(crate) fn input_positions(&self) -> Vec<Position> {
        self.inboxes.iter().map(Inbox::consumed).collect()
    }

    pub(crate) fn output_positions(&self) -> Vec<Position> {
        self.outboxes.iter().map(|outbox| outbox.queue().end()).collect()
    }

    pub(super) fn forget_consumed(&mut self) {
        self.inboxes.each_active(|_, inbox| inbox.forget(inbox.consumed()));
    }

    pub(super) fn set_outboxes(&mut self, queues: &[Queue<Chunk>]) {
        self.outboxes = queues.iter().cloned().map(Outbox::new).collect();
    }
}
