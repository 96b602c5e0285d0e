//! The state of the world outside a job: how its disk and its sinks are behaving.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

#[derive(Debug)]
pub(crate) struct Conditions {
    pub(crate) random: fastrand::Rng,
    /// Each counts the faults of its kind that are in force.
    pub(crate) slow_disk: u32,
    pub(crate) full_disk: u32,
    pub(crate) stalled_sink: u32,
    pub(crate) failing_connectors: u32,
    /// Set by a sink as it commits, so that a fault can be aimed at that moment.
    pub(crate) committing: bool,
    /// A broken promise that a sink has seen.
    pub(crate) violation: Option<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct SharedConditions(Arc<Mutex<Conditions>>);

impl SharedConditions {
    pub(crate) fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Conditions {
            random: fastrand::Rng::with_seed(seed),
            slow_disk: 0,
            full_disk: 0,
            stalled_sink: 0,
            failing_connectors: 0,
            committing: false,
            violation: None,
        })))
    }

    pub(crate) fn now(&self) -> MutexGuard<'_, Conditions> {
        self.0.lock()
    }

    /// Whether a connector's call should fail this time.
    pub(crate) fn trips(&self) -> bool {
        let mut now = self.now();
        now.failing_connectors > 0 && now.random.u8(..3) == 0
    }

    /// Sleeps for up to `most_ms`.
    pub(crate) async fn linger(&self, most_ms: u64) {
        let wait = Duration::from_millis(self.now().random.u64(0..=most_ms));
        if wait.is_zero() { pause().await } else { tokio::time::sleep(wait).await }
    }
}

/// Lets anything happen, a crash included, before the caller goes on.
pub(crate) async fn pause() {
    let mut paused = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut paused, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
