//! A primary's answers to the application. Each waits for the entry that holds what it saw.
//!
//! In a cluster a read must also show that no successor had taken over when it came. An entry that
//! is sealed later, and commits, shows that. Where none can, the registry is asked.

use std::collections::VecDeque;

use standfast_replication::{Backoff, Bug, EntryIndex, HostId, Log, Probe, Time};

use super::gate::Committed;
use crate::base::codec::Packet;
use crate::base::error::{Error, ErrorKind, Result};
use crate::dataflow::logic::Served;
use crate::dataflow::request::{Operation, Read, Request, Response};
use crate::engine::replica::{ReplicaContext, Returned, Worked};
use crate::engine::store::Saved;
use crate::engine::task::{Entry, Pace, Task};

/// So many reads are taken in a turn, so that a flood of them cannot stop the records.
const MOST_READS: usize = 256;
/// And their answers may weigh so much.
const MOST_READ_BYTES: usize = 256 << 10;

struct Held {
    entry: EntryIndex,
    until: Time,
    host: Option<HostId>,
    response: Response,
}

impl Held {
    fn new((request, until): (Request, Time), outcome: Result<Packet>, task: &Task) -> Self {
        let Request { caller, number, room, .. } = request;
        let bytes = outcome.as_ref().map_or(0, Packet::weigh);
        let outcome = match room {
            Some(room) if bytes > room => {
                Err(Error::new(ErrorKind::Busy, "the answer needs more room"))
            }
            _ => outcome,
        };
        let response = Response { caller: caller.id, number, outcome, bytes };
        Self { entry: task.cursor.last_change(), until, host: caller.host, response }
    }
}

#[derive(Default)]
pub(super) struct Answering {
    held: VecDeque<Held>,
    held_bytes: usize,
    /// Reads that have nothing to show yet.
    parked: Vec<(Request, Time)>,
    /// Answers that wait for the next look at the registry, and for the one under way.
    unconfirmed: Vec<Held>,
    confirming: Option<Vec<Held>>,
    retry: Backoff,
}

impl Answering {
    fn hold(&mut self, held: Held) {
        self.held_bytes += held.response.bytes;
        self.held.push_back(held);
    }

    /// Serves some of the requests that change state. Returns how many.
    pub(super) fn serve(
        &mut self,
        task: &mut Task,
        seed: impl FnOnce() -> u64,
        cx: &mut ReplicaContext,
        pace: Pace<'_>,
    ) -> Result<u64> {
        cx.requests.drop_overdue(cx.now);
        if cx.requests.changes.is_empty() || !cx.record.may_act() {
            return Ok(0);
        }
        task.begin_serving(cx.now, seed());
        let mut served = 0;
        while served < pace.stride as u64
            && self.held_bytes < cx.config().outbox_bytes
            && !task.is_behind()
            && let Some((request, _)) = cx.requests.changes.front()
            && let outcome @ (Served::Done(_) | Served::Later(_)) =
                task.serve(request, pace.signal)?
            && let Some(waiting) = cx.requests.changes.pop_front()
        {
            match outcome {
                Served::Done(outcome) => self.answer(waiting, outcome, task),
                Served::Later(ticket) => task.parked.add(ticket, waiting, cx.now),
                Served::Partly | Served::NotYet => {}
            }
            served += 1;
            if task.flush_if_full() || pace.signal.is_raised() {
                break;
            }
        }
        Ok(served)
    }

    fn answer(&mut self, waiting: (Request, Time), outcome: Result<Packet>, task: &Task) {
        let mut held = Held::new(waiting, outcome, task);
        if Bug::LostAnswer.is_planted() {
            held.entry = EntryIndex(0);
        }
        self.hold(held);
    }

    /// Takes back the requests for which the task has had what they waited for.
    pub(super) fn unpark(&mut self, task: &mut Task, cx: &mut ReplicaContext) -> Worked {
        for (waiting, outcome) in std::mem::take(&mut task.parked.answered) {
            self.answer(waiting, outcome, task);
        }
        let is_any = !task.parked.woken.is_empty();
        for waiting in task.parked.woken.drain(..).rev().filter(|(_, until)| cx.now <= *until) {
            cx.requests.put_back(waiting);
        }
        Worked::busy(is_any)
    }

    /// Looks up some reads. A task that `is_frozen` seals no more entries.
    pub(super) fn read(
        &mut self,
        task: &mut Task,
        (log, is_frozen): (&Log<Entry>, bool),
        cx: &mut ReplicaContext,
    ) -> Worked {
        // A generation that has not settled, or has stopped, is replaced without a word to its logs.
        let has_witness = cx.record.settled
            && !is_frozen
            && (log.has_followers() || cx.own().has_store_journal());
        let fresh = cx.requests.reads.len().min(MOST_READS);
        let (mut busy, mut bytes) = (fresh < cx.requests.reads.len(), 0);
        let reads =
            std::mem::take(&mut self.parked).into_iter().chain(cx.requests.reads.drain(..fresh));
        for mut waiting in reads.filter(|(_, until)| cx.now <= *until) {
            let Operation::Read(read) = &waiting.0.operation else { continue };
            let served = match read {
                _ if bytes >= MOST_READ_BYTES => Served::Partly,
                Read::Idle => task.read_idle(cx.record.generation),
                read => task.read(read, &mut waiting.0.awaited),
            };
            let outcome = match served {
                Served::Done(outcome) => outcome,
                Served::Later(ticket) => {
                    task.parked.add(ticket, waiting, cx.now);
                    continue;
                }
                unfinished => {
                    busy |= matches!(unfinished, Served::Partly);
                    self.parked.push(waiting);
                    continue;
                }
            };
            // In one process, no caller hears of a successor before all callers do.
            let needs_proof = waiting.0.caller.host.is_some() && !Bug::StaleRead.is_planted();
            if needs_proof && has_witness {
                task.demand_entry();
            }
            let held = Held::new(waiting, outcome, task);
            bytes += held.response.bytes;
            match needs_proof && !has_witness {
                true => self.unconfirmed.push(held),
                false => self.hold(held),
            }
        }
        self.look_up_fence(cx);
        Worked::busy(busy).merge(Worked::until(self.retry.deadline(cx.now), cx.now))
    }

    fn look_up_fence(&mut self, cx: &mut ReplicaContext) {
        self.unconfirmed.retain(|held| cx.now <= held.until);
        if self.confirming.is_none() && !self.unconfirmed.is_empty() && self.retry.is_over(cx.now) {
            Probe::FenceLookedUp.hit();
            self.confirming = Some(std::mem::take(&mut self.unconfirmed));
            let (store, task, fence) = (cx.deployment.store.clone(), cx.task, cx.fence());
            cx.call(
                true,
                async move { Returned::Fenced(Saved::has_fence(&*store, task, fence).await) },
            );
        }
    }

    /// If the task has a successor, its callers will hear of that, and ask there.
    pub(super) fn take_fence(&mut self, holds: Result<bool>, now: Time) {
        let answers = self.confirming.take().unwrap_or_default();
        match holds {
            Ok(true) => {
                self.retry = Backoff::default();
                for held in answers {
                    self.hold(held);
                }
            }
            Ok(false) => {}
            Err(_) => {
                self.retry.fail(now);
                self.unconfirmed.extend(answers);
            }
        }
    }

    /// Lets out the answers that no failover can undo.
    pub(super) fn release(&mut self, committed: &Committed, cx: &mut ReplicaContext) -> Worked {
        let was_full = self.held_bytes >= cx.config().outbox_bytes;
        let is_safe = |held: &Held| {
            committed.holds(held.entry) && (cx.record.stopped || !cx.record.holds_output)
        };
        let is_done = |held: &mut Held| is_safe(held) || held.until < cx.now;
        while let Some(held) = self.held.pop_front_if(is_done) {
            self.held_bytes -= held.response.bytes;
            if is_safe(&held) {
                cx.effects.responses.push((held.host, held.response));
            }
        }
        Worked::busy(was_full && self.held_bytes < cx.config().outbox_bytes)
    }
}
