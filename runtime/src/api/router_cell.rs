//! What leads from a handle that was made with the job to the job once it has started.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::sync::SetOnce;

use crate::base::codec::Packet;
use crate::base::config::Config;
use crate::base::data::KEY_GROUPS;
use crate::base::error::{ErrorKind, Result};
use crate::dataflow::request::{NewRequest, Operation, Read};
use crate::driver::{Router, Timeout};

/// Takes requests to a job that a test runs in its own way. It is given the operator, and the timeout.
pub type Transport = Arc<
    dyn Fn(Arc<str>, NewRequest, Option<Duration>) -> BoxFuture<'static, Result<Packet>>
        + Send
        + Sync,
>;

#[derive(Default)]
struct Ways {
    router: SetOnce<Result<Arc<Router>>>,
    transport: OnceLock<Transport>,
}

/// It holds nothing of a job that has ended, so the job's closures may hold it in turn.
#[derive(Clone, Default)]
pub(crate) struct RouterCell(Arc<Ways>);

impl RouterCell {
    /// Says how the start went. Only the first call counts.
    pub(crate) fn connect(&self, outcome: Result<Arc<Router>>) {
        let _ = self.0.router.set(outcome);
    }

    /// Has [`Self::ask`] use `transport`.
    pub(crate) fn divert(&self, transport: Transport) {
        let _ = self.0.transport.set(transport);
    }

    /// The router, if the job has started.
    pub(crate) fn started(&self) -> Option<&Router> {
        self.0.router.get()?.as_deref().ok()
    }

    /// Fails if the caller is code of this job that blocks its thread.
    pub(crate) fn check_caller(&self) -> Result<()> {
        self.started().map_or(Ok(()), Router::check_caller)
    }

    /// Waits for the start.
    pub(crate) async fn get(&self) -> Result<&Router> {
        self.0.router.wait().await.as_deref().map_err(Clone::clone)
    }

    /// Waits for the start, and asks `operator`. If there is no room, it waits for some only if it `may_wait`.
    pub(crate) async fn ask(
        &self,
        operator: Arc<str>,
        request: NewRequest,
        timeout: Timeout,
        may_wait: bool,
    ) -> Result<Packet> {
        let Some(transport) = self.0.transport.get() else {
            return self.get().await?.ask(operator, request, timeout, may_wait).await;
        };
        let timeout = match timeout {
            Timeout::Default => Some(Config::new().request_timeout),
            Timeout::After(span) => Some(span),
            Timeout::Never => None,
        };
        transport(operator, request, timeout).await
    }

    /// Waits for the answer to a read that may take any time. Asking again now and then frees what a caller
    /// that has gone would hold.
    pub(crate) async fn read_patiently(
        &self,
        operator: Arc<str>,
        request: NewRequest,
    ) -> Result<Packet> {
        loop {
            match self.ask(operator.clone(), request.clone(), Timeout::Default, true).await {
                Err(error) if error.kind() == ErrorKind::Timeout => {}
                outcome => return outcome,
            }
        }
    }

    /// Waits for a moment at which none of `actors` has anything to do.
    pub(crate) async fn until_idle(&self, actors: &[Arc<str>]) -> Result<()> {
        let mut before = None;
        loop {
            let mut digests = Vec::new();
            for actor in actors {
                let mut group = 0;
                while group < KEY_GROUPS {
                    let found = self
                        .read_patiently(
                            actor.clone(),
                            NewRequest::new(group, Operation::Read(Read::Idle)),
                        )
                        .await?;
                    let &(digest, next) = found.get::<(u64, usize)>()?;
                    digests.push(digest);
                    group = next;
                }
            }
            if before.replace(digests.clone()) == Some(digests) {
                return Ok(());
            }
        }
    }
}

impl fmt::Debug for RouterCell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("RouterCell")
    }
}
