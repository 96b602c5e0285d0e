//! The application's side of its requests, as a pure state machine. Each process has one.
//!
//! A request goes straight to the primary that has its key, by the latest job record. It is sent
//! again whenever it or its answer may have been lost, and the task tells a copy from a new one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use standfast_replication::{HostId, JobRecord, ReplicaId, TaskId, Time};

use crate::base::codec::Packet;
use crate::base::error::{Error, ErrorKind, Result, fail};
use crate::dataflow::graph::Plan;
use crate::dataflow::migration::Migration;
use crate::dataflow::request::{Caller, NewRequest, Operation, Read, Request, Response};

/// Whoever waits for an outcome.
pub trait Waiter {
    /// Whether it has stopped waiting.
    fn is_gone(&self) -> bool;

    /// Is told what its answer weighs, just before it gets the outcome.
    fn weigh(&mut self, _bytes: usize) {}
}

struct Open<A> {
    operator: Arc<str>,
    request: NewRequest,
    /// When to give up, and after how long that is.
    limit: Option<(Time, Duration)>,
    /// When to look at it again.
    due: Time,
    sent_to: Option<ReplicaId>,
    /// An operation that is repeated for a new generation has none.
    waiter: Option<A>,
}

/// What a table of open requests wants done.
#[derive(Debug)]
pub struct RequestEffects<A> {
    /// Requests to send.
    pub requests: Vec<(ReplicaId, Request)>,
    /// Outcomes to hand over.
    pub outcomes: Vec<(A, Result<Packet>)>,
}

/// The requests of one process that wait for an answer.
pub struct OpenRequests<A> {
    caller: Caller,
    /// The longest that a request waits at a replica. One with more time is then sent again.
    longest_wait: Duration,
    keep_keys: Duration,
    job: Option<(Arc<JobRecord>, Arc<Plan>)>,
    last: u64,
    open: BTreeMap<u64, Open<A>>,
    due: BTreeSet<(Time, u64)>,
    /// The open requests that tasks know by their number, for each operator.
    numbered: BTreeMap<Arc<str>, BTreeSet<u64>>,
    /// The last standing operation that each operator has carried out for a key group.
    standing: BTreeMap<(Arc<str>, usize), Operation>,
    effects: RequestEffects<A>,
}

impl<A> std::fmt::Debug for OpenRequests<A> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OpenRequests").field("open", &self.open.len()).finish_non_exhaustive()
    }
}

impl<A> Default for RequestEffects<A> {
    fn default() -> Self {
        Self { requests: Vec::new(), outcomes: Vec::new() }
    }
}

impl<A: Waiter> OpenRequests<A> {
    /// One that has yet to hear of the job. `id` must be random.
    pub fn new(id: u64, plan: &Plan) -> Self {
        let (open, due, numbered, standing, effects) = Default::default();
        let (caller, longest_wait) = (Caller { id, host: None }, plan.config.request_timeout);
        let keep_keys = plan.config.keep_request_keys;
        Self {
            caller,
            longest_wait,
            keep_keys,
            job: None,
            last: 0,
            open,
            due,
            numbered,
            standing,
            effects,
        }
    }

    /// What it wants done. The driver takes this after each call.
    pub fn take_effects(&mut self) -> RequestEffects<A> {
        std::mem::take(&mut self.effects)
    }

    /// When to call [`Self::poll`].
    pub fn deadline(&self) -> Option<Time> {
        self.due.first().map(|(due, _)| *due)
    }

    /// The latest job record.
    pub(crate) fn record(&self) -> Option<&JobRecord> {
        self.job.as_ref().map(|(record, _)| &**record)
    }

    /// Asks `operator`. With a `timeout`, the outcome comes within that long from `since`.
    pub fn ask(
        &mut self,
        (operator, request): (Arc<str>, NewRequest),
        timeout: Option<(Time, Duration)>,
        waiter: Option<A>,
        now: Time,
    ) {
        self.last += 1;
        if request.operation.is_numbered(timeout.is_none_or(|(_, span)| span > self.keep_keys / 2))
        {
            self.numbered.entry(operator.clone()).or_default().insert(self.last);
        }
        let limit = timeout.map(|(since, span)| (since + span, span));
        let open = Open { operator, request, limit, due: now, sent_to: None, waiter };
        self.open.insert(self.last, open);
        self.send(self.last, now);
    }

    fn primary_for(&self, open: &Open<A>) -> Result<Option<ReplicaId>> {
        let Some((record, plan)) = &self.job else { return Ok(None) };
        let task = plan.owner_of(&open.operator, open.request.group)?;
        check_versions(plan, task, &open.request.operation)?;
        Ok(Some(record.tasks[task.0].primary.replica))
    }

    fn send(&mut self, number: u64, now: Time) {
        let primary = match self.open.get(&number).map(|open| self.primary_for(open)) {
            Some(Ok(primary)) => primary,
            Some(Err(error)) => {
                // The generation that it was sent to before may have handled it.
                let is_sent = |open: &Open<A>| {
                    open.sent_to.is_some() && !matches!(open.request.operation, Operation::Read(_))
                };
                let unknown = |error| Error::new(ErrorKind::Timeout, error).within(UNKNOWN);
                let was_sent = self.open.get(&number).is_some_and(is_sent);
                return self.finish(number, Err(if was_sent { unknown(error) } else { error }));
            }
            None => return,
        };
        let Some(open) = self.open.get_mut(&number) else { return };
        let due = open.limit.map_or(Time(u64::MAX), |(at, _)| at).min(now + self.longest_wait);
        self.due.remove(&(std::mem::replace(&mut open.due, due), number));
        self.due.insert((due, number));
        open.sent_to = primary;
        let numbers = self.numbered.get(&open.operator).filter(|all| all.contains(&number));
        let floor = numbers.and_then(BTreeSet::first).copied();
        let (caller, operation, room) =
            (self.caller, open.request.operation.clone(), open.request.room);
        let is_foreign =
            self.job.as_ref().is_some_and(|(_, plan)| plan.version() != plan.shape.program);
        let request = Request {
            caller,
            number,
            floor,
            timeout: due - now,
            operation,
            room,
            is_foreign,
            awaited: None,
            trace: open.request.trace.clone(),
        };
        self.effects.requests.extend(primary.map(|primary| (primary, request)));
    }

    /// The numbers of the first and the last message that wait for their answer.
    pub(crate) fn unanswered(&self) -> Option<(u64, u64)> {
        let is_message =
            |(_, it): &(_, &Open<A>)| matches!(it.request.operation, Operation::Handle(..));
        let mut numbers = self.open.iter().filter(is_message).map(|(&number, _)| number);
        numbers.next().map(|first| (first, numbers.next_back().unwrap_or(first)))
    }

    fn finish(&mut self, number: u64, outcome: Result<Packet>) {
        let Some(Open { operator, request, due, waiter, .. }) = self.open.remove(&number) else {
            return;
        };
        self.due.remove(&(due, number));
        self.numbered.get_mut(&operator).map(|numbers| numbers.remove(&number));
        let outcome = outcome.map_err(|error| error.in_operator(&operator));
        if let Some(waiter) = waiter {
            if outcome.is_ok() && request.operation.is_standing() {
                self.standing.insert((operator, request.group), request.operation);
            }
            self.effects.outcomes.push((waiter, outcome));
        }
    }

    /// Takes a primary's answer. One to a request that is no longer open is dropped.
    pub fn hear(&mut self, response: Response) {
        if response.caller == self.caller.id {
            if let Some(Open { waiter: Some(waiter), .. }) = self.open.get_mut(&response.number) {
                waiter.weigh(response.bytes);
            }
            self.finish(response.number, response.outcome);
        }
    }

    /// Takes a job record, before any replica here acts on it. In a cluster, `host` is this node.
    pub fn take_record(
        &mut self,
        job: (Arc<JobRecord>, Arc<Plan>),
        host: Option<HostId>,
        now: Time,
    ) {
        let is_reborn = self.record().is_some_and(|old| old.generation != job.0.generation);
        (self.caller.host, self.longest_wait) = (host, job.1.config.request_timeout);
        self.keep_keys = job.1.config.keep_request_keys;
        self.job = Some(job);
        self.send_each(|this, open| this.primary_for(open).ok() != Some(open.sent_to), now);
        for ((operator, group), operation) in
            if is_reborn { self.standing.clone() } else { BTreeMap::new() }
        {
            self.ask((operator, NewRequest::new(group, operation)), None, None, now);
        }
    }

    /// What was sent to the replicas that `is_lost` picks, or by them, may not have arrived.
    pub fn ask_again(&mut self, is_lost: impl Fn(ReplicaId) -> bool, now: Time) {
        self.send_each(|_, open| open.sent_to.is_some_and(&is_lost), now);
    }

    fn send_each(&mut self, pick: impl Fn(&Self, &Open<A>) -> bool, now: Time) {
        let picked = self.open.iter().filter(|(_, open)| pick(self, open));
        for number in picked.map(|(&number, _)| number).collect::<Vec<_>>() {
            self.send(number, now);
        }
    }

    /// Gives up on the requests that have had their time.
    pub fn poll(&mut self, now: Time) {
        while let Some(&(_, number)) = self.due.first().filter(|(due, _)| *due <= now) {
            let open = &self.open[&number];
            match open.limit.filter(|(at, _)| *at <= now) {
                Some((_, span)) => {
                    self.finish(number, Err(timed_out(&open.request.operation, span)))
                }
                None if open.waiter.as_ref().is_some_and(A::is_gone) => {
                    self.finish(number, Err(Error::stopped()))
                }
                None => self.send(number, now),
            }
        }
    }

    /// Ends every request, as the job is over for this process.
    pub fn close(&mut self, reason: &Error) {
        while let Some((&number, open)) = self.open.first_key_value() {
            let error = match open.request.operation {
                Operation::Handle(..) => reason.clone().within(UNKNOWN),
                _ => reason.clone(),
            };
            self.finish(number, Err(error));
        }
        self.job = None;
    }
}

/// A migration lies between this node's program and the job's, and nothing applies it to requests.
fn check_versions(plan: &Plan, task: TaskId, operation: &Operation) -> Result<()> {
    let running = plan.operator(task);
    let (state, input) = Migration::versions(plan.graph.migrations.get(&running.name));
    let differs = match operation {
        Operation::End | Operation::Acknowledge(_) => false,
        Operation::Handle(..) | Operation::Push(_) | Operation::Read(Read::Output { .. }) => {
            input != running.input_version
        }
        Operation::Read(_) => state != running.state_version,
    };
    if differs {
        let (ours, theirs) = (plan.version(), plan.shape.program);
        fail!(
            Incompatible,
            "this node has version {ours} of the program and the job runs {theirs}, with other types; ask another node"
        );
    }
    Ok(())
}

const UNKNOWN: &str = "the outcome is unknown";

fn timed_out(operation: &Operation, span: Duration) -> Error {
    let message = match operation {
        Operation::Read(_) => format!("no answer came within {span:?}"),
        _ => format!("{UNKNOWN}: no answer came within {span:?}"),
    };
    Error::new(ErrorKind::Timeout, message)
}
