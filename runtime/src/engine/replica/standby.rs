//! A replica while it follows: a standby applies committed entries, and a keeper only holds them.

use standfast_replication::{EntryIndex, Fence, Follower, JobRecord, Log, ReplicaId};

use super::{Envelope, Message, ReplicaContext, ReplicaInput, Stop, Worked};
use crate::engine::task::{Entry, Pace, Replayed, Task};

pub(super) struct Standby {
    log: Follower<Entry>,
    /// A joining standby has no place in the log until it is sent an image.
    needs_image: bool,
    /// Who sent the entries. The job record may not have told us yet.
    primary: Option<ReplicaId>,
    told: Option<(Fence, EntryIndex)>,
}

impl Standby {
    pub(super) fn new(cx: &mut ReplicaContext) -> Self {
        let joining = cx.own().joiner(cx.me).is_some();
        let needs_image = joining && !cx.is_keeper;
        let log = Follower::new(cx.fence(), joining);
        let mut standby = Self { log, needs_image, primary: None, told: None };
        standby.greet(false, cx);
        standby
    }

    /// Asks for the log. A joiner waits until it has loaded, as the primary will wait for it.
    pub(super) fn greet(&mut self, loaded: bool, cx: &mut ReplicaContext) {
        self.told = None;
        if !cx.is_primary() && (loaded || !self.needs_image) {
            cx.send(cx.own().primary.replica, Message::Follow);
        }
    }

    pub(super) fn take_record(&mut self, old: &JobRecord, cx: &ReplicaContext) {
        self.log.promise(cx.fence());
        // It may have answered this primary already. If that link broke, its node knew of nobody to tell.
        if old.fence(cx.task) != cx.fence() {
            self.told = None;
        }
    }

    pub(super) fn take(
        &mut self,
        input: ReplicaInput,
        task: Option<&mut Task>,
        cx: &mut ReplicaContext,
    ) -> Result<(), Stop> {
        match input {
            ReplicaInput::Message(Envelope { body: Message::Hail, .. })
            | ReplicaInput::Reconnected(Some(_)) => {
                self.greet(task.is_some(), cx);
            }
            ReplicaInput::Message(Envelope {
                from,
                task: of,
                fence,
                body: Message::Append { append, image },
            }) if of == cx.task && fence.generation == cx.record.generation => {
                let (after, floor) = (append.after, append.floor);
                if self.needs_image {
                    let (Some(task), Some(image)) = (task, image) else { return Ok(()) };
                    if !self.log.accept(fence, append) {
                        return Ok(());
                    }
                    task.set_image(&image, after)?;
                    let has_checkpoint = cx.own().joiner(cx.me).is_some_and(|it| it.from.is_some());
                    if let Some(writer) = &mut cx.writer {
                        writer.begin_at(after, image, has_checkpoint);
                    }
                    self.needs_image = false;
                } else if !self.log.accept(fence, append) {
                    return Ok(());
                }
                self.primary = Some(from);
                if cx.is_keeper {
                    self.log.trim(floor);
                }
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn work(
        &mut self,
        task: Option<&mut Task>,
        cx: &mut ReplicaContext,
        pace: Pace<'_>,
    ) -> Result<Worked, Stop> {
        let mut worked = match self.log.held() {
            Some((fence, _)) => cx.log(fence, self.log.tail()),
            None => Worked::default(),
        };
        let mut caught_up = cx.is_keeper;
        if let Some(task) = task {
            if let Some(entry) = self.log.committed(task.cursor.last().next()) {
                match task.replay(entry, cx.me, pace)? {
                    Replayed::Done => self.log.trim(task.cursor.last()),
                    Replayed::Partly(units) => worked.units = units,
                    Replayed::Starved | Replayed::Diverged => return Err(Stop::diverged()),
                }
            }
            worked.busy = self.log.committed(task.cursor.last().next()).is_some();
            caught_up = !worked.busy;
        }
        // Speaking only when caught up is what bounds a slow standby's lag.
        let synced = |(fence, last)| match &cx.writer {
            Some(writer) => Some((fence, writer.held(fence)?)),
            None => Some((fence, last)),
        };
        let held =
            self.log.held().and_then(synced).filter(|&held| caught_up && self.told != Some(held));
        if let (Some((fence, index)), Some(primary)) = (held, self.primary) {
            self.told = held;
            let held = Envelope { fence, ..cx.envelope(Message::Held(index)) };
            cx.effects.messages.push((primary, held));
        }
        Ok(worked)
    }

    pub(super) fn into_log(self, cx: &ReplicaContext) -> Log<Entry> {
        self.log.promote(cx.own().in_sync.iter().map(|seat| seat.replica), cx.protection().journal)
    }
}
