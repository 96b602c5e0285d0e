//! A run: segments whose keys follow on from each other. It never changes, so a copy is a snapshot.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

use foldhash::quality::FixedState;

use super::segment::{Body, Contents, Record, SegmentWriter};
use crate::base::codec;
use crate::base::data::Key;
use crate::dataflow::state::disk_store::DiskStore;

/// What filters know a key, or the owner of some keys, by.
pub(in crate::dataflow::state) fn hash_of(key: &impl Key) -> u64 {
    FixedState::default().hash_one(key)
}

#[derive(Clone)]
pub(super) struct Segment<K> {
    pub(super) first: K,
    pub(super) last: K,
    pub(super) body: Arc<Body>,
}

#[derive(Clone)]
pub(super) struct Run<K> {
    pub(super) segments: Arc<Vec<Segment<K>>>,
    /// Of a shared run, it is an estimate of our part.
    pub(super) contents: Contents,
    pub(super) part: Option<Part<K>>,
}

/// What a table has of a run that an earlier task wrote. Its other records are as good as absent.
#[derive(Clone)]
pub(super) struct Part<K> {
    pub(super) groups: Range<usize>,
    pub(super) group_of: fn(&K) -> usize,
    pub(super) owner_of: fn(&K) -> Option<u64>,
}

impl<K> Part<K> {
    pub(super) fn has(&self, key: &K) -> bool {
        self.groups.contains(&(self.group_of)(key))
    }

    /// Whether `segment` has only the items of one key, which is not ours.
    pub(super) fn lacks(&self, Segment { first, last, .. }: &Segment<K>) -> bool {
        (self.owner_of)(first).is_some_and(|it| Some(it) == (self.owner_of)(last))
            && !self.has(first)
    }
}

impl<K: Key> Run<K> {
    /// The one segment that could have `key`.
    #[inline]
    pub(super) fn body_for(&self, key: &K) -> Option<&Body> {
        let segment = self.segments.get(self.segments.partition_point(|it| it.last < *key))?;
        (segment.first <= *key).then_some(&segment.body)
    }
}

impl Body {
    /// A page that has a record of `key`, and where its value is. Without that place it is a deletion.
    pub(super) fn find<K: Key>(&self, key: &K) -> Option<(Vec<u8>, Option<Range<usize>>)> {
        let (disk, index) = (&self.block.disk, self.index()?);
        let page = index.count(|first| disk.decode::<K>(first).is_some_and(|first| first <= *key));
        let page = self.block.read_sealed(index.page(page.checked_sub(1)?))?;
        let (wanted, mut rest) = (disk.noting(codec::encode(key))?, &page[..]);
        // Neighbours differ at the end, so that is the quickest to compare.
        let is_it =
            |record: &Record<'_>| record.key.last() == wanted.last() && record.key == wanted;
        let record = std::iter::from_fn(|| Record::read(&mut rest)).find(is_it)?;
        let end = page.len() - rest.len();
        let value = record.value.map(|value| end - value.len()..end);
        Some((page, value))
    }
}

/// Adds records to the end of a run.
pub(super) struct RunWriter<K> {
    run: Run<K>,
    segment: SegmentWriter,
    disk: Arc<DiskStore>,
    owner_of: fn(&K) -> Option<u64>,
}

impl<K: Key> RunWriter<K> {
    pub(super) fn new(
        run: Option<Run<K>>,
        disk: Arc<DiskStore>,
        owner_of: fn(&K) -> Option<u64>,
    ) -> Self {
        let run = run.unwrap_or(Run {
            segments: Arc::default(),
            contents: Contents::default(),
            part: None,
        });
        Self { run, segment: SegmentWriter::default(), disk, owner_of }
    }

    pub(super) fn add(&mut self, key: &K, record: Record<'_>) {
        if self.segment.add(record, (hash_of(key), (self.owner_of)(key)), &self.disk) {
            self.flush();
        }
    }

    fn flush(&mut self) {
        let Some(ends) = self.segment.ends() else { return };
        let ends = ends.map(|key| self.disk.decode(key));
        // A run takes at most half of the room that is left for summaries. A large one costs a lookup no more than a small one.
        let body = self.segment.finish(&self.disk, self.run.contents.held_bytes);
        if let ([Some(first), Some(last)], Some(body)) = (ends, body) {
            self.run.contents += body.contents;
            let segment = Segment { first, last, body: Arc::new(body) };
            Arc::make_mut(&mut self.run.segments).push(segment);
        }
    }

    /// The run, unless it is empty.
    pub(super) fn finish(mut self) -> Option<Run<K>> {
        self.flush();
        Some(self.run).filter(|run| !run.segments.is_empty())
    }
}
