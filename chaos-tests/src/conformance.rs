//! What the runtime will ask of a source or a sink, asked directly.

use standfast::internal::{self, digest, round_trip};
use standfast::{Batch, BatchId, Data, Failure, Guarantee, Sink, Source};
use standfast_replication::{Epoch, Fence, Generation};

use crate::Violation;

fn step<T>(what: &str, outcome: Result<T, Failure>) -> Result<T, Violation> {
    outcome.map_err(|failure| Violation::new(format!("{what} failed: {failure}")))
}

fn digests<T: Data>(records: &[T]) -> Vec<u64> {
    records.iter().map(digest).collect()
}

/// Checks that `source` gives `expected`, and gives the rest of it from each position that it
/// returns, also after that position has been stored.
///
/// It reads as one task, and no further than `expected` goes, so an endless source will do.
///
/// ```
/// # use standfast::{IterSource, block_on};
/// block_on(standfast_chaos::check_source(IterSource::new(1..=3), &[1, 2, 3]))?;
/// # Ok::<(), standfast_chaos::Violation>(())
/// ```
pub async fn check_source<S: Source>(source: S, expected: &[S::Record]) -> Result<(), Violation> {
    let positions = read_from(&source, S::Position::default(), expected, 0).await?;
    for (position, given) in positions.iter().step_by(positions.len().div_ceil(20).max(1)) {
        let stored = round_trip(position)
            .map_err(|it| Violation::new(format!("a position cannot be stored: {it}")))?;
        read_from(&source, stored, expected, *given).await?;
    }
    Ok(())
}

/// Reads `expected[from..]`. Returns each position, and how many records lie before it.
async fn read_from<S: Source>(
    source: &S,
    position: S::Position,
    expected: &[S::Record],
    from: usize,
) -> Result<Vec<(S::Position, usize)>, Violation> {
    let mut reader = step("opening the source", source.open(position, internal::part(0, 1)).await)?;
    let (mut given, mut positions) = (from, Vec::new());
    let wrong = |given: usize, how: &str| {
        Violation::new(format!("opened after {from} records, the source {how} at record {given}"))
    };
    while given < expected.len() {
        // A batch that is full at once shows as many positions as the source has.
        let mut batch = Batch::new(1);
        let position = step("reading", source.read(&mut reader, &mut batch).await)?;
        for record in batch.records() {
            if expected.get(given).is_some_and(|wanted| digest(wanted) != digest(record)) {
                return Err(wrong(given, "gave something else"));
            }
            given += 1;
        }
        if batch.has_ended() && given < expected.len() {
            return Err(wrong(given, "ended"));
        }
        positions.push((position, given));
    }
    Ok(positions)
}

/// Takes `sink` through commits, repeated commits, crashes, and a deposed primary that comes back.
///
/// `records` must be at least ten distinct records, and the destination must be empty. `visible`
/// reads what the destination shows as final, in any order. A sink that promises less than exactly
/// once may show a record again, and show it early, but must lose none.
///
/// ```
/// # use std::collections::BTreeMap;
/// # use std::sync::{Arc, Mutex};
/// # use standfast::{Idempotent, RecordId, block_on};
/// let table = Arc::new(Mutex::new(BTreeMap::new()));
/// let rows = table.clone();
/// let sink = Idempotent::new(move |records: Vec<(RecordId, u32)>| {
///     rows.lock().unwrap().extend(records.into_iter().map(|(_, n)| (n, n)));
///     async { Ok(()) }
/// });
/// let visible = async || table.lock().unwrap().values().copied().collect();
/// block_on(standfast_chaos::check_sink(sink, &Vec::from_iter(0..10), visible))?;
/// # Ok::<(), standfast_chaos::Violation>(())
/// ```
pub async fn check_sink<T: Data, S: Sink<T>>(
    sink: S,
    records: &[T],
    visible: impl AsyncFn() -> Vec<T>,
) -> Result<(), Violation> {
    if records.len() < 10 {
        return Err(Violation::new("checking a sink takes at least ten records"));
    }
    let [a, b, c, d, e] =
        [0, 1, 2, 3, 4].map(|n| &records[n * records.len() / 5..(n + 1) * records.len() / 5]);
    let exact = sink.guarantee() > Guarantee::AtLeastOnce;
    let expect = async |when: &str, parts: &[&[T]]| {
        let (mut found, mut wanted) = (digests(&visible().await), digests(&parts.concat()));
        found.sort_unstable();
        wanted.sort_unstable();
        if found == wanted || (!exact && wanted.iter().all(|it| found.contains(it))) {
            return Ok(());
        }
        let (found, wanted) = (found.len(), wanted.len());
        Err(Violation::new(format!(
            "{when}, the sink shows {found} records; it should show {wanted}, each once"
        )))
    };
    let job = fastrand::u64(..);

    let mut first = Task::open(&sink, job, (1, 1), &[], &[]).await?;
    let one = first.prepare(0, a).await?;
    expect("before any commit", &[]).await?;
    let two = first.prepare(a.len(), b).await?;
    first.commit(&one).await?;
    expect("after the first commit", &[a]).await?;
    first.commit(&one).await?;
    expect("after the same commit again", &[a]).await?;
    // This token never reaches the task's state.
    let lost = first.prepare(a.len() + b.len(), c).await?;

    let mut second = Task::open(&sink, job, (1, 2), &[one.0, two.0], &[two.0]).await?;
    second.commit(&one).await?;
    second.commit(&two).await?;
    expect("after a successor committed what it inherited", &[a, b]).await?;
    // The deposed primary may do what it had leave to do, and may try what it had not.
    let _ = first.commit(&two).await;
    let three = second.prepare(a.len() + b.len(), c).await?;
    second.commit(&three).await?;
    let _ = first.commit(&lost).await;
    expect("after a deposed primary came back", &[a, b, c]).await?;
    let four = second.prepare(a.len() + b.len() + c.len(), d).await?;
    second.write(records.len(), e).await?;
    drop((first, second));

    let mut third = Task::open(&sink, job, (2, 1), &[four.0], &[four.0]).await?;
    expect("after a restart, before its first commit", &[a, b, c]).await?;
    third.commit(&four).await?;
    let five = third.prepare(0, e).await?;
    third.commit(&five).await?;
    expect("at the end", &[a, b, c, d, e]).await
}

/// One primary of the sink's task.
struct Task<'a, T, S: Sink<T>> {
    sink: &'a S,
    writer: S::Writer,
    job: u64,
    fence: Fence,
}

impl<'a, T: Data, S: Sink<T>> Task<'a, T, S> {
    async fn open(
        sink: &'a S,
        job: u64,
        (generation, epoch): (u64, u64),
        pending: &[BatchId],
        latest: &[BatchId],
    ) -> Result<Self, Violation> {
        let fence = Fence { generation: Generation(generation), epoch: Epoch(epoch) };
        let recovery =
            internal::recovery(job, internal::part(0, 1), fence, pending.to_vec(), latest.to_vec());
        Ok(Self { sink, writer: step("opening the sink", sink.open(&recovery).await)?, job, fence })
    }

    async fn write(&mut self, at: usize, records: &[T]) -> Result<BatchId, Violation> {
        let batch = internal::batch_id(self.job, 0, self.fence, at as u64);
        for (offset, record) in records.iter().enumerate() {
            let records = internal::records(batch, (at + offset) as u64, vec![record.clone()]);
            step("writing", self.sink.write(&mut self.writer, records).await)?;
        }
        Ok(batch)
    }

    async fn prepare(
        &mut self,
        at: usize,
        records: &[T],
    ) -> Result<(BatchId, S::Token), Violation> {
        let batch = self.write(at, records).await?;
        let token = step("preparing", self.sink.prepare(&mut self.writer, batch).await)?;
        let stored = round_trip(&token)
            .map_err(|it| Violation::new(format!("a token cannot be stored: {it}")))?;
        Ok((batch, stored))
    }

    async fn commit(&mut self, (batch, token): &(BatchId, S::Token)) -> Result<(), Violation> {
        step("committing", self.sink.commit(&mut self.writer, *batch, token).await)
    }
}
