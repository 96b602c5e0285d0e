//! A job's actors, services and operators, worked by hand. `JobHarness` in `standfast-chaos` is made of this.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures::future::BoxFuture;
use standfast_replication::{CheckpointId, EntryForm, Fence, JobRecord, TaskId, Time};

use super::{Pace, Task};
use crate::base::codec::Packet;
use crate::base::data::Data;
use crate::base::error::{Result, fail};
use crate::base::event::DeadLetter;
use crate::base::sync::Signal;
use crate::base::time::Timestamp;
use crate::dataflow::flow::Chunk;
use crate::dataflow::graph::{Asked, Plan};
use crate::dataflow::logic::{ActorSnapshot, CallResult, IoRequests, PrimaryView, Served};
use crate::dataflow::request::{Caller, NewRequest, Operation, Read, Request};
use crate::dataflow::shape::Role;

/// Handlers that are still at work after so many rounds at one instant would never rest.
const MOST_ROUNDS: usize = 100_000;

/// All tasks of a job that need nothing from outside, joined by their channels.
pub struct JobRig {
    plan: Arc<Plan>,
    tasks: BTreeMap<TaskId, Task>,
    calls: Vec<(TaskId, BoxFuture<'static, CallResult>)>,
    /// The requests that have no answer, by number, each with whether its task has it.
    open: BTreeMap<u64, (TaskId, Request, bool)>,
    numbered: u64,
    turns: u64,
    /// The outcomes of requests, by number.
    pub answers: Vec<(u64, Result<Packet>)>,
    /// The messages and records that were given up.
    pub dead_letters: Vec<DeadLetter>,
    /// What has come to each operator that does not run here.
    outputs: BTreeMap<String, Vec<Chunk>>,
}

impl std::fmt::Debug for JobRig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("JobRig").finish_non_exhaustive()
    }
}

impl JobRig {
    /// Tasks that have done nothing.
    pub fn new(plan: Plan) -> Self {
        let plan = Arc::new(plan);
        let runs = |&id: &TaskId| {
            matches!(plan.operator(id).role, Role::Operator | Role::Relay)
                && plan.head(id).asked != Some(Asked::Output)
        };
        let ids = (0..plan.layout.tasks.len()).map(TaskId).filter(runs);
        let tasks = ids.map(|id| (id, Task::new(plan.clone(), id, 0))).collect();
        let (calls, open, numbered, turns, answers, dead_letters, outputs) = Default::default();
        Self { plan, tasks, calls, open, numbered, turns, answers, dead_letters, outputs }
    }

    /// Takes a request for `operator`, and returns its number.
    pub fn ask(
        &mut self,
        operator: &str,
        NewRequest { group, operation, trace, .. }: NewRequest,
    ) -> Result<u64> {
        let (task, caller) = (self.plan.owner_of(operator, group)?, Caller { id: 0, host: None });
        self.numbered += 1;
        let (number, floor, timeout) = (self.numbered, Some(0), Duration::MAX);
        let request = Request {
            caller,
            number,
            floor,
            timeout,
            operation,
            room: None,
            is_foreign: false,
            trace,
            awaited: None,
        };
        self.open.insert(number, (task, request, false));
        Ok(number)
    }

    /// Does all the work there is at `now`.
    pub fn work(&mut self, now: Timestamp) -> Result<()> {
        for _ in 0..MOST_ROUNDS {
            let mut has_worked = self.poll_calls();
            for id in Vec::from_iter(self.tasks.keys().copied()) {
                has_worked |= self.turn(id, now.to_time())?;
                has_worked |= self.pass_on(id);
            }
            if !has_worked {
                return Ok(());
            }
        }
        fail!(Timeout, "the actors go on sending each other messages, while no time passes")
    }

    fn poll_calls(&mut self) -> bool {
        let before = self.calls.len();
        self.calls.retain_mut(|(id, call)| {
            let Poll::Ready(result) = call.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            else {
                return true;
            };
            if let Some(task) = self.tasks.get_mut(id) {
                task.logic.take_result(result);
            }
            false
        });
        self.calls.len() < before
    }

    fn turn(&mut self, id: TaskId, now: Time) -> Result<bool> {
        let Some(task) = self.tasks.get_mut(&id) else { return Ok(false) };
        let (pace, mut has_worked) =
            (Pace { stride: 1024, piece_rows: 0, signal: &Signal::default() }, false);
        for channel in (0..task.channels.inboxes.len()).rev() {
            self.turns += 1;
            has_worked |=
                task.work(Some(channel), CheckpointId(0), (now, self.turns), false, pace)? > 0;
        }
        self.turns += 1;
        task.begin_serving(now, self.turns);
        let mut outcomes = Vec::new();
        for (_, request, is_parked) in self.open.values_mut().filter(|it| it.0 == id && !it.2) {
            let served = match &request.operation {
                _ if task.is_behind() => Served::Partly,
                Operation::Read(Read::Idle) => task.read_idle(Default::default()),
                Operation::Read(read) => task.read(read, &mut request.awaited),
                _ => task.serve(request, pace.signal)?,
            };
            has_worked |= !matches!(served, Served::NotYet);
            match served {
                Served::Done(outcome) => outcomes.push((request.number, outcome)),
                Served::Later(ticket) => {
                    task.parked.add(ticket, (request.clone(), Time(u64::MAX)), now);
                    *is_parked = true;
                }
                Served::Partly | Served::NotYet => {}
            }
        }
        outcomes.extend(
            task.parked.answered.drain(..).map(|((request, _), outcome)| (request.number, outcome)),
        );
        for (request, _) in task.parked.woken.drain(..) {
            self.open.entry(request.number).and_modify(|open| open.2 = false);
            has_worked = true;
        }
        for (number, outcome) in outcomes {
            self.open.remove(&number);
            self.answers.push((
                number,
                outcome.map_err(|error| error.in_operator(&self.plan.operator(id).name)),
            ));
        }

        let (mut requests, record) =
            (IoRequests::default(), &JobRecord { settled: true, ..JobRecord::default() });
        let (fence, committed) = (Fence::default(), task.cursor.last().next());
        task.drive(PrimaryView {
            now,
            fence,
            record,
            committed,
            frozen: false,
            cutting: false,
            requests: &mut requests,
        })?;
        has_worked |= requests.changed || !requests.calls.is_empty();
        self.calls.extend(requests.calls.into_iter().map(|call| (id, call)));
        self.dead_letters.extend(task.letters.take_untold());
        task.seal(None, None, EntryForm::Nothing)?;
        Ok(has_worked)
    }

    /// Moves the output of a task to its receivers. Returns whether there was any.
    fn pass_on(&mut self, id: TaskId) -> bool {
        let Some(task) = self.tasks.get_mut(&id) else { return false };
        let mut sent = Vec::new();
        for (end, outbox) in self.plan.task(id).outputs.iter().zip(task.channels.outboxes.all_mut())
        {
            sent.extend(outbox.queue().runs().map(|chunk| (*end, chunk)));
            outbox.acknowledge(outbox.queue().end());
        }
        for (end, chunk) in &sent {
            match self.tasks.get_mut(&end.task).map(|it| it.channels.inboxes.get_mut(end.channel)) {
                Some(inbox) => inbox.receive(inbox.queue().end(), chunk.clone()),
                None => self
                    .outputs
                    .entry(self.plan.operator(end.task).name.clone())
                    .or_default()
                    .push(chunk.clone()),
            }
        }
        !sent.is_empty()
    }

    /// When an actor next has something to do.
    pub fn next_due(&mut self) -> Option<Timestamp> {
        self.tasks.values_mut().filter_map(|task| task.logic.acting()?.next_due()).min()
    }

    /// What the instances of each actor wait for.
    pub fn actors(&mut self) -> Vec<(String, ActorSnapshot)> {
        let snapshot = |task: &mut Task| {
            Some((
                self.plan.operator(task.id).name.clone(),
                task.logic.acting()?.snapshot(Timestamp::MAX),
            ))
        };
        self.tasks.values_mut().filter_map(snapshot).collect()
    }

    /// Takes the records that have come to the sink `name`.
    pub fn take_output<T: Data>(&mut self, name: &str) -> Result<Vec<T>> {
        self.plan.tasks_of(name)?;
        let mut records = Vec::new();
        for chunk in self.outputs.remove(name).unwrap_or_default() {
            records.extend_from_slice(chunk.stretch::<T>()?.records);
        }
        Ok(records)
    }

    /// Replaces every task with one that is built from its encoded state. Open requests are asked again.
    pub fn restore(&mut self) -> Result<()> {
        self.calls.clear();
        for (.., is_parked) in self.open.values_mut() {
            *is_parked = false;
        }
        self.tasks.values_mut().try_for_each(Task::reload)
    }
}
