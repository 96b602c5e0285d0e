//! A stretch of a channel: runs of elements, addressed by position and weighed in bytes.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::{Bug, Position, Probe};

/// Something that counts against a budget.
pub trait Weigh {
    /// The memory that holding this keeps alive.
    fn bytes(&self) -> usize;
}

/// Consecutive elements. Where one run ends and the next begins has no meaning.
pub trait Run: Weigh + Clone {
    /// How many elements there are.
    fn count(&self) -> u64;

    /// The elements `from..to`, counted from the start of this run.
    #[must_use]
    fn slice(&self, from: u64, to: u64) -> Self;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Placed<R> {
    at: Position,
    /// The bytes of all runs ever pushed before this one.
    bytes_before: u64,
    run: R,
}

impl<R: Run> Placed<R> {
    fn end(&self) -> Position {
        self.at + self.run.count()
    }
}

/// The elements `start..end` of a channel. A run's bytes count until all of it is trimmed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Queue<R> {
    start: Position,
    end: Position,
    bytes_pushed: u64,
    runs: VecDeque<Placed<R>>,
}

impl<R> Default for Queue<R> {
    fn default() -> Self {
        Self::at(Position(0))
    }
}

impl<R> Queue<R> {
    /// An empty queue whose next element will be at `start`.
    pub fn at(start: Position) -> Self {
        Self { start, end: start, bytes_pushed: 0, runs: VecDeque::new() }
    }

    /// The position of the first element.
    pub fn start(&self) -> Position {
        self.start
    }

    /// The position that the next element will have.
    pub fn end(&self) -> Position {
        self.end
    }

    /// Whether it holds no element.
    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }
}

impl<R: Run> Queue<R> {
    /// Adds a run at the end.
    pub fn push(&mut self, run: R) {
        if run.count() > 0 {
            let placed = Placed { at: self.end, bytes_before: self.bytes_pushed, run };
            self.end = placed.end();
            self.bytes_pushed += placed.run.bytes() as u64;
            self.runs.push_back(placed);
        }
    }

    /// Takes the part of a run that comes next. This is the deduplication: earlier elements are
    /// dropped, and so is a run that would leave a gap.
    pub fn accept(&mut self, at: Position, run: R) {
        let known = self.end - at;
        if at == self.end || (at < self.end && Bug::NoDeduplication.is_planted()) {
            self.push(run);
        } else if at < self.end {
            Probe::DuplicateDropped.hit();
            if known < run.count() {
                self.push(run.slice(known, run.count()));
            }
        }
    }

    /// Forgets all before `to`. If that is past the end, the queue carries on from there.
    pub fn trim(&mut self, to: Position) {
        self.start = self.start.max(to);
        self.end = self.end.max(to);
        while self.runs.pop_front_if(|placed| placed.end() <= to).is_some() {}
    }

    /// The runs that make up `from..to`, as far as they are held.
    pub fn range(&self, from: Position, to: Position) -> impl Iterator<Item = (Position, R)> {
        let from = from.max(self.start);
        let runs = self.runs.range(self.index_of(from)..);
        runs.take_while(move |placed| placed.at.max(from) < to).map(move |placed| {
            let (first, last) = (placed.at.max(from), placed.end().min(to));
            (first, placed.run.slice(first - placed.at, last - placed.at))
        })
    }

    /// Every run held.
    pub fn runs(&self) -> impl Iterator<Item = R> {
        self.range(self.start, self.end).map(|(_, run)| run)
    }

    /// A queue of just `from..to`.
    #[must_use]
    pub fn part(&self, from: Position, to: Position) -> Self {
        let mut part = Self::at(from.max(self.start));
        for (_, run) in self.range(from, to) {
            part.push(run);
        }
        part
    }

    /// The bytes of the runs that end after `from`.
    #[inline]
    pub fn bytes_from(&self, from: Position) -> usize {
        let first = self.runs.get(self.index_of(from));
        first.map_or(0, |placed| (self.bytes_pushed - placed.bytes_before) as usize)
    }

    /// The start of the run that holds `position`.
    pub(crate) fn run_start(&self, position: Position) -> Position {
        self.runs.get(self.index_of(position)).map_or(position, |placed| placed.at)
    }

    #[inline]
    fn index_of(&self, position: Position) -> usize {
        // So it is for every idle channel, in every turn.
        if position >= self.end {
            return self.runs.len();
        }
        self.runs.partition_point(|placed| placed.end() <= position)
    }
}

impl<R: Run> Weigh for Queue<R> {
    fn bytes(&self) -> usize {
        self.runs.front().map_or(0, |placed| (self.bytes_pushed - placed.bytes_before) as usize)
    }
}
