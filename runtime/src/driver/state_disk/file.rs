//! One replica's blocks, in one file. A call that finds no room waits for it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use tempfile::NamedTempFile;

use super::folder::Claimed;
use super::trouble::Trouble;
use crate::dataflow::state::BlockStore;

/// Blocks begin at whole pages, so that writing one does not read its neighbour.
const PAGE_BYTES: u64 = 4 << 10;
/// Less than this is not worth giving back.
const FEW_BYTES: u64 = 64 << 10;

/// Which parts of the file are free.
#[derive(Default)]
struct Space {
    /// The end of each gap, by its start. No two touch.
    gaps: BTreeMap<u64, u64>,
    length: u64,
    used: u64,
    /// About how much of the gaps still takes room on the disk.
    idle: u64,
}

impl Space {
    /// The first place that fits, so that the end of the file tends to be free.
    fn take(&mut self, bytes: u64) -> u64 {
        let mut gaps = self.gaps.iter().map(|(&start, &end)| (start, end));
        let gap = gaps.find(|&(start, end)| end - start >= bytes || end == self.length);
        let (start, end) = gap.unwrap_or((self.length, self.length));
        self.gaps.remove(&start);
        if start + bytes < end {
            self.gaps.insert(start + bytes, end);
        }
        self.length = self.length.max(start + bytes);
        (self.used, self.idle) = (self.used + bytes, self.idle.saturating_sub(bytes));
        start
    }

    /// Returns the gap that it has become part of.
    fn give_back(&mut self, block: Range<u64>) -> Range<u64> {
        let bytes = block.end - block.start;
        (self.used, self.idle) = (self.used - bytes, self.idle + bytes);
        let before = self.gaps.range(..block.start).next_back().filter(|gap| *gap.1 == block.start);
        let start = before.map_or(block.start, |gap| *gap.0);
        let end = self.gaps.remove(&block.end).unwrap_or(block.end);
        self.gaps.insert(start, end);
        start..end
    }
}

pub(super) struct BlockFile {
    file: NamedTempFile,
    space: Mutex<Space>,
    trouble: Arc<Trouble>,
    /// The folder goes last.
    _claim: Arc<Claimed>,
}

impl BlockFile {
    pub(super) fn new(claim: Arc<Claimed>, trouble: Arc<Trouble>) -> io::Result<Self> {
        let file = tempfile::Builder::new().prefix("rows-").tempfile_in(claim.path())?;
        Ok(Self { file, space: Mutex::default(), trouble, _claim: claim })
    }
}

impl BlockStore for BlockFile {
    fn put(&self, bytes: &[u8]) -> io::Result<u64> {
        let start = self.space.lock().take((bytes.len() as u64).next_multiple_of(PAGE_BYTES));
        let written = self.trouble.outwait(|| write_at(self.file.as_file(), bytes, start));
        written.map(|()| start).inspect_err(|_| self.remove(start, bytes.len()))
    }

    fn read(&self, block: u64, offset: usize, buffer: &mut [u8]) -> io::Result<()> {
        self.trouble.outwait(|| read_at(self.file.as_file(), buffer, block + offset as u64))
    }

    /// Gaps are used again, so their room goes back to the file system only once they are most of the file.
    fn remove(&self, block: u64, bytes: usize) {
        let (file, mut space) = (self.file.as_file(), self.space.lock());
        let gap = space.give_back(block..block + (bytes as u64).next_multiple_of(PAGE_BYTES));
        let bytes = gap.end - gap.start;
        if gap.end == space.length
            && bytes > space.used / 2 + FEW_BYTES
            && file.set_len(gap.start).is_ok()
        {
            space.gaps.remove(&gap.start);
            (space.length, space.idle) = (gap.start, space.idle.saturating_sub(bytes));
        }
        #[cfg(target_os = "linux")]
        if space.idle > 3 * space.used + FEW_BYTES {
            use rustix::fs::FallocateFlags as Flags;
            space.idle = 0;
            for (&start, &end) in &space.gaps {
                // A file system that cannot do this keeps the room.
                let _ = rustix::fs::fallocate(
                    file,
                    Flags::PUNCH_HOLE | Flags::KEEP_SIZE,
                    start,
                    end - start,
                );
            }
        }
    }
}

#[cfg(unix)]
fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset)
}

#[cfg(unix)]
fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset)
}

#[cfg(windows)]
fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    let count = std::os::windows::fs::FileExt::seek_write(file, bytes, offset)?;
    if count == bytes.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

#[cfg(windows)]
fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    let count = std::os::windows::fs::FileExt::seek_read(file, buffer, offset)?;
    if count == buffer.len() { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_stay_whole_while_others_come_and_go_and_the_file_shrinks_with_them() {
        let folder = tempfile::tempdir().unwrap();
        let claim = Arc::new(Claimed::within(folder.path()).unwrap());
        let (file, mut random) =
            (BlockFile::new(claim, Arc::default()).unwrap(), fastrand::Rng::with_seed(1));
        let mut blocks = Vec::new();
        for step in 0..1200 {
            if step < 600 && random.u8(..3) > 0 {
                let bytes = vec![random.u8(1..); random.usize(1..40_000)];
                blocks.push((file.put(&bytes).unwrap(), bytes));
            } else if !blocks.is_empty() {
                let (block, bytes) = blocks.swap_remove(random.usize(..blocks.len()));
                let mut read = vec![0; bytes.len() - 1];
                file.read(block, 1, &mut read).unwrap();
                assert!(read == bytes[1..]);
                file.remove(block, bytes.len());
            }
        }
        assert!(blocks.is_empty() && file.file.as_file().metadata().unwrap().len() <= FEW_BYTES);
    }
}
