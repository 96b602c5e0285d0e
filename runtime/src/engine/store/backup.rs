//! A backup: the files of one checkpoint under their own names, and an index that is written last.
//!
//! Until then the index says that the copy is unfinished, or names the last checkpoint that is whole.
//! A restore marks its store in the same way, so no job starts on half of one.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use standfast_replication::Completed;

use super::bookmark::BOOKMARKS;
use super::{
    BACKUP, IDENTITY, Manifest, Origin, Saved, Savepoint, Store, TaskPart, delete, failed, list,
    read, try_read, unframe, write,
};
use crate::base::codec::FrameKind;
use crate::base::config::Commit;
use crate::base::error::{Result, fail};
use crate::base::time::Timestamp;
use crate::dataflow::endpoint::Bookmark;

const FILES_AT_ONCE: usize = 4;

/// The index of a backup that is whole.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Backup {
    pub(super) checkpoint: Completed,
    made: Timestamp,
    origin: Origin,
    /// That of the store. Two stores of one job may have different files of the same name.
    identity: Option<u64>,
    /// By the name of their files.
    bookmarks: BTreeMap<String, Bookmark>,
}

/// How far a copy has come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Copied {
    /// The checkpoint's number.
    pub checkpoint: u64,
    /// The files that were copied.
    pub files: usize,
    /// Their size.
    pub bytes: u64,
    /// The files that are yet to be copied.
    pub left: usize,
    /// The files that the target had already.
    pub reused: usize,
}

/// A store that is being backed up.
pub(crate) struct Source<'a> {
    store: &'a dyn Store,
    saved: Option<Saved>,
    checkpoint: Option<Completed>,
    bookmarks: BTreeMap<String, Bookmark>,
}

impl<'a> Source<'a> {
    /// It reads the bookmarks now, so that none is ahead of the checkpoint.
    pub(crate) async fn open(store: &'a dyn Store) -> Result<Self> {
        let mut bookmarks = BTreeMap::new();
        for name in list(store, BOOKMARKS).await? {
            bookmarks.insert(name.clone(), read(store, FrameKind::Bookmark, &name).await?);
        }
        let saved = Saved::read_object(store).await?;
        if saved.is_none() && list(store, IDENTITY).await?.is_empty() {
            fail!(
                Request,
                "{} has no job record; name the job's `checkpoint.store`",
                store.locate("job")
            );
        }
        let checkpoint = saved.as_ref().and_then(|it| it.record.completed.last().copied());
        Ok(Self { store, saved, checkpoint, bookmarks })
    }

    /// Whether the latest checkpoint has all that the job has let out.
    pub(crate) fn is_at_rest(&self) -> bool {
        self.saved.as_ref().is_some_and(|Saved { record, shape, .. }| {
            record.stopped
                || !record.settled
                || (!shape.answers && shape.commit == Commit::Checkpoint)
        })
    }

    /// Takes this savepoint, in place of the latest checkpoint.
    pub(crate) async fn choose(&mut self, savepoint: &str) -> Result<()> {
        self.checkpoint = Some(Savepoint::find(self.store, savepoint).await?);
        Ok(())
    }

    /// Copies what `target` lacks, and then deletes what only the last backup needed.
    pub(crate) async fn copy_to(
        self,
        target: &dyn Store,
        made: Timestamp,
        tell: impl FnMut(Copied),
    ) -> Result<Copied> {
        let Self { store, saved, checkpoint, bookmarks } = self;
        let Some(checkpoint) = checkpoint else { fail!(Request, "the job has no checkpoint yet") };
        let mut manifest = Manifest::read(store, checkpoint.id).await?;
        let of_record = |Saved { job, name, restored, record, .. }| Origin {
            job,
            name,
            generation: record.generation,
            restored,
        };
        let Some(origin) = saved.map(of_record).or(manifest.origin.take()) else {
            fail!(Incompatible, "the checkpoint does not name its job");
        };
        let identity = try_read(store, FrameKind::Identity, IDENTITY).await?;
        let backup = Backup { checkpoint, made, origin, identity, bookmarks };
        let earlier = try_read::<Option<Backup>>(target, FrameKind::Backup, BACKUP).await?;
        match earlier.flatten() {
            Some(it) if (it.origin.job, it.identity) == (backup.origin.job, identity) => {}
            Some(it) => fail!(
                Incompatible,
                "{} is a backup of another store, of the job `{}`; give this one a target of its own",
                target.locate(BACKUP),
                it.origin.name
            ),
            None => claim(target).await?,
        }
        let files = backup.files(&manifest);
        let copied = backup.copy(&files, (store, target), tell).await?;
        write(target, FrameKind::Backup, BACKUP, &Some(backup)).await?;
        sweep(target, &files).await.map(|()| copied)
    }
}

/// Deletes the files of checkpoints, but for those to `keep`.
async fn sweep(store: &dyn Store, keep: &BTreeMap<String, FrameKind>) -> Result<()> {
    for folder in [Manifest::FOLDER, TaskPart::FOLDER] {
        let mut names = list(store, folder).await?;
        names.retain(|name| !keep.contains_key(name) && super::numbers::<1>(name).is_some());
        delete(store, &names).await?;
    }
    Ok(())
}

/// Marks `target` as an unfinished copy. It must be empty, or be one already, and then begins anew.
async fn claim(target: &dyn Store) -> Result<()> {
    if let Some(None) = try_read::<Option<IgnoredAny>>(target, FrameKind::Backup, BACKUP).await? {
        let mut others = list(target, "job/").await?;
        others.retain(|name| name != BACKUP);
        delete(target, &others).await?;
        return sweep(target, &BTreeMap::new()).await;
    }
    for folder in ["job/", Manifest::FOLDER, TaskPart::FOLDER] {
        if let Some(name) = list(target, folder).await?.first() {
            fail!(Incompatible, "the target is not empty: it has {}", target.locate(name));
        }
    }
    write(target, FrameKind::Backup, BACKUP, &None::<Backup>).await.map(drop)
}

impl Backup {
    /// The index, if `store` is a backup.
    pub(crate) async fn read(store: &dyn Store) -> Result<Option<Self>> {
        match try_read(store, FrameKind::Backup, BACKUP).await? {
            Some(None) => fail!(
                Corrupt,
                "{} marks a backup or a restore that was cut short",
                store.locate(BACKUP)
            ),
            found => Ok(found.flatten()),
        }
    }

    fn files(&self, manifest: &Manifest) -> BTreeMap<String, FrameKind> {
        let of_task = |part: &TaskPart| {
            let rows = part.rows.iter().map(|name| (name.clone(), FrameKind::Rows));
            Vec::from_iter(
                rows.chain(part.in_flight.clone().map(|name| (name, FrameKind::InFlight))),
            )
        };
        let own = (Manifest::name(self.checkpoint.id), FrameKind::Manifest);
        manifest.tasks.iter().flat_map(of_task).chain([own]).collect()
    }

    /// Copies those of `files` that are not there yet, or are damaged there, and checks each on its way.
    ///
    /// A name alone proves nothing: a store that was put back from a copy gives the same names to other rows.
    async fn copy(
        &self,
        files: &BTreeMap<String, FrameKind>,
        (from, to): (&dyn Store, &dyn Store),
        mut tell: impl FnMut(Copied),
    ) -> Result<Copied> {
        let mut copied =
            Copied { checkpoint: self.checkpoint.id.0, left: files.len(), ..Copied::default() };
        let copy_one = async |(name, &kind): (&String, &FrameKind)| {
            // A damaged manifest must not lead outside the store.
            if super::numbers::<1>(name).is_none() {
                fail!(Corrupt, "the checkpoint names {name:?}, which cannot be a file of its own");
            }
            let Some(bytes) = from.get(name).await.map_err(failed(from, "read", name))? else {
                fail!(Corrupt, "{} is missing", from.locate(name));
            };
            unframe::<IgnoredAny>(kind, name, &from.locate(name), &bytes)?;
            match to.get(name).await.map_err(failed(to, "read", name))? {
                Some(there) if there == bytes => return Ok(None),
                Some(there) if unframe::<IgnoredAny>(kind, name, name, &there).is_ok() => fail!(
                    Incompatible,
                    "{} is not as the store has it, which must have been put back from a copy; give it a new target",
                    to.locate(name)
                ),
                _ => {}
            }
            let size = bytes.len() as u64;
            to.put(name, bytes).await.map_err(failed(to, "write", name)).map(|()| Some(size))
        };
        let mut sizes = futures::stream::iter(files).map(copy_one).buffer_unordered(FILES_AT_ONCE);
        while let Some(size) = sizes.try_next().await? {
            match size {
                Some(size) => {
                    (copied.files, copied.bytes) = (copied.files + 1, copied.bytes + size)
                }
                None => copied.reused += 1,
            }
            copied.left -= 1;
            tell(copied);
        }
        Ok(copied)
    }

    /// Fills `store`, which gets this `identity`, so that no etcd takes it for one that it knows.
    pub(crate) async fn restore(
        self,
        backup: &dyn Store,
        store: &dyn Store,
        (identity, now): (u64, Timestamp),
        tell: impl FnMut(Copied),
    ) -> Result<Copied> {
        let manifest = Manifest::read(backup, self.checkpoint.id).await?;
        claim(store).await?;
        let copied = self.copy(&self.files(&manifest), (backup, store), tell).await?;
        for (name, bookmark) in
            self.bookmarks.iter().filter(|(name, _)| super::bookmark::is_name(name))
        {
            write(store, FrameKind::Bookmark, name, bookmark).await?;
        }
        write(store, FrameKind::Identity, IDENTITY, &identity).await?;

        let mut saved = Saved::anew(self.origin, manifest.shape, self.checkpoint);
        let record = std::sync::Arc::make_mut(&mut saved.record);
        // Sinks may know the generations of an earlier restore from this backup. A batch's id has eight digits for them.
        let age_seconds = now.as_millis().saturating_sub(self.made.as_millis()) / 1000;
        record.generation.0 += age_seconds.clamp(0, 10_000_000) as u64;
        record.stopped = true;
        (saved.version, saved.writer) = (1, identity);
        saved.write_as_first(store).await?;
        delete(store, &[BACKUP.to_owned()]).await.map(|()| copied)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<Option<super::Backup>>("backup-1");
    }
}
