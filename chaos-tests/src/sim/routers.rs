//! Driving clients, and the production table of open requests of each process.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use standfast::internal::{
    self, NewRequest, NodeMessage, OpenRequests, Operation, Plan, ReplicaInput, Response,
};
use standfast_replication::{HostId, JobRecord, ReplicaId, Time};

use super::calls::Outcome;
use super::network::Address;
use super::{Parcel, Step, World};
use crate::client_io::{Cast, ClientIo, Judge, Order, WaitingCall};

/// An end is said again this often, as whoever said it may have died.
const ENDING_PERIOD: Duration = Duration::from_millis(10);

pub(super) enum RouterStep {
    Order(Order),
    /// Ends every service and input.
    End,
    Hear(Response),
    Record(Arc<JobRecord>, Arc<Plan>),
    AskAgain(Vec<ReplicaId>),
    Alarm,
}

struct Router {
    open_requests: OpenRequests<WaitingCall>,
    plan: Arc<Plan>,
    alarm: Option<Time>,
}

/// A process is a node, or without a cluster the only one.
pub(super) struct Routers {
    open: BTreeMap<Option<HostId>, Router>,
    io: ClientIo,
    /// The operators that wait for an end.
    endless: Vec<String>,
    is_used: bool,
    pub(super) judges: Vec<Judge>,
}

impl Routers {
    pub(super) fn new(io: ClientIo, endless: Vec<String>) -> Self {
        Self { open: BTreeMap::new(), io, endless, is_used: false, judges: Vec::new() }
    }

    /// A process has died, and its requests with it.
    pub(super) fn close(&mut self, process: Option<HostId>) {
        self.open.remove(&process);
    }
}

fn address(process: Option<HostId>) -> Address {
    process.map_or(Address::Supervisor, Address::Node)
}

impl World<'_> {
    pub(super) fn start_clients(&mut self, casts: Vec<Cast>) {
        self.routers.is_used = !casts.is_empty() || !self.routers.endless.is_empty();
        let (mut work, mut watch) = (Vec::new(), Vec::new());
        for cast in casts {
            work.push(cast.work);
            watch.push(cast.watch);
            self.routers.judges.push(cast.judge);
        }
        if self.routers.is_used {
            self.calls.start(
                Address::Clients,
                false,
                join_all(work).map(|_| Outcome::ClientsDone).boxed(),
            );
            self.calls.start(
                Address::Clients,
                false,
                join_all(watch).then(|_| std::future::pending()).boxed(),
            );
        }
    }

    pub(super) fn open_router(&mut self, process: Option<HostId>) {
        if self.routers.is_used && !self.routers.open.contains_key(&process) {
            let plan = self.control.plan.clone();
            let open_requests = OpenRequests::new(self.random.u64(..), &plan);
            self.routers.open.insert(process, Router { open_requests, plan, alarm: None });
        }
    }

    pub(super) fn take_orders(&mut self) {
        for it in self.routers.io.take_orders() {
            self.tell_any_router(RouterStep::Order(it));
        }
    }

    pub(super) fn end_services(&mut self) {
        self.tell_any_router(RouterStep::End);
        self.at(self.now + ENDING_PERIOD, Step::EndServices);
    }

    fn tell_any_router(&mut self, step: RouterStep) {
        if let Some(&process) = self.random.choice(self.routers.open.keys()) {
            self.tell_router(process, step);
        }
    }

    pub(super) fn step_router(&mut self, process: Option<HostId>, step: RouterStep) {
        let Some(Router { open_requests, plan, alarm }) = self.routers.open.get_mut(&process)
        else {
            return;
        };
        let now = self.now;
        match step {
            RouterStep::Order(Order { operator, request, timeout, call }) => {
                open_requests.ask(
                    (operator, request),
                    timeout.map(|span| (now, span)),
                    Some(call),
                    now,
                );
            }
            RouterStep::End => {
                for name in &self.routers.endless {
                    let tasks = plan.names().iter().filter(|task| task.operator() == name).count();
                    for group in (0..tasks).map(|index| internal::first_group(index, tasks)) {
                        let end = (name.as_str().into(), NewRequest::new(group, Operation::End));
                        open_requests.ask(end, Some((now, 10 * ENDING_PERIOD)), None, now);
                    }
                }
            }
            RouterStep::Hear(response) => open_requests.hear(response),
            RouterStep::Record(record, running) => {
                *plan = running.clone();
                open_requests.take_record((record, running), process, now);
            }
            RouterStep::AskAgain(replicas) => {
                open_requests.ask_again(|it| replicas.contains(&it), now)
            }
            RouterStep::Alarm => open_requests.poll(now),
        }
        let (effects, alarm) =
            (open_requests.take_effects(), super::sooner(alarm, open_requests.deadline(), now));
        if let Some(at) = alarm {
            self.at(at, Step::Router(process));
        }
        for (WaitingCall(sender), outcome) in effects.outcomes {
            self.summary.answers += u64::from(outcome.is_ok());
            let _ = sender.send(outcome);
        }
        for (to, request) in effects.requests {
            let request = self.carried(request);
            let copies = 1 + usize::from(self.network.duplicating > 0 && self.random.bool());
            for request in std::iter::repeat_n(request, copies) {
                match process.zip(self.nodes.home(to)).filter(|(here, there)| here != there) {
                    Some((here, there)) => {
                        self.send_afar(here, there, NodeMessage::TaskRequest(to, request))
                    }
                    None => self.send(
                        (address(process), Address::Replica(to)),
                        Parcel::Replica(ReplicaInput::Request(request)),
                    ),
                }
            }
        }
    }

    /// `value`, in some runs after a trip through its encoding.
    fn carried<T: standfast::Data>(&mut self, value: T) -> T {
        match self.encodes.then(|| internal::round_trip(&value)) {
            Some(Ok(decoded)) => return decoded,
            Some(Err(error)) => self.require(Err(format!("a request or an answer: {error}"))),
            None => {}
        }
        value
    }

    pub(super) fn respond(&mut self, from: ReplicaId, process: Option<HostId>, response: Response) {
        let response = self.carried(response);
        match self.nodes.home(from).zip(process).filter(|(here, there)| here != there) {
            Some((here, there)) => {
                self.send_afar(here, there, NodeMessage::Responses(vec![response]))
            }
            None => self.send(
                (Address::Replica(from), address(process)),
                Parcel::Response(process, response),
            ),
        }
    }
}
