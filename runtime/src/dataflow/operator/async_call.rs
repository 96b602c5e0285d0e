//! What users see of an async operator.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::base::config::Poison;
use crate::base::failure::Failure;

pub(super) type Fallback<T, U> = Arc<dyn Fn(T, Failure) -> U + Send + Sync>;

/// How [`Stream::map_async`](crate::Stream::map_async) makes its calls.
///
/// A record whose calls fail for good, or run out of retries or time, goes to the fallback. Without one
/// it is a poison record.
///
/// By default an outage does not end the job. If there is no fallback, and a poison record would fail
/// the job, a call is repeated until it succeeds or its failure is [fatal](Failure::fatal). The job's
/// health shows the error meanwhile. Otherwise the default is one attempt, within a minute.
///
/// ```
/// # use std::time::Duration;
/// # use standfast::{AsyncOptions, Config, Failure, IterSource, Job, block_on};
/// # let job = Job::new("example");
/// let options = AsyncOptions::new().retries(2, Duration::from_millis(1)).fallback(|_, _| 0);
/// let score = |amount: u32, _| async move {
///     if amount < 100 { Ok(amount / 10) } else { Err(Failure::transient("no answer")) }
/// };
/// let payments = job.source("payments", IterSource::new([40, 500]));
/// let scores = payments.map_async("score", options, score).output("scores");
/// # let _running = block_on(job.start(Config::new()))?;
/// assert_eq!(block_on(scores.into_vec())?, [4, 0]);
/// # Ok::<(), standfast::Error>(())
/// ```
#[must_use]
pub struct AsyncOptions<T, U> {
    pub(crate) capacity: usize,
    pub(crate) ordered: bool,
    timeout: Option<Duration>,
    attempt_timeout: Option<Duration>,
    retries: Option<u32>,
    backoff: Duration,
    pub(super) fallback: Option<Fallback<T, U>>,
}

impl<T, U> AsyncOptions<T, U> {
    /// Results in order, 100 records at a time.
    pub fn new() -> Self {
        Self {
            capacity: 100,
            ordered: true,
            timeout: None,
            attempt_timeout: None,
            retries: None,
            backoff: Duration::from_millis(20),
            fallback: None,
        }
    }

    /// Lets results leave as they come, though never across a watermark.
    pub fn unordered(mut self) -> Self {
        self.ordered = false;
        self
    }

    /// How many records a task may hold, from the call until the result leaves.
    pub fn capacity(mut self, records: usize) -> Self {
        self.capacity = records;
        self
    }

    /// How long all attempts for one record may take. It starts again after a failover.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// How long one attempt may take before it counts as failed, and so is retried.
    pub fn attempt_timeout(mut self, timeout: Duration) -> Self {
        self.attempt_timeout = Some(timeout);
        self
    }

    /// Repeats a failed call up to `times`, after `backoff` and then twice as long each time, up
    /// to 2 s or `backoff` if that is longer. Each wait is shortened at random by up to a half, so that
    /// calls which failed together do not return together.
    pub fn retries(mut self, times: u32, backoff: Duration) -> Self {
        (self.retries, self.backoff) = (Some(times), backoff);
        self
    }

    /// Gives the result for a record whose calls failed or ran out of time.
    pub fn fallback(mut self, fallback: impl Fn(T, Failure) -> U + Send + Sync + 'static) -> Self {
        self.fallback = Some(Arc::new(fallback));
        self
    }
}

/// The options on time, with their defaults filled in.
#[derive(Clone, Copy)]
pub(crate) struct RetryPolicy {
    pub(super) timeout: Duration,
    pub(crate) attempt_timeout: Option<Duration>,
    pub(super) retries: u32,
    backoff: Duration,
}

impl RetryPolicy {
    const MINUTE: Duration = Duration::from_secs(60);
    const LONGEST_BACKOFF: Duration = Duration::from_secs(2);
    /// As good as for ever, and far from any overflow.
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

    pub(crate) fn new<T, U>(options: &AsyncOptions<T, U>, poison: Poison) -> Self {
        let AsyncOptions { timeout, attempt_timeout, retries, backoff, .. } = *options;
        let persists = options.fallback.is_none() && poison == Poison::Fail;
        Self {
            timeout: timeout.unwrap_or(if persists { Self::CENTURY } else { Self::MINUTE }),
            attempt_timeout: attempt_timeout
                .or((persists && timeout.is_none()).then_some(Self::MINUTE)),
            retries: retries.unwrap_or(if persists { u32::MAX } else { 0 }),
            backoff,
        }
    }

    /// How long to wait after the failure of `call`.
    pub(crate) fn wait_after(self, call: AsyncCall) -> Duration {
        let doubled = self.backoff.saturating_mul(1 << (call.attempt - 1).min(20));
        let full = doubled.min(Self::LONGEST_BACKOFF.max(self.backoff));
        let jitter = fastrand::Rng::with_seed(call.key[0] ^ u64::from(call.attempt)).u32(..512);
        full - full / 1024 * jitter
    }
}

impl<T, U> Default for AsyncOptions<T, U> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T, U> Clone for AsyncOptions<T, U> {
    fn clone(&self) -> Self {
        Self { fallback: self.fallback.clone(), ..*self }
    }
}

impl<T, U> fmt::Debug for AsyncOptions<T, U> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncOptions")
            .field("capacity", &self.capacity)
            .field("ordered", &self.ordered)
            .field("timeout", &self.timeout)
            .field("retries", &self.retries)
            .finish_non_exhaustive()
    }
}

/// Which call this is, of an async operator or of an actor's effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AsyncCall {
    pub(super) key: [u64; 2],
    pub(super) attempt: u32,
}

impl AsyncCall {
    pub(crate) fn new(key: [u64; 2], attempt: u32) -> Self {
        Self { key, attempt }
    }

    /// 32 hexadecimal digits that stand for this record or effect, for the other side to deduplicate by.
    ///
    /// It stays the same through retries, failovers and restores. After a rollback it stays the
    /// same if the task meets its records in the same order as before.
    pub fn idempotency_key(&self) -> String {
        format!("{:016x}{:016x}", self.key[0], self.key[1])
    }

    /// 1 for this replica's first call for the record, 2 for its first retry, and so on.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_has_a_cap_and_calls_that_fail_together_wait_apart() {
        let options = AsyncOptions::<u8, u8>::new().retries(99, Duration::from_millis(20));
        let policy = RetryPolicy::new(&options, Poison::Fail);
        let wait = |key: u64, attempt| {
            policy.wait_after(AsyncCall { key: [key << 8, 0], attempt }).as_millis()
        };
        assert!((0..100).all(|key| (10..=20).contains(&wait(key, 1))));
        let late: std::collections::BTreeSet<_> = (0..100).map(|key| wait(key, 40)).collect();
        assert!(
            late.len() > 50 && late.iter().all(|wait| (1000..=2000).contains(wait)),
            "{late:?}"
        );
    }
}
