//! Finding the handlers that have waited longest, and saying what for. It looks at a few each time.

use std::time::Duration;

use super::bookkeeping::Bookkeeping;
use super::mail::Address;
use super::run::{Run, Wait};
use crate::base::time::Timestamp;
use crate::dataflow::logic::{ActorSnapshot, WaitingHandler};

pub(super) const MOST_SHOWN: usize = 10;
const SLOTS_AT_A_TIME: usize = 4096;
pub(super) const LONG: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Inspector {
    next_slot: usize,
    shown: Vec<Address>,
}

impl Inspector {
    pub(super) fn snapshot(&mut self, books: &mut Bookkeeping, now: Timestamp) -> ActorSnapshot {
        let rank = |of: &Address, run: &Run| {
            let is_fine = |(step, wait): &(u32, Wait)| {
                !matches!(wait, Wait::Effect(_))
                    || books.effects.trouble(&(of.clone(), run.step_id(*step))).is_none()
            };
            let rank = (run.held.is_none(), run.waits.iter().all(is_fine), run.since, of.clone());
            (run.held.is_some() || run.since + LONG <= now).then_some(rank)
        };
        let runs = &books.mailboxes.runs;
        let known = self.shown.iter().chain(&books.newly_held);
        let mut ranked: Vec<_> = known.filter_map(|of| rank(of, &runs.peek(of)?)).collect();
        ranked.extend(
            runs.some_rows(&mut self.next_slot, SLOTS_AT_A_TIME)
                .filter_map(|(of, run)| rank(of, run)),
        );
        ranked.sort();
        ranked.dedup();
        books.newly_held.clear();
        self.shown = ranked.into_iter().take(MOST_SHOWN).map(|rank| rank.3).collect();
        let totals = books.mailboxes.totals();
        ActorSnapshot {
            mailbox_messages: totals.messages,
            mailbox_bytes: totals.bytes,
            waiting: totals.runs,
            waiting_bytes: totals.run_bytes,
            longest_waiting: self.shown.iter().filter_map(|of| describe(of, books)).collect(),
        }
    }
}

fn describe(of: &Address, books: &mut Bookkeeping) -> Option<WaitingHandler> {
    let run = books.mailboxes.runs.peek(of)?;
    let describe = |(step, wait): &(u32, Wait)| match wait {
        Wait::Call(to, message) => format!("the call of `{message}` to {to}"),
        Wait::Transaction(_, name) => format!("the transaction `{name}`"),
        Wait::Sleep(until) => format!("a sleep until {until}"),
        Wait::Effect(name) => match books.effects.trouble(&(of.clone(), run.step_id(*step))) {
            Some((attempts, error)) => {
                format!("the effect `{name}`, after {attempts} attempts: {error}")
            }
            None => format!("the effect `{name}`"),
        },
    };
    Some(WaitingHandler {
        key: of.to_string(),
        message: run.letter.message.name.to_string(),
        since: run.since,
        waits_for: run.waits.iter().take(MOST_SHOWN).map(describe).collect(),
        held: run.held.map(|held| held.reason),
        mailbox_messages: books.mailboxes.extent(of).len(),
    })
}
