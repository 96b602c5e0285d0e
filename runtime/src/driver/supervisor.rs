//! The supervisor thread: it runs the coordinator, owns the workers, and watches them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use futures::channel::oneshot;
use standfast_replication::{Fence, HostId, TaskId, Time};
use tokio::sync::{broadcast, mpsc};

use super::events::{Herald, Hook, Tally};
use super::threads::{self, Thread};
use super::worker::Worker;
use super::{Clock, Command, Shared};
use crate::coordinator::{Coordinator, Effect, Stimulus};
use crate::error::{Error, ErrorKind, Result, contain};
use crate::event::Event;
use crate::graph::Plan;
use crate::replica::{Input, Replica};
use crate::store::{self, Store};
use crate::task::Counters;

/// The application's hold on a job's threads.
pub(crate) struct Launched {
    pub(crate) commands: mpsc::UnboundedSender<Command>,
    pub(crate) events: broadcast::Receiver<Event>,
    pub(crate) counters: Arc<DashMap<TaskId, (Fence, Counters)>>,
    pub(crate) tally: Tally,
    /// Cancelled if the job ends without having started.
    pub(crate) started: oneshot::Receiver<()>,
    /// Answered once all other threads have ended, and the store is let go.
    pub(crate) outcome: oneshot::Receiver<Result<()>>,
    pub(crate) thread: Thread,
}

struct Supervisor {
    shared: Arc<Shared>,
    herald: Herald,
    workers: BTreeMap<HostId, Worker>,
    last_host: HostId,
    threads: usize,
    hang_timeout: Duration,
    started: Option<oneshot::Sender<()>>,
}

/// Starts a job. Only tests pass a `store`; otherwise the settings name it.
pub(crate) fn launch(
    plan: Plan,
    hooks: Vec<Hook>,
    store: Option<Arc<dyn Store>>,
) -> Result<Launched> {
    let runtime = threads::runtime("standfast-store")?;
    let (commands, mut queue) = mpsc::unbounded_channel();
    let (counters, blocking) = (Arc::<DashMap<_, _>>::default(), runtime.handle().clone());
    let shared = Shared {
        clock: Clock::new(),
        addresses: DashMap::new(),
        counters: counters.clone(),
        supervisor: commands.clone(),
        blocking,
    };
    let herald = Herald::new(hooks)?;
    let (events, tally) = (herald.sender.subscribe(), herald.tally.clone());
    let ((start, started), (end, outcome)) = (oneshot::channel(), oneshot::channel());
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let replicas = plan.layout.tasks.len() * plan.hosts_needed();
    let mut supervisor = Supervisor {
        shared: Arc::new(shared),
        herald,
        workers: BTreeMap::new(),
        last_host: HostId(0),
        threads: plan.config.threads.unwrap_or(cores.min(replicas)),
        hang_timeout: plan.config.hang_timeout,
        started: Some(start),
    };
    let thread = Thread::spawn("standfast", move || {
        let _span = tracing::info_span!("job", name = plan.graph.name).entered();
        let (graph, mut lock) = (plan.graph.clone(), None);
        let run = || {
            let opened = store.map_or_else(|| store::open(&plan.config), |store| Ok((store, None)));
            let store;
            (store, lock) = opened?;
            let coordinator = Coordinator::new(Arc::new(plan), store, fastrand::u64(..));
            runtime.block_on(supervisor.run(coordinator, &mut queue))
        };
        let outcome =
            contain(run).unwrap_or_else(|panic| Err(Error::new(ErrorKind::System, panic)));
        match &outcome {
            Ok(()) => tracing::info!("the job has ended"),
            Err(error) if error.kind() == ErrorKind::Stopped => {
                tracing::info!("the job was dropped")
            }
            Err(error) => tracing::error!(%error, "the job has failed"),
        }
        drop(queue);
        let patience =
            supervisor.hang_timeout.clamp(Duration::from_secs(5), Duration::from_secs(60));
        let herald = supervisor.shut_down(Instant::now() + patience);
        runtime.shutdown_timeout(patience);
        drop(lock);
        graph.ports.iter().for_each(|port| port.close(outcome.as_ref().err()));
        herald.close().into_iter().for_each(|hooks| hooks.join(Instant::now() + patience));
        let _ = end.send(outcome);
    })?;
    Ok(Launched { commands, events, counters, tally, started, outcome, thread })
}

impl Supervisor {
    async fn run(
        &mut self,
        mut coordinator: Coordinator,
        queue: &mut mpsc::UnboundedReceiver<Command>,
    ) -> Result<()> {
        let clock = self.shared.clock;
        let mut next_tick = Time(0);
        loop {
            let now = clock.now();
            if now >= next_tick {
                next_tick = now + self.tick();
                self.watch(&mut coordinator)?;
            }
            let effects = coordinator.poll(now);
            let acted = !effects.is_empty();
            if let Some(outcome) = self.perform(effects, &mut coordinator)? {
                return outcome;
            }
            let deadline = if acted { now } else { coordinator.deadline().unwrap_or(next_tick) };
            let mut command = queue.try_recv().ok();
            if command.is_none() && !acted {
                let until = clock.instant(deadline.min(next_tick));
                command = tokio::time::timeout_at(until, queue.recv()).await.ok().flatten();
            }
            for command in
                command.into_iter().chain(std::iter::from_fn(|| queue.try_recv().ok())).take(256)
            {
                match command {
                    Command::Stimulus(stimulus) => coordinator.handle(stimulus, clock.now()),
                    Command::Abandon => return Err(Error::stopped()),
                }
            }
            tokio::task::consume_budget().await;
        }
    }

    /// Returns the job's outcome, if it has one.
    fn perform(
        &mut self,
        effects: Vec<Effect>,
        coordinator: &mut Coordinator,
    ) -> Result<Option<Result<()>>> {
        // Replicas start only once all of them can be reached, so that no greeting is lost.
        let mut starts = Vec::new();
        let shared = self.shared.clone();
        for effect in effects {
            match effect {
                Effect::Spawn(seat, task, stage, record) => {
                    let replica =
                        Replica::new(seat.replica, task, stage, record, fastrand::u64(..));
                    let worker = self.workers.get(&seat.host);
                    starts.extend(worker.map(|worker| (seat.host, worker.admit(replica, &shared))));
                }
                Effect::Kill(id) => {
                    shared.addresses.remove(&id).into_iter().for_each(|it| it.1.kill())
                }
                Effect::Publish(record) => {
                    shared
                        .addresses
                        .iter()
                        .for_each(|it| it.deliver(Input::Record(record.clone())));
                }
                Effect::Deliver(to, input) => shared.deliver(to, input),
                Effect::Call(call) => {
                    let (call, shared) = (shared.start(call), shared.clone());
                    tokio::spawn(async move { shared.stimulate(Stimulus::Stored(call.await)) });
                }
                Effect::NeedHosts(hosts) => {
                    self.threads = self.threads.max(hosts);
                    self.hire(coordinator)?;
                }
                Effect::Event(event) => self.herald.announce(event),
                Effect::Started => drop(self.started.take().map(|started| started.send(()))),
                Effect::Done(outcome) => return Ok(Some(outcome)),
                Effect::Deposed => return Ok(Some(Err(Error::stopped()))),
            }
        }
        starts.into_iter().for_each(|(host, start)| start(&self.workers[&host]));
        Ok(None)
    }

    fn hire(&mut self, coordinator: &mut Coordinator) -> Result<()> {
        while self.workers.len() < self.threads {
            self.last_host = self.last_host.next();
            self.workers.insert(self.last_host, Worker::spawn(&self.shared)?);
            coordinator.handle(Stimulus::HostUp(self.last_host), self.shared.clock.now());
        }
        Ok(())
    }

    fn tick(&self) -> Duration {
        (self.hang_timeout / 10).clamp(Duration::from_millis(1), Duration::from_millis(250))
    }

    /// The watchdog. A stuck thread cannot be killed, so it is abandoned and replaced.
    fn watch(&mut self, coordinator: &mut Coordinator) -> Result<()> {
        let limit = self.hang_timeout.div_duration_f64(self.tick()).ceil() as u32;
        let stuck = self.workers.extract_if(.., |_, worker| worker.silence() >= limit);
        for (host, worker) in stuck.collect::<Vec<_>>() {
            self.hire(coordinator)?;
            coordinator
                .handle(Stimulus::HostDown(host, worker.occupant()), self.shared.clock.now());
        }
        Ok(())
    }

    fn shut_down(self, deadline: Instant) -> Herald {
        let ids: Vec<_> = self.shared.addresses.iter().map(|address| *address.key()).collect();
        ids.iter().filter_map(|id| self.shared.addresses.remove(id)).for_each(|it| it.1.kill());
        let threads: Vec<_> = self.workers.into_values().map(Worker::dismiss).collect();
        threads.into_iter().for_each(|thread| thread.join(deadline));
        self.herald
    }
}
