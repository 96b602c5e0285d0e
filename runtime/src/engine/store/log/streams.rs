//! Which streams a log has, and which segments they need.

use std::collections::{BTreeMap, VecDeque};

use standfast_replication::{EntryIndex, Fence, Generation, JobRecord, ReplicaId};

use super::segments::Record;

#[derive(Default)]
struct Stream {
    /// The primary that it last followed, and its last entry.
    end: (Fence, EntryIndex),
    /// No record of a primary below this is taken.
    promised: Fence,
    /// Whether this process has written or read it.
    is_in_use: bool,
    /// The segments that it needs, each with the highest entry there. The last always stays.
    segments: VecDeque<(u64, EntryIndex)>,
}

/// Which streams a job record has not given up.
#[derive(Default)]
struct Wanted {
    named: Vec<ReplicaId>,
    last_replica: ReplicaId,
    generation: Generation,
}

impl Wanted {
    /// An old record knows nothing of later streams.
    fn has(&self, name: ReplicaId, fence: Fence) -> bool {
        let is_later = name > self.last_replica && fence.generation >= self.generation;
        is_later || self.named.binary_search(&name).is_ok()
    }
}

#[derive(Default)]
pub(super) struct Streams {
    all: BTreeMap<ReplicaId, Stream>,
    wanted: Wanted,
}

impl Streams {
    /// Shuts out the primaries below `fence`. Returns false if it is one of those itself, or if the
    /// stream has been given up, and its promise forgotten with it.
    pub(super) fn promise(&mut self, name: ReplicaId, fence: Fence, begins: bool) -> bool {
        if !self.wanted.has(name, fence) {
            return false;
        }
        let stream = self.all.entry(name).or_default();
        // A store that is put back to an earlier state gives out the same names again.
        if begins && !stream.is_in_use {
            *stream = Stream::default();
        }
        (stream.is_in_use, stream.promised) = (true, stream.promised.max(fence));
        stream.promised == fence
    }

    pub(super) fn is_wanted(&self, name: ReplicaId, fence: Fence) -> bool {
        self.wanted.has(name, fence)
    }

    /// Notes that `record` is synced in `segment`.
    pub(super) fn add(&mut self, record: &Record, segment: u64) {
        let stream = self.all.entry(record.stream).or_default();
        if record.begins && !stream.is_in_use {
            *stream = Stream::default();
        }
        (stream.end, stream.promised) =
            ((record.fence, record.last), stream.promised.max(record.fence));
        match stream.segments.back_mut() {
            Some((number, highest)) if *number == segment => *highest = record.last.max(*highest),
            _ => stream.segments.push_back((segment, record.last)),
        }
    }

    /// A checkpoint has the entries of a stream up to `entry`.
    pub(super) fn cover(&mut self, name: ReplicaId, entry: EntryIndex) {
        let Some(Stream { segments, .. }) = self.all.get_mut(&name) else { return };
        while segments.len() > 1 && segments[0].1 <= entry {
            segments.pop_front();
        }
    }

    /// Forgets the streams that `record` has given up.
    pub(super) fn retain(&mut self, record: &JobRecord) {
        let copies = record.tasks.iter().flat_map(|task| &task.copies).map(|copy| copy.stream);
        let mut named: Vec<_> =
            record.seats().map(|(_, seat)| seat.replica).chain(copies).collect();
        named.sort_unstable();
        self.wanted =
            Wanted { named, last_replica: record.last_replica, generation: record.generation };
        self.all.retain(|&name, stream| self.wanted.has(name, stream.promised));
    }

    pub(super) fn segments_of(&self, name: ReplicaId) -> Vec<u64> {
        self.all
            .get(&name)
            .iter()
            .flat_map(|stream| &stream.segments)
            .map(|(number, _)| *number)
            .collect()
    }

    /// The first segment that any stream needs.
    pub(super) fn oldest(&self) -> Option<u64> {
        self.all.values().filter_map(|stream| Some(stream.segments.front()?.0)).min()
    }

    /// Where each stream ends that has any record.
    pub(super) fn ends(&self) -> BTreeMap<ReplicaId, (Fence, EntryIndex)> {
        let written = self.all.iter().filter(|(_, stream)| !stream.segments.is_empty());
        written.map(|(&name, stream)| (name, stream.end)).collect()
    }
}
