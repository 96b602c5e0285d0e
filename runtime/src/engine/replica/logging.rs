//! A replica's stream in its node's log: writing it, and reading it back.
//!
//! A primary and its standbys each write their own, side by side. A standby says that it holds an entry
//! only once that is synced.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use standfast_replication::{
    Backoff, Bug, Cause, Entries, EntryIndex, Fence, JournalPlace, ReplicaId, Time,
};

use super::{Notification, ReplicaContext, Returned, Stop};
use crate::base::codec;
use crate::base::error::{ErrorKind, Result};
use crate::engine::store::{LogRecord, NodeLog};
use crate::engine::task::{CutMark, Entry, Image, Task};

/// So many entries that change nothing are held back, at the most.
const MOST_UNWRITTEN: usize = 256;

/// What a record of the log holds.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Body {
    /// For a standby that joins: where it starts. The flag says that it has the rows of a checkpoint too.
    pub(super) image: Option<(Arc<Image>, bool)>,
    pub(super) entries: Vec<Entry>,
}

/// Consecutive entries of one stream.
#[derive(Clone, Default)]
pub(super) struct Stretch {
    /// The entry before the first.
    pub(super) after: EntryIndex,
    pub(super) body: Body,
}

impl Stretch {
    pub(super) fn last(&self) -> EntryIndex {
        EntryIndex(self.after.0 + self.body.entries.len() as u64)
    }

    /// Makes `last` its end, and drops what came after that.
    fn rewind(&mut self, last: EntryIndex) {
        if (self.after..=self.last()).contains(&last) {
            self.body.entries.truncate((last.0 - self.after.0) as usize);
        } else {
            *self = Self { after: last, body: Body::default() };
        }
    }

    /// Reads a stream, and shuts out the primaries below `fence`. Returns it with its size, unless
    /// a later primary has it.
    pub(super) async fn recover(
        log: &NodeLog,
        stream: (u64, ReplicaId),
        fence: Fence,
    ) -> Result<Option<(Self, usize)>> {
        let (mut all, mut bytes) = (Self::default(), 0);
        let take = |record: LogRecord| {
            let Body { image, entries } = codec::decode(&record.body)?;
            if record.begins {
                all = Self { after: record.after, body: Body { image, entries: Vec::new() } };
            }
            all.rewind(record.after);
            all.body.entries.extend(entries);
            bytes += record.most_bytes();
            Ok(())
        };
        Ok(log.recover(stream, fence, take).await?.then_some((all, bytes)))
    }
}

pub(super) struct LogWriter {
    log: Arc<NodeLog>,
    stream: ReplicaId,
    /// Whether the stream has yet to get its first record.
    begins: bool,
    /// The primary whose entries it takes.
    fence: Option<Fence>,
    unwritten: Stretch,
    /// Whether anyone has to wait for those.
    is_due: bool,
    /// What is being written, or is to be tried again.
    writing: Option<(Fence, Stretch)>,
    is_calling: bool,
    retry: Backoff,
    held: Option<(Fence, EntryIndex)>,
    /// The task's last two cuts, each with `uncovered_bytes` as it was then. The next checkpoint can
    /// begin before the last is heard to be complete.
    cuts: [(CutMark, usize); 2],
    /// The size of what it has written that no checkpoint is known to have.
    pub(super) uncovered_bytes: usize,
    /// The room on the disk after the last write, if it can tell.
    pub(super) free_bytes: Option<u64>,
}

impl LogWriter {
    /// The writer of this replica, if it has to write.
    pub(super) fn new(cx: &ReplicaContext) -> Option<Self> {
        let (log, own) = (cx.deployment.store.log()?.clone(), cx.own());
        let listed = own.copies.iter().find(|copy| copy.writer.replica == cx.me);
        let is_follower_with_disk =
            own.is_on_disks() && cx.record.journals == JournalPlace::HostDisks;
        let stream = listed.map(|copy| copy.stream).or(is_follower_with_disk.then_some(cx.me))?;
        Some(Self {
            log,
            stream,
            begins: stream == cx.me,
            fence: None,
            unwritten: Stretch::default(),
            is_due: false,
            writing: None,
            is_calling: false,
            retry: Backoff::default(),
            held: None,
            cuts: Default::default(),
            uncovered_bytes: 0,
            free_bytes: None,
        })
    }

    pub(super) fn log(&self) -> &NodeLog {
        &self.log
    }

    /// `task` has been loaded from a stream of so many bytes.
    pub(super) fn resume(&mut self, task: &Task, bytes: usize) {
        (self.cuts[1], self.uncovered_bytes) = ((task.cursor.cut().clone(), 0), bytes);
    }

    /// A standby that joins starts from `image`, which stands after the entry `after`.
    pub(super) fn begin_at(&mut self, after: EntryIndex, image: Arc<Image>, has_checkpoint: bool) {
        self.unwritten = Stretch {
            after,
            body: Body { image: Some((image, has_checkpoint)), entries: Vec::new() },
        };
    }

    /// Takes what is new among the entries of the primary that has `fence`. Those up to `commit` are
    /// the same under any primary.
    pub(super) fn follow(
        &mut self,
        fence: Fence,
        (entries, commit): (&Entries<Entry>, EntryIndex),
        me: ReplicaId,
    ) {
        if self.fence.replace(fence) != Some(fence) {
            self.unwritten.rewind(commit);
            self.is_due = true;
        }
        while let Some(entry) = entries.get(self.unwritten.last().next()) {
            self.is_due |= !entry.is_void() || self.unwritten.body.entries.len() >= MOST_UNWRITTEN;
            self.unwritten.body.entries.push(entry.for_journal(Some(me)));
        }
    }

    /// The last entry under `fence` that nobody has to wait for any more.
    pub(super) fn held(&self, fence: Fence) -> Option<EntryIndex> {
        let is_settled =
            (!self.is_due && self.writing.is_none()) || Bug::AnswerBeforeSync.is_planted();
        match self.held.filter(|(its, _)| *its == fence) {
            Some(_) if is_settled && self.fence == Some(fence) => Some(self.unwritten.last()),
            held => held.map(|(_, entry)| entry),
        }
    }

    /// Starts the write that is due. Returns when to call again at the latest.
    pub(super) fn write(&mut self, cx: &mut ReplicaContext) -> Option<Time> {
        if let Some(fence) = self.fence.filter(|_| self.is_due && self.writing.is_none()) {
            let next = Stretch { after: self.unwritten.last(), body: Body::default() };
            (self.writing, self.is_due) =
                (Some((fence, std::mem::replace(&mut self.unwritten, next))), false);
        }
        let writing =
            self.writing.as_ref().filter(|_| !self.is_calling && self.retry.is_over(cx.now));
        let Some((fence, stretch)) = writing.cloned() else { return self.retry.deadline(cx.now) };
        self.is_calling = true;
        let (log, job, stream, begins) =
            (self.log.clone(), cx.deployment.job, self.stream, self.begins);
        let checks = cx.config().checks_stored_values();
        let append = async move {
            stretch.body.entries.iter().filter(|_| checks).try_for_each(Entry::check_round_trip)?;
            let body = codec::encode(&stretch.body)?;
            let (after, last) = (stretch.after, stretch.last());
            let record = LogRecord { stream, begins, fence, after, last, body: body.into() };
            let bytes = record.most_bytes();
            Ok(log.append(job, record).await?.then_some(bytes))
        };
        cx.call_urgently(async { Returned::Logged(append.await) });
        None
    }

    /// Takes a write's outcome, which is `None` if a later primary has the stream.
    pub(super) fn written(
        &mut self,
        outcome: Result<Option<usize>>,
        cx: &mut ReplicaContext,
    ) -> Result<(), Stop> {
        self.is_calling = false;
        // In a cluster the node says that its disk ails, and its replicas are moved.
        let is_hopeless = self.log.is_broken() && cx.record.journals == JournalPlace::OneDisk;
        match outcome {
            Ok(Some(bytes)) => {
                self.held = self.writing.take().map(|(fence, stretch)| (fence, stretch.last()));
                (self.begins, self.retry) = (false, Backoff::default());
                self.uncovered_bytes += bytes;
                self.free_bytes = self.log.free_bytes();
            }
            Ok(None) => return Err(Stop::Crash(Cause::Killed)),
            Err(error) if error.kind() != ErrorKind::Encoding && !is_hopeless => {
                self.retry.fail(cx.now);
                cx.notify(Notification::Retrying(error.to_string()));
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    /// Frees what the latest checkpoint has.
    pub(super) fn cover(&mut self, task: &Task, cx: &ReplicaContext) {
        let cut = task.cursor.cut();
        if self.cuts[1].0.id != cut.id {
            self.cuts.swap(0, 1);
            self.cuts[1] = (cut.clone(), self.uncovered_bytes);
        }
        let is_complete = |(cut, _): &&(CutMark, usize)| Some(cut.id) <= cx.record.latest_own();
        if let Some(&(ref cut, bytes @ 1..)) = self.cuts.iter().rfind(is_complete) {
            self.log.cover(self.stream, cut.entry);
            self.uncovered_bytes -= bytes;
            for (_, then) in &mut self.cuts {
                *then = then.saturating_sub(bytes);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<super::Body>("log-record-1");
    }
}
