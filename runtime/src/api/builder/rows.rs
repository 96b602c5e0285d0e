//! Operators on the order and the number of a key's records.

use std::marker::PhantomData;

use super::{Keyed, Stream};
use crate::base::data::{Data, Key};
use crate::dataflow::builtin::{CountWindows, LastRows, Sort};

impl<K: Key, T: Data> Keyed<K, T> {
    /// Puts each key's records in order of event time, then of `then_by`, then of arrival. A record
    /// leaves when the watermark has passed it, and is late if it comes behind that.
    ///
    /// ```
    /// # use standfast::{Config, IterSource, Job, block_on};
    /// # use std::time::Duration;
    /// # use standfast::{Timestamp, Watermarks};
    /// # let job = Job::new("example");
    /// let sorted = job
    ///     .source("letters", IterSource::new([('c', 9), ('a', 7), ('b', 9)]))
    ///     .event_time(Watermarks::lagging(Duration::from_millis(5)), |it| Timestamp::from_millis(it.1))
    ///     .key_by(|_| ())
    ///     .sort_by_time("sort", |&(letter, _)| letter)
    ///     .output("sorted");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// assert_eq!(block_on(sorted.into_vec())?, [('a', 7), ('b', 9), ('c', 9)]);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn sort_by_time<R: Ord>(
        self,
        name: &str,
        then_by: impl Fn(&T) -> R + Send + Sync + 'static,
    ) -> Stream<T> {
        self.check_timed(name);
        self.refuse_expiry(
            name,
            "drop records that have yet to leave, and the sort frees them by itself",
        );
        let meaning = self.pairs.meaning;
        Stream {
            meaning,
            ..self
                .signed("a sort by time".to_owned(), &[])
                .process(name, Sort(then_by, PhantomData))
        }
    }

    /// Aggregates windows of `size` records, of which one starts with a key's first record and then
    /// with `every` so many. With `every` equal to `size` they do not overlap.
    ///
    /// Records count as they arrive. Windows that are not full are emitted when the input ends, or
    /// when their key [expires](Self::expire).
    ///
    /// ```
    /// # use standfast::{Config, IterSource, Job, block_on};
    /// # let job = Job::new("example");
    /// let numbers = job.source("numbers", IterSource::new(1..=5)).key_by(|_| ());
    /// let sums = numbers.count_windows("pairs", 2, 2, |sum: &mut u32, n| *sum += n);
    /// let sums = sums.map(|((), sum)| sum).output("sums");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// assert_eq!(block_on(sums.into_vec())?, [3, 7, 5]);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn count_windows<A: Data + Default>(
        self,
        name: &str,
        size: u64,
        every: u64,
        add: impl Fn(&mut A, &T) + Send + Sync + 'static,
    ) -> Stream<(K, A)> {
        if every == 0 || every > size || size / every > 10_000 {
            self.mistake(
                name,
                "`every` must be at least 1, and from 1/10,000 of `size` to all of it",
            );
        }
        let mut keyed =
            self.counting(name, format!("windows of {size} records that start every {every}"), &[]);
        keyed.signature.traits.has_panes = true;
        keyed.process(name, CountWindows { size, every, add, types: PhantomData })
    }

    /// Gives each record the aggregate of the last `rows` of its key, oldest first and itself last.
    /// They count as they arrive, so for event time put [`Self::sort_by_time`] before it.
    ///
    /// ```
    /// # use standfast::{Config, IterSource, Job, block_on};
    /// # let job = Job::new("example");
    /// let numbers = job.source("numbers", IterSource::new([1, 2, 4])).key_by(|_| ());
    /// let sums = numbers.over_last("recent", 2, |sum: &mut u32, n| *sum += n).output("sums");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// assert_eq!(block_on(sums.into_vec())?, [(1, 1), (2, 3), (4, 6)]);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn over_last<A: Data + Default>(
        self,
        name: &str,
        rows: usize,
        add: impl Fn(&mut A, &T) + Send + Sync + 'static,
    ) -> Stream<(T, A)> {
        self.check_rows(name, rows);
        self.counting(name, format!("the last {rows} records"), &[])
            .process(name, LastRows { most: rows, add, types: PhantomData })
    }
}
