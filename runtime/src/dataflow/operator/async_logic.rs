//! The head of an async operator's task.
//!
//! The queue of records is replicated state. The calls are not: only the primary makes them, once
//! the record's entry has committed, and a successor makes them again. A record has one outcome,
//! the first that is taken in, and keeps its slot until that outcome leaves.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use futures::future::{AbortHandle, Abortable, BoxFuture};
use serde::{Deserialize, Serialize};
use standfast_replication::{EntryIndex, Time};

use super::async_call::RetryPolicy;
use super::{AsyncCall, AsyncOptions};
use crate::base::codec;
use crate::base::data::{Data, Key, Part};
use crate::base::error::{Result, contain_async};
use crate::base::event::DeadLetter;
use crate::base::failure::Failure;
use crate::base::time::Timestamp;
use crate::dataflow::flow::{Chunk, Mark, Next, Outlet};
use crate::dataflow::logic::{
    CallResult, Consumed, EventClock, IoContext, Logic, LogicStatus, Restore, Scheduled, Setup,
    Turn, predecessors,
};
use crate::dataflow::signature::Signature;
use crate::dataflow::state::{AnyTable, Sorted, Table};

pub(crate) type Function<T, U> =
    Arc<dyn Fn(T, AsyncCall) -> BoxFuture<'static, Result<U, Failure>> + Send + Sync>;

#[derive(Clone, Serialize, Deserialize)]
enum Queued<K, T> {
    Record { key: K, record: T, time: Timestamp, call_key: [u64; 2] },
    Mark(Mark),
}

enum Phase<U> {
    Calling(AbortHandle),
    BackingOff(Time),
    Done(Result<U, Failure>),
}

struct Call<U> {
    phase: Phase<U>,
    id: AsyncCall,
    deadline: Time,
}

struct Returned<U> {
    slot: u64,
    outcome: Option<Result<U, Failure>>,
}

/// What the primary derives from the queue.
struct Schedule<U> {
    /// The first slot that has not been looked at.
    seen: u64,
    bytes: usize,
    marks: BTreeSet<u64>,
    /// The slots of each lane, in order. A result leaves only from the front of its lane.
    lanes: BTreeMap<u64, VecDeque<u64>>,
    /// Records not yet called for, with the entry that they wait for.
    uncalled: VecDeque<(u64, EntryIndex)>,
    calls: BTreeMap<u64, Call<U>>,
    /// When a call's backoff or its time is up.
    alarms: BTreeSet<(Time, u64)>,
    /// Finished calls at the front of their lanes.
    ready: BTreeSet<u64>,
    returned: Vec<Returned<U>>,
}

pub(crate) struct AsyncLogic<K, T, U> {
    name: String,
    salt: u64,
    part: Part,
    keyed: bool,
    budget_bytes: usize,
    function: Function<T, U>,
    options: AsyncOptions<T, U>,
    policy: RetryPolicy,
    queue: Table<u64, Queued<K, T>, Sorted<u64>>,
    /// How many slots, and how many records, there have been.
    counts: Table<(), (u64, u64)>,
    next: Next<U>,
    schedule: Schedule<U>,
    /// The size of what was queued since the schedule was last brought up to date.
    unseen_bytes: usize,
    /// Many calls may fail at once, so only one a second is reported.
    quiet_until: Time,
}

impl<K: Key, T: Data, U: Data> AsyncLogic<K, T, U> {
    pub(crate) fn new(
        function: Function<T, U>,
        options: AsyncOptions<T, U>,
        setup: &Setup<'_>,
        next: Next<U>,
    ) -> Self {
        let (marks, lanes, uncalled, calls, alarms, ready, returned) = Default::default();
        Self {
            name: setup.name.to_owned(),
            salt: codec::digest(&(setup.job, setup.name)),
            part: setup.part,
            keyed: setup.keyed,
            budget_bytes: setup.config.outbox_bytes,
            function,
            policy: RetryPolicy::new(&options, setup.config.poison),
            options,
            queue: Table::new("queue"),
            counts: Table::new("counts"),
            next,
            schedule: Schedule {
                seen: 0,
                bytes: 0,
                marks,
                lanes,
                uncalled,
                calls,
                alarms,
                ready,
                returned,
            },
            unseen_bytes: 0,
            quiet_until: Time(0),
        }
    }

    fn counts(&self) -> (u64, u64) {
        self.counts.get(&()).copied().unwrap_or_default()
    }

    fn enqueue(&mut self, queued: Queued<K, T>) {
        let (slots, records) = self.counts();
        let is_record = matches!(queued, Queued::Record { .. });
        self.unseen_bytes += codec::weigh(&queued);
        self.queue.insert(&slots, queued);
        self.counts.insert(&(), (slots + 1, records + u64::from(is_record)));
    }

    fn lane(&self, slot: u64, key: &K) -> u64 {
        if self.options.ordered { codec::digest(key) } else { slot }
    }

    /// Brings the schedule up to date with the queue.
    fn survey(&mut self, entry: EntryIndex) {
        for &slot in self.queue.index().range(self.schedule.seen..) {
            let Some(queued) = self.queue.get(&slot) else { continue };
            self.schedule.bytes += codec::weigh(queued);
            match queued {
                Queued::Mark(_) => drop(self.schedule.marks.insert(slot)),
                Queued::Record { key, .. } => {
                    let lane = self.lane(slot, key);
                    self.schedule.lanes.entry(lane).or_default().push_back(slot);
                    self.schedule.uncalled.push_back((slot, entry));
                }
            }
        }
        (self.schedule.seen, self.unseen_bytes) = (self.counts().0, 0);
    }

    /// The slot that may leave next. Nothing passes a mark, and a mark passes nothing.
    fn leaving(&self) -> Option<u64> {
        let mark = self.schedule.marks.first().copied();
        let ready =
            self.schedule.ready.first().copied().filter(|&slot| mark.is_none_or(|it| slot < it));
        ready.or(mark.filter(|mark| self.queue.index().first() == Some(mark)))
    }

    fn free(&mut self, slot: u64) -> Option<Queued<K, T>> {
        let queued = self.queue.remove(&slot)?;
        self.schedule.bytes = self.schedule.bytes.saturating_sub(codec::weigh(&queued));
        self.schedule.marks.remove(&slot);
        self.schedule.ready.remove(&slot);
        self.schedule.calls.remove(&slot);
        if let Queued::Record { key, .. } = &queued {
            let lane = self.lane(slot, key);
            self.schedule.lanes.get_mut(&lane).and_then(VecDeque::pop_front);
            self.promote(lane);
        }
        Some(queued)
    }

    fn promote(&mut self, lane: u64) {
        let Schedule { lanes, calls, ready, .. } = &mut self.schedule;
        match lanes.get(&lane).and_then(VecDeque::front) {
            None => drop(lanes.remove(&lane)),
            Some(front) => {
                if calls.get(front).is_some_and(|call| matches!(call.phase, Phase::Done(_))) {
                    ready.insert(*front);
                }
            }
        }
    }

    fn start(&mut self, slot: u64, attempt: u32, deadline: Time, io: &mut IoContext<'_>) {
        let Some(Queued::Record { record, call_key, .. }) = self.queue.get(&slot) else { return };
        let (function, record) = (self.function.clone(), record.clone());
        let call = AsyncCall { key: *call_key, attempt };
        let (handle, registration) = AbortHandle::new_pair();
        let limit = self.policy.attempt_timeout;
        io.requests.call(async move {
            let called = contain_async(async move {
                let Some(limit) = limit else { return function(record, call).await };
                let late = |_| Failure::transient(format!("no answer within {limit:?}"));
                tokio::time::timeout(limit, function(record, call)).await.map_err(late)?
            });
            let panicked = |message| Err(Failure::fatal(message).context("panicked"));
            let outcome = Abortable::new(called, registration).await.ok();
            Returned { slot, outcome: outcome.map(|caught| caught.unwrap_or_else(panicked)) }
        });
        self.schedule
            .calls
            .insert(slot, Call { phase: Phase::Calling(handle), id: call, deadline });
        self.schedule.alarms.insert((deadline, slot));
    }

    fn finish(&mut self, slot: u64, outcome: Result<U, Failure>) {
        let Some(call) = self.schedule.calls.get_mut(&slot) else { return };
        match std::mem::replace(&mut call.phase, Phase::Done(outcome)) {
            Phase::Calling(handle) => handle.abort(),
            Phase::BackingOff(until) => drop(self.schedule.alarms.remove(&(until, slot))),
            Phase::Done(_) => {}
        }
        self.schedule.alarms.remove(&(call.deadline, slot));
        if let Some(Queued::Record { key, .. }) = self.queue.get(&slot) {
            self.promote(self.lane(slot, key));
        }
    }

    fn take_returned(&mut self, io: &mut IoContext<'_>) {
        let now = io.now;
        for Returned { slot, outcome } in std::mem::take(&mut self.schedule.returned) {
            let call = self.schedule.calls.get_mut(&slot);
            let call = call.filter(|call| matches!(call.phase, Phase::Calling(_)));
            match (call, outcome) {
                (Some(call), Some(Err(failure)))
                    if !failure.is_fatal() && call.id.attempt <= self.policy.retries =>
                {
                    let wait = self.policy.wait_after(call.id);
                    call.phase = Phase::BackingOff(now + wait);
                    self.schedule.alarms.insert((now + wait, slot));
                    if now >= self.quiet_until {
                        self.quiet_until = now + std::time::Duration::from_secs(1);
                        io.requests.retries.push(failure.to_string());
                    }
                }
                (Some(_), Some(outcome)) => self.finish(slot, outcome),
                _ => {}
            }
        }
    }

    fn ring_alarms(&mut self, io: &mut IoContext<'_>) {
        while let Some(&(at, slot)) = self.schedule.alarms.first().filter(|(at, _)| *at <= io.now) {
            self.schedule.alarms.remove(&(at, slot));
            let Some(&Call { id, deadline, .. }) = self.schedule.calls.get(&slot) else {
                continue;
            };
            if deadline <= io.now {
                let timeout = self.policy.timeout;
                self.finish(slot, Err(Failure::transient(format!("no result within {timeout:?}"))));
            } else {
                self.start(slot, id.attempt.saturating_add(1), deadline, io);
            }
        }
    }
}

impl<K: Key, T: Data, U: Data> Logic for AsyncLogic<K, T, U> {
    fn table(&mut self, index: usize) -> Option<&mut dyn AnyTable> {
        [&mut self.queue as &mut dyn AnyTable, &mut self.counts].into_iter().nth(index)
    }

    fn outlet(&mut self) -> &mut dyn Outlet {
        &mut *self.next
    }

    fn accepts_input(&self) -> bool {
        let slots = self.queue.index().len();
        // Marks are counted only once the schedule has seen them, which errs on the safe side.
        slots.saturating_sub(self.schedule.marks.len()) < self.options.capacity
            && (slots == 0 || self.schedule.bytes + self.unseen_bytes < self.budget_bytes)
    }

    fn consume(&mut self, chunk: &Chunk, limit: usize, turn: &mut Turn<'_>) -> Result<Consumed> {
        turn.each(chunk, limit, |pair: &(K, T), time, turn| {
            let (key, record) = pair.clone();
            let number = codec::digest(&(self.salt, self.part.index(), self.counts().1));
            let call_key = [number, codec::digest(&(self.salt, &key, &record))];
            self.enqueue(Queued::Record { key, record, time, call_key });
            turn.flow.pause |= !self.accepts_input();
        })
    }

    fn forward(&mut self, mark: Mark, turn: &mut Turn<'_>) {
        let last = self.queue.index().last().copied();
        match (last.and_then(|last| self.queue.get(&last)), last, mark) {
            (None, ..) => turn.forward(&mut *self.next, mark),
            (Some(Queued::Mark(Mark::Watermark(_))), Some(last), Mark::Watermark(_)) => {
                self.queue.insert(&last, Queued::Mark(mark));
            }
            _ => self.enqueue(Queued::Mark(mark)),
        }
    }

    fn take_result(&mut self, result: CallResult) {
        self.schedule.returned.extend(result.downcast().ok().map(|returned| *returned));
    }

    fn drive(&mut self, io: &mut IoContext<'_>) -> Result<LogicStatus> {
        let was_due = self.leaving().is_some();
        self.survey(io.last_change);
        self.take_returned(io);
        self.ring_alarms(io);
        // A restored queue may be longer than the capacity. Its front is called for first.
        while self.schedule.calls.len() < self.options.capacity
            && !io.frozen
            && let Some((slot, _)) = self.schedule.uncalled.pop_front_if(|it| it.1 <= io.committed)
        {
            self.start(slot, 1, io.now + self.policy.timeout, io);
        }
        io.requests.again |= !was_due && self.leaving().is_some();
        Ok(LogicStatus {
            holds_records: !self.queue.index().is_empty(),
            deadline: self.schedule.alarms.first().map(|(at, _)| *at),
            ..LogicStatus::default()
        })
    }

    fn scheduled(&mut self) -> Option<&mut dyn Scheduled> {
        Some(self)
    }
}

impl<K: Key, T: Data, U: Data> Scheduled for AsyncLogic<K, T, U> {
    fn is_due(&self, _: &EventClock, _: Timestamp) -> bool {
        self.leaving().is_some()
    }

    /// The slot is freed last: if user code panics, the schedule is as it was.
    fn fire(&mut self, turn: &mut Turn<'_>) {
        let Some(slot) = self.leaving() else { return };
        let phase = self.schedule.calls.get(&slot).map(|call| &call.phase);
        match (self.queue.get(&slot), phase, &self.options.fallback) {
            (Some(Queued::Mark(mark)), ..) => turn.forward(&mut *self.next, *mark),
            (Some(Queued::Record { time, .. }), Some(Phase::Done(Ok(output))), _) => {
                self.next.emit(output.clone(), *time, turn.flow);
            }
            (
                Some(Queued::Record { record, time, .. }),
                Some(Phase::Done(Err(failure))),
                Some(fallback),
            ) => {
                self.next.emit(fallback(record.clone(), failure.clone()), *time, turn.flow);
            }
            (Some(Queued::Record { record, .. }), Some(Phase::Done(Err(failure))), None) => {
                turn.rejected.push(DeadLetter {
                    operator: self.name.clone(),
                    position: format!("call {} of task {}", slot + 1, self.part.index()),
                    record: codec::preview(record),
                    cause: failure.to_string(),
                });
            }
            _ => {}
        }
        self.free(slot);
    }

    fn skip_due(&mut self, _: &EventClock) -> String {
        match self.leaving().and_then(|slot| self.free(slot)) {
            Some(Queued::Record { record, .. }) => codec::preview(&record),
            _ => String::new(),
        }
    }
}

impl<K: Key, T: Data, U: Data> Restore for AsyncLogic<K, T, U> {
    fn adopt(&mut self, old: Vec<(Part, Box<dyn Logic>)>) -> Result<()> {
        let old = predecessors::<Self>(old);
        let records = old.iter().map(|(_, old)| old.counts().1).max().unwrap_or(0);
        self.counts.insert(&(), (0, records));
        for (part, old) in old {
            for queued in old.queue.index().iter().filter_map(|slot| old.queue.get(slot)) {
                let Queued::Record { key, .. } = queued else { continue };
                if if self.keyed { self.part.owns_key(key) } else { self.part.owns(part.index()) } {
                    self.enqueue(queued.clone());
                }
            }
        }
        Ok(())
    }

    fn restart(&mut self, _: bool, _: Option<&Signature>) {
        let is_stale = |queued: &Queued<K, T>| {
            matches!(queued, Queued::Mark(Mark::Idle | Mark::Active | Mark::End))
        };
        let stale: Vec<_> =
            self.queue.iter().filter(|(_, it)| is_stale(it)).map(|(slot, _)| *slot).collect();
        for slot in &stale {
            self.queue.remove(slot);
        }
    }

    fn has_only_keys_of(&self, part: Part) -> bool {
        let is_foreign =
            |it: &Queued<K, T>| matches!(it, Queued::Record { key, .. } if !part.owns_key(key));
        !self.keyed || !self.queue.iter().any(|(_, queued)| is_foreign(queued))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<Queued<u8, bool>>("async-queue-1");
    }
}
