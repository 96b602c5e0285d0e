//! A task's log in the store, for the mode `changelog` or beside a standby.
//!
//! Segments are numbered, and each number can be created once. A successor takes the next number
//! with an empty segment, which settles what it inherits. Clean-up frees old numbers again, so a
//! successor also leaves a seal, and a writer looks for a newer seal after every write.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use standfast_replication::{Bug, EntryIndex, Fence, Generation, Probe, TaskId};

use super::{Store, create, failed, frame, list, numbers, read, try_read, write};
use crate::base::codec::FrameKind;
use crate::base::error::{Result, fail};
use crate::engine::task::Entry;

#[derive(Serialize, Deserialize)]
pub(crate) struct Segment {
    fence: Fence,
    after: EntryIndex,
    entries: Vec<Entry>,
}

/// One primary's hold on a journal.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Journal {
    task: TaskId,
    fence: Fence,
    /// The segment to write next.
    pub(crate) next: u64,
}

impl Journal {
    pub(super) const SEGMENTS: &str = "journal/";
    pub(super) const SEALS: &str = "seals/";

    /// Reads every segment of `generation`, and returns how many there are. From the segment that
    /// `needed_from` gives for a task, up to its last, none may be missing.
    pub(super) async fn verify(
        store: &dyn Store,
        generation: Generation,
        needed_from: impl Fn(TaskId) -> Option<u64>,
    ) -> Result<usize> {
        let names = list(store, &format!("{}{generation}-", Self::SEGMENTS)).await?;
        let mut tasks = BTreeMap::<_, Vec<_>>::new();
        for [_, task, number] in names.iter().filter_map(|name| numbers(name)) {
            tasks.entry(TaskId(task as usize)).or_default().push(number);
        }
        let mut count = 0;
        for (task, listed) in tasks {
            let journal = Self { task, fence: Fence { generation, ..Fence::default() }, next: 0 };
            let from = needed_from(task).unwrap_or(u64::MAX);
            // Clean-up may take these at any time.
            for &number in listed.iter().filter(|&&number| number < from) {
                let name = journal.name(Self::SEGMENTS, number);
                count +=
                    try_read::<Segment>(store, FrameKind::Journal, &name).await?.iter().count();
            }
            for number in from..=listed.into_iter().max().unwrap_or_default() {
                read::<Segment>(store, FrameKind::Journal, &journal.name(Self::SEGMENTS, number))
                    .await?;
                count += 1;
            }
        }
        Ok(count)
    }

    fn prefix(&self, folder: &str) -> String {
        format!("{folder}{}-{}-", self.fence.generation, self.task.0)
    }

    fn name(&self, folder: &str, number: u64) -> String {
        format!("{}{number:012}", self.prefix(folder))
    }

    async fn highest(&self, store: &dyn Store, folder: &str) -> Result<Option<u64>> {
        let names = list(store, &self.prefix(folder)).await?;
        Ok(names.iter().filter_map(|name| numbers(name)).map(|[_, _, number]| number).max())
    }

    async fn is_ours(&self, store: &dyn Store) -> Result<bool> {
        let ours = self.highest(store, Self::SEALS).await? == Some(self.fence.epoch.0);
        if !ours {
            Probe::JournalFenced.hit();
        }
        Ok(ours)
    }

    /// Shuts out earlier primaries, and hands `apply` the entries after `last`, from segment `from` on.
    /// `None` means that a later primary has done so already.
    pub(crate) async fn recover(
        store: &dyn Store,
        (task, fence): (TaskId, Fence),
        from: u64,
        mut last: EntryIndex,
        mut apply: impl FnMut(Entry) -> Result<()>,
    ) -> Result<Option<Self>> {
        let mut journal = Self { task, fence, next: from };
        write(store, FrameKind::Journal, &journal.name(Self::SEALS, fence.epoch.0), &()).await?;
        let listed = journal.highest(store, Self::SEGMENTS).await?;

        while journal.is_ours(store).await? {
            let name = journal.name(Self::SEGMENTS, journal.next);
            let empty = Segment { fence, after: last, entries: Vec::new() };
            let past_the_end = Some(journal.next) > listed;
            if past_the_end && Bug::UnsealedJournal.is_planted() {
                return Ok(Some(journal));
            }
            journal.next += 1;
            if past_the_end && create(store, FrameKind::Journal, &name, &empty).await? {
                let ours = journal.is_ours(store).await?;
                return Ok(ours.then_some(journal));
            }
            let segment: Segment = read(store, FrameKind::Journal, &name).await?;
            let Some(known) = last.0.checked_sub(segment.after.0) else {
                fail!(Corrupt, "{} does not follow on from entry {last}", store.locate(&name));
            };
            for entry in segment.entries.into_iter().skip(known as usize) {
                apply(entry)?;
                last = last.next();
            }
        }
        Ok(None)
    }

    /// As [`Self::recover`], for a primary that has the entries already. Returns the last of them
    /// that the journal holds.
    pub(crate) async fn take_over(
        store: &dyn Store,
        (task, fence): (TaskId, Fence),
    ) -> Result<Option<(Self, EntryIndex)>> {
        let (mut journal, mut held) = (Self { task, fence, next: 0 }, EntryIndex(0));
        if let Some(highest) = journal.highest(store, Self::SEGMENTS).await? {
            let name = journal.name(Self::SEGMENTS, highest);
            let segment: Segment = read(store, FrameKind::Journal, &name).await?;
            (journal.next, held) = (highest, segment.after);
        }
        let (from, last) = (journal.next, held);
        let count = |_| {
            held = held.next();
            Ok(())
        };
        let ours = Self::recover(store, (task, fence), from, last, count).await?;
        Ok(ours.map(|journal| (journal, held)))
    }

    /// Shuts out earlier primaries, and starts anew with the entry after `after`. What the store has
    /// of an earlier journal stays until a checkpoint has passed it.
    pub(crate) async fn begin(
        store: &dyn Store,
        (task, fence): (TaskId, Fence),
        after: EntryIndex,
    ) -> Result<Option<(Self, EntryIndex)>> {
        let mut journal = Self { task, fence, next: 0 };
        write(store, FrameKind::Journal, &journal.name(Self::SEALS, fence.epoch.0), &()).await?;
        journal.next = journal.highest(store, Self::SEGMENTS).await?.map_or(0, |last| last + 1);
        let empty = Segment { fence, after, entries: Vec::new() };
        while journal.is_ours(store).await? {
            let name = journal.name(Self::SEGMENTS, journal.next);
            journal.next += 1;
            if create(store, FrameKind::Journal, &name, &empty).await? {
                return Ok(journal.is_ours(store).await?.then_some((journal, after)));
            }
        }
        Ok(None)
    }

    /// Writes the next segment. Returns the hold after it, unless this primary is fenced. It may
    /// be retried.
    pub(crate) async fn append(
        self,
        store: &dyn Store,
        after: EntryIndex,
        entries: Vec<Entry>,
    ) -> Result<Option<Self>> {
        let (name, next) =
            (self.name(Self::SEGMENTS, self.next), Self { next: self.next + 1, ..self });
        let segment = Segment { fence: self.fence, after, entries };
        if Bug::UnsealedJournal.is_planted() {
            return write(store, FrameKind::Journal, &name, &segment).await.map(|_| Some(next));
        }
        let created =
            store.create_jointly(&name, frame(FrameKind::Journal, &name, &segment)?).await;
        if !created.map_err(failed(store, "write", &name))? {
            let found = try_read::<Segment>(store, FrameKind::Journal, &name).await?;
            if found.is_none_or(|found| found.fence != self.fence) {
                Probe::JournalFenced.hit();
                return Ok(None);
            }
        }
        Ok(self.is_ours(store).await?.then_some(next))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<Segment>("journal-1");
    }
}
