//! What a handler's future shares with its task: what it has done, and the outcomes of its steps.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tracing::Span;

use super::directory::{Directory, KnownActor};
use super::mail::Outcome;
use super::run::{Intent, Moment};
use super::timers::TimerChange;
use crate::base::codec::{AllowedLoss, Encoded};
use crate::base::data::Data;
use crate::base::error::{Error, ErrorKind, Result, fail};
use crate::base::failure::Failure;
use crate::base::time::Timestamp;
use crate::dataflow::operator::AsyncCall;

/// A successor runs all of a handler's steps again at once.
const MOST_STEPS: u32 = 10_000;

/// Makes one attempt at an effect.
pub(super) type Attempt =
    Box<dyn Fn(AsyncCall) -> BoxFuture<'static, Result<Encoded, Failure>> + Send>;

/// Why a handler does not go on.
pub(super) enum Halt {
    /// The program does not fit what is stored. Another program may.
    Misfit(Error),
    Failed(Error),
}

/// What it takes to carry an [`Intent`] out, or to compare it.
pub(super) enum Detail {
    None,
    /// The receiver's place in the directory, and whether two messages are equal as today's type.
    Message(usize, fn(&Encoded, &Encoded) -> bool),
    Until(Timestamp),
    Record(Box<dyn Any + Send>),
}

pub(super) struct Deed {
    pub(super) intent: Intent,
    pub(super) detail: Detail,
    /// Its number, if it is a step.
    pub(super) step: u32,
}

/// What a handler has done in one moment.
#[derive(Default)]
pub(super) struct Deeds {
    pub(super) list: Vec<Deed>,
    pub(super) dropped: Vec<u32>,
}

impl Deeds {
    /// Fails unless these are what was done in `moment` the first time.
    pub(super) fn compare(&self, moment: &Moment) -> Result<()> {
        let is_same = |old: &Intent, new: &Deed| match (old, &new.intent, &new.detail) {
            (Intent::Tell(to, old), Intent::Tell(now_to, new), Detail::Message(_, are_equal))
            | (Intent::Call(to, old), Intent::Call(now_to, new), Detail::Message(_, are_equal)) => {
                to == now_to
                    && old.name == new.name
                    && (old.body == new.body || are_equal(&old.body, &new.body))
            }
            (Intent::Transact(old), Intent::Transact(new), Detail::Message(_, are_equal))
            | (Intent::Submit(old), Intent::Submit(new), Detail::Message(_, are_equal)) => {
                let (old, new) = (&old.message, &new.message);
                old.name == new.name && (old.body == new.body || are_equal(&old.body, &new.body))
            }
            (Intent::Effect(old), Intent::Effect(new), _) => old == new,
            (Intent::Sleep, Intent::Sleep, _) | (Intent::Emit, Intent::Emit, _) => true,
            _ => false,
        };
        let same = moment
            .intents
            .iter()
            .zip(&self.list)
            .take_while(|(old, new)| is_same(old, new))
            .count();
        let [old, new] = [moment.intents.get(same), self.list.get(same).map(|deed| &deed.intent)];
        if old.is_some() || new.is_some() {
            let [old, new] =
                [old, new].map(|it| it.map_or("nothing".to_owned(), Intent::to_string));
            fail!(Incompatible, "where it first made {old}, it now makes {new}");
        }
        if self.dropped != moment.dropped {
            fail!(Incompatible, "it now gives up other steps than it first did");
        }
        Ok(())
    }
}

#[derive(Default)]
struct Slot {
    outcome: Option<Outcome>,
    waker: Option<Waker>,
    attempt: Option<Attempt>,
}

pub(super) struct Notes {
    pub(super) now: Timestamp,
    pub(super) random: fastrand::Rng,
    pub(super) deeds: Deeds,
    /// These two take effect with the state, when the handler ends.
    pub(super) timers: Vec<TimerChange>,
    pub(super) deletes: bool,
    pub(super) halt: Option<Halt>,
    /// How many steps wait for their outcome.
    pub(super) open: u32,
    steps: u32,
    slots: BTreeMap<u32, Slot>,
    bytes: usize,
}

impl Notes {
    /// Begins a moment. Returns whom to wake for its outcome.
    #[inline]
    pub(super) fn begin(&mut self, moment: &Moment) -> Option<Waker> {
        self.now = moment.now;
        let (step, outcome) = moment.outcome.as_ref()?;
        let slot = self.slots.get_mut(step).filter(|slot| slot.outcome.is_none())?;
        slot.outcome = Some(outcome.clone());
        self.open -= 1;
        slot.waker.take()
    }

    /// Makes it ready for another run. The last must have had no steps.
    #[inline]
    pub(super) fn reset(&mut self, run: u64) {
        (self.bytes, self.deletes) = (0, false);
        self.random.seed(run);
    }

    pub(super) fn has_had_steps(&self) -> bool {
        self.steps > 0
    }

    pub(super) fn attempt(&self, step: u32) -> Option<&Attempt> {
        self.slots.get(&step)?.attempt.as_ref()
    }
}

/// What a task's handlers share.
pub(super) struct Surroundings {
    pub(super) directory: Directory,
    pub(super) actor: String,
    /// That of the actor in the directory.
    pub(super) place: usize,
    /// The setting `checkpoint.drop_state`.
    pub(super) dropped: Vec<String>,
    pub(super) most_mail_bytes: usize,
    pub(super) is_primary: AtomicBool,
}

impl Surroundings {
    /// A span for this `kind` of work on `message`. A standby that does the same work has none.
    #[inline]
    pub(super) fn span(&self, kind: &str, message: &super::mail::Message) -> Span {
        match !message.trace.is_none() && self.is_primary.load(Relaxed) {
            true => message.trace.span(kind, &self.actor, &message.name),
            false => Span::none(),
        }
    }
    pub(super) fn own(&self) -> &KnownActor {
        &self.directory.actors[self.place]
    }

    #[inline]
    pub(super) fn allowed_loss(&self) -> AllowedLoss<'_> {
        AllowedLoss { operator: &self.actor, dropped: &self.dropped, is_lenient: false }
    }
}

pub(super) struct Script {
    pub(super) surroundings: Arc<Surroundings>,
    pub(super) notes: Mutex<Notes>,
}

impl Script {
    pub(super) fn new(surroundings: Arc<Surroundings>) -> Self {
        let (now, deeds, timers, deletes, halt, open, steps, slots, bytes) = Default::default();
        let random = fastrand::Rng::with_seed(0);
        let notes = Notes { now, random, deeds, timers, deletes, halt, open, steps, slots, bytes };
        Self { surroundings, notes: Mutex::new(notes) }
    }

    /// Has the handler fail, once it next returns or waits.
    pub(super) fn fail(&self, error: Error) {
        self.notes.lock().halt.get_or_insert(Halt::Failed(error));
    }

    /// Notes a deed that has no outcome.
    #[inline]
    pub(super) fn add(&self, intent: Intent, detail: Detail) {
        self.note(&mut self.notes.lock(), Deed { intent, detail, step: 0 });
    }

    #[inline]
    fn note(&self, notes: &mut Notes, deed: Deed) {
        notes.bytes += size_of::<Deed>();
        notes.bytes += match &deed.intent {
            Intent::Tell(_, message) | Intent::Call(_, message) => message.body.len(),
            Intent::Transact(order) | Intent::Submit(order) => {
                crate::base::codec::heap_bytes(order)
            }
            Intent::Sleep | Intent::Effect(_) | Intent::Emit => 0,
        };
        if notes.bytes <= self.surroundings.most_mail_bytes {
            notes.deeds.list.push(deed);
        } else if notes.halt.is_none() {
            let most = bytesize::ByteSize(self.surroundings.most_mail_bytes as u64);
            let message = format!(
                "one handler may send at most {most}, which is 16 times `limits.outbox_bytes`"
            );
            notes.halt = Some(Halt::Failed(Error::new(ErrorKind::Operator, message)));
        }
    }

    pub(super) fn step<T>(
        &self,
        deed: Result<(Intent, Detail)>,
        attempt: Option<Attempt>,
    ) -> Step<'_, T> {
        let notes = &mut *self.notes.lock();
        let step = notes.steps;
        let too_many = || {
            let message = format!(
                "a handler may take at most {MOST_STEPS} steps; for more, let it tell itself to go on"
            );
            Error::new(ErrorKind::Operator, message)
        };
        match deed.and_then(|deed| if step < MOST_STEPS { Ok(deed) } else { Err(too_many()) }) {
            Ok((intent, detail)) => {
                (notes.steps, notes.open) = (step + 1, notes.open + 1);
                notes.slots.insert(step, Slot { attempt, ..Slot::default() });
                self.note(notes, Deed { intent, detail, step });
                Step { script: self, step: Some(step), output: PhantomData }
            }
            Err(error) => {
                notes.halt.get_or_insert(Halt::Failed(error));
                Step { script: self, step: None, output: PhantomData }
            }
        }
    }
}

/// A call, a transaction, a sleep or an effect of a handler, as a future of its outcome.
///
/// It is under way from the handler's next wait on, so several can run at once. Dropping it ends a
/// sleep, and the attempts at an effect. A call is still handled and a transaction still runs, and the answer is ignored.
///
/// Each fails with [`Cancelled`](crate::ErrorKind::Cancelled) if the handler is cancelled from outside.
#[must_use = "a step is given up when it is dropped"]
pub struct Step<'a, T> {
    script: &'a Script,
    /// None once it has nothing more to give.
    step: Option<u32>,
    output: PhantomData<fn() -> T>,
}

impl<T: Data> Future for Step<'_, T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let (script, Some(step)) = (self.script, self.step) else { return Poll::Pending };
        let mut notes = script.notes.lock();
        let Some(slot) = notes.slots.get_mut(&step) else { return Poll::Pending };
        let Some(outcome) = slot.outcome.take() else {
            slot.waker = Some(cx.waker().clone());
            return Poll::Pending;
        };
        let _slot = notes.slots.remove(&step);
        drop(notes);
        self.step = None;
        match outcome.map(|result| result.read(script.surroundings.allowed_loss())) {
            Ok(Ok(result)) => Poll::Ready(Ok(result)),
            Err(error) => Poll::Ready(Err(*error)),
            Ok(Err(error)) => {
                let error = error.within("the result of one of its steps has another type now");
                script.notes.lock().halt.get_or_insert(Halt::Misfit(error));
                Poll::Pending
            }
        }
    }
}

impl<T> Drop for Step<'_, T> {
    fn drop(&mut self) {
        let Some(step) = self.step else { return };
        let mut notes = self.script.notes.lock();
        let slot = notes.slots.remove(&step);
        if slot.as_ref().is_some_and(|slot| slot.outcome.is_none()) {
            notes.open -= 1;
            notes.deeds.dropped.push(step);
        }
        drop(notes);
    }
}

impl<T> fmt::Debug for Step<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Step").field(&self.step).finish()
    }
}
