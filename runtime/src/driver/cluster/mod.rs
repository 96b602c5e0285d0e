//! This process as one node of a cluster.
//!
//! Each node runs the replicas that the job record puts on it, and one node also runs the
//! coordinator. etcd holds the record and the list of members. Who is alive is judged by the
//! nodes themselves, from their connections and beats, since that is far quicker than a lease.

mod etcd;
mod handshake;
mod joining;
mod leadership;
mod mesh;
mod node;
mod peers;
mod tls;
mod wire;

use std::sync::Arc;
use std::time::{Duration, Instant};

use standfast_replication::HostId;
use tokio::sync::oneshot;

use self::etcd::Member;
use self::handshake::{Connected, Miss};
pub(super) use self::mesh::Mesh;
use self::node::Node;
use self::wire::NodeMessage;
use super::Command;
use super::main_thread::MainThread;
use super::threads::{Thread, UnstartedRuntime};
use crate::base::config::Cluster;
use crate::base::error::{Error, Result};
use crate::engine::store::Store;

/// What the node's loop hears from its helpers. Peers' words are bounded by the protocol.
enum News {
    /// This node's lease, and the members that etcd lists.
    Members(Result<(i64, Vec<Member>)>),
    Connected(Connected),
    Missed(HostId, Miss),
    Heard(HostId, u64, Box<NodeMessage>),
    Broken(HostId, u64),
}

pub(super) async fn run(
    main: &mut MainThread,
    cluster: Cluster,
    store: Arc<dyn Store>,
) -> Result<()> {
    let abandoned =
        async { while !matches!(main.queue.recv().await, Some(Command::Abandon) | None) {} };
    let joined = tokio::select! {
        joined = joining::join(&main.plan, &cluster, store) => joined?,
        () = abandoned => return Err(Error::stopped()),
    };
    let (bulk, (end, ended)) = (UnstartedRuntime::new("standfast-net")?, oneshot::channel::<()>());
    let handle = bulk.handle();
    let thread = Thread::spawn("standfast-net", move || drop(bulk.unpack().block_on(ended)))?;
    let outcome = Node::new(main, cluster, joined, handle).run().await;
    main.shared.mesh.cut_all();
    drop(end);
    thread.join(Instant::now() + Duration::from_secs(5));
    outcome
}
