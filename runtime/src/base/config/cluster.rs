//! The settings of one node of a cluster.

use std::path::PathBuf;
use std::time::Duration;

use super::Placement;
use super::secret::Secret;
use crate::base::error::{Result, fail};

/// How this process finds the other nodes that run the same job. Every setting has a default.
///
/// ```
/// use standfast::{Cluster, Config};
///
/// let cluster = Cluster::new().node("a").listen("127.0.0.1:7001").min_nodes(2);
/// let config = Config::new().store("/mnt/shared/ledger").cluster(cluster);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Cluster {
    pub(crate) etcd: Vec<String>,
    pub(crate) etcd_user: Option<String>,
    pub(crate) etcd_password: Secret,
    pub(crate) etcd_password_file: Option<PathBuf>,
    pub(crate) etcd_tls: Tls,
    pub(crate) name: Option<String>,
    pub(crate) node: Option<String>,
    pub(crate) listen: String,
    pub(crate) advertise: Option<String>,
    pub(crate) min_nodes: usize,
    pub(crate) failure_timeout: Duration,
    pub(crate) placement: Placement,
    pub(crate) allow_plaintext: bool,
    pub(crate) tls: Tls,
}

impl Default for Cluster {
    fn default() -> Self {
        Self {
            etcd: vec!["http://127.0.0.1:2379".to_owned()],
            etcd_user: None,
            etcd_password: Secret::default(),
            etcd_password_file: None,
            etcd_tls: Tls::default(),
            name: None,
            node: None,
            listen: "127.0.0.1:0".to_owned(),
            advertise: None,
            min_nodes: 1,
            failure_timeout: Duration::from_millis(500),
            placement: Placement::Spread,
            allow_plaintext: false,
            tls: Tls::default(),
        }
    }
}

impl Cluster {
    /// The defaults: etcd on this machine, and any free port on loopback.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// The certificates for `https://` endpoints of etcd. By default the system's are trusted.
        etcd_tls: Tls,
        /// How many nodes must be there before the job's very first start. Default 1.
        min_nodes: usize,
        /// How long a node may be silent before it is given up. Default 500 ms.
        failure_timeout: Duration,
        /// Where replicas go. Default [`Placement::Spread`].
        placement: Placement,
        /// Whether to listen beyond loopback without TLS, so that anyone who can reach the port
        /// can read and change the job's data. Default false.
        allow_plaintext: bool,
        /// The certificates by which nodes know each other.
        tls: Tls,
    }

    /// etcd's client URLs. Default `http://127.0.0.1:2379`.
    pub fn etcd(self, urls: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { etcd: urls.into_iter().map(Into::into).collect(), ..self }
    }

    /// The user that logs in to etcd.
    pub fn etcd_login(self, user: impl Into<String>, password: impl Into<String>) -> Self {
        Self { etcd_user: Some(user.into()), etcd_password: Secret(password.into()), ..self }
    }

    /// As [`Self::etcd_login`], with a password that is read from `file` at each login.
    pub fn etcd_login_from(self, user: impl Into<String>, file: impl Into<PathBuf>) -> Self {
        Self { etcd_user: Some(user.into()), etcd_password_file: Some(file.into()), ..self }
    }

    /// Tells this cluster from others in the same etcd. By default it is the job's name.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// This node's name, which no other may have. By default it is its address.
    pub fn node(self, name: impl Into<String>) -> Self {
        Self { node: Some(name.into()), ..self }
    }

    /// The host and port to listen on. Default `127.0.0.1:0`.
    pub fn listen(self, address: impl Into<String>) -> Self {
        Self { listen: address.into(), ..self }
    }

    /// The host and port by which other nodes reach this one, if that is not where it listens.
    pub fn advertise(self, address: impl Into<String>) -> Self {
        Self { advertise: Some(address.into()), ..self }
    }

    pub(super) fn check_ranges(&self) -> Result<()> {
        let is_url = |url: &String| url.starts_with("http://") || url.starts_with("https://");
        if self.etcd.is_empty() || !self.etcd.iter().all(is_url) {
            fail!(Config, "`cluster.etcd` must list URLs, like \"http://127.0.0.1:2379\"");
        }
        if self.etcd.iter().any(|url| url.contains('@')) {
            fail!(
                Config,
                "a URL in `cluster.etcd` cannot hold a login; set `cluster.etcd_user` and `cluster.etcd_password_file`"
            );
        }
        if self.etcd_password_file.is_some() && !self.etcd_password.0.is_empty() {
            fail!(
                Config,
                "set `cluster.etcd_password` or `cluster.etcd_password_file`, and not both"
            );
        }
        for (key, name) in [("name", &self.name), ("node", &self.node)] {
            let fits =
                |it: &String| (1..=200).contains(&it.len()) && !it.contains(char::is_control);
            if !name.iter().all(fits) {
                fail!(Config, "`cluster.{key}` must have 1 to 200 bytes, and no control character");
            }
        }
        if !(1..=1000).contains(&self.min_nodes) {
            fail!(Config, "`cluster.min_nodes` is {}; it must be from 1 to 1000", self.min_nodes);
        }
        if !(20..=600_000).contains(&self.failure_timeout.as_millis()) {
            fail!(Config, "`cluster.failure_timeout` must be from 20ms to 10min");
        }
        Ok(())
    }
}

/// PEM files for TLS: whom to trust, and how to prove who we are.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Tls {
    pub(crate) ca: Option<PathBuf>,
    pub(crate) certificate: Option<PathBuf>,
    pub(crate) key: Option<PathBuf>,
}

impl Tls {
    /// Trusts only certificates that the authorities in the file `ca` have signed.
    pub fn trusting(ca: impl Into<PathBuf>) -> Self {
        Self { ca: Some(ca.into()), ..Self::default() }
    }

    /// Presents this certificate chain, which belongs to this private key.
    pub fn identity(self, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self { certificate: Some(certificate.into()), key: Some(key.into()), ..self }
    }
}
