//! A task's log in the store, for the mode `changelog` or beside a standby.
//!
//! Segments are numbered, and each number can be created once. A successor takes the next number
//! with an empty segment, which settles what it inherits. Clean-up frees old numbers again, so a
//! successor also leaves a seal, and a writer looks for a newer seal after every write.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use standfast_replication::{Bug, EntryIndex, Fence, Generation, Probe, TaskId, Weigh};

use super::record::Saved;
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
    /// What the entries weigh that were replayed from it.
    pub(crate) replayed_bytes: usize,
    /// The room that the store had after the last write, if it can tell.
    pub(crate) free_bytes: Option<u64>,
}

impl Journal {
    pub(super) const SEGMENTS: &str = "journal/";
    pub(super) const SEALS: &str = "seals/";

    fn new(task: TaskId, fence: Fence, next: u64) -> Self {
        Self { task, fence, next, replayed_bytes: 0, free_bytes: None }
    }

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
            let journal = Self::new(task, Fence { generation, ..Fence::default() }, 0);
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

    /// Fails if a journal that has been written to has no segment from `from` on. Clean-up always
    /// leaves the one that holds the latest cut.
    pub(crate) async fn check_present(
        store: &dyn Store,
        (task, fence): (TaskId, Fence),
        from: u64,
    ) -> Result<()> {
        let journal = Self::new(task, fence, from);
        if journal.highest(store, Self::SEGMENTS).await? < Some(from) {
            fail!(
                Corrupt,
                "{} is missing, and with it what the job has done since its last checkpoint; put the \
                 journal back, or set `output.accept_rollback` to start from that checkpoint",
                store.locate(&journal.name(Self::SEGMENTS, from))
            );
        }
        Ok(())
    }

    /// Leaves its seal, and returns whether that can count. The seals of a past generation are cleaned
    /// up, so one that comes late would be the highest.
    async fn seal(&self, store: &dyn Store) -> Result<bool> {
        write(store, FrameKind::Journal, &self.name(Self::SEALS, self.fence.epoch.0), &()).await?;
        Ok(!Saved::has_passed(store, self.fence.generation).await?)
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
        let mut journal = Self { free_bytes: store.free_bytes(), ..Self::new(task, fence, from) };
        if !journal.seal(store).await? {
            return Ok(None);
        }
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
                journal.replayed_bytes += entry.bytes();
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
        let (mut journal, mut held) = (Self::new(task, fence, 0), EntryIndex(0));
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
        let mut journal = Self::new(task, fence, 0);
        if !journal.seal(store).await? {
            return Ok(None);
        }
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
        Ok(self.is_ours(store).await?.then(|| Self { free_bytes: store.free_bytes(), ..next }))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::super::{Memory, Registry, SharedStore, StoreFuture, unframe};
    use super::*;

    struct Fixed(Vec<u8>);

    impl Registry for Fixed {
        fn read(&self) -> StoreFuture<'_, Option<(u64, Vec<u8>)>> {
            Box::pin(async { Ok(Some((1, self.0.clone()))) })
        }

        fn swap(&self, _: u64, _: Vec<u8>) -> StoreFuture<'_, Option<Vec<u8>>> {
            Box::pin(async { Ok(Some(self.0.clone())) })
        }

        fn locate(&self) -> String {
            String::new()
        }
    }

    /// Its node was frozen while it loaded, and its generation has been cleaned up since.
    #[tokio::test]
    async fn a_primary_of_a_past_generation_gets_no_journal_though_no_seal_is_left() {
        let sample = include_bytes!("../../../tests/samples/format-2/job/000000000004");
        let mut saved: Saved = unframe(FrameKind::Record, "job/000000000004", "", sample).unwrap();
        Arc::make_mut(&mut saved.record).generation = Generation(5);
        let registry = Arc::new(Fixed(frame(FrameKind::Record, "job/", &saved).unwrap()));
        let store = SharedStore::new(Arc::new(Memory::default()), registry);
        for (generation, is_current) in [(4, false), (5, true)] {
            let fence = Fence { generation: Generation(generation), ..Fence::default() };
            let taken = Journal::take_over(&store, (TaskId(0), fence)).await.unwrap();
            let begun = Journal::begin(&store, (TaskId(1), fence), EntryIndex(0)).await.unwrap();
            assert_eq!((taken.is_some(), begun.is_some()), (is_current, is_current));
        }
    }

    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<Segment>("journal-3");
    }
}
