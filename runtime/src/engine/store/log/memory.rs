//! A log in memory, for the fuzzer and for tests.

use std::collections::BTreeMap;
use std::future::ready;
use std::io::ErrorKind::NotFound;
use std::sync::Arc;

use futures::executor::block_on;
use parking_lot::Mutex;

use super::super::StoreFuture;
use super::segments::{Frame, SegmentName};
use super::{LogDisk, NodeLog};
use crate::base::codec::{self, FrameKind};

type Contents = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Default)]
struct MemoryDisk(Arc<Mutex<Contents>>);

impl MemoryDisk {
    fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Contents) -> Option<T>,
    ) -> StoreFuture<'_, T> {
        Box::pin(ready(work(&mut self.0.lock()).ok_or(NotFound.into())))
    }
}

impl LogDisk for MemoryDisk {
    fn names(&self) -> StoreFuture<'_, Vec<String>> {
        self.with(|files| Some(files.keys().cloned().collect()))
    }

    fn read<'a>(&'a self, name: &'a str) -> StoreFuture<'a, Vec<u8>> {
        self.with(|files| files.get(name).cloned())
    }

    fn create<'a>(&'a self, name: &'a str, bytes: usize) -> StoreFuture<'a, ()> {
        self.with(|files| files.insert(name.to_owned(), vec![0; bytes]).is_none().then_some(()))
    }

    fn write<'a>(&'a self, name: &'a str, offset: usize, bytes: Vec<u8>) -> StoreFuture<'a, ()> {
        self.with(|files| {
            files
                .get_mut(name)?
                .get_mut(offset..offset + bytes.len())
                .map(|it| it.copy_from_slice(&bytes))
        })
    }

    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> StoreFuture<'a, ()> {
        self.with(|files| files.remove(from).map(|file| drop(files.insert(to.to_owned(), file))))
    }

    fn remove<'a>(&'a self, name: &'a str) -> StoreFuture<'a, ()> {
        self.with(|files| files.remove(name).map(drop))
    }

    fn segment_bytes(&self) -> usize {
        800
    }

    fn locate(&self, name: &str) -> String {
        name.to_owned()
    }
}

/// Opens logs that are made of `bytes`, and reads their streams: one with the bytes as they are, and one
/// with good checksums around the frames that they stand for.
pub(crate) fn read_any(bytes: &[u8]) {
    let frames = codec::decode::<Vec<Frame>>(bytes).unwrap_or_default();
    let (raw, framed) = (MemoryDisk::default(), MemoryDisk::default());
    raw.0.lock().insert(SegmentName { salt: 0, number: 1 }.file(), bytes.to_vec());
    for frame in frames {
        let file = SegmentName { salt: frame.salt, number: frame.segment }.file();
        framed
            .0
            .lock()
            .entry(file)
            .or_default()
            .extend(codec::frame(FrameKind::Log, &frame).unwrap_or_default());
    }
    for log in [raw, framed].into_iter().filter_map(|disk| block_on(NodeLog::open(disk, 0)).ok()) {
        for (&stream, &(fence, _)) in &log.found.streams {
            let _ = block_on(log.recover((log.found.job, stream), fence, |_| Ok(())));
        }
    }
}

#[cfg(test)]
mod tests {
    use standfast_replication::{EntryIndex, Epoch, Fence, JobRecord, ReplicaId};

    use super::super::Record;
    use super::*;

    const JOB: u64 = 7;
    const STREAM: ReplicaId = ReplicaId(1);

    fn open(disk: &MemoryDisk) -> NodeLog {
        block_on(NodeLog::open(disk.clone(), u64::MAX / 3)).unwrap()
    }

    fn append(log: &NodeLog, epoch: u64, entry: u64) -> bool {
        let fence = Fence { epoch: Epoch(epoch), ..Fence::default() };
        let (after, last, body) =
            (EntryIndex(entry - 1), EntryIndex(entry), vec![entry as u8; 8].into());
        block_on(
            log.append(JOB, Record { stream: STREAM, begins: false, fence, after, last, body }),
        )
        .unwrap()
    }

    fn entries(log: &NodeLog, epoch: u64) -> Vec<u64> {
        let (mut found, fence) = (Vec::new(), Fence { epoch: Epoch(epoch), ..Fence::default() });
        let take = |record: Record| {
            assert_eq!(*record.body, [record.last.0 as u8; 8]);
            found.push(record.last.0);
            Ok(())
        };
        assert!(block_on(log.recover((JOB, STREAM), fence, take)).unwrap());
        found
    }

    /// Entries 1 to 20, of which a checkpoint has the first 14. Some segments are in their second use.
    fn used() -> MemoryDisk {
        let disk = MemoryDisk::default();
        let log = open(&disk);
        for entry in 1..=20 {
            assert!(append(&log, 1, entry));
            log.cover(STREAM, EntryIndex(entry.saturating_sub(6)));
        }
        assert!(disk.0.lock().len() < log.files.try_lock().unwrap().last_number as usize);
        disk
    }

    #[test]
    fn with_any_byte_changed_it_is_whole_or_lacks_only_its_last_frame_or_is_called_damaged() {
        let (files, mut outcomes) = (used().0.lock().clone(), [0; 3]);
        for (name, at) in
            files.iter().flat_map(|(name, bytes)| (0..bytes.len()).map(move |at| (name, at)))
        {
            let disk = MemoryDisk(Arc::new(Mutex::new(files.clone())));
            disk.0.lock().get_mut(name).unwrap()[at] ^= 0x10;
            let log = open(&disk);
            let found = entries(&log, 1);
            let outcome = match log.damage {
                Some(_) => usize::from(found.is_empty()) + 1,
                None if found.ends_with(&[15, 16, 17, 18, 19, 20]) => 0,
                None if found.ends_with(&[15, 16, 17, 18, 19]) => 1,
                None => panic!("byte {at} of {name} left {found:?}"),
            };
            outcomes[outcome] += 1;
        }
        // A frame has under 200 bytes.
        assert!(
            outcomes[0] > 0 && (1..200).contains(&outcomes[1]) && outcomes[2] > 500,
            "{outcomes:?}"
        );
    }

    #[test]
    fn frames_with_good_checksums_and_any_content_are_read_without_a_panic() {
        let disk = used();
        let names = block_on(super::super::segments::list(&disk)).unwrap();
        let frames = names.iter().flat_map(|name| name.frames(&disk.0.lock()[&name.file()]));
        let whole = codec::encode(&Vec::from_iter(frames.map(|(frame, _)| frame))).unwrap();
        let (mut random, mut well_formed) = (fastrand::Rng::with_seed(1), 0);
        let numbers = Vec::from_iter((0..whole.len()).filter(|&at| whole[at] < 32));
        for _ in 0..500 {
            let mut bytes = whole.clone();
            for _ in 0..random.usize(1..6) {
                bytes[numbers[random.usize(..numbers.len())]] = random.u8(..32);
            }
            well_formed += usize::from(codec::decode::<Vec<Frame>>(&bytes).is_ok());
            read_any(&bytes);
        }
        assert!(well_formed > 100, "{well_formed}");
    }

    #[test]
    fn a_segment_that_is_missing_is_named_and_the_others_are_put_aside() {
        let disk = used();
        let name = disk.0.lock().keys().rev().nth(1).unwrap().clone();
        disk.0.lock().remove(&name);
        let left = disk.0.lock().len();
        let log = open(&disk);
        assert_eq!(
            log.check_has(JOB, STREAM).unwrap_err().to_string(),
            format!("{name} is missing")
        );
        assert!(append(&log, 1, 1));
        assert_eq!(disk.0.lock().keys().filter(|name| name.ends_with(".aside")).count(), left);
        assert_eq!(entries(&open(&disk), 1), [1]);
    }

    #[test]
    fn it_frees_its_segments_without_a_new_one() {
        let disk = MemoryDisk::default();
        let log = open(&disk);
        for entry in 1..=20 {
            append(&log, 1, entry);
        }
        let names = Vec::from_iter(disk.0.lock().keys().cloned());
        let log = open(&disk);
        log.cover(STREAM, EntryIndex(20));
        let mut files = log.files.try_lock().unwrap();
        block_on(log.make_room(&mut files));
        assert!(disk.0.lock().keys().eq(&names) && names.len() > 2);
        assert_eq!(files.spares.len(), names.len() - 1);
        disk.0.lock().retain(|name, _| Some(name) == names.last());
        assert_eq!(entries(&open(&disk), 1).last(), Some(&20));
    }

    #[test]
    fn an_earlier_primary_is_shut_out_once_its_successor_has_read() {
        let disk = used();
        let log = open(&disk);
        assert_eq!(entries(&log, 2).last(), Some(&20));
        assert!(!append(&log, 1, 21) && append(&log, 2, 21));
        assert!(!append(&open(&disk), 1, 22));
    }

    #[test]
    fn a_stream_that_was_given_up_takes_no_more_records() {
        let log = open(&used());
        log.take_record(
            JOB,
            &JobRecord { revision: 1, last_replica: STREAM, ..JobRecord::default() },
        );
        assert!(!append(&log, 1, 21));
    }

    #[test]
    fn a_write_that_has_failed_is_never_tried_again() {
        let disk = MemoryDisk::default();
        let log = open(&disk);
        append(&log, 1, 1);
        let record = || Record {
            stream: STREAM,
            begins: false,
            fence: Fence { epoch: Epoch(1), ..Fence::default() },
            after: EntryIndex(1),
            last: EntryIndex(1),
            body: Default::default(),
        };
        let files = std::mem::take(&mut *disk.0.lock());
        assert!(block_on(log.append(JOB, record())).is_err());
        *disk.0.lock() = files;
        assert!(block_on(log.append(JOB, record())).is_err() && log.is_broken());
    }
}
