//! Declaring how older state is read.

use super::Job;
use crate::base::data::Data;
use crate::dataflow::builtin::migrate_aggregates;
use crate::dataflow::migration::{Migration, convert};
use crate::dataflow::operator::STATE_TABLE;
use crate::dataflow::state::{ListState, MapState};

impl Job {
    /// Says how to read `operator`'s state as it was stored under an older `version`.
    ///
    /// State starts at version 0. Declaring a migration from version `n` makes the present version
    /// at least `n + 1`. Each migration goes straight to the present type. A type that only gains
    /// fields needs none: give them `#[serde(default)]`. The methods below add other parts of
    /// the same version. Each operator counts its own versions, apart from [the program's](Self::version).
    ///
    /// ```
    /// # let job = standfast::Job::new("example");
    /// // The state of `totals` was a sum, and is now a sum and a count.
    /// job.migrate("totals", 0, |sum: u64| (sum, 0u32));
    /// ```
    pub fn migrate<Old: Data, New: Data>(
        &self,
        operator: &str,
        version: u32,
        migrate: impl Fn(Old) -> New + Send + Sync + 'static,
    ) {
        self.declare(operator, version, |it| _ = it.values.insert(STATE_TABLE, convert(migrate)));
    }

    /// As [`Self::migrate`], for the values of a map.
    ///
    /// ```
    /// # let job = standfast::Job::new("example");
    /// const PRICES: standfast::MapState<String, i64> = standfast::MapState::new("prices");
    /// job.migrate_map("carts", 0, &PRICES, |dollars: i64| dollars * 100);
    /// ```
    pub fn migrate_map<I, Old: Data, New: Data>(
        &self,
        operator: &str,
        version: u32,
        map: &MapState<I, New>,
        migrate: impl Fn(Old) -> New + Send + Sync + 'static,
    ) {
        self.declare(operator, version, |it| {
            it.named.push(map.name);
            it.values.insert(map.name, convert(migrate));
        });
    }

    /// As [`Self::migrate`], for the values of a list.
    ///
    /// ```
    /// # let job = standfast::Job::new("example");
    /// const SEEN: standfast::ListState<String> = standfast::ListState::new("seen");
    /// job.migrate_list("visits", 0, &SEEN, |page: u32| page.to_string());
    /// ```
    pub fn migrate_list<Old: Data, New: Data>(
        &self,
        operator: &str,
        version: u32,
        list: &ListState<New>,
        migrate: impl Fn(Old) -> New + Send + Sync + 'static,
    ) {
        self.declare(operator, version, |it| {
            it.named.push(list.name);
            it.values.insert(list.name, convert(migrate));
        });
    }

    /// As [`Self::migrate`], for the aggregates of open windows.
    ///
    /// ```
    /// # let job = standfast::Job::new("example");
    /// job.migrate_windows("hourly", 0, |count: u64| (count, 0i64));
    /// ```
    pub fn migrate_windows<Old: Data, New: Data>(
        &self,
        operator: &str,
        version: u32,
        migrate: impl Fn(Old) -> New + Send + Sync + 'static,
    ) {
        self.declare(operator, version, |it| migrate_aggregates(it, convert(migrate)));
    }

    /// As [`Self::migrate`], for the records that are queued on their way to `operator`. Of two
    /// inputs, they are an [`Either`](crate::Either). It does not reach those that a join, a sort or a
    /// ranking has already taken in.
    ///
    /// ```
    /// # let job = standfast::Job::new("example");
    /// job.migrate_records("totals", 0, |amount: u32| (amount, "EUR".to_owned()));
    /// ```
    pub fn migrate_records<Old: Data, New: Data>(
        &self,
        operator: &str,
        version: u32,
        migrate: impl Fn(Old) -> New + Send + Sync + 'static,
    ) {
        self.declare(operator, version, |it| it.records = Some(convert(migrate)));
    }

    /// As [`Self::migrate`], for its keys. Each takes its state, items and timers to its new task.
    /// Two keys that become one are refused.
    ///
    /// ```
    /// # let job = standfast::Job::new("example");
    /// job.migrate_keys("totals", 0, |account: u32| format!("account-{account}"));
    /// ```
    pub fn migrate_keys<Old: Data, New: Data>(
        &self,
        operator: &str,
        version: u32,
        migrate: impl Fn(Old) -> New + Send + Sync + 'static,
    ) {
        self.declare(operator, version, |it| it.keys = Some(convert(migrate)));
    }

    fn declare(&self, operator: &str, version: u32, add: impl FnOnce(&mut Migration)) {
        let mut graph = self.draft.0.lock();
        add(graph.migrations.entry(operator.to_owned()).or_default().entry(version).or_default());
    }
}
