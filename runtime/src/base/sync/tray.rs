//! Messages that wait for one actor, which is woken once for all of them.

use super::shim::Mutex;
use super::signal::{Raised, Signal};

/// Unbounded in form only: credit bounds what is sent to a replica.
pub(crate) struct Tray<T>(Mutex<(Vec<T>, Option<Raised>)>);

impl<T> Tray<T> {
    pub(crate) fn new() -> Self {
        Self(Mutex::new((Vec::new(), None)))
    }

    /// Adds a message, and raises `signal` until that is taken. Returns whether the taker must be woken.
    pub(crate) fn put(&self, message: T, signal: Option<&Signal>) -> bool {
        let (messages, raised) = &mut *self.0.lock();
        if raised.is_none() {
            *raised = signal.map(Signal::raise);
        }
        messages.push(message);
        messages.len() == 1
    }

    /// Exchanges all messages for the `empty` list.
    pub(crate) fn take(&self, empty: &mut Vec<T>) {
        let (messages, raised) = &mut *self.0.lock();
        std::mem::swap(messages, empty);
        *raised = None;
    }
}
