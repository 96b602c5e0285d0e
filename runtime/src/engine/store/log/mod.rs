//! A node's log: the journals of all its replicas, on its own disk.
//!
//! Each journal is a *stream* of records. Whoever has the turn writes all records that wait, of any
//! stream, as one frame with one sync.

mod files;
mod logged;
mod memory;
mod segments;
mod streams;

use futures::channel::oneshot;
use futures::future::{Either, select};
use parking_lot::Mutex;
use standfast_replication::{EntryIndex, Fence, HostDisk, JobRecord, Probe, ReplicaId, Term};

use self::files::{Files, Trouble};
pub use self::logged::with_log;
pub(crate) use self::memory::read_any;
pub use self::segments::LogDisk;
pub(crate) use self::segments::Record;
use self::segments::failed;
use self::streams::Streams;
use crate::base::error::{Error, ErrorKind, Result, fail};

#[derive(Default)]
struct State {
    job: u64,
    /// Whether the files hold the frames of an earlier job.
    has_changed_job: bool,
    streams: Streams,
    /// The last job record that the streams were compared with.
    seen: (Term, u64),
    queue: Vec<(Record, oneshot::Sender<Result<()>>)>,
    /// How many syncs have begun, and whether the last is under way.
    syncs: (u64, bool),
    free_bytes: Option<u64>,
    lacks_segment: Option<Error>,
    broken: Option<Error>,
}

impl State {
    fn serve(&mut self, job: u64) {
        if self.job != job {
            (self.job, self.has_changed_job, self.streams) = (job, true, Streams::default());
        }
    }
}

/// Reads the log on `disk` without changing it. Returns how many of its segments are in use.
#[cfg(feature = "cli")]
pub(crate) async fn verify_log(disk: &dyn LogDisk) -> Result<usize> {
    Ok(segments::survey(disk, &segments::list(disk).await?).await?.len())
}

/// See the module.
pub struct NodeLog {
    disk: Box<dyn LogDisk>,
    /// What it held when it was opened.
    found: HostDisk,
    /// Why it was opened as empty, if it was damaged.
    damage: Option<Error>,
    state: Mutex<State>,
    /// Whoever holds this has the turn.
    files: futures::lock::Mutex<Files>,
}

impl std::fmt::Debug for NodeLog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.locate())
    }
}

impl NodeLog {
    /// Opens the log on `disk`. One that is damaged counts as empty, and its files are put aside
    /// when the first record is written. `salt` must be random.
    pub async fn open(disk: impl LogDisk, salt: u64) -> Result<Self> {
        let (disk, mut state): (Box<dyn LogDisk>, _) = (Box::new(disk), State::default());
        let names = segments::list(&*disk).await?;
        let (mut files, mut damage) = (Files { salt, ..Files::default() }, None);
        match (segments::survey(&*disk, &names).await, names.last()) {
            (Ok(needed), Some(last)) => {
                (files.salt, files.last_number) = (last.salt, last.number);
                files.spares =
                    names.iter().copied().filter(|it| !needed.contains_key(&it.number)).collect();
                for (number, (length, frames)) in needed {
                    files.lengths.insert(number, length);
                    for frame in frames {
                        state.job = frame.job;
                        for record in &frame.records {
                            state.streams.add(record, number);
                        }
                    }
                }
            }
            (Ok(_), None) => {}
            (Err(error), _) if error.kind() == ErrorKind::Corrupt => {
                tracing::warn!(%error, "this node's journal is damaged, and counts as lost");
                (files.foreign, damage) = (names.clone(), Some(error));
            }
            (Err(error), _) => return Err(error),
        }
        // The last frame may have been read from memory. If its sync failed, only a new write reaches the disk.
        if let Some((&last, &length)) = files.lengths.last_key_value() {
            let (mut bytes, file) =
                (segments::read(&*disk, files.name(last)).await?, files.name(last).file());
            bytes.truncate(length);
            disk.write(&file, 0, bytes).await.map_err(failed(&*disk, "sync", &file))?;
        }
        let found = HostDisk { node: String::new(), job: state.job, streams: state.streams.ends() };
        Ok(Self { disk, found, damage, state: Mutex::new(state), files: files.into() })
    }

    pub(crate) fn locate(&self) -> String {
        self.disk.locate("")
    }

    /// What it held when the node of this name started.
    pub(crate) fn found(&self, node: &str) -> HostDisk {
        HostDisk { node: node.to_owned(), ..self.found.clone() }
    }

    /// Fails unless it has had `stream` since it was opened.
    pub(crate) fn check_has(&self, job: u64, stream: ReplicaId) -> Result<()> {
        let state = self.state.lock();
        match &self.damage {
            _ if state.job == job && !state.streams.segments_of(stream).is_empty() => Ok(()),
            Some(damage) => Err(damage.clone()),
            None => fail!(Corrupt, "the journal in {} is missing", self.locate()),
        }
    }

    /// Whether no record of the job has given `stream` up.
    pub(crate) fn is_wanted(&self, (job, stream): (u64, ReplicaId), fence: Fence) -> bool {
        let state = self.state.lock();
        state.job != job || state.streams.is_wanted(stream, fence)
    }

    /// The room on its disk after the last write, less what the next segment takes.
    pub(crate) fn free_bytes(&self) -> Option<u64> {
        self.state.lock().free_bytes
    }

    /// Why it takes no record, if it takes none.
    pub(crate) fn trouble(&self) -> Option<Error> {
        let state = self.state.lock();
        state.broken.clone().or_else(|| state.lacks_segment.clone())
    }

    /// Whether it will never take a record again.
    pub(crate) fn is_broken(&self) -> bool {
        self.state.lock().broken.is_some()
    }

    /// Stops it for good, as it has lost what it held.
    pub(crate) fn condemn(&self, error: &Error) {
        self.state.lock().broken.get_or_insert_with(|| error.clone());
    }

    /// The number of the sync that is under way, if one is.
    pub(crate) fn sync_under_way(&self) -> Option<u64> {
        let (number, is_under_way) = self.state.lock().syncs;
        is_under_way.then_some(number)
    }

    /// Frees what it can on a disk that was full, and sees whether that has room again.
    pub(crate) async fn try_again(&self) {
        let mut files = self.files.lock().await;
        self.make_room(&mut files).await;
        let created = files.create(&*self.disk, 0).await;
        self.state.lock().lacks_segment = created.map(|name| files.spares.push(name)).err();
    }

    /// Frees the segments that no stream needs. That takes a frame which says so, but no new segment.
    async fn make_room(&self, files: &mut Files) {
        let (job, oldest, is_usable) = {
            let state = self.state.lock();
            (state.job, state.streams.oldest(), state.broken.is_none() && !state.has_changed_job)
        };
        if is_usable
            && files.has_needless(oldest)
            && let Ok(oldest) = self.note(files.add(&*self.disk, job, Vec::new(), oldest).await)
        {
            files.free(&*self.disk, oldest).await;
        }
    }

    /// A checkpoint has the entries of `stream` up to `entry`.
    pub(crate) fn cover(&self, stream: ReplicaId, entry: EntryIndex) {
        self.state.lock().streams.cover(stream, entry);
    }

    /// Lets go of the streams that `record` has given up.
    pub(crate) fn take_record(&self, job: u64, record: &JobRecord) {
        let mut state = self.state.lock();
        if state.job == job && state.seen < (record.term, record.revision) {
            state.seen = (record.term, record.revision);
            state.streams.retain(record);
        }
    }

    /// Writes and syncs `record`. Returns false if a later primary has its stream. It may be retried.
    pub(crate) async fn append(&self, job: u64, record: Record) -> Result<bool> {
        let (synced, mut outcome) = oneshot::channel();
        {
            let mut state = self.state.lock();
            state.serve(job);
            if !state.streams.promise(record.stream, record.fence, record.begins) {
                Probe::JournalFenced.hit();
                return Ok(false);
            }
            state.queue.push((record, synced));
        }
        loop {
            match select(&mut outcome, self.files.lock()).await {
                Either::Left((outcome, _)) => {
                    let dropped =
                        |_| Error::new(ErrorKind::Store, "a write of the journal was given up");
                    return outcome.map_err(dropped)?.map(|()| true);
                }
                Either::Right((mut files, _)) => self.write_queued(&mut files).await,
            }
        }
    }

    async fn write_queued(&self, files: &mut Files) {
        if self.state.lock().lacks_segment.is_some() {
            self.make_room(files).await;
        }
        let (job, oldest, queued, broken) = {
            let mut state = self.state.lock();
            if state.queue.is_empty() {
                return;
            }
            if std::mem::take(&mut state.has_changed_job) {
                files.disown();
            }
            state.syncs = (state.syncs.0 + 1, true);
            (
                state.job,
                state.streams.oldest(),
                std::mem::take(&mut state.queue),
                state.broken.clone(),
            )
        };
        let (records, waiters): (Vec<_>, Vec<_>) = queued.into_iter().unzip();
        if records.len() > 1 {
            Probe::SyncShared.hit();
        }
        let added = match broken {
            Some(error) => Err(Trouble::Broken(error)),
            None => files.add(&*self.disk, job, records, oldest).await,
        };
        let outcome = self.note(added);
        for waiter in waiters {
            let _ = waiter.send(outcome.clone().map(drop));
        }
        if let Ok(oldest) = outcome {
            files.free(&*self.disk, oldest).await;
        }
    }

    /// Takes in how a write went. Returns the first segment that is still needed.
    fn note(&self, added: Result<segments::Frame, Trouble>) -> Result<u64> {
        let free_bytes = self
            .disk
            .free_bytes()
            .map(|free| free.saturating_sub(self.disk.segment_bytes() as u64));
        let mut state = self.state.lock();
        (state.syncs.1, state.lacks_segment) = (false, None);
        state.free_bytes = free_bytes;
        match added {
            Ok(frame) => {
                for record in &frame.records {
                    state.streams.add(record, frame.segment);
                }
                Ok(frame.oldest)
            }
            Err(Trouble::NoSegment(error)) => Err(state.lacks_segment.insert(error).clone()),
            Err(Trouble::Broken(error)) => Err(state.broken.insert(error).clone()),
        }
    }

    /// Shuts out the primaries below `fence`, and hands `take` the records of `stream` in order.
    /// Returns false if a later primary has done so already.
    pub(crate) async fn recover(
        &self,
        (job, stream): (u64, ReplicaId),
        fence: Fence,
        mut take: impl FnMut(Record) -> Result<()>,
    ) -> Result<bool> {
        let mut files = self.files.lock().await;
        {
            let mut state = self.state.lock();
            state.serve(job);
            if !state.streams.promise(stream, fence, false) {
                return Ok(false);
            }
        }
        // What waits was taken before the promise, and its writer will be told that it is synced.
        self.write_queued(&mut files).await;
        let numbers = self.state.lock().streams.segments_of(stream);
        let segments =
            numbers.iter().filter_map(|it| Some((files.name(*it), *files.lengths.get(it)?)));
        let segments: Vec<_> = segments.collect();
        drop(files);
        for (name, length) in segments {
            let bytes = segments::read(&*self.disk, name).await?;
            let frames = name.frames(bytes.get(..length).unwrap_or_default());
            if frames.last().is_none_or(|(_, end)| *end != length) {
                fail!(Corrupt, "{} is damaged", self.disk.locate(&name.file()));
            }
            for record in frames.into_iter().flat_map(|(frame, _)| frame.records) {
                if record.stream == stream {
                    take(record)?;
                }
            }
        }
        Ok(true)
    }
}
