//! A table's rows on disk: a log-structured tree, in the order of the keys' own `Ord`.
//!
//! Rows arrive sorted, and each batch is a run. Runs of like size are merged, a little at a time, on
//! the replica's own thread. Nothing here is synced, as nothing outlives the process.

mod cursor;
mod run;
mod segment;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use standfast_replication::{Bug, Probe};

pub(super) use self::cursor::{Cursor, Seek};
pub(super) use self::run::{Keys, hash_of};
use self::run::{Part, Run, RunWriter};
pub(super) use self::segment::Record;
use self::segment::{Body, Contents};
use super::disk_store::DiskStore;
use crate::base::data::{Data, Key};

/// A run is merged with all newer ones when those are so many times its size. For the oldest it is once, so
/// that the disk holds at most about twice what is live.
const FAN: u64 = 3;
/// Nothing is looked up while a checkpoint is loaded, so far more runs are merged at once then, and far less often.
const LOADING_FAN: u64 = 32;

const PROBES: usize = 16;

struct Merge<K> {
    runs: Range<usize>,
    cursor: Cursor<K>,
    output: RunWriter<K>,
}

pub(super) struct Runs<K> {
    disk: Arc<DiskStore>,
    keys: Keys<K>,
    /// Both have the oldest first.
    runs: Vec<Run<K>>,
    merges: Vec<Merge<K>>,
    /// What was written before this cut is in a completed checkpoint.
    horizon: u64,
    /// Records that were born before this have expired.
    cutoff: u64,
    is_loading: bool,
    /// How many deletions no checkpoint has yet, by cut.
    unsaved: BTreeMap<u64, u64>,
}

/// A table's runs at one moment.
pub(super) struct Frozen<K>(Vec<Run<K>>);

/// Takes rows in order of key.
pub(super) struct Batch<'a, K> {
    writer: RunWriter<K>,
    unsaved: &'a mut BTreeMap<u64, u64>,
    horizon: u64,
    count: usize,
}

impl<K: Key> Batch<'_, K> {
    pub(super) fn add(&mut self, key: &K, record: Record<'_>) {
        if record.value.is_none() && record.cut >= self.horizon {
            *self.unsaved.entry(record.cut).or_default() += 1;
        }
        self.count += 1;
        self.writer.add(key, record);
    }
}

impl<K: Key> Runs<K> {
    pub(super) fn new(disk: Arc<DiskStore>, keys: Keys<K>) -> Self {
        let (runs, merges, unsaved) = Default::default();
        Self { disk, keys, runs, merges, horizon: 0, cutoff: 0, is_loading: false, unsaved }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    fn contents(&self) -> Contents {
        let mut all = Contents::default();
        self.runs.iter().for_each(|run| all += run.contents);
        all
    }

    /// How many values it has, and their bytes. Some may be older versions.
    pub(super) fn size(&self) -> (u64, u64) {
        let all = self.contents();
        (all.records - all.deletions, all.bytes)
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.contents().held_bytes
    }

    /// About how much it has in the files of earlier tasks.
    pub(super) fn shared_bytes(&self) -> u64 {
        self.runs.iter().filter(|run| run.part.is_some()).map(|run| run.contents.bytes).sum()
    }

    pub(super) fn freeze(&self) -> Frozen<K> {
        Frozen(self.runs.clone())
    }

    /// Adds the part of `others` that lies in the second of `groups`. Returns a key that is not after any of those.
    pub(super) fn share(
        &mut self,
        Frozen(others): &Frozen<K>,
        groups: (&Range<usize>, &Range<usize>),
    ) -> Option<K> {
        let known = self.runs.len();
        for run in others.iter().filter_map(|run| run.narrowed(groups, self.keys.group_of)) {
            run.segments.iter().for_each(|it| it.body.block.disk.share_with(&self.disk));
            self.runs.push(run);
        }
        self.runs[known..]
            .iter()
            .filter_map(|run| Some(&run.segments.first()?.first))
            .min()
            .cloned()
    }

    pub(super) fn unsaved_deletions(&self) -> u64 {
        self.unsaved.values().sum()
    }

    pub(super) fn get<V: Data>(&self, key: &K) -> Option<V> {
        let (page, value) = self.find(key)?;
        self.disk.decode(&page[value?])
    }

    fn find(&self, key: &K) -> Option<(Vec<u8>, Option<Range<usize>>)> {
        let hash = hash_of(key);
        // Each filter is a miss in the processor's cache, so several are loaded side by side.
        self.runs.rchunks(PROBES).find_map(|runs| {
            let mut bodies = [None; PROBES];
            for (body, run) in bodies.iter_mut().zip(runs.iter().rev()) {
                *body = run
                    .body_for(key)
                    .inspect(|body| body.prefetch(hash))
                    .map(|body| (body, &run.part));
            }
            let may_have = |(body, part): &(&Body, &Option<Part<K>>)| {
                body.may_have(hash) && part.as_ref().is_none_or(|part| part.has(key))
            };
            bodies.into_iter().flatten().filter(may_have).find_map(|(body, _)| body.find(key))
        })
    }

    pub(super) fn cursor(&self, seek: &Seek<'_, K>) -> Cursor<K> {
        Cursor::new(&self.runs, seek)
    }

    /// The first run that is in no merge, and after all that are.
    fn first_free(&self) -> usize {
        self.merges.last().map_or(0, |merge| merge.runs.end)
    }

    /// Adds what `fill` gives, from the key `first` on. If that comes after all of the newest run, it only
    /// makes that longer. So rows that come in order are never merged.
    pub(super) fn write(&mut self, first: &K, fill: &mut dyn FnMut(&mut Batch<'_, K>)) {
        let least_bytes = self.disk.sizes.segment_bytes as u64 / 32;
        let is_free = self.runs.len() > self.first_free();
        let run = self.runs.pop_if(|run| {
            let last = run.segments.last().filter(|_| is_free && run.part.is_none());
            last.is_some_and(|it| it.last < *first && it.body.contents.bytes >= least_bytes)
        });
        let writer = RunWriter::new(run, self.disk.clone(), self.keys);
        let mut batch =
            Batch { writer, unsaved: &mut self.unsaved, horizon: self.horizon, count: 0 };
        fill(&mut batch);
        let Batch { writer, count, .. } = batch;
        self.runs.extend(writer.finish());
        self.plan();
        // However busy the task is, a merge is done before half as much again has been written.
        self.merge(2 * count);
    }

    /// Moves the horizon and the cutoff on.
    pub(super) fn advance(&mut self, horizon: u64, cutoff: u64, is_loading: bool) {
        if (horizon, cutoff, is_loading) != (self.horizon, self.cutoff, self.is_loading) {
            (self.horizon, self.cutoff, self.is_loading) = (horizon, cutoff, is_loading);
            self.unsaved = self.unsaved.split_off(&horizon);
            self.plan();
        }
    }

    /// Whether a quarter of all records are deletions or have expired, and could go.
    fn has_much_garbage(&self) -> bool {
        let all = self.contents();
        let expired = self.runs.iter().filter(|run| run.contents.last_birth < self.cutoff);
        let expired: u64 = expired.map(|run| run.contents.mortal).sum();
        4 * (expired + all.deletions.saturating_sub(self.unsaved_deletions())) > all.records
    }

    /// What the runs after this one have of other key groups. Merging with those gains nothing, unless runs are many.
    fn bytes_apart(&self, number: usize) -> u64 {
        let Some(own) = self.runs[number].part.as_ref().filter(|_| self.runs.len() <= 2 * PROBES)
        else {
            return 0;
        };
        let is_apart = |other: &Part<K>| own.is_apart_from(other);
        let apart =
            self.runs[number..].iter().filter(|run| run.part.as_ref().is_some_and(is_apart));
        apart.map(|run| run.contents.bytes).sum()
    }

    /// Begins a merge, if one is due.
    fn plan(&mut self) {
        let (free, mut newer, mut start) = (self.first_free(), 0, None);
        for (number, run) in self.runs.iter().enumerate().skip(free).rev() {
            let fan = if number == 0 { 1 } else { FAN };
            if run.contents.bytes * if self.is_loading { LOADING_FAN } else { fan }
                <= newer - self.bytes_apart(number)
            {
                start = Some(number);
            }
            newer += run.contents.bytes;
        }
        if let Some(start) = if free == 0 && self.has_much_garbage() { Some(0) } else { start } {
            self.merges.push(Merge {
                runs: start..self.runs.len(),
                cursor: Cursor::new(&self.runs[start..], &Seek::all(0)),
                output: RunWriter::new(None, self.disk.clone(), self.keys),
            });
        }
    }

    /// Takes each merge so many records further. Returns whether any is left.
    pub(super) fn merge(&mut self, records: usize) -> bool {
        for number in (0..self.merges.len()).rev() {
            if self.step(number, records).is_none() {
                let Merge { runs, output, .. } = self.merges.remove(number);
                let merged = output.finish();
                let fewer = runs.len() - usize::from(merged.is_some());
                self.runs.splice(runs, merged);
                for Merge { runs, .. } in &mut self.merges[number..] {
                    *runs = runs.start - fewer..runs.end - fewer;
                }
                Probe::RunsMerged.hit();
                self.plan();
            }
        }
        !self.merges.is_empty() && self.disk.fault().is_none()
    }

    /// `None` means that the merge is at its end.
    fn step(&mut self, number: usize, records: usize) -> Option<()> {
        let Merge { runs, cursor, output } = &mut self.merges[number];
        // A deletion hides what older runs have.
        let hides_none = runs.start == 0 || Bug::DropDeletionEarly.is_planted();
        for _ in 0..records {
            let (key, mut record) = cursor.next()?;
            if record.live(self.cutoff).is_none() {
                let is_saved = record.cut < self.horizon;
                if is_saved && hides_none {
                    continue;
                } else if !is_saved && record.value.is_some() {
                    *self.unsaved.entry(record.cut).or_default() += 1;
                }
                (record.value, record.birth) = (None, 0);
            }
            output.add(&key, record);
        }
        Some(())
    }
}
