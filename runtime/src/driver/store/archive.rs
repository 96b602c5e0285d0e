//! Reading a store without running its job, for the `standfast` command.

use std::io;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};
use standfast_replication::CheckpointId;

use super::latest::LatestRows;
use super::log::LogFolder;
use super::open_to_read;
use crate::base::codec;
use crate::base::error::{Error, ErrorKind, Result, excerpt, fail, suggest};
use crate::dataflow::logic::Counters;
use crate::dataflow::shape::{Layout, TaskLayout};
use crate::engine::store::{Backup, Inventory, Manifest, Store, TaskPart, Verified, verify_log};

/// A store that is only read. Its job may be running, and may clean up what is being read.
pub struct Archive {
    store: Arc<dyn Store>,
    inventory: Inventory,
    /// Where one process keeps its journals, in a store that is a folder.
    log: Option<LogFolder>,
}

/// One line of a list of checkpoints.
#[derive(Debug)]
#[allow(missing_docs, reason = "the fields are plain")]
pub struct Listed {
    pub id: u64,
    pub tasks: usize,
    pub records_in: u64,
    pub savepoints: Vec<String>,
}

impl std::fmt::Debug for Archive {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Archive").finish_non_exhaustive()
    }
}

impl Archive {
    /// The store or backup in a folder, or at a URL.
    pub async fn open(location: &Path) -> Result<Self> {
        let store = open_to_read(location)?;
        let inventory = match Backup::read(&*store).await? {
            Some(backup) => Some(Inventory::of_backup(&backup)),
            None => Inventory::take(&*store).await?,
        };
        let Some(inventory) = inventory else {
            fail!(
                Request,
                "{} is not a store: it has no job record; name the job's `checkpoint.store`",
                location.display()
            );
        };
        Ok(Self { store, inventory, log: LogFolder::in_store(location).ok() })
    }

    /// What is wrong among the savepoints. Only [`verify`](Self::verify) fails over a damaged one.
    pub fn warnings(&self) -> Vec<String> {
        let (damaged, strays) =
            (&self.inventory.savepoints.damaged, &self.inventory.savepoints.strays);
        damaged.iter().map(|(_, error)| error.to_string()).chain(strays.iter().cloned()).collect()
    }

    /// The checkpoints, oldest first.
    pub async fn list(&self) -> Result<Vec<Listed>> {
        let mut all = Vec::new();
        for (&id, savepoints) in &self.inventory.checkpoints {
            let tasks = Manifest::read(&*self.store, id).await?.tasks;
            let Counters { records_in, .. } = tasks.iter().map(|it| it.progress.counters).sum();
            all.push(Listed {
                id: id.0,
                tasks: tasks.len(),
                records_in,
                savepoints: savepoints.clone(),
            });
        }
        Ok(all)
    }

    /// Reads every file of the checkpoints, and the current journals.
    pub async fn verify(&self) -> Result<Verified> {
        let mut whole = self.inventory.verify(&*self.store).await?;
        if let Some(log) = &self.log {
            whole.segments += verify_log(log).await?;
        }
        Ok(whole)
    }

    async fn choose(&self, which: Option<&str>) -> Result<(CheckpointId, Manifest, Layout)> {
        let Inventory { checkpoints, savepoints, .. } = &self.inventory;
        if let Some((_, error)) = savepoints.damaged.iter().find(|(name, _)| which == Some(name)) {
            return Err(error.clone());
        }
        let is_meant = |(id, names): &(&CheckpointId, &Vec<String>)| {
            which.is_none_or(|which| id.to_string() == which || names.iter().any(|it| it == which))
        };
        let Some((&id, _)) = checkpoints.iter().rfind(is_meant) else {
            let Some(which) = which else { fail!(Request, "the store has no checkpoint") };
            let known = checkpoints
                .iter()
                .flat_map(|(id, names)| names.iter().cloned().chain([id.to_string()]));
            fail!(
                Request,
                "the store has no checkpoint or savepoint `{}`{}",
                excerpt(which, 100),
                suggest(which, known)
            );
        };
        let manifest = Manifest::read(&*self.store, id).await?;
        let layout = Layout::new(&manifest.shape);
        if layout.tasks.len() != manifest.tasks.len() {
            fail!(Corrupt, "the checkpoint does not have one part for each task");
        }
        Ok((id, manifest, layout))
    }

    /// A description of a checkpoint, which is named by number or as a savepoint.
    pub async fn inspect(&self, which: Option<&str>) -> Result<Value> {
        let (id, Manifest { shape, tasks, .. }, layout) = self.choose(which).await?;
        let describe = |(task, part): (&TaskLayout, &TaskPart)| {
            let operator = &shape.operators[task.operator];
            json!({
                "operator": operator.name,
                "task": task.part.index(),
                "mode": operator.mode,
                "state_version": operator.state_version,
                "watermark": part.progress.clock.shown().map(|time| time.to_string()),
                "counts": part.progress.counters,
                "in_flight_bytes": part.in_flight_bytes,
                "files": part.rows.iter().chain(&part.in_flight).collect::<Vec<_>>(),
            })
        };
        let tasks: Vec<_> = layout.tasks.iter().zip(&tasks).map(describe).collect();
        let savepoints = &self.inventory.checkpoints[&id];
        Ok(json!({ "checkpoint": id, "savepoints": savepoints, "tasks": tasks }))
    }

    /// Shows every row of `operator`'s state.
    pub async fn dump<E: From<Error> + From<io::Error>>(
        &self,
        which: Option<&str>,
        operator: &str,
        mut show: impl FnMut(Value) -> io::Result<()>,
    ) -> Result<(), E> {
        let (_, Manifest { shape, tasks, .. }, layout) = self.choose(which).await?;
        let Some(index) = shape.find(operator) else {
            let nearest = suggest(operator, shape.operators.iter().map(|it| &it.name));
            let message =
                format!("the checkpoint has no operator `{}`{nearest}", excerpt(operator, 100));
            return Err(Error::new(ErrorKind::Request, message).into());
        };
        for (task, part) in tasks[layout.ranges[index].clone()].iter().enumerate() {
            let mut latest = LatestRows::default();
            for file in &part.rows {
                for rows in TaskPart::read_rows(&*self.store, file).await? {
                    for (key, value) in rows.plain()? {
                        let table = rows.table.trim_start_matches('#');
                        let value = value.as_ref().map(codec::encode).transpose()?;
                        latest.set(
                            (table.to_owned(), codec::encode(&key)?.into()),
                            value.map(Into::into),
                        )?;
                    }
                }
            }
            for row in latest.into_rows()? {
                let ((table, key), value) = row?;
                let [key, value] =
                    [codec::decode(&key)?, codec::decode(&value)?].map(codec::to_json);
                show(json!({ "task": task, "table": table, "key": key, "value": value }))?;
            }
        }
        Ok(())
    }
}
