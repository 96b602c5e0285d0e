//! The command's side of steering a job: finding a node, and asking it.

use std::path::Path;
use std::time::Duration;

use super::control::{Connection, Instruction, PATIENCE, Reply};
use crate::base::config::Config;
use crate::base::error::{Result, fail};

/// A state of 64 MiB takes several times that as JSON.
const LARGEST_REPLY_BYTES: usize = 1 << 30;

/// A connection to a running node, good for one instruction.
pub struct Console {
    connection: Connection,
    node: Option<String>,
}

impl std::fmt::Debug for Console {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Console").field(&self.node).finish()
    }
}

impl Console {
    async fn greeted(mut connection: Connection) -> Result<Self> {
        match connection.hear(LARGEST_REPLY_BYTES, PATIENCE).await? {
            Reply::Node(node) => Ok(Self { connection, node }),
            Reply::Done(Err(refusal)) => Err(refusal),
            _ => fail!(Corrupt, "the node did not say its name"),
        }
    }

    /// One to each process on this machine that runs the job of `store`, and answers.
    pub async fn local(store: &Path) -> Result<Vec<Self>> {
        #[cfg(unix)]
        let connections = super::control::local::connect(store).await?;
        #[cfg(not(unix))]
        let connections = Vec::new();
        let greeted = futures::future::join_all(connections.into_iter().map(Self::greeted)).await;
        match greeted.iter().any(Result::is_ok) {
            true => Ok(greeted.into_iter().flatten().collect()),
            false => greeted.into_iter().collect(),
        }
    }

    /// One to the node at `address`, with the certificates that `config` names. By default it is the node of `config`.
    pub async fn remote(config: &Config, address: Option<&str>) -> Result<Self> {
        let Some(cluster) = config.clustered() else {
            fail!(
                Config,
                "the settings have no `[cluster]`, so the job can be reached only on its own machine"
            );
        };
        let address = address.or(cluster.advertise.as_deref()).unwrap_or(&cluster.listen);
        #[cfg(feature = "cluster")]
        return Self::greeted(super::cluster::call(&cluster.tls, address).await?).await;
        #[cfg(not(feature = "cluster"))]
        fail!(Config, "to reach {address}, the command needs the cargo feature `cluster`")
    }

    /// The node's name, if it is in a cluster.
    pub fn node(&self) -> Option<&str> {
        self.node.as_deref()
    }

    /// Has the node carry out `instruction`, and shows each of its replies but the last.
    pub async fn ask<E: From<crate::Error>>(
        &mut self,
        instruction: &Instruction,
        mut show: impl FnMut(Reply) -> Result<(), E>,
    ) -> Result<(), E> {
        self.connection.send(instruction).await?;
        loop {
            // A node that works says so every few seconds.
            match self.connection.hear(LARGEST_REPLY_BYTES, Duration::from_secs(120)).await? {
                Reply::Done(outcome) => return Ok(outcome?),
                reply => show(reply)?,
            }
        }
    }
}
