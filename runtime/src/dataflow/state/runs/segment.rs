//! A segment: some records in order of key, as one block on the disk.
//!
//! The block has pages of records, an index with the first key of each page, and the lines of a Bloom
//! filter. Each of these parts ends with a checksum, and can be read alone. Index and filter are the
//! segment's *summary*, which stays in memory too if there is room.

use std::borrow::Cow;
use std::ops::{AddAssign, Range};
use std::sync::Arc;

use prefetch_index::prefetch_index;

use crate::base::allowance::Taken;
use crate::dataflow::state::disk_store::{Block, CHECKSUM_BYTES, DiskStore, seal};

/// A key sets one bit in each word of one line. At this many keys a line, about one in a hundred others passes.
const LINE_WORDS: usize = 7;
const LINE_KEYS: usize = 44;
const LINE_BYTES: usize = 8 * LINE_WORDS + CHECKSUM_BYTES;
/// The index begins with two of these for each page: where the page ends, and where its first key does.
const OFFSET_BYTES: usize = size_of::<u32>();

/// One version of a row.
#[derive(Clone, Copy)]
pub(in crate::dataflow::state) struct Record<'a> {
    pub(in crate::dataflow::state) key: &'a [u8],
    /// `None` is a deletion.
    pub(in crate::dataflow::state) value: Option<&'a [u8]>,
    /// The last cut before it was written.
    pub(in crate::dataflow::state) cut: u64,
    /// The time from which it ages, or 0 if it never expires.
    pub(in crate::dataflow::state) birth: u64,
}

fn write_number(bytes: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

#[inline(always)]
fn read_number(bytes: &mut &[u8]) -> Option<u64> {
    match *bytes.first()? {
        byte @ ..0x80 => bytes.split_off_first().map(|_| byte.into()),
        _ => read_long_number(bytes),
    }
}

fn read_long_number(bytes: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for shift in (0..u64::BITS).step_by(7) {
        let byte = *bytes.split_off_first()?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            break;
        }
    }
    Some(number)
}

impl<'a> Record<'a> {
    fn write(&self, bytes: &mut Vec<u8>) {
        write_number(bytes, self.key.len() as u64);
        write_number(bytes, self.value.map_or(0, |value| value.len() as u64 + 1));
        write_number(bytes, self.cut << 1 | u64::from(self.birth > 0));
        if self.birth > 0 {
            write_number(bytes, self.birth);
        }
        bytes.extend_from_slice(self.key);
        bytes.extend_from_slice(self.value.unwrap_or_default());
    }

    /// Takes the first record off `bytes`.
    #[inline(always)]
    pub(super) fn read(bytes: &mut &'a [u8]) -> Option<Self> {
        let (key, value, cut) = (read_number(bytes)?, read_number(bytes)?, read_number(bytes)?);
        let birth = if cut & 1 == 1 { read_number(bytes)? } else { 0 };
        let key = bytes.split_off(..key as usize)?;
        let value = if value > 0 { Some(bytes.split_off(..value as usize - 1)?) } else { None };
        Some(Self { key, value, cut: cut >> 1, birth })
    }

    /// Its value, unless it is a deletion, or was born before `cutoff`.
    pub(in crate::dataflow::state) fn live(&self, cutoff: u64) -> Option<&'a [u8]> {
        self.value.filter(|_| self.birth == 0 || self.birth >= cutoff)
    }
}

/// What some segments hold.
#[derive(Clone, Copy, Default)]
pub(super) struct Contents {
    pub(super) records: u64,
    /// Those of the records alone.
    pub(super) bytes: u64,
    pub(super) last_cut: u64,
    pub(super) deletions: u64,
    /// How many records expire, and when the last of them was born.
    pub(super) mortal: u64,
    pub(super) last_birth: u64,
    /// What their summaries take in memory.
    pub(super) held_bytes: usize,
}

impl Contents {
    /// What so many of all their key groups are likely to hold.
    pub(super) fn scaled(self, groups: usize, all: usize) -> Self {
        let [records, bytes, deletions, mortal] =
            [self.records, self.bytes, self.deletions, self.mortal]
                .map(|it| it * groups as u64 / all as u64);
        Self {
            records,
            bytes,
            deletions,
            mortal,
            held_bytes: self.held_bytes * groups / all,
            ..self
        }
    }
}

impl AddAssign for Contents {
    fn add_assign(&mut self, more: Self) {
        self.records += more.records;
        self.bytes += more.bytes;
        self.last_cut = self.last_cut.max(more.last_cut);
        self.deletions += more.deletions;
        self.mortal += more.mortal;
        self.last_birth = self.last_birth.max(more.last_birth);
        self.held_bytes += more.held_bytes;
    }
}

/// The line of `hash` among so many, and its bit in each word.
#[inline]
fn bits_of(hash: u64, lines: usize) -> (usize, impl Iterator<Item = usize>) {
    let mixed = hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16;
    let bits = (0..LINE_WORDS).map(move |word| 64 * word + (mixed >> (6 * word) & 63) as usize);
    ((((hash >> 32) * lines as u64) >> 32) as usize, bits)
}

/// All of a segment that does not depend on the type of its keys.
pub(super) struct Body {
    pub(super) block: Block,
    pub(super) contents: Contents,
    pages: usize,
    /// Where the index lies. The filter follows it.
    index: Range<usize>,
    summary: Option<(Box<[u8]>, Taken)>,
}

impl Body {
    /// A sealed part of the summary.
    #[inline]
    fn part(&self, range: Range<usize>) -> Option<Cow<'_, [u8]>> {
        let start = self.index.start;
        match &self.summary {
            Some((held, _)) => Some(held[range.start - start..range.end - start].into()),
            None => self.block.read_sealed(range).map(Cow::Owned),
        }
    }

    /// Where the line of `hash` begins, and its bits.
    #[inline]
    fn line_of(&self, hash: u64) -> (usize, impl Iterator<Item = usize>) {
        let (line, bits) = bits_of(hash, (self.block.bytes - self.index.end) / LINE_BYTES);
        (self.index.end + line * LINE_BYTES, bits)
    }

    /// Starts to load what [`Self::may_have`] will read.
    #[inline]
    pub(super) fn prefetch(&self, hash: u64) {
        if let Some((held, _)) = &self.summary {
            let start = self.line_of(hash).0 - self.index.start;
            prefetch_index(&held[..], start);
            prefetch_index(&held[..], start + 8 * LINE_WORDS - 1);
        }
    }

    #[inline]
    pub(super) fn may_have(&self, hash: u64) -> bool {
        let (start, mut bits) = self.line_of(hash);
        self.part(start..start + LINE_BYTES)
            .is_some_and(|line| bits.all(|bit| line[bit / 8] >> (bit % 8) & 1 == 1))
    }

    pub(super) fn index(&self) -> Option<Index<'_>> {
        Some(Index { pages: self.pages, bytes: self.part(self.index.clone())? })
    }
}

pub(super) struct Index<'a> {
    pub(super) pages: usize,
    bytes: Cow<'a, [u8]>,
}

impl Index<'_> {
    fn span(&self, page: usize, column: usize) -> Range<usize> {
        let end = |page: usize| {
            let offset = self.bytes[(2 * page + column) * OFFSET_BYTES..].first_chunk();
            offset.map_or(0, |bytes| u32::from_le_bytes(*bytes) as usize)
        };
        page.checked_sub(1).map_or(0, end)..end(page)
    }

    /// Where a page lies in the block.
    pub(super) fn page(&self, page: usize) -> Range<usize> {
        self.span(page, 0)
    }

    /// How many pages begin with a key that `is_early`.
    pub(super) fn count(&self, is_early: impl Fn(&[u8]) -> bool) -> usize {
        let (keys, mut open) = (&self.bytes[2 * OFFSET_BYTES * self.pages..], 0..self.pages);
        while !open.is_empty() {
            let middle = open.start.midpoint(open.end);
            match is_early(&keys[self.span(middle, 1)]) {
                true => open.start = middle + 1,
                false => open.end = middle,
            }
        }
        open.start
    }

    pub(super) fn into_owned(self) -> Index<'static> {
        Index { pages: self.pages, bytes: self.bytes.into_owned().into() }
    }
}

/// Makes one segment after another.
#[derive(Default)]
pub(super) struct SegmentWriter {
    bytes: Vec<u8>,
    /// Where the open page begins, and the last record.
    page: usize,
    last: usize,
    offsets: Vec<u8>,
    first_keys: Vec<u8>,
    hashes: Vec<u64>,
    last_owner: Option<u64>,
    contents: Contents,
}

impl SegmentWriter {
    /// Adds a record under the hash of its key, and that of its owner if it has one. Returns whether the segment is full.
    pub(super) fn add(
        &mut self,
        record: Record<'_>,
        (hash, owner): (u64, Option<u64>),
        disk: &DiskStore,
    ) -> bool {
        if self.page == self.bytes.len() {
            self.first_keys.extend_from_slice(record.key);
        }
        self.last = self.bytes.len();
        record.write(&mut self.bytes);
        self.hashes.push(hash);
        if std::mem::replace(&mut self.last_owner, owner) != owner {
            self.hashes.extend(owner);
        }
        self.contents += Contents {
            records: 1,
            bytes: (self.bytes.len() - self.last) as u64,
            last_cut: record.cut,
            deletions: record.value.is_none().into(),
            mortal: (record.birth > 0).into(),
            last_birth: record.birth,
            held_bytes: 0,
        };
        if self.bytes.len() - self.page >= disk.sizes.page_bytes {
            self.end_page();
        }
        self.bytes.len() >= disk.sizes.segment_bytes
    }

    fn end_page(&mut self) {
        if self.page < self.bytes.len() {
            seal(&mut self.bytes, self.page);
            self.page = self.bytes.len();
            for end in [self.page, self.first_keys.len()] {
                self.offsets.extend((end as u32).to_le_bytes());
            }
        }
    }

    /// Its first and last keys, unless it is empty.
    pub(super) fn ends(&self) -> Option<[&[u8]; 2]> {
        let key = |start: usize| Record::read(&mut self.bytes.get(start..)?).map(|it| it.key);
        Some([key(0)?, key(self.last)?])
    }

    /// Writes the segment. Its summary stays in memory if that leaves `spare` bytes for others.
    pub(super) fn finish(&mut self, disk: &Arc<DiskStore>, spare: usize) -> Option<Body> {
        self.end_page();
        let (pages, start) = (self.offsets.len() / (2 * OFFSET_BYTES), self.bytes.len());
        self.bytes.append(&mut self.offsets);
        self.bytes.append(&mut self.first_keys);
        seal(&mut self.bytes, start);
        let index = start..self.bytes.len();

        let mut lines = vec![[0u8; 8 * LINE_WORDS]; self.hashes.len().div_ceil(LINE_KEYS)];
        for hash in self.hashes.drain(..) {
            let (line, bits) = bits_of(hash, lines.len());
            bits.for_each(|bit| lines[line][bit / 8] |= 1 << (bit % 8));
        }
        for line in lines {
            let start = self.bytes.len();
            self.bytes.extend(line);
            seal(&mut self.bytes, start);
        }

        let (block, summary) = (disk.put(&self.bytes), &self.bytes[start..]);
        let summary: Option<(Box<[u8]>, _)> =
            disk.account.summaries.take(summary.len(), spare).map(|taken| (summary.into(), taken));
        let held_bytes = summary.as_ref().map_or(0, |it| it.0.len());
        let contents = Contents { held_bytes, ..std::mem::take(&mut self.contents) };
        self.bytes.clear();
        (self.page, self.last, self.last_owner) = (0, 0, None);
        Some(Body { block: block?, contents, pages, index, summary })
    }
}
