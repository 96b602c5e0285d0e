//! The sockets and the etcd behind one node of a cluster. The node itself is in the engine.

mod carried;
mod etcd;
mod handshake;
mod joining;
mod mesh;
mod runner;
mod tls;
mod wire;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

#[cfg(feature = "cli")]
pub(super) use self::handshake::call;
pub(super) use self::mesh::Mesh;
use self::runner::Runner;
use super::Command;
use super::main_thread::MainThread;
use super::threads::{Thread, UnstartedRuntime};
use crate::base::config::Cluster;
use crate::base::error::{Error, ErrorKind, Result};
use crate::engine::store::Store;

pub(super) async fn run(
    main: &mut MainThread,
    cluster: Cluster,
    store: Arc<dyn Store>,
) -> Result<()> {
    let abandoned =
        async { while !matches!(main.queue.recv().await, Some(Command::Abandon) | None) {} };
    let joined = tokio::select! {
        joined = joining::join(&main.plan, &cluster, store, main.shared.control.clone()) => joined?,
        () = abandoned => return Err(Error::stopped()),
    };
    let (bulk, (end, ended)) = (UnstartedRuntime::new("standfast-net")?, oneshot::channel::<()>());
    let handle = bulk.handle();
    let thread = Thread::spawn("standfast-net", move || drop(bulk.unpack().block_on(ended)))?;
    let etcd = joined.etcd.clone();
    let outcome = Runner::new(main, cluster, joined, handle).run().await;
    // A job that is dropped says no goodbye, like a process that dies.
    if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Stopped) {
        etcd.withdraw().await;
    }
    main.shared.mesh.cut_all();
    drop(end);
    thread.join(Instant::now() + Duration::from_secs(5));
    outcome
}
