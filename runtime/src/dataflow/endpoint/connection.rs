//! What sources and sinks share: one call at a time, on a connection that is reopened if it fails.

use std::time::Duration;

use standfast_replication::{Backoff, Time};

use crate::base::error::{Result, fail};
use crate::base::failure::Failure;
use crate::dataflow::logic::IoContext;

/// A connection that fails after this long has a new problem, not the old one again.
const HEALED: Duration = Duration::from_secs(10);

enum Holder<C> {
    Closed,
    /// A call has the connection.
    Busy,
    Idle(C),
}

pub(super) struct Connection<C> {
    holder: Holder<C>,
    retry: Backoff,
    retry_for: Duration,
    /// Whether any attempt to open has returned.
    tried: bool,
    /// Whether any has succeeded.
    opened: bool,
    working_since: Option<Time>,
    /// When the call under way began, unless it is one that may rightly wait for ever.
    called_at: Option<Time>,
}

/// A call's outcome. On success it gives the connection back.
pub(super) type Outcome<C, T> = Result<(C, T), Failure>;

impl<C> Connection<C> {
    pub(super) fn new(retry_for: Duration) -> Self {
        Self {
            holder: Holder::Closed,
            retry: Backoff::default(),
            retry_for,
            tried: false,
            opened: false,
            working_since: None,
            called_at: None,
        }
    }

    pub(super) fn is_opening(&self) -> bool {
        !self.tried
    }

    pub(super) fn has_opened(&self) -> bool {
        self.opened
    }

    pub(super) fn is_idle(&self) -> bool {
        matches!(self.holder, Holder::Idle(_))
    }

    /// Whether it is time to open it. If so, the caller must.
    pub(super) fn begin_open(&mut self, now: Time) -> bool {
        let due = matches!(self.holder, Holder::Closed) && self.retry.is_over(now);
        if due {
            self.holder = Holder::Busy;
        }
        due
    }

    /// The connection, for a call that begins `now`. One that is slow to fail shows no healing.
    pub(super) fn lend(&mut self, now: Time) -> Option<C> {
        self.lend_to_wait().inspect(|_| self.called_at = Some(now))
    }

    /// The connection, for a call that waits for something to happen.
    pub(super) fn lend_to_wait(&mut self) -> Option<C> {
        match std::mem::replace(&mut self.holder, Holder::Busy) {
            Holder::Idle(connection) => Some(connection),
            other => {
                self.holder = other;
                None
            }
        }
    }

    /// Takes a call's outcome, and returns its value. A failure closes the connection.
    pub(super) fn finish<T>(
        &mut self,
        outcome: Outcome<C, T>,
        io: &mut IoContext<'_>,
    ) -> Result<Option<T>> {
        self.tried = true;
        let worked_until = self.called_at.take().unwrap_or(io.now);
        let failure = match outcome {
            Ok((connection, value)) => {
                (self.holder, self.opened) = (Holder::Idle(connection), true);
                self.working_since.get_or_insert(io.now);
                return Ok(Some(value));
            }
            Err(failure) => failure,
        };
        self.holder = Holder::Closed;
        if self.working_since.take().is_some_and(|since| worked_until - since > HEALED) {
            self.progressed();
        }
        if failure.is_fatal() {
            fail!(Connector, "{failure}");
        }
        if self.retry.fail(io.now) >= self.retry_for {
            fail!(Connector, "{failure} (tried for {:?})", self.retry_for);
        }
        io.requests.retries.push(failure.to_string());
        Ok(None)
    }

    /// Real progress was made. Merely opening is not that, or a call that always fails would be
    /// retried for ever.
    pub(super) fn progressed(&mut self) {
        self.retry = Backoff::default();
    }

    pub(super) fn deadline(&self, now: Time) -> Option<Time> {
        self.retry.deadline(now)
    }
}
