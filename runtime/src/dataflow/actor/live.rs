//! Handlers as futures. Keeping one between its moments only saves running it again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};

use futures::future::BoxFuture;
use tracing::Span;

use super::context::Cx;
use super::directory::message_name;
use super::mail::{Address, Message, Name, encode};
use super::run::Moment;
use super::script::{Deeds, Halt, Script, Surroundings};
use super::timers::TimerChange;
use super::{Actor, Handles};
use crate::base::codec::{AllowedLoss, Encoded};
use crate::base::data::Data;
use crate::base::error::{Error, ErrorKind, Result, contain, excerpt};

/// A task keeps futures of up to twice this weight.
const GENERATION_BYTES: usize = 8 << 20;
/// What a future weighs beside its state and its message.
const FUTURE_BYTES: usize = 2048;
/// Combinators wake themselves a few times. A future that goes on doing so waits for something else.
const MOST_POLLS: usize = 100_000;

const FOREIGN: &str = "the handler awaits something that is not a call, a sleep or an effect of its `Cx`, so it \
    could not go on after a failover; put that into `Cx::effect`";

type Handling<A> = BoxFuture<'static, (<A as Actor>::Key, A, Result<Encoded>)>;
type Begin<A> = fn(Option<A>, &Encoded, Cx<A>) -> Result<Handling<A>>;

/// An actor's handler for one type of message.
pub(crate) struct Handler<A: Actor> {
    pub(crate) name: Name,
    /// Whether a message can be read.
    pub(super) check: fn(&Encoded, AllowedLoss<'_>) -> Result<()>,
    begin: Begin<A>,
}

impl<A: Actor> Handler<A> {
    pub(crate) fn new<M: Data>() -> Self
    where
        A: Handles<M>,
    {
        let begin: Begin<A> = |state, body, cx| {
            let message: M = body.read(cx.script.surroundings.allowed_loss())?;
            Ok(Box::pin(async move {
                let is_new = state.is_none();
                let mut state = state.unwrap_or_default();
                if is_new {
                    state.started(&cx).await;
                }
                let answer = encode("the answer", &state.handle(message, &cx).await);
                (cx.key, state, answer)
            }))
        };
        let check =
            |body: &Encoded, allowed_loss: AllowedLoss<'_>| body.read::<M>(allowed_loss).map(drop);
        Self { name: message_name::<A, M>(), check, begin }
    }

    /// The one that only starts an instance, for a transaction.
    pub(crate) fn starting() -> Self {
        let begin: Begin<A> = |state, _, cx| {
            Ok(Box::pin(async move {
                let mut state = state.unwrap_or_default();
                state.started(&cx).await;
                cx.script.notes.lock().deletes = false;
                (cx.key, state, Ok(Encoded::unit()))
            }))
        };
        Self { name: Message::start().name, check: |_, _| Ok(()), begin }
    }
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl Woken {
    #[inline]
    fn take(&self) -> bool {
        self.0.load(Relaxed) && self.0.swap(false, Relaxed)
    }
}

/// What a future runs with. Handlers that never wait pass it on to the next.
struct Stage {
    script: Arc<Script>,
    woken: Arc<Woken>,
    waker: Waker,
}

/// All that a handler leaves when it ends well.
pub(super) struct Ending<A: Actor> {
    pub(super) key: A::Key,
    /// None if it has deleted its instance.
    pub(super) state: Option<A>,
    pub(super) answer: Encoded,
    pub(super) timers: Vec<TimerChange>,
    has_had_steps: bool,
}

/// A future whose drop cannot unwind.
struct Contained<A: Actor>(Option<Handling<A>>);

impl<A: Actor> Drop for Contained<A> {
    fn drop(&mut self) {
        let _ = contain(|| self.0 = None);
    }
}

pub(super) struct Live<A: Actor> {
    future: Contained<A>,
    stage: Stage,
    /// Its run, and how many moments of that it has had.
    place: (u64, u32),
    bytes: usize,
    /// If its message is traced. It ends with the handler, or when this future is dropped.
    pub(super) span: Span,
}

impl<A: Actor> Live<A> {
    pub(super) fn script(&self) -> &Script {
        &self.stage.script
    }

    /// Runs it through `moment`, and leaves what it did in `deeds`.
    #[inline]
    pub(super) fn play(
        &mut self,
        moment: &Moment,
        deeds: &mut Deeds,
    ) -> Result<Option<Ending<A>>, Halt> {
        let Stage { script, woken, waker } = &self.stage;
        let failed = |message: &str| Halt::Failed(Error::new(ErrorKind::Operator, message));
        deeds.list.clear();
        deeds.dropped.clear();
        let Some(future) = self.future.0.as_mut().filter(|_| !woken.take()) else {
            return Err(failed(FOREIGN));
        };
        let awaiting = {
            let mut notes = script.notes.lock();
            if self.place.1 == 0 {
                notes.reset(self.place.0);
            }
            notes.begin(moment)
        };
        self.place.1 += 1;
        let _span = self.span.enter();
        let polled = contain(|| {
            if let Some(awaiting) = awaiting {
                awaiting.wake();
                woken.take();
            }
            for _ in 0..MOST_POLLS {
                let polled = future.as_mut().poll(&mut Context::from_waker(waker));
                if !woken.take() || polled.is_ready() {
                    return Some(polled);
                }
            }
            None
        });
        let notes = &mut *script.notes.lock();
        std::mem::swap(&mut notes.deeds, deeds);
        notes.halt.take().map_or(Ok(()), Err)?;
        match polled {
            Ok(Some(Poll::Ready((key, state, answer)))) => Ok(Some(Ending {
                key,
                state: Some(state).filter(|_| !notes.deletes),
                answer: answer.map_err(Halt::Failed)?,
                timers: std::mem::take(&mut notes.timers),
                has_had_steps: notes.has_had_steps(),
            })),
            Ok(Some(Poll::Pending)) if notes.open > 0 => Ok(None),
            Ok(_) => Err(failed(FOREIGN)),
            Err(panic) => {
                Err(failed(&format!("the handler panicked: {}", excerpt(&panic.to_string(), 1000))))
            }
        }
    }
}

/// The futures that a task keeps. When the young ones weigh too much, the old ones are dropped.
pub(super) struct Lives<A: Actor> {
    pub(super) surroundings: Arc<Surroundings>,
    young: BTreeMap<Address, Live<A>>,
    old: BTreeMap<Address, Live<A>>,
    young_bytes: usize,
    spare: Option<Stage>,
}

impl<A: Actor> Lives<A> {
    pub(super) fn new(surroundings: Arc<Surroundings>) -> Self {
        Self {
            surroundings,
            young: BTreeMap::new(),
            old: BTreeMap::new(),
            young_bytes: 0,
            spare: None,
        }
    }

    /// The future of the run `id`, before its first moment.
    #[inline]
    pub(super) fn begin(
        &mut self,
        handler: &Handler<A>,
        (id, body): (u64, &Encoded),
        (key, state): (A::Key, Option<A>),
    ) -> Result<Live<A>> {
        let stage = self.spare.take().unwrap_or_else(|| {
            let (script, woken) = (Script::new(self.surroundings.clone()), Arc::<Woken>::default());
            Stage { script: Arc::new(script), waker: woken.clone().into(), woken }
        });
        let bytes = FUTURE_BYTES + body.len() + crate::base::codec::heap_bytes(&state);
        let future = (handler.begin)(state, body, Cx { key, script: stage.script.clone() })?;
        Ok(Live {
            future: Contained(Some(future)),
            stage,
            place: (id, 0),
            bytes,
            span: Span::none(),
        })
    }

    #[inline]
    pub(super) fn end(&mut self, live: Live<A>, ending: &Ending<A>) {
        let Live { future, stage, .. } = live;
        drop(future);
        if !ending.has_had_steps && Arc::strong_count(&stage.woken) == 2 && !stage.woken.take() {
            self.spare = Some(stage);
        }
    }

    /// The future of the instance, if it has had just so many moments of that run.
    pub(super) fn take(&mut self, of: &Address, place: (u64, u32)) -> Option<Live<A>> {
        let young = self.young.remove(of).inspect(|live| self.young_bytes -= live.bytes);
        young.or_else(|| self.old.remove(of)).filter(|live| live.place == place)
    }

    pub(super) fn keep(&mut self, of: &Address, live: Live<A>) {
        if self.surroundings.directory.always_replays {
            return;
        }
        self.young_bytes += live.bytes;
        self.young_bytes -= self.young.insert(of.clone(), live).map_or(0, |stale| stale.bytes);
        if self.young_bytes > GENERATION_BYTES {
            (self.old, self.young_bytes) = (std::mem::take(&mut self.young), 0);
        }
    }
}
