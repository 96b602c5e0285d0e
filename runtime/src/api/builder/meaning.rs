//! What a stream's records stand for, so that no operator takes an update for a new record.

use std::any::type_name;

use crate::dataflow::update::Update;

/// Of two merged streams, the greater counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Meaning {
    /// Each stands for itself.
    Records,
    /// Each replaces an earlier one. They are `Update`s, or steps have made them of those.
    Updates,
    /// They are windows that may come again, with nothing to tell that by.
    Repeats,
}

impl Meaning {
    /// What records of the type `T` mean at the least.
    pub(super) fn of<T>() -> Self {
        let constructor = |name: &'static str| name.split('<').next();
        let is_update = constructor(type_name::<T>()) == constructor(type_name::<Update<(), ()>>());
        if is_update { Self::Updates } else { Self::Records }
    }
}

pub(super) const COUNTS_UPDATES: &str = "its input is a stream of updates, and it would count each \
    as a new record, beside the one that it replaces; use `regroup` for results over the rows as they \
    stand, or `into_records` to count every update";

pub(super) const REORDERS_UPDATES: &str = "its input is a stream of updates, and it would let an older \
    one overtake a newer; keep their order, or call `into_records` if that does not matter";

pub(super) const TAKES_REPEATS: &str = "its input is of windows with `allow_lateness`, which come \
    again after a late record and would count twice; make them with `updates`, or call `into_records` \
    if each is to replace the one with its key and start";
