//! What a node does for its own replicas and its own application, whoever supervises.

use std::sync::Arc;
use std::time::Duration;

use standfast_replication::{HostId, JobRecord, Seat, TaskId, Time};

use super::Node;
use crate::base::error::{Error, ErrorKind, Result, fail};
use crate::base::event::Event;
use crate::dataflow::shape::Shape;
use crate::driver::Command;
use crate::driver::cluster::wire::Word;
use crate::engine::coordinator::{Request, Responder, Stimulus};
use crate::engine::replica::{Input, Notification, Stage};

const VITALS_PERIOD: Duration = Duration::from_millis(250);

impl Node<'_> {
    fn tell_leader(&mut self, word: Word) {
        self.tell(self.leader, word);
    }

    pub(super) fn take_command(&mut self, command: Command) {
        match command {
            Command::Stimulus(Stimulus::Notification(envelope)) => {
                if matches!(envelope.body, Notification::Status(_)) {
                    // So that the supervisor's counts are final when it finds the job done.
                    let vitals = self.home.shared.board.vitals(|task, _| task == envelope.task);
                    self.tell(self.leader.filter(|&it| it != self.me), Word::Vitals(vitals));
                }
                self.tell_leader(Word::Notification(envelope));
            }
            Command::Stimulus(Stimulus::Request(request, responder)) => {
                self.ask(request, responder)
            }
            Command::Stimulus(_) => {}
            Command::Stop(intent) => {
                self.roster.intend(intent);
                // The supervisor's own deadline comes first, as its error says more.
                let patience =
                    self.home.plan.config.stop_timeout + 2 * self.cluster.failure_timeout;
                self.leave_by.get_or_insert(self.home.shared.clock.now() + patience);
            }
            Command::Abandon => self.end(Err(Error::stopped())),
        }
    }

    fn ask(&mut self, request: Request, responder: Responder) {
        if matches!(request, Request::Reconfigure(_)) {
            let message = "a cluster takes new settings by a rolling restart, not by `reconfigure`";
            return drop(responder.send(Err(Error::new(ErrorKind::Request, message))));
        }
        self.last_request += 1;
        let word = Word::Request(self.last_request, request.clone());
        if let Err(error) = word.frame() {
            return drop(responder.send(Err(error)));
        }
        self.requests.insert(self.last_request, (request, responder));
        self.tell_leader(word);
    }

    /// Tells a new supervisor all that the last may have known.
    pub(super) fn repeat_to_leader(&mut self) {
        self.home.shared.addresses.iter().for_each(|it| it.deliver(Input::Reconnected(None)));
        self.tell_leader(Word::Dead(self.home.crew.dead(), None));
        // A fault may have struck already, and a second could roll the job back.
        let is_fault = |request: &Request| matches!(request, Request::Inject(..));
        for (_, (_, responder)) in self.requests.extract_if(.., |_, (request, _)| is_fault(request))
        {
            let message = "the supervisor changed, so the fault may or may not have struck";
            let _ = responder.send(Err(Error::new(ErrorKind::Request, message)));
        }
        let again =
            self.requests.iter().map(|(&number, (it, _))| Word::Request(number, it.clone()));
        again.collect::<Vec<_>>().into_iter().for_each(|word| self.tell_leader(word));
    }

    /// The chores that go by the clock.
    pub(super) fn watch(&mut self, now: Time) {
        for stuck in self.home.crew.watch(now) {
            if let Err(error) = self.home.crew.hire(1) {
                self.end(Err(error));
            }
            tracing::debug!(thread = stuck.thread.0, "a worker thread is replaced");
            self.announce(Event::ThreadAbandoned { task: stuck.task });
            self.tell_leader(Word::Dead(self.home.crew.dead(), stuck.culprit));
        }
        if now >= self.vitals_due {
            self.vitals_due = now + VITALS_PERIOD;
            let is_here = |task: TaskId| {
                self.record.tasks.get(task.0).is_some_and(|it| it.primary.host == self.me)
            };
            let vitals = self
                .home
                .shared
                .board
                .vitals(|task, it| is_here(task) && it.fence == self.record.fence(task));
            self.tell(self.peers.linked(), Word::Vitals(vitals));
            let cancelled =
                self.requests.extract_if(.., |_, (_, responder)| responder.is_canceled());
            let cancelled: Vec<_> = cancelled.map(|(number, _)| Word::Cancel(number)).collect();
            cancelled.into_iter().for_each(|word| self.tell_leader(word));
        }
        self.check_leave(now);
    }

    pub(super) fn obey(&mut self, from: HostId, word: Word) {
        let shared = self.home.shared.clone();
        match word {
            Word::Record { record, shape, job } => {
                self.take_record(record, &shape, job).unwrap_or_else(|error| self.end(Err(error)));
            }
            Word::Spawned(replicas) => self.reconnect(|seat| replicas.contains(&seat.replica)),
            Word::Vitals(all) => {
                for (task, vitals) in all {
                    shared.board.update(task, vitals.fence, |known| *known = vitals);
                }
            }
            Word::Answer(number, answer) => {
                self.requests.remove(&number).map(|(_, responder)| responder.send(answer));
            }
            // The rest counts only from the supervisor of the latest term.
            _ if from != self.me && self.leader != Some(from) => {}
            Word::Started => self.home.start(),
            Word::Event(event) => self.announce(event),
            Word::Query(to, number, key) => shared.deliver(to, Input::Query(number, key)),
            Word::Panic(replica) => shared.deliver(replica, Input::Panic),
            Word::Kill(replica) => shared.kill(replica),
            _ => {}
        }
    }

    fn take_record(&mut self, record: Arc<JobRecord>, shape: &Shape, job: u64) -> Result<()> {
        if !record.supersedes(&self.record) {
            return Ok(());
        }
        let known = self.stage.take().filter(|it| it.plan.shape == *shape && it.job == job);
        let stage = match known {
            Some(stage) => stage,
            None => match self.home.plan.in_shape(shape) {
                Some(plan) => {
                    Arc::new(Stage { plan: Arc::new(plan), store: self.store.clone(), job })
                }
                None => {
                    fail!(Incompatible, "the cluster runs another job graph than this node has")
                }
            },
        };
        self.home.shared.mesh.route(&record);
        let spawned = self.home.crew.apply(&record, &stage, Some(self.me));
        if !spawned.is_empty() {
            self.tell(self.peers.linked(), Word::Spawned(spawned));
        }
        (self.record, self.stage) = (record, Some(stage));
        Ok(())
    }

    /// Tells the replicas here that what they sent to these seats may have been lost.
    pub(super) fn reconnect(&self, is_new: impl Fn(Seat) -> bool) {
        let Some(stage) = &self.stage else { return };
        for (task, seat) in self.record.seats().filter(|&(_, seat)| is_new(seat)) {
            for peer in stage.plan.peers_of(&self.record, task, seat) {
                self.home.shared.deliver(peer, Input::Reconnected(Some(seat.replica)));
            }
        }
    }
}
