//! Bringing a new follower up to date while the primary works on.
//!
//! A standby is sent an image, and then the log. Each entry carries one more piece of the rows, so
//! the pieces commit like any other work. A keeper only needs the log since the last checkpoint.

use std::collections::BTreeSet;
use std::sync::Arc;

use standfast_replication::{EntryIndex, Log, ReplicaId};

use crate::base::error::Result;
use crate::dataflow::state::Scan;
use crate::engine::replica::{Message, ReplicaContext};
use crate::engine::task::{Entry, Image, Piece, Task};

const MOST_EMPTY_PIECES: usize = 16;

struct Join {
    follower: ReplicaId,
    /// Kept until the follower is known to have it.
    image: Option<Arc<Image>>,
    /// One for each table.
    scans: Vec<Scan>,
    /// The follower is in sync once it holds this entry, and the entry is committed.
    last_entry: EntryIndex,
}

/// Followers join one at a time.
#[derive(Default)]
pub(super) struct Joining {
    hailed: BTreeSet<ReplicaId>,
    ready: BTreeSet<ReplicaId>,
    current: Option<Join>,
    /// These are in sync, and the job record has yet to list them.
    joined: Vec<ReplicaId>,
}

impl Joining {
    pub(super) fn take_record(&mut self, cx: &mut ReplicaContext) {
        let joiners: BTreeSet<_> =
            cx.own().joining.iter().map(|joiner| joiner.seat.replica).collect();
        for &joiner in joiners.difference(&self.hailed) {
            cx.send(joiner, Message::Hail);
        }
        self.ready.retain(|ready| joiners.contains(ready));
        self.current.take_if(|join| !joiners.contains(&join.follower));
        self.joined.retain(|joined| joiners.contains(joined));
        self.hailed = joiners;
    }

    pub(super) fn note_ready(&mut self, follower: ReplicaId) {
        if self.hailed.contains(&follower) {
            self.ready.insert(follower);
        }
    }

    /// Whether a join could begin, if the open entry were sealed.
    pub(super) fn is_due(&self) -> bool {
        self.current.is_none() && !self.ready.is_empty()
    }

    /// Begins the next join. The task must be between entries.
    pub(super) fn begin(
        &mut self,
        task: &mut Task,
        log: &mut Log<Entry>,
        cx: &ReplicaContext,
    ) -> Result<()> {
        let Some(joiner) = self.ready.pop_first().and_then(|ready| cx.own().joiner(ready)) else {
            return Ok(());
        };
        let follower = joiner.seat.replica;
        let mut join =
            Join { follower, image: None, scans: Vec::new(), last_entry: task.cursor.last() };
        if cx.own().joiners_spec().protection().has_keepers() {
            log.wait_for(follower, log.floor());
        } else {
            let since = joiner.from.unwrap_or_default();
            task.logic.each_table(|table| join.scans.push(table.begin_copy(since)));
            join.image = Some(Arc::new(task.image()?));
            log.wait_for(follower, task.cursor.last());
        }
        self.current = Some(join);
        Ok(())
    }

    /// Whether rows remain to be sent. Until then the joiner cannot compute, and needs deltas.
    pub(super) fn is_copying(&self) -> bool {
        self.current.as_ref().is_some_and(|join| !join.scans.iter().all(Scan::is_done))
    }

    /// The piece for the entry that is about to be sealed.
    pub(super) fn next_piece(&mut self, task: &mut Task, most_rows: usize) -> Option<Piece> {
        let join = self.current.as_mut()?;
        // Each entry waits for a follower, so one is not spent on every table that has nothing to send.
        for _ in 0..MOST_EMPTY_PIECES {
            let (index, scan) =
                join.scans.iter_mut().enumerate().find(|(_, scan)| !scan.is_done())?;
            join.last_entry = task.cursor.last().next();
            if let Some(rows) = task.logic.table(index)?.copy(scan, most_rows) {
                return Some(Piece { to: join.follower, rows });
            }
        }
        None
    }

    pub(super) fn image_for(&self, follower: ReplicaId) -> Option<Arc<Image>> {
        self.current.as_ref().filter(|join| join.follower == follower)?.image.clone()
    }

    /// The followers that may now be listed.
    pub(super) fn joined(&mut self, log: &Log<Entry>) -> Vec<ReplicaId> {
        let copying = self.is_copying();
        let is_done = |join: &mut Join| {
            let Some(held) = log.held_by(join.follower) else { return false };
            join.image = None;
            !copying && held.min(log.commit()) >= join.last_entry
        };
        self.joined.extend(self.current.take_if(is_done).map(|join| join.follower));
        self.joined.clone()
    }
}
