//! The simulator: a second driver for the production replicas and coordinator.
//!
//! Everything runs on one thread in virtual time, and every choice comes from the seed. The tokio
//! clock is paused and kept in step, so users' async code can sleep.

mod calls;
mod changes;
mod cluster;
mod disk;
mod faults;
mod invariants;
mod journals;
mod log_disk;
mod network;
mod routers;

mod replicas;
mod state_disk;
mod supervisor;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use standfast::internal::{self, CoordinatorInput, Graph, NodeInput, ReplicaInput, Response};
use standfast_replication::{BrokenInvariant, HostId, ReplicaId, Time};

use self::calls::{Calls, Outcome};
use self::changes::Changes;
use self::cluster::{NodeStep, Nodes};
use self::disk::SimDisk;
use self::faults::Director;
use self::invariants::Invariants;
use self::journals::Journals;
use self::network::{Address, Link, Network};
use self::replicas::Occupant;
use self::routers::{RouterStep, Routers};
use self::state_disk::SimStateDisk;
use self::supervisor::Control;
pub(crate) use self::supervisor::{NOT_DETERMINISTIC, is_rightful_refusal};
use crate::client_io::Cast;
use crate::conditions::SharedConditions;
use crate::scenario::Kind;
use crate::suite::{Chaos, Run};
use crate::{Scenario, Summary, Violation};

/// An arbitrary moment in 2023.
const START: Time = Time(1_700_000_000_000_000_000);
/// Once the faults are over, a job must finish within this, and within the suite's time limit.
const MOST_STEPS: u64 = 5_000_000;

/// What travels on a link.
enum Parcel {
    Replica(ReplicaInput),
    Supervisor(CoordinatorInput),
    Response(Option<HostId>, Response),
}

enum Step {
    Arrive(Link, u64, Parcel),
    Work(ReplicaId),
    Node(HostId, NodeStep),
    /// A deadline of a replica or the coordinator.
    Alarm(Address),
    Poll(u64),
    /// The supervisor notices something.
    Notice(CoordinatorInput),
    /// A deadline of a process's table of open requests.
    Router(Option<HostId>),
    EndServices,
    Strike(usize),
    Remedy(Remedy),
}

/// The end of a fault.
enum Remedy {
    Thaw(ReplicaId),
    Bury(ReplicaId),
    GiveUp(HostId, ReplicaId),
    Mend(Vec<Link>),
    Start,
    AddNode,
    /// Replaces the next node that has an older program, and after so long the one after.
    Roll(Duration),
    MendRegistry(Option<HostId>),
    MendJournal(HostId),
    RecallDisk,
    Conditions(Kind),
}

enum End {
    Finished,
    /// The job stopped rather than repeat output, as its settings ask.
    Refused,
    Broken(String),
}

struct World<'a> {
    suite: &'a Chaos,
    graph: Arc<Graph>,
    conditions: SharedConditions,
    random: Rng,
    now: Time,
    steps: BTreeMap<(Time, u64), Step>,
    scheduled: u64,
    /// Each host's clock runs so far ahead.
    hosts: BTreeMap<HostId, Duration>,
    replicas: BTreeMap<ReplicaId, Occupant>,
    control: Control,
    changes: Changes,
    nodes: Nodes,
    routers: Routers,
    network: Network,
    calls: Calls,
    disk: SimDisk,
    journals: Journals,
    state_disk: SimStateDisk,
    director: Director<'a>,
    invariants: Invariants,
    /// The longest stride, and whether messages are encoded on their way.
    stride: usize,
    encodes: bool,
    summary: Summary,
    timeline: Vec<String>,
    end: Option<End>,
}

/// Sets `alarm` to `deadline` and returns that, unless an earlier one is still to come.
fn sooner(alarm: &mut Option<Time>, deadline: Option<Time>, now: Time) -> Option<Time> {
    let pending = alarm.filter(|&alarm| alarm > now);
    let sooner = deadline.filter(|&deadline| pending.is_none_or(|pending| deadline < pending));
    *alarm = sooner.or(pending);
    sooner
}

/// Runs one scenario. An error means that it could not even be set up.
pub(crate) fn run(suite: &Chaos, scenario: &Scenario) -> Result<Run, Violation> {
    let subject = suite.subject(scenario.seed, None)?;
    let graph = Arc::new(subject.graph.clone());
    let state_disk = SimStateDisk::new(subject.conditions.clone());
    graph.mount(Arc::new(state_disk.clone()));
    let mut random = Rng::with_seed(scenario.seed);
    let mut world = World {
        control: Control::new(suite, &graph, scenario)?,
        nodes: Nodes::new(
            scenario.cluster.and_then(|it| it.failure_timeout).unwrap_or(suite.failure_timeout),
        ),
        routers: Routers::new(
            subject.io.clone(),
            [graph.services(), suite.pushed.clone()].concat(),
        ),
        changes: Changes::new(subject.upgrade.clone()),
        director: Director::new(scenario),
        journals: Journals::new(scenario.disks),
        network: Network::new(&mut random),
        stride: [1, 4, 64][random.usize(..3)],
        encodes: random.u8(..8) == 0,
        disk: SimDisk::new(subject.conditions.clone()),
        conditions: subject.conditions.clone(),
        state_disk,
        suite,
        graph,
        random,
        now: START,
        steps: BTreeMap::new(),
        scheduled: 0,
        hosts: BTreeMap::new(),
        replicas: BTreeMap::new(),
        calls: Calls::default(),
        invariants: Invariants::default(),
        summary: Summary { seeds: 1, ..Summary::default() },
        timeline: Vec::new(),
        end: None,
    };
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().map_err(Violation::new)?;
    // A replica reports a broken invariant. That of a coordinator unwinds to its driver.
    let run = || runtime.block_on(tokio::task::unconstrained(world.run(subject.casts(suite))));
    let end = catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| {
        match panic.downcast::<BrokenInvariant>() {
            Ok(broken) => End::Broken(broken.to_string()),
            Err(panic) => resume_unwind(panic),
        }
    });
    let finished = matches!(end, End::Finished);
    let judged = world.routers.judges.drain(..).try_for_each(|judge| judge(finished));
    // What clients saw says more than a job that never finishes does.
    let outputs = match judged.map_or_else(End::Broken, |()| end) {
        End::Finished => subject.outputs(Some(world.control.report())),
        End::Refused => subject.outputs(None),
        End::Broken(message) => Err(message),
    };
    let _context = runtime.enter();
    world.calls.clear();
    Ok(Run { summary: world.summary, outputs, timeline: world.timeline })
}

impl World<'_> {
    async fn run(&mut self, casts: Vec<Cast>) -> End {
        let origin = tokio::time::Instant::now();
        self.start_clients(casts);
        self.start();
        // A cluster takes a while to form, so there the faults count from its first job record.
        if self.control.cluster.is_none() {
            self.arm();
        }
        let mut steps_since_fault = 0;
        loop {
            for call in self.calls.take_woken() {
                self.soon(100, Step::Poll(call));
            }
            self.take_orders();
            self.watch_conditions();
            if let Some(end) = self.end.take() {
                return self.verify(end).await;
            }
            if self.suite.is_moot.load(std::sync::atomic::Ordering::Relaxed) {
                return End::Broken("it was given up".into());
            }
            let give_up = self.director.last_strike.max(START) + self.suite.timeout;
            let next =
                self.steps.first_key_value().map_or(give_up, |((at, _), _)| give_up.min(*at));
            // tokio's timers tick in milliseconds. One of them may come before our next step.
            let tick = origin + Duration::from_millis((next - START).as_millis() as u64);
            if tick > tokio::time::Instant::now() {
                let _ = tokio::time::timeout_at(tick, self.calls.woken()).await;
                self.now = self.now.max(START + origin.elapsed());
                continue;
            }
            self.now = self.now.max(next);
            // Nodes beat for as long as a job lasts, which shows no lack of progress.
            let beats = matches!(self.steps.first_key_value(), Some((_, Step::Node(..))));
            steps_since_fault = if self.director.last_strike == self.now {
                0
            } else {
                steps_since_fault + u64::from(!beats)
            };
            match self
                .steps
                .pop_first()
                .filter(|_| next < give_up && steps_since_fault < MOST_STEPS)
            {
                Some(((_, number), step)) => {
                    self.summary.note(self.now.0 ^ number);
                    self.take(step);
                }
                None => {
                    return End::Broken("the faults are over, but the job never finishes".into());
                }
            }
        }
    }

    /// Every retained checkpoint must be whole, even after a crash.
    async fn verify(&mut self, end: End) -> End {
        self.calls.clear();
        self.disk.crash();
        if let (Err(undone), End::Finished) = (self.changes.check(&self.control.plan), &end) {
            return End::Broken(undone);
        }
        match (internal::verify(&*self.store_at_rest()).await, end) {
            (Err(error), End::Finished | End::Refused) => {
                End::Broken(format!("a retained checkpoint is not whole: {error}"))
            }
            (_, end) => end,
        }
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Arrive(link, connection, _) if !self.network.arrives(link, connection) => {}
            Step::Arrive((_, Address::Replica(to)), _, Parcel::Replica(input)) => {
                self.hand(to, input)
            }
            Step::Arrive(_, _, Parcel::Supervisor(input)) | Step::Notice(input) => {
                self.tell_coordinator(Some(input))
            }
            Step::Arrive(_, _, Parcel::Response(process, response)) => {
                self.tell_router(process, RouterStep::Hear(response))
            }
            Step::Arrive(..) => {}
            Step::Router(process) => self.tell_router(process, RouterStep::Alarm),
            Step::EndServices => self.end_services(),
            Step::Node(host, step) => self.step_node(host, step),
            Step::Work(replica) => self.work(replica),
            Step::Alarm(Address::Replica(replica)) => self.wake(replica),
            Step::Alarm(_) => self.tell_coordinator(None),
            Step::Poll(call) => self.poll(call),
            Step::Strike(index) => self.strike(index),
            Step::Remedy(remedy) => self.remedy(remedy),
        }
    }

    fn poll(&mut self, call: u64) {
        let Some(owner) = self.calls.owner(call) else { return };
        if let Some(until) = self.frozen_until(owner) {
            return self.at(until, Step::Poll(call));
        }
        match (self.calls.poll(call), owner) {
            (Some(Outcome::Reply(reply)), Address::Replica(replica)) => {
                self.hand(replica, ReplicaInput::Reply(reply))
            }
            (Some(Outcome::Node(reply)), Address::Node(host)) => {
                self.step_node(host, NodeStep::Input(Box::new(NodeInput::Reply(reply))))
            }
            (Some(Outcome::ClientsDone), _) => self.end_services(),
            (Some(Outcome::Stored(number, stored)), _) if number == self.control.number => {
                self.tell_coordinator(Some(CoordinatorInput::Reply(stored)));
            }
            _ => {}
        }
    }

    fn at(&mut self, time: Time, step: Step) {
        self.scheduled += 1;
        self.steps.insert((time.max(self.now), self.scheduled), step);
    }

    fn soon(&mut self, most_us: u64, step: Step) {
        let wait = Duration::from_micros(self.random.u64(1..=most_us));
        self.at(self.now + wait, step);
    }

    fn send(&mut self, link: Link, parcel: Parcel) {
        if let Some((arrival, connection)) =
            self.network.send(link, false, self.now, &mut self.random)
        {
            self.at(arrival, Step::Arrive(link, connection, parcel));
        }
    }

    fn log(&mut self, line: impl std::fmt::Display) {
        self.timeline.push(format!("{:9.3} ms  {line}", (self.now - START).as_secs_f64() * 1e3));
    }

    fn require(&mut self, invariant: Result<(), String>) {
        if let Err(message) = invariant {
            self.log(format_args!("BROKEN: {message}"));
            if !matches!(self.end, Some(End::Broken(_))) {
                self.end = Some(End::Broken(message));
            }
        }
    }
}
