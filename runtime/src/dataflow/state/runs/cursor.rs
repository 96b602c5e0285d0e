//! Reading several runs as one, in order of key. Of each key only the newest record shows.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use super::run::{Part, Run, Segment};
use super::segment::{Index, Record};
use crate::base::data::Key;

/// A reader begins with one page, and reads twice as many each time, up to this.
const MOST_PAGES: usize = 32;

/// Where a cursor begins, and what it may leave out.
pub(in crate::dataflow::state) struct Seek<'a, K> {
    /// Whether a key lies before, in or after the range. A cursor begins with the range, but does not end with it.
    pub(in crate::dataflow::state) place: &'a dyn Fn(&K) -> Ordering,
    pub(in crate::dataflow::state) is_backward: bool,
    /// The hash of the owner that all keys in the range have.
    pub(in crate::dataflow::state) owner: Option<u64>,
    /// Segments with no record from this cut on are passed over. So a record from before it may not be the newest.
    pub(in crate::dataflow::state) since: u64,
}

impl<K> Seek<'_, K> {
    pub(in crate::dataflow::state) fn all(since: u64) -> Self {
        Self { place: &|_| Ordering::Equal, is_backward: false, owner: None, since }
    }

    /// Whether `key` lies before the point at which the cursor begins, in the keys' own order.
    fn is_early(&self, key: &K) -> bool {
        let place = (self.place)(key);
        if self.is_backward { place.is_le() } else { place.is_lt() }
    }
}

fn take_end(range: &mut Range<usize>, count: usize, is_backward: bool) -> Range<usize> {
    let count = count.min(range.len());
    if is_backward {
        range.end -= count;
        range.end..range.end + count
    } else {
        range.start += count;
        range.start - count..range.start
    }
}

/// Reads one run.
struct Reader<K> {
    run: Arc<Vec<Segment<K>>>,
    part: Option<Part<K>>,
    is_backward: bool,
    since: u64,
    /// What is left: segments, pages of the open one, and records of the pages that were read.
    segments: Range<usize>,
    open: Option<(usize, Index<'static>)>,
    pages: Range<usize>,
    starts: Vec<usize>,
    bytes: Vec<u8>,
    next_pages: usize,
    /// The key of the record at the end of `starts`.
    head: Option<K>,
}

impl<K: Key> Reader<K> {
    fn new(run: &Run<K>, seek: &Seek<'_, K>) -> Option<Self> {
        let (all, is_backward) = (&run.segments, seek.is_backward);
        let segments = match is_backward {
            true => 0..all.partition_point(|it| seek.is_early(&it.first)),
            false => all.partition_point(|it| seek.is_early(&it.last))..all.len(),
        };
        let nearest = take_end(&mut segments.clone(), 1, is_backward).next()?;
        let Segment { first, last, body, .. } = &all[nearest];
        let is_beside = (seek.place)(first).is_gt() || (seek.place)(last).is_lt();
        if is_beside || seek.owner.is_some_and(|owner| !body.may_have(owner)) {
            return None;
        }
        let mut reader = Self {
            run: all.clone(),
            part: run.part.clone(),
            is_backward,
            since: seek.since,
            segments,
            open: None,
            pages: 0..0,
            starts: Vec::new(),
            bytes: Vec::new(),
            next_pages: 1,
            head: None,
        };
        reader.open_next()?;
        let is_early =
            |key: &[u8]| body.block.disk.decode(key).is_some_and(|key| seek.is_early(&key));
        let early = reader.open.as_ref()?.1.count(is_early);
        match is_backward {
            true => reader.pages.end = early,
            false => reader.pages.start = early.saturating_sub(1),
        }
        reader.read_pages()?;
        let is_wanted = |&start: &usize| {
            Record::read(&mut &reader.bytes[start..])
                .is_some_and(|it| is_early(it.key) == is_backward)
        };
        reader.starts.truncate(reader.starts.partition_point(is_wanted));
        reader.head = reader.read_head();
        Some(reader)
    }

    fn open_next(&mut self) -> Option<()> {
        let mut rest =
            std::iter::from_fn(|| take_end(&mut self.segments, 1, self.is_backward).next());
        let number = rest.find(|&it| self.run[it].body.contents.last_cut >= self.since)?;
        let index = self.run[number].body.index()?.into_owned();
        (self.pages, self.open) = (0..index.pages, Some((number, index)));
        Some(())
    }

    fn read_pages(&mut self) -> Option<()> {
        if self.pages.is_empty() {
            self.open_next()?;
        }
        let pages = take_end(&mut self.pages, self.next_pages, self.is_backward);
        self.next_pages = MOST_PAGES.min(2 * self.next_pages);
        let (number, index) = self.open.as_ref()?;
        let (block, first) = (&self.run[*number].body.block, index.page(pages.start).start);
        self.bytes = block.read(first..index.page(pages.end - 1).end)?;
        for page in pages.map(|page| index.page(page)) {
            let mut rest = block.disk.unseal(&self.bytes[page.start - first..page.end - first])?;
            let end = page.start - first + rest.len();
            while !rest.is_empty() {
                self.starts.push(end - rest.len());
                Record::read(&mut rest)?;
            }
        }
        if !self.is_backward {
            self.starts.reverse();
        }
        Some(())
    }

    fn record(&self) -> Option<Record<'_>> {
        Record::read(&mut &self.bytes[*self.starts.last()?..])
    }

    fn read_head(&mut self) -> Option<K> {
        loop {
            if self.starts.is_empty() {
                self.read_pages()?;
            }
            let key = self.run[0].body.block.disk.decode(self.record()?.key)?;
            if self.part.as_ref().is_none_or(|part| part.has(&key)) {
                return Some(key);
            }
            self.starts.pop();
        }
    }

    fn advance(&mut self) {
        self.starts.pop();
        self.head = self.read_head();
    }
}

/// It sees the runs as they were when it was made.
pub(in crate::dataflow::state) struct Cursor<K> {
    /// Newest first.
    readers: Vec<Reader<K>>,
    /// Those that have a record, with the one whose turn it is at the end.
    order: Vec<usize>,
    /// The reader whose record was lent last.
    lent: Option<usize>,
}

impl<K: Key> Cursor<K> {
    pub(super) fn new(runs: &[Run<K>], seek: &Seek<'_, K>) -> Self {
        let runs = runs.iter().rev().filter(|run| run.contents.last_cut >= seek.since);
        let readers = Vec::from_iter(runs.filter_map(|run| Reader::new(run, seek)));
        let mut cursor = Self { order: Vec::with_capacity(readers.len()), readers, lent: None };
        (0..cursor.readers.len()).for_each(|number| cursor.line_up(number));
        cursor
    }

    fn line_up(&mut self, number: usize) {
        let Reader { head: head @ Some(_), is_backward, .. } = &self.readers[number] else {
            return;
        };
        let is_later = |&other: &usize| match self.readers[other].head.cmp(head) {
            Ordering::Equal => other > number,
            order => order.is_gt() != *is_backward,
        };
        self.order.insert(self.order.partition_point(is_later), number);
    }

    fn advance(&mut self, number: usize) {
        self.readers[number].advance();
        self.line_up(number);
    }

    pub(in crate::dataflow::state) fn next(&mut self) -> Option<(K, Record<'_>)> {
        if let Some(lent) = self.lent.take() {
            self.advance(lent);
        }
        let number = self.order.pop()?;
        let key = self.readers[number].head.take()?;
        while let Some(older) =
            self.order.pop_if(|it| self.readers[*it].head.as_ref() == Some(&key))
        {
            self.advance(older);
        }
        self.lent = Some(number);
        Some((key, self.readers[number].record()?))
    }
}
