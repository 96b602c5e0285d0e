//! The dead letters that nobody waited for. They are kept whole, so that they can be tried again.

use serde::{Deserialize, Serialize};

use super::mail::{Address, Message, Order};
use crate::base::codec::{self, Encoded};
use crate::base::data::{KEY_GROUPS, Part};
use crate::base::event::DeadLetter;
use crate::base::time::Timestamp;
use crate::dataflow::state::{AnyTable, ByKey, Table};

/// Of one key group. Past this its oldest letters go, though never the newest.
const MOST_BYTES: u64 = 256 << 10;

/// What failed.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Failed {
    Message(Address, Message),
    Transaction(Order),
    Record(Address, Encoded),
}

impl Failed {
    fn group(&self) -> usize {
        match self {
            Self::Message(to, _) | Self::Record(to, _) => to.group(),
            Self::Transaction(order) => {
                order.instances.first().map_or(0, |it| it.0.address.group())
            }
        }
    }

    pub(super) fn describe(&self, operator: String, cause: String) -> DeadLetter {
        let (position, body) = match self {
            Self::Message(to, it) => (format!("the message `{}` to {to}", it.name), &it.body),
            Self::Transaction(Order { message: it, .. }) => {
                (format!("the transaction `{}`", it.name), &it.body)
            }
            Self::Record(of, record) => {
                (format!("a record that a transaction emitted for {of}"), record)
            }
        };
        DeadLetter { operator, position, record: body.preview(), cause }
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    failed: Failed,
    cause: String,
    time: Timestamp,
}

impl Entry {
    fn bytes(&self) -> u64 {
        (size_of::<Self>() + codec::heap_bytes(self)) as u64
    }
}

/// A dead letter as it is listed.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct KeptLetter {
    /// No other of its actor has had this. It also names its key group.
    pub(crate) id: u64,
    pub(crate) time: Timestamp,
    pub(crate) letter: DeadLetter,
}

impl KeptLetter {
    pub(crate) fn group_of(id: u64) -> usize {
        id as usize % KEY_GROUPS
    }
}

/// The ids that a key group has in use, and what those letters weigh.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Extent {
    first: u64,
    end: u64,
    bytes: u64,
}

pub(super) struct DeadLetters {
    entries: Table<u64, Entry, ByKey>,
    extents: Table<u64, Extent, ByKey>,
}

impl DeadLetters {
    pub(super) fn new() -> Self {
        Self {
            entries: Table::by_key("#dead-letters", |&id| KeptLetter::group_of(id)),
            extents: Table::by_key("#dead-letter-ids", |&group| group as usize),
        }
    }

    pub(super) fn tables(&mut self) -> [&mut dyn AnyTable; 2] {
        [&mut self.entries, &mut self.extents]
    }

    pub(super) fn keep(&mut self, failed: Failed, cause: String, time: Timestamp) {
        let (group, entry) = (failed.group() as u64, Entry { failed, cause, time });
        let empty = Extent { first: group, end: group, bytes: 0 };
        let mut extent = self.extents.load(&group).copied().unwrap_or(empty);
        while extent.first < extent.end && extent.bytes + entry.bytes() > MOST_BYTES {
            let oldest = self.entries.remove(&extent.first).map_or(0, |it| it.bytes());
            extent.bytes = extent.bytes.saturating_sub(oldest);
            extent.first += KEY_GROUPS as u64;
        }
        extent.bytes += entry.bytes();
        self.entries.insert(&extent.end, entry);
        extent.end += KEY_GROUPS as u64;
        self.extents.insert(&group, extent);
    }

    pub(super) fn take(&mut self, id: u64) -> Option<Failed> {
        let (entry, group) = (self.entries.remove(&id)?, KeptLetter::group_of(id) as u64);
        let mut extent = *self.extents.load(&group)?;
        extent.bytes = extent.bytes.saturating_sub(entry.bytes());
        while extent.first < extent.end && self.entries.load(&extent.first).is_none() {
            extent.first += KEY_GROUPS as u64;
        }
        self.extents.insert(&group, extent);
        Some(entry.failed)
    }

    /// The letters of the first of `groups` that has any, and the group after that.
    pub(super) fn list(
        &self,
        actor: &str,
        mut groups: std::ops::Range<usize>,
    ) -> (Vec<KeptLetter>, usize) {
        let extent =
            groups.find_map(|it| self.extents.peek(&(it as u64)).filter(|it| it.first < it.end));
        let ids = extent.into_iter().flat_map(|it| (it.first..it.end).step_by(KEY_GROUPS));
        let show = |id| {
            let Entry { failed, cause, time } = self.entries.peek(&id)?;
            Some(KeptLetter { id, time, letter: failed.describe(actor.to_owned(), cause) })
        };
        (ids.filter_map(show).collect(), groups.start)
    }

    pub(super) fn adopt(&mut self, old: Self, part: Part) {
        self.entries.adopt(old.entries, part);
        self.extents.adopt(old.extents, part);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<(super::Entry, super::Extent, super::KeptLetter)>(
            "dead-letter-1",
        );
    }
}
