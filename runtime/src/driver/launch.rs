//! A job's main thread, from opening the store until every other thread has ended.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use futures::channel::oneshot;
use tokio::sync::{broadcast, mpsc};

use super::events::{EventBus, Hook};
use super::main_thread::MainThread;
use super::pool::WorkerPool;

use super::threads::{Thread, UnstartedRuntime};
use super::{Clock, Command, Router, Shared, control, solo, store};
use crate::base::error::{ErrorKind, Result, contain, fail};
use crate::base::event::Event;
use crate::dataflow::graph::Plan;
use crate::driver::monitor::Board;
use crate::engine::store::Store;

/// The application's hold on a job's threads.
pub(crate) struct Launched {
    pub(crate) commands: mpsc::UnboundedSender<Command>,
    pub(crate) events: broadcast::Receiver<Event>,
    pub(crate) board: Arc<Board>,
    pub(crate) router: Arc<Router>,
    /// Each is a call of the `standfast` command.
    pub(crate) calls: mpsc::Receiver<control::Connection>,
    /// Cancelled if the job ends without having started.
    pub(crate) started: oneshot::Receiver<()>,
    /// Answered once all other threads have ended, and the store is let go.
    pub(crate) outcome: oneshot::Receiver<Result<()>>,
    pub(crate) thread: Thread,
}

async fn run(main: &mut MainThread, store: Arc<dyn Store>) -> Result<()> {
    #[cfg(unix)]
    if let Some(place) = &main.plan.config.store {
        tokio::spawn(control::local::listen(place, main.shared.control.clone()));
    }
    #[cfg(feature = "cluster")]
    if let Some(cluster) = main.plan.config.clustered().cloned() {
        return super::cluster::run(main, cluster, store).await;
    }
    solo::run(main, store).await
}

fn check_fit(Plan { config, .. }: &Plan) -> Result<()> {
    if config.clustered().is_some() && !cfg!(feature = "cluster") {
        fail!(
            Config,
            "the settings have a `[cluster]` section, which needs the cargo feature `cluster`"
        );
    }

    if config.monitor.is_some() && !cfg!(feature = "monitor") {
        fail!(Config, "`monitor.listen` needs the cargo feature `monitor`");
    }
    Ok(())
}

/// Starts a job. Only tests pass a `store`; otherwise the settings name it.
pub(crate) fn launch(
    plan: Plan,
    hooks: Vec<Hook>,
    store: Option<Arc<dyn Store>>,
) -> Result<Launched> {
    check_fit(&plan)?;
    if store.is_none() {
        plan.config.check_store()?;
    }

    plan.graph.budget.mount(Arc::new(super::state_disk::StateFolder::new(&plan.config)?));
    let (plan, clock) = (Arc::new(plan), Clock::new());
    let board = Arc::new(Board::new(plan.clone(), clock.now()));
    #[cfg(feature = "monitor")]
    let server = super::server::Server::start(plan.config.monitor.as_deref(), &board)?;
    let runtime = UnstartedRuntime::new("standfast-store")?;
    // Each replica takes at most one of these, so a disk that hangs leaves some for the supervisor.
    let urgent = UnstartedRuntime::with_pool("standfast-log", 4096)?;
    let (commands, queue) = mpsc::unbounded_channel();
    let (control, calls) = control::Queue::new();
    let shared = Arc::new_cyclic(|shared| Shared {
        control,
        router: Arc::new(Router::new(&plan, board.requests.clone(), shared.clone())),
        clock,
        spent: plan.graph.budget.spent.clone(),
        addresses: DashMap::new(),
        board: board.clone(),
        supervisor: commands.clone(),
        blocking: runtime.handle(),
        urgent: urgent.handle(),
        #[cfg(feature = "cluster")]
        mesh: Default::default(),
    });
    let router = shared.router.clone();
    router.spawn(router.clone().keep_time());
    let bus = EventBus::new(hooks, board.clone())?;
    let events = bus.sender.subscribe();
    let ((start, started), (end, outcome)) = (oneshot::channel(), oneshot::channel());
    let workers = WorkerPool::new(shared.clone(), &plan);
    let mut main =
        MainThread { plan: plan.clone(), shared, workers, bus, queue, started: Some(start) };
    let thread = Thread::spawn("standfast", move || {
        let _span = tracing::info_span!("job", name = plan.graph.name).entered();
        let (runtime, mut lock) = (runtime.unpack(), Vec::new());
        let live = || {
            let opened =
                store.map_or_else(|| store::open_to_run(&plan), |store| Ok((store, Vec::new())));
            let store;
            (store, lock) = opened?;
            if plan.config.store.is_some() {
                let bookmarks = Arc::new(store::StoredBookmarks(store.clone()));
                plan.graph.ports.iter().try_for_each(|port| port.resume(bookmarks.clone()))?;
            }
            runtime.block_on(run(&mut main, store))
        };
        let outcome = contain(live).unwrap_or_else(|panic| Err(panic.into()));
        match &outcome {
            Ok(()) => match main.shared.board.report().unfired_timers {
                0 => tracing::info!("the job has ended"),
                count => tracing::warn!(
                    "the job has ended, and {count} timers on the wall clock did not fire"
                ),
            },
            Err(error) if error.kind() == ErrorKind::Stopped => {
                tracing::info!("the job was dropped")
            }
            Err(error) => tracing::error!(%error, "the job has failed"),
        }
        let MainThread { workers, bus, queue, shared, .. } = main;
        drop(queue);
        shared.router.close(outcome.as_ref().err());
        runtime.block_on(shared.router.see_off());
        let timeout =
            plan.config.hang_timeout.clamp(Duration::from_secs(5), Duration::from_secs(60));
        workers.shut_down(Instant::now() + timeout);
        urgent.unpack().shutdown_timeout(timeout);
        runtime.shutdown_timeout(timeout);
        shared.board.close(outcome.as_ref().err());
        #[cfg(feature = "monitor")]
        if let Some(server) = server {
            server.stop(Instant::now() + timeout);
        }
        drop(lock);
        for port in &plan.graph.ports {
            port.close(outcome.as_ref().err());
        }
        if let Some(hooks) = bus.close() {
            hooks.join(Instant::now() + timeout);
        }
        let _ = end.send(outcome);
    })?;
    Ok(Launched { commands, events, board, router, calls, started, outcome, thread })
}
