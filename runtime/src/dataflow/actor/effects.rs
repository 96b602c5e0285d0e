//! Effects that have no result yet. Every replica knows which they are, and the primary makes the attempts.
//!
//! A result enters through the task's backlog. So it is recorded once, and a standby that computes is sent it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures::future::{AbortHandle, BoxFuture, abortable};
use standfast_replication::{Bug, EntryIndex, Time};

use super::mail::{Address, Content, Mail, Name, StepId};
use crate::base::codec::{self, Encoded};
use crate::base::config::Poison;
use crate::base::data::Part;
use crate::base::error::{Error, ErrorKind, contain_async, excerpt};
use crate::base::failure::Failure;
use crate::base::meter::{Ending, RequestMeter};
use crate::base::time::Timestamp;
use crate::dataflow::flow::{Chunk, Element};
use crate::dataflow::logic::{CallResult, IoContext, Setup};
use crate::dataflow::operator::{AsyncCall, AsyncOptions, RetryPolicy};
use crate::dataflow::state::{AnyTable, ByKey, Table};

/// Of one name, so that an outage of one system holds no other effect up.
const MOST_AT_ONCE: usize = 256;
/// The application hears of failures no more often than this.
const REPORT_PERIOD: Duration = Duration::from_millis(250);

pub(super) type EffectId = (Address, StepId);
type Returned = (EffectId, u32, Result<Encoded, Failure>);

/// An attempt under way. Dropping this ends it, and frees its place in its lane.
struct UnderWay {
    handle: AbortHandle,
    since: Time,
    #[expect(dead_code, reason = "it is counted")]
    place: Arc<()>,
}

impl Drop for UnderWay {
    fn drop(&mut self) {
        self.handle.abort();
    }
}

struct Effect {
    name: Name,
    attempts: u32,
    under_way: Option<UnderWay>,
    /// When the attempt is given up, or the next may begin.
    due: Option<Time>,
    error: Option<String>,
}

/// The effects of one name that may begin, and a count of those that have.
#[derive(Default)]
struct Lane {
    ready: VecDeque<EffectId>,
    places: Arc<()>,
}

pub(super) struct Effects {
    pending: Table<EffectId, Name, ByKey>,
    job: u64,
    policy: RetryPolicy,
    meter: (Arc<str>, Arc<RequestMeter>),
    /// The rest is only on a primary, from when this is set.
    is_leading: bool,
    known: BTreeMap<EffectId, Effect>,
    new: Vec<EffectId>,
    uncommitted: VecDeque<(EntryIndex, EffectId)>,
    lanes: BTreeMap<Name, Lane>,
    deadlines: BTreeSet<(Time, EffectId)>,
    returned: Vec<Returned>,
    next_report: Time,
    /// The instances whose handlers could not be run again, to make an attempt.
    pub(super) misfits: Vec<Address>,
}

impl Effects {
    #[inline]
    pub(super) fn new(setup: &Setup<'_>) -> Self {
        let (is_leading, known, new, uncommitted, lanes, deadlines, returned, next_report) =
            Default::default();
        let pending = Table::by_key("#effects", |id: &EffectId| id.0.group());
        let policy = RetryPolicy::new(&AsyncOptions::<(), ()>::new(), Poison::Fail);
        Self {
            pending,
            job: setup.job,
            policy,
            meter: (setup.name.into(), setup.effect_meter.clone()),
            is_leading,
            known,
            new,
            uncommitted,
            lanes,
            deadlines,
            returned,
            next_report,
            misfits: Vec::new(),
        }
    }

    #[inline]
    pub(super) fn table(&mut self) -> &mut dyn AnyTable {
        &mut self.pending
    }

    pub(super) fn add(&mut self, id: EffectId, name: Name) {
        self.pending.insert(&id, name.clone());
        if self.is_leading {
            self.learn(id, name);
        }
    }

    fn learn(&mut self, id: EffectId, name: Name) {
        self.known.insert(
            id.clone(),
            Effect { name, attempts: 0, under_way: None, due: None, error: None },
        );
        self.new.push(id);
    }

    pub(super) fn remove(&mut self, id: &EffectId) {
        self.pending.remove(id);
        self.set_due(id, None);
        self.known.remove(id);
    }

    fn set_due(&mut self, id: &EffectId, due: Option<Time>) {
        let Some(effect) = self.known.get_mut(id) else { return };
        if let Some(old) = std::mem::replace(&mut effect.due, due) {
            self.deadlines.remove(&(old, id.clone()));
        }
        self.deadlines.extend(due.map(|due| (due, id.clone())));
    }

    pub(super) fn name(&self, id: &EffectId) -> Name {
        self.known.get(id).map_or(Name::EMPTY, |effect| effect.name.clone())
    }

    /// How many attempts there have been here, and why the last failed.
    pub(super) fn trouble(&self, id: &EffectId) -> Option<(u32, &str)> {
        let effect = self.known.get(id)?;
        Some((effect.attempts, effect.error.as_deref()?))
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.deadlines.first().map(|deadline| deadline.0)
    }

    pub(super) fn take_result(&mut self, result: CallResult) {
        self.returned.extend(result.downcast::<Option<Returned>>().ok().and_then(|it| *it));
    }

    fn call(&self, id: &EffectId, attempt: u32) -> AsyncCall {
        AsyncCall::new([id.1, codec::digest(&(self.job, &id.0))], attempt)
    }

    /// Takes in what has returned. Returns the attempts to [`Self::launch`] now.
    pub(super) fn drive(&mut self, io: &mut IoContext<'_>) -> Vec<(EffectId, AsyncCall)> {
        if !std::mem::replace(&mut self.is_leading, true) {
            let mut inherited = Vec::new();
            self.pending.each_row(|id, name| inherited.push((id.clone(), name.clone())));
            inherited.sort();
            for (id, name) in inherited {
                self.learn(id, name);
            }
        }
        let entry =
            if Bug::EffectBeforeCommit.is_planted() { EntryIndex(0) } else { io.last_change };
        self.uncommitted.extend(self.new.drain(..).map(|id| (entry, id)));
        while let Some((_, id)) = self.uncommitted.pop_front_if(|it| it.0 <= io.committed) {
            self.make_ready(id);
        }
        while let Some((_, id)) = self.deadlines.first().filter(|it| it.0 <= io.now).cloned() {
            self.set_due(&id, None);
            match self.known.get(&id).filter(|it| it.under_way.is_some()) {
                Some(slow) => self.returned.push((
                    id,
                    slow.attempts,
                    Err(Failure::transient("it took too long")),
                )),
                None => self.make_ready(id),
            }
        }
        let returned = std::mem::take(&mut self.returned).into_iter();
        let mut results: Vec<_> =
            returned.filter_map(|returned| self.settle(returned, io)).collect();
        results.extend(
            self.misfits
                .drain(..)
                .map(|to| Element::Record(Mail { to, content: Content::Check }, Timestamp::MIN)),
        );
        if !results.is_empty() {
            io.backlog.receive(io.backlog.queue().end(), Chunk::of(results));
            io.requests.changed = true;
        }
        let mut ready = Vec::new();
        for lane in self.lanes.values_mut() {
            let free = (MOST_AT_ONCE + 1).saturating_sub(Arc::strong_count(&lane.places));
            let waiting = std::iter::from_fn(|| lane.ready.pop_front());
            ready.extend(
                waiting.filter_map(|id| Some((self.known.get(&id)?.attempts + 1, id))).take(free),
            );
        }
        ready.into_iter().map(|(attempt, id)| (id.clone(), self.call(&id, attempt))).collect()
    }

    fn make_ready(&mut self, id: EffectId) {
        if let Some(effect) = self.known.get(&id) {
            self.lanes.entry(effect.name.clone()).or_default().ready.push_back(id);
        }
    }

    /// The result to record, unless there is to be another attempt.
    fn settle(
        &mut self,
        (id, attempt, result): Returned,
        io: &mut IoContext<'_>,
    ) -> Option<Element<Mail>> {
        let effect = self.known.get_mut(&id).filter(|it| it.attempts == attempt)?;
        let took = io.now - effect.under_way.take()?.since;
        let ending = match &result {
            Ok(_) => Ending::Ok,
            Err(failure) if failure.is_fatal() => Ending::Failed,
            Err(_) => Ending::Retried,
        };
        self.meter.1.note_effect(self.meter.0.clone(), effect.name.to_string(), ending, took);
        let describe = |failure: &Failure| {
            format!("the effect `{}` failed: {}", effect.name, excerpt(&failure.to_string(), 1000))
        };
        let outcome = match result {
            Ok(result) => Ok(result),
            Err(failure) if failure.is_fatal() => {
                Err(Box::new(Error::new(ErrorKind::Connector, describe(&failure))))
            }
            Err(failure) => {
                if io.now >= self.next_report {
                    self.next_report = io.now + REPORT_PERIOD;
                    io.requests.retries.push(describe(&failure));
                }
                effect.error = Some(excerpt(&failure.to_string(), 200));
                self.set_due(&id, Some(io.now + self.policy.wait_after(self.call(&id, attempt))));
                return None;
            }
        };
        self.set_due(&id, None);
        Some(Element::Record(
            Mail { to: id.0, content: Content::Outcome(id.1, outcome) },
            Timestamp::MIN,
        ))
    }

    pub(super) fn launch(
        &mut self,
        id: EffectId,
        attempt: BoxFuture<'static, Result<Encoded, Failure>>,
        io: &mut IoContext<'_>,
    ) {
        self.set_due(&id, self.policy.attempt_timeout.map(|span| io.now + span));
        let Some(effect) = self.known.get_mut(&id) else { return };
        let (attempt, handle) = abortable(attempt);
        effect.attempts += 1;
        effect.under_way = self.lanes.get(&effect.name).map(|lane| UnderWay {
            handle,
            since: io.now,
            place: lane.places.clone(),
        });
        let number = effect.attempts;
        io.requests.call(async move {
            let panicked = |panic| Ok(Err(Failure::fatal(format_args!("it panicked: {panic}"))));
            let result = contain_async(attempt).await.unwrap_or_else(panicked);
            result.ok().map(|result| -> Returned { (id, number, result) })
        });
    }

    pub(super) fn adopt(&mut self, old: Self, part: Part) {
        self.pending.adopt(old.pending, part);
    }
}
