//! A source that gives another's records at a steady rate.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use standfast::{Batch, Failure, Part, Source};

/// When each record of a [`Paced`] source is due.
#[derive(Clone, Debug)]
pub struct Schedule {
    per_second: Option<u64>,
    /// So many records come at full speed before the pace applies.
    head_start: u64,
    /// When this run reached the first paced record, and that record's number.
    start: Arc<OnceLock<(Instant, u64)>>,
}

impl Schedule {
    /// So many records a second, or with `None` no limit.
    pub fn new(per_second: Option<u64>) -> Self {
        Self { per_second, head_start: 0, start: Arc::default() }
    }

    /// Lets the first `records` come at full speed.
    #[must_use]
    pub fn after(self, records: u64) -> Self {
        Self { head_start: records, ..self }
    }

    /// When record `number` is due, once the schedule has started.
    pub fn due(&self, number: u64) -> Option<Instant> {
        let (start, first) = *self.start.get()?;
        let seconds = number.saturating_sub(first) as f64 / self.per_second? as f64;
        Some(start + Duration::from_secs_f64(seconds))
    }

    /// Waits until record `next` is due, and returns how many are. What is overdue, after a
    /// failover too, comes at full speed.
    async fn wait(&self, next: u64) -> u64 {
        let Some(per_second) = self.per_second else { return u64::MAX };
        if next < self.head_start {
            return self.head_start - next;
        }
        let (start, first) = *self.start.get_or_init(|| (Instant::now(), next));
        if let Some(due) = self.due(next).filter(|&due| due > Instant::now()) {
            tokio::time::sleep_until(due.into()).await;
        }
        let due = first + (start.elapsed().as_secs_f64() * per_second as f64) as u64;
        due.saturating_sub(next) + 1
    }
}

/// `source`, on a schedule.
#[derive(Debug)]
pub struct Paced<S> {
    source: S,
    schedule: Schedule,
}

impl<S> Paced<S> {
    /// Paces `source`, which must be a single task.
    pub fn new(source: S, schedule: Schedule) -> Self {
        Self { source, schedule }
    }
}

impl<S: Source> Source for Paced<S> {
    type Record = S::Record;
    type Position = (u64, S::Position);
    type Reader = (u64, S::Reader);

    async fn open(
        &self,
        (count, position): Self::Position,
        part: Part,
    ) -> Result<Self::Reader, Failure> {
        Ok((count, self.source.open(position, part).await?))
    }

    async fn read(
        &self,
        (count, reader): &mut Self::Reader,
        batch: &mut Batch<S::Record>,
    ) -> Result<Self::Position, Failure> {
        batch.limit(self.schedule.wait(*count).await.try_into().unwrap_or(usize::MAX));
        let position = self.source.read(reader, batch).await?;
        *count += batch.len() as u64;
        Ok((*count, position))
    }

    fn is_bounded(&self) -> bool {
        self.source.is_bounded()
    }

    fn guarantee(&self) -> standfast::Guarantee {
        self.source.guarantee()
    }

    fn has_event_time(&self) -> bool {
        self.source.has_event_time()
    }
}
