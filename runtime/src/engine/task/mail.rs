//! How much mail an actor's task holds.

use standfast_replication::{Generation, Outbox, Position};

use super::Task;
use crate::base::codec;
use crate::dataflow::flow::Chunk;
use crate::dataflow::logic::{Served, Ticket};

impl Task {
    pub(crate) fn is_actor(&self) -> bool {
        self.plan.operator(self.id).is_actor
    }

    fn mail_outboxes(&self) -> impl Iterator<Item = &Outbox<Chunk>> {
        let all = self.plan.task(self.id).outputs.iter().zip(self.channels.outboxes.iter());
        all.filter(|(end, _)| end.is_mail).map(|(_, outbox)| outbox)
    }

    /// What is in its mailboxes, and what it has sent that is not yet taken.
    pub(crate) fn mail_bytes(&mut self) -> usize {
        let sent: usize = self.mail_outboxes().map(Outbox::unconsumed_bytes).sum();
        sent + self.logic.acting().map_or(0, |it| it.mailbox_bytes())
    }

    pub(crate) fn waiting_bytes(&mut self) -> usize {
        self.logic.acting().map_or(0, |it| it.waiting_bytes())
    }

    pub(crate) fn is_congested(&self) -> bool {
        self.is_congested
    }

    pub(crate) fn set_congested(&mut self, is_congested: bool) {
        self.is_congested = is_congested;
        if let Some(acting) = self.logic.acting() {
            acting.hold_timers(is_congested);
        }
        if !is_congested {
            self.parked.wake(|| Ticket::Relief);
        }
    }

    /// Answers [`Read::Idle`](crate::dataflow::request::Read::Idle). If all tasks give the same digests twice in a row,
    /// there was a moment between at which no mail was under way.
    pub(crate) fn read_idle(&mut self, generation: Generation) -> Served {
        let is_idle = self.logic.acting().is_none_or(|it| it.is_idle())
            && self.flow.bytes == 0
            && self.channels.backlog().is_drained()
            && self.mail_outboxes().all(|outbox| outbox.queue().is_empty());
        let (layout, streams) = (self.plan.task(self.id), &self.plan.head(self.id).inputs);
        let has_more = |(channel, edge): (usize, usize)| {
            !self.clock.have_ended(channel..channel + 1)
                && self.plan.graph.is_bounded(&streams[edge..=edge])
        };
        if !is_idle || layout.inputs.iter().map(|end| end.edge).enumerate().any(has_more) {
            return Served::NotYet;
        }
        let had = layout.inputs.iter().zip(self.channels.inputs()).filter(|(end, _)| end.is_mail);
        let sent = self.mail_outboxes().map(|outbox| outbox.queue().end());
        let positions: Vec<Position> = had.map(|(_, inbox)| inbox.consumed()).chain(sent).collect();
        Served::with((codec::digest(&(generation, positions)), layout.part.groups().end))
    }
}
