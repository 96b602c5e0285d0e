//! Having the tasks of the next generation load their rows while this one works.
//!
//! Each round takes a checkpoint and loads what it adds, which is what changed during the round
//! before. So rounds get shorter, and the job pauses only for the one after the last.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use standfast_replication::{Backoff, CheckpointId, HostId, Supervisor, TaskId, Time};

use super::context::{CoordinatorContext, CoordinatorEffect, Outcome, Warmup};
use crate::base::error::{ErrorKind, Result};
use crate::engine::replica::Deployment;

const MOST_ROUNDS: u32 = 12;
const SHORT: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(super) struct Warming {
    /// The last checkpoint that began before this round did, and when that was.
    round: Option<(CheckpointId, Time)>,
    /// The checkpoint that is being loaded, and the hosts that have yet to finish.
    loading: Option<(CheckpointId, BTreeSet<HostId>)>,
    rounds: u32,
    last_round: Option<Duration>,
    retry: Backoff,
    /// Whether a host has loaded nothing in this round, as it waits for rows to be handed over.
    is_waiting: bool,
    pause: Backoff,
}

impl Warming {
    pub(super) fn deadline(&self, now: Time) -> Option<Time> {
        self.retry.deadline(now).max(self.pause.deadline(now))
    }

    /// Returns whether another round would gain nothing.
    pub(super) fn drive(
        &mut self,
        next: &Arc<Deployment>,
        supervisor: &mut Supervisor,
        cx: &mut CoordinatorContext,
    ) -> bool {
        let is_over = self.loading.take_if(|(_, hosts)| hosts.is_empty()).is_some();
        if is_over && std::mem::take(&mut self.is_waiting) {
            (self.round, self.last_round) = (None, None);
            self.pause.fail(cx.now);
        } else if is_over {
            let took = self.round.take().map_or(Duration::ZERO, |(_, since)| cx.now - since);
            let shrinks = self.last_round.replace(took).is_none_or(|last| took < last * 4 / 5);
            self.rounds += 1;
            if took <= SHORT || !shrinks || self.rounds >= MOST_ROUNDS {
                return true;
            }
        }
        match (self.round, supervisor.record().latest()) {
            (None, _) if self.retry.is_over(cx.now) && self.pause.is_over(cx.now) => {
                self.round = Some((supervisor.record().issued, cx.now));
                supervisor.hasten_checkpoint();
            }
            (Some((after, _)), Some(latest)) if latest.id > after && self.loading.is_none() => {
                self.loading = Some((latest.id, load(next, latest.id, supervisor, cx)));
            }
            _ => {}
        }
        false
    }

    pub(super) fn lose_host(&mut self, host: HostId) {
        if let Some((_, hosts)) = &mut self.loading {
            hosts.remove(&host);
        }
    }

    /// Takes a host's outcome. An error means that the next generation could not start.
    pub(super) fn take(
        &mut self,
        (host, id): (HostId, CheckpointId),
        outcome: Result<bool>,
        timeout: Duration,
        cx: &mut CoordinatorContext,
    ) -> Result<()> {
        match outcome {
            _ if self.loading.as_ref().is_none_or(|(loading, _)| *loading != id) => {}
            Ok(has_loaded) => {
                self.is_waiting |= !has_loaded;
                self.lose_host(host);
            }
            Err(error) if error.kind() == ErrorKind::Store => {
                match cx.retry_later(&mut self.retry, &error) <= timeout {
                    true => (self.round, self.loading, self.last_round) = (None, None, None),
                    // That says nothing against the next generation, which can load its rows by itself.
                    false => self.lose_host(host),
                }
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

/// Has each replica with state loaded where it would start now. Returns those hosts.
fn load(
    next: &Arc<Deployment>,
    checkpoint: CheckpointId,
    supervisor: &Supervisor,
    cx: &mut CoordinatorContext,
) -> BTreeSet<HostId> {
    let (shape, mut shares) = (&next.plan.shape, BTreeMap::<_, Vec<_>>::new());
    let specs = next.plan.layout.specs(shape);
    for (task, (hosts, spec)) in
        supervisor.arrange(&specs, shape.program).into_iter().zip(&specs).enumerate()
    {
        // One process has all of them, and starts the threads that it lacks.
        let hosts =
            if cx.is_clustered() { hosts } else { vec![HostId::default(); 1 + spec.followers] };
        let with_state = if spec.protection().has_keepers() { 1 } else { hosts.len() };
        for &host in &hosts[..with_state] {
            shares.entry(host).or_default().push(TaskId(task));
        }
    }
    // If all nodes with that program are leaving, a task has no place yet, and nobody would answer for it.
    shares.retain(|host, _| !cx.is_clustered() || supervisor.hosts().contains_key(host));
    for (&host, tasks) in &shares {
        let (next, tasks) = (next.clone(), tasks.clone());
        match cx.is_clustered() {
            true => cx.push(CoordinatorEffect::Warm(
                host,
                Box::new(Warmup { shape: shape.clone(), job: next.job, tasks, checkpoint }),
            )),
            false => {
                cx.call(
                    async move { Outcome::Warmed(checkpoint, next.warm(&tasks, checkpoint).await) },
                )
            }
        }
    }
    shares.into_keys().collect()
}
