//! A job that has started.

use std::fmt;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures::channel::oneshot;
use futures::future::{BoxFuture, Shared, join_all};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use standfast_replication::Intent;
use tokio::sync::{broadcast, mpsc};

use crate::base::config::Config;
use crate::base::data::Data;
use crate::base::error::{Error, Result, fail};
use crate::base::event::{Checkpoint, Event, Report, TaskName};
use crate::dataflow::endpoint::JobGuarantee;
use crate::dataflow::graph::Plan;
use crate::driver::control::Connection;
use crate::driver::monitor::{Board, Snapshot};
use crate::driver::{self, Command, Hook, Launched, Router, Thread};
use crate::engine::coordinator::{Fault, JobRequest};
use crate::engine::store::Store;

/// An input, as a node of a cluster sees it: what was pushed here has to get to its task.
pub(crate) trait Feeder: Send + Sync {
    fn feed(self: Arc<Self>, router: Arc<Router>) -> BoxFuture<'static, ()>;

    /// Takes no more records, and waits until the task has those that it took.
    fn flush(self: Arc<Self>) -> BoxFuture<'static, ()>;

    /// Its name, and how many records the task is not known to have.
    fn unacknowledged(&self) -> (&str, u64);
}

/// A job that has started. It also has the methods of [`Handle`].
///
/// Dropping it abandons the job at once, as if the process had died, and waits for its threads.
#[must_use = "dropping a running job abandons it"]
pub struct Running {
    handle: Handle,
    started: oneshot::Receiver<()>,
    outcome: Shared<oneshot::Receiver<Result<()>>>,
    thread: Option<Thread>,
}

impl Running {
    pub(crate) fn launch(
        plan: Plan,
        hooks: Vec<Hook>,
        mut feeders: Vec<Arc<dyn Feeder>>,
        store: Option<Arc<dyn Store>>,
    ) -> Result<(Self, mpsc::Receiver<Connection>)> {
        feeders.retain(|_| plan.config.clustered().is_some());
        for port in &plan.graph.ports {
            port.configure(&plan.config);
        }
        let Launched { commands, events, board, router, calls, started, outcome, thread } =
            driver::launch(plan, hooks, store)?;
        for feeder in &feeders {
            router.spawn(feeder.clone().feed(router.clone()));
        }
        let handle = Handle(Arc::new(Links { commands, events, board, router, feeders }));
        Ok((Self { handle, started, outcome: outcome.shared(), thread: Some(thread) }, calls))
    }

    pub(crate) async fn started(mut self) -> Result<Self> {
        match (&mut self.started).await {
            Ok(()) => Ok(self),
            Err(_) => self.wait().await.and(Err(Error::stopped())),
        }
    }

    /// A handle that can be cloned and sent elsewhere.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Waits until every input has ended and all output is committed, or until the job is stopped
    /// or fails. Keep reading its outputs meanwhile.
    ///
    /// Cancel-safe, so it can race a signal to stop:
    ///
    /// ```
    /// # use standfast::{Config, Job};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> standfast::Result<()> {
    /// # let job = Job::new("example");
    /// # let (_input, numbers) = job.input::<u64>("numbers");
    /// # numbers.for_each("end", drop);
    /// # let shutdown = async {};
    /// let running = job.start(Config::new()).await?;
    /// let report = tokio::select! {
    ///     ended = running.wait() => ended?,
    ///     () = shutdown => running.stop().await?,
    /// };
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    /// The one that ended the job, each time it is asked. In a cluster it is also an error if
    /// records that were pushed on this node were never acknowledged.
    pub async fn wait(&self) -> Result<Report> {
        self.outcome.clone().await.unwrap_or_else(|_| Err(Error::stopped()))?;
        let mut inputs = self.handle.0.feeders.iter().map(|feeder| feeder.unacknowledged());
        if let Some((name, count)) = inputs.find(|(_, count)| *count > 0) {
            fail!(
                Stopped,
                "the job ended here before `{name}` had acknowledged {count} pushed records"
            );
        }
        Ok(self.report())
    }

    /// Takes a last checkpoint, commits the output that it covers, and ends the job.
    ///
    /// It does not wait for records that are still queued; they are in the checkpoint, or not yet
    /// durable. To process everything, end the inputs and [`wait`](Self::wait).
    ///
    /// In a cluster only this node ends, once it has handed its tasks to the others. The last
    /// node to go takes the last checkpoint.
    ///
    /// Cancelling this abandons the job. [`Handle::request_stop`] and `wait` do not.
    ///
    /// # Errors
    /// The one that ended the job, or [`Timeout`](crate::ErrorKind::Timeout) after
    /// [`Config::stop_timeout`].
    pub async fn stop(self) -> Result<Report> {
        self.request_stop();
        self.wait().await
    }
}

impl Deref for Running {
    type Target = Handle;

    fn deref(&self) -> &Handle {
        &self.handle
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.handle.0.commands.send(Command::Abandon);
        // The main thread gives up on stuck ones well before this.
        let deadline = Instant::now() + Duration::from_secs(3600);
        if let Some(thread) = self.thread.take() {
            thread.join(deadline);
        }
    }
}

impl fmt::Debug for Running {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Running").field(&self.report()).finish()
    }
}

struct Links {
    commands: mpsc::UnboundedSender<Command>,
    events: broadcast::Receiver<Event>,
    board: Arc<Board>,
    router: Arc<Router>,
    feeders: Vec<Arc<dyn Feeder>>,
}

/// Watches and steers a running job. It does not keep the job alive.
///
/// Once the job is over, requests fail with [`ErrorKind::Stopped`](crate::ErrorKind::Stopped).
/// One that names no task or operator of the job fails with
/// [`ErrorKind::Request`](crate::ErrorKind::Request). Cancelling a request stops the waiting, but
/// may not stop the request.
///
/// ```
/// # use standfast::{Config, Job, State};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> standfast::Result<()> {
/// # let job = Job::new("example");
/// let (input, words) = job.input::<String>("words");
/// let count = |_, mut count: State<u64>| *count += 1;
/// let mut counted = words.key_by(String::clone).stateful_map("count", count).output("counted");
/// let running = job.start(Config::new()).await?;
/// let handle = running.handle();
///
/// input.send("rust".into()).await?;
/// counted.next().await;
/// handle.switch_over("count").await?;
/// assert_eq!(handle.query::<String, u64>("count", "rust".into()).await?, Some(1));
/// assert_eq!(handle.snapshot().tasks[1].epoch, 2);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Handle(Arc<Links>);

impl Handle {
    fn tell(&self, command: Command) {
        // It fails only when the job is over.
        let _ = self.0.commands.send(command);
    }

    pub(super) async fn ask<T: Data>(&self, request: JobRequest) -> Result<T> {
        self.0.router.ask_coordinator(request).await?.get().cloned()
    }

    /// Begins what [`Running::stop`] does. [`Running::wait`] then gives the outcome.
    pub fn request_stop(&self) {
        self.stop_when_flushed(Intent::Leave);
    }

    /// As [`Self::request_stop`], but in a cluster the job stops on all nodes.
    pub fn request_stop_everywhere(&self) {
        self.stop_when_flushed(Intent::StopAll);
    }

    fn stop_when_flushed(&self, intent: Intent) {
        self.0.board.leave();
        if self.0.feeders.is_empty() {
            return self.tell(Command::Stop(intent));
        }
        let flushed = join_all(self.0.feeders.iter().cloned().map(Feeder::flush));
        let (handle, limit) = (self.clone(), self.0.router.timeout());
        self.0.router.spawn(async move {
            let _ = tokio::time::timeout(limit, flushed).await;
            handle.tell(Command::Stop(intent));
        });
    }

    pub(crate) fn board(&self) -> &Board {
        &self.0.board
    }

    pub(crate) fn router(&self) -> &Arc<Router> {
        &self.0.router
    }

    /// What the job has done so far.
    pub fn report(&self) -> Report {
        self.0.board.report()
    }

    /// What every task is doing, where it runs, and what holds the job up. It asks nothing of the
    /// job, so it answers at once even when that is stuck.
    pub fn snapshot(&self) -> Snapshot {
        self.0.board.snapshot()
    }

    /// What `/livez` answers: whether this process can do its work, whatever ails etcd, the store or other nodes.
    ///
    /// # Errors
    /// Why it should be restarted.
    pub fn check_live(&self) -> Result<(), String> {
        self.0.board.check_live()
    }

    /// What `/readyz` answers: whether this process can get requests answered. After a start that is so only once the
    /// job's standbys are in place, so that the next node may then be restarted.
    ///
    /// # Errors
    /// Why it should be sent no requests.
    pub fn check_ready(&self) -> Result<(), String> {
        self.0.board.check_ready()
    }

    /// Makes this process unready, and waits until it may stop without failing a request. Await it on a signal
    /// to stop, while your server still accepts connections.
    ///
    /// If its readiness is being probed, it waits for [`Config::drain_delay`]. Then it waits for the messages
    /// that are under way, for up to [`Config::request_timeout`].
    pub async fn withdraw(&self) {
        self.0.router.sleep(Some(self.0.board.leave())).await;
        self.0.router.settle().await;
    }

    /// What `/metrics` answers: the job's figures in Prometheus's text format.
    pub fn metrics(&self) -> String {
        self.0.board.to_prometheus()
    }

    /// The events from now on.
    pub fn events(&self) -> Events {
        let events = futures::stream::unfold(self.0.events.resubscribe(), |mut events| async {
            Some((driver::next_event(&mut events).await?, events))
        });
        Events(events.fuse().boxed())
    }

    /// The job's tasks.
    pub async fn tasks(&self) -> Result<Vec<TaskName>> {
        self.ask(JobRequest::Tasks).await
    }

    /// What the job guarantees, and the name of the source, sink or setting that holds it to that.
    pub async fn guarantee(&self) -> Result<JobGuarantee> {
        self.ask(JobRequest::Guarantee).await
    }

    /// Waits until every task is running, with all its standbys in sync.
    pub async fn protected(&self) -> Result<()> {
        self.ask(JobRequest::Protected).await
    }

    /// Waits for a checkpoint that starts after this call, and starts one as soon as it can.
    pub async fn checkpoint(&self) -> Result<Checkpoint> {
        self.ask(JobRequest::Checkpoint(None)).await
    }

    /// Takes a checkpoint that is never cleaned up. Start from it with [`Config::restore_savepoint`].
    pub async fn savepoint(&self, name: &str) -> Result<Checkpoint> {
        self.ask(JobRequest::Checkpoint(Some(name.to_owned()))).await
    }

    /// Goes on under other settings, and returns how long processing paused. In a cluster, any node
    /// may call it, and the settings then hold for all.
    ///
    /// Modes, standbys and the journal change task by task, with no pause. For another parallelism or
    /// other limits, new tasks load the state while the old ones work, and then all pause briefly.
    /// [`Event::Reconfiguring`] says which it is. If the state does not fit, the job runs on as before.
    ///
    /// The store, `state.folder` and `fuse` cannot change, nor in a cluster `state.memory`. `threads`,
    /// `hang_timeout`, `monitor`, the section `cluster`, and what to restore or drop are read only at a start.
    pub async fn reconfigure(&self, config: Config) -> Result<Duration> {
        self.ask(JobRequest::Reconfigure(Box::new(config))).await
    }

    /// Hands a task over to its standby. It fails if the task has no successor at hand.
    pub async fn switch_over(&self, task: impl Into<TaskName>) -> Result<()> {
        self.inject(Fault::Switchover, task.into()).await
    }

    /// Ways to break the job on purpose.
    pub fn faults(&self) -> Faults<'_> {
        Faults(self)
    }

    async fn inject(&self, fault: Fault, task: TaskName) -> Result<()> {
        self.ask(JobRequest::Inject(fault, task)).await
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}

/// Injects faults. Each returns once the replica has been replaced, and uses up no restart.
///
/// Wait for [`Handle::protected`] between two faults in one task, or the job rolls back.
#[derive(Clone, Copy, Debug)]
pub struct Faults<'a>(&'a Handle);

impl Faults<'_> {
    /// Ends a task's primary without warning.
    pub async fn kill_primary(self, task: impl Into<TaskName>) -> Result<()> {
        self.0.inject(Fault::KillPrimary, task.into()).await
    }

    /// Makes a task's primary panic.
    pub async fn panic_primary(self, task: impl Into<TaskName>) -> Result<()> {
        self.0.inject(Fault::PanicPrimary, task.into()).await
    }

    /// Ends one of a task's standbys without warning.
    pub async fn kill_standby(self, task: impl Into<TaskName>) -> Result<()> {
        self.0.inject(Fault::KillStandby, task.into()).await
    }
}

/// A job's events, as a [`Stream`](futures::Stream) that ends when the job does.
pub struct Events(BoxStream<'static, Event>);

impl Events {
    /// The next event. Cancel-safe.
    pub async fn next(&mut self) -> Option<Event> {
        self.0.next().await
    }
}

impl futures::Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}
