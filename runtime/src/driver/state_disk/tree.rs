//! Records in order of name, as a log-structured tree with a thread that flushes and one that merges.
//!
//! It has no journal, since nothing here outlives the process. A flush or a merge that fails leaves the
//! tree as it was, and is tried again.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use std::{fs, io};

use lsm_tree::compaction::Leveled;
use lsm_tree::config::{HashRatioPolicy, PartitioningPolicy, PinningPolicy};
use lsm_tree::{
    AbstractTree, AnyTree, Cache, DescriptorTable, Guard, SeqNo, SequenceNumberCounter,
};
use parking_lot::{Condvar, Mutex, RwLock};

use super::trouble::{PAUSE, Trouble};
use crate::base::error::contain;
use crate::dataflow::state::Record;

/// Writes wait while so many buffers are full, or so many runs have yet to be merged.
const MOST_UNFLUSHED: usize = 2;
const MOST_UNMERGED: usize = 12;

/// After so long without a write, a tree that has had many deletions is merged whole.
const QUIET: Duration = Duration::from_secs(2);

/// There are no snapshots. A read sees the latest value, and a merge keeps no other.
const LATEST: SeqNo = SeqNo::MAX;

pub(super) fn as_io(error: lsm_tree::Error) -> io::Error {
    match error {
        lsm_tree::Error::Io(error) => error,
        other => io::Error::other(other),
    }
}

/// What the trees of one process share.
pub(super) struct Commons {
    pub(super) cache: Arc<Cache>,
    pub(super) files: Arc<DescriptorTable>,
    pub(super) trouble: Arc<Trouble>,
}

#[derive(Default)]
struct Chores {
    wants_merge: bool,
    /// Since the tree was last merged whole.
    deletions: usize,
    written: Option<Instant>,
    /// Why the last flush or merge failed, if it did.
    failures: [Option<io::Error>; 2],
    is_closed: bool,
}

struct Shared {
    tree: AnyTree,
    folder: PathBuf,
    table_bytes: u64,
    trouble: Arc<Trouble>,
    chores: Mutex<Chores>,
    changed: Condvar,
    /// Held by a flush or a merge, and alone for removing what one that failed has left.
    writing: RwLock<()>,
}

pub(super) struct Tree {
    shared: Arc<Shared>,
    sequence: SequenceNumberCounter,
    buffer_bytes: u64,
    threads: Vec<JoinHandle<()>>,
}

impl Tree {
    pub(super) fn create(folder: &Path, buffer_bytes: u64, commons: &Commons) -> io::Result<Self> {
        let sequence = SequenceNumberCounter::default();
        // Filters and indexes are in small parts that the cache may drop, so that memory stays flat.
        let config = lsm_tree::Config::new(folder, sequence.clone(), Default::default())
            .use_cache(commons.cache.clone())
            .use_descriptor_table(Some(commons.files.clone()))
            .data_block_hash_ratio_policy(HashRatioPolicy::all(1.0))
            .filter_block_partitioning_policy(PartitioningPolicy::new([false, true]))
            .index_block_partitioning_policy(PartitioningPolicy::new([false, true]))
            .filter_block_pinning_policy(PinningPolicy::new([true, false]))
            .index_block_pinning_policy(PinningPolicy::new([true, false]));
        let shared = Arc::new(Shared {
            tree: config.open().map_err(as_io)?,
            folder: folder.to_owned(),
            // The first level is four files large, and is written again for every four buffers.
            table_bytes: (buffer_bytes / 2).max(1 << 20),
            trouble: commons.trouble.clone(),
            chores: Mutex::default(),
            changed: Condvar::new(),
            writing: RwLock::default(),
        });
        let mut tree = Self { shared, sequence, buffer_bytes, threads: Vec::new() };
        for work in [Shared::keep_flushing, Shared::keep_merging] {
            let (shared, builder) = (tree.shared.clone(), std::thread::Builder::new());
            tree.threads.push(builder.name("standfast-disk".into()).spawn(move || work(&shared))?);
        }
        Ok(tree)
    }

    pub(super) fn get(&self, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
        Ok(self.shared.tree.get(name, LATEST).map_err(as_io)?.map(|value| value.to_vec()))
    }

    pub(super) fn scan(
        &self,
        from: &[u8],
        most: usize,
        most_bytes: usize,
    ) -> io::Result<Vec<Record>> {
        let (mut records, mut bytes) = (Vec::new(), 0);
        for found in self.shared.tree.range(from.., LATEST, None).take(most) {
            let (name, value) = found.into_inner().map_err(as_io)?;
            records.push((name.to_vec(), value.to_vec()));
            bytes += name.len() + value.len();
            if bytes >= most_bytes {
                break;
            }
        }
        Ok(records)
    }

    /// Waits until the tree can take more. It fails if what it waits for has.
    pub(super) fn wait_for_room(&self) -> io::Result<()> {
        let (tree, mut chores) = (&self.shared.tree, self.shared.chores.lock());
        while tree.sealed_memtable_count() >= MOST_UNFLUSHED
            || (chores.wants_merge && tree.l0_run_count() >= MOST_UNMERGED)
        {
            if let Some(error) = chores.failures.iter().flatten().next() {
                let copy = error.raw_os_error().map(io::Error::from_raw_os_error);
                return Err(copy.unwrap_or_else(|| io::Error::new(error.kind(), error.to_string())));
            }
            self.shared.changed.wait(&mut chores);
        }
        Ok(())
    }

    pub(super) fn write(&self, records: Vec<(Vec<u8>, Option<Vec<u8>>)>) {
        let (tree, sequence) = (&self.shared.tree, self.sequence.next());
        let (mut buffered_bytes, mut deletions) = (0, 0);
        for (name, value) in records {
            deletions += usize::from(value.is_none());
            (_, buffered_bytes) = match value {
                Some(value) => tree.insert(name, value, sequence),
                None => tree.remove(name, sequence),
            };
        }
        let is_full = buffered_bytes >= self.buffer_bytes && tree.rotate_memtable().is_some();
        let mut chores = self.shared.chores.lock();
        let is_first_deletion = chores.deletions == 0 && deletions > 0;
        (chores.deletions, chores.written) = (chores.deletions + deletions, Some(Instant::now()));
        if is_full || is_first_deletion {
            self.shared.changed.notify_all();
        }
    }

    /// Roughly how many records it has, and how many bytes on disk.
    pub(super) fn size(&self) -> (u64, u64) {
        (self.shared.tree.approximate_len() as u64, self.shared.tree.disk_space())
    }
}

impl Shared {
    fn keep_flushing(&self) {
        loop {
            let mut chores = self.chores.lock();
            self.changed.wait_while(&mut chores, |it| {
                !it.is_closed && self.tree.sealed_memtable_count() == 0
            });
            if chores.is_closed {
                return;
            }
            drop(chores);
            self.attempt(0, || self.flush(), |chores| chores.wants_merge = true);
        }
    }

    fn flush(&self) -> lsm_tree::Result<()> {
        self.tree.flush(&self.tree.get_flush_lock(), LATEST).map(drop)
    }

    fn keep_merging(&self) {
        let strategy = Arc::new(Leveled::default().with_table_target_size(self.table_bytes));
        loop {
            let mut chores = self.chores.lock();
            let deletions = chores.deletions;
            let is_quiet = chores.written.is_some_and(|at| at.elapsed() >= QUIET);
            if chores.is_closed {
                return;
            } else if chores.wants_merge {
                drop(chores);
                let before = self.tree.current_version().id();
                let merge = || self.tree.compact(strategy.clone(), LATEST);
                self.attempt(1, merge, |it| {
                    it.wants_merge = self.tree.current_version().id() != before
                });
            } else if is_quiet && deletions > self.tree.approximate_len() / 8 {
                drop(chores);
                let merge = || {
                    self.tree.rotate_memtable();
                    self.flush()?;
                    self.tree.major_compact(self.table_bytes, LATEST)
                };
                self.attempt(1, merge, |chores| chores.deletions -= deletions);
            } else if deletions > 0 {
                self.changed.wait_for(&mut chores, QUIET);
            } else {
                self.changed.wait(&mut chores);
            }
        }
    }

    /// Runs a flush or a merge for the thread of this number, and tells those who wait how it went.
    fn attempt(
        &self,
        thread: usize,
        work: impl FnOnce() -> lsm_tree::Result<()>,
        on_success: impl FnOnce(&mut Chores),
    ) {
        let (writing, first_table) = (self.writing.read(), self.tree.next_table_id());
        let outcome = contain(work).map_err(|panic| io::Error::other(panic.to_string()));
        let failure = outcome.and_then(|it| it.map_err(as_io)).err();
        drop(writing);
        let has_failed = failure.is_some();
        let mut chores = self.chores.lock();
        match &failure {
            Some(error) => self.trouble.note(error),
            None => on_success(&mut chores),
        }
        chores.failures[thread] = failure;
        drop(chores);
        self.changed.notify_all();
        if has_failed {
            self.remove_leftovers(first_table);
            std::thread::sleep(4 * PAUSE);
        }
    }

    /// Deletes the unfinished files from this number on, which would keep a disk full.
    fn remove_leftovers(&self, first_table: u64) {
        let _alone = self.writing.write();
        let kept: BTreeSet<_> =
            self.tree.current_version().iter_tables().map(|it| it.id()).collect();
        for table in (first_table..self.tree.next_table_id()).filter(|it| !kept.contains(it)) {
            let _ = fs::remove_file(self.folder.join("tables").join(table.to_string()));
        }
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        self.shared.chores.lock().is_closed = true;
        self.shared.changed.notify_all();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn tree(folder: &Path) -> Tree {
        let cache = Arc::new(Cache::with_capacity_bytes(1 << 20));
        let commons =
            Commons { cache, files: Arc::new(DescriptorTable::new(16)), trouble: Arc::default() };
        Tree::create(folder, 16 << 10, &commons).unwrap()
    }

    fn until(holds: impl Fn() -> bool) {
        let start = Instant::now();
        while !holds() {
            assert!(start.elapsed() < Duration::from_secs(120), "the test is stuck");
            std::thread::sleep(PAUSE);
        }
    }

    #[test]
    fn flushes_that_fail_lose_nothing_and_are_made_up_for() {
        let folder = tempfile::tempdir().unwrap();
        let (tree, mut model) = (tree(folder.path()), BTreeMap::new());
        let mut random = fastrand::Rng::with_seed(1);
        let mut write = || {
            let (name, value) =
                (random.u16(..500).to_be_bytes().to_vec(), vec![random.u8(..); 900]);
            model.insert(name.clone(), value.clone());
            tree.write(vec![(name, Some(value))]);
        };
        let [tables, aside] = ["tables", "aside"].map(|name| folder.path().join(name));
        fs::rename(&tables, &aside).unwrap();
        while tree.wait_for_room().is_ok() {
            write();
        }
        fs::rename(&aside, &tables).unwrap();
        until(|| tree.wait_for_room().is_ok());
        for _ in 0..400 {
            tree.wait_for_room().unwrap();
            write();
        }
        assert!(tree.size().1 > 100_000);
        assert_eq!(tree.scan(&[], usize::MAX, usize::MAX).unwrap(), Vec::from_iter(model));
    }

    #[test]
    fn a_quiet_tree_gives_back_the_space_of_what_was_deleted() {
        let folder = tempfile::tempdir().unwrap();
        let tree = tree(folder.path());
        let names = || (0..200u16).map(|name| name.to_be_bytes().to_vec());
        tree.write(names().map(|name| (name, Some(vec![7; 1000]))).collect());
        until(|| tree.size().1 > 200_000);
        tree.write(names().map(|name| (name, None)).collect());
        until(|| tree.size() == (0, 0));
        until(|| fs::read_dir(folder.path().join("tables")).unwrap().count() == 0);
    }
}
