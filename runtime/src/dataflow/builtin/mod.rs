//! The operators that are built in. They use the same state and timers as any other.

mod count_windows;
mod distinct;
mod edge;
mod join;
mod keeping;
mod last_rows;
mod regroup;
mod running;
mod simple;
mod sort;
mod timeline;
mod top;
mod window;

use std::marker::PhantomData;
use std::time::Duration;

pub(crate) use self::count_windows::CountWindows;
pub use self::distinct::Distinct;
pub(crate) use self::distinct::RunningDistinct;
pub(crate) use self::edge::Edge;
pub(crate) use self::join::{
    AsOf, IntervalJoin, Lookup, Pairing, TableJoin, WindowJoin, small_table,
};
pub(crate) use self::keeping::{Inline, Keeping, Shared};
pub(crate) use self::last_rows::LastRows;
pub(crate) use self::regroup::{Change, GroupAggregate, GroupTop, Regroup};
pub(crate) use self::running::RunningAggregate;
pub(crate) use self::simple::{Answering, Deduplicate, StatefulMap};
pub(crate) use self::sort::Sort;
pub(crate) use self::top::{Top, place_among};
pub(crate) use self::window::{
    Aggregate, CountDistinct, Early, Final, Fold, Pane, Panes, Results, Sessions, Slices,
    migrate_aggregates, panes,
};
pub use self::window::{Revision, Timing, Window, Windowed};

/// The least step of time.
const TICK: Duration = Duration::from_millis(1);

/// The types of an operator that none of its fields shows.
type Types<T> = PhantomData<fn(T) -> T>;
