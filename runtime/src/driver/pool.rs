//! The worker threads of this process, the replicas on them, and the watchdog over them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use standfast_replication::{HostId, JobRecord, ReplicaId, Time};

use super::Shared;
use super::threads::Thread;
use super::worker::{Silence, Worker};
use crate::base::error::Result;
use crate::base::event::TaskName;
use crate::dataflow::graph::Plan;
use crate::engine::replica::{Deployment, Replica, ReplicaInput};

struct Hosted {
    thread: HostId,
    name: TaskName,
    /// One that may wait for the disk runs here instead, so that it delays no other. It still
    /// fails together with its `thread`.
    own: Option<Worker>,
}

/// A thread that was given up.
pub(super) struct Stuck {
    pub(super) thread: HostId,
    #[cfg_attr(not(feature = "cluster"), expect(dead_code, reason = "there a thread is a host"))]
    pub(super) replicas: Vec<ReplicaId>,
    /// The replica that it is stuck in, and that one's task.
    pub(super) culprit: Option<ReplicaId>,
    pub(super) task: Option<TaskName>,
}

pub(super) struct WorkerPool {
    shared: Arc<Shared>,
    workers: BTreeMap<HostId, Worker>,
    last_thread: HostId,
    threads: usize,
    hang_timeout: Duration,
    /// How long a thread may wait for the disk.
    disk_timeout: Duration,
    /// Threads of replicas that are gone, which may still be deleting their files.
    leaving: Vec<Thread>,
    next_tick: Time,
    /// The replicas that were started here, alive or not, for as long as the record names them.
    hosted: BTreeMap<ReplicaId, Hosted>,
}

impl WorkerPool {
    pub(super) fn new(shared: Arc<Shared>, plan: &Plan) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let replicas = plan.layout.tasks.len() * plan.hosts_needed();
        Self {
            shared,
            workers: BTreeMap::new(),
            last_thread: HostId(0),
            threads: plan.config.threads.unwrap_or(cores.min(replicas)),
            hang_timeout: plan.config.hang_timeout,
            disk_timeout: plan.config.retry_limit().max(plan.config.hang_timeout),
            leaving: Vec::new(),
            next_tick: Time(0),
            hosted: BTreeMap::new(),
        }
    }

    /// Starts the threads that are missing, so as to have `at_least` so many. Returns them.
    pub(super) fn spawn_missing(&mut self, at_least: usize) -> Result<Vec<HostId>> {
        self.threads = self.threads.max(at_least);
        let mut spawned = Vec::new();
        while self.workers.len() < self.threads {
            self.last_thread = self.last_thread.next();
            self.workers.insert(self.last_thread, Worker::spawn_shared(&self.shared)?);
            spawned.push(self.last_thread);
        }
        Ok(spawned)
    }

    /// Makes the replicas here match `record`. A record's hosts are this
    /// pool's threads, unless it is one `node` of a cluster.
    pub(super) fn apply(
        &mut self,
        record: &Arc<JobRecord>,
        deployment: &Arc<Deployment>,
        node: Option<HostId>,
    ) {
        let named: BTreeSet<_> = record.seats().map(|(_, seat)| seat.replica).collect();
        let gone = self.hosted.extract_if(.., |replica, _| !named.contains(replica));
        self.leaving.retain(|thread| !thread.has_ended());
        for (replica, hosted) in gone {
            self.shared.kill(replica);
            self.leaving.extend(hosted.own.map(Worker::dismiss));
        }

        self.shared.board.show(record.clone(), deployment.plan.clone());

        // Replicas start only once all of them can be reached, so that no greeting is lost.
        let mut starts = Vec::new();
        for (task, seat) in record.seats().filter(|(_, it)| node.is_none_or(|node| it.host == node))
        {
            if self.hosted.contains_key(&seat.replica) {
                continue;
            }
            let thread = if node.is_some() { self.idlest() } else { seat.host };
            // If no thread can be had, it shares one.
            let own = deployment
                .plan
                .will_spill(task)
                .then(|| Worker::spawn(&self.shared).ok())
                .flatten();
            self.hosted
                .insert(seat.replica, Hosted { thread, name: deployment.plan.name(task), own });
            let seed = fastrand::u64(..);
            let replica =
                Replica::new(seat.replica, task, deployment.clone(), record.clone(), seed);
            starts.extend(
                self.worker_of(seat.replica)
                    .map(|it| (seat.replica, it.admit(replica, &self.shared))),
            );
        }

        self.shared.router.take_record(record.clone(), deployment.plan.clone(), node);
        for it in &self.shared.addresses {
            it.deliver(ReplicaInput::Record(record.clone()));
        }
        for (replica, start) in starts {
            self.worker_of(replica).map(start);
        }
    }

    fn worker_of(&self, replica: ReplicaId) -> Option<&Worker> {
        let hosted = self.hosted.get(&replica)?;
        self.workers.get(&hosted.thread).map(|shared| hosted.own.as_ref().unwrap_or(shared))
    }

    fn idlest(&self) -> HostId {
        let load = |thread: &HostId| self.hosted.values().filter(|it| it.thread == *thread).count();
        self.workers.keys().copied().min_by_key(load).unwrap_or_default()
    }

    /// When [`Self::watch`] is next due.
    pub(super) fn deadline(&self) -> Time {
        self.next_tick
    }

    /// The watchdog. A stuck thread cannot be killed, so it is abandoned with all its replicas.
    /// Hire after this.
    pub(super) fn watch(&mut self, now: Time) -> Vec<Stuck> {
        if now < self.next_tick {
            return Vec::new();
        }
        let tick =
            (self.hang_timeout / 10).clamp(Duration::from_millis(1), Duration::from_millis(250));
        self.next_tick = now + tick;
        self.shared.board.tick(now);
        let limits = [self.hang_timeout, self.disk_timeout]
            .map(|it| it.div_duration_f64(tick).ceil() as u32);
        let shared = self.workers.iter_mut().map(|(&thread, worker)| (thread, worker));
        let own = self.hosted.values_mut().filter_map(|it| Some((it.thread, it.own.as_mut()?)));
        let is_stuck = |(thread, worker): (HostId, &mut Worker)| {
            let Silence { ticks, disk_ticks } = worker.silence();
            (ticks >= limits[0] || disk_ticks >= limits[1]).then(|| (thread, worker.occupant()))
        };
        let culprits: BTreeMap<_, _> = shared.chain(own).filter_map(is_stuck).collect();
        culprits.into_iter().map(|(thread, culprit)| self.abandon(thread, culprit)).collect()
    }

    fn abandon(&mut self, thread: HostId, culprit: Option<ReplicaId>) -> Stuck {
        let mut replicas = Vec::new();
        for (&replica, hosted) in
            self.hosted.iter_mut().filter(|(_, hosted)| hosted.thread == thread)
        {
            self.shared.kill(replica);
            drop(hosted.own.take().map(Worker::dismiss));
            replicas.push(replica);
        }
        self.workers.remove(&thread);
        let task = culprit.and_then(|it| self.hosted.get(&it)).map(|it| it.name.clone());
        Stuck { thread, replicas, culprit, task }
    }

    pub(super) fn shut_down(self, deadline: Instant) {
        for &replica in self.hosted.keys() {
            self.shared.kill(replica);
        }
        let own = self.hosted.into_values().filter_map(|hosted| hosted.own);
        let threads: Vec<_> = self.workers.into_values().chain(own).map(Worker::dismiss).collect();
        for thread in threads.into_iter().chain(self.leaving) {
            thread.join(deadline);
        }
    }
}
