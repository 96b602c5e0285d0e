//! The log as a standby or a keeper holds it.

use crate::{Append, Bug, Entries, EntryIndex, Fence, Log, Probe, ReplicaId, Weigh, invariant};

/// Holds entries for a primary, and refuses those of any earlier one.
#[derive(Debug)]
pub struct Follower<E> {
    /// Nothing lower is accepted.
    promised: Fence,
    /// The primary whose tail this log has.
    follows: Option<Fence>,
    joining: bool,
    entries: Entries<E>,
    commit: EntryIndex,
}

impl<E: Weigh + Clone> Follower<E> {
    /// A follower at the start of a generation, or one that will begin wherever it is told to.
    pub fn new(promised: Fence, joining: bool) -> Self {
        let start = EntryIndex(0);
        Self { promised, follows: None, joining, entries: Entries::above(start), commit: start }
    }

    /// Shuts out every primary below `fence`.
    pub fn promise(&mut self, fence: Fence) {
        self.promised = self.promised.max(fence);
    }

    /// Takes entries from the primary that has `fence`. Returns whether it did.
    pub fn accept(&mut self, fence: Fence, append: Append<E>) -> bool {
        if fence < self.promised && !Bug::AcceptOldEpoch.is_planted() {
            Probe::OldEpochRejected.hit();
            return false;
        }
        if self.follows != Some(fence) {
            if !append.whole {
                return false;
            }
            self.follow(fence, append.after);
        }
        let Some(known) = self.entries.last().0.checked_sub(append.after.0) else { return false };
        for entry in append.entries.into_iter().skip(known as usize) {
            self.entries.push(entry);
        }
        self.commit = self.commit.max(append.commit.min(self.entries.last()));
        invariant!(self.commit <= self.entries.last(), "a follower keeps what is committed");
        true
    }

    fn follow(&mut self, fence: Fence, after: EntryIndex) {
        self.promise(fence);
        self.follows = Some(fence);
        if std::mem::take(&mut self.joining) {
            self.entries = Entries::above(after);
            self.commit = after;
        }
        // What we know to be committed, the new primary holds too.
        let keep = after.max(self.commit);
        if self.entries.last() > keep {
            Probe::TailReplaced.hit();
            self.entries.truncate(keep);
        }
    }

    /// The primary that is followed, and the last entry held for it.
    pub fn held(&self) -> Option<(Fence, EntryIndex)> {
        Some((self.follows?, self.entries.last()))
    }

    /// The entries still held, and the last that is known to be committed.
    pub fn tail(&self) -> (&Entries<E>, EntryIndex) {
        (&self.entries, self.commit)
    }

    /// The entry at `index`, if it is committed. Others may yet be replaced.
    pub fn committed(&self, index: EntryIndex) -> Option<&E> {
        self.entries.get(index).filter(|_| index <= self.commit)
    }

    /// Forgets committed entries up to `floor`.
    pub fn trim(&mut self, floor: EntryIndex) {
        self.entries.trim(floor.min(self.commit));
    }

    /// Becomes the log of a new primary.
    pub fn promote(
        mut self,
        in_sync: impl IntoIterator<Item = ReplicaId>,
        has_journal: bool,
    ) -> Log<E> {
        if Bug::DropCommittedTail.is_planted() {
            self.entries.truncate(self.commit);
        }
        Log::new(self.entries, self.commit, in_sync, has_journal)
    }
}
