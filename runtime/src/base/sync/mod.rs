//! Every handoff through shared memory that is ours. loom runs this very code; see `tests/loom`.

mod availability;
mod lane;
mod signal;
mod tray;
mod waiters;

pub use self::availability::Availability;
pub(crate) use self::lane::{Lane, Offer, Taken};
pub(crate) use self::signal::Raised;
pub use self::signal::Signal;
pub(crate) use self::tray::Tray;

/// loom sees only its own types, so its tests compile these files over another shim.
mod shim {
    pub(super) use std::sync::atomic::{AtomicBool, AtomicUsize};

    pub(super) use parking_lot::Mutex;
}
