//! The library's handoffs through shared memory, compiled from their own source over loom's types.
#![allow(dead_code, unreachable_pub, reason = "the models use only a part of each file")]

#[path = "../../src/base/sync/availability.rs"]
mod availability;
#[path = "../../src/base/sync/lane.rs"]
mod lane;
mod models;
#[path = "../../src/base/sync/signal.rs"]
mod signal;
#[path = "../../src/base/sync/tray.rs"]
mod tray;
#[path = "../../src/base/sync/waiters.rs"]
mod waiters;

mod base {
    pub(crate) mod error {
        /// A lane only keeps one, and hands out copies.
        #[derive(Clone, Debug, PartialEq)]
        pub(crate) struct Error;
    }
}

mod shim {
    pub(crate) use loom::sync::atomic::{AtomicBool, AtomicUsize};

    #[derive(Debug, Default)]
    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
        }
    }
}
