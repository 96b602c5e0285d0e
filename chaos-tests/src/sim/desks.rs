//! Driving clients, and the production switchboard of each process.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use standfast::internal::{
    self, Errand, NodeMessage, Plan, ReplicaInput, Response, Switchboard, Wish,
};
use standfast_replication::{HostId, JobRecord, ReplicaId, Time};

use super::calls::Outcome;
use super::network::Address;
use super::{Parcel, Step, World};
use crate::office::{Judge, Office, Order, Ticket};

/// An end is said again this often, as whoever said it may have died.
const ENDING_PERIOD: Duration = Duration::from_millis(10);

pub(super) enum DeskStep {
    Order(Order),
    /// Ends every service and input.
    End,
    Hear(Response),
    Record(Arc<JobRecord>, Arc<Plan>),
    AskAgain(Vec<ReplicaId>),
    Alarm,
}

struct Desk {
    switchboard: Switchboard<Ticket>,
    plan: Arc<Plan>,
    alarm: Option<Time>,
}

/// A process is a node, or without a cluster the only one.
pub(super) struct Desks {
    open: BTreeMap<Option<HostId>, Desk>,
    office: Office,
    /// The operators that wait for an end.
    endless: Vec<String>,
    is_used: bool,
    pub(super) judges: Vec<Judge>,
}

impl Desks {
    pub(super) fn new(office: Office, endless: Vec<String>) -> Self {
        Self { open: BTreeMap::new(), office, endless, is_used: false, judges: Vec::new() }
    }

    /// A process has died, and its questions with it.
    pub(super) fn close(&mut self, process: Option<HostId>) {
        self.open.remove(&process);
    }
}

fn address(process: Option<HostId>) -> Address {
    process.map_or(Address::Supervisor, Address::Node)
}

impl World<'_> {
    pub(super) fn start_clients(&mut self) {
        self.desks.is_used = !self.suite.casts.is_empty() || !self.desks.endless.is_empty();
        let (mut work, mut watch) = (Vec::new(), Vec::new());
        for cast in self.suite.casts.iter().map(|cast| cast(self.desks.office.clone())) {
            work.push(cast.work);
            watch.push(cast.watch);
            self.desks.judges.push(cast.judge);
        }
        if self.desks.is_used {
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

    pub(super) fn open_desk(&mut self, process: Option<HostId>) {
        if self.desks.is_used && !self.desks.open.contains_key(&process) {
            let plan = self.control.plan.clone();
            let switchboard = Switchboard::new(self.random.u64(..), &plan);
            self.desks.open.insert(process, Desk { switchboard, plan, alarm: None });
        }
    }

    pub(super) fn take_orders(&mut self) {
        self.desks
            .office
            .take_orders()
            .into_iter()
            .for_each(|it| self.tell_any_desk(DeskStep::Order(it)));
    }

    pub(super) fn end_services(&mut self) {
        self.tell_any_desk(DeskStep::End);
        self.at(self.now + ENDING_PERIOD, Step::EndServices);
    }

    fn tell_any_desk(&mut self, step: DeskStep) {
        if let Some(&process) = self.random.choice(self.desks.open.keys()) {
            self.tell_desk(process, step);
        }
    }

    pub(super) fn step_desk(&mut self, process: Option<HostId>, step: DeskStep) {
        let Some(Desk { switchboard, plan, alarm }) = self.desks.open.get_mut(&process) else {
            return;
        };
        let now = self.now;
        match step {
            DeskStep::Order(Order { operator, errand, timeout, ticket }) => {
                switchboard.ask(
                    (operator, errand),
                    timeout.map(|span| (now, span)),
                    Some(ticket),
                    now,
                );
            }
            DeskStep::End => {
                for name in &self.desks.endless {
                    let tasks = plan.names().iter().filter(|task| task.operator() == name).count();
                    for group in (0..tasks).map(|index| internal::first_group(index, tasks)) {
                        let end = (name.as_str().into(), Errand::new(group, Wish::End));
                        switchboard.ask(end, Some((now, 10 * ENDING_PERIOD)), None, now);
                    }
                }
            }
            DeskStep::Hear(response) => switchboard.hear(response),
            DeskStep::Record(record, running) => {
                *plan = running.clone();
                switchboard.take_record((record, running), process, now);
            }
            DeskStep::AskAgain(replicas) => switchboard.ask_again(|it| replicas.contains(&it), now),
            DeskStep::Alarm => switchboard.poll(now),
        }
        let (effects, alarm) =
            (switchboard.take_effects(), super::sooner(alarm, switchboard.deadline(), now));
        alarm.into_iter().for_each(|at| self.at(at, Step::Desk(process)));
        for (Ticket(sender), outcome) in effects.outcomes {
            self.summary.answers += u64::from(outcome.is_ok());
            let _ = sender.send(outcome);
        }
        for (to, question) in effects.questions {
            let question = self.carried(question);
            let copies = 1 + usize::from(self.network.duplicating > 0 && self.random.bool());
            for question in std::iter::repeat_n(question, copies) {
                match process.zip(self.nodes.home(to)).filter(|(here, there)| here != there) {
                    Some((here, there)) => {
                        self.send_afar(here, there, NodeMessage::Question(to, question))
                    }
                    None => self.send(
                        (address(process), Address::Replica(to)),
                        Parcel::Replica(ReplicaInput::Question(question)),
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
