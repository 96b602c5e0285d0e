//! Starting transactions from the application.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use parking_lot::Mutex;

use super::service::Ask;
use crate::api::router_cell::RouterCell;
use crate::dataflow::actor::{Command, Directory, Order, Transaction};

/// A handle for starting transactions of the type `T`. See [`Transaction`] for an example.
///
/// It works on every node of a cluster, in any runtime, and can be cloned.
pub struct Transactions<T> {
    router: RouterCell,
    directory: Arc<Mutex<Directory>>,
    transaction: PhantomData<fn(T)>,
}

impl<T: Transaction> Transactions<T> {
    pub(crate) fn new(router: RouterCell, directory: Arc<Mutex<Directory>>) -> Self {
        Self { router, directory, transaction: PhantomData }
    }

    /// Runs `transaction`, and gives what it returned once no failure can undo that.
    ///
    /// Its [request key](Ask::once) belongs to its type and its first instance. It fails at once with
    /// [`Request`](crate::ErrorKind::Request) if it names an instance twice, or is over a limit.
    pub fn run(&self, transaction: T) -> Ask<(), T, Result<T::Answer, T::Error>> {
        let directory = self.directory.clone();
        let make = move |operator: &mut Arc<str>, request_key: Option<&[u8]>| {
            let order = Order::of(&transaction, &directory.lock())?;
            let ((actor, home), name) = (order.home()?, order.name());
            *operator = actor.to_string().into();
            let scope = (name, home.clone());
            Command::Transact(order).into_request(home, (&scope, &transaction), request_key)
        };
        Ask::new(("".into(), self.router.clone()), make, true)
    }
}

impl<T> Clone for Transactions<T> {
    fn clone(&self) -> Self {
        let Self { router, directory, .. } = self;
        Self { router: router.clone(), directory: directory.clone(), transaction: PhantomData }
    }
}

impl<T> fmt::Debug for Transactions<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transactions").finish_non_exhaustive()
    }
}
