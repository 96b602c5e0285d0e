//! A sink's replicated state: the batches that are prepared, and what has become of earlier ones.

use std::ops::Bound;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use standfast_replication::{Bug, CheckpointId, EntryIndex, Generation};

use super::{BatchId, IsRead};
use crate::base::codec;
use crate::base::config::Commit;
use crate::base::data::{Data, Part};
use crate::dataflow::logic::IoContext;
use crate::dataflow::state::{AnyTable, Sorted, Table};

#[derive(Clone, Serialize, Deserialize)]
struct Prepared<K> {
    token: Arc<K>,
    /// The entry that holds it, and the last cut before that. One that was restored has entry 0.
    entry: EntryIndex,
    #[serde(rename = "era")]
    last_cut: CheckpointId,
    bytes: usize,
}

/// Tokens commit in the order of their keys: earlier generations first.
type TokenKey = (Generation, BatchId);

fn key(batch: BatchId) -> TokenKey {
    (batch.fence.generation, batch)
}

pub(super) struct Tokens<K> {
    commit: Commit,
    prepared: Table<TokenKey, Prepared<K>, Sorted<TokenKey>>,
    /// The last batch of each present or former task that this one answers for.
    latest: Table<usize, BatchId>,
    /// The last of each that was committed, and is known to have records.
    committed: Table<usize, BatchId>,
    /// How many records each prepared batch has. Stored format 1 does not say.
    sizes: Table<BatchId, u64>,
    /// The batches that stay after their commit, until the application has read them.
    unread: Table<BatchId, ()>,
    /// The last of those that this primary has committed.
    handed_over: Option<TokenKey>,
}

impl<K: Data> Tokens<K> {
    pub(super) fn new(commit: Commit) -> Self {
        let (prepared, latest) = (Table::new("tokens"), Table::new("latest"));
        Self {
            commit,
            prepared,
            latest,
            committed: Table::new("committed"),
            sizes: Table::new("sizes"),
            unread: Table::new("unread"),
            handed_over: None,
        }
    }

    pub(super) fn table(&mut self, index: usize) -> Option<&mut dyn AnyTable> {
        let Self { prepared, latest, committed, sizes, unread, .. } = self;
        [prepared as &mut dyn AnyTable, latest, committed, sizes, unread].into_iter().nth(index)
    }

    /// Those that have yet to be committed.
    fn all(&self) -> impl Iterator<Item = (BatchId, &Prepared<K>)> {
        let after = self.handed_over.map_or(Bound::Unbounded, Bound::Excluded);
        let keys = self.prepared.index().range((after, Bound::Unbounded));
        keys.filter_map(|key| Some((key.1, self.prepared.get(key)?)))
    }

    pub(super) fn pending(&self) -> impl Iterator<Item = BatchId> {
        self.all().map(|(batch, _)| batch)
    }

    pub(super) fn latest(&self) -> Vec<BatchId> {
        self.latest.iter().map(|(_, batch)| *batch).collect()
    }

    pub(super) fn committed(&self) -> Vec<BatchId> {
        self.committed.iter().map(|(_, batch)| *batch).collect()
    }

    pub(super) fn get(&self, batch: BatchId) -> Option<&K> {
        self.prepared.get(&key(batch)).map(|prepared| &*prepared.token)
    }

    /// How many records `batch` is known to have.
    pub(super) fn size(&self, batch: BatchId) -> u64 {
        self.sizes.get(&batch).copied().unwrap_or(0)
    }

    /// A gap in the destination has been accepted, and must not be found again.
    pub(super) fn forget_committed(&mut self) {
        for batch in &self.committed() {
            self.committed.remove(&batch.task);
        }
    }

    /// Adds a token, or replaces one. Either way it is not committed before this change is safe.
    pub(super) fn put(&mut self, batch: BatchId, token: K, records: u64, io: &IoContext<'_>) {
        // Even an empty token costs something, so that their number is bounded too.
        let bytes = 1024 + codec::weigh(&token) * 2;
        let prepared =
            Prepared { token: Arc::new(token), entry: io.open_entry, last_cut: io.last_cut, bytes };
        if self.prepared.insert(&key(batch), prepared).is_none() {
            self.latest.insert(&batch.task, batch);
        }
        self.sizes.insert(&batch, records);
    }

    /// Has `batch` stay until it is read. Until then every new primary commits it again.
    pub(super) fn keep_until_read(&mut self, batch: BatchId) {
        self.unread.insert(&batch, ());
    }

    /// Drops the committed batches that have been read. Returns whether there were any.
    pub(super) fn release(&mut self, is_read: &IsRead) -> bool {
        let mut has_released = false;
        while let Some(&oldest) = self.prepared.index().first()
            && Some(oldest) <= self.handed_over
            && is_read(oldest.1)
        {
            self.unread.remove(&oldest.1);
            self.note_committed(oldest.1);
            has_released = true;
        }
        has_released
    }

    pub(super) fn note_committed(&mut self, batch: BatchId) {
        if self.unread.get(&batch).is_some() {
            self.handed_over = Some(key(batch));
            return;
        }
        self.prepared.remove(&key(batch));
        if self.sizes.remove(&batch) != Some(0) {
            self.committed.insert(&batch.task, batch);
        }
    }

    /// A start that fails goes back to its checkpoint, whatever the setting. So a change to a
    /// token of an earlier generation needs a checkpoint, or its dead letters could be lost.
    fn awaits_checkpoint(
        &self,
        batch: BatchId,
        prepared: &Prepared<K>,
        io: &IoContext<'_>,
    ) -> bool {
        let held = io.record.latest_own().is_some_and(|latest| prepared.last_cut < latest);
        (self.commit == Commit::Checkpoint || io.record.holds_output || is_old(batch, io))
            && !held
            && prepared.entry.0 > 0
    }

    /// The tokens that may be committed now, in order.
    pub(super) fn ready(&self, io: &IoContext<'_>) -> Vec<(BatchId, Arc<K>)> {
        let may_commit = |&(batch, prepared): &(BatchId, &Prepared<K>)| {
            let is_safe = (io.record.settled || is_old(batch, io))
                && prepared.entry <= io.committed
                && !self.awaits_checkpoint(batch, prepared, io);
            is_safe || Bug::CommitSinkEarly.is_planted()
        };
        self.all().take_while(may_commit).map(|(batch, it)| (batch, it.token.clone())).collect()
    }

    /// The weight of all tokens, and of those that wait for a checkpoint, or behind one that does.
    pub(super) fn bytes(&self, io: &IoContext<'_>) -> (usize, usize) {
        let waiting = self.all().skip_while(|&(batch, it)| !self.awaits_checkpoint(batch, it, io));
        (self.all().map(|(_, it)| it.bytes).sum(), waiting.map(|(_, it)| it.bytes).sum())
    }

    /// Whether the oldest was changed after a checkpoint held it, and now holds up the others.
    pub(super) fn is_held_up(&self, withdrawn_from: Option<BatchId>, io: &IoContext<'_>) -> bool {
        self.all().next().is_some_and(|(batch, prepared)| {
            (is_old(batch, io) || withdrawn_from == Some(batch))
                && self.awaits_checkpoint(batch, prepared, io)
        })
    }

    /// Takes over what `part` answers for.
    pub(super) fn adopt(&mut self, old: &Self, part: Part) {
        for (batch, prepared) in old.all().filter(|(batch, _)| part.owns(batch.task)) {
            self.prepared.insert(&key(batch), prepared.clone());
            old.sizes.get(&batch).map(|&records| self.sizes.insert(&batch, records));
            old.unread.get(&batch).map(|()| self.unread.insert(&batch, ()));
        }
        for (ours, theirs) in
            [(&mut self.latest, &old.latest), (&mut self.committed, &old.committed)]
        {
            for (task, batch) in theirs.iter().filter(|(task, _)| part.owns(**task)) {
                ours.insert(task, *batch);
            }
        }
    }

    /// A new generation begins.
    pub(super) fn restart(&mut self, published: bool) {
        let tokens: Vec<_> =
            self.all().map(|(batch, prepared)| (batch, prepared.clone())).collect();
        for (batch, prepared) in tokens {
            match published && self.unread.get(&batch).is_none() {
                true => self.note_committed(batch),
                false => drop(
                    self.prepared
                        .insert(&key(batch), Prepared { entry: EntryIndex(0), ..prepared }),
                ),
            }
        }
    }
}

pub(super) fn is_old(batch: BatchId, io: &IoContext<'_>) -> bool {
    batch.fence.generation < io.fence.generation
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_names_are_pinned() {
        codec::assert_pinned::<(TokenKey, Prepared<u8>)>("sink-token-1");
    }
}
