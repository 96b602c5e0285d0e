//! A queue between the application and a job, bounded in bytes.
//!
//! Items are numbered, and reading does not remove them: they stay until they are released. So a
//! task's successor can read again from where its predecessor's committed work ends.

use std::collections::VecDeque;
use std::task::{Context, Poll};

use super::shim::Mutex;
use super::waiters::Waiters;
use crate::base::error::Error;

/// What became of an offered item.
#[derive(Debug)]
pub(crate) enum Offer<T> {
    Accepted,
    /// There is no room. The caller will be woken, if it gave a context.
    Full(T),
    /// Nothing more is accepted.
    Closed(T),
}

/// What a read found.
#[derive(Debug, PartialEq)]
pub(crate) enum Taken<T> {
    Items(Vec<T>),
    /// All is read, and only a release can make room for more.
    Stuck,
    /// All is read, and nothing more will come.
    Ended,
    /// The item asked for was released; this is the first one held.
    Gone(u64),
}

#[derive(Debug)]
struct Inner<T> {
    items: VecDeque<(T, usize)>,
    first: u64,
    bytes: usize,
    limit_bytes: usize,
    closed: bool,
    /// Why nothing more will be released.
    abandoned: Option<Error>,
    readers: Waiters,
    writers: Waiters,
}

#[derive(Debug)]
pub(crate) struct Lane<T>(Mutex<Inner<T>>);

impl<T> Lane<T> {
    pub(crate) fn new(limit_bytes: usize) -> Self {
        Self(Mutex::new(Inner {
            items: VecDeque::new(),
            first: 0,
            bytes: 0,
            limit_bytes,
            closed: false,
            abandoned: None,
            readers: Waiters::default(),
            writers: Waiters::default(),
        }))
    }

    /// Adds an item if the lane is below its limit, so an item of any size gets through in time.
    pub(crate) fn offer(&self, item: T, bytes: usize, cx: Option<&mut Context<'_>>) -> Offer<T> {
        let mut inner = self.0.lock();
        if inner.closed {
            return Offer::Closed(item);
        }
        if inner.bytes >= inner.limit_bytes {
            if let Some(cx) = cx {
                inner.writers.add(cx.waker());
            }
            return Offer::Full(item);
        }
        inner.bytes += bytes;
        inner.items.push_back((item, bytes));
        let readers = inner.readers.take();
        drop(inner);
        readers.wake();
        Offer::Accepted
    }

    /// The number that the next item will have.
    pub(crate) fn end(&self) -> u64 {
        let inner = self.0.lock();
        inner.first + inner.items.len() as u64
    }

    pub(crate) fn is_full(&self) -> bool {
        let inner = self.0.lock();
        !inner.closed && inner.bytes >= inner.limit_bytes
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.0.lock().closed
    }

    /// Removes the first item. `None` is the end.
    pub(crate) fn poll_pop(&self, cx: &mut Context<'_>) -> Poll<Option<T>> {
        let mut inner = self.0.lock();
        let Some((item, bytes)) = inner.items.pop_front() else {
            inner.readers.add(cx.waker());
            return if inner.closed { Poll::Ready(None) } else { Poll::Pending };
        };
        inner.bytes -= bytes;
        inner.first += 1;
        let writers = inner.writers.take();
        drop(inner);
        writers.wake();
        Poll::Ready(Some(item))
    }

    /// Removes the items before `end`.
    pub(crate) fn release(&self, end: u64) {
        self.update(|inner| {
            while inner.first < end
                && let Some((_, bytes)) = inner.items.pop_front()
            {
                inner.bytes -= bytes;
                inner.first += 1;
            }
        });
    }

    /// Ready once the items before `end` are released, or never will be.
    pub(crate) fn poll_released(&self, end: u64, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let mut inner = self.0.lock();
        if inner.first >= end {
            return Poll::Ready(Ok(()));
        }
        inner.writers.add(cx.waker());
        inner.abandoned.clone().map_or(Poll::Pending, |error| Poll::Ready(Err(error)))
    }

    pub(crate) fn set_limit(&self, limit_bytes: usize) {
        self.update(|inner| inner.limit_bytes = limit_bytes);
    }

    /// Accepts nothing more. What is held can still be read.
    pub(crate) fn close(&self) {
        self.update(|inner| inner.closed = true);
    }

    /// Closes the lane because the other side is gone.
    pub(crate) fn abandon(&self, reason: Error) {
        self.update(|inner| {
            inner.closed = true;
            inner.abandoned.get_or_insert(reason);
        });
    }

    /// Why the lane was abandoned.
    pub(crate) fn reason(&self) -> Option<Error> {
        self.0.lock().abandoned.clone()
    }

    fn update(&self, change: impl FnOnce(&mut Inner<T>)) {
        let mut inner = self.0.lock();
        change(&mut inner);
        let waiters = [inner.readers.take(), inner.writers.take()];
        drop(inner);
        for waiting in waiters {
            waiting.wake();
        }
    }
}

impl<T: Clone> Lane<T> {
    /// Copies items from number `from` on, up to about `most_bytes`. A reader that is told of
    /// being stuck passes `report_stuck = false` next, so as to wait.
    pub(crate) fn poll_read(
        &self,
        from: u64,
        most_bytes: usize,
        report_stuck: bool,
        cx: &mut Context<'_>,
    ) -> Poll<Taken<T>> {
        let mut inner = self.0.lock();
        let Some(skip) = from.checked_sub(inner.first) else {
            return Poll::Ready(Taken::Gone(inner.first));
        };
        let mut taken_bytes = 0;
        let unread = inner.items.range((skip as usize).min(inner.items.len())..);
        let fitting = unread.take_while(|(_, bytes)| {
            taken_bytes += bytes;
            taken_bytes - bytes < most_bytes
        });
        let items: Vec<T> = fitting.map(|(item, _)| item.clone()).collect();
        if !items.is_empty() {
            Poll::Ready(Taken::Items(items))
        } else if inner.closed {
            Poll::Ready(Taken::Ended)
        } else if report_stuck && inner.bytes >= inner.limit_bytes {
            Poll::Ready(Taken::Stuck)
        } else {
            inner.readers.add(cx.waker());
            Poll::Pending
        }
    }
}
