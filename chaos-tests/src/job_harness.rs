//! A job's actors, worked by hand.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures::channel::oneshot;
use parking_lot::Mutex;
use standfast::internal::{self, Graph, JobRig, NewRequest, Packet, Plan, Transport};
use standfast::{AsyncCall, Config, Data, DeadLetter, ErrorKind, Failure, Job, Result, Timestamp};

type Responder = oneshot::Sender<Result<Packet>>;
type Orders = Arc<Mutex<Vec<(Arc<str>, NewRequest, Responder)>>>;

/// Runs a job's actors, services and operators on the calling thread, with a clock that moves only when told
/// to. That starts at 0. Sources give nothing, and what comes to a sink is kept for [`Self::output`].
///
/// After every wait a handler is run again from its start, as after a failover. So one that would not do the
/// same again is found at once.
///
/// ```
/// # use serde::{Deserialize, Serialize};
/// # use standfast::{Actor, Cx, Handles, Job, When};
/// # #[derive(Clone, Default, Serialize, Deserialize)]
/// # struct Lamp { is_on: bool }
/// # impl Actor for Lamp { type Key = u8; }
/// # impl Handles<bool> for Lamp {
/// #     type Answer = ();
/// #     async fn handle(&mut self, is_on: bool, cx: &Cx<Self>) {
/// #         self.is_on = is_on;
/// #         if is_on { cx.set_timer("off", When::After(Duration::from_secs(60)), false) }
/// #     }
/// # }
/// use std::time::Duration;
///
/// let job = Job::new("house");
/// let lamps = job.actor::<Lamp>("lamps").handles::<bool>().add();
/// let mut harness = standfast_chaos::JobHarness::new(job)?;
///
/// harness.run(lamps.ask(7, true))?;
/// harness.restore()?;
/// harness.advance_clock(Duration::from_secs(60))?;
/// assert!(!harness.run(lamps.get(7))?.unwrap().is_on);
/// # Ok::<(), standfast::Error>(())
/// ```
#[derive(Debug)]
pub struct JobHarness {
    graph: Arc<Graph>,
    rig: JobRig,
    now: Timestamp,
    orders: Orders,
    open: BTreeMap<u64, Responder>,
}

impl JobHarness {
    /// A harness around `job`, whose handles then work in [`Self::run`].
    pub fn new(job: Job) -> Result<Self> {
        let orders = Orders::default();
        let sent = orders.clone();
        let transport: Transport = Arc::new(move |operator, request, _| {
            let (responder, outcome) = oneshot::channel();
            sent.lock().push((operator, request, responder));
            Box::pin(async {
                outcome.await.unwrap_or_else(|_| {
                    Err(internal::error(ErrorKind::Stopped, "the harness is gone"))
                })
            })
        });
        let graph = Arc::new(internal::graph_with(job, transport).0);
        graph.always_replay();
        let rig = JobRig::new(Plan::new(graph.clone(), Config::new())?);
        Ok(Self { graph, rig, now: Timestamp::default(), orders, open: BTreeMap::new() })
    }

    /// From now on, each attempt at an effect of this `name` gives what `fake` returns. An effect that is
    /// not faked runs as it is, without an async runtime.
    pub fn fake<T: Data>(
        &mut self,
        name: &str,
        fake: impl Fn(AsyncCall) -> Result<T, Failure> + Send + Sync + 'static,
    ) -> Result<()> {
        self.graph.fake_effect(name, fake);
        self.restore()
    }

    /// Runs `request`, which may be any future that waits only for the job's handles, and all the work that follows.
    ///
    /// # Errors
    /// The request's own, or [`Timeout`](ErrorKind::Timeout) if it cannot end before the clock moves. The message
    /// then says what the handlers wait for. To go on with such a request later, pass it as `&mut`.
    pub fn run<T>(&mut self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let mut request = pin!(request);
        loop {
            if let Poll::Ready(outcome) =
                request.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            {
                return self.work().and(outcome);
            }
            if !self.work()? {
                return Err(internal::error(ErrorKind::Timeout, self.explain_wait()));
            }
        }
    }

    fn explain_wait(&mut self) -> String {
        let mut text = "it has no answer yet".to_owned();
        for (actor, snapshot) in self.rig.actors() {
            for it in snapshot.longest_waiting {
                text += &match it.held {
                    Some(reason) => {
                        format!("; {actor} {} is held in `{}`: {reason}", it.key, it.message)
                    }
                    None => {
                        format!("; {actor} {} waits for {}", it.key, it.waits_for.join(", and "))
                    }
                };
            }
        }
        text
    }

    /// Returns whether any request was answered.
    fn work(&mut self) -> Result<bool> {
        for (operator, request, responder) in std::mem::take(&mut *self.orders.lock()) {
            self.open.insert(self.rig.ask(&operator, request)?, responder);
        }
        self.rig.work(self.now)?;
        let is_any = !self.rig.answers.is_empty();
        for (number, outcome) in self.rig.answers.drain(..) {
            self.open.remove(&number).map(|responder| responder.send(outcome));
        }
        Ok(is_any)
    }

    /// Moves the clock, and stops on the way for each timer, sleep and retry of an effect.
    pub fn advance_clock(&mut self, by: Duration) -> Result<()> {
        let end = self.now + by;
        while self.now < end {
            self.now =
                self.rig.next_due().filter(|&due| due > self.now).map_or(end, |due| due.min(end));
            self.work()?;
        }
        Ok(())
    }

    /// The clock.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// Encodes all state, mail, timers and waiting handlers, and goes on from what is decoded, as after a restart.
    pub fn restore(&mut self) -> Result<()> {
        self.rig.restore()?;
        self.work().map(drop)
    }

    /// Takes the records that have come to the sink or output `name`.
    pub fn output<T: Data>(&mut self, name: &str) -> Result<Vec<T>> {
        self.rig.take_output(name)
    }

    /// Takes the messages that have been given up.
    pub fn dead_letters(&mut self) -> Vec<DeadLetter> {
        std::mem::take(&mut self.rig.dead_letters)
    }
}
