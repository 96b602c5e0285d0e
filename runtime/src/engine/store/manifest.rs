//! The files of a checkpoint.

use std::io;

use serde::{Deserialize, Serialize};
use standfast_replication::{
    Chain, CheckpointId, Completed, Fence, Generation, Position, Queue, TaskId,
};

use super::{Store, failed, read, unframe, write};
use crate::base::codec::{FrameKind, MAGIC};
use crate::base::error::{Error, Result, excerpt, fail, suggest};
use crate::dataflow::flow::Chunk;
use crate::dataflow::shape::Shape;
use crate::dataflow::state::Rows;
use crate::engine::task::{Progress, Task};

/// Lists all that a checkpoint is made of.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) shape: Shape,
    pub(crate) tasks: Vec<TaskPart>,
    /// Stored format 1 has none.
    pub(crate) origin: Option<Origin>,
}

/// What it takes to make a lost job record anew.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub(crate) job: u64,
    pub(crate) name: String,
    pub(crate) generation: Generation,
    pub(crate) restored: Option<String>,
}

impl Manifest {
    pub(super) const FOLDER: &str = "checkpoints/";

    pub(super) fn name(id: CheckpointId) -> String {
        format!("{}{:010}", Self::FOLDER, id.0)
    }

    pub(crate) async fn read(store: &dyn Store, id: CheckpointId) -> Result<Self> {
        read(store, FrameKind::Manifest, &Self::name(id)).await
    }

    /// Reads every file of a checkpoint.
    pub(super) async fn verify(store: &dyn Store, id: CheckpointId) -> Result<()> {
        for part in Self::read(store, id).await?.tasks {
            part.read_in_flight(store).await?;
            for file in &part.rows {
                TaskPart::read_rows(store, file).await?;
            }
        }
        Ok(())
    }

    /// Writes the manifest. Tasks that wrote an increment inherit the files of `base`.
    pub(crate) async fn write(
        mut self,
        store: &dyn Store,
        id: CheckpointId,
        base: Option<CheckpointId>,
    ) -> Result<()> {
        if let Some(base) = base {
            let base = Self::read(store, base).await?;
            for (part, old) in self.tasks.iter_mut().zip(base.tasks) {
                if !part.is_base {
                    let is_needed = |file: &String| {
                        !part.supersedes.is_some_and(|last| TaskPart::is_up_to(file, last))
                    };
                    let needed = Vec::from_iter(old.rows.into_iter().filter(is_needed));
                    part.rows.splice(0..0, needed);
                }
            }
        }
        write(store, FrameKind::Manifest, &Self::name(id), &self).await.map(drop)
    }
}

/// One task's share of a checkpoint.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskPart {
    pub(crate) progress: Progress,
    /// Where the task cut its output channels.
    pub(crate) ends: Vec<Position>,
    /// Files of rows, to be applied in order.
    pub(crate) rows: Vec<String>,
    /// Whether it needs no files of the checkpoint before, beside those that it lists itself.
    pub(crate) is_base: bool,
    pub(crate) in_flight: Option<String>,
    pub(crate) in_flight_bytes: u64,
    /// The output channels that have elements in that file.
    pub(crate) stored_channels: Vec<usize>,
    /// Whether a `flat_map` was in the middle of a record.
    pub(crate) suspended: bool,
    /// The first journal segment that may hold a later entry.
    pub(crate) journal_from: u64,
    /// Later files have all that it needs of those of the checkpoints up to this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) supersedes: Option<CheckpointId>,
    /// The size of those files. Without it, a new generation writes all rows again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) chain: Option<Chain>,
}

/// The elements that a task stored.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct InFlight {
    pub(crate) outputs: Vec<Queue<Chunk>>,
    pub(crate) backlog: Queue<Chunk>,
}

impl TaskPart {
    pub(super) const FOLDER: &str = "state/";

    /// Where `task` stands, with no file yet.
    pub(crate) fn at(task: &mut Task) -> Result<Self> {
        Ok(Self {
            progress: task.progress()?,
            ends: task.channels.output_positions(),
            rows: Vec::new(),
            is_base: true,
            in_flight: None,
            in_flight_bytes: 0,
            stored_channels: Vec::new(),
            suspended: task.is_suspended(),
            journal_from: 0,
            supersedes: None,
            chain: None,
        })
    }

    /// A name that no other writer can choose.
    pub(crate) fn file_name(id: CheckpointId, task: TaskId, fence: Fence, what: &str) -> String {
        let Fence { generation, epoch } = fence;
        format!("{}-{}-{generation}-{epoch}-{what}", Self::file_prefix(id), task.0)
    }

    /// Whether `file` was written for the checkpoint `id`, or for an earlier one.
    pub(crate) fn is_up_to(file: &str, id: CheckpointId) -> bool {
        *file < *Self::file_prefix(id.next())
    }

    fn file_prefix(id: CheckpointId) -> String {
        format!("{}{:010}", Self::FOLDER, id.0)
    }

    pub(crate) async fn write_rows(store: &dyn Store, name: &str, rows: &[Rows]) -> Result<u64> {
        write(store, FrameKind::Rows, name, &rows).await
    }

    pub(crate) async fn read_rows(store: &dyn Store, name: &str) -> Result<Vec<Rows>> {
        read(store, FrameKind::Rows, name).await
    }

    pub(crate) async fn write_in_flight(
        store: &dyn Store,
        name: &str,
        all: &InFlight,
    ) -> Result<u64> {
        write(store, FrameKind::InFlight, name, all).await
    }

    pub(crate) async fn read_in_flight(&self, store: &dyn Store) -> Result<InFlight> {
        match &self.in_flight {
            Some(name) => read(store, FrameKind::InFlight, name).await,
            None => Ok(InFlight {
                outputs: self.ends.iter().map(|&end| Queue::at(end)).collect(),
                backlog: Queue::default(),
            }),
        }
    }
}

/// A name for a checkpoint, which keeps it from ever being cleaned up.
pub(crate) struct Savepoint;

impl Savepoint {
    const FOLDER: &str = "savepoints/";

    pub(crate) fn check_name(name: &str) -> Result<()> {
        let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        if !plain || !(1..=100).contains(&name.len()) || name.starts_with('.') {
            fail!(
                Request,
                "{:?} cannot name a savepoint; use up to 100 letters, digits, `-`, `_` and `.`, \
                 and no leading dot",
                excerpt(name, 100)
            );
        }
        Ok(())
    }

    pub(crate) async fn create(store: &dyn Store, name: &str, of: Completed) -> Result<()> {
        let file = format!("{}{name}", Self::FOLDER);
        let created = super::create(store, FrameKind::Savepoint, &file, &of).await;
        // A write that was answered with an error may have been stored, and then repeated.
        if created == Ok(true) || read(store, FrameKind::Savepoint, &file).await == Ok(of) {
            return Ok(());
        }
        created?;
        fail!(Request, "there is already a savepoint `{name}`")
    }

    /// Lets its checkpoint be cleaned up.
    pub(crate) async fn delete(store: &dyn Store, name: &str) -> Result<()> {
        Self::check_name(name)?;
        super::delete(store, &[format!("{}{name}", Self::FOLDER)]).await
    }

    /// The name in a request such as `nightly#2`.
    pub(crate) fn without_tag(request: &str) -> &str {
        request.split_once('#').map_or(request, |(name, _)| name)
    }

    /// Each savepoint is read by itself, so that a damaged one does not hide the others.
    pub(super) async fn all(store: &dyn Store) -> Result<Savepoints> {
        let mut all = Savepoints::default();
        for name in Self::names(store).await? {
            let file = format!("{}{name}", Self::FOLDER);
            let place = store.locate(&file);
            let found = match store.get(&file).await {
                Ok(None) => continue,
                Ok(Some(bytes)) if bytes.starts_with(&MAGIC) => {
                    unframe(FrameKind::Savepoint, &file, &place, &bytes)
                }
                Err(error) if error.kind() != io::ErrorKind::IsADirectory => {
                    Err(failed(store, "read", &file)(error))
                }
                _ => {
                    all.strays.push(format!("{place} is not a Standfast file, and is passed over"));
                    continue;
                }
            };
            match found {
                Ok(checkpoint) => all.whole.push((name, checkpoint)),
                Err(error) => all.damaged.push((name, error)),
            }
        }
        Ok(all)
    }

    pub(crate) async fn names(store: &dyn Store) -> Result<Vec<String>> {
        let files = super::list(store, Self::FOLDER).await?;
        let names = files.iter().filter_map(|file| file.strip_prefix(Self::FOLDER));
        Ok(names.filter(|name| Self::check_name(name).is_ok()).map(str::to_owned).collect())
    }

    pub(crate) async fn find(store: &dyn Store, name: &str) -> Result<Completed> {
        let names = Self::names(store).await?;
        if !names.iter().any(|known| known == name) {
            let nearest = suggest(name, names);
            fail!(Config, "the store has no savepoint `{}`{nearest}", excerpt(name, 100));
        }
        read(store, FrameKind::Savepoint, &format!("{}{name}", Self::FOLDER)).await
    }
}

/// What the folder of savepoints holds.
#[derive(Default)]
pub(crate) struct Savepoints {
    pub(crate) whole: Vec<(String, Completed)>,
    /// These cannot be read, so each may name any checkpoint.
    pub(crate) damaged: Vec<(String, Error)>,
    /// A warning for each file that is not ours.
    pub(crate) strays: Vec<String>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<Manifest>("manifest-3");
        crate::base::codec::assert_pinned::<Vec<Rows>>("rows-1");
        crate::base::codec::assert_pinned::<InFlight>("in-flight-1");
        crate::base::codec::assert_pinned::<Completed>("savepoint-1");
    }
}
