//! Threads that can be waited for, but not for ever.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Instant;

use tokio::runtime::{Handle, Runtime};

use crate::base::error::{Error, ErrorKind, Result};

#[derive(Debug)]
pub(crate) struct Thread {
    handle: JoinHandle<()>,
    alive: parking_lot::Mutex<mpsc::Receiver<()>>,
}

impl Thread {
    pub(super) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<Self> {
        let (holding, alive) = mpsc::channel();
        let subscriber = tracing::dispatcher::get_default(Clone::clone);
        let spawned = std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            let _holding = holding;
            match subscriber.is::<tracing::subscriber::NoSubscriber>() {
                true => body(),
                false => tracing::dispatcher::with_default(&subscriber, body),
            }
        });
        Ok(Self { handle: spawned.map_err(refused)?, alive: alive.into() })
    }

    pub(super) fn has_ended(&self) -> bool {
        self.handle.is_finished()
    }

    /// Waits for the thread to end. One that is stuck past `deadline` is left behind.
    pub(crate) fn join(self, deadline: Instant) {
        let timeout = deadline.saturating_duration_since(Instant::now());
        if self.alive.into_inner().recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
            tracing::warn!(thread = self.handle.thread().name(), "a stuck thread is left behind");
        } else if self.handle.join().is_err() {
            tracing::error!("a thread of the job panicked");
        }
    }
}

/// A runtime on its way to its thread. Should that never start, this can be dropped in async code,
/// where dropping a bare runtime panics.
pub(super) struct UnstartedRuntime(Option<Runtime>);

impl UnstartedRuntime {
    pub(super) fn new(pool_name: &str) -> Result<Self> {
        Self::with_pool(pool_name, 64)
    }

    pub(super) fn with_pool(pool_name: &str, most_threads: usize) -> Result<Self> {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_all().thread_name(pool_name).max_blocking_threads(most_threads);
        Ok(Self(Some(builder.build().map_err(refused)?)))
    }

    pub(super) fn handle(&self) -> Handle {
        self.0.as_ref().expect("only unpacking takes the runtime").handle().clone()
    }

    pub(super) fn unpack(mut self) -> Runtime {
        self.0.take().expect("only unpacking takes the runtime")
    }
}

impl Drop for UnstartedRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

fn refused(error: std::io::Error) -> Error {
    Error::new(ErrorKind::System, error).within("cannot start a thread")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_runtime_whose_thread_never_starts_is_shut_down_from_async_code() {
        let parcel = UnstartedRuntime::new("test").unwrap();
        let task = parcel.handle().spawn(async {});
        drop(parcel);
        assert!(task.await.unwrap_err().is_cancelled());
    }
}
