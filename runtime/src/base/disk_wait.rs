//! Whether a worker thread waits for the disk. The watchdog does not take that for a hang.

use std::cell::OnceCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Awaited {
    Nothing,
    Disk,
    /// The disk is full, or the process has no file descriptor left.
    Room,
}

#[derive(Default)]
struct Inner {
    awaited: AtomicU8,
    is_given_up: AtomicBool,
}

#[derive(Clone, Default)]
pub(crate) struct DiskWait(Arc<Inner>);

thread_local!(static OWN: OnceCell<DiskWait> = const { OnceCell::new() });

impl DiskWait {
    /// From now on it is about the calling thread.
    pub(crate) fn adopt(self) {
        OWN.with(|own| _ = own.set(self));
    }

    pub(crate) fn waits_for(&self) -> Awaited {
        [Awaited::Nothing, Awaited::Disk, Awaited::Room][usize::from(self.0.awaited.load(Relaxed))]
    }

    /// The thread is to wait for room no longer, as when its replica is gone.
    pub(crate) fn give_up(&self) {
        self.0.is_given_up.store(true, Relaxed);
    }

    /// Whether the calling thread may wait for room. Others load a replica, which is tried again anyway.
    pub(crate) fn may_wait_for_room() -> bool {
        let is_wanted =
            |own: &OnceCell<Self>| own.get().is_some_and(|it| !it.0.is_given_up.load(Relaxed));
        OWN.try_with(is_wanted).unwrap_or(false)
    }

    pub(crate) fn during<R>(awaited: Awaited, call: impl FnOnce() -> R) -> R {
        let swap = |new| OWN.try_with(|own| own.get().map(|it| it.0.awaited.swap(new, Relaxed)));
        let before = swap(awaited as u8).ok().flatten();
        let outcome = call();
        let _ = before.map(swap);
        outcome
    }
}
