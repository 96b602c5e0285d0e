//! A replica: one copy of a task, as a pure state machine.
//!
//! It takes [`ReplicaInput`]s, does a bounded amount of work when asked to, and leaves [`ReplicaEffects`]. It
//! reads no clock and does no I/O, so actix and the simulator drive the very same code. Every
//! replica starts as a follower, and becomes the primary when the job record says so.

mod deployment;
mod handover;
mod inheriting;
mod loading;
mod logging;
mod message;
mod primary;
mod requests;
mod restoring;
mod standby;

use std::sync::Arc;

use standfast_replication::{
    Bug, Cause, CheckpointId, Entries, EntryIndex, Fence, JobRecord, Probe, Protection, ReplicaId,
    TaskId, TaskRecord, Time,
};

pub use self::deployment::Deployment;
use self::handover::Giver;
pub(crate) use self::handover::Handover;
use self::loading::{Loaded, Loader};
use self::logging::LogWriter;
pub use self::message::{Call, Envelope, Message, Notification, ReplicaEffects};
use self::primary::Primary;
pub(crate) use self::primary::{Blocker, Vitals};
use self::requests::WaitingRequests;
use self::standby::Standby;
use crate::base::config::Config;
use crate::base::error::{Caught, Error, ErrorKind, Result, contain, contain_async};
use crate::base::event::TaskName;
use crate::dataflow::logic::{CallResult, Counters};
use crate::dataflow::request::Request;
use crate::dataflow::shape::TaskLayout;
use crate::engine::store::Journal;
use crate::engine::task::{Entry, Pace, Task};

/// The outcome of a [`Call`].
pub struct ReplicaReply(Result<Returned, Caught>);

enum Returned {
    Loaded(Result<Option<Box<Loaded>>>),
    Logic(CallResult),
    Journaled(Result<Option<(Journal, EntryIndex)>>),
    /// The bytes that were added to the node's log.
    Logged(Result<Option<usize>>),
    Written(CheckpointId, File, Result<u64>),
    /// Whether the registry still has this primary.
    Fenced(Result<bool>),
}

/// Which file a write was for.
#[derive(Clone, Copy, Debug)]
enum File {
    Rows,
    InFlight,
}

impl std::fmt::Debug for ReplicaReply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Reply")
    }
}

/// Something that happened to a replica.
#[derive(Debug)]
pub enum ReplicaInput {
    /// A job record.
    Record(Arc<JobRecord>),
    /// A message from another replica.
    Message(Envelope<Message>),
    /// A call returned.
    Reply(ReplicaReply),
    /// Messages to or from this replica, or else the supervisor, may have been lost.
    Reconnected(Option<ReplicaId>),
    /// The application asks something.
    Request(Request),
    /// An injected fault.
    Panic,
}

/// What one call of [`Replica::work`] came to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Worked {
    /// The units of work done, by which the driver fits the stride to its time budget.
    pub units: u64,
    /// Whether to call again without waiting for an input.
    pub busy: bool,
    /// When to call again at the latest.
    pub deadline: Option<Time>,
}

impl Worked {
    fn busy(busy: bool) -> Self {
        Self { busy, ..Self::default() }
    }

    /// Nothing to do before `deadline`. One that has passed is none.
    fn until(deadline: Option<Time>, now: Time) -> Self {
        Self { deadline: deadline.filter(|&at| at > now), ..Self::default() }
    }

    fn merge(self, other: Self) -> Self {
        let deadline = self.deadline.into_iter().chain(other.deadline).min();
        Self { units: self.units + other.units, busy: self.busy || other.busy, deadline }
    }
}

/// Why a replica stops.
enum Stop {
    /// Another replica can carry on.
    Crash(Cause),
    /// None could.
    Fail(Error),
    /// One of its calls did not return.
    Unwound(Caught),
}

impl Stop {
    fn diverged() -> Self {
        let reason = "it computed other output than its primary did; in this mode an operator must be \
                      deterministic, and take time and randomness from its context";
        Self::Crash(Cause::Diverged(reason.to_owned()))
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Fail(error)
    }
}

/// Who a replica is, what it knows of the job, and what it wants done.
struct ReplicaContext {
    me: ReplicaId,
    task: TaskId,
    /// Whether it has no state while it follows. That does not change with the task's mode.
    is_keeper: bool,
    deployment: Arc<Deployment>,
    record: Arc<JobRecord>,
    now: Time,
    requests: WaitingRequests,
    /// Present if it writes a journal to its node's disk.
    writer: Option<LogWriter>,
    effects: ReplicaEffects,
}

impl ReplicaContext {
    fn own(&self) -> &TaskRecord {
        &self.record.tasks[self.task.0]
    }

    fn protection(&self) -> Protection {
        self.own().protection()
    }

    fn layout(&self) -> &TaskLayout {
        self.deployment.plan.task(self.task)
    }

    /// Whether enough followers are in sync for the task to go on.
    fn is_quorate(&self) -> bool {
        let own = self.own();
        // A listed copy of the journal must have all that is released.
        own.copies.iter().all(|copy| own.writes(copy))
            && (!self.lacks_followers() || self.record.holds_output)
    }

    /// Hands the writer, if there is one, what is new in `tail`, and starts its next write.
    fn log(&mut self, fence: Fence, tail: (&Entries<Entry>, EntryIndex)) -> Worked {
        let Some(mut writer) = self.writer.take() else { return Worked::default() };
        writer.follow(fence, tail, self.me);
        let deadline = writer.write(self);
        self.writer = Some(writer);
        Worked::until(deadline, self.now)
    }

    fn lacks_followers(&self) -> bool {
        let own = self.own();
        let lacks_disk = self.record.needs_two_disks && own.is_on_disks() && own.in_sync.is_empty();
        let lacks_disk = lacks_disk && !Bug::AnswerFromOneDisk.is_planted();
        let has_unwritten = own.copies.iter().any(|copy| !own.writes(copy));
        lacks_disk
            || has_unwritten
            || (self.protection().has_followers()
                && self.own().in_sync.len() < self.config().min_in_sync)
    }

    /// Shows the node's log the job record. Where all replicas share a disk, one writes from its promotion on.
    fn meet_log(&mut self) {
        if let Some(log) = self.deployment.store.log() {
            log.take_record(self.deployment.job, &self.record);
            self.writer = self.writer.take().or_else(|| LogWriter::new(self));
        }
    }

    fn config(&self) -> &Config {
        &self.deployment.plan.config
    }

    fn fence(&self) -> Fence {
        self.record.fence(self.task)
    }

    fn is_primary(&self) -> bool {
        self.own().primary.replica == self.me
    }

    fn envelope<T>(&self, body: T) -> Envelope<T> {
        Envelope { from: self.me, task: self.task, fence: self.fence(), body }
    }

    fn send(&mut self, to: ReplicaId, message: Message) {
        self.effects.messages.push((to, self.envelope(message)));
    }

    fn notify(&mut self, notification: Notification) {
        self.effects.notifications.push(self.envelope(notification));
    }

    fn call(&mut self, blocking: bool, call: impl Future<Output = Returned> + Send + 'static) {
        let future = Box::pin(async move { ReplicaReply(contain_async(call).await) });
        self.effects.calls.push(Call { blocking, is_urgent: false, future });
    }

    fn call_urgently(&mut self, call: impl Future<Output = Returned> + Send + 'static) {
        let future = Box::pin(async move { ReplicaReply(contain_async(call).await) });
        self.effects.calls.push(Call { blocking: true, is_urgent: true, future });
    }

    /// Whether `task` has to remember so many deletions that it must wait for a checkpoint. None would help while it does so for a joiner.
    fn is_burdened(&self, task: &Task) -> bool {
        task.tombstones > self.config().most_tombstones()
            && self.horizon() == self.record.latest_own().unwrap_or_default()
    }

    /// The checkpoint before whose cut deleted rows need no longer be remembered. A standby that
    /// joins from an older one still has to hear of them.
    fn horizon(&self) -> CheckpointId {
        let joiners = self.own().joining.iter().filter_map(|joiner| joiner.from);
        joiners.chain(self.record.latest_own()).min().unwrap_or_default()
    }
}

enum ReplicaRole {
    Following(Standby),
    Leading(Box<Primary>),
    /// It does nothing more, but repeats why to each new supervisor.
    Gone(Option<Notification>),
}

/// One copy of a task.
pub struct Replica {
    cx: ReplicaContext,
    role: ReplicaRole,
    loader: Loader,
    giver: Giver,
    /// Absent until it is loaded, which a keeper leaves until it is promoted.
    task: Option<Box<Task>>,
    seed: u64,
}

impl std::fmt::Debug for Replica {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Replica").field("id", &self.cx.me).finish_non_exhaustive()
    }
}

impl Replica {
    /// The replica that `record` names `me`. All its randomness comes from `seed`.
    pub fn new(
        me: ReplicaId,
        task: TaskId,
        deployment: Arc<Deployment>,
        record: Arc<JobRecord>,
        seed: u64,
    ) -> Self {
        let own = &record.tasks[task.0];
        let spec = if own.joiner(me).is_some() { own.joiners_spec() } else { own.spec };
        let mut cx = ReplicaContext {
            me,
            task,
            is_keeper: spec.protection().has_keepers(),
            deployment,
            record,
            now: Time(0),
            requests: WaitingRequests::default(),
            writer: None,
            effects: ReplicaEffects::default(),
        };
        cx.meet_log();
        let role = ReplicaRole::Following(Standby::new(&mut cx));
        Self { loader: Loader::new(&cx), giver: Giver::default(), cx, role, task: None, seed }
    }

    /// What the replica wants done. The driver drains this after each call.
    pub fn effects(&mut self) -> &mut ReplicaEffects {
        &mut self.cx.effects
    }

    /// Who it is.
    pub fn id(&self) -> ReplicaId {
        self.cx.me
    }

    /// The task that it is a copy of.
    pub fn name(&self) -> TaskName {
        self.cx.deployment.plan.name(self.cx.task)
    }

    /// Its task's record counts as far as they are committed, if it is the primary.
    pub fn counters(&self) -> Option<(TaskId, Fence, Counters)> {
        let ReplicaRole::Leading(primary) = &self.role else { return None };
        Some((self.cx.task, self.cx.fence(), primary.counters()?))
    }

    /// Whether it is a primary that may not take input.
    pub(crate) fn is_blocked(&self) -> bool {
        let (ReplicaRole::Leading(primary), Some(task)) = (&self.role, &self.task) else {
            return false;
        };
        primary.blocker(task, &self.cx).is_some()
    }

    /// A reading of its condition, if it is the primary.
    pub(crate) fn vitals(&mut self) -> Option<(TaskId, Vitals)> {
        let ReplicaRole::Leading(primary) = &mut self.role else { return None };
        Some((self.cx.task, primary.vitals(self.task.as_mut()?, &self.cx)?))
    }

    /// Checks that all its state would survive being stored.
    pub fn audit(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        if let (Some(task), ReplicaRole::Leading(_)) = (&mut self.task, &self.role) {
            task.logic.each_table(|table| {
                let rows = table.rows_in_memory().filter(|_| outcome.is_ok());
                if let Some(rows) = rows {
                    outcome = rows.check_round_trip();
                }
            });
        }
        outcome
    }

    /// Takes an input. This is quick; call [`Self::work`] afterwards.
    pub fn handle(&mut self, input: ReplicaInput, now: Time) {
        self.guard(now, |replica| replica.take(input));
    }

    /// Does a bounded amount of work.
    pub fn work(&mut self, now: Time, pace: Pace<'_>) -> Worked {
        self.guard(now, |replica| replica.step(pace)).unwrap_or_default()
    }

    /// How many channels its task has.
    pub(crate) fn channels(&self) -> usize {
        self.cx.layout().inputs.len() + self.cx.layout().outputs.len()
    }

    pub(crate) fn is_checkpointing(&self) -> bool {
        self.cx.record.pending.is_some()
    }

    /// Runs `body`, which may run user code. If it fails, the state is never touched again.
    fn guard<R>(
        &mut self,
        now: Time,
        body: impl FnOnce(&mut Self) -> Result<R, Stop>,
    ) -> Option<R> {
        self.cx.now = now;
        let mut outcome = contain(|| body(self));
        if let Some(fault) = self.task.as_ref().and_then(|task| task.fault()).cloned()
            && !matches!(self.role, ReplicaRole::Gone(_))
            && !Bug::IgnoreFailedRead.is_planted()
        {
            Probe::DiskFailed.hit();
            self.cx.effects = ReplicaEffects::default();
            outcome = Ok(Err(match fault.kind() {
                ErrorKind::Store => Stop::Crash(Cause::Broken(fault.to_string())),
                _ => Stop::Fail(fault),
            }));
        }
        let last_words = match outcome {
            Ok(Ok(value)) => return Some(value),
            Err(caught) | Ok(Err(Stop::Unwound(caught))) => match caught.users() {
                Ok(message) => Notification::Crashed(Cause::Panicked(message)),
                Err(bug) => Notification::Failed(bug),
            },
            Ok(Err(Stop::Crash(cause))) => Notification::Crashed(cause),
            Ok(Err(Stop::Fail(error))) if self.cx.is_primary() => Notification::Failed(error),
            Ok(Err(Stop::Fail(error))) => Notification::Crashed(Cause::Broken(error.to_string())),
        };
        self.cx.notify(last_words.clone());
        self.role = ReplicaRole::Gone(Some(last_words));
        None
    }

    fn take(&mut self, input: ReplicaInput) -> Result<(), Stop> {
        let (cx, task) = (&mut self.cx, self.task.as_deref_mut());
        match (input, &mut self.role, task) {
            (ReplicaInput::Record(record), ..) => self.take_record(record),
            (ReplicaInput::Reconnected(None), ReplicaRole::Gone(Some(last_words)), _) => {
                cx.notify(last_words.clone());
            }
            (_, ReplicaRole::Gone(_), _) => {}
            (ReplicaInput::Request(request), ..) => cx.requests.add(request, cx.now),
            (ReplicaInput::Panic, ..) => std::panic::resume_unwind(Box::new("an injected fault")),
            (ReplicaInput::Reply(ReplicaReply(Err(caught))), ..) => {
                return Err(Stop::Unwound(caught));
            }
            (ReplicaInput::Reply(ReplicaReply(Ok(Returned::Loaded(loaded)))), ..) => {
                self.take_loaded(loaded)?
            }
            (ReplicaInput::Reply(ReplicaReply(Ok(Returned::Logged(outcome)))), ..) => {
                if let Some(mut writer) = cx.writer.take() {
                    writer.written(outcome, cx)?;
                    cx.writer = Some(writer);
                }
            }
            (input, ReplicaRole::Following(standby), task) => standby.take(input, task, cx)?,
            (input, ReplicaRole::Leading(primary), Some(task)) => primary.take(input, task, cx)?,
            (_, ReplicaRole::Leading(_), None) => {}
        }
        Ok(())
    }

    fn take_record(&mut self, record: Arc<JobRecord>) {
        let cx = &mut self.cx;
        if !record.supersedes(&cx.record) {
            return;
        }
        let named =
            record.generation == cx.record.generation && record.tasks[cx.task.0].names(cx.me);
        if !named {
            self.role = ReplicaRole::Gone(None);
            return;
        }
        let old = std::mem::replace(&mut cx.record, record);
        cx.meet_log();
        match (&mut self.role, &mut self.task) {
            (ReplicaRole::Following(standby), _) => standby.take_record(&old, cx),
            (ReplicaRole::Leading(primary), Some(task)) => primary.take_record(&old, task, cx),
            (ReplicaRole::Gone(Some(last_words)), _) if old.term != cx.record.term => {
                cx.notify(last_words.clone());
            }
            _ => {}
        }
    }

    fn take_loaded(&mut self, loaded: Result<Option<Box<Loaded>>>) -> Result<(), Stop> {
        let Some(loaded) = self.loader.finish(loaded, &mut self.cx)? else { return Ok(()) };
        let Loaded { task, resumed } = *loaded;
        let task = self.task.insert(task);
        match (resumed, &mut self.role) {
            (Some(resumed), role) => {
                let primary = Primary::resumed(resumed, task, &mut self.cx, self.seed);
                *role = ReplicaRole::Leading(Box::new(primary));
            }
            (None, ReplicaRole::Following(standby)) => standby.greet(true, &mut self.cx),
            (None, _) => {}
        }
        Ok(())
    }

    fn step(&mut self, pace: Pace<'_>) -> Result<Worked, Stop> {
        let cx = &mut self.cx;
        if self.task.is_none() && !matches!(self.role, ReplicaRole::Gone(_)) {
            self.loader.start(cx);
        }
        if let Some(task) = self.task.as_deref_mut().filter(|_| cx.is_primary()) {
            self.role = match std::mem::replace(&mut self.role, ReplicaRole::Gone(None)) {
                ReplicaRole::Following(standby) => ReplicaRole::Leading(Box::new(
                    Primary::promoted(standby.into_log(cx), task, cx, self.seed),
                )),
                role => role,
            };
        }
        let mut worked = match (&mut self.role, self.task.as_deref_mut()) {
            (ReplicaRole::Following(standby), task) => standby.work(task, cx, pace)?,
            (ReplicaRole::Leading(primary), Some(task)) => primary.work(task, cx, pace)?,
            _ => return Ok(Worked::default()),
        };
        if let Some(task) = &mut self.task {
            if let Some(mut writer) = cx.writer.take() {
                writer.cover(task, cx);
                cx.writer = Some(writer);
            }
            worked.busy |= task.tidy(cx.horizon());
            worked.busy |= self.giver.work(task, &cx.deployment.handover, (&cx.record, cx.me));
        }
        worked.deadline = worked.deadline.or(self.loader.deadline(cx.now));
        Ok(worked)
    }
}
