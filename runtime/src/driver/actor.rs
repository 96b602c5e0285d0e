//! A replica as an actix actor.
//!
//! Handlers only hand messages to the core, which queues them, so the mailbox drains at once and
//! control is never stuck behind data. Credit is what bounds that data. One long-lived future does
//! the work, a short turn at a time.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{self, Poll};
use std::time::Duration;

use actix::dev::channel::{AddressReceiver, channel};
use actix::{Actor, ActorContext, ActorFuture, Addr, AsyncContext, Context, Handler};
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use standfast_replication::{ReplicaId, Time};
use tokio::time::Sleep;

use super::Shared;
use super::meter::Meter;

use crate::base::blocking;
use crate::base::sync::{Raised, Signal, Tray};
use crate::engine::coordinator::CoordinatorInput;
use crate::engine::replica::{Replica, ReplicaInput, ReplicaReply};
use crate::engine::task::Pace;

/// A turn must be long beside the fixed cost of a stride, or strides shrink to one record. Without
/// optimisation that cost alone is about 100 µs.
const TURN: Duration = Duration::from_micros(if cfg!(debug_assertions) { 2000 } else { 100 });
/// That cost grows with a task's channels, so it has one more such turn for every so many.
const CHANNELS_A_TURN: usize = 16;
/// With so many channels a task hears from each in every checkpoint. That must not stop all its neighbours each time.
const MANY_CHANNELS: usize = 64;
/// The room for messages that an actor keeps after a burst.
const KEPT_MESSAGES: usize = 64;
const LONGEST_STRIDE: usize = 4096;
const PIECE_ROWS: usize = 1024;
/// A checkpoint takes many hops, and behind slow records each would wait for a stride, so what a
/// replica sends meanwhile within the process is urgent. Only so often: among quick records each
/// interruption makes smaller batches, and those make more interruptions.
const MOST_HURRIED: usize = 32;
/// So that a flood of urgent messages cannot stop the records.
const MOST_PUT_OFF: usize = 8;

/// What the replicas on one thread share.
#[derive(Default)]
pub(super) struct WorkerState {
    pub(super) signal: Signal,
    /// The replica that is working now, or 0.
    pub(super) occupant: AtomicU64,
}

/// Each with whether it is urgent.
type Inputs = Tray<(ReplicaInput, bool)>;

/// There are inputs in the tray.
struct Deliver;
struct Kill(#[expect(dead_code, reason = "it acts by being dropped")] Raised);

impl actix::Message for Deliver {
    type Result = ();
}

impl actix::Message for Kill {
    type Result = ();
}

/// Reaches a replica's actor, from before it has started.
pub(super) struct Address {
    addr: Addr<ReplicaActor>,
    inputs: Arc<Inputs>,
    signal: Signal,
    is_wide: bool,
}

pub(super) struct Mailbox(AddressReceiver<ReplicaActor>, Arc<Inputs>);

impl Address {
    /// For a replica with so many `channels`.
    pub(super) fn new(signal: Signal, channels: usize) -> (Self, Mailbox) {
        let ((sender, receiver), inputs) = (channel(0), Arc::new(Tray::new()));
        let mailbox = Mailbox(receiver, inputs.clone());
        (
            Self { addr: Addr::new(sender), inputs, signal, is_wide: channels >= MANY_CHANNELS },
            mailbox,
        )
    }

    pub(super) fn deliver(&self, input: ReplicaInput) {
        self.deliver_hurried(input, false);
    }

    /// With `hurried`, even plain data is urgent.
    pub(super) fn deliver_hurried(&self, input: ReplicaInput, hurried: bool) {
        let urgent = match &input {
            ReplicaInput::Message(it) => !self.is_wide && (hurried || it.body.is_urgent()),
            input => !matches!(input, ReplicaInput::Request(_)),
        };
        if self.inputs.put((input, urgent), urgent.then_some(&self.signal)) {
            self.addr.do_send(Deliver);
        }
    }

    pub(super) fn kill(self) {
        self.addr.do_send(Kill(self.signal.raise()));
    }
}

pub(super) struct ReplicaActor {
    id: ReplicaId,
    /// `None` once it is killed. It says no goodbye.
    replica: Option<Box<Replica>>,
    inputs: Arc<Inputs>,
    taken: Vec<(ReplicaInput, bool)>,
    shared: Arc<Shared>,
    worker: Arc<WorkerState>,
    span: tracing::Span,
    calls: FuturesUnordered<BoxFuture<'static, ReplicaReply>>,
    alarm: Pin<Box<Sleep>>,
    stride: usize,
    /// An urgent message has come, and is acted on before any more records.
    pressed: bool,
    /// How often in a row that has put the next stride off.
    put_off: usize,
    /// How often it has sent in a hurry during this checkpoint.
    hurried: usize,
    meter: Meter,
}

impl ReplicaActor {
    pub(super) fn start(
        replica: Box<Replica>,
        Mailbox(receiver, inputs): Mailbox,
        shared: Arc<Shared>,
        worker: Arc<WorkerState>,
    ) {
        let id = replica.id();
        Context::with_receiver(receiver).run(Self {
            id,
            span: tracing::info_span!("replica", task = %replica.name(), id = id.0),
            replica: Some(replica),
            inputs,
            taken: Vec::new(),
            shared,
            worker,
            calls: FuturesUnordered::new(),
            alarm: Box::pin(tokio::time::sleep(Duration::ZERO)),
            stride: 1,
            pressed: false,
            put_off: 0,
            hurried: 0,
            meter: Meter::default(),
        });
    }

    /// Works for one turn. Returns whether there is more to do at once, or else until when there
    /// is nothing.
    fn turn(&mut self, task: &mut task::Context<'_>) -> Result<(), Option<Time>> {
        let Self { replica: Some(replica), shared, worker, calls, .. } = self else {
            return Err(None);
        };
        let turn = TURN * (1 + replica.channels() / CHANNELS_A_TURN) as u32;
        let started = shared.clock.now();
        let mut now = started;
        loop {
            while let Poll::Ready(Some(reply)) = calls.poll_next_unpin(task) {
                replica.handle(ReplicaInput::Reply(reply), now);
                now = shared.clock.now();
                self.pressed |= replica.is_checkpointing();
            }
            let pressed = std::mem::take(&mut self.pressed) && self.put_off < MOST_PUT_OFF;
            self.put_off = if pressed { self.put_off + 1 } else { 0 };
            let stride = if pressed { 0 } else { self.stride };
            let pace = Pace { stride, piece_rows: PIECE_ROWS, signal: &worker.signal };
            let worked = blocking::during(|| replica.work(now, pace));
            self.meter.count(replica, &shared.board);
            let checkpointing = replica.is_checkpointing();
            if !checkpointing {
                self.hurried = 0;
            }
            let hurried = checkpointing && self.hurried < MOST_HURRIED;
            let effects = replica.effects();
            let called = !effects.calls.is_empty();
            calls.extend(effects.calls.drain(..).map(|call| shared.start(call)));
            self.hurried += usize::from(hurried && !effects.messages.is_empty());
            for (to, it) in effects.messages.drain(..) {
                shared.send(to, it, hurried);
            }
            shared.respond(&mut effects.responses);
            for it in effects.notifications.drain(..) {
                shared.tell_coordinator(CoordinatorInput::Notification(it));
            }

            let before = std::mem::replace(&mut now, shared.clock.now());
            self.stride = fit_stride(self.stride, worked.units as usize, now - before, turn);
            let rests = !worked.busy && !called && !pressed;
            if rests || now - started >= turn || worker.signal.is_raised() {
                let reading = self.meter.turn((started, now), replica, &shared.board);
                return if rests {
                    Err(worked.deadline.into_iter().chain(reading).min())
                } else {
                    Ok(())
                };
            }
        }
    }
}

/// The clock is read once a stride, so a stride should be a fraction of a turn.
fn fit_stride(stride: usize, units: usize, took: Duration, turn: Duration) -> usize {
    if units > 0 && took > 2 * turn {
        (units as u128 * turn.as_nanos() / took.as_nanos()).max(1) as usize
    } else if units >= stride && took < turn / 2 {
        (stride * 2).min(LONGEST_STRIDE)
    } else {
        stride
    }
}

struct Work;

impl ActorFuture<ReplicaActor> for Work {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        actor: &mut ReplicaActor,
        _: &mut Context<ReplicaActor>,
        task: &mut task::Context<'_>,
    ) -> Poll<()> {
        let _span = actor.span.clone().entered();
        actor.worker.occupant.store(actor.id.0, Relaxed);
        let again = match actor.turn(task) {
            Ok(()) => true,
            Err(None) => false,
            Err(Some(deadline)) => {
                let deadline = actor.shared.clock.instant(deadline);
                if actor.alarm.deadline() != deadline {
                    actor.alarm.as_mut().reset(deadline);
                }
                actor.alarm.poll_unpin(task).is_ready()
            }
        };
        actor.worker.occupant.store(0, Relaxed);
        if again {
            // Polled once, this has us woken only after timers and neighbours have had their turn.
            let _ = std::pin::pin!(tokio::task::yield_now()).poll(task);
        }
        Poll::Pending
    }
}

impl Actor for ReplicaActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.spawn(Work);
    }
}

impl Handler<Deliver> for ReplicaActor {
    type Result = ();

    fn handle(&mut self, _: Deliver, _: &mut Context<Self>) {
        self.inputs.take(&mut self.taken);
        let now = self.shared.clock.now();
        for (input, urgent) in self.taken.drain(..) {
            if let Some(replica) = &mut self.replica {
                self.pressed |= urgent;
                replica.handle(input, now);
            }
        }
        self.taken.shrink_to(KEPT_MESSAGES);
    }
}

impl Handler<Kill> for ReplicaActor {
    type Result = ();

    fn handle(&mut self, _: Kill, context: &mut Context<Self>) {
        // Freeing a large state would stall the neighbours.
        let replica = self.replica.take();
        self.shared.blocking.spawn_blocking(|| drop(replica));
        context.terminate();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Where strides come to rest if each takes `fixed`, and `each` more for a record.
    fn settled(from: usize, fixed: Duration, each: Duration) -> usize {
        (0..20)
            .fold(from, |stride, _| fit_stride(stride, stride, fixed + each * stride as u32, TURN))
    }

    #[test]
    fn quick_records_share_the_fixed_cost_of_a_stride_and_slow_ones_go_alone() {
        let (fixed, each) = if cfg!(debug_assertions) { (100_000, 4000) } else { (5000, 200) };
        let [fixed, each] = [fixed, each].map(Duration::from_nanos);
        assert_eq!(settled(1, fixed, each), 256);
        assert_eq!(settled(LONGEST_STRIDE, fixed, Duration::from_millis(5)), 1);
    }
}
