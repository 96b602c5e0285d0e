//! Joins of two streams, and of a stream with a table.

mod as_of;
mod interval;
mod lookup;
mod table;
mod window;

pub(crate) use self::as_of::AsOf;
pub(crate) use self::interval::IntervalJoin;
pub(crate) use self::lookup::{Lookup, small_table};
pub(crate) use self::table::TableJoin;
pub(crate) use self::window::WindowJoin;
use super::timeline::Timeline;

/// What a join of two streams emits. It is an outer join on each side that may stand alone.
pub(crate) struct Pairing<L, R, U> {
    pub(crate) both: fn(L, R) -> U,
    pub(crate) left: Option<fn(L) -> U>,
    pub(crate) right: Option<fn(R) -> U>,
}

const fn left<L>() -> Timeline<L> {
    Timeline::new("left")
}

const fn right<R>() -> Timeline<R> {
    Timeline::new("right")
}
