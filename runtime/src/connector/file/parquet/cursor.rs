//! A Parquet file's bytes, as its columns read them side by side.
//!
//! Each column has a block of its own that is read ahead, so that no byte is fetched twice.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Arc;

use parking_lot::Mutex;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::reader::{ChunkReader, Length};

use crate::base::error::contain;
use crate::base::failure::Failure;
use crate::connector::file::folder::Bytes;

/// The blocks of all columns together, as far as each is then within these bounds.
const ALL_BLOCKS_BYTES: u64 = 32 << 20;
const SMALLEST_BLOCK_BYTES: u64 = 64 << 10;
const LARGEST_BLOCK_BYTES: u64 = 2 << 20;

struct Blocks {
    file: Box<dyn Bytes>,
    /// By its start: the end of each column's part of each row group, and the column.
    chunks: BTreeMap<u64, (u64, usize)>,
    /// For each column, and for what lies outside all: the start of its block, and that.
    held: BTreeMap<Option<usize>, (u64, Vec<u8>)>,
    block_bytes: u64,
    /// Whether a read has failed. Any other error is in the file, and will not pass.
    has_failed: bool,
}

#[derive(Clone)]
pub(super) struct Cursor {
    blocks: Arc<Mutex<Blocks>>,
    length: u64,
    offset: u64,
}

impl Cursor {
    pub(super) fn new(file: Box<dyn Bytes>, length: u64) -> Self {
        let (chunks, held) = Default::default();
        let blocks =
            Blocks { file, chunks, held, block_bytes: SMALLEST_BLOCK_BYTES, has_failed: false };
        Self { blocks: Arc::new(Mutex::new(blocks)), length, offset: 0 }
    }

    /// Learns where the columns lie, of which so many will be read.
    pub(super) fn plan(&self, metadata: &ParquetMetaData, columns: usize) {
        let mut blocks = self.blocks.lock();
        blocks.block_bytes = (ALL_BLOCKS_BYTES / columns.max(1) as u64)
            .clamp(SMALLEST_BLOCK_BYTES, LARGEST_BLOCK_BYTES);
        for (column, chunk) in
            metadata.row_groups().iter().flat_map(|it| it.columns().iter().enumerate())
        {
            let (start, length) = chunk.byte_range();
            blocks.chunks.insert(start, (start.saturating_add(length), column));
        }
    }

    /// Runs a call of the Parquet library, which may panic on a damaged file.
    pub(super) fn attempt<R>(
        &self,
        name: &str,
        work: impl FnOnce() -> Result<R, arrow_schema::ArrowError>,
    ) -> Result<R, Failure> {
        let outcome = contain(work).map_err(|panic| panic.to_string());
        outcome.and_then(|it| it.map_err(|error| error.to_string())).map_err(|cause| {
            match self.blocks.lock().has_failed {
                true => Failure::transient(cause).context(name),
                false => {
                    Failure::fatal(format!("it cannot be read as Parquet: {cause}")).context(name)
                }
            }
        })
    }
}

impl Read for Cursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Blocks { file, chunks, held, block_bytes, has_failed } = &mut *self.blocks.lock();
        let chunk = chunks.range(..=self.offset).next_back().map(|(_, it)| *it);
        let chunk = chunk.filter(|(end, _)| self.offset < *end);
        let (start, block) = held.entry(chunk.map(|(_, column)| column)).or_default();
        if !(*start..*start + block.len() as u64).contains(&self.offset) {
            let end = chunk.map_or(self.length, |(end, _)| end.min(self.length));
            let wanted =
                end.saturating_sub(self.offset).min((*block_bytes).max(buffer.len() as u64));
            let mut fresh = vec![0; wanted as usize];
            let read =
                file.seek(SeekFrom::Start(self.offset)).and_then(|_| file.read_exact(&mut fresh));
            read.inspect_err(|_| *has_failed = true)?;
            (*start, *block) = (self.offset, fresh);
        }
        let read = (&block[(self.offset - *start) as usize..]).read(buffer)?;
        self.offset += read as u64;
        Ok(read)
    }
}

impl Length for Cursor {
    fn len(&self) -> u64 {
        self.length
    }
}

impl ChunkReader for Cursor {
    type T = Self;

    fn get_read(&self, offset: u64) -> parquet::errors::Result<Self> {
        Ok(Self { offset, ..self.clone() })
    }

    fn get_bytes(&self, offset: u64, length: usize) -> parquet::errors::Result<bytes::Bytes> {
        if offset.saturating_add(length as u64) > self.length {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        let mut bytes = vec![0; length];
        self.get_read(offset)?.read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}
