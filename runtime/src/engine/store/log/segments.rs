//! The files of a node's log, and what a start finds in them.
//!
//! A segment is a row of frames, one for each sync. Segments are reused, so old frames may follow the new.
//! Each frame names its segment, which tells them apart.
//!
//! A frame is written only when the one before it is synced. So only the last can be torn, and a good
//! frame after a bad one means damage. The first frame of a segment says where the segment before it ended.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use standfast_replication::{Bug, EntryIndex, Fence, Probe, ReplicaId};

use super::super::StoreFuture;
use crate::base::codec::{self, FrameKind};
use crate::base::error::{Error, ErrorKind, Result, explain_io, fail};

/// The folder of a log, so that the simulator can supply one that tears and forgets writes.
pub trait LogDisk: Send + Sync + 'static {
    /// The names of its files.
    fn names(&self) -> StoreFuture<'_, Vec<String>>;

    /// Reads a whole file.
    fn read<'a>(&'a self, name: &'a str) -> StoreFuture<'a, Vec<u8>>;

    /// Makes a durable file of so many zeros, or else none.
    fn create<'a>(&'a self, name: &'a str, bytes: usize) -> StoreFuture<'a, ()>;

    /// Writes into a file, and makes all of that file durable.
    fn write<'a>(&'a self, name: &'a str, offset: usize, bytes: Vec<u8>) -> StoreFuture<'a, ()>;

    /// Gives a file another name, durably.
    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> StoreFuture<'a, ()>;

    /// Deletes a file.
    fn remove<'a>(&'a self, name: &'a str) -> StoreFuture<'a, ()>;

    /// The usual size of a segment.
    fn segment_bytes(&self) -> usize;

    /// How many more bytes it has room for, if it can tell.
    fn free_bytes(&self) -> Option<u64> {
        None
    }

    /// Where a person would find a file.
    fn locate(&self, name: &str) -> String;
}

/// What one sync wrote.
#[derive(Serialize, Deserialize)]
pub(super) struct Frame {
    /// Random, and the same for a whole log. It keeps a frame inside a user's record from passing for one.
    pub(super) salt: u64,
    pub(super) segment: u64,
    /// The segment before this one, and its length.
    pub(super) previous: Option<(u64, usize)>,
    /// The first segment that is still needed.
    pub(super) oldest: u64,
    pub(super) job: u64,
    pub(super) records: Vec<Record>,
}

/// Entries for one stream. They take the place of any that it has above `after`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) stream: ReplicaId,
    /// Whether it is the first of its stream.
    pub(crate) begins: bool,
    pub(crate) fence: Fence,
    pub(crate) after: EntryIndex,
    pub(crate) last: EntryIndex,
    pub(crate) body: ByteBuf,
}

/// More than a frame takes for each record beside its body, and for itself.
pub(super) const OVERHEAD_BYTES: usize = 160;

impl Record {
    /// The most room that it takes in a frame.
    pub(crate) fn most_bytes(&self) -> usize {
        self.body.len() + OVERHEAD_BYTES
    }
}

/// A segment's place in its log.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SegmentName {
    pub(super) salt: u64,
    pub(super) number: u64,
}

impl SegmentName {
    fn parse(file: &str) -> Option<Self> {
        let (salt, number) = file.strip_suffix(".log")?.split_once('-')?;
        let name = Self { salt: u64::from_str_radix(salt, 16).ok()?, number: number.parse().ok()? };
        (name.file() == file).then_some(name)
    }

    pub(super) fn file(self) -> String {
        format!("{:016x}-{:012}.log", self.salt, self.number)
    }

    /// The frame of this segment that `bytes` begin with, and its length.
    fn frame(self, bytes: &[u8]) -> Option<(Frame, usize)> {
        let bytes = codec::frames(bytes).next()?;
        let frame = codec::unframe::<Frame>(FrameKind::Log, bytes).ok()?;
        ((frame.salt, frame.segment) == (self.salt, self.number)).then_some((frame, bytes.len()))
    }

    /// The good frames at the start of the segment, and where each ends.
    pub(super) fn frames(self, bytes: &[u8]) -> Vec<(Frame, usize)> {
        let (mut frames, mut end) = (Vec::new(), 0);
        while let Some((frame, length)) = self.frame(&bytes[end..]) {
            end += length;
            frames.push((frame, end));
        }
        frames
    }

    /// Whether a good frame begins anywhere in `bytes`.
    fn has_frame(self, bytes: &[u8]) -> bool {
        // Checking every place that looks like a header could take quadratic time.
        let salt = codec::encode(&self.salt).unwrap_or_default();
        let is_salted = |at: &usize| {
            let front = &bytes[*at..bytes.len().min(at + codec::HEADER_BYTES + 16)];
            memchr::memmem::find(front, &salt).is_some()
        };
        let mut starts = memchr::memmem::find_iter(bytes, &codec::MAGIC).filter(is_salted);
        starts.any(|at| self.frame(&bytes[at..]).is_some())
    }
}

/// Whether `segment` begins with a frame of one of the next few versions. Any other number there is damage.
fn is_of_later_release(segment: &[u8]) -> bool {
    let later = FrameKind::Log.version() + 1..FrameKind::Log.version() + 8;
    let version = segment.strip_prefix(&codec::MAGIC).and_then(|rest| rest.first_chunk());
    version.is_some_and(|&version| later.contains(&u16::from_le_bytes(version)))
}

pub(super) fn failed(
    disk: &dyn LogDisk,
    verb: &str,
    name: &str,
) -> impl FnOnce(std::io::Error) -> Error + use<> {
    let context = format!("cannot {verb} {}", disk.locate(name));
    |error| Error::new(ErrorKind::Store, explain_io(&error)).within(context)
}

/// The segments in the folder, in order.
pub(super) async fn list(disk: &dyn LogDisk) -> Result<Vec<SegmentName>> {
    let files = disk.names().await.map_err(failed(disk, "list", ""))?;
    let mut names: Vec<_> = files.iter().filter_map(|file| SegmentName::parse(file)).collect();
    names.sort();
    Ok(names)
}

/// A segment that is gone, or that the device cannot read, is as lost as a damaged one.
pub(super) async fn read(disk: &dyn LogDisk, name: SegmentName) -> Result<Vec<u8>> {
    const EIO: i32 = 5;
    match disk.read(&name.file()).await {
        Err(error)
            if error.kind() == std::io::ErrorKind::NotFound
                || error.raw_os_error() == Some(EIO) =>
        {
            fail!(Corrupt, "{} cannot be read: {error}", disk.locate(&name.file()))
        }
        read => read.map_err(failed(disk, "read", &name.file())),
    }
}

/// The segments that are still needed, each with its length and with its frames, less the bodies of
/// their records. It fails if any part of them but a torn tail is bad or missing.
pub(super) async fn survey(
    disk: &dyn LogDisk,
    names: &[SegmentName],
) -> Result<BTreeMap<u64, (usize, Vec<Frame>)>> {
    if let (Some(first), Some(last)) = (names.first(), names.last())
        && first.salt != last.salt
    {
        fail!(Corrupt, "{} is of another log than {}", disk.locate(&first.file()), last.file());
    }
    let mut needed = BTreeMap::new();
    // What the later segments say: the next to read, its length, and the oldest that is needed.
    let mut next: Option<(u64, usize, u64)> = None;
    for &name in names.iter().rev() {
        if next.is_some_and(|(number, ..)| name.number > number) {
            continue;
        } else if next.is_some_and(|(number, ..)| name.number < number) {
            break;
        }
        let bytes = read(disk, name).await?;
        let mut frames = name.frames(&bytes);
        if frames.is_empty() && is_of_later_release(&bytes) {
            fail!(
                Incompatible,
                "{} has a later format than this release reads",
                disk.locate(&name.file())
            );
        }
        frames.retain(|&(_, end)| next.is_none_or(|(_, length, _)| end <= length));
        let end = frames.last().map_or(0, |(_, end)| *end);
        let is_whole = match next {
            Some((_, length, _)) => end == length,
            None => !name.has_frame(&bytes[end..]),
        };
        if !is_whole && !Bug::DamageTakenForTornTail.is_planted() {
            Probe::LogDamaged.hit();
            fail!(Corrupt, "{} is damaged at byte {end}", disk.locate(&name.file()));
        }
        let Some((last, _)) = frames.last() else { continue };
        let oldest = next.map_or(last.oldest, |(.., oldest)| oldest);
        let previous = last.previous.filter(|(number, _)| *number >= oldest);
        let mut frames: Vec<_> = frames.into_iter().map(|(frame, _)| frame).collect();
        for record in frames.iter_mut().flat_map(|frame| &mut frame.records) {
            record.body = ByteBuf::new();
        }
        needed.insert(name.number, (end, frames));
        let Some((number, length)) = previous else { return Ok(needed) };
        next = Some((number, length, oldest));
    }
    match next.zip(names.first()) {
        Some(((number, ..), &name)) => {
            fail!(Corrupt, "{} is missing", disk.locate(&SegmentName { number, ..name }.file()))
        }
        None => Ok(needed),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<super::Frame>("log-1");
    }
}
