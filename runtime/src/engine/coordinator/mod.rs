//! The supervisor, joined up with the store and the application. Pure, like a replica.
//!
//! The protocol's `Supervisor` decides. This turns its decisions into calls, replicas and events,
//! and takes a job through its life: opening the store, running, changing shape, stopping.

mod change;
mod context;
mod lifecycle;
mod requests;
mod session;
mod startup;
mod steering;
mod storing;
mod upgrading;
mod wanted;
mod warming;

use std::collections::BTreeMap;
use std::sync::Arc;

use standfast_replication::{Backoff, HostDisk, HostId, Time};

use self::context::{CoordinatorContext, Outcome};
pub use self::context::{CoordinatorEffect, StoreReply, Warmup};
pub use self::requests::{Fault, JobRequest, Responder};
pub use self::session::CoordinatorInput;
use self::session::Session;
pub use self::startup::{Authority, ClusterView};
use crate::base::error::ErrorKind;
use crate::dataflow::graph::Plan;
use crate::engine::store::Store;

/// Until the store has been read.
struct Opening {
    plan: Arc<Plan>,
    writer: u64,
    hosts: BTreeMap<HostId, u32>,
    disks: BTreeMap<HostId, HostDisk>,
    /// What has to wait for that.
    early: Vec<CoordinatorInput>,
    reading: bool,
    retry: Backoff,
}

enum Phase {
    Opening(Opening),
    Running(Box<Session>),
}

/// Runs one job.
pub struct Coordinator {
    cx: CoordinatorContext,
    phase: Phase,
}

impl std::fmt::Debug for Coordinator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Coordinator").finish_non_exhaustive()
    }
}

impl Coordinator {
    /// A coordinator that will start `plan` from what `store` holds. `writer` must be random.
    /// With a `authority` it makes every decision durable before it acts, so that another
    /// coordinator can take over.
    pub fn new(
        plan: Arc<Plan>,
        store: Arc<dyn Store>,
        writer: u64,
        authority: Option<Authority>,
    ) -> Self {
        for port in &plan.graph.ports {
            port.configure(&plan.config);
        }
        let mut cx = CoordinatorContext::new(store, authority);
        cx.push(CoordinatorEffect::NeedHosts(plan.hosts_needed()));
        let (hosts, disks, early, retry) = Default::default();
        Self {
            cx,
            phase: Phase::Opening(Opening {
                plan,
                writer,
                hosts,
                disks,
                early,
                reading: false,
                retry,
            }),
        }
    }

    /// Whether every decision so far is in force.
    pub fn is_published(&self) -> bool {
        matches!(&self.phase, Phase::Running(session) if session.is_published())
    }

    /// Notes the youngest node that the registry lists. It has read its settings by now.
    pub(crate) fn note_listed(&mut self, youngest: HostId) {
        self.cx.youngest_listed = youngest;
    }

    /// Takes an input. Call [`Self::poll`] afterwards.
    pub fn handle(&mut self, input: CoordinatorInput, now: Time) {
        self.cx.now = now;
        match &mut self.phase {
            _ if self.cx.is_over() => {}
            Phase::Running(session) => session.take(input, &mut self.cx),
            Phase::Opening(opening) => {
                if let Some(session) = opening.take(input, &mut self.cx) {
                    self.phase = Phase::Running(Box::new(session));
                }
            }
        }
    }

    /// Makes the decisions that are due, and returns what to do.
    pub fn poll(&mut self, now: Time) -> Vec<CoordinatorEffect> {
        self.cx.now = now;
        match &mut self.phase {
            _ if self.cx.is_over() => {}
            Phase::Opening(opening) => opening.poll(&mut self.cx),
            Phase::Running(session) => session.poll(&mut self.cx),
        }
        self.cx.take_effects()
    }

    /// When to poll again if nothing happens.
    pub fn deadline(&self) -> Option<Time> {
        match &self.phase {
            _ if self.cx.is_over() => None,
            Phase::Opening(opening) => opening.retry.deadline(self.cx.now),
            Phase::Running(session) => session.deadline(self.cx.now),
        }
    }
}

impl Opening {
    fn poll(&mut self, cx: &mut CoordinatorContext) {
        if self.reading || !self.retry.is_over(cx.now) {
            return;
        }
        self.reading = true;
        let (store, authority) = (cx.store.clone(), cx.authority.clone());
        let (plan, writer) = (self.plan.clone(), self.writer);
        cx.call(async move {
            let opened = startup::open(&*store, plan, writer, authority).await;
            Outcome::Opened(opened.map(|opened| opened.map(Box::new)))
        });
    }

    /// Returns the session, once there is one.
    fn take(&mut self, input: CoordinatorInput, cx: &mut CoordinatorContext) -> Option<Session> {
        match input {
            // A host that is there already has been lost since, and that has to come first.
            CoordinatorInput::HostUp(host, version)
                if self.hosts.insert(host, version).is_none() => {}
            CoordinatorInput::Reply(StoreReply(outcome)) => return self.take_outcome(outcome, cx),
            input => {
                if let CoordinatorInput::Disk(host, disk) = &input {
                    self.disks.insert(*host, disk.clone());
                }
                self.early.push(input);
            }
        }
        None
    }

    fn take_outcome(&mut self, outcome: Outcome, cx: &mut CoordinatorContext) -> Option<Session> {
        self.reading = false;
        match outcome {
            Outcome::Opened(Ok(Some(opened))) => {
                let hosts = std::mem::take(&mut self.hosts);
                let mut session =
                    Session::new(*opened, (hosts, std::mem::take(&mut self.disks)), cx);
                for input in self.early.drain(..) {
                    session.take(input, cx);
                }
                return Some(session);
            }
            Outcome::Opened(Ok(None)) => cx.step_down(),
            // A job that is running must not end over this, but one that is not can just say so.
            Outcome::Opened(Err(error))
                if cx.authority.is_some() && error.kind() == ErrorKind::Store =>
            {
                cx.retry_later(&mut self.retry, &error);
            }
            Outcome::Opened(Err(error)) => cx.end(Err(error)),
            Outcome::Panicked(caught) => cx.end(Err(caught.into())),
            _ => {}
        }
        None
    }
}
