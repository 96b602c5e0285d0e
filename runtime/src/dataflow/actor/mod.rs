//! Actors: the traits that users implement, and the logic that runs their handlers.
//!
//! A future cannot be replicated. So a handler that waits is kept as its message and a log of what it
//! was told. Any replica can run it again from the instance's state, which changes only when it ends.

mod addr;
mod addrs;
mod bookkeeping;
mod context;
mod cycles;
mod dead_letters;
mod directory;
mod effects;
mod inspecting;
mod instances;
mod kept;
mod lending;
mod live;
mod logic;
mod mail;
mod mailboxes;
mod post;
mod run;
mod script;
mod sequencer;
mod timers;
mod transaction;

pub use self::addr::Addr;
use std::any::TypeId;
use std::pin::Pin;
use std::task::{Context, Poll};

pub use self::addrs::{Addrs, IfExists};
pub use self::context::Cx;
pub(crate) use self::dead_letters::KeptLetter;
pub(crate) use self::directory::{Directory, message_name};
pub(crate) use self::live::Handler;
pub(crate) use self::logic::ActorLogic;
pub(crate) use self::mail::{Address, ByAddress, Command, Mail, Message, Order};
pub(crate) use self::mailboxes::LOANS_TABLE;
pub use self::script::Step;
pub(crate) use self::sequencer::SequencerActor;
pub use self::timers::When;
pub(crate) use self::transaction::{ReadMany, add_transaction};
pub use self::transaction::{States, Transaction, Tx};
use crate::base::data::{Data, Key};

/// A type of actor. The struct is the state of one instance, and each key has an instance from its first
/// message on. Add it to a job with [`Job::actor`](crate::Job::actor).
///
/// ```
/// use serde::{Deserialize, Serialize};
/// use standfast::{Actor, Config, Cx, Handles, Job};
///
/// #[derive(Clone, Default, Serialize, Deserialize)]
/// struct Counter(u64);
///
/// impl Actor for Counter {
///     type Key = String;
/// }
///
/// #[derive(Clone, Serialize, Deserialize)]
/// struct Add(u64);
///
/// impl Handles<Add> for Counter {
///     type Answer = u64;
///
///     async fn handle(&mut self, Add(more): Add, _: &Cx<Self>) -> u64 {
///         self.0 += more;
///         self.0
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> standfast::Result<()> {
/// let job = Job::new("example");
/// let counters = job.actor::<Counter>("counters").handles::<Add>().add();
/// let _running = job.start(Config::new()).await?;
/// assert_eq!(counters.ask("visits".into(), Add(2)).await?, 2);
/// # Ok(())
/// # }
/// ```
pub trait Actor: Data + Default {
    /// What tells its instances apart. With `()` there is only one.
    type Key: Key;

    /// Runs when an instance that does not exist gets a message, as the first part of that message's handler.
    /// If a transaction names it first, this runs before that as a handler of its own, whether or not that commits.
    fn started(&mut self, cx: &Cx<Self>) -> impl Future<Output = ()> + Send {
        let _ = cx;
        NoHook
    }

    /// The address of the instance that has `key`.
    fn at(key: Self::Key) -> Addr<Self> {
        Addr::new(key)
    }
}

/// What [`Actor::started`] gives by default.
struct NoHook;

impl Future for NoHook {
    type Output = ();

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }
}

/// Whether `A` has an [`Actor::started`] of its own.
fn has_hook<A: Actor>() -> bool {
    fn future_of<A: Actor, F: 'static>(_: fn(&'static mut A, &'static Cx<A>) -> F) -> TypeId {
        TypeId::of::<F>()
    }
    future_of(A::started) != TypeId::of::<NoHook>()
}

/// An actor's handler for messages of the type `M`.
#[diagnostic::on_unimplemented(
    message = "the actor `{Self}` has no handler for `{M}`",
    note = "implement `Handles<{M}>` for it"
)]
pub trait Handles<M: Data>: Actor {
    /// What the caller gets. For errors of your own, make it a `Result`.
    type Answer: Data;

    /// The name under which such messages are stored. The default is that of their type, without its
    /// path. When you rename the type, give the old name here.
    const NAME: Option<&'static str> = None;

    /// Handles one message. The instance takes no other until this ends, and only then does its state change.
    ///
    /// It may await only the [`Step`]s that `cx` gives. After a failover it is run again from its start,
    /// and must then do the same. So take time and randomness from `cx`, and reach the outside world through [`Cx::effect`].
    fn handle(&mut self, message: M, cx: &Cx<Self>) -> impl Future<Output = Self::Answer> + Send;
}

/// An actor that [emits](Cx::emit) into a stream.
pub trait Emits: Actor {
    /// What it emits.
    type Record: Data;
}
