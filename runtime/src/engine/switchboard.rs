//! The application's side of its questions, as a pure state machine. Each process has one.
//!
//! A question goes straight to the primary that has its key, by the latest job record. It is sent
//! again whenever it or its answer may have been lost, and the task tells a copy from a new one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use standfast_replication::{HostId, JobRecord, ReplicaId, TaskId, Time};

use crate::base::codec::Packet;
use crate::base::error::{Error, ErrorKind, Result, fail};
use crate::dataflow::graph::Plan;
use crate::dataflow::migration::Migration;
use crate::dataflow::question::{Caller, Errand, Question, Read, Response, Wish};

/// Whoever waits for an outcome.
pub trait Asker {
    /// Whether it has stopped waiting.
    fn is_gone(&self) -> bool;

    /// Is told what its answer weighs, just before it gets the outcome.
    fn weigh(&mut self, _bytes: usize) {}
}

struct Open<A> {
    operator: Arc<str>,
    errand: Errand,
    /// When to give up, and after how long that is.
    limit: Option<(Time, Duration)>,
    /// When to look at it again.
    due: Time,
    sent_to: Option<ReplicaId>,
    /// A wish that is repeated for a new generation has none.
    asker: Option<A>,
}

/// What a switchboard wants done.
#[derive(Debug)]
pub struct SwitchboardEffects<A> {
    /// Questions to send.
    pub questions: Vec<(ReplicaId, Question)>,
    /// Outcomes to hand over.
    pub outcomes: Vec<(A, Result<Packet>)>,
}

/// The questions of one process that wait for an answer.
pub struct Switchboard<A> {
    caller: Caller,
    /// The longest that a question waits at a replica. One with more time is then sent again.
    patience: Duration,
    keep_keys: Duration,
    job: Option<(Arc<JobRecord>, Arc<Plan>)>,
    last: u64,
    open: BTreeMap<u64, Open<A>>,
    due: BTreeSet<(Time, u64)>,
    /// The open questions that tasks know by their number, for each operator.
    numbered: BTreeMap<Arc<str>, BTreeSet<u64>>,
    /// The last standing wish that each operator has granted for a key group.
    standing: BTreeMap<(Arc<str>, usize), Wish>,
    effects: SwitchboardEffects<A>,
}

impl<A> std::fmt::Debug for Switchboard<A> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Switchboard").field("open", &self.open.len()).finish_non_exhaustive()
    }
}

impl<A> Default for SwitchboardEffects<A> {
    fn default() -> Self {
        Self { questions: Vec::new(), outcomes: Vec::new() }
    }
}

impl<A: Asker> Switchboard<A> {
    /// One that has yet to hear of the job. `id` must be random.
    pub fn new(id: u64, plan: &Plan) -> Self {
        let (open, due, numbered, standing, effects) = Default::default();
        let (caller, patience) = (Caller { id, host: None }, plan.config.request_timeout);
        let keep_keys = plan.config.keep_request_keys;
        Self {
            caller,
            patience,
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
    pub fn take_effects(&mut self) -> SwitchboardEffects<A> {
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
        (operator, errand): (Arc<str>, Errand),
        timeout: Option<(Time, Duration)>,
        asker: Option<A>,
        now: Time,
    ) {
        self.last += 1;
        if errand.wish.is_numbered(timeout.is_none_or(|(_, span)| span > self.keep_keys / 2)) {
            self.numbered.entry(operator.clone()).or_default().insert(self.last);
        }
        let limit = timeout.map(|(since, span)| (since + span, span));
        let open = Open { operator, errand, limit, due: now, sent_to: None, asker };
        self.open.insert(self.last, open);
        self.send(self.last, now);
    }

    fn primary_for(&self, open: &Open<A>) -> Result<Option<ReplicaId>> {
        let Some((record, plan)) = &self.job else { return Ok(None) };
        let task = plan.owner_of(&open.operator, open.errand.group)?;
        check_versions(plan, task, &open.errand.wish)?;
        Ok(Some(record.tasks[task.0].primary.replica))
    }

    fn send(&mut self, number: u64, now: Time) {
        let primary = match self.open.get(&number).map(|open| self.primary_for(open)) {
            Some(Ok(primary)) => primary,
            Some(Err(error)) => {
                // The generation that it was sent to before may have handled it.
                let is_sent = |open: &Open<A>| {
                    open.sent_to.is_some() && !matches!(open.errand.wish, Wish::Read(_))
                };
                let unknown = |error| Error::new(ErrorKind::Timeout, error).within(UNKNOWN);
                let was_sent = self.open.get(&number).is_some_and(is_sent);
                return self.finish(number, Err(if was_sent { unknown(error) } else { error }));
            }
            None => return,
        };
        let Some(open) = self.open.get_mut(&number) else { return };
        let due = open.limit.map_or(Time(u64::MAX), |(at, _)| at).min(now + self.patience);
        self.due.remove(&(std::mem::replace(&mut open.due, due), number));
        self.due.insert((due, number));
        open.sent_to = primary;
        let numbers = self.numbered.get(&open.operator).filter(|all| all.contains(&number));
        let floor = numbers.and_then(BTreeSet::first).copied();
        let (caller, wish, room) = (self.caller, open.errand.wish.clone(), open.errand.room);
        let is_foreign =
            self.job.as_ref().is_some_and(|(_, plan)| plan.version() != plan.shape.program);
        let question =
            Question { caller, number, floor, patience: due - now, wish, room, is_foreign };
        self.effects.questions.extend(primary.map(|primary| (primary, question)));
    }

    fn finish(&mut self, number: u64, outcome: Result<Packet>) {
        let Some(Open { operator, errand, due, asker, .. }) = self.open.remove(&number) else {
            return;
        };
        self.due.remove(&(due, number));
        self.numbered.get_mut(&operator).map(|numbers| numbers.remove(&number));
        let outcome = outcome.map_err(|error| error.in_operator(&operator));
        if let Some(asker) = asker {
            if outcome.is_ok() && errand.wish.is_standing() {
                self.standing.insert((operator, errand.group), errand.wish);
            }
            self.effects.outcomes.push((asker, outcome));
        }
    }

    /// Takes a primary's answer. One to a question that is no longer open is dropped.
    pub fn hear(&mut self, response: Response) {
        if response.caller == self.caller.id {
            if let Some(Open { asker: Some(asker), .. }) = self.open.get_mut(&response.number) {
                asker.weigh(response.bytes);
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
        (self.caller.host, self.patience) = (host, job.1.config.request_timeout);
        self.keep_keys = job.1.config.keep_request_keys;
        self.job = Some(job);
        self.send_each(|this, open| this.primary_for(open).ok() != Some(open.sent_to), now);
        for ((operator, group), wish) in
            if is_reborn { self.standing.clone() } else { BTreeMap::new() }
        {
            self.ask((operator, Errand::new(group, wish)), None, None, now);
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

    /// Gives up on the questions that have had their time.
    pub fn poll(&mut self, now: Time) {
        while let Some(&(_, number)) = self.due.first().filter(|(due, _)| *due <= now) {
            let open = &self.open[&number];
            match open.limit.filter(|(at, _)| *at <= now) {
                Some((_, span)) => self.finish(number, Err(timed_out(&open.errand.wish, span))),
                None if open.asker.as_ref().is_some_and(A::is_gone) => {
                    self.finish(number, Err(Error::stopped()))
                }
                None => self.send(number, now),
            }
        }
    }

    /// Ends every question, as the job is over for this process.
    pub fn close(&mut self, reason: &Error) {
        while let Some((&number, open)) = self.open.first_key_value() {
            let error = match open.errand.wish {
                Wish::Request(..) => reason.clone().within(UNKNOWN),
                _ => reason.clone(),
            };
            self.finish(number, Err(error));
        }
        self.job = None;
    }
}

/// A migration lies between this node's program and the job's, and nothing applies it to questions.
fn check_versions(plan: &Plan, task: TaskId, wish: &Wish) -> Result<()> {
    let running = plan.operator(task);
    let (state, input) = Migration::versions(plan.graph.migrations.get(&running.name));
    let differs = match wish {
        Wish::End | Wish::Acknowledge(_) => false,
        Wish::Request(..) | Wish::Push(_) | Wish::Read(Read::Output { .. }) => {
            input != running.input_version
        }
        Wish::Read(_) => state != running.state_version,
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

fn timed_out(wish: &Wish, span: Duration) -> Error {
    let message = match wish {
        Wish::Read(_) => format!("no answer came within {span:?}"),
        _ => format!("{UNKNOWN}: no answer came within {span:?}"),
    };
    Error::new(ErrorKind::Timeout, message)
}
