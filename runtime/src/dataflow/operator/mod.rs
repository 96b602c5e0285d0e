//! Operators: the traits that users implement, and the logic that calls them.

mod async_call;
mod async_logic;
mod context;
mod expiring;
mod logic;
mod outcomes;
mod reading;
mod request_keys;
mod service_logic;
mod timers;
mod waiting_logic;

use serde::{Deserialize, Serialize};

pub(crate) use self::async_call::RetryPolicy;
pub use self::async_call::{AsyncCall, AsyncOptions};
pub(crate) use self::async_logic::{AsyncLogic, Function};
pub use self::context::Context;
pub(crate) use self::logic::{Broadcast, OperatorLogic, STATE_TABLE, Wired};
pub(crate) use self::outcomes::{Origin, Outcomes};
pub(crate) use self::reading::{own_key, scan};
pub(crate) use self::request_keys::{CLOCKED_TABLES, REQUEST_KEYS_TABLE};
pub(crate) use self::service_logic::ServiceLogic;
pub use self::timers::{Expiry, Timer};
pub(crate) use self::waiting_logic::{WaitingLogic, Waits};
use crate::base::data::{Data, Key, Part};
use crate::base::sync::Availability;
use crate::dataflow::state::Declare;

/// Stateful logic of your own. Add it with [`Keyed::process`](crate::Keyed::process), or with
/// `Key = ()` and [`Stream::process`](crate::Stream::process) for one state a task.
///
/// Methods take `&self`: all that changes must be in the [`Context`], where the runtime replicates
/// and saves it. In the modes `active` and `upstream-backup` the same calls must give the same
/// results, so take time and randomness from the context too.
///
/// ```
/// use std::time::Duration;
/// use standfast::{Context, Operator, Timer};
///
/// /// Reports each user's clicks a minute after their first.
/// struct Clicks;
///
/// impl Operator for Clicks {
///     type Key = String;
///     type In = ();
///     type Out = (String, u64);
///     type State = u64;
///
///     fn process(&self, (): (), cx: &mut Context<'_, Self>) {
///         if cx.state().is_vacant() {
///             cx.set_timer(Timer::processing(cx.now() + Duration::from_secs(60)));
///         }
///         *cx.state() += 1;
///     }
///
///     fn on_timer(&self, _: Timer, cx: &mut Context<'_, Self>) {
///         let clicks = cx.state().discard().unwrap_or(0);
///         cx.emit((cx.key().clone(), clicks));
///     }
/// }
/// ```
pub trait Operator: Sized + Send + Sync + 'static {
    /// What its records are grouped by.
    type Key: Key;
    /// What it takes.
    type In: Data;
    /// What it emits.
    type Out: Data;
    /// What it keeps for each key.
    type State: Data + Default;

    /// Handles one record.
    fn process(&self, record: Self::In, cx: &mut Context<'_, Self>);

    /// Handles one record where it lies, in a batch that is kept for replay. The default clones it
    /// for [`Self::process`]. An operator that only reads most records spares that by doing its work
    /// here, and calling this from there.
    #[inline]
    fn process_borrowed(&self, record: &Self::In, cx: &mut Context<'_, Self>) {
        self.process(record.clone(), cx);
    }

    /// Handles a timer that the current key set.
    fn on_timer(&self, timer: Timer, cx: &mut Context<'_, Self>) {
        let _ = (timer, cx);
    }

    /// Is called just before the current key loses its state to
    /// [`Keyed::expire`](crate::Keyed::expire). Its timers stay set, unless this cancels them.
    fn on_expiry(&self, cx: &mut Context<'_, Self>) {
        let _ = cx;
    }

    /// Lists the maps and lists that it keeps for each key, besides its state.
    fn declare(&self, state: &mut Declare<Self::Key>) {
        let _ = state;
    }

    /// A switch with which it pauses its own input.
    fn availability(&self) -> Option<&Availability> {
        None
    }

    /// Only without keys: the state for `part`, given that of every task under another
    /// parallelism. Take a share of it, with [`Part::split`], or take it whole. `None`, the
    /// default, refuses the change.
    fn rescale(&self, old: Vec<Self::State>, part: Part) -> Option<Self::State> {
        let _ = (old, part);
        None
    }
}

/// An operator that also answers requests. Add it with [`Job::serve`](crate::Job::serve), or with
/// [`Keyed::serve`](crate::Keyed::serve) if it takes a stream too.
///
/// ```
/// use standfast::{Config, Context, Handler, Job, Operator};
///
/// /// Sells ten seats for each show, and emits the shows that sell out.
/// struct Seats;
///
/// impl Operator for Seats {
///     type Key = String;
///     /// Seats that are given back.
///     type In = u32;
///     type Out = String;
///     type State = u32;
///
///     fn process(&self, returned: u32, cx: &mut Context<'_, Self>) {
///         *cx.state() -= returned;
///     }
/// }
///
/// impl Handler for Seats {
///     type Request = u32;
///     type Answer = bool;
///
///     fn handle(&self, wanted: u32, cx: &mut Context<'_, Self>) -> bool {
///         let fits = wanted <= 10 - *cx.state();
///         if fits {
///             *cx.state() += wanted;
///             if *cx.state() == 10 {
///                 cx.emit(cx.key().clone());
///             }
///         }
///         fits
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> standfast::Result<()> {
/// let job = Job::new("theatre");
/// let (_returns, returned) = job.input::<(String, u32)>("returns");
/// let (seats, sold_out) = returned.keyed().serve("seats", Seats);
/// let mut sold_out = sold_out.output("sold-out");
/// let _running = job.start(Config::new()).await?;
///
/// assert!(seats.ask("Hamlet".into(), 10).await?);
/// assert!(!seats.ask("Hamlet".into(), 1).await?);
/// assert_eq!(sold_out.next().await, Some(Ok("Hamlet".into())));
/// # Ok(())
/// # }
/// ```
pub trait Handler: Operator {
    /// What it is asked.
    type Request: Data;
    /// What it answers.
    type Answer: Data;

    /// Handles one request. If it panics, all that it changed and emitted is taken back, and the
    /// caller gets an error. The context's event time is the watermark.
    fn handle(&self, request: Self::Request, cx: &mut Context<'_, Self>) -> Self::Answer;
}

/// One of two things: a record of either input of an operator, or for either of its outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Either<L, R> {
    /// The first.
    Left(L),
    /// The second.
    Right(R),
}

impl<L, R> Either<L, R> {
    /// The value, if it is the first kind.
    pub fn left(self) -> Option<L> {
        if let Self::Left(left) = self { Some(left) } else { None }
    }

    /// The value, if it is the second kind.
    pub fn right(self) -> Option<R> {
        if let Self::Right(right) = self { Some(right) } else { None }
    }
}
