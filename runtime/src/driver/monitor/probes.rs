//! What an orchestrator asks: whether to restart this process, and whether to send it requests.

use std::time::{Duration, Instant};

use standfast_replication::{TaskId, Time};

use super::{Board, State};

/// The main thread moves the board's clock four times a second, and waits for nothing outside the process.
const STUCK: Duration = Duration::from_secs(30);

/// Nobody routes requests by a probe that is rarer than this.
const RAREST_PROBE: Duration = Duration::from_secs(60);

/// The supervisor begins to move replicas to a new node well within this time.
const SETTLING: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Probes {
    ticked: Option<Instant>,
    /// Since when every task has run, with no replica on the move.
    calm_since: Option<Time>,
    /// Whether that has lasted once. Later joins are no reason to send this node no requests.
    has_arrived: bool,
    left: Option<Instant>,
    probed: Option<Instant>,
}

impl State {
    pub(super) fn note_tick(&mut self) {
        self.probes.ticked = Some(Instant::now());
        self.note_calm();
    }

    pub(super) fn note_calm(&mut self) {
        if self.probes.has_arrived {
            return;
        }
        let is_calm = self.recovering.is_none()
            && self.obstacle().is_none()
            && self.record.tasks.iter().all(|task| task.joining.is_empty());
        let probes = &mut self.probes;
        probes.calm_since = is_calm.then(|| probes.calm_since.unwrap_or(self.now));
        let settling = if self.nodes.is_some() { SETTLING } else { Duration::ZERO };
        probes.has_arrived = probes.calm_since.is_some_and(|since| self.now - since >= settling);
    }

    /// Why some task cannot answer this node. A failover is no such reason, as requests wait through it.
    fn obstacle(&self) -> Option<String> {
        let (record, config) = (&self.record, &self.plan.config);
        let of_task = |(index, task): (usize, &standfast_replication::TaskRecord)| {
            let needs_disk = record.needs_two_disks && task.is_on_disks();
            let least = if task.protection().has_followers() { config.min_in_sync } else { 0 };
            let (name, host) = (self.plan.name(TaskId(index)), task.primary.host);
            if task.awaits_disk() {
                Some(format!("{name} waits for a disk that has its journal"))
            } else if task.in_sync.len() < least.max(needs_disk.into()) {
                Some(format!("{name} waits for a standby"))
            } else {
                let nodes = self.nodes.as_ref()?;
                // While it hears the supervisor, that will soon name a primary that it can reach.
                let is_near =
                    nodes.supervisor.is_some() || host == nodes.me || nodes.linked.contains(&host);
                (!is_near).then(|| {
                    format!("the primary of {name}, on {}, is out of touch", self.host(host))
                })
            }
        };
        match record.tasks.is_empty() {
            true => Some("the job is starting".to_owned()),
            false => record.tasks.iter().enumerate().find_map(of_task),
        }
    }
}

impl Board {
    /// Makes this process unready. Returns for how much longer it may be sent requests all the same.
    pub(crate) fn leave(&self) -> Duration {
        let state = &mut *self.state.lock();
        let left = state.probes.left.get_or_insert_with(Instant::now).elapsed();
        match state.probes.probed.is_some_and(|at| at.elapsed() < RAREST_PROBE) {
            true => state.plan.config.drain_delay.saturating_sub(left),
            false => Duration::ZERO,
        }
    }

    pub(crate) fn check_live(&self) -> Result<(), String> {
        let state = self.state.lock();
        let is_stuck = state.probes.ticked.is_some_and(|at| at.elapsed() > STUCK);
        let stuck = is_stuck.then(|| "the job's main thread is stuck".to_owned());
        state.ended.clone().or(stuck).map_or(Ok(()), Err)
    }

    /// As [`Self::readiness`], for one who may route requests by it.
    pub(crate) fn check_ready(&self) -> Result<(), String> {
        self.state.lock().probes.probed = Some(Instant::now());
        self.readiness()
    }

    pub(crate) fn readiness(&self) -> Result<(), String> {
        self.check_live()?;
        let state = self.state.lock();
        if state.probes.left.is_some() {
            return Err("this process is leaving".to_owned());
        }
        let arriving = || {
            "this process is starting, and tasks or their standbys are not yet in place".to_owned()
        };
        state.obstacle().or((!state.probes.has_arrived).then(arriving)).map_or(Ok(()), Err)
    }
}
