//! Reading and parsing a text on other threads than the task's, some batches ahead of it.
//!
//! Each thread waits for the open text, takes a passage out of it, hands it on, and parses. So
//! passages are found in order, and parsed side by side.

use std::collections::VecDeque;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, mpsc};

use futures::FutureExt;
use futures::future::BoxFuture;

use super::lines::{FilePosition, Lines, PASSAGE_LINES, Passage, Text};
use super::{blocking, threads};
use crate::base::data::Data;
use crate::base::failure::Failure;
use crate::dataflow::endpoint::Batch;

/// How a format makes records of lines.
pub(super) trait Syntax<T>: Send + Sync + 'static {
    /// See [`Lines::next`].
    fn find_end(&self, bytes: &[u8]) -> Option<usize>;

    /// Adds at most one record or rejection for each line.
    fn parse(&self, passage: &Passage, batch: &mut Batch<T>) -> Result<(), Failure>;
}

/// Gives the text where the next passage begins. It may block.
type NextTurn = Box<dyn FnOnce() -> Result<Lines, Failure> + Send>;
/// A batch and the position after it, unless the user's `Deserialize` panicked.
type Parsed<T> = std::thread::Result<(Batch<T>, FilePosition)>;

/// An open text, and the batches that are being made of it.
pub struct Aside<T> {
    text: Text,
    syntax: Arc<dyn Syntax<T>>,
    /// After the last batch that was handed over.
    position: FilePosition,
    ahead: VecDeque<BoxFuture<'static, Result<Parsed<T>, Failure>>>,
    next_turn: NextTurn,
    most_ahead: usize,
    /// Most small files end with their first batch, and nothing need be read ahead.
    has_read: bool,
}

impl<T: Data> Aside<T> {
    /// `prepare` finds where the records go on, off the worker's thread.
    pub(super) async fn open<S: Syntax<T>>(
        text: &Text,
        prepare: impl FnOnce(&Text) -> Result<(Lines, S), Failure> + Send + 'static,
    ) -> Result<Self, Failure> {
        let text = text.share();
        let opening = blocking(move || {
            let (mut lines, syntax) = prepare(&text)?;
            Ok(Self {
                text,
                syntax: Arc::new(syntax),
                position: lines.position(),
                ahead: VecDeque::new(),
                next_turn: Box::new(|| Ok(lines)),
                most_ahead: threads(),
                has_read: false,
            })
        });
        opening.await
    }

    /// If this call is dropped, nothing is lost.
    pub(super) async fn read(&mut self, batch: &mut Batch<T>) -> Result<FilePosition, Failure> {
        // For a caller that limits its batches, what was read beforehand may be too much.
        if batch.room().0 < PASSAGE_LINES {
            self.most_ahead = 1;
            if !self.ahead.is_empty() {
                self.rewind();
            }
        }
        while self.ahead.len() < if self.has_read { self.most_ahead } else { 1 } {
            self.begin(batch.rest());
        }
        let parsed = (&mut self.ahead[0]).await;
        self.ahead.pop_front();
        if !matches!(parsed, Ok(Ok(_))) {
            self.rewind();
        }
        // A panic is the task's, and not an I/O error to be retried.
        let (records, position) = parsed?.unwrap_or_else(|panic| resume_unwind(panic));
        batch.append(records);
        (self.position, self.has_read) = (position, true);
        Ok(position)
    }

    /// Forgets all that comes after the last batch that was handed over.
    fn rewind(&mut self) {
        let (text, position) = (self.text.share(), self.position);
        self.ahead.clear();
        self.next_turn = Box::new(move || text.seek(position));
    }

    fn begin(&mut self, mut batch: Batch<T>) {
        let (hand_on, handed) = mpsc::sync_channel(1);
        let next_turn =
            move || handed.recv().map_err(|_| Failure::transient("an earlier read failed"));
        let turn = std::mem::replace(&mut self.next_turn, Box::new(next_turn));
        let syntax = self.syntax.clone();
        let work = move || {
            let mut lines = turn()?;
            let passage = lines.take(|bytes| syntax.find_end(bytes), &mut batch)?;
            let position = lines.position();
            // The reader may be gone.
            let _ = hand_on.send(lines);
            match catch_unwind(AssertUnwindSafe(|| syntax.parse(&passage, &mut batch))) {
                Ok(outcome) => outcome.map(|()| Ok((batch, position))),
                Err(panic) => Ok(Err(panic)),
            }
        };
        self.ahead.push_back(blocking(work).boxed());
    }
}

impl<T> fmt::Debug for Aside<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut aside = f.debug_struct("Aside");
        aside.field("name", &self.text.name).field("position", &self.position).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::super::lines::line_break;
    use super::*;

    /// Lines of numbers. Those in `meeting` are parsed only when all of them are being parsed.
    struct Numbers {
        meeting: Vec<u64>,
        barrier: Barrier,
    }

    impl Syntax<u64> for Numbers {
        fn find_end(&self, bytes: &[u8]) -> Option<usize> {
            line_break(bytes)
        }

        fn parse(&self, passage: &Passage, batch: &mut Batch<u64>) -> Result<(), Failure> {
            for (_, line) in passage.lines() {
                let number = str::from_utf8(line.unwrap())?.parse()?;
                if self.meeting.contains(&number) {
                    self.barrier.wait();
                }
                batch.push(number);
            }
            Ok(())
        }
    }

    async fn open(text: String, meeting: &[u64]) -> Aside<u64> {
        let numbers = Numbers { meeting: meeting.to_vec(), barrier: Barrier::new(meeting.len()) };
        let text = Text::embedded("numbers", text.leak().as_bytes());
        let prepare = |text: &Text| Ok((text.seek(FilePosition::default())?, numbers));
        Aside { most_ahead: 4, ..Aside::open(&text, prepare).await.unwrap() }
    }

    fn up_to(last: u64) -> String {
        (1..=last).map(|number| format!("{number}\n")).collect()
    }

    #[tokio::test]
    async fn batches_are_parsed_side_by_side_and_a_bad_one_fails_in_its_turn() {
        let mut reader = open(up_to(5) + "six\n7\n", &[2, 3, 4, 5]).await;
        for number in 1..=5 {
            let mut batch = Batch::new(1);
            assert_eq!(reader.read(&mut batch).await.unwrap().lines, number);
            assert_eq!(Vec::from_iter(batch.records()), [&number]);
        }
        for _ in 0..2 {
            assert!(reader.read(&mut Batch::new(1)).await.is_err(), "the bad line was passed over");
        }
    }

    #[tokio::test]
    async fn records_keep_their_order_and_positions_through_limits_and_dropped_reads() {
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut reader, mut read) = (open(up_to(2000), &[]).await, Vec::<u64>::new());
            loop {
                let mut batch = Batch::new(random.usize(1..400));
                let most = if random.u8(..30) == 0 { random.usize(1..9) } else { usize::MAX };
                batch.limit(most);
                let outcome = match random.bool() {
                    true => reader.read(&mut batch).now_or_never(),
                    false => Some(reader.read(&mut batch).await),
                };
                let Some(position) = outcome.map(Result::unwrap) else { continue };
                read.extend(batch.records());
                assert!(batch.len() <= most, "seed {seed}");
                assert_eq!(position.lines, read.len() as u64, "seed {seed}");
                assert!(reader.text.seek(position).is_ok(), "seed {seed}");
                if batch.has_ended() {
                    break;
                }
            }
            assert_eq!(read, Vec::from_iter(1..=2000), "seed {seed}");
        }
    }
}
