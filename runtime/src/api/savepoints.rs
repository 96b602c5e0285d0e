//! Reading, building and mending savepoints, outside a running job.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::api::builder::Job;
use crate::base::codec;
use crate::base::config::Config;
use crate::base::data::{Data, Key};
use crate::base::error::{Error, ErrorKind, Result, excerpt, fail, suggest};
use crate::dataflow::graph::Plan;
use crate::dataflow::operator::STATE_TABLE;
use crate::dataflow::shape::Layout;
use crate::driver::{self, LatestRows};
use crate::engine::store::{self, Editor, Manifest, Store, TaskPart, returning_rows};

fn location(config: &Config) -> Result<&Path> {
    match &config.store {
        Some(location) => Ok(location),
        None => fail!(Config, "savepoints need `checkpoint.store`"),
    }
}

/// A savepoint, to read. Its job may be running. See [`SavepointBuilder`] for an example.
///
/// Calls read a folder on the thread that polls them.
pub struct Savepoint {
    store: Arc<dyn Store>,
    manifest: Manifest,
}

impl Savepoint {
    /// The savepoint of this name, in the store that `config` names.
    pub async fn open(config: &Config, name: &str) -> Result<Self> {
        let store = driver::open_to_read(location(config)?)?;
        let checkpoint = store::Savepoint::find(&*store, name).await?;
        Ok(Self { manifest: Manifest::read(&*store, checkpoint.id).await?, store })
    }

    /// Each key of `operator` with its [`State`](crate::State), in no meaningful order. They need not
    /// fit in memory. The states of all actors are those of one instant, with each transaction whole or not at all.
    pub async fn state<K: Key, S: Data>(
        &self,
        operator: &str,
    ) -> Result<impl Iterator<Item = Result<(K, S)>> + use<K, S>> {
        let Manifest { shape, tasks, .. } = &self.manifest;
        let Some(index) = shape.find(operator) else {
            let nearest = suggest(operator, shape.operators.iter().map(|it| &it.name));
            fail!(Request, "the savepoint has no operator `{}`{nearest}", excerpt(operator, 100));
        };
        if !shape.operators[index].is_keyed() {
            fail!(Request, "`{operator}` has no keyed state");
        }
        let failed = |error| Error::new(ErrorKind::System, error).within("a temporary file");
        let mut latest = LatestRows::default();
        for file in
            tasks[Layout::new(shape).ranges[index].clone()].iter().flat_map(|part| &part.rows)
        {
            for rows in TaskPart::read_rows(&*self.store, file)
                .await?
                .iter()
                .filter(|it| it.table == STATE_TABLE)
            {
                for (key, state) in rows.plain()? {
                    let state = state.as_ref().map(codec::encode).transpose()?;
                    latest
                        .set((String::new(), codec::encode(&key)?.into()), state.map(Into::into))
                        .map_err(failed)?;
                }
            }
        }
        for (key, state) in returning_rows(&*self.store, &self.manifest, index).await? {
            latest.set((String::new(), key.into()), state.map(Into::into)).map_err(failed)?;
        }
        Ok(latest.into_rows().map_err(failed)?.map(move |row| {
            let ((_, key), state) = row.map_err(failed)?;
            Ok((codec::decode_data(&key)?, codec::decode_data(&state)?))
        }))
    }
}

/// Makes a savepoint from your own data, or a mended copy of one. No job may run on the store meanwhile.
///
/// It streams, so the state need not fit in memory. Calls write a folder on the thread that polls them.
///
/// ```
/// use standfast::{Config, Job, Savepoint, SavepointBuilder, State};
///
/// # standfast::block_on(async {
/// # let folder = tempfile::tempdir().unwrap();
/// let bank = || {
///     let job = Job::new("bank");
///     let (accounts, _) = job.service("accounts", |amount: i64, mut balance: State<i64>| {
///         *balance += amount;
///         *balance
///     });
///     (job, accounts)
/// };
/// let config = Config::new().store(folder.path());
/// let mut import = SavepointBuilder::new(bank().0, &config).await?;
/// import.put("accounts", [("ada".to_owned(), 40i64)]).await?;
/// import.save("import").await?;
///
/// let rows = Savepoint::open(&config, "import").await?.state::<String, i64>("accounts").await?;
/// assert_eq!(rows.count(), 1);
///
/// let (job, accounts) = bank();
/// let _running = job.start(config.restore_savepoint("import")).await?;
/// assert_eq!(accounts.ask("ada".to_owned(), 2).await?, 42);
/// # Ok::<(), standfast::Error>(()) }).unwrap();
/// ```
#[must_use = "nothing is kept until `save`"]
pub struct SavepointBuilder {
    editor: Editor,
    _lock: Option<driver::StoreLock>,
}

impl SavepointBuilder {
    /// One of `job` as it is before it has done anything, in the store that `config` names.
    pub async fn new(job: Job, config: &Config) -> Result<Self> {
        Self::open(job, config, None).await
    }

    /// A copy of the savepoint `name`, which stays as it is. The two share their files.
    pub async fn from_savepoint(job: Job, config: &Config, name: &str) -> Result<Self> {
        Self::open(job, config, Some(name)).await
    }

    async fn open(job: Job, config: &Config, base: Option<&str>) -> Result<Self> {
        let plan = Arc::new(Plan::new(Arc::new(job.take_graph()), config.clone())?);
        let (store, lock) = driver::open_alone(location(config)?)?;
        let editor = Editor::new(plan, (store, lock.is_some()), base, fastrand::u64(..)).await?;
        Ok(Self { editor, _lock: lock })
    }

    /// Sets the [`State`](crate::State) of these keys of `operator`. Of a key that comes twice, the later counts.
    ///
    /// If the operator's keys expire, the lives of all count from the restore.
    pub async fn put<K: Key, S: Data>(
        &mut self,
        operator: &str,
        rows: impl IntoIterator<Item = (K, S)>,
    ) -> Result<()> {
        self.editor.change(operator, rows.into_iter().map(|(key, state)| (key, Some(state)))).await
    }

    /// Deletes the state of these keys, which is of the type `S`. Their maps, lists and timers stay.
    pub async fn remove<K: Key, S: Data>(
        &mut self,
        operator: &str,
        keys: impl IntoIterator<Item = K>,
    ) -> Result<()> {
        self.editor.change::<K, S>(operator, keys.into_iter().map(|key| (key, None))).await
    }

    /// Stores it under a new name, for [`Config::restore_savepoint`].
    pub async fn save(self, name: &str) -> Result<()> {
        self.editor.save(name).await
    }
}

impl fmt::Debug for Savepoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Savepoint").finish_non_exhaustive()
    }
}

impl fmt::Debug for SavepointBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SavepointBuilder").finish_non_exhaustive()
    }
}
