//! A job's settings.

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty,)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: $type) -> Self {
            self.$name = $name.into();
            self
        }
    )*};
}

mod choices;
mod cluster;
mod parse;
mod secret;
mod text;
mod tuning;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::choices::{Alignment, CatchUp, Commit, Mode, Placement, Poison};
pub use self::cluster::{Cluster, Tls};
pub(crate) use self::parse::variable_form;
#[cfg(any(feature = "cluster", feature = "postgres", feature = "s3"))]
pub(crate) use self::secret::read_password;
pub use self::tuning::Tuning;
use crate::base::data::KEY_GROUPS;
use crate::base::error::{Result, fail};

/// How a job runs. Every setting has a default.
///
/// ```
/// use standfast::{Config, Mode};
///
/// let built = Config::new().parallelism(2).operator_mode("accounts", Mode::Active);
/// let parsed = Config::from_toml("parallelism = 2\n[operators.accounts]\nmode = 'active'")?;
/// # Ok::<(), standfast::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    pub(crate) parallelism: usize,
    pub(crate) threads: Option<usize>,
    pub(crate) fuse: bool,
    pub(crate) mode: Mode,
    pub(crate) standbys: usize,
    pub(crate) journal: Option<bool>,
    pub(crate) min_in_sync: usize,
    pub(crate) catch_up: CatchUp,
    pub(crate) state_memory: Option<usize>,
    pub(crate) state_folder: Option<PathBuf>,
    pub(crate) journal_folder: Option<PathBuf>,
    pub(crate) journal_limit: usize,
    pub(crate) store: Option<PathBuf>,
    pub(crate) checkpoint_interval: Duration,
    pub(crate) alignment: Alignment,
    pub(crate) alignment_timeout: Duration,
    pub(crate) checkpoint_timeout: Duration,
    pub(crate) retain_checkpoints: usize,
    pub(crate) restore: Option<String>,
    pub(crate) drop_state: Vec<String>,
    pub(crate) check_values: bool,
    pub(crate) rebuild_from: Option<u64>,
    pub(crate) commit: Option<Commit>,
    pub(crate) accept_rollback: bool,
    pub(crate) request_timeout: Duration,
    pub(crate) keep_request_keys: Duration,
    pub(crate) poison: Poison,
    pub(crate) max_restarts: usize,
    pub(crate) restart_window: Duration,
    pub(crate) hang_timeout: Duration,
    pub(crate) retry_for: Option<Duration>,
    pub(crate) stop_timeout: Duration,
    pub(crate) channel_bytes: usize,
    pub(crate) channel_time: Duration,
    pub(crate) outbox_bytes: usize,
    pub(crate) monitor: Option<String>,
    pub(crate) monitor_slack: Duration,
    pub(crate) drain_delay: Duration,
    pub(crate) operators: BTreeMap<String, Overrides>,
    /// It applies only if `in_cluster`.
    cluster: Cluster,
    in_cluster: bool,
}

/// Settings for one operator.
#[derive(Clone, Debug, Default, Eq, Serialize, Deserialize)]
pub(crate) struct Overrides {
    /// Where the operator was first named, for messages.
    #[serde(skip)]
    pub(crate) origin: Option<String>,
    pub(crate) mode: Option<Mode>,
    pub(crate) parallelism: Option<usize>,
    pub(crate) standbys: Option<usize>,
}

impl PartialEq for Overrides {
    fn eq(&self, other: &Self) -> bool {
        (self.mode, self.parallelism, self.standbys)
            == (other.mode, other.parallelism, other.standbys)
    }
}

impl Overrides {
    /// These, and what they leave open from `under`.
    pub(crate) fn over(&self, under: &Self) -> Self {
        Self {
            origin: None,
            mode: self.mode.or(under.mode),
            parallelism: self.parallelism.or(under.parallelism),
            standbys: self.standbys.or(under.standbys),
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            parallelism: 1,
            threads: None,
            fuse: true,
            mode: Mode::Passive,
            standbys: 1,
            journal: None,
            min_in_sync: 0,
            catch_up: CatchUp::Primary,
            state_memory: None,
            state_folder: None,
            journal_folder: None,
            journal_limit: 1 << 30,
            store: None,
            checkpoint_interval: Duration::from_secs(1),
            alignment: Alignment::Auto,
            alignment_timeout: Duration::from_millis(100),
            checkpoint_timeout: Duration::from_secs(600),
            retain_checkpoints: 2,
            restore: None,
            drop_state: Vec::new(),
            check_values: true,
            rebuild_from: None,
            commit: None,
            accept_rollback: false,
            request_timeout: Duration::from_secs(10),
            keep_request_keys: Duration::from_secs(24 * 3600),
            poison: Poison::Fail,
            max_restarts: 10,
            restart_window: Duration::from_secs(60),
            hang_timeout: Duration::from_secs(5),
            retry_for: None,
            stop_timeout: Duration::from_secs(30),
            channel_bytes: 1 << 20,
            channel_time: Duration::from_millis(250),
            outbox_bytes: 64 << 20,
            monitor: None,
            monitor_slack: Duration::from_secs(5),
            drain_delay: Duration::from_secs(3),
            operators: BTreeMap::new(),
            cluster: Cluster::new(),
            in_cluster: false,
        }
    }
}

impl Config {
    /// The defaults: one standby in `passive` mode, and checkpoints in memory.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Tasks per keyed operator and per parallel source. Default 1, at most 256.
        parallelism: usize,
        /// Worker threads. By default one a core, and at least one for each replica of a task.
        threads: usize,
        /// Whether stateless steps run inside the task before them. Default true.
        fuse: bool,
        /// How tasks are protected. Default [`Mode::Passive`].
        mode: Mode,
        /// Followers per task, in the modes that have them. Default 1.
        standbys: usize,
        /// Whether each task has a synced journal beside its standbys, so that the
        /// death of every process loses nothing that was committed. By default a job with a store has
        /// one if it answers requests, acknowledges pushes in a cluster, or has [`Commit::Replicated`].
        journal: bool,
        /// A task with fewer followers in sync waits instead of running on. Default 0.
        min_in_sync: usize,
        /// Where a new standby gets its state. Default [`CatchUp::Primary`].
        catch_up: CatchUp,
        /// The bytes that the state of all tasks of this process may take in memory. The rest goes to
        /// [`state_folder`](Self::state_folder). The default is a third of what the process may have, for all its jobs together.
        state_memory: usize,
        /// How many bytes the journals on a node's disk may grow by between two checkpoints. Each task
        /// has an equal share, and with that used up it waits for a checkpoint. Default 1 GiB.
        journal_limit: usize,
        /// The time between checkpoints. Default 1 s.
        checkpoint_interval: Duration,
        /// What checkpoints do about queued records. Default [`Alignment::Auto`].
        alignment: Alignment,
        /// How long [`Alignment::Auto`] waits. Default 100 ms.
        alignment_timeout: Duration,
        /// How long a checkpoint may take before it is aborted. Default 10 minutes.
        checkpoint_timeout: Duration,
        /// How many checkpoints are kept. Default 2.
        retain_checkpoints: usize,
        /// Whether records and state are checked to come back as they are stored. One that would
        /// not fails a job with a store, and is a warning in any other. Default true.
        check_values: bool,
        /// If the job record is lost with a cluster's etcd, makes it anew from the checkpoint of
        /// this number, which must be the latest. No node of the old cluster may be running.
        rebuild_from: u64,
        /// When output becomes visible. The default is [`Commit::Checkpoint`] if there is a store
        /// or any task has [`Mode::None`], and otherwise [`Commit::Replicated`].
        commit: Commit,
        /// Whether to go on when that may repeat or contradict published output. Default false.
        accept_rollback: bool,
        /// How long a request to a [`Service`](crate::Service) waits for its answer. Default 10 s.
        request_timeout: Duration,
        /// How long the answer to a request with a request key is kept. Default 24 hours.
        keep_request_keys: Duration,
        /// What becomes of a bad record. Default [`Poison::Fail`].
        poison: Poison,
        /// How many panics and hangs the job survives in a restart window. Default 10.
        max_restarts: usize,
        /// The span over which restarts are counted. Default 1 minute.
        restart_window: Duration,
        /// How long one call of an operator may take before it counts as hung. Default 5 s.
        hang_timeout: Duration,
        /// How long a failing source or sink is retried before the job fails. The default is 5
        /// minutes. A job with a service retries for as long as it takes, and answers meanwhile.
        retry_for: Duration,
        /// How long a stop may take. Default 30 s.
        stop_timeout: Duration,
        /// How far a task may run ahead of each task that it feeds. Default 1 MiB.
        channel_bytes: usize,
        /// It also runs no further ahead than that task gets in this time. Default 250 ms.
        channel_time: Duration,
        /// How much a task keeps for the sake of recovery. Default 64 MiB.
        outbox_bytes: usize,
        /// How far output may be behind input while the job counts as available. Default 5 s.
        monitor_slack: Duration,
        /// How long a process goes on answering after it has [withdrawn](crate::Handle::withdraw), if its
        /// readiness is being probed. Make it longer than your load balancer takes to notice. Default 3 s.
        drain_delay: Duration,
    }

    /// Serves `/metrics`, `/healthz` and a status page at this host and port, to anyone who can
    /// reach it. It needs the feature `monitor`.
    pub fn monitor(self, address: impl Into<String>) -> Self {
        Self { monitor: Some(address.into()), ..self }
    }

    /// Makes this process one node of a cluster. It needs the feature `cluster`, and a
    /// [`store`](Self::store) that all nodes share.
    pub fn cluster(self, cluster: Cluster) -> Self {
        Self { cluster, in_cluster: true, ..self }
    }

    pub(crate) fn clustered(&self) -> Option<&Cluster> {
        self.in_cluster.then_some(&self.cluster)
    }

    /// The folder for checkpoints and journals, or with the feature `s3` a URL like
    /// `s3://bucket/prefix`. Without one, they are kept in memory.
    pub fn store(mut self, location: impl Into<PathBuf>) -> Self {
        self.store = Some(location.into());
        self
    }

    /// Keeps this process's journal in `folder`, on a disk of its own, and not in the store. It turns
    /// the [`journal`](Self::journal) on. One process with a store in a folder needs none.
    pub fn journal_folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { journal_folder: Some(folder.into()), ..self }
    }

    /// Where state goes that is over [`state_memory`](Self::state_memory). Nothing there outlives the
    /// process. The default is the system's folder for temporary files, or another if that is itself in memory.
    pub fn state_folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { state_folder: Some(folder.into()), ..self }
    }

    /// Starts from this savepoint instead of the latest checkpoint. It applies once: later starts
    /// with the same name go on from the latest checkpoint. To go back to it again, add a tag that
    /// is new each time, as in `nightly#2`.
    pub fn restore_savepoint(mut self, savepoint: impl Into<String>) -> Self {
        self.restore = Some(savepoint.into());
        self
    }

    /// Allows stored state to be dropped: that of an operator that the job no longer has, or with
    /// `operator.field` a field that the operator's keys, records or state no longer have.
    pub fn drop_state(mut self, operator: impl Into<String>) -> Self {
        self.drop_state.push(operator.into());
        self
    }

    /// Overrides the mode for one operator.
    pub fn operator_mode(mut self, operator: &str, mode: Mode) -> Self {
        self.overrides(operator).mode = Some(mode);
        self
    }

    /// Overrides the parallelism for one operator.
    pub fn operator_parallelism(mut self, operator: &str, parallelism: usize) -> Self {
        self.overrides(operator).parallelism = Some(parallelism);
        self
    }

    /// Overrides the number of standbys for one operator.
    pub fn operator_standbys(mut self, operator: &str, standbys: usize) -> Self {
        self.overrides(operator).standbys = Some(standbys);
        self
    }

    /// The size at which records that have been gathered are passed on.
    pub(crate) fn batch_bytes(&self) -> usize {
        (self.channel_bytes / 8).min(128 << 10)
    }

    /// While an actor's task holds more mail than this, the job takes in no new work for actors.
    pub(crate) fn mail_budget_bytes(&self) -> usize {
        self.outbox_bytes / 4
    }

    /// The same holds while its handlers that wait weigh more than this.
    pub(crate) fn waiting_budget_bytes(&self) -> usize {
        self.outbox_bytes.saturating_mul(2)
    }

    /// A task that has to remember more deletions than this waits for a checkpoint.
    pub(crate) fn most_tombstones(&self) -> u64 {
        self.outbox_bytes as u64 / 2
    }

    /// With more than this, its handlers must be multiplying mail without end.
    pub(crate) fn most_mail_bytes(&self) -> usize {
        self.outbox_bytes.saturating_mul(16).max(1 << 20)
    }

    /// Whether the job has a journal, given whether it `answers`.
    pub(crate) fn has_journal(&self, answers: bool) -> bool {
        let mut modes = self.operators.values().filter_map(|it| it.mode).chain([self.mode]);
        let makes_promises =
            answers || self.journal_folder.is_some() || self.commit == Some(Commit::Replicated);
        self.journal.unwrap_or_else(|| {
            makes_promises && self.store.is_some() && modes.all(|mode| mode != Mode::None)
        })
    }

    /// How long a failure is retried, where no service depends on waiting it out.
    pub(crate) fn retry_limit(&self) -> Duration {
        self.retry_for.unwrap_or(Duration::from_secs(300))
    }

    /// Whether a value that would not come back is refused.
    pub(crate) fn checks_stored_values(&self) -> bool {
        self.check_values && self.store.is_some()
    }

    fn overrides(&mut self, operator: &str) -> &mut Overrides {
        self.operators.entry(operator.to_owned()).or_default()
    }

    /// Checks what can be checked without a job.
    pub(crate) fn check(&self) -> Result<()> {
        if self.in_cluster && self.store.is_none() {
            fail!(
                Config,
                "a cluster needs `checkpoint.store`: a folder that all nodes share, or an s3:// URL"
            );
        }
        self.check_ranges()
    }

    /// Whether a store is named, so that a program can fall back on one of its own.
    pub fn has_store(&self) -> bool {
        self.store.is_some()
    }

    /// Checks the store, unless a test has put another in its place.
    pub(crate) fn check_store(&self) -> Result<()> {
        if self.journal_folder.is_some() && self.store.is_none() {
            fail!(
                Config,
                "`journal.folder` needs `checkpoint.store`, as a journal goes on from a checkpoint"
            );
        }
        if self.journal == Some(true) && self.store.is_none() {
            fail!(
                Config,
                "`replication.journal` needs `checkpoint.store`, where the journal is kept"
            );
        }
        Ok(())
    }

    /// Checks that a task can have `mode`, whatever the job.
    pub(crate) fn check_mode(&self, mode: Mode, standbys: usize) -> Result<()> {
        match mode {
            Mode::None if self.journal == Some(true) => fail!(
                Config,
                "`replication.journal` cannot be had with mode `none`; for a journal alone, use mode `changelog`"
            ),
            mode if mode.preset().has_followers() => self.check_standbys(mode, standbys),
            _ => Ok(()),
        }
    }

    /// Checks that a task in a `mode` with followers can have this many.
    fn check_standbys(&self, mode: Mode, standbys: usize) -> Result<()> {
        if standbys == 0 {
            fail!(Config, "mode `{mode}` needs a standby; for no standby, use mode `none`");
        }
        if standbys < self.min_in_sync {
            fail!(Config, "`min_in_sync` is {}, but it has {standbys} standbys", self.min_in_sync);
        }
        if self.clustered().is_none() && self.threads.is_some_and(|it| it <= standbys) {
            fail!(Config, "a primary and {standbys} standbys need {} threads", standbys + 1);
        }
        Ok(())
    }

    /// Checks the modes, for a job with the operators that are named here and one more.
    pub(crate) fn check_modes(&self) -> Result<()> {
        let check = |overrides: &Overrides| match overrides.mode.unwrap_or(self.mode) {
            Mode::None if self.commit == Some(Commit::Replicated) => {
                fail!(Config, "`commit = \"replicated\"` cannot be had with mode `none`")
            }
            mode => self.check_mode(mode, overrides.standbys.unwrap_or(self.standbys)),
        };
        check(&Overrides::default())?;
        let mut named = self.operators.iter();
        named.try_for_each(|(name, it)| check(it).map_err(|error| error.in_operator(name)))
    }

    /// Checks each value by itself.
    pub(crate) fn check_ranges(&self) -> Result<()> {
        let within = |key: &str, value: usize, least: usize, most: usize| {
            if !(least..=most).contains(&value) {
                fail!(Config, "`{key}` is {value}; it must be from {least} to {most}");
            }
            Ok(())
        };
        within("parallelism", self.parallelism, 1, KEY_GROUPS)?;
        within("threads", self.threads.unwrap_or(1), 1, 1024)?;
        within("replication.standbys", self.standbys, 0, 8)?;
        within("replication.min_in_sync", self.min_in_sync, 0, 8)?;
        within("checkpoint.retain", self.retain_checkpoints, 1, 1000)?;
        within("state.memory", self.state_memory.unwrap_or(1024), 1024, usize::MAX >> 8)?;
        within("journal.limit", self.journal_limit, 64 << 10, usize::MAX >> 8)?;
        within("limits.channel_bytes", self.channel_bytes, 64, 1 << 30)?;
        within("limits.outbox_bytes", self.outbox_bytes, 64, 1 << 30)?;
        for (name, operator) in &self.operators {
            let parallelism = operator.parallelism.unwrap_or(1);
            within(&format!("operators.{name}.parallelism"), parallelism, 1, KEY_GROUPS)?;
            within(&format!("operators.{name}.standbys"), operator.standbys.unwrap_or(1), 0, 8)?;
        }
        let spans = [
            ("checkpoint.interval", self.checkpoint_interval),
            ("checkpoint.timeout", self.checkpoint_timeout),
            ("limits.channel_time", self.channel_time),
            ("requests.timeout", self.request_timeout),
            ("requests.keep_keys", self.keep_request_keys),
            ("failure.hang_timeout", self.hang_timeout),
            ("failure.stop_timeout", self.stop_timeout),
        ];
        if let Some((key, _)) = spans.iter().find(|(_, span)| *span < Duration::from_millis(1)) {
            fail!(Config, "`{key}` must be at least 1ms");
        }
        if self.store.as_ref().is_some_and(|store| store.as_os_str().is_empty()) {
            fail!(Config, "`checkpoint.store` is empty; name a folder, or leave the key out");
        }
        let journal_folder = self.journal_folder.as_ref().and_then(|folder| folder.to_str());
        if journal_folder.is_some_and(|folder| folder.is_empty() || folder.contains("://")) {
            fail!(
                Config,
                "`journal.folder` must be a folder on this machine's own disk; name one, or leave the key out"
            );
        }
        self.cluster.check_ranges()
    }
}
