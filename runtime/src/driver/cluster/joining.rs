//! Becoming a member: a port, the store's identity, and a place in etcd.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::etcd::Etcd;
use super::handshake::Handshake;
use super::tls::NodeTls;
use super::wire::Hello;
use crate::base::config::Cluster;
use crate::base::error::{Error, ErrorKind, Result, fail};
use crate::dataflow::graph::Plan;
use crate::driver::control;
use crate::engine::node::{Member, NodeInput};
use crate::engine::store::{self, SharedStore, Store};

/// etcd may be restarting too. A wrong address should not take much longer to show.
const WAIT_FOR_ETCD: Duration = Duration::from_secs(15);

pub(super) struct Joined {
    pub(super) me: Member,
    pub(super) handshake: Arc<Handshake>,
    pub(super) listener: TcpListener,
    pub(super) etcd: Arc<Etcd>,
    pub(super) store: Arc<SharedStore>,
}

async fn bind(cluster: &Cluster, private: bool) -> Result<(TcpListener, String)> {
    let listen = &cluster.listen;
    let cannot = |error| {
        Error::new(ErrorKind::Config, error)
            .within(format_args!("`cluster.listen`: cannot listen on {listen}"))
    };
    let addresses: Vec<_> = tokio::net::lookup_host(listen).await.map_err(cannot)?.collect();
    if !addresses.iter().all(|it| it.ip().is_loopback()) && !private && !cluster.allow_plaintext {
        fail!(
            Config,
            "`cluster.listen` is {listen}, where other machines can reach it; set `cluster.tls`, \
             or on a network that you trust `cluster.allow_plaintext = true`"
        );
    }
    if addresses.iter().any(|it| it.ip().is_unspecified()) && cluster.advertise.is_none() {
        fail!(
            Config,
            "`cluster.listen` is {listen}, so `cluster.advertise` must say how other nodes reach this one"
        );
    }
    let listener = TcpListener::bind(&addresses[..]).await.map_err(cannot)?;
    let host = listen.rsplit_once(':').map_or(&**listen, |(host, _)| host);
    let bound = format!("{host}:{}", listener.local_addr().map_err(cannot)?.port());
    Ok((listener, cluster.advertise.clone().unwrap_or(bound)))
}

pub(super) async fn join(
    plan: &Plan,
    cluster: &Cluster,
    store: Arc<dyn Store>,
    control: control::Queue,
) -> Result<Joined> {
    let name = cluster.name.as_ref().unwrap_or(&plan.graph.name);
    let identity = store::identity(&*store, fastrand::u64(..)).await?;
    let (guard, etcd) =
        (NodeTls::new(&cluster.tls)?, Arc::new(Etcd::new(cluster, name, identity)?));
    let (listener, address) = bind(cluster, guard.is_on()).await?;
    let give_up = Instant::now() + WAIT_FOR_ETCD.min(plan.config.retry_limit());
    let host = loop {
        match etcd.new_host().await.map_err(|error| etcd.failed(error)) {
            Ok(host) => break host,
            Err(error) if Instant::now() >= give_up => return Err(error),
            Err(error) => tracing::warn!(%error, "waiting for etcd"),
        }
        sleep(Duration::from_millis(200)).await;
    };
    let node = cluster.node.clone().unwrap_or_else(|| address.clone());
    let me = Member { host, node: node.clone(), address, tls: guard.is_on() };
    let hello = Hello {
        cluster: name.clone(),
        job: plan.graph.name.clone(),
        store: identity,
        shape: plan.fused_shape(),
        link: 0,
    };
    let timeout = (2 * cluster.failure_timeout).max(Duration::from_secs(1));
    let handshake = Arc::new(Handshake {
        guard,
        host,
        node,
        hello,
        timeout,
        control,
        halves: Default::default(),
    });
    Ok(Joined {
        me,
        handshake,
        listener,
        store: Arc::new(SharedStore::new(store, etcd.clone())),
        etcd,
    })
}

/// Keeps this node listed, and reports who else is.
pub(super) async fn attend(etcd: Arc<Etcd>, me: Member, inputs: mpsc::UnboundedSender<NodeInput>) {
    loop {
        let members = etcd.attend(&me).await.map_err(|error| etcd.failed(error));
        let _ = inputs.send(NodeInput::Members(members));
        sleep(etcd.lease_time / 8).await;
    }
}
