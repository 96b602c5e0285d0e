//! Reading a running job's state, from any node.

use std::ops::Bound::{Excluded, Included, Unbounded};
use std::ops::{Range, RangeBounds};

use super::running::Handle;
use crate::base::codec::Packet;
use crate::base::data::{Data, KEY_GROUPS, Key};
use crate::base::error::{Error, Result, fail};
use crate::base::time::Timestamp;
use crate::dataflow::builtin::{Pane, Windowed, panes};
use crate::dataflow::request::{LONGEST_PAGE, NewRequest, Operation, Read, bounds};
use crate::dataflow::state::{ListState, MapState};
use crate::driver::Timeout;

/// Reads of a keyed operator's state. The types given must be the operator's own.
///
/// A read of one key is linearizable: it sees every request that was answered, on any node, before
/// it began, and nothing that a failover could undo. A node that is cut off does not answer from
/// what it has. A rollback can undo what was read.
///
/// All but [`Self::query`] fail with [`Timeout`](crate::ErrorKind::Timeout) after
/// [`Config::request_timeout`](crate::Config::request_timeout). A page has at most 10,000 rows, and
/// 64 MiB. One that is shorter than its limit is the last.
///
/// A process has room for half of `limits.outbox_bytes` in answers to reads. Further reads wait, and
/// fail with [`Busy`](crate::ErrorKind::Busy) if their time runs out first.
impl Handle {
    async fn read(&self, operator: &str, request: NewRequest, timeout: Timeout) -> Result<Packet> {
        self.router().ask(operator.into(), request, timeout, true).await
    }

    /// As [`Self::get`], but without a timeout.
    pub async fn query<K: Key, S: Data>(&self, operator: &str, key: K) -> Result<Option<S>> {
        self.state(operator, key, Timeout::Never).await
    }

    /// The state that a keyed operator has for `key`.
    pub async fn get<K: Key, S: Data>(&self, operator: &str, key: K) -> Result<Option<S>> {
        self.state(operator, key, Timeout::Default).await
    }

    async fn state<K: Key, S: Data>(
        &self,
        operator: &str,
        key: K,
        timeout: Timeout,
    ) -> Result<Option<S>> {
        let found = self.read(operator, NewRequest::state(key)?, timeout).await?;
        found.first().map_err(wrong_state(operator))
    }

    /// The first `limit` items within `range` that `key` has in `map`, in order.
    pub async fn query_map<K: Key, I: Key, V: Data>(
        &self,
        operator: &str,
        map: &MapState<I, V>,
        key: K,
        range: impl RangeBounds<I>,
        limit: usize,
    ) -> Result<Vec<(I, V)>> {
        self.items((operator, map.name), key, bounds(range), 0, limit).await
    }

    /// The values that `key` has at these `places` of `list`. The oldest is at place 0.
    pub async fn query_list<K: Key, V: Data>(
        &self,
        operator: &str,
        list: &ListState<V>,
        key: K,
        places: Range<usize>,
    ) -> Result<Vec<V>> {
        let (table, all) = ((operator, list.name), bounds::<u64>(..));
        let items = self.items::<K, u64, V>(table, key, all, places.start, places.len()).await?;
        Ok(items.into_iter().map(|(_, value)| value).collect())
    }

    /// The first `limit` open windows or sessions of `key` whose end is within `ends`, with their
    /// aggregates so far. One that is kept for late records is still open.
    pub async fn query_windows<K: Key, A: Data>(
        &self,
        operator: &str,
        key: K,
        ends: impl RangeBounds<Timestamp>,
        limit: usize,
    ) -> Result<Vec<Windowed<K, A>>> {
        let open = self.query_map(operator, &panes::<A>(), key.clone(), ends, limit).await?;
        let window = |(end, pane): (Timestamp, Pane<A>)| pane.into_window(key.clone(), end);
        Ok(open.into_iter().map(window).collect())
    }

    async fn items<K: Key, I: Key, V: Data>(
        &self,
        (operator, table): (&str, &str),
        key: K,
        range: Packet,
        skip: usize,
        limit: usize,
    ) -> Result<Vec<(I, V)>> {
        check_page(limit)?;
        let read = |key| Read::Items { table: table.to_owned(), key, range, skip, limit };
        let found = self.read(operator, NewRequest::read(key, read)?, Timeout::Default).await?;
        found.get().cloned().map_err(wrong_state(operator))
    }

    /// The first `limit` keys within `range` that have state, in order, with that state. A key that
    /// has only maps or lists comes with the default state. For the next page, scan from after the last key.
    ///
    /// Each key is read as [`Self::get`] would, but a page is no snapshot: tasks are read one
    /// after another. The first scan has each task sort a copy of its keys, which it then keeps.
    ///
    /// ```
    /// # use std::ops::Bound::{Excluded, Unbounded};
    /// # use standfast::{Config, Job, State};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> standfast::Result<()> {
    /// # let job = Job::new("example");
    /// let (totals, _) = job.service("totals", |more: u64, mut sum: State<u64>| *sum += more);
    /// let running = job.start(Config::new().parallelism(2)).await?;
    /// for user in 1..=3u32 {
    ///     totals.ask(user, 10).await?;
    /// }
    /// assert_eq!(running.scan::<u32, u64>("totals", .., 2).await?, [(1, 10), (2, 10)]);
    /// let rest = running.scan::<u32, u64>("totals", (Excluded(2), Unbounded), 2).await?;
    /// assert_eq!(rest, [(3, 10)]);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn scan<K: Key, S: Data>(
        &self,
        operator: &str,
        range: impl RangeBounds<K>,
        limit: usize,
    ) -> Result<Vec<(K, S)>> {
        check_page(limit)?;
        let (range, mut group, mut rows) = (bounds(range), 0, Vec::<(K, S)>::new());
        let scan = |group| Operation::Read(Read::Scan { range: range.clone(), group, limit });
        let mut room = self.router().reserve(operator.into(), &scan(0), Timeout::Default, true)?;
        while group < KEY_GROUPS {
            let Some(found) = room.ask(NewRequest::new(group, scan(group))).await? else {
                (group, rows) = (0, Vec::new());
                continue;
            };
            let (page, next) =
                found.get::<(Vec<(K, S)>, usize)>().map_err(wrong_state(operator))?;
            rows.extend_from_slice(page);
            rows.sort_by(|a, b| a.0.cmp(&b.0));
            rows.truncate(limit);
            group = *next;
        }
        Ok(rows)
    }

    /// As [`Self::scan`], of the `String` keys that start with `prefix` and come `after` that one.
    pub async fn scan_prefix<S: Data>(
        &self,
        operator: &str,
        prefix: &str,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<(String, S)>> {
        let after = after.filter(|after| *after >= prefix).map(str::to_owned);
        let start = after.map_or_else(|| Included(prefix.to_owned()), Excluded);
        self.scan(operator, (start, first_beyond(prefix).map_or(Unbounded, Excluded)), limit).await
    }
}

fn check_page(limit: usize) -> Result<()> {
    if limit > LONGEST_PAGE {
        fail!(Request, "a page has at most {LONGEST_PAGE} rows, so the limit cannot be {limit}");
    }
    Ok(())
}

fn wrong_state(operator: &str) -> impl FnOnce(Error) -> Error {
    |error| error.within("wrong type of state").in_operator(operator)
}

/// The least text that is greater than all which start with `prefix`.
fn first_beyond(prefix: &str) -> Option<String> {
    let mut text = prefix.trim_end_matches(char::MAX).to_owned();
    let last = text.pop()?;
    text.push((last..=char::MAX).nth(1)?);
    Some(text)
}

#[cfg(test)]
mod tests {
    use super::first_beyond;

    #[test]
    fn a_prefix_ends_at_the_next_character_that_exists() {
        assert_eq!(first_beyond("ab").as_deref(), Some("ac"));
        assert_eq!(first_beyond("a\u{d7ff}").as_deref(), Some("a\u{e000}"));
        assert_eq!(first_beyond("a\u{10ffff}").as_deref(), Some("b"));
        assert_eq!(first_beyond("\u{10ffff}"), None);
        assert_eq!(first_beyond(""), None);
    }
}
