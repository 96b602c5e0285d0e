//! Whether a thread waits for the disk. The watchdog does not take that for a hang.

use std::cell::OnceCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[derive(Clone, Default)]
pub(crate) struct DiskWait(Arc<AtomicBool>);

thread_local!(static OWN: OnceCell<DiskWait> = const { OnceCell::new() });

impl DiskWait {
    /// From now on it is about the calling thread.
    pub(crate) fn adopt(self) {
        OWN.with(|own| _ = own.set(self));
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.0.load(Relaxed)
    }

    pub(crate) fn during<R>(call: impl FnOnce() -> R) -> R {
        let set =
            |is_waiting| OWN.try_with(|own| own.get().map(|it| it.0.store(is_waiting, Relaxed)));
        let _ = set(true);
        let outcome = call();
        let _ = set(false);
        outcome
    }
}
