//! Lets the application's own actix actors feed a job and receive from it. Feature `actix`.
//!
//! Backpressure holds in both directions as long as senders await [`actix::Addr::send`].
//! `do_send` ignores every bound.
//!
//! ```
//! use actix::{Actor, Context, Handler};
//! use standfast::bridge::{Close, Committed, Inlet, Push, forward};
//! use standfast::{Config, Job};
//!
//! struct Printer;
//!
//! impl Actor for Printer {
//!     type Context = Context<Self>;
//! }
//!
//! impl Handler<Committed<u32>> for Printer {
//!     type Result = ();
//!
//!     fn handle(&mut self, Committed(square): Committed<u32>, _: &mut Context<Self>) {
//!         println!("{square}");
//!     }
//! }
//!
//! actix::System::new().block_on(async {
//!     let job = Job::new("squares");
//!     let (input, numbers) = job.input::<u32>("numbers");
//!     let squares = numbers.map(|n| n * n).output("squares");
//!     let _running = job.start(Config::new()).await?;
//!
//!     let inlet = Inlet::new(input).start();
//!     inlet.send(Push(7)).await??;
//!     inlet.send(Close).await?;
//!     forward(squares, Printer.start().recipient()).await?;
//!     Ok::<(), Box<dyn std::error::Error>>(())
//! })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use actix::{Actor, AtomicResponse, Context, Handler, Message, Recipient, WrapFuture};

use crate::base::error::{Error, ErrorKind, Result};
use crate::{Data, Input, Output, SendError};

/// Asks an [`Inlet`] to push a record. It is answered once the job has room for it.
#[derive(Clone, Debug)]
pub struct Push<T>(pub T);

impl<T: Data> Message for Push<T> {
    type Result = Result<(), SendError<T>>;
}

/// Asks an [`Inlet`] to [end its input](Input::close), after the records that it has been sent.
#[derive(Clone, Copy, Debug)]
pub struct Close;

impl Message for Close {
    type Result = ();
}

/// An actor that pushes into a job, one record at a time and in order, until it gets [`Close`].
#[derive(Debug)]
pub struct Inlet<T>(Input<T>);

impl<T: Data> Inlet<T> {
    /// An actor for `input`. Start it like any other.
    pub fn new(input: Input<T>) -> Self {
        Self(input)
    }
}

impl<T: Data> Actor for Inlet<T> {
    type Context = Context<Self>;
}

impl<T: Data> Handler<Push<T>> for Inlet<T> {
    type Result = AtomicResponse<Self, Result<(), SendError<T>>>;

    fn handle(&mut self, Push(record): Push<T>, _: &mut Context<Self>) -> Self::Result {
        let input = self.0.clone();
        AtomicResponse::new(Box::pin(async move { input.send(record).await }.into_actor(self)))
    }
}

impl<T: Data> Handler<Close> for Inlet<T> {
    type Result = ();

    fn handle(&mut self, Close: Close, _: &mut Context<Self>) {
        self.0.close();
    }
}

/// A record of a job's committed output.
#[derive(Clone, Debug)]
pub struct Committed<T>(pub T);

impl<T> Message for Committed<T> {
    type Result = ();
}

/// Sends `output` to an actor, each record once the one before has been handled. It returns when
/// the job ends. Cancelling it drops the output.
///
/// # Errors
/// If the job fails, or the actor stops.
pub async fn forward<T: Data>(mut output: Output<T>, to: Recipient<Committed<T>>) -> Result<()> {
    while let Some(record) = output.next().await {
        let sent = to.send(Committed(record?)).await;
        sent.map_err(|error| Error::new(ErrorKind::Stopped, error).within("the receiving actor"))?;
    }
    Ok(())
}
