//! The answers that are kept for retries, by request key.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use standfast_replication::{Bug, Probe, Time};

use crate::base::data::{Data, Part};
use crate::base::error::{Result, fail};
use crate::base::time::Timestamp;
use crate::dataflow::logic::IoContext;
use crate::dataflow::question::RequestKey;
use crate::dataflow::state::{AnyTable, Table};

pub(crate) const REQUEST_KEYS_TABLE: &str = "#request-keys";
/// The table is swept so many times while a key is kept, so many slots at a time.
const SWEEPS: u32 = 16;
const STEP: usize = 1024;

/// The message's digest, when it was answered, and how. It is a tuple because there are many.
#[derive(Clone, Serialize, Deserialize)]
struct Kept<A>(u64, Timestamp, A);

pub(super) struct RequestKeys<A> {
    kept: Table<(u64, u64), Kept<A>>,
    span: Duration,
    /// Where the sweep goes on, and when.
    sweep: (usize, Time),
}

impl<A: Data> RequestKeys<A> {
    pub(super) fn new(span: Duration) -> Self {
        Self {
            kept: Table::by_key(REQUEST_KEYS_TABLE, |name| RequestKey::group_of(*name)),
            span,
            sweep: Default::default(),
        }
    }

    pub(super) fn table(&mut self) -> &mut dyn AnyTable {
        &mut self.kept
    }

    /// The first answer, if this is a retry.
    pub(super) fn recall(&mut self, key: RequestKey, now: Timestamp) -> Result<Option<&A>> {
        match self.kept.load(&key.name).filter(|kept| now <= kept.1 + self.span) {
            Some(Kept(message, ..)) if *message != key.message => {
                fail!(Conflict, "this request key was used before, with another message")
            }
            Some(Kept(.., answer)) if !Bug::DoubledRetry.is_planted() => {
                Probe::AnswerRepeated.hit();
                Ok(Some(answer))
            }
            _ => Ok(None),
        }
    }

    pub(super) fn keep(&mut self, key: RequestKey, answer: A, now: Timestamp) {
        self.kept.insert(&key.name, Kept(key.message, now, answer));
    }

    /// Drops some keys that have had their time. Returns when to go on.
    pub(super) fn sweep(&mut self, io: &mut IoContext<'_>) -> Option<Time> {
        if io.frozen || io.ended || self.kept.is_empty() {
            return None;
        }
        let ((slot, due), now) = (&mut self.sweep, Timestamp::of(io.now));
        if io.now >= *due {
            io.requests.changed |= self.kept.sweep(slot, STEP, |kept| kept.1 + self.span < now);
            let pause = self.span / SWEEPS / self.kept.slots().div_ceil(STEP) as u32;
            // The table may grow much while a long pause lasts.
            *due = io.now + pause.clamp(Duration::from_micros(100), Duration::from_secs(1));
        }
        Some(*due)
    }

    pub(super) fn adopt(&mut self, old: Self, part: Part) {
        for (name, kept) in old.kept.into_rows() {
            if part.groups().contains(&RequestKey::group_of(name)) {
                self.kept.put(&name, kept);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<Kept<Result<u8>>>("request-key-1");
    }
}
