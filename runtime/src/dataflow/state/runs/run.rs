//! A run: segments whose keys follow on from each other. It never changes, so a copy is a snapshot.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;

use foldhash::quality::FixedState;

use super::segment::{Body, Contents, Record, SegmentWriter};
use crate::base::codec;
use crate::base::data::{KEY_GROUPS, Key};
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
    /// No key of it lies outside these groups.
    pub(super) groups: Range<usize>,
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
}

/// What a table can tell of a key.
pub(in crate::dataflow::state) struct Keys<K> {
    /// Keys that have the same owner must be neighbours.
    pub(in crate::dataflow::state) owner_of: fn(&K) -> Option<u64>,
    pub(in crate::dataflow::state) group_of: fn(&K) -> usize,
}

impl<K> Clone for Keys<K> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K> Copy for Keys<K> {}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

impl<K> Part<K> {
    pub(super) fn has(&self, key: &K) -> bool {
        self.groups.contains(&(self.group_of)(key))
    }

    pub(super) fn is_apart_from(&self, other: &Self) -> bool {
        overlap(&self.groups, &other.groups).is_empty()
    }
}

impl<K: Key> Run<K> {
    /// What a task with the groups `ours` has of it, if it is a run of one with `theirs`.
    pub(super) fn narrowed(
        &self,
        (theirs, ours): (&Range<usize>, &Range<usize>),
        group_of: fn(&K) -> usize,
    ) -> Option<Self> {
        let groups = overlap(self.part.as_ref().map_or(theirs, |part| &part.groups), ours);
        let (mut segments, mut contents) = (Vec::new(), Contents::default());
        for segment in self.segments.iter() {
            if let common @ 1.. = overlap(&segment.groups, &groups).len() {
                contents += segment.body.contents.scaled(common, segment.groups.len());
                segments.push(segment.clone());
            }
        }
        let part = Some(Part { groups, group_of });
        (!segments.is_empty()).then(|| Self { segments: Arc::new(segments), contents, part })
    }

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
    /// Those of the segment so far.
    groups: Option<Range<usize>>,
    disk: Arc<DiskStore>,
    keys: Keys<K>,
}

impl<K: Key> RunWriter<K> {
    pub(super) fn new(run: Option<Run<K>>, disk: Arc<DiskStore>, keys: Keys<K>) -> Self {
        let run = run.unwrap_or(Run {
            segments: Arc::default(),
            contents: Contents::default(),
            part: None,
        });
        Self { run, segment: SegmentWriter::default(), groups: None, disk, keys }
    }

    pub(super) fn add(&mut self, key: &K, record: Record<'_>) {
        if self.groups != Some(0..KEY_GROUPS) {
            let group = (self.keys.group_of)(key);
            let groups = self.groups.get_or_insert(group..group + 1);
            *groups = groups.start.min(group)..groups.end.max(group + 1);
        }
        if self.segment.add(record, (hash_of(key), (self.keys.owner_of)(key)), &self.disk) {
            self.flush();
        }
    }

    fn flush(&mut self) {
        let Some(ends) = self.segment.ends() else { return };
        let ends = ends.map(|key| self.disk.decode(key));
        // A run takes at most half of the room that is left for summaries. A large one costs a lookup no more than a small one.
        let body = self.segment.finish(&self.disk, self.run.contents.held_bytes);
        if let ([Some(first), Some(last)], Some(body), Some(groups)) =
            (ends, body, self.groups.take())
        {
            self.run.contents += body.contents;
            let segment = Segment { first, last, body: Arc::new(body), groups };
            Arc::make_mut(&mut self.run.segments).push(segment);
        }
    }

    /// The run, unless it is empty.
    pub(super) fn finish(mut self) -> Option<Run<K>> {
        self.flush();
        Some(self.run).filter(|run| !run.segments.is_empty())
    }
}
