//! Adding frames to a log, and reusing its segments.

use std::collections::BTreeMap;

use standfast_replication::Probe;

use super::segments::{Frame, LogDisk, OVERHEAD_BYTES, Record, SegmentName, failed};
use crate::base::codec::{self, FrameKind};
use crate::base::error::{Error, Result};

/// So many segments are kept for reuse, if the disk has `ROOMY_BYTES` left. Otherwise one is.
const MOST_SPARES: usize = 64;
const ROOMY_BYTES: u64 = 1 << 30;

/// Why a frame was not added.
pub(super) enum Trouble {
    /// No segment could be had. Nothing is harmed, and that may pass.
    NoSegment(Error),
    /// A write or a sync failed. The system may have dropped the pages, so no later sync proves anything.
    Broken(Error),
}

#[derive(Default)]
pub(super) struct Files {
    pub(super) salt: u64,
    /// The highest number that any segment has had.
    pub(super) last_number: u64,
    /// The segments that hold frames, with their lengths.
    pub(super) lengths: BTreeMap<u64, usize>,
    /// The segment that takes more frames, if one does.
    pub(super) open: Option<u64>,
    pub(super) spares: Vec<SegmentName>,
    /// Segments that are damaged, or are another job's. They are put aside for a person to look at.
    pub(super) foreign: Vec<SegmentName>,
}

impl Files {
    pub(super) fn name(&self, number: u64) -> SegmentName {
        SegmentName { salt: self.salt, number }
    }

    /// Gives up all frames, as they are another job's.
    pub(super) fn disown(&mut self) {
        for number in std::mem::take(&mut self.lengths).into_keys() {
            self.foreign.push(self.name(number));
        }
        self.open = None;
    }

    /// Makes an empty segment with room for `bytes`.
    pub(super) async fn create(&mut self, disk: &dyn LogDisk, bytes: usize) -> Result<SegmentName> {
        while let Some(file) = self.foreign.first().map(|name| name.file()) {
            disk.rename(&file, &format!("{file}.aside"))
                .await
                .map_err(failed(disk, "move", &file))?;
            tracing::warn!("{}.aside is no longer used, and may be deleted", disk.locate(&file));
            self.foreign.remove(0);
        }
        self.last_number += 1;
        let name = self.name(self.last_number);
        let file = name.file();
        let created = match self.spares.pop_if(|_| bytes <= disk.segment_bytes()) {
            Some(spare) => {
                disk.rename(&spare.file(), &file).await.inspect(|()| Probe::SegmentReused.hit())
            }
            None => disk.create(&file, bytes.max(disk.segment_bytes())).await,
        };
        created.map(|()| name).map_err(failed(disk, "create", &file))
    }

    /// Writes and syncs one frame. No stream needs a segment before `oldest`. Returns the frame.
    pub(super) async fn add(
        &mut self,
        disk: &dyn LogDisk,
        job: u64,
        records: Vec<Record>,
        oldest: Option<u64>,
    ) -> Result<Frame, Trouble> {
        // Each frame leaves room for an empty one, with which a full disk can free its segments.
        let most_bytes = 2 * OVERHEAD_BYTES + records.iter().map(Record::most_bytes).sum::<usize>();
        // If this call is dropped, the segment stays closed.
        let open =
            self.open.take().filter(|it| self.lengths[it] + most_bytes <= disk.segment_bytes());
        let open = if records.is_empty() { self.lengths.keys().next_back().copied() } else { open };
        let segment = match open {
            Some(open) => open,
            None => self.create(disk, most_bytes).await.map_err(Trouble::NoSegment)?.number,
        };
        let previous =
            self.lengths.range(..segment).next_back().map(|(&number, &length)| (number, length));
        let oldest = oldest.unwrap_or(segment).min(segment);
        let frame = Frame { salt: self.salt, segment, previous, oldest, job, records };
        let bytes = codec::frame(FrameKind::Log, &frame).map_err(Trouble::Broken)?;
        let (file, offset) =
            (self.name(segment).file(), self.lengths.get(&segment).copied().unwrap_or(0));
        let end = offset + bytes.len();
        let written = disk.write(&file, offset, bytes).await;
        written.map_err(|error| Trouble::Broken(failed(disk, "write", &file)(error)))?;
        self.lengths.insert(segment, end);
        self.open = Some(segment);
        Ok(frame)
    }

    /// Whether any segment could be freed, if no stream needs one before `oldest`.
    pub(super) fn has_needless(&self, oldest: Option<u64>) -> bool {
        self.lengths.len() > 1
            && self.lengths.keys().next().is_some_and(|&first| oldest.is_none_or(|it| first < it))
    }

    /// Frees the segments before `oldest`, which a synced frame has named.
    pub(super) async fn free(&mut self, disk: &dyn LogDisk, oldest: u64) {
        while let Some(first) = self.lengths.first_entry().filter(|first| *first.key() < oldest) {
            let (number, length) = first.remove_entry();
            let (name, is_roomy) =
                (self.name(number), disk.free_bytes().is_none_or(|free| free > ROOMY_BYTES));
            if length <= disk.segment_bytes()
                && self.spares.len() < if is_roomy { MOST_SPARES } else { 1 }
            {
                self.spares.push(name);
            } else if let Err(error) = disk.remove(&name.file()).await {
                tracing::warn!("{}", failed(disk, "delete", &name.file())(error));
            }
        }
    }
}
