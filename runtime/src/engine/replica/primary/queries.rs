//! Reads of a key's state. An answer waits for the entry that holds what it saw.

use standfast_replication::EntryIndex;

use super::gate::Committed;
use crate::base::codec::Packet;
use crate::engine::replica::{Notification, ReplicaContext};
use crate::engine::task::Task;

#[derive(Default)]
pub(super) struct Queries {
    unanswered: Vec<(u64, Packet)>,
    answers: Vec<(EntryIndex, Notification)>,
}

impl Queries {
    pub(super) fn ask(&mut self, number: u64, key: Packet) {
        self.unanswered.push((number, key));
    }

    pub(super) fn answer(&mut self, committed: &Committed, task: &Task, cx: &mut ReplicaContext) {
        for (number, key) in self.unanswered.drain(..) {
            let answer = Notification::Answer(number, task.logic.query(&key));
            self.answers.push((task.cursor.last_change(), answer));
        }
        let safe = self.answers.extract_if(.., |(entry, _)| committed.holds(*entry));
        safe.for_each(|(_, answer)| cx.notify(answer));
    }
}
