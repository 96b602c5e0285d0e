//! Reaching an actor's instances from the application.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::service::Ask;
use super::transactions::Transactions;
use crate::api::router_cell::RouterCell;
use crate::base::codec::{self, Packet};
use crate::base::data::{Data, LARGEST_RECORD_BYTES};
use crate::base::error::Result;
use crate::dataflow::actor::{
    Actor, Address, Command, Directory, Handles, Message, ReadMany, message_name,
};
use crate::dataflow::request::{NewRequest, Read, measure};
use crate::dataflow::shape::SEQUENCER;
use crate::driver::Timeout;

/// A handle to all instances of the actor `A`. See [`Actor`] for an example.
///
/// It works on every node of a cluster, in any runtime, and can be cloned. Each [`Ask`] can be given a
/// request key and a timeout. To list instances, use [`Handle::scan`](crate::Handle::scan).
pub struct Actors<A> {
    name: Arc<str>,
    router: RouterCell,
    directory: Arc<Mutex<Directory>>,
    actor: PhantomData<fn() -> A>,
}

impl<A: Actor> Actors<A> {
    fn send<M: Data, T>(
        &self,
        key: A::Key,
        message: M,
        command: fn(&M) -> Result<Command>,
    ) -> Ask<A::Key, M, T> {
        let make = move |_: &mut Arc<str>, request_key: Option<&[u8]>| {
            measure("the key", &key, LARGEST_RECORD_BYTES)?;
            measure("the message", &message, LARGEST_RECORD_BYTES)?;
            command(&message)?.into_request(Address::of(&key)?, (&key, &message), request_key)
        };
        Ask::new(self.way(), make, true)
    }

    pub(crate) fn new(name: &str, router: RouterCell, directory: Arc<Mutex<Directory>>) -> Self {
        Self { name: name.into(), router, directory, actor: PhantomData }
    }

    fn way(&self) -> (Arc<str>, RouterCell) {
        (self.name.clone(), self.router.clone())
    }

    /// Sends `message` to the instance `key`, and gives the answer once no failure can undo it.
    ///
    /// A timeout does not stop the handler. A retry with the same [request key](Ask::once) waits for the same answer.
    pub fn ask<M: Data>(&self, key: A::Key, message: M) -> Ask<A::Key, M, A::Answer>
    where
        A: Handles<M>,
    {
        self.send(key, message, |it| Message::new(message_name::<A, M>(), it).map(Command::Ask))
    }

    /// Sends `message`, and returns once no failure can lose it. Its handler may not have begun.
    pub fn tell<M: Data>(&self, key: A::Key, message: M) -> Ask<A::Key, M, ()>
    where
        A: Handles<M>,
    {
        self.send(key, message, |it| Message::new(message_name::<A, M>(), it).map(Command::Tell))
    }

    /// Cancels the handler that the instance has under way, and says whether it had one.
    ///
    /// Each step that the handler waits for fails with [`Cancelled`](crate::ErrorKind::Cancelled), so that it can clear
    /// up. A handler that was cancelled before, or that is held, is ended outright, as by a panic.
    pub fn cancel(&self, key: A::Key) -> Ask<A::Key, (), bool> {
        self.send(key, (), |()| Ok(Command::Cancel))
    }

    /// The state of the instance, if it exists. It is linearizable, and does not wait for a handler that is under way.
    pub async fn get(&self, key: A::Key) -> Result<Option<A>> {
        self.router
            .ask(self.name.clone(), NewRequest::state(key)?, Timeout::Default, true)
            .await?
            .first()
    }

    /// The states of those among up to 1,000 instances that exist, all at one instant. It is a
    /// [transaction](crate::Transaction) that changes nothing, so it waits its turn with each instance.
    pub async fn get_many(
        &self,
        keys: impl IntoIterator<Item = A::Key>,
    ) -> Result<BTreeMap<A::Key, A>> {
        let reads = Transactions::new(self.router.clone(), self.directory.clone());
        Ok(reads.run(ReadMany(keys.into_iter().collect())).await?.err().unwrap_or_default())
    }

    /// Follows the state of the instance.
    pub fn watch(&self, key: A::Key) -> Watch<A> {
        Watch { way: self.way(), key, seen: None, asking: None }
    }

    /// Waits for a moment at which no actor of the job has a message or a handler under way, and each stream
    /// that feeds one has ended if it is sure to. Timers do not count.
    pub async fn idle(&self) -> Result<()> {
        let names =
            Vec::from_iter(self.directory.lock().actors.iter().map(|it| it.name.to_string()));
        // The directory has the sequencer only once the job has started.
        let others = names.iter().map(String::as_str).filter(|&name| name != SEQUENCER);
        let names: Vec<_> = others.chain([SEQUENCER]).map(Arc::from).collect();
        self.router.until_idle(&names).await
    }
}

impl<A> Clone for Actors<A> {
    fn clone(&self) -> Self {
        Self {
            name: self.name.clone(),
            router: self.router.clone(),
            directory: self.directory.clone(),
            actor: PhantomData,
        }
    }
}

impl<A> fmt::Debug for Actors<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Actors").field(&self.name).finish()
    }
}

/// The states of one instance, through any failover. See [`Actors::watch`].
///
/// It never goes back, and never misses the last state. A watcher that is slow skips the states between,
/// and costs the job nothing meanwhile.
#[must_use = "it does nothing until `next` is awaited"]
pub struct Watch<A: Actor> {
    way: (Arc<str>, RouterCell),
    key: A::Key,
    /// The digest of the state that it last gave.
    seen: Option<u64>,
    /// It outlives a call that is cancelled.
    asking: Option<BoxFuture<'static, Result<Packet>>>,
}

impl<A: Actor> Watch<A> {
    /// The present state at first, and after that the next that differs from the last. `None` means that the
    /// instance does not exist. Cancel-safe.
    ///
    /// # Errors
    /// [`Stopped`](crate::ErrorKind::Stopped) when the job is over for this process, or
    /// [`Busy`](crate::ErrorKind::Busy) if its watchers have used up half of `limits.outbox_bytes`, at about 500 bytes each.
    pub async fn next(&mut self) -> Result<Option<A>> {
        let asking = match &mut self.asking {
            Some(asking) => asking,
            none => {
                let ((name, router), seen) = (self.way.clone(), self.seen);
                let request = NewRequest::read(self.key.clone(), |key| Read::Watch { key, seen })?;
                none.insert(Box::pin(async move { router.read_patiently(name, request).await }))
            }
        };
        let found = asking.await;
        self.asking = None;
        let found = found?;
        let (digest, state) = found.get::<(u64, Vec<A>)>()?;
        self.seen = Some(*digest);
        Ok(state.first().cloned())
    }
}

impl<A: Actor> fmt::Debug for Watch<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Watch").field(&self.way.0).field(&codec::preview(&self.key)).finish()
    }
}
