//! All that a handler may do beside changing its state.

use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{Either, select};

use super::addr::Addr;
use super::mail::{Address, Instance, Message, Name, Order, encode};
use super::run::Intent;
use super::script::{Attempt, Detail, Script, Step};
use super::timers::{TimerChange, When};
use super::transaction::Transaction;
use super::{Actor, Emits, Handles};
use crate::base::codec::{self, AllowedLoss, Encoded};
use crate::base::data::Data;
use crate::base::error::{Result, fail};
use crate::base::failure::Failure;
use crate::base::time::Timestamp;
use crate::dataflow::operator::AsyncCall;

/// A handler's way to other actors, to time, and to the outside world.
///
/// What it sends and emits leaves when the handler next waits or ends, and only if that commits. A
/// message that cannot be encoded, or that no actor of the job handles, fails the handler as a panic does.
pub struct Cx<A: Actor> {
    pub(super) key: A::Key,
    pub(super) script: Arc<Script>,
}

fn are_equal<M: Data>(old: &Encoded, new: &Encoded) -> bool {
    let whole = AllowedLoss { operator: "", dropped: &[], is_lenient: false };
    let [old, new] = [old, new].map(|it| it.read::<M>(whole).ok().map(|it| codec::digest(&it)));
    old.is_some() && old == new
}

impl<A: Actor> Cx<A> {
    /// The key of this instance.
    pub fn key(&self) -> &A::Key {
        &self.key
    }

    /// The address of this instance.
    pub fn addr(&self) -> Addr<A> {
        Addr::new(self.key.clone())
    }

    /// The wall clock, as it was when the handler began or last went on.
    pub fn now(&self) -> Timestamp {
        self.script.notes.lock().now
    }

    /// A random number, which is the same when the handler is run again. It is not fit for cryptography.
    pub fn random(&self) -> u64 {
        self.script.notes.lock().random.u64(..)
    }

    /// The value of this type that was given to [`Job::share`](crate::Job::share).
    ///
    /// # Panics
    /// If none was.
    pub fn shared<T: Send + Sync + 'static>(&self) -> Arc<T> {
        self.script.surroundings.directory.shared()
    }

    #[inline]
    fn address<B: Handles<M>, M: Data>(
        &self,
        to: &Addr<B>,
        message: &M,
    ) -> Result<(Instance, Message, Detail)> {
        let directory = &self.script.surroundings.directory;
        let (place, name) = directory.route::<B, M>()?;
        let to = Instance {
            actor: directory.actors[place].name.clone(),
            address: Address::of(to.key())?,
        };
        Ok((to, Message::new(name, message)?, Detail::Message(place, are_equal::<M>)))
    }

    /// Sends `message`, and does not wait. It arrives exactly once, and after all that this instance
    /// has sent there before.
    pub fn tell<B: Handles<M>, M: Data>(&self, to: &Addr<B>, message: M) {
        match self.address(to, &message) {
            Ok((to, message, detail)) => self.script.add(Intent::Tell(to, message), detail),
            Err(error) => self.script.fail(error),
        }
    }

    /// Sends `message` as [`Self::tell`] does, and gives its answer.
    ///
    /// It fails with [`Operator`](crate::ErrorKind::Operator) if the other handler panics. It fails with
    /// [`Deadlock`](crate::ErrorKind::Deadlock), and has no effect, if the other instance is in
    /// turn waiting for this one.
    pub fn call<B: Handles<M>, M: Data>(&self, to: &Addr<B>, message: M) -> Step<'_, B::Answer> {
        let call = |(to, message, detail)| (Intent::Call(to, message), detail);
        self.script.step(self.address(to, &message).map(call), None)
    }

    /// Runs a transaction, and gives what it returned.
    ///
    /// It fails with [`Deadlock`](crate::ErrorKind::Deadlock), and has no effect, if it names this instance, or one that
    /// waits for this. To include this instance, [submit](Self::submit) it. Over a limit, it fails with
    /// [`Request`](crate::ErrorKind::Request).
    pub async fn transact<T: Transaction>(
        &self,
        transaction: T,
    ) -> Result<Result<T::Answer, T::Error>> {
        let surroundings = &self.script.surroundings;
        let order = Order::of(&transaction, &surroundings.directory)?;
        let here =
            Instance { actor: surroundings.own().name.clone(), address: Address::of(&self.key)? };
        if order.instances.iter().any(|it| it.0 == here) {
            fail!(
                Deadlock,
                "the transaction `{}` names {here}, whose handler would wait for it; use `Cx::submit`, which does not wait",
                order.name()
            );
        }
        self.script
            .step(Ok((Intent::Transact(order), Detail::Message(0, are_equal::<T>))), None)
            .await
    }

    /// Has a transaction run exactly once, and does not wait. It may name this instance, and then runs after this
    /// handler has ended. If it returns an error, it becomes a dead letter.
    pub fn submit<T: Transaction>(&self, transaction: T) {
        match Order::of(&transaction, &self.script.surroundings.directory) {
            Ok(order) => self.script.add(Intent::Submit(order), Detail::Message(0, are_equal::<T>)),
            Err(error) => self.script.fail(error),
        }
    }

    /// Waits for `span`. The instance takes no message meanwhile, so for long waits [set a timer](Self::set_timer).
    pub fn sleep(&self, span: Duration) -> Step<'_, ()> {
        let until = self.now() + span;
        self.script.step(Ok((Intent::Sleep, Detail::Until(until))), None)
    }

    /// Awaits `future`, which is made of this handler's steps. After `span` it drops that, and fails with
    /// [`Timeout`](crate::ErrorKind::Timeout). A call or an effect that is given up so may still take effect.
    pub async fn timeout<T>(&self, span: Duration, future: impl Future<Output = T>) -> Result<T> {
        match select(pin!(future), self.sleep(span)).await {
            Either::Left((output, _)) => Ok(output),
            Either::Right((Err(error), _)) => Err(error),
            Either::Right((Ok(()), _)) => fail!(Timeout, "it did not end within {span:?}"),
        }
    }

    /// Calls the outside world, and gives the result, which is recorded once.
    ///
    /// `attempt` runs on the primary, in a tokio runtime, and only once no failure can take this step
    /// back. It must not block. It may run several times, even after it has succeeded, and always gets the same
    /// [idempotency key](AsyncCall::idempotency_key).
    ///
    /// An attempt that fails, or takes a minute, is repeated after a wait that grows from 20 ms to 2 s.
    /// A [fatal](Failure::fatal) failure or a panic ends that, with [`Connector`](crate::ErrorKind::Connector).
    /// A task makes at most 256 attempts of one `name` at a time.
    pub fn effect<T: Data, F>(
        &self,
        name: &'static str,
        attempt: impl FnOnce(AsyncCall) -> F + Clone + Send + 'static,
    ) -> Step<'_, T>
    where
        F: Future<Output = Result<T, Failure>> + Send + 'static,
    {
        let attempt: Attempt = match self.script.surroundings.directory.fakes.get(name).cloned() {
            Some(fake) => Box::new(move |call| Box::pin(std::future::ready(fake(call)))),
            None => Box::new(move |call| {
                let attempt = attempt.clone();
                Box::pin(async move {
                    encode("its result", &attempt(call).await?).map_err(Failure::fatal)
                })
            }),
        };
        self.script
            .step(Ok((Intent::Effect(Name::new(name.as_bytes())), Detail::None)), Some(attempt))
    }

    /// Has this instance told `message` later, once or again and again. It replaces a timer of the same `name`.
    ///
    /// Timers change with the state, when the handler ends. So one that is cancelled never fires, even if it
    /// was already due. An instance can have 1,024.
    pub fn set_timer<M: Data>(&self, name: &str, when: When, message: M)
    where
        A: Handles<M>,
    {
        let route = self.script.surroundings.directory.route::<A, M>();
        match route.and_then(|(_, its_name)| Message::new(its_name, &message)) {
            Ok(message) => {
                let change = TimerChange::set(name, when, message, self.now());
                self.script.notes.lock().timers.push(change);
            }
            Err(error) => self.script.fail(error),
        }
    }

    /// Cancels the timer of this name, if there is one.
    pub fn cancel_timer(&self, name: &str) {
        self.script.notes.lock().timers.push(TimerChange::cancel(name));
    }

    /// Deletes this instance, with its timers, when the handler ends. A later message starts it anew.
    pub fn delete(&self) {
        self.script.notes.lock().deletes = true;
    }

    /// Emits a record into the actor's stream. Its event time is that of the record which is being
    /// handled, if the handler has not had to wait, and otherwise the watermark.
    pub fn emit(&self, record: A::Record)
    where
        A: Emits,
    {
        self.script.add(Intent::Emit, Detail::Record(Box::new(record)));
    }
}

impl<A: Actor> fmt::Debug for Cx<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cx").field(&self.addr()).finish()
    }
}
