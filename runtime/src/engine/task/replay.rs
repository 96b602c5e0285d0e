//! Applying a primary's entries, on a standby or on its successor.

use standfast_replication::{CheckpointId, EntryIndex, Inbox, Probe, Queue, ReplicaId};

use super::entry::{Body, Contents};
use super::run::Intake;
use super::{Decision, Entry, EntryForm, Image, Pace, Task, allowed_loss, apply_rows};
use crate::base::error::{ErrorKind, Result};
use crate::dataflow::flow::Chunk;

/// How far [`Task::replay`] came.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Replayed {
    Done,
    /// So many units were done, and there are more.
    Partly(u64),
    /// It needs input that upstream has yet to send again.
    Starved,
    /// The output differs from the primary's.
    Diverged,
}

fn receive(inbox: &mut Inbox<Chunk>, queue: &Queue<Chunk>) {
    for (at, chunk) in queue.range(queue.start(), queue.end()) {
        inbox.receive(at, chunk);
    }
}

impl Task {
    /// Starts from where a primary stood after entry `entry`. The rows follow in pieces.
    pub(crate) fn set_image(&mut self, image: &Image, entry: EntryIndex) -> Result<()> {
        self.set_progress(&image.progress)?;
        receive(self.channels.own().0, &image.backlog);
        self.channels.set_outboxes(&image.outboxes);
        let mut sizes = image.sizes.iter().copied();
        self.logic.each_table(|table| _ = table.reserve(sizes.next().unwrap_or(0)));
        self.cursor.move_to(entry);
        self.begin_entry(EntryForm::Nothing);
        Ok(())
    }

    /// Applies some or all of the entry after the last, as the replica `me`.
    pub(crate) fn replay(
        &mut self,
        entry: &Entry,
        me: ReplicaId,
        pace: Pace<'_>,
    ) -> Result<Replayed> {
        let Contents { body, acknowledged, cut, piece, .. } = &*entry.0;
        match body {
            Body::Delta { rows, progress, admitted, outputs } => {
                let piece = piece.iter().filter(|piece| piece.to == me).map(|piece| &piece.rows);
                // A journal may be an earlier program's, and nodes cannot compare all types.
                let allowed_loss = allowed_loss(&self.plan, self.id, self.plan.operator(self.id));
                rows.iter()
                    .chain(piece)
                    .try_for_each(|rows| apply_rows(&mut *self.logic, rows, allowed_loss))?;
                self.set_progress(progress)?;
                receive(self.channels.own().0, admitted);
                for (outbox, output) in self.channels.outboxes.all_mut().iter_mut().zip(outputs) {
                    for chunk in output.runs() {
                        outbox.push(chunk);
                    }
                }
            }
            Body::Decisions { decisions, inputs, rows, digest } => {
                if self.cursor.replayed().is_none() {
                    self.begin_entry(EntryForm::Decisions);
                    for (to, from) in self.channels.inboxes.all_mut().iter_mut().zip(inputs) {
                        receive(to, from);
                    }
                }
                match self.replay_decisions(decisions, pace)? {
                    Replayed::Done => self.flush(),
                    // Mirrored input is all there, so the task must have done other work.
                    Replayed::Starved if !inputs.is_empty() => return Ok(Replayed::Diverged),
                    unfinished => return Ok(unfinished),
                }
                if self.digest() != *digest {
                    return Ok(Replayed::Diverged);
                }
                rows.iter().try_for_each(|rows| apply_rows(&mut *self.logic, rows, None))?;
            }
        }
        for (outbox, &position) in self.channels.outboxes.all_mut().iter_mut().zip(acknowledged) {
            outbox.acknowledge(position);
        }
        self.end_entry(*cut);
        self.channels.forget_consumed();
        self.letters.take_untold();
        self.begin_entry(EntryForm::Nothing);
        Ok(Replayed::Done)
    }

    fn replay_decisions(&mut self, decisions: &[Decision], pace: Pace<'_>) -> Result<Replayed> {
        let (mut index, mut done) = self.cursor.replayed().unwrap_or_default();
        let intake = |channel| Intake { channel, past: CheckpointId(u64::MAX), replaying: true };
        let mut spent = 0;
        while let Some(decision) = decisions.get(index) {
            *self.cursor.replayed() = Some((index, done));
            if spent >= pace.stride as u64 || (spent > 0 && pace.signal.is_raised()) {
                return Ok(Replayed::Partly(spent));
            }
            let (channel, units, ran) = match decision {
                Decision::Serve { request, now, seed } => {
                    Probe::RequestMirrored.hit();
                    self.decide(*now, *seed);
                    self.carry_out(request, pace.signal)?;
                    self.flush_if_full();
                    (None, 1, 1)
                }
                &Decision::Work { channel, units, now, seed, is_congested, is_yielding } => {
                    self.set_congested(is_congested);
                    if done == 0 {
                        self.decide(now, seed);
                    }
                    let limit = (units - done).min(pace.stride as u64 - spent);
                    self.is_yielding = is_yielding;
                    let ran = self.run(intake(channel), limit, pace.signal);
                    self.is_yielding = false;
                    (channel, units, ran?)
                }
                Decision::Skip { channel, now, letter } => {
                    self.decide(*now, 0);
                    let skipped = self.skip(intake(*channel)).is_some();
                    if skipped {
                        self.reject((**letter).clone(), ErrorKind::Operator)?;
                    }
                    (*channel, 1, u64::from(skipped))
                }
            };
            if ran == 0 {
                let resent = channel.is_some_and(|channel| channel < self.channels.inputs().len());
                return Ok(if resent { Replayed::Starved } else { Replayed::Diverged });
            }
            spent += ran;
            (index, done) = if done + ran >= units { (index + 1, 0) } else { (index, done + ran) };
        }
        *self.cursor.replayed() = None;
        Ok(Replayed::Done)
    }
}
