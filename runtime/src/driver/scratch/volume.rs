//! One replica's records, as a keyspace, and its blocks, as files.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, io};

use fjall::config::{
    BloomConstructionPolicy, FilterPolicy, FilterPolicyEntry, HashRatioPolicy, PartitioningPolicy,
    PinningPolicy,
};
use fjall::{Keyspace, KeyspaceCreateOptions, PersistMode};

use super::folder::Claimed;
use crate::dataflow::state::{Record, Volume};

/// At higher counts fjall would wait by itself, in long steps, and for ever if it has failed.
const MOST_UNFLUSHED: usize = 2;
const MOST_UNMERGED: usize = 24;
/// From so many on, each write waits a little.
const MANY_UNMERGED: usize = 12;
const SHORT_WAIT: Duration = Duration::from_millis(10);

pub(super) struct Database {
    store: fjall::Database,
    memory_bytes: u64,
    volumes: AtomicU64,
    /// It goes last, when nothing writes there any more.
    folder: Claimed,
}

fn as_io(error: fjall::Error) -> io::Error {
    match error {
        fjall::Error::Io(error) | fjall::Error::Storage(fjall::LsmError::Io(error)) => error,
        fjall::Error::Poisoned => io::Error::other("an earlier write failed, as on a full disk"),
        other => io::Error::other(other),
    }
}

impl Database {
    pub(super) fn open(parent: &Path, memory_bytes: u64) -> io::Result<Self> {
        let folder = Claimed::within(parent)?;
        let builder = fjall::Database::builder(folder.path().join("records"))
            .cache_size((memory_bytes / 8).max(1 << 20))
            .manual_journal_persist(true)
            .max_journaling_size(128 << 20)
            .max_cached_files(Some(128))
            // One of them spins for as long as a merge is due and all others are busy.
            .worker_threads(6);
        Ok(Self {
            store: builder.open().map_err(as_io)?,
            memory_bytes,
            volumes: AtomicU64::new(0),
            folder,
        })
    }

    /// Fails if any write has.
    pub(super) fn check(&self) -> io::Result<()> {
        self.store.persist(PersistMode::Buffer).map_err(as_io)
    }
}

pub(super) struct DiskVolume {
    records: Keyspace,
    blocks: PathBuf,
    block_bytes: AtomicU64,
    database: Arc<Database>,
}

impl DiskVolume {
    pub(super) fn new(database: Arc<Database>) -> io::Result<Self> {
        let name = database.volumes.fetch_add(1, Relaxed).to_string();
        let others = database.store.keyspace_count() as u64;
        let buffer_bytes = (database.memory_bytes / 16 / others.max(2)).clamp(1 << 20, 64 << 20);
        // The first level is four files large, and is written again for every four buffers. Writes wait for that.
        let merging = fjall::compaction::Leveled::default()
            .with_table_target_size((buffer_bytes / 2).max(1 << 20));
        // Filters and indexes are in small parts that the cache may drop, so that memory stays flat.
        let options = KeyspaceCreateOptions::default()
            .manual_journal_persist(true)
            .max_memtable_size(buffer_bytes)
            .compaction_strategy(Arc::new(merging))
            .filter_policy(FilterPolicy::all(FilterPolicyEntry::Bloom(
                BloomConstructionPolicy::BitsPerKey(10.0),
            )))
            .data_block_hash_ratio_policy(HashRatioPolicy::all(1.0))
            .filter_block_partitioning_policy(PartitioningPolicy::new([false, true]))
            .index_block_partitioning_policy(PartitioningPolicy::new([false, true]))
            .filter_block_pinning_policy(PinningPolicy::new([true, false]))
            .index_block_pinning_policy(PinningPolicy::new([true, false]));
        let blocks = database.folder.path().join(&name);
        fs::create_dir(&blocks)?;
        let records = database.store.keyspace(&name, || options).map_err(as_io)?;
        Ok(Self { records, blocks, block_bytes: AtomicU64::new(0), database })
    }

    /// Whether a write that has waited `since` should wait on. Only a flush starts a merge, and only
    /// writes lead to one, so it never waits for a merge that is not running.
    fn is_behind(&self, since: Instant) -> bool {
        let most = if since.elapsed() < SHORT_WAIT { MANY_UNMERGED } else { MOST_UNMERGED };
        self.records.sealed_memtable_count() >= MOST_UNFLUSHED
            || (self.records.l0_table_count() >= most
                && self.database.store.active_compactions() > 0)
    }

    fn block(&self, number: u64) -> PathBuf {
        self.blocks.join(number.to_string())
    }
}

impl Volume for DiskVolume {
    fn get(&self, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
        Ok(self.records.get(name).map_err(as_io)?.map(|value| value.to_vec()))
    }

    fn write(&self, records: Vec<(Vec<u8>, Option<Vec<u8>>)>) -> io::Result<()> {
        let start = Instant::now();
        while self.is_behind(start) {
            self.database.check()?;
            std::thread::sleep(Duration::from_millis(1));
        }
        let mut batch = self.database.store.batch().durability(None);
        for (name, value) in records {
            match value {
                Some(value) => batch.insert(&self.records, name, value),
                None => batch.remove(&self.records, name),
            }
        }
        batch.commit().map_err(as_io)
    }

    fn scan(&self, from: &[u8], most: usize, most_bytes: usize) -> io::Result<Vec<Record>> {
        let (mut records, mut bytes) = (Vec::new(), 0);
        for found in self.records.range(from..).take(most) {
            let (name, value) = found.into_inner().map_err(as_io)?;
            records.push((name.to_vec(), value.to_vec()));
            bytes += name.len() + value.len();
            if bytes >= most_bytes {
                break;
            }
        }
        Ok(records)
    }

    /// With a checksum, as it goes into a checkpoint unread.
    fn put_block(&self, number: u64, bytes: &[u8]) -> io::Result<()> {
        let checked = [bytes, &crc32fast::hash(bytes).to_le_bytes()].concat();
        self.block_bytes.fetch_add(checked.len() as u64, Relaxed);
        fs::write(self.block(number), checked)
    }

    fn get_block(&self, number: u64) -> io::Result<Vec<u8>> {
        let mut bytes = fs::read(self.block(number))?;
        let checksum = bytes.split_off(bytes.len().saturating_sub(size_of::<u32>()));
        match checksum == crc32fast::hash(&bytes).to_le_bytes() {
            true => Ok(bytes),
            false => {
                Err(io::Error::new(io::ErrorKind::InvalidData, "a file is not as it was written"))
            }
        }
    }

    fn remove_block(&self, number: u64) -> io::Result<()> {
        self.block_bytes.fetch_sub(fs::metadata(self.block(number))?.len(), Relaxed);
        fs::remove_file(self.block(number))
    }

    fn size(&self) -> (u64, u64) {
        (
            self.records.approximate_len() as u64,
            self.records.disk_space() + self.block_bytes.load(Relaxed),
        )
    }
}

impl Drop for DiskVolume {
    fn drop(&mut self) {
        // What cannot be deleted now goes with the whole folder.
        let _ = self.database.store.delete_keyspace(self.records.clone());
        let _ = fs::remove_dir_all(&self.blocks);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_does_not_wait_for_a_merge_that_nothing_would_start() {
        let folder = tempfile::tempdir().unwrap();
        let mut volume =
            DiskVolume::new(Arc::new(Database::open(folder.path(), 1024).unwrap())).unwrap();
        let never = fjall::compaction::Leveled::default().with_l0_threshold(u8::MAX);
        let options = || KeyspaceCreateOptions::default().compaction_strategy(Arc::new(never));
        volume.records = volume.database.store.keyspace("unmerged", options).unwrap();
        for round in 0..MOST_UNMERGED as u8 + 3 {
            volume.write(vec![(vec![0], Some(vec![round])), (vec![1], None)]).unwrap();
            volume.records.rotate_memtable_and_wait().unwrap();
        }
        assert!(volume.records.l0_table_count() > MOST_UNMERGED);
        assert_eq!(volume.get(&[0]).unwrap(), Some(vec![MOST_UNMERGED as u8 + 2]));
    }
}
