//! One replica's records, as a tree, and its blocks, as files. A call that finds no room waits for it.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fs, io};

use tempfile::TempDir;

use super::folder::Claimed;
use super::tree::{Commons, Tree};
use super::trouble::Trouble;
use crate::dataflow::state::{KeyValueStore, Record};

pub(super) struct LsmStore {
    records: Tree,
    block_bytes: AtomicU64,
    trouble: Arc<Trouble>,
    /// These go last, when nothing writes there any more.
    folder: TempDir,
    _claim: Arc<Claimed>,
}

impl LsmStore {
    pub(super) fn new(
        claim: Arc<Claimed>,
        buffer_bytes: u64,
        commons: &Commons,
    ) -> io::Result<Self> {
        let folder = tempfile::tempdir_in(claim.path())?;
        Ok(Self {
            records: Tree::create(&folder.path().join("records"), buffer_bytes, commons)?,
            block_bytes: AtomicU64::new(0),
            trouble: commons.trouble.clone(),
            folder,
            _claim: claim,
        })
    }

    fn block(&self, number: u64) -> PathBuf {
        self.folder.path().join(number.to_string())
    }
}

impl KeyValueStore for LsmStore {
    fn get(&self, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
        self.trouble.outwait(|| self.records.get(name))
    }

    fn write(&self, records: Vec<(Vec<u8>, Option<Vec<u8>>)>) -> io::Result<()> {
        self.trouble.outwait(|| self.records.wait_for_room())?;
        self.records.write(records);
        Ok(())
    }

    fn scan(&self, from: &[u8], most: usize, most_bytes: usize) -> io::Result<Vec<Record>> {
        self.trouble.outwait(|| self.records.scan(from, most, most_bytes))
    }

    /// With a checksum, as it goes into a checkpoint unread.
    fn put_block(&self, number: u64, bytes: &[u8]) -> io::Result<()> {
        let checked = [bytes, &crc32fast::hash(bytes).to_le_bytes()].concat();
        self.block_bytes.fetch_add(checked.len() as u64, Relaxed);
        self.trouble.outwait(|| fs::write(self.block(number), &checked))
    }

    fn get_block(&self, number: u64) -> io::Result<Vec<u8>> {
        let mut bytes = self.trouble.outwait(|| fs::read(self.block(number)))?;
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
        let (records, bytes) = self.records.size();
        (records, bytes + self.block_bytes.load(Relaxed))
    }
}
