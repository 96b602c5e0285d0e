//! What a cluster keeps in etcd: who its members are, and the job record.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use etcd_client::{
    Certificate, Client, Compare, CompareOp, ConnectOptions, GetOptions, Identity, PutOptions,
    TlsOptions, Txn, TxnOp, TxnOpResponse,
};
use parking_lot::Mutex;

use standfast_replication::HostId;
use tokio::runtime::Handle;

use crate::base::codec::{self, FrameKind};
use crate::base::config::{Cluster, read_password};
use crate::base::error::{Error, ErrorKind, Result, fail};
use crate::base::failure::Failure;
use crate::engine::node::Member;
use crate::engine::store::{Registry, StoreFuture};

/// The record's value begins with its version in so many digits, which is what a swap compares.
const VERSION_DIGITS: usize = 20;

struct Connection {
    cluster: Cluster,
    /// Any failure drops the client. The next is for the next endpoint, and logs in again.
    client: Mutex<Option<Client>>,
    attempts: AtomicUsize,
}

pub(super) struct Etcd {
    connection: Arc<Connection>,
    runtime: Handle,
    prefix: String,
    /// The store's identity. With a new store, the job is a new one.
    store: u64,
    timeout: Duration,
    pub(super) lease_time: Duration,
    /// The lease that this node is listed under, or 0.
    lease: AtomicI64,
}

fn tls_options(cluster: &Cluster) -> Result<TlsOptions> {
    let read = |path: &std::path::PathBuf| {
        let context = format!("`cluster.etcd_tls`: {}", path.display());
        std::fs::read(path).map_err(|error| Error::new(ErrorKind::Config, error).within(context))
    };
    let tls = &cluster.etcd_tls;
    if *tls != Default::default() && cluster.etcd.iter().any(|url| url.starts_with("http://")) {
        fail!(Config, "`cluster.etcd_tls` is set, so the URLs in `cluster.etcd` must be https://");
    }
    let options = match &tls.ca {
        Some(ca) => TlsOptions::new().ca_certificate(Certificate::from_pem(read(ca)?)),
        None => TlsOptions::new().with_native_roots(),
    };
    match (&tls.certificate, &tls.key) {
        (None, None) => Ok(options),
        (Some(chain), Some(key)) => {
            Ok(options.identity(Identity::from_pem(read(chain)?, read(key)?)))
        }
        _ => fail!(Config, "`cluster.etcd_tls` needs both `certificate` and `key`, or neither"),
    }
}

/// It reads the password and the certificates as they are now.
fn options(cluster: &Cluster, url: &str) -> Result<ConnectOptions> {
    let (mut options, tls) =
        (ConnectOptions::new().with_require_leader(true), tls_options(cluster)?);
    if let Some(user) = &cluster.etcd_user {
        let password = cluster.etcd_password_file.as_deref().map(read_password).transpose()?;
        options = options.with_user(user, password.as_ref().unwrap_or(&cluster.etcd_password.0));
    }
    Ok(if url.starts_with("https://") { options.with_tls(tls) } else { options })
}

impl Connection {
    async fn client(&self) -> Result<Client, etcd_client::Error> {
        if let Some(client) = self.client.lock().clone() {
            return Ok(client);
        }
        let urls = &self.cluster.etcd;
        let url = &urls[self.attempts.fetch_add(1, Relaxed) % urls.len()];
        let options = options(&self.cluster, url).map_err(io::Error::other)?;
        let client = Client::connect([url], Some(options)).await?;
        Ok(self.client.lock().insert(client).clone())
    }
}

fn describe(error: etcd_client::Error) -> io::Error {
    io::Error::other(match error {
        etcd_client::Error::GRpcStatus(status) => match std::error::Error::source(&status) {
            Some(cause) => Failure::with_causes(cause).to_string(),
            None => status.message().to_owned(),
        },
        error => Failure::from(error).to_string(),
    })
}

impl Etcd {
    /// Nothing is connected yet. Calls will run on the current runtime.
    pub(super) fn new(cluster: &Cluster, name: &str, store: u64) -> Result<Self> {
        cluster.etcd.iter().try_for_each(|url| options(cluster, url).map(drop))?;
        let connection = Connection {
            cluster: cluster.clone(),
            client: Mutex::new(None),
            attempts: AtomicUsize::new(0),
        };
        let lease_seconds = (4.0 * cluster.failure_timeout.as_secs_f64()).ceil().max(2.0);
        Ok(Self {
            connection: Arc::new(connection),
            runtime: Handle::current(),
            // No name can reach into the keys of another.
            prefix: format!("standfast/{}/", name.replace('%', "%25").replace('/', "%2F")),
            store,
            timeout: (2 * cluster.failure_timeout).max(Duration::from_secs(1)),
            lease_time: Duration::from_secs_f64(lease_seconds),
            lease: AtomicI64::new(0),
        })
    }

    async fn call<T: Send + 'static, F>(
        &self,
        call: impl FnOnce(Client) -> F + Send + 'static,
    ) -> io::Result<T>
    where
        F: Future<Output = Result<T, etcd_client::Error>> + Send,
    {
        let (connection, timeout) = (self.connection.clone(), self.timeout);
        let running = self.runtime.spawn(async move {
            let attempt = async { call(connection.client().await?).await.map(Ok) };
            let outcome = tokio::time::timeout(timeout, attempt).await;
            let outcome = outcome.unwrap_or(Ok(Err(io::ErrorKind::TimedOut.into())));
            let outcome = outcome.unwrap_or_else(|error| Err(describe(error)));
            outcome.inspect_err(|_| *connection.client.lock() = None)
        });
        running.await?
    }

    pub(super) fn failed(&self, error: io::Error) -> Error {
        let endpoints = self.connection.cluster.etcd.join(", ");
        Error::new(ErrorKind::Store, error).within(format_args!("cannot use etcd at {endpoints}"))
    }

    pub(super) async fn new_host(&self) -> io::Result<HostId> {
        let key = format!("{}last-host", self.prefix);
        let put = self.call(async |mut client| client.put(key, "", None).await).await?;
        let revision = put.header().map_or(0, |header| header.revision() as u64);
        Ok(HostId(revision << 24 | fastrand::u64(..1 << 24)))
    }

    /// Keeps `me` listed, under its lease or if that has run out a new one. Returns the members.
    pub(super) async fn attend(&self, me: &Member) -> io::Result<Vec<Member>> {
        let lease = self.lease.load(Relaxed);
        let folder = format!("{}members/", self.prefix);
        let (key, seconds) = (format!("{folder}{}", me.host), self.lease_time.as_secs() as i64);
        let value = codec::frame(FrameKind::Member, me).map_err(io::Error::other)?;
        let attend = async move |mut client: Client| {
            let all = || Some(GetOptions::new().with_prefix());
            let (mut lease, mut listed) = (lease, client.get(&*folder, all()).await?);
            if listed.kvs().iter().any(|it| it.key() == key.as_bytes() && it.lease() == lease) {
                // Opening the stream renews the lease once.
                client.lease_keep_alive(lease).await?;
            } else {
                lease = client.lease_grant(seconds, None).await?.id();
                client.put(key, value, Some(PutOptions::new().with_lease(lease))).await?;
                listed = client.get(&*folder, all()).await?;
            }
            let members =
                listed.kvs().iter().map(|it| codec::unframe(FrameKind::Member, it.value()));
            Ok((lease, members.filter_map(Result::ok).collect()))
        };
        let (lease, members) = self.call(attend).await?;
        self.lease.store(lease, Relaxed);
        Ok(members)
    }

    /// Unlists this node at once. If that fails, its lease runs out.
    pub(super) async fn withdraw(&self) {
        let lease = self.lease.load(Relaxed);
        if lease != 0 {
            let _ = self.call(async move |mut client| client.lease_revoke(lease).await).await;
        }
    }

    fn record_key(&self) -> String {
        format!("{}records/{:016x}", self.prefix, self.store)
    }
}

fn split(value: &[u8]) -> (u64, Vec<u8>) {
    let (digits, bytes) = value.split_at_checked(VERSION_DIGITS).unwrap_or_default();
    (String::from_utf8_lossy(digits).parse().unwrap_or(0), bytes.to_vec())
}

impl Registry for Etcd {
    fn read(&self) -> StoreFuture<'_, Option<(u64, Vec<u8>)>> {
        let key = self.record_key();
        Box::pin(async {
            let found = self.call(async |mut client| client.get(key, None).await).await?;
            Ok(found.kvs().first().map(|it| split(it.value())))
        })
    }

    fn swap(&self, version: u64, bytes: Vec<u8>) -> StoreFuture<'_, Option<Vec<u8>>> {
        let (key, digits) = (self.record_key(), format!("{version:0VERSION_DIGITS$}"));
        // A comparison with a missing key is false, so the first swap writes too.
        let swap = Txn::new()
            .when([Compare::value(&*key, CompareOp::Greater, &*digits)])
            .and_then([TxnOp::get(&*key, None)])
            .or_else([TxnOp::put(key, [digits.as_bytes(), &bytes].concat(), None)]);
        Box::pin(async move {
            let done = self.call(async |mut client| client.txn(swap).await).await?;
            Ok(done.op_responses().into_iter().find_map(|response| match response {
                TxnOpResponse::Get(found) => found.kvs().first().map(|it| split(it.value()).1),
                _ => None,
            }))
        })
    }

    fn locate(&self) -> String {
        format!("`{}` in etcd at {}", self.record_key(), self.connection.cluster.etcd.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_values_of_format_1_open() {
        let sample =
            serde_json::json!({ "host": 5, "node": "a", "address": "a:7001", "tls": true });
        let member: Member =
            codec::unframe(FrameKind::Member, &codec::frame(FrameKind::Member, &sample).unwrap())
                .unwrap();
        assert_eq!(serde_json::to_value(member).unwrap(), sample);
        assert_eq!(split(b"00000000000000000042SFST"), (42, b"SFST".to_vec()));
    }
}
