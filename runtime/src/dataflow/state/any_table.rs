//! A table without its types.

use std::any::Any;
use std::collections::{HashMap, HashSet};
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

use foldhash::quality::FixedState;
use serde::Serialize;
use standfast_replication::{Bug, CheckpointId};

use super::disk_store::{DiskStore, Usage};
use super::lookahead::Lookahead;
use super::rows::{Changes, Rows, Scan};
use super::sharing::SharedRuns;
use super::table::{DIRTY, Index, Table};
use crate::base::codec::{self, AllowedLoss};
use crate::base::data::{Data, Key};
use crate::base::error::{Error, ErrorKind, Result};
use crate::dataflow::signature::Signature;

/// For the hash of each key that reads otherwise than it was stored: the digest of what was stored.
pub(crate) type StoredKeys = HashMap<u64, u64>;

/// The error for a key that two stored ones have become.
pub(crate) fn merged(key: &impl Serialize) -> Error {
    let message = format!(
        "under its new type of key, several stored keys are {}, and only one could keep its state",
        codec::preview(key)
    );
    Error::new(ErrorKind::Incompatible, message)
}

/// The key groups of an old task, and those of a new one.
pub(crate) struct Share {
    pub(crate) theirs: Range<usize>,
    pub(crate) ours: Range<usize>,
}

/// What the runtime does with a table, whatever its types.
pub(crate) trait AnyTable: Any + Send {
    fn name(&self) -> &'static str;
    /// A table of the same name and types, without rows.
    fn empty(&self) -> Box<dyn AnyTable>;

    /// Starts an entry: writes fall after the cut `last_cut`, and go into a delta if `tracked`.
    fn begin_entry(&mut self, last_cut: CheckpointId, tracked: bool);
    fn dirty_rows(&self) -> usize;
    /// Before a delta: forgets the rows that were made and deleted since the last, and leaves no tombstone.
    /// No standby may compute this entry, as it could hand such a row on with its state on disk.
    fn drop_unseen(&mut self);
    fn take_delta(&mut self) -> Option<Rows>;
    fn apply(&mut self, rows: &Rows) -> Result<()>;

    /// Deletes every key that `rows` have.
    fn bury(&mut self, rows: &Rows) -> Result<()>;

    /// Whether each row belongs to a key of the operator.
    fn is_by_key(&self) -> bool;

    /// Applies those of an old task's rows that are now ours. Returns whether all were the old task's.
    fn apply_share(&mut self, rows: &Rows, share: &Share) -> Result<bool>;

    /// Checks that today's types read all of `rows`, which another program may have written.
    fn check_fit(&self, rows: &Rows, allowed_loss: AllowedLoss<'_>) -> Result<()>;
    /// Checks that no two stored keys are one under today's type, in `rows` or in those before.
    fn check_keys_apart(&self, rows: &Rows, seen: &mut StoredKeys) -> Result<()>;
    /// Adds the types of its rows.
    fn sign(&self, signature: Signature) -> Signature;

    /// Makes room for so many rows, so that no large array moves while they arrive. Returns the
    /// room that a copy of this table needs.
    fn reserve(&mut self, rows: usize) -> usize;

    /// Starts a copy of the rows written since the cut `since`, each as it is when it is reached.
    fn begin_copy(&self, since: CheckpointId) -> Scan;
    fn copy(&mut self, scan: &mut Scan, most_rows: usize) -> Option<Rows>;

    /// Starts to capture the rows written since the cut `since`, as they are now; or gives up.
    fn begin_capture(&mut self, since: Option<CheckpointId>);
    /// The next piece, which may be empty. `None` is the end.
    fn capture(&mut self, most_rows: usize) -> Option<Option<Rows>>;

    /// Puts it under a budget.
    fn attach(&mut self, disk: Arc<DiskStore>);

    /// Between strides: frees some of what `checkpoint` has made needless, and moves rows to the disk if the
    /// process is over its budget. Returns whether there is more to do.
    fn tidy(&mut self, checkpoint: CheckpointId) -> bool;

    /// Starts a copy of the rows from before the last cut.
    fn begin_renewal(&self) -> Scan;
    /// Has the next piece of that stored again, as if it had just been written. Returns its size.
    fn renew(&mut self, scan: &mut Scan, most_rows: usize) -> usize;

    /// Starts to put all its rows on the disk, if it has some there.
    fn begin_flush(&self) -> Option<Scan>;
    /// Does a piece of that. After the last, it gives what the disk has.
    fn flush(&mut self, scan: &mut Scan) -> Option<SharedRuns>;
    /// Takes our share of an old task's runs, and leaves them where they are. Returns whether it could.
    fn share_runs(&mut self, runs: &SharedRuns, share: &Share) -> bool;

    fn usage(&self) -> Usage;

    /// Roughly how many there are, and what they would weigh in a checkpoint.
    fn size(&self) -> (u64, u64);
    /// How many deletions it has to remember until a checkpoint has them.
    fn tombstones(&self) -> usize;
    /// How many rows have expired since the last base. Checkpoints may still have them.
    fn lapsed(&self) -> usize;

    /// A copy of all rows that are in memory, for the simulator to check.
    fn rows_in_memory(&self) -> Option<Rows>;

    /// Starts or stops remembering old values.
    fn remember(&mut self, on: bool);
    /// Takes back all writes since [`Self::remember`].
    fn undo(&mut self);
}

impl<K: Key, V: Data, X: Index<K>> AnyTable for Table<K, V, X> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn empty(&self) -> Box<dyn AnyTable> {
        Box::new(Self::new(self.name))
    }

    fn begin_entry(&mut self, last_cut: CheckpointId, tracked: bool) {
        self.set_stamp(last_cut.0, tracked);
    }

    fn dirty_rows(&self) -> usize {
        self.dirty.len()
    }

    fn drop_unseen(&mut self) {
        self.release_unseen();
    }

    fn take_delta(&mut self) -> Option<Rows> {
        self.take_dirty().into_rows(self.name)
    }

    fn apply(&mut self, rows: &Rows) -> Result<()> {
        self.apply_where(rows, |_| true)
    }

    fn bury(&mut self, rows: &Rows) -> Result<()> {
        for key in rows.changes.get::<Changes<K, V>>()?.keys() {
            let slot = self.locate(key);
            self.replace(slot, None);
        }
        Ok(())
    }

    fn is_by_key(&self) -> bool {
        self.group_of.is_some()
    }

    fn apply_share(&mut self, rows: &Rows, share: &Share) -> Result<bool> {
        let (group_of, mut are_theirs) = (self.group_of.unwrap_or(|_| usize::MAX), true);
        self.apply_where(rows, |key| {
            let group = group_of(key);
            are_theirs &= share.theirs.contains(&group);
            share.ours.contains(&group)
                != (Bug::InheritOthersKeys.is_planted() && share.ours != share.theirs)
        })?;
        Ok(are_theirs)
    }

    fn check_fit(&self, rows: &Rows, allowed_loss: AllowedLoss<'_>) -> Result<()> {
        rows.changes.check_fit::<Changes<K, V>>(allowed_loss)
    }

    fn check_keys_apart(&self, rows: &Rows, seen: &mut StoredKeys) -> Result<()> {
        let (changes, mut in_piece) = (rows.changes.get::<Changes<K, V>>()?, HashSet::new());
        for (key, stored) in changes.keys().zip(rows.stored_keys()?) {
            let stored = codec::encode(&stored)?;
            // A key that reads as it was stored may be an earlier one, written again since.
            let is_apart = codec::encode(key)? == stored || {
                let (hash, digest) =
                    (FixedState::default().hash_one((self.name, key)), codec::digest(&stored));
                *seen.entry(hash).or_insert(digest) == digest
            };
            if !is_apart || !in_piece.insert(key) {
                return Err(merged(key));
            }
        }
        Ok(())
    }

    fn sign(&self, signature: Signature) -> Signature {
        signature.with::<K>().with::<V>()
    }

    fn reserve(&mut self, rows: usize) -> usize {
        self.room_for(rows)
    }

    fn begin_copy(&self, since: CheckpointId) -> Scan {
        self.start_copy(since.0, u64::MAX)
    }

    fn begin_renewal(&self) -> Scan {
        self.start_copy(0, self.stamp >> 1)
    }

    fn copy(&mut self, scan: &mut Scan, most_rows: usize) -> Option<Rows> {
        self.copy_piece(scan, most_rows).into_rows(self.name)
    }

    fn begin_capture(&mut self, since: Option<CheckpointId>) {
        self.set_capture(since.map(|since| since.0));
    }

    fn capture(&mut self, most_rows: usize) -> Option<Option<Rows>> {
        self.read_capture(most_rows)
    }

    fn attach(&mut self, disk: Arc<DiskStore>) {
        self.attach_disk(disk);
    }

    fn tidy(&mut self, checkpoint: CheckpointId) -> bool {
        self.lent.take();
        self.make_room();
        self.reclaim_some(checkpoint.0)
    }

    fn renew(&mut self, scan: &mut Scan, most_rows: usize) -> usize {
        self.restamp_piece(scan, most_rows)
    }

    fn begin_flush(&self) -> Option<Scan> {
        self.on_disk().map(|_| self.scan(0, u64::MAX))
    }

    fn flush(&mut self, scan: &mut Scan) -> Option<SharedRuns> {
        if X::SPILLS { self.flush_piece(scan) } else { None }
    }

    fn share_runs(&mut self, runs: &SharedRuns, share: &Share) -> bool {
        X::SPILLS && self.take_runs(runs, (&share.theirs, &share.ours))
    }

    fn usage(&self) -> Usage {
        let mut usage = self.cache.as_ref().map(|cache| cache.usage).unwrap_or_default();
        if let Some(cache) = self.on_disk() {
            usage.memory_bytes += cache.runs.held_bytes() as u64;
            usage.disk_bytes = cache.runs.shared_bytes();
        }
        usage
    }

    fn size(&self) -> (u64, u64) {
        let held = self.slots_in_use() as u64;
        match self.on_disk().map(|cache| cache.runs.size()) {
            Some((rows, bytes)) if rows > 0 => (held + rows, held * (bytes / rows) + bytes),
            _ => (held, self.usage().memory_bytes),
        }
    }

    fn tombstones(&self) -> usize {
        self.tombstones.len() + self.on_disk().map_or(0, |it| it.runs.unsaved_deletions() as usize)
    }

    fn lapsed(&self) -> usize {
        self.lapsed
    }

    fn rows_in_memory(&self) -> Option<Rows> {
        let mut changes = Changes::with_capacity(0);
        for (key, value) in self.iter() {
            changes.add(key, Some(value));
        }
        changes.into_rows(self.name)
    }

    fn remember(&mut self, on: bool) {
        self.set_undo(on);
    }

    fn undo(&mut self) {
        self.undo_writes();
    }
}

/// A value up to this weight gives its memory to the next. A larger one might be followed by a small
/// one, which would keep all of it, unseen by the budget.
const REUSED_BYTES: usize = 256;

impl<K: Key, V: Data, X: Index<K>> Table<K, V, X> {
    fn apply_where(&mut self, rows: &Rows, mut is_ours: impl FnMut(&K) -> bool) -> Result<()> {
        let changes = rows.changes.get::<Changes<K, V>>()?;
        // Rows in order come from another table's disk, and can go to this one's as they are.
        let is_bulk = self.on_disk().is_some_and(|it| changes.put.len() >= it.disk.sizes.rows)
            && self.stamp & DIRTY == 0
            && changes.put.is_sorted_by(|a, b| a.0 < b.0);
        let mut passing = Vec::new();
        let mut ahead = Lookahead::new(&changes.put, |(key, _)| Some(key), self);
        for (index, row @ (key, value)) in changes.put.iter().enumerate() {
            codec::prefetch(changes.put.get(index + codec::AHEAD).map(|(_, value)| value));
            let guess = ahead.guess(self);
            if !is_ours(key) {
                continue;
            }
            if is_bulk && self.slot_of(key).is_none() {
                self.index.overwrite(key, false);
                passing.push(row);
                continue;
            }
            self.index.overwrite(key, true);
            let slot = self.confirm(key, guess);
            // What is written again and again stays, so that it is warm after a failover.
            if self.is_on_disk
                && self.rows[slot.0 as usize].value.is_some()
                && let Some(cache) = &mut self.cache
            {
                cache.note_use(slot.0 as usize);
            }
            let is_small = |old: &V| codec::heap_bytes(old) <= REUSED_BYTES;
            if std::mem::needs_drop::<V>() && self.at(slot).is_some_and(is_small) {
                if let Some(old) = self.modify(slot) {
                    old.clone_from(value);
                }
            } else {
                self.replace_lazily(slot, value.clone());
            }
        }
        if let Some(disk) = self.on_disk().filter(|_| is_bulk).map(|cache| &cache.disk) {
            if disk.checks_values {
                disk.noting(rows.check_round_trip());
            }
            self.write_through(&passing);
        }
        // A tombstone is made even for an unknown key: our next checkpoint may have to delete it.
        for key in changes.delete.iter().filter(|key| is_ours(key)) {
            self.index.overwrite(key, true);
            let slot = self.locate(key);
            self.replace(slot, None);
        }
        X::settle(self);
        self.make_room();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::dataflow::state::ByKey;

    type Model = BTreeMap<u8, u32>;

    fn contents(table: &Table<u8, u32, ByKey>) -> Model {
        table.iter().map(|(key, value)| (*key, *value)).collect()
    }

    fn write(table: &mut Table<u8, u32, ByKey>, model: &mut Model, random: &mut fastrand::Rng) {
        let (key, value) = (random.u8(..40), random.u32(..));
        match random.u8(..4) {
            0 => assert_eq!(table.remove(&key), model.remove(&key)),
            1 => assert_eq!(table.insert(&key, value), model.insert(key, value)),
            kind => {
                let (slot, written) = (table.open(&key, Default::default()), kind == 2);
                assert_eq!(table.lend(slot).as_ref(), model.get(&key));
                if written {
                    *table.lend(slot) = Some(value);
                    model.insert(key, value);
                }
                table.close(slot, written);
            }
        }
    }

    #[test]
    fn undoing_a_look_at_a_vacant_key_leaves_no_deletion_beside_a_later_write() {
        let [mut table, mut standby] = [(); 2].map(|()| Table::<u8, u32, ByKey>::new("test"));
        table.insert(&2, 0);
        table.begin_entry(CheckpointId(1), true);
        table.remember(true);
        let slot = table.open(&1, Default::default());
        table.close(slot, false);
        table.undo();
        table.release(table.slot_of(&2).unwrap());
        table.insert(&1, 7);
        standby.apply(&table.take_delta().unwrap()).unwrap();
        assert_eq!(standby.get(&1), Some(&7));
    }

    #[test]
    fn a_row_that_comes_and_goes_within_a_delta_leaves_nothing() {
        let mut table = Table::<u8, u32, ByKey>::new("test");
        table.begin_entry(CheckpointId(1), true);
        table.insert(&0, 0);
        table.take_delta();
        for key in 0..10 {
            table.insert(&key, 1);
            table.remove(&key);
        }
        table.insert(&5, 7);
        table.drop_unseen();
        let rows = Vec::from_iter(table.take_delta().unwrap().plain().unwrap());
        assert_eq!(rows, [(5.into(), Some(7.into())), (0.into(), None)]);
        assert_eq!((table.tombstones(), table.slots_in_use()), (1, 2));
    }

    #[test]
    fn a_standby_lets_go_of_the_memory_of_a_value_that_has_shrunk() {
        let mut standby = Table::<u8, Vec<u64>>::new("test");
        for length in [1, 10_000, 1] {
            standby.apply(&Rows::of("test", [(0u8, Some(vec![7u64; length]))])).unwrap();
            assert!(
                standby.get(&0).is_some_and(|it| it.len() == length && it.capacity() <= 4 * length)
            );
        }
    }

    #[test]
    fn deltas_and_increments_rebuild_a_table_that_is_written_while_it_is_captured() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let [mut table, mut standby] = [(); 2].map(|()| Table::<u8, u32, ByKey>::new("test"));
            let (mut model, mut files, mut completed) = (Model::new(), Vec::new(), CheckpointId(0));
            for id in (1..10).map(CheckpointId) {
                table.begin_entry(id, true);
                table.begin_capture(Some(completed));
                let (at_cut, mut pieces) = (model.clone(), Vec::new());
                while let Some(piece) = table.capture(random.usize(1..4)) {
                    pieces.extend(piece);
                    write(&mut table, &mut model, &mut random);
                }
                // Some checkpoints are aborted, and the next must make up for them.
                if random.u8(..3) > 0 {
                    files.extend(pieces);
                    completed = id;
                    table.tidy(id);
                    let mut restored = Table::<u8, u32, ByKey>::new("test");
                    for rows in &files {
                        restored.apply(rows).unwrap();
                    }
                    assert_eq!(contents(&restored), at_cut, "seed {seed}");
                }
                for _ in 0..random.u8(..30) {
                    write(&mut table, &mut model, &mut random);
                }
                table.remember(true);
                table.insert(&random.u8(..40), 0);
                table.remove(&random.u8(..40));
                table.undo();
                if random.bool() {
                    table.drop_unseen();
                }
                if let Some(rows) = &table.take_delta() {
                    standby.apply(rows).unwrap();
                }
                assert_eq!((contents(&table), contents(&standby)), (model.clone(), model.clone()));
            }
        }
    }
}
